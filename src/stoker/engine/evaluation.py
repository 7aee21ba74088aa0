"""Evaluation and prediction over a loader: every example once, on any number of ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import chain, islice, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from stoker.data.loader import SeekableLoader
from stoker.engine.batches import (
    count_examples,
    count_rows,
    has_one_item_for_each_row,
    is_integer,
    map_tensors,
    parts_of,
    rebuilt,
)
from stoker.engine.counting import EXAMPLES, MicroBatch, count_group
from stoker.engine.loop import Steps
from stoker.engine.metrics import Metrics
from stoker.engine.overrides import spreading
from stoker.engine.self_check import SelfCheck
from stoker.engine.sharding import length_of, shard_loader, with_batches
from stoker.engine.step_view import MicroStep
from stoker.engine.totals import Readings, Totals, means, merge
from stoker.engine.trial import LossWatch
from stoker.engine.two_passes import (
    BY_MICRO_BATCH,
    SURELY_FITTING_BYTES,
    CannotJoinError,
    Piece,
    bytes_in,
    gather_pieces,
    padded_to,
    refuse_too_large,
)
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random, generators_in
from stoker.runtime.signals import stop_point
from stoker.runtime.world import World

Results = Iterator[tuple[MicroBatch, MicroStep]]
OnBatch = Callable[[Any, Any, Any], None]


class EvaluationLoop:
    """Scores a loader as if all of its batches, on all ranks, were one."""

    def __init__(self, steps: Steps, metrics: Any, *, self_check: bool) -> None:
        self.steps = steps
        self.check = SelfCheck(steps, is_on=self_check, is_for_training=False)
        self.metrics = Metrics(metrics, self.check, steps.backend.world)
        self.check.finds_targets = self.metrics.needs_targets
        self.largest_batch: int | None = None
        """For a `SeekableLoader`, once updates have been split to fit in memory."""
        self.may_score_by_batch = False
        """Whether a loss that cannot be had for the whole set is reported by batch. Nothing stops a fit for that."""
        self._has_told = False
        self._own_step: Any = None

    def scores(self, loader: Iterable[Any], *, quiet: bool, on_batch: OnBatch | None) -> dict[str, float]:
        """The loss and each metric."""
        world = self.steps.backend.world
        self.choose_step()
        self.check.notice_changes()
        kept = _KeptOutputs(self.check) if self.check.may_take_two_passes else None
        totals: Totals = {}
        batches = 0
        self.metrics.reset()
        with self.results(loader, quiet=quiet, without_targets=bool(on_batch or kept)) as results:
            for part, result in results:
                batches += 1
                if part.count:
                    readings = Readings()
                    result.measure_loss(part, readings)
                    result.measure_metrics(part, self.metrics, readings)
                    merge(totals, [readings.read()])
                if kept:
                    kept.add(Piece(result.output, result.y, count_rows(part.batch)))
                if on_batch:
                    on_batch(result.X, result.y, result.output)
            scores = means(merge({}, world.gather(totals)))
            if not scores:
                raise InputError(
                    "The evaluation data is empty, used up, or has no targets. Pass a list or a DataLoader."
                )
            if (self.check.fault or self.check.takes_two_passes) and sum(world.gather(batches)) > 1:
                scores |= self._loss_of_whole_set(kept)
        return scores | self.metrics.compute()

    @contextmanager
    def results(
        self, loader: Iterable[Any], *, quiet: bool = False, without_targets: bool = False
    ) -> Iterator[Results]:
        """Yield this rank's batches, each with what the model made of it.

        A batch that has no targets is passed over, or with `without_targets` comes with a count of 0.
        """
        world = self.steps.backend.world
        self.choose_step()

        def results(advance: Callable[[float], None]) -> Results:
            batches = _own_batches(loader, world, self.largest_batch)
            keeps_empty = world.any(without_targets)
            while group := self.check.plan(_next_batch(batches), is_split=True, keeps_empty=keeps_empty):
                for part in group.parts:
                    result = self.steps.objective.without_gradients(lambda: self._score(part))  # noqa: B023
                    if not part.is_dummy:
                        yield part, result
                advance(world.size)
                stop_point(on_all_ranks=True)

        with inference(self.steps), console.progress("Evaluating", length_of(loader), quiet=quiet) as advance:
            yield results(advance)

    def choose_step(self) -> None:
        own = self.steps.override("eval_step")
        if own != self._own_step:
            self.check.test_step(spreading(own, "eval_step") or own)
            self._own_step = own
        if self.steps.train_step_watch and not own:
            self.steps.train_step_watch.tell_of_other_loss()

    def _score(self, part: MicroBatch) -> MicroStep:
        steps = self.steps
        result = MicroStep(*steps.inputs_and_labels(part.batch, "eval_step"))
        if part.count or self._own_step:
            returned = (self.check.trial.step or steps.eval_step)(result.X, result.y)
            if not (isinstance(returned, tuple | list) and len(returned) == 3):
                raise InputError("eval_step must return (output, loss, detail). If yours is for other ends, rename it.")
            result.output, result.loss, detail = returned
            result.detail = detail or {}
        else:  # A loss may fail on a batch without targets.
            with steps.backend.autocast():
                result.output = steps.objective.forward(steps.backend.inference_module(), result.X)
        return result

    def _loss_of_whole_set(self, kept: "_KeptOutputs | None") -> dict[str, float]:
        fault = self.check.fault
        if kept and not fault:
            try:
                return kept.loss()
            except CannotJoinError as error:
                fault = error
        assert fault is not None
        if not self.may_score_by_batch:
            raise fault
        if not self._has_told:
            self._has_told = True
            console.say("The evaluation's loss is a mean over its batches, since it cannot be taken of the whole set.")
        return {}


class _KeptOutputs:
    """For a loss that no count explains. While that is still open, only a little is kept."""

    def __init__(self, check: SelfCheck) -> None:
        self.check = check
        self.backend = check.steps.backend
        self.pieces: list[Piece] = []
        self.bytes = 0
        self.fault: str | None = None

    def add(self, piece: Piece) -> None:
        if self.fault:
            return
        self.bytes += bytes_in(piece)
        try:
            if self.check.takes_two_passes:
                refuse_too_large(self.bytes * self.backend.world.size, self.backend.device)
            elif self.bytes > SURELY_FITTING_BYTES:
                raise CannotJoinError(
                    "Only a late batch showed that this loss needs all outputs at once, and the earlier ones were not "
                    f'kept. Compile with count="whole_batch". {BY_MICRO_BATCH}'
                )
        except CannotJoinError as error:
            self.fault, self.pieces = str(error), []
            return
        self.pieces.append(piece._replace(output=map_tensors(lambda each: each.detach().clone(), piece.output)))

    def loss(self) -> dict[str, float]:
        world, joiner = self.backend.world, self.check.joiner
        if fault := next(filter(None, world.gather(self.fault)), None):
            raise CannotJoinError(fault)
        pieces = gather_pieces(self.pieces, self.backend)
        largest = self._largest_temporary(pieces)
        world.together(lambda: refuse_too_large(largest, self.backend.device))
        with self.backend.autocast():
            loss, detail = joiner.loss(pieces)
        readings = Readings()
        for name, value in {"loss": loss, **detail}.items():
            readings.add_mean(name, value, 1)
        return world.broadcast(means(readings.read()))

    def _largest_temporary(self, pieces: list[Piece]) -> float:
        """In bytes, going by how it grows on a part of the set. A loss that compares rows needs their square."""
        if sum(piece.rows for piece in pieces) < 2000 or len(pieces) < 4:
            return 0
        few = max(1, math.isqrt(len(pieces)) // 2)
        sizes = []
        for number in (few, 2 * few):
            with self.check.trial.sandbox(), LossWatch() as watch:
                self.check.joiner.loss(pieces[:number])
            sizes.append(max(watch.largest_bytes, 1))
        return sizes[1] * (len(pieces) / (2 * few)) ** max(math.log2(sizes[1] / sizes[0]), 1)


@contextmanager
def inference(steps: Steps) -> Iterator[None]:
    """Eval mode, with the weights that are meant for use. Training's random state is left as it was."""
    steps.own_generators = generators_in(steps, steps.backend.module, steps.objective.criterion)
    world, randomness = steps.backend.world, forked_random(own=steps.own_generators)
    with world.detecting_lost_ranks(), steps.schedule_free.evaluating(), evaluating(steps.module), randomness:
        yield


def predict_all(steps: Steps, loader: DataLoader[Any], keywords: Mapping[str, Any], *, quiet: bool) -> Any:
    """The outputs for a whole loader, in order and joined on the host. Every rank calls this, and gets the whole."""
    world = steps.backend.world
    loader = _in_order(loader)
    own = []
    with inference(steps), console.progress("Predicting", length_of(loader), quiet=quiet) as advance:
        source = iter(shard_loader(loader, world, for_evaluation=True))
        while group := count_group(_next_batch(source), lambda batch: EXAMPLES, world):
            for part in group.parts:
                X, y = steps.inputs_and_labels(part.batch, "predict_step")
                output = steps.objective.without_gradients(lambda: steps.predict_step(X, **keywords))  # noqa: B023
                if not part.is_dummy:  # A view would keep all that it was cut from.
                    own.append(
                        (map_tensors(lambda each: each.detach().to("cpu", copy=True), output), count_examples(X, y))
                    )
            advance(world.size)
    in_turns = chain.from_iterable(zip_longest(*world.gather(own)))  # The ranks took the batches in turns.
    batches = [batch for batch in in_turns if batch is not None]
    if not batches:
        raise InputError("The loader is empty, so there is nothing to predict.")
    outputs, rows = zip(*batches, strict=True)
    if (joined := _joined(outputs, rows)) is None:
        raise InputError("The model's output has nothing for each example, so predict cannot join it. Use evaluate.")
    return joined


def _own_batches(loader: Iterable[Any], world: World, largest: int | None) -> Iterator[Any]:
    if isinstance(loader, SeekableLoader):
        loader = copy(loader)
        loader.batch_size = min(loader.batch_size, largest or loader.batch_size)
        return map(loader.examples.fetch, loader.batch_indices(0, len(loader.examples), world.rank, world.size))
    return iter(shard_loader(loader, world, for_evaluation=True))


def _next_batch(batches: Iterator[Any]) -> list[Any]:
    return [batch for batch in islice(batches, 1) if batch is not None]


def _in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A training loader shuffles, and may drop its last batch."""
    if type(loader.batch_sampler) is not BatchSampler or length_of(loader.sampler) is None:
        return loader
    batch_sampler = loader.batch_sampler
    is_whole_set = isinstance(batch_sampler.sampler, RandomSampler | SequentialSampler | DistributedSampler)
    order = SequentialSampler(loader.dataset) if is_whole_set else batch_sampler.sampler  # type: ignore[arg-type]
    return with_batches(loader, BatchSampler(order, batch_sampler.batch_size, drop_last=False))


def _joined(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """None for what belongs to a batch as a whole, such as its loss."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return _concatenated(outputs, rows)
    if hasattr(first, "__array__"):
        joined = _concatenated([torch.as_tensor(output) for output in outputs], rows)
        return None if joined is None else joined.numpy()
    if (parts := parts_of(first)) is None:
        return None
    if isinstance(first, list) and all(map(has_one_item_for_each_row, outputs, rows)):
        return list(chain.from_iterable(outputs))
    every = [parts_of(output) or {} for output in outputs]
    return rebuilt(first, {key: _joined([each[key] for each in every], rows) for key in parts})


def _concatenated(tensors: Sequence[Tensor], rows: Sequence[int]) -> Tensor | None:
    """Along the first axis that counts the rows. Shorter sequences are padded at their end, with NaN or -100."""
    ndim = max(tensor.ndim for tensor in tensors)
    if not ndim and max(rows) > 1:
        return None
    # squeeze() takes the batch axis off a batch of one row.
    tensors = [tensor[None] if tensor.ndim < max(ndim, 1) else tensor for tensor in tensors]
    sizes = list(zip(*(tensor.shape for tensor in tensors), strict=True))
    axis = next((axis for axis, size in enumerate(sizes) if size == tuple(rows)), 0)
    longest = {other: max(size) for other, size in enumerate(sizes) if other != axis}
    filling = (IGNORED if tensors[0].is_signed() else 0) if is_integer(tensors[0]) else math.nan
    return torch.cat([padded_to(tensor, longest, filling) for tensor in tensors], axis)

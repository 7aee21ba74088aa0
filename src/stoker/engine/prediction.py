"""The outputs for a whole loader: every example once, in order, joined on the host."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from stoker.engine.batches import count_examples, first_tensor, is_integer
from stoker.engine.counting import EXAMPLES
from stoker.engine.evaluation import next_batch
from stoker.engine.sharding import length_of, shard_loader, with_batches
from stoker.engine.update import Steps, inputs_and_labels
from stoker.engine.window import plan_window
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.labels import IGNORED
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random


def predict_all(steps: Steps, loader: DataLoader[Any], keywords: Mapping[str, Any], *, quiet: bool) -> Any:
    """Every rank calls this, and gets the whole."""
    world = steps.backend.world
    with world.detecting_lost_ranks(), evaluating(steps.module), forked_random():
        own = list(_outputs(steps, _in_order(loader), keywords, quiet))
    in_turns = chain.from_iterable(zip_longest(*world.gather(own)))  # The ranks took the batches in turns.
    batches = [batch for batch in in_turns if batch is not None]
    if not batches:
        raise InputError("The loader is empty, so there is nothing to predict.")
    outputs, rows = zip(*batches, strict=True)
    if (joined := _joined(outputs, rows)) is None:
        raise InputError("The model's output has nothing for each example, so predict cannot join it. Use evaluate.")
    return joined


def _in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A training loader shuffles, and may drop its last batch."""
    if type(loader.batch_sampler) is not BatchSampler or length_of(loader.sampler) is None:
        return loader
    batch_sampler = loader.batch_sampler
    is_whole_set = isinstance(batch_sampler.sampler, RandomSampler | SequentialSampler | DistributedSampler)
    order = SequentialSampler(loader.dataset) if is_whole_set else batch_sampler.sampler  # type: ignore[arg-type]
    return with_batches(loader, BatchSampler(order, batch_sampler.batch_size, drop_last=False))


def _outputs(steps: Steps, loader: DataLoader[Any], keywords: Mapping[str, Any], quiet: bool) -> Iterator[Any]:
    world = steps.backend.world
    module = partial(steps.backend.inference_module(), **keywords)
    batches = iter(shard_loader(loader, world, for_evaluation=True))
    with console.progress("Predicting", length_of(loader), quiet=quiet) as advance:
        while window := plan_window(next_batch(batches), lambda batch: EXAMPLES, world):
            for part in window.parts:
                steps.objective.note_form(part.batch)
                X, y = inputs_and_labels(steps, part.batch)
                output = steps.objective.forward(module, X)
                if part.count:
                    yield _on_host(output), count_examples(X, y)
            advance(world.size)


def _on_host(value: Any) -> Any:
    """Tensors and plain values. Anything else, such as a cache of keys and values, is left out."""
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)  # A view would keep all that it was cut from.
    if (parts := _parts_of(value)) is not None:
        return _rebuilt(value, {key: _on_host(part) for key, part in parts.items()})
    return value if isinstance(value, str | int | float) or hasattr(value, "__array__") else None


def _joined(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """None for what belongs to a batch as a whole, such as its loss."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return _concatenated(outputs, rows)
    if hasattr(first, "__array__"):
        joined = _concatenated([torch.as_tensor(output) for output in outputs], rows)
        return None if joined is None else joined.numpy()
    if (parts := _parts_of(first)) is None:
        return None
    if isinstance(first, list) and all(map(_has_one_item_for_each_row, outputs, rows)):
        return list(chain.from_iterable(outputs))
    every = [_parts_of(output) or {} for output in outputs]
    return _rebuilt(first, {key: _joined([each[key] for each in every], rows) for key in parts})


def _has_one_item_for_each_row(items: list[Any], rows: int) -> bool:
    """As a detector's boxes or a decoder's texts, and unlike a list of heads that each cover all rows."""
    tensors = [first_tensor(item) for item in items]
    covers_all = rows > 1 and all(tensor is not None and len(tensor) == rows for tensor in tensors)
    return len(items) == rows and not (covers_all and isinstance(items[0], Tensor))


def _concatenated(tensors: Sequence[Tensor], rows: Sequence[int]) -> Tensor | None:
    """Along the first axis that counts the rows. Shorter sequences are padded at their end, with NaN or -100."""
    ndim = max(tensor.ndim for tensor in tensors)
    if not ndim and max(rows) > 1:
        return None
    # squeeze() takes the batch axis off a batch of one row.
    tensors = [tensor[None] if tensor.ndim < max(ndim, 1) else tensor for tensor in tensors]
    sizes = list(zip(*(tensor.shape for tensor in tensors), strict=True))
    axis = next((axis for axis, size in enumerate(sizes) if size == tuple(rows)), 0)
    padded = []
    for tensor in tensors:
        missing = [0 if each == axis else max(size) - tensor.shape[each] for each, size in enumerate(sizes)]
        filling = (IGNORED if tensor.is_signed() else 0) if is_integer(tensor) else float("nan")
        widths = [width for after in reversed(missing) for width in (0, after)]
        padded.append(F.pad(tensor, widths, value=filling) if any(missing) else tensor)
    return torch.cat(padded, axis)


def _parts_of(value: Any) -> dict[Any, Any] | None:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def _rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    kind: Any = type(like)
    if dataclasses.is_dataclass(like):
        return kind(**parts)
    if isinstance(like, Mapping):
        return parts
    return kind(*parts.values()) if hasattr(like, "_fields") else kind(parts.values())

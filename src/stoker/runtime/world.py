"""The ranks of a run, and how they agree. One process is a world of one, in which agreeing costs nothing."""

import io
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stoker.runtime.errors import InputError, StokerError, TrainingError
from stoker.runtime.rendezvous import abandon_meeting, meet

T = TypeVar("T")

TIMEOUT_SECONDS = 600
TIMEOUT_VARIABLE = "STOKER_TIMEOUT_SECONDS"

_SHORT_MESSAGE_BYTES, _LENGTH_BYTES = 504, 8
_GLOO_FAILURE = re.compile(r"gloo/transport|Connection (closed|reset) by peer|Application timeout caused pair closure")


class LostRankError(TrainingError):
    """Another rank has died, or has been silent for longer than the timeout."""


class OtherRankError(TrainingError):
    """Another rank has had an error, and waits for this one to save with it."""


class World:
    """Exchanges small host values over gloo, so that agreeing never waits for a GPU."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank()
        self.size = 1 if group is None else dist.get_world_size()
        self.is_main = self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank. A short one takes a single exchange."""
        if self.size == 1:
            return [value]
        values = self._gather(value)
        for each in values:
            if isinstance(each, OtherRankError):
                raise each
        return values

    def report(self, error: BaseException) -> None:
        """Have the other ranks raise `OtherRankError` in their next exchange, unless they report an error too."""
        if self.size > 1 and not isinstance(error, OtherRankError):
            self._gather(OtherRankError(f"Rank {self.rank} failed: {error!r}"))

    def _hear_reports(self) -> None:
        """A rank that has failed waits in a gather, so every other kind of exchange must begin with one."""
        self.gather(None)

    def _gather(self, value: Any) -> list[Any]:
        own = _pack(value)
        heads = self._gather_bytes(len(own).to_bytes(_LENGTH_BYTES) + own, _LENGTH_BYTES + _SHORT_MESSAGE_BYTES)
        longest = max(int.from_bytes(head[:_LENGTH_BYTES]) for head in heads)
        if longest > _SHORT_MESSAGE_BYTES:
            return [pickle.loads(message) for message in self._gather_bytes(own, longest)]
        return [pickle.loads(head[_LENGTH_BYTES:]) for head in heads]

    def broadcast(self, value: T, source: int = 0) -> T:
        """One rank's value, on every rank."""
        if self.size == 1:
            return value
        self._hear_reports()
        holder = [_pack(value) if self.rank == source else b""]
        with self.detecting_lost_ranks():
            dist.broadcast_object_list(holder, src=source, group=self.group)
        return value if self.rank == source else pickle.loads(holder[0])

    def scatter(self, values: Sequence[T]) -> T:
        """This rank's item of rank 0's `values`."""
        if self.size == 1:
            return values[0]
        self._hear_reports()
        holder, messages = [b""], [b"", *map(_pack, values[1:])] if self.is_main else None
        with self.detecting_lost_ranks():
            dist.scatter_object_list(holder, messages, src=0, group=self.group)
        return values[0] if self.is_main else pickle.loads(holder[0])

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def together(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank and gather the results. If it fails on one, it raises on all."""
        if self.size == 1:
            return [action()]
        try:
            with self.detecting_lost_ranks():
                result = action()
        except LostRankError:
            raise
        except Exception as error:
            self.gather((None, self._for_others(error)))
            raise
        outcomes = self.gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 while the others wait, however long it takes. All get its result, or its error."""
        if self.size == 1:
            return action()
        if not self.is_main:
            while (outcome := self.broadcast(None)) is None:
                pass
            if outcome[1] is not None:
                raise outcome[1]
            return outcome[0]
        try:
            result = self._giving_signs_of_life(action)
        except OtherRankError:
            raise
        except Exception as error:
            self.broadcast((None, self._for_others(error)))
            raise
        return self.broadcast((result, None))[0]

    @contextmanager
    def detecting_lost_ranks(self) -> Iterator[None]:
        """Turn the failure of an exchange, ours or an engine's, into a message about the rank that is gone."""
        try:
            yield
        except RuntimeError as error:
            is_network = isinstance(error, dist.DistError) or _GLOO_FAILURE.search(str(error))
            if self.size == 1 or isinstance(error, StokerError) or not is_network:
                raise
            raise LostRankError(
                f"Rank {self.rank} lost contact with another rank, which has died or was silent for "
                f"{timeout().total_seconds():g} seconds. That rank's own output says why. Saved checkpoints are whole, "
                f"and the same command continues the run. To wait longer, set {TIMEOUT_VARIABLE}."
            ) from error

    def _gather_bytes(self, message: bytes, width: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(message[:width].ljust(width)), dtype=torch.uint8)
        rows = torch.empty(self.size, width, dtype=torch.uint8, device="cpu")
        with self.detecting_lost_ranks():
            dist.all_gather(list(rows), own, group=self.group)
        return [row.tobytes() for row in rows.numpy()]

    def _giving_signs_of_life(self, action: Callable[[], T]) -> T:
        """Preparing data may take hours, which the waiting ranks must not take for a death."""
        done = threading.Event()

        def signal_until_done() -> None:
            with suppress(LostRankError):  # The next exchange reports it.
                while not done.wait(timeout().total_seconds() / 4):
                    self.broadcast(None)

        with ThreadPoolExecutor(1) as pool:
            signalling = None
            try:  # Ctrl-C may come as the thread starts. Left running, it would keep every rank waiting for ever.
                signalling = pool.submit(signal_until_done)
                return action()
            finally:
                done.set()
                if signalling:
                    signalling.result()  # It may have heard another rank's report.

    def _for_others(self, error: Exception) -> Exception:
        explained = isinstance(error, StokerError | OSError)
        return error if explained else TrainingError(f"Rank {self.rank} failed: {error!r}")


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A batch is often a view of the whole data set, and a pickled view takes all of its storage along.
        if type(value) is torch.Tensor and value.layout == torch.strided:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pack(value: Any) -> bytes:
    _Packer(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def timeout() -> timedelta:
    """How long a rank waits for a silent one."""
    text = os.environ.get(TIMEOUT_VARIABLE) or TIMEOUT_SECONDS
    with suppress(ValueError, OverflowError):
        if float(text) >= 1:
            return timedelta(seconds=float(text))
    raise InputError(f"{TIMEOUT_VARIABLE} is {text!r}. Set it to a number of seconds, at least 1, or unset it.")


_joined: tuple[Any, World] | None = None


def join_world(*, even_alone: bool = False) -> World:
    """The world of this process. Under torchrun the first call meets the other ranks.

    `even_alone` is for engines that need a process group for a single process too.
    """
    global _joined
    has_others = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if not dist.is_available() or not (dist.is_initialized() or has_others or even_alone):
        return World()
    if not dist.is_initialized() or _joined is None or _joined[0] is not dist.group.WORLD:
        group = _meet_or_explain()
        _joined = dist.group.WORLD, World(group)
        if dist.get_rank():  # The console reads it, and a group that the user started may have been given no RANK.
            os.environ.setdefault("RANK", str(dist.get_rank()))
    return _joined[1]


def _meet_or_explain() -> Any:
    """A gloo group of all ranks. The user may have started the default group already."""
    patience = timeout()
    try:
        if not dist.is_initialized():
            meet(patience)
        return dist.new_group(backend="gloo", timeout=patience)
    except ValueError as error:
        raise InputError(
            f"WORLD_SIZE is set, but the other ranks cannot be found ({error}). "
            "Start the ranks with --nproc or torchrun, or unset WORLD_SIZE."
        ) from error
    except RuntimeError as error:
        abandon_meeting()
        raise LostRankError(
            f"The ranks did not all meet within {patience.total_seconds():g} seconds ({str(error).splitlines()[0]}). "
            f"Check that each has started and that the hosts reach each other. To wait longer, set {TIMEOUT_VARIABLE}."
        ) from error

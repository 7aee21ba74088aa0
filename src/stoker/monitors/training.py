"""Monitors of the training itself: time, throughput, loss, rate and evaluation results."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from stoker.monitors.base import BaseMonitor, Item
from stoker.monitors.writer import as_number
from stoker.runtime.errors import InputError


class TimedMonitor(BaseMonitor):
    """A monitor that needs to know how long its step took."""

    def __enter__(self) -> Item:
        self._started = settled_clock()
        return super().__enter__()

    def elapsed(self) -> float:
        """Seconds since this monitor was entered."""
        return max(settled_clock() - self._started, 1e-9)

    def step_seconds(self) -> float:
        """The whole step, with the wait for batches that were fetched before this monitor was entered."""
        return self.elapsed() + self.item.get("data_seconds", 0)


class StepTimeMonitor(TimedMonitor):
    """Records `Step Time`, in seconds."""

    def measure(self) -> dict[str, Any]:
        return {"Step Time": self.step_seconds()}


class TGSMonitor(TimedMonitor):
    """Records `TGS`: real tokens per second per device.

    Padding is what the batch's `attention_mask` marks, or else ids equal to `pad_token_id`. The devices of one
    pipeline or tensor-parallel group work on the same tokens, so the rate is divided by `pp_size * tp_size`;
    both are read from `config` when they are not given.
    """

    def __init__(
        self,
        config: Any = None,
        pp_size: int | None = None,
        tp_size: int | None = None,
        pad_token_id: int | None = None,
    ) -> None:
        super().__init__(config)
        self.pp_size = group_size("pp_size", pp_size, config)
        self.tp_size = group_size("tp_size", tp_size, config)
        self.pad_token_id = pad_token_id

    def measure(self) -> dict[str, Any]:
        seconds = self.step_seconds()
        batches = self.item.get("micro_batches") or [self.item.get("batch")]
        tokens = sum(count_tokens(batch, self.pad_token_id) for batch in batches)
        return {"TGS": tokens / (seconds * self.pp_size * self.tp_size) if tokens else None}


class LossMonitor(BaseMonitor):
    """Records `Training Loss`."""

    def measure(self) -> dict[str, Any]:
        return {"Training Loss": self.item.get("loss")}


class LRMonitor(BaseMonitor):
    """Records `Learning Rate`."""

    def measure(self) -> dict[str, Any]:
        return {"Learning Rate": self.item.get("lr")}


class EvalMonitor(BaseMonitor):
    """Records `Metric {name}` for each number among the results of an evaluation."""

    mode = "eval"

    def measure(self) -> dict[str, Any]:
        return {f"Metric {name}": as_number(value) for name, value in (self.item.get("eval_result") or {}).items()}


def settled_clock() -> float:
    """The time once queued GPU work is done; without waiting, a step would seem to end when it was merely launched."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def group_size(name: str, given: int | None, config: Any) -> int:
    """How many devices share one batch: as given, as `config` says, or 1."""
    configured = config.get(name, 1) if isinstance(config, Mapping) else getattr(config, name, 1)
    size = configured if given is None else given
    if not isinstance(size, int) or size < 1:
        raise InputError(f"{name} is a number of devices, 1 or more, not {size!r}.")
    return size


def count_tokens(batch: Any, pad_token_id: int | None) -> int:
    """The positions in a batch that are not padding. The ids are its `input_ids`, or else its first tensor."""
    if isinstance(batch, Mapping):
        mask = batch.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim <= 2:
            return int(mask.count_nonzero())
        return count_tokens(batch.get("input_ids", list(batch.values())), pad_token_id)
    if isinstance(batch, list | tuple):
        return next(filter(None, (count_tokens(part, pad_token_id) for part in batch)), 0)
    if not isinstance(batch, torch.Tensor) or batch.ndim == 0:
        return 0
    if batch.is_floating_point():
        # Embeddings have a token per position; anything else, such as an image, counts once per example.
        return batch.shape[0] * (batch.shape[1] if batch.ndim == 3 else 1)
    return batch.numel() if pad_token_id is None else int((batch != pad_token_id).sum())

"""`--max-memory-gb`: splits an update into micro-batches that fit, and then recomputes activations."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from stoker.backends.blocks import recompute_blocks
from stoker.callbacks.averaging import WeightAveraging
from stoker.data.loader import BatchIndices
from stoker.optim.shards import local
from stoker.run.run import Run
from stoker.runner.plan import Plan
from stoker.runner.task import Task
from stoker.runtime import console, memory
from stoker.runtime.errors import InputError
from stoker.runtime.world import World
from stoker.settings import TrainingSettings
from stoker.trainer import Trainer

USABLE_SHARE = 0.92
USABLE_SHARE_ON_RESUMING = 0.97
"""More, so that the noise of measuring does not change a split that has worked."""
FRAGMENTATION = 3
"""How many times what an update needs the heap may grow to, while the allocator keeps freed memory."""
MOMENTS = {"adamw": 2, "muon": 2, "sgd": 1}
"""The most that an optimizer keeps for each weight."""


def memory_cap(settings: TrainingSettings, device: torch.device, world: World) -> int:
    return min(world.gather(int(settings.max_memory_gb * 1e9) if settings.max_memory_gb else memory.available(device)))


def measures_memory(settings: TrainingSettings) -> bool:
    """Whether micro-batches are fitted to memory. Engines other than DDP have their own ways to save it."""
    return bool(settings.max_memory_gb) or (settings.backend in ("auto", "ddp") and not settings.is_sharded)


def refuse_too_large(task: Task[Any], cap: int, device: torch.device, world: World) -> None:
    """Before the model is built: its weights, gradients and optimizer state alone must fit."""
    if task.size is None:
        return
    settings = task.settings
    state = task.size.frozen_bytes + 4 * task.size.trained * (2 + MOMENTS[settings.optimizer])
    in_use = max(world.gather(memory.in_use(device)))
    need = in_use + state // (world.size if settings.is_sharded else 1)
    if need <= cap:
        return
    what = f"{task.size.trained:,} trained weights with their optimizer state"
    if in_use:
        what += f" and the {console.byte_size(in_use)} in use before the model is built"
    raise _too_large(settings, need, cap, what, can_shrink=in_use < cap)


class MicroBatchFinder:
    """Owns the size of a micro-batch, and whether activations are recomputed. The update itself never changes."""

    def __init__(self, plan: Plan, trainer: Trainer, cap: int) -> None:
        self.plan = plan
        self.trainer = trainer
        self.cap = cap
        self.device = trainer.device
        self.per_rank = math.ceil(plan.batch.examples_per_update / trainer.world.size)
        self.size = plan.batch.micro_batch_size
        self.recomputes = plan.settings.activation_checkpointing
        self.has_batch_norm = any(
            isinstance(layer, _BatchNorm) and any(weight.requires_grad for weight in layer.parameters())
            for layer in trainer.module.modules()
        )
        self.smallest = min(2 if self.has_batch_norm else 1, self.size)
        self.trained_bytes = sum(local(weight).nbytes for weight in trainer.module.parameters() if weight.requires_grad)

    def fit(self, *, is_resumed: bool) -> Plan:
        """The plan with a split that fits. A stored one is kept unless it does not."""
        settings = self.plan.settings
        wanted = min(self.size, settings.micro_batch_size or self.size)
        size = wanted
        if measures_memory(settings):
            limit = self.cap * (USABLE_SHARE_ON_RESUMING if is_resumed else USABLE_SHARE)
            size = self._search(wanted, limit)
        if size < self.size:
            self._split(size if size == wanted else self._evened(size))
        if self.size < wanted or self.recomputes != settings.activation_checkpointing:
            self._tell(f"To stay within {console.byte_size(self.cap)}")
        batch = self.plan.batch._replace(micro_batch_size=self.size, accumulation=math.ceil(self.per_rank / self.size))
        return replace(self.plan, batch=batch, settings=replace(settings, **self._record()))

    def make_room(self) -> bool:
        """After a failure to allocate: halve the micro-batch, or else recompute. False if nothing is left to try."""
        if self.size > self.smallest:
            self._split(max(self.size // 2, self.smallest))
        elif not self._recompute():
            return False
        memory.hold_no_spare_memory()
        self._tell("Memory ran out, so the update is repeated, and from here on")
        Run(self.plan.settings.output_dir).folder.amend_config(**self._record())
        if self.trainer.run_log:
            self.trainer.run_log.event("split", **self._record())
        return True

    def _search(self, wanted: int, limit: float) -> int:
        size, need = self._largest(wanted, limit)
        if not size and self._recompute():
            size, need = self._largest(wanted, limit)
        if not size:
            what = f"the model with micro-batches of {self.smallest}"
            raise _too_large(self.plan.settings, need * self.cap / limit, self.cap, what)
        return size

    def _largest(self, wanted: int, limit: float) -> tuple[int, float]:
        """The largest micro-batch within `limit`, or 0, and the last need found. None is tried that may not fit."""
        size = min(self.smallest, wanted)
        idle, need = self._measure(size, limit)
        if self._is_roomy(idle, (need - idle) * wanted / size):
            memory.keep_freed_memory()
            return wanted, need
        memory.hold_no_spare_memory()
        idle, need = self._measure(size, limit)
        if need > limit:
            return 0, need
        per_example = (need - idle) / size  # At first this includes what does not grow, so it errs on the safe side.
        while size < wanted and not self._is_roomy(idle, need - idle + per_example * (wanted - size)):
            room = int((limit - need) / max(per_example, 1))
            larger = min(wanted, 2 * size, size + max(room, size == self.smallest))
            if larger == size or (larger_need := self._measure(larger, limit)[1]) > limit:
                return size, need
            per_example = max(larger_need - need, 0) / (larger - size)
            size = larger
            need = larger_need
        if self._is_roomy(idle, need - idle + per_example * (wanted - size)):
            memory.keep_freed_memory()
        return wanted, need

    def _is_roomy(self, idle: float, growth: float) -> bool:
        return idle + FRAGMENTATION * growth < self.cap and not self.plan.settings.is_sharded

    def _measure(self, size: int, limit: float) -> tuple[float, float]:
        """What the neediest rank holds between updates, and at its peak, once the optimizer has its state."""
        plan = self.plan
        world = self.trainer.world
        averages = sum(isinstance(callback, WeightAveraging) for callback in plan.task.callbacks)
        state = self.trained_bytes * (MOMENTS[plan.settings.optimizer] + averages)
        # Gradients are held from an update's second micro-batch on.
        to_come = state + (self.trained_bytes if size < self.per_rank else 0)
        memory.release(self.device)
        before = memory.in_use(self.device)
        # A rank that broke off alone would leave the others waiting.
        guard = _stopping_above(limit - to_come, self.device) if world.size == 1 else nullcontext()
        with memory.watching_peak(self.device) as peak:
            try:
                with guard:
                    self.trainer.dry_step([_longest_batch(plan.task, size)])
                in_update: float = peak() + to_come
            except (MemoryError, RuntimeError) as error:
                if world.size > 1 or not memory.is_allocation_failure(error):
                    raise
                in_update = max(peak() + to_come, limit + 1)
        memory.release(self.device)
        # The optimizer's step holds the gradients and temporaries of their size.
        need = max(in_update, memory.in_use(self.device) + state + 2 * self.trained_bytes)
        idles, needs = zip(*world.gather((before + state, need)), strict=True)
        return max(idles), max(needs)

    def _evened(self, size: int) -> int:
        """The smallest micro-batch that takes no more forward passes."""
        return max(math.ceil(self.per_rank / math.ceil(self.per_rank / size)), self.smallest)

    def _split(self, size: int) -> None:
        self.size = self.plan.task.loader.batch_size = size
        self.trainer.grad_accumulation_steps = math.ceil(self.per_rank / size)
        if self.plan.settings.eval_batch_size is None:
            self.trainer.largest_evaluation_batch = size

    def _recompute(self) -> bool:
        if self.recomputes:
            return False
        try:
            recompute_blocks(self.trainer.unwrap_model())
        except InputError:
            return False  # The model has no blocks.
        self.recomputes = True
        return True

    def _record(self) -> dict[str, Any]:
        is_split = self.size < self.plan.batch.micro_batch_size
        return {"micro_batch_size": self.size if is_split else None, "activation_checkpointing": self.recomputes}

    def _tell(self, reason: str) -> None:
        micro_batches = math.ceil(self.per_rank / self.size)
        recomputed = ", with activation checkpointing" if self.recomputes else ""
        examples = console.counted(self.size, "example")
        console.say(f"{reason} each update is made in {micro_batches} x {examples}{recomputed}.")
        if self.size < self.plan.batch.micro_batch_size and (self.has_batch_norm or self.plan.task.mixes_examples):
            what = "BatchNorm" if self.has_batch_norm else "Mixing"
            console.say(f"{what} sees only {examples} at a time, so the split changes the updates.")


def _longest_batch(task: Task[Any], size: int) -> Any:
    """The micro-batch of `size` examples that takes the most memory."""
    dataset = task.loader.examples
    places = np.arange(min(size, len(dataset)))
    lengths = task.example_lengths
    indices = places if isinstance(lengths, int) else np.argsort(lengths, kind="stable")[::-1][places]
    return task.heaviest(BatchIndices(indices, places))


@contextmanager
def _stopping_above(limit: float, device: torch.device) -> Iterator[None]:
    """Break off a forward pass that passes `limit`, so that measuring does not break the cap itself."""

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() > 2**16 and memory.in_use(device) > limit:
            raise MemoryError
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield


def _too_large(settings: TrainingSettings, need: float, cap: int, what: str, *, can_shrink: bool = True) -> InputError:
    source = "--max-memory-gb allows" if settings.max_memory_gb else "the free memory is"
    remedies = ["a smaller model", *settings.ways_to_save_memory, "several devices with --backend fsdp"]
    advice = f"Take {', '.join(remedies)}, or more memory." if can_shrink else "No model fits, so give it more memory."
    return InputError(
        f"This run needs at least {console.byte_size(need)} of memory for {what}, and {source} "
        f"{console.byte_size(cap)}. {advice}"
    )

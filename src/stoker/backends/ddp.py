"""DistributedDataParallel: every rank holds the whole model, and gradients are averaged during backward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stoker.backends.parallel import ParallelBackend

DDP_OPTIONS: dict[str, Any] = {"find_unused_parameters": True, "gradient_as_bucket_view": True}


class LossGate(nn.Module):
    """Holds a model for DDP, but is called with the finished loss.

    DDP then sees every way in which a weight reaches the loss. A `train_step` may call the model itself, several
    times or in parts, and a loss may read weights, and none of it escapes the exchange.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        # Without one unused parameter, DDP prints advice to stop looking for them, which users cannot follow.
        self.unused = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, loss: Tensor) -> Tensor:
        return loss

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        """None, or DDP would overwrite them between the model's forward and backward passes."""
        return iter(())


class DDPBackend(ParallelBackend):
    """Wraps the model in DDP, unless it comes in a DDP of the user's own, whose settings then hold."""

    def distribute(self) -> None:
        self._own_wrapper = self.runner if isinstance(self.runner, DistributedDataParallel) else None
        self._gate: nn.Module | None = None
        self._is_last = self._has_exchanged = False
        self._known: list[tuple[Any, ...]] = []
        if self._own_wrapper is None:
            self.copy_from_main(self.module.parameters())
        else:
            self._known = self._trainable()

    def wrap(self, gate: LossGate) -> nn.Module:
        """The DDP around `gate`."""
        return DistributedDataParallel(gate, **DDP_OPTIONS)

    def inference_module(self) -> nn.Module:
        return self.runner if self._own_wrapper is None else self._own_wrapper.module

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        self._is_last, self._has_exchanged = is_last, False
        with self.world.detecting_lost_ranks():
            if self._own_wrapper is None:
                is_compiled = self.runner is not self.module or self.module._compiled_call_impl is not None
                if is_last or is_compiled:
                    self._follow_changes()
                # Within DDP's forward pass, the compiler cuts its graph at the buckets. The backward pass of one
                # whole graph would give all gradients at its end, too late to overlap their exchange.
                gate = self._gate
                is_cut = is_compiled and isinstance(gate, DistributedDataParallel)
                with cast(Any, gate)._inside_ddp_forward() if is_cut else nullcontext():
                    yield
                return
            # Its forward pass sets this again if it will exchange.
            self._own_wrapper.require_forward_param_sync = False
            with nullcontext() if is_last else self._own_wrapper.no_sync():
                yield
            self._has_exchanged = self._own_wrapper.require_forward_param_sync

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        if self._is_last and self._gate is not None:
            loss, self._has_exchanged = self._gate(loss), True
        self.run_backward(loss, retain_graph)

    def run_backward(self, loss: Tensor, retain_graph: bool) -> None:
        super().backward(loss, retain_graph)

    def finish_gradients(self) -> Sequence[Tensor]:
        exchanged = {key for key, *_ in self._known} if self._has_exchanged else set()
        self.average_by_hand([w for w in self._optimized() if w.requires_grad and id(w) not in exchanged])
        return super().finish_gradients()

    def _follow_changes(self) -> None:
        """DDP fixes its buckets when it is built, and callbacks freeze, unfreeze and move layers."""
        if (trainable := self._trainable()) != self._known:
            self._known, self._gate = trainable, None  # The old one must take its hooks off first.
            # DDP copies rank 0's weights over their equals, which must not spoil the graph of a loss that read them.
            with torch.autograd._unsafe_preserve_version_counter(tuple(self.module.parameters())):
                self._gate = self.wrap(LossGate(self.module, self.device))

    def _trainable(self) -> list[tuple[Any, ...]]:
        return [(id(w), w.device, w.dtype) for w in self.module.parameters() if w.requires_grad]

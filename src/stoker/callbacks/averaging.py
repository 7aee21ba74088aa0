"""A moving average of the weights, which often scores better than the weights themselves."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from stoker.callbacks.base import Callback, Logs, TrainerView
from stoker.optim.shards import local, placed_like, whole
from stoker.runtime.errors import InputError


class WeightAveraging(Callback):
    """Keeps an exponential moving average of the trained weights and batch statistics, and ends the fit with it.

    The decay starts low and rises to `decay`, so that a short run is not held back by its first weights.

    Args:
        decay: The share of the average that an update keeps.

    Example:
        >>> trainer.fit(loader, epochs=5, validation_data=val_loader, callbacks=[WeightAveraging(0.99)])
    """

    state_key = "WeightAveraging"

    def __init__(self, decay: float = 0.999) -> None:
        if not (isinstance(decay, Real) and 0 <= decay < 1):
            raise InputError(f"WeightAveraging got decay={decay!r}. It must be at least 0 and below 1, such as 0.999.")
        self.decay: float = decay
        self.updates: int = 0
        self._weights: list[Tensor] = []
        self._averages: list[Tensor] = []

    def on_train_begin(self, logs: Logs) -> None:
        if any(hasattr(weight, "ds_numel") for weight in self.model.parameters()):
            raise InputError("Averaging weights (--ema) does not work with ZeRO stage 3. Use a lower stage, or FSDP.")
        self._drop_gathered_copies()
        # Frozen weights are their own average, and a copy of them could be most of the memory.
        self._weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._weights += [buffer for buffer in self.model.buffers() if _can_be_averaged(buffer)]
        self.updates = 0
        self._averages = []

    @torch.no_grad()
    def on_after_update(self, logs: Logs) -> None:
        if self._averages:
            decay = min(self.decay, self.updates / (self.updates + 9))
            current = [local(weight).float() for weight in self._weights]
            torch._foreach_lerp_([local(average) for average in self._averages], current, 1 - decay)
        else:
            self._averages = [weight.detach().to(torch.float32, copy=True) for weight in self._weights]
        self.updates += 1

    def on_before_train_end(self) -> None:
        self._put_in_model(self._averages)
        self._averages = []  # They are the weights now, and what a later callback does to those stands.

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the model has the averaged weights."""
        trained = [weight.detach().clone() for weight in self._weights] if self._averages else []
        self._put_in_model(self._averages)
        try:
            yield
        finally:
            self._put_in_model(trained)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "averages": [whole(average).cpu() for average in self._averages]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A fork that freezes other parts starts its average anew.
        fits = [average.shape for average in state["averages"]] == [weight.shape for weight in self._weights]
        pairs = zip(self._weights, state["averages"], strict=True) if fits else ()
        self._averages = [placed_like(weight, average.to(weight.device)) for weight, average in pairs]
        self.updates = state["updates"] if fits else 0

    @torch.no_grad()
    def _put_in_model(self, values: list[Tensor]) -> None:
        self._drop_gathered_copies()
        for weight, value in zip(self._weights, values, strict=False):
            local(weight).copy_(local(value))

    def _drop_gathered_copies(self) -> None:
        """After a forward pass FSDP may keep whole weights, and would go on using them."""
        for module in self.model.modules():
            if reshard := getattr(module, "reshard", None):
                reshard()


@contextmanager
def averaged_weights(trainer: TrainerView) -> Iterator[None]:
    """Within the block the model has the weights to score and to save: the average, if the fit keeps one."""
    with ExitStack() as stack:
        stack.enter_context(trainer.schedule_free.evaluating())
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging):
                stack.enter_context(callback.applied())
        yield


def _can_be_averaged(buffer: Tensor) -> bool:
    """Not an attention mask, whose infinities would turn into NaN."""
    return buffer.is_floating_point() and (torch.nn.parameter.is_lazy(buffer) or bool(buffer.isfinite().all()))

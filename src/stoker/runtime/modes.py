"""Keeps a model's train and eval modes, and its running statistics, as the user meant them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards each module has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


class TrainingMode:
    """Train mode, except for the parts that the user put in eval mode, such as a frozen BatchNorm.

    Eval mode on the whole model is no such choice, since evaluations leave it so. Nor is it on a trainable part
    that came from `from_pretrained`, which is how transformers loads them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        for module in model.modules():
            was_loaded = hasattr(type(module), "from_pretrained") and any(p.requires_grad for p in module.parameters())
            if not module.training and (module is model or was_loaded):
                module.train()
        self._note_choices()

    def restore(self) -> None:
        """Undo a callback's `model.eval()` or `model.train()`."""
        if self.model.training and not any(module.training for module in self._kept):
            return
        if not self.model.training:
            self.model.train()
        if self._trainable() == self._was_trainable:
            for module in self._kept:
                module.training = False
        self._note_choices()  # Parts that were unfrozen meanwhile are meant to train.

    def refresh(self) -> None:
        """Also keep the parts that callbacks have put in eval mode since."""
        self.restore()
        self._note_choices()

    def state_dict(self) -> dict[str, list[bool]]:
        """What is frozen, which callbacks may have changed during the run."""
        return {"kept": [module in self._kept for module in self.model.modules()], "trainable": self._trainable()}

    def load_state_dict(self, state: dict[str, list[bool]]) -> None:
        for parameter, is_trainable in zip(self.model.parameters(), state["trainable"], strict=True):
            if parameter.requires_grad != is_trainable:
                parameter.requires_grad_(is_trainable)
        if len(modules := list(self.model.modules())) == len(state["kept"]):  # Not if it has gained wrappers.
            for module, is_kept in zip(modules, state["kept"], strict=True):
                module.training = not is_kept
        self._note_choices()

    def _note_choices(self) -> None:
        self._kept = [module for module in self.model.modules() if not module.training]
        self._was_trainable = self._trainable()

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.model.parameters()]


class RunningStatistics:
    """A copy of the normalisation layers' buffers, which a forward pass changes even if no update follows."""

    def __init__(self, model: nn.Module) -> None:
        tracking = (module for module in model.modules() if getattr(module, "track_running_stats", False))
        self._layers = [layer for layer in tracking if not any(map(nn.parameter.is_lazy, layer.buffers()))]
        self._copies = [buffer.clone() for buffer in self._buffers()]

    def keep(self) -> None:
        if self._copies:
            torch._foreach_copy_(self._copies, self._buffers())

    def put_back(self) -> None:
        for buffer, copy in zip(self._buffers(), self._copies, strict=True):
            buffer.data.copy_(copy)

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for layer in self._layers for buffer in layer.buffers(recurse=False)]

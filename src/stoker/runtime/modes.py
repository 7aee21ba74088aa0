"""Keeps a model's train and eval modes, and its running statistics, as the user meant them."""

import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import nn

MOST_COPIED_WEIGHTS = 2**24

_CONTAINERS = frozenset([dict, OrderedDict, list, set, deque])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards each module has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])  # An override may do more than set flags: transformers swaps its kernels there.
        for module, was_training in modes:
            module.training = was_training


def uncompiled() -> AbstractContextManager[Any]:
    """For a few calls in unusual shapes, for each of which a compiled model would be compiled again."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def leaving_no_trace(*holders: Any, with_weights: bool = False) -> Iterator[None]:
    """Afterwards these objects and their submodules have the attributes, buffers, hooks and lists that they had.

    `with_weights` is for a model that is not sharded. Sharding swaps the weights during a forward pass.
    """
    parts = [part for each in holders for part in (each.modules() if isinstance(each, nn.Module) else [each])]
    tables = [table for part in parts if type(table := getattr(part, "__dict__", None)) is dict]
    values = [value for table in tables for name, value in table.items() if with_weights or name != "_parameters"]
    values += [buffer for table in tables for buffer in table.get("_buffers", {}).values()]
    containers = [each for each in tables + values if type(each) in _CONTAINERS]
    empty = [each for each in containers if not each]  # Most of a module's tables of hooks are.
    filled = [(each, each.copy()) for each in containers if each]
    tensors = [each for each in values if type(each) is torch.Tensor]
    if with_weights:  # A codebook or a norm may set its own weights in train mode.
        weights = [weight for table in tables for weight in table.get("_parameters", {}).values()]
        tensors += _smallest([weight for weight in weights if type(weight) is nn.Parameter])
    copies = [(each, each.detach().clone()) for each in tensors if each.layout == torch.strided and not each.is_meta]
    try:
        yield
    finally:
        for container in filter(None, empty):
            container.clear()
        for container, content in filled:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(content)
        for tensor, content in copies:
            if not torch.equal(tensor, content):
                tensor.data = content


def _smallest(weights: list[nn.Parameter]) -> list[nn.Parameter]:
    """As many as can be copied without a thought for memory."""
    ordered = sorted(weights, key=torch.numel)
    totals = accumulate(map(torch.numel, ordered))
    return [weight for weight, total in zip(ordered, totals, strict=True) if total <= MOST_COPIED_WEIGHTS]


class TrainingMode:
    """Train mode, except for the parts that the user put in eval mode, such as a frozen BatchNorm.

    Eval mode on the whole model is no such choice, since evaluations leave it so. Nor is it on a trainable part
    that came from `from_pretrained`, which is how transformers loads them, unless that part runs without gradients.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._loaded = [
            part for part in model.modules() if hasattr(type(part), "from_pretrained") and not part.training
        ]
        if not model.training:
            model.train()
        for part in self._loaded:
            if not part.training and any(weight.requires_grad for weight in part.parameters()):
                part.train()
        self._note_choices()

    @contextmanager
    def finding_teachers(self) -> Iterator[None]:
        """Around the first update: a loaded part that only runs under `no_grad` goes back to its eval mode."""
        teachers: set[nn.Module] = set()
        learners: set[nn.Module] = set()

        def choose_mode(part: nn.Module, inputs: Any) -> None:
            if torch.is_grad_enabled():
                learners.add(part)
                if part in teachers:
                    part.train()
            elif part.training and part not in learners:
                teachers.add(part.eval())

        with ExitStack() as hooks:
            for part in self._loaded:
                if part is not self.model:
                    hooks.enter_context(part.register_forward_pre_hook(choose_mode))
            yield
        if teachers:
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
        for buffer, kept in zip(self._buffers(), self._copies, strict=True):
            buffer.data.copy_(kept)

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for layer in self._layers for buffer in layer.buffers(recurse=False)]

"""A table of the model's layers."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from stoker.callbacks.base import Callback, Logs
from stoker.compat.aliases import accepts_aliases
from stoker.compat.weight_files import trainable_share
from stoker.runtime.console import status
from stoker.runtime.weights import count_parameters


class Summary(Callback):
    """Prints each layer's output shape and parameter count, `depth` levels deep.

    The shapes are noted during the first real forward pass, so no batch is drawn and no random number is used for it.
    """

    @accepts_aliases
    def __init__(self, depth: int = 3, *, run_callback: bool = True) -> None:
        super().__init__(run_callback=run_callback)
        self.depth = depth
        self._shapes: dict[str, str] = {}
        self._hooks: list[RemovableHandle] = []

    def on_train_begin(self, logs: Logs) -> None:
        self._remove_hooks()
        self._shapes = {}
        if self.trainer.world.is_main:
            note = self._note_shape
            self._hooks = [layer.register_forward_hook(functools.partial(note, name)) for name, layer in self._layers()]

    def on_train_step_end(self) -> None:
        if self._hooks:
            self._remove_hooks()
            status("")
            print(self._table(), flush=True)

    def on_train_abort(self, error: BaseException) -> None:
        self._remove_hooks()

    def _layers(self) -> Iterator[tuple[str, nn.Module]]:
        for name, layer in self.model.named_modules():
            if name.count(".") < self.depth and not isinstance(layer, torch.jit.ScriptModule):
                yield name, layer

    def _note_shape(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        self._shapes.setdefault(name, shape_of(output))

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _table(self) -> str:
        rows = [("Layer", "Output shape", "Parameters")]
        for name, layer in self._layers():
            kind = type(layer).__name__
            label = f"{'  ' * (name.count('.') + 1)}{name.rpartition('.')[2]} ({kind})" if name else kind
            count = count_parameters(layer.parameters())
            rows.append((label, self._shapes.get(name, ""), f"{count:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"{label:<{widths[0]}}  {shape:<{widths[1]}}  {count:>{widths[2]}}" for label, shape, count in rows]
        return "\n".join([*lines, f"Trainable: {trainable_share(self.model)}"])


def shape_of(output: Any) -> str:
    """The shape of the first tensor in a layer's output that is more than a loss."""
    if isinstance(output, torch.Tensor):
        return str(list(output.shape)) if output.ndim else ""
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return next(filter(None, map(shape_of, parts)), "")

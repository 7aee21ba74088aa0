"""Makes a model of transformers compute its head only where there is a target, as our GPT does by itself."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from stoker.models.gpt.model import GPT
from stoker.runtime.labels import IGNORED


def score_targets_only(model: Any) -> None:
    """From now on, a call with `shift_labels` gives their mean loss, and logits for the targets alone.

    The model's own forward pass still runs, so whatever it does after the head, such as capping, is kept.
    """
    if not isinstance(model, GPT):
        hooks = _Hooks()
        model.register_forward_pre_hook(hooks.take_labels, with_kwargs=True)
        model.get_output_embeddings().register_forward_pre_hook(hooks.pick_positions)
        model.register_forward_hook(hooks.add_loss, prepend=True)


class _Hooks:
    def __init__(self) -> None:
        self._labels: Tensor | None = None

    def take_labels(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._labels = kwargs.get("shift_labels")
        if self._labels is None:
            return args, kwargs
        inputs = {name: value for name, value in kwargs.items() if name not in ("labels", "shift_labels")}
        return args, inputs | {"use_cache": False}

    def pick_positions(self, head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return args if self._labels is None else (args[0][self._labels != IGNORED][None], *args[1:])

    def add_loss(self, model: nn.Module, args: Any, output: Any) -> Any:
        if self._labels is not None:
            output["loss"] = F.cross_entropy(output.logits[0].float(), self._labels[self._labels != IGNORED])
        return output

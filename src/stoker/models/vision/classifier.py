"""A network together with what gives its input and output meaning, and its form on disk."""

import copy
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.models.gpt.config import GPTConfig
from stoker.models.vision.convnet import ConvNet, ConvNetConfig
from stoker.models.vision.patch_gpt import PatchGPT
from stoker.models.vision.preprocessing import Preprocessing
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json, write_json
from stoker.runtime.weights import WEIGHTS_FILE, read_weights

MODEL_FORMAT = 2  # Only a model with several labels needs it: a reader of format 1 would take its scores for a softmax.
MULTI_LABEL = "multi_label_classification"  # transformers' `problem_type`.
CONVNET, PATCH_GPT = "stoker-convnet", "stoker-patch-gpt2"

_NEW_LAYER_BOOST = 10.0
_BLOCK_NAME = re.compile(r".*?\.\d+\.")


@dataclass(frozen=True)
class Classifier:
    """A model, the names of its classes, and the preparation of its input."""

    model: Any
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    loaded: frozenset[str] = frozenset()
    """The names of the weights that came from a trained model."""
    multi_label: bool = False
    """Whether each class is a yes or no of its own, by the sign of its logit."""
    label_separator: str | None = None
    """What stood between an image's labels in the table that the model was trained on."""

    @property
    def new_weights(self) -> list[str]:
        return [name for name in self.model.state_dict() if name not in self.loaded]

    def describe(self, folder: Path) -> None:
        """Write everything of a model folder but the weights."""
        self.preprocessing.save(folder)
        labelling = {"problem_type": MULTI_LABEL, "label_separator": self.label_separator} if self.multi_label else {}
        if isinstance(self.model, ConvNet | PatchGPT):
            about = {
                "format_version": MODEL_FORMAT if self.multi_label else 1,
                "id2label": dict(enumerate(self.classes)),
            }
            write_json(folder / "config.json", _own_config(self.model) | about | labelling)
            return
        config = copy.deepcopy(self.model.config)
        config.update({"dtype": torch.float32, "problem_type": None} | labelling)
        if config.model_type == "timm_wrapper":  # Its image processor reads this, and not the file beside it.
            config.pretrained_cfg = self.preprocessing.for_timm(config.pretrained_cfg)
        config.to_json_file(folder / "config.json")

    def freeze_backbone(self) -> None:
        """Leave to train only the head, or for GPT-2's blocks the layers around them."""
        backbone = self._backbone()
        backbone.requires_grad_(False)

        def hold_batch_statistics(*_: object) -> None:
            backbone.eval()

        self.model.register_forward_pre_hook(hold_batch_statistics)

    def lr_scale(self, layer_decay: float) -> Callable[[str], float]:
        """Each parameter's factor on the learning rate: `layer_decay` once for every block between it and the head.

        New layers beside trained ones have everything still to learn, and get ten times the learning rate instead.
        """
        names = [name for name, _ in self.model.named_parameters()]
        inside = {id(parameter) for parameter in self._backbone().parameters()}
        blocks = {
            name: match[0]
            for name, parameter in self.model.named_parameters()
            if id(parameter) in inside and (match := _BLOCK_NAME.match(name))
        }
        order = list(dict.fromkeys(blocks.values()))
        fine_tuning = any(name in self.loaded and self.model.get_parameter(name).requires_grad for name in blocks)
        scales, above = {}, len(order) + 1
        for name in names:
            if name in blocks:
                above = len(order) - order.index(blocks[name])
            elif above == 1:  # Past the last block.
                above = 0
            scales[name] = _NEW_LAYER_BOOST if fine_tuning and name not in self.loaded else layer_decay**above
        return scales.__getitem__

    def _backbone(self) -> nn.Module:
        if isinstance(self.model, ConvNet):
            return self.model.blocks
        if isinstance(self.model, PatchGPT):
            return self.model.h
        if self.model.base_model is not self.model:
            return self.model.base_model
        return max(self.model.children(), key=lambda part: sum(weight.numel() for weight in part.parameters()))


def class_scores(output: Any) -> Tensor:
    """The logits in the output of any of the models, in fp32."""
    return (output if isinstance(output, Tensor) else output.logits).float()


def is_own_classifier(folder: Path) -> bool:
    """Whether the folder holds a `convnet` or a `gpt2` classifier, rather than a model of transformers'."""
    return read_json(folder / "config.json").get("model_type") in (CONVNET, PATCH_GPT)


def load_own_classifier(
    folder: Path, classes: tuple[str, ...] | None = None, dropout: float | None = None
) -> Classifier:
    """What `Classifier.describe` and the weights say; with other `classes`, under a new head."""
    stored, state = read_json(folder / "config.json"), read_weights(folder / WEIGHTS_FILE)
    check_format_version(stored.get("format_version"), MODEL_FORMAT, folder / "config.json")
    try:
        own_classes = tuple(stored["id2label"][str(number)] for number in range(len(stored["id2label"])))
        shape = stored["network"] | ({} if dropout is None else {"dropout": dropout})
        classes = classes or own_classes
        model: nn.Module
        if stored["model_type"] == CONVNET:
            model = ConvNet(ConvNetConfig(**shape), len(classes))
        else:
            model = PatchGPT(GPTConfig(**shape), stored["patch_size"], len(classes))
        new_head = model.get_submodule("head").state_dict(prefix="head.") if classes != own_classes else {}
        model.load_state_dict(state | new_head)
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{folder}: config.json is damaged or does not fit the weights ({error}). Export the model again."
        ) from error
    return Classifier(
        model.eval(),
        classes,
        Preprocessing.load(folder),
        loaded=frozenset(state.keys() - new_head.keys()),
        multi_label=stored.get("problem_type") == MULTI_LABEL,
        label_separator=stored.get("label_separator"),
    )


def _own_config(model: ConvNet | PatchGPT) -> dict[str, Any]:
    kind = (
        {"model_type": CONVNET}
        if isinstance(model, ConvNet)
        else {"model_type": PATCH_GPT, "patch_size": model.patch_size}
    )
    return kind | {"network": asdict(model.config)}

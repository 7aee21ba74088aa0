"""Image models of transformers: loading them, giving them a new head, and changing their input size."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from stoker.data.readers import some_of
from stoker.models.vision.classifier import MULTI_LABEL, Classifier
from stoker.models.vision.preprocessing import PROCESSOR_FILE, Preprocessing
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json
from stoker.runtime.hub import NO_DOWNLOADED_CODE, quiet_transformers

_NEW_HEAD_STD = 1e-3  # Nearly uniform predictions at first, so that early gradients do not wreck the backbone.


def load_pretrained(folder: Path) -> Classifier:
    """A whole classifier, ready to predict."""
    config = _read_config(folder)
    model, new, _ = _load_weights(folder, config)
    if new:
        raise InputError(
            f"The model in {folder} has no weights for {some_of(new)}, so it can't name classes. "
            "Train a head on it with `stoker classify --model`."
        )
    if not _has_processor(folder, config):
        raise InputError(
            f"{folder} has no {PROCESSOR_FILE}, which says how the model's images are resized and normalised. Copy "
            "it from the model that this one was trained from, or save the image processor there."
        )
    return Classifier(
        model,
        _classes(config),
        _preprocessing(folder, config),
        loaded=frozenset(model.state_dict()),
        multi_label=config.problem_type == MULTI_LABEL,
        label_separator=getattr(config, "label_separator", None),
    )


def load_for_training(
    folder: Path, classes: tuple[str, ...] | None, size: int | None, dropout: float | None
) -> Classifier:
    """The backbone under a head for `classes`, which is the stored one only if its classes are the same."""
    config = _read_config(folder)
    classes = classes or _classes(config)
    keeps_head = _classes(config) == classes
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: number for number, name in enumerate(classes)}
    model, new, unused = _load_weights(folder, config)
    if not keeps_head:
        new = sorted({*new, *_reset_head(model)})
    loaded = frozenset(model.state_dict().keys() - set(new))
    if not loaded:
        raise InputError(f"None of the weights in {folder} fit its config.json. Use files that were saved together.")
    if unused:
        console.say(f"Not used from the stored model: {some_of(unused)}.")

    preprocessing = _preprocessing(folder, config)
    if size not in (None, preprocessing.size):
        assert size is not None
        preprocessing = replace(preprocessing, size=size, edge=size * preprocessing.edge // preprocessing.size)
        model = _with_positions_for(model, size)
    _check_runs(model, preprocessing.size)
    if dropout is not None:
        _set_dropout(model, dropout)
    model.config.architectures = [type(model).__name__]
    return Classifier(model, classes, preprocessing, loaded)


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    """Our own report replaces that of transformers, and its many kinds of error become one."""
    try:
        with quiet_transformers():
            yield
    except Exception as error:
        raise InputError(f"Cannot load the model in {folder}: {' '.join(str(error).split())}") from error


def _read_config(folder: Path) -> Any:
    stored = read_json(folder / "config.json")
    kind = stored.get("model_type", "timm_wrapper" if "pretrained_cfg" in stored else None)
    if kind not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise InputError(
            f"{folder} holds a {kind!r} model, which transformers has no image classifier for. Use a run of "
            "`stoker classify` or a model such as facebook/dinov2-small; code that comes with a model is never run."
        )
    with _loading(folder):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _classes(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label.get(number, number)) for number in range(config.num_labels))


def _load_weights(folder: Path, config: Any) -> tuple[Any, list[str], list[str]]:
    """The model, the names of its weights that the folder did not fill, and those of the folder's that are left."""
    with _loading(folder):
        model, report = AutoModelForImageClassification.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **NO_DOWNLOADED_CODE,
        )
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    new = {name for name in new if not name.endswith("num_batches_tracked")}
    return model.eval(), sorted(new), sorted(report["unexpected_keys"])


def _reset_head(model: Any) -> list[str]:
    """A head of the right shape loads without complaint, though it was trained for other classes."""
    backbone = set(model.base_model.modules()) if model.base_model is not model else set()
    names = []
    for name, layer in model.named_modules():
        is_head = isinstance(layer, nn.Linear) and layer.out_features == model.config.num_labels
        if is_head and layer not in backbone and (backbone or "classifier" in name):
            nn.init.normal_(layer.weight, std=_NEW_HEAD_STD)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
            names += layer.state_dict(prefix=f"{name}.")
    return names


def _has_processor(folder: Path, config: Any) -> bool:
    return (folder / PROCESSOR_FILE).exists() or config.model_type == "timm_wrapper"  # timm's is in its config.


def _preprocessing(folder: Path, config: Any) -> Preprocessing:
    if not _has_processor(folder, config):
        size = config.image_size if isinstance(getattr(config, "image_size", None), int) else 224
        console.say(f"{folder} has no {PROCESSOR_FILE}, so it is trained at {size} pixels, normalised as for ImageNet.")
        return Preprocessing(size, size)
    if config.model_type == "timm_wrapper" and (folder / PROCESSOR_FILE).exists():
        with suppress(InputError):  # 0.1.0 wrote the size that it trained at only here.
            return Preprocessing.load(folder)
    with _loading(folder):
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        # Processors spell their colour arithmetic in many ways, so it is measured on plain pictures.
        swatches = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
        pixels = processor(swatches, return_tensors="pt")["pixel_values"]
        size = min(pixels.shape[-2:])
        black, white, red = pixels[:, :, size // 2, size // 2].double().numpy()
        edge, stretch = _resize_rule(processor, size)
    std = 1 / (white - black)
    return Preprocessing(
        size,
        edge,
        stretch,
        resample=int(getattr(processor, "resample", None) or Image.Resampling.BICUBIC),
        mean=tuple((np.round(-black * std, 6) + 0.0).tolist()),
        std=tuple(np.round(std, 6).tolist()),
        bgr=bool(red[0] == black[0]),
    )


def _resize_rule(processor: Any, size: int) -> tuple[int, bool]:
    """The edge that the processor resizes to before it crops, and whether it gives up the aspect ratio."""
    stored = processor.to_dict()
    edges = stored.get("size") or {}
    if stored.get("crop_pct"):
        return (int(size / stored["crop_pct"]), False) if size < 384 else (size, True)  # ConvNeXt's rule.
    return max(size, edges.get("shortest_edge") or edges.get("height") or size), "height" in edges


def _with_positions_for(model: Any, size: int) -> Any:
    """A vision transformer with its grid of positions resampled, so that stock transformers takes the new size too."""
    config, state = model.config, model.state_dict()
    tables = [name for name, weight in state.items() if name.endswith("position_embeddings") and weight.dim() == 3]
    patch, stored_size = getattr(config, "patch_size", None), getattr(config, "image_size", None)
    if len(tables) != 1 or not isinstance(patch, int) or not isinstance(stored_size, int) or size < patch:
        return model
    table, cells = state[tables[0]], (stored_size // patch) ** 2
    grid = table[:, -cells:].mT.unflatten(-1, (math.isqrt(cells), -1))
    grid = F.interpolate(grid, size=(size // patch,) * 2, mode="bicubic").flatten(2).mT
    state[tables[0]] = torch.cat([table[:, :-cells], grid], dim=1)
    config.image_size = size
    with _loading(Path(config.name_or_path)):  # Unlike the constructor, this spends no time on random weights.
        resized, report = type(model).from_pretrained(
            None,
            config=config,
            state_dict=state,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **NO_DOWNLOADED_CODE,
        )
    if report["mismatched_keys"] or report["missing_keys"]:
        raise InputError(f"This model has weights that fit only {stored_size} pixels. Leave out --input-size.")
    return resized.eval()


def _check_runs(model: Any, size: int) -> None:
    try:
        with torch.no_grad():
            model(torch.zeros(1, 3, size, size))
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"This model does not take RGB images of {size} pixels ({error}). Change or leave out --input-size."
        ) from error


def _set_dropout(model: nn.Module, rate: float) -> None:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Dropout)]
    for layer in layers:
        layer.p = rate
    if rate and not layers:
        console.say("This model has no dropout layers, so --dropout does nothing.")

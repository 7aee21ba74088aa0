"""A classifier as ONNX, with all that a program needs to prepare its input and read its output."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from stoker.exporting.checking import compare, probe_pixels
from stoker.exporting.destination import new_files
from stoker.models.vision.classifier import Classifier, class_scores
from stoker.models.vision.loading import load_classifier
from stoker.models.vision.preprocessing import MAX_ASPECT, Preprocessing
from stoker.runtime.errors import InputError

INPUT = "pixel_values"
OUTPUT = "logits"


def export_onnx(source: Path, path: Path) -> float:
    """Write the classifier in the folder `source`, and return how far ONNX Runtime's logits are from its own."""
    with new_files(path) as temporary:
        classifier = load_classifier(source)
        network = _Logits(classifier.model).eval()
        pixels = probe_pixels(classifier.preprocessing.size)
        with torch.no_grad():
            expected = network(pixels)
        program = _convert(network, pixels[:2])
        _forget_source_lines(program.model)
        program.model.metadata_props.update(_metadata(classifier))
        program.save(temporary / path.name)
        # Neither batch has the size that was traced.
        found = _run(temporary / path.name, [pixels, pixels[:1]])
        return compare(found, torch.cat([expected, expected[:1]]), "fp32")


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return class_scores(self.model(pixel_values))


def _convert(network: nn.Module, pixels: Tensor) -> Any:
    try:
        with _quietly():
            return torch.onnx.export(
                network,
                (pixels,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot turn this model into ONNX ({cause}). Export a model folder instead.") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals and of packages that are not needed. The check says what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _forget_source_lines(model: Any) -> None:
    """The exporter notes where each operation came from, with the paths of this machine."""
    for node in model.graph.all_nodes():
        node.metadata_props.clear()


def _metadata(classifier: Classifier) -> dict[str, str]:
    return {
        "classes": json.dumps(classifier.classes, ensure_ascii=False),
        "activation": "sigmoid" if classifier.multi_label else "softmax",
        "preprocessing": json.dumps(_steps(classifier.preprocessing)),
    }


def _steps(preprocessing: Preprocessing) -> dict[str, Any]:
    """In the order in which they are applied, and in the words of transformers' image processors where it has them."""
    edge = preprocessing.edge
    return {
        "jpeg_draft_size": 2 * edge,
        "exif_transpose": True,
        "background": "white",
        "max_aspect_ratio": None if preprocessing.stretch else MAX_ASPECT,
        "size": {"height": edge, "width": edge} if preprocessing.stretch else {"shortest_edge": edge},
        "resample": Image.Resampling(preprocessing.resample).name.lower(),
        "crop_size": {"height": preprocessing.size, "width": preprocessing.size},
        "channel_order": "BGR" if preprocessing.bgr else "RGB",
        "rescale_factor": 1 / 255,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }


def _run(path: Path, batches: list[Tensor]) -> Tensor:
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return torch.cat([torch.from_numpy(session.run([OUTPUT], {INPUT: batch.numpy()})[0]) for batch in batches])
    except Exception as error:  # Its errors share no base class.
        raise InputError(f"ONNX Runtime cannot run this model ({error}). Export a model folder instead.") from error

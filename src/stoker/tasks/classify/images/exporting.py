"""What an export needs to know of an image classifier: its check, its model card, and its ONNX file's metadata."""

import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from stoker.exporting.card import names_section, usage_section
from stoker.exporting.onnx import write_onnx
from stoker.models.vision.classifier import Classifier, class_scores, is_own_classifier
from stoker.models.vision.preprocessing import MAX_ASPECT, Preprocessing

_PROGRAM = """\
{imports}

image = Image.new("RGB", (256, 256), "green")  # Or: Image.open("photo.jpg")
pixels = AutoImageProcessor.from_pretrained(".")(image, return_tensors="pt")["pixel_values"]
logits = {logits}
classes = json.loads(Path("config.json").read_bytes())["id2label"]
for index, probability in enumerate(logits[0].{activation}.tolist()):
    print(classes[str(index)], round(probability, 4))"""

_IMPORTS = "import json\nfrom pathlib import Path\n\nfrom PIL import Image\n"


@torch.no_grad()
def probe_logits(classifier: Classifier) -> Tensor:
    return class_scores(classifier.model(_probe_pixels(classifier)))


def card_sections(classifier: Classifier, folder: Path) -> list[str]:
    if is_own_classifier(folder):
        imports = "from stoker import load_model\nfrom transformers import AutoImageProcessor"
        logits = 'load_model(".")(pixels)'
    else:
        imports = "from transformers import AutoImageProcessor, AutoModelForImageClassification"
        logits = 'AutoModelForImageClassification.from_pretrained(".")(pixels).logits'
    activation = "sigmoid()" if classifier.multi_label else "softmax(0)"
    program = _PROGRAM.format(imports=_IMPORTS + imports, logits=logits, activation=activation)
    return [*names_section("Classes", classifier.classes), *usage_section(program)]


def export_classifier(classifier: Classifier, path: Path, dtype: str | None) -> float:
    """With all that a program needs to prepare its input and read its output."""
    metadata = {
        "classes": json.dumps(classifier.classes, ensure_ascii=False),
        "activation": "sigmoid" if classifier.multi_label else "softmax",
        "preprocessing": json.dumps(_steps(classifier.preprocessing)),
    }
    return write_onnx(_Logits(classifier.model), {"pixel_values": _probe_pixels(classifier)}, metadata, path, dtype)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return class_scores(self.model(pixel_values))


def _probe_pixels(classifier: Classifier) -> Tensor:
    size = classifier.preprocessing.size
    return torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0))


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

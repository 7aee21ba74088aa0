"""How a picture becomes a model's input, stored in the form that transformers' image processors read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, write_json

PROCESSOR_FILE = "preprocessor_config.json"
MAX_ASPECT = 3  # Only the middle of a longer strip is kept, so that no image takes unbounded room.

Pixels = NDArray[np.uint8]  # Height x width x RGB.


@dataclass(frozen=True)
class Preprocessing:
    """Resize so that the shorter edge is `edge`, take the central square of `size`, and normalise."""

    size: int
    edge: int
    stretch: bool = False  # Resize both edges to `edge` instead.
    resample: int = int(Image.Resampling.BICUBIC)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False

    def shrink(self, image: Image.Image) -> Image.Image:
        """What is worth caching: the image at the size that `frame` resizes to, but never enlarged."""
        if not self.stretch and max(image.size) > MAX_ASPECT * min(image.size):
            longest = MAX_ASPECT * min(image.size)
            image = _centre(image, min(image.width, longest), min(image.height, longest))
        width, height = self._resized(image)
        return image.resize((width, height), self.resample) if width * height < image.width * image.height else image

    def frame(self, pixels: Pixels) -> Pixels:
        """The view of a shrunk image that evaluation and prediction use."""
        if pixels.shape[:2] == (self.size, self.size) == (self.edge, self.edge):
            return pixels
        image = Image.fromarray(pixels)
        return np.asarray(_centre(image.resize(self._resized(image), self.resample), self.size, self.size))

    def normalise(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        """Batch x height x width x RGB in 0..255 to batch x channel x height x width, channels last in memory."""
        rows = batch[..., ::-1] if self.bgr else batch
        # Broadcasting over whole rows is many times faster than over three channels.
        scale = np.tile(1 / (255 * np.array(self.std)), batch.shape[2]).astype(np.float32)
        shift = np.tile(np.array(self.mean) / self.std, batch.shape[2]).astype(np.float32)
        values = rows.reshape(*batch.shape[:2], -1).astype(np.float32)
        values *= scale
        values -= shift
        return values.reshape(batch.shape).transpose(0, 3, 1, 2)

    def save(self, folder: Path) -> None:
        """Write a file from which `AutoImageProcessor` does the same."""
        square = {"height": self.edge, "width": self.edge}
        stored = {
            # Both are plain resize, crop and normalise; the first can also swap the channels.
            "image_processor_type": "MobileViTImageProcessor" if self.bgr else "BitImageProcessor",
            "do_convert_rgb": True,
            "do_resize": True,
            "size": square if self.stretch else {"shortest_edge": self.edge},
            "resample": self.resample,
            "do_center_crop": True,
            "crop_size": {"height": self.size, "width": self.size},
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": not self.bgr,
            "image_mean": list(self.mean),
            "image_std": list(self.std),
        }
        write_json(folder / PROCESSOR_FILE, stored | ({"do_flip_channel_order": True} if self.bgr else {}))

    def for_timm(self, pretrained_cfg: dict[str, Any]) -> dict[str, Any]:
        """A timm model's `pretrained_cfg`, changed to describe this preparation."""
        kept = {name: value for name, value in pretrained_cfg.items() if not name.startswith("test_")}
        return kept | {
            "input_size": [3, self.size, self.size],
            "crop_pct": self.size / self.edge,
            "crop_mode": "squash" if self.stretch else "center",
            "interpolation": Image.Resampling(self.resample).name.lower(),
            "mean": list(self.mean),
            "std": list(self.std),
        }

    @classmethod
    def load(cls, folder: Path) -> "Preprocessing":
        """Read what `save` wrote."""
        stored = read_json(folder / PROCESSOR_FILE)
        try:
            return cls(
                size=stored["crop_size"]["height"],
                edge=stored["size"].get("shortest_edge") or stored["size"]["height"],
                stretch="height" in stored["size"],
                resample=stored["resample"],
                mean=tuple(stored["image_mean"]),
                std=tuple(stored["image_std"]),
                bgr=stored.get("do_flip_channel_order", False),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder / PROCESSOR_FILE} is damaged ({error!r}). Export the model again.") from error

    def _resized(self, image: Image.Image) -> tuple[int, int]:
        if self.stretch:
            return self.edge, self.edge
        shorter = min(image.size)
        return self.edge * image.width // shorter, self.edge * image.height // shorter


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))

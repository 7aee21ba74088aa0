"""The names and labels of a run's images, kept beside their pixels so that the run needs the files no more."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, write_json
from stoker.tasks.classify.images.cache import ImageCache
from stoker.tasks.classify.images.dataset import ImageSet, label_array

SETS_FORMAT = 1
CACHE_FOLDER = "images"
_SETS_FILE = "image_sets.json"


@dataclass(frozen=True)
class ImageSets:
    """The images of a run, with what the model was built by and what was said of them."""

    train: ImageSet
    val: ImageSet | None
    edge: int | None
    """The usual shorter edge of the files."""
    notes: list[str]

    def save(self, folder: Path) -> None:
        self.train.cache.copy_to(folder / CACHE_FOLDER)
        content = {
            "format_version": SETS_FORMAT,
            "cache": self.train.cache.key,
            "classes": self.train.classes,
            "multi_label": self.train.multi_label,
            "edge": self.edge,
            "notes": self.notes,
            "train": _described(self.train),
            "val": _described(self.val) if self.val else None,
        }
        write_json(folder / _SETS_FILE, content)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None where they are damaged, or were never saved, as in a run of 0.1.0."""
        try:
            stored = read_json(folder / _SETS_FILE)
            cache = ImageCache.open(folder / CACHE_FOLDER, stored["cache"])
            if cache is None or stored["format_version"] != SETS_FORMAT:
                return None
            val = _restored(stored, "val", cache) if stored["val"] else None
            return cls(_restored(stored, "train", cache), val, stored["edge"], stored["notes"])
        except (InputError, LookupError, TypeError, ValueError):
            return None


def _described(images: ImageSet) -> dict[str, Any]:
    numbers = [np.flatnonzero(own).tolist() if images.multi_label else [own] for own in images.labels.tolist()]
    return {"rows": images.rows.tolist(), "names": images.names, "labels": numbers}


def _restored(stored: dict[str, Any], split: str, cache: ImageCache) -> ImageSet:
    classes = tuple(stored["classes"])
    rows = np.arange(len(cache))[stored[split]["rows"]]
    labels = label_array(stored[split]["labels"], len(classes), stored["multi_label"])
    return ImageSet(cache, rows, stored[split]["names"], labels, classes)

"""Find validation images that show the same picture as a training image."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.data.loader import Integers
from stoker.tasks.classify.images.cache import ImageCache

_SKETCH_EDGE = 16
_SAME_PICTURE = 0.999  # The correlation of two sketches. Saving or scaling a photo again stays above it.
_MOST_PAIRS = 10**9  # Some ten seconds. Beyond it, only identical pixels are looked for.
_BLOCK = 2048


def find_duplicates(cache: ImageCache, train_rows: Integers, val_rows: Integers) -> dict[int, int]:
    """For places in `val_rows`, the place in `train_rows` of a copy, also one in another size or quality."""
    found = _alike(cache, train_rows, val_rows) if len(train_rows) * len(val_rows) <= _MOST_PAIRS else {}
    seen = {picture: place for place, picture in enumerate(cache.pictures[train_rows].tolist())}
    pictures = enumerate(cache.pictures[val_rows].tolist())
    return found | {place: seen[picture] for place, picture in pictures if picture in seen}


def _alike(cache: ImageCache, train_rows: Integers, val_rows: Integers) -> dict[int, int]:
    held = _sketches(cache, val_rows)
    found = {}
    for start in range(0, len(train_rows), _BLOCK):
        trained = _sketches(cache, train_rows[start : start + _BLOCK])
        for first in range(0, len(held), _BLOCK):
            correlations = held[first : first + _BLOCK] @ trained.T
            for place in np.flatnonzero(correlations.max(1) > _SAME_PICTURE).tolist():
                found[first + place] = start + int(correlations[place].argmax())
    return found


def _sketches(cache: ImageCache, rows: Integers) -> NDArray[np.float32]:
    """Each image as a few grey levels, without its brightness and contrast. A blank one is like no other."""
    size = (_SKETCH_EDGE, _SKETCH_EDGE)
    small = (Image.fromarray(cache[row]).convert("L").resize(size, Image.Resampling.BILINEAR) for row in rows)
    levels = np.stack([np.asarray(image, np.float32).ravel() for image in small])
    levels -= levels.mean(1, keepdims=True)
    return levels / np.linalg.norm(levels, axis=1, keepdims=True).clip(min=1)

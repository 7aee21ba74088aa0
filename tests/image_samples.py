"""Small pictures and folders for the image tests."""

import io

import numpy as np
from PIL import Image

COLOURS = {"a": (220, 30, 30), "b": (30, 220, 30), "c": (30, 30, 220)}


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def picture(colour=(128, 128, 128), seed=0, size=(16, 16)):
    """A plain colour under a little noise, so that no two are the same."""
    noise = np.random.default_rng(seed).integers(-25, 25, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def write_classes(folder, counts, size=(16, 16)):
    """`counts` maps a subfolder such as "train/a" to its number of images; the last letter picks the colour."""
    for number, (name, count) in enumerate(counts.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture(COLOURS.get(name[-1], (128, 128, 128)), [number, index], size).save(folder / name / f"{index}.png")
    return folder

"""Small pictures and folders for the image tests."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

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


def write_drawings(folder, draw, classes, count, size=32, seed=0):
    """`count` images of each class: a dark figure on a light, noisy ground, by one of the functions below."""
    random = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            image = picture(random.integers(140, 230, 3), random.integers(2**32), (size, size))
            draw(ImageDraw.Draw(image), tuple(random.integers(0, 90, 3).tolist()), name, size, random)
            image.save(folder / name / f"{index}.png")
    return folder


def arrow(pen, ink, name, size, random):
    half = size * random.uniform(0.2, 0.4)
    centre = random.uniform(half, size - half, 2)
    corners = np.array([1, 0.3 + 0.5j, 0.3 + 0.12j, -1 + 0.12j, -1 - 0.12j, 0.3 - 0.12j, 0.3 - 0.5j])
    corners = complex(*centre) + half * corners * {"right": 1, "down": 1j, "left": -1, "up": -1j}[name]
    pen.polygon([(corner.real, corner.imag) for corner in corners], fill=ink)


def letter(pen, ink, name, size, random):
    font = ImageFont.load_default(size * random.uniform(0.5, 0.8))
    pen.text(tuple(size * random.uniform(0.35, 0.65, 2)), name, fill=ink, font=font, anchor="mm")


def dot_in_row(pen, ink, name, size, random):
    """The class is the row, from 0 to 3."""
    centre = random.uniform(0.15, 0.85), 0.1 + 0.2 * (int(name) + random.uniform(0.15, 0.85))
    pen.circle([size * share for share in centre], size * 0.06, fill=ink)


def dot_of_size(pen, ink, name, size, random):
    pen.circle((size * random.uniform(0.3, 0.7, 2)).tolist(), size * 0.1 * 1.3 ** int(name), fill=ink)

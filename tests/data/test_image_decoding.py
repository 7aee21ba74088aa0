"""Every kind of file becomes the picture that a viewer shows, or is refused with its cause."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from image_samples import encoded, picture
from PIL import Image, ImageOps, PngImagePlugin

from stoker.tasks.classify.images import files
from stoker.tasks.classify.images.files import BrokenImageError, decode_image

HEIC = Path(__file__).with_name("red_over_blue.heic")  # Stored on its side, as a phone held upright does.


def first_pixel(image, kind="PNG", **options):
    return decode_image(encoded(image, kind, **options)).getpixel((0, 0))


def png_claiming(width, height):
    data = bytearray(encoded(picture()))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def with_orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def test_exif_orientation_6_turns_4x2_into_2x4():
    assert decode_image(encoded(picture(size=(4, 2)), "JPEG", exif=with_orientation(6))).size == (2, 4)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_each_orientation_is_applied_once(kind):
    stored = picture(size=(4, 2))
    x = np.asarray(stored)
    upright = [
        x,
        x[:, ::-1],
        x[::-1, ::-1],
        x[::-1],
        x.swapaxes(0, 1),
        np.rot90(x, -1),
        np.rot90(x[:, ::-1], -1),
        np.rot90(x),
    ]
    for value, expected in enumerate(upright, 1):
        assert np.array_equal(
            decode_image(encoded(stored, kind, exif=with_orientation(value), lossless=True)), expected
        )


@pytest.mark.filterwarnings("ignore")
def test_damaged_metadata_does_not_spoil_a_photo():
    assert decode_image(encoded(picture(), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xffjunk")).size == (16, 16)


def with_text(size):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "x" * size, zip=True)
    return metadata


@pytest.mark.sweep
def test_a_png_with_megabytes_of_metadata_is_read_up_to_a_limit():
    for metadata in ({"pnginfo": with_text(3_000_000)}, {"icc_profile": bytes(3_000_000)}):
        assert np.array_equal(decode_image(encoded(picture(), **metadata)), picture())
    with pytest.raises(BrokenImageError, match="metadata is over the limit"):
        decode_image(encoded(picture(), pnginfo=with_text(70_000_000), compress_level=1))


def test_a_heic_photo_comes_out_upright():
    pytest.importorskip("pi_heif")
    image = decode_image(HEIC.read_bytes(), needed_edge=8)
    assert image.size == (32, 64)
    assert image.getpixel((16, 8)) == pytest.approx((220, 30, 30), abs=5)
    assert image.getpixel((16, 56)) == pytest.approx((30, 30, 220), abs=5)


def test_a_heic_photo_names_the_extra_that_is_missing(monkeypatch):
    monkeypatch.setattr(files, "_readable_formats", lambda: ["JPEG", "PNG"])
    with pytest.raises(BrokenImageError, match=r"stoker\[heic\]"):
        decode_image(HEIC.read_bytes())


@pytest.mark.parametrize("kind", ["TIFF", "JPEG"])
def test_cmyk_red_is_red(kind):
    assert first_pixel(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), kind) == (255, 0, 0)


@pytest.mark.parametrize(
    ("level", "kind"),
    [
        (np.uint16(32896), "PNG"),
        (np.uint16(32896), "TIFF"),
        (np.uint16(32896), "PPM"),
        (np.int32(32896), "TIFF"),
        (np.float32(0.502), "TIFF"),
    ],
)
def test_deep_grey_is_scaled_not_clipped(level, kind):
    assert first_pixel(Image.fromarray(np.full((2, 2), level)), kind) == (128, 128, 128)


def test_a_dark_16_bit_image_stays_dark():
    assert first_pixel(Image.fromarray(np.full((2, 2), 257, np.uint16))) == (1, 1, 1)


@pytest.mark.parametrize(
    ("image", "kind", "options"),
    [
        (Image.new("RGBA", (2, 2), (200, 0, 0, 0)), "PNG", {}),
        (Image.new("RGBA", (2, 2), (200, 0, 0, 0)), "TIFF", {}),
        (Image.new("LA", (2, 2), (7, 0)), "PNG", {}),
        (Image.new("P", (2, 2), (200, 0, 0)), "GIF", {"transparency": 0}),
        (Image.new("RGB", (2, 2), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}),
        (Image.fromarray(np.full((2, 2), 300, np.uint16)), "PNG", {"transparency": 300}),
    ],
)
def test_a_transparent_pixel_is_white(image, kind, options):
    assert first_pixel(image, kind, **options) == (255, 255, 255)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_the_first_half_of_a_file_is_broken(kind):
    data = encoded(picture(size=(128, 128)), kind)
    assert decode_image(data).size == (128, 128)
    with pytest.raises(BrokenImageError):
        decode_image(data[: len(data) // 2], needed_edge=16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (png_claiming(10_000, 9_000), "80 megapixels"),
        (png_claiming(60_000, 60_000), "80 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(BrokenImageError, match=cause):
        decode_image(data)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.integers(0, 10_000), st.integers(0, 255))
def test_a_changed_byte_gives_a_picture_or_a_refusal(kind, place, value):
    data = bytearray(encoded(picture(), kind))
    data[place % len(data)] = value
    try:
        assert decode_image(bytes(data)).mode == "RGB"
    except BrokenImageError as error:
        assert str(error)


def test_the_exif_photos_all_come_out_upright(shared_data):
    paths = sorted((shared_data / "awkward_images/exif").iterdir())
    first, *others = (decode_image(path.read_bytes(), needed_edge=64) for path in paths)
    assert len(others) == 4
    for other in others:
        assert other.size == first.size == (225, 150)
        assert np.abs(np.asarray(other, int) - first).mean() < 3  # Each has its own number drawn on it.


def png_by_the_specification(data):
    """Decode a PNG without Pillow, over white."""
    chunks, place = {}, 8
    while place < len(data):
        length, name = struct.unpack_from(">I4s", data, place)
        chunks[name] = chunks.get(name, b"") + data[place + 8 : place + 8 + length]
        place += length + 12
    width, height, depth, kind, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind]
    samples, stream = np.zeros((height, width, channels), int), io.BytesIO(zlib.decompress(chunks[b"IDAT"]))
    adam7 = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
    for top, down, left, across in adam7 if interlaced else [(0, 1, 0, 1)]:
        part = samples[top::down, left::across]
        above = [0] * -(-part.shape[1] * channels * depth // 8)
        for row in part:
            above = unfiltered(stream.read(1 + len(above)), above, max(1, channels * depth // 8))
            bits = np.unpackbits(np.array(above, np.uint8))[: row.size * depth].reshape(*row.shape, depth)
            row[:] = bits @ 2 ** np.arange(depth)[::-1]
    if kind == 3:
        colour = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[samples[..., 0]] / 255
        alpha = np.frombuffer(chunks.get(b"tRNS", b"").ljust(256, b"\xff"), np.uint8)[samples] / 255
    else:
        levels = samples / (2**depth - 1)
        colour, alpha = (levels[..., :-1], levels[..., -1:]) if kind >= 4 else (levels, 1)
    return np.broadcast_to(255 * (colour * alpha + 1 - alpha), (height, width, 3))


def unfiltered(line, above, step):
    row = []
    for index, byte in enumerate(line[1:]):
        a, c = (row[index - step], above[index - step]) if index >= step else (0, 0)
        b = above[index]
        paeth = min((abs(b - c), 0, a), (abs(a - c), 1, b), (abs(a + b - 2 * c), 2, c))[2]
        row.append((byte + (0, a, b, (a + b) // 2, paeth)[line[0]]) % 256)
    return row


def test_every_pngsuite_file_matches_the_specification(shared_data):
    paths = sorted((shared_data / "awkward_images/pngsuite").iterdir())
    assert len(paths) == 19
    for path in paths:
        error = np.abs(np.asarray(decode_image(path.read_bytes())) - png_by_the_specification(path.read_bytes()))
        assert error.max() <= (2 if "16" in path.name else 1), path.name


def test_the_cmyk_grey_and_webp_photos_have_the_right_colours(shared_data):
    def both(name):
        path = shared_data / "awkward_images/pillow" / name
        return np.asarray(decode_image(path.read_bytes())), np.asarray(ImageOps.exif_transpose(Image.open(path)), float)

    ours, stored = both("pil_sample_cmyk.jpg")
    assert np.abs(ours - (255 - stored[..., :3]) * (1 - stored[..., 3:] / 255)).max() <= 1
    ours, stored = both("transparent.webp")
    assert np.abs(ours - (255 - (255 - stored[..., :3]) * stored[..., 3:] / 255)).max() <= 1
    ours, stored = both("hopper_gray.jpg")
    assert np.array_equal(ours, np.stack([stored] * 3, axis=-1))
    ours, stored = both("hopper.webp")
    assert np.array_equal(ours, stored)

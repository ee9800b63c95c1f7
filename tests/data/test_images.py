import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from sslkd.data.images import ResizeSpec, decode, find_images
from sslkd.data.store import check_images
from sslkd.errors import UserError

GEOMETRY = ResizeSpec(16, 0.8)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape).astype(np.uint8)


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def central_crop(pixels, size):
    top, left = (round((side - size) / 2) for side in pixels.shape[:2])
    return pixels[top : top + size, left : left + size].astype(int)


def test_the_papers_geometry():
    geometry = ResizeSpec(224, 224 / 280)
    assert (geometry.short_side, geometry.max_long_side, geometry.max_pixel_count) == (
        280,
        373,
        280 * 373,
    )
    assert decode(noise(450, 600, 3), geometry).shape == (280, 373, 3)


def test_the_central_crop_is_that_of_the_whole_resized_image():
    rng = np.random.default_rng(0)
    for _ in range(200):
        geometry = ResizeSpec(int(rng.integers(4, 24)), rng.uniform(0.5, 1))
        height, width = map(int, rng.integers(1, 90, size=2))
        image = Image.fromarray(noise(height, width, 3))
        size = [int(geometry.short_side * side / min(height, width)) for side in (width, height)]
        whole = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
        kept = decode(image, geometry)
        assert kept.shape[:2] == tuple(
            min(side, geometry.max_long_side) for side in whole.shape[:2]
        )
        crops = [central_crop(pixels, geometry.image_size) for pixels in (kept, whole)]
        np.testing.assert_allclose(*crops, atol=2)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "WEBP"])
def test_every_kind_of_source_gives_the_same_pixels(tmp_path, format):
    pixels = noise(20, 25, 3)
    image = Image.fromarray(pixels)
    (path := tmp_path / "image").write_bytes(encoded(image, format, lossless=True))
    for source in (pixels, image, path, str(path), path.read_bytes()):
        np.testing.assert_array_equal(decode(source, GEOMETRY), pixels)


def test_every_mode_of_a_grey_image_gives_the_same_pixels():
    grey = noise(20, 25)
    image = Image.fromarray(grey)
    deep = grey.astype(np.uint16) * 257
    sources = [grey, grey[..., None], encoded(Image.fromarray(deep), "PNG")]
    sources += [encoded(image.convert(mode), "TIFF") for mode in ("P", "LA", "RGBA", "CMYK")]
    for array in (deep.astype(">u2"), deep.astype(np.int32), grey.astype(np.float32) / 255):
        sources.append(encoded(Image.fromarray(array), "TIFF"))
    for source in sources:
        np.testing.assert_array_equal(decode(source, GEOMETRY), np.dstack([grey] * 3))


@pytest.mark.parametrize("source", [np.zeros((8, 8)), Image.new("F", (8, 8), 300.0)])
def test_values_of_unknown_scale_are_refused(source):
    with pytest.raises(ValueError, match=r"uint8|between 0 and 1"):
        decode(source, GEOMETRY)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_large_rotated_photo_comes_out_upright(format):
    upright = Image.fromarray(noise(4, 3, 3)).resize((240, 320), Image.Resampling.BICUBIC)
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = encoded(upright.rotate(90, expand=True), format, exif=exif)
    difference = decode(photo, GEOMETRY).astype(int) - decode(upright, GEOMETRY)
    assert np.abs(difference).mean() < 3


def test_a_huge_image_is_refused_by_its_header():
    png = bytearray(encoded(Image.new("1", (1, 1)), "PNG"))
    png[16:24] = struct.pack(">II", 13_400, 13_400)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(UserError, match="exceeds limit of 178956970 pixels"):
        check_images([bytes(png)], ["huge"])


def test_find_images_skips_litter_and_survives_a_loop(tmp_path, save_images):
    save_images("b/2.PNG", "a.v1.jpg", "c.png", "c.jpg", ".d.png", ".e/1.png", "__MACOSX/1.png")
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == ["a.v1", "b/2", "c.jpg", "c.png"]
    assert find_images(tmp_path / "b/2.PNG") == {"2": tmp_path / "b/2.PNG"}
    with pytest.raises(UserError, match="no file or folder"):
        find_images(tmp_path / "nowhere")

import concurrent.futures
import os

import numpy as np
import pytest

from sslkd.data import store
from sslkd.data.images import ResizeSpec, decode
from sslkd.errors import UserError

GEOMETRY = ResizeSpec(6, 1.0)


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SSLKD_CACHE", str(tmp_path / "cache"))
    return lambda: list((tmp_path / "cache/images").glob("*.images"))


@pytest.fixture
def decodes(monkeypatch):
    calls = []
    monkeypatch.setattr(store, "decode", lambda *args: calls.append(args) or decode(*args))
    return calls


def open_store(sources, origin="test"):
    return store.open_store(sources, [""] * len(sources), GEOMETRY, origin=origin)


def test_images_of_any_shape_lie_at_the_start_of_their_row():
    rng = np.random.default_rng(0)
    images = [
        rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in [(6, 8), (7, 6), (6, 6)]
    ]
    stored = open_store([*images, images[0].reshape(8, 6, 3), images[0].copy()])
    assert stored.pixels.shape == (len(stored), 48, 3) and not stored.pixels.flags.writeable
    for image, row, (height, width) in zip(images, stored.pixels, stored.sizes, strict=False):
        np.testing.assert_array_equal(row[: height * width].reshape(height, width, 3), image)
        assert not row[height * width :].any()
    assert len(set(stored.digests)) == 4 and stored.digests[0] == stored.digests[4]


def test_batches_equal_the_store(save_images):
    paths = save_images(*(f"{number}.png" for number in range(7)))
    pixels, sizes = zip(*store.decode_batches(paths, GEOMETRY, 3), strict=True)
    assert list(map(len, pixels)) == [3, 3, 1]
    np.testing.assert_array_equal(np.concatenate(pixels), open_store(paths).pixels)
    np.testing.assert_array_equal(np.concatenate(sizes), open_store(paths).sizes)
    assert not list(store.decode_batches([], GEOMETRY, 3))


def test_images_are_decoded_once_whoever_asks(save_images, decodes):
    paths = save_images("a.png", "b.png")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(open_store, [paths] * 3))
    open_store(paths, origin="another name for the same images")
    assert len(decodes) == 2


def test_an_edit_that_keeps_size_and_time_replaces_the_entry(save_images, entries):
    first, second = save_images("a.bmp", "b.bmp")
    before, status = open_store([first, second]), first.stat()
    while first.stat().st_ctime_ns == status.st_ctime_ns:  # File times have a coarse clock.
        first.write_bytes(second.read_bytes())
        os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(open_store([first, second]).digests) == [before.digests[1]] * 2
    assert len(entries()) == 1


def test_an_entry_that_was_cut_short_is_rebuilt(save_images, entries):
    paths = save_images("a.png", "b.png")
    digests = list(open_store(paths).digests)
    os.truncate(entries()[0], entries()[0].stat().st_size - 1)
    assert list(open_store(paths).digests) == digests


def test_a_full_disk_leaves_no_entry(save_images, entries):
    resource = pytest.importorskip("resource")
    paths = save_images("a.png", "b.png")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError):
            open_store(paths)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not entries()


@pytest.mark.parametrize(
    "read", [open_store, lambda paths: list(store.decode_batches(paths, GEOMETRY, 2))]
)
def test_all_unreadable_files_are_named(save_images, entries, read):
    paths = save_images("good.png", "cut.png", "gone.png", *(f"text{n}.png" for n in range(12)))
    os.truncate(paths[1], 100)
    paths[2].unlink()
    for path in paths[3:]:
        path.write_text("not an image")
    with pytest.raises(UserError, match="14 of 15") as error:
        read(paths)
    assert [path for path in paths if str(path) in str(error.value)] == paths[1:]
    assert not entries()

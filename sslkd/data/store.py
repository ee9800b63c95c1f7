"""Images decoded once, in parallel, into one cached array of fixed shape."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock
import grain
import numpy as np
import PIL
from jaxtyping import Int32, Shaped, UInt8
from rich.console import Console
from rich.progress import track

from sslkd.data.images import ImageSource, PackedImage, ResizeSpec, decode
from sslkd.errors import UserError
from sslkd.files import get_cache_directory, write_atomically

# Raise this when `decode` or the layout of an entry changes, so that no old entry is used.
_VERSION = 1
# An entry is one file: every image's pixels, then one of these for each image.
_INDEX = np.dtype([("size", "<i4", 2), ("digest", "S32")])
_MAX_THREADS = 16

type Pixels = UInt8[np.ndarray, "N capacity 3"]
type Sizes = Int32[np.ndarray, "N 2"]
# The sources that can be told to be unchanged without decoding them.
type StampedSource = str | Path | PackedImage | np.ndarray


@dataclasses.dataclass(frozen=True)
class ImageStore:
    """Resized images of any shape in one array.

    Attributes:
        pixels: Image i is `pixels[i, :height * width].reshape(height, width, 3)`; zeros follow it.
        sizes: The height and width of each image.
        digests: A hash in hexadecimal of each image's size and pixels.
    """

    pixels: Pixels
    sizes: Sizes
    digests: Shaped[np.ndarray, " N"]

    def __len__(self) -> int:
        return len(self.sizes)


def open_store(
    sources: Sequence[StampedSource], names: Sequence[str], geometry: ResizeSpec, *, origin: str
) -> ImageStore:
    """The store of `sources`, decoded now unless the cache holds these very images.

    Args:
        sources: At least one image.
        names: What to call each image in an error, if it has no path.
        geometry: The size to keep them at.
        origin: Names the data set. A new entry replaces those of the same origin and geometry.
    """
    cache = get_cache_directory("images")
    slot = _hash([origin, geometry])
    content = _hash([_VERSION, PIL.__version__, geometry, _hash(map(_stamp, sources))])
    with filelock.FileLock(cache / f"{slot}.lock"):
        for entry in cache.glob(f"[!.]*.{content}.images"):
            with contextlib.suppress(FileNotFoundError, ValueError):  # Just replaced, or cut short.
                return _read(entry, len(sources), geometry)
        for outdated in cache.glob(f"*{slot}.*.images"):
            with contextlib.suppress(PermissionError):  # Windows keeps a file that is in use.
                outdated.unlink()
        entry = cache / f"{slot}.{content}.images"
        _write(entry, _decoded(sources, names, geometry), len(sources), geometry)
        return _read(entry, len(sources), geometry)


def decode_batches(
    sources: Sequence[ImageSource], geometry: ResizeSpec, batch_size: int
) -> Iterator[tuple[Pixels, Sizes]]:
    """Streams `sources` in the layout of an `ImageStore`, uncached. The last batch is short."""
    batch = []
    names = range(len(sources))
    for position, image in enumerate(_decoded(sources, names, geometry), start=1):
        batch.append(image)
        if len(batch) == batch_size or position == len(sources):
            pixels = np.stack([_padded(image, geometry) for image in batch])
            yield pixels, np.array([image.shape[:2] for image in batch], np.int32)
            batch = []


def check_images(sources: Sequence[ImageSource], names: Sequence[str]) -> None:
    """Raises one error that names every image that cannot be decoded, if there is any."""
    for _ in _decoded(sources, names, ResizeSpec(image_size=4, crop_fraction=1.0)):
        pass


def _decoded(
    sources: Sequence[ImageSource], names: Sequence[object], geometry: ResizeSpec
) -> Iterator[UInt8[np.ndarray, "H W 3"]]:
    """Yields the images in order. After a bad one, it only looks for others, to name them all."""

    def attempt(position: int) -> UInt8[np.ndarray, "H W 3"] | str:
        source = sources[position]
        try:
            return decode(source, geometry)
        except PIL.UnidentifiedImageError:
            reason = "not a JPEG, PNG, TIFF, BMP or WebP image"
        except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
            reason = getattr(error, "strerror", None) or str(error)
        name = source if isinstance(source, str | Path) else f"image {names[position]}"
        return f"\n  {name} ({reason})"

    if not len(sources):
        return
    # Pillow releases the GIL while it decodes and resizes, so threads are enough.
    threads = min(os.process_cpu_count() or 1, _MAX_THREADS)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
    results = grain.MapDataset.range(len(sources)).map(attempt).to_iter_dataset(options)
    failures = []
    with contextlib.closing(iter(results)) as iterator:
        for result in iterator:
            if isinstance(result, str):
                failures.append(result)
            elif not failures:
                yield result
    if failures:
        raise UserError(
            f"Cannot read {len(failures):,} of {len(sources):,} images:" + "".join(failures)
        )


def _padded(image: UInt8[np.ndarray, "H W 3"], geometry: ResizeSpec) -> UInt8[np.ndarray, "P 3"]:
    row = np.zeros((geometry.max_pixel_count, 3), np.uint8)
    row[: image.size // 3] = image.reshape(-1, 3)
    return row


def _write(
    entry: Path, images: Iterable[UInt8[np.ndarray, "H W 3"]], count: int, geometry: ResizeSpec
) -> None:
    console = Console(stderr=True)
    hidden = not console.is_terminal
    images = track(images, "Decoding", count, console=console, transient=True, disable=hidden)
    index = np.zeros(count, _INDEX)
    # On a full disk a write raises OSError, where a memory map would end the process with SIGBUS.
    with write_atomically(entry) as partial, partial.open("wb") as file:
        for position, image in enumerate(images):
            index[position] = image.shape[:2], _digest(image)
            file.write(image.data)
            file.write(bytes(3 * geometry.max_pixel_count - image.size))
        file.write(index.tobytes())


def _read(entry: Path, count: int, geometry: ResizeSpec) -> ImageStore:
    pixels = np.memmap(entry, np.uint8, "r", shape=(count, geometry.max_pixel_count, 3))
    index = np.memmap(entry, _INDEX, "r", offset=pixels.nbytes, shape=count)
    digests = np.array(index["digest"]).astype(str).astype(object)
    return ImageStore(pixels, np.array(index["size"]), digests)


def _stamp(source: StampedSource) -> object:
    """Something that changes whenever the image does."""
    if isinstance(source, PackedImage):
        return source.digest
    if isinstance(source, np.ndarray):
        return _digest(source)
    try:
        status = os.stat(source)  # noqa: PTH116  Making a million paths takes seconds.
    except OSError:
        return None  # Decoding will report it, with the other unreadable files.
    # Tools that restore the modification time cannot restore the change time.
    name = source if isinstance(source, str) else str(source.absolute())
    return name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(array: np.ndarray) -> str:
    state = hashlib.sha256(repr(array.shape).encode())
    state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()[:32]


def _hash(items: Iterable[object]) -> str:
    state = hashlib.sha256()
    for item in items:
        state.update(repr(item).encode())
    return state.hexdigest()[:32]

"""Finding image files, and turning any image into resized RGB pixels."""

import collections
import contextlib
import dataclasses
import io
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps

from sslkd.data.name_matching import without_extension
from sslkd.errors import UserError, format_list

# Also keeps a file with a misleading extension away from Pillow's more exotic decoders.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_LITTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
_UNDECODED = re.compile("[\\udc80-\\udcff]")
# The value of white in the modes that Pillow would clip, not scale, on the way to 8 bits.
_WHITE = {"I;16": 65535, "I;16L": 65535, "I;16B": 65535, "I;16N": 65535, "I": 65535, "F": 1}


@dataclasses.dataclass(frozen=True)
class PackedImage:
    """An encoded image inside a larger file, read when needed. A cache needs its `digest`."""

    read: Callable[[], bytes]
    digest: str = ""


type ImageSource = (
    str | Path | bytes | Image.Image | UInt8[np.ndarray, "H W *channels"] | PackedImage
)


@dataclasses.dataclass(frozen=True)
class ResizeSpec:
    """How large images are kept, so that a crop of `image_size` covers `crop_fraction` of one."""

    image_size: int
    crop_fraction: float

    @property
    def short_side(self) -> int:
        """The shorter side of every resized image."""
        return math.floor(self.image_size / self.crop_fraction + 1e-6)

    @property
    def max_long_side(self) -> int:
        """The most that is kept of the longer side."""
        return self.short_side * 4 // 3

    @property
    def max_pixel_count(self) -> int:
        """The number of pixels in the largest resized image."""
        return self.short_side * self.max_long_side

    def window(self, length: int) -> tuple[int, int]:
        """The start and length of what is kept of a resized side.

        The start is rounded so that the central crop of the window is that of the whole side.
        """
        kept = min(length, self.max_long_side)
        return round((length - self.image_size) / 2) - round((kept - self.image_size) / 2), kept


def decode(source: ImageSource, geometry: ResizeSpec) -> UInt8[np.ndarray, "H W 3"]:
    """The upright RGB pixels of `source`, resized as by torchvision's `Resize(short)`."""
    with _opened(source, least_side=2 * geometry.short_side) as (image, full_size):
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # Otherwise it only copies.
            image = ImageOps.exif_transpose(image)
        image = _as_rgb(image)
    longer = int(geometry.short_side * max(full_size) / min(full_size))
    start, kept = geometry.window(longer)
    # Resizing only the window keeps a very thin image from growing to gigabytes on the way.
    low, high = (max(image.size) * edge / longer for edge in (start, start + kept))
    if image.width >= image.height:
        size, box = (kept, geometry.short_side), (low, 0.0, high, float(image.height))
    else:
        size, box = (geometry.short_side, kept), (0.0, low, float(image.width), high)
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, box))


@contextlib.contextmanager
def _opened(source: ImageSource, least_side: int) -> Iterator[tuple[Image.Image, tuple[int, int]]]:
    """Yields the image and its full size. A large JPEG is decoded at a fraction of that size."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim not in (2, 3):
            raise ValueError(f"expected uint8 of shape HW or HWC, not {source.dtype}{source.shape}")
        source = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    if isinstance(source, Image.Image):
        yield source, source.size
        return
    if isinstance(source, PackedImage):
        source = source.read()
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with Image.open(file, formats=_FORMATS) as image:
        full_size = image.size
        image.draft(None, (least_side, least_side))
        yield image, full_size


def _as_rgb(image: Image.Image) -> Image.Image:
    if white := _WHITE.get(image.mode):
        values = np.asarray(image, np.float32)
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not all between 0 and {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.mode == "P":  # Pillow warns if a palette with alpha goes straight to RGB.
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def find_images(path: str | Path) -> dict[str, Path]:
    """The images at or below `path`, by their path below it less the extension, sorted.

    Files that differ only in their extension keep it in their id.
    """
    path = Path(path).expanduser()
    if path.is_file():
        return {path.stem: path}
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    return {image: path / name for image, name in list_images(path).items()}


def list_images(folder: Path) -> dict[str, str]:
    """`find_images` with paths as text below `folder`, which a million files make worth while."""
    stems = {name: stem for name in find_files(folder) if (stem := without_extension(name)) != name}
    if garbled := [name for name in stems if not name.isascii() and _UNDECODED.search(name)]:
        raise UserError(
            f"Rename these images, whose names are not UTF-8: {format_list(map(ascii, garbled))}."
        )
    namesakes = collections.Counter(stems.values())
    return dict(
        sorted((stem if namesakes[stem] == 1 else name, name) for name, stem in stems.items())
    )


def require_images(path: str | Path) -> dict[str, Path]:
    """`find_images`, where to find none is an error."""
    if not (images := find_images(path)):
        raise UserError(f"There is no image in {path}: no JPEG, PNG, TIFF, BMP or WebP file.")
    return images


def find_files(
    folder: Path, depth: float = math.inf, keep: Callable[[str], object] | None = None
) -> list[str]:
    """The sorted paths below `folder` that `keep` accepts, less hidden files and system litter."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    try:
        return sorted(filter(keep, _walk(folder, "", depth, frozenset())))
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error


def _walk(folder: Path, prefix: str, depth: float, above: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # A link back to a folder that we are already in.
        return
    for entry in list(os.scandir(folder)):
        if (name := entry.name).startswith((".", "~$")) or name in _LITTER:
            continue
        if not entry.is_dir():
            yield prefix + name
        elif depth > 0:
            yield from _walk(Path(entry), f"{prefix}{name}/", depth - 1, above | {real})

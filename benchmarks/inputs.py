"""How fast sslkd reads its inputs: JPEGs against a PyTorch DataLoader, and a very long table.

python benchmarks/inputs.py [--rows 1000000] [--turns 5]
"""

import argparse
import functools
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from sslkd.config import validate_config
from sslkd.data import dataset
from sslkd.data.csv_files import write_csv
from sslkd.data.images import ResizeSpec
from sslkd.data.store import ImageStore, open_store

GEOMETRY = ResizeSpec(224, 224 / 280)
# The number of photos of each size, and the DataLoader's batch, which keeps both workers busy.
PHOTOS = {(600, 450): (800, 16), (4000, 3000): (32, 4)}
_LINKS_PER_FILE = 1000


class Photos(torch.utils.data.Dataset):
    """The usual way to read a folder of images in PyTorch."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.transform = transforms.Compose(
            [transforms.Resize(GEOMETRY.short_side), transforms.PILToTensor()]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, position: int) -> torch.Tensor:
        with Image.open(self.paths[position]) as image:
            return self.transform(image.convert("RGB"))


def write_photos(folder: Path, size: tuple[int, int], count: int) -> list[Path]:
    """Copies of a JPEG with shapes and grain, which compresses about as a photograph does."""
    rng = np.random.default_rng(0)
    shapes = Image.fromarray(rng.integers(40, 200, (30, 40, 3), np.uint8)).resize(size)
    grain = rng.integers(16, size=(size[1], size[0], 1), dtype=np.uint8)
    Image.fromarray(np.asarray(shapes) + grain).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        path.write_bytes(jpeg.getvalue())
    return paths


def seconds(work: Callable[[], object]) -> float:
    """The wall time of one call."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_decoding(folder: Path, size: tuple[int, int], turns: int) -> str:
    """Times both sides in turn. Ours also hashes every image and writes it to an empty cache."""
    count, batch_size = PHOTOS[size]
    paths = write_photos(folder, size, count)
    loader = torch.utils.data.DataLoader(
        Photos(paths), batch_size, num_workers=2, persistent_workers=True
    )
    store = functools.partial(open_store, paths, [""] * count, GEOMETRY, origin="benchmark")
    ours, theirs = [], []
    for _ in range(1 + turns):  # The first turn starts the workers, and is not counted.
        theirs.append(seconds(lambda: sum(map(len, loader))))
        with tempfile.TemporaryDirectory(dir=folder) as os.environ["SSLKD_CACHE"]:
            ours.append(seconds(store))
    ratios = sorted(np.divide(theirs[1:], ours[1:]))
    return (
        f"{size[0]}x{size[1]} ({paths[0].stat().st_size / 1e3:,.0f} kB): "
        f"sslkd {count / statistics.median(ours[1:]):,.1f} images/s, "
        f"PyTorch {count / statistics.median(theirs[1:]):,.1f}; "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


def time_table(folder: Path, count: int) -> str:
    """Times all of `load_dataset` but the decoding, on shuffled rows with a file for each."""
    rng = np.random.default_rng(0)
    for number in range(count):
        if number % _LINKS_PER_FILE == 0:  # Links are far quicker to make than files.
            (home := folder / f"part_{number // _LINKS_PER_FILE}").mkdir()
            (original := home / f"scan_{number:07d}.jpg").touch()
        else:
            os.link(original, f"{home}/scan_{number:07d}.jpg")
    columns = rng.permutation(count), rng.integers(8, size=count)
    rows = (
        (f"scan_{number:07d}", f"class {label}", f"patient {number // 3}")
        for number, label in np.transpose(columns).tolist()
    )
    write_csv(folder / "labels.csv", ["image", "label", "patient_id"], rows)
    digests = np.array([f"{number:032x}" for number in range(count)], object)
    store = ImageStore(np.empty((count, 0, 3), np.uint8), np.zeros((count, 2), np.int32), digests)
    data = validate_config({"data": {"path": folder, "labeled_fraction": 0.2}}).data
    with mock.patch.object(dataset, "open_store", return_value=store):
        elapsed = seconds(lambda: dataset.load_dataset(data))
    return f"A table of {count:,} rows: read, matched to its files and split in {elapsed:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    for size in PHOTOS:
        with tempfile.TemporaryDirectory() as folder:
            print(compare_decoding(Path(folder), size, args.turns), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        print(time_table(Path(folder), args.rows), flush=True)


if __name__ == "__main__":
    main()

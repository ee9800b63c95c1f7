"""Times whole commands, and shows how they grow with ten times the images. Linux only.

    python benchmarks/commands.py

It trains `isic2018_small` without pretrained weights on synthetic JPEGs, for one epoch.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image


def make_images(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(count)
    for number in range(count):
        (path := folder / f"class{number % 4}" / f"{number}.jpg").parent.mkdir(0o777, True, True)
        Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((160, 120)).save(
            path
        )
    return folder


def measure(title: str, *arguments: object) -> None:
    """Prints the time and the peak memory of a command, less mapped files such as the store."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{title} failed.")
    if title:
        print(f"| {title} | {time.perf_counter() - started:.2f} | {peak / 1e9:.2f} |", flush=True)


def main(folder: Path) -> None:
    os.environ["SSLKD_CACHE"] = str(folder / "cache")
    sslkd = Path(__file__).parents[1] / "launch.py"
    images = {count: make_images(folder / str(count), count) for count in (200, 2000, 20000)}
    train = [sslkd, "train", "--config=isic2018_small", "--config.model.weights="]
    train += ["--config.train.epochs=1", "--config.train.rounds=1"]
    print("| Command | Seconds | Peak GB |\n|---|---|---|")
    measure("`--help`", sslkd, "--help")
    for count, path in images.items():  # The first fills the compilation cache.
        title = f"`train`, {count:,} images" if count > 200 else ""
        measure(title, *train, f"--config.data.path={path}", f"--workdir={folder / f'run{count}'}")
    run = folder / "run20000"
    predict = [sslkd, "predict", f"--workdir={run}", f"--out={folder / 'out.csv'}"]
    for title in "", "`predict`, 1 image":
        measure(title, *predict, f"--images={images[200] / 'class0' / '0.jpg'}")
    for count, path in images.items():
        measure(f"`predict`, {count:,} images" if count > 200 else "", *predict, f"--images={path}")
    script = f"import sslkd; sslkd.load({str(run)!r}).predict({str(images[2000])!r})"
    measure("The same from Python, 2,000 images", "-c", script)
    measure("`report`", sslkd, "report", f"--workdir={run}")
    measure("`export`", sslkd, "export", f"--workdir={run}", f"--out={folder / 'export'}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import sslkd
from sslkd import hardware
from sslkd.data.augment import Images

ROOT = Path(__file__).parents[1]
COLOURS = {"blue": (90, 90, 160), "green": (90, 160, 90), "red": (160, 90, 90)}
QUICK_TO_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


def pytest_configure(config):
    """The quick tests spend their time on tracing and compiling, and hardly any on running."""
    # Tests compare runs bit for bit and emulate several devices, which requires the CPU.
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    if config.option.markexpr == "not slow":
        os.environ.setdefault("XLA_FLAGS", QUICK_TO_COMPILE)
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps decoded images and compiled steps out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSLKD_CACHE", str(tmp_path_factory.mktemp("cache")))
        hardware.cache_compilations()
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real images and tables that `SSLKD_TEST_DATA` names."""
    if not os.environ.get("SSLKD_TEST_DATA"):
        pytest.skip("SSLKD_TEST_DATA is not set")
    return Path(os.environ["SSLKD_TEST_DATA"])


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """60 noisy images of three colours, with a label table. Tests must not change them."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    rows = ["image,label"]
    for number, (name, colour) in enumerate(list(COLOURS.items()) * 20):
        pixels = np.clip(rng.normal(rng.normal(colour, 15), 30, (10, 12, 3)), 0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"p{number:02d}.png")
        rows.append(f"p{number:02d},{name}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="session")
def settings(pictures):
    """A run of two rounds on `pictures`, to be laid over the demo's config."""
    return {
        "data.path": pictures,
        "data.image_size": 8,
        "data.labeled_fraction": 0.3,
        "model.name": "tests.small_models:Tiny",
        "ensemble.size": 2,
        "train.batch_size": 4,
        "train.epochs": 3,
        "train.rounds": 2,
        "train.learning_rate": 0.02,
        "method.threshold": 0.75,
    }


@pytest.fixture(scope="session")
def train(settings):
    """Trains that run with some settings changed, and returns its results."""

    def train(workdir, changes=None):
        config = sslkd.get_config("demo", settings | (changes or {}))
        return sslkd.train(config, workdir, quiet=True)

    return train


@pytest.fixture(scope="session")
def finished(train, tmp_path_factory):
    """The folder of that run, finished. Tests must not change it."""
    train(workdir := tmp_path_factory.mktemp("finished"))
    return workdir


@pytest.fixture(scope="session")
def train_command(settings):
    """The arguments with which the command line trains that run."""

    def train_command(workdir, changes=None):
        flags = [f"--config.{key}={value}" for key, value in (settings | (changes or {})).items()]
        return ["train", "--config=demo", f"--workdir={workdir}", *flags]

    return train_command


@pytest.fixture
def start():
    """Starts Python in a process of its own, which does not outlive the test."""
    processes = []

    def start(*arguments, **environment):
        processes.append(
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture(scope="session")
def stored():
    """Packs arrays of pixels as the image store does."""

    def stored(arrays):
        pixels = np.zeros((len(arrays), max(x[..., 0].size for x in arrays), 3), np.uint8)
        for row, x in zip(pixels, arrays, strict=True):
            row[: x[..., 0].size] = x.reshape(-1, 3)
        return Images(pixels, np.array([x.shape[:2] for x in arrays], np.int32))

    return stored

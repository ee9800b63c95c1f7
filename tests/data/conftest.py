import zlib

import numpy as np
import pytest
from PIL import Image

from sslkd.config import validate_config
from sslkd.data.dataset import load_dataset


@pytest.fixture
def save_images(tmp_path):
    """Writes a small image of noise, different for each name, below `tmp_path`."""

    def save(*names):
        for name in names:
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            noise = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(6, 8, 3))
            Image.fromarray(noise.astype(np.uint8)).save(path)
        return [tmp_path / name for name in names]

    return save


@pytest.fixture
def load(tmp_path):
    """Loads `tmp_path`, or a path below it, with these `data` settings."""

    def load(path="", reader=load_dataset, **settings):
        settings = {
            "path": path if ":" in str(path) else tmp_path / path,
            "image_size": 4,
        } | settings
        return reader(validate_config({"data": settings}).data)

    return load

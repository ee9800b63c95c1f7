"""Handwritten digits from a few labels each, in under a minute on a CPU.

sslkd train --config=demo --workdir=runs/demo
"""

from ml_collections import ConfigDict

from sslkd.config import get_default_config


def get_config() -> ConfigDict:
    config = get_default_config()
    config.data.update(
        path="sklearn:digits", labeled_fraction=0.04, image_size=24, crop_fraction=24 / 26
    )
    config.augment.update(rotation=15.0, flip_horizontal=False, flip_vertical=False)
    config.model.update(name="resnet6", dropout=0.1)
    config.method.update(threshold=0.7, temperature=2.0)
    config.train.update(learning_rate=1e-2, epochs=30, validate_every=10)
    config.train.restart = True  # So a later round gains by its pseudo-labels, and by nothing else.
    return config

"""Your own images, with settings chosen for their number and for the hardware.

sslkd train --config=custom --workdir=runs/mine --config.data.path=FOLDER_OR_TABLE
"""

from ml_collections import ConfigDict

from sslkd.config import AUTO_KEYS, get_default_config


def get_config() -> ConfigDict:
    config = get_default_config()
    config.update_from_flattened_dict(dict.fromkeys(AUTO_KEYS))
    config.data.crop_fraction = 0.875
    config.augment.update(rotation=15.0, flip_vertical=False)  # Most pictures have an upright.
    config.model.update(name="convnext_tiny", dropout=0.2)
    config.train.update(schedule="warmup_cosine", pseudo_labels_per_class=200)
    return config

"""The paper's method on the 14 findings of ChestX-ray14, with 20% of the labels. Meant for a GPU.

sslkd train --config=chestxray14 --workdir=runs/chest --config.data.path=FOLDER
"""

from ml_collections import ConfigDict

from sslkd.config import get_default_config


def get_config() -> ConfigDict:
    config = get_default_config()
    config.data.update(
        path="data/chestxray14", multi_label=True, labeled_fraction=0.2, crop_fraction=0.875
    )
    # The heart lies on one side, so nothing is mirrored.
    config.augment.update(rotation=10.0, flip_horizontal=False, flip_vertical=False)
    config.model.update(name="densenet121", weights="timm/densenet121.tv_in1k", dropout=0.2)
    config.train.update(schedule="warmup_cosine", epochs=10)
    return config

"""The paper's method on ISIC 2018 with ResNet-18 at 64 px, in minutes on a CPU.

sslkd train --config=isic2018_small --workdir=runs/small --config.data.path=FOLDER
"""

from ml_collections import ConfigDict
from sslkd.configs import isic2018


def get_config() -> ConfigDict:
    config = isic2018.get_config()
    config.data.image_size = 64
    config.model.update(name="resnet18", weights="timm/resnet18.a1_in1k")
    config.train.update(learning_rate=1e-3, epochs=15)  # The a1 weights barely learn at 1e-4.
    return config

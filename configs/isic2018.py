"""The paper's recipe on ISIC 2018 with 20% of the labels. Meant for a GPU.

sslkd train --config=isic2018 --workdir=runs/isic2018 --config.data.path=FOLDER
"""

from ml_collections import ConfigDict

from sslkd.config import get_default_config


def get_config() -> ConfigDict:
    config = get_default_config()
    config.data.update(path="data/isic2018", labeled_fraction=0.2)
    config.model.weights = "timm/resnet50.tv_in1k"
    return config

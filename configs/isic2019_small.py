"""The paper's method on ISIC 2019 with ResNet-18 at 64 px.

sslkd train --config=isic2019_small --workdir=runs/small2019 --config.data.path=FOLDER
"""

from ml_collections import ConfigDict
from sslkd.configs import isic2018_small, isic2019


def get_config() -> ConfigDict:
    config, full = isic2018_small.get_config(), isic2019.get_config()
    config.data.update(path=full.data.path, labeled_fraction=full.data.labeled_fraction)
    return config

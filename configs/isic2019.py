"""The paper's recipe on ISIC 2019 with 10% of the labels. Meant for a GPU.

sslkd train --config=isic2019 --workdir=runs/isic2019 --config.data.path=FOLDER
"""

from ml_collections import ConfigDict
from sslkd.configs import isic2018


def get_config() -> ConfigDict:
    config = isic2018.get_config()
    config.data.update(path="data/isic2019", labeled_fraction=0.1)
    return config

"""Values for the settings that a config leaves unset, chosen for the hardware and the data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from sslkd import hardware
from sslkd.config import AUTO_KEYS, apply_overrides
from sslkd.data.dataset import Dataset

# For each model: its weights, their learning rate, and the blocks to freeze on a CPU.
_MODEL_DEFAULTS = {
    "convnext_tiny": ("timm/convnext_tiny.fb_in22k", 2e-4, 6),
    "densenet121": ("timm/densenet121.tv_in1k", 1e-4, 18),
    "resnet18": ("timm/resnet18.a1_in1k", 1e-3, 0),
    "resnet34": ("timm/resnet34.a1_in1k", 1e-3, 0),
    "resnet50": ("timm/resnet50.tv_in1k", 1e-4, 7),
    "vit_small_patch14_dinov2": ("timm/vit_small_patch14_dinov2.lvd142m", 4e-5, 4),
}
_RATE_FROM_SCRATCH = 1e-3


def fill_unset_keys(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` in which the keys that are unset take these values."""
    return apply_overrides(
        config, {k: values[k] for k in AUTO_KEYS if config[k] is None and k in values}
    )


def apply_hardware_defaults(config: ConfigDict) -> ConfigDict:
    """Chooses the weights, and what a CPU can afford or an accelerator can use."""
    weights, rate, frozen = _MODEL_DEFAULTS.get(config.model.name, ("", _RATE_FROM_SCRATCH, 0))
    config = fill_unset_keys(config, {"model.weights": weights})
    one_set = config.model.weights and "," not in config.model.weights
    values = {
        "model.frozen_blocks": frozen if one_set and hardware.is_cpu_backend() else 0,
        "data.image_size": 128 if hardware.is_cpu_backend() else 224,
        "train.learning_rate": rate if config.model.weights else _RATE_FROM_SCRATCH,
    }
    return fill_unset_keys(config, values)


def apply_dataset_defaults(config: ConfigDict, dataset: Dataset) -> ConfigDict:
    """Chooses epochs for a first round of a fixed number of steps, and rounds if they can help."""
    one_pass = math.ceil(np.sum(dataset.splits == "labeled") / config.train.batch_size)
    steps = config.train.steps_per_epoch or one_pass
    target_steps = 200 if hardware.is_cpu_backend() else 2000
    values = {
        "train.epochs": np.clip(round(target_steps / steps), 3, 40),
        "train.rounds": (2 if hardware.is_cpu_backend() else 3)
        if "unlabeled" in dataset.splits
        else 1,
    }
    return fill_unset_keys(config, values)

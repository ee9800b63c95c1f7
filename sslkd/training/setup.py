"""Everything that a run learns from, read and checked before anything is written."""

import dataclasses
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from sslkd import hardware
from sslkd.config import AUTO_KEYS, validate_config
from sslkd.data.dataset import Dataset, load_dataset
from sslkd.data.statistics import channel_statistics
from sslkd.errors import UserError
from sslkd.evaluation.evaluator import Evaluator
from sslkd.methods import build_method, check_method, get_method_settings
from sslkd.methods.base import Method
from sslkd.models import build_model, check_model
from sslkd.models.timm_weights import PretrainedWeights, load_pretrained
from sslkd.runs.fingerprint import fingerprint
from sslkd.runs.run_directory import FORMAT_VERSION
from sslkd.training import auto_config
from sslkd.training.schedule import rate_factors

_PACKAGES = ("sslkd", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


@dataclasses.dataclass(frozen=True)
class RunComponents:
    """A run that is ready to start. `manifest` is its config.json."""

    config: ConfigDict
    method: Method
    dataset: Dataset
    model: nn.Module
    pretrained: PretrainedWeights | None
    manifest: dict[str, Any]


def resolve_config(
    config: ConfigDict, chosen: Mapping[str, Any] | None = None
) -> tuple[ConfigDict, Method]:
    """A checked copy of `config` in which only what depends on the data may still be unset.

    Args:
        config: Any config.
        chosen: What an earlier start of this run chose, which holds on any hardware.
    """
    config = auto_config.apply_hardware_defaults(
        auto_config.fill_unset_keys(validate_config(config), chosen or {})
    )
    method = build_method(config.method)
    settings = {"name": config.method.name, **get_method_settings(method)}
    del config.unlock().method
    config.method = settings
    config.train.rounds = config.train.rounds if method.has_rounds or method.streams else 1
    for key in ("path", "images", "splits"):  # So that `evaluate` finds them from anywhere.
        if config.data[key] and (path := Path(config.data[key]).expanduser()).exists():
            config.data[key] = str(path.absolute())
    # A wrong model should not wait for the decoding.
    model = build_model(config.model, num_classes=3)
    check_model(model, config.data.image_size, num_classes=3)
    check_method(method, model, config)
    rate_factors(config.train, model)
    return config.lock(), method


def build_run(config: ConfigDict, chosen: Mapping[str, Any] | None = None) -> RunComponents:
    """Reads the data and the initial weights that `config` names."""
    unset = [key for key in AUTO_KEYS if validate_config(config)[key] is None]
    config, method = resolve_config(config, chosen)
    if config.model.frozen_blocks and (not config.model.weights or "," in config.model.weights):
        raise UserError("model.frozen_blocks needs one set of model.weights for members to share.")
    dataset = load_dataset(config.data)
    config = auto_config.apply_dataset_defaults(config, dataset)
    model, names = build_model(config.model, len(dataset.classes)), config.model.weights
    pretrained = load_pretrained(names, model, config.data.image_size) if names else None
    manifest = {
        "format_version": FORMAT_VERSION,
        "config": config.to_dict(),
        "chosen": {key: config[key] for key in unset},
        "classes": list(dataset.classes),
        "normalization": pretrained.normalization
        if pretrained
        else channel_statistics(dataset.store, Evaluator(dataset).train_indices),
        "fingerprint": fingerprint(dataset, pretrained),
        "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
        "devices": hardware.describe_devices(),
    }
    return RunComponents(config, method, dataset, model, pretrained, manifest)

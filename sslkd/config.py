"""Every setting with its default, and the checks that a config passes before any work starts."""

import ast
import contextlib
import copy
import importlib.resources
import math
import runpy
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from sslkd.errors import UserError, make_unknown_name_error


def get_default_config() -> ConfigDict:
    """The paper's recipe, and our choices where it is silent. docs/config.md explains each key."""
    config = ConfigDict(
        {
            "seed": 0,
            "data": {
                "path": "",
                "images": "",
                "splits": "",
                "id_column": "",
                "label_column": "",
                "group_column": "",
                "multi_label": False,
                "ignore_missing": False,
                "seed": placeholder(int),
                "validation_fraction": 0.1,
                "test_fraction": 0.2,
                "train_on_validation": False,
                "labeled_fraction": 1.0,
                "image_size": 224,
                "crop_fraction": 224 / 280,
                "placement": "auto",
            },
            "augment": {
                "crop": True,
                "rotation": 180.0,
                "flip_horizontal": True,
                "flip_vertical": True,
                "zoom": 0.0,
                "jitter": 0.0,
            },
            "model": {
                "name": "resnet50",
                "weights": "",
                "frozen_blocks": 0,
                "dropout": 0.5,
                "dtype": "auto",
                "backend": "auto",
            },
            "ensemble": {"size": 3, "execution": "auto"},
            # Every field of the method's class is a key here; one left unset takes its default.
            "method": {
                "name": "ensemble_distillation",
                "threshold": placeholder(float),
                "distillation_weight": placeholder(float),
                "temperature": placeholder(float),
            },
            "train": {
                "learning_rate": 1e-4,
                "layer_decay": 1.0,
                "head_factor": 1.0,
                "schedule": "paper",
                "epochs": 40,
                "rounds": 3,
                "steps_per_epoch": 0,
                "batch_size": 32,
                "restart": False,
                "balance": 0.0,
                "class_weights": "balanced",
                "count_pseudo_labels": True,
                "pseudo_labels_per_class": 0,
                "label_budget": 0,
                "validate_every": 5,
                "checkpoint_seconds": 240.0,
            },
        }
    ).lock()
    config.method.unlock()
    return config


type Rule = tuple[Callable[[Any], bool], str]
POSITIVE: Rule = (lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE: Rule = (lambda value: 0 <= value < math.inf, "0 or more")
PROBABILITY: Rule = (lambda value: 0 <= value <= 1, "from 0 to 1")
_SEED: Rule = (lambda value: 0 <= value < 2**31, "from 0 to 2**31 - 1")
_POSITIVE_FRACTION: Rule = (lambda value: 0 < value <= 1, "above 0 and at most 1 (0.2 is 20%)")
_FRACTION_BELOW_ONE: Rule = (lambda value: 0 <= value < 1, "at least 0 and below 1")


def _one_of(*choices: str) -> Rule:
    return choices.__contains__, "one of " + ", ".join(choices)


_RULES: dict[str, Rule] = {
    "seed": _SEED,
    "data.seed": _SEED,
    "data.validation_fraction": _FRACTION_BELOW_ONE,
    "data.test_fraction": _FRACTION_BELOW_ONE,
    "data.labeled_fraction": _POSITIVE_FRACTION,
    "data.image_size": (lambda value: 4 <= value <= 4096, "from 4 to 4096"),
    "data.crop_fraction": (lambda value: 0.25 <= value <= 1, "from 0.25 to 1"),
    "data.placement": _one_of("auto", "device", "stream"),
    "augment.rotation": (lambda value: 0 <= value <= 180, "from 0 to 180 degrees"),
    "augment.zoom": _FRACTION_BELOW_ONE,
    "augment.jitter": _FRACTION_BELOW_ONE,
    "model.frozen_blocks": NOT_NEGATIVE,
    "model.dropout": _FRACTION_BELOW_ONE,
    "model.dtype": _one_of("auto", "bfloat16", "float32"),
    "model.backend": _one_of("auto", "reference", "gpu", "cpu"),
    "ensemble.size": POSITIVE,
    "ensemble.execution": _one_of("auto", "vmap", "loop", "scan"),
    "train.learning_rate": POSITIVE,
    "train.layer_decay": _POSITIVE_FRACTION,
    "train.head_factor": POSITIVE,
    "train.schedule": _one_of("paper", "warmup_cosine"),
    "train.epochs": POSITIVE,
    "train.rounds": POSITIVE,
    "train.steps_per_epoch": NOT_NEGATIVE,
    "train.batch_size": POSITIVE,
    "train.balance": PROBABILITY,
    "train.class_weights": _one_of("balanced", "paper", "none"),
    "train.pseudo_labels_per_class": NOT_NEGATIVE,
    "train.label_budget": NOT_NEGATIVE,
    "train.validate_every": POSITIVE,
    "train.checkpoint_seconds": NOT_NEGATIVE,
}

# Settings that say where things are or how they run, not what is learned. They may change when a
# run resumes: the data and the initial weights are compared by their content instead.
RUNTIME_KEYS = frozenset(
    {
        "data.path",
        "data.images",
        "data.splits",
        "data.placement",
        "model.weights",
        "model.backend",
        "ensemble.execution",
        "train.checkpoint_seconds",
    }
)

# Settings that a config may leave as None, for `sslkd.training.auto_config` to choose.
AUTO_KEYS = (
    "data.image_size",
    "model.weights",
    "model.frozen_blocks",
    "train.learning_rate",
    "train.epochs",
    "train.rounds",
)
# A ConfigDict forgets the type of a value that is set to None.
_TYPES = {key: type(get_default_config()[key]) for key in AUTO_KEYS}


def check(key: str, value: Any, rule: Rule) -> None:
    """Raises a `UserError` that names `key` unless `value` obeys `rule`."""
    holds, expected = rule
    if not holds(value):
        raise UserError(f"{key} must be {expected}, not {value!r}.")


def flatten_config(tree: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings of `tree` by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, ConfigDict | Mapping)
        flat |= flatten_config(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


_COMMON_KEYS = frozenset(flatten_config(get_default_config()))


def apply_overrides(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with dotted keys set. Text is read as the type that its key has.

    Another `method.name` comes with its own defaults, but for the keys that are set with it.
    """
    config, known = copy.deepcopy(config), flatten_config(config)
    if settings.get("method.name", config.method.name) != config.method.name:
        settings = {f"method.{key}": None for key in config.method} | dict(settings)
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        node = config.get(section, config)
        if section == "method" and key not in _COMMON_KEYS:
            with node.ignore_type():  # The method parses its own keys, by their annotations.
                node[name] = value
            continue
        if key in known:
            if value is not None:
                value = parse_value(key, value, _TYPES.get(key) or node.get_type(name))
            elif not (section == "method" or key in {*AUTO_KEYS, "data.seed"}):
                raise UserError(f"{key} needs a value.")
        else:
            raise make_unknown_name_error("config key", key, known)
        node[name] = value
    return config


def parse_value(key: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as the type `annotation`. Parsing its text rejects 2.5 as an integer."""
    try:
        return _parse_text(str(value), annotation)
    except KeyError, SyntaxError, TypeError, ValueError:
        name = annotation.__name__ if isinstance(annotation, type) else annotation
        raise UserError(f"{key} must be of type {name}, not {value!r}.") from None


def _parse_text(text: str, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Union:
        if text == "None" and type(None) in arguments:
            return None
        for alternative in arguments[:-1]:
            with contextlib.suppress(KeyError, SyntaxError, TypeError, ValueError):
                return _parse_text(text, alternative)
        return _parse_text(text, arguments[-1])
    if origin is typing.Literal:
        return {str(choice): choice for choice in arguments}[text]
    if origin in (tuple, list, Sequence):
        items = ast.literal_eval(text)
        items = items if isinstance(items, tuple | list) else [items]
        if arguments:
            is_fixed_length = origin is tuple and ... not in arguments
            types = arguments if is_fixed_length else arguments[:1] * len(items)
            items = list(map(_parse_text, map(str, items), types, strict=True))
        return list(items) if origin is list else tuple(items)
    if origin is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    return origin(text)


def validate_config(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A complete copy of `config`, with `data.seed` filled in and every value checked."""
    result = apply_overrides(get_default_config(), flatten_config(config))
    if result.data.seed is None:
        result.data.seed = result.seed
    for key, rule in _RULES.items():
        if result[key] is not None:
            check(key, result[key], rule)
    if result.data.validation_fraction + result.data.test_fraction >= 1:
        raise UserError(
            "data.validation_fraction and data.test_fraction leave nothing to train on."
        )
    return result


def list_builtin_configs() -> dict[str, Path]:
    """The config files that come with the package, by name."""
    folder = Path(str(importlib.resources.files("sslkd.configs")))
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def get_config(name: str | Path, settings: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a shipped config by name, or a Python file that defines `get_config()`.

    Args:
        name: Such as `"isic2018"` or `"my/experiment.py"`.
        settings: Values to set, by dotted key: `{"ensemble.size": 5}`.
    """
    get_inference_variables = list_builtin_configs()
    path = get_inference_variables.get(str(name), Path(name))
    if path.suffix != ".py":
        raise make_unknown_name_error("config", str(name), get_inference_variables)
    try:
        config = runpy.run_path(str(path))["get_config"]()
        if not isinstance(config, ConfigDict | Mapping):
            raise TypeError(f"it returns {type(config).__name__}, not a config.")
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError) as error:
        raise UserError(f"Cannot call get_config() of {path}: {error}") from error
    return apply_overrides(
        apply_overrides(get_default_config(), flatten_config(config)), settings or {}
    )

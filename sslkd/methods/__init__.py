"""The methods, by name."""

import dataclasses
import typing
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from sslkd import plugins
from sslkd.config import parse_value
from sslkd.errors import UserError, make_unknown_name_error
from sslkd.methods.acpl import ACPL
from sslkd.methods.base import Method
from sslkd.methods.cammix import CamMix
from sslkd.methods.co_training import CoTraining
from sslkd.methods.comatch import CoMatch
from sslkd.methods.dvast import DVAST
from sslkd.methods.ensemble_distillation import EnsembleDistillation
from sslkd.methods.ensemble_teacher import EnsembleTeacher
from sslkd.methods.faxmatch import FaxMatch
from sslkd.methods.fixmatch import FixMatch
from sslkd.methods.fixmatch_ls import FixMatchLS
from sslkd.methods.flexmatch import FlexMatch
from sslkd.methods.freematch import FreeMatch
from sslkd.methods.graphxnet import GraphXNET
from sslkd.methods.hgcn import HGCN
from sslkd.methods.label_propagation import LabelPropagation
from sslkd.methods.maven import MAVEN
from sslkd.methods.mcgs_net import MCGSNet
from sslkd.methods.mean_teacher import MeanTeacher
from sslkd.methods.meta_pseudo_labels import MetaPseudoLabels
from sslkd.methods.mixmatch import MixMatch
from sslkd.methods.msml import MSML
from sslkd.methods.noteacher import NoTeacher
from sslkd.methods.pi_model import PiModel
from sslkd.methods.pseudo_label import PseudoLabel
from sslkd.methods.refixmatch_ls import ReFixMatchLS
from sslkd.methods.s2mts2 import S2MTS2
from sslkd.methods.self_training import SelfTraining
from sslkd.methods.splal import SPLAL
from sslkd.methods.src_mt import SRCMT
from sslkd.methods.ss_dcgan import SSDCGAN
from sslkd.methods.supervised import Supervised
from sslkd.methods.tcse import TCSE
from sslkd.methods.temporal_ensembling import TemporalEnsembling
from sslkd.methods.tncb import TNCB
from sslkd.methods.ug_vat import UGVAT
from sslkd.methods.vat import VAT
from sslkd.models import infer_output_shapes
from sslkd.models.backbone import Backbone

METHODS: dict[str, Callable[..., Method]] = {
    "ensemble_distillation": EnsembleDistillation,
    "supervised": Supervised,
    "ensemble_teacher": EnsembleTeacher,
    # Pseudo-labeling
    "self_training": SelfTraining,
    "pseudo_label": PseudoLabel,
    "splal": SPLAL,
    "acpl": ACPL,
    "co_training": CoTraining,
    "meta_pseudo_labels": MetaPseudoLabels,
    # Consistency
    "pi_model": PiModel,
    "tcse": TCSE,
    "temporal_ensembling": TemporalEnsembling,
    "mean_teacher": MeanTeacher,
    "src_mt": SRCMT,
    "noteacher": NoTeacher,
    "s2mts2": S2MTS2,
    # Adversarial
    "ss_dcgan": SSDCGAN,
    "maven": MAVEN,
    "vat": VAT,
    "ug_vat": UGVAT,
    # Graph
    "label_propagation": LabelPropagation,
    "graphxnet": GraphXNET,
    "hgcn": HGCN,
    # Multi-label
    "msml": MSML,
    "mcgs_net": MCGSNet,
    # Hybrid
    "fixmatch": FixMatch,
    "flexmatch": FlexMatch,
    "freematch": FreeMatch,
    "comatch": CoMatch,
    "fixmatch_ls": FixMatchLS,
    "refixmatch_ls": ReFixMatchLS,
    "faxmatch": FaxMatch,
    "mixmatch": MixMatch,
    "cammix": CamMix,
    "dvast": DVAST,
    "tncb": TNCB,
}


def build_method(config: ConfigDict) -> Method:
    """The method that the `method` section of a config describes.

    `threshold` is ignored where there is none, so that a sweep can set it for any method.
    """
    factory = plugins.resolve_plugin("method", config.name, METHODS)
    if not (isinstance(factory, type) and issubclass(factory, Method)):
        raise UserError(f"The method {config.name} is not a subclass of sslkd.Method.")
    defaults = dataclasses.asdict(factory())
    for key in {x for x in config if config[x] is not None} - {"name", "threshold", *defaults}:
        keys = (f"method.{name}" for name in ("name", *defaults))
        raise make_unknown_name_error(f"config key of {config.name}", f"method.{key}", keys)
    hints = typing.get_type_hints(factory)
    types = {k: type(x) if hints[k] in (Any, object) else hints[k] for k, x in defaults.items()}
    given = {key: config[key] for key in defaults if config.get(key) not in (None, defaults[key])}
    return factory(**{key: parse_value(f"method.{key}", x, types[key]) for key, x in given.items()})


def get_method_settings(method: Method) -> dict[str, Any]:
    """Returns the settings from which `build_method` builds `method` again."""
    defaults = dataclasses.asdict(type(method)())
    return {  # In a config, None selects the default.
        key: "None" if value is None and defaults[key] is not None else value
        for key, value in dataclasses.asdict(method).items()
    }


def check_method(method: Method, model: nn.Module, config: ConfigDict) -> None:
    """Refuses a model, or a kind of data, that the method cannot use."""
    built_in, size = isinstance(model, Backbone), config.data.image_size
    requirements: dict[str, tuple[Callable[[], bool], str]] = {
        "one class": (
            lambda: not config.data.multi_label,
            "one class for each image, so it cannot serve multi-label data",
        ),
        "features": (
            lambda: built_in or infer_output_shapes(model, size)[1].size > 0,
            "a model that returns features [B, D] beside its logits",
        ),
        "head": (lambda: built_in, "one of the built-in models, whose head it replaces"),
        "maps": (lambda: built_in and model.has_feature_map, "a built-in convolutional model"),
    }
    for met, what in map(requirements.__getitem__, method.requirements):
        if not met():
            raise UserError(f"The method {config.method.name} needs {what}.")

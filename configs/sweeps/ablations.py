"""The sweeps behind docs/results.md."""

from collections.abc import Mapping

from sslkd.configs.sweeps.grid import Point, Sweep
from sslkd.configs.sweeps.paper import RIVALS, TABLE_3, TABLE_4

# Supervised members ignore each other, so their mean stands for the supervised model of K = 1.
_CLAIMS = [*TABLE_3[1:4], *TABLE_4[1:]]

# Half of the cost of a step of isic2018_small, which buys three seeds on a CPU.
_CHEAP = {"model.frozen_blocks": 4, "train.validate_every": 15}
_BRIEF = {**_CHEAP, "train.rounds": 2}

_SOFT = {"method.temperature": 2.0}

# Where the choices start. With a restart, round 2 differs from round 1 by its pseudo-labels alone.
_START = {**_SOFT, "train.restart": True}

_CHANGES: list[dict[str, float]] = [
    {},
    {"method.distillation_weight": 0.0},
    {"method.distillation_weight": 10.0},
    {"method.temperature": 1.0},
    {"method.temperature": 4.0},
    {"train.restart": False},
]

# A rate that falls to 0 leaves a better last model, and one that depends less on its last batches.
_ANNEALED = {"train.schedule": "warmup_cosine", "train.learning_rate": 3e-3}

_UNWEIGHTED = {"train.class_weights": "none"}

_BEST = ("pi_model", "mean_teacher", "src_mt")  # By validation F1 at K = 1.
_LOSERS = ("freematch", "ensemble_distillation", "self_training")

# isic2018_fast with a teacher, cut to about the same cost.
_TAUGHT = {
    "method.name": "ensemble_teacher",
    "method.threshold": 0.8,
    "method.distillation_weight": 0.3,
    **_SOFT,
    "train.epochs": 3,
}

_SURVEY = (
    *("noteacher", "s2mts2", "vat", "ug_vat", "maven", "acpl", "co_training", "meta_pseudo_labels"),
    *("label_propagation", "graphxnet", "hgcn", "msml", "mcgs_net"),
    *("mixmatch", "cammix", "dvast", "tncb"),
)


def _on_equal_terms(name: str, size: int = 1) -> Point:
    """660 steps, however the pool grows: 15 passes over the labels, in 3 rounds or in 1."""
    settings = {"method.name": name, "ensemble.size": size, "train.steps_per_epoch": 44}
    epochs = {"train.epochs": 15 if name == "supervised" else 5}
    scores = dict(zip(("mean_binary_accuracy", "macro_f1"), RIVALS.get(name) or (), strict=False))
    return Point(settings | epochs | _CHEAP | _ANNEALED, {"ensemble": scores} if scores else {})


def _changed(name: str, changes: Mapping[str, float | str]) -> Point:
    return Point({**_on_equal_terms(name).settings, **changes})


SWEEPS = {
    "methods": Sweep(
        "isic2018_small",
        [
            *(_on_equal_terms(name) for name in ("supervised", "ensemble_distillation", *RIVALS)),
            *(_on_equal_terms(name, 3) for name in _BEST),
        ],
        about="The paper's Table 4 on equal terms, at small size.",
    ),
    "survey": Sweep(
        "isic2018_small",
        [
            *(_on_equal_terms(name) for name in ("supervised", *_SURVEY)),
            _changed("tncb", {"method.reversal": 1.0}),
        ],
        seeds=(0,),
        about="The other methods on the same terms, with one seed.",
    ),
    "losers": Sweep(
        "isic2018_small",
        [
            *(_changed(name, _UNWEIGHTED) for name in ("supervised", *_LOSERS)),
            _changed("ensemble_teacher", _UNWEIGHTED),
            _changed("ensemble_distillation", {"method.threshold": 1.0}),
            _changed("ensemble_distillation", {"train.count_pseudo_labels": False}),
            _changed("self_training", {**_UNWEIGHTED, "train.rounds": 2, "train.epochs": 15}),
            _changed("splal", {"method.prototype_temperature": 0.02}),
            _changed("ss_dcgan", {"method.weight": 0.5}),
        ],
        about="Why some of those methods fall below the supervised model.",
    ),
    "claims": Sweep(
        "isic2018_small",
        [Point({**x.settings, **_BRIEF, **_START}, x.published) for x in _CLAIMS],
        about="The paper's four claims, at small size.",
    ),
    "choices": Sweep(
        "isic2018_small",
        [
            Point({"method.distillation_weight": 1.0} | _START | change | _BRIEF)
            for change in _CHANGES
        ],
        about="λ, T and restarting, one change at a time, at small size.",
    ),
    "trunk": Sweep(
        "isic2018_small",
        [
            Point({"model.frozen_blocks": n, "method.name": "supervised", **_START})
            for n in (0, 2, 4)
        ],
        about="What a shared trunk costs in scores and in diversity, at small size.",
    ),
    "fast": Sweep(
        "isic2018_fast",
        [Point({**x.settings, **_SOFT}, x.published) for x in (TABLE_4[0], TABLE_4[3])],
        about="isic2018_fast against its own single supervised model.",
    ),
    "consistency": Sweep(
        "isic2018_fast",
        [
            *(
                Point({**TABLE_4[0].settings, **_SOFT, "train.rounds": 1, "method.name": name})
                for name in ("supervised", "mean_teacher")
            ),
            Point(_TAUGHT),
        ],
        about="Whether a consistency term also helps the model of isic2018_fast.",
    ),
}

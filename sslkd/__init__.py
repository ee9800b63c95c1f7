"""Semi-supervised image classification with stacked, self-distilling ensembles.

Names are imported when first used, so that the command line starts without waiting for JAX.
"""

import importlib
from typing import Any

_LAZY_EXPORTS = {
    # Whole runs.
    "get_config": "sslkd.config",
    "train": "sslkd.training.run",
    "load": "sslkd.evaluation.trained_ensemble",
    "evaluate": "sslkd.evaluation.evaluate",
    "export": "sslkd.evaluation.export",
    "report": "sslkd.evaluation.report",
    "prepare": "sslkd.data.prepare",
    "sweep": "sslkd.experiments.sweep",
    "get_sweep": "sslkd.experiments.sweep",
    "Sweep": "sslkd.configs.sweeps.grid",
    "grid": "sslkd.configs.sweeps.grid",
    "bench": "sslkd.experiments.bench",
    "UserError": "sslkd.errors",
    # The pieces of a loop of one's own.
    "init_ensemble": "sslkd.ensemble",
    "map_members": "sslkd.ensemble",
    "make_step": "sslkd.training.step",
    "TrainState": "sslkd.training.state",
    "Lesson": "sslkd.training.step",
    "Images": "sslkd.data.augment",
    "Views": "sslkd.data.augment",
    "jit": "sslkd.hardware",
    # The pieces of a method of one's own.
    "Method": "sslkd.methods.base",
    "SemiSupervised": "sslkd.methods.base",
    "View": "sslkd.methods.batch",
}
_MODULES = ("losses", "terms")
__all__ = [*_LAZY_EXPORTS, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"sslkd.{name}")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'sslkd' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__

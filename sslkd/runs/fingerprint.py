"""Digests of all that a run learns from, apart from its config."""

import hashlib
import json
from collections.abc import Iterable

import jax
import numpy as np

from sslkd.data.dataset import Dataset
from sslkd.models.timm_weights import POSITIONS, PretrainedWeights
from sslkd.runs.run_directory import EMBEDDINGS, WEIGHTS


def fingerprint(dataset: Dataset, pretrained: PretrainedWeights | None) -> dict[str, str]:
    """What must be the same for a run to resume, by the name that an error gives it.

    Position embeddings count as they were read: resampling rounds differently on each machine.
    """
    leaves = jax.tree.leaves_with_path(pretrained and pretrained.variables)
    weights = (x for path, x in leaves if path[-1].key != POSITIONS)
    labeled = dataset.splits == "labeled"
    parts = {
        "images": _digest(dataset.ids, dataset.store.digests),
        "splits": _digest(dataset.ids, dataset.splits),
        "visible labels": _digest(dataset.ids[labeled], dataset.labels[labeled]),
        WEIGHTS: _digest_arrays(weights, json.dumps(pretrained and pretrained.normalization)),
    }
    if pretrained and pretrained.positions:
        parts[EMBEDDINGS] = _digest_arrays(pretrained.positions)
    return parts


def _digest(*columns: np.ndarray) -> str:
    return hashlib.sha256(json.dumps([column.tolist() for column in columns]).encode()).hexdigest()


def _digest_arrays(arrays: Iterable[np.ndarray], heading: str = "") -> str:
    state = hashlib.sha256(heading.encode())
    for array in arrays:
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()

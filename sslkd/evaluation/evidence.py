"""What the report shows beyond results.json, gathered while the images are still at hand."""

import base64
import io
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped
from PIL import Image

from sslkd.data.dataset import Dataset
from sslkd.data.tasks import SingleLabelTask, margins
from sslkd.evaluation.evaluator import Logits
from sslkd.evaluation.metrics import calibration, covering
from sslkd.methods.pool import Pool

SHOWN = 12
MOST_CANDIDATES = 1000  # Bounds the time that the search for images to label adds to a run.
_THUMBNAIL = 128


def compute_diagnostics(
    dataset: Dataset, logits: Logits, pool: Pool, train_indices: Int[np.ndarray, " N"]
) -> dict[str, Any]:
    """The content of evidence.json.

    Args:
        dataset: With its true labels.
        logits: The trained members.
        pool: As the last round left it.
        train_indices: The number in the image store of each row of the pool.
    """
    evidence: dict[str, Any] = {"split": None, "errors": [], "queries": []}
    for split in "test", "validation":
        rows = np.flatnonzero(dataset.splits == split)
        if (labeled := dataset.labels[rows] != "").any():
            evidence |= {"split": split, **_judge(dataset, rows[labeled], logits(rows)[:, labeled])}
            break
    few_left = np.sum(~pool.has_target) < SHOWN  # Then pseudo-labeled images are candidates too.
    unlabeled = train_indices[~pool.has_target | (pool.has_pseudo_label & few_left)]
    sample = unlabeled[:: max(1, -(-len(unlabeled) // MOST_CANDIDATES))]
    if len(sample):
        shares, names = _by_decision(dataset.task, logits(sample))
        evidence["queries"] = [
            _card(dataset, sample[i], shares[i, j], names[j]) for i, j in _least(margins(shares))
        ]
    return evidence | {"candidates": len(sample), "notes": list(dataset.notes)}


def _by_decision(
    task: SingleLabelTask, logits: Float[np.ndarray, "K N C"]
) -> tuple[Float[np.ndarray, "N F C"], Shaped[np.ndarray, "F C"]]:
    """The ensemble's distributions and the names of their entries. F may be 1."""
    names = np.atleast_2d(task.outcome_names)
    return task.distributions(logits).reshape(-1, *names.shape), names


def _least(values: Float[np.ndarray, "N F"]) -> list[tuple[int, int]]:
    """The images whose least value is least and finite, each with where that value lies."""
    images = np.argsort(values.min(1), kind="stable")[:SHOWN]
    return [(i, values[i].argmin()) for i in images if np.isfinite(values[i].min())]


def _judge(
    dataset: Dataset, rows: Int[np.ndarray, " N"], logits: Float[np.ndarray, "K N C"]
) -> dict[str, Any]:
    logits, task = covering(dataset.labels[rows], logits, dataset.task)
    shares, names = _by_decision(task, logits)
    truth = task.targets(dataset.labels[rows]).reshape(shares.shape).argmax(-1)
    guesses, confidence, width = shares.argmax(-1), shares.max(-1), len(dataset.task.choices)
    return {
        "confusion": {
            name: np.bincount(guesses[truth[:, j] == c, j], minlength=width).tolist()
            for (j, c), name in np.ndenumerate(names)
        },
        "calibration": calibration((guesses == truth).ravel(), confidence.ravel()),
        "errors": [
            _card(dataset, rows[i], shares[i, j], names[j]) | {"label": names[j, truth[i, j]]}
            for i, j in _least(np.where(guesses == truth, np.inf, -confidence))
        ],
    }


def _card(
    dataset: Dataset, row: int, shares: Float[np.ndarray, " C"], names: Shaped[np.ndarray, " C"]
) -> dict[str, Any]:
    """An image's name, its two likeliest answers, and a thumbnail as JPEG in base 64."""
    height, width = dataset.store.sizes[row]
    image = Image.fromarray(dataset.store.pixels[row, : height * width].reshape(height, width, 3))
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    one_hot_argmax = np.argsort(-shares, kind="stable")[:2]
    return {
        "image": dataset.ids[row],
        "guesses": [[names[c], float(shares[c])] for c in one_hot_argmax],
        "thumbnail": base64.b64encode(file.getvalue()).decode(),
    }

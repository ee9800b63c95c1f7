"""The paper's scores (Eq. 11 to 13) and others, as fractions. An undefined score is None."""

import itertools
import statistics
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from sslkd.data.tasks import SingleLabelTask

PAPER_METRIC_LABELS = {
    "balanced_accuracy": "BAcc",
    "accuracy": "Acc",
    "mean_binary_accuracy": "Acc*",
    "macro_f1": "F1",
    "auc": "AUC",
}
METRIC_LABELS = PAPER_METRIC_LABELS | {
    "mean_average_precision": "mAP",
    "sensitivity": "Sens",
    "specificity": "Spec",
    "precision": "Prec",
}
CLASS_METRIC_LABELS = {
    "recall": "Recall",
    "class_specificity": "Spec",
    "class_precision": "Prec",
    "class_f1": "F1",
    "class_auc": "AUC",
    "class_average_precision": "AP",
}


def auc(positive: Bool[np.ndarray, " N"], scores: Float[np.ndarray, " N"]) -> float:
    """The chance that a positive outscores a negative, ties halved; NaN if either is absent."""
    negatives = np.sort(scores[~positive])
    if not 0 < len(negatives) < len(scores):
        return np.nan
    below, not_above = (negatives.searchsorted(scores[positive], s) for s in ("left", "right"))
    return float((below + not_above).mean() / (2 * len(negatives)))


def average_precision(positive: Bool[np.ndarray, " N"], scores: Float[np.ndarray, " N"]) -> float:
    """The mean precision of the thresholds that the positives lie at; NaN if there is none."""
    hits, claimed = (
        np.sort(-x).searchsorted(-scores[positive], "right") for x in (scores[positive], scores)
    )
    return float((hits / claimed).mean()) if positive.any() else np.nan


def score(
    truth: Bool[np.ndarray, "N C"], logits: Float[np.ndarray, "K N C"], task: SingleLabelTask
) -> dict[str, Any]:
    """Every score of these members together. A mean over classes skips the undefined ones."""
    answers = task.answers(logits)
    columns = list(zip(truth.T, task.probabilities(logits).T, strict=True))
    hits, actual, claimed = (truth & answers).sum(0), truth.sum(0), answers.sum(0)
    with np.errstate(invalid="ignore"):
        by_class = {
            "recall": hits / actual,
            "class_specificity": (~truth & ~answers).sum(0) / (~truth).sum(0),
            "class_precision": hits / np.where(claimed, claimed, actual),  # 0 if never answered.
            "class_f1": 2 * hits / (actual + claimed),
            "class_auc": [auc(*column) for column in columns],
            "class_average_precision": [average_precision(*column) for column in columns],
        }
    recall, specificity, precision, f1, aucs, average_precisions = map(np.array, by_class.values())
    return {
        "balanced_accuracy": _mean(task.balanced_accuracy(recall, specificity)),
        "accuracy": float((truth == answers).all(1).mean()),
        "mean_binary_accuracy": float((truth == answers).mean()),
        "macro_f1": _mean(f1),
        "auc": _mean(aucs),
        "mean_average_precision": _mean(average_precisions),
        "sensitivity": _mean(recall),
        "specificity": _mean(specificity),
        "precision": _mean(precision),
    } | {
        key: {name: _mean([x]) for name, x in zip(task.classes, values, strict=True)}
        for key, values in by_class.items()
    }


def covering(
    labels: np.ndarray, logits: Float[np.ndarray, "K N C"], task: SingleLabelTask
) -> tuple[Float[np.ndarray, "K N C+"], SingleLabelTask]:
    """The logits and the task with any further class of `labels`, which is never answered."""
    wider = task.add_classes(labels)
    padding = (0, 0), (0, 0), (0, len(wider.classes) - len(task.classes))
    return np.pad(logits, padding, constant_values=-np.inf), wider


def compute_ensemble_metrics(
    labels: np.ndarray, logits: Float[np.ndarray, "K N C"], task: SingleLabelTask
) -> dict[str, Any] | None:
    """The scores of the ensemble, of each member and their mean; None if no image has a label.

    Args:
        labels: The true ones. An image with an empty label is not scored, and a class that the
            model does not know counts as an error.
        logits: The members' logits.
        task: What the logits mean.
    """
    labels, logits = labels[labels != ""], logits[:, labels != ""]
    if not len(labels):
        return None
    logits, task = covering(labels, logits, task)
    truth = task.present(task.targets(labels)) > 0
    members = [score(truth, member[None], task) for member in logits]
    return {
        "images": len(labels),
        "ensemble": score(truth, logits, task),
        "members": members,
        "disagreement": disagreement(task.expand_logits(logits).argmax(-1)),
        "member_mean": {
            name: _mean([member[name] for member in members]) for name in METRIC_LABELS
        },
    }


def disagreement(answers: Int[np.ndarray, "K N *F"]) -> float | None:
    """How often two members give different answers, on average over the pairs."""
    return _mean([np.mean(a != b) for a, b in itertools.combinations(answers, 2)])


def calibration(
    right: Bool[np.ndarray, " N"], confidence: Float[np.ndarray, " N"], bins: int = 10
) -> list[dict[str, float]]:
    """The accuracy within equal ranges of confidence, for those that hold an image."""
    number = np.minimum(confidence * bins, bins - 1).astype(int)
    return [
        {
            "images": int(inside.sum()),
            "confidence": float(confidence[inside].mean()),
            "accuracy": float(right[inside].mean()),
        }
        for inside in (number == i for i in np.unique(number))
    ]


def wilson_interval(hits: float, count: float) -> tuple[float, float]:
    """The 95% score interval of a proportion."""
    z = statistics.NormalDist().inv_cdf(0.975)
    centre, radius = hits + z**2 / 2, z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return (centre - radius) / (count + z**2), (centre + radius) / (count + z**2)


def _mean(values: Any) -> float | None:
    values = np.array(values, float)
    return None if np.isnan(values).all() else float(np.nanmean(values))

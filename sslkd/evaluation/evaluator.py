"""The keeper of the labels that training may not see. It gives out scores, never labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from sslkd.data.dataset import Dataset
from sslkd.data.tasks import one_hot_argmax
from sslkd.evaluation.metrics import compute_ensemble_metrics
from sslkd.methods.pool import BOUGHT, GIVEN, Pool, any_per_image

type Logits = Callable[[Int[np.ndarray, " N"]], Float[np.ndarray, "K N C"]]
"""The members' logits for some rows of the image store."""


class Evaluator:
    """Stands between a data set and the training loop.

    Attributes:
        train_indices: The number in the image store of each row of the pool.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._task = dataset, dataset.task
        self.train_indices = np.flatnonzero(np.isin(dataset.splits, ["labeled", "unlabeled"]))

    def create_pool(self) -> Pool:
        """The training images, with the visible labels alone."""
        visible = np.where(self._dataset.splits == "labeled", self._dataset.labels, "")
        return Pool.from_targets(self._task.targets(visible[self.train_indices]))

    def evaluate_validation_set(self, logits: Logits) -> dict[str, Any] | None:
        """The scores on the validation images; None if there are none."""
        rows = np.flatnonzero(self._dataset.splits == "validation")
        if not len(rows):
            return None
        return compute_ensemble_metrics(self._dataset.labels[rows], logits(rows), self._task)

    def compute_pool_statistics(self, pool: Pool) -> dict[str, Any]:
        """The pool's size by class, and how many pseudo-labels are right where that is known."""
        marks, labels = one_hot_argmax(pool.targets), self._dataset.labels[self.train_indices]
        agrees = (marks * self._task.targets(labels)).any(-1)[labels != ""]
        right = agrees[pool.round[labels != ""] > GIVEN]
        counts = self._task.present(marks).sum(0).tolist()
        return {
            "pool": dict(zip(self._task.classes, counts, strict=True)),
            "pseudo_labels": int(pool.has_pseudo_label.sum()),
            "pseudo_label_accuracy": float(right.mean()) if len(right) else None,
            "unlabeled": int(np.sum(~pool.has_target)),
            "labels_bought": int(any_per_image(pool.round == BOUGHT).sum()),
        }

"""The table of what training may know about each training image."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from sslkd.data.tasks import one_hot_argmax

BOUGHT, ASKED, UNLABELED, GIVEN = -3, -2, -1, 0


def any_per_image(marks: Bool[np.ndarray, "N ..."]) -> Bool[np.ndarray, " N"]:
    """Which images have any mark."""
    return marks.sum(tuple(range(1, marks.ndim))) > 0


class Pool(NamedTuple):
    """One row for every training image, labeled or not, so that its shapes never change.

    Attributes:
        targets: The distributions that an image is trained toward; zeros while it has none.
        confidence: The ensemble's, when it labeled the image; 1 for a given label.
        round: The round, counted from 1, that labeled the image. Else `GIVEN`, `UNLABELED`,
            `ASKED` of an expert, or `BOUGHT` from one.
        columns: Whatever else a method keeps for each image, as numbers.
    """

    targets: Float[np.ndarray, "N *F C"]
    confidence: Float[np.ndarray, "N *F"]
    round: Int[np.ndarray, "N *F"]
    columns: dict[str, Float[np.ndarray, "N ..."]]

    @classmethod
    def from_targets(cls, targets: Float[np.ndarray, "N *F C"]) -> Pool:
        """The pool before any training. An unlabeled image has zeros."""
        given = targets.sum(-1)
        return cls(targets, given, np.where(given, GIVEN, UNLABELED).astype(np.int32), {})

    @classmethod
    def from_labels(cls, labels: Int[np.ndarray, " N"], num_classes: int) -> Pool:
        """The same from the number of each image's one class, or -1."""
        return cls.from_targets((labels[:, None] == np.arange(num_classes)).astype(np.float32))

    @property
    def has_target(self) -> Bool[np.ndarray, " N"]:
        """Which images have a target, true or guessed."""
        return any_per_image(self.targets > 0)

    @property
    def has_pseudo_label(self) -> Bool[np.ndarray, " N"]:
        """Which images have a pseudo-label."""
        return any_per_image(self.round > GIVEN)

    @property
    def has_ground_truth(self) -> Bool[np.ndarray, " N"]:
        """Which images have a true label."""
        return self.has_target & ~self.has_pseudo_label

    @property
    def open(self) -> Int[np.ndarray, " M"]:
        """The rows that still lack a label, or that of some finding."""
        return np.flatnonzero(any_per_image(self.round == UNLABELED))

    @property
    def strata(self) -> Int[np.ndarray, " N"]:
        """Numbers each labeled image by its class, or by its rarest finding."""
        marks = one_hot_argmax(self.targets).reshape(len(self.targets), -1)
        return (marks / np.maximum(marks.sum(0), 1)).argmax(1)

    def add(
        self,
        rows: Int[np.ndarray, " M"],
        probabilities: Float[np.ndarray, "M *F C"],
        round: int,
        *,
        above: float = 0.0,
        soft: bool = False,
    ) -> Pool:
        """The pool with `rows` labeled as their most probable class (Eq. 10).

        Args:
            rows: Whatever label one of them has already is kept.
            probabilities: The ensemble's.
            round: The present one.
            above: The probability that a label must exceed.
            soft: Whether the probabilities themselves become the targets.
        """
        pool, confidence = jax.tree.map(np.copy, self), probabilities.max(-1)
        new = np.nonzero((confidence > above) & (self.round[rows] == UNLABELED))
        at = (rows[new[0]], *new[1:])
        pool.targets[at] = (probabilities if soft else one_hot_argmax(probabilities))[new]
        pool.confidence[at], pool.round[at] = confidence[new], round
        return pool

    def without_guesses(self) -> Pool:
        """The pool with every pseudo-label taken back."""
        return self.set_labels(self.has_pseudo_label, 0, UNLABELED)

    def ask(self, rows: Int[np.ndarray, " M"]) -> Pool:
        """The pool with `rows` set aside for an expert, who labels them before the next round."""
        return self.set_labels(rows, 0, ASKED)

    def set_labels(self, rows: np.ndarray, targets: np.ndarray | int, round: int) -> Pool:
        """The pool with these rows overwritten."""
        pool = jax.tree.map(np.copy, self)
        pool.targets[rows], pool.round[rows] = targets, round
        pool.confidence[rows] = pool.targets[rows].sum(-1)
        return pool

    def with_columns(self, **columns: np.ndarray) -> Pool:
        """The pool with some of a method's own columns set."""
        added = {name: np.asarray(column, np.float32) for name, column in columns.items()}
        return self._replace(columns=self.columns | added)

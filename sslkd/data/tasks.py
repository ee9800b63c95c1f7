"""What a label is: one class of several, or any number of findings.

Training sees both as distributions along a last axis, of which an image has one, `[C]`, or one
for each finding, `[C, 2]`. Softmax cross-entropy on the logits `(0, z)` is sigmoid cross-entropy
on `z`, so the same losses, thresholds and class weights serve both. Shapes write this `*F C`.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Bool, Float, Shaped

from sslkd.data.name_matching import canonicalize_name

NO_FINDING = "No Finding"


def softmax(logits: Float[np.ndarray, "... C"]) -> Float[np.ndarray, "... C"]:
    """Probabilities in float64, on the host, where a new length compiles nothing."""
    probabilities = np.exp(logits.astype(float) - logits.max(-1, keepdims=True))
    return probabilities / probabilities.sum(-1, keepdims=True)


def one_hot_argmax(probabilities: Float[np.ndarray, "... C"]) -> Bool[np.ndarray, "... C"]:
    """Marks the largest share of each distribution, and nothing in a row of zeros."""
    return (probabilities.argmax(-1)[..., None] == np.arange(probabilities.shape[-1])) & (
        probabilities > 0
    )


def margins(probabilities: Float[np.ndarray, "... C"]) -> Float[np.ndarray, "..."]:
    """How far the largest share of each distribution leads the next."""
    return np.diff(np.sort(probabilities)[..., -2:])[..., 0]


@dataclasses.dataclass(frozen=True)
class SingleLabelTask:
    """Each image is of exactly one of `classes`.

    Attributes:
        classes: The name of each of the model's logits.
        activation: What turns those into probabilities, as JAX and PyTorch both call it.
        headline: The score that is shown during training, and that chooses a member.
    """

    classes: tuple[str, ...] = ()
    activation: ClassVar[str] = "softmax"
    primary_metric: ClassVar[str] = "balanced_accuracy"

    def parse(self, label: str) -> list[str]:
        """The classes that a label names. An empty label is that of an unlabeled image."""
        return [label] if label else []

    def label(self, names: Iterable[str]) -> str:
        """The label of an image of these classes."""
        return "".join(names)

    @property
    def outcome_names(self) -> Shaped[np.ndarray, "*F C"]:
        """The name of each entry of an image's distributions."""
        return np.array(self.classes, object)

    @property
    def choices(self) -> tuple[str, ...]:
        """The names along the last axis of a distribution."""
        return self.classes

    def expand_logits(self, logits: Any) -> Any:
        """A model's logits `[..., C]` as those of distributions, in NumPy or in JAX."""
        return logits

    def present(self, probabilities: Any) -> Any:
        """The share `[..., C]` that distributions give to each class."""
        return probabilities

    def from_multi_hot(self, marks: Bool[np.ndarray, "N C"]) -> Bool[np.ndarray, "N *F C"]:
        """The distributions of images that are known to be of just these classes."""
        return marks

    def balanced_accuracy(
        self, sensitivity: Float[np.ndarray, " C"], specificity: Float[np.ndarray, " C"]
    ) -> Float[np.ndarray, " C"]:
        """Each class's part in the balanced accuracy."""
        return sensitivity

    def targets(self, labels: Shaped[np.ndarray, " N"]) -> Float[np.ndarray, "N *F C"]:
        """The distributions that `labels` stand for; zeros for an empty one."""
        numbers = {label: i for i, label in enumerate(dict.fromkeys(["", *labels]))}
        columns = {name: i for i, name in enumerate(self.classes)}
        marks = np.zeros((len(numbers), len(columns)), bool)
        for label, row in numbers.items():
            marks[row, [columns[name] for name in self.parse(label) if name in columns]] = True
        distinct = self.from_multi_hot(marks).astype(np.float32)
        distinct[0] = 0
        return distinct[[numbers[label] for label in labels]]

    def add_classes(self, labels: Iterable[str]) -> Self:
        """The task with any further classes that `labels` name, after its own."""
        named = {name for label in set(labels) for name in self.parse(label)}
        return type(self)((*self.classes, *sorted(named - set(self.classes))))

    def canonicalize_label(self, label: str) -> str:
        """`label` as this task spells it; empty if it names a class that the task lacks."""
        names = {self._spellings.get(canonicalize_name(name), "") for name in self.parse(label)}
        return self.label(sorted(names)) if label and "" not in names else ""

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        return {canonicalize_name(name): name for name in self.classes}

    def distributions(self, logits: Float[np.ndarray, "K N C"]) -> Float[np.ndarray, "N *F C"]:
        """The ensemble's prediction: the softmax of the members' mean logits (Eq. 9)."""
        return softmax(self.expand_logits(logits.mean(0, dtype=float)))

    def probabilities(self, logits: Float[np.ndarray, "K N C"]) -> Float[np.ndarray, "N C"]:
        """The ensemble's probability of each class."""
        return self.present(self.distributions(logits))

    def answers(self, logits: Float[np.ndarray, "K N C"]) -> Bool[np.ndarray, "N C"]:
        """The classes that the ensemble answers with."""
        return self.present(one_hot_argmax(self.distributions(logits)))


class MultiLabelTask(SingleLabelTask):
    """Each image shows any number of the findings in `classes`, as in `Effusion|Mass`."""

    activation = "sigmoid"
    primary_metric = "auc"

    def parse(self, label: str) -> list[str]:
        nothing = {"", "none", "no finding", "no findings"}
        return [
            name.strip()
            for name in re.split("[|;,]", label)
            if canonicalize_name(name) not in nothing
        ]

    def label(self, names: Iterable[str]) -> str:
        return "|".join(names) or NO_FINDING

    @property
    def outcome_names(self) -> Shaped[np.ndarray, "C 2"]:
        return np.array([(f"not {name}", name) for name in self.classes], object)

    @property
    def choices(self) -> tuple[str, ...]:
        return "absent", "present"

    def expand_logits(self, logits: Any) -> Any:
        xp = logits.__array_namespace__()
        return xp.stack([xp.zeros_like(logits), logits], axis=-1)

    def present(self, probabilities: Any) -> Any:
        return probabilities[..., 1]

    def from_multi_hot(self, marks: Bool[np.ndarray, "N C"]) -> Bool[np.ndarray, "N C 2"]:
        return np.stack([~marks, marks], -1)

    def balanced_accuracy(
        self, sensitivity: Float[np.ndarray, " C"], specificity: Float[np.ndarray, " C"]
    ) -> Float[np.ndarray, " C"]:
        return (sensitivity + specificity) / 2


def make_task(data: Any, classes: Iterable[str] = ()) -> SingleLabelTask:
    """The task that the `data` section of a config describes."""
    return (MultiLabelTask if data.multi_label else SingleLabelTask)(tuple(classes))

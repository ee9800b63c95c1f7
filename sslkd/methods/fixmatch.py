"""FixMatch (Sohn et al. 2020), and the two places at which its variants differ."""

import dataclasses

import jax.numpy as jnp

from sslkd import terms
from sslkd.methods.base import Fraction, SemiSupervised
from sslkd.methods.batch import LABELED, STRONG, UNLABELED, Batch, LossOutput, Scalar, View
from sslkd.methods.net import ModelOutput, Net
from sslkd.terms import Probabilities


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeakToStrong(SemiSupervised):
    """Some of the guesses on a weak view are the labels of a strong view.

    Attributes:
        smoothing: The share of such a label that is spread over all classes.
    """

    smoothing: Fraction = 0.0

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, UNLABELED, STRONG

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        images, weak, strong = batch.views
        targets = self.pseudo_labels(net, batch, net.guess(weak).probabilities)
        labeled, student = net.together(images, strong)
        term = terms.cross_entropy(student.logits, terms.smooth_labels(targets, self.smoothing))
        term = self.weight * term.mean() + self.regularizer(net, batch, student, targets)
        return batch.supervised(labeled.logits, term, accepted=targets.sum(-1).mean())

    def pseudo_labels(self, net: Net, batch: Batch, guess: Probabilities) -> Probabilities:
        """One-hot labels for the unlabeled images, and zeros for those that are not to count."""
        raise NotImplementedError

    def regularizer(
        self, net: Net, batch: Batch, student: ModelOutput, targets: Probabilities
    ) -> Scalar:
        """Any further term, given the output for the strong view."""
        return 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixMatch(WeakToStrong):
    """A confident guess on a weak view is the label of a strong view.

    Attributes:
        threshold: The probability that a guess must reach.
    """

    threshold: Fraction = 0.95

    def pseudo_labels(self, net: Net, batch: Batch, guess: Probabilities) -> Probabilities:
        return terms.make_hard_labels(guess, self.threshold)


def remember(net: Net, batch: Batch, labels: Probabilities) -> Probabilities:
    """Stores the labels that are not zeros in `net.memory["last"]`. Returns each image's last."""
    pool_indices = batch.rows["unlabeled"].pool_indices
    labels = jnp.where(labels.any(-1, keepdims=True), labels, net.memory["last"][pool_indices])
    net.memory["last"] = net.memory["last"].at[pool_indices].set(labels)
    return labels

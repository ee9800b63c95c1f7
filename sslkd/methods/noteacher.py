"""NoTeacher (Unnikrishnan et al. 2021)."""

import dataclasses

import jax.numpy as jnp

from sslkd import terms
from sslkd.methods.base import PositiveFloat, SemiSupervised
from sslkd.methods.batch import ALL, Batch, LossOutput, View
from sslkd.methods.net import Net


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoTeacher(SemiSupervised):
    """Two networks, each with its own view, are tied to the label and to each other.

    Attributes:
        network_variance: Of each network about a hidden consensus.
        label_variance: Of the label about it. The weights of the terms follow from the two.
    """

    network_variance: PositiveFloat = 0.25
    label_variance: PositiveFloat = 0.25

    @property
    def views(self) -> tuple[View, ...]:
        return ALL, ALL

    @property
    def peers(self) -> tuple[str, ...]:
        return ("second",)

    @property
    def weights(self) -> tuple[float, float, float]:
        """Of each cross-entropy, and of the distance on labeled and on unlabeled images."""
        v, label = self.network_variance, self.label_variance
        total = 2 * v * (v + 2 * label)
        return v / total, label / total, 1 / (4 * v)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        first, second = net.output(batch.views[0]), net.peers["second"].output(batch.views[1])
        distances = terms.squared_distance(first.probabilities, second.probabilities)
        labeled, unlabeled = jnp.split(distances, [len(batch.targets)])
        fit, on_labeled, on_unlabeled = self.weights
        term = self.weight * (on_labeled * labeled.mean() + on_unlabeled * unlabeled.mean())
        return batch.compute_joint_loss([first.logits, second.logits], term, weight=fit)

"""Pseudo-Label (Lee 2013)."""

import dataclasses

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat, SemiSupervised
from sslkd.methods.batch import LABELED, UNLABELED, Batch, LossOutput, View
from sslkd.methods.net import Net


@dataclasses.dataclass(frozen=True, kw_only=True)
class PseudoLabel(SemiSupervised):
    """Trains each unlabeled image toward the class that the same pass finds likeliest.

    Attributes:
        ramp_start: The share of the training at which the weight starts to rise from 0.
        ramp_end: The share at which it is whole.
    """

    weight: NonNegativeFloat = 3.0
    ramp_start: Fraction = 0.1
    ramp_end: Fraction = 0.6

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, UNLABELED

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        labeled, unlabeled = net.together(*batch.views)
        term = terms.cross_entropy(
            unlabeled.logits, terms.make_hard_labels(unlabeled.probabilities)
        )
        weight = self.weight * batch.linear_rampup(self.ramp_end, self.ramp_start)
        return batch.supervised(labeled.logits, weight * term.mean())

"""The Π-model (Laine and Aila 2017)."""

import dataclasses

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat, SemiSupervised
from sslkd.methods.batch import ALL, Batch, LossOutput, View
from sslkd.methods.net import Net


@dataclasses.dataclass(frozen=True, kw_only=True)
class PiModel(SemiSupervised):
    """Two views of an image, each with its own dropout, should get the same probabilities.

    Attributes:
        ramp_end: The share of the training at which the weight is whole.
    """

    weight: NonNegativeFloat = 10.0
    ramp_end: Fraction = 0.27

    @property
    def views(self) -> tuple[View, ...]:
        return ALL, ALL

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        first, second = net.together(*batch.views)
        term = terms.mean_squared_error(first.probabilities, second.probabilities)
        return batch.supervised(first.logits, self.weight * batch.ramp(self.ramp_end) * term)

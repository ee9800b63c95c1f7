"""The relation-driven mean teacher (Liu et al. 2020)."""

import dataclasses

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat, PositiveInt
from sslkd.methods.batch import ALL, Batch, LossOutput, View
from sslkd.methods.ema_teacher import EmaTeacherMethod
from sslkd.methods.net import Net


@dataclasses.dataclass(frozen=True, kw_only=True)
class SRCMT(EmaTeacherMethod):
    """Student and teacher should agree on each image, and on how the images relate.

    Attributes:
        relation_weight: Of the relations, against the probabilities.
        ramp_start: The share of the training for which neither counts.
    """

    unlabeled_ratio: PositiveInt = 3
    relation_weight: NonNegativeFloat = 1.0
    ramp_start: Fraction = 0.2
    requirements = ("features",)

    @property
    def views(self) -> tuple[View, ...]:
        return ALL, ALL

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        student, teacher = net.output(batch.views[0]), self.teach(net, batch, batch.views[1])
        term = terms.squared_distance(student.probabilities, teacher.probabilities).mean()
        term += self.relation_weight * terms.relation_loss(student.features, teacher.features)
        ramp = batch.ramp(self.ramp_end) * (batch.linear_rampup(1) >= self.ramp_start)
        return batch.supervised(student.logits, self.weight * ramp * term)

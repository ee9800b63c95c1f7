"""FixMatch-LS, with the four terms that its abstract names and weights of our own."""

import dataclasses

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat
from sslkd.methods.batch import Batch, Scalar
from sslkd.methods.ema_teacher import EmaTeacherMethod
from sslkd.methods.fixmatch import FixMatch
from sslkd.methods.net import ModelOutput, Net
from sslkd.terms import Probabilities


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixMatchLS(FixMatch, EmaTeacherMethod):
    """FixMatch with smoothed labels, which also agrees with a teacher on images and relations.

    Attributes:
        consistency_weight: Of the divergence from the teacher.
        relation_weight: Of the difference in how the two relate the images.
    """

    smoothing: Fraction = 0.1
    consistency_weight: NonNegativeFloat = 1.0
    relation_weight: NonNegativeFloat = 1.0
    requirements = ("features",)

    def regularizer(
        self, net: Net, batch: Batch, student: ModelOutput, targets: Probabilities
    ) -> Scalar:
        teacher = self.teach(net, batch, batch.views[1])
        term = self.consistency_weight * terms.kl_divergence(student.logits, teacher.logits).mean()
        term += self.relation_weight * terms.relation_loss(student.features, teacher.features)
        return batch.ramp(self.ramp_end) * term

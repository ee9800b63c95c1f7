"""Mean Teacher (Tarvainen and Valpola 2017)."""

import dataclasses

from sslkd import terms
from sslkd.methods.base import NonNegativeFloat
from sslkd.methods.batch import ALL, Batch, LossOutput, View
from sslkd.methods.ema_teacher import EmaTeacherMethod
from sslkd.methods.net import Net


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeanTeacher(EmaTeacherMethod):
    """The student should agree with a moving average of itself, which sees another view."""

    weight: NonNegativeFloat = 10.0

    @property
    def views(self) -> tuple[View, ...]:
        return ALL, ALL

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        student, teacher = net.output(batch.views[0]), self.teach(net, batch, batch.views[1])
        term = terms.mean_squared_error(student.probabilities, teacher.probabilities)
        return batch.supervised(student.logits, self.weight * batch.ramp(self.ramp_end) * term)

    def ship(self, net: Net) -> Net:
        return self.teacher(net)

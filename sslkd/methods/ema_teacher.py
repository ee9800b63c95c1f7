"""A teacher whose weights are a moving average of its student's."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from sslkd import terms
from sslkd.methods.base import Fraction, SemiSupervised
from sslkd.methods.batch import Batch
from sslkd.methods.net import ModelOutput, Net
from sslkd.methods.pool import Pool


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmaTeacherMethod(SemiSupervised):
    """Keeps a teacher in the member's memory. It catches up when it is next asked to teach.

    Attributes:
        decay: Of the average, at each step.
        ramp_end: The share of the training at which the teacher's terms have their whole weight.
    """

    decay: Fraction = 0.99
    ramp_end: Fraction = 0.3

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        net.memory["teacher"] = {"params": net.params, "state": net.state}

    def teacher(self, net: Net) -> Net:
        """The teacher as it stands."""
        return net.copy(**net.memory["teacher"], key=net.next_key())

    def follow(self, batch: Batch, old: PyTree[Array], new: PyTree[Array]) -> PyTree[Array]:
        """One step of the average. At first it is the plain mean, which forgets the start."""
        decay = jnp.minimum(1 - 1 / (batch.step + 1), batch.clip_ema_decay(self.decay))
        return terms.update_ema(old, new, decay)

    def teach(self, net: Net, batch: Batch, images: Array) -> ModelOutput:
        """Updates the teacher, and runs it in training mode, with statistics of its own."""
        teacher = self.teacher(net)
        teacher.params = self.follow(batch, teacher.params, net.params)
        output = teacher.output(images)
        net.memory["teacher"] = {"params": teacher.params, "state": teacher.state}
        return output

"""An interpretation of the tri-net with cross-balanced pseudo supervision (Qu et al. 2024)."""

import dataclasses

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat, PositiveFloat, Stream
from sslkd.methods.batch import LABELED, STRONG, UNLABELED, Batch, LossOutput, View
from sslkd.methods.ema_teacher import EmaTeacherMethod
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool
from sslkd.terms import Probabilities


@dataclasses.dataclass(frozen=True, kw_only=True)
class TNCB(EmaTeacherMethod):
    """Two students, one of them fed the rare classes, learn from the moving average of both.

    Attributes:
        threshold: The probability that the teacher's guess must reach.
        reversal: The second student draws a class of n images in proportion to n^-reversal.
            At 1 it hardly sees a dominant class, and the teacher seldom answers it.
        first_share: The first student's part in the teacher.
        trial_rate: That of the SGD step which the teacher takes before it guesses, and forgets.
        mixup: The parameter of the Beta distribution with which that step blends the two batches.
    """

    threshold: Fraction = 0.95
    reversal: NonNegativeFloat = 0.0
    first_share: Fraction = 0.5
    trial_rate: NonNegativeFloat = 1e-3
    mixup: PositiveFloat = 1.0
    requires_pixels = True

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, View("reversed"), UNLABELED, STRONG

    @property
    def streams(self) -> dict[str, Stream]:
        return super().streams | {"reversed": Stream(1, self._odds)}

    def _odds(self, pool: Pool) -> Float[np.ndarray, " N"]:
        counts = np.bincount(pool.strata, pool.has_ground_truth)[pool.strata]
        return pool.has_ground_truth * np.maximum(counts, 1) ** (-1 - self.reversal)

    @property
    def peers(self) -> tuple[str, ...]:
        return ("second",)

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        super().init(net, pool, images)
        net.peers["second"].params = net.params  # Only weights of one origin can be averaged.

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        (*labeled, weak, strong), students = batch.views, [net, net.peers["second"]]
        targets = [batch.targets, batch.rows["reversed"].targets]
        teacher = self.teacher(net)
        mean = terms.update_ema(net.params, students[1].params, self.first_share)
        teacher.params = self.follow(batch, teacher.params, mean)
        # Averaged weights need statistics of their own, so the teacher guesses in training mode.
        ahead = self._look_ahead(teacher, labeled, targets)
        guess = ahead.output(weak)
        net.memory["teacher"] = {"params": teacher.params, "state": ahead.state}
        labels = terms.make_hard_labels(guess.probabilities, self.threshold)

        outputs = [x.together(images, strong) for x, images in zip(students, labeled, strict=True)]
        fit = sum(
            terms.cross_entropy(x.logits, y).mean()
            for (x, _), y in zip(outputs, targets, strict=True)
        )
        term = self.weight * sum(terms.cross_entropy(x.logits, labels).mean() for _, x in outputs)
        return LossOutput(fit + term, outputs[0][0].logits, term, labels.sum(-1).mean())

    def _look_ahead(self, teacher: Net, images: list[Array], targets: list[Probabilities]) -> Net:
        share = jax.random.beta(teacher.next_key(), self.mixup, self.mixup, (len(images[0]),))
        x, y = (terms.interpolate_batches(share, pair[0], pair[1]) for pair in (images, targets))
        slope = jax.grad(
            lambda params: terms.cross_entropy(teacher.copy(params=params)(x), y).mean()
        )
        return teacher.copy(
            params=optax.tree.add_scale(teacher.params, -self.trial_rate, slope(teacher.params))
        )

    def ship(self, net: Net) -> Net:
        return self.teacher(net)

"""Meta Pseudo Labels (Pham et al. 2021)."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from sslkd import terms
from sslkd.methods.base import Fraction, Method, NonNegativeFloat, PositiveFloat, SemiSupervised
from sslkd.methods.batch import LABELED, STRONG, UNLABELED, Batch, LossOutput, Scalar, View
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool
from sslkd.terms import Probabilities

_BASELINE_DECAY = 0.99


@dataclasses.dataclass(frozen=True, kw_only=True)
class MetaPseudoLabels(SemiSupervised):
    """A student learns only a teacher's guesses, which are rewarded if they help it on the labels.

    In a last stage the student learns the labels alone.

    Attributes:
        threshold: For a sharpened guess to train the teacher's own strong view.
        sharpening: The temperature of that guess.
        trial_rate: That of the imagined SGD step whose gain is the reward.
        ramp_end: The share of the first stage at which the teacher's own guesses count in full.
    """

    weight: NonNegativeFloat = 8.0
    threshold: Fraction = 0.6
    sharpening: PositiveFloat = 0.7
    trial_rate: NonNegativeFloat = 0.01
    ramp_end: Fraction = 0.5
    stage_starts = (0.8,)

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, UNLABELED, STRONG

    @property
    def peers(self) -> tuple[str, ...]:
        return ("teacher",)

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        net.memory["baseline"] = jnp.zeros(())

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        if batch.stage == 1:
            return Method.loss(self, net, batch)
        (images, weak, strong), teacher = batch.views, net.peers["teacher"]
        guess = teacher.guess(weak).probabilities
        labels, soft = (
            terms.make_hard_labels(guess),
            terms.sharpen_probabilities(guess, self.sharpening),
        )
        gain = self.gain(net, batch, labels)
        reward = gain - net.memory["baseline"]
        net.memory["baseline"] += (1 - batch.clip_ema_decay(_BASELINE_DECAY)) * reward

        student = net.together(images, strong)
        taught, teaching = teacher.together(images, strong)
        accepted = terms.mask_by_confidence(soft, self.threshold)
        targets = self.weight * batch.linear_rampup(self.ramp_end) * accepted + reward * labels
        term = terms.cross_entropy(student[1].logits, labels)
        term += terms.cross_entropy(teaching.logits, targets)
        out = batch.supervised(taught.logits, term.mean(), accepted.sum(-1).mean())
        return out._replace(logits=student[0].logits)

    def gain(self, net: Net, batch: Batch, labels: Probabilities) -> Scalar:
        """How far an SGD step on `labels` lowers the student's labeled loss, to first order."""

        def both(params: PyTree[Array]) -> tuple[Scalar, Scalar]:
            labeled, strong = net.copy(params=params).together(batch.views[0], batch.views[2])
            guessed = terms.cross_entropy(strong.logits, labels).mean()
            return batch.supervised(labeled.logits).loss, guessed

        _, pull_back = jax.vjp(both, jax.lax.stop_gradient(net.params))
        return self.trial_rate * optax.tree.vdot(pull_back((1.0, 0.0)), pull_back((0.0, 1.0)))

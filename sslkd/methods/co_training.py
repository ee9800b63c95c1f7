"""Deep co-training (Qiao et al. 2018)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat, SemiSupervised
from sslkd.methods.batch import ALL, Batch, LossOutput, Scalar, View
from sslkd.methods.net import Net


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoTraining(SemiSupervised):
    """Two networks should agree on unlabeled images, and resist each other's adversarial ones.

    Attributes:
        difference_weight: Of the term on adversarial images.
        radius: The change to each of their values, in a channel's standard deviations.
        ramp_end: The share of the training at which the weights are whole.
    """

    weight: NonNegativeFloat = 10.0
    difference_weight: NonNegativeFloat = 0.5
    radius: NonNegativeFloat = 0.02
    ramp_end: Fraction = 0.13
    requires_pixels = True

    @property
    def views(self) -> tuple[View, ...]:
        return (ALL,)

    @property
    def peers(self) -> tuple[str, ...]:
        return ("second",)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        nets, cut = [net, net.peers["second"]], len(batch.targets)
        attacks = [self.attack(x, batch) for x in nets]
        logits = [x(batch.images) for x in nets]
        unlabeled = jax.nn.log_softmax(jnp.stack(logits)[:, cut:])
        of_the_mean = terms.entropy(jax.nn.logsumexp(unlabeled, 0))
        jensen_shannon = of_the_mean - terms.entropy(unlabeled).mean(0)
        term = self.weight * jensen_shannon.mean()
        for attack, own, other in zip(attacks, logits, reversed(nets), strict=True):
            clean = jax.nn.softmax(jax.lax.stop_gradient(own))
            term += self.difference_weight * terms.cross_entropy(other.copy()(attack), clean).mean()
        return batch.compute_joint_loss(logits, batch.ramp(self.ramp_end) * term)

    def attack(self, net: Net, batch: Batch) -> Float[Array, "B S S 3"]:
        """The images, moved away from their label, or from the network's own answer."""

        def error(images: Array) -> Scalar:
            logits, cut = net.guess(images).logits, len(batch.targets)
            answers = terms.make_hard_labels(jax.nn.softmax(logits[cut:]))
            return terms.cross_entropy(logits, jnp.concatenate([batch.targets, answers])).sum()

        return batch.images + self.radius * jnp.sign(jax.grad(error)(batch.images))

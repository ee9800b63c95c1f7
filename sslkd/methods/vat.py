"""Virtual adversarial training (Miyato et al. 2018)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.methods.base import NonNegativeFloat, PositiveFloat, SemiSupervised
from sslkd.methods.batch import ALL, Batch, LossOutput, View
from sslkd.methods.net import Net
from sslkd.terms import Probabilities


@dataclasses.dataclass(frozen=True, kw_only=True)
class VAT(SemiSupervised):
    """An image should keep its probabilities under the small change that moves them most.

    Attributes:
        radius: The size of that change: its root mean square, in a channel's standard deviations.
        probe: The size of the random change that finds it. Much less is lost in bfloat16.
    """

    radius: NonNegativeFloat = 0.02
    probe: PositiveFloat = 0.01
    requires_pixels = True

    @property
    def views(self) -> tuple[View, ...]:
        return (ALL,)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        twin, logits = net.copy(), net(batch.images)
        term = self.sensitivity(twin, batch.images, logits).mean()
        return batch.supervised(logits, self.weight * term)

    def sensitivity(self, twin: Net, images: Array, logits: Probabilities) -> Float[Array, "B *F"]:
        """The divergence from `logits` under the change. `twin` draws the dropout that they had."""
        return terms.kl_divergence(twin.copy()(images + self.change(twin, images, logits)), logits)

    def change(self, twin: Net, images: Array, logits: Probabilities) -> Float[Array, "B S S 3"]:
        """One step of power iteration toward the most sensitive direction."""
        noise = jax.random.normal(jax.random.fold_in(twin.key, 2), images.shape)
        slope = jax.grad(lambda x: terms.kl_divergence(twin.frozen()(x), logits).sum())
        return self.radius * _standardized(slope(images + self.probe * _standardized(noise)))


def _standardized(x: Float[Array, "B S S 3"]) -> Float[Array, "B S S 3"]:
    """Each image's values scaled to a mean square of 1, even if their squares underflow."""
    x = terms.safe_divide(x, jnp.abs(x).max((1, 2, 3), keepdims=True))
    return terms.safe_divide(x, jnp.sqrt(jnp.square(x).mean((1, 2, 3), keepdims=True)))

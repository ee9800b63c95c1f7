"""Temporal ensembling (Laine and Aila 2017)."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat, SemiSupervised
from sslkd.methods.batch import ALL, Batch, LossOutput, View
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool


@dataclasses.dataclass(frozen=True, kw_only=True)
class TemporalEnsembling(SemiSupervised):
    """An image should get the moving average of the probabilities that it got before.

    Attributes:
        decay: Of that average, at each visit.
        ramp_end: The share of the training at which the weight is whole.
    """

    weight: NonNegativeFloat = 10.0
    decay: Fraction = 0.6
    ramp_end: Fraction = 0.27

    @property
    def views(self) -> tuple[View, ...]:
        return (ALL,)

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        net.memory["averages"] = jnp.zeros(pool.targets.shape)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        output, pool_indices = net.output(batch.images), batch.rows["all"].pool_indices
        past = net.memory["averages"][pool_indices]
        present = terms.update_ema(past, output.probabilities, self.decay)
        net.memory["averages"] = net.memory["averages"].at[pool_indices].set(present)
        # After n visits an average sums to 1 - decay^n, so normalizing it corrects its bias.
        targets = terms.l1_normalize(past)
        term = terms.mean_squared_error(output.probabilities * past.any(-1, keepdims=True), targets)
        return batch.supervised(output.logits, self.weight * batch.ramp(self.ramp_end) * term)

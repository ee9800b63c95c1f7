"""ReFixMatch-LS (Zhou et al. 2023)."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd.methods.batch import Batch
from sslkd.methods.fixmatch import remember
from sslkd.methods.fixmatch_ls import FixMatchLS
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool
from sslkd.terms import Probabilities


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReFixMatchLS(FixMatchLS):
    """FixMatch-LS in which an image keeps its last confident label."""

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        super().init(net, pool, images)
        net.memory["last"] = jnp.zeros(pool.targets.shape)

    def pseudo_labels(self, net: Net, batch: Batch, guess: Probabilities) -> Probabilities:
        return remember(net, batch, super().pseudo_labels(net, batch, guess))

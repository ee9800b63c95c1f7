"""FlexMatch (Zhang et al. 2021)."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.methods.base import unlabeled
from sslkd.methods.batch import Batch
from sslkd.methods.fixmatch import FixMatch, remember
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool
from sslkd.terms import Probabilities


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlexMatch(FixMatch):
    """FixMatch with a lower threshold for classes of which few images have passed so far."""

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        net.memory["last"] = jnp.zeros(pool.targets.shape)
        net.memory["images"] = jnp.asarray(unlabeled(pool).sum(), float)

    def pseudo_labels(self, net: Net, batch: Batch, guess: Probabilities) -> Probabilities:
        passed = net.memory["last"].sum(0)
        never = net.memory["images"] - passed.sum(-1, keepdims=True)
        learned = passed / jnp.maximum(passed.max(-1, keepdims=True), never)
        remember(net, batch, terms.make_hard_labels(guess, self.threshold))
        return terms.make_hard_labels(guess, (self.threshold * learned / (2 - learned))[None])

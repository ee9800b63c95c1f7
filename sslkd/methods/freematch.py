"""FreeMatch (Wang et al. 2023)."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat
from sslkd.methods.batch import Batch, Scalar
from sslkd.methods.fixmatch import WeakToStrong
from sslkd.methods.net import ModelOutput, Net
from sslkd.methods.pool import Pool
from sslkd.terms import Probabilities


@dataclasses.dataclass(frozen=True, kw_only=True)
class FreeMatch(WeakToStrong):
    """FixMatch with thresholds that follow the model's own confidence, and a push to fairness.

    Attributes:
        decay: Of the moving averages.
        fairness_weight: Of the term that spreads the answers over the classes.
    """

    decay: Fraction = 0.999
    fairness_weight: NonNegativeFloat = 0.01

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        uniform = jnp.full(pool.targets.shape[1:], 1 / pool.targets.shape[-1])
        net.memory |= {"confidence": uniform[..., :1], "shares": uniform, "answers": uniform}

    def pseudo_labels(self, net: Net, batch: Batch, guess: Probabilities) -> Probabilities:
        seen = {
            "confidence": guess.max(-1, keepdims=True).mean(0),
            "shares": guess.mean(0),
            "answers": terms.make_hard_labels(guess).mean(0),
        }
        net.memory = terms.update_ema(net.memory, seen, batch.clip_ema_decay(self.decay))
        shares = net.memory["shares"]
        thresholds = net.memory["confidence"] * shares / shares.max(-1, keepdims=True)
        return terms.make_hard_labels(guess, thresholds[None])

    def regularizer(
        self, net: Net, batch: Batch, student: ModelOutput, targets: Probabilities
    ) -> Scalar:
        mask, p = targets.sum(-1, keepdims=True), student.probabilities
        expected = terms.l1_normalize(
            terms.safe_divide(net.memory["shares"], net.memory["answers"])
        )
        found = terms.l1_normalize(
            terms.safe_divide((mask * p).sum(0), (mask * terms.make_hard_labels(p)).sum(0))
        )
        fairness = (mask.max(0) * expected * jnp.log(found + 1e-12)).sum(-1)
        return self.fairness_weight * fairness.mean()

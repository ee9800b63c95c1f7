"""Uncertainty-guided VAT with the batch nuclear norm (Liu and Zheng 2022)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.methods.base import Fraction, NonNegativeFloat
from sslkd.methods.batch import Batch, LossOutput
from sslkd.methods.net import Net
from sslkd.methods.vat import VAT


def nuclear_norm(probabilities: Float[Array, "B C"]) -> Float[Array, ""]:
    """The sum of the singular values, over B. It is large if answers are both sure and varied."""
    return jnp.linalg.svd(probabilities, compute_uv=False).sum() / len(probabilities)


@dataclasses.dataclass(frozen=True, kw_only=True)
class UGVAT(VAT):
    """VAT that skips uncertain unlabeled images, and rewards sure, varied answers to the others.

    Attributes:
        most_entropy: For an unlabeled image to count in VAT, as a share of the uniform's.
        labeled_norm_weight: Of the labeled batch's nuclear norm, which is minimized.
        unlabeled_norm_weight: Of the unlabeled batch's, which is maximized.
    """

    most_entropy: Fraction = 0.5
    labeled_norm_weight: NonNegativeFloat = 0.1
    unlabeled_norm_weight: NonNegativeFloat = 1.0
    requirements = ("one class",)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        twin, logits, cut = net.copy(), net(batch.images), len(batch.targets)
        sure = terms.entropy(logits[cut:]) <= self.most_entropy * jnp.log(logits.shape[1])
        sensitivity, p = self.sensitivity(twin, batch.images, logits), jax.nn.softmax(logits)
        term = self.weight * (sensitivity[:cut].mean() + (sure * sensitivity[cut:]).mean())
        term += self.labeled_norm_weight * nuclear_norm(p[:cut])
        term -= self.unlabeled_norm_weight * nuclear_norm(p[cut:])
        return batch.supervised(logits, term, accepted=sure.mean())

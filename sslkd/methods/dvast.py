"""Deep virtual adversarial self-training (Wang et al.)."""

import dataclasses

import jax.numpy as jnp

from sslkd.methods.base import NonNegativeFloat
from sslkd.methods.batch import Batch, Scalar
from sslkd.methods.fixmatch import FixMatch
from sslkd.methods.net import ModelOutput, Net
from sslkd.methods.vat import VAT
from sslkd.terms import Probabilities


@dataclasses.dataclass(frozen=True, kw_only=True)
class DVAST(FixMatch, VAT):
    """FixMatch, plus VAT on the weak views of all images.

    Attributes:
        adversarial_weight: Of VAT's term.
    """

    adversarial_weight: NonNegativeFloat = 1.0

    def regularizer(
        self, net: Net, batch: Batch, student: ModelOutput, targets: Probabilities
    ) -> Scalar:
        images = jnp.concatenate(batch.views[:2])
        return self.adversarial_weight * self.sensitivity(net, images, net.frozen()(images)).mean()

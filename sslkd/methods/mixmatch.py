"""MixMatch (Berthelot et al. 2019)."""

import dataclasses

import jax.numpy as jnp

from sslkd import losses, terms
from sslkd.methods.base import Fraction, NonNegativeFloat, PositiveFloat, SemiSupervised
from sslkd.methods.batch import LABELED, UNLABELED, Batch, LossOutput, View
from sslkd.methods.net import Net


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixMatch(SemiSupervised):
    """Blends labeled images and unlabeled ones, the latter with sharpened guesses from two views.

    Attributes:
        sharpening: The temperature of a guess.
        mixup: The parameter of the Beta distribution that a blend's share is drawn from.
        ramp_end: The share of the training at which the weight is whole.
    """

    weight: NonNegativeFloat = 10.0
    sharpening: PositiveFloat = 0.5
    mixup: PositiveFloat = 0.5
    ramp_end: Fraction = 0.3
    requires_pixels = True

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, UNLABELED, UNLABELED

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        first, second = (net.guess(view).probabilities for view in batch.views[1:])
        guess, cut = (
            terms.sharpen_probabilities((first + second) / 2, self.sharpening),
            len(batch.targets),
        )
        rows = jnp.concatenate(batch.views), jnp.concatenate([batch.targets, guess, guess])
        images, targets = terms.mixup(batch.shared_key, self.mixup, *rows)
        output = net.output(images)
        term = terms.mean_squared_error(output.probabilities[cut:], targets[cut:])
        term *= self.weight * batch.linear_rampup(self.ramp_end)
        fit = losses.weighted_cross_entropy(output.logits[:cut], targets[:cut], batch.class_weights)
        return LossOutput(fit.mean() + term, output.logits[:cut], term)

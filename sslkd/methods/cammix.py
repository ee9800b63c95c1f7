"""CamMix (Guo et al. 2021)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.ensemble import merge_variables
from sslkd.methods.base import Fraction, PositiveFloat, SemiSupervised
from sslkd.methods.batch import LABELED, UNLABELED, Batch, LossOutput, View
from sslkd.methods.net import Net
from sslkd.models.ops.reference import promote_to_float32


@dataclasses.dataclass(frozen=True, kw_only=True)
class CamMix(SemiSupervised):
    """Pastes the part of an image that decides its class onto another, and blends their labels.

    Attributes:
        sharpening: The temperature of a guess.
        ramp_end: The share of the training at which guesses have their whole weight.
    """

    sharpening: PositiveFloat = 0.5
    ramp_end: Fraction = 0.3
    requires_pixels = True
    requirements = ("one class", "maps")

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, UNLABELED, View("all", "distorted")

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        images, weak, strong = batch.views
        guess = terms.sharpen_probabilities(net.guess(weak).probabilities, self.sharpening)
        level_key, order_key = jax.random.split(batch.shared_key)
        masks = grad_cam(net, strong) > jax.random.uniform(level_key, (len(strong), 1, 1, 1))
        partners, area = jax.random.permutation(order_key, len(strong)), masks.mean((1, 2, 3))
        # Each member cuts its own masks, so it distils on the labeled images as they are.
        labeled, mixed = net.together(images, jnp.where(masks, strong, strong[partners]))

        # Class weights on a guess would reward guessing the rarest class, until all images got it.
        known = jnp.pad(batch.targets * batch.class_weights[None], ((0, len(guess)), (0, 0)))
        guessed = jnp.pad(guess, ((len(images), 0), (0, 0)))
        fit, term = (
            terms.cross_entropy(
                mixed.logits, terms.interpolate_batches(area, y, y[partners])
            ).mean()
            for y in (known, guessed)
        )
        term *= self.weight * batch.linear_rampup(self.ramp_end)
        return LossOutput(fit + term, labeled.logits, term)


def grad_cam(net: Net, images: Float[Array, "B S S 3"]) -> Float[Array, "B S S 1"]:
    """Where the evidence for each image's likeliest class lies, from 0 to 1."""
    blocks = len(net.model.blocks())
    body, head = (net.model.clone(frozen_blocks=blocks, part=x) for x in ("trunk", "branch"))
    variables = merge_variables(
        net.trunk, jax.lax.stop_gradient({"params": net.params, **net.state})
    )
    maps = promote_to_float32(jnp.asarray(body.apply(variables, images)))
    slopes = jax.grad(lambda x: head.apply(variables, x)[0].max(-1).sum())(maps)
    evidence = jax.nn.relu((slopes.mean((1, 2), keepdims=True) * maps).sum(-1, keepdims=True))
    evidence = jax.image.resize(evidence, (*images.shape[:3], 1), "bilinear")
    return terms.safe_divide(evidence, evidence.max((1, 2), keepdims=True))

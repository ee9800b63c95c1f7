"""The semi-supervised DCGAN (Diaz-Pinto et al. 2019), with the loss of Salimans et al. 2016."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.data.augment import Views
from sslkd.methods.base import NonNegativeFloat, SemiSupervised
from sslkd.methods.batch import LABELED, UNLABELED, Batch, LossOutput, View
from sslkd.methods.net import ModelOutput, Net
from sslkd.methods.pool import Pool
from sslkd.models.auxiliary_networks import LATENT_SIZE, Generator, match_generator_resolution


def surprise(logits: Float[Array, "B C"], *, real: bool) -> Float[Array, ""]:
    """`-log P(real)` or `-log P(generated)`, where "generated" is one more class, of logit 0."""
    realness = jax.nn.logsumexp(logits, -1)
    return jax.nn.softplus(-realness if real else realness).mean()


def feature_mismatch(real: ModelOutput, generated: ModelOutput) -> Float[Array, ""]:
    """The squared distance of the mean features, with no gradient to the real ones."""
    target = jax.lax.stop_gradient(real.features.mean(0))
    return terms.squared_distance(generated.features.mean(0), target)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SSDCGAN(SemiSupervised):
    """The classifier also tells unlabeled images from those of a generator that imitates them."""

    weight: NonNegativeFloat = 0.1
    requires_pixels = True
    requirements = ("one class", "features")

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, UNLABELED

    def aides(self, views: Views) -> dict[str, nn.Module]:
        return {"generator": Generator(views)}

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        net.aides["generator"].init(jnp.zeros((1, LATENT_SIZE)))

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        images, unlabeled = batch.views
        fakes = net.aides["generator"](
            jax.random.normal(net.next_key(), (len(unlabeled), LATENT_SIZE))
        )
        imitation = net.guess(fakes)
        labeled, real, fake = net.together(
            images, match_generator_resolution(unlabeled), jax.lax.stop_gradient(fakes)
        )
        term = surprise(real.logits, real=True) + surprise(fake.logits, real=False)
        out = batch.supervised(labeled.logits, self.weight * term)
        return out._replace(loss=out.loss + feature_mismatch(real, imitation))

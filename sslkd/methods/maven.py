"""The multi-adversarial variational autoencoder network (Imran and Terzopoulos 2019)."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd.data.augment import Views
from sslkd.methods.base import NonNegativeFloat, PositiveInt
from sslkd.methods.batch import Batch, LossOutput
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool
from sslkd.methods.ss_dcgan import SSDCGAN, feature_mismatch, surprise
from sslkd.models.auxiliary_networks import Encoder, match_generator_resolution


@dataclasses.dataclass(frozen=True, kw_only=True)
class MAVEN(SSDCGAN):
    """Several classifiers face one generator, which also decodes encodings of real images.

    Attributes:
        discriminators: The number of classifiers in each member.
    """

    weight: NonNegativeFloat = 0.5
    discriminators: PositiveInt = 3

    @property
    def peers(self) -> tuple[str, ...]:
        return tuple(f"discriminator{i}" for i in range(1, self.discriminators))

    def aides(self, views: Views) -> dict[str, nn.Module]:
        return super().aides(views) | {"encoder": Encoder()}

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        super().init(net, pool, images)
        net.aides["encoder"].init(images)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        (images, unlabeled), generate = batch.views, net.aides["generator"]
        mean, log_variance = net.aides["encoder"](unlabeled)
        noise, jitter = jax.random.normal(net.next_key(), (2, *mean.shape))
        code = mean + jnp.exp(log_variance / 2) * jitter
        # The same images twice: through one the generator learns, through the other the encoder.
        fakes = jnp.split(generate(jnp.concatenate([noise, jax.lax.stop_gradient(code)])), 2)
        decoded = generate.frozen()(jnp.concatenate([noise, code]))[len(noise) :]
        prior = (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(-1).mean() / 2

        logits, judging, imitating = [], jnp.zeros(()), jnp.zeros(())
        for judge in net, *net.peers.values():
            drawn, copied, encoded = map(judge.guess, (*fakes, decoded))
            labeled, real, *generated = judge.together(
                images, match_generator_resolution(unlabeled), *jax.lax.stop_gradient(fakes)
            )
            logits.append(labeled.logits)
            judging += surprise(real.logits, real=True)
            judging += sum(surprise(x.logits, real=False) for x in generated)
            imitating += sum(surprise(x.logits, real=True) for x in (drawn, copied))
            imitating += feature_mismatch(real, drawn) + feature_mismatch(real, encoded)
        out = batch.compute_joint_loss(logits, self.weight * judging)
        return out._replace(loss=out.loss + imitating / self.discriminators + prior)

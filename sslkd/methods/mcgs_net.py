"""MCGS-Net (Lin et al. 2021). With `weight=0` it is MCG-Net."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.data.augment import Views
from sslkd.methods.base import PositiveInt, SemiSupervised
from sslkd.methods.batch import LABELED, Batch, LossOutput, View
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool
from sslkd.models.auxiliary_networks import LabelGraphNetwork, ProjectionHead


@dataclasses.dataclass(frozen=True, kw_only=True)
class MCGSNet(SemiSupervised):
    """The head comes from a graph of co-occurring findings; unlabeled images teach which way is up.

    Attributes:
        width: That of the graph network's hidden layer.
    """

    width: PositiveInt = 512
    requires_pixels = True
    requirements = ("features", "head")

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, View("unlabeled", "upright")

    def aides(self, views: Views) -> dict[str, nn.Module]:
        return {"classes": LabelGraphNetwork(self.width), "turns": ProjectionHead(2)}

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        marks, features = net.task.present(pool.targets), net.guess(images).features
        together = marks.T @ marks
        frequencies = together / np.sqrt(np.outer(*[together.diagonal()] * 2))
        scale = frequencies.sum(1) ** -0.5
        net.memory["graph"] = jnp.asarray(scale[:, None] * frequencies * scale)
        net.aides["classes"].init(net.memory["graph"], net.params[net.model.head_name]["kernel"])
        net.aides["turns"].init(features)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        images, upright = batch.views
        turned = jax.random.bernoulli(net.next_key(), shape=(len(upright),))
        puzzles = terms.interpolate_batches(
            turned.astype(float), jnp.rot90(upright, axes=(1, 2)), upright
        )
        student = self.ship(net)
        labeled, unlabeled = student.together(images, puzzles)
        net.state = student.state
        term = terms.cross_entropy(
            net.aides["turns"](unlabeled.features), jax.nn.one_hot(turned.astype(int), 2)
        )
        return batch.supervised(labeled.logits, self.weight * term.mean())

    def ship(self, net: Net) -> Net:
        """The classifier with the graph's kernel in its head, which is then an ordinary one."""
        name = net.model.head_name
        kernel = net.aides["classes"](net.memory["graph"], net.params[name]["kernel"])
        return net.copy(params=net.params | {name: net.params[name] | {"kernel": kernel}})

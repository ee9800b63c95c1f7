"""CoMatch (Li, Xiong and Hoi 2021)."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.data.augment import Views
from sslkd.methods.base import Fraction, NonNegativeFloat, PositiveFloat, SemiSupervised
from sslkd.methods.batch import LABELED, STRONG, UNLABELED, Batch, LossOutput, View
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool
from sslkd.models.auxiliary_networks import ProjectionHead
from sslkd.terms import Probabilities

_DIMENSIONS, _BATCHES_QUEUED, _MEANS_KEPT = 64, 5, 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoMatch(SemiSupervised):
    """Guesses are smoothed by similar images, and images with like guesses should embed alike.

    Attributes:
        threshold: The probability that a smoothed guess must reach to be a target.
        own_share: The part of a smoothed guess that is the image's own.
        contrast_weight: Of the contrastive term.
        contrast_temperature: Divides the cosines of embeddings.
        graph_threshold: The agreement of two guesses that makes their images a pair.
    """

    threshold: Fraction = 0.95
    own_share: Fraction = 0.9
    contrast_weight: NonNegativeFloat = 1.0
    contrast_temperature: PositiveFloat = 0.2
    graph_threshold: Fraction = 0.8
    requirements = ("one class", "features")

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, UNLABELED, STRONG, STRONG

    def aides(self, views: Views) -> dict[str, nn.Module]:
        return {"projection": ProjectionHead(_DIMENSIONS, normalize_output=True)}

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        net.aides["projection"].init(net.guess(images).features)
        queued = _BATCHES_QUEUED * (1 + self.unlabeled_ratio) * len(images)
        classes = pool.targets.shape[1]
        net.memory["means"] = jnp.zeros((_MEANS_KEPT, classes))
        net.memory["embeddings"] = jnp.zeros((queued, _DIMENSIONS))
        net.memory["labels"] = jnp.zeros((queued, classes))

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        (images, weak, *strong), project = batch.views, net.aides["projection"]
        guess, (labeled, first, second) = net.guess(weak), net.together(images, *strong)
        aligned = self._aligned(net, guess.probabilities)
        embedded = project.frozen()(guess.features)
        targets = self._smoothed(net, aligned, embedded)
        net.memory["embeddings"] = terms.enqueue(
            net.memory["embeddings"], embedded, project(labeled.features)
        )
        net.memory["labels"] = terms.enqueue(net.memory["labels"], aligned, batch.targets)

        accepted = terms.mask_by_confidence(targets, self.threshold)
        graph = jnp.fill_diagonal(targets @ targets.T, 1, inplace=False)
        graph = terms.l1_normalize(graph * (graph >= self.graph_threshold))
        cosines = project(first.features) @ project(second.features).T
        contrast = terms.cross_entropy(cosines / self.contrast_temperature, graph)
        term = self.weight * terms.cross_entropy(first.logits, accepted)
        term += self.contrast_weight * contrast
        return batch.supervised(labeled.logits, term.mean(), accepted.sum(-1).mean())

    def _aligned(self, net: Net, guess: Probabilities) -> Probabilities:
        net.memory["means"] = terms.enqueue(net.memory["means"], guess.mean(0, keepdims=True))
        return terms.l1_normalize(
            terms.safe_divide(guess, net.memory["means"].sum(0, keepdims=True))
        )

    def _smoothed(
        self, net: Net, guess: Probabilities, embedded: Float[Array, "B D"]
    ) -> Probabilities:
        cosines, labels = embedded @ net.memory["embeddings"].T, net.memory["labels"]
        others = jax.nn.softmax(cosines / self.contrast_temperature) @ labels
        own_share = jnp.where(labels[0].any(), self.own_share, 1)  # Once the queue is full.
        return own_share * guess + (1 - own_share) * others

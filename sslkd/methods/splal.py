"""Similarity-based pseudo-labeling with an alignment loss (Mahmood et al. 2023)."""

import dataclasses

import jax
import numpy as np

from sslkd import terms
from sslkd.data.tasks import one_hot_argmax, softmax
from sslkd.methods.base import Fraction, Method, PoolPredictor, PositiveFloat, PositiveInt
from sslkd.methods.batch import LABELED, Batch, LossOutput, View
from sslkd.methods.nearest_neighbors import nearest
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool

_VOTES = 0.2, 0.1, 0.7  # Of the network, the neighbours and the nearest prototype.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SPLAL(Method):
    """Images close to one class's mean features join the pool; strong views align with weak ones.

    Attributes:
        alignment_share: The part of the loss that is alignment, and not cross-entropy.
        least_similarity: The share of the similarity that the nearest prototype must have.
        most_rival_similarity: The most that any other may have.
        prototype_temperature: Divides the cosines before they become shares.
        neighbours: How many images of the pool vote on a new label: at most a mean class.
    """

    alignment_share: Fraction = 0.4
    least_similarity: Fraction = 0.99
    most_rival_similarity: Fraction = 0.005
    prototype_temperature: PositiveFloat = 0.05
    neighbours: PositiveInt = 200
    has_rounds = True
    requirements = ("one class", "features")

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, View("labeled", "distorted")

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        weak, strong = net.together(*batch.views)
        alignment = terms.cross_entropy(strong.logits, jax.lax.stop_gradient(weak.probabilities))
        out, share = batch.supervised(weak.logits), self.alignment_share
        return out._replace(loss=(1 - share) * out.loss + share * alignment.mean())

    def relabel(self, pool: Pool, scan: PoolPredictor, round: int) -> Pool:
        if not len(rows := pool.open):
            return pool
        probabilities, features = scan.extract_features()
        prototypes = np.asarray(terms.l2_normalize(one_hot_argmax(pool.targets).T @ features))
        shares = softmax(features[rows] @ prototypes.T / self.prototype_temperature)
        rival, best = np.sort(shares)[:, -2:].T
        reliable = (best >= self.least_similarity) & (rival <= self.most_rival_similarity)
        rows, shares = rows[reliable], shares[reliable]
        voters = min(self.neighbours, -(-pool.has_target.sum() // len(prototypes)))
        near, _ = nearest(features[rows], features[pool.has_target], voters)
        votes = (
            probabilities[rows],
            pool.targets[pool.has_target][near].mean(1),
            one_hot_argmax(shares),
        )
        return pool.add(rows, np.tensordot(_VOTES, votes, 1), round, soft=True)

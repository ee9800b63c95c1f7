"""What the graph methods share: they label the pool, and a network learns those labels."""

import dataclasses

import numpy as np
from jaxtyping import Float
from scipy.special import entr

from sslkd import losses, terms
from sslkd.methods.base import PoolPredictor, PositiveInt, SemiSupervised
from sslkd.methods.batch import LABELED, UNLABELED, Batch, LossOutput, View
from sslkd.methods.nearest_neighbors import Features
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool

type Labels = Float[np.ndarray, "N C"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphMethod(SemiSupervised):
    """After a first round on the labels alone, `propagate` labels every image again and again.

    Attributes:
        neighbours: Those of each image in the graph.
        relabel_every: In epochs, from the second round on.
    """

    neighbours: PositiveInt = 50
    relabel_every: PositiveInt = 5
    requirements = ("one class", "features")

    @property
    def views(self) -> tuple[View, ...]:
        return LABELED, UNLABELED

    def propagate(self, features: Features, targets: Labels) -> Labels:
        """A distribution for every image, given those of some and zeros for the others."""
        raise NotImplementedError

    def init_pool(self, pool: Pool) -> Pool:
        return pool.with_columns(weight=np.zeros(len(pool.targets)))

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        (labeled, unlabeled), rows = net.together(*batch.views), batch.rows["unlabeled"]
        term = rows.columns["weight"] * terms.cross_entropy(unlabeled.logits, rows.targets)
        return batch.supervised(
            labeled.logits, self.weight * term.mean(), rows.targets.sum(-1).mean()
        )

    def should_update_pseudo_labels(self, round: int, epoch: int) -> bool:
        return round > 1 and epoch % self.relabel_every == 0

    def relabel(self, pool: Pool, scan: PoolPredictor, round: int) -> Pool:
        pool = pool.without_guesses()
        if not len(rows := pool.open):
            return pool
        shares = self.propagate(scan.extract_features()[1], pool.targets)
        pool = pool.add(rows, shares[rows], round)  # A row of zeros, out of reach, stays open.
        certainty = pool.has_pseudo_label * (1 - entr(shares).sum(1) / np.log(shares.shape[1]))
        rarity = pool.targets @ np.asarray(losses.class_weights(pool.targets.sum(0)))
        return pool.with_columns(weight=rarity * certainty / max(certainty.max(), 1e-12))

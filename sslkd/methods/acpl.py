"""Anti-curriculum pseudo-labeling (Liu et al. 2022)."""

import dataclasses

import numpy as np
from jaxtyping import Float

from sslkd import terms
from sslkd.methods.base import Method, PoolPredictor, PositiveInt
from sslkd.methods.nearest_neighbors import nearest
from sslkd.methods.pool import Pool

_COMPONENTS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class ACPL(Method):
    """The images least like a set of anchors join the pool, labeled mostly by those anchors.

    Attributes:
        neighbours: How many anchors an image is compared with: at most a mean class, or their
            vote would be little but the classes' sizes.
    """

    neighbours: PositiveInt = 50
    has_rounds = True
    requirements = ("features",)

    def init_pool(self, pool: Pool) -> Pool:
        return pool.with_columns(anchor=pool.has_ground_truth)

    def relabel(self, pool: Pool, scan: PoolPredictor, round: int) -> Pool:
        if len(rows := pool.open) < _COMPONENTS:
            return pool
        (probabilities, features), anchors = (
            scan.extract_features(),
            np.flatnonzero(pool.columns["anchor"]),
        )
        count = min(self.neighbours, -(-len(anchors) // pool.targets.shape[-1]))
        near, cosines = nearest(features[rows], features[anchors], count)
        density = cosines.mean(1) - cosines.mean(1).min()
        density /= density.max() or 1
        chosen = np.flatnonzero(_least_dense(density))
        votes = pool.targets[anchors][near[chosen]].mean(1)
        targets = np.asarray(
            terms.interpolate_batches(density[chosen], probabilities[rows[chosen]], votes)
        )

        # Of the chosen, those that the fewest of their anchors hold near become anchors too.
        held, _ = nearest(features[anchors], features[rows], count)
        ties = np.array([(held[near[i]] == i).sum() for i in chosen])
        anchors = np.append(anchors, rows[chosen[ties == ties.min()]])
        pool = pool.with_columns(anchor=np.isin(np.arange(len(features)), anchors))
        return pool.add(rows[chosen], targets, round, soft=True)


def _least_dense(density: Float[np.ndarray, " M"]) -> np.ndarray:
    """Marks the component of a Gaussian mixture that holds the least density."""
    from sklearn.mixture import GaussianMixture  # Slow to import.

    mixture = GaussianMixture(min(_COMPONENTS, len(set(density))), random_state=0)
    components = mixture.fit_predict(density[:, None].astype(float))
    return components == components[density.argmin()]

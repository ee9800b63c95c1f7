"""Label propagation (Iscen et al. 2019)."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

from sslkd import terms
from sslkd.methods.base import Fraction, PositiveInt
from sslkd.methods.graph import GraphMethod, Labels
from sslkd.methods.nearest_neighbors import Features, affinities, by_degree


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelPropagation(GraphMethod):
    """Labels diffuse over the graph of nearest features.

    Attributes:
        diffusion: The share of an image's label that comes from its neighbours.
        iterations: The most steps of conjugate gradients.
    """

    diffusion: Fraction = 0.99
    iterations: PositiveInt = 20

    def propagate(self, features: Features, targets: Labels) -> Labels:
        return self.diffuse(affinities(features, self.neighbours), targets)

    def diffuse(self, graph: sparse.csr_array, targets: Labels) -> Labels:
        """Solves `(I - αW)S = Y` for the normalized graph, with each class's seeds summing to 1."""
        scale = by_degree(graph, -0.5)
        system = sparse.eye_array(len(targets)) - self.diffusion * (scale @ graph @ scale)
        seeds = targets / np.maximum(targets.sum(0), 1)
        scores = [cg(system, seed, maxiter=self.iterations)[0] for seed in seeds.T.astype(float)]
        return np.asarray(terms.l1_normalize(jnp.maximum(np.column_stack(scores), 0)))

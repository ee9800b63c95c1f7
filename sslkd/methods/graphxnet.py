"""GraphXNET (Aviles-Rivero et al. 2019), with a solver of our own."""

import dataclasses

import jax
import numpy as np
import optax
from scipy import sparse

from sslkd.data.tasks import softmax
from sslkd.methods.base import PositiveFloat, PositiveInt
from sslkd.methods.graph import Labels
from sslkd.methods.label_propagation import LabelPropagation
from sslkd.methods.nearest_neighbors import Features, affinities, by_degree

_RATE = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphXNET(LabelPropagation):
    """From diffused labels, lowers each class's total variation over the graph.

    Attributes:
        margin: The least score of a labeled image for its class, and against the others.
        solver_steps: Those of projected Adam.
    """

    margin: PositiveFloat = 0.1
    solver_steps: PositiveInt = 300

    def propagate(self, features: Features, targets: Labels) -> Labels:
        graph = affinities(features, self.neighbours)
        scores = self.solve(graph, targets, self.diffuse(graph, targets))
        return softmax(scores / self.margin)

    def solve(self, graph: sparse.csr_array, targets: Labels, start: Labels) -> Labels:
        """The scores that obey the constraints with the least `Σ TV(s) / ||s||` that was met."""
        edges, adam = _differences(graph), optax.adam(_RATE)
        scores = best = self.project(start - start.mean(1, keepdims=True), targets)
        state, least, update = adam.init(scores), np.inf, jax.jit(adam.update)
        for _ in range(self.solver_steps + 1):
            lengths = np.maximum(np.linalg.norm(scores, axis=0), 1e-9)
            slope = edges.T @ np.sign(edges @ scores)
            ratios = (slope * scores).sum(0) / lengths  # Since |x| is x times its sign.
            if ratios.sum() < least:
                best, least = scores, ratios.sum()
            change, state = update((slope - ratios * scores / lengths) / lengths, state)
            scores = self.project(scores + np.asarray(change), targets)
        return best

    def project(self, scores: Labels, targets: Labels) -> Labels:
        """Labeled images keep their margins, and the scores of any other sum to 0."""
        signs = 2 * targets - 1
        labeled = signs * np.maximum(signs * scores, self.margin)
        return np.where(
            targets.any(1, keepdims=True), labeled, scores - scores.mean(1, keepdims=True)
        )


def _differences(graph: sparse.csr_array) -> sparse.csr_array:
    """The matrix that gives `W_ij (s_i / d_i - s_j / d_j)` for each edge."""
    edges, scale = sparse.triu(graph, format="coo"), by_degree(graph, -1).tocsr()
    return sparse.diags_array(edges.data) @ (scale[edges.row] - scale[edges.col])

"""Exact nearest neighbours and their sparse graph, in memory that grows with N and not with N²."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

type Features = Float[np.ndarray, "N D"]
"""Rows of length 1."""

_BLOCK = 2**23  # The most similarities that are held at once.


def nearest(
    queries: Features, among: Features | None, count: int
) -> tuple[Int[np.ndarray, "N k"], Float[np.ndarray, "N k"]]:
    """Each query's `count` nearest rows, or all there are, and their cosines, in no order.

    Without `among`, the neighbours are the other queries.
    """
    keys = queries if among is None else among
    count, block = min(count, len(keys) - (among is None)), max(1, _BLOCK // len(keys))
    rows = np.empty((len(queries), count), np.int32)
    cosines = np.empty(rows.shape, np.float32)
    for start in range(0, len(queries) if count else 0, block):
        part = slice(start, start + block)
        products = queries[part] @ keys.T
        if among is None:
            np.fill_diagonal(products[:, start:], -np.inf)
        rows[part] = np.argpartition(products, -count)[:, -count:]
        cosines[part] = np.take_along_axis(products, rows[part], 1)
    return rows, cosines


def as_matrix(rows: Int[np.ndarray, "N k"], weights: Float[np.ndarray, "N k"]) -> sparse.csr_array:
    """Lists of neighbours as a square matrix."""
    starts = rows.shape[1] * np.arange(len(rows) + 1)
    return sparse.csr_array((weights.ravel(), rows.ravel(), starts), shape=(len(rows),) * 2)


def affinities(features: Features, count: int) -> sparse.csr_array:
    """`W = A + Aᵀ`, where A holds the cubed, positive cosines of each row's nearest others."""
    rows, cosines = nearest(features, None, count)
    one_way = as_matrix(rows, np.maximum(cosines, 0) ** 3)
    return one_way + one_way.T


def by_degree(matrix: sparse.csr_array, power: float) -> sparse.dia_array:
    """The diagonal matrix of the row sums to a power. An empty row counts as 1."""
    degrees = matrix.sum(1)
    return sparse.diags_array(np.where(degrees > 0, degrees, 1) ** power)

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from sklearn.neighbors import NearestNeighbors

from sslkd.methods import METHODS, nearest_neighbors
from sslkd.methods.hgcn import incidence
from sslkd.methods.pool import Pool
from tests.methods.cases import POOL, B, Case, Y, ce, h, l2_normalize, norm1, onehot
from tests.methods.test_pseudo_labeling import PoolPredictor

RNG = np.random.default_rng(0)
TRUTH = np.arange(40) % 2
FEATURES = l2_normalize(np.eye(6)[TRUTH] + 0.1 * RNG.normal(size=(40, 6))).astype(np.float32)
SEEDS = Pool.from_labels(np.r_[0, 1, [-1] * 38], 2)
NAMES = ["label_propagation", "graphxnet", "hgcn"]


def dense_graph(features, count):
    cosines = features @ features.T - 9 * np.eye(len(features))
    one_way = (cosines >= np.sort(cosines)[:, [-count]]) * np.maximum(cosines, 0) ** 3
    return one_way + one_way.T


def test_neighbours_equal_scikit_learns(monkeypatch):
    monkeypatch.setattr(nearest_neighbors, "_BLOCK", 7 * 40)
    expected = NearestNeighbors(n_neighbors=5).fit(FEATURES).kneighbors(return_distance=False)
    assert_array_equal(np.sort(nearest_neighbors.nearest(FEATURES, None, 5)[0]), np.sort(expected))
    assert nearest_neighbors.nearest(FEATURES, FEATURES[:3], 5)[0].shape == (40, 3)
    assert nearest_neighbors.nearest(FEATURES[:3], None, 5)[0].shape == (3, 2)
    assert_allclose(
        nearest_neighbors.affinities(FEATURES, 5).toarray(), dense_graph(FEATURES, 5), 1e-5
    )


def test_no_square_array_is_held(monkeypatch):
    monkeypatch.setattr(nearest_neighbors, "_BLOCK", 2**16)
    features = l2_normalize(np.random.default_rng(0).random((4000, 4), np.float32))
    tracemalloc.start()
    METHODS["label_propagation"](neighbours=5).propagate(features, np.eye(4000, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000**2


def test_diffusion_converges_to_the_dense_solution():
    graph, targets = (
        dense_graph(FEATURES, 25),
        Pool.from_labels(np.r_[0, 1, 0, [-1] * 37], 2).targets,
    )
    scale = graph.sum(1) ** -0.5
    scores = np.linalg.solve(np.eye(40) - 0.99 * scale[:, None] * graph * scale, targets / [2, 1])
    method = METHODS["label_propagation"](neighbours=25, iterations=200)
    assert_allclose(method.propagate(FEATURES, targets), norm1(scores), atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_two_clusters_with_one_label_each_are_labeled_perfectly(name):
    method = METHODS[name](neighbours=6)
    pool = method.relabel(method.init_pool(SEEDS), PoolPredictor(None, FEATURES), 1)
    assert_array_equal(pool.targets, np.eye(2)[TRUTH])
    assert pool.has_pseudo_label[2:].all() and pool.columns["weight"].max() == approx(1)


def test_the_network_learns_guesses_by_their_certainty_and_rarity(monkeypatch):
    method, shares = (
        METHODS["label_propagation"](),
        np.random.default_rng(0).dirichlet([1, 1, 2], 24),
    )
    monkeypatch.setattr(type(method), "propagate", lambda *_: shares)
    case = Case("label_propagation")
    pool = method.relabel(method.init_pool(POOL), PoolPredictor(None, shares), 1)
    at = case.rows["unlabeled"].pool_indices
    case.rows["unlabeled"] = type(case.rows["all"])(
        pool.targets[at], at, {"weight": pool.columns["weight"][at]}
    )
    case.run()
    labels, certainty = onehot(shares[B:]), 1 - h(shares[B:]) / np.log(3)
    weights = certainty / certainty.max() * (labels @ (24 / (3 * np.r_[Y, labels].sum(0))))
    term = (weights[:B] * ce(labels[:B], case.z(case.views[1]))).mean()
    assert case.loss == approx(case.ls(case.views[0]) + term, 1e-5)


def test_graphxnet_keeps_its_constraints_and_lowers_its_objective():
    method, graph = METHODS["graphxnet"](), dense_graph(FEATURES, 25)

    def objective(scores):
        scaled = scores / graph.sum(1, keepdims=True)
        variation = (graph[..., None] * np.abs(scaled[:, None] - scaled)).sum((0, 1))
        return (variation / np.linalg.norm(scores, axis=0)).sum()

    start = np.random.default_rng(0).dirichlet([1, 1], 40)
    scores = method.solve(nearest_neighbors.affinities(FEATURES, 25), SEEDS.targets, start)
    assert_allclose(scores[2:].sum(1), 0, atol=1e-6)
    assert (scores[:2] * (2 * np.eye(2) - 1) >= 0.1 - 1e-7).all()
    assert objective(scores) < 0.5 * objective(method.project(start - 0.5, SEEDS.targets))


def test_the_hypergraphs_matrix():
    distances = np.linalg.norm(FEATURES[:, None] - FEATURES, axis=-1)
    nearest = np.sort(distances)[:, 1:5]
    members = (np.exp(-distances / nearest.mean(1)[:, None]) * (distances <= nearest[:, -1:])).T
    roots = np.sqrt(members.sum(1))
    expected = (members / members.sum(0)) @ members.T / np.outer(roots, roots)
    half = incidence(FEATURES, 4).toarray()
    assert_allclose(half @ half.T, expected, atol=1e-4)
    assert_allclose(half @ half.T @ roots, roots, 1e-4)

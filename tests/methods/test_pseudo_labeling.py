"""Each rule against NumPy, and the property that defines its method."""

import dataclasses

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import softmax

from sslkd.data.tasks import MultiLabelTask
from sslkd.methods import METHODS
from sslkd.methods.pool import ASKED, Pool
from tests.methods.cases import Case, ce, mix, onehot, size, tree_slope


@dataclasses.dataclass
class PoolPredictor:
    probabilities: np.ndarray
    features: np.ndarray = None
    budget: int = 0

    def __call__(self, rows, plain=False):
        return self.probabilities[rows]

    def extract_features(self):
        return self.probabilities, self.features.astype(np.float32)


def on_circle(degrees):
    return np.c_[np.cos(np.deg2rad(degrees)), np.sin(np.deg2rad(degrees))]


def test_pseudo_label():
    case = Case("pseudo_label")
    case.run()
    x, u = case.views
    assert case.loss == approx(case.ls(x) - 3 * 0.3 * np.log(case.p(u).max(1)).mean(), 1e-5)
    assert size(Case("pseudo_label", step=10).run("unlabeled_loss")) == 0


def test_self_training_revises_its_guesses_and_never_a_true_label():
    pool = Pool.from_labels(np.r_[0, -1, -1], 2)
    assert (
        not METHODS["self_training"](threshold=1)
        .relabel(pool, PoolPredictor(np.eye(2)[[1, 1, 0]]), 1)
        .has_pseudo_label.any()
    )
    for round, p in enumerate(np.array([[0, 0.4, 0.6], [0, 0.9, 0.2]]), start=1):
        pool = METHODS["self_training"]().relabel(pool, PoolPredictor(np.c_[p, 1 - p]), round)
        assert_array_equal(pool.targets[:, 0], [1, *(p[1:] > 0.5)])
        assert_array_equal(pool.round, [0, round, round])


def test_splal_loss():
    case = Case("splal")
    case.run()
    weak, strong = case.views
    assert case.loss == approx(
        0.6 * case.ls(weak) + 0.4 * ce(case.p(weak), case.z(strong)).mean(), 1e-5
    )


def test_splal_takes_only_images_close_to_one_prototype():
    pool = Pool.from_labels(np.r_[0, 0, 1, -1, -1, -1], 2)
    scan = PoolPredictor(np.tile([0.3, 0.7], (6, 1)), on_circle([-10, 10, 90, 5, 45, 80]))
    pool = METHODS["splal"](neighbours=2).relabel(pool, scan, 1)
    assert_array_equal(pool.round[3:], [1, -1, 1])
    assert_allclose(
        pool.targets[[3, 5]], [[0.06 + 0.1 + 0.7, 0.14], [0.06 + 0.05, 0.14 + 0.05 + 0.7]], 1e-6
    )


def test_acpl_takes_the_images_least_like_the_anchors():
    degrees = np.array([-9, 0, 10, 20, 30, 9, 12, 60, 62, 64, 110, 113, 116])
    method, features = METHODS["acpl"](neighbours=3), on_circle(degrees)
    start = method.init_pool(Pool.from_labels(np.r_[0, 0, 0, 1, 1, [-1] * 8], 2))
    pool = method.relabel(start, PoolPredictor(np.tile([0.9, 0.1], (13, 1)), features), 1)
    density = np.sort(features[5:] @ features[:5].T)[:, -3:].mean(1)
    density = ((density - density.min()) / np.ptp(density))[-3:, None]
    assert_array_equal(np.flatnonzero(pool.has_pseudo_label), [10, 11, 12])
    assert_allclose(
        pool.targets[10:], mix(density, np.array([0.9, 0.1]), np.array([1, 2]) / 3), 1e-4
    )
    assert_allclose(pool.targets[12], [1 / 3, 2 / 3], 1e-6)
    assert_array_equal(np.flatnonzero(pool.columns["anchor"]), [0, 1, 2, 3, 4, 10, 11, 12])


def test_msml_asks_about_the_closest_calls_and_labels_only_clear_images():
    task = MultiLabelTask(tuple("abc"))
    pool = Pool.from_targets(task.targets(np.array(["a", "", "", "", ""], object)))
    p = np.array([[0.5] * 3, [0.6, 0.1, 0.9], [0.99, 0.01, 0.02], [0.99, 0.2, 0.01], [0.6, 0.5, 0]])
    for budget, asked in (0, []), (1, [4]), (2, [1, 4]):
        after = METHODS["msml"]().relabel(
            pool, PoolPredictor(np.stack([1 - p, p], -1), None, budget), 1
        )
        assert np.flatnonzero(after.round[:, 0] == ASKED).tolist() == asked
        assert np.flatnonzero(after.has_pseudo_label).tolist() == [2]
        assert_array_equal(after.targets[2, :, 1], [1, 0, 0])


def test_the_papers_method_labels_each_finding_when_it_is_sure_of_it():
    task, method = MultiLabelTask(tuple("ab")), METHODS["ensemble_distillation"](threshold=0.8)
    pool = Pool.from_targets(task.targets(np.array(["No Finding", "", ""], object)))
    for round, p in enumerate(
        np.array([[[1, 1], [0.1, 0.6], [0.5, 0.5]], [[1, 1], [0.9, 0.9], [0.5, 0.5]]]), 1
    ):
        pool = method.relabel(pool, PoolPredictor(np.stack([1 - p, p], -1)), round)
    assert_array_equal(pool.round, [[0, 0], [1, 2], [-1, -1]])
    assert_array_equal(pool.targets, [[[1, 0], [1, 0]], [[1, 0], [0, 1]], [[0, 0], [0, 0]]])


def test_meta_pseudo_labels():
    case = Case("meta_pseudo_labels", trial_rate=1e-3, threshold=0.9)
    case.memory["baseline"][...] = 0.5
    case.run()
    x, weak, strong = case.views
    labels, soft = onehot(case.p(weak, "teacher")), softmax(case.z(weak, "teacher") / 0.7, 1)
    gradient, moved = tree_slope(
        lambda w: ce(labels, case.z(strong, w)).mean(), case.params["main"]
    )
    gain = 1e3 * (case.ls(x) - case.ls(x, moved(-1e-6 * gradient)))  # A real step, scaled up.
    z = case.z(strong, "teacher")
    term = (
        ce(labels, case.z(strong))
        + 8 * 0.25 / 0.5 * (soft.max(1) >= 0.9) * ce(soft, z)
        + (gain - 0.5) * ce(labels, z)
    )
    assert case.loss == approx(case.ls(x, "teacher") + term.mean(), 1e-5)
    assert case.left["baseline"] == approx(mix(0.8, 0.5, gain), abs=1e-6) and abs(gain) > 1e-4
    case.stage = 1
    assert size(case.run()["teacher"]) == 0 and case.loss == approx(case.ls(x), 1e-5)

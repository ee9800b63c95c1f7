import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sslkd.data.tasks import SingleLabelTask
from sslkd.methods import METHODS
from sslkd.methods.pool import Pool


@pytest.mark.parametrize("name", ["ensemble_distillation", "ensemble_teacher"])
def test_images_above_the_threshold_join_for_good(name):
    method, pool = METHODS[name](threshold=0.75), Pool.from_labels(np.r_[0, -1, -1, -1], 2)
    first = np.array([[0, 1], [0.2, 0.8], [0.75, 0.25], [0.5, 0.5]])
    pool = method.relabel(pool, first.__getitem__, round=1)
    assert_array_equal(pool.round, [0, 1, -1, -1])
    second = np.array([[0, 1], [1, 0], [0.9, 0.1], [0.5, 0.5]])
    pool = method.relabel(pool, second.__getitem__, round=2)
    assert_array_equal(pool.round, [0, 1, 2, -1])
    assert_array_equal(pool.targets, [[1, 0], [0, 1], [1, 0], [0, 0]])
    assert_allclose(pool.confidence, [1, 0.8, 0.9, 0])


def test_the_ensemble_averages_logits_and_not_probabilities():
    logits = np.log([[[9.0, 1.0]], [[1.0, 1.0]]])
    assert_allclose(SingleLabelTask().probabilities(logits), [[0.75, 0.25]])

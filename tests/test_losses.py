import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from sslkd import losses


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def test_class_weights_by_hand():
    counts = [80, 0, 15, 5]
    assert_allclose(losses.class_weights(counts), [100 / 240, 0, 100 / 45, 100 / 15])
    assert_allclose(losses.class_weights(counts, "paper"), [3 / 67, 0, 16 / 67, 48 / 67])
    assert_allclose(losses.class_weights(counts, "none"), 1)


@pytest.mark.parametrize("seed", range(5))
def test_balanced_weights_average_one_and_weigh_all_classes_alike(seed):
    counts = np.random.default_rng(seed).integers(1, 1000, 7)
    mass = counts * np.asarray(losses.class_weights(counts))
    assert_allclose(mass, counts.sum() / 7)


@pytest.mark.parametrize("seed", range(3))
def test_weighted_cross_entropy_and_its_gradient(seed):
    rng = np.random.default_rng(seed)
    logits, labels, weights = rng.normal(0, 5, (6, 4)), rng.integers(4, size=6), rng.random(4)
    targets = np.eye(4)[labels]
    expected = -weights[labels] * log_softmax(logits, 1)[np.arange(6), labels]
    assert_allclose(losses.weighted_cross_entropy(logits, targets, weights), expected, 1e-10)
    gradient = jax.grad(lambda z: losses.weighted_cross_entropy(z, targets, weights).sum())(logits)
    assert_allclose(gradient, weights[labels, None] * (softmax(logits, 1) - targets), atol=1e-12)


@pytest.mark.parametrize(("members", "temperature"), [(2, 1.0), (3, 2.0), (5, 7.0)])
def test_distillation_and_its_gradient(members, temperature):
    logits = np.random.default_rng(members).normal(0, 5, (members, 6, 4))
    teacher = softmax(logits.mean(0) / temperature, -1)
    expected = -(temperature**2) * (teacher * log_softmax(logits / temperature, -1)).sum(-1)
    assert_allclose(losses.distillation(logits, temperature), expected, 1e-10)
    gradient = jax.grad(lambda z: losses.distillation(z, temperature).sum())(logits)
    pull = temperature * (softmax(logits / temperature, -1) - teacher)
    assert_allclose(gradient, pull, atol=1e-12)


def test_no_gradient_passes_through_the_mean_logits():
    logits = np.random.default_rng(0).normal(size=(3, 6, 4))
    gradient = jax.grad(lambda z: losses.distillation(z, 2.0)[0].sum())(logits)
    assert gradient[0].any() and not gradient[1:].any()


def test_a_lone_member_has_no_distillation_gradient():
    logits = np.random.default_rng(0).normal(size=(1, 6, 4)).astype(np.float32)
    assert not jax.grad(lambda z: losses.distillation(z, 2.0).sum())(logits).any()


def test_huge_logits_give_finite_losses():
    logits = np.float32([[[1e4, -1e4]], [[-1e4, 3e4]]])
    assert np.isfinite(losses.distillation(logits, 2.0)).all()
    assert np.isfinite(losses.weighted_cross_entropy(logits[0], np.eye(2)[1:], np.ones(2))).all()

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

import sslkd
from sslkd.models.resnet import resnet6
from sslkd.training.step import make_multi_step
from tests.small_models import Linear, Tiny

STILL = sslkd.Views(size=8, crop=False, rotation=0, flip_horizontal=False, flip_vertical=False)
PIXELS = np.random.default_rng(0).integers(256, size=(9, 8, 8, 3), dtype=np.uint8)
LESSON = sslkd.Lesson(
    rows=np.array([7, 0, 3, 3, 5, 8]),
    targets=np.eye(3, dtype=np.float32)[[0, 1, 2, 2, 0, 0]],
    class_weights=np.float32([0.5, 2, 1]),
    learning_rate=np.float32(0.01),
)
KEY = jax.random.key(1)


def fresh(model, size):
    init = jax.jit(lambda: sslkd.init_ensemble(model, jax.random.key(0), size, 8))
    return sslkd.TrainState.create(init())


@pytest.fixture(scope="module")
def take_step(stored):
    def take_step(model, size, execution="vmap", **method):
        views = sslkd.Views(size=8)
        step = sslkd.make_step(model, sslkd.Method(**method), views, execution=execution)
        return sslkd.jit(step)(fresh(model, size), stored(PIXELS), LESSON, KEY)

    return take_step


def assert_trees_close(actual, expected, **tolerance):
    jax.tree.map(lambda x, y: assert_allclose(x, y, **tolerance), actual, expected)


def test_three_steps_equal_the_paper_in_numpy(stored):
    weight, temperature = 0.7, 3.0
    method = sslkd.Method(distillation_weight=weight, temperature=temperature)
    step = sslkd.jit(sslkd.make_step(Linear(3), method, STILL, execution="vmap"))
    state = fresh(Linear(3), 4)

    x = ((PIXELS[LESSON.rows] / 255 - STILL.mean) / STILL.std).mean((1, 2))
    x, y = np.c_[x, np.ones(len(x))], LESSON.targets
    w = (y @ LESSON.class_weights)[:, None]

    def matrix(params):
        return np.concatenate([params["head"]["kernel"], params["head"]["bias"][:, None]], 1)

    theta, m, v = matrix(state.params).astype(float), 0, 0
    for t in 1, 2, 3:
        z = x @ theta
        teacher = softmax(z.mean(0) / temperature, -1)
        cross_entropy = -(w * y * log_softmax(z, -1)).sum(-1)
        distillation = -(teacher * log_softmax(z / temperature, -1)).sum(-1)
        dz = w * (softmax(z, -1) - y)
        dz += weight * temperature * (softmax(z / temperature, -1) - teacher)
        gradient = x.T @ dz / len(x)
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        theta = theta - 0.01 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)

        state, metrics = step(state, stored(PIXELS), LESSON, KEY)
        loss = cross_entropy + weight * temperature**2 * distillation
        assert_allclose(metrics.loss, loss.mean(1), 1e-5)
        assert_allclose(matrix(state.optimizer_state.mu), m, atol=1e-6)
        assert_allclose(matrix(state.params), theta, atol=1e-5)


def test_rate_factors_scale_the_step_of_their_modules_alone(stored):
    model, factors = Tiny(3), {"Dense_1": 10, "Dense_0": 0.25}
    state = fresh(model, 2)

    def change(**options):
        step = sslkd.make_step(model, sslkd.Method(), STILL, execution="vmap", **options)
        after, _ = sslkd.jit(step)(state, stored(PIXELS), LESSON, KEY)
        return jax.tree.map(np.subtract, after.params, state.params)

    expected = {name: optax.tree.scale(factors.get(name, 1), x) for name, x in change().items()}
    assert_trees_close(change(rate_factors=factors), expected, atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [Tiny(3), pytest.param(resnet6(3, dropout=0.2), marks=pytest.mark.slow)],
    ids=["user", "resnet"],
)
def test_the_executions_agree(take_step, model):
    # Adam's first moment is the gradient; its update would magnify rounding where that is near 0.
    results = [take_step(model, 2, execution) for execution in ("vmap", "loop", "scan")]
    vmap, *others = [(s.optimizer_state.mu, s.model_state, metrics) for s, metrics in results]
    for other in others:
        assert_trees_close(other, vmap, rtol=1e-3, atol=1e-5)


def test_a_lone_member_ignores_the_distillation_weight(take_step):
    with_it, without = (take_step(Tiny(3), 1, distillation_weight=w)[0] for w in (10.0, 0.0))
    jax.tree.map(assert_array_equal, with_it, without)


def test_without_distillation_a_member_does_not_depend_on_the_ensembles_size(take_step):
    two, five = (take_step(Tiny(3), size, distillation_weight=0.0)[0] for size in (2, 5))
    assert_trees_close(two, jax.tree.map(lambda x: x[:2], five), atol=1e-6)


def test_members_with_equal_weights_see_their_own_views(stored):
    state = jax.tree.map(lambda x: x[np.array([0, 0, 0])], fresh(Linear(3), 1))
    for views, distinct in (STILL, 1), (sslkd.Views(size=8), 3):
        step = sslkd.make_step(Linear(3), sslkd.Method(), views, execution="loop")
        _, metrics = sslkd.jit(step)(state, stored(PIXELS), LESSON, KEY)
        assert len(np.unique(metrics.method_loss)) == distinct


def test_repeated_steps_equal_single_ones(stored):
    step = sslkd.jit(sslkd.make_step(Tiny(3), sslkd.Method(), STILL, execution="vmap"))
    expected = state = fresh(Tiny(3), 2)
    for number in 5, 6:
        expected, _ = step(expected, stored(PIXELS), LESSON, jax.random.fold_in(KEY, number))
    lessons = jax.tree.map(lambda x: np.stack([x] * 4), LESSON)
    state, metrics = jax.jit(make_multi_step(step.__wrapped__))(
        state, stored(PIXELS), lessons, KEY, 5, 2
    )
    assert_trees_close(state, expected, atol=1e-6)
    assert metrics.loss[:2].all() and not metrics.loss[2:].any()

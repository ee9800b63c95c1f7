"""Each loss against NumPy, and the property that defines its method."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import logsumexp

import sslkd
from sslkd import terms
from sslkd.methods import METHODS
from tests.methods.cases import (
    B,
    Case,
    l2_normalize,
    mix,
    mse,
    norm1,
    ramp,
    relation,
    size,
    tree_slope,
)


@pytest.mark.parametrize("name", ["pi_model", "tcse"])
def test_pi_model(name):
    case = Case(name)
    case.run()
    a, b = case.views
    term = 10 * ramp(0.27) * mse(case.p(a), case.p(b))
    assert case.loss == approx(case.ls(a) + term, 1e-5)
    case.views = [b, a]
    case.run()
    assert case.out.unlabeled_loss == approx(term, 1e-5)
    case.views = [a, a]
    case.run()
    assert case.out.unlabeled_loss == approx(0, abs=1e-12)


def test_tcse_only_rearranges_pixels_and_only_as_the_settings_allow(stored):
    images = stored([np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype="u1")] * 64)
    keys = jax.random.split(jax.random.key(0), 64)
    for settings, distinct in ({}, 8), ({"rotation": 10, "flip_vertical": False}, 2):
        views = sslkd.Views(size=4, **settings)
        turned, upright = (
            jax.jit(getattr(views, x.kind))(images, keys) for x in METHODS["tcse"]().views
        )
        assert_allclose(turned.mean((1, 2)), upright.mean((1, 2)), atol=1e-5)
        assert [len(np.unique(x.round(3), axis=0)) for x in (turned, upright)] == [distinct, 1]


def test_temporal_ensembling():
    case = Case("temporal_ensembling")
    (a,), past = case.views, norm1(np.random.default_rng(0).random((12, 3)))
    visits = np.arange(12)[:, None] % 3
    case.memory["averages"][:12] = past * (1 - 0.6**visits)
    case.run()
    term = ((visits > 0) * (case.p(a) - past) ** 2).mean()
    assert case.loss == approx(case.ls(a) + 10 * ramp(0.27) * term, 1e-5)
    assert_allclose(
        case.left["averages"][:12], mix(0.6, case.memory["averages"][:12], case.p(a)), 1e-4
    )
    case.memory["averages"][:12] = case.p(a) * (1 - 0.6**visits)  # The same answer at every visit.
    case.run()
    assert case.out.unlabeled_loss == approx(0, abs=1e-10)


@pytest.mark.parametrize(
    ("name", "stage"), [("mean_teacher", 0), ("ensemble_teacher", 0), ("s2mts2", 1)]
)
def test_mean_teacher(name, stage):
    case = Case(name, stage=stage)
    case.disturb(case.memory["teacher"])
    grads, (a, b, *_) = case.run(), case.views
    target = case.p(b, case.teacher())

    def loss(params):
        return case.ls(a, params) + 10 * ramp(0.3) * mse(case.p(a, params), target)

    assert case.loss == approx(loss("main"), 1e-5)
    flat = np.concatenate([x.ravel() for x in jax.tree.leaves(grads["main"])])
    assert_allclose(flat, tree_slope(loss, case.params["main"])[0], atol=1e-4)  # Fixed targets.
    assert case.method.ship(case.open()[0]).params["head"]["bias"].any()


@pytest.mark.parametrize("settings", [{"decay": 0.0}, {"step": 0}])
def test_a_teacher_without_decay_is_the_student(settings):
    case = Case("mean_teacher", **settings)
    case.disturb(case.memory)
    case.run()
    jax.tree.map(assert_array_equal, case.left["teacher"]["params"], case.params["main"])


def test_src_mt():
    case = Case("src_mt")
    case.disturb(case.memory)
    case.run()
    (a, b), teacher = case.views, case.teacher()
    term = 3 * mse(case.p(a), case.p(b, teacher)) + relation(case.f(a), case.f(b, teacher))
    assert len(a) == 4 * B and case.loss == approx(case.ls(a) + ramp(0.3) * term, 1e-5)
    case.step = 19
    assert size(case.run("unlabeled_loss")) == 0


def test_relations_ignore_scale_and_rotation():
    f, g, square = np.random.default_rng(0).normal(size=(3, 5, 5))
    turned = 7 * f @ np.linalg.qr(square)[0]
    assert terms.relation_loss(turned, g / 3) == approx(relation(f, g), 1e-5)


def test_noteacher():
    case = Case("noteacher")
    case.run()
    (a, b), l1 = case.views, 2 / 3
    distance = ((case.p(a) - case.p(b, "second")) ** 2).sum(1)
    fit = l1 * (case.ls(a) + case.ls(b, "second"))
    assert case.loss == approx(fit + l1 * distance[:B].mean() + distance[B:].mean(), 1e-5)
    assert_allclose(case.out.logits, (case.z(a) + case.z(b, "second"))[:B] / 2, atol=1e-5)
    assert all(map(size, case.run("unlabeled_loss").values()))
    assert METHODS["noteacher"](label_variance=1e9).weights == approx((0, 1, 1), abs=1e-6)


@pytest.mark.parametrize("keys", [1, 3])
def test_s2mts2(keys):
    case = Case("s2mts2", keys=keys, contrast_temperature=0.5)
    case.disturb((case.memory, case.params["projection"]))
    case.run()
    _, _, view, *others = case.views
    head, queue = (
        mix(0.8, case.memory["projection"], case.params["projection"]),
        case.memory["queue"],
    )
    q = l2_normalize(case.head(case.f(view), "projection"))
    k = np.stack([l2_normalize(case.head(case.f(x, case.teacher()), head)) for x in others], 1)
    losses = []
    for qi, ki in zip(q, k, strict=True):
        spread = qi @ np.cov(ki.T, bias=True) @ qi if keys > 1 else 0  # With one key, InfoNCE.
        match = qi @ ki.mean(0) / 0.5
        losses.append(logsumexp([match + 0.5 * spread / (2 * 0.5**2), *queue @ qi / 0.5]) - match)
    assert case.loss == approx(np.mean(losses), 1e-5)
    assert_allclose(case.left["queue"], np.r_[queue[B:], k.mean(1)], atol=1e-5)

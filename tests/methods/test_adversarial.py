"""Each loss against NumPy, and the property that defines its method."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import softmax

import sslkd
from sslkd.methods.ug_vat import nuclear_norm
from sslkd.models.auxiliary_networks import LATENT_SIZE, Generator, match_generator_resolution
from tests.methods.cases import (
    B,
    Case,
    Y,
    ce,
    dense,
    h,
    kl,
    l2_normalize,
    onehot,
    size,
    slope,
    tree_slope,
    wave,
)
from tests.small_models import Featured, Linear


def standardized(x):
    return x / np.sqrt((x**2).mean((1, 2, 3), keepdims=True))


def sensitivity(case):
    x = case.views[0].astype(float)
    q = case.p(x)
    d = slope(lambda y: kl(q, case.z(y)).sum(), x + 0.01 * standardized(wave(x.shape)))
    return kl(q, case.z(x + 0.2 * standardized(d)))


def test_vat(fix_draws):
    case = Case("vat", radius=0.2)
    fix_draws()
    case.run()
    assert case.loss == approx(case.ls(case.views[0]) + sensitivity(case).mean(), 1e-3)


def test_the_change_has_the_radius_and_crosses_a_linear_boundary_squarely():
    case = Case("vat", model=Linear(2))
    net, batch = case.open()
    change = np.asarray(case.method.change(net, batch.images, net.copy()(batch.images)))
    assert_allclose(np.linalg.norm(change.reshape(2 * B, -1), axis=1), 0.02 * 48**0.5, 1e-5)
    normal = np.diff(case.params["main"]["head"]["kernel"])[:, 0]
    assert_allclose(np.abs(l2_normalize(change) @ l2_normalize(normal)), 1, 1e-4)


def test_the_adversarial_passes_share_the_dropout_and_leave_the_statistics():
    case = Case("vat", model=Featured(3), radius=0)
    (net, batch), (alone, _) = case.open(), case.open()
    assert case.method.loss(net, batch).unlabeled_loss == approx(0, abs=1e-6)
    alone(batch.images)
    jax.tree.map(assert_array_equal, net.state, alone.state)


def test_ug_vat(fix_draws):
    case = Case("ug_vat", radius=0.2)
    fix_draws()
    case.run()
    p, moved = case.p(case.views[0]), sensitivity(case)
    sure = h(p[B:]) <= 0.5 * np.log(3)
    norms = (0.1 * np.linalg.norm(p[:B], "nuc") - np.linalg.norm(p[B:], "nuc")) / B
    term = moved[:B].mean() + (sure * moved[B:]).mean() + norms
    assert 0 < sure.sum() < B and case.out.unlabeled_loss == approx(term, abs=1e-3)
    assert B * nuclear_norm(Y) == approx(np.sqrt([3, 2, 1]).sum())
    assert np.isfinite(jax.grad(nuclear_norm)(np.eye(3)[[0, 1]])).all()


class Painter(nn.Module):
    @nn.compact
    def __call__(self, noise, train):
        return nn.Dense(48, name="paint")(noise).reshape(-1, 4, 4, 3)


class Reader(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return jax.numpy.split(
            nn.Dense(2 * LATENT_SIZE, name="read")(images.reshape(-1, 48)) / 9, 2, 1
        )


@pytest.fixture
def linear_players(monkeypatch):
    monkeypatch.setattr("sslkd.methods.ss_dcgan.Generator", lambda views: Painter())
    monkeypatch.setattr("sslkd.methods.maven.Encoder", Reader)


def paint(case, noise):
    return dense(noise, case.params["generator"]["paint"]).reshape(-1, 4, 4, 3)


def p_fake(z):
    return softmax(np.c_[z, np.zeros(len(z))], 1)[:, -1]


def mismatch(case, a, b, who="main"):
    return ((case.f(a, who).mean(0) - case.f(b, who).mean(0)) ** 2).sum()


def test_ss_dcgan(linear_players, fix_draws):
    case = Case("ss_dcgan")
    fix_draws()
    grads = case.run()
    x, u, fake = (
        case.views[0],
        np.asarray(match_generator_resolution(case.views[1])),
        paint(case, wave((B, LATENT_SIZE))),
    )

    def judging(params):
        term = -np.log(1 - p_fake(case.z(u, params))) - np.log(p_fake(case.z(fake, params)))
        return case.ls(x, params) + 0.1 * term.mean()

    assert case.loss == approx(judging("main") + mismatch(case, u, fake), 1e-5)
    flat = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(grads["main"])])
    assert_allclose(flat, tree_slope(judging, case.params["main"])[0], atol=1e-4)
    assert size(grads["generator"]) > 0 == size(case.run("unlabeled_loss")["generator"])


def test_maven(linear_players, fix_draws):
    case, alone = Case("maven", discriminators=2), Case("maven", discriminators=1)
    fix_draws()
    case.run()
    (x, u), (noise, jitter) = case.views, wave((2, B, LATENT_SIZE))
    mean, log_variance = np.split(dense(u.reshape(B, -1), case.params["encoder"]["read"]) / 9, 2, 1)
    fakes = paint(case, noise), paint(case, mean + np.exp(log_variance / 2) * jitter)
    u, loss = (
        np.asarray(match_generator_resolution(u)),
        (mean**2 + np.exp(log_variance) - 1 - log_variance).sum() / (2 * B),
    )
    for who in "main", "discriminator1":
        loss += case.ls(x, who) - 0.5 * np.log(1 - p_fake(case.z(u, who))).mean()
        for fake in fakes:
            p = p_fake(case.z(fake, who))
            loss += (
                -0.5 * np.log(p).mean() + (mismatch(case, u, fake, who) - np.log(1 - p).mean()) / 2
            )
    assert case.loss == approx(loss, 1e-5)
    judging = case.run("unlabeled_loss")
    assert size((judging["generator"], judging["encoder"])) == 0

    case.params |= {"discriminator1": case.params["main"]}
    alone.params |= {name: case.params[name] for name in ("generator", "encoder")}
    both, one = case.run(), alone.run()
    for name in "generator", "encoder":
        assert size(one[name]) > 0
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), both[name], one[name])


def test_generated_images_have_the_size_and_the_range_of_real_ones():
    views, noise = sslkd.Views(size=20), wave((3, LATENT_SIZE))
    images, _ = jax.jit(lambda: Generator(views).init_with_output(jax.random.key(0), noise, True))()
    pixels = images * np.array(views.std) + np.array(views.mean)
    assert images.shape == (3, 20, 20, 3) and 0 < pixels.min() < pixels.max() < 1


def test_co_training():
    case = Case("co_training", radius=0.1)
    case.run()
    x, names = case.views[0].astype(float), ("main", "second")
    p1, p2 = (case.p(x[B:], who) for who in names)
    agreement, difference = (h((p1 + p2) / 2) - (h(p1) + h(p2)) / 2).mean(), 0
    for own, other in names, names[::-1]:
        labels = np.r_[Y, onehot(case.p(x[B:], own))]
        gradient = slope(lambda y, own=own, labels=labels: ce(labels, case.z(y, own)).sum(), x)
        difference += ce(case.p(x, own), case.z(x + 0.1 * np.sign(gradient), other)).mean()
    fit = case.ls(x) + case.ls(x, "second")
    assert 0 < agreement < np.log(2) and case.loss == approx(
        fit + 10 * agreement + 0.5 * difference, 1e-4
    )
    twins = Case("co_training", difference_weight=0)
    twins.params["second"] = twins.params["main"]
    twins.run()
    assert twins.out.unlabeled_loss == approx(0, abs=1e-5)

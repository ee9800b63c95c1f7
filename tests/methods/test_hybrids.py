"""Each loss against NumPy, and the property that defines its method."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import softmax

from sslkd import terms
from sslkd.data.tasks import MultiLabelTask
from sslkd.methods import METHODS
from sslkd.methods.cammix import grad_cam
from sslkd.methods.pool import Pool
from tests.methods.cases import (
    CLASS_WEIGHTS,
    POOL,
    B,
    Case,
    Y,
    ce,
    h,
    kl,
    l2_normalize,
    mix,
    mse,
    norm1,
    onehot,
    ramp,
    relation,
    size,
    tree_slope,
)
from tests.small_models import bare

TAU = 0.7


def fixmatch(case, mask=None, smoothing=0.0, labels=None):
    x, weak, strong = case.views[:3]
    q = case.p(weak)
    mask = q.max(1) >= TAU if mask is None else mask
    assert 0 < mask.sum() < B
    labels = (1 - smoothing) * (onehot(q) if labels is None else labels) + smoothing / 3
    return case.ls(x) + (mask * ce(labels, case.z(strong))).mean()


def test_fixmatch():
    case = Case("fixmatch", threshold=TAU)
    case.run()
    assert case.loss == approx(fixmatch(case), 1e-5)
    assert case.out.accepted == approx(np.mean(case.p(case.views[1]).max(1) >= TAU))
    net, batch = case.open()
    slopes = jax.jit(jax.grad(lambda x: case.method.loss(net, batch._replace(views=x)).loss))(
        batch.views
    )
    assert [bool(x.any()) for x in slopes] == [True, False, True]
    assert size(Case("fixmatch", threshold=1.0).run("unlabeled_loss")) == 0


def test_fixmatch_masks_each_finding_by_itself():
    task, marks = MultiLabelTask(tuple("abc")), np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]] * 2)
    pool = Pool.from_targets(np.concatenate([np.eye(2)[marks], np.zeros((18, 3, 2))]))
    case = Case("fixmatch", threshold=0.9, pool=pool, task=task)
    case.run()
    z, guess, strong = map(case.z, case.views)
    fit = case.weights[np.arange(3), marks] * (np.logaddexp(0, z) - marks * z)
    term = (np.abs(guess) >= np.log(9)) * (np.logaddexp(0, strong) - (guess > 0) * strong)
    assert 0 < case.out.accepted < 1 and case.loss == approx(fit.mean() + term.mean(), 1e-5)


@pytest.mark.parametrize(("name", "smoothing"), [("flexmatch", 0), ("faxmatch", 0.1)])
def test_flexmatch(name, smoothing):
    case = Case(name, threshold=0.95)
    case.run()
    assert case.out.accepted == 1  # At the start, every threshold is 0.
    q = case.p(case.views[1])
    for counts in [12, 5, 1], [2, 7, 3]:
        last = np.repeat([0, 1, 2, -1], [*counts, 18 - sum(counts)])
        case.memory["last"][B:] = last[:, None] == np.arange(3)
        case.run()
        learned = np.array(counts) / max(*counts, 18 - sum(counts))
        thresholds = 0.95 * learned / (2 - learned)
        assert thresholds.max() == approx(0.95)
        mask = q.max(1) >= thresholds[q.argmax(1)]
        assert case.loss == approx(fixmatch(case, mask, smoothing), 1e-5)
        last[:B] = np.where(q.max(1) >= 0.95, q.argmax(1), last[:B])
        assert_array_equal(case.left["last"][B:], last[:, None] == np.arange(3))


def test_freematch():
    case = Case("freematch", fairness_weight=0.5)
    case.memory["confidence"][:], case.memory["shares"][:] = 0.9, [0.5, 0.3, 0.2]
    case.run()
    q, p = case.p(case.views[1]), case.p(case.views[2])
    g, pm = mix(0.8, 0.9, q.max(1).mean()), mix(0.8, np.array([0.5, 0.3, 0.2]), q.mean(0))
    answers = mix(0.8, np.full(3, 1 / 3), onehot(q).mean(0))
    mask = q.max(1) >= (g * pm / pm.max())[q.argmax(1)]
    given = onehot(p[mask]).mean(0)
    found = np.divide(p[mask].mean(0), given, out=np.zeros(3), where=given > 0)
    fairness = norm1(pm / answers) @ np.log(norm1(found) + 1e-12)
    assert case.loss == approx(fixmatch(case, mask) + 0.5 * fairness, 1e-5)
    assert case.left["confidence"] == approx(g, 1e-5)
    case.memory["confidence"][:] = 9  # So that the mask is empty.
    assert size(case.run("unlabeled_loss")) == case.out.unlabeled_loss == 0


@pytest.mark.parametrize(("full", "graph_threshold"), [(True, 0.4), (False, 1.0)])
def test_comatch(full, graph_threshold):
    case, rng = (
        Case("comatch", threshold=TAU, graph_threshold=graph_threshold),
        np.random.default_rng(0),
    )
    case.disturb(case.params["projection"])
    means, keys, labels = (case.memory[x] for x in ("means", "embeddings", "labels"))
    means[-2:], keys[:] = norm1(rng.random((2, 3))), l2_normalize(rng.normal(size=keys.shape))
    labels[int(not full) :] = norm1(rng.random(labels.shape))[int(not full) :]
    case.run()
    x, weak, first, _ = case.views
    e = [l2_normalize(case.head(case.f(view), "projection")) for view in case.views]
    q0 = norm1(case.p(weak) / np.mean([*means[-2:], case.p(weak).mean(0)], 0))
    q = mix(0.9, q0, softmax(e[1] @ keys.T / 0.2, 1) @ labels) if full else q0
    graph = np.where(np.eye(B), 1, q @ q.T)
    graph = norm1(graph * (graph >= graph_threshold)) if full else np.eye(B)  # Then it is InfoNCE.
    term = (q.max(1) >= TAU) * ce(q, case.z(first)) + ce(graph, e[2] @ e[3].T / 0.2)
    assert case.out.accepted > 0 and case.loss == approx(case.ls(x) + term.mean(), 1e-5)
    assert_allclose(case.left["labels"], np.r_[labels[2 * B :], q0, Y], atol=1e-5)
    assert_allclose(case.left["embeddings"][-2 * B :], np.r_[e[1], e[0]], atol=1e-5)


def teachers_terms(case):
    (_, weak, strong), teacher = case.views, case.teacher()
    term = kl(case.p(weak, teacher), case.z(strong)).mean()
    return ramp(0.3) * (term + relation(case.f(strong), case.f(weak, teacher)))


def test_fixmatch_ls():
    case = Case("fixmatch_ls", threshold=TAU)
    case.disturb(case.memory)
    case.run()
    assert case.loss == approx(fixmatch(case, smoothing=0.1) + teachers_terms(case), 1e-5)
    plain = Case("fixmatch_ls", threshold=TAU, smoothing=0, consistency_weight=0, relation_weight=0)
    plain.run()
    assert plain.loss == approx(fixmatch(plain), 1e-5)


def test_refixmatch_ls_reuses_a_label_after_its_confidence_drops():
    case = Case("refixmatch_ls", threshold=TAU)
    q = case.p(case.views[1])
    kept, doubtful, sure = np.zeros((B, 3)), q.max(1).argmin(), q.max(1).argmax()
    kept[[doubtful, sure]] = onehot(-q[[doubtful, sure]])
    case.memory["last"][B : 2 * B] = kept
    case.run()
    kept = np.where(q.max(1, keepdims=True) >= TAU, onehot(q), kept)
    assert case.loss == approx(fixmatch(case, kept.any(1), 0.1, kept) + teachers_terms(case), 1e-5)
    assert_array_equal(case.left["last"][B : 2 * B], kept)


def test_dvast_is_fixmatch_plus_vat(fix_draws):
    case, vat = Case("dvast", threshold=TAU, adversarial_weight=30.0), Case("vat")
    vat.views = [np.concatenate(case.views[:2])]
    fix_draws()
    case.run(), vat.run()
    assert vat.out.unlabeled_loss > 1e-3
    assert case.loss == approx(fixmatch(case) + 30 * vat.out.unlabeled_loss, 1e-4)


def test_mixmatch(fix_draws):
    case = Case("mixmatch")
    fix_draws()
    case.run()
    q = norm1(((case.p(case.views[1]) + case.p(case.views[2])) / 2) ** 2)
    share, j = np.linspace(0.1, 0.8, 3 * B), np.roll(np.arange(3 * B), 5)
    share, x, y = np.maximum(share, 1 - share)[:, None], np.concatenate(case.views), np.r_[Y, q, q]
    x, y = mix(share[..., None, None], x, x[j]), mix(share, y, y[j])
    fit = (y[:B] @ CLASS_WEIGHTS * ce(y[:B], case.z(x[:B]))).mean()
    assert case.loss == approx(fit + 10 * 0.25 / 0.3 * mse(y[B:], case.p(x[B:])), 1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_blends_are_led_by_their_own_row_and_sharpening_keeps_the_answer(seed):
    (blends,) = terms.mixup(jax.random.key(seed), 0.5, jax.numpy.eye(20))
    assert (blends.diagonal() >= 0.5).all() and np.allclose(blends.sum(1), 1)
    p = np.random.default_rng(seed).dirichlet(np.ones(4), 50)
    sharp = np.asarray(terms.sharpen_probabilities(p, 0.5))
    assert (sharp.argmax(1) == p.argmax(1)).all() and (h(sharp) <= h(p)).all()


def test_grad_cam_of_a_linear_head_is_the_class_activation_map():
    case, x = Case("cammix", model=bare(3)), np.random.default_rng(0).normal(size=(B, 12, 12, 3))
    model, variables = case.member.model, {"params": case.params["main"], **case.states["main"]}
    maps = np.asarray(model.clone(part="trunk").apply(variables, x))
    kernel = variables["params"]["fc"]["kernel"]
    answers = (maps.mean((1, 2)) @ kernel).argmax(1)
    cam = np.maximum(np.einsum("bhwd,db->bhw", maps, kernel[:, answers]), 0)
    cam = jax.image.resize(cam, (B, 12, 12), "bilinear")
    actual = jax.jit(lambda: grad_cam(case.open()[0], x))()
    assert_allclose(actual[..., 0], cam / cam.max((1, 2), keepdims=True), atol=1e-4)


@pytest.mark.parametrize("rows", [1, 4])
def test_cammix(fix_draws, monkeypatch, rows):
    case, cam = Case("cammix"), np.zeros((2 * B, 4, 4, 1))
    cam[:, :rows] = 1
    monkeypatch.setattr("sslkd.methods.cammix.grad_cam", lambda net, images: cam)
    fix_draws()
    case.run()
    (_, weak, strong), j = case.views, np.roll(np.arange(2 * B), 5)
    z = case.z(np.concatenate([strong[:, :rows], strong[j, rows:]], 1))  # With 4 rows, image i.
    y = np.r_[Y, norm1(case.p(weak) ** 2)]
    w = np.r_[Y @ CLASS_WEIGHTS, np.full(B, 0.25 / 0.3)]  # A guess has no class weight.
    assert case.loss == approx(mix(rows / 4, w * ce(y, z), w[j] * ce(y[j], z)).mean(), 1e-5)


@pytest.mark.parametrize(("first_share", "rate"), [(0.5, 0.5), (1.0, 0.0)])
def test_tncb(fix_draws, first_share, rate):
    case = Case("tncb", threshold=TAU, first_share=first_share, trial_rate=rate)
    jax.tree.map(assert_array_equal, case.params["main"], case.params["second"])
    case.disturb((case.memory, case.params["second"]))
    fix_draws()
    case.run()
    (x1, x2, weak, strong), share = case.views, np.linspace(0.1, 0.8, B)[:, None]
    students = mix(first_share, case.params["main"], case.params["second"])
    teacher = mix(0.8, case.memory["teacher"]["params"], students)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-6), case.left["teacher"]["params"], teacher
    )
    x, y = mix(share[..., None, None], x1, x2), mix(share, Y, Y[::-1])
    gradient, moved = tree_slope(lambda params: ce(y, case.z(x, params)).mean(), teacher)
    q = case.p(weak, moved(-rate * gradient))
    labels = onehot(q) * (q.max(1, keepdims=True) >= TAU)
    own = ce(Y, case.z(x1)) + ce(Y[::-1], case.z(x2, "second"))
    term = ce(labels, case.z(strong)) + ce(labels, case.z(strong, "second"))
    assert labels.any() and case.loss == approx((own + term).mean(), 1e-5)


@pytest.mark.parametrize(("reversal", "expected"), [(0, [1, 1, 1]), (1, [1 / 3, 1 / 2, 1])])
def test_tncb_draws_its_second_batch_against_the_class_sizes(reversal, expected):
    odds = METHODS["tncb"](reversal=reversal).streams["reversed"].odds(POOL)
    assert odds @ POOL.targets == approx(expected) and not odds[B:].any()


def test_mcgs_net(fix_draws):
    task, marks = MultiLabelTask(tuple("abc")), np.array([[1, 0, 1], [0, 0, 1], [0, 1, 0]] * 2)
    pool = Pool.from_targets(np.concatenate([np.eye(2)[marks], np.zeros((18, 3, 2))]))
    case = Case("mcgs_net", width=7, pool=pool, task=task)
    fix_draws()
    case.run()
    (x, u), layers, edge = case.views, case.params["classes"], 2 / np.sqrt(2 * 4)
    graph = np.array([[1, 0, edge], [0, 1 + edge, 0], [edge, 0, 1]]) / (1 + edge)
    hidden = graph @ layers["first"]
    z = case.f(x) @ (graph @ np.maximum(hidden, 0.2 * hidden) @ layers["second"]).T
    fit = case.weights[np.arange(3), marks] * (np.logaddexp(0, z) - marks * z)
    u[1::2] = np.rot90(u[1::2], axes=(1, 2))
    turns = ce(np.eye(2)[np.arange(B) % 2], case.head(case.f(u), "turns"))
    assert case.loss == approx(fit.mean() + turns.mean(), 1e-5)
    assert_allclose(case.z(x, case.method.ship(case.open()[0]).params), z, atol=1e-5)


def test_without_edges_a_class_of_mcgs_net_moves_only_its_own_logit():
    case = Case("mcgs_net", width=7)
    before = case.z(case.views[0], case.method.ship(case.open()[0]).params)
    case.params["classes"]["first"][1] += 1
    after = case.z(case.views[0], case.method.ship(case.open()[0]).params)
    assert (before != after).any(0).tolist() == [False, True, False]

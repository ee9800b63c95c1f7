"""What every method inherits. A new entry of `METHODS` is tested here with no further code."""

import copy
import functools
import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sslkd
from sslkd.config import validate_config
from sslkd.data.csv_files import read_csv, write_csv
from sslkd.data.tasks import MultiLabelTask, SingleLabelTask
from sslkd.methods import METHODS
from sslkd.methods.pool import Pool
from sslkd.training import loop, trainer
from sslkd.training.schedule import sample_epoch
from sslkd.training.state import MemberSpec
from tests import small_models
from tests.methods.cases import B, Case, size
from tests.training.test_resume import assert_same_run

# These have a memory, a peer and a column, so their whole runs are tested on every change.
ALWAYS = {"mean_teacher", "noteacher", "label_propagation"}
LONG_TO_COMPILE = {
    *("maven", "s2mts2", "cammix", "tncb", "mcgs_net", "dvast", "vat", "ug_vat", "mixmatch"),
    *("co_training", "meta_pseudo_labels", "noteacher", "ensemble_teacher"),
}
PIXELS = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)


def methods(slow):
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in slow)) for x in METHODS]


def model_for(name):
    return "bare" if {"head", "maps"} & set(METHODS[name].requirements) else "Featured"


def distance(a, b):
    return size(jax.tree.map(np.subtract, a, b))


@pytest.mark.parametrize("name", methods(slow=LONG_TO_COMPILE))
def test_a_step_is_finite_and_members_meet_only_in_distillation(name, stored):
    """With findings where the method allows them. Untrained, no guess passes a threshold."""
    task = (SingleLabelTask if "one class" in METHODS[name].requirements else MultiLabelTask)(
        tuple("abc")
    )
    method, views, model = (
        METHODS[name](),
        sslkd.Views(size=8),
        getattr(small_models, model_for(name))(3),
    )
    pool = method.init_pool(Pool.from_targets(task.targets(np.array([*"abca", *[""] * 8], object))))
    config, key = validate_config({"train": {"batch_size": 4}}), jax.random.key(0)
    lesson = jax.tree.map(lambda x: x[0], sample_epoch(config, method, pool, np.arange(12), 1, 20))
    pair = jax.jit(lambda: MemberSpec(model, method, views, task).init(key, 2, pool, 4))()

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def step(state, distillation_weight):
        object.__setattr__(
            weighted := copy.copy(method), "distillation_weight", distillation_weight
        )
        step = sslkd.make_step(model, weighted, views, execution="vmap", task=task)
        return step(state, stored(PIXELS), lesson, key)

    def learned(state):  # Adam's first moment is the gradient, with no rounding magnified.
        networks = [(x.optimizer_state.mu, x.model_state) for x in (state, *state.others.values())]
        return jax.device_get((networks, state.memory))

    both, metrics = step(pair, 0.0)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((both, metrics)))
    jax.tree.map(
        lambda x, y: assert_array_equal((x.shape, x.dtype) == (y.shape, y.dtype), True), both, pair
    )
    first = jax.tree.map(lambda x: np.asarray(x)[:1], pair)
    alone, distilled = (learned(step(first, weight)[0]) for weight in (0.0, 10.0))
    jax.tree.map(assert_array_equal, alone, distilled)
    jax.tree.map(lambda x, y: assert_allclose(x[:1], y, rtol=1e-2, atol=1e-4), learned(both), alone)
    taught, _ = step(pair, 10.0)
    moved = distance(taught.optimizer_state.mu, both.optimizer_state.mu) > 1e-3
    assert moved == (name != "s2mts2")  # Whose first stage has no logits.


@pytest.mark.parametrize(
    "name", [x for x, y in METHODS.items() if y().streams and not hasattr(y, "propagate")]
)
def test_unlabeled_images_move_the_classifier(name, monkeypatch):
    monkeypatch.setattr("sslkd.methods.cammix.grad_cam", lambda net, x: x[..., :1])
    case = Case(name)
    case.disturb(case.memory)
    before = case.run("unlabeled_loss")["main"]
    for view, images in zip(case.method.views, case.views, strict=True):
        images[case.rows[view.stream].pool_indices >= B] *= -1
    assert size(before) > 1e-3 and distance(case.run("unlabeled_loss")["main"], before) > 1e-3


@pytest.mark.parametrize("name", methods(slow=METHODS.keys() - ALWAYS))
def test_a_run_resumes_exactly_whatever_the_hidden_labels_and_compiles_once_a_stage(
    name, train, finished, pictures, tmp_path, monkeypatch
):
    changes = {
        "method.name": name,
        "model.name": f"tests.small_models:{model_for(name)}",
        "data.splits": finished / "splits.csv",
        "train.checkpoint_seconds": 0,
    }
    made, make_step, plan = [], trainer.make_step, loop.sample_epoch
    monkeypatch.setattr(trainer, "make_step", lambda *a, **k: made.append(1) or make_step(*a, **k))
    train(tmp_path / "whole", changes)
    assert len(made) == 1 + len(METHODS[name].stage_starts)

    changes["data.path"] = shutil.copytree(pictures, tmp_path / "scrambled")
    splits = {row["image"]: row["split"] for row in read_csv(finished / "splits.csv")}
    rows = read_csv(pictures / "labels.csv")
    labels = [
        (x["image"], "red" if splits[x["image"]] == "unlabeled" else x["label"]) for x in rows
    ]
    write_csv(tmp_path / "scrambled" / "labels.csv", ["image", "label"], labels)
    stops = {(1, 2), (2, 2)}

    def interrupting(*arguments):
        if arguments[-2:] in stops:
            stops.remove(arguments[-2:])
            raise KeyboardInterrupt
        return plan(*arguments)

    monkeypatch.setattr(loop, "sample_epoch", interrupting)
    for _ in range(1 if name == "supervised" else 2):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "resumed", changes)
    train(tmp_path / "resumed", changes)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert sslkd.load(tmp_path / "resumed").predict(pictures).sum(1) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_it_learns_handwritten_digits_with_its_defaults(name, tmp_path):
    settings = {"method.name": name, "ensemble.size": 1}
    settings |= {"data.image_size": 16, "train.steps_per_epoch": 10, "train.epochs": 10}
    settings |= {"train.batch_size": 16, "train.restart": False}
    results = sslkd.train(sslkd.get_config("demo", settings), tmp_path, quiet=True)
    lines = [json.loads(x) for x in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    print(name, results["validation"]["ensemble"]["accuracy"])
    assert results["validation"]["ensemble"]["accuracy"] > 0.6
    if name != "supervised":
        acted = any(line.get("unlabeled_loss") for line in lines)
        assert acted or results["rounds"][-1]["trained_on"] > results["rounds"][0]["trained_on"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method.name": "src_mt"}, "src_mt needs a model that returns features"),
        ({"method.name": "comatch", "data.multi_label": True}, "cannot serve multi-label data"),
        (
            {"method.name": "mcgs_net", "model.name": "tests.small_models:Featured"},
            "built-in models",
        ),
        ({"method.name": "cammix"}, "built-in convolutional model"),
        ({"method.name": "fixmatch", "method.smoothing": 2}, "smoothing must be from 0 to 1"),
        ({"method.name": "fixmatch", "method.unlabeled_ratio": 0.5}, "must be of type int"),
        ({"method.weight": 5}, r"of ensemble_distillation .*method\.weight"),
    ],
)
def test_what_a_method_cannot_do_is_said_before_anything_is_written(
    train, tmp_path, changes, message
):
    with pytest.raises(sslkd.UserError, match=message):
        train(tmp_path, changes)
    assert not list(tmp_path.iterdir())

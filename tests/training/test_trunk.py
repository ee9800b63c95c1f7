import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sslkd
from sslkd.data.tasks import SingleLabelTask
from sslkd.ensemble import get_member_variables
from sslkd.evaluation.inference import make_forward
from sslkd.methods import METHODS
from sslkd.methods.pool import Pool
from sslkd.training.state import MemberSpec
from tests.small_models import SMALL

PIXELS = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
VIEWS = sslkd.Views(size=32)


def start(model, size):
    return jax.jit(lambda: sslkd.init_ensemble(model, jax.random.key(0), size, 32))()


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_the_trunk_and_a_branch_make_up_the_whole_model(stored, name):
    model = SMALL[name].clone(frozen_blocks=1, backend="reference")
    variables = start(model, 2)
    forward = sslkd.jit(make_forward(model, VIEWS, execution="loop"))
    logits = forward(variables, stored(PIXELS), np.arange(4))
    alone, _ = sslkd.jit(SMALL[name].apply)(
        get_member_variables(variables, 1), VIEWS.normalize(PIXELS)
    )
    assert_allclose(logits[1], alone, atol=1e-5)


def test_the_trunk_is_stored_once_run_once_and_never_changed(stored):
    model = SMALL["resnet"].clone(frozen_blocks=1, backend="reference")
    state = sslkd.TrainState.create(start(model, 3))
    assert state.trunk["params"]["conv1"]["kernel"].shape == (7, 7, 3, 64)
    assert {name.partition(".")[0] for name in state.params} == {"layer2", "fc"}

    lesson = sslkd.Lesson(np.arange(4), np.eye(3)[[0, 1, 2, 0]], np.ones(3), np.float32(0.1))
    arguments = state, stored(PIXELS), lesson, jax.random.key(0)
    step = sslkd.jit(sslkd.make_step(model, sslkd.Method(), VIEWS, execution="vmap"))
    convolutions = [x for x in step.lower(*arguments).as_text().splitlines() if ".convolution" in x]
    assert sum("7x7x3x64" in line for line in convolutions) == 1
    after, _ = step(*arguments)
    jax.tree.map(assert_array_equal, after.trunk, state.trunk)
    assert not np.allclose(after.params["layer2.0.bn1"]["scale"], 1)


@pytest.mark.parametrize("name", ["mean_teacher", "vat"])
def test_other_methods_train_above_a_trunk_whether_or_not_they_edit_images(stored, name):
    model, method = SMALL["resnet"].clone(frozen_blocks=1, backend="reference"), METHODS[name]()
    member, key = MemberSpec(model, method, VIEWS, SingleLabelTask()), jax.random.key(0)
    pool = Pool.from_labels(np.array([0, 1, -1, -1]), 3)
    state = jax.jit(lambda: member.init(key, 2, pool, 2))()
    lesson = sslkd.Lesson(np.arange(4), pool.targets, np.ones(3), np.float32(0.1), step=1.0)
    step = sslkd.jit(sslkd.make_step(model, method, VIEWS, execution="vmap"))
    after, metrics = step(state, stored(PIXELS), lesson, key)
    assert (metrics.unlabeled_loss > 0).all()
    jax.tree.map(assert_array_equal, after.trunk, state.trunk)
    assert not np.allclose(*after.params["layer2.0.conv1"]["kernel"])


def test_a_trunk_needs_weights_and_enough_blocks(train, tmp_path):
    with pytest.raises(sslkd.UserError, match=r"needs one set of model\.weights"):
        train(tmp_path, {"model.name": "resnet6", "model.frozen_blocks": 1})
    with pytest.raises(sslkd.UserError, match="at most 2"):
        train(tmp_path, {"model.name": "resnet6", "model.frozen_blocks": 3})

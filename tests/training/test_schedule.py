import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sslkd import UserError
from sslkd.config import validate_config
from sslkd.methods import METHODS
from sslkd.methods.pool import Pool
from sslkd.models import MODELS
from sslkd.training.schedule import rate_factors, sample_epoch
from tests.small_models import Tiny

POOL = Pool.from_labels(np.array([0, -1, 0, 1, -1, 0, -1]), 3)
GROWN = POOL.add(np.array([4]), np.array([[0.01, 0.98, 0.01]]), round=1)
ROWS = np.arange(7) * 10


PAPER = METHODS["ensemble_distillation"]()


def plan(pool=POOL, round=1, epoch=1, method=PAPER, **train):
    config = validate_config({"train": {"batch_size": 3, "epochs": 40} | train})
    return sample_epoch(config, method, pool, ROWS, round, epoch)


def test_an_epoch_holds_every_labeled_image_and_wraps_around():
    lessons = plan()
    index = lessons.rows.ravel()
    assert sorted(index[:4]) == [0, 20, 30, 50]
    assert_array_equal(index[4:], index[:2])
    assert_array_equal(lessons.targets, POOL.targets[lessons.rows // 10])


def test_the_order_depends_on_the_round_and_epoch_alone():
    assert_array_equal(plan().rows, plan().rows)
    assert len({plan(round=r, epoch=e).rows.tobytes() for r in (1, 2) for e in (1, 2, 3)}) > 3


def test_the_rate_follows_the_papers_cosine_in_every_round():
    assert_allclose(plan(round=2).learning_rate, 1e-4)
    assert_allclose(plan(epoch=21).learning_rate, 1e-4 * np.cos(np.deg2rad(35)), 1e-6)


def test_class_weights_count_pseudo_labels_unless_told_not_to():
    assert_allclose(plan(GROWN).class_weights[0], [5 / 6, 5 / 4, 0], 1e-6)
    assert_allclose(plan(GROWN, count_pseudo_labels=False).class_weights[0], [2 / 3, 2, 0], 1e-6)


def test_the_warm_up_and_decay_equal_optaxs():
    rates = [plan(epoch=e, epochs=10, schedule="warmup_cosine").learning_rate for e in range(1, 11)]
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-4, warmup_steps=2, decay_steps=20)
    assert_allclose(np.concatenate(rates), schedule(np.arange(20) + 0.5), rtol=1e-4)


def test_an_epoch_draws_a_bounded_number_of_each_classs_pseudo_labels():
    pool = POOL.add(np.array([1, 4, 6]), np.eye(3)[[0, 0, 1]], round=1)
    epochs = [plan(pool, epoch=e, pseudo_labels_per_class=1) for e in range(1, 9)]
    drawn = {frozenset(lessons.rows.ravel() // 10) for lessons in epochs}
    assert drawn == {frozenset({0, 2, 3, 5, 6, nevus}) for nevus in (1, 4)}
    assert_allclose(epochs[0].class_weights[0], [6 / 8, 6 / 4, 0])


def test_balance_draws_rare_classes_more_often_and_leaves_each_class_its_weight():
    pool = Pool.from_labels(np.repeat([0, 1, 2], [64, 16, 4]), 3)
    config = validate_config({"train": {"batch_size": 14, "steps_per_epoch": 3, "balance": 0.5}})
    lessons = sample_epoch(config, PAPER, pool, np.arange(84), 1, 1)
    drawn = lessons.targets.sum((0, 1))
    assert_array_equal(drawn, [24, 12, 6])
    assert_allclose(drawn * lessons.class_weights[0], 14, 1e-6)
    times = np.bincount(lessons.rows.ravel(), minlength=84)
    assert times[:80].max() == 1 and sorted(times[80:]) == [1, 1, 2, 2]


def test_an_epoch_of_fixed_length_ignores_the_size_of_the_pool():
    assert {plan(pool, steps_per_epoch=5).rows.shape for pool in (POOL, GROWN)} == {(5, 3)}


def test_a_further_stream_holds_the_images_without_a_true_label():
    lessons = plan(GROWN, method=METHODS["fixmatch"](unlabeled_ratio=2))
    assert set(lessons.pool_indices[:, :3].ravel()) == {0, 2, 3, 5}
    assert_array_equal(np.bincount(lessons.pool_indices[:, 3:].ravel()), [0, 4, 0, 0, 4, 0, 4])
    assert_array_equal(lessons.targets, GROWN.targets[lessons.pool_indices])
    full = Pool.from_labels(np.arange(7) % 3, 3)
    assert len(set(plan(full, method=METHODS["fixmatch"]()).pool_indices[:, 3:].ravel())) == 7


def test_a_method_with_rounds_trains_on_its_pseudo_labels_beside_a_further_stream():
    lessons = plan(GROWN, method=METHODS["ensemble_teacher"]())
    assert (
        set(lessons.pool_indices[:, :3].ravel())
        == set(np.flatnonzero(GROWN.has_target))
        > {0, 2, 3, 5}
    )
    assert set(lessons.pool_indices[:, 3:].ravel()) == {1, 4, 6}


def test_without_rounds_one_schedule_spans_each_stage():
    def clock(name, round, epoch):
        lessons = plan(round=round, epoch=epoch, method=METHODS[name](), epochs=5, rounds=2)
        return lessons.step[0], lessons.steps[0], lessons.learning_rate[0] == np.float32(1e-4)

    assert clock("ensemble_distillation", 2, 1) == (0, 10, True)
    assert clock("fixmatch", 2, 1) == (10, 20, False)
    assert [clock("s2mts2", 1, epoch) for epoch in (2, 3)] == [(2, 4, False), (0, 16, True)]


def test_a_stage_without_an_epoch_is_refused():
    with pytest.raises(UserError, match="one would get no epoch"):
        plan(method=METHODS["s2mts2"](), epochs=2, rounds=1)


def test_class_weights_do_not_depend_on_what_a_short_epoch_happens_to_draw():
    pool = Pool.from_labels(np.r_[0, 1, [-1] * 98], 2).add(
        np.arange(2, 100), np.eye(2)[[0] * 98], 1
    )
    train = {"batch_size": 2, "steps_per_epoch": 1, "count_pseudo_labels": False}
    assert_allclose(
        sample_epoch(
            validate_config({"train": train}), PAPER, pool, np.arange(100), 2, 1
        ).class_weights,
        1,
    )


@pytest.mark.parametrize(
    ("name", "heights"),
    [
        ("resnet18", {"conv1": 8, "layer2.0.downsample.0": 5, "layer4.1.bn2": 0}),
        ("convnext_tiny", {"stem.1": 18, "stages.3.downsample.1": 2, "head.norm": 0}),
        ("vit_small_patch14_dinov2", {"pos_embed": 12, "blocks.10.ls2": 1, "norm": 0}),
    ],
)
def test_the_rate_decays_once_for_each_block_above(name, heights):
    model = MODELS[name](num_classes=3, frozen_blocks=1)
    train = validate_config({"train": {"layer_decay": 0.5, "head_factor": 7}}).train
    factors = rate_factors(train, model)
    assert {x: factors.get(x, 1) for x in heights} == {x: 0.5**n for x, n in heights.items()}
    assert factors[model.head_name] == 7


def test_a_users_model_has_no_blocks_to_decay():
    assert rate_factors(validate_config({}).train, Tiny(3)) == {}
    with pytest.raises(UserError, match="need a built-in model"):
        rate_factors(validate_config({"train.layer_decay": 0.5}).train, Tiny(3))

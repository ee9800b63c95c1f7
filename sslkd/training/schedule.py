"""What each step of an epoch trains on."""

import bisect
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from sslkd import losses
from sslkd.data.loader import split_into_batches
from sslkd.errors import UserError
from sslkd.methods.base import Method
from sslkd.methods.pool import Pool
from sslkd.models.backbone import Backbone
from sslkd.rng import make_shuffle_rng
from sslkd.training.step import Lesson

_WARM_UP = 0.1


class SchedulePosition(NamedTuple):
    """An epoch's place among those that share its optimizer and its schedule, counted from 0."""

    stage: int
    epoch: int
    epochs: int


def get_schedule_position(
    train: ConfigDict, method: Method, round: int, epoch: int
) -> SchedulePosition:
    """A round is one span. Without rounds, each of the method's stages is one."""
    if method.has_rounds:
        return SchedulePosition(0, epoch - 1, train.epochs)
    done, total = (round - 1) * train.epochs + epoch - 1, train.rounds * train.epochs
    edges = [int(total * share + 0.5) for share in (0, *method.stage_starts, 1)]
    if len(set(edges)) < len(edges):
        raise UserError("The method has stages, and one would get no epoch. Raise train.epochs.")
    stage = bisect.bisect_right(edges, done) - 1
    return SchedulePosition(stage, done - edges[stage], edges[stage + 1] - edges[stage])


def learning_rates(
    train: ConfigDict, span: SchedulePosition, steps: int
) -> Float[np.ndarray, " steps"]:
    """The rate at each step of an epoch.

    `"paper"` is `η cos(7πm / 18M)` throughout epoch m of M. `"warmup_cosine"` rises for a tenth of
    the span, and then falls to 0 along a cosine.
    """
    if train.schedule == "paper":
        factors = np.full(steps, np.cos(7 * np.pi * span.epoch / (18 * span.epochs)))
    else:
        done = (span.epoch + (np.arange(steps) + 0.5) / steps) / span.epochs
        falling = (1 + np.cos(np.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
        factors = np.where(done < _WARM_UP, done / _WARM_UP, falling)
    return (train.learning_rate * factors).astype(np.float32)


def rate_factors(train: ConfigDict, model: nn.Module) -> dict[str, float]:
    """What multiplies the learning rate in some of the model's modules, by name."""
    if train.layer_decay == train.head_factor == 1:
        return {}
    if not isinstance(model, Backbone):
        raise UserError("train.layer_decay and train.head_factor need a built-in model.")
    decayed = {name: train.layer_decay**height for name, height in model.get_layer_depths().items()}
    return decayed | {model.head_name: train.head_factor}


def _cap_pseudo_labels_per_class(
    order: Int[np.ndarray, " N"], pool: Pool, most: int
) -> Int[np.ndarray, " M"]:
    """`order` with only the first `most` pseudo-labeled images of each class."""
    is_pseudo_labeled, strata = pool.has_pseudo_label[order], pool.strata[order]
    classes = strata[:, None] == np.arange(strata.max() + 1)
    rank = np.cumsum(classes & is_pseudo_labeled[:, None], 0)[classes]
    return order[~is_pseudo_labeled | (rank <= most)]


def _sample_systematically(
    order: Int[np.ndarray, " N"], sampling_weights: np.ndarray, count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    """`count` of `order`, shuffled. Each comes within 1 of its expected number of times."""
    edges = np.cumsum(sampling_weights, dtype=float)
    marks = edges[-1] * (np.arange(count) + rng.random()) / count
    return rng.permutation(order[edges.searchsorted(marks, "right")])


def _sample_labeled_indices(
    train: ConfigDict, pool: Pool, usable: np.ndarray, rng: np.random.Generator
) -> tuple[Int[np.ndarray, " M"], Float[np.ndarray, "*F C"]]:
    """An epoch's labeled images, and the class weights for the numbers that it expects of them."""
    order = rng.permutation(np.flatnonzero(usable))
    if train.pseudo_labels_per_class:
        order = rng.permutation(
            _cap_pseudo_labels_per_class(order, pool, train.pseudo_labels_per_class)
        )
    by_class = order[np.argsort(pool.strata[order], kind="stable")]
    strata = pool.strata[by_class]
    sampling_weights = np.bincount(strata)[strata] ** -train.balance
    if train.balance or train.steps_per_epoch:
        order = _sample_systematically(
            by_class, sampling_weights, train.steps_per_epoch * train.batch_size or len(order), rng
        )
    counted = sampling_weights * (train.count_pseudo_labels | ~pool.has_pseudo_label[by_class])
    counts = np.tensordot(counted, pool.targets[by_class], 1)
    return order, np.asarray(losses.class_weights(counts, train.class_weights), np.float32)


def sample_epoch(
    config: ConfigDict,
    method: Method,
    pool: Pool,
    rows: Int[np.ndarray, " N"],
    round: int,
    epoch: int,
) -> Lesson:
    """One shuffled pass over the labeled part of the pool, as lessons stacked by step.

    Args:
        config: A validated config.
        method: Which may add streams of other images.
        pool: The targets.
        rows: The number in the image store of each row of the pool.
        round: Counted from 1.
        epoch: Counted from 1.
    """
    train, rng = config.train, make_shuffle_rng(config.seed, round, epoch)
    usable = pool.has_ground_truth if method.streams and not method.has_rounds else pool.has_target
    order, weights = _sample_labeled_indices(train, pool, usable, rng)
    parts = [split_into_batches(order, train.batch_size)]
    for ratio, sampling_weights in method.streams.values():
        shuffled = rng.permutation(len(rows))
        drawn = _sample_systematically(
            shuffled, sampling_weights(pool)[shuffled], ratio * parts[0].size, rng
        )
        parts.append(drawn.reshape(len(parts[0]), -1))
    pool_indices = np.hstack(parts).astype(np.int32)
    span, steps = get_schedule_position(train, method, round, epoch), len(pool_indices)
    return Lesson(
        rows=rows[pool_indices],
        targets=pool.targets[pool_indices],
        class_weights=np.repeat(weights[None], steps, 0),
        learning_rate=learning_rates(train, span, steps),
        pool_indices=pool_indices,
        columns={name: column[pool_indices] for name, column in pool.columns.items()},
        step=np.arange(steps, dtype=np.float32) + span.epoch * steps,
        steps=np.full(steps, span.epochs * steps, np.float32),
    )

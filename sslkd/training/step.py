"""The training step of a whole ensemble, as a pure function."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sslkd import losses
from sslkd.data.augment import AnyArray, Images, Views
from sslkd.data.tasks import SingleLabelTask
from sslkd.ensemble import apply_shared_trunk, get_ensemble_size, map_members, shard_batch
from sslkd.methods.base import Method
from sslkd.methods.batch import Batch, LossOutput, StreamBatch
from sslkd.training.state import MAIN, ByNetwork, MemberSpec, TrainState, get_model_states

_ONE_CLASS = SingleLabelTask()
_ALL_MEMBERS = 2**31 - 1  # Folded into a key, this is no member's number.


class Lesson(NamedTuple):
    """What one step trains on: the labeled images, and then those of each of `Method.streams`.

    Attributes:
        rows: The numbers of the images.
        places: Their rows in the pool, if those are not `rows`.
        columns: Their entries in the pool's columns.
        step: The number of steps that this round or stage has taken.
        steps: The number that it will take in all.
    """

    rows: Int[AnyArray, " B"]
    targets: Float[AnyArray, "B *F C"]
    class_weights: Float[AnyArray, "*F C"]
    learning_rate: Float[AnyArray, ""]
    pool_indices: Int[AnyArray, " B"] | None = None
    columns: Mapping[str, AnyArray] | None = None
    step: Float[AnyArray, ""] = 0.0
    steps: Float[AnyArray, ""] = 1.0


class StepMetrics(NamedTuple):
    """Each member's means over one batch."""

    loss: Float[AnyArray, " K"]
    method_loss: Float[AnyArray, " K"]
    distillation_loss: Float[AnyArray, " K"]
    accuracy: Float[AnyArray, " K"]
    unlabeled_loss: Float[AnyArray, " K"]
    accepted: Float[AnyArray, " K"]


type Step = Callable[[TrainState, Images, Lesson, PRNGKeyArray], tuple[TrainState, StepMetrics]]


def make_step(
    model: nn.Module,
    method: Method,
    views: Views,
    *,
    execution: str,
    mesh: Mesh | None = None,
    task: SingleLabelTask = _ONE_CLASS,
    stage: int = 0,
    backend: str = "auto",
    rate_factors: Mapping[str, float] = MappingProxyType({}),
) -> Step:
    """Builds `step(state, images, lesson, key)`, to be compiled with `sslkd.jit`.

    Every member sees its own views of the images at `lesson.rows`, and takes one Adam step on
    the method's loss plus λ times its distillation loss (Eq. 1). Members that share a frozen
    trunk share their views, unless the method edits images. `rate_factors` multiply the learning
    rate in the model's top-level modules of those names. `backend` is that of the method's
    auxiliary networks; the model has its own.
    """

    def step(
        state: TrainState, images: Images, lesson: Lesson, key: PRNGKeyArray
    ) -> tuple[TrainState, StepMetrics]:
        streams = _streams(method, len(lesson.rows))

        def draw(k: Int[Array, ""], source: tuple[list[Images], PRNGKeyArray]) -> tuple[Array, ...]:
            stored, key = source
            keys = jax.random.split(_keys(key, k)[0], (len(stored), len(lesson.rows)))
            return tuple(
                getattr(views, view.kind)(x, keys[i, : len(x.sizes)])
                for i, (view, x) in enumerate(zip(method.views, stored, strict=True))
            )

        stored = [
            images.take(shard_batch(lesson.rows[streams[x.stream]], mesh)) for x in method.views
        ]
        if method.requires_pixels:
            get_member_inputs, source, trunk = draw, (stored, key), state.trunk
        else:
            (get_member_inputs, source), trunk = (
                apply_shared_trunk(model, state.trunk, draw, (stored, key)),
                {},
            )

        def member(
            k: Int[Array, ""], own: tuple, shared: tuple
        ) -> tuple[LossOutput, ByNetwork, dict]:
            (params, states, memory), (source, trunk, lesson, key) = own, shared
            net = MemberSpec(model, method, views, task, backend).bind(
                params, states, memory, _keys(key, k)[1], trunk
            )
            rows = {name: _rows(lesson, part) for name, part in streams.items()}
            clock = stage, lesson.step, lesson.steps, jax.random.fold_in(key, _ALL_MEMBERS)
            out = method.loss(
                net, Batch(get_member_inputs(k, source), rows, lesson.class_weights, *clock)
            )
            return jax.tree.map(jnp.asarray, out), get_model_states(net), net.memory

        def total_loss(params: ByNetwork, states: ByNetwork) -> tuple[Float[Array, ""], tuple]:
            own, shared = (params, states, state.memory), (source, trunk, lesson, key)
            out, *kept = map_members(member, own, shared, execution=execution, mesh=mesh)
            distillation = _member_means(losses.distillation(out.logits, method.temperature))
            loss = out.loss + method.distillation_weight * distillation
            accuracy = _accuracy(out.logits, lesson.targets[streams["labeled"]])
            metrics = StepMetrics(loss, out.loss, distillation, accuracy, *out[2:])
            # No gradient crosses between members, so the sum gives each the gradient of its own.
            return loss.sum(), (metrics, *kept)

        def rate(network: str, module: str) -> Float[Array, ""]:
            is_model = network in (MAIN, *method.peers)
            return lesson.learning_rate * (rate_factors.get(module, 1) if is_model else 1)

        grads, (metrics, states, memory) = jax.grad(total_loss, has_aux=True)(
            *state.get_variables_by_network()
        )
        return state.apply_gradients(grads, states, rate)._replace(memory=memory), metrics

    return step


def _streams(method: Method, total: int) -> dict[str, slice]:
    """Where the images of each stream lie among a lesson's."""
    ratios = {"labeled": 1} | {name: stream.ratio for name, stream in method.streams.items()}
    batch, parts, start = total // sum(ratios.values()), {}, 0
    for name, ratio in ratios.items():
        parts[name] = slice(start, start := start + ratio * batch)
    return parts | {"all": slice(parts.get("unlabeled", parts["labeled"]).stop)}


def _rows(lesson: Lesson, part: slice) -> StreamBatch:
    pool_indices = lesson.rows if lesson.pool_indices is None else lesson.pool_indices
    return jax.tree.map(
        lambda x: x[part], StreamBatch(lesson.targets, pool_indices, dict(lesson.columns or {}))
    )


def _keys(key: PRNGKeyArray, member: Int[Array, ""]) -> PRNGKeyArray:
    """A member's two keys for a step: that of its views, and that of its networks."""
    return jax.random.split(jax.random.fold_in(key, member))


def _member_means(values: Float[Array, "K ..."]) -> Float[Array, " K"]:
    return values.reshape(len(values), -1).mean(1)


def _accuracy(
    logits: Float[Array, "K B *F C"], targets: Float[Array, "B *F C"]
) -> Float[Array, " K"]:
    """The share of right answers, of those that have a target."""
    counted = targets.any(-1)
    right = (logits.argmax(-1) == targets.argmax(-1)[None]) & counted[None]
    return _member_means(right) / counted.mean()


def make_multi_step(step: Step) -> Callable[..., tuple[TrainState, StepMetrics]]:
    """Runs `step` on several lessons in one call, which keeps the host out of the device's way."""

    def steps(
        state: TrainState,
        images: Images,
        lessons: Lesson,
        key: PRNGKeyArray,
        first: Int[Array, ""],
        count: Int[Array, ""],
    ) -> tuple[TrainState, StepMetrics]:
        """Takes the first `count` stacked `lessons`, numbering the steps from `first`."""

        def body(i: Int[Array, ""], carry: tuple[TrainState, StepMetrics]) -> tuple:
            lesson = jax.tree.map(lambda x: x[i], lessons)
            state, metrics = step(carry[0], images, lesson, jax.random.fold_in(key, first + i))
            return state, jax.tree.map(lambda log, x: log.at[i].set(x), carry[1], metrics)

        blank = jnp.zeros((len(lessons.rows), get_ensemble_size(state.params)))
        carry = state, StepMetrics(*[blank] * len(StepMetrics._fields))
        if len(lessons.rows) == 1:
            return body(jnp.int32(0), carry)
        return jax.lax.fori_loop(0, count, body, carry)

    return steps

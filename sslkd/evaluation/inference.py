"""The forward pass of a whole ensemble in prediction, as a pure function."""

from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sslkd import hardware
from sslkd.data.augment import Images, Views
from sslkd.ensemble import (
    Variables,
    apply_shared_trunk,
    map_members,
    shard_batch,
    split_model,
    split_variables,
)
from sslkd.models import get_features, get_logits
from sslkd.models.backbone import Backbone
from sslkd.terms import l2_normalize

MAX_UNROLLED_MEMBERS = 8
GPU_EXECUTION = "vmap"
GPU_PREDICTION_BATCH_FACTOR = 4


def choose_execution(name: str, members: int) -> str:
    """What `name` stands for with this many members on a device. See docs/performance.md."""
    if name != "auto":
        return name
    if hardware.is_cpu_backend():
        return "loop" if members <= MAX_UNROLLED_MEMBERS else "scan"
    return GPU_EXECUTION


def prediction_batch_size(train_batch_size: int, image_size: int) -> int:
    """Prediction keeps no activations, so it can take more images at once than training."""
    if hardware.is_cpu_backend():
        return int(np.clip((224 / image_size) ** 2, 1, 4)) * train_batch_size
    return GPU_PREDICTION_BATCH_FACTOR * train_batch_size


def make_forward(
    model: nn.Module,
    views: Views,
    *,
    execution: str,
    mesh: Mesh | None = None,
    exact: bool = False,
    features: bool = False,
) -> Callable[..., Float[Array, "K B C"]]:
    """Builds `forward(variables, images, index, keys=None)`, which gives every member's logits.

    Without `keys` the members see the central crop of the images at `index`. With one key an
    image, each member sees a weak view of its own. If `exact`, all is computed in float32, as in
    an export: bfloat16 moves some probabilities by several hundredths. With `features`, those
    follow the logits along the last axis, scaled to length 1.
    """
    model = model.clone(dtype=jnp.float32) if exact and isinstance(model, Backbone) else model
    _, branch = split_model(model)

    @jax.default_matmul_precision("highest" if exact else None)
    def forward(
        variables: Variables,
        images: Images,
        index: Int[Array, " B"],
        keys: PRNGKeyArray | None = None,
    ) -> Float[Array, "K B C"]:
        def view(k: Int[Array, ""], source: Any) -> Float[Array, "B S S 3"]:
            if keys is None:
                return source
            return views.augment_center_crop(
                source[0], jax.vmap(jax.random.fold_in, (0, None))(source[1], k)
            )

        def member(k: Int[Array, ""], own: Variables, shared: Any) -> Float[Array, "B C"]:
            output = branch.apply(own, get_member_inputs(k, shared), train=False)
            logits = get_logits(output)
            return jnp.hstack([logits, l2_normalize(get_features(output))]) if features else logits

        (trunk, stacked), batch = split_variables(variables), images.take(shard_batch(index, mesh))
        source = views.center_crop(batch) if keys is None else (batch, keys)
        get_member_inputs, shared = apply_shared_trunk(model, trunk, view, source)
        return map_members(member, stacked, shared, execution=execution, mesh=mesh)

    return forward


def prefetch_to_host(results: Iterable[Array]) -> Iterable[np.ndarray]:
    """Fetches each result after the next has been dispatched: never idle, and never far ahead."""
    waiting = None
    for result in results:
        if waiting is not None:
            yield np.asarray(waiting)
        waiting = result
    if waiting is not None:
        yield np.asarray(waiting)

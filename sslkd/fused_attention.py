"""Enables cuDNN's attention kernel, once it has matched the reference on the run's devices."""

import functools
import warnings
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from sslkd.ensemble import BATCH, MEMBERS, map_members
from sslkd.models.backbone import Backbone
from sslkd.models.ops import reference
from sslkd.models.ops.gpu.attention import cudnn_attention

MAX_RELATIVE_ERROR = 0.02


def enable_fused_attention(
    model: nn.Module, image_size: int, execution: str = "vmap", mesh: Mesh | None = None
) -> nn.Module:
    """Returns `model` with fused attention if the devices compute it correctly, else without.

    The kernel requires the `gpu` backend, bfloat16, a GPU and an unsharded batch. If it then fails
    to compile, or its results differ from the reference, this warns and disables it.
    """
    if not isinstance(model, Backbone) or not (shape := model.get_attention_shape(image_size)):
        return model
    model = model.clone(fused_attention=False)
    if (model.backend, model.dtype, jax.default_backend()) != ("gpu", jnp.bfloat16, "gpu"):
        return model
    if mesh is not None and mesh.shape[BATCH] > 1:
        return model  # cuDNN's batching rule merges the member axis with the sharded batch axis.
    if reason := find_attention_error(cudnn_attention, shape, execution, mesh):
        warnings.warn(f"Fused attention is disabled: {reason}", stacklevel=2)
        return model
    return model.clone(fused_attention=True)


@functools.cache
def find_attention_error(
    attention: Callable, shape: tuple[int, int, int], execution: str, mesh: Mesh | None
) -> str | None:
    """Returns why `attention` cannot replace the reference, or None if it can.

    It runs in bfloat16 and is mapped over members as in a run, with and without gradients.

    Args:
        attention: A function of queries, keys and values.
        shape: The token count, the head count and the head size.
        execution: See `map_members`.
        mesh: Likewise.
    """
    member_count, batch_size = 2 * (mesh.shape[MEMBERS] if mesh else 1), 4

    def differentiate(function: Callable, inputs: Float[Array, "K B 4 T H D"]) -> list[Array]:
        def apply_member(index: Array, qkv: Float[Array, "B 3 T H D"], shared: None) -> Array:
            return function(*jnp.unstack(qkv, axis=1))

        def apply(qkv: Float[Array, "K B 3 T H D"]) -> Array:
            return map_members(apply_member, qkv, None, execution=execution, mesh=mesh)

        output, pull_back = jax.vjp(apply, inputs[:, :, :3])
        return [
            apply(inputs[:, :, :3]),
            output,
            *jnp.unstack(pull_back(inputs[:, :, 3])[0], axis=2),
        ]

    def compute_max_error() -> Float[Array, ""]:
        inputs = jax.random.normal(jax.random.key(0), (member_count, batch_size, 4, *shape))
        inputs = inputs.astype(jnp.bfloat16)
        actual = differentiate(attention, inputs)
        expected = differentiate(reference.dot_product_attention, inputs.astype(jnp.float32))
        norm = jnp.linalg.vector_norm
        return jnp.stack(
            [norm(a - b) / norm(b) for a, b in zip(actual, expected, strict=True)]
        ).max()

    try:
        error = float(jax.jit(compute_max_error)())
    except (RuntimeError, TypeError, ValueError) as failure:
        return f"{type(failure).__name__}: {str(failure).partition('\n')[0]}"
    if not error < MAX_RELATIVE_ERROR:
        return f"its relative error is {error:.2g}, which exceeds {MAX_RELATIVE_ERROR}."
    return None

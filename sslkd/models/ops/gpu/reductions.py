"""Sums over all pixels, in a form that XLA fuses into the kernel that produces their input."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from sslkd.models.ops.reference import ChannelVector, promote_to_float32

_MAX_ROWS_PER_BLOCK = 512
_SHARD_COUNT_MULTIPLE = (
    96  # No block spans two batch shards, for any shard count that divides this.
)


def sum_per_channel(*arrays: Float[Array, "... D"]) -> list[ChannelVector]:
    """Sums each array over all axes but the last, in at least float32 and in two kernels in all.

    XLA splits a long reduction itself, but pads its input if the length is inconvenient, which
    prevents fusion, and finishes each sum in a kernel of its own.
    """
    row_count = math.prod(arrays[0].shape[:-1])
    shard_rows = row_count // math.gcd(row_count, _SHARD_COUNT_MULTIPLE)
    block_size = max(n for n in range(1, _MAX_ROWS_PER_BLOCK + 1) if shard_rows % n == 0)
    blocks = [promote_to_float32(x).reshape(-1, block_size, x.shape[-1]) for x in arrays]
    return sum_jointly(optimization_barrier(sum_jointly(blocks, 1)), 0)


def sum_jointly(arrays: list[Array], axis: int) -> list[Array]:
    """Sums arrays of one shape along `axis`, as one reduction and therefore one kernel."""
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return jax.lax.reduce(arrays, zeros, lambda a, b: jax.tree.map(jnp.add, a, b), (axis,))


@jax.custom_vjp
def add_bias(x: Float[Array, "... D"], bias: ChannelVector) -> Float[Array, "... D"]:
    """`x + bias` in the dtype of `x`. The gradient of `bias` is summed in float32."""
    return x + jnp.broadcast_to(bias.astype(x.dtype), x.shape)


add_bias.defvjp(lambda x, bias: (add_bias(x, bias), None), lambda _, dy: (dy, *sum_per_channel(dy)))

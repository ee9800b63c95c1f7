"""Matrix products and sums, in the layouts that XLA multiplies fast."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Float, Shaped

from sslkd import hardware
from sslkd.models.ops import reference
from sslkd.models.ops.reference import ChannelVector, promote_to_float32

_BLOCK_ROWS = 2048
_MIN_BLOCK_COUNT = 8


@functools.cache
def has_onednn(dtype: np.dtype) -> bool:
    """Whether this XLA dispatches bfloat16 convolutions to oneDNN, as it does on x86.

    They then need no patches, and products are fast only if they round their result to bfloat16.
    """
    if dtype != jnp.bfloat16:
        return False
    x = jax.ShapeDtypeStruct((3, 3, 3, 3), dtype)
    probe = hardware.jit(reference.conv, static_argnums=2)
    return "__onednn$convolution" in (probe.lower(x, x, 1).compile().as_text() or "")


def force_row_major(a: Float[Array, "*B M I"]) -> Float[Array, "*B M I"]:
    """Stores `a` in row-major layout. The extra axis keeps XLA from choosing another layout."""
    return optimization_barrier(a[None])[0]


def matmul(a: Float[Array, "*B M I"], b: Float[Array, "*B I D"]) -> Float[Array, "*B M D"]:
    """`a @ b` with `b` in the dtype of `a`, summed in float32."""
    b = b if b.dtype == a.dtype else force_row_major(b.astype(a.dtype))
    if has_onednn(a.dtype):
        return promote_to_float32(optimization_barrier(a @ b))
    return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def matmul_transposed(a: Float[Array, "M I"], b: Float[Array, "M D"]) -> Float[Array, "I D"]:
    """`a.T @ b`. Without oneDNN one side is transposed in memory, or XLA would use float32."""
    if has_onednn(a.dtype):
        return _matmul_transposed_in_blocks(a, b)
    narrow, wide = sorted((a.shape[1], b.shape[1]))
    # Copying the narrow side is cheaper, unless it has too few rows to use all cores, or
    # the result, which must then be transposed, is nearly as large as the wide side.
    if len(a) > 2 * narrow and a.shape[1] != (narrow if narrow > 64 else wide):
        return optimization_barrier(matmul_transposed(b, a)).T
    return matmul(force_row_major(optimization_barrier(a).T), b)


def _matmul_transposed_in_blocks(
    a: Float[Array, "M I"], b: Float[Array, "M D"]
) -> Float[Array, "I D"]:
    """A product repacks its operands into new memory, so long operands are split into blocks."""
    block_count = math.gcd(len(a), 1 << (len(a) // _BLOCK_ROWS).bit_length())
    if block_count < _MIN_BLOCK_COUNT:
        return matmul(a.T, b)
    a, b = (x.reshape(block_count, -1, x.shape[1]) for x in (a, b))
    partial_sums = optimization_barrier(a.mT @ b).reshape(block_count, -1)
    return sum_per_channel(partial_sums).reshape(a.shape[2], -1)


def sum_per_channel(*factors: Shaped[Array, "... D"]) -> ChannelVector:
    """Sums the product of `factors` over all axes but the last, in at least float32."""
    # XLA fuses the conversion into the sum only if the operand has no other consumer.
    rows = [optimization_barrier(optimization_barrier(x).reshape(-1, x.shape[-1])) for x in factors]
    return functools.reduce(jnp.multiply, map(promote_to_float32, rows)).sum(0)

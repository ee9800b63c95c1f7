"""A 1x1 convolution and its batch normalization as one matrix product.

The mean and the variance of `z = x @ W` follow from the second moments of `x`, so they are known
before the product. The normalization then becomes part of `W`, and `z` is never stored. With
constant channels appended to `x`, one Gram matrix holds all its moments, and one weight gradient
also holds the gradient of the bias.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from sslkd.models.ops.gpu.convolution import ALIGNMENT, Rows, activate, append_bias, append_ones
from sslkd.models.ops.reference import BATCH_NORM_EPSILON, ChannelVector, Matrix

type Output = tuple[Rows, ChannelVector, ChannelVector]


class _Residuals(NamedTuple):
    """What the backward pass reads. `rows` has the constant channels, and `folded` has no bias."""

    rows: Rows
    matrix: Matrix
    folded: Matrix
    gram: Float[Array, "I+8 I+8"]
    mean_xz: Float[Array, "I+8 D"]
    inverse_std: ChannelVector
    gain: ChannelVector
    y: Rows
    shortcut: Rows | None


def _forward(
    rows: Rows,
    matrix: Matrix,
    scale: ChannelVector,
    bias: ChannelVector,
    shortcut: Rows | None,
    relu: bool,
) -> tuple[Output, _Residuals]:
    rows = optimization_barrier(append_ones(rows))
    gram = jnp.einsum("ni,nj->ij", rows, rows, preferred_element_type=matrix.dtype)
    # The variance is a difference of large terms, for which TF32 would be too coarse.
    mean_xz = jnp.dot(gram[:, :-ALIGNMENT] / len(rows), matrix, precision="highest")
    mean = mean_xz[-1]
    variance = jnp.maximum((matrix * mean_xz[:-ALIGNMENT]).sum(0) - mean**2, 0)
    inverse_std = jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    gain = scale * inverse_std
    folded = (matrix * gain).astype(rows.dtype)
    folded, with_bias = optimization_barrier((folded, append_bias(folded, bias - mean * gain)))
    y = optimization_barrier(activate(rows @ with_bias, shortcut, relu))
    residuals = _Residuals(rows, matrix, folded, gram, mean_xz, inverse_std, gain, y, shortcut)
    return (y, mean, variance), residuals


def _backward(relu: bool, residuals: _Residuals, cotangents: Output) -> tuple:
    """The gradient of `z` is `gain * (dy + z * z_weight + offset)`, and is never stored either."""
    rows, matrix, folded, gram, mean_xz, inverse_std, gain, y, shortcut = residuals
    dy, mean, row_count = cotangents[0], mean_xz[-1], len(rows)
    dy = optimization_barrier(jnp.where(optimization_barrier(y) > 0, dy, 0) if relu else dy)
    products = jnp.einsum("ni,nj->ij", rows, dy, preferred_element_type=matrix.dtype)
    dbias = products[-1]
    dscale = ((matrix * products[:-ALIGNMENT]).sum(0) - mean * dbias) * inverse_std
    z_weight = -inverse_std * dscale / row_count
    offset = -dbias / row_count - mean * z_weight
    dmatrix = gain * (products + row_count * z_weight * mean_xz + gram[:, -1:] * offset)
    # The correction is below the resolution of `dx` in bfloat16. It is unbiased only if it
    # is stored first, and then added to the unrounded product.
    mixing = append_bias((matrix * z_weight).astype(rows.dtype), offset) @ folded.T
    dx = optimization_barrier(dy @ folded.T + optimization_barrier(rows @ mixing))
    return dx, dmatrix[:-ALIGNMENT], dscale, dbias, None if shortcut is None else dy


@functools.partial(jax.custom_vjp, nondiff_argnames=("relu",))
def matmul_batch_norm(
    rows: Rows,
    matrix: Matrix,
    scale: ChannelVector,
    bias: ChannelVector,
    shortcut: Rows | None,
    relu: bool,
) -> Output:
    """`activate(batch_norm(rows @ matrix), shortcut, relu)`, and the batch's mean and variance."""
    return _forward(rows, matrix, scale, bias, shortcut, relu)[0]


matmul_batch_norm.defvjp(_forward, _backward)

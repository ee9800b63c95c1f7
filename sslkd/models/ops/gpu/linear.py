"""Linear layers, with the layer normalization before them and the layer scale after them.

The per-channel factors are folded into the matrix, so their gradients come from the weight gradient
and need no pass over the activations.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from sslkd.models.ops import reference
from sslkd.models.ops.gpu.convolution import to_rows
from sslkd.models.ops.gpu.reductions import add_bias, sum_jointly
from sslkd.models.ops.reference import (
    LAYER_NORM_EPSILON,
    ChannelVector,
    FeatureMap,
    Matrix,
    promote_to_float32,
)


def dense(x: FeatureMap, kernel: Matrix, bias: ChannelVector) -> FeatureMap:
    """`reference.dense`."""
    return add_bias(to_rows(x) @ kernel.astype(x.dtype), bias).reshape(*x.shape[:-1], -1)


def dense_residual(
    x: FeatureMap, kernel: Matrix, bias: ChannelVector, gamma: ChannelVector, residual: FeatureMap
) -> FeatureMap:
    """`composite.dense_residual`."""
    return _add_residual(residual, dense(x, kernel * gamma, bias * gamma))


@jax.custom_vjp
def _add_residual(residual: FeatureMap, branch: FeatureMap) -> FeatureMap:
    """The sum is float32, and its gradient is stored in the dtype of `branch`."""
    return residual + promote_to_float32(branch)


def _add_residual_forward(residual: FeatureMap, branch: FeatureMap) -> tuple[FeatureMap, tuple]:
    # Without the barrier, XLA would recompute `residual` from the earlier branches.
    y = _add_residual(optimization_barrier(residual), branch)
    return y, (residual[..., :0], branch[..., :0])


def _add_residual_backward(empty_inputs: tuple, dy: FeatureMap) -> tuple[FeatureMap, FeatureMap]:
    empty_residual, empty_branch = empty_inputs
    dy = optimization_barrier(dy.astype(empty_branch.dtype))
    return dy.astype(empty_residual.dtype), dy


_add_residual.defvjp(_add_residual_forward, _add_residual_backward)


def layer_norm(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, dtype: jnp.dtype
) -> FeatureMap:
    """`reference.layer_norm`."""
    return (_standardize(x, dtype) * scale + bias).astype(dtype)


def layer_norm_dense(
    x: FeatureMap,
    norm_scale: ChannelVector,
    norm_bias: ChannelVector,
    kernel: Matrix,
    bias: ChannelVector,
    dtype: jnp.dtype,
) -> FeatureMap:
    """`composite.layer_norm_dense`."""
    bias += (norm_bias[:, None] * kernel).sum(0)
    y = dense(_standardize(to_rows(x), dtype), norm_scale[:, None] * kernel, bias)
    return y.reshape(*x.shape[:-1], -1)


def _standardize_forward(x: FeatureMap, dtype: jnp.dtype) -> tuple[FeatureMap, tuple]:
    promoted = promote_to_float32(x)
    totals = sum_jointly([promoted, promoted**2], x.ndim - 1)
    mean, mean_square = (total[..., None] / x.shape[-1] for total in totals)
    inverse_std = jax.lax.rsqrt(jnp.maximum(mean_square - mean**2, 0) + LAYER_NORM_EPSILON)
    y = optimization_barrier(((promoted - mean) * inverse_std).astype(dtype))
    return y, (y, inverse_std, x[..., :0])


def _standardize_backward(dtype: jnp.dtype, residuals: tuple, dy: FeatureMap) -> tuple[FeatureMap]:
    y, inverse_std, empty_input = residuals
    y, dy = promote_to_float32(y), promote_to_float32(dy)
    dx = inverse_std * (dy - dy.mean(-1, keepdims=True) - y * (dy * y).mean(-1, keepdims=True))
    return (dx.astype(empty_input.dtype),)


@functools.partial(jax.custom_vjp, nondiff_argnames=("dtype",))
def _standardize(x: FeatureMap, dtype: jnp.dtype) -> FeatureMap:
    """Layer normalization without scale and bias. Its gradient reads the output instead of `x`."""
    # Without a gradient there are no statistics to store, and this form is a single kernel.
    ones = jnp.ones(x.shape[-1], promote_to_float32(x).dtype)
    return reference.layer_norm(x, ones, -0.0 * ones, dtype)


_standardize.defvjp(_standardize_forward, _standardize_backward)


@jax.custom_vjp
def gelu(x: FeatureMap) -> FeatureMap:
    """`reference.gelu`. The gradient recomputes `erf` instead of storing it."""
    return reference.gelu(x)


def _gelu_backward(x: FeatureMap, dy: FeatureMap) -> tuple[FeatureMap]:
    x = promote_to_float32(x)
    derivative = (1 + jax.lax.erf(x * 0.5**0.5)) / 2 + x * jnp.exp(-x * x / 2) * math.tau**-0.5
    return ((dy * derivative).astype(dy.dtype),)


gelu.defvjp(lambda x: (gelu(x), x), _gelu_backward)

"""Batch and layer normalization."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from sslkd.models.ops import reference
from sslkd.models.ops.cpu.convolution import conv, conv_bias, convolve_to_float32
from sslkd.models.ops.cpu.matmul import (
    has_onednn,
    matmul_transposed,
    sum_per_channel,
)
from sslkd.models.ops.reference import (
    BATCH_NORM_EPSILON,
    BatchNormOutput,
    ChannelVector,
    FeatureMap,
    Kernel,
    promote_to_float32,
)


@jax.custom_vjp
def batch_norm(x: FeatureMap, scale: ChannelVector, bias: ChannelVector) -> BatchNormOutput:
    """`reference.batch_norm`."""
    x, count = optimization_barrier(x), x[..., 0].size
    mean = sum_per_channel(x) / count
    variance = jnp.maximum(sum_per_channel(x, optimization_barrier(x)) / count - mean**2, 0)
    gain = scale * jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    gain, offset = optimization_barrier((gain, bias - mean * gain))
    return x * gain + offset, mean, variance


def _batch_norm_forward(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector
) -> tuple[tuple, tuple]:
    x = optimization_barrier(x)
    y, mean, variance = batch_norm(x, scale, bias)
    return (y, mean, variance), (x, scale, mean, jax.lax.rsqrt(variance + BATCH_NORM_EPSILON))


def _batch_norm_backward(
    residuals: tuple, cotangents: tuple
) -> tuple[FeatureMap, ChannelVector, ChannelVector]:
    x, scale, mean, inverse_std = residuals
    dy, count = optimization_barrier(cotangents[0].astype(x.dtype)), x[..., 0].size
    dbias = sum_per_channel(dy)
    dscale = (sum_per_channel(optimization_barrier(dy), x) - mean * dbias) * inverse_std
    gain = scale * inverse_std
    x_weight = -gain * inverse_std * dscale / count
    gain, x_weight, offset = optimization_barrier(
        (gain, x_weight, -gain * dbias / count - x_weight * mean)
    )
    return (dy * gain + x * x_weight + offset).astype(x.dtype), dscale, dbias


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


@jax.custom_vjp
def compute_moments(x: FeatureMap) -> tuple[ChannelVector, Float[Array, "D D"]]:
    """Returns the mean and the covariance of the channels."""
    rows = optimization_barrier(x).reshape(-1, x.shape[-1])
    mean = sum_per_channel(rows) / len(rows)
    return mean, matmul_transposed(rows, rows) / len(rows) - jnp.outer(mean, mean)


def _moments_forward(x: FeatureMap) -> tuple[tuple, tuple]:
    mean, covariance = compute_moments(x)
    return (mean, covariance), (x, mean)


def _moments_backward(
    residuals: tuple[FeatureMap, ChannelVector], cotangents: tuple
) -> tuple[FeatureMap]:
    (x, mean), (dmean, dcovariance) = residuals, cotangents
    count = x[..., 0].size
    mixing = ((dcovariance + dcovariance.T) / count).astype(x.dtype)
    offset = optimization_barrier(dmean / count - mean @ promote_to_float32(mixing))
    return ((convolve_to_float32(x, mixing[None, None], 1) + offset).astype(x.dtype),)


compute_moments.defvjp(_moments_forward, _moments_backward)


def conv_batch_norm(
    x: FeatureMap, kernel: Kernel, scale: ChannelVector, bias: ChannelVector, stride: int
) -> BatchNormOutput:
    """`batch_norm` after `conv`.

    The statistics of a 1x1 convolution's output follow from those of its input. Where the output
    is much wider, the normalization is folded into the kernel, and the unnormalized output is
    never stored.
    """
    size, _, input_count, output_count = kernel.shape
    is_widening = size == stride == 1 and 4 * input_count <= output_count <= x[..., 0].size // 4
    if not is_widening or has_onednn(x.dtype):  # A covariance requires products in float32.
        return batch_norm(conv(x, kernel, stride), scale, bias)
    matrix, (input_mean, covariance) = kernel[0, 0], compute_moments(x)
    mean = input_mean @ matrix
    variance = jnp.maximum((matrix * (covariance @ matrix)).sum(0), 0)
    gain = scale * jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    return conv_bias(x, kernel * gain, bias - mean * gain, 1), mean, variance


def layer_norm(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, dtype: np.dtype
) -> FeatureMap:
    """`reference.layer_norm` on a matrix. XLA sums the rows of a matrix three times as fast."""
    rows = optimization_barrier(x).reshape(-1, x.shape[-1])
    y = reference.layer_norm(optimization_barrier(rows), scale, bias, dtype)
    return optimization_barrier(y).reshape(x.shape)

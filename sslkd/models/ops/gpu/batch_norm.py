"""Batch normalization in training mode, fused with the shortcut and the ReLU that follow it."""

import functools

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from sslkd.models.ops.gpu.convolution import activate, conv, to_rows
from sslkd.models.ops.gpu.folded_batch_norm import matmul_batch_norm
from sslkd.models.ops.gpu.reductions import sum_per_channel
from sslkd.models.ops.reference import (
    BATCH_NORM_EPSILON,
    BatchNormOutput,
    ChannelVector,
    FeatureMap,
    Kernel,
    promote_to_float32,
)


def batch_norm_relu(x: FeatureMap, scale: ChannelVector, bias: ChannelVector) -> BatchNormOutput:
    """`composite.batch_norm_relu`."""
    return _batch_norm(x, scale, bias, None, True)


def conv_batch_norm_activation(
    x: FeatureMap,
    kernel: Kernel,
    scale: ChannelVector,
    bias: ChannelVector,
    shortcut: FeatureMap | None,
    stride: int,
    relu: bool,
) -> BatchNormOutput:
    """`composite.conv_batch_norm_activation`.

    Folding trades passes over the output for passes over the input and the kernel. It is used if
    both of those are much smaller than the output.
    """
    size, _, input_count, output_count = kernel.shape
    sampled = x[:, ::stride, ::stride]
    if size > 1 or not 2 * input_count <= output_count <= sampled[..., 0].size // 4:
        return _batch_norm(conv(x, kernel, stride), scale, bias, shortcut, relu)
    rows, shortcut = to_rows(sampled), None if shortcut is None else to_rows(shortcut)
    y, mean, variance = matmul_batch_norm(rows, kernel[0, 0], scale, bias, shortcut, relu)
    return y.reshape(*sampled.shape[:3], -1), mean, variance


def _batch_norm_forward(
    x: FeatureMap,
    scale: ChannelVector,
    bias: ChannelVector,
    shortcut: FeatureMap | None,
    relu: bool,
) -> tuple[BatchNormOutput, tuple]:
    promoted, pixel_count = promote_to_float32(x), x[..., 0].size
    mean, mean_square = (total / pixel_count for total in sum_per_channel(promoted, promoted**2))
    variance = jnp.maximum(mean_square - mean**2, 0)
    inverse_std = jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    gain = scale * inverse_std
    offset = bias - mean * gain
    y = activate(promoted * gain + offset, shortcut, relu).astype(x.dtype)
    return (y, mean, variance), (
        x,
        gain,
        offset,
        mean,
        inverse_std,
        None if shortcut is None else y,
    )


def _batch_norm_backward(relu: bool, residuals: tuple, cotangents: BatchNormOutput) -> tuple:
    """Makes two passes over `x` and `dy`: one for the sums, and one for `dx`."""
    (x, gain, offset, mean, inverse_std, y), dy = residuals, cotangents[0]
    has_shortcut, pixel_count = y is not None, x[..., 0].size
    if relu and has_shortcut:
        dy = jnp.where(optimization_barrier(y) > 0, dy, 0)

    def center_and_mask(x: FeatureMap, dy: FeatureMap) -> tuple[FeatureMap, FeatureMap]:
        x, dy = promote_to_float32(x), promote_to_float32(dy)
        if relu and not has_shortcut:  # Each pass recomputes the mask, which is never stored.
            dy = jnp.where(x * gain + offset > 0, dy, 0)
        return x - mean, dy

    centered, masked = center_and_mask(x := optimization_barrier(x), dy)
    dbias, dgain = sum_per_channel(masked, masked * centered)
    dy = optimization_barrier(dy) if has_shortcut else dy
    centered, masked = center_and_mask(optimization_barrier(x), dy)
    dx = gain * (masked - dbias / pixel_count - centered * (dgain * inverse_std**2 / pixel_count))
    return dx.astype(x.dtype), dgain * inverse_std, dbias, dy if has_shortcut else None


@functools.partial(jax.custom_vjp, nondiff_argnames=("relu",))
def _batch_norm(
    x: FeatureMap,
    scale: ChannelVector,
    bias: ChannelVector,
    shortcut: FeatureMap | None,
    relu: bool,
) -> BatchNormOutput:
    return _batch_norm_forward(x, scale, bias, shortcut, relu)[0]


_batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)

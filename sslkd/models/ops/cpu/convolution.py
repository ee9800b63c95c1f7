"""Dense convolutions, each by the algorithm that is fastest for its shape and dtype."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from sslkd.models.ops import reference
from sslkd.models.ops.cpu.im2col import col2im, im2col
from sslkd.models.ops.cpu.matmul import (
    force_row_major,
    has_onednn,
    matmul,
    matmul_transposed,
    sum_per_channel,
)
from sslkd.models.ops.cpu.small_maps import compute_kernel_gradient_by_taps, conv_by_taps
from sslkd.models.ops.cpu.winograd import (
    compute_kernel_gradient_winograd,
    conv_winograd,
    count_tiles,
)
from sslkd.models.ops.reference import (
    ChannelVector,
    FeatureMap,
    Kernel,
    Matrix,
    promote_to_float32,
)

# Crossover points, measured in float32 on an AMD EPYC with AVX2.
_MAX_FLOAT32_XLA_OUTPUTS = 64
_MAX_SMALL_MAP_PIXELS = 14 * 14
_MIN_SMALL_MAP_CHANNELS = 256
_MIN_WINOGRAD_CHANNELS = 64
_MIN_WINOGRAD_TILES = 32


def _prefers_xla_kernel(x: FeatureMap, kernel: Kernel) -> bool:
    """Whether XLA's convolution is fastest. It never is if the kernel is larger than the map."""
    size, _, _, output_count = kernel.shape
    # With few outputs, copying the patches takes a large part of the time of im2col.
    is_narrow = x.dtype == jnp.float32 and size > 1 and output_count <= _MAX_FLOAT32_XLA_OUTPUTS
    return min(x.shape[1:3]) >= size and (is_narrow or has_onednn(x.dtype))


def _prefers_winograd(x: FeatureMap, kernel: Kernel, stride: int) -> bool:
    """Whether the saved multiplications outweigh the transforms of the map and of the kernel."""
    return (
        (len(kernel), stride) == (3, 1)
        and min(x.shape[1:3]) >= 4
        and math.prod(count_tiles(x)) >= _MIN_WINOGRAD_TILES
        and min(kernel.shape[2:]) >= _MIN_WINOGRAD_CHANNELS
        and x.dtype != jnp.bfloat16
    )


def _prefers_taps(x: FeatureMap, kernel: Kernel, stride: int) -> bool:
    """Whether the map is small, and the products per tap are still large enough to be efficient."""
    return (
        (len(kernel), stride) == (3, 1)
        and x.shape[1] * x.shape[2] <= _MAX_SMALL_MAP_PIXELS
        and min(kernel.shape[2:]) >= _MIN_SMALL_MAP_CHANNELS
        and x.dtype != jnp.bfloat16
    )


def convolve_to_float32(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    """A convolution with a result in at least float32, and without a custom derivative."""
    if _prefers_xla_kernel(x, kernel):
        x, kernel = optimization_barrier(x), optimization_barrier(kernel.astype(x.dtype))
        return promote_to_float32(optimization_barrier(reference.conv(x, kernel, stride)))
    if _prefers_winograd(x, kernel, stride):
        return conv_winograd(x, kernel)
    if _prefers_taps(x, kernel, stride):
        return conv_by_taps(x, kernel)
    y = matmul(im2col(x, len(kernel), stride), kernel.reshape(-1, kernel.shape[-1]))
    return y.reshape(*x[:, ::stride, ::stride].shape[:3], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def conv_bias(x: FeatureMap, kernel: Kernel, bias: ChannelVector, stride: int) -> FeatureMap:
    """`reference.conv_bias`. The backward pass stores only `x`, never its patches."""
    if _prefers_xla_kernel(x, kernel):
        # In exactly this form, oneDNN also fuses a following shortcut and ReLU.
        x, kernel, bias = optimization_barrier((x, kernel.astype(x.dtype), bias.astype(x.dtype)))
        return promote_to_float32(reference.conv(x, kernel, stride)) + promote_to_float32(bias)
    return convolve_to_float32(x, kernel, stride) + optimization_barrier(bias)


def _conv_bias_forward(
    x: FeatureMap, kernel: Kernel, bias: ChannelVector, stride: int
) -> tuple[FeatureMap, tuple[FeatureMap, Kernel]]:
    return convolve_to_float32(x, kernel, stride) + optimization_barrier(bias), (x, kernel)


def _conv_bias_backward(
    stride: int, residuals: tuple[FeatureMap, Kernel], dy: FeatureMap
) -> tuple[FeatureMap, Kernel, ChannelVector]:
    x, kernel = residuals
    size, _, input_count, output_count = kernel.shape
    dy = optimization_barrier(dy.astype(x.dtype))
    has_few_pixels = dy[..., 0].size < output_count  # Then dy is cheaper to transpose than kernel.
    if _prefers_winograd(x, kernel, stride):
        dx = conv_winograd(dy, _transpose_kernel(kernel))
        dkernel = compute_kernel_gradient_winograd(x, dy)
    elif _prefers_taps(x, kernel, stride):
        dx = conv_by_taps(dy, _transpose_kernel(kernel))
        dkernel = compute_kernel_gradient_by_taps(x, dy, size)
    elif stride == 1 and not has_few_pixels:  # Both gradients read the patches of dy.
        patches = im2col(dy, size, 1)
        if has_onednn(x.dtype) and _prefers_xla_kernel(dy, kernel):
            dx = convolve_to_float32(dy, _transpose_kernel(kernel), 1)
        else:
            dx = matmul(patches, _transpose_kernel(kernel).reshape(-1, input_count))
        dkernel = matmul_transposed(patches, optimization_barrier(x).reshape(-1, input_count))
        dkernel = _transpose_kernel(dkernel.reshape(size, size, output_count, input_count))
    else:
        rows, matrix = dy.reshape(-1, output_count), kernel.reshape(-1, output_count)
        if has_few_pixels:
            transposed = matmul(force_row_major(matrix.astype(x.dtype)), force_row_major(rows.T))
            dpatches = optimization_barrier(transposed).T
        else:
            dpatches = matmul(rows, matrix.T)
        dx = optimization_barrier(col2im(dpatches, x.shape, size, stride).astype(x.dtype))
        dkernel = matmul_transposed(im2col(x, size, stride), rows).reshape(kernel.shape)
    return dx.astype(x.dtype).reshape(x.shape), dkernel, sum_per_channel(dy)


conv_bias.defvjp(_conv_bias_forward, _conv_bias_backward)


def _transpose_kernel(kernel: Kernel) -> Kernel:
    """Returns the kernel of the transposed convolution."""
    return kernel[::-1, ::-1].swapaxes(2, 3)


def conv(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    """`reference.conv`."""
    # Adding -0.0 is the identity, so XLA removes it.
    return conv_bias(x, kernel, jnp.full_like(kernel[0, 0, 0], -0.0), stride).astype(x.dtype)


def dense(x: FeatureMap, kernel: Matrix, bias: ChannelVector) -> FeatureMap:
    """`reference.dense`, as a 1x1 convolution."""
    return conv_bias(x, kernel[None, None], bias, 1).astype(x.dtype)

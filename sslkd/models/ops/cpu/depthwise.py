"""The depthwise convolution as one elementwise loop over shifted copies of its input."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from sslkd.models.ops.cpu.matmul import force_row_major, sum_per_channel
from sslkd.models.ops.reference import ChannelVector, FeatureMap, Kernel, promote_to_float32


def depthwise_conv(
    x: FeatureMap, kernel: Kernel, bias: ChannelVector, dtype: jnp.dtype
) -> FeatureMap:
    """`reference.depthwise_conv` in the dtype of `x`: rounding it to `dtype` would save no time."""
    # On a small map, the outer taps read only padding.
    margin = max(len(kernel) // 2 + 1 - max(x.shape[1:3]), 0)
    inner = slice(margin, len(kernel) - margin)
    return _depthwise_conv(x, kernel[inner, inner], bias)


def _get_shifted_maps(x: FeatureMap, size: int) -> list[FeatureMap]:
    """Returns the input of each kernel tap, in row-major order."""
    (_, height, width, _), half = x.shape, size // 2
    x = promote_to_float32(optimization_barrier(x))
    padded = optimization_barrier(jnp.pad(x, ((0, 0), (half, half), (half, half), (0, 0))))
    offsets = itertools.product(range(size), repeat=2)
    return [padded[:, row : row + height, column : column + width] for row, column in offsets]


@jax.custom_vjp
def _depthwise_conv(x: FeatureMap, kernel: Kernel, bias: ChannelVector) -> FeatureMap:
    taps = optimization_barrier(kernel.reshape(-1, x.shape[-1]))
    products = map(jnp.multiply, _get_shifted_maps(x, len(kernel)), taps, strict=True)
    return optimization_barrier(functools.reduce(jnp.add, products, bias).astype(x.dtype))


def _backward(
    residuals: tuple[FeatureMap, Kernel], dy: FeatureMap
) -> tuple[FeatureMap, Kernel, ChannelVector]:
    (x, kernel), dy = residuals, optimization_barrier(dy)
    dx = _depthwise_conv(dy, kernel[::-1, ::-1], jnp.zeros_like(kernel[0, 0, 0]))
    return dx, _compute_kernel_gradient(x, dy, len(kernel)), sum_per_channel(dy)


def _compute_kernel_gradient(x: FeatureMap, dy: FeatureMap, size: int) -> Kernel:
    """For each kernel row, correlates all pairs of columns, and sums the central diagonals."""
    (batch, height, width, depth), half = x.shape, size // 2
    x = force_row_major(promote_to_float32(optimization_barrier(x)).transpose(3, 2, 1, 0))
    x = jnp.pad(x.reshape(depth, width, -1), ((0, 0), (0, 0), (half * batch, half * batch)))
    dy = force_row_major(promote_to_float32(dy).transpose(3, 1, 0, 2)).reshape(depth, -1, width)
    diagonals = np.stack([np.eye(width, k=half - i, dtype=x.dtype).ravel() for i in range(size)])
    x, rows = optimization_barrier(x), []
    for row in range(size):
        shifted = optimization_barrier(x[..., row * batch : (row + height) * batch])
        rows.append(diagonals @ optimization_barrier(shifted @ dy).reshape(depth, -1).T)
    return jnp.stack(rows)[:, :, None]


_depthwise_conv.defvjp(
    lambda x, kernel, bias: (_depthwise_conv(x, kernel, bias), (x, kernel)), _backward
)

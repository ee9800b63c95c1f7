"""Max pooling whose gradient is one elementwise kernel instead of a scatter."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, UInt8

from sslkd.models.ops.reference import FeatureMap, promote_to_float32

type Residuals = tuple[UInt8[Array, "B h w D"], FeatureMap]


def _max_pool_forward(x: FeatureMap) -> tuple[FeatureMap, Residuals]:
    """Also returns the index of each window's first maximum, from 0 to 8 in row-major order."""
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-jnp.inf)
    y, argmax_index = padded[:, :height:2, :width:2], jnp.uint8(0)
    for index in range(1, 9):
        row, column = divmod(index, 3)
        value = padded[:, row : row + height : 2, column : column + width : 2]
        y, argmax_index = jnp.maximum(y, value), jnp.where(value > y, index, argmax_index)
    y, argmax_index = optimization_barrier((y, argmax_index))
    return y, (argmax_index, x[..., :0])


def _max_pool_backward(residuals: Residuals, dy: FeatureMap) -> tuple[FeatureMap]:
    """Each 2x2 block of the input overlaps four windows, and reads their gradients."""
    (argmax_index, empty_input), (batch, height, width, depth) = residuals, dy.shape
    dx = jnp.zeros((), promote_to_float32(dy).dtype)
    for down, right in itertools.product(range(2), repeat=2):
        padding = (0, 0, 0), (-down, down, 0), (-right, right, 0), (0, 0, 0)
        window_index, window_dy = (
            jax.lax.pad(x, np.zeros((), x.dtype), padding)[:, :, None, :, None]
            for x in (argmax_index, dy)
        )
        row, column = np.ix_(np.arange(2) + 1 - 2 * down, np.arange(2) + 1 - 2 * right)
        pixel_index = np.where((row >= 0) & (column >= 0), 3 * row + column, 9).astype(np.uint8)
        dx += jnp.where(window_index == pixel_index[None, None, :, None, :, None], window_dy, 0)
    dx = dx.astype(dy.dtype).reshape(batch, 2 * height, 2 * width, depth)
    return (dx[:, : empty_input.shape[1], : empty_input.shape[2]],)


@jax.custom_vjp
def max_pool(x: FeatureMap) -> FeatureMap:
    """`reference.max_pool`."""
    return _max_pool_forward(x)[0]


max_pool.defvjp(_max_pool_forward, _max_pool_backward)

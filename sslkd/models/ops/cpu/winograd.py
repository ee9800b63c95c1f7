"""3x3 convolutions at stride 1 by Winograd's F(4x4, 3x3) algorithm (Lavin and Gray 2016).

A 4x4 output tile takes 36 multiplications per channel pair instead of 144. The transforms amplify
rounding errors, to about 2e-6 in float32, so this is unsuitable for bfloat16.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from sslkd.models.ops.cpu.im2col import gather
from sslkd.models.ops.reference import FeatureMap, Kernel

type Tiles = Float[Array, "36 tiles D"]

_TILE_SIZE = 4
# The one-dimensional transforms for the interpolation points 0, ±1, ±2 and infinity.
_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def count_tiles(x: FeatureMap) -> tuple[int, int, int]:
    """Returns the batch size, and the number of tiles along the height and along the width."""
    return len(x), math.ceil(x.shape[1] / _TILE_SIZE), math.ceil(x.shape[2] / _TILE_SIZE)


def conv_winograd(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """Returns `reference.conv(x, kernel, 1)`."""
    batch, row_count, column_count = count_tiles(x)
    matrices = _transform(_KERNEL_TRANSFORM, kernel.reshape(9, *kernel.shape[2:]).astype(x.dtype))
    y = _transform(_OUTPUT_TRANSFORM, _transform(_INPUT_TRANSFORM, _gather_tiles(x, 1)) @ matrices)
    y = y.reshape(_TILE_SIZE, _TILE_SIZE, batch, row_count, column_count, -1)
    y = y.transpose(2, 3, 0, 4, 1, 5).reshape(batch, row_count * _TILE_SIZE, -1, y.shape[-1])
    return optimization_barrier(y[:, : x.shape[1], : x.shape[2]])


def compute_kernel_gradient_winograd(x: FeatureMap, dy: FeatureMap) -> Kernel:
    """Returns the gradient of the kernel of `conv_winograd`, given that of its output."""
    inputs = _transform(_INPUT_TRANSFORM, _gather_tiles(x, 1))
    outputs = _transform(_OUTPUT_TRANSFORM.T, _gather_tiles(dy, 0))
    gradient = _transform(_KERNEL_TRANSFORM.T, inputs.mT @ outputs)
    return gradient.reshape(3, 3, *gradient.shape[1:])


def _gather_tiles(x: FeatureMap, margin: int) -> Float[Array, "pixels tiles D"]:
    """Returns each tile with `margin` pixels around it, and zeros outside the map."""
    size, pixels = _TILE_SIZE + 2 * margin, np.arange(math.prod(x.shape[:3])).reshape(x.shape[:3])
    padding = [(margin, margin + -length % _TILE_SIZE) for length in x.shape[1:3]]
    padded = np.pad(pixels, [(0, 0), *padding], constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    table = windows[:, ::_TILE_SIZE, ::_TILE_SIZE].reshape(-1, size * size).T
    rows = gather(optimization_barrier(x).reshape(1, -1, x.shape[-1]), table)
    return rows.reshape(size * size, -1, x.shape[-1])


def _transform(matrix: np.ndarray, x: Float[Array, "pixels M D"]) -> Float[Array, "outputs M D"]:
    """Applies `matrix` along both spatial axes, which are flattened into the first axis of `x`."""
    matrix_2d = jnp.asarray(np.kron(matrix, matrix), x.dtype)
    y = optimization_barrier(matrix_2d @ optimization_barrier(x).reshape(len(x), -1))
    return y.reshape(-1, *x.shape[1:])

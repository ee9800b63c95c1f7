"""The windows of a feature map as rows of a matrix, copied through tables of pixel indices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Float, Int, Shaped

from sslkd.models.ops.cpu.matmul import force_row_major
from sslkd.models.ops.reference import FeatureMap


def build_window_indices(
    height: int, width: int, size: int, stride: int
) -> Int[np.ndarray, "h w taps"]:
    """Returns the indices of the pixels in each window, with -1 for padding."""
    pixels = np.arange(height * width).reshape(height, width)
    padded = np.pad(pixels, size // 2, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size))[::stride, ::stride]
    return windows.reshape(*windows.shape[:2], -1)


def build_inverse_window_indices(
    windows: Int[np.ndarray, "h w taps"], pixels: int
) -> Int[np.ndarray, "max_windows pixels"]:
    """Returns, for each pixel, its indices in the flattened `windows`, padded with -1."""
    flat = windows.ravel()
    indices = np.argsort(flat, kind="stable")[np.sum(flat < 0) :]
    rank = np.arange(len(indices)) - np.searchsorted(flat[indices], flat[indices])
    inverse = np.full((rank.max() + 1, pixels), -1)
    inverse[rank, flat[indices]] = indices
    return inverse


def gather(x: Shaped[Array, "B ... D"], table: Int[np.ndarray, "..."]) -> Shaped[Array, "M D"]:
    """Returns the rows `table` of every image, concatenated, with zeros where `table` is -1."""
    rows, table = x.reshape(-1, x.shape[-1]), table.ravel().astype(np.int32)
    starts = jnp.arange(0, len(rows), len(rows) // len(x))[:, None]
    index = optimization_barrier(jnp.where(table < 0, -1, starts + table).ravel())
    gathered = rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where((index < 0)[:, None], 0, gathered) if table.min() < 0 else gathered


def im2col(x: FeatureMap, size: int, stride: int) -> Float[Array, "windows taps*D"]:
    """Returns one row per window of `x`."""
    batch, height, width, depth = x.shape
    if size == 1:
        return optimization_barrier(x[:, ::stride, ::stride]).reshape(-1, depth)
    if depth >= 8:
        patches = gather(optimization_barrier(x), build_window_indices(height, width, size, stride))
        return optimization_barrier(patches).reshape(-1, size * size * depth)
    # An RGB pixel is too short a row, so gather whole window lines from a padded image.
    half = size // 2
    lines = optimization_barrier(x).reshape(batch, height, -1)
    lines = optimization_barrier(jnp.pad(lines, ((0, 0), (half, half), (half * depth,) * 2)))
    windows = build_window_indices(height + 2 * half, width + 2 * half, size, 1)
    line_starts = (depth * windows[half:-half:stride, half:-half:stride, ::size]).astype(np.int32)
    image_starts = jnp.arange(0, lines.size, lines[0].size)[:, None]
    index = optimization_barrier((image_starts + line_starts.ravel()).reshape(-1, 1))
    layout = jax.lax.GatherDimensionNumbers((1,), (), (0,))
    patches = jax.lax.gather(
        lines.ravel(), index, layout, (size * depth,), mode="promise_in_bounds"
    )
    return optimization_barrier(patches).reshape(-1, size * size * depth)


def col2im(
    patches: Float[Array, "windows taps*D"], shape: tuple[int, ...], size: int, stride: int
) -> Float[Array, "pixels D"]:
    """The transpose of `im2col`: sums the entries of `patches` by pixel of a map of `shape`."""
    batch, height, width, depth = shape
    patches = force_row_major(patches).reshape(batch, -1, depth)
    windows = build_window_indices(height, width, size, stride)
    inverse = build_inverse_window_indices(windows, height * width)
    return functools.reduce(jnp.add, [gather(patches, indices) for indices in inverse])

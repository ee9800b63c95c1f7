"""Convolutions at stride 1 on small maps, as one matrix product per kernel tap.

On a 2x2 map, five ninths of the entries of the 3x3 patches are padding. Here each tap multiplies
only the pixels for which it lies inside the map.
"""

import itertools

import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from sslkd.models.ops.cpu.matmul import matmul, matmul_transposed
from sslkd.models.ops.reference import FeatureMap, Kernel


def conv_by_taps(x: FeatureMap, kernel: Kernel) -> FeatureMap:
    """Returns `reference.conv(x, kernel, 1)` in at least float32."""
    x, (batch, height, width, _), half = optimization_barrier(x), x.shape, len(kernel) // 2
    y = jnp.zeros((), kernel.dtype)
    for down, right in itertools.product(range(-half, half + 1), repeat=2):
        if abs(down) < height and abs(right) < width:
            matrix = optimization_barrier(kernel[half + down, half + right])
            product = optimization_barrier(matmul(_crop_to_rows(x, down, right), matrix))
            product = product.reshape(batch, height - abs(down), width - abs(right), -1)
            padding = [(max(-offset, 0), max(offset, 0)) for offset in (0, down, right, 0)]
            y += jnp.pad(product, padding)
    return y


def compute_kernel_gradient_by_taps(x: FeatureMap, dy: FeatureMap, size: int) -> Kernel:
    """Returns the gradient of the kernel of `conv_by_taps`, given that of its output."""
    x, half = optimization_barrier(x), size // 2
    gradients = [
        matmul_transposed(_crop_to_rows(x, down, right), _crop_to_rows(dy, -down, -right))
        for down, right in itertools.product(range(-half, half + 1), repeat=2)
    ]
    return jnp.stack(gradients).reshape(size, size, x.shape[-1], dy.shape[-1])


def _crop_to_rows(x: FeatureMap, down: int, right: int) -> Float[Array, "pixels D"]:
    """Returns the pixels of `x` that lie at the offset (`down`, `right`) from another pixel."""
    _, height, width, depth = x.shape
    cropped = x[:, max(down, 0) : height + min(down, 0), max(right, 0) : width + min(right, 0)]
    return optimization_barrier(cropped.reshape(-1, depth))

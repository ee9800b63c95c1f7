"""Activation functions and max pooling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Int8

from sslkd.models.ops import reference
from sslkd.models.ops.cpu.im2col import build_inverse_window_indices, build_window_indices, gather
from sslkd.models.ops.reference import FeatureMap, promote_to_float32


def gelu(x: FeatureMap) -> FeatureMap:
    """`x Φ(x)`."""
    return optimization_barrier(reference.gelu(optimization_barrier(x)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def relu(x: FeatureMap, dtype: np.dtype) -> FeatureMap:
    """`max(x, 0)`, rounded. Its gradient reads the output, which the next layer stores anyway."""
    return optimization_barrier(jnp.maximum(x, 0).astype(dtype))


def _relu_backward(dtype: np.dtype, y: FeatureMap, dy: FeatureMap) -> tuple[FeatureMap]:
    dx = optimization_barrier(jnp.where(optimization_barrier(y) > 0, dy, 0))
    return (promote_to_float32(dx),)


relu.defvjp(lambda x, dtype: (relu(x, dtype),) * 2, _relu_backward)


def _max_pool_forward(
    x: FeatureMap,
) -> tuple[FeatureMap, tuple[FeatureMap, Int8[Array, "B pixels D"]]]:
    windows = build_window_indices(x.shape[1], x.shape[2], 3, 2)
    # Padding is replaced by the window's center, which leaves the maximum unchanged.
    pixels = np.where(windows < 0, windows[..., 4:5], windows)

    def gather_taps() -> list[Array]:
        source = optimization_barrier(x)
        return [promote_to_float32(gather(source, pixels[..., tap])) for tap in range(9)]

    y = optimization_barrier(functools.reduce(jnp.maximum, gather_taps()).astype(x.dtype))
    argmax_index = jnp.zeros(y.shape, jnp.int8)
    for tap, values in reversed(list(enumerate(gather_taps()))):  # Ties select the first tap.
        is_pixel = optimization_barrier(jnp.tile(windows[..., tap].ravel() >= 0, len(x)))[:, None]
        argmax_index = jnp.where(is_pixel & (values == y), tap, argmax_index)
    shape = (len(x), *windows.shape[:2], -1)
    return y.reshape(shape), (x[..., :0], optimization_barrier(argmax_index).reshape(shape))


def _max_pool_backward(residuals: tuple[FeatureMap, Array], dy: FeatureMap) -> tuple[FeatureMap]:
    (empty_input, argmax_index), dy = residuals, optimization_barrier(dy)
    batch, height, width, _ = empty_input.shape
    dx = jnp.zeros((), promote_to_float32(empty_input).dtype)
    windows = build_window_indices(height, width, 3, 2)
    for indices in build_inverse_window_indices(windows, height * width):
        tap = optimization_barrier(jnp.tile((indices % 9).astype(np.int8), batch))[:, None]
        dx += jnp.where(gather(argmax_index, indices // 9) == tap, gather(dy, indices // 9), 0)
    return (optimization_barrier(dx.astype(dy.dtype)).reshape(batch, height, width, -1),)


@jax.custom_vjp
def max_pool(x: FeatureMap) -> FeatureMap:
    """The maximum of each 3x3 window, at stride 2."""
    return _max_pool_forward(x)[0]


max_pool.defvjp(_max_pool_forward, _max_pool_backward)

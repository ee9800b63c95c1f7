"""Convolutions. Under `vmap`, cuDNN runs them grouped, and fuses nothing into grouped ones.

A 1x1 convolution is therefore a batched matrix product, to which cuBLAS adds a shortcut and a ReLU.
"""

import itertools

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from sslkd.models.ops import reference
from sslkd.models.ops.gpu.reductions import add_bias
from sslkd.models.ops.reference import ChannelVector, FeatureMap, Kernel, Matrix

type Rows = Float[Array, "pixels D"]

ALIGNMENT = 8
"""Tensor cores require channel counts that are multiples of this."""


def to_rows(x: FeatureMap) -> Rows:
    """Returns one row per pixel."""
    return x.reshape(-1, x.shape[-1])


def conv(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    """`reference.conv`."""
    kernel = optimization_barrier(kernel.astype(x.dtype))
    if len(kernel) == 1:
        x = x[:, ::stride, ::stride]
        # The barrier keeps the gradient of a strided shortcut from being padded in memory.
        return (optimization_barrier(to_rows(x)) @ kernel[0, 0]).reshape(*x.shape[:3], -1)
    if (len(kernel), stride, x.shape[-1]) == (7, 2, 3):
        return _conv_space_to_depth(x, kernel)
    if min(x[:, ::stride, ::stride].shape[1:3]) < len(kernel):
        return _conv_im2col(x, kernel, stride)
    if stride > 1:  # The kernel gradient requires this padded copy, so the forward pass shares it.
        half = len(kernel) // 2
        padding = [(half, half - (length - 1) % stride) for length in x.shape[1:3]]
        return _conv_without_padding(jnp.pad(x, [(0, 0), *padding, (0, 0)]), kernel, stride)
    return reference.conv(x, kernel, stride)


def _conv_im2col(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    """For a tiny output, copying the patches is cheaper than transposing the kernel for cuDNN."""
    (_, height, width, _), size = x.shape, len(kernel)
    padded = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    taps = [
        padded[:, row : row + height : stride, column : column + width : stride]
        for row, column in itertools.product(range(size), repeat=2)
    ]
    patches = jnp.concatenate(taps, -1)
    y = to_rows(patches) @ kernel.reshape(-1, kernel.shape[-1])
    return y.reshape(*patches.shape[:3], -1)


def _conv_without_padding(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", None, None, layout)


def _conv_space_to_depth(images: FeatureMap, kernel: Kernel) -> FeatureMap:
    """The stem's 7x7 convolution at stride 2, as a 4x4 one on 16 channels for the tensor cores."""
    batch, height, width, _ = images.shape
    x = jnp.pad(images, ((0, 0), (4, 2 + height % 2), (4, 2 + width % 2), (0, 1)))
    x = x.reshape(batch, x.shape[1] // 2, 2, -1, 2, 4).swapaxes(2, 3)
    kernel = jnp.pad(kernel, ((1, 0), (1, 0), (0, 1), (0, 0))).reshape(4, 2, 4, 2, 4, -1)
    x, kernel = x.reshape(*x.shape[:3], 16), kernel.swapaxes(1, 2).reshape(4, 4, 16, -1)
    return _conv_without_padding(x, kernel, 1)


def depthwise_conv(
    x: FeatureMap, kernel: Kernel, bias: ChannelVector, dtype: jnp.dtype
) -> FeatureMap:
    """`reference.depthwise_conv`."""
    return add_bias(reference.conv(x.astype(dtype), kernel, 1, groups=x.shape[-1]), bias)


def append_ones(rows: Rows) -> Rows:
    """Appends `ALIGNMENT` constant channels of value 1, whose weights act as a bias."""
    return jnp.pad(rows, ((0, 0), (0, ALIGNMENT)), constant_values=1)


def append_bias(matrix: Matrix, bias: ChannelVector) -> Matrix:
    """Returns `m` in the dtype of `matrix` such that `append_ones(x) @ m == x @ matrix + bias`."""
    bias_rows = jnp.tile(bias / ALIGNMENT, (ALIGNMENT, 1))
    return jnp.concatenate([matrix, bias_rows.astype(matrix.dtype)])


def activate(y: Array, shortcut: FeatureMap | None, relu: bool) -> Array:
    """Adds `shortcut`, reshaped like `y`, if it is given, then applies a ReLU if `relu` is true."""
    y = y if shortcut is None else y + shortcut.reshape(y.shape)
    return jax.nn.relu(y) if relu else y


def conv_bias_activation(
    x: FeatureMap,
    kernel: Kernel,
    bias: ChannelVector,
    shortcut: FeatureMap | None,
    stride: int,
    relu: bool,
) -> FeatureMap:
    """`composite.conv_bias_activation`.

    cuBLAS cannot add a different bias for each member. A widening 1x1 convolution takes the bias as
    extra input channels instead, which costs a pass over its input and saves one over its output.
    """
    size, _, input_count, output_count = kernel.shape
    if size > 1 or output_count <= input_count:
        return activate(add_bias(conv(x, kernel, stride), bias), shortcut, relu)
    x = x[:, ::stride, ::stride]
    y = append_ones(to_rows(x)) @ append_bias(kernel[0, 0].astype(x.dtype), bias)
    return optimization_barrier(activate(y, shortcut, relu)).reshape(*x.shape[:3], -1)

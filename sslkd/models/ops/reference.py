"""Every operation in plain JAX, differentiated automatically.

TPUs and exports run these, and the other backends are tested against them. Activations are
channels-last. Parameters stay in float32 and are cast where they are used.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

__all__ = [
    "batch_norm",
    "conv",
    "conv_batch_norm",
    "conv_bias",
    "dense",
    "depthwise_conv",
    "dot_product_attention",
    "gelu",
    "layer_norm",
    "max_pool",
    "relu",
]

BATCH_NORM_EPSILON = 1e-5
LAYER_NORM_EPSILON = 1e-6

type FeatureMap = Float[Array, "B H W D"]
type ChannelVector = Float[Array, " D"]
type Kernel = Float[Array, "S S I D"]
type Matrix = Float[Array, "I D"]
type MultiHeadArray = Float[Array, "B tokens heads D"]
type BatchNormOutput = tuple[FeatureMap, ChannelVector, ChannelVector]
"""The normalized map, and the batch's mean and biased variance. Only the map has a gradient."""


def promote_to_float32(x: Array) -> Array:
    """Returns `x` in at least float32, the precision of every sum and statistic."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def conv(x: FeatureMap, kernel: Kernel, stride: int, groups: int = 1) -> FeatureMap:
    """A convolution with an odd kernel size S, padded by `S // 2` on every side as in PyTorch."""
    padding = [(len(kernel) // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (stride, stride), padding, None, None, layout, groups
    )


def conv_bias(x: FeatureMap, kernel: Kernel, bias: ChannelVector, stride: int) -> FeatureMap:
    """`conv` plus a bias."""
    return conv(x, kernel, stride) + bias.astype(x.dtype)


def dense(x: FeatureMap, kernel: Matrix, bias: ChannelVector) -> FeatureMap:
    """A linear layer on the channels of each pixel, in the dtype of `x`."""
    return x @ kernel.astype(x.dtype) + bias.astype(x.dtype)


def batch_norm(x: FeatureMap, scale: ChannelVector, bias: ChannelVector) -> BatchNormOutput:
    """Batch normalization in training mode."""
    x = promote_to_float32(x)
    mean = x.mean((0, 1, 2))
    variance = jnp.maximum(jnp.square(x).mean((0, 1, 2)) - mean**2, 0)
    gain = scale * jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    return (x - mean) * gain + bias, mean, variance


def conv_batch_norm(
    x: FeatureMap, kernel: Kernel, scale: ChannelVector, bias: ChannelVector, stride: int
) -> BatchNormOutput:
    """`batch_norm` of the output of `conv`."""
    return batch_norm(conv(x, kernel, stride), scale, bias)


def relu(x: FeatureMap, dtype: jnp.dtype) -> FeatureMap:
    """`max(x, 0)`, rounded to `dtype`."""
    return jax.nn.relu(x.astype(dtype))


def max_pool(x: FeatureMap) -> FeatureMap:
    """The maximum of each 3x3 window, at stride 2."""
    return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))


def depthwise_conv(
    x: FeatureMap, kernel: Kernel, bias: ChannelVector, dtype: jnp.dtype
) -> FeatureMap:
    """A convolution with one group per channel, plus a bias, in at least the precision `dtype`."""
    return conv(x.astype(dtype), kernel, 1, groups=x.shape[-1]) + bias.astype(dtype)


def layer_norm(
    x: FeatureMap, scale: ChannelVector, bias: ChannelVector, dtype: jnp.dtype
) -> FeatureMap:
    """Normalizes the channels of each pixel, and rounds the result to `dtype`."""
    centered = promote_to_float32(x) - promote_to_float32(x).mean(-1, keepdims=True)
    inverse_std = jax.lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + LAYER_NORM_EPSILON)
    return (centered * inverse_std * scale + bias).astype(dtype)


def gelu(x: FeatureMap) -> FeatureMap:
    """`x Φ(x)`, without the tanh approximation."""
    promoted = promote_to_float32(x)
    return (promoted * (1 + jax.lax.erf(promoted * 0.5**0.5)) / 2).astype(x.dtype)


def dot_product_attention(
    queries: MultiHeadArray, keys: MultiHeadArray, values: MultiHeadArray
) -> MultiHeadArray:
    """Scaled dot-product attention, with scores and softmax in at least float32."""
    dtype = promote_to_float32(keys).dtype
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys, preferred_element_type=dtype)
    weights = jax.nn.softmax(scores * keys.shape[-1] ** -0.5).astype(values.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, values)

"""The layers of the built-in models. Variables are named as in timm, so weights map by name."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import hardware
from sslkd.models.ops import get_operations
from sslkd.models.ops.reference import (
    BATCH_NORM_EPSILON,
    ChannelVector,
    FeatureMap,
)

MOMENTUM = 0.9
_HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
_SMALL_NORMAL = nn.initializers.normal(0.02)


class ConvParams(nn.Module):
    """The kernel of a convolution without a bias."""

    shape: tuple[int, ...]

    def setup(self) -> None:
        self.kernel = self.param("kernel", _HE_NORMAL, self.shape)


class DenseParams(nn.Module):
    """The kernel and the bias of a linear layer."""

    shape: tuple[int, ...]

    def setup(self) -> None:
        self.kernel = self.param("kernel", _SMALL_NORMAL, self.shape)
        self.bias = self.param("bias", nn.initializers.zeros, self.shape[-1:])


class LayerNormParams(nn.Module):
    """The scale and the bias of a layer normalization."""

    features: int

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))


class LayerScale(nn.Module):
    """The per-channel factors of a residual branch, initialized to 1e-5."""

    features: int

    def setup(self) -> None:
        self.gamma = self.param("gamma", nn.initializers.constant(1e-5), (self.features,))


class BatchNormParams(LayerNormParams):
    """The scale, the bias and the running statistics of a batch normalization."""

    def setup(self) -> None:
        super().setup()
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, self.features)
        self.var = self.variable("batch_stats", "var", jnp.ones, self.features)

    def get_scale_and_bias(self) -> tuple[ChannelVector, ChannelVector]:
        """Returns the affine map that equals the normalization in inference mode."""
        scale = self.scale * jax.lax.rsqrt(self.var.value + BATCH_NORM_EPSILON)
        return scale, self.bias - self.mean.value * scale

    def update_running_statistics(
        self, y: FeatureMap, mean: ChannelVector, variance: ChannelVector
    ) -> FeatureMap:
        """Averages in a batch's `mean` and `variance`, unbiased as in PyTorch. Returns `y`."""
        pixel_count = y.size // self.features
        unbiased = variance * (pixel_count / max(pixel_count - 1, 1))
        for running, value in (self.mean, mean), (self.var, unbiased):
            running.value += (1 - MOMENTUM) * (jax.lax.stop_gradient(value) - running.value)
        return y


@dataclasses.dataclass(frozen=True)
class Layers:
    """The layers of one forward pass. Call them inside a compact method.

    Attributes:
        ops: The operations of one backend; see `sslkd.models.ops`.
        train: Whether batch normalization uses batch statistics instead of running statistics.
        dtype: The dtype of linear and depthwise layers. The others keep that of their input.
    """

    ops: SimpleNamespace
    train: bool
    dtype: Any

    @classmethod
    def create(
        cls, backend: str, train: bool, dtype: Any = jnp.float32, *, fused_attention: bool = False
    ) -> Layers:
        """Returns the layers of `backend`. Fused attention applies only to bfloat16."""
        fused_attention &= dtype == jnp.bfloat16
        ops = get_operations(hardware.resolve_backend(backend), fused_attention=fused_attention)
        return cls(ops, train, dtype)

    def conv(self, x: FeatureMap, name: str, features: int, size: int) -> FeatureMap:
        """A convolution without a bias."""
        kernel = ConvParams((size, size, x.shape[-1], features), name=name).kernel
        return self.ops.conv(x, kernel, 1)

    def conv_norm(
        self,
        x: FeatureMap,
        names: tuple[str, str],
        features: int,
        size: int,
        stride: int = 1,
        *,
        shortcut: FeatureMap | None = None,
        relu: bool = True,
    ) -> FeatureMap:
        """`relu(batch_norm(conv(x)) + shortcut)`. Inference folds the norm into the kernel."""
        kernel = ConvParams((size, size, x.shape[-1], features), name=names[0]).kernel
        norm = BatchNormParams(features, name=names[1])
        if not self.train:
            scale, bias = norm.get_scale_and_bias()
            return self.ops.conv_bias_activation(x, kernel * scale, bias, shortcut, stride, relu)
        output = self.ops.conv_batch_norm_activation(
            x, kernel, norm.scale, norm.bias, shortcut, stride, relu
        )
        return norm.update_running_statistics(*output)

    def norm_relu(self, x: FeatureMap, name: str) -> FeatureMap:
        """`relu(batch_norm(x))`."""
        norm = BatchNormParams(x.shape[-1], name=name)
        if not self.train:
            scale, bias = norm.get_scale_and_bias()
            return self.ops.relu(x * scale + bias, x.dtype)
        return norm.update_running_statistics(*self.ops.batch_norm_relu(x, norm.scale, norm.bias))

    def layer_norm(self, x: FeatureMap, name: str, *, output_dtype: Any = None) -> FeatureMap:
        """Normalizes the channels of each pixel. `output_dtype` defaults to the dtype of `x`."""
        norm = LayerNormParams(x.shape[-1], name=name)
        return self.ops.layer_norm(x, norm.scale, norm.bias, output_dtype or x.dtype)

    def dense(self, x: FeatureMap, name: str, features: int) -> FeatureMap:
        """A linear layer on the channels of each pixel."""
        layer = DenseParams((x.shape[-1], features), name=name)
        return self.ops.dense(x.astype(self.dtype), layer.kernel, layer.bias)

    def layer_norm_dense(self, x: FeatureMap, names: tuple[str, str], features: int) -> FeatureMap:
        """`dense(layer_norm(x))`."""
        norm = LayerNormParams(x.shape[-1], name=names[0])
        layer = DenseParams((x.shape[-1], features), name=names[1])
        return self.ops.layer_norm_dense(
            x, norm.scale, norm.bias, layer.kernel, layer.bias, self.dtype
        )

    def dense_residual(
        self, x: FeatureMap, names: tuple[str, str], residual: FeatureMap
    ) -> FeatureMap:
        """`residual + layer_scale(dense(x))`, in at least float32."""
        layer = DenseParams((x.shape[-1], residual.shape[-1]), name=names[0])
        gamma = LayerScale(residual.shape[-1], name=names[1]).gamma
        return self.ops.dense_residual(x, layer.kernel, layer.bias, gamma, residual)

    def mlp_residual(
        self, x: FeatureMap, names: tuple[str, str, str], residual: FeatureMap
    ) -> FeatureMap:
        """`residual + layer_scale(mlp(layer_norm(x)))`. `names` lists norm, MLP and scale."""
        norm_name, mlp_name, scale_name = names
        hidden = self.layer_norm_dense(x, (norm_name, f"{mlp_name}.fc1"), 4 * x.shape[-1])
        return self.dense_residual(self.ops.gelu(hidden), (f"{mlp_name}.fc2", scale_name), residual)

    def depthwise_conv(self, x: FeatureMap, name: str, size: int) -> FeatureMap:
        """A convolution with one group per channel, plus a bias."""
        layer = DenseParams((size, size, 1, x.shape[-1]), name=name)
        return self.ops.depthwise_conv(x, layer.kernel, layer.bias, self.dtype)

    def patchify(self, x: FeatureMap, name: str, features: int, size: int) -> FeatureMap:
        """A convolution with a bias whose stride equals its size, as one matrix product."""
        layer = DenseParams((size, size, x.shape[-1], features), name=name)
        patches = extract_patches(x, size).swapaxes(2, 3)
        patches = patches.reshape(*patches.shape[:3], -1)
        return self.ops.dense(patches, layer.kernel.reshape(-1, features), layer.bias)


def extract_patches(x: FeatureMap, size: int) -> Float[Array, "B H size W size D"]:
    """Splits `x` into square patches, and drops the remainder at the bottom and on the right."""
    batch, height, width, depth = x.shape
    rows, columns = height // size, width // size
    return x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, depth)

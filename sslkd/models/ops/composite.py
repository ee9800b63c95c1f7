"""Sequences of operations that a backend may replace with one fused implementation.

Each function here is the definition. It receives the backend's primitive operations as `ops`.
"""

from types import SimpleNamespace

import jax.numpy as jnp

from sslkd.models.ops.reference import (
    BatchNormOutput,
    ChannelVector,
    FeatureMap,
    Kernel,
    Matrix,
    promote_to_float32,
)

__all__ = [
    "batch_norm_relu",
    "conv_batch_norm_activation",
    "conv_bias_activation",
    "dense_residual",
    "layer_norm_dense",
]


def conv_bias_activation(
    ops: SimpleNamespace,
    x: FeatureMap,
    kernel: Kernel,
    bias: ChannelVector,
    shortcut: FeatureMap | None,
    stride: int,
    relu: bool,
) -> FeatureMap:
    """`conv_bias`, plus `shortcut` if it is given, then a ReLU if `relu` is true."""
    return _activate(ops, ops.conv_bias(x, kernel, bias, stride), shortcut, relu, x.dtype)


def conv_batch_norm_activation(
    ops: SimpleNamespace,
    x: FeatureMap,
    kernel: Kernel,
    scale: ChannelVector,
    bias: ChannelVector,
    shortcut: FeatureMap | None,
    stride: int,
    relu: bool,
) -> BatchNormOutput:
    """`conv_batch_norm`, plus `shortcut` if it is given, then a ReLU if `relu` is true."""
    y, mean, variance = ops.conv_batch_norm(x, kernel, scale, bias, stride)
    return _activate(ops, y, shortcut, relu, x.dtype), mean, variance


def batch_norm_relu(
    ops: SimpleNamespace, x: FeatureMap, scale: ChannelVector, bias: ChannelVector
) -> BatchNormOutput:
    """`batch_norm`, then a ReLU."""
    y, mean, variance = ops.batch_norm(x, scale, bias)
    return ops.relu(y, x.dtype), mean, variance


def layer_norm_dense(
    ops: SimpleNamespace,
    x: FeatureMap,
    norm_scale: ChannelVector,
    norm_bias: ChannelVector,
    kernel: Matrix,
    bias: ChannelVector,
    dtype: jnp.dtype,
) -> FeatureMap:
    """`layer_norm`, then `dense` in `dtype`."""
    return ops.dense(ops.layer_norm(x, norm_scale, norm_bias, dtype), kernel, bias)


def dense_residual(
    ops: SimpleNamespace,
    x: FeatureMap,
    kernel: Matrix,
    bias: ChannelVector,
    gamma: ChannelVector,
    residual: FeatureMap,
) -> FeatureMap:
    """`residual + gamma * dense(x)`, in float32: in bfloat16, outliers would absorb the branch."""
    return promote_to_float32(residual) + gamma * ops.dense(x, kernel, bias)


def _activate(
    ops: SimpleNamespace, y: FeatureMap, shortcut: FeatureMap | None, relu: bool, dtype: jnp.dtype
) -> FeatureMap:
    y = y if shortcut is None else y + shortcut
    return ops.relu(y, dtype) if relu else y.astype(dtype)

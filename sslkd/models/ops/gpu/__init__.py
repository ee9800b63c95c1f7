"""Operations that minimize the memory traffic and the kernel count of XLA's GPU programs.

They are tuned for `vmap` over the members, with `make gpu-report`. Each derivative is written out
so that it reads few arrays, and `optimization_barrier` fixes which intermediate arrays are stored.
"""

from sslkd.models.ops.gpu.attention import dot_product_attention
from sslkd.models.ops.gpu.batch_norm import batch_norm_relu, conv_batch_norm_activation
from sslkd.models.ops.gpu.convolution import conv, conv_bias_activation, depthwise_conv
from sslkd.models.ops.gpu.linear import dense, dense_residual, gelu, layer_norm, layer_norm_dense
from sslkd.models.ops.gpu.pooling import max_pool

__all__ = [
    "batch_norm_relu",
    "conv",
    "conv_batch_norm_activation",
    "conv_bias_activation",
    "dense",
    "dense_residual",
    "depthwise_conv",
    "dot_product_attention",
    "gelu",
    "layer_norm",
    "layer_norm_dense",
    "max_pool",
]

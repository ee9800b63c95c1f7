"""Operations in the forms that XLA runs fast on a CPU.

Those are row-major matrix products, copies of whole rows, and elementwise loops with simple
indexing. Every derivative is written out in the same forms. `optimization_barrier` prevents fusions
that XLA cannot vectorize, and has that effect only under `sslkd.hardware.jit`.
"""

from sslkd.models.ops.cpu.activation import gelu, max_pool, relu
from sslkd.models.ops.cpu.attention import dot_product_attention
from sslkd.models.ops.cpu.convolution import conv, conv_bias, dense
from sslkd.models.ops.cpu.depthwise import depthwise_conv
from sslkd.models.ops.cpu.normalization import batch_norm, conv_batch_norm, layer_norm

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

"""The primitive operations of the built-in models, in one implementation per backend.

`reference` and `composite` define every operation. `gpu` and `cpu` replace some of them with
equivalents that XLA compiles to faster programs for that hardware. Any backend runs anywhere.
"""

import functools
from types import SimpleNamespace

from sslkd.models.ops import composite, cpu, gpu, reference
from sslkd.models.ops.gpu.attention import cudnn_attention

BACKENDS = {"reference": reference, "gpu": gpu, "cpu": cpu}


def get_operations(backend: str, *, fused_attention: bool = False) -> SimpleNamespace:
    """Returns the operations of `backend`, with the reference for those that it does not export.

    Args:
        backend: A key of `BACKENDS`.
        fused_attention: Whether to use cuDNN's attention kernel, which requires an NVIDIA GPU.
    """
    ops = SimpleNamespace()
    for name in composite.__all__:
        setattr(ops, name, functools.partial(getattr(composite, name), ops))
    for module in reference, BACKENDS[backend]:
        vars(ops).update({name: getattr(module, name) for name in module.__all__})
    if fused_attention:
        ops.dot_product_attention = cudnn_attention
    return ops

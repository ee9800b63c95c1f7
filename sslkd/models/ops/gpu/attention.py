"""Attention: through cuDNN's fused kernel, or as batched products that store the weights once."""

import math

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from sslkd.models.ops import reference
from sslkd.models.ops.gpu.convolution import ALIGNMENT
from sslkd.models.ops.reference import MultiHeadArray, promote_to_float32

type HeadMatrices = Float[Array, "B heads padded_tokens D"]


def cudnn_attention(
    queries: MultiHeadArray, keys: MultiHeadArray, values: MultiHeadArray
) -> MultiHeadArray:
    """`reference.dot_product_attention` through cuDNN, which never stores the scores.

    cuDNN differentiates only even token counts, so an odd count is padded and masked.
    """
    token_count = keys.shape[1]
    if queries.shape[1] != token_count:  # A single query has no large scores.
        return dot_product_attention(queries, keys, values)
    if token_count % 2 == 0:
        return jax.nn.dot_product_attention(queries, keys, values, implementation="cudnn")
    lengths = jnp.full(len(queries), token_count, jnp.int32)
    queries, keys, values = (_pad_tokens(x, 2) for x in (queries, keys, values))
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )[:, :token_count]


def _pad_tokens(x: MultiHeadArray, multiple: int) -> MultiHeadArray:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % multiple), (0, 0), (0, 0)))


def _split_heads(x: MultiHeadArray) -> HeadMatrices:
    """Pads the tokens while it transposes; cuBLAS would otherwise pad the scores."""
    return optimization_barrier(_pad_tokens(x, ALIGNMENT).swapaxes(1, 2))


def _merge_heads(x: HeadMatrices, token_count: int) -> MultiHeadArray:
    return x.swapaxes(1, 2)[:, :token_count]


def _attention_forward(
    queries: MultiHeadArray, keys: MultiHeadArray, values: MultiHeadArray
) -> tuple[MultiHeadArray, tuple]:
    q, k, v = map(_split_heads, (queries, keys, values))
    scores = jnp.matmul(q, k.mT, preferred_element_type=promote_to_float32(q).dtype)
    is_token = (jnp.arange(k.shape[2]) < keys.shape[1])[None, None, None]
    scores = jnp.where(is_token, scores * q.shape[-1] ** -0.5, -jnp.inf)
    weights = optimization_barrier(jax.nn.softmax(scores).astype(v.dtype))
    y = weights @ v
    return _merge_heads(y, queries.shape[1]), (q, k, v, weights, y, keys[..., :0])


def _attention_backward(residuals: tuple, cotangent: MultiHeadArray) -> tuple[MultiHeadArray, ...]:
    (q, k, v, weights, y, empty_keys), dy = residuals, _split_heads(cotangent)
    # This equals the weighted mean of `dweights`, without reading the weights.
    mean = (promote_to_float32(dy) * y).sum(-1, keepdims=True)
    dweights = dy @ v.mT
    dscores = optimization_barrier(
        (weights * (dweights - mean) * q.shape[-1] ** -0.5).astype(q.dtype)
    )
    gradients = (
        _merge_heads(dscores @ k, cotangent.shape[1]),
        _merge_heads(dscores.mT @ q, empty_keys.shape[1]),
        _merge_heads(weights.mT @ dy, empty_keys.shape[1]),
    )
    if cotangent.shape[1] != empty_keys.shape[1]:
        return gradients
    # One kernel then writes all three in the layout of the projection that produced the inputs.
    stacked = jnp.stack(gradients, 2)
    rows = optimization_barrier(stacked.reshape(-1, math.prod(stacked.shape[2:])))
    return jnp.unstack(rows.reshape(stacked.shape), axis=2)


@jax.custom_vjp
def dot_product_attention(
    queries: MultiHeadArray, keys: MultiHeadArray, values: MultiHeadArray
) -> MultiHeadArray:
    """`reference.dot_product_attention`, which needs no padding unless it is differentiated."""
    return reference.dot_product_attention(queries, keys, values)


dot_product_attention.defvjp(_attention_forward, _attention_backward)

"""Attention as six batched products, with the heads of all images along one axis."""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from sslkd.models.ops.cpu.matmul import force_row_major, matmul
from sslkd.models.ops.reference import MultiHeadArray, promote_to_float32

type Matrices = Float[Array, "B*heads M N"]


def _split_heads(x: MultiHeadArray) -> Matrices:
    transposed = optimization_barrier(x).swapaxes(1, 2)
    return force_row_major(transposed.reshape(-1, *transposed.shape[2:]))


def _apply_weights(weights: Matrices, rows: Matrices, template: MultiHeadArray) -> MultiHeadArray:
    """Returns `weights @ rows` in the layout and the dtype of `template`."""
    (batch, _, heads, width), product = template.shape, optimization_barrier(matmul(weights, rows))
    product = optimization_barrier(product.astype(template.dtype))
    return product.reshape(batch, heads, -1, width).swapaxes(1, 2)


def _compute_scores(a: Matrices, b: Matrices) -> Matrices:
    """Returns `a @ b.mT` in at least float32: a softmax would amplify the rounding error."""
    dtype = promote_to_float32(a).dtype
    return optimization_barrier(jnp.einsum("bik,bjk->bij", a, b, preferred_element_type=dtype))


def _transpose(x: Matrices) -> Matrices:
    return force_row_major(optimization_barrier(x).mT)


def _forward(
    queries: MultiHeadArray, keys: MultiHeadArray, values: MultiHeadArray
) -> tuple[MultiHeadArray, tuple]:
    q, k, v = map(_split_heads, (queries, keys, values))
    scores = _compute_scores(q, k) * q.shape[-1] ** -0.5
    weights = optimization_barrier(jax.nn.softmax(scores).astype(v.dtype))
    return _apply_weights(weights, v, queries), (q, k, v, weights)


def _backward(residuals: tuple, cotangent: MultiHeadArray) -> tuple[MultiHeadArray, ...]:
    (q, k, v, weights), dy = residuals, _split_heads(cotangent)
    dweights, promoted = _compute_scores(dy, v), promote_to_float32(optimization_barrier(weights))
    dscores = promoted * (dweights - (promoted * dweights).sum(-1, keepdims=True))
    dscores = optimization_barrier((dscores * q.shape[-1] ** -0.5).astype(q.dtype))
    pairs = (dscores, k), (_transpose(dscores), q), (_transpose(weights), dy)
    return tuple(_apply_weights(a, b, cotangent) for a, b in pairs)


@jax.custom_vjp
def dot_product_attention(
    queries: MultiHeadArray, keys: MultiHeadArray, values: MultiHeadArray
) -> MultiHeadArray:
    """Scaled dot-product attention."""
    return _forward(queries, keys, values)[0]


dot_product_attention.defvjp(_forward, _backward)

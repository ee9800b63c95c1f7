"""The mathematics that several methods share. Distributions and vectors lie along the last axis."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

type Probabilities = Float[Array, "*B C"]
type Logits = Float[Array, "*B C"]
type PerExample = Float[Array, "*B"]

cross_entropy = optax.softmax_cross_entropy
"""Of logits with targets. It is linear in those, so a target of zeros masks its row."""


def entropy(logits: Logits) -> PerExample:
    """That of the softmax."""
    return cross_entropy(logits, jax.nn.softmax(logits))


def kl_divergence(logits: Logits, teacher_logits: Logits) -> PerExample:
    """`KL(teacher || student)`, with no gradient to the teacher."""
    teacher_logits = jax.lax.stop_gradient(teacher_logits)
    return cross_entropy(logits, jax.nn.softmax(teacher_logits)) - entropy(teacher_logits)


def squared_distance(p: Probabilities, q: Probabilities) -> PerExample:
    """`||p - q||²`."""
    return jnp.square(p - q).sum(-1)


def mean_squared_error(p: Probabilities, q: Probabilities) -> Float[Array, ""]:
    """The mean over rows and classes."""
    return jnp.square(p - q).mean()


def safe_divide(a: ArrayLike, b: Array) -> Array:
    """`a / b`, and 0 with a finite gradient where `b` is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def l1_normalize(probabilities: Probabilities) -> Probabilities:
    """Scaled to sum to 1. Zeros stay zeros."""
    return safe_divide(probabilities, probabilities.sum(-1, keepdims=True))


def l2_normalize(vectors: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
    """Scaled to length 1. Zeros stay zeros."""
    return vectors / optax.safe_norm(vectors, 1e-12, axis=-1, keepdims=True)


def make_hard_labels(probabilities: Probabilities, threshold: ArrayLike = 0.0) -> Probabilities:
    """One-hot at the largest share, or zeros if that is below its class's `threshold`."""
    return jax.nn.one_hot(probabilities.argmax(-1), probabilities.shape[-1]) * (
        probabilities >= threshold
    )


def mask_by_confidence(probabilities: Probabilities, threshold: float) -> Probabilities:
    """`probabilities`, or zeros if the largest is below `threshold`."""
    return probabilities * (probabilities.max(-1, keepdims=True) >= threshold)


def sharpen_probabilities(probabilities: Probabilities, temperature: float) -> Probabilities:
    """`p^(1/T)`, normalized."""
    return jax.nn.softmax(jnp.log(probabilities) / temperature)


def smooth_labels(targets: Probabilities, smoothing: float) -> Probabilities:
    """Moved toward the uniform distribution. Zeros stay zeros."""
    return (1 - smoothing) * targets + smoothing * targets.mean(-1, keepdims=True)


def update_ema(old: PyTree[Array], new: PyTree[Array], decay: ArrayLike) -> PyTree[Array]:
    """`decay * old + (1 - decay) * new`, through which no gradient passes."""
    return optax.incremental_update(jax.lax.stop_gradient(new), old, 1 - decay)  # type: ignore[arg-type]


def enqueue(queue: Float[Array, "N D"], *rows: Float[Array, "_ D"]) -> Float[Array, "N D"]:
    """`queue` with `rows` at its end, without their gradient, and without as many of its oldest."""
    return jnp.concatenate([queue, *jax.lax.stop_gradient(rows)])[-len(queue) :]


def relation_loss(student: Float[Array, "B D"], teacher: Float[Array, "B D"]) -> Float[Array, ""]:
    """How differently two networks relate the images of a batch: their Gram matrices' distance."""
    return squared_distance(
        l2_normalize(student @ student.T), l2_normalize(teacher @ teacher.T)
    ).mean()


def interpolate_batches(
    share: Float[Array, " B"], a: Float[Array, "B ..."], b: Float[Array, "B ..."]
) -> Array:
    """`share` of each row of `a`, and the rest of `b`."""
    share = share.reshape(-1, *[1] * (a.ndim - 1))
    return share * a + (1 - share) * b


def mixup(key: PRNGKeyArray, alpha: float, *arrays: Float[Array, "B ..."]) -> list[Array]:
    """Blends each row with a random other, alike in all arrays. A row keeps at least half."""
    share_key, order_key = jax.random.split(key)
    share = jax.random.beta(share_key, alpha, alpha, (len(arrays[0]),))
    partners = jax.random.permutation(order_key, len(share))
    return [interpolate_batches(jnp.maximum(share, 1 - share), x, x[partners]) for x in arrays]

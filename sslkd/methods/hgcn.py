"""The hypergraph convolutional network (Bakht et al. 2021, after Feng et al. 2019)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree
from scipy import sparse

from sslkd import losses, terms
from sslkd.data.tasks import softmax
from sslkd.methods.base import PositiveInt
from sslkd.methods.batch import Scalar
from sslkd.methods.graph import GraphMethod, Labels
from sslkd.methods.nearest_neighbors import Features, as_matrix, by_degree, nearest

_WIDTH, _HIDDEN_LAYERS, _DROPOUT, _RATE = 128, 3, 0.5, 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class HGCN(GraphMethod):
    """A small network that mixes each image's features with its neighbours' labels the pool.

    Attributes:
        solver_steps: Those of Adam on that network, each over all images.
    """

    neighbours: PositiveInt = 10
    solver_steps: PositiveInt = 200

    def propagate(self, features: Features, targets: Labels) -> Labels:
        features = _leading_components(features)
        half = incidence(np.asarray(terms.l2_normalize(jnp.asarray(features))), self.neighbours)
        centred = features - features.mean(0)
        mix, key = _symmetric(lambda x: half @ (half.T @ x)), jax.random.key(0)
        inputs = jnp.asarray(half @ (half.T @ centred) / max(centred.std(), 1e-12))
        weights = targets @ np.asarray(losses.class_weights(targets.sum(0))) / targets.sum()
        model, adam = _Network(targets.shape[1], mix), optax.adam(_RATE)

        def loss(params: PyTree[Array], inputs: Array, key: Array) -> Scalar:
            logits: Any = model.apply(params, inputs, train=True, rngs=key)
            return (weights * terms.cross_entropy(logits, targets)).sum()

        @jax.jit
        def step(params: PyTree[Array], state: optax.OptState, inputs: Array, key: Array) -> tuple:
            updates, state = adam.update(jax.grad(loss)(params, inputs, key), state)
            return optax.apply_updates(params, updates), state

        params = jax.jit(functools.partial(model.init, train=False))(key, inputs)
        state = adam.init(params)
        for number in range(self.solver_steps):
            params, state = step(params, state, inputs, jax.random.fold_in(key, number))
        return softmax(np.asarray(model.apply(params, inputs, train=False)))


def incidence(features: Features, count: int) -> sparse.csr_array:
    """`H = Dv^-½ M De^-½` for one hyperedge an image, so that `H Hᵀ` is the mixing matrix."""
    rows, cosines = nearest(features, None, count)
    distances = np.sqrt(np.maximum(2 - 2 * cosines, 1e-12))
    members = np.exp(-distances / distances.mean(1, keepdims=True))
    edges = as_matrix(rows, members) + sparse.eye_array(len(rows), dtype=np.float32)
    return (by_degree(edges.T, -0.5) @ edges.T @ by_degree(edges, -0.5)).tocsr()


def _leading_components(features: Features) -> Float[np.ndarray, "N width"]:
    """The features, cut down to the network's width."""
    from sklearn.decomposition import TruncatedSVD  # Slow to import.

    if min(features.shape) <= _WIDTH:
        return features
    return TruncatedSVD(_WIDTH, n_iter=2, random_state=0).fit_transform(features)


def _symmetric(product: Callable[[np.ndarray], np.ndarray]) -> Callable[[Array], Array]:
    """SciPy's product with a symmetric matrix, as a function that JAX can differentiate."""

    @jax.custom_vjp
    def apply(x: Array) -> Array:
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x: product(np.asarray(x)).astype(x.dtype), like, x)

    apply.defvjp(lambda x: (apply(x), None), lambda _, dy: (apply(dy),))
    return apply


class _Network(nn.Module):
    classes: int
    mix: Callable[[Array], Array]

    @nn.compact
    def __call__(self, mixed: Float[Array, "N D"], train: bool) -> Float[Array, "N C"]:
        x = nn.Dense(_WIDTH)(mixed)
        for width in *[_WIDTH] * (_HIDDEN_LAYERS - 1), self.classes:
            x = self.mix(nn.Dense(width)(nn.Dropout(_DROPOUT, deterministic=not train)(nn.relu(x))))
        return x

"""Every draw of a run is a function of its seed, its purpose and its place, and of nothing else.

So a resumed run needs no generator's state, and member k draws the same whatever K is.
"""

import enum

import jax
import numpy as np
from jaxtyping import PRNGKeyArray


class RngStream(enum.IntEnum):
    """Independent streams of one seed."""

    INITIALIZATION = 0
    ORDER = 1
    STEP = 2
    WEAK_VIEW = 3


def derive_key(seed: int, purpose: RngStream, round: int) -> PRNGKeyArray:
    """The key into which steps, members and images are then folded."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), round)


def make_shuffle_rng(seed: int, round: int, epoch: int) -> np.random.Generator:
    """The generator that shuffles one epoch."""
    return np.random.default_rng([seed, RngStream.ORDER, round, epoch])

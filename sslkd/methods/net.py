"""A member's networks for the length of one step. They look after their keys and statistics."""

import dataclasses
from typing import Any, NamedTuple, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from sslkd.data.tasks import SingleLabelTask
from sslkd.ensemble import Variables, split_model
from sslkd.models import get_features, get_logits


class ModelOutput(NamedTuple):
    """What a classifier makes of some images. Not every model gives `features`."""

    logits: Float[Array, "B *F C"]
    features: Float[Array, "B D"]

    @property
    def probabilities(self) -> Float[Array, "B *F C"]:
        """The softmax of the logits."""
        return jax.nn.softmax(self.logits)


@dataclasses.dataclass
class BoundNetwork:
    """Any Flax module that takes `train`, with its variables. Calling it updates `state`."""

    model: nn.Module
    params: Variables
    state: Variables
    key: PRNGKeyArray

    def __call__(self, *inputs: Array) -> Any:
        return self._apply(*inputs, train=True)

    def init(self, *inputs: Array) -> None:
        """Draws the variables of a network that has none yet, for inputs like these."""
        self.state = dict(self.model.init(self.next_key(), *inputs, train=False))
        self.params = self.state.pop("params")

    def next_key(self) -> PRNGKeyArray:
        """A new random key of this member's own."""
        self.key, key = jax.random.split(self.key)
        return key

    def copy(self, **changes: Any) -> Self:
        """A network that draws the same dropout next, and whose statistics go nowhere."""
        return dataclasses.replace(self, **changes)

    def frozen(self) -> Self:
        """A copy that passes gradients to its input, and not to its weights."""
        return self.copy(params=jax.lax.stop_gradient(self.params))

    def _apply(self, *inputs: Array, train: bool) -> Any:
        variables = {"params": self.params, **self.state}
        output, state = self.model.apply(
            variables, *inputs, train=train, rngs=self.next_key(), mutable=list(self.state)
        )
        self.state = dict(state)
        return output


@dataclasses.dataclass
class Net(BoundNetwork):
    """A member's classifier, and all else that the member owns.

    Attributes:
        task: What the logits mean.
        trunk: The variables of a frozen trunk, if the images have yet to pass through it.
        peers: Further classifiers, as `Method.peers` names them.
        aides: Other networks, as `Method.aides` names them.
        memory: Arrays that last from step to step. Assign to an entry to change it.
    """

    task: SingleLabelTask
    trunk: Variables = dataclasses.field(default_factory=dict)
    peers: dict[str, Net] = dataclasses.field(default_factory=dict)
    aides: dict[str, BoundNetwork] = dataclasses.field(default_factory=dict)
    memory: dict[str, PyTree[Array]] = dataclasses.field(default_factory=dict)

    def __call__(self, *images: Array) -> Float[Array, "B *F C"]:
        """The logits in training mode."""
        return self.output(jnp.concatenate(images)).logits

    def output(self, images: Array, *, train: bool = True) -> ModelOutput:
        """The logits and the features."""
        trunk, branch = split_model(self.model)
        if trunk is not None and self.trunk:
            images = cast(Array, trunk.apply(self.trunk, images, train=False))
        upper = self.copy(model=branch)
        output = upper._apply(images, train=train)
        self.state, self.key = upper.state, upper.key
        return ModelOutput(self.task.expand_logits(get_logits(output)), get_features(output))

    def together(self, *views: Array) -> list[ModelOutput]:
        """The output for each view, from one pass in which they share batch statistics."""
        cuts = np.cumsum([len(view) for view in views])[:-1]
        parts = (jnp.split(x, cuts) for x in self.output(jnp.concatenate(views)))
        return list(map(ModelOutput, *parts, strict=True))

    def guess(self, images: Array) -> ModelOutput:
        """The output as in prediction: no dropout, running statistics, and no learning."""
        fixed = self.frozen().copy(state=jax.lax.stop_gradient(self.state))
        return fixed.output(images, train=False)

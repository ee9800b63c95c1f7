"""An ensemble in training: its arrays, and how one member's become a `Net` and arrays again."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from sslkd.data.augment import Views
from sslkd.data.tasks import SingleLabelTask
from sslkd.ensemble import TRUNK, Variables, init_ensemble, split_variables
from sslkd.methods.base import Method
from sslkd.methods.net import BoundNetwork, Net
from sslkd.methods.pool import Pool
from sslkd.models.auxiliary_networks import Encoder, Generator

_ADAM = optax.scale_by_adam()
_OTHERS = 2**30  # Folded into a key, this is no member's number.
MAIN = "main"

type ByNetwork = dict[str, Variables]
"""An entry for the classifier, `MAIN`, and one for each of a method's peers and aides."""


class TrainState(NamedTuple):
    """An ensemble in training. Every leaf has a leading K axis, but those of a frozen trunk.

    Attributes:
        others: The state of each further network that the method trains.
        memory: What else the method keeps.
    """

    params: Variables
    model_state: Variables
    optimizer_state: optax.OptState
    trunk: Variables
    others: dict[str, TrainState]
    memory: dict[str, PyTree[Array]]

    @classmethod
    def create(cls, variables: Variables) -> TrainState:
        """The state of an ensemble's `variables` with a fresh optimizer."""
        trunk, rest = split_variables(variables)
        params = rest.pop("params")
        return cls(params, rest, jax.vmap(_ADAM.init)(params), trunk, {}, {})

    @property
    def variables(self) -> Variables:
        """The classifiers' variables, as Flax names them."""
        return {"params": self.params, **self.model_state} | (
            {TRUNK: self.trunk} if self.trunk else {}
        )

    def get_variables_by_network(self) -> tuple[ByNetwork, ByNetwork]:
        """The parameters, and the other variables."""
        networks = {MAIN: self, **self.others}
        return (
            {name: network.params for name, network in networks.items()},
            {name: network.model_state for name, network in networks.items()},
        )

    def reset_optimizer_state(self) -> TrainState:
        """The same weights and memory, with Adam at its start."""
        others = {name: other.reset_optimizer_state() for name, other in self.others.items()}
        return self._replace(optimizer_state=jax.vmap(_ADAM.init)(self.params), others=others)

    def apply_gradients(
        self,
        grads: ByNetwork,
        states: ByNetwork,
        rate: Callable[[str, str], Float[Array, ""]],
        name: str = MAIN,
    ) -> TrainState:
        """The state after one Adam step of every network, at `rate(network, module)`."""
        updates, optimizer_state = jax.vmap(_ADAM.update)(grads[name], self.optimizer_state)
        return self._replace(
            params={
                module: optax.tree.add_scale(params, -rate(name, module), updates[module])
                for module, params in self.params.items()
            },
            model_state=states[name],
            optimizer_state=optimizer_state,
            others={
                x: other.apply_gradients(grads, states, rate, x) for x, other in self.others.items()
            },
        )


@dataclasses.dataclass(frozen=True)
class MemberSpec:
    """The components of a member, without arrays. `backend` is that of auxiliary networks."""

    model: nn.Module
    method: Method
    views: Views
    task: SingleLabelTask
    backend: str = "auto"

    def bind(
        self,
        params: ByNetwork,
        states: ByNetwork,
        memory: dict[str, PyTree[Array]],
        key: PRNGKeyArray,
        trunk: Variables,
    ) -> Net:
        """One member's arrays, as its method uses them."""
        aides = {
            name: module.clone(backend=self.backend)
            if isinstance(module, Generator | Encoder)
            else module
            for name, module in self.method.aides(self.views).items()
        }
        names = [*self.method.peers, *aides]
        keys = {name: jax.random.fold_in(key, _OTHERS + i) for i, name in enumerate(names)}

        def own(name: str) -> tuple[Variables, Variables, PRNGKeyArray]:
            return params.get(name, {}), states.get(name, {}), keys.get(name, key)

        return Net(
            *(self.model, *own(MAIN), self.task, trunk),
            peers={x: Net(self.model, *own(x), self.task, trunk) for x in self.method.peers},
            aides={name: BoundNetwork(module, *own(name)) for name, module in aides.items()},
            memory=dict(memory),
        )

    def init(
        self,
        key: PRNGKeyArray,
        size: int,
        pool: Pool,
        batch_size: int,
        pretrained: Variables | None = None,
    ) -> TrainState:
        """`size` members as `init_ensemble` draws them, with all that the method gives each."""

        def classifiers(key: PRNGKeyArray) -> TrainState:
            return TrainState.create(
                init_ensemble(self.model, key, size, self.views.size, pretrained)
            )

        def prepare(k: Int[Array, ""], params: ByNetwork, states: ByNetwork) -> tuple:
            net = self.bind(params, states, {}, jax.random.fold_in(keys[0], k), state.trunk)
            self.method.init(net, pool, jnp.zeros((batch_size, *[self.views.size] * 2, 3)))
            others = net.peers | net.aides
            return {x: {"params": y.params, **y.state} for x, y in others.items()}, net.memory

        keys = jax.random.split(jax.random.fold_in(key, _OTHERS), 1 + len(self.method.peers))
        peers = dict(zip(self.method.peers, map(classifiers, keys[1:]), strict=True))
        state = classifiers(key)._replace(others=peers)
        others, memory = jax.vmap(prepare)(jnp.arange(size), *state.get_variables_by_network())
        others = {name: TrainState.create(variables) for name, variables in others.items()}
        return state._replace(others=others, memory=memory)

    def get_inference_variables(self, state: TrainState) -> Variables:
        """The variables of the ensemble that predicts."""

        def ship(params: ByNetwork, states: ByNetwork, memory: dict) -> tuple[Variables, Variables]:
            net = self.method.ship(self.bind(params, states, memory, jax.random.key(0), {}))
            return net.params, net.state

        params, model_state = jax.vmap(ship)(*state.get_variables_by_network(), state.memory)
        return state._replace(params=params, model_state=model_state).variables


def get_model_states(net: Net) -> ByNetwork:
    """The variables that are not parameters, as a member's passes have left them."""
    return {name: network.state for name, network in ({MAIN: net} | net.peers | net.aides).items()}

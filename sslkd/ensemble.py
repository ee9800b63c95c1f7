"""K members as one pytree whose every leaf has a leading K axis, and the one map over them."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from sslkd.errors import make_unknown_name_error
from sslkd.models.backbone import Backbone, Variables

MEMBERS, BATCH = "members", "batch"
"""The axes of a device mesh."""

TRUNK = "trunk"
"""The key, beside an ensemble's stacked collections, of the frozen variables that members share."""


def split_model(model: nn.Module) -> tuple[nn.Module | None, nn.Module]:
    """The frozen trunk of a model that has one, and the part of which each member owns a copy."""
    return model.split() if isinstance(model, Backbone) else (None, model)


def init_ensemble(
    model: nn.Module,
    key: PRNGKeyArray,
    size: int,
    image_size: int,
    pretrained: Variables | None = None,
) -> Variables:
    """Stacked variables for `size` members, and any trunk's. Member k draws from `key` and k alone.

    Args:
        model: The module of one member.
        key: The source of every variable that `pretrained` lacks.
        size: K.
        image_size: The side of the square images that the model will see.
        pretrained: Some of the variables, stacked over any number of sets of weights, which
            the members take in turn.
    """
    trunk, branch = split_model(model)
    given = flatten_dict(jax.tree.map(jnp.asarray, pretrained or {}))

    def init(part: nn.Module, inputs: Array, member: Int[Array, ""] | int) -> Variables:
        fresh = flatten_dict(part.init(jax.random.fold_in(key, member), inputs, train=False))
        taken = {path: x[member % len(x)] for path, x in given.items() if path in fresh}
        return unflatten_dict(fresh | taken)

    inputs: Any = jnp.zeros((1, image_size, image_size, 3))
    shared = {}
    if trunk is not None:
        shared = {TRUNK: init(trunk, inputs, 0)}
        inputs = trunk.apply(shared[TRUNK], inputs, train=False)
    return jax.vmap(functools.partial(init, branch, inputs))(jnp.arange(size)) | shared


def split_variables(variables: Variables) -> tuple[Variables, Variables]:
    """The trunk's variables, which may be none, and the members' stacked ones."""
    return variables.get(TRUNK, {}), {name: x for name, x in variables.items() if name != TRUNK}


def get_member_variables(variables: Variables, member: int) -> Variables:
    """The variables with which one member runs alone, as the whole model."""
    trunk, stacked = split_variables(variables)
    return merge_variables(trunk, jax.tree.map(lambda x: x[member], stacked))


def merge_variables(trunk: Variables, own: Variables) -> Variables:
    """A trunk's variables and one member's, as those of the whole model."""
    return unflatten_dict(flatten_dict(trunk) | flatten_dict(own))


def apply_shared_trunk(
    model: nn.Module, trunk_variables: Variables, view: Callable, source: PyTree[Array]
) -> tuple[Callable, PyTree[Array]]:
    """Gives `view(k, source)` back as it is, or else what a trunk makes of member 0's views.

    Returns:
        A function and its second argument, which yield the input of member k.
    """
    trunk, _ = split_model(model)
    if trunk is None:
        return view, source
    apply = functools.partial(trunk.apply, trunk_variables, train=False)
    return lambda k, features: features, jax.tree.map(apply, view(0, source))


def get_ensemble_size(stacked: PyTree[Array]) -> int:
    """K."""
    return len(jax.tree.leaves(stacked)[0])


def map_members(
    function: Callable[..., PyTree[Array]],
    stacked: PyTree[Array],
    shared: PyTree[Array],
    *,
    execution: str,
    mesh: Mesh | None = None,
) -> PyTree[Array]:
    """Stacks `function(k, member k of stacked, shared)` over the members.

    Args:
        function: The work of one member.
        stacked: What each member owns.
        shared: What all members see.
        execution: `"vmap"` batches the members' operations. `"loop"` unrolls the members.
            `"scan"` compiles one member, and recomputes its forward pass for the gradient, so
            that neither compile time nor the memory for activations grows with K.
        mesh: Devices, of which each place along the axis `members` takes an equal share.
    """
    if execution not in _EXECUTIONS:
        raise make_unknown_name_error("execution", execution, _EXECUTIONS)

    def local(owned: PyTree[Array], shared: PyTree[Array]) -> PyTree[Array]:
        return _EXECUTIONS[execution](lambda member: function(*member, shared), owned)

    if mesh is not None and mesh.shape[MEMBERS] > 1:
        split, whole = PartitionSpec(MEMBERS), PartitionSpec()
        local = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(split, whole),
            out_specs=split,
            axis_names={MEMBERS},
            check_vma=False,
        )
    return local((jnp.arange(get_ensemble_size(stacked)), stacked), shared)


def shard_batch(batch: Array, mesh: Mesh | None) -> Array:
    """Spreads `batch`, and so all that is computed from it, along the mesh's axis `batch`."""
    if mesh is None:
        return batch
    return jax.lax.with_sharding_constraint(batch, NamedSharding(mesh, PartitionSpec(BATCH)))


def _loop(function: Callable, stacked: PyTree[Array]) -> PyTree[Array]:
    leaves, structure = jax.tree.flatten(stacked)
    members = zip(*map(jnp.unstack, leaves), strict=True)
    traced_once = jax.jit(function)
    results = [traced_once(jax.tree.unflatten(structure, member)) for member in members]
    return jax.tree.map(lambda *values: jnp.stack(values), *results)


_EXECUTIONS: dict[str, Callable] = {
    "vmap": lambda function, stacked: jax.vmap(function)(stacked),
    "loop": _loop,
    "scan": lambda function, stacked: jax.lax.map(jax.checkpoint(function), stacked),
}

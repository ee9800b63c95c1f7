"""How members and batches are laid over devices and processes."""

import math

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from sslkd.ensemble import BATCH, MEMBERS
from sslkd.errors import UserError


def choose_mesh_shape(devices: int, members: int, batch_size: int) -> tuple[int, int]:
    """How many ways to split the members and the batch.

    Of the splits that keep the most devices busy, this takes the one that splits the members
    most: members exchange only logits, and parts of a batch exchange gradients.
    """
    shapes = [
        (across, parts)
        for across in range(1, members + 1)
        for parts in range(1, devices // across + 1)
        if members % across == 0 and batch_size % parts == 0
    ]
    return max(shapes, key=lambda shape: (math.prod(shape), shape[0]))


def make_mesh(members: int, batch_size: int) -> Mesh:
    """The mesh for this ensemble on the devices that JAX sees."""
    shape = choose_mesh_shape(jax.device_count(), members, batch_size)
    devices = jax.devices()[: math.prod(shape)]
    if len({device.process_index for device in devices}) < jax.process_count():
        raise UserError(
            f"{members} members and batches of {batch_size} would leave a process with no work. "
            f"Make train.batch_size a multiple of {jax.device_count()}."
        )
    return Mesh(np.reshape(devices, shape), (MEMBERS, BATCH))


def initialize_distributed(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """Joins the other processes: through `coordinator`, or as JAX detects them on a cluster."""
    if len({x is None for x in (coordinator, processes, process_id)}) > 1:
        raise UserError("Give all of --coordinator, --processes and --process_id, or none.")
    local = coordinator is not None and coordinator.startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if local else None,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Cannot join the other processes: {error}") from error


def is_primary_process() -> bool:
    """Whether this is the one process that prints and writes files."""
    return jax.process_index() == 0


def broadcast_from_primary(decision: bool) -> bool:
    """The leader's `decision`, in every process. Waits for all of them."""
    if jax.process_count() == 1:
        return decision
    return bool(multihost_utils.broadcast_one_to_all(np.int32(decision)))

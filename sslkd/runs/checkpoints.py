"""The two newest checkpoints of a run, kept by Orbax and verified when they are read."""

import contextlib
import errno
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree, UInt32
from orbax.checkpoint import v1 as ocp

from sslkd.errors import UserError, format_list


@jax.jit
def _compute_checksums(arrays: PyTree[Array]) -> tuple[UInt32[Array, " leaves"], Bool[Array, ""]]:
    """A checksum of each array that no sharding changes, and whether every number is finite."""
    leaves = jax.tree.leaves(arrays)
    sums = [leaf.view(f"uint{8 * leaf.itemsize}").sum(dtype=jnp.uint32) for leaf in leaves]
    return jnp.stack(sums), jnp.isfinite(jnp.stack([leaf.sum() for leaf in leaves])).all()


def _get_shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): tuple(leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Checkpoints:
    """Saves a tree of arrays with a record in JSON. Every process must make every call."""

    def __init__(self, checkpointer: ocp.training.Checkpointer) -> None:
        self._checkpointer = checkpointer

    @classmethod
    @contextlib.contextmanager
    def open(cls, directory: Path) -> Iterator[Checkpoints]:
        """Opens `directory`, and clears away any save that was cut short."""
        context = ocp.Context()
        context.array.saving.use_compression = False  # Weights hardly shrink.
        with ocp.training.Checkpointer(
            directory,
            context=context,
            preservation_policy=ocp.training.preservation_policies.LatestN(2),  # type: ignore[arg-type]
            cleanup_tmp_directories=True,
        ) as checkpointer:
            yield cls(checkpointer)

    def steps(self) -> list[int]:
        """The steps at which the kept checkpoints were saved."""
        return sorted(checkpoint.step for checkpoint in self._checkpointer.checkpoints)

    def save(self, step: int, arrays: PyTree[Array], record: dict[str, Any]) -> None:
        """Returns once the checkpoint is whole on disk. Refuses numbers that are not finite."""
        checksums, finite = _compute_checksums(arrays)
        if not finite:
            raise FloatingPointError(f"The weights are not finite after step {step}.")
        meta = {"record": record, "checksums": checksums.tolist()}
        try:
            self._checkpointer.save_checkpointables(step, {"arrays": arrays}, custom_metadata=meta)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise OSError(f"Cannot save to {self._checkpointer.directory}: {error}") from error

    def restore(
        self, abstract_state: PyTree[jax.ShapeDtypeStruct]
    ) -> tuple[PyTree[Array], dict] | None:
        """Returns the newest intact checkpoint, sharded as `abstract_state`, or None."""
        steps = self.steps()
        damaged: dict[int, Exception] = {}
        for step in reversed(steps):
            try:
                restored = self._load(step, abstract_state)
            except MemoryError, jax.errors.JaxRuntimeError:
                raise  # No fault of the checkpoint's.
            except Exception as error:  # Damage surfaces as many kinds, from several libraries.
                if getattr(error, "errno", None) not in (None, errno.ENOENT):
                    raise  # Nor is a file system that fails to read.
                self._check_structure(step, abstract_state)
                damaged[step] = error
                continue
            for bad in damaged:
                warnings.warn(f"Checkpoint {bad} is damaged; resuming from {step}.", stacklevel=2)
                self._checkpointer.delete(bad)
            return restored
        if damaged:
            raise UserError(
                f"No checkpoint in {self._checkpointer.directory} can be read "
                f"({damaged[steps[-1]]}). Delete that folder to train from the start."
            )
        return None

    def _check_structure(self, step: int, abstract_state: PyTree[jax.ShapeDtypeStruct]) -> None:
        """Raises `UserError` if the checkpoint's intact metadata lists other arrays."""
        try:
            metadata: Any = self._checkpointer.checkpointables_metadata(step).metadata
            stored = _get_shapes(metadata["arrays"])
        except Exception:  # Damage, which the caller reports.
            return
        expected = _get_shapes(abstract_state)
        if stored and (names := sorted({name for name, _ in stored.items() ^ expected.items()})):
            raise UserError(
                f"Checkpoint {step} in {self._checkpointer.directory} belongs to a different model "
                f"or method. These arrays differ: {format_list(names, 5)}. Restore the code that "
                "wrote it, or use a new workdir."
            )

    def _load(
        self, step: int, abstract_state: PyTree[jax.ShapeDtypeStruct]
    ) -> tuple[PyTree[Array], dict]:
        meta: Any = self._checkpointer.checkpointables_metadata(step).custom_metadata
        arrays = self._checkpointer.load_checkpointables(step, {"arrays": abstract_state})["arrays"]
        if _compute_checksums(arrays)[0].tolist() != meta["checksums"]:
            raise ValueError("its checksums differ")
        return arrays, meta["record"]

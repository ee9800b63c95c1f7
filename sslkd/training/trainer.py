"""The pure functions of an ensemble, compiled once and placed on the devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from sslkd import hardware
from sslkd.data.augment import Images
from sslkd.data.loader import DeviceLoader, split_into_batches
from sslkd.ensemble import MEMBERS, Variables
from sslkd.errors import UserError
from sslkd.evaluation.inference import (
    choose_execution,
    make_forward,
    prediction_batch_size,
    prefetch_to_host,
)
from sslkd.fused_attention import enable_fused_attention
from sslkd.methods.pool import Pool
from sslkd.models import uses_xla_convolutions
from sslkd.training.mesh import make_mesh
from sslkd.training.schedule import rate_factors, sample_epoch
from sslkd.training.state import MemberSpec, TrainState
from sslkd.training.step import Lesson, Step, StepMetrics, make_multi_step, make_step

STEPS_PER_CALL = 8
_RESIDENT_FRACTION = 0.25  # Of an accelerator's memory, the most that the images may take.
_USABLE_FRACTION = 0.85  # Of a device's memory, the most that the step may take.


class InsufficientMemoryError(UserError):
    """The step needs more memory than a device has."""


class Trainer:
    """Initializes, trains and runs one ensemble on one store of images."""

    def __init__(
        self,
        config: ConfigDict,
        member: MemberSpec,
        images: Images,
        pool: Pool,
        pretrained: Variables | None = None,
    ) -> None:
        self._config, self.member, self._pretrained = config, member, pretrained
        self.images = images
        self.initial_pool, views = member.method.init_pool(pool), member.views
        self.mesh = make_mesh(config.ensemble.size, config.train.batch_size)
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        by_member: Any = NamedSharding(self.mesh, PartitionSpec(MEMBERS))
        stacked = TrainState(*[by_member] * len(TrainState._fields))
        self._placement = stacked._replace(trunk=cast(Any, self.replicated))
        self._local_members = config.ensemble.size // self.mesh.shape[MEMBERS]
        self._set_execution(choose_execution(config.ensemble.execution, self._local_members))
        # On a CPU, XLA runs the gradients of its convolutions up to 100 times slower inside a loop.
        avoids_loop = hardware.is_cpu_backend() and uses_xla_convolutions(member.model, views.size)
        self._steps_per_call = 1 if avoids_loop else STEPS_PER_CALL
        self.prediction_batch = prediction_batch_size(config.train.batch_size, views.size)
        # On a CPU, streaming costs nothing and leaves the images to the page cache.
        fits = images.pixels.nbytes < _RESIDENT_FRACTION * hardware.get_memory_limit()
        resident = {"auto": fits and not hardware.is_cpu_backend(), "device": True, "stream": False}
        self._feed = DeviceLoader(images, self.replicated, resident=resident[config.data.placement])
        self._jit = functools.partial(hardware.jit, ops_backend=member.backend)
        self._init = self._jit(self._init_state, out_shardings=self._placement)

    def _set_execution(self, execution: str) -> None:
        """Sets `execution`, and enables fused attention if it is correct under that execution."""
        member, self.execution = self.member, execution
        model = enable_fused_attention(member.model, member.views.size, execution, self.mesh)
        self.member = dataclasses.replace(member, model=model)

    def _init_state(self, key: PRNGKeyArray, pretrained: Variables | None) -> TrainState:
        size, batch_size = self._config.ensemble.size, self._config.train.batch_size
        return self.member.init(key, size, self.initial_pool, batch_size, pretrained)

    def init(self, key: PRNGKeyArray) -> TrainState:
        """The pretrained weights with new heads, and a new optimizer."""
        return self._init(key, self._pretrained)

    def reset_optimizer(self, state: TrainState) -> TrainState:
        """The same weights with a new optimizer."""
        return jax.jit(TrainState.reset_optimizer_state, out_shardings=self._placement)(state)

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The shapes and the placement of the state."""
        shapes = self._init.eval_shape(jax.random.key(0), self._pretrained)
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            jax.tree.broadcast(self._placement, shapes),
        )

    def make_step(self, stage: int, mesh: Mesh | None) -> Step:
        """Returns the training step of `stage`, not jitted."""
        return make_step(
            self.member.model,
            self.member.method,
            self.member.views,
            execution=self.execution,
            mesh=mesh,
            task=self.member.task,
            stage=stage,
            backend=self.member.backend,
            rate_factors=rate_factors(self._config.train, self.member.model),
        )

    def jit_steps(self, stage: int = 0) -> tuple[Any, tuple]:
        """The training step, repeated and jitted, and the shapes of its arguments."""
        member, pool = self.member, self.initial_pool
        rows = np.zeros(len(pool.targets), np.int32)
        epoch = sample_epoch(self._config, member.method, pool, rows, round=1, epoch=1)
        lessons = jax.tree.map(lambda x: x[[0] * self._steps_per_call], epoch)
        step = self.make_step(stage, self.mesh)
        steps = self._jit(
            make_multi_step(step),
            donate_argnums=0,
            out_shardings=(self._placement, self.replicated),
        )
        images = self._feed.shapes(lessons.rows.size)
        return steps, (self.state_shapes, images, lessons, jax.random.key(0), 0, 0)

    def compile(self) -> int:
        """Compiles the step of each stage, and returns the bytes that it needs on each device.

        Raises:
            DoesNotFitError: With the setting that would help. Under `auto`, `scan` is tried first.
        """
        stages = map(self.jit_steps, range(1 + len(self.member.method.stage_starts)))
        usable = _USABLE_FRACTION * hardware.get_memory_limit()
        try:
            self._steps = [steps.lower(*shapes).compile() for steps, shapes in stages]
            memory = [steps.memory_analysis() for steps in self._steps]
            needed = max(x.argument_size_in_bytes + x.temp_size_in_bytes for x in memory)
        except jax.errors.JaxRuntimeError as error:  # An accelerator's compiler may notice first.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            needed = None
        if needed is not None and needed <= usable:
            return needed
        can_scan = self.execution != "scan" and self._local_members > 1
        if can_scan and self._config.ensemble.execution == "auto":
            self._set_execution("scan")
            return self.compile()
        amount = "more" if needed is None else f"{needed / 1e9:.1f} GB"
        setting = self._suggest_memory_setting(needed or 1.5 * usable, usable, can_scan)
        raise InsufficientMemoryError(
            f"Each device has {usable / 1e9:.1f} GB to use, and a step needs {amount}. "
            f"Try --config.{setting}."
        )

    def _suggest_memory_setting(self, needed: float, usable: float, can_scan: bool) -> str:
        size = self._config.ensemble.size
        gradients = self.state_shapes.get_variables_by_network()[0]
        leaves = jax.tree.leaves((self.state_shapes, gradients))
        weights = sum(x.size * x.dtype.itemsize for x in leaves) * self._local_members / size
        activations = max(needed - weights, 1)
        one_member = activations / self._local_members if can_scan else activations
        if can_scan and weights + 1.5 * one_member <= usable:
            return "ensemble.execution=scan"
        batch = int(0.8 * self._config.train.batch_size * (usable - weights) / activations)
        if batch >= 2:
            return f"train.batch_size={1 << batch.bit_length() - 1}"
        if (members := int(0.8 * size * (usable - one_member) / weights)) >= 1:
            return f"ensemble.size={min(members, size - 1)} --config.ensemble.execution=scan"
        return f"data.image_size={self.member.views.size // 2} or a smaller model.name"

    def train(
        self,
        state: TrainState,
        lessons: Lesson,
        key: PRNGKeyArray,
        first: int,
        progress: Callable[[int], None] = lambda steps: None,
        stage: int = 0,
    ) -> tuple[TrainState, StepMetrics]:
        """Takes the stacked `lessons` as steps `first` and on, consuming `state`.

        Returns:
            The new state, and the metrics of every step on the host.
        """
        total = len(lessons.rows)
        starts = range(0, total, self._steps_per_call)
        calls = [
            jax.tree.map(lambda x, at=at: x[at], lessons)
            for at in split_into_batches(np.arange(total), self._steps_per_call)
        ]
        fed, logs = self._feed([call.rows for call in calls]), []
        for start, call, (images, index) in zip(starts, calls, fed, strict=True):
            count = min(self._steps_per_call, total - start)
            call = call._replace(rows=index)
            state, metrics = self._steps[stage](state, images, call, key, first + start, count)
            logs.append(metrics)
            # An accelerator stays one call ahead; a CPU would hold two calls' scratch memory.
            jax.block_until_ready(logs[-1] if hardware.is_cpu_backend() else logs[-2:-1])
            progress(count)
        return state, StepMetrics(*np.concatenate(jax.device_get(logs), axis=1)[:, :total])

    @functools.cached_property
    def _forward(self) -> dict[str, Any]:
        """The jitted forward passes."""
        model, views = self.member.model, self.member.views
        make = functools.partial(
            make_forward, model, views, execution=self.execution, mesh=self.mesh
        )
        passes = {"fast": make(), "exact": make(exact=True), "features": make(features=True)}
        return {name: self._jit(x, out_shardings=self.replicated) for name, x in passes.items()}

    def compile_forward(self) -> None:
        """Compiles the forward pass of plain views."""
        batch = self.prediction_batch
        shapes = self.state_shapes.variables, self._feed.shapes(batch), np.zeros(batch, np.int32)
        self._forward["fast"].lower(*shapes, None).compile()

    def forward(
        self,
        variables: Variables,
        rows: Int[np.ndarray, " N"],
        key: PRNGKeyArray | None = None,
        kind: str = "fast",
    ) -> Float[np.ndarray, "K N C"]:
        """Every member's logits for at least one stored image: weak views if there is a `key`.

        `kind` may be `"exact"` or `"features"`, as `make_forward` explains them.
        """
        batches, forward = (
            list(split_into_batches(rows, self.prediction_batch)),
            self._forward[kind],
        )
        results = (
            forward(variables, images, index, None if key is None else _keys(key, batch))
            for batch, (images, index) in zip(batches, self._feed(batches), strict=True)
        )
        return np.concatenate(list(prefetch_to_host(results)), axis=1)[:, : len(rows)]


# A key for each image by its number, so that its view does not depend on the batch that it is in.
_keys = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))

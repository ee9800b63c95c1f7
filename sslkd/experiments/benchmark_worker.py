"""The worker that times one row of the benchmark: a run's own engine, on random images."""

import functools
import timeit
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from sslkd import hardware
from sslkd.config import apply_overrides, validate_config
from sslkd.data.augment import Images, Views
from sslkd.data.images import ResizeSpec
from sslkd.data.tasks import make_task
from sslkd.ensemble import split_model
from sslkd.experiments.worker_process import Benchmark, serve_benchmarks
from sslkd.methods import build_method
from sslkd.methods.base import Method
from sslkd.methods.pool import Pool
from sslkd.models import build_model
from sslkd.models.backbone import Backbone
from sslkd.models.timm_weights import infer_variable_shapes
from sslkd.training.schedule import get_schedule_position, sample_epoch
from sslkd.training.setup import resolve_config
from sslkd.training.state import MemberSpec
from sslkd.training.step import Lesson
from sslkd.training.trainer import STEPS_PER_CALL, Trainer

CLASS_COUNT = 7
_BATCHES_STORED = 8
_SCHEDULE = {"train.epochs": 10, "train.rounds": 1}
_EPOCH = 5  # Halfway, a method is in its main stage.


def make_trainer(config: ConfigDict) -> Trainer:
    """Builds the engine of a validated config, with random images and no pretrained weights."""
    geometry = ResizeSpec(config.data.image_size, config.data.crop_fraction)
    count = _BATCHES_STORED * config.train.batch_size
    pixels = np.random.default_rng(0).integers(
        256, size=(count, geometry.max_pixel_count, 3), dtype="u1"
    )
    images = Images(
        pixels, np.full((count, 2), (geometry.short_side, geometry.max_long_side), np.int32)
    )
    views = Views(size=geometry.image_size, **config.augment)
    task = make_task(config.data, map(str, range(CLASS_COUNT)))
    model, method = build_model(config.model, CLASS_COUNT), build_method(config.method)
    member = MemberSpec(model, method, views, task, hardware.resolve_backend(config.model.backend))
    labels = np.resize(np.array([*task.classes, *[""] * CLASS_COUNT], object), count)
    return Trainer(config, member, images, Pool.from_targets(task.targets(labels)))


def plan_steps(config: ConfigDict, trainer: Trainer, steps: int) -> Lesson:
    """Returns `steps` stacked lessons on the random images of `make_trainer`."""
    config, pool = apply_overrides(config, {"train.steps_per_epoch": steps}), trainer.initial_pool
    return sample_epoch(
        config, trainer.member.method, pool, np.arange(len(pool.targets)), 1, _EPOCH
    )


def prepare_benchmark(
    task: str, settings: dict[str, Any], cold: bool, profile: str | None
) -> Benchmark:
    """Compiles `task`. See `sslkd.experiments.bench.start_benchmark_worker` for the arguments."""
    hardware.cache_compilations()
    config, key = (
        apply_overrides(resolve_config(validate_config(settings))[0], _SCHEDULE),
        jax.random.key(0),
    )
    trainer, batch = make_trainer(config), config.train.batch_size
    compile = trainer.compile if task == "train" else trainer.compile_forward
    description: dict[str, Any] = {"compile_seconds": timeit.timeit(compile, number=1)}
    if cold:
        jax.clear_caches()
        description["cached_compile_seconds"] = timeit.timeit(compile, number=1)
        rate = _measure_matmul_rate(hardware.resolve_dtype(config.model.dtype))
        device_count = 1 if hardware.is_cpu_backend() else trainer.mesh.size
        description["matrix_flops_per_second"] = rate * device_count
        is_countable = task == "predict" or trainer.member.method.views == Method().views
        description["flops_per_image"] = _count_flops(task, config) if is_countable else None
    state = trainer.init(key)

    def get_indices(count: int) -> np.ndarray:
        return np.arange(count) % (_BATCHES_STORED * batch)

    def train(steps: int) -> None:
        nonlocal state
        stage = get_schedule_position(config.train, trainer.member.method, 1, _EPOCH).stage
        state, _ = trainer.train(state, plan_steps(config, trainer, steps), key, 0, stage=stage)

    def predict(steps: int) -> None:
        trainer.forward(state.variables, get_indices(steps * trainer.prediction_batch))

    description |= {
        "backend": trainer.member.backend,
        "fused_attention": getattr(trainer.member.model, "fused_attention", False),
        "execution": trainer.execution,
        "batch_size": batch if task == "train" else trainer.prediction_batch,
        "devices": hardware.describe_devices()[: trainer.mesh.size],
        "dtype": hardware.resolve_dtype(config.model.dtype).name,
        "version": f"JAX {jax.__version__}",
    }
    run_steps = train if task == "train" else predict
    if profile:
        run_steps(1)
        with jax.profiler.trace(profile, create_perfetto_trace=True):
            run_steps(STEPS_PER_CALL)
    return run_steps, lambda: description | {"peak_bytes": hardware.get_peak_memory()}


def _count_flops(task: str, config: ConfigDict) -> float:
    """Returns XLA's FLOP count for one member-image in prediction, tripled for training."""
    model, size = build_model(config.model, CLASS_COUNT), config.data.image_size
    model = (
        model.clone(backend="reference", dtype=jnp.float32)
        if isinstance(model, Backbone)
        else model
    )

    def count(part: nn.Module | None) -> float:
        if part is None:
            return 0
        images = jax.ShapeDtypeStruct((64, size, size, 3), np.float32)
        with jax.default_device(jax.devices("cpu")[0]):
            apply = jax.jit(functools.partial(part.apply, train=False))
            cost: Any = apply.lower(infer_variable_shapes(part, size), images).cost_analysis()
        return cost["flops"] / images.shape[0]

    whole, shared = count(model), count(split_model(model)[0])
    return (3 if task == "train" else 1) * (whole - shared) + shared / config.ensemble.size


def _measure_matmul_rate(dtype: jnp.dtype) -> float:
    """Returns the highest FLOP/s of one device on a large matrix product."""
    side = 2048 if hardware.is_cpu_backend() else 8192
    x = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = jax.jit(functools.partial(jnp.matmul, preferred_element_type=jnp.float32))
    times = timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=10)
    return 2 * side**3 / min(times)


if __name__ == "__main__":
    serve_benchmarks(prepare_benchmark)

"""Run by test_mesh.py in a process with four CPU devices. Fails by assertion."""

import math
import re
import sys

import jax
import numpy as np

import sslkd
from sslkd import hardware
from sslkd.config import validate_config
from sslkd.experiments.benchmark_worker import CLASS_COUNT, make_trainer, plan_steps
from sslkd.training import trainer as trainers

BATCH = 8


def config_for(members, **settings):
    small = {"train.batch_size": BATCH, "data.image_size": 16, "model.dtype": "float32"}
    return validate_config(sslkd.get_config("demo", small | {"ensemble.size": members} | settings))


def one_step(config):
    trainer, key = make_trainer(config), jax.random.key(0)
    trainer.compile()
    lessons = plan_steps(config, trainer, 1)
    state, metrics = trainer.train(trainer.init(key), lessons, key, 0)
    moments = [x.optimizer_state.mu for x in (state, *state.others.values())]
    return trainer, jax.device_get((moments, state.model_state, state.memory, metrics))


def check_updates(model="tests.small_models:Tiny", backend="auto"):
    """Without distillation, member k's update is the same in an ensemble of any size."""
    alone = {"method.distillation_weight": 0, "model.name": model, "model.backend": backend}
    make_mesh, first = trainers.make_mesh, np.array(jax.devices()[:1]).reshape(1, 1)
    trainers.make_mesh = lambda *_: jax.sharding.Mesh(first, ("members", "batch"))
    _, (*expected, _) = one_step(config_for(3, **alone, **{"ensemble.execution": "scan"}))
    trainers.make_mesh = make_mesh
    for members, shape in (2, (2, 2)), (3, (1, 4)):
        trainer, (*actual, _) = one_step(config_for(members, **alone))
        assert trainer.mesh.devices.shape == shape
        for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(x, y[:members], rtol=1e-3, atol=1e-5)


def check_convolutions():
    check_updates("resnet6")


def check_gpu_backend():
    check_updates("resnet6", "gpu")
    settings = {"model.name": "resnet6", "model.backend": "gpu", "data.image_size": 28}
    steps, shapes = make_trainer(config_for(3, **settings)).jit_steps()
    text = steps.lower(*shapes).compile().as_text()
    gathered = re.findall(
        r" = f32\[([\d,]+)\]\S* (?:all-gather|all-to-all|collective-permute)", text
    )
    # Only per-channel sums cross devices: one row for each shard, and at most 64 channels.
    sizes = [math.prod(map(int, shape.split(","))) for shape in gathered]
    assert max(sizes, default=0) <= 4 * 3 * 64, gathered


def check_memory():
    """A method's own networks and memory follow their member, however the batch is split."""
    config = config_for(2, **{"method.name": "comatch"})
    trainer, split = one_step(config)
    assert trainer.mesh.devices.shape == (2, 2)
    first = np.array(jax.devices()[:1]).reshape(1, 1)
    trainers.make_mesh = lambda *_: jax.sharding.Mesh(first, ("members", "batch"))
    for x, y in zip(jax.tree.leaves(split), jax.tree.leaves(one_step(config)[1]), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-2, atol=1e-4)


def check_traffic():
    steps, shapes = make_trainer(config_for(4)).jit_steps()
    text = steps.lower(*shapes).compile().as_text()
    crossing = re.findall(r" = (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)\(", text)
    shapes = [shape for x in crossing for shape in re.findall(r"\[([\d,]+)\]", x)]
    assert f"{BATCH},{CLASS_COUNT}" in shapes
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == BATCH * CLASS_COUNT


def check_lowering():
    hardware.is_cpu_backend = lambda: False
    settings = {"model.name": "resnet18", "model.dtype": "bfloat16", "data.image_size": 32}
    trainer = make_trainer(config_for(12, **settings, **{"model.backend": "reference"}))
    assert trainer.execution == "vmap"
    steps, arguments = trainer.jit_steps()
    for platform in "cuda", "tpu":
        exported = jax.export.export(steps, platforms=[platform])(*arguments)
        text = exported.mlir_module()
        convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
        # 20 layers, each with two gradients but for the first; a device's 3 members are groups.
        assert len(convolutions) == 59 and exported.nr_devices == 4
        assert all("group_count = 3" in line and "xf32" not in line for line in convolutions)
        assert 'manual_axes={"members"' in text and "stablehlo.all_" not in text


if __name__ == "__main__":
    globals()[f"check_{sys.argv[1]}"]()

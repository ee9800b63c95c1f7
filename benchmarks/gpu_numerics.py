"""Checks one training step on the accelerator against the float32 reference on the CPU."""

import concurrent.futures
import itertools
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import sslkd
from sslkd.evaluation.inference import make_forward
from sslkd.fused_attention import enable_fused_attention
from sslkd.models import MODELS
from sslkd.models.ops.gpu.folded_batch_norm import matmul_batch_norm

IMAGE_SIZE, BATCH_SIZE, CLASS_COUNT = 56, 8, 4
# Every operation of each family, in few enough layers to compile quickly.
SHALLOW_MODELS = {
    "resnet50": {"depths": (2, 1, 0, 0)},
    "convnext_tiny": {"depths": (1, 1, 0, 0)},
    "vit_small_patch14_dinov2": {"depth": 2},
}
VARIANTS = ("float32", "vmap"), ("bfloat16", "vmap"), ("bfloat16", "loop")
# Maximum relative errors. bfloat16 changes the sign of some ReLU inputs, and with it the gradient.
BOUNDS = {
    "float32": {"logits": 1e-3, "loss": 1e-4, "head gradient": 1e-3, "gradient": 0.02},
    "bfloat16": {"logits": 0.05, "loss": 0.02, "head gradient": 0.05, "gradient": 0.3},
}


def run_step(name: str, backend: str, dtype: str, execution: str, device: jax.Device) -> dict:
    """Returns the inference logits of two members, and the loss and the gradients of a step."""
    model = MODELS[name](CLASS_COUNT, **SHALLOW_MODELS[name])
    coarse = np.random.default_rng(0).integers(256, size=(BATCH_SIZE, 8, 8, 3), dtype=np.uint8)
    pixels = coarse.repeat(9, 1).repeat(9, 2)
    images = sslkd.Images(pixels.reshape(BATCH_SIZE, -1, 3), np.full((BATCH_SIZE, 2), 72))
    indices = np.arange(BATCH_SIZE)
    targets = np.eye(CLASS_COUNT)[indices % CLASS_COUNT]
    lesson = sslkd.Lesson(indices, targets, np.ones(CLASS_COUNT), np.array(1e-4))
    with jax.default_device(jax.devices("cpu")[0]):
        init = jax.jit(lambda: sslkd.init_ensemble(model, jax.random.key(0), 2, IMAGE_SIZE))
        state = jax.device_get(sslkd.TrainState.create(init()))
    for layer in state.params.values():  # At 1e-5, a layer scale would hide its branch.
        if isinstance(layer, dict) and "gamma" in layer:
            layer["gamma"] = np.full_like(layer["gamma"], 0.5)
    model = model.clone(backend=backend, dtype=jax.numpy.dtype(dtype))
    precision = "highest" if dtype == "float32" else None
    with jax.default_device(device), jax.default_matmul_precision(precision):
        model = enable_fused_attention(model, IMAGE_SIZE, execution)
        views = sslkd.Views(size=IMAGE_SIZE)
        step = jax.jit(sslkd.make_step(model, sslkd.Method(), views, execution=execution))
        forward = jax.jit(make_forward(model, views, execution=execution))
        logits = forward(state.variables, images, indices)
        state, metrics = step(state, images, lesson, jax.random.key(1))
    gradient = state.optimizer_state.mu
    values = {
        "logits": logits,
        "loss": metrics.loss,
        "head gradient": gradient[model.head_name],
        "gradient": gradient,
    }
    values = {key: np.asarray(ravel_pytree(x)[0]) for key, x in jax.device_get(values).items()}
    return values | {"fused_attention": model.fused_attention}


def check_folded_variance() -> dict[str, Any]:
    """Checks the device's Gram matrix at full size, with means of several standard deviations."""
    rng = np.random.default_rng(0)
    rows = rng.normal(4, 1, (2, 32 * 56 * 56, 64)).astype(jax.numpy.bfloat16)
    matrix, ones = rng.normal(0.1, 1, (2, 64, 256)).astype(np.float32), np.ones(256, np.float32)
    apply = jax.jit(jax.vmap(lambda *x: matmul_batch_norm(*x, ones, ones, None, False)[2]))
    expected = (rows.astype(np.float64) @ matrix).var(1)
    error = float(np.abs(apply(rows, matrix) / expected - 1).max())
    return {"check": "folded batch norm, bfloat16: variance", "error": error, "bound": 0.02}


def check_numerics() -> list[dict[str, Any]]:
    """Returns the relative errors of the `gpu` backend, and exits if one exceeds its bound."""
    cpu, device = jax.devices("cpu")[0], jax.devices()[0]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        expected = {
            name: pool.submit(run_step, name, "reference", "float32", "loop", cpu)
            for name in SHALLOW_MODELS
        }
        actual = {
            (name, *variant): pool.submit(run_step, name, "gpu", *variant, device)
            for name, variant in itertools.product(SHALLOW_MODELS, VARIANTS)
        }
    rows = [check_folded_variance()]
    for (name, dtype, execution), future in actual.items():
        for quantity, bound in BOUNDS[dtype].items():
            a, b = future.result()[quantity], expected[name].result()[quantity]
            error = float(np.linalg.norm(a - b) / np.linalg.norm(b))
            attention = ", fused attention" if future.result()["fused_attention"] else ""
            check = f"{name}, {dtype}, {execution}{attention}: {quantity}"
            rows.append({"check": check, "error": error, "bound": bound})
    if failures := [row for row in rows if not row["error"] < row["bound"]]:
        raise SystemExit(f"These errors exceed their bounds: {failures}")
    return rows

"""The `gpu` backend in bfloat16 on real images, where pretrained weights make terms cancel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from PIL import Image

import sslkd
from sslkd.ensemble import get_member_variables
from sslkd.models import MODELS
from sslkd.models.ops import get_operations, reference
from sslkd.models.timm_weights import load_pretrained

pytestmark = pytest.mark.slow
IMAGE_SIZE = 224
CHECKPOINTS = [
    ("resnet50", "timm/resnet50.tv_in1k"),
    ("convnext_tiny", "timm/convnext_tiny.fb_in22k"),
    ("vit_small_patch14_dinov2", "timm/vit_small_patch14_dinov2.lvd142m"),
]


def load_model_and_images(real_data, name, weights, image_count):
    model = MODELS[name](7, backend="reference")
    pretrained = load_pretrained(weights, model, IMAGE_SIZE)
    init = functools.partial(sslkd.init_ensemble, model, jax.random.key(0), 1, IMAGE_SIZE)
    paths = sorted((real_data / "ham10000" / "images").iterdir())[:image_count]
    pixels = np.stack([Image.open(path).resize((IMAGE_SIZE, IMAGE_SIZE)) for path in paths])
    images = sslkd.Views(size=IMAGE_SIZE, **pretrained.normalization).normalize(pixels)
    return model, get_member_variables(jax.jit(init)(pretrained.variables), 0), images


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(expected)


@functools.partial(jax.jit, static_argnames=("backend", "stride"))
def differentiate_layer(backend, stride, x, kernel, scale, bias):
    """Returns the output, the standard deviations and the four gradients of one layer."""

    def apply(*arrays):
        operation = get_operations(backend).conv_batch_norm_activation
        y, _, variance = operation(*arrays, None, stride, False)
        return y, jnp.sqrt(variance + 1e-5)

    y, pull_back, std = jax.vjp(apply, x, kernel, scale, bias, has_aux=True)
    dy = 0.1 + jax.random.normal(jax.random.key(0), y.shape, jnp.bfloat16)
    return y, std, *pull_back(dy.astype(y.dtype))


@pytest.mark.parametrize("weights", ["timm/resnet50.tv_in1k", "timm/resnet50.a1_in1k"])
def test_folded_batch_norm_is_accurate_in_every_layer(real_data, weights, monkeypatch):
    model, variables, images = load_model_and_images(real_data, "resnet50", weights, 24)
    original, layers = reference.conv_batch_norm, []

    def record_layer(x, kernel, scale, bias, stride):
        if len(kernel) == 1 and x.shape[-1] < len(scale) <= 1024:
            layers.append((stride, x.astype(jnp.bfloat16), kernel, scale, bias))
        return original(x, kernel, scale, bias, stride)

    with monkeypatch.context() as patch:
        patch.setattr(reference, "conv_batch_norm", record_layer)
        model.apply(variables, images, train=True, mutable="batch_stats")
    assert len(layers) == 16
    for stride, *arrays in layers:
        actual = differentiate_layer("gpu", stride, *arrays)
        with jax.enable_x64():
            promoted = (np.asarray(x, np.float64) for x in arrays)
            expected = jax.device_get(differentiate_layer("reference", stride, *promoted))
        errors = list(map(compute_relative_error, actual, expected, strict=True))
        np.testing.assert_allclose(actual[1], expected[1], rtol=1e-3)
        assert max(errors) < 0.01


@pytest.mark.parametrize(("name", "weights"), CHECKPOINTS)
def test_features_are_close_to_float32(real_data, name, weights):
    model, variables, images = load_model_and_images(real_data, name, weights, 8)
    expected = jax.jit(model.apply)(variables, images)[1]
    actual = jax.jit(model.clone(backend="gpu", dtype=jnp.bfloat16).apply)(variables, images)[1]
    assert compute_relative_error(actual, expected) < 0.03


@pytest.mark.parametrize(("name", "weights"), CHECKPOINTS[1:])
def test_gradient_through_the_residual_stream_is_close_to_float32(real_data, name, weights):
    model, variables, images = load_model_and_images(real_data, name, weights, 2)

    def compute_gradient(model):
        gradient = jax.jit(jax.grad(lambda v: model.apply(v, images)[0][:, 0].sum()))(variables)
        return ravel_pytree(gradient)[0]

    actual = compute_gradient(model.clone(backend="gpu", dtype=jnp.bfloat16))
    expected = compute_gradient(model)
    assert compute_relative_error(actual, expected) < 0.15

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sslkd.fused_attention import enable_fused_attention, find_attention_error
from sslkd.models.ops import reference
from sslkd.models.ops.gpu.attention import cudnn_attention
from tests.small_models import SMALL

GPU_VIT = SMALL["vit"].clone(backend="gpu", dtype=jnp.bfloat16)


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Reports a GPU, and returns a function that replaces cuDNN's kernel with JAX's XLA one."""
    original = jax.nn.dot_product_attention

    def emulate_kernel(*, ignore_lengths=False):
        def attend(queries, keys, values, *, implementation, **lengths):
            assert implementation == "cudnn" and keys.shape[1] % 2 == 0
            return original(queries, keys, values, **({} if ignore_lengths else lengths))

        monkeypatch.setattr(jax.nn, "dot_product_attention", attend)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    find_attention_error.cache_clear()
    return emulate_kernel


@pytest.mark.parametrize("token_count", [4, 5])
def test_padding_does_not_change_the_result(emulated_gpu, token_count):
    emulated_gpu()
    qkv = np.random.default_rng(0).normal(size=(3, 2, 2, token_count, 3, 8))
    actual, expected = (
        jax.vmap(f)(*qkv) for f in (cudnn_attention, reference.dot_product_attention)
    )
    assert_allclose(actual, expected, atol=1e-5)


def test_correct_kernel_is_enabled_and_used_only_in_bfloat16(emulated_gpu, monkeypatch):
    emulated_gpu()
    model, images = enable_fused_attention(GPU_VIT, 28), np.zeros((1, 28, 28, 3))
    assert model.fused_attention
    variables = jax.eval_shape(model.init, jax.random.key(0), images)
    kernel = mock.Mock(wraps=jax.nn.dot_product_attention)
    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    jax.eval_shape(model.clone(dtype=jnp.float32).apply, variables, images)
    assert kernel.call_count == 0
    jax.eval_shape(model.apply, variables, images)
    assert kernel.call_count == 1  # The last of the two blocks has a single query.


def test_kernel_that_attends_to_padding_is_disabled(emulated_gpu):
    emulated_gpu(ignore_lengths=True)
    with pytest.warns(UserWarning, match="relative error"):
        assert not enable_fused_attention(GPU_VIT, 28).fused_attention


def test_kernel_that_does_not_compile_is_disabled(emulated_gpu):
    with pytest.warns(UserWarning, match="Fused attention is disabled"):
        assert not enable_fused_attention(GPU_VIT, 28).fused_attention


def test_cpu_keeps_unfused_attention():
    assert not enable_fused_attention(GPU_VIT, 28).fused_attention

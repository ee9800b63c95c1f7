"""Each backend's operations and their gradients, against automatic derivatives of the reference."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sslkd import hardware
from sslkd.models.ops import get_operations, reference
from tests.small_models import SMALL

BFLOAT16_BOUND = 0.02
"""The maximum relative error of each output and gradient, in the Euclidean norm."""

RELU_GRADIENT_BOUND = 0.1
"""That of a gradient through a ReLU, where rounding changes the sign of a few inputs."""


def draw_normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(0.3, 1, shape) for shape in shapes]


def compute_outputs_and_gradients(function, backend, *arguments):
    """Returns the outputs, and the gradients of a fixed random projection of the first output."""

    def project(*arguments):
        outputs = jax.tree.leaves(function(backend, *arguments))
        direction = np.random.default_rng(1).normal(size=outputs[0].shape)
        return (reference.promote_to_float32(outputs[0]) * direction).sum(), outputs

    def differentiate(*arguments):
        gradients, outputs = jax.grad(project, range(len(arguments)), has_aux=True)(*arguments)
        # An operation may take another path when it is not differentiated.
        return outputs + project(*arguments)[1], jax.tree.leaves(gradients)

    return hardware.jit(differentiate, ops_backend=backend)(*arguments)


def assert_equal_in_float64(function, backend, *arguments):
    with jax.enable_x64():
        results = [
            compute_outputs_and_gradients(function, x, *arguments) for x in (backend, "reference")
        ]
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        assert actual.dtype == np.float64
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def assert_close_in_bfloat16(function, backend, x, *arguments, gradient_bound):
    x = jnp.asarray(x, jnp.bfloat16)
    actual = compute_outputs_and_gradients(function, backend, x, *arguments)
    expected = compute_outputs_and_gradients(
        function, "reference", x.astype(jnp.float32), *arguments
    )
    for bound, *results in zip((BFLOAT16_BOUND, gradient_bound), actual, expected, strict=True):
        for a, b in zip(*results, strict=True):
            assert np.linalg.norm(np.float32(a) - b) <= bound * np.linalg.norm(b)


@pytest.fixture(
    params=["cpu-float64", "cpu-bfloat16", "gpu-float64", "gpu-float64-vmap", "gpu-bfloat16-vmap"]
)
def check(request):
    """Compares `function(ops, x, ...)` with the reference. `x` has the dtype under test."""
    backend, dtype, *vmap = request.param.split("-")

    def check(function, *arguments, gradient_bound=BFLOAT16_BOUND):
        def apply(backend, *arguments):
            bound = functools.partial(function, get_operations(backend))
            return (jax.vmap(bound) if vmap else bound)(*arguments)

        if vmap:
            arguments = [np.stack([x, np.flip(x)]) for x in arguments]
        if dtype == "float64":
            assert_equal_in_float64(apply, backend, *arguments)
        else:
            assert_close_in_bfloat16(apply, backend, *arguments, gradient_bound=gradient_bound)

    return check


@pytest.mark.parametrize(
    ("pixels", "size", "stride", "input_count", "output_count"),
    [
        ((2, 9, 6), 1, 1, 8, 4),
        ((2, 9, 6), 1, 2, 8, 10),
        ((2, 9, 6), 3, 1, 8, 10),
        ((2, 9, 6), 3, 2, 8, 10),
        ((2, 9, 6), 7, 2, 3, 10),
        pytest.param((2, 2, 3), 3, 1, 8, 16, id="fewer pixels than channels"),
        pytest.param((2, 1, 3), 3, 1, 256, 256, id="small map"),
        pytest.param((6, 9, 6), 3, 1, 64, 72, id="winograd"),
        pytest.param((2, 4, 3), 3, 2, 8, 16, id="tiny output"),
        pytest.param((1, 1, 1), 3, 1, 8, 16, id="one pixel"),
        pytest.param((8, 35, 35), 3, 1, 3, 5, id="several row blocks"),
        pytest.param((3, 59, 59), 3, 1, 3, 5, id="odd row count"),
    ],
)
def test_conv_bias(check, pixels, size, stride, input_count, output_count):
    shapes = (*pixels, input_count), (size, size, input_count, output_count), output_count
    check(lambda ops, *x: ops.conv_bias_activation(*x, None, stride, False), *draw_normal(*shapes))


def test_conv_bias_with_shortcut_and_relu(check):
    def apply(ops, x, kernel, bias, shortcut):
        return ops.conv_bias_activation(x, kernel, bias, shortcut.astype(x.dtype), 1, True)

    arguments = draw_normal((4, 7, 8, 8), (1, 1, 8, 32), 32, (4, 7, 8, 32))
    check(apply, *arguments, gradient_bound=RELU_GRADIENT_BOUND)


@pytest.mark.parametrize("activation", ["none", "relu", "shortcut and relu"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (1, 2)], ids=["unfolded", "folded"])
def test_conv_batch_norm(check, size, stride, activation):
    def apply(ops, x, kernel, scale, bias, shortcut):
        shortcut = shortcut[:, ::stride, ::stride].astype(x.dtype)
        shortcut, relu = shortcut if "shortcut" in activation else None, "relu" in activation
        return ops.conv_batch_norm_activation(x, kernel, scale, bias, shortcut, stride, relu)

    arguments = draw_normal((4, 11, 12, 8), (size, size, 8, 32), 32, 32, (4, 11, 12, 32))
    bound = BFLOAT16_BOUND if activation == "none" else RELU_GRADIENT_BOUND
    check(apply, *arguments, gradient_bound=bound)


def test_conv_batch_norm_folded_at_stride_1(check):
    arguments = draw_normal((4, 7, 8, 8), (1, 1, 8, 32), 32, 32)
    check(lambda ops, *x: ops.conv_batch_norm_activation(*x, None, 1, False), *arguments)


def test_batch_norm_relu(check):
    arguments = draw_normal((4, 7, 8, 8), 8, 8)
    check(lambda ops, *x: ops.batch_norm_relu(*x), *arguments, gradient_bound=RELU_GRADIENT_BOUND)


@pytest.mark.parametrize("shape", [(2, 7, 8, 4), (1, 1, 2, 4)])
def test_max_pool_with_ties(check, shape):
    def apply(ops, x):
        return ops.max_pool(ops.relu(reference.promote_to_float32(x), x.dtype))

    check(apply, draw_normal(shape)[0].round())


@pytest.mark.parametrize("shape", [(2, 5, 9, 4), (3, 2, 2, 4)])
def test_depthwise_conv(check, shape):
    arguments = draw_normal(shape, (7, 7, 1, 4), 4)
    check(lambda ops, x, *rest: ops.depthwise_conv(x, *rest, x.dtype), *arguments)


def test_layer_norm(check):
    arguments = draw_normal((2, 3, 4, 16), 16, 16)
    check(lambda ops, x, *rest: ops.layer_norm(x, *rest, x.dtype), *arguments)


def test_layer_norm_dense(check):
    arguments = draw_normal((2, 3, 4, 16), 16, 16, (16, 24), 24)
    check(lambda ops, x, *rest: ops.layer_norm_dense(x, *rest, x.dtype), *arguments)


def test_dense_residual(check):
    arguments = draw_normal((2, 3, 4, 16), (16, 8), 8, 8, (2, 3, 4, 8))
    check(lambda ops, *x: ops.dense_residual(*x), *arguments)


def test_gelu(check):
    check(lambda ops, x: ops.gelu(x), *draw_normal((2, 3, 4, 16)))


@pytest.mark.parametrize("query_count", [1, 5])
def test_attention(check, query_count):
    def apply(ops, x):
        return ops.dot_product_attention(x[0, :, :query_count], x[1], x[2])

    check(apply, *draw_normal((3, 2, 5, 3, 16)))


@pytest.mark.parametrize(
    ("name", "backend"),
    list(itertools.product(SMALL, ["cpu", "gpu"])),
)
def test_whole_model(name, backend):
    model = SMALL[name].clone(dtype=jnp.float64)
    (images,) = draw_normal((4, 33, 34, 3))
    with jax.enable_x64():
        shapes = jax.eval_shape(model.init, jax.random.key(0), images)
    leaves, structure = jax.tree.flatten(shapes)
    variables = structure.unflatten([x / 10 for x in draw_normal(*(x.shape for x in leaves))])

    def apply(backend, params):
        return model.clone(backend=backend).apply(
            variables | {"params": params}, images, True, mutable="batch_stats"
        )

    assert_equal_in_float64(apply, backend, variables["params"])


def test_missing_operation_falls_back_to_the_reference():
    assert get_operations("gpu").relu is reference.relu
    assert vars(get_operations("gpu")).keys() == vars(get_operations("reference")).keys()

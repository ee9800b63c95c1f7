"""The benchmark is fair only if the PyTorch baseline computes what sslkd does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sslkd import Method, losses
from sslkd.models import MODELS

baseline = pytest.importorskip("benchmarks.pytorch_baseline")
torch = baseline.torch


def test_baseline_loss_equals_sslkd_loss():
    rng = np.random.default_rng(0)
    logits, labels, weights = rng.normal(size=(3, 6, 4)), rng.integers(4, size=6), rng.random(4)
    expected = losses.weighted_cross_entropy(logits, np.eye(4)[labels], weights)
    expected += losses.distillation(logits, Method().temperature)
    actual = baseline.ensemble_loss(*map(torch.from_numpy, (logits, labels, weights)))
    assert_allclose(actual, expected.mean(1).sum(), 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_baseline_builds_every_model_and_folding_preserves_its_logits(name):
    torch.manual_seed(0)
    model, images = (
        baseline.create_model(MODELS[name](7).get_timm_config(42)),
        torch.randn(4, 3, 42, 42),
    )
    with torch.no_grad():
        model(images)  # Moves the running statistics.
        expected = model.eval()(images)
        assert_allclose(baseline.fold_batch_norms(model)(images), expected, atol=1e-4)
    remaining = [x for x, layer in model.named_modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    # DenseNet's norms that precede a convolution cannot be folded.
    assert all(x.endswith(("norm1", ".norm", "norm5")) for x in remaining)

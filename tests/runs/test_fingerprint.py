import copy

import jax
import numpy as np
import pytest
import safetensors.numpy

import sslkd
from sslkd.models import MODELS, timm_weights
from sslkd.runs.run_directory import RunDirectory
from sslkd.training.setup import build_run
from tests.small_models import SMALL


@pytest.fixture
def manifest(settings, tmp_path, monkeypatch):
    """That of a ViT whose weights were made for larger images, and are 1 but for those named."""
    model = SMALL["vit"]
    monkeypatch.setitem(MODELS, "vit", model.clone)
    ones = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype), timm_weights.infer_variable_shapes(model, 42)
    )

    def manifest(file="a", zeros=()):
        tensors = {name: x * (name not in zeros) for name, x in timm_weights.to_timm(ones).items()}
        safetensors.numpy.save_file(tensors, path := tmp_path / f"{file}.safetensors")
        changes = {"model.name": "vit", "model.weights": path, "data.image_size": 28}
        return build_run(sslkd.get_config("demo", settings | changes)).manifest

    return manifest


def stored(tmp_path, manifest):
    with (folder := RunDirectory.from_path(tmp_path / "run")).acquire(manifest):
        return folder


def test_weights_count_as_they_were_read_and_not_as_resampled(manifest, tmp_path, monkeypatch):
    folder, resize = stored(tmp_path, manifest()), timm_weights.resize_position_embeddings
    monkeypatch.setattr(timm_weights, "resize_position_embeddings", lambda *a: resize(*a) + 1e-6)
    folder.check_compatible(manifest("moved"))
    for name, part in ("pos_embed", "position embeddings"), ("cls_token", "initial weights"):
        with pytest.raises(sslkd.UserError, match=f"run: the {part} changed\\."):
            folder.check_compatible(manifest(zeros=[name]))


def test_a_run_that_hashed_resampled_weights_is_migrated_if_it_names_the_same(manifest, tmp_path):
    old = copy.deepcopy(new := manifest())
    del old["fingerprint"]["position embeddings"]
    old["fingerprint"]["initial weights"] = "as one machine rounded them"
    with pytest.raises(sslkd.UserError, match="initial weights changed"):
        stored(tmp_path, old).check_compatible(manifest("other"))
    assert stored(tmp_path, new).read_manifest()["fingerprint"] == new["fingerprint"]

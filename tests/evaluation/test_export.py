import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose
from PIL import Image

import sslkd
from sslkd.cli import main
from sslkd.models.timm_weights import to_timm
from tests.small_models import SMALL


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    """A built-in model on a shared trunk, whose parts an export must join."""
    folder = tmp_path_factory.mktemp("export")
    variables = jax.jit(SMALL["resnet"].init)(jax.random.key(0), np.zeros((1, 8, 8, 3)))
    safetensors.numpy.save_file(to_timm(variables), folder / "start.safetensors")
    changes = {"model.name": "resnet6", "model.weights": folder / "start.safetensors"}
    changes |= {"model.frozen_blocks": 1, "data.image_size": 21, "data.crop_fraction": 0.7}
    train(folder / "run", changes | {"train.rounds": 1, "train.learning_rate": 0.003})
    return sslkd.load(folder / "run")


@pytest.fixture
def photo(tmp_path):
    """A 16-bit scan, whose extension does not matter to Pillow."""
    pixels = np.random.default_rng(0).integers(2**16, size=(9, 5), dtype=np.uint16)
    Image.fromarray(pixels.repeat(15, 0).repeat(14, 1)).save(tmp_path / "image.jpg", "PNG")
    return tmp_path / "image.jpg"


def follow_the_card(folder, photo):
    """The probabilities that the card's own example computes, with no sslkd to import."""
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace("THIS_FOLDER", str(folder)) + "print(probabilities.tolist())"
    command = [sys.executable, "-c", f"import sys; sys.modules['sslkd'] = None\n{code}"]
    output = subprocess.check_output(command, cwd=photo.parent, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("format", ["timm", "stablehlo"])
def test_an_export_agrees_with_predict(run, photo, tmp_path, format):
    if format == "timm":
        pytest.importorskip("timm")
    command = ["export", f"--workdir={run.folder.path}", f"--out={tmp_path / 'out'}"]
    assert main([*command, f"--format={format}", "--member=1"]) == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text())["label_names"] == run.classes
    assert_allclose(follow_the_card(tmp_path / "out", photo), run.predict(photo, 1)[0], atol=0.005)


def test_a_users_model_exports_as_stablehlo_for_any_batch_size(finished, tmp_path):
    with pytest.raises(sslkd.UserError, match="stablehlo"):
        sslkd.export(finished, tmp_path / "out", "timm")
    assert not (tmp_path / "out").exists()
    sslkd.export(finished, tmp_path / "out", "stablehlo")
    model = jax.export.deserialize(bytearray((tmp_path / "out" / "model.stablehlo").read_bytes()))
    images = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
    assert_allclose(model.call(images[:1]), model.call(images)[:1], atol=1e-6)


def test_the_default_member_is_the_best_on_validation(run, tmp_path, monkeypatch):
    results = json.loads(json.dumps(run.results))
    for split, best in ("validation", 1), ("test", 0):
        for number, member in enumerate(results[split]["members"]):
            member["balanced_accuracy"] = float(number == best)
    monkeypatch.setattr(type(run), "results", results)
    assert sslkd.export(run.folder.path, tmp_path) == 1


def test_an_export_replaces_only_an_export(run, tmp_path):
    for format in "stablehlo", "timm":
        sslkd.export(run.folder.path, tmp_path, format)
    assert [path.name for path in tmp_path.glob("model.*")] == ["model.safetensors"]
    with pytest.raises(sslkd.UserError, match="did not write"):
        sslkd.export(run.folder.path, run.folder.path)

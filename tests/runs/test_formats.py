"""Every released format opens. Each directory holds runs, an export and a sweep of one format.

Never regenerate them: a change that breaks them needs a migration, and a new directory.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import sslkd
from sslkd.data.csv_files import read_csv
from sslkd.models.timm_weights import load_pretrained
from sslkd.runs.run_directory import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(f"format{request.param}"), tmp_path / "stored")


def test_a_finished_run_predicts_reports_and_exports(stored):
    run, rows = sslkd.load(stored / "run"), read_csv(stored / "run" / "predictions.csv")
    digits = np.rint(load_digits().images * (255 / 16)).astype(np.uint8)
    probabilities = run.predict([digits[int(row["image"][-4:])] for row in rows])
    assert_allclose(probabilities, [[float(x[c]) for c in run.classes] for x in rows], atol=1e-3)
    assert "Confusion matrix" in sslkd.report(stored / "run").read_text(encoding="utf-8")
    sslkd.export(stored / "run", stored / "again")
    old, new = (
        safetensors.numpy.load_file(stored / x / "model.safetensors") for x in ("export", "again")
    )
    np.testing.assert_equal(new, old)


def test_an_export_serves_as_weights(stored):
    run = sslkd.load(stored / "run")
    pretrained = load_pretrained(str(stored / "export"), run.model, run.views.size)
    assert pretrained.normalization["mean"] == run.views.mean
    ours, theirs = (x.variables["params"]["conv1"]["kernel"] for x in (pretrained, run))
    assert_array_equal(ours, theirs)


def test_an_unfinished_run_resumes(stored, capsys):
    before = json.loads((stored / "run" / "results.json").read_text())
    (stored / "run" / "results.json").unlink()
    config = json.loads((stored / "run" / "config.json").read_text())["config"]
    config["data"]["splits"] = stored / "run" / "splits.csv"
    after = sslkd.train(config, stored / "run")
    assert "Resuming after round 1" in capsys.readouterr().out
    assert after["rounds"][0] == before["rounds"][0]
    assert after["rounds"][1]["trained_on"] == before["rounds"][1]["trained_on"]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(sslkd.UserError, match="Upgrade sslkd"):
        sslkd.load(tmp_path)


def read_stored_config(run):
    config = json.loads((run / "config.json").read_text())["config"]
    config["data"]["path"] = run.parent / config["data"]["path"]
    return config


def assert_same_weights(path, expected):
    actual = safetensors.numpy.load_file(path)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_allclose(actual[name], expected[name], atol=1e-4)


def test_interrupted_run_with_auxiliary_networks_resumes_to_the_same_weights(stored, capsys):
    sslkd.train(read_stored_config(stored / "s2mts2"), stored / "s2mts2")
    assert "Resuming after round 1, epoch 1" in capsys.readouterr().out
    expected = safetensors.numpy.load_file(stored / "s2mts2_final.safetensors")
    assert_same_weights(stored / "s2mts2" / "model.safetensors", expected)


def test_multi_label_run_predicts_and_resumes_to_the_same_weights(stored, capsys):
    run = stored / "multi_label"
    ensemble, rows = sslkd.load(run), read_csv(run / "predictions.csv")
    probabilities = ensemble.predict([stored / "images" / f"{row['image']}.png" for row in rows])
    assert_allclose(
        probabilities, [[float(x[c]) for c in ensemble.classes] for x in rows], atol=1e-3
    )
    expected = safetensors.numpy.load_file(run / "model.safetensors")
    (run / "results.json").unlink()
    sslkd.train(read_stored_config(run), run)
    assert "Resuming after round 2, epoch 2" in capsys.readouterr().out
    assert_same_weights(run / "model.safetensors", expected)


def test_sweep_record_yields_the_same_table_without_training(stored):
    (path,) = stored.glob("sweep/records/*.json")
    settings = json.loads(path.read_text())["config"]
    settings = {key: x for key, x in settings.items() if key not in ("seed", "method.threshold")}
    settings["data.path"] = stored / "images" / "single_label.csv"
    expected = read_csv(stored / "sweep" / "sweep_validation.csv")
    plan = sslkd.Sweep("demo", sslkd.grid({"method.threshold": [0.6]}), seeds=(0,))
    sslkd.sweep(plan, stored / "sweep", settings, quiet=True)
    assert read_csv(stored / "sweep" / "sweep_validation.csv") == expected
    assert not (stored / "sweep" / "runs").exists()

import json
import logging
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import sslkd
from sslkd.data.csv_files import read_csv, write_csv


def rewrite_splits(finished, tmp_path, choose):
    """A splits file in which `choose(split, label)` gives each image's new split, or None."""
    labels = {row["image"]: row["label"] for row in read_csv(finished / "images.csv")}
    rows = [
        (row["image"], choose(row["split"], labels[row["image"]]))
        for row in read_csv(finished / "splits.csv")
    ]
    write_csv(tmp_path / "splits.csv", ["image", "split"], [row for row in rows if row[1]])
    return {"data.splits": tmp_path / "splits.csv"}


def test_a_run_learns_and_leaves_its_files(finished, pictures):
    results = json.loads((finished / "results.json").read_text())
    assert results["test"]["ensemble"]["balanced_accuracy"] > 0.8
    assert len(results["test"]["members"]) == len(results["validation"]["members"]) == 2
    splits = {row["image"]: row["split"] for row in read_csv(finished / "splits.csv")}
    assert set(splits) == {path.stem for path in pictures.glob("*.png")}
    predicted = [row["image"] for row in read_csv(finished / "predictions.csv")]
    assert predicted == [image for image, split in splits.items() if split == "test"]

    guesses, (first, second) = read_csv(finished / "pseudo_labels.csv"), results["rounds"]
    assert len(guesses) == first["added"] + second["added"] and first["added"] > 0
    assert second["trained_on"] == first["trained_on"] + first["added"]
    assert all(splits[x["image"]] == "unlabeled" and float(x["confidence"]) > 0.75 for x in guesses)
    lines = [json.loads(line) for line in (finished / "metrics.jsonl").read_text().splitlines()]
    assert [(x["round"], x["epoch"]) for x in lines] == [(r, e) for r in (1, 2) for e in (1, 2, 3)]
    assert len(list(finished.glob("events.out.tfevents.*"))) == 1


@pytest.mark.parametrize("size", [1, pytest.param(5, marks=pytest.mark.slow), 16])
def test_ensembles_of_any_size_differ_only_by_config(train, tmp_path, size):
    results = train(tmp_path, {"ensemble.size": size})
    assert len(results["test"]["members"]) == size
    assert results["test"]["ensemble"]["accuracy"] > 0.8


def test_hidden_labels_change_no_prediction(train, finished, pictures, tmp_path):
    splits = {row["image"]: row["split"] for row in read_csv(finished / "splits.csv")}
    wrong = {"blue": "green", "green": "Amber", "red": ""}
    rows = [
        (x["image"], x["label"] if splits[x["image"]] == "labeled" else wrong[x["label"]])
        for x in read_csv(pictures / "labels.csv")
    ]
    write_csv(tmp_path / "labels.csv", ["image", "label"], rows[::-1])
    changes = {
        "data.path": tmp_path / "labels.csv",
        "data.images": pictures,
        "data.splits": finished / "splits.csv",
    }
    assert train(tmp_path / "run", changes)["test"]["ensemble"]["accuracy"] < 0.3
    for name in "predictions.csv", "pseudo_labels.csv", "model.safetensors":
        assert (tmp_path / "run" / name).read_bytes() == (finished / name).read_bytes()


@pytest.mark.parametrize("placement", ["device", "stream"])
def test_the_step_compiles_once_wherever_the_images_are(
    train, finished, tmp_path, caplog, placement
):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        rounds = train(tmp_path, {"data.placement": placement})["rounds"]
    assert rounds[1]["trained_on"] > rounds[0]["trained_on"]
    assert sum(x.startswith("Compiling jit(steps)") for x in caplog.messages) == 1
    ours, theirs = (sslkd.load(run).variables for run in (tmp_path, finished))
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-4), ours, theirs)


def test_fewer_labeled_images_than_a_batch(train, tmp_path):
    results = train(tmp_path, {"data.labeled_fraction": 0.01, "train.batch_size": 8})
    assert results["rounds"][0]["trained_on"] == 3


def test_no_unlabeled_image(train, tmp_path):
    results = train(tmp_path, {"data.labeled_fraction": 1.0})
    assert [x["added"] for x in results["rounds"]] == [0, 0]


@pytest.mark.parametrize(("threshold", "share"), [(1.0, 0), (0.0, 1)])
def test_a_round_that_adds_none_or_all(train, tmp_path, threshold, share):
    first, second = train(tmp_path, {"method.threshold": threshold})["rounds"]
    assert first["added"] == share * (first["added"] + first["unlabeled"])
    assert second["added"] == 0


def test_a_class_missing_from_validation(train, finished, tmp_path):
    changes = rewrite_splits(
        finished, tmp_path, lambda split, label: (split, label) != ("validation", "red") and split
    )
    scores = train(tmp_path / "run", changes)["validation"]["ensemble"]
    assert scores["class_auc"]["red"] is None and scores["auc"] > 0.5


def test_no_validation_and_no_test_set(train, tmp_path):
    results = train(tmp_path, {"data.validation_fraction": 0, "data.test_fraction": 0})
    assert results["validation"] is results["test"] is None


def test_supervised_is_one_round_without_distillation(train, tmp_path):
    results = train(tmp_path, {"method.name": "supervised"})
    assert len(results["rounds"]) == 1 and not read_csv(tmp_path / "pseudo_labels.csv")
    line = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert line["loss"] == line["method_loss"]


def test_continuing_starts_a_round_from_the_last_ones_weights(train, finished, tmp_path):
    train(tmp_path, {"train.restart": False})
    continued, restarted = (
        [json.loads(x)["method_loss"] for x in (run / "metrics.jsonl").read_text().splitlines()]
        for run in (tmp_path, finished)
    )
    assert continued[:3] == restarted[:3] and continued[3] < restarted[3]


def test_a_finished_run_is_not_trained_again(train, finished, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / "run")
    times = {path: path.stat().st_mtime_ns for path in workdir.rglob("*")}
    assert train(workdir) == json.loads((finished / "results.json").read_text())
    assert times == {path: path.stat().st_mtime_ns for path in workdir.rglob("*")}


def test_a_run_that_cannot_fit_names_a_setting(train, tmp_path, monkeypatch):
    monkeypatch.setattr("sslkd.hardware.get_memory_limit", lambda: 2e6)
    with pytest.raises(sslkd.UserError, match=r"Try --config\.train\.batch_size=(\d+)") as error:
        train(tmp_path / "run", {"train.batch_size": 1024})
    assert not (tmp_path / "run").exists()
    advice = str(error.value).rpartition("=")[2].rstrip(".")
    assert np.isfinite(train(tmp_path / "run", {"train.batch_size": advice})["seconds"])

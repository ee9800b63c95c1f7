"""Several findings an image, from the table to the export."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.special import expit

import sslkd
from sslkd import cli, losses
from sslkd.config import validate_config
from sslkd.data.csv_files import read_csv, write_csv
from sslkd.data.dataset import load_dataset
from sslkd.data.tasks import MultiLabelTask

FINDINGS = ["Blue", "Green", "Red"]
TASK = MultiLabelTask(tuple(FINDINGS))
MARKS = np.random.default_rng(0).random((120, 3)) < [0.5, 0.3, 0.2]
LABELS = [TASK.label(np.array(FINDINGS)[row]) for row in MARKS]
IDS = [f"{number:03d}.png" for number in range(len(MARKS))]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """ChestX-ray14's layout, in which a finding brightens one channel. A patient has 2 images."""
    folder, rng = tmp_path_factory.mktemp("scans"), np.random.default_rng(0)
    (images := folder / "images_001" / "images").mkdir(parents=True)
    for name, marks in zip(IDS, MARKS, strict=True):
        pixels = rng.normal(80 + 90 * marks[::-1], 20, (10, 10, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(images / name)
    rows = zip(IDS, LABELS, np.arange(len(IDS)) // 2, strict=True)
    write_csv(folder / "Data_Entry_2017.csv", ["Image Index", "Finding Labels", "Patient ID"], rows)
    write_csv(folder / "BBox_List_2017.csv", ["Image Index", "Finding Label"], [[IDS[0], "Red"]])
    (folder / "test_list.txt").write_text("\n".join(IDS[-30:]))
    return folder


def load(path, **data):
    data = {"path": path, "multi_label": True, "image_size": 8} | data
    return load_dataset(validate_config({"data": data}).data)


def test_the_losses_are_sigmoid_cross_entropies():
    z, y = np.random.default_rng(0).normal(size=(2, 120, 3)), MARKS
    targets = TASK.targets(np.array(LABELS, object))
    weights = np.where(y, 0.5 / y.mean(0), 0.5 / (1 - y.mean(0)))
    actual = losses.weighted_cross_entropy(
        TASK.expand_logits(z[0]), targets, losses.class_weights(targets.sum(0))
    )
    assert_allclose(actual, weights * (np.logaddexp(0, z[0]) - y * z[0]), 1e-5)
    expected = 4 * (np.logaddexp(0, z / 2) - expit(z.mean(0) / 2) * z / 2)
    assert_allclose(losses.distillation(TASK.expand_logits(z), 2.0), expected, 1e-5)


def test_the_published_layout_keeps_its_test_set_and_each_patient_on_one_side(scans):
    dataset = load(scans, labeled_fraction=0.3)
    assert list(dataset.classes) == FINDINGS and list(dataset.labels) == LABELS
    assert list(dataset.ids[dataset.splits == "test"]) == IDS[-30:]
    assert dataset.overlap == {"validation": 0, "test": 0} and "validation" in dataset.splits
    training = np.isin(dataset.splits, ["labeled", "unlabeled"]).sum()
    assert 0 <= np.sum(dataset.splits == "labeled") - 0.3 * training < 4  # Rounded up by stratum.
    with pytest.raises(sslkd.UserError, match=r"data\.multi_label=True"):
        load(scans, multi_label=False)


def test_every_way_to_write_findings_reads_alike(scans, tmp_path):
    sloppy = [x.replace("|", sign) for x, sign in zip(LABELS, ["; ", ",", " | "] * 40, strict=True)]
    sloppy = [x.lower() if i % 7 == 0 else x for i, x in enumerate(sloppy)]
    tables = {
        "cells": (["image", "label"], zip(IDS[1:], sloppy[1:], strict=True), [""]),
        "columns": (
            ["image", *FINDINGS, "No Finding"],
            [[x, *row.astype(int), int(not row.any())] for x, row in zip(IDS, MARKS, strict=True)][
                1:
            ],
            [""] * 4,
        ),
    }
    for name, (header, rows, blank) in tables.items():
        write_csv(tmp_path / f"{name}.csv", header, [[IDS[0], *blank], *rows])
        dataset = load(tmp_path / f"{name}.csv", images=scans)
        assert list(dataset.labels) == ["", *LABELS[1:]] and dataset.splits[0] == "unlabeled"


def test_a_run_from_table_to_export(train, scans, tmp_path):
    run, changes = tmp_path / "run", {"data.path": scans, "data.multi_label": True}
    results = train(run, changes | {"train.epochs": 6, "data.labeled_fraction": 0.4})
    assert results["test"]["ensemble"]["auc"] > 0.95
    assert results["rounds"][0]["pseudo_label_accuracy"] > 0.9
    guesses = read_csv(run / "pseudo_labels.csv")
    assert (
        {"Blue", "not Blue"} <= {row["label"] for row in guesses} <= set(TASK.outcome_names.ravel())
    )
    assert sslkd.evaluate(run)["ensemble"] == results["test"]["ensemble"]
    assert sslkd.evaluate(run, scans)["images"] == 30 + results["validation"]["images"]
    page = (run / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("mAP", "not Green", "absent", "Spec"))

    arguments = [f"--workdir={run}", f"--images={scans}", f"--out={tmp_path / 'p.csv'}"]
    assert cli.main(["predict", *arguments, "--details"]) == 0
    for row in read_csv(tmp_path / "p.csv"):
        p = np.array([float(row[name]) for name in FINDINGS])
        assert row["label"] == TASK.label(np.array(FINDINGS)[p > 0.5])
        assert float(row["confidence"]) == pytest.approx(np.maximum(p, 1 - p).min())

    member = sslkd.export(run, out := tmp_path / "export", "stablehlo")
    assert json.loads((out / "config.json").read_text())["activation"] == "sigmoid"
    pixels = np.full((2, 9, 9, 3), [[[[170, 170, 170]]], [[[80, 80, 80]]]], np.uint8)
    exported = jax.export.deserialize(bytearray((out / "model.stablehlo").read_bytes()))
    probabilities = sslkd.load(run).predict(pixels, member)
    assert_allclose(exported.call(pixels[:, :8, :8]), probabilities, atol=1e-5)
    assert probabilities[0].sum() > 1 > probabilities[1].sum()


def test_the_real_x_rays(real_data):
    dataset = load(real_data / "chestxray14", labeled_fraction=0.2)
    assert len(dataset.classes) == 14 and dataset.overlap == {"validation": 0, "test": 0}


def test_a_finding_that_only_held_out_images_show(train, scans, tmp_path):
    labels = [*LABELS[:-1], "Hernia"]
    splits = ["train"] * 100 + ["test"] * 20
    write_csv(
        tmp_path / "t.csv", ["image", "label", "split"], zip(IDS, labels, splits, strict=True)
    )
    changes = {"data.path": tmp_path / "t.csv", "data.images": scans, "data.multi_label": True}
    scores = train(tmp_path / "run", changes | {"train.rounds": 1})["test"]["ensemble"]
    assert (scores["recall"]["Hernia"], scores["class_specificity"]["Hernia"]) == (0, 1)
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "<th>not Hernia</th><td>19</td><td>100.0</td>" in page

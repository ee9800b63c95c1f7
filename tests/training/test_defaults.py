import json
import types

import numpy as np
import pytest

import sslkd
from sslkd.training import auto_config
from sslkd.training.setup import resolve_config


def choose(labeled, unlabeled=0, **settings):
    splits = np.array(["labeled"] * labeled + ["unlabeled"] * unlabeled, object)
    config, _ = resolve_config(sslkd.get_config("custom", settings))
    return auto_config.apply_dataset_defaults(config, types.SimpleNamespace(splits=splits))


def test_more_images_get_fewer_epochs_and_only_unlabeled_ones_get_rounds():
    few, some, many = choose(20, 5), choose(640), choose(100_000)
    assert [x.train.epochs for x in (few, some, many)] == [40, 10, 3]
    assert [x.train.rounds for x in (few, some)] == [2, 1]


def test_an_accelerator_gets_larger_images_and_no_frozen_trunk(monkeypatch):
    on_cpu = choose(640)
    monkeypatch.setattr("sslkd.hardware.is_cpu_backend", lambda: False)
    on_gpu = choose(640)
    assert on_gpu.data.image_size > on_cpu.data.image_size
    assert on_cpu.model.frozen_blocks > on_gpu.model.frozen_blocks == 0


def test_choices_follow_what_the_user_sets():
    assert choose(9, **{"model.name": "resnet50"}).model.weights == "timm/resnet50.tv_in1k"
    scratch = choose(9, **{"model.weights": "", "train.epochs": "7"})
    assert (scratch.model.weights, scratch.model.frozen_blocks, scratch.train.epochs) == ("", 0, 7)


def test_a_run_keeps_its_choices_on_other_hardware(pictures, tmp_path, monkeypatch):
    settings = {"data.path": pictures, "model.name": "tests.small_models:Linear"}
    config = sslkd.get_config("custom", settings | {"train.epochs": 2})
    results = sslkd.train(config, tmp_path, quiet=True)
    assert json.loads((tmp_path / "config.json").read_text())["chosen"]["data.image_size"] == 128
    with pytest.raises(sslkd.UserError, match=r"train\.epochs was 2"):
        sslkd.train(sslkd.get_config("custom", settings), tmp_path)
    monkeypatch.setattr("sslkd.hardware.is_cpu_backend", lambda: False)
    assert sslkd.train(config, tmp_path, quiet=True) == results

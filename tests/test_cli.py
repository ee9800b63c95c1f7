import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from sslkd.cli import main
from sslkd.config import get_config, list_builtin_configs
from sslkd.data.csv_files import read_csv
from sslkd.training.setup import resolve_config

ROOT = Path(__file__).parents[1]


def test_train_then_evaluate_and_predict(train_command, pictures, tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "new" / "out.csv"
    assert main(train_command(run)) == 0
    shown = capsys.readouterr().out
    for text in "member-images/s", "Pool: blue", "Acc*", "member 1", "Recall", "pseudo-labels":
        assert text in shown
    assert main(["evaluate", f"--workdir={run}"]) == 0
    assert capsys.readouterr().out.split("(%)", 1)[1] in shown

    predict = ["predict", f"--workdir={run}", f"--images={pictures}", f"--out={out}"]
    assert main([*predict, "--details"]) == 0
    rows = read_csv(out)
    assert len(rows) == 60
    assert list(rows[0]) == ["image", "blue", "green", "red", "label", "confidence", "disagreement"]
    assert all(row[row["label"]] == row["confidence"] for row in rows)
    assert main([*predict, "--columns=RED,UNK,Blue,green"]) == 0
    first = rows[0]
    expected = {"image": "p00", "RED": first["red"], "UNK": "0.0", "Blue": first["blue"]}
    assert list(read_csv(out)[0].items()) == [*expected.items(), ("green", first["green"])]
    assert main([*predict, "--columns=red"]) == 1 and len(read_csv(out)) == 60
    out.write_text(truth := "image,blue,red\np00,1.0,0.0\n")
    assert main(predict) == 1 and out.read_text() == truth


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.epoch": 3}, "Did you mean 'train.epochs'?"),
        ({"method.treshold": 3}, "Did you mean 'method.threshold'?"),
        ({"train": 3}, "Unknown config key 'train'"),
        ({"train.epochs": 2.5}, "train.epochs must be of type int"),
        ({"data.labeled_fraction": 20}, "0.2 is 20%"),
        ({"method.threshold": 95}, "method.threshold must be from 0 to 1"),
        ({"model.name": "resnet5"}, "Did you mean 'resnet50'?"),
        ({"model.name": "tests.small_models:Absent"}, "Cannot import the model"),
        ({"model.name": "tests.small_models:Headless"}, "must return logits [2, 3], not [2, 8]"),
        ({"model.name": "convnext_tiny"}, "data.image_size must be at least 32"),
        ({"model.name": "./mine.py:Net"}, "mine:Net for mine.py"),
        ({"model.weights": "absent.safetensors"}, "Cannot read model.weights"),
        ({"data.path": "absent"}, "no file or folder absent"),
    ],
)
def test_a_mistake_gets_one_message(train_command, tmp_path, capsys, changes, message):
    assert main(train_command(tmp_path / "run", changes)) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_an_unreadable_image_stops_the_run_before_it_starts(
    train_command, pictures, tmp_path, capsys
):
    folder = shutil.copytree(pictures, tmp_path / "pictures")
    (folder / "p07.png").write_text("not an image")
    assert main(train_command(tmp_path / "run", {"data.path": folder})) == 1
    assert "p07.png" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_list_names_configs_models_and_methods(capsys):
    assert main(["list"]) == 0
    assert {"isic2018_small", "resnet50", "supervised"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", list_builtin_configs())
def test_every_shipped_config_leaves_supervised_undistilled(name):
    config, method = resolve_config(get_config(name, {"method.name": "supervised"}))
    assert method.distillation_weight == 0 and config.train.rounds == 1


def test_help_does_not_wait_for_jax(start):
    imports = start("-X", "importtime", "launch.py", "--help").communicate()[0]
    assert "COMMAND" in imports and " jax" not in imports and " numpy" not in imports


def test_the_wheel_is_whole_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in "sslkd", "configs":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    files = {x.relative_to(source).as_posix() for x in source.rglob("*") if x.is_file()}
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
        assert {f"sslkd/{x.removeprefix('sslkd/')}" for x in files} <= set(wheel.namelist())
    script = (
        "from sslkd.config import *; get_config('isic2019'); print(list_builtin_configs()['demo'])"
    )
    assert str(site) in subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)

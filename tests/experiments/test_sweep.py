import json
import shutil

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from sslkd.configs.sweeps import SWEEPS
from sslkd.configs.sweeps.grid import Point

import sslkd
from sslkd.cli import main
from sslkd.config import apply_overrides
from sslkd.data.csv_files import read_csv
from sslkd.experiments import sweep as sweeps
from sslkd.training.setup import resolve_config

PLAN = sslkd.Sweep(
    "demo",
    [
        Point({"train.epochs": 1}, {"ensemble": {"balanced_accuracy": 70.21, "macro_f1": 68.43}}),
        Point({"train.epochs": 2}),
    ],
    seeds=(0, 1),
)


@pytest.fixture(scope="module")
def shared(settings):
    return {key: value for key, value in settings.items() if key != "train.epochs"}


@pytest.fixture(scope="module")
def halves(shared, tmp_path_factory):
    """The two shards of the sweep, as if from two machines."""
    folders = [tmp_path_factory.mktemp("shard") for _ in range(2)]
    for number, folder in enumerate(folders):
        sslkd.sweep(PLAN, folder, shared, shard=(number, 2), quiet=True)
    return folders


@pytest.fixture
def merged(halves, tmp_path):
    shutil.copytree(halves[0], tmp_path / "sweep", ignore=shutil.ignore_patterns("runs", "sweep_*"))
    shutil.copytree(halves[1] / "records", tmp_path / "sweep" / "records", dirs_exist_ok=True)
    return tmp_path / "sweep"


@pytest.fixture
def trained(monkeypatch):
    """The configs that a sweep asks to train, in place of training them."""
    configs = []
    monkeypatch.setattr(sweeps, "_train", lambda config, *_: configs.append(config))
    return configs


def test_copied_records_make_one_table_without_training(merged, shared, trained, capsys):
    rows = sslkd.sweep(PLAN, merged, shared)
    assert not trained and "Validation" in capsys.readouterr().out
    records = [json.loads(path.read_text()) for path in (merged / "records").iterdir()]
    runs = [x["results"] for x in records if x["config"]["train.epochs"] == 2]
    scores = [100 * x["validation"]["member_mean"]["macro_f1"] for x in runs]
    assert (rows[3]["train.epochs"], rows[3]["model"], rows[3]["seeds"]) == (2, "member", 2)
    assert rows[3]["macro_f1"] == approx(np.mean(scores))
    assert rows[3]["macro_f1_error"] == approx(stats.sem(scores))
    assert rows[2]["pseudo_labels"] == np.mean([x["rounds"][0]["added"] for x in runs])
    assert float(read_csv(merged / "sweep_validation.csv")[3]["macro_f1"]) == rows[3]["macro_f1"]
    assert "70.2/68.4" in (merged / "sweep_validation.md").read_text()
    assert r"$\pm$" in (merged / "sweep_validation.tex").read_text()
    assert (merged / "sweep_validation.png").exists() and not list(merged.glob("*test*"))
    assert str(shared["data.path"]) not in json.dumps(records)

    final = sslkd.sweep(PLAN, merged, shared, test=True, quiet=True)
    assert final[2]["auc"] == approx(np.mean([100 * x["test"]["ensemble"]["auc"] for x in runs]))


def test_moved_data_is_skipped_and_changed_data_is_not(merged, shared, trained, pictures, tmp_path):
    moved = {"data.path": shutil.copytree(pictures, tmp_path / "moved")}
    sslkd.sweep(PLAN, merged, shared | moved, quiet=True)
    assert not trained
    shutil.copy(pictures / "p00.png", tmp_path / "moved" / "p03.png")
    assert sslkd.sweep(PLAN, merged, shared | moved, quiet=True) == [] and len(trained) == 4


def test_a_stopped_sweep_resumes_and_shows_no_test_score(shared, tmp_path, monkeypatch, capsys):
    command = ["sweep", "--config=demo", f"--workdir={tmp_path}", "--grid=train.epochs=2"]
    command += ["--seeds=0", *(f"--config.{key}={value}" for key, value in shared.items())]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("sslkd.training.console.ProgressReporter.report_round", interrupt)
        assert main(command) == 130
    assert main(command) == 0
    shown = capsys.readouterr().out
    assert "Resuming after round 1" in shown and "Test" not in shown
    assert len(list((tmp_path / "records").iterdir())) == 1


def test_a_failed_run_does_not_stop_the_others(shared, tmp_path, monkeypatch):
    def fail(config, *_):
        raise sslkd.UserError(f"No luck with {config.train.epochs}.")

    monkeypatch.setattr(sweeps, "_train", fail)
    with pytest.raises(sslkd.UserError, match=r"(?s)4 of .* with 1.* with 2"):
        sslkd.sweep(PLAN, tmp_path, shared, quiet=True)


def test_a_folder_of_other_files_is_refused(shared, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(sslkd.UserError, match="did not write"):
        sslkd.sweep(PLAN, tmp_path, shared)


@pytest.mark.parametrize("name", SWEEPS)
def test_every_shipped_point_is_a_valid_and_distinct_config(name):
    base = sslkd.get_config(SWEEPS[name].config)
    configs = [
        resolve_config(apply_overrides(base, point.settings))[0] for point in SWEEPS[name].points
    ]
    assert len({config.to_json() for config in configs}) == len(configs)

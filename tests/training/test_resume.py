"""Whatever stops a run, the same call again ends where an undisturbed run does."""

import errno
import json
import shutil
import signal
import time

import filelock
import numpy as np
import pytest
from PIL import Image

from sslkd import UserError
from sslkd.runs.checkpoints import Checkpoints
from sslkd.training import loop
from tests import small_models

EVERY_EPOCH = {"train.checkpoint_seconds": 0}


def log_of(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: x for key, x in line.items() if key != "seconds"} for line in lines]


def assert_same_run(run, reference):
    for name in "predictions.csv", "pseudo_labels.csv", "model.safetensors":
        assert (run / name).read_bytes() == (reference / name).read_bytes()
    assert log_of(run) == log_of(reference)


def steps_saved(run):
    return sorted(int(x.name) for x in (run / "checkpoints").glob("*") if x.name.isdigit())


@pytest.fixture
def epochs(monkeypatch):
    """Records the epochs that are trained, and interrupts the one set as `stop`."""

    class Epochs(list):
        stop = None

    seen, plan = Epochs(), loop.sample_epoch

    def spy(config, method, pool, rows, *place):
        if place == seen.stop:
            seen.stop = None
            seen.clear()
            raise KeyboardInterrupt
        seen.append(place)
        return plan(config, method, pool, rows, *place)

    monkeypatch.setattr(loop, "sample_epoch", spy)
    return seen


@pytest.fixture
def stopped(train, tmp_path, epochs):
    """A run that was saved after every epoch, and interrupted before its last."""
    epochs.stop = (2, 3)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", EVERY_EPOCH)
    return tmp_path / "run"


def test_signals_in_the_middle_of_saves(start, train_command, train, finished, tmp_path):
    for saves, stop in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGINT], start=1):
        before = {*(tmp_path / "checkpoints").glob("*")}
        process = start("launch.py", *train_command(tmp_path, EVERY_EPOCH))
        seen = set()
        while process.poll() is None and len(seen) < saves:
            seen |= {*(tmp_path / "checkpoints").glob("*tmp*")} - before
            time.sleep(0.002)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate(timeout=60)[0]
        assert process.returncode != 0 and not (tmp_path / "results.json").exists()
    train(tmp_path)
    assert_same_run(tmp_path, finished)


def test_a_finished_round_is_never_repeated(train, finished, tmp_path, epochs):
    epochs.stop = (2, 2)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    train(tmp_path)
    assert epochs == [(2, 1), (2, 2), (2, 3)]
    assert_same_run(tmp_path, finished)


def test_a_run_resumes_inside_a_round(train, finished, stopped, epochs):
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"round": 2, "ep')
    train(stopped)
    assert epochs == [(2, 3)]
    assert_same_run(stopped, finished)


def test_checkpoint_of_an_edited_model_is_not_reported_as_damaged(train, stopped, monkeypatch):
    steps = steps_saved(stopped)
    monkeypatch.setattr(small_models, "Tiny", small_models.Linear)
    with pytest.raises(UserError, match=r"different model or method.*state/model_state"):
        train(stopped)
    assert steps_saved(stopped) == steps


def test_backend_may_change_on_resume(train, tmp_path, epochs):
    settings = EVERY_EPOCH | {"model.name": "resnet6", "train.rounds": 1}
    train(tmp_path / "cpu", settings)
    epochs.stop = (1, 3)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "mixed", settings)
    train(tmp_path / "mixed", settings | {"model.backend": "gpu"})
    assert epochs == [(1, 3)]
    actual, expected = (log_of(tmp_path / name)[-1]["loss"] for name in ("mixed", "cpu"))
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    train, finished, stopped, epochs, damage
):
    for path in (stopped / "checkpoints" / str(steps_saved(stopped)[-1])).rglob("d/*"):
        content = path.read_bytes()
        half = len(content) // 2
        path.write_bytes(content[:half] + (b"" if damage == "cut" else content[: half - 1 : -1]))
    with pytest.warns(UserWarning, match="is damaged"):
        train(stopped)
    assert epochs == [(2, 2), (2, 3)]
    assert_same_run(stopped, finished)


@pytest.mark.parametrize("place", ["checkpoint", "results"])
def test_a_full_disk(train, finished, stopped, monkeypatch, place):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        target = (Checkpoints, "save") if place == "checkpoint" else ("os.fsync",)
        patch.setattr(*target, full)
        train(stopped)
    train(stopped)
    assert_same_run(stopped, finished)


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(train, finished, stopped, monkeypatch):
    saved, plan = steps_saved(stopped), loop.sample_epoch

    def poisoned(*arguments):
        lessons = plan(*arguments)
        lessons.class_weights[1] = np.nan
        return lessons

    with monkeypatch.context() as patch, pytest.raises(UserError) as error:
        patch.setattr(loop, "sample_epoch", poisoned)
        train(stopped, EVERY_EPOCH)
    assert f"not finite at step {saved[-1] + 2} (round 2, epoch 3)" in str(error.value)
    assert steps_saved(stopped) == saved
    train(stopped)
    assert_same_run(stopped, finished)


def test_a_second_process_is_refused(train, stopped):
    with filelock.FileLock(stopped / ".lock"), pytest.raises(UserError, match="Another process"):
        train(stopped)


def test_moved_data_resumes_and_changed_data_or_settings_do_not(
    train, finished, stopped, pictures, tmp_path
):
    def contents():
        return {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}

    before, edited = contents(), shutil.copytree(pictures, tmp_path / "edited")
    with pytest.raises(UserError, match=r"train\.epochs was 3 and is now 4"):
        train(stopped, {"train.epochs": 4})
    Image.new("RGB", (12, 10)).save(edited / "p00.png")
    with pytest.raises(UserError, match="the images changed"):
        train(stopped, {"data.path": edited})
    assert contents() == before
    train(stopped, {"data.path": shutil.copytree(pictures, tmp_path / "moved")})
    assert_same_run(stopped, finished)


def test_a_folder_of_other_files_is_left_alone(train, tmp_path):
    for name in "notes.txt", "config.json":
        (tmp_path / name).write_text("{}")
        with pytest.raises(UserError, match=r"did not write|not a run"):
            train(tmp_path)
    assert {path.read_text() for path in tmp_path.iterdir()} == {"{}"}


def test_a_failing_read_deletes_no_checkpoint(train, stopped, monkeypatch):
    def stale(*arguments):
        raise OSError(errno.ESTALE, "Stale file handle")

    saved = steps_saved(stopped)
    monkeypatch.setattr(Checkpoints, "_load", stale)
    with pytest.raises(OSError, match="Stale"):
        train(stopped)
    assert steps_saved(stopped) == saved

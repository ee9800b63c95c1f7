import gzip
import json
import sys

import pytest
from pytest import approx

from sslkd.cli import main
from sslkd.experiments.worker_process import WorkerError, start_worker


def test_a_row_that_does_not_fit_is_reported_and_the_rest_go_on(tmp_path, capsys):
    out = tmp_path / "new" / "bench.json"
    flags = ["--config.model.name=tests.small_models:Tiny", "--config.data.image_size=256"]
    flags += ["--ensemble_sizes=100000,2", "--executions=scan", "--samples=2", "--seconds=0.1"]
    flags += [f"--profile={tmp_path / 'traces'}"]
    assert main(["bench", "--config=demo", "--tasks=train", f"--out={out}", *flags]) == 0
    huge, small = json.loads(out.read_text())["rows"]
    assert huge["member_images_per_second"] is None
    assert "Try --config.ensemble.size=" in huge["reason"] in capsys.readouterr().out
    assert small["member_images_per_second"] == approx(2 * 32 / small["step_seconds"])
    assert small["spread"][0] <= small["member_images_per_second"] <= small["spread"][1]
    assert small["flops_per_image"] == approx(3 * 2 * 256 * 256 * 3 * 8, rel=0.01)
    assert small["compile_seconds"] > 0 and small["peak_bytes"] > 1e8
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    (trace,) = tmp_path.glob("traces/train-2-scan/**/perfetto_trace.json.gz")
    assert b"jit_steps" in gzip.decompress(trace.read_bytes())


@pytest.mark.parametrize(
    "flag", ["--tasks=fit", "--executions=map", "--ensemble_sizes=0", "--config.model.name=x"]
)
def test_a_mistake_is_refused_before_any_timing(flag, capsys):
    assert main(["bench", "--config=demo", flag]) == 1
    assert not capsys.readouterr().out


def test_a_worker_that_is_killed_says_so():
    command = [sys.executable, "-c", "import os; input(); os.kill(os.getpid(), 9)"]
    with pytest.raises(WorkerError, match="signal 9"), start_worker(command, [{}], {}):
        pass


def test_a_worker_that_dies_between_samples_says_so():
    script = "import os; input(); os.close(0); print('{}', flush=True); os.kill(os.getpid(), 9)"
    with (
        start_worker([sys.executable, "-c", script], [{}], {}) as (sample,),
        pytest.raises(WorkerError),
    ):
        sample(1)

import subprocess
import sys

import numpy as np

from sslkd.runs.run_directory import RunDirectory


def test_arrays_keep_their_names_and_layout(tmp_path):
    tree = {"params": {"WeightNorm_0": {"Dense_0/kernel/scale": np.arange(6).reshape(2, 3).T}}}
    RunDirectory(tmp_path).write_arrays("model.safetensors", tree)
    np.testing.assert_equal(RunDirectory(tmp_path).read_arrays("model.safetensors"), tree)


def test_a_log_that_cannot_grow_raises_and_does_not_hang(tmp_path):
    script = f"""
import pathlib, resource
from sslkd.runs.metrics_writer import open_log
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
with open_log(pathlib.Path({str(tmp_path)!r}), [{{"step": i, "loss": 0.5}} for i in range(999)]):
    pass
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert result.returncode == 1 and b"File too large" in result.stderr

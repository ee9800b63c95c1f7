import json
import shutil
import socket

import jax
import pytest
from numpy.testing import assert_allclose

import sslkd
from sslkd.training.mesh import choose_mesh_shape


def finish(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def assert_same_weights(run, reference):
    ours, theirs = (sslkd.load(folder).variables for folder in (run, reference))
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-3), ours, theirs)


@pytest.mark.parametrize(
    ("devices", "members", "shape"),
    [
        (1, 3, (1, 1)),
        (3, 3, (3, 1)),
        (4, 3, (1, 4)),
        (8, 3, (1, 8)),
        (6, 3, (3, 2)),
        (4, 8, (4, 1)),
    ],
)
def test_the_mesh_keeps_the_most_devices_busy(devices, members, shape):
    assert choose_mesh_shape(devices, members, batch_size=32) == shape


@pytest.mark.parametrize(
    "check",
    [
        "updates",
        "traffic",
        "lowering",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("convolutions", "gpu_backend", "memory")
        ),
    ],
)
def test_on_four_devices(start, check):
    finish(start("-m", "tests.training.on_four_devices", check, JAX_NUM_CPU_DEVICES="4"))


def test_two_processes_equal_one_device_which_can_resume_them(
    start, train_command, train, finished, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--coordinator=127.0.0.1:{free.getsockname()[1]}"
    command = ["launch.py", *train_command(run := tmp_path / "run"), address, "--processes=2"]
    processes = [start(*command, f"--process_id={i}", JAX_NUM_CPU_DEVICES="2") for i in (0, 1)]
    leader, follower = map(finish, processes)
    assert "on 4 x cpu" in leader and "Round" not in follower
    assert_same_weights(run, finished)

    (run / "results.json").unlink()
    shutil.rmtree(max((run / "checkpoints").glob("[0-9]*"), key=lambda path: int(path.name)))
    train(run)
    manifest = json.loads((run / "config.json").read_text())
    assert manifest["devices"] == 4 * ["cpu"]
    assert [resume["devices"] for resume in manifest["resumes"]] == [["cpu"]]
    assert_same_weights(run, finished)

"""The commands that `make install` would run, on a PATH that emulates other machines."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


@pytest.fixture
def get_install_commands(tmp_path):
    def get_install_commands(program_outputs):
        for name in "cat", "grep", "make":
            (tmp_path / name).symlink_to(shutil.which(name))
        for name, output in program_outputs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
            (tmp_path / name).chmod(0o755)
        command = [tmp_path / "make", "--dry-run", "--always-make", "install"]
        return subprocess.check_output(command, cwd=ROOT, env={"PATH": str(tmp_path)}, text=True)

    return get_install_commands


@pytest.mark.parametrize(
    ("capability", "is_legacy"), [("6.0", True), ("7.0", True), ("7.5", False), ("12.0", False)]
)
def test_only_gpus_before_turing_get_an_old_cudnn(get_install_commands, capability, is_legacy):
    commands = get_install_commands({f"python{PYTHON_VERSION}": 1, "nvidia-smi": capability})
    assert "[cuda12]" in commands and "uv" not in commands
    assert ("nvidia-cudnn-cu12<9.11" in commands) == is_legacy


@pytest.mark.parametrize("has_uv", [True, False])
def test_missing_python_comes_from_uv(get_install_commands, has_uv):
    commands = get_install_commands({"uv": ""} if has_uv else {})
    assert f"uv run --no-project --python {PYTHON_VERSION} python -m venv .venv\n" in commands
    assert ("pip install --quiet uv" in commands) != has_uv

"""Runs a grid of configs over seeds, and keeps a small record of each finished run.

A record is found by its content: the config, less paths and devices, and the data's fingerprint.
So records from other machines, or other sweeps, count once they are copied into `records/`.
"""

import hashlib
import json
import os
import platform
import runpy
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
from ml_collections import ConfigDict

from sslkd.config import RUNTIME_KEYS, apply_overrides, flatten_config, get_config, validate_config
from sslkd.configs.sweeps import SWEEPS
from sslkd.configs.sweeps.grid import Sweep
from sslkd.errors import UserError, make_unknown_name_error
from sslkd.evaluation.formatting import make_console
from sslkd.experiments.summary import Record, write_summary
from sslkd.files import create_output_directory, write_text
from sslkd.training.run import train
from sslkd.training.setup import build_run, resolve_config

_MARK = ".sslkd-sweep"


def get_sweep(name: str | Path) -> Sweep:
    """A shipped sweep by name, or that of a Python file which defines `get_sweep()`."""
    if Path(name).suffix != ".py":
        if str(name) not in SWEEPS:
            raise make_unknown_name_error("sweep", str(name), SWEEPS)
        return SWEEPS[str(name)]
    try:
        return runpy.run_path(str(name))["get_sweep"]()
    except (KeyError, OSError, SyntaxError, TypeError) as error:
        raise UserError(f"Cannot call get_sweep() of {name}: {error}") from error


def sweep(
    plan: Sweep,
    workdir: str | Path,
    settings: Mapping[str, Any] | None = None,
    *,
    name: str = "sweep",
    shard: tuple[int, int] | None = (0, 1),
    test: bool = False,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Trains what has no record yet, seed by seed, and rewrites the tables after each run.

    Args:
        plan: The points and the seeds.
        workdir: For `runs/`, `records/` and the tables. Several sweeps may share it.
        settings: Changes to the config of every point, such as `data.path`.
        name: How the names of the tables and the plot begin.
        shard: `(i, n)` trains every n-th run, from the i-th. None trains nothing.
        test: Whether to tabulate the test set, for a final table, and not validation.
        quiet: Whether to print nothing.

    Returns:
        The rows of the CSV file.

    Raises:
        UserError: At once if a setting is wrong, and at the end if some runs failed.
    """
    if shard and not 0 <= shard[0] < shard[1]:
        raise UserError(f"The shard {shard[0]}/{shard[1]} should be I/N, with I from 0 to N - 1.")
    if clash := set(settings or {}) & {"seed", *(k for x in plan.points for k in x.settings)}:
        raise UserError(f"The sweep sets {', '.join(sorted(clash))} itself.")
    base, console = get_config(plan.config), make_console(quiet=quiet)
    common = settings or {}
    jobs = [
        (
            point,
            resolve_config(
                apply_overrides(base, {**common, **plan.points[point].settings, "seed": seed})
            )[0],
        )
        for seed in dict.fromkeys(plan.seeds)
        for point in range(len(plan.points))
    ]
    identities = [_hash_run(build_run(config).manifest) for _, config in jobs]
    directory = create_output_directory(workdir, _MARK)
    stem, split = directory / name, "test" if test else "validation"

    def summarize(*, show: bool) -> list[dict[str, Any]]:
        found: list[list[Record]] = [[] for _ in plan.points]
        with filelock.FileLock(directory / ".lock"):  # Shards may share the directory.
            records = _read_records(directory)
            for (point, _), identity in zip(jobs, identities, strict=True):
                found[point] += [records[identity]] if identity in records else []
            return write_summary(plan, found, stem, split, console if show else None)

    failures = []
    for number in range(shard[0], len(jobs), shard[1]) if shard else ():
        (point, config), identity = jobs[number], identities[number]
        if identity in _read_records(directory):
            continue
        title = ", ".join(f"{k}={v}" for k, v in plan.points[point].settings.items())
        console.print(f"\nRun {number + 1} of {len(jobs)}: {title}, seed {config.seed}")
        try:
            _train(config, directory, identity, quiet)
        except UserError as error:
            failures.append(f"\n  {title}, seed {config.seed}: {error}")
        summarize(show=False)
    rows = summarize(show=True)
    if failures:
        raise UserError(f"{len(failures)} of the sweep's runs failed:{''.join(failures)}")
    return rows


def _get_effective_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide what a run learns, with today's default for any that it lacks."""
    return {
        k: v for k, v in flatten_config(validate_config(config)).items() if k not in RUNTIME_KEYS
    }


def _hash_run(record: Record) -> str:
    content = json.dumps(
        [_get_effective_config(record["config"]), record["fingerprint"]], sort_keys=True
    )
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _read_records(directory: Path) -> dict[str, Record]:
    records = {}
    for path in sorted(directory.glob("records/[!.]*.json")):
        try:
            record = json.loads(path.read_bytes())
            records[_hash_run(record)] = record
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a whole record ({error}). Delete it.") from error
    return records


def _train(config: ConfigDict, directory: Path, identity: str, quiet: bool) -> None:
    run = directory / "runs" / identity
    results = train(config, run, quiet=quiet, show_test=False)
    manifest = json.loads((run / "config.json").read_bytes())
    record = {
        "config": _get_effective_config(manifest["config"]),
        **{key: manifest[key] for key in ("fingerprint", "versions", "devices")},
        "host": f"{os.process_cpu_count()} cores, {platform.machine()}",
        "results": results,
    }
    write_text(directory / "records" / f"{identity}.json", json.dumps(record) + "\n")
    shutil.rmtree(run / "checkpoints", ignore_errors=True)  # A finished run needs none.
    jax.clear_caches()

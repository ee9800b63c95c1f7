"""What one more member costs: training and prediction, timed over sizes and executions."""

import contextlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ml_collections import ConfigDict
from rich.table import Table

from sslkd import allocator, plugins
from sslkd.config import NOT_NEGATIVE, POSITIVE, apply_overrides, check, validate_config
from sslkd.errors import make_unknown_name_error
from sslkd.evaluation.formatting import make_console, table
from sslkd.experiments.worker_process import (
    Measurement,
    Sampler,
    WorkerError,
    start_worker,
    summarize_samples,
)
from sslkd.files import get_cache_directory, write_text
from sslkd.methods import build_method
from sslkd.models import MODELS

TASKS = ("train", "predict")


@contextlib.contextmanager
def start_benchmark_worker(
    task: str, configs: Sequence[ConfigDict], *, cold: bool = True, profile: Path | None = None
) -> Iterator[list[Sampler]]:
    """Starts a process that times `task` for each of `configs`.

    Args:
        task: `"train"` or `"predict"`.
        configs: They compile concurrently.
        cold: Whether to time the compilation, cold and cached, and to measure the matrix rate.
            Otherwise it caches apart from runs, since concurrent autotuning may be less exact.
        profile: The directory for a profiler trace of a few steps.
    """
    with tempfile.TemporaryDirectory() as empty:
        environment = allocator.get_allocator_environment() | {
            "JAX_COMPILATION_CACHE_DIR": empty if cold else str(get_cache_directory("benchmarks")),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTHONPATH": os.pathsep.join(sys.path),  # For a user's own model.
        }
        command = [sys.executable, "-m", "sslkd.experiments.benchmark_worker"]
        options = {"task": task, "cold": cold, "profile": profile and str(profile)}
        arguments = [options | {"settings": config.to_dict()} for config in configs]
        with start_worker(command, arguments, environment) as samplers:
            yield samplers


def bench(
    config: ConfigDict,
    ensemble_sizes: Sequence[int] = (1, 3, 5),
    executions: Sequence[str] = (),
    tasks: Sequence[str] = TASKS,
    *,
    samples: int = 5,
    seconds: float = 3.0,
    out: str | Path | None = None,
    profile: str | Path | None = None,
    quiet: bool = False,
) -> list[Measurement]:
    """Times every combination, each in a process of its own. Needs no data and no weights.

    Args:
        config: The model, the method, the image size and the batch size.
        ensemble_sizes: The values of K.
        executions: By default, that of `config`.
        tasks: `"train"`, `"predict"` or both.
        samples: How often a row is timed.
        seconds: How long a sample lasts, roughly. It holds at least one step.
        out: A JSON file, rewritten after every row. A plot goes beside it, as PNG.
        profile: A directory that receives one profiler trace for each row.
        quiet: Whether to print nothing.

    Returns:
        The rows, as docs/performance.md describes them.
    """
    for task in set(tasks) - set(TASKS):
        raise make_unknown_name_error("task", task, TASKS)
    check("samples", samples, POSITIVE)
    check("seconds", seconds, NOT_NEGATIVE)
    # Only the workers may touch a device: this process would hold on to its memory.
    plugins.resolve_plugin("model", validate_config(config).model.name, MODELS)
    build_method(validate_config(config).method)
    configs = [
        validate_config(
            apply_overrides(config, {"ensemble.size": size, "ensemble.execution": execution})
        )
        for execution in executions or [config.ensemble.execution]
        for size in ensemble_sizes
    ]
    rows, console = [], make_console(quiet=quiet)
    for task, one in itertools.product(tasks, configs):
        console.print(f"Timing {task}, K = {one.ensemble.size}, {one.ensemble.execution}")
        rows.append(_measure(task, one, samples, seconds, profile))
        if out:
            content = {"config": validate_config(config).to_dict(), "rows": rows}
            write_text(Path(out), json.dumps(content, indent=2) + "\n")
    if out:
        _plot(rows, Path(out).with_suffix(".png"))
    console.print(
        _table(rows), *(f"{_name(x)}: {x['reason']}" for x in rows if x["reason"]), sep="\n"
    )
    return rows


def _measure(
    task: str, config: ConfigDict, samples: int, seconds: float, profile: str | Path | None
) -> Measurement:
    size = config.ensemble.size
    row = {"task": task, "ensemble_size": size, "execution": config.ensemble.execution}
    row |= dict.fromkeys(["member_images_per_second", "compile_seconds", "peak_bytes", "reason"])
    trace = Path(profile, f"{task}-{size}-{config.ensemble.execution}") if profile else None
    try:
        with start_benchmark_worker(task, [config], profile=trace) as (sample,):
            timings = [sample(seconds) for _ in range(samples)]
    except WorkerError as error:
        return row | {"reason": str(error)}
    row |= summarize_samples(timings, size * timings[0]["batch_size"])
    rate, flops = row["member_images_per_second"], row["flops_per_image"]
    return row | {"share_of_matrix_rate": flops and rate * flops / row["matrix_flops_per_second"]}


def _name(row: Measurement) -> str:
    return f"{row['task']}, K = {row['ensemble_size']}, {row['execution']}"


def _table(rows: list[Measurement]) -> Table:
    def cells(row: Measurement) -> list[str]:
        if row["reason"]:
            return ["-"] * 6
        return [
            f"{row['member_images_per_second']:,.1f}",
            "{:,.1f}-{:,.1f}".format(*row["spread"]),
            f"{1000 * row['step_seconds']:,.1f}",
            f"{row['compile_seconds']:.1f}/{row['cached_compile_seconds']:.1f}",
            f"{row['peak_bytes'] / 1e9:.1f}",
            f"{row['share_of_matrix_rate']:.0%}" if row["share_of_matrix_rate"] else "-",
        ]

    header = ["", "member-\nimages/s", "range", "step\nms", "compile s\ncold/cached", "peak\nGB"]
    return table("", [*header, "matrix\nrate"], ([_name(row), *cells(row)] for row in rows))


def _plot(rows: list[Measurement], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import.

    tasks = list(dict.fromkeys(row["task"] for row in rows))
    figure = Figure(figsize=(5 * len(tasks), 3.8), layout="constrained")
    for axes, task in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
        timed = [row for row in rows if row["task"] == task and not row["reason"]]
        timed.sort(key=lambda row: row["ensemble_size"])
        for execution in dict.fromkeys(row["execution"] for row in timed):
            line = [row for row in timed if row["execution"] == execution]
            sizes = [row["ensemble_size"] for row in line]
            (drawn,) = axes.plot(sizes, [x["member_images_per_second"] for x in line], "o-")
            axes.vlines(sizes, *zip(*(x["spread"] for x in line), strict=True), drawn.get_color())
            drawn.set_label(execution)
            axes.legend()
        axes.set(title=task, xlabel="Members (K)", ylabel="Member-images a second", ylim=(0, None))
        axes.set_xticks([row["ensemble_size"] for row in timed])
    figure.savefig(path, dpi=150)

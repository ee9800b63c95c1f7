"""Times sslkd against PyTorch on this machine, in alternating trials that share its noise.

python benchmarks/compare.py [--tasks train] [--set ensemble.size=8] [--out FILE.json]
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from sslkd import allocator, get_config, hardware
from sslkd.config import validate_config
from sslkd.evaluation.inference import prediction_batch_size
from sslkd.experiments.bench import TASKS, start_benchmark_worker
from sslkd.experiments.worker_process import (
    Measurement,
    Sampler,
    WorkerError,
    start_worker,
    summarize_samples,
)
from sslkd.models import MODELS

CPU_VARIANTS = ("eager", "compile", "stacked", "float32")
FASTEST_GPU_VARIANTS = tuple(
    f"{mode}{streams}+graph" for streams in ("", "+streams") for mode in ("eager", "compile")
)
GPU_VARIANTS = (*FASTEST_GPU_VARIANTS, "stacked+graph", "stacked+compile+graph", *CPU_VARIANTS)
# As in a run, several steps should share one call, and so one mapping of its scratch memory.
TRIAL_SECONDS = {"train": 60.0, "predict": 4.0}
BASELINES = {"ensemble_distillation": "pytorch_baseline.py", "fixmatch": "pytorch_fixmatch.py"}
# PyTorch gets sslkd's allocator settings, and may also retain all freed memory, which it prefers.
PYTORCH_TUNABLES = (
    f"{allocator.TUNABLES}:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=30000000000"
)
HEADER = (
    "| Task | K | PyTorch variant | PyTorch | sslkd variant | sslkd | Ratio |\n" + "|---" * 7 + "|"
)


def describe_setup(task: str, config: ConfigDict) -> Measurement:
    """Returns the device type, and the batch size and the dtype that sslkd uses on it."""
    batch_size = config.train.batch_size
    if task == "predict":
        batch_size = prediction_batch_size(batch_size, config.data.image_size)
    dtype = hardware.resolve_dtype(config.model.dtype).name
    return {"is_cpu": hardware.is_cpu_backend(), "batch_size": batch_size, "dtype": dtype}


def start_pytorch_worker(
    task: str, variant: str, config: ConfigDict, setup: Measurement, python: str
) -> contextlib.AbstractContextManager[list[Sampler]]:
    """Starts the baseline with the batch size and the dtype of `setup`."""
    arguments = {
        "task": task,
        "variant": variant,
        "timm_config": MODELS[config.model.name](1).get_timm_config(config.data.image_size),
        "member_count": config.ensemble.size,
        "image_size": config.data.image_size,
        "batch_size": setup["batch_size"],
        "dtype": "float32" if variant == "float32" else setup["dtype"],
    }
    # These variants would exhaust the memory if they retained all that they free.
    memory_intensive = task == "train" and ("stacked" in variant or variant == "float32")
    environment = {
        "GLIBC_TUNABLES": allocator.TUNABLES if memory_intensive else PYTORCH_TUNABLES,
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    script = Path(__file__).with_name(BASELINES[config.method.name])
    return start_worker([python, str(script)], [arguments], environment)


def compare_with_pytorch(
    task: str,
    configs: Sequence[ConfigDict],
    variants: Sequence[str] = (),
    *,
    trial_count: int = 3,
    seconds: float | None = None,
    python: str = sys.executable,
) -> Iterator[Measurement]:
    """Yields a row for each PyTorch variant and config, with the median of the trials' ratios.

    `configs` may differ only in backend and execution. On an accelerator, all variants compile
    concurrently. On a CPU, they would not fit in memory together, and run one after another.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
    config, seconds = configs[0], seconds or TRIAL_SECONDS[task]
    setup = describe_setup(task, config)
    is_cpu = setup["is_cpu"]
    variants = variants or (CPU_VARIANTS if is_cpu else GPU_VARIANTS)
    shape = {"task": task, "model": config.model.name, "ensemble_size": config.ensemble.size}
    shape |= {"image_size": config.data.image_size, "batch_size": setup["batch_size"]}
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor() as pool:
        sslkd_worker = start_benchmark_worker(task, configs, cold=False)
        sslkd_samplers = pool.submit(stack.enter_context, sslkd_worker)
        for group in [[x] for x in variants] if is_cpu else [variants]:
            with contextlib.ExitStack() as group_stack:
                workers = (start_pytorch_worker(task, x, config, setup, python) for x in group)
                futures = [pool.submit(group_stack.enter_context, worker) for worker in workers]
                concurrent.futures.wait([sslkd_samplers, *futures])
                samplers = {}
                for variant, future in zip(group, futures, strict=True):
                    try:
                        (samplers[variant],) = future.result()
                    except WorkerError as error:
                        yield shape | {"variant": variant, "ratio": None, "reason": str(error)}
                yield from _run_trials(
                    shape, sslkd_samplers.result(), samplers, trial_count, seconds
                )


def _run_trials(
    shape: Measurement,
    sslkd_samplers: Sequence[Sampler],
    pytorch_samplers: dict[str, Sampler],
    trial_count: int,
    seconds: float,
) -> Iterator[Measurement]:
    samplers = [*sslkd_samplers, *pytorch_samplers.values()]
    trials = [[sample(seconds) for sample in samplers] for _ in range(trial_count)]
    samples = list(zip(*trials, strict=True))
    step_size = shape["ensemble_size"] * shape["batch_size"]
    for variant, baseline in zip(pytorch_samplers, samples[len(sslkd_samplers) :], strict=True):
        for sslkd in samples[: len(sslkd_samplers)]:
            if (baseline[0]["device"] == "cpu") != (sslkd[0]["devices"][0] == "cpu"):
                raise WorkerError(f"PyTorch ran on {baseline[0]['device']}, and JAX did not.")
            pairs = zip(sslkd, baseline, strict=True)
            yield shape | {
                "variant": variant,
                "ratio": statistics.median(b["step_seconds"] / a["step_seconds"] for a, b in pairs),
                "sslkd": summarize_samples(sslkd, step_size),
                "pytorch": summarize_samples(baseline, step_size),
            }


def format_ratio(row: Measurement) -> str:
    """Returns the ratio, with both dtypes if they differ."""
    dtypes = row["sslkd"]["dtype"], row["pytorch"]["dtype"]
    note = "" if len(set(dtypes)) == 1 else " (unequal precision: {} against {})".format(*dtypes)
    return f"{row['ratio']:.2f}x{note}"


def format_row(row: Measurement) -> str:
    """Returns one line of the Markdown table."""
    cells = [row["task"], row["ensemble_size"], row["variant"]]
    if row["ratio"] is None:
        cells += [row["reason"], "", "", ""]
    else:
        pytorch, sslkd = (
            "{:,.1f} ({:,.1f}-{:,.1f})".format(x["member_images_per_second"], *x["spread"])
            for x in (row["pytorch"], row["sslkd"])
        )
        cells += [
            pytorch,
            "{backend}, {execution}".format(**row["sslkd"]),
            sslkd,
            format_ratio(row),
        ]
    return "| " + " | ".join(map(str, cells)) + " |"


def summarize_speedups(rows: Sequence[Measurement]) -> list[str]:
    """Returns, for each task and sslkd variant, the ratio against the fastest PyTorch variant."""
    timed = sorted((row for row in rows if row["ratio"]), key=lambda row: -row["ratio"])
    lowest = {(x["task"], x["sslkd"]["backend"], x["sslkd"]["execution"]): x for x in timed}
    failed = [f"{row['task']}, {row['variant']}" for row in rows if row["ratio"] is None]
    return [f"Not measured, and possibly faster: {name}." for name in failed] + [
        f"{', '.join(key)}: {format_ratio(row)} the fastest PyTorch variant, {row['variant']}."
        for key, row in sorted(lowest.items())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="isic2018")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument("--variants", nargs="+", default=(), metavar="eager+graph")
    parser.add_argument("--turns", type=int, default=3, help="the number of trials")
    parser.add_argument("--seconds", type=float, help="the duration of one trial")
    parser.add_argument("--python", default=sys.executable, help="the Python that has PyTorch")
    parser.add_argument("--out", type=Path, help="a JSON file for the rows")
    args = parser.parse_args()
    config = validate_config(get_config(args.config, dict(x.split("=", 1) for x in args.set)))
    if config.method.name not in BASELINES or config.model.name not in MODELS:
        parser.error(f"A baseline exists only for built-in models with {' or '.join(BASELINES)}.")
    if config.model.frozen_blocks != 0:
        parser.error("The baseline trains every layer. Pass --set model.frozen_blocks=0.")
    options = {"trial_count": args.turns, "seconds": args.seconds, "python": args.python}
    print(f"Member-images per second: median (range)\n\n{HEADER}")
    rows = []
    for task in args.tasks:
        for row in compare_with_pytorch(task, [config], args.variants, **options):
            print(format_row(row), flush=True)
            rows.append(row)
            if args.out:
                args.out.write_text(json.dumps({"rows": rows}, indent=2))
    print("", *summarize_speedups(rows), sep="\n")


if __name__ == "__main__":
    main()

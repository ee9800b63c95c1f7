"""Measures sslkd on a GPU: numerical errors, speed against PyTorch, and the paper's whole run.

    make gpu-check DATA=DIRECTORY SPLITS=FILE.csv    # Without DATA, whole runs are skipped.
    make gpu-check PARTS="train-convnext_tiny-3 predict-resnet50-3 best"

Each part runs in its own process, and is skipped once it has succeeded. Rerun the command to
retry a part that failed or exceeded --minutes; a whole run resumes. table.md has all results.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import compare
import gpu_numerics
import overhead
from ml_collections import ConfigDict

import sslkd
from sslkd.config import apply_overrides, validate_config
from sslkd.experiments.bench import TASKS
from sslkd.models import MODELS

RUNS = {"run": "isic2018", "best": "isic2018_best"}
DEFAULT_PARTS = ["numbers", "train-resnet50-3", "run"]
PARTS = [
    "numbers",
    *map("-".join, itertools.product(TASKS, MODELS, ("3", "1", "8"))),
    *RUNS,
    "fixmatch",
    *(f"overhead-{name}" for name in overhead.PASSES),
]


def run_part(part: str, config: ConfigDict, args: argparse.Namespace) -> Any:
    """Returns the content of the part's JSON file."""
    kind, *details = part.split("-")
    options = {"seconds": 1.0, "python": args.python}
    if kind == "numbers":
        return gpu_numerics.check_numerics()
    if kind in TASKS:
        config = apply_overrides(config, {"model.name": details[0], "ensemble.size": details[1]})
        configs = [
            apply_overrides(config, {"model.backend": backend, "ensemble.execution": execution})
            for backend, execution in itertools.product(("gpu", "reference"), ("vmap", "loop"))
        ]
        return list(compare.compare_with_pytorch(kind, configs, args.variants, **options))
    if kind == "fixmatch":
        config = apply_overrides(config, {"method.name": kind, "ensemble.size": 1})
        return list(
            compare.compare_with_pytorch("train", [config], ("eager", "compile"), **options)
        )
    if kind == "overhead":
        return next(overhead.measure(config, details))
    settings = dict(x.split("=", 1) for x in args.set)
    settings |= {"data.path": args.data, "data.splits": args.splits}
    return sslkd.train(sslkd.get_config(RUNS[kind], settings), args.out / RUNS[kind])


def is_complete(result: Any) -> bool:
    """Whether no PyTorch variant of a part's `result` failed."""
    return not (isinstance(result, list) and any("reason" in row for row in result))


def write_table(files: dict[str, Path], path: Path) -> str:
    """Writes the sections of all parts that have a result, and returns the text."""
    results = {part: json.loads(file.read_text()) for part, file in files.items() if file.exists()}
    table = "\n".join(itertools.starmap(format_part, results.items()))
    path.write_text(table)
    return table


def format_part(part: str, result: Any) -> str:
    """Returns the part's section of table.md."""
    if part == "numbers":
        lines = ["| One step against float32 on the CPU | Relative error |", "|---|---|"]
        lines += [f"| {row['check']} | {row['error']:.1e} |" for row in result]
    elif part in RUNS:
        scores = result["test"]["ensemble"]
        lines = [
            f"`{RUNS[part]}`, one seed: {result['seconds'] / 60:.1f} minutes, test BAcc/F1 "
            f"{100 * scores['balanced_accuracy']:.1f}/{100 * scores['macro_f1']:.1f}."
        ]
    elif part.startswith("overhead"):
        lines = [overhead.HEADER, result]
    else:
        lines = [compare.HEADER, *map(compare.format_row, result), ""]
        lines += compare.summarize_speedups(result)
    return "\n".join([f"## {part}", "", *lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=DEFAULT_PARTS, metavar="PART")
    parser.add_argument("--variants", nargs="+", default=compare.FASTEST_GPU_VARIANTS)
    parser.add_argument("--data", default="", help="ISIC 2018, in any form that data.path takes")
    parser.add_argument("--splits", default="")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--python", default=sys.executable, help="the Python that has PyTorch")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit of all parts")
    parser.add_argument("--allow_cpu", action="store_true", help="run without an accelerator")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    config = validate_config(sslkd.get_config("isic2018", dict(x.split("=", 1) for x in args.set)))
    files = {part: args.out / f"{part}.json" for part in PARTS}
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if args.only:
        result = run_part(args.only, config, args)
        files[args.only].write_text(json.dumps(result, indent=2))
        sys.exit(not is_complete(result))

    probe = [sys.executable, "-c", "import jax; exit(jax.default_backend() == 'cpu')"]
    if not args.allow_cpu and subprocess.run(probe).returncode:
        raise SystemExit("JAX finds no GPU. Install the extra cuda12, or pass --allow_cpu.")
    args.out.mkdir(parents=True, exist_ok=True)
    failures, deadline = [], time.monotonic() + 60 * args.minutes
    for part in args.parts:
        is_finished = files[part].exists() and is_complete(json.loads(files[part].read_text()))
        if is_finished or (part in RUNS and not args.data):
            continue
        print(f"Running part {part}", flush=True)
        seconds = max(deadline - time.monotonic(), 0.001)  # `timeout 0` would never expire.
        command = ["timeout", f"{seconds:.3f}", sys.executable, *sys.argv, f"--only={part}"]
        if subprocess.run(command).returncode:
            failures.append(part)
        if "numbers" in failures:
            raise SystemExit("The numerical check failed, so nothing is timed.")
        write_table(files, args.out / "table.md")
    print(write_table(files, args.out / "table.md"))
    if failures:
        raise SystemExit(f"These parts failed or timed out: {', '.join(failures)}.")


if __name__ == "__main__":
    main()

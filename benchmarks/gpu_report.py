"""Counts the kernels and the memory traffic of sslkd's programs, compiled for an H100.

    make gpu-report OUT=report.json ARGS="--models resnet18 --ensemble_sizes 1 8"

It needs no GPU. The figures are compiler counts, not timings: they ignore the L2 cache and the
efficiency of each kernel. The exit status is 1 if any program fails to compile.
"""

import argparse
import collections
import itertools
import json
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h100_compiler
import jax
import numpy as np
from ml_collections import ConfigDict

import sslkd
from sslkd.evaluation.inference import GPU_EXECUTION, GPU_PREDICTION_BATCH_FACTOR, make_forward
from sslkd.experiments.bench import TASKS
from sslkd.experiments.benchmark_worker import make_trainer, plan_steps
from sslkd.files import write_text
from sslkd.methods import METHODS
from sslkd.models import MODELS
from sslkd.training.setup import resolve_config

DEFAULT_MODELS = ("resnet50", "vit_small_patch14_dinov2", "convnext_tiny")
GPU_SETTINGS = {"model.backend": "gpu", "model.dtype": "bfloat16"}
HEADER = (
    "| Model | Method | Task | K | Execution | Kernels | Traffic, GB | Scratch, GB |\n"
    + "|---" * 8
    + "|"
)


def compile_programs(config: ConfigDict, task: str) -> Iterator[jax.stages.Compiled]:
    """Yields the forward pass, or one training step for each stage of the method."""
    trainer = make_trainer(config)
    member = trainer.member
    if task == "predict":
        forward = make_forward(member.model, member.views, execution=trainer.execution)
        indices = np.zeros(GPU_PREDICTION_BATCH_FACTOR * config.train.batch_size, np.int32)
        arguments = trainer.state_shapes.variables, trainer.images, indices
        yield h100_compiler.compile_for_h100(jax.jit(forward), *arguments)
        return
    lesson = jax.tree.map(lambda x: x[0], plan_steps(config, trainer, 1))
    arguments = trainer.state_shapes, trainer.images, lesson, jax.random.key(0)
    for stage in range(1 + len(member.method.stage_starts)):
        step = jax.jit(trainer.make_step(stage, mesh=None), donate_argnums=0)
        yield h100_compiler.compile_for_h100(step, *arguments)


def count_program(compiled: jax.stages.Compiled) -> dict[str, Any]:
    """Returns the counts of a report row."""
    kernels = h100_compiler.list_kernels(compiled.as_text())
    traffic_by_category = collections.Counter()
    for kernel in kernels:
        traffic_by_category[kernel.category] += kernel.traffic_bytes
    return {
        "kernel_count": len(kernels),
        "traffic_bytes": traffic_by_category.total(),
        "scratch_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "traffic_bytes_by_category": dict(traffic_by_category.most_common()),
    }


def format_row(row: dict[str, Any]) -> str:
    """Returns one line of the Markdown table."""
    cells = [row[key] for key in ("model", "method", "task", "ensemble_size", "execution")]
    cells += [
        row["kernel_count"],
        *(f"{row[f'{x}_bytes'] / 1e9:.1f}" for x in ("traffic", "scratch")),
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=DEFAULT_MODELS, help="names, or all")
    parser.add_argument("--methods", nargs="+", default=["ensemble_distillation"], help="likewise")
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument("--ensemble_sizes", nargs="+", type=int, default=[3])
    parser.add_argument("--executions", nargs="+", default=[GPU_EXECUTION])
    parser.add_argument("--config", default="isic2018")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="a JSON file for the rows")
    parser.add_argument("--hlo_directory", type=Path, help="where to write each program's text")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    models = MODELS if args.models == ["all"] else args.models
    methods = METHODS if args.methods == ["all"] else args.methods
    common_settings = GPU_SETTINGS | dict(x.split("=", 1) for x in args.set)
    combinations = itertools.product(
        models, methods, args.tasks, args.ensemble_sizes, args.executions
    )
    rows, failures = [], []
    print(HEADER)
    for model, method, task, size, execution in combinations:
        settings = {"model.name": model, "method.name": method, "ensemble.size": size}
        settings |= {"ensemble.execution": GPU_EXECUTION if execution == "auto" else execution}
        config, _ = resolve_config(sslkd.get_config(args.config, common_settings | settings))
        row = {"model": model, "method": method, "task": task, "ensemble_size": size}
        row |= {"execution": config.ensemble.execution}
        name = "-".join(map(str, row.values()))
        try:
            for stage, compiled in enumerate(compile_programs(config, task)):
                rows.append(row | {"stage": stage} | count_program(compiled))
                print(format_row(rows[-1]), flush=True)
                if args.hlo_directory:
                    write_text(args.hlo_directory / f"{name}-{stage}.hlo", compiled.as_text())
        except jax.errors.JaxRuntimeError:
            traceback.print_exc()
            failures.append(name)
        if args.out:
            write_text(args.out, json.dumps({"rows": rows}, indent=2) + "\n")
        jax.clear_caches()
    if failures:
        raise SystemExit(f"These programs did not compile: {', '.join(failures)}.")


if __name__ == "__main__":
    try:
        main()
    except sslkd.UserError as error:
        raise SystemExit(str(error)) from None

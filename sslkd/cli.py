"""The command line. It parses and delegates; each command imports only what it needs."""

import argparse
import dataclasses
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from sslkd import allocator
from sslkd.errors import UserError

type Settings = dict[str, str]

_INTERRUPTED = 130


def _train(args: argparse.Namespace, settings: Settings) -> None:
    """Train an ensemble. The same line again resumes it."""
    from sslkd.config import get_config

    config = get_config(args.config, settings)
    from sslkd.training.mesh import initialize_distributed
    from sslkd.training.run import train

    if args.distributed or {args.coordinator, args.processes, args.process_id} != {None}:
        initialize_distributed(args.coordinator, args.processes, args.process_id)
    train(config, args.workdir)


def _evaluate(args: argparse.Namespace, settings: Settings) -> None:
    """Score a run on its test set, or on other labeled images."""
    from sslkd.evaluation.evaluate import evaluate
    from sslkd.evaluation.formatting import make_console, score_tables

    scores = evaluate(args.workdir, args.data, settings)
    make_console().print(*scores["notes"], score_tables(args.data or "Test", scores), sep="\n")


def _predict(args: argparse.Namespace) -> None:
    """Write the class probabilities of images to a CSV file."""
    from sslkd.data.images import require_images
    from sslkd.evaluation.predictions import check_output_path, write_predictions
    from sslkd.evaluation.trained_ensemble import load

    check_output_path(args.out)
    run, images = load(args.workdir, fast=args.fast), require_images(args.images)
    batches = run.iterate_logits(list(images.values()), args.member)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_predictions(
        args.out, images, batches, run.task, details=args.details, columns=args.columns
    )
    print(f"Wrote {args.out}. Images: {len(images):,}.")


def _export(args: argparse.Namespace) -> None:
    """Write one member as a folder for timm, or for JAX alone."""
    from sslkd.evaluation.export import export

    member = export(args.workdir, args.out, args.format, args.member)
    print(f"Wrote member {member} to {args.out}. Its README.md shows how to use it.")


def _report(args: argparse.Namespace) -> None:
    """Write the HTML report of a finished run again."""
    from sslkd.evaluation.report import report

    print(f"Wrote {report(args.workdir)}")


def _prepare(args: argparse.Namespace) -> None:
    """Download an ISIC data set, or take one from disk, and store it for training."""
    from sslkd.data.prepare import prepare

    print(f"Ready. Train with --config.data.path={prepare(args.name, args.out, args.source)}")


def _sweep(args: argparse.Namespace, settings: Settings) -> None:
    """Train a grid of settings over seeds, and tabulate it. The same line again resumes it."""
    from sslkd.config import parse_value
    from sslkd.configs.sweeps.grid import Sweep, grid
    from sslkd.experiments.sweep import get_sweep, sweep

    values = {key: text.split(",") for key, _, text in (x.partition("=") for x in args.grid)}
    plan = Sweep(args.config, grid(values)) if values else get_sweep(args.config)
    if args.seeds:
        plan = dataclasses.replace(plan, seeds=[parse_value("--seeds", x, int) for x in args.seeds])
    index, count = (parse_value("--shard", x, int) for x in args.shard.partition("/")[::2])
    shard = None if args.tables_only else (index, count)
    sweep(plan, args.workdir, settings, name=Path(args.config).stem, shard=shard, test=args.test)


def _bench(args: argparse.Namespace, settings: Settings) -> None:
    """Time training and prediction over ensemble sizes, on random images."""
    from sslkd.config import get_config, parse_value
    from sslkd.experiments.bench import bench

    sizes = [parse_value("--ensemble_sizes", size, int) for size in args.ensemble_sizes]
    options = {"samples": args.samples, "seconds": args.seconds, "out": args.out}
    options |= {"profile": args.profile}
    bench(get_config(args.config, settings), sizes, args.executions, args.tasks, **options)


def _list(args: argparse.Namespace) -> None:
    """Name the configs, models, methods and sweeps."""
    import ast

    from sslkd.config import list_builtin_configs
    from sslkd.configs.sweeps import SWEEPS
    from sslkd.methods import METHODS
    from sslkd.models import MODELS

    configs = {
        n: ast.get_docstring(ast.parse(p.read_bytes())) for n, p in list_builtin_configs().items()
    }
    methods = {name: method.__doc__ for name, method in METHODS.items()}
    for title, entries in (
        ("Configs", configs),
        ("Models", dict.fromkeys(MODELS)),
        ("Methods", methods),
        ("Sweeps", {name: sweep.about for name, sweep in SWEEPS.items()}),
    ):
        print(title)
        for name, doc in entries.items():
            print(f"  {name:28}{(doc or ' ').splitlines()[0]}".rstrip())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sslkd", description="Semi-supervised image classification with stacked ensembles."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable, *, settings: bool = False, **required: str) -> Callable:
        sub = commands.add_parser(
            run.__name__.strip("_"),
            help=run.__doc__,
            description=run.__doc__,
            epilog="Set any config key with --config.KEY=VALUE." if settings else None,
            allow_abbrev=False,
        )
        sub.set_defaults(run=run, takes_settings=settings)
        for name, meaning in required.items():
            sub.add_argument(f"--{name}", required=True, help=meaning)
        return sub.add_argument

    words = {"type": lambda text: text.split(","), "metavar": "A,B"}
    config, run = "a name from `sslkd list`, or a Python file", "the folder of the run"
    add = command(_train, settings=True, config=config, workdir=run)
    add("--distributed", action="store_true", help="join the other hosts of a Slurm or TPU job")
    add("--coordinator", metavar="HOST:PORT", help="join other hosts through process 0, here")
    add("--processes", type=int, help="with --coordinator: how many processes there are")
    add("--process_id", type=int, help="with --coordinator: which one this is, from 0")
    add = command(_evaluate, settings=True, workdir=run)
    add("--data", help="labeled images, in any form that data.path takes")
    add = command(_predict, workdir=run, images="an image, or a folder of images")
    add("--out", type=Path, required=True, help="the CSV file to write")
    add("--member", type=int, help="use this member alone, counted from 0")
    add("--details", action="store_true", help="add the label, confidence and disagreement")
    add("--fast", action="store_true", help="use bfloat16 where training does, and not float32")
    add("--columns", default=[], help="the classes as a scorer spells and orders them", **words)
    add = command(_export, workdir=run, out="a new folder, or an earlier export")
    add("--format", choices=["timm", "stablehlo"], default="timm")
    add("--member", type=int, help="counted from 0 (the best on validation)")
    command(_report, workdir=run)
    add = command(_prepare, out="a new folder")
    add("name", choices=["isic2018", "isic2019"])
    add("--source", help="a folder that already holds the official files")
    add = command(_sweep, settings=True, config=f"a sweep: {config}", workdir="the sweep's folder")
    add("--grid", action="append", default=[], metavar="KEY=A,B", help="sweep a plain --config")
    add("--seeds", help="in place of the sweep's own, or 0,1,2", **words)
    add("--shard", default="0/1", metavar="I/N", help="train the I-th of N shares, from 0")
    add("--tables_only", action="store_true", help="train nothing")
    add("--test", action="store_true", help="tabulate the test set, for a final table")
    add = command(_bench, settings=True, config=config)
    add("--ensemble_sizes", default="1,3,5", help="the values of K (%(default)s)", **words)
    add("--executions", default=[], help="of vmap, loop and scan (as in the config)", **words)
    add("--tasks", default="train,predict", help="what to time (%(default)s)", **words)
    add("--samples", type=int, default=5, help="timings of each row (%(default)s)")
    add("--seconds", type=float, default=3.0, help="the length of one timing (%(default)s)")
    add("--out", type=Path, help="a JSON file to write; a plot goes beside it")
    add("--profile", type=Path, metavar="DIR", help="write a profiler trace of each row there")
    command(_list)
    return parser


def _split_settings(argv: Sequence[str]) -> tuple[list[str], Settings]:
    """Takes out every `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    others, settings, words = [], {}, iter(argv)
    for word in words:
        if word.startswith("--config."):
            key, equals, value = word.removeprefix("--config.").partition("=")
            settings[key] = value if equals else next(words, "--")
            if not equals and settings[key].startswith("--"):
                raise UserError(f"{word} needs a value, as in {word}=VALUE.")
        elif word.startswith("--") and "." in word.partition("=")[0]:
            raise UserError(f"Write {word} as --config.{word[2:]}.")
        else:
            others.append(word)
    return others, settings


def main(argv: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    try:
        others, settings = _split_settings(argv)
        args = _parser().parse_args(others)
        if settings and not args.takes_settings:
            raise UserError(f"This command takes no --config.{next(iter(settings))}.")
        args.run(args, *([settings] if args.takes_settings else []))
    except (UserError, OSError) as error:
        print(f"sslkd: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("sslkd: Interrupted. The same line again resumes a run.", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _interrupt(*_: object) -> None:
    """Ctrl-C, without the complaints of the threads that it cuts off in the middle of a save."""
    logging.disable()
    sys.unraisablehook = lambda _: None
    threading.excepthook = lambda _: None
    raise KeyboardInterrupt


def launch() -> None:
    """The entry point: restarts Python once with the allocator's settings, then calls `main`."""
    if added := allocator.get_allocator_environment():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | added)
    sys.path.append(str(Path.cwd()))  # For a user's own `module:Class`.
    signal.signal(signal.SIGINT, _interrupt)
    status = main(sys.argv[1:])
    if status == _INTERRUPTED:  # Do not wait for the device to finish steps that nobody will save.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)

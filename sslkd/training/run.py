"""A whole run: from a config to a finished run directory."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from sslkd import hardware
from sslkd.data.augment import Images, Views
from sslkd.data.csv_files import read_csv, write_csv
from sslkd.data.dataset import Dataset
from sslkd.errors import UserError
from sslkd.evaluation.evaluator import Evaluator
from sslkd.evaluation.evidence import compute_diagnostics
from sslkd.evaluation.metrics import compute_ensemble_metrics
from sslkd.evaluation.predictions import write_predictions
from sslkd.evaluation.report import write_report
from sslkd.files import lock_directory
from sslkd.methods.pool import GIVEN
from sslkd.runs.checkpoints import Checkpoints
from sslkd.runs.metrics_writer import open_log
from sslkd.runs.run_directory import RunDirectory
from sslkd.training.console import ProgressReporter
from sslkd.training.loop import TrainingLoop
from sslkd.training.mesh import broadcast_from_primary, is_primary_process
from sslkd.training.oracle import LabelOracle
from sslkd.training.setup import build_run, resolve_config
from sslkd.training.state import MemberSpec
from sslkd.training.timer import Timer
from sslkd.training.trainer import Trainer


def train(
    config: ConfigDict, workdir: str | Path, *, quiet: bool = False, show_test: bool = True
) -> dict[str, Any]:
    """Trains the ensemble that `config` describes, or resumes it, and returns its results.json.

    Args:
        config: From `sslkd.get_config`. It is not changed.
        workdir: A new or empty directory, or one that holds this same run.
        quiet: Whether to print nothing.
        show_test: Whether the closing table is of the test set, and not of validation.

    Raises:
        UserError: If a setting, the data or the directory is not right, before anything is
            written; if a loss is not finite; or if the run waits for labels in queries.csv.
    """
    timer, directory = Timer(), RunDirectory.from_path(workdir)
    directory.check_compatible(
        {"config": resolve_config(config, directory.read_auto_settings())[0].to_dict()}
    )
    if is_primary_process() and (directory / "config.json").exists() and not directory.finished:
        with lock_directory(directory.path):  # Refuse now, and not after compiling.
            pass
    hardware.cache_compilations()
    setup = build_run(config, directory.read_auto_settings())
    config, dataset, manifest = setup.config, setup.dataset, setup.manifest
    reporter = ProgressReporter(
        config, setup.method, quiet=quiet or not is_primary_process(), show_test=show_test
    )
    reporter.report_dataset(dataset)
    directory.check_compatible(manifest)
    if broadcast_from_primary(directory.finished):
        reporter.print_message(f"{directory.path} holds this run, finished.")
        if [row["label"] for row in read_csv(directory / "images.csv")] != dataset.labels.tolist():
            stale = "Hidden labels have changed since these scores. `evaluate` gives new ones."
            warnings.warn(stale, stacklevel=2)
        reporter.report_results(results := directory.read_json("results.json"))
        return results

    views = Views(size=config.data.image_size, **manifest["normalization"], **config.augment)
    images = Images(dataset.store.pixels, dataset.store.sizes)
    variables = setup.pretrained.variables if setup.pretrained else None
    backend, evaluator = hardware.resolve_backend(config.model.backend), Evaluator(dataset)
    member = MemberSpec(setup.model, setup.method, views, dataset.task, backend)
    trainer = Trainer(config, member, images, evaluator.create_pool(), variables)
    budget = config.train.label_budget
    oracle = LabelOracle(dataset, evaluator.train_indices, budget, directory / "queries.csv")
    with contextlib.ExitStack() as stack:
        stack.enter_context(reporter.bar)
        with timer("compilation"):
            needed = trainer.compile()
        reporter.report_setup(trainer.execution, manifest["devices"][: trainer.mesh.size], needed)
        if is_primary_process():
            stack.enter_context(directory.acquire(manifest))
            _write_images(directory, dataset)
        broadcast_from_primary(True)  # The others wait until the directory is this run's.
        checkpoints = stack.enter_context(Checkpoints.open(directory / "checkpoints"))
        loop = TrainingLoop(
            config, setup.method, trainer, evaluator, oracle, checkpoints, reporter, timer
        )
        loop.resume()
        log = open_log(directory.path, loop.history.epochs)
        try:
            loop.run(stack.enter_context(log) if is_primary_process() else lambda line: None)
        except FloatingPointError as error:
            kept = [f"The state after step {step} is kept." for step in checkpoints.steps()[-1:]]
            advice = "Try a lower train.learning_rate, in a new workdir."
            raise UserError(" ".join([str(error), *kept, advice])) from error
        results = _finish(directory, dataset, loop)
    reporter.report_results(results)
    reporter.print_message(
        f"Finished in {results['seconds']:,.0f} s. See {directory / 'report.html'}"
    )
    return results


def _write_images(directory: RunDirectory, dataset: Dataset) -> None:
    write_csv(
        directory / "splits.csv", ["image", "split"], zip(dataset.ids, dataset.splits, strict=True)
    )
    columns = zip(dataset.ids, dataset.labels, dataset.groups, dataset.store.digests, strict=True)
    write_csv(directory / "images.csv", ["image", "label", "group", "digest"], columns)


def _finish(directory: RunDirectory, dataset: Dataset, loop: TrainingLoop) -> dict[str, Any]:
    """Reads the test set, once, and writes what a finished run leaves."""
    task, rows, pool = dataset.task, np.flatnonzero(dataset.splits == "test"), loop.pool
    batches = [loop.forward(rows, kind="exact")] if len(rows) else []
    evidence = compute_diagnostics(
        dataset,
        lambda asked: batches[0] if np.array_equal(asked, rows) else loop.forward(asked),
        pool,
        loop.evaluator.train_indices,
    )
    variables = jax.jit(
        loop.trainer.member.get_inference_variables, out_shardings=loop.trainer.replicated
    )(loop.state)
    if is_primary_process():
        directory.write_arrays("model.safetensors", variables)
        directory.write_json("evidence.json", evidence)
        write_predictions(directory / "predictions.csv", dataset.ids[rows], batches, task)
        pseudo_labeled = np.nonzero(pool.round > GIVEN)
        pseudo_labels = zip(
            dataset.ids[loop.evaluator.train_indices[pseudo_labeled[0]]],
            task.outcome_names[*pseudo_labeled[1:], pool.targets[pseudo_labeled].argmax(-1)],
            pool.confidence[pseudo_labeled],
            pool.round[pseudo_labeled],
            strict=True,
        )
        write_csv(
            directory / "pseudo_labels.csv",
            ["image", "label", "confidence", "round"],
            pseudo_labels,
        )
    timing = loop.timer.get_durations()
    results = {
        "test": compute_ensemble_metrics(dataset.labels[rows], batches[0], task)
        if batches
        else None,
        "validation": loop.history.rounds[-1]["validation"],
        "given": loop.evaluator.compute_pool_statistics(loop.evaluator.create_pool())["pool"],
        "labels_bought": loop.evaluator.compute_pool_statistics(pool)["labels_bought"],
        "unlabeled_in_steps": int(np.sum(~pool.has_ground_truth)) if loop.method.streams else 0,
        "rounds": loop.history.rounds,
        "overlap": dataset.overlap,
        "seconds": timing.pop("total"),
        "seconds_by_activity": timing,
    }
    if is_primary_process():
        write_report(directory, results)
        directory.write_json("results.json", results)
    return results

"""What a run shows while it trains."""

import collections
import datetime
import math
import time
from typing import Any

from ml_collections import ConfigDict
from rich import progress

from sslkd.data.dataset import Dataset
from sslkd.data.tasks import make_task
from sslkd.evaluation.formatting import (
    describe_training_data,
    make_console,
    percent,
    score_tables,
    table,
)
from sslkd.evaluation.metrics import METRIC_LABELS, PAPER_METRIC_LABELS
from sslkd.methods.base import Method

_SPLITS = ("labeled", "unlabeled", "validation", "test")


class ProgressReporter:
    """A progress bar on a terminal and plain lines in a log, with a summary of each round."""

    def __init__(self, config: ConfigDict, method: Method, *, quiet: bool, show_test: bool) -> None:
        self._shown = ("test", "validation") if show_test else ("validation",)
        self._config, self._console = config, make_console(quiet=quiet)
        self._method, self._headline = method, make_task(config.data).primary_metric
        self.bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}"),
            progress.BarColumn(None),
            progress.TextColumn("{task.fields[pace]}"),
            console=self._console,
            refresh_per_second=2,
            transient=True,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self.bar.add_task("Compiling", total=None, pace="")
        self._pace, self._seconds = "", 0.0
        self._steps_done = self._steps_left = 0

    def print_message(self, text: str) -> None:
        """Prints one line."""
        self._console.print(text)

    def report_dataset(self, dataset: Dataset) -> None:
        """Says what was understood of the data."""
        pairs = collections.Counter(zip(dataset.labels, dataset.splits, strict=True))
        counts: collections.Counter[tuple[str, str]] = collections.Counter()
        for (label, split), count in pairs.items():
            counts.update({(name, split): count for name in dataset.task.parse(label) or [label]})
        rows = [
            [name or "(no label)", *(f"{counts[name, split]:,}" for split in _SPLITS)]
            for name in sorted({name for name, _ in counts})
        ]
        rows.append(["all", *(f"{(dataset.splits == split).sum():,}" for split in _SPLITS)])
        for note in dataset.notes:
            self.print_message(note)
        self._console.print(table("", ["class", *_SPLITS], rows))
        for split, count in dataset.overlap.items():
            if count:
                self.print_message(
                    f"{count:,} {split} images share a group or their pixels with training."
                )

    def report_setup(self, execution: str, devices: list[str], needed: int) -> None:
        """Says what is about to be trained, and where."""
        model, train = self._config.model, self._config.train
        trunk = f", sharing {model.frozen_blocks} frozen blocks" if model.frozen_blocks else ""
        self.print_message(
            f"Training {self._config.ensemble.size} x {model.name} from "
            f"{model.weights or 'random weights'}{trunk}, at {self._config.data.image_size} px: "
            f"{train.rounds} x {train.epochs} epochs at a rate of {train.learning_rate:g}."
        )
        if train.pseudo_labels_per_class and train.rounds > 1:
            self.print_message(
                f"An epoch draws at most {train.pseudo_labels_per_class} pseudo-labels a class."
            )
        memory = f"{math.ceil(needed / 1e8) / 10} GB"
        self.print_message(
            f"Running as {execution} on {len(devices)} x {devices[0]}; a step takes {memory}."
        )

    def report_resume(self, line: dict[str, Any]) -> None:
        """Says where the run was taken up."""
        self.print_message(f"Resuming after round {line['round']}, epoch {line['epoch']}.")

    def start_epoch(self, round: int, epoch: int, steps: int) -> None:
        """Moves the bar to an epoch of `steps` steps."""
        train = self._config.train
        self._tick = time.monotonic()
        # Later rounds are taken to be as long as this one; a growing pool will make them longer.
        self._steps_left = steps * ((train.rounds - round + 1) * train.epochs - epoch + 1)
        self.bar.update(
            self._task,
            description=self._place(round, epoch),
            total=steps * train.epochs,
            completed=steps * (epoch - 1),
        )

    def advance(self, steps: int) -> None:
        """Counts finished steps, and updates the speed and the time left."""
        self._steps_done, self._steps_left = self._steps_done + steps, self._steps_left - steps
        now = time.monotonic()
        self._seconds, self._tick = self._seconds + now - self._tick, now
        per_step = self._seconds / self._steps_done
        speed = self._config.ensemble.size * self._config.train.batch_size / per_step
        left = datetime.timedelta(seconds=int(self._steps_left * per_step))
        self._pace = f"{speed:,.0f} member-images/s, {left} left"
        self.bar.update(self._task, advance=steps, pace=self._pace)

    def predicting(self, count: int) -> None:
        """Says that some images are being predicted."""
        self.bar.update(self._task, description=f"Predicting {count:,} images")

    def report_epoch(self, line: dict[str, Any]) -> None:
        """Without a terminal, prints a line in place of the bar."""
        if self.bar.disable:
            score = line.get(f"validation_{self._headline}")
            validation = (
                ""
                if score is None
                else f"validation {METRIC_LABELS[self._headline]} {percent(score)}, "
            )
            place = self._place(line["round"], line["epoch"])
            self.print_message(f"{place}: loss {line['loss']:.3f}, {validation}{self._pace}")

    def report_round(self, summary: dict[str, Any]) -> None:
        """Prints a finished round's validation scores and the pool that it leaves."""
        others = ", beside unlabeled ones" if self._method.streams and summary["unlabeled"] else ""
        self.print_message(
            f"Round {summary['round']} trained on {summary['trained_on']:,} images{others}."
        )
        if summary["labels_bought"]:
            self.print_message(f"  Labels bought so far: {summary['labels_bought']:,}")
        if validation := summary["validation"]:
            scores = (
                f"{x} {percent(validation['ensemble'][key])}"
                for key, x in PAPER_METRIC_LABELS.items()
            )
            self.print_message("  Validation: " + ", ".join(scores))
        if self._method.streams and not summary["pseudo_labels"]:
            return
        accuracy = summary["pseudo_label_accuracy"]
        right = "" if accuracy is None else f" ({percent(accuracy)}% of all so far are right)"
        if summary["unlabeled"] or summary["added"]:
            self.print_message(f"  Pseudo-labels added: {summary['added']:,}{right}")
            if summary["round"] == self._config.train.rounds and summary["added"]:
                self.print_message("  This was the last round, so nothing trains on them.")
        self.print_message(
            "  Pool: " + ", ".join(f"{name}: {n:,}" for name, n in summary["pool"].items())
        )

    def report_results(self, results: dict[str, Any]) -> None:
        """Prints the final scores, and what the later rounds gained over the first."""
        for split in self._shown:
            if results[split]:
                self._console.print("", score_tables(split.capitalize(), results[split]))
                break
        first, last = results["rounds"][0], results["rounds"][-1]
        if last["trained_on"] > first["trained_on"] and first["validation"]:
            before, after = (
                x["validation"]["ensemble"][self._headline] or 0 for x in (first, last)
            )
            self.print_message(
                f"Validation {METRIC_LABELS[self._headline]}: {percent(before)} in round 1; "
                f"{percent(after)} in round {last['round']}, "
                f"from {describe_training_data(results)} "
                f"({100 * (after - before):+.2f}, on {first['validation']['images']:,} images)."
            )

    def _place(self, round: int, epoch: int) -> str:
        train = self._config.train
        return f"Round {round}/{train.rounds}, epoch {epoch}/{train.epochs}"

"""Epochs and rounds (Algorithm 1 of the paper), resumable after any epoch."""

import collections
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from sslkd.data.loader import put_on_devices
from sslkd.evaluation.evaluator import Evaluator
from sslkd.evaluation.metrics import METRIC_LABELS
from sslkd.methods.base import Method
from sslkd.methods.pool import any_per_image
from sslkd.rng import RngStream, derive_key
from sslkd.runs.checkpoints import Checkpoints
from sslkd.runs.metrics_writer import EpochMetrics
from sslkd.training.console import ProgressReporter
from sslkd.training.mesh import broadcast_from_primary
from sslkd.training.oracle import LabelOracle
from sslkd.training.pool_predictor import EnsemblePoolPredictor
from sslkd.training.schedule import get_schedule_position, sample_epoch
from sslkd.training.state import TrainState
from sslkd.training.timer import Timer
from sslkd.training.trainer import Trainer


@dataclasses.dataclass
class History:
    """What a checkpoint records beside its arrays: a line for each epoch and for each round."""

    epochs: list[EpochMetrics] = dataclasses.field(default_factory=list)
    rounds: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def step(self) -> int:
        """The number of steps taken so far."""
        return self.epochs[-1]["step"] if self.epochs else 0


@dataclasses.dataclass
class TrainingLoop:
    """One run in progress. Call `resume`, then `run`."""

    config: ConfigDict
    method: Method
    trainer: Trainer
    evaluator: Evaluator
    oracle: LabelOracle
    checkpoints: Checkpoints
    reporter: ProgressReporter
    timer: Timer

    def resume(self) -> None:
        """Takes up the newest checkpoint, or the start."""
        self.pool, self.history = self.trainer.initial_pool, History()
        self.state: Any = None
        like = self._arrays(self.trainer.state_shapes)
        if restored := self.checkpoints.restore(like):
            arrays, record = restored
            self.state = self.trainer.state_shapes._replace(**arrays["state"])
            self.pool = self.pool._replace(**jax.tree.map(np.array, arrays["pool"]))
            self.timer.add(record.pop("seconds"))
            self.history = History(**record)
            self.reporter.report_resume(self.history.epochs[-1])

    def run(self, log: Callable[[EpochMetrics], None]) -> None:
        """Trains to the end, passing each epoch's line to `log`."""
        train, saved_at = self.config.train, time.monotonic()
        for done in range(len(self.history.epochs), train.rounds * train.epochs):
            round, epoch = done // train.epochs + 1, done % train.epochs + 1
            started, ends_round = time.monotonic(), epoch == train.epochs
            self.pool = self.oracle.resolve_queries(self.pool)
            line = self._train_epoch(round, epoch)
            if ends_round or epoch % train.validate_every == 0:
                validation = self.evaluator.evaluate_validation_set(self.forward)
                scores = validation["ensemble"] if validation else {}
                line |= {f"validation_{name}": scores[name] for name in METRIC_LABELS if scores}
            if ends_round:
                self._end_round(round, validation)
            elif self.method.should_update_pseudo_labels(round, epoch):
                self._relabel(round)
            now = time.monotonic()
            self.history.epochs.append(line | {"seconds": now - started})
            # Save now if one more epoch like this one would overrun the interval.
            if broadcast_from_primary(
                ends_round or 2 * now - started - saved_at > train.checkpoint_seconds
            ):
                self._save()
                saved_at = time.monotonic()
            log(self.history.epochs[-1])
            self.reporter.report_epoch(self.history.epochs[-1])
            if ends_round:
                self.reporter.report_round(self.history.rounds[-1])

    def forward(
        self, rows: Int[np.ndarray, " N"], key: Any = None, kind: str = "fast"
    ) -> Float[np.ndarray, "K N C"]:
        """`Trainer.forward` at the present weights."""
        self.reporter.predicting(len(rows))
        with self.timer("forward"):
            return self.trainer.forward(
                self.trainer.member.get_inference_variables(self.state), rows, key, kind
            )

    def _start_span(self, round: int) -> None:
        if self.state is None or (self.method.has_rounds and self.config.train.restart):
            self.state = None  # Frees the old weights first.
            self.state = self.trainer.init(
                derive_key(self.config.seed, RngStream.INITIALIZATION, round)
            )
        else:
            self.state = self.trainer.reset_optimizer(self.state)

    def _train_epoch(self, round: int, epoch: int) -> EpochMetrics:
        span = get_schedule_position(self.config.train, self.method, round, epoch)
        if span.epoch == 0:
            self._start_span(round)
        rows = self.evaluator.train_indices
        lessons = sample_epoch(self.config, self.method, self.pool, rows, round, epoch)
        key, first = derive_key(self.config.seed, RngStream.STEP, round), self.history.step
        steps = len(lessons.rows)
        self.reporter.start_epoch(round, epoch, steps)
        with self.timer("steps"):
            self.state, means = self.trainer.train(
                self.state, lessons, key, first, self.reporter.advance, span.stage
            )
        if len(broken := np.argwhere(~np.isfinite(means.loss))):
            step, member = broken[0]
            raise FloatingPointError(
                f"The loss of member {member} is not finite at step {first + step + 1} "
                f"(round {round}, epoch {epoch})."
            )
        unused = () if self.method.streams else ("unlabeled_loss", "accepted")
        return {
            "round": round,
            "epoch": epoch,
            "step": first + steps,
            "learning_rate": float(lessons.learning_rate[-1]),
            "pool_size": int(self.pool.has_target.sum()),
        } | {name: float(x.mean()) for name, x in means._asdict().items() if name not in unused}

    def _end_round(self, round: int, validation: dict[str, Any] | None) -> None:
        trained_on = int(self.pool.has_target.sum())
        self._relabel(round)
        added = int(any_per_image(self.pool.round == round).sum())
        self.history.rounds.append(
            {"round": round, "trained_on": trained_on, "added": added, "validation": validation}
            | self.evaluator.compute_pool_statistics(self.pool)
        )

    def _relabel(self, round: int) -> None:
        scan = EnsemblePoolPredictor(
            task=self.trainer.member.task,
            budget=self.oracle.get_round_budget(self.pool, self.config.train.rounds - round),
            forward=self.forward,
            train_indices=self.evaluator.train_indices,
            key=derive_key(self.config.seed, RngStream.WEAK_VIEW, round),
        )
        self.pool = self.method.relabel(self.pool, scan, round)

    def _arrays(self, state: TrainState) -> dict[str, dict[str, Any]]:
        """What a checkpoint holds. The parts that only some methods fill are left out if empty."""
        parts = {"state": state, "pool": put_on_devices(self.pool, self.trainer.replicated)}
        optional = "others", "memory", "columns"
        return {
            name: collections.OrderedDict(  # JAX would sort a dict, and with it the checksums.
                (key, x) for key, x in part._asdict().items() if key not in optional or x
            )
            for name, part in parts.items()
        }

    def _save(self) -> None:
        record = dataclasses.asdict(self.history) | {"seconds": self.timer.get_durations()}
        with self.timer("checkpoints"):
            self.checkpoints.save(self.history.step, self._arrays(self.state), record)

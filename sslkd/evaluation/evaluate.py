"""Scores a finished run on its own test set, or on other labeled images."""

import collections
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sslkd.config import apply_overrides, validate_config
from sslkd.data.augment import Images
from sslkd.data.csv_files import read_csv
from sslkd.data.dataset import Dataset, load_dataset, load_labeled
from sslkd.errors import UserError, format_list
from sslkd.evaluation.metrics import compute_ensemble_metrics
from sslkd.evaluation.trained_ensemble import TrainedEnsemble, load

# The one kind of id that names the same picture in every data set, however it was resized.
_ISIC_ID = re.compile(r"ISIC_\d{7}")
_READING = [
    f"data.{key}"
    for key in ("path", "images", "id_column", "label_column", "group_column", "ignore_missing")
]


def evaluate(
    workdir: str | Path, data: str | Path | None = None, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Predicts and scores the run's test set, or every labeled image in `data`.

    Classes are matched by name, whatever the letter case. Images that the run trained on are left
    out, and so are those of a class that it does not know.

    Args:
        workdir: A finished run.
        data: Anything that `data.path` takes.
        settings: Other keys that say how to read the images, such as `{"data.images": ...}`.

    Returns:
        What results.json holds under `test`, and `notes`: sentences on what was left out.
    """
    run, settings = load(workdir), settings or {}
    if strange := sorted(set(settings) - set(_READING)):
        raise UserError(
            f"evaluate cannot set {format_list(strange)}, only {format_list(_READING)}."
        )
    notes: list[str] = []
    if data is None:
        own = {"data.splits": run.folder / "splits.csv", **settings}
        dataset = load_dataset(apply_overrides(run.config, own).data)
        rows, names = np.flatnonzero(dataset.splits == "test"), dataset.labels
    else:
        dataset = _load_other(run, {"data.path": data, **settings})
        rows, names, notes = _exclude_training_images(run, dataset)
    if not (names[rows] != "").any():
        raise UserError(" ".join(["There is no labeled image to score.", *notes]))
    images = Images(dataset.store.pixels, dataset.store.sizes)
    batches = (
        images.take(rows[i : i + run.batch_size]) for i in range(0, len(rows), run.batch_size)
    )
    logits = np.concatenate(list(run.compute_logits(batches, len(rows))), axis=1)
    return {**(compute_ensemble_metrics(names[rows], logits, run.task) or {}), "notes": notes}


def _load_other(run: TrainedEnsemble, settings: Mapping[str, Any]) -> Dataset:
    """Other images, cut as the run's were. The run's label column counts if they have it."""
    own = run.config.data
    config = validate_config(
        {"data": {key: own[key] for key in ("image_size", "crop_fraction", "multi_label")}}
    )
    if own.label_column:
        with contextlib.suppress(UserError):
            column = {"data.label_column": own.label_column}
            return load_labeled(apply_overrides(config, {**column, **settings}).data)
    return load_labeled(apply_overrides(config, settings).data)


def _exclude_training_images(
    run: TrainedEnsemble, dataset: Dataset
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The rows that may be scored, every label as the run spells it, and notes on the others."""
    splits, images = (read_csv(run.folder / name) for name in ("splits.csv", "images.csv"))
    known: dict[str, set[str]] = collections.defaultdict(set)
    for row, image in zip(splits, images, strict=True):
        known[row["split"]] |= {image["digest"], *_ISIC_ID.findall(image["image"])}
    marks = [
        {x, *_ISIC_ID.findall(y)} for x, y in zip(dataset.store.digests, dataset.ids, strict=True)
    ]
    trained, validated_on = (
        np.array([not seen.isdisjoint(mark) for mark in marks])
        for seen in (known["labeled"] | known["unlabeled"], known["validation"])
    )
    spellings = {label: run.task.canonicalize_label(label) for label in set(dataset.labels)}
    names = np.array([spellings[label] for label in dataset.labels], object)
    notes = [*dataset.notes, f"Left out {trained.sum():,} images that the run trained on."]
    if (strange := ~trained & (names == "")).any():
        unknown = run.task.add_classes(dataset.labels[strange]).classes
        notes.append(
            f"Left out {strange.sum():,} images of classes that the run does not know: "
            f"{format_list(x for x in unknown if not run.task.canonicalize_label(x))}. "
            f"It knows {format_list(run.classes)}."
        )
    if count := np.sum(validated_on & ~trained & ~strange):
        notes.append(f"Of the scored images, {count:,} were the run's validation images.")
    return np.flatnonzero(~trained & ~strange), names, notes

"""The way in: from the `data` settings to labeled, split and decoded images."""

import collections
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Shaped
from ml_collections import ConfigDict

from sslkd.data.images import ResizeSpec
from sslkd.data.name_matching import canonicalize_name, tidy
from sslkd.data.records import by_id
from sslkd.data.sources import read_records
from sslkd.data.splits import HELD_OUT, count_overlap, draw_held_out, draw_labeled, read_splits
from sslkd.data.store import ImageStore, open_store
from sslkd.data.tasks import SingleLabelTask, make_task
from sslkd.errors import UserError, format_list

type Texts = Shaped[np.ndarray, " N"]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Images in the order of their ids, with everything known about them.

    Attributes:
        ids: The name of each image.
        labels: Its true class or findings, even where training may not see it. Empty for none.
        groups: Its lesion or patient. Empty for none.
        splits: "labeled", "unlabeled", "validation" or "test".
        store: Its pixels.
        task: With the sorted classes of the "labeled" images: no hidden label shapes the model.
        overlap: For validation and test, how many images share a group or their pixels with a
            training image.
        notes: Sentences that tell the user what was understood.
    """

    ids: Texts
    labels: Texts
    groups: Texts
    splits: Texts
    store: ImageStore
    task: SingleLabelTask
    overlap: dict[str, int]
    notes: tuple[str, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each of the model's logits."""
        return self.task.classes


def load_dataset(data: ConfigDict) -> Dataset:
    """Reads, decodes and splits the images that `data`, a section of a validated config, names."""
    records = read_records(data)
    rows, notes = records.rows, list(records.notes)
    absent: list[str] = []
    if data.splits:
        path = Path(data.splits).expanduser()
        rows, absent = read_splits(path, rows)
        notes.append(f"Splits follow {path.name}.")
        if unlisted := len(records.rows) - len(rows):
            notes.append(f"Images not used because {path.name} does not list them: {unlisted:,}.")
    elif records.leak:
        raise UserError(records.leak)
    rows, missing_notes = _present(rows, absent, data)
    notes += missing_notes
    task = make_task(data)
    rows["stratum"] = _strata(rows["label"], task)
    _check_labels(rows)

    store = _decode(rows, data, purpose="train")
    rows["digest"] = pd.Series(store.digests, dtype=object)
    if not data.splits:
        rows["split"], drawn = _complete_splits(rows, data)
        notes += drawn
    if data.train_on_validation:
        rows["split"] = rows["split"].replace("validation", "train")
    rows["split"] = draw_labeled(rows, data.labeled_fraction, data.seed)
    return _dataset(rows, store, task, rows["split"] == "labeled", notes)


def load_labeled(data: ConfigDict) -> Dataset:
    """Every image in `data.path` that has a label, as one test set. `data.splits` is not read."""
    records = read_records(data)
    labeled = records.rows[records.rows["label"] != ""]
    if labeled.empty:
        raise UserError(f"No image in {data.path} has a label.")
    rows, notes = _present(labeled, [], data)
    if unlabeled := len(records.rows) - len(labeled):
        notes.append(f"Images not used because they have no label: {unlabeled:,}.")
    store = _decode(rows, data, purpose="test")
    rows = rows.assign(split="test", digest=store.digests)
    return _dataset(rows, store, make_task(data), rows["split"] == "test", [*records.notes, *notes])


def _present(
    rows: pd.DataFrame, absent: list[str], data: ConfigDict
) -> tuple[pd.DataFrame, list[str]]:
    """The rows whose image exists, sorted by id, and a note on the others."""
    found = rows["source"].notna()
    missing = sorted([*absent, *rows["id"][~found]])
    if missing and not (data.ignore_missing and found.any()):
        raise UserError(
            f"Cannot find {len(missing):,} of the listed images in {data.images or data.path}: "
            f"{format_list(missing)}. Set data.images to their folder, or "
            "data.ignore_missing=True to "
            "go on with the others."
        )
    note = (
        f"Images not used because they are missing: {len(missing):,} ({format_list(missing, 3)})."
    )
    return by_id(rows[found]).reset_index(drop=True), [note] if missing else []


def _strata(labels: pd.Series, task: SingleLabelTask) -> pd.Series:
    """The class by which each image is split and drawn: its only one, or its rarest finding."""
    counts = collections.Counter[str]()
    for name, count in _named(labels, task).items():
        counts[canonicalize_name(name)] += count

    def rarest(label: str) -> str:
        names = map(canonicalize_name, task.parse(label))
        return min(names, key=lambda name: (counts[name], name), default=label and task.label([]))

    return labels.map({label: rarest(label) for label in labels.unique()}).astype(object)


def _check_labels(rows: pd.DataFrame) -> None:
    if len(blank := rows["id"][(rows["split"] == "labeled") & (rows["label"] == "")]):
        raise UserError(
            f"These images are in the split 'labeled' with no label: {format_list(blank)}."
        )
    classes = set(rows["stratum"][rows["split"].isin(["train", "labeled"])]) - {""}
    if len(classes) < 2:
        raise UserError(
            "Training needs labeled images of at least two classes, but found "
            f"{format_list(map(repr, classes)) or 'none'}. Give class folders or a label table."
        )


def _complete_splits(rows: pd.DataFrame, data: ConfigDict) -> tuple[pd.Series, list[str]]:
    """The splits of `rows`, with any that the source does not give drawn from its training set."""
    given = set(rows["split"].unique())
    fractions = {split: data[f"{split}_fraction"] for split in HELD_OUT if split not in given}
    fractions = {split: share for split, share in fractions.items() if share}
    if not fractions:
        return rows["split"], []
    drawn = draw_held_out(rows[~rows["split"].isin(HELD_OUT)], fractions, data.seed)
    shares = " and ".join(f"{100 * share:g}% for {split}" for split, share in fractions.items())
    units = "groups and identical images" if (rows["group"] != "").any() else "identical images"
    notes = [f"Drew about {shares} from each class, keeping {units} together."]
    if (rows["group"] == "").all() and data.path != "sklearn:digits":
        notes.append(
            "No patient or lesion is named. If images share one, scores will be too high: "
            "give a table with data.group_column, or data.splits."
        )
    for split in sorted(fractions.keys() - set(drawn.unique())):
        notes.append(f"The {split} set is empty: there are too few images, or too few groups.")
    return drawn.reindex(rows.index).fillna(rows["split"]), notes


def _decode(rows: pd.DataFrame, data: ConfigDict, purpose: str) -> ImageStore:
    pool_indices = [
        Path(place).resolve() for place in (data.path, data.images, data.splits) if place
    ]
    geometry = ResizeSpec(data.image_size, data.crop_fraction)
    origin = f"{purpose} {pool_indices}"
    return open_store(rows["source"].tolist(), rows["id"].tolist(), geometry, origin=origin)


def _dataset(
    rows: pd.DataFrame,
    store: ImageStore,
    task: SingleLabelTask,
    visible: pd.Series,
    notes: list[str],
) -> Dataset:
    shown = _spellings(_named(rows["label"][visible], task))
    spellings = _spellings(_named(rows["label"], task)) | shown
    every, classes = type(task)(tuple(spellings.values())), sorted(shown.values())
    labels = rows["label"].map(
        {label: every.canonicalize_label(label) for label in rows["label"].unique()}
    )
    if hidden := sorted(set(every.classes) - set(classes)):
        notes = [*notes, f"No labeled training image, so never predicted: {format_list(hidden)}."]
    ids, groups, splits = (rows[name].to_numpy(object) for name in ("id", "group", "split"))
    return Dataset(
        ids=ids,
        labels=labels.to_numpy(object),
        groups=groups,
        splits=splits,
        store=store,
        task=type(task)(tuple(classes)),
        overlap=count_overlap(rows),
        notes=tuple(notes),
    )


def _named(labels: pd.Series, task: SingleLabelTask) -> collections.Counter[str]:
    """How often the labels name each spelling of a class."""
    counts = collections.Counter[str]()
    for label, count in labels.value_counts().items():
        counts.update(dict.fromkeys(map(tidy, task.parse(str(label))), count))
    return counts


def _spellings(counts: collections.Counter[str]) -> dict[str, str]:
    """The commonest spelling of each class, by its key. A tie goes to the plainest."""
    names = sorted(counts, key=lambda name: (counts[name], name.isascii(), -len(name), name))
    return {canonicalize_name(name): name for name in names}

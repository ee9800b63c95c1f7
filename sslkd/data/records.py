"""What every kind of source is read into, before anything is split or decoded."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy import sparse
from scipy.sparse import csgraph

from sslkd.data.name_matching import canonicalize_name
from sslkd.errors import UserError, format_list

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["labeled", "labelled"], "labeled"),
    **dict.fromkeys(["unlabeled", "unlabelled"], "unlabeled"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclasses.dataclass(frozen=True)
class Records:
    """A list of images, and what is known about them.

    Attributes:
        rows: One for each image: `id`; `label` and `group`, empty for none; `split`, which is
            "train" unless the source says otherwise; and `source`, None if the image is missing.
        notes: Sentences that tell the user what was understood.
        leak: Why no split may be drawn from these records, if that is so.
    """

    rows: pd.DataFrame
    notes: tuple[str, ...]
    leak: str = ""


def as_rows(**columns: object) -> pd.DataFrame:
    """Rows for `Records`, with the columns that a source does not give filled in."""
    return pd.DataFrame({"label": "", "group": "", "split": "train"} | columns, dtype=object)


def keys(names: pd.Series) -> pd.Series:
    """The `canonicalize_name` of each name."""
    codes, distinct = pd.factorize(names.to_numpy(object))
    return pd.Series(
        np.array(list(map(canonicalize_name, distinct)), object)[codes], names.index, object
    )


def first_alike(names: pd.Series) -> Int[np.ndarray, " N"]:
    """For each row, the position of the first with its name. An empty name is like no other."""
    codes, _ = pd.factorize(names)
    first = np.unique(codes, return_index=True)[1][codes]
    return np.where(names == "", np.arange(len(names)), first)


def linked(columns: Sequence[pd.Series]) -> Int[np.ndarray, " N"]:
    """Numbers the sets of rows that a shared name in any of the `columns` ties together."""
    count, ends = len(columns[0]), np.concatenate([first_alike(names) for names in columns])
    starts = np.tile(np.arange(count), len(columns))
    graph = sparse.coo_array((np.ones(len(ends)), (starts, ends)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def by_id(rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` in the order of their `id`. Python sorts text several times as fast as pandas."""
    ids = rows["id"].tolist()
    return rows.iloc[np.array(sorted(range(len(ids)), key=ids.__getitem__), int)]


def without_repeats(rows: pd.DataFrame, path: Path) -> pd.DataFrame:
    """One row for each `id`. Rows may be repeated in the table at `path`, but must agree."""
    repeated = rows["id"].duplicated(keep=False)
    if not repeated.any():
        return rows
    versions = rows[repeated].apply(lambda column: column if column.name == "id" else keys(column))
    versions = versions.drop_duplicates()["id"]
    if len(conflicts := sorted(set(versions[versions.duplicated()]))):
        raise UserError(f"{path} has conflicting rows for {format_list(conflicts)}.")
    return rows.sort_values(list(rows)).drop_duplicates("id")

"""Which images train, which are held out, and whose labels training may see.

Every draw is a function of the seed and of the images' ids, classes and groups. The column
`stratum` holds the class, which for an image of several findings is the rarest.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from sslkd.data.label_table import read_split_names
from sslkd.data.name_matching import canonicalize_image_id, match
from sslkd.data.records import by_id, first_alike, keys, linked, without_repeats
from sslkd.data.tables import read_table
from sslkd.errors import UserError, format_list

HELD_OUT = ("validation", "test")


def read_splits(path: Path, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The `rows` that the splits file lists, with their splits, and the images it lists in vain."""
    table = read_table(path)
    listed = table.any_per_image(split=read_split_names(table, table.require("split")))
    if listed.empty:
        raise UserError(f"{path} lists no image below its header.")
    pairs = match(listed["id"].tolist(), rows["id"].tolist())
    counts = np.bincount(pairs["name"], minlength=len(listed))
    if len(vague := listed["id"][counts > 1]):
        raise UserError(f"{path}: more than one image is called {format_list(vague)}.")
    known = listed[counts == 1].assign(id=rows["id"].to_numpy()[pairs["path"]])
    known = without_repeats(known.astype(object), path)
    return rows.drop(columns="split").merge(known, on="id"), list(listed["id"][counts == 0])


def draw_held_out(rows: pd.DataFrame, fractions: Mapping[str, float], seed: int) -> pd.Series:
    """Moves whole groups out of training, about `fractions[split]` of each class to each split.

    Args:
        rows: The `id`, `stratum`, `group`, `digest` and present `split` of the training images.
        fractions: The share of each split to draw.
        seed: Decides the order in which groups are taken.

    Returns:
        The new split of each row.
    """
    cluster = pd.Series(linked(_ties(rows)), rows.index)
    known = by_id(rows[(rows["stratum"] != "") & (rows["split"] != "unlabeled")])
    known = pd.DataFrame({"id": known["id"], "rank": _rarity(known["stratum"])})
    # A cluster counts towards its rarest class. It is shuffled by its first id: the least hash of
    # all its ids would send large clusters to the front.
    clusters = known.groupby(cluster).agg(
        stratum=("rank", "min"), size=("rank", "size"), id=("id", "first")
    )
    clusters = _shuffled(clusters, f"split {seed}")

    # Each stratum is laid out on [0, 1], and a cluster goes to the split in which its middle lies.
    sizes = clusters.groupby("stratum")["size"]
    middle = (sizes.cumsum() - clusters["size"] / 2) / sizes.transform("sum")
    part = pd.Series(np.digitize(middle, np.cumsum(list(fractions.values()))), clusters.index)
    stays = len(fractions)
    for _, members in cluster[known.index].groupby(known["rank"]):
        if (part[members] != stays).all():  # Every class keeps something to train on.
            part[middle[members].idxmax()] = stays
    drawn = cluster.map(part.map(dict(enumerate(fractions))))
    return rows["split"].mask(drawn.notna(), drawn)


def draw_labeled(rows: pd.DataFrame, fraction: float, seed: int) -> pd.Series:
    """The splits of `rows`, with "train" divided into "labeled" and "unlabeled".

    Each class keeps `fraction` of its labels, rounded up. A larger fraction only adds images.
    """
    train = rows[(rows["split"] == "train") & (rows["stratum"] != "")]
    if fraction < 1:
        train = _shuffled(by_id(train), f"labeled {seed}")
    by_class = train["id"].groupby(train["stratum"])
    # The factor keeps 0.07 * 100, which is 7.000000000000001, from rounding up to 8.
    chosen = by_class.cumcount() < fraction * by_class.transform("size") * (1 - 1e-12)
    splits = rows["split"].mask(rows["split"] == "train", "unlabeled")
    return splits.mask(rows.index.isin(train.index[chosen]), "labeled")


def count_overlap(rows: pd.DataFrame) -> dict[str, int]:
    """How many images of each held-out split share a group or pixels with a training image."""
    training = ~rows["split"].isin(HELD_OUT).to_numpy()
    seen: Bool[np.ndarray, " N"] = np.zeros(len(rows), bool)
    for codes in map(first_alike, _ties(rows)):
        seen |= np.isin(codes, codes[training])
    return {split: int(seen[rows["split"] == split].sum()) for split in HELD_OUT}


def _ties(rows: pd.DataFrame) -> list[pd.Series]:
    """What keeps images on one side of a split: a shared group, or identical pixels."""
    return [keys(rows["group"]), rows["digest"]]


def _rarity(classes: pd.Series) -> Int[np.ndarray, " N"]:
    """Numbers the classes, the rarest first and equally rare ones by name."""
    counts = classes.value_counts().sort_index().sort_values(kind="stable")
    return counts.index.get_indexer(classes)


def _shuffled(rows: pd.DataFrame, salt: str) -> pd.DataFrame:
    """`rows` by a hash of their `id`, which no other row, process or library version affects."""
    texts = (f"{salt} {canonicalize_image_id(image)}".encode() for image in rows["id"].tolist())
    lots = np.frombuffer(b"".join(hashlib.sha256(text).digest()[:8] for text in texts), "<u8")
    return rows.iloc[np.argsort(lots, kind="stable")]

"""From `data.path` to records, whichever kind of source it names."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Int
from ml_collections import ConfigDict

from sslkd.data.chestxray import find_chestxray_table, with_official_test_set
from sslkd.data.class_directories import read_class_folders
from sslkd.data.images import find_files, list_images
from sslkd.data.isic import find_isic_table, read_isic
from sslkd.data.label_table import has_labels, read_labels
from sslkd.data.name_matching import match
from sslkd.data.prepare import prepared_name, read_prepared
from sslkd.data.records import Records, as_rows
from sslkd.data.releases import RELEASES
from sslkd.data.tables import TABLE_EXTENSIONS, Table, read_table
from sslkd.data.tfds import read_tfds
from sslkd.errors import UserError, format_list


def read_records(data: ConfigDict) -> Records:
    """Lists the images and labels that `data.path` names, without decoding any."""
    if not data.path:
        raise UserError("Set data.path to a folder of images, a label table or tfds:NAME.")
    if data.path == "sklearn:digits":
        return _read_digits()
    if data.path.startswith("tfds:"):
        folder = Path(data.images).expanduser() if data.images else None
        return read_tfds(data.path.removeprefix("tfds:"), folder, data)
    path = Path(data.path).expanduser()
    if not path.exists():
        advice = f" To make it: sslkd prepare {path.name} --out={path}" * (path.name in RELEASES)
        raise UserError(f"data.path: there is no file or folder {path}.{advice}")
    if name := prepared_name(path):
        return read_prepared(path, name, data)
    if table := find_isic_table(path):
        return read_isic(table, data)
    if table := find_chestxray_table(path):
        records = _join(read_table(table, data.id_column), data)
        return records if data.splits else with_official_test_set(records, table)
    return (
        _read_folder(path, data) if path.is_dir() else _join(read_table(path, data.id_column), data)
    )


def _read_digits() -> Records:
    from sklearn.datasets import load_digits  # Slow to import, and only the demo needs it.

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    rows = as_rows(
        id=[f"digit_{number:04d}" for number in range(len(images))],
        label=list(map(str, digits.target)),
        source=pd.Series(list(images), dtype=object),
    )
    return Records(rows, ("The images are scikit-learn's 8x8 handwritten digits.",))


def _read_folder(folder: Path, data: ConfigDict) -> Records:
    """Reads the one label table in `folder`, or else takes its subfolders for classes."""
    tables, problems = [], []
    for name in find_files(folder, 0, keep=lambda name: name.lower().endswith(TABLE_EXTENSIONS)):
        try:
            tables.append(read_table(folder / name, data.id_column))
        except UserError as error:
            problems.append(str(error))
    labeled = [table for table in tables if has_labels(table, data)]
    if len(labeled) > 1:
        paths = format_list(table.path for table in labeled)
        raise UserError(f"{folder} has several label tables. Set data.path to one of {paths}.")
    if labeled:
        return _join(labeled[0], data)
    problems += [
        f"{table.path} has no label column (set data.label_column): {format_list(table.cells, 30)}."
        for table in tables
        if not table.find(["split"])
    ]
    if data.images or data.id_column or data.label_column or data.group_column:
        raise UserError(" ".join([f"Found no label table in {folder}.", *problems]))
    records = read_class_folders(folder)
    if problems and len(set(records.rows["label"]) - {""}) < 2:
        raise UserError(" ".join(problems))
    notes = [f"A table was not used. {problem}" for problem in problems]
    return dataclasses.replace(records, notes=(*records.notes, *notes))


def _join(table: Table, data: ConfigDict) -> Records:
    """Gives each row of `table` its file, and each file without a row an unlabeled one."""
    records = read_labels(table, data)
    folder = Path(data.images).expanduser() if data.images else table.path.parent
    files = list_images(folder)
    ids, names = records.rows["id"].tolist(), list(files.values())
    positions = _locate(ids, names, folder, table.path)
    paths = f"{folder.absolute()}/" + np.array(names, object)
    found = positions >= 0
    sources = np.full(len(ids), None, object)
    sources[found] = paths[positions[found]]
    sources[~found] = [_as_path(ids[row], table.path.parent) for row in np.flatnonzero(~found)]
    rows = records.rows.assign(source=pd.Series(sources, records.rows.index, dtype=object))
    if len(shared := rows[rows["source"].notna() & rows["source"].duplicated(keep=False)]):
        source = shared["source"].iloc[0]
        first, second, *_ = shared["id"][shared["source"] == source]
        raise UserError(f"{table.path}: {first!r} and {second!r} both name {source}.")

    spare = ~np.isin(np.arange(len(names)), positions)
    if not spare.any():
        return Records(rows, records.notes)
    others = as_rows(id=np.array(list(files), object)[spare], source=paths[spare])
    note = f"Images with no row, and so no label: {len(others):,} ({format_list(others['id'], 3)})."
    return Records(pd.concat([rows, others]), (*records.notes, note))


def _locate(ids: list[str], names: list[str], folder: Path, table: Path) -> Int[np.ndarray, " N"]:
    """For each id, the position of its file in `names`, which are paths below `folder`, or -1."""
    pairs = match(ids, names)
    # A path that fits none may start with `folder` itself, or with the folders above it.
    unmatched = np.flatnonzero(~np.isin(np.arange(len(ids)), pairs["name"]))
    if pending := [row for row in unmatched.tolist() if _has_folder(ids[row])]:
        above = folder.resolve().as_posix()
        longer = match([ids[row] for row in pending], [f"{above}/{name}" for name in names])
        pairs = pd.concat([pairs, longer.assign(name=np.array(pending)[longer["name"]])])
    for row in pairs["name"][pairs["name"].duplicated()]:
        choices = format_list(names[position] for position in pairs["path"][pairs["name"] == row])
        raise UserError(
            f"{table}: {ids[row]!r} could be any of {choices}. Give its path in the table, or set "
            "data.images to the right folder."
        )
    positions = np.full(len(ids), -1)
    positions[pairs["name"]] = pairs["path"]
    return positions


def _as_path(image: str, folder: Path) -> str | None:
    """The file of an id that leads out of the folder of images, such as `../scans/1.png`."""
    if _has_folder(image) and (path := folder / image.replace("\\", "/")).is_file():
        return str(path.absolute())
    return None


def _has_folder(image: str) -> bool:
    return "/" in image or "\\" in image

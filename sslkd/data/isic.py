"""ISIC 2018, ISIC 2019 and HAM10000, laid out as their publishers and Kaggle ship them."""

import re
from pathlib import Path

from ml_collections import ConfigDict

from sslkd.data.images import find_files, find_images
from sslkd.data.label_table import read_groups, read_labels
from sslkd.data.name_matching import canonicalize_image_id
from sslkd.data.records import Records
from sslkd.data.tables import Table, read_table
from sslkd.errors import UserError, format_list

_HAM10000 = "HAM10000_metadata"
# The tables that can give the lesion ids for each table of training labels, the best first.
_LESION_TABLES = {
    "ISIC2018_Task3_Training_GroundTruth": ("ISIC2018_Task3_Training_LesionGroupings", _HAM10000),
    "ISIC_2019_Training_GroundTruth": ("ISIC_2019_Training_Metadata",),
    _HAM10000: ("ISIC2018_Task3_Training_LesionGroupings",),
}
_LABEL_TABLE = re.compile(rf"(ISIC2018_Task3|ISIC_2019)_\w+_GroundTruth|{_HAM10000}")
# Dataverse serves the HAM10000 table as .tab, or with no extension.
_ANY_TABLE = re.compile(rf"(.*/)?(ISIC\w+|{_HAM10000})(\.csv|\.tab|\.xlsx)?")
_DEPTH = 2  # An archive is often extracted into a folder of its own name.


def find_isic_table(path: Path) -> Path | None:
    """`path` if it is an ISIC label table; for a folder, the training labels in it, if any."""
    if path.is_file():
        return path if _LABEL_TABLE.fullmatch(path.stem) else None
    tables = _tables(path)
    found = [tables[name] for name in _LESION_TABLES if name in tables and name != _HAM10000]
    if len(found) > 1:
        raise UserError(
            f"{path} holds two data sets. Set data.path to one of {format_list(found)}."
        )
    return found[0] if found else tables.get(_HAM10000)


def read_isic(table: Path, data: ConfigDict) -> Records:
    """The rows of `table`. Other images nearby are the challenge's test set, so none is added."""
    root = Path(data.path).expanduser()
    while root.is_file() or root.name == table.stem:
        root = root.absolute().parent
    records = read_labels(read_table(table, data.id_column), data)
    rows, notes, leak = records.rows, list(records.notes), ""
    images = rows["id"].map(isic_key)

    if (rows["group"] == "").all() and table.stem in _LESION_TABLES:
        names, nearby = _LESION_TABLES[table.stem], _tables(root)
        if found := [nearby[name] for name in names if name in nearby]:
            lesion_of, group_note = read_lesions(read_table(found[0]))
            rows = rows.assign(group=[lesion_of.get(image, "") for image in images])
            notes += group_note
        else:
            leak = (
                f"{names[0]}.csv is missing from {root}. Without its lesion ids, images of one "
                "lesion would land in both training and test. Add that file, or set data.splits."
            )

    # Kaggle's copy holds every image twice; either will do.
    folder = Path(data.images) if data.images else root
    files = {isic_key(path.name): path for path in find_images(folder).values()}
    if unused := len(files.keys() - set(images)):
        notes.append(f"Images not used because {table.name} does not list them: {unused:,}.")
    return Records(rows.assign(source=[files.get(image) for image in images]), tuple(notes), leak)


def read_lesions(table: Table) -> tuple[dict[str, str], list[str]]:
    """The lesion of each image in `table` by its `isic_key`, and a note that says so."""
    lesions, note = read_groups(table, "lesion_id")
    return dict(zip(table[table.id_column].map(isic_key), lesions, strict=True)), note


def isic_key(image: str) -> str:
    """What an image is called in every ISIC table and archive."""
    return canonicalize_image_id(image).removesuffix("_downsampled")


def _tables(folder: Path) -> dict[str, Path]:
    """The tables in and just below `folder`, by name. Of namesakes, the least deep is kept."""
    names = find_files(folder, _DEPTH, keep=_ANY_TABLE.fullmatch)
    paths = [folder / name for name in sorted(names, key=lambda name: -name.count("/"))]
    return {path.stem: path for path in paths}

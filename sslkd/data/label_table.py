"""What the columns of a label table mean: class, lesion or patient, and split."""

import re

import pandas as pd
from ml_collections import ConfigDict

from sslkd.data.csv_files import DETAILS
from sslkd.data.name_matching import canonicalize_name
from sslkd.data.records import SPLIT_NAMES, Records, keys, linked, without_repeats
from sslkd.data.tables import Table
from sslkd.data.tasks import NO_FINDING, make_task
from sslkd.errors import UserError, format_list

# Usual headers, the likeliest first.
LABEL_COLUMNS = (
    "label", "labels", "class", "class_name", "label_name", "class_label", "dx", "diagnosis",
    "category", "finding", "finding_labels", "target", "class_id", "label_id",
)  # fmt: skip
_LESION_COLUMNS = ("lesion_id", "lesion")
GROUP_COLUMNS = (
    "group_id", "patient_id", "patient", "patient_no", "patient_number", "mrn", "subject_id",
    "subject", "case_id", *_LESION_COLUMNS, "group",
)  # fmt: skip
_SPLIT_COLUMNS = ("split", "subset", "partition", "set")
# Columns of 0s and 1s in ISIC's test ground truth that are not classes.
_WEIGHT_COLUMNS = ("score_weight", "validation_weight")
_MARKS = {
    **dict.fromkeys(["1", "1,0", "true", "yes"], True),
    **dict.fromkeys(["0", "0,0", "false", "no", ""], False),
}
_DEBRIS = re.compile(r"[\x00-\x08\n-\x1f]|^#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!)$")
# Names that may be a class, but that some programs write for a missing value.
_LIKE_MISSING = frozenset({"na", "n/a", "nan", "none", "null", "inf", "-1", "-", "?", "."})
_SEVERAL = "If an image may have several findings, set data.multi_label=True."


def read_labels(table: Table, data: ConfigDict) -> Records:
    """The records in `table`, as yet without their `source`."""
    labels, label_note = _labels(table, data.label_column, data.multi_label)
    groups, group_note = read_groups(table, data.group_column, data.label_column)
    if (labels == "").all():
        raise UserError(f"{table.path} labels no image: found no {label_note}.")
    notes = [f"{table.path.name}: images in {table.id_column!r}, {label_note}.", *group_note]
    named = make_task(data).add_classes(labels.unique()).classes
    if doubtful := [name for name in named if canonicalize_name(name) in _LIKE_MISSING]:
        notes.append(
            f"Taken for classes: {format_list(doubtful)}. For no label, leave the cell empty."
        )
    rows = table.any_per_image(label=labels, group=groups).assign(split="train")
    for column in [] if data.splits else table.find(_SPLIT_COLUMNS):
        if keys(table[column]).isin(SPLIT_NAMES).any():
            rows["split"] = read_split_names(table, column, empty="train")
            notes.append(f"Splits follow the column {column!r}.")
            break
    return Records(without_repeats(rows, table.path), tuple(notes))


def has_labels(table: Table, data: ConfigDict) -> bool:
    """Whether `table` has columns that `read_labels` would take classes from."""
    if list(table.cells)[-len(DETAILS) :] == list(DETAILS):  # Our own predictions.
        return False
    if data.label_column:
        return bool(table.find([data.label_column, *data.label_column.split(",")]))
    return bool(table.find(LABEL_COLUMNS) or _one_hot_columns(table))


def read_groups(
    table: Table, group_column: str, label_column: str = ""
) -> tuple[pd.Series, list[str]]:
    """A name for each row's group, which joins all rows that any such column links, and a note."""
    usual = [name for name in table.find(GROUP_COLUMNS) if name not in table.find([label_column])]
    # Beside a patient's id, a bare "group" is more likely the arm of a study.
    usual = [name for name in usual if name not in table.find(["group"])] or usual
    columns = [table.require(group_column)] if group_column else usual
    groups, links = pd.Series("", table.cells.index, dtype=object), []
    for column in columns:
        links.append(link := keys(table[column]) if columns[1:] else table[column])
        if column in table.find(_LESION_COLUMNS):  # These may be numbered within each patient.
            links[-1] = link.where(link.isin(link[groups == ""]), "")
        groups = groups.where(groups != "", table[column])
    if columns[1:]:
        component = pd.Series(linked(links), groups.index)
        groups = component.map(groups.sort_values().groupby(component).first()).astype(object)
    named = " and ".join(map(repr, columns))
    if columns and (groups == "").all():
        return groups, [f"There are no groups: {named} is empty in {table.path.name}."]
    return groups, [f"Groups come from {named} in {table.path.name}."] if columns else []


def read_split_names(table: Table, column: str, *, empty: str | None = None) -> pd.Series:
    """A column of splits in their standard spelling. An empty cell means `empty`, if given."""
    splits = keys(table[column]).map({**SPLIT_NAMES, "": empty})
    choices = format_list(dict.fromkeys(SPLIT_NAMES.values()))
    table.refuse(table[column][splits.isna()], f"A split is one of {choices}.")
    return splits.astype(object)


def _labels(table: Table, label_column: str, several: bool) -> tuple[pd.Series, str]:
    if "," in label_column and not table.find([label_column]):
        return _from_one_hot(
            table, [table.require(name) for name in label_column.split(",")], several
        )
    if columns := [table.require(label_column)] if label_column else table.find(LABEL_COLUMNS):
        return _from_names(table, columns, several)
    if columns := _one_hot_columns(table):
        return _from_one_hot(table, columns, several)
    raise UserError(
        f"{table.path} has neither a column 'label' nor one-hot columns. Set data.label_column to "
        f"one of: {format_list(table.cells, 30)}."
    )


def _from_names(table: Table, columns: list[str], several: bool) -> tuple[pd.Series, str]:
    column, *passed_over = columns
    labels = table[column]
    distinct = labels.drop_duplicates()
    if not several:
        table.refuse(distinct[distinct.str.contains("|", regex=False)], _SEVERAL)
    table.refuse(distinct[distinct.map(_DEBRIS.search).notna()], "That is not the name of a class.")
    if len(namesakes := table.find([column])) > 1:
        raise UserError(
            f"{table.path} has more than one column of labels: {format_list(namesakes)}."
        )
    others = f" (not {format_list(map(repr, passed_over))})" if passed_over else ""
    unlabeled = keys(labels).map(SPLIT_NAMES) == "unlabeled"
    return labels.mask(unlabeled, ""), f"labels in {column!r}{others}"


def _one_hot_columns(table: Table) -> list[str]:
    """The columns that mostly hold 0 and 1, if there are several. Other values are errors."""
    other = {"", table.id_column, *table.find(GROUP_COLUMNS + _SPLIT_COLUMNS + _WEIGHT_COLUMNS)}
    columns = []
    for header, cells in table.cells.items():
        if header not in other and keys(cells[cells != ""]).isin(_MARKS).mean() > 0.5:
            columns.append(str(header))
    return columns if len(columns) > 1 else []


def _from_one_hot(table: Table, columns: list[str], several: bool) -> tuple[pd.Series, str]:
    hint = (
        f"If {format_list(columns)} are not all classes, list those that are in data.label_column."
    )
    labels = pd.Series("", table.cells.index, dtype=object)
    for column in columns:
        marks = keys(table[column]).map(_MARKS)
        table.refuse(table[column][marks.isna()], f"A one-hot column holds 0 or 1. {hint}")
        marked = marks.astype(bool)
        if several:  # Only a row with no cell filled in is unlabeled.
            labels[(labels == "") & (table[column] != "")] = NO_FINDING
            labels[marked] += "|" + re.sub("[|;,]", " ", column)  # Those would divide the name.
        else:
            twice = table[column][marked & (labels != "")]
            table.refuse(twice, f"That row marks another class too. {_SEVERAL} {hint}")
            labels[marked] = column
    return labels, f"{'findings' if several else 'one-hot labels'} in {format_list(columns)}"

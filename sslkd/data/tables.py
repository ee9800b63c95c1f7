"""Tables as people save them: CSV with any usual delimiter, or an Excel workbook."""

import csv
import dataclasses
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import ParseError

import numpy as np
import openpyxl
import pandas as pd

from sslkd.data.csv_files import unescape
from sslkd.errors import UserError, format_list

TABLE_EXTENSIONS = (".csv", ".tsv", ".xlsx")
# Usual headers of the column that names the image, the likeliest first.
ID_COLUMNS = (
    "image", "image_path", "file_path", "path", "file_name", "file", "image_file", "image_filename",
    "image_name", "image_id", "isic_id", "image_index", "img", "img_id", "img_name", "img_path",
    "photo", "picture", "id_code", "id", "name",
)  # fmt: skip
MAX_BYTES = 2**30
MAX_ROWS = 10_000_000
MAX_CELLS = 200_000_000
_HEADER_WITHIN = 50
_UNREADABLE = (OSError, csv.Error, zipfile.BadZipFile, zlib.error, KeyError, ParseError, ValueError)


def header_key(name: str) -> str:
    """What `Image ID`, `image_id` and `ImageId` have in common."""
    return re.sub(r"[\s_.-]", "", name.casefold())


@dataclasses.dataclass(frozen=True)
class Table:
    """The text in a table, without empty rows or spaces around cells. Rows go by their number."""

    path: Path
    cells: pd.DataFrame
    id_column: str

    def find(self, names: Iterable[str]) -> list[str]:
        """The headers that spell one of `names`, in the order of `names`."""
        return _find(names, list(self.cells))

    def refuse(self, cells: pd.Series, reason: str) -> None:
        """Raises an error about the first of `cells`, a part of one column, if there is any."""
        for row, cell in cells.items():
            raise UserError(f"{self.path}: row {row} has {cell!r} in {cells.name!r}. {reason}")

    def require(self, name: str) -> str:
        """The header that spells `name`."""
        if found := [name] if name in self.cells else self.find([name]):
            return found[0]
        raise UserError(f"{self.path} has no column {name!r}, only {format_list(self.cells, 30)}.")

    def __getitem__(self, header: str) -> pd.Series:
        if list(self.cells).count(header) > 1:
            raise UserError(f"{self.path} has more than one column {header!r}.")
        return self.cells[header]

    def any_per_image(self, **columns: pd.Series | str) -> pd.DataFrame:
        """The image's `id` beside `columns`, for each row that names an image."""
        rows = pd.DataFrame({"id": self[self.id_column], **columns}, dtype=object)
        nameless = rows[rows["id"] == ""]
        if len(stray := nameless.index[(nameless != "").any(axis=1)]):
            raise UserError(
                f"{self.path}: {self.id_column!r} is empty in row {format_list(stray)}."
            )
        return rows[rows["id"] != ""]


def read_table(path: Path, id_column: str = "") -> Table:
    """Reads the table at `path`, whose header is the first row that has a column of images."""
    id_names = [id_column] if id_column else ID_COLUMNS
    try:
        _check_size(path)
        first_rows: list[list[str]] = []
        for rows in _readings(path):
            for number, header in enumerate(itertools.islice(rows, _HEADER_WITHIN), start=1):
                header = [unescape(cell.strip()) for cell in header]
                if sum(map(bool, header)) > 1 and (found := _find(id_names, header)):
                    return Table(path, _body(path, header, rows, number + 1), found[0])
                first_rows.append(list(filter(None, header)))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or .xlsx.") from error
    except _UNREADABLE as error:
        raise UserError(f"Cannot read the table {path}: {error}") from error
    widest = max(first_rows, key=len, default=[])
    raise UserError(
        f"{path} needs a header with a column {id_names[0]!r} (or set data.id_column) and at least "
        f"one other. Found: {format_list(widest, 30) or 'nothing'}."
    )


def _check_size(path: Path) -> None:
    """Refuses a table that is too large before any of it is parsed."""
    _limit(path, path.stat().st_size, MAX_BYTES, "bytes")
    if path.suffix.lower() == ".xlsx":
        with zipfile.ZipFile(path) as workbook:  # No part unpacks to more than it declares.
            size = sum(part.file_size for part in workbook.infolist())
        _limit(path, size, MAX_BYTES, "unpacked bytes")
        return
    with path.open("rb") as file:
        lines = sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
    _limit(path, lines, MAX_ROWS, "rows")


def _limit(path: Path, count: int, most: int, l2_normalize: str) -> None:
    if count > most:
        raise UserError(f"{path} has more than the {most:,} {l2_normalize} that a table may have.")


def _find(names: Iterable[str], headers: Sequence[str]) -> list[str]:
    keys = [header_key(header) for header in headers]
    return [
        header
        for name in dict.fromkeys(map(header_key, names))
        for header, key in zip(headers, keys, strict=True)
        if key == name
    ]


def _readings(path: Path) -> Iterator[Iterator[list[str]]]:
    """The ways to see `path` as rows: one for each sheet, or one for each delimiter."""
    if path.suffix.lower() == ".xlsx":
        with path.open("rb") as workbook:
            for sheet in openpyxl.load_workbook(
                workbook, read_only=True, data_only=True
            ).worksheets:
                sheet.reset_dimensions()  # Some programs record them wrongly.
                yield (["" if cell is None else str(cell) for cell in row] for row in sheet.values)
        return
    for delimiter in ",;\t":
        with path.open(encoding="utf-8-sig", newline="") as text:
            yield _csv_rows(text, delimiter)


def _csv_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    # An open quote swallows the rest of the file, this added empty line included. The reader's
    # strict mode would notice too, but it refuses a space after a closing quote.
    row: list[str] = []
    lines = itertools.chain(lines, ["\n"])
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield row
    if row:
        raise csv.Error(f"a quote is never closed in the row of {row[0][:40]!r}")


def _body(path: Path, header: list[str], rows: Iterator[list[str]], start: int) -> pd.DataFrame:
    width, numbers, body = len(header), [], []
    last = min(MAX_ROWS, MAX_CELLS // width)
    for number, row in enumerate(rows, start):
        if number > last:
            _limit(path, number, MAX_ROWS, "rows")
            _limit(path, number * width, MAX_CELLS, "cells")
        if not "".join(row).strip():
            continue
        if len(row) != width:
            if "".join(row[width:]).strip():
                raise UserError(f"{path}: row {number} has more cells than the header.")
            row = row[:width] + [""] * (width - len(row))
        numbers.append(number)
        body += row  # One flat list: a million small ones keep the garbage collector busy.
    cells = [unescape(cell) if "'" in cell else cell for cell in map(str.strip, body)]
    grid = np.array(cells, object).reshape(-1, width)
    return pd.DataFrame(grid, np.array(numbers, int), header, dtype=object)

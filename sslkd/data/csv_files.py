"""The CSV files that sslkd writes: safe to open in a spreadsheet, and read back unchanged."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from sslkd.files import write_atomically

DETAILS = ("label", "confidence", "disagreement")
"""The last columns of detailed predictions, which must never pass for a label table."""

# Text that only looks escaped is escaped too, which makes the escape reversible.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[-+=@])")
_NUMBER = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def _escape(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell


def unescape(text: str) -> str:
    """The text that `write_csv` was given for a cell."""
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def write_csv(path: str | Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Streams `rows` to `path`. An apostrophe goes before text that would run as a formula."""
    with (
        write_atomically(Path(path)) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape, header))
        writer.writerows(map(_escape, row) for row in rows)


def read_csv(path: str | Path) -> list[dict[str, str]]:
    """The rows of a file that `write_csv` wrote, each by column name."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = ([unescape(cell) for cell in row] for row in csv.reader(file))
        header = next(rows, [])
        return [dict(zip(header, row, strict=True)) for row in rows]

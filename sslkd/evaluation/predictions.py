"""The file of predictions, as both a run and `predict` write it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from sslkd.data.csv_files import DETAILS, write_csv
from sslkd.data.name_matching import canonicalize_name
from sslkd.data.tasks import SingleLabelTask
from sslkd.errors import UserError, format_list

# The header, and a first row with a probability that is neither 0 nor 1.
_START = re.compile(rb"image,.*\n(\Z|.*,(0\.0*[1-9]|[1-9][.0-9]*e-))")


def check_output_path(path: Path) -> None:
    """Refuses to let predictions replace anything but earlier predictions, such as labels."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(1 << 20)
        if start and not _START.match(start):
            raise UserError(f"{path} holds something other than predictions. Give another --out.")


def write_predictions(
    path: Path,
    ids: Iterable[str],
    batches: Iterable[Float[np.ndarray, "K B C"]],
    task: SingleLabelTask,
    *,
    details: bool = False,
    columns: Sequence[str] = (),
) -> None:
    """Streams `image` and the probability of each class, from batches of the members' logits.

    With `details`, three columns follow: the ensemble's answer, the probability of its least
    certain part, and the share of members that answer otherwise. `columns` respells and reorders
    the classes, and may add others, whose probability is 0.
    """
    classes = task.classes
    columns, numbers = columns or classes, {canonicalize_name(x): i for i, x in enumerate(classes)}
    picks = [numbers.pop(canonicalize_name(name), -1) for name in columns]
    if numbers:
        raise UserError(
            f"--columns leaves out {format_list(classes[i] for i in numbers.values())}."
        )

    def detail(logits: Float[np.ndarray, "K 1 C"]) -> list:
        answer, members = task.answers(logits)[0], task.answers(logits.swapaxes(0, 1))
        label = task.label(columns[picks.index(c)] for c in np.flatnonzero(answer).tolist())
        return [label, task.distributions(logits).max(-1).min(), (members != answer).any(1).mean()]

    def rows() -> Iterable[list]:
        for logits in batches:
            for i, p in enumerate(task.probabilities(logits)):
                extra = detail(logits[:, [i]]) if details else []
                yield [*np.append(p, 0)[picks].tolist(), *extra]

    header = ["image", *columns, *(DETAILS if details else ())]
    write_csv(path, header, ([name, *row] for row, name in zip(rows(), ids, strict=True)))

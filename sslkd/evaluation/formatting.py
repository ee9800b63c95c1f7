"""Scores as tables for the terminal."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table

from sslkd.evaluation.metrics import CLASS_METRIC_LABELS, METRIC_LABELS


def make_console(**options: Any) -> Console:
    """A console that takes the names of classes and files as plain text."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, **options)


def percent(fraction: float | None) -> str:
    """A fraction in percent, or a dash where it is undefined."""
    return "-" if fraction is None else f"{100 * fraction:.2f}"[:5]


def last_pool(results: dict[str, Any]) -> dict[str, Any]:
    """The pool that the last round trained on. What that round then adds is never used."""
    return results["rounds"][-2] if results["rounds"][1:] else {"pseudo_labels": 0}


def describe_training_data(results: dict[str, Any]) -> str:
    """What the last round of a run trained on, in words."""
    counts = {
        "labels": results["rounds"][0]["trained_on"],
        "more that it asked for": results.get("labels_bought"),
        "pseudo-labels": last_pool(results)["pseudo_labels"],
        "unlabeled images in its steps": results.get("unlabeled_in_steps"),
    }
    *first, last = (f"{count:,} {name}" for name, count in counts.items() if count)
    return f"{', '.join(first)} and {last}" if first else last


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    """Names in the first column and numbers in the rest."""
    result = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", min_width=len(title))
    result.collapse_padding, result.pad_edge = True, False
    for position, name in enumerate(header):
        result.add_column(name, justify="right" if position else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def score_tables(title: str, scores: dict[str, Any]) -> Group:
    """The scores of the ensemble and of each member, and the ensemble's for each class."""
    ensemble, members = scores["ensemble"], scores["members"]
    models = {"ensemble": ensemble, **{f"member {k}": member for k, member in enumerate(members)}}
    models["member mean"] = scores["member_mean"]
    overall, by_class = (
        {k: x for k, x in names.items() if k in ensemble}
        for names in (METRIC_LABELS, CLASS_METRIC_LABELS)
    )
    rows = ([name, *(percent(model[key]) for key in overall)] for name, model in models.items())
    classes = (
        [
            name,
            *(percent(ensemble[key][name]) for key in by_class),
            " ".join(f"{percent(member['recall'][name]):>5}" for member in members),
        ]
        for name in ensemble["recall"]
    )
    return Group(
        table(f"{title}, {scores['images']:,} images (%)", ["", *overall.values()], rows),
        table("By class (%)", ["class", *by_class.values(), "Members' recall"], classes),
    )

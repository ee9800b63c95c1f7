"""A sweep's records as mean ± standard error: in CSV, Markdown and LaTeX, and as a plot."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.console import Console
from tabulate import tabulate

from sslkd.configs.sweeps.grid import Sweep
from sslkd.data.csv_files import write_csv
from sslkd.evaluation.formatting import last_pool
from sslkd.evaluation.metrics import METRIC_LABELS, PAPER_METRIC_LABELS
from sslkd.files import write_atomically, write_text

type Record = dict[str, Any]
type Row = dict[str, Any]

_MODELS = {"ensemble": "ensemble", "member_mean": "member"}
_HEADLINE = ("balanced_accuracy", "macro_f1")
# What is shown beside the scores: each one's heading and its decimals.
_EXTRAS = {
    "disagreement": ("Disagree", 1),
    "pseudo_labels": ("Pseudo-labels", 0),
    "pseudo_label_accuracy": ("Right", 1),
    "minutes": ("Minutes", 1),
}


def write_summary(
    plan: Sweep,
    records: Sequence[Sequence[Record]],
    stem: Path,
    split: str,
    console: Console | None,
) -> list[Row]:
    """Writes `STEM_SPLIT.{csv,md,tex,png}` from the `records` of each point. Scores are in %."""
    keys = list(dict.fromkeys(key for point in plan.points for key in point.settings))
    varied = [k for k in keys if len({str(x.settings.get(k)) for x in plan.points}) > 1] or keys
    rows = [
        {key: runs[0]["config"].get(key, point.settings.get(key)) for key in varied}
        | _statistics([run["results"] for run in runs], split, model)
        | {
            f"paper_{name}": point.published.get(model, {}).get(name)
            for name in PAPER_METRIC_LABELS
        }
        for point, runs in zip(plan.points, records, strict=True)
        if runs
        for model in list(_MODELS)[: runs[0]["config"]["ensemble.size"]]
    ]
    if not rows:
        if console:
            console.print("No run of this sweep has finished.")
        return rows

    def file(extension: str) -> Path:
        return stem.with_name(f"{stem.name}_{split}.{extension}")

    write_csv(file("csv"), rows[0], (row.values() for row in rows))
    cells = [_cells(row, varied, any(x.published for x in plan.points)) for row in rows]
    markdown, latex = (
        tabulate(cells, "keys", style, disable_numparse=True)
        for style in ("github", "latex_booktabs")
    )
    write_text(file("md"), markdown + "\n")
    write_text(file("tex"), latex.replace("±", r"$\pm$") + "\n")
    with write_atomically(file("png")) as partial:
        _plot(rows, varied, split).savefig(partial, dpi=150)
    if console:
        console.print(f"\n{split.capitalize()}, in %:", markdown, f"See {file('*')}", sep="\n")
    return rows


def _statistics(results: list[dict[str, Any]], split: str, model: str) -> Row:
    def percent(fraction: float | None) -> float | None:
        return None if fraction is None else 100 * fraction

    def measures(run: dict[str, Any]) -> dict[str, float | None]:
        scores, pool = run[split] or {model: {}}, last_pool(run)
        return {name: percent(scores[model].get(name)) for name in METRIC_LABELS} | {
            "disagreement": percent(scores.get("disagreement")),
            "pseudo_labels": pool["pseudo_labels"],
            "pseudo_label_accuracy": percent(pool.get("pseudo_label_accuracy")),
            "labels_bought": run.get("labels_bought", 0),
            "minutes": run["seconds"] / 60,
        }

    runs, row = [measures(run) for run in results], {"model": _MODELS[model], "seeds": len(results)}
    for name in runs[0]:
        values = [value for run in runs if (value := run[name]) is not None]
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        row |= {name: statistics.fmean(values) if values else None, f"{name}_error": error}
    return row


def _cells(row: Row, keys: list[str], with_paper: bool) -> dict[str, str]:
    def number(name: str, decimals: int) -> str:
        return "" if row[name] is None else f"{row[name]:,.{decimals}f}"

    cells = {key: str(row[key]) for key in keys} | {"Model": row["model"], "Seeds": row["seeds"]}
    for name, heading in PAPER_METRIC_LABELS.items():
        cells[heading] = " ± ".join(filter(None, [number(name, 1), number(f"{name}_error", 1)]))
    for name, (heading, decimals) in _EXTRAS.items():
        cells[heading] = number(name, decimals) if row["model"] == "ensemble" else ""
    paper = "/".join(number(f"paper_{name}", 1) or "-" for name in _HEADLINE).replace("-/-", "")
    return cells | ({"Paper, test BAcc/F1": paper} if with_paper else {})


def _plot(rows: list[Row], keys: list[str], split: str) -> Figure:
    """The first key along the horizontal axis, and a line for each choice of the others."""
    first, others = keys[0] if keys else "model", [*keys[1:], "model"]
    ticks = list(dict.fromkeys(row[first] for row in rows))
    lines: dict[str, list[Row]] = {}
    for row in rows:
        lines.setdefault(", ".join(str(row[key]) for key in others), []).append(row)
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), _HEADLINE, strict=True):
        for label, line in lines.items():
            x = [ticks.index(row[first]) for row in line]
            y, error, paper = (
                [math.nan if row[key] is None else row[key] for row in line]
                for key in (name, f"{name}_error", f"paper_{name}")
            )
            drawn = axes.errorbar(x, y, error, marker="o", capsize=3, label=label)
            if not all(map(math.isnan, paper)):
                axes.plot(
                    x, paper, "x:", color=drawn[0].get_color(), label=f"{label} (paper, test)"
                )
        axes.set(xlabel=first, ylabel=f"{METRIC_LABELS[name]} on {split} (%)")
        axes.set_xticks(range(len(ticks)), map(str, ticks))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize="small")
    return figure

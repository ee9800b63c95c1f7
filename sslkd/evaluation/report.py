"""One self-contained page on a finished run, made from the run folder alone."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sslkd.config import flatten_config, validate_config
from sslkd.data.tasks import SingleLabelTask, make_task, one_hot_argmax
from sslkd.evaluation.metrics import METRIC_LABELS, wilson_interval
from sslkd.evaluation.templates import render
from sslkd.files import write_text
from sslkd.runs.run_directory import RunDirectory


def report(workdir: str | Path) -> Path:
    """Writes report.html in the folder of a finished run, and returns its path."""
    folder = RunDirectory.from_path(workdir)
    folder.require_finished()
    return write_report(folder, folder.read_json("results.json"))


def write_report(folder: RunDirectory, results: dict[str, Any]) -> Path:
    """The same for a run that is about to write `results`."""
    manifest, evidence = folder.read_manifest(), folder.read_json("evidence.json")
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    task = make_task(validate_config(manifest["config"]).data, manifest["classes"])
    values = {"task": task, "settings": flatten_config(manifest["config"])}
    if evidence["split"]:
        values |= _held_out(task, list(results[evidence["split"]]["ensemble"]["recall"]), evidence)
    page = render(
        "report.html",
        name=folder.path.name,
        manifest=manifest,
        results=results,
        evidence=evidence,
        curves=_svg(_learning_curves(lines, task)),
        **values,
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _held_out(
    task: SingleLabelTask, classes: list[str], evidence: dict[str, Any]
) -> dict[str, Any]:
    """`classes` are those that were scored, with any that the model never answers."""
    confusion, bins = evidence["confusion"], evidence["calibration"]
    counts = {name: sum(row) for name, row in confusion.items() if any(row)}
    task = task.add_classes(classes)
    columns = {name: place[-1] for place, name in np.ndenumerate(task.outcome_names)}
    hits = {name: dict(enumerate(confusion[name])).get(columns[name], 0) for name in counts}
    # The baseline always gives the commonest answer: one class, or one verdict on each finding.
    commonest = np.reshape([counts.get(name, 0) for name in columns], task.outcome_names.shape)
    answer = task.present(one_hot_argmax(commonest))
    majority, total = set(task.outcome_names[one_hot_argmax(commonest)]), sum(counts.values())
    gaps = (x["images"] * abs(x["accuracy"] - x["confidence"]) for x in bins)
    return {
        "recalls": [
            (name, count, hits[name] / count, *wilson_interval(hits[name], count))
            for name, count in counts.items()
        ],
        "majority": {
            "name": task.label(np.array(task.classes, object)[answer]),
            "outcomes": majority,
            "share": sum(counts[name] for name in majority) / total,
        },
        "calibration": _svg(_reliability(bins)),
        "calibration_error": sum(gaps) / total,
    }


def _learning_curves(lines: list[dict[str, Any]], task: SingleLabelTask) -> Figure:
    figure = Figure(figsize=(9.6, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    validation = {
        f"validation_{x}": f"validation {METRIC_LABELS[x]}"
        for x in (task.primary_metric, "macro_f1")
    }
    panels = [
        (left, "Loss", 1, {"method_loss": "before distillation"}),
        (right, "Score (%)", 100, {"accuracy": "training accuracy", **validation}),
    ]
    for axes, title, scale, curves in panels:
        for round in range(1, lines[-1]["round"] + 1):
            epochs = [(i, x) for i, x in enumerate(lines, start=1) if x["round"] == round]
            if round > 1:
                axes.axvline(epochs[0][0] - 0.5, color="0.8", linewidth=1)
            for colour, (key, label) in enumerate(curves.items()):
                if points := [(i, scale * x[key]) for i, x in epochs if x.get(key) is not None]:
                    style = {"color": f"C{colour}", "marker": "o", "markersize": 4 if colour else 2}
                    axes.plot(*zip(*points, strict=True), label=label * (round == 1), **style)
        axes.set(xlabel="Epoch, over all rounds", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False, fontsize="small")
    return figure


def _reliability(bins: list[dict[str, float]]) -> Figure:
    figure = Figure(figsize=(4, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Confidence (%)", "ylabel": "Right (%)"})
    axes.plot([0, 100], [0, 100], ":", color="0.5")
    for x in bins:
        low, high = wilson_interval(x["accuracy"] * x["images"], x["images"])
        axes.vlines(100 * x["confidence"], 100 * low, 100 * high, color="C0", alpha=0.4)
    axes.plot(*([100 * x[key] for x in bins] for key in ("confidence", "accuracy")), "o-")
    return figure


def _svg(figure: Figure) -> str:
    """The figure in base 64. No name from the data is drawn, so any script or symbol is safe."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(file.getvalue()).decode()

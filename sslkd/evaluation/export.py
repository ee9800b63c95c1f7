"""One member, as a folder that needs no sslkd: for timm, or for JAX alone."""

import json
import math
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import safetensors.numpy
from jaxtyping import Array, Float, UInt8

from sslkd.data.images import ResizeSpec
from sslkd.ensemble import Variables, get_member_variables
from sslkd.errors import UserError, make_unknown_name_error
from sslkd.evaluation.templates import render
from sslkd.evaluation.trained_ensemble import TrainedEnsemble, load
from sslkd.files import create_output_directory, write_bytes, write_text
from sslkd.models import get_logits
from sslkd.models.backbone import Backbone
from sslkd.models.timm_weights import to_timm

FORMATS = {"timm": "model.safetensors", "stablehlo": "model.stablehlo"}
_MARK = ".sslkd-export"


def export(
    workdir: str | Path, out: str | Path, format: str = "timm", member: int | None = None
) -> int:
    """Writes one member with its config.json and a model card, and returns its number.

    Args:
        workdir: A finished run.
        out: A new or empty folder, or an earlier export, which is replaced.
        format: `"timm"` or `"stablehlo"`.
        member: Counted from 0. By default, the one with the best balanced accuracy on validation,
            or for multi-label data the best AUC.
    """
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    run = load(workdir)
    member = _select_best_member(run) if member is None else run.check_member(member)
    variables, model = get_member_variables(jax.device_get(run.variables), member), run.model
    config = _describe(run)
    if isinstance(model, Backbone):
        model = model.clone(dtype=jnp.float32, backend="reference")
    if format == "stablehlo":
        weights = _stablehlo(model, variables, run)
    elif isinstance(model, Backbone):
        config |= model.get_timm_config(run.views.size)
        weights = safetensors.numpy.save(to_timm(variables), {"format": "pt"})
    else:
        raise UserError(f"timm cannot build {run.config.model.name}. Use --format=stablehlo.")
    facts = {"format": format, "member": member, "preprocessing": config["pretrained_cfg"]}
    card = render("model_card.md", run=run, **facts)

    folder = create_output_directory(out, _MARK)
    for name in "config.json", *FORMATS.values():  # So that no two exports are ever mixed.
        (folder / name).unlink(missing_ok=True)
    write_bytes(folder / FORMATS[format], weights)
    write_text(folder / "README.md", card)
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    return member


def _select_best_member(run: TrainedEnsemble) -> int:
    if not run.results["validation"]:
        if run.config.ensemble.size == 1:
            return 0
        raise UserError("The run has no validation images to choose a member by. Give --member.")
    scores = [
        member[run.task.primary_metric] or 0 for member in run.results["validation"]["members"]
    ]
    return scores.index(max(scores))


def _describe(run: TrainedEnsemble) -> dict[str, Any]:
    """The classes and the preprocessing, in the keys of timm's config.json."""
    size = run.views.size
    short = ResizeSpec(size, run.config.data.crop_fraction).short_side
    crop = size / short  # timm resizes to floor(size / crop), which rounding may leave one short.
    return {
        "format_version": 1,
        "num_classes": len(run.classes),
        "label_names": run.classes,
        "activation": run.task.activation,
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "interpolation": "bilinear",
            "crop_pct": crop if math.floor(size / crop) == short else math.nextafter(crop, 0),
            "crop_mode": "center",
            "mean": list(run.views.mean),
            "std": list(run.views.std),
            "num_classes": len(run.classes),
        },
    }


def _stablehlo(model: nn.Module, variables: Variables, run: TrainedEnsemble) -> bytes:
    @jax.jit
    @jax.default_matmul_precision("highest")
    def predict(images: UInt8[Array, "B S S 3"]) -> Float[Array, "B C"]:
        output = model.apply(variables, run.views.normalize(images), train=False)
        return getattr(jax.nn, run.task.activation)(get_logits(output))

    shape = jax.export.symbolic_shape(f"batch, {run.views.size}, {run.views.size}, 3")
    exporter = jax.export.export(predict, platforms=("cpu", "cuda", "tpu"))
    try:
        return bytes(exporter(jax.ShapeDtypeStruct(shape, jnp.uint8)).serialize())
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{run.config.model.name} cannot be traced for any batch size ({error}). "
            "It should use `x.shape[0]`, not `len(x)`."
        ) from error

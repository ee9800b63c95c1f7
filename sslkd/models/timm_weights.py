"""Weights from and to timm's safetensors, without PyTorch."""

import dataclasses
import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from sslkd.data.augment import IMAGENET
from sslkd.errors import UserError, format_list
from sslkd.models.backbone import Variables
from sslkd.models.vit import resize_position_embeddings

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
POSITIONS = "pos_embed"
_KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}  # Flax's axes, in PyTorch's order.


@dataclasses.dataclass(frozen=True)
class PretrainedWeights:
    """Initial weights.

    Attributes:
        variables: All variables except the head's, stacked over the named checkpoints.
        normalization: The `mean` and `std` of the images that they were trained on.
        positions: Any position embeddings as they were read. `variables` has them resampled.
    """

    variables: Variables
    normalization: dict[str, list[float]]
    positions: list[np.ndarray]


def to_timm_name(path: tuple[str, ...]) -> str:
    """Returns timm's name for the variable at `path`, which starts with its collection."""
    return ".".join([*path[1:-1], _LEAVES.get(path[-1], path[-1])])


def from_timm(tensors: dict[str, np.ndarray], shapes: Variables) -> Variables:
    """Converts a state dict, which must hold exactly the variables that `shapes` describes."""
    remaining = {name: x for name, x in tensors.items() if not name.endswith("num_batches_tracked")}
    variables, mismatched_names = {}, []
    for path, shape in flatten_dict(shapes).items():
        tensor = remaining.pop(to_timm_name(path), np.empty(0))
        if path[-1] == "kernel" and tensor.ndim in _KERNEL_AXES:
            tensor = np.moveaxis(tensor, range(tensor.ndim), _KERNEL_AXES[tensor.ndim])
        if path[-1] == POSITIONS and tensor.ndim == 3 and tensor.shape != shape.shape:
            tensor = np.asarray(
                resize_position_embeddings(jnp.asarray(tensor, float), shape.shape[1])
            )
        variables[path] = tensor.astype(np.float32, copy=False)
        mismatched_names += [to_timm_name(path)] if tensor.shape != shape.shape else []
    if mismatched_names or remaining:
        raise UserError(
            "model.weights does not fit model.name. These tensors are missing, unexpected or of "
            f"another shape: {format_list([*mismatched_names, *remaining], 5)}."
        )
    return unflatten_dict(variables)


def to_timm(variables: Variables) -> dict[str, np.ndarray]:
    """Returns the state dict of one member's variables."""
    tensors = {}
    for path, x in flatten_dict(variables).items():
        x = np.asarray(x)
        x = x.transpose(_KERNEL_AXES[x.ndim]) if path[-1] == "kernel" else x
        tensors[to_timm_name(path)] = np.ascontiguousarray(x)  # safetensors would scramble a view.
        if path[-1] == "mean":
            tensors[to_timm_name((*path[:-1], "num_batches_tracked"))] = np.zeros((), np.int64)
    return tensors


def infer_variable_shapes(model: nn.Module, image_size: int) -> Variables:
    """Returns the shapes of one member's variables."""
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), np.float32)
    return jax.eval_shape(lambda x: model.init(jax.random.key(0), x, train=False), images)


def load_pretrained(names: str, model: nn.Module, image_size: int) -> PretrainedWeights:
    """Reads Hugging Face repositories, directories or safetensors files, separated by commas."""
    shapes = flatten_dict(infer_variable_shapes(model, image_size))
    # The head is whatever changes shape with the number of classes.
    wider = flatten_dict(
        infer_variable_shapes(model.clone(num_classes=model.num_classes + 1), image_size)
    )
    head = {to_timm_name(path) for path in shapes if shapes[path].shape != wider[path].shape}
    body = unflatten_dict({path: x for path, x in shapes.items() if to_timm_name(path) not in head})
    sets, normalizations, positions = [], [], []
    for name in names.split(","):
        tensors, normalization = _read(name.strip())
        sets.append(from_timm({key: x for key, x in tensors.items() if key not in head}, body))
        normalizations.append(normalization)
        positions += [tensors[to_timm_name(path)] for path in shapes if path[-1] == POSITIONS]
    if any(other != normalizations[0] for other in normalizations):
        raise UserError(f"The weights {names} expect differently normalized images.")
    return PretrainedWeights(
        jax.tree.map(lambda *x: np.stack(x), *sets), normalizations[0], positions
    )


def _read(name: str) -> tuple[dict[str, np.ndarray], dict[str, list[float]]]:
    path = Path(name).expanduser()
    if not path.exists() and path.suffix != ".safetensors":
        path = _download(name)
    file = path / "model.safetensors" if path.is_dir() else path
    try:
        tensors = safetensors.numpy.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read model.weights {file} as safetensors: {error}") from error
    card = file.with_name("config.json")
    stated = json.loads(card.read_bytes()).get("pretrained_cfg", {}) if card.exists() else {}
    return tensors, {key: list(stated.get(key, default)) for key, default in IMAGENET.items()}


def _download(name: str) -> Path:
    import huggingface_hub  # Slow to import, and prediction never needs it.

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
        return Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.weights {name!r} is no local file, and Hugging Face did not supply it: "
            f"{str(error).splitlines()[0]}"
        ) from error

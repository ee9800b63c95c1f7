"""The models, by name."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from sslkd import hardware, plugins
from sslkd.errors import UserError
from sslkd.models import convnext, densenet, resnet, vit
from sslkd.models.backbone import Backbone
from sslkd.models.ops.reference import promote_to_float32

MODELS: dict[str, Callable[..., nn.Module]] = {
    "resnet6": resnet.resnet6,
    "resnet18": resnet.resnet18,
    "resnet34": resnet.resnet34,
    "resnet50": resnet.resnet50,
    "densenet121": densenet.DenseNet,
    "convnext_tiny": convnext.ConvNeXt,
    "vit_small_patch14_dinov2": vit.ViT,
}


def build_model(config: ConfigDict, num_classes: int) -> nn.Module:
    """Builds the module that the `model` section of a config describes."""
    factory = plugins.resolve_plugin("model", config.name, MODELS)
    try:
        model = factory(num_classes=num_classes)
    except TypeError as error:
        raise UserError(
            f"Cannot build {config.name}(num_classes={num_classes}): {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise UserError(f"The model {config.name} is not a Flax Linen module.")
    blocks = len(model.blocks()) if isinstance(model, Backbone) else 0
    if config.frozen_blocks > blocks:
        raise UserError(f"model.frozen_blocks must be at most {blocks} for {config.name}.")
    if not isinstance(model, Backbone):
        return model
    dtype = hardware.resolve_dtype(config.dtype)
    return model.clone(
        dropout=config.dropout,
        dtype=dtype,
        backend=hardware.resolve_backend(config.backend),
        frozen_blocks=config.frozen_blocks,
    )


def infer_output_shapes(model: nn.Module, image_size: int) -> Any:
    """Returns the shapes of the logits and the features of `model` for two images."""

    def apply(images: Float[Array, "B S S 3"]) -> Any:
        output = model.init_with_output(jax.random.key(0), images, train=False)[0]
        return get_logits(output), get_features(output)

    return jax.eval_shape(apply, jnp.zeros((2, image_size, image_size, 3)))


def check_model(model: nn.Module, image_size: int, num_classes: int) -> None:
    """Raises `UserError` unless `model` maps images of `image_size` to logits."""
    name = type(model).__name__
    if isinstance(model, Backbone):
        if image_size < model.min_image_size:
            raise UserError(f"data.image_size must be at least {model.min_image_size} for {name}.")
        return
    try:
        shape = infer_output_shapes(model, image_size)[0].shape
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{name}(images, train=False) fails at {image_size} px: {error}") from error
    if shape != (2, num_classes):
        raise UserError(f"{name} must return logits [2, {num_classes}], not {list(shape)}.")


def uses_xla_convolutions(model: nn.Module, image_size: int) -> bool:
    """Whether training `model` differentiates XLA's convolution, which the `cpu` backend avoids."""
    if isinstance(model, Backbone):
        return hardware.resolve_backend(model.backend) != "cpu"
    init = jax.make_jaxpr(lambda images: model.init(jax.random.key(0), images, train=False))
    return "conv_general_dilated" in str(init(jnp.zeros((2, image_size, image_size, 3))))


def get_logits(output: Any) -> Float[Array, "B C"]:
    """Returns the logits of a model's `output`, which is logits or (logits, features)."""
    return promote_to_float32(output[0] if isinstance(output, tuple | list) else output)


def get_features(output: Any) -> Float[Array, "B D"]:
    """Returns the features of a model's `output`. D is 0 if it has none."""
    features = output[1] if isinstance(output, tuple | list) and len(output) > 1 else None
    if not isinstance(features, jax.Array) or features.ndim != 2:
        return get_logits(output)[:, :0]
    return promote_to_float32(features)

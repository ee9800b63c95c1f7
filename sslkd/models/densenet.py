"""DenseNet-121 (Huang et al. 2017)."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd.models.backbone import Backbone, Block
from sslkd.models.layers import Layers, extract_patches
from sslkd.models.ops.reference import FeatureMap, promote_to_float32

GROWTH = 32


def _apply_block(x: FeatureMap, layers: Layers, *, stage: int, index: int) -> FeatureMap:
    """Adds `GROWTH` channels. The first block of a later stage first halves sides and channels."""
    if stage > 1 and index == 1:
        name = f"features.transition{stage - 1}"
        # Averaging commutes with the 1x1 convolution, which is four times cheaper after it.
        pooled = promote_to_float32(extract_patches(layers.norm_relu(x, f"{name}.norm"), 2)).mean(
            (2, 4)
        )
        x = layers.conv(pooled.astype(x.dtype), f"{name}.conv", x.shape[-1] // 2, 1)
    name = f"features.denseblock{stage}.denselayer{index}"
    y = layers.norm_relu(x, f"{name}.norm1")
    y = layers.conv_norm(y, (f"{name}.conv1", f"{name}.norm2"), 4 * GROWTH, 1)
    return jnp.concatenate([x, layers.conv(y, f"{name}.conv2", GROWTH, 3)], -1)


class DenseNet(Backbone):
    """A densely connected network with `depths` blocks in its stages."""

    depths: tuple[int, ...] = (6, 12, 24, 16)
    head_name = "classifier"

    def stem(self, images: FeatureMap, layers: Layers) -> FeatureMap:
        names = "features.conv0", "features.norm0"
        x = layers.conv_norm(images.astype(self.dtype), names, 2 * GROWTH, 7, 2)
        return layers.ops.max_pool(x)

    def blocks(self) -> list[Block]:
        return [
            functools.partial(_apply_block, stage=stage, index=i + 1)
            for stage, depth in enumerate(self.depths, start=1)
            for i in range(depth)
        ]

    def pool(self, x: FeatureMap, layers: Layers) -> Float[Array, "B D"]:
        return super().pool(layers.norm_relu(x, "features.norm5"), layers)

    def get_timm_config(self, image_size: int) -> dict[str, Any]:
        return {"architecture": "densenet121", "model_args": {"block_config": self.depths}}

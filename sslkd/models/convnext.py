"""ConvNeXt (Liu et al. 2022)."""

import functools
from typing import Any

from jaxtyping import Array, Float

from sslkd.models.backbone import Backbone, Block
from sslkd.models.layers import Layers
from sslkd.models.ops.reference import FeatureMap


def _apply_block(x: FeatureMap, layers: Layers, *, stage: int, index: int) -> FeatureMap:
    """A ConvNeXt block. The first block of each later stage downsamples its input."""
    if stage > 0 and index == 0:
        x = layers.layer_norm(x, f"stages.{stage}.downsample.0", output_dtype=layers.dtype)
        x = layers.patchify(x, f"stages.{stage}.downsample.1", 2 * x.shape[-1], 2)
    name = f"stages.{stage}.blocks.{index}"
    y = layers.depthwise_conv(x, f"{name}.conv_dw", 7)
    return layers.mlp_residual(y, (f"{name}.norm", f"{name}.mlp", name), x)


class ConvNeXt(Backbone):
    """ConvNeXt-T by default.

    Attributes:
        depths: The number of blocks in each of the four stages.
        width: The channels of the first stage, doubled by each later one.
    """

    depths: tuple[int, ...] = (3, 3, 9, 3)
    width: int = 96
    head_name = "head.fc"

    def stem(self, images: FeatureMap, layers: Layers) -> FeatureMap:
        # A stem in bfloat16 would raise the error of pretrained features from 2.4% to 3.7%.
        return layers.layer_norm(layers.patchify(images, "stem.0", self.width, 4), "stem.1")

    def blocks(self) -> list[Block]:
        return [
            functools.partial(_apply_block, stage=stage, index=i)
            for stage, depth in enumerate(self.depths)
            for i in range(depth)
        ]

    def pool(self, x: FeatureMap, layers: Layers) -> Float[Array, "B D"]:
        return layers.layer_norm(super().pool(x, layers)[:, None, None], "head.norm")[:, 0, 0]

    def get_timm_config(self, image_size: int) -> dict[str, Any]:
        arguments = {"depths": self.depths, "dims": [self.width << i for i in range(4)]}
        return {"architecture": "convnext_tiny", "model_args": arguments}

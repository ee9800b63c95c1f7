"""ResNets (He et al. 2016), with the stride on the 3x3 convolution as in torchvision and timm."""

import functools
from typing import Any

from sslkd.models.backbone import Backbone, Block
from sslkd.models.layers import Layers
from sslkd.models.ops.reference import FeatureMap


def _apply_block(
    x: FeatureMap, layers: Layers, *, name: str, width: int, stride: int, bottleneck: bool
) -> FeatureMap:
    """A residual block: two 3x3 convolutions, or a bottleneck of 1x1, 3x3 and 1x1."""
    if bottleneck:
        plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        plan = [(width, 3, stride), (width, 3, 1)]
    shortcut, outputs = x, plan[-1][0]
    if stride > 1 or x.shape[-1] != outputs:
        names = f"{name}.downsample.0", f"{name}.downsample.1"
        shortcut = layers.conv_norm(x, names, outputs, 1, stride, relu=False)
    for i, layer in enumerate(plan, start=1):
        names = f"{name}.conv{i}", f"{name}.bn{i}"
        x = layers.conv_norm(x, names, *layer, shortcut=shortcut if i == len(plan) else None)
    return x


class ResNet(Backbone):
    """A residual network.

    Attributes:
        depths: The number of blocks in each of the four stages.
        widths: The channels of each stage.
        bottleneck: Which kind of block to use.
    """

    depths: tuple[int, ...] = (3, 4, 6, 3)
    widths: tuple[int, ...] = (64, 128, 256, 512)
    bottleneck: bool = False
    head_name = "fc"
    min_image_size = 1

    def stem(self, images: FeatureMap, layers: Layers) -> FeatureMap:
        x = layers.conv_norm(images.astype(self.dtype), ("conv1", "bn1"), 64, 7, 2)
        return layers.ops.max_pool(x)

    def blocks(self) -> list[Block]:
        return [
            functools.partial(
                _apply_block,
                name=f"layer{stage + 1}.{i}",
                width=self.widths[stage],
                stride=2 if stage > 0 and i == 0 else 1,
                bottleneck=self.bottleneck,
            )
            for stage, depth in enumerate(self.depths)
            for i in range(depth)
        ]

    def get_timm_config(self, image_size: int) -> dict[str, Any]:
        basic = "resnet34" if self.depths == (3, 4, 6, 3) else "resnet18"
        return {
            "architecture": "resnet50" if self.bottleneck else basic,
            "model_args": {"layers": self.depths, "channels": self.widths},
        }


resnet6 = functools.partial(ResNet, depths=(1, 1, 0, 0), widths=(16, 32, 32, 32))
resnet18 = functools.partial(ResNet, depths=(2, 2, 2, 2))
resnet34 = functools.partial(ResNet, depths=(3, 4, 6, 3))
resnet50 = functools.partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True)

"""The base class of the built-in models: a stem, a sequence of blocks, and a linear head."""

import collections
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd.models.layers import Layers
from sslkd.models.ops.reference import FeatureMap, promote_to_float32

type Variables = dict[str, Any]
"""Flax's collections, such as `params` and `batch_stats`."""

type Block = Callable[[FeatureMap, Layers], FeatureMap]


class Backbone(nn.Module):
    """Returns logits and pooled features. A subclass implements `stem`, `blocks` and `pool`.

    Attributes:
        num_classes: The number of logits.
        dropout: The dropout rate before the head.
        dtype: The dtype of activations. Parameters, statistics and logits stay in float32.
        backend: A key of `sslkd.models.ops.BACKENDS`, or `"auto"` to select by hardware.
        fused_attention: Whether attention in bfloat16 uses cuDNN's kernel.
        frozen_blocks: The number of blocks that form, with the stem, a trunk shared by all members.
        part: `"whole"`, `"trunk"`, or `"branch"` for the layers after the trunk.
    """

    num_classes: int
    dropout: float = 0.0
    dtype: Any = jnp.float32
    backend: str = "auto"
    fused_attention: bool = False
    frozen_blocks: int = 0
    part: str = "whole"
    head_name: ClassVar[str]
    min_image_size: ClassVar[int] = 32
    has_feature_map: ClassVar[bool] = True

    def stem(self, images: FeatureMap, layers: Layers) -> FeatureMap:
        """Applies the layers before the first block to `images`, which are at least float32."""
        raise NotImplementedError

    def blocks(self) -> list[Block]:
        """Returns the blocks in order. Each creates its layers when it is called."""
        raise NotImplementedError

    def pool(self, x: FeatureMap, layers: Layers) -> Float[Array, "B D"]:
        """Returns the input of the head."""
        return promote_to_float32(x).mean((1, 2))

    def get_timm_config(self, image_size: int) -> dict[str, Any]:
        """Returns the `architecture` and `model_args` with which timm builds this model."""
        raise NotImplementedError

    def get_attention_shape(self, image_size: int) -> tuple[int, int, int] | None:
        """Returns the token count, head count and head size, or None without attention."""
        return None

    @nn.nowrap
    def split(self) -> tuple[Self | None, Self]:
        """Returns the trunk, or None, and the branch. They partition the model's variables."""
        if not self.frozen_blocks:
            return None, self
        return self.clone(part="trunk"), self.clone(part="branch")

    @nn.nowrap
    def get_layer_depths(self) -> dict[str, int]:
        """Returns the number of blocks after each top-level module, by module name."""
        images = jnp.zeros((1, self.min_image_size, self.min_image_size, 3))
        init = functools.partial(self.init, jax.random.key(0), mutable=True)
        preceding = jax.eval_shape(init, images)["intermediates"]["preceding_modules"]
        return collections.Counter(name for modules in preceding for name in modules)

    @nn.compact
    def __call__(self, x: FeatureMap, train: bool = False) -> Any:
        fused_attention = self.fused_attention and not self.is_initializing()
        layers = Layers.create(self.backend, train, self.dtype, fused_attention=fused_attention)
        blocks, boundary = self.blocks(), self.frozen_blocks
        if self.part != "branch":
            x = self.stem(x.astype(jnp.promote_types(self.dtype, jnp.float32)), layers)
        parts = {"whole": blocks, "trunk": blocks[:boundary], "branch": blocks[boundary:]}
        for block in parts[self.part]:
            if self.is_initializing():
                module_names = dict.fromkeys(self.variables.get("params", ()))
                self.sow("intermediates", "preceding_modules", module_names)
            x = block(x, layers)
        if self.part == "trunk":
            return x
        features = promote_to_float32(self.pool(x, layers))
        head_input = nn.Dropout(self.dropout, deterministic=not train)(features)
        pytorch_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        head = nn.Dense(self.num_classes, kernel_init=pytorch_init, name=self.head_name)
        return head(head_input), features

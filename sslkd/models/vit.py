"""The vision transformer of DINOv2 (Oquab et al. 2024). Its tokens are a map of one column."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd.models.backbone import Backbone, Block
from sslkd.models.layers import Layers
from sslkd.models.ops.reference import FeatureMap

PATCH, HEAD_WIDTH = 14, 64


def _apply_block(
    x: FeatureMap, layers: Layers, *, name: str, output_count: int | None
) -> FeatureMap:
    """A transformer block that returns its first `output_count` tokens, or all for None."""
    batch, token_count, _, width = x.shape
    qkv = layers.layer_norm_dense(x, (f"{name}.norm1", f"{name}.attn.qkv"), 3 * width)
    qkv = qkv.reshape(batch, token_count, 3, width // HEAD_WIDTH, HEAD_WIDTH)
    (queries, keys, values), x = jnp.unstack(qkv, axis=2), x[:, :output_count]
    y = layers.ops.dot_product_attention(queries[:, :output_count], keys, values).reshape(x.shape)
    x = layers.dense_residual(y, (f"{name}.attn.proj", f"{name}.ls1"), x)
    return layers.mlp_residual(x, (f"{name}.norm2", f"{name}.mlp", f"{name}.ls2"), x)


class ViT(Backbone):
    """ViT-S/14 by default: `depth` blocks of `width` channels, classified by the class token."""

    depth: int = 12
    width: int = 384
    head_name = "head"
    min_image_size = PATCH
    has_feature_map = False

    def stem(self, images: FeatureMap, layers: Layers) -> FeatureMap:
        patches = layers.patchify(images, "patch_embed.proj", self.width, PATCH)
        x = patches.reshape(patches.shape[0], -1, self.width)
        small = nn.initializers.normal(0.02)
        token = self.param("cls_token", small, (1, 1, self.width))
        x = jnp.concatenate([jnp.broadcast_to(token, x[:, :1].shape), x], 1)
        x += self.param("pos_embed", small, (1, *x.shape[1:]))
        return x[:, :, None]

    def blocks(self) -> list[Block]:
        token_counts = [*[None] * (self.depth - 1), 1]  # The head reads only the class token.
        return [
            functools.partial(_apply_block, name=f"blocks.{i}", output_count=count)
            for i, count in enumerate(token_counts)
        ]

    def pool(self, x: FeatureMap, layers: Layers) -> Float[Array, "B D"]:
        return layers.layer_norm(x[:, :1], "norm")[:, 0, 0]

    def get_attention_shape(self, image_size: int) -> tuple[int, int, int]:
        return (image_size // PATCH) ** 2 + 1, self.width // HEAD_WIDTH, HEAD_WIDTH

    def get_timm_config(self, image_size: int) -> dict[str, Any]:
        sizes = {
            "depth": self.depth,
            "embed_dim": self.width,
            "num_heads": self.width // HEAD_WIDTH,
        }
        arguments = {"img_size": image_size, **sizes}
        return {"architecture": "vit_small_patch14_dinov2", "model_args": arguments}


def resize_position_embeddings(
    table: Float[Array, "1 M D"], tokens: int
) -> Float[Array, "1 tokens D"]:
    """Resamples position embeddings to `tokens` entries, as timm does."""
    old, new = (round((count - 1) ** 0.5) for count in (table.shape[1], tokens))
    grid = jax.image.resize(table[0, 1:].reshape(old, old, -1), (new, new, table.shape[2]), "cubic")
    return jnp.concatenate([table[:, :1], grid.reshape(1, new * new, -1)], 1)

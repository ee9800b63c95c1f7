"""Small networks that some methods train beside the classifier. None is used for inference."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sslkd.data.augment import Views
from sslkd.models.layers import Layers
from sslkd.models.ops.reference import FeatureMap
from sslkd.terms import l2_normalize

LATENT_SIZE = 100
"""The size of the generator's input vector."""

_SEED_SIDE, _MAX_DOUBLINGS = 4, 4  # Images are generated at up to 64 px.


class ProjectionHead(nn.Module):
    """Two layers with a ReLU between them. If `normalize_output`, the output has length 1."""

    outputs: int
    normalize_output: bool = False

    @nn.compact
    def __call__(self, features: Float[Array, "B D"], train: bool) -> Float[Array, "B outputs"]:
        hidden = nn.relu(nn.Dense(min(features.shape[1], 512), name="hidden")(features))
        output = nn.Dense(self.outputs, name="output")(hidden)
        return l2_normalize(output) if self.normalize_output else output


def _count_doublings(image_size: int) -> int:
    return int(np.clip(np.log2(image_size / _SEED_SIDE), 1, _MAX_DOUBLINGS))


def _resize(images: FeatureMap, side: int) -> FeatureMap:
    return jax.image.resize(images, (len(images), side, side, 3), "bilinear")


def _downsample(images: FeatureMap) -> FeatureMap:
    return _resize(images, _SEED_SIDE << _count_doublings(images.shape[1]))


def match_generator_resolution(images: FeatureMap) -> FeatureMap:
    """Blurs real images to the generator's resolution, so that sharpness does not identify them."""
    return _resize(_downsample(images), images.shape[1])


class Generator(nn.Module):
    """Maps latent vectors to images with the size and the value range of `views`."""

    views: Views
    backend: str = "auto"

    @nn.compact
    def __call__(self, noise: Float[Array, "B LATENT_SIZE"], train: bool) -> FeatureMap:
        layers, doublings = Layers.create(self.backend, train), _count_doublings(self.views.size)
        x = nn.Dense(_SEED_SIDE**2 * (8 << doublings), name="seed")(noise)
        x = layers.norm_relu(x.reshape(len(noise), _SEED_SIDE, _SEED_SIDE, -1), "norm")
        for i in range(doublings):
            x = x.repeat(2, axis=1).repeat(2, axis=2)
            x = layers.conv_norm(x, (f"conv{i}", f"norm{i}"), x.shape[-1] // 2, 3)
        pixels = 255 * nn.sigmoid(layers.dense(x, "colours", 3))
        return self.views.normalize(_resize(pixels, self.views.size))


class Encoder(nn.Module):
    """Returns the mean and the log variance of each image's latent vector."""

    backend: str = "auto"

    @nn.compact
    def __call__(self, images: FeatureMap, train: bool) -> list[Float[Array, "B LATENT_SIZE"]]:
        layers, x = Layers.create(self.backend, train), _downsample(images)
        for i in range(_count_doublings(images.shape[1])):
            x = layers.conv_norm(x, (f"conv{i}", f"norm{i}"), 16 << i, 3, 2)
        output = nn.Dense(2 * LATENT_SIZE, kernel_init=nn.initializers.zeros, name="output")
        return jnp.split(output(x.reshape(len(x), -1)), 2, axis=1)


class LabelGraphNetwork(nn.Module):
    """Computes the classifier's kernel by two graph convolutions over the classes."""

    width: int

    @nn.compact
    def __call__(
        self, graph: Float[Array, "C C"], template: Float[Array, "D C"], train: bool
    ) -> Float[Array, "D C"]:
        initializer = nn.initializers.normal(self.width**-0.5)
        first = self.param("first", initializer, (len(graph), self.width))
        second = self.param("second", initializer, (self.width, len(template)))
        return (graph @ nn.leaky_relu(graph @ first, 0.2) @ second).T

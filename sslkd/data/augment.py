"""Views of stored images, cut on the device. Crop, rotation and flips are one bilinear gather."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8, UInt32

from sslkd.data.randaugment import distort

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

type AnyArray = Any
"""An array of NumPy's on the host, or of JAX's on the device."""


class Images(NamedTuple):
    """Images as the store keeps them: each row-major, with its own height and width."""

    pixels: UInt8[AnyArray, "B P 3"]
    sizes: Int[AnyArray, "B 2"]

    def take(self, index: Int[AnyArray, " B"]) -> Images:
        """The images at `index`."""
        return Images(self.pixels[index], self.sizes[index])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Views:
    """Turns stored images into normalized squares.

    Attributes:
        size: The side of a view, in stored pixels.
        mean: Of each channel, on a scale of 0 to 1.
        std: Likewise.
        crop: Whether a training view lies anywhere in the image, and not at its centre.
        rotation: The largest turn either way, in degrees.
        flip_horizontal: Whether left and right are swapped half of the time.
        flip_vertical: Likewise for top and bottom.
        zoom: A training view is enlarged or shrunk by a factor of up to 1 + `zoom`.
        jitter: The most that its saturation, contrast and brightness change, as a share. Each
            channel's gain changes by a quarter of that.
    """

    size: int
    mean: Sequence[float] = IMAGENET["mean"]
    std: Sequence[float] = IMAGENET["std"]
    crop: bool = True
    rotation: float = 180.0
    flip_horizontal: bool = True
    flip_vertical: bool = True
    zoom: float = 0.0
    jitter: float = 0.0

    def center_crop(self, images: Images) -> Float[Array, "B S S 3"]:
        """The central crop, for evaluation."""

        def view(pixels: UInt8[Array, "P 3"], size: Int[Array, " 2"]) -> UInt8[Array, "S S 3"]:
            top, left = self._central_corner(size).astype(int)
            grid = jnp.arange(self.size)
            return pixels[(top + grid[:, None]) * size[1] + left + grid]

        return self.normalize(jax.vmap(view)(*images))

    def augment_center_crop(self, images: Images, keys: PRNGKeyArray) -> Float[Array, "B S S 3"]:
        """The central crop, turned and flipped with one key an image, for pseudo-labeling."""
        return dataclasses.replace(self, crop=False, zoom=0, jitter=0).augmented(images, keys)

    def augmented(self, images: Images, keys: PRNGKeyArray) -> Float[Array, "B S S 3"]:
        """A random crop, turned and flipped with one key an image: the paper's strong view."""
        return self.normalize(self._cut(images, keys))

    def distorted(self, images: Images, keys: PRNGKeyArray) -> Float[Array, "B S S 3"]:
        """An augmented view after RandAugment and Cutout: what FixMatch calls strong."""
        cut_keys, keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        pixels = jax.lax.optimization_barrier(jnp.round(self._cut(images, cut_keys)))
        return self.normalize(jax.vmap(distort)(pixels, keys))

    def upright(self, images: Images, keys: PRNGKeyArray) -> Float[Array, "B S S 3"]:
        """A random crop, neither turned nor flipped."""
        still = dataclasses.replace(self, rotation=0, flip_horizontal=False, flip_vertical=False)
        return still.augmented(images, keys)

    def turned(self, images: Images, keys: PRNGKeyArray) -> Float[Array, "B S S 3"]:
        """An upright view after those flips and quarter turns that the settings allow."""
        toss = functools.partial(jax.random.bernoulli, shape=(3, 1, 1, 1))
        upright_keys, keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        x, tosses = self.upright(images, upright_keys), jax.vmap(toss, out_axes=1)(keys)
        x = jnp.where(tosses[0] & self.flip_vertical, x[:, ::-1], x)
        x = jnp.where(tosses[1] & self.flip_horizontal, x[:, :, ::-1], x)
        return jnp.where(tosses[2] & (self.rotation >= 90), jnp.rot90(x, axes=(1, 2)), x)

    def _cut(self, images: Images, keys: PRNGKeyArray) -> Float[Array, "B S S 3"]:
        rows, columns = jax.vmap(self._coordinates)(images.sizes, keys)
        pixels = jax.vmap(_sample)(_pack(images.pixels), images.sizes, rows, columns)
        return jax.vmap(self._jittered)(pixels, keys) if self.jitter else pixels

    def _jittered(self, pixels: Float[Array, "S S 3"], key: PRNGKeyArray) -> Float[Array, "S S 3"]:
        # The key's first six numbers place the view.
        changes = self.jitter * jax.random.uniform(key, (12,), minval=-1)[6:]
        (saturation, contrast, brightness), gains = 1 + changes[:3], 1 + changes[3:] / 4
        for factor, axes in (saturation, 2), (contrast, (0, 1)):
            mean = pixels.mean(axes, keepdims=True)
            pixels = mean + factor * (pixels - mean)
        return jnp.clip(pixels * brightness * gains[None, None], 0, 255)

    def _central_corner(self, size: Int[Array, " 2"]) -> Float[Array, " 2"]:
        return jnp.round((size - self.size) / 2)

    def _coordinates(
        self, size: Int[Array, " 2"], key: PRNGKeyArray
    ) -> tuple[Float[Array, "S S"], Float[Array, "S S"]]:
        """The row and column in the image of each pixel of a random view."""
        place, flip, turn, zoom = jnp.split(jax.random.uniform(key, (6,)), [2, 4, 5])
        corner = jnp.floor(place * (size - self.size + 1))
        centre = (corner if self.crop else self._central_corner(size)) + (self.size - 1) / 2
        allowed = jnp.array([self.flip_vertical, self.flip_horizontal])
        steps = jnp.where(allowed & (flip < 0.5), -1, 1) * (1 + self.zoom) ** (2 * zoom - 1)
        angle = jnp.deg2rad(self.rotation) * (2 * turn[0] - 1)
        # Without the barrier, XLA would take the sine and cosine once for every pixel.
        centre, steps, sin, cos = jax.lax.optimization_barrier(
            (centre, steps, jnp.sin(angle), jnp.cos(angle))
        )
        grid = jnp.arange(self.size) - (self.size - 1) / 2
        down, right = steps[0] * grid[:, None], steps[1] * grid
        return centre[0] + cos * down - sin * right, centre[1] + sin * down + cos * right

    def normalize(self, values: Array) -> Float[Array, "B S S 3"]:
        """Standardizes values from 0 to 255."""
        mean, std = (255 * jnp.array(x).reshape(1, 1, 1, 3) for x in (self.mean, self.std))
        return (values - mean) / std


def _pack(pixels: UInt8[Array, "... 3"]) -> UInt32[Array, "..."]:
    """Each pixel as one number, which takes a third of the reads to gather."""
    channels = [pixels[..., i].astype(jnp.uint32) << 8 * i for i in range(3)]
    return jax.lax.optimization_barrier(functools.reduce(jnp.bitwise_or, channels))


def _sample(
    pixels: UInt32[Array, " P"],
    size: Int[Array, " 2"],
    rows: Float[Array, "S S"],
    columns: Float[Array, "S S"],
) -> Float[Array, "S S 3"]:
    """Bilinear samples of one image, mirrored at its edges."""

    def neighbours(position: Float[Array, "S S"], length: Int[Array, ""]) -> list[tuple]:
        # One reflection is enough: a view reaches less than its own side beyond the image.
        position = jnp.maximum(position, -1 - position)
        position = jnp.clip(jnp.minimum(position, 2 * length - 1 - position), 0, length - 1)
        low = position.astype(jnp.int32)
        return [(low, 1 + low - position), (jnp.minimum(low + 1, length - 1), position - low)]

    corners = [
        (pixels.at[row * size[1] + column].get(mode="promise_in_bounds"), height * width)
        for row, height in neighbours(rows, size[0])
        for column, width in neighbours(columns, size[1])
    ]
    corners = jax.lax.optimization_barrier(corners)
    channels = [sum(share * (rgb >> 8 * i & 255) for rgb, share in corners) for i in range(3)]
    return jnp.stack(channels, -1)

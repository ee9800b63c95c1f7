"""Batches of image numbers, and the feed that has their pixels on the device in time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Int

from sslkd.data.augment import Images


def split_into_batches(rows: Int[np.ndarray, " N"], size: int) -> Int[np.ndarray, "steps B"]:
    """`rows` cut into batches. The last one wraps around, so it too holds only real images."""
    return np.resize(rows, (math.ceil(len(rows) / size), size))


def put_on_devices(tree: Any, sharding: Sharding) -> Any:
    """Places arrays that every process holds alike, with no traffic between processes."""
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


class DeviceLoader:
    """Serves stored images from the device if they are `resident`, else streamed through Grain."""

    def __init__(self, images: Images, sharding: Sharding, *, resident: bool) -> None:
        self._sharding, self._resident = sharding, resident
        self._images = put_on_devices(images, sharding) if resident else images

    def shapes(self, count: int) -> Images:
        """The shapes of what comes with a request for `count` images."""
        count = len(self._images.sizes) if self._resident else count
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype, sharding=self._sharding),
            self._images,
        )

    def __call__(self, requests: Sequence[np.ndarray]) -> Iterator[tuple[Images, np.ndarray]]:
        """For each array of image numbers, images on the device and where in them those lie."""
        if self._resident:
            return ((self._images, rows.astype(np.int32)) for rows in requests)
        stream = grain.MapDataset.source(requests).map(self._fetch)
        return iter(stream.to_iter_dataset(grain.ReadOptions(2, prefetch_buffer_size=2)))

    def _fetch(self, rows: Any) -> tuple[Images, np.ndarray]:
        index = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
        return put_on_devices(self._images.take(rows.ravel()), self._sharding), index

"""How to normalize images for a model that has no pretrained weights to say so."""

import numpy as np
from jaxtyping import Int

from sslkd.data.store import ImageStore

_SAMPLE = 1024


def channel_statistics(store: ImageStore, rows: Int[np.ndarray, " N"]) -> dict[str, list[float]]:
    """The `mean` and `std` of each channel on a scale of 0 to 1, over an even sample of `rows`."""
    histograms = np.zeros((3, 256))
    for row in rows[:: -(-len(rows) // _SAMPLE)]:
        channels = store.pixels[row, : store.sizes[row].prod()].T
        histograms += [np.bincount(channel, minlength=256) for channel in channels]
    shares, levels = histograms / histograms[0].sum(), np.arange(256) / 255
    mean = (shares * levels).sum(1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return {"mean": mean.tolist(), "std": np.maximum(std, 1 / 255).tolist()}

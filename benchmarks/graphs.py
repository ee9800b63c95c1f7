"""The time and memory that each graph method takes to label a pool, beside the forward passes.

python benchmarks/graphs.py METHOD [--images 25000] [--features 6144]
"""

import argparse
import time

import numpy as np

from sslkd import hardware
from sslkd.methods import METHODS
from sslkd.methods.pool import Pool

CLASS_COUNT = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["label_propagation", "graphxnet", "hgcn"])
    parser.add_argument("--images", type=int, default=25_000)
    parser.add_argument("--features", type=int, default=3 * 2048, help="three ResNet-50s'")
    args = parser.parse_args()
    rng, truth = np.random.default_rng(0), np.arange(args.images) % CLASS_COUNT
    features = rng.standard_normal((args.images, args.features), np.float32)
    for c, centre in enumerate(rng.standard_normal((CLASS_COUNT, args.features), np.float32)):
        features[c::CLASS_COUNT] += 0.2 * centre
    features /= np.sqrt(np.einsum("nd,nd->n", features, features))[:, None]
    pool = Pool.from_labels(np.where(rng.random(args.images) < 0.05, truth, -1), CLASS_COUNT)
    started = time.perf_counter()
    shares = METHODS[args.method]().propagate(features, pool.targets)
    print(
        f"{args.method}: {time.perf_counter() - started:.0f} s, "
        f"{hardware.get_peak_memory() / 1e9:.2f} GB, {np.mean(shares.argmax(1) == truth):.1%} right"
    )


if __name__ == "__main__":
    main()

"""One network's FixMatch step in PyTorch, arranged as the USB toolkit arranges it.

Pillow augments in a loader's processes, and all three views take one pass. A worker for compare.py.
"""

import os

import numpy as np
import torch
from PIL import Image
from pillow_augment import distort
from pytorch_baseline import (
    CLASS_COUNT,
    DEVICE,
    create_model,
    describe_setup,
    enable_cuda_tuning,
    normalize,
)
from torch.nn import functional as F
from torchvision.transforms import v2

from sslkd.experiments.worker_process import Benchmark, serve_benchmarks


class Triples(torch.utils.data.IterableDataset):
    """A labeled image's weak view, and an unlabeled one's weak and strong views."""

    def __init__(self, size: int) -> None:
        shape = size * 5 // 4, size * 5 // 3, 3
        self.image = Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype="u1"))
        rotation = v2.RandomRotation(180, v2.InterpolationMode.BILINEAR)
        self.weak = v2.Compose([v2.RandomCrop(size), v2.RandomHorizontalFlip(), rotation])

    def __iter__(self):
        while True:
            x, weak, strong = (self.weak(self.image) for _ in range(3))
            yield np.stack([x, weak, distort(strong)])


def prepare_benchmark(
    task: str,
    variant: str,
    timm_config: dict,
    member_count: int,
    image_size: int,
    batch_size: int,
    dtype: str,
) -> Benchmark:
    """`variant` is `eager` or `compile`."""
    if member_count > 1 or task != "train" or variant not in ("eager", "compile"):
        raise ValueError("This baseline trains one network, in the variants eager and compile.")
    enable_cuda_tuning()
    net = create_model(timm_config)
    net = net.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True)
    forward = torch.compile(net) if variant == "compile" else net
    # On a CPU, a loader's processes would take their time from the step.
    workers = 0 if DEVICE.type == "cpu" else min(8, os.process_cpu_count())
    # Spawned loader processes exit with this one; those of a fork server would outlive it.
    options = {"num_workers": workers, "multiprocessing_context": "spawn" if workers else None}
    batches = iter(torch.utils.data.DataLoader(Triples(image_size), batch_size, **options))
    labels = torch.randint(CLASS_COUNT, (batch_size,), device=DEVICE)

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            pixels = next(batches).to(DEVICE).permute(1, 0, 4, 2, 3).flatten(0, 1)
            with torch.autocast(DEVICE.type, torch.bfloat16, dtype == "bfloat16"):
                labeled, weak, strong = forward(normalize(pixels)).float().chunk(3)
            confidence, pseudo_labels = weak.detach().softmax(-1).max(-1)
            unlabeled_loss = (confidence >= 0.95) * F.cross_entropy(
                strong, pseudo_labels, reduction="none"
            )
            optimizer.zero_grad()
            (F.cross_entropy(labeled, labels) + unlabeled_loss.mean()).backward()
            optimizer.step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return run_steps, lambda: describe_setup(dtype)


if __name__ == "__main__":
    serve_benchmarks(prepare_benchmark)

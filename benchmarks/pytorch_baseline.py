"""sslkd's step and prediction in PyTorch, in each of the ways that could be the fastest.

This is a worker for compare.py. It imports no JAX, so it may run in another environment.
"""

import copy
import functools
import math
from collections.abc import Callable

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sslkd.experiments.worker_process import Benchmark, serve_benchmarks

CLASS_COUNT = 7
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def augment(pixels: Tensor, size: int) -> Tensor:
    """A random crop, rotation and flips of each image, as one bilinear sample."""
    batch, _, height, width = pixels.shape
    down, right, flip_y, flip_x, rotation = torch.rand(5, batch, device=DEVICE)
    cos, sin = torch.cos(2 * math.pi * rotation), torch.sin(2 * math.pi * rotation)
    x, y, w, h = (flip_x - 0.5).sign(), (flip_y - 0.5).sign(), size / width, size / height
    entries = [w * cos * x, w * sin * y, (1 - w) * (2 * right - 1)]
    entries += [-h * sin * x, h * cos * y, (1 - h) * (2 * down - 1)]
    grid = F.affine_grid(torch.stack(entries, 1).view(-1, 2, 3), [batch, 3, size, size], False)
    return normalize(F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False))


def normalize(pixels: Tensor) -> Tensor:
    return ((pixels - 115.0) / 58.0).contiguous(memory_format=torch.channels_last)


def ensemble_loss(
    logits: Tensor, labels: Tensor, weights: Tensor, temperature: float = 1.0
) -> Tensor:
    """The sum over members of weighted cross-entropy and distillation, for logits [K, B, C]."""
    teacher = (logits.detach().mean(0) / temperature).softmax(-1)
    cross_entropy = -(F.one_hot(labels, len(weights)) * weights * logits.log_softmax(-1)).sum(-1)
    distillation = -(teacher * (logits / temperature).log_softmax(-1)).sum(-1)
    return (cross_entropy + temperature**2 * distillation).mean(1).sum()


def fold_batch_norms(model: nn.Module) -> nn.Module:
    """Folds each batch normalization into the convolution that was registered just before it."""
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (name, conv), (after, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, after, getattr(norm, "act", nn.Identity()))
    return model


def make_ensemble(models: list[nn.Module], variant: str) -> tuple[Callable, list[Tensor]]:
    """A function from a view for each member to logits [K, B, C], and its parameters."""
    if "stacked" in variant:
        params, buffers = torch.func.stack_module_state(models)
        meta_model = copy.deepcopy(models[0]).to("meta")
        call = torch.vmap(
            lambda p, b, x: torch.func.functional_call(meta_model, (p, b), x),
            randomness="different",
        )
        call = torch.compile(call) if "compile" in variant else call
        return lambda views: call(params, buffers, torch.stack(views)), list(params.values())
    parameters = [p for model in models for p in model.parameters()]
    nets = [torch.compile(model) if "compile" in variant else model for model in models]
    if "streams" in variant:
        streams = [torch.cuda.Stream() for _ in nets]
        return functools.partial(apply_on_streams, nets, streams), parameters
    return lambda views: torch.stack([f(x) for f, x in zip(nets, views, strict=True)]), parameters


def apply_on_streams(
    nets: list[Callable], streams: list[torch.Stream], views: list[Tensor]
) -> Tensor:
    """Each member on a CUDA stream of its own, which autograd keeps for the backward pass."""
    main, logits = torch.cuda.current_stream(), []
    for net, stream, view in zip(nets, streams, views, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            logits.append(net(view))
    for stream in streams:
        main.wait_stream(stream)
    return torch.stack(logits)


def capture_cuda_graph(step: Callable[[], object]) -> Callable[[], object]:
    """Captures `step` as one CUDA graph, and returns the function that replays it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda step=step: graph.replay()  # `step` keeps the graph's tensors allocated.


def create_model(timm_config: dict) -> nn.Module:
    """Builds the model that `Backbone.get_timm_config` describes."""
    architecture, model_args = timm_config["architecture"], timm_config["model_args"]
    return timm.create_model(architecture, num_classes=CLASS_COUNT, drop_rate=0.5, **model_args)


def enable_cuda_tuning() -> None:
    """Enables cuDNN's autotuning and TF32 products, which are both JAX's defaults."""
    if DEVICE.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")


def describe_setup(dtype: str) -> dict[str, str]:
    return {"version": f"PyTorch {torch.__version__}", "device": DEVICE.type, "dtype": dtype}


def prepare_benchmark(
    task: str,
    variant: str,
    timm_config: dict,
    member_count: int,
    image_size: int,
    batch_size: int,
    dtype: str,
) -> Benchmark:
    """`variant` is `float32`, the untuned loop, or options as in compare.GPU_VARIANTS."""
    tuned, precision = variant != "float32", getattr(torch, dtype)
    if tuned:
        enable_cuda_tuning()
    torch._dynamo.config.recompile_limit = 64
    layout = torch.channels_last if tuned else torch.contiguous_format
    models = [create_model(timm_config) for _ in range(member_count)]
    if task == "predict":
        models = [fold_batch_norms(m.eval()).to(precision) if tuned else m.eval() for m in models]
        torch._inductor.config.freezing = True  # Packs weights and fuses each convolution's tail.
    forward, parameters = make_ensemble(
        [m.to(DEVICE, memory_format=layout) for m in models], variant
    )
    optimizer = torch.optim.Adam(
        parameters, 1e-4, fused=tuned or None, capturable="graph" in variant
    )
    short = image_size * 5 // 4
    store = torch.randint(256, (8 * batch_size, 3, short, short * 4 // 3), dtype=torch.uint8).to(
        DEVICE
    )
    labels, weights = (
        torch.randint(CLASS_COUNT, (len(store),)).to(DEVICE),
        torch.rand(CLASS_COUNT).to(DEVICE),
    )

    def train() -> None:
        index = torch.randint(len(store), (batch_size,), device=DEVICE)
        pixels = store[index].float()
        views = [augment(pixels, image_size).contiguous(memory_format=layout) for _ in models]
        mixed = tuned and precision != torch.float32
        with torch.autocast(DEVICE.type, torch.bfloat16, mixed, cache_enabled=False):
            logits = forward(views)
        optimizer.zero_grad()
        ensemble_loss(logits.float(), labels[index], weights).backward()
        optimizer.step()

    @torch.no_grad()
    def predict() -> None:
        view = normalize(store[:batch_size, :, :image_size, :image_size])
        view = view.contiguous(memory_format=layout)
        forward([view.to(precision) if tuned else view] * member_count).float().mean(0).softmax(-1)

    step = train if task == "train" else predict
    replay = capture_cuda_graph(step) if "graph" in variant else step

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            replay()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return run_steps, lambda: describe_setup(dtype)


if __name__ == "__main__":
    serve_benchmarks(prepare_benchmark)

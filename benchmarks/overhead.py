"""What a method's step costs beyond its passes through the classifier, which are timed bare.

python benchmarks/overhead.py [--methods fixmatch vat] [--set model.name=resnet18]

On a CPU, run it with the allocator's settings that docs/performance.md gives for it.
"""

import argparse
import functools
import statistics
import timeit
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

import sslkd
from sslkd import hardware
from sslkd.config import apply_overrides, validate_config
from sslkd.experiments.benchmark_worker import CLASS_COUNT, make_trainer, plan_steps
from sslkd.models import build_model

# Each method's passes, in batches. A "learn" pass goes back to the weights, and a "probe" back to
# the images; "teach" normalizes by the batch, and "guess" by the running statistics.
PASSES = {
    "ensemble_distillation": [("learn", 1)],
    "self_training": [("learn", 1)],
    **{name: [("learn", 2)] for name in ("pseudo_label", "temporal_ensembling", "splal")},
    **{name: [("learn", 4)] for name in ("pi_model", "tcse")},
    "mean_teacher": [("learn", 2), ("teach", 2)],
    "src_mt": [("learn", 4), ("teach", 4)],
    "ss_dcgan": [("learn", 3), ("probe", 1)],
    **{x: [("learn", 2), ("guess", 1)] for x in ("fixmatch", "flexmatch", "freematch", "faxmatch")},
    "comatch": [("learn", 3), ("guess", 1)],
    **{x: [("learn", 2), ("guess", 1), ("teach", 1)] for x in ("fixmatch_ls", "refixmatch_ls")},
}
HEADER = "| Method | Step, ms | Passes, ms | Ratio (range) |\n|---|---|---|---|"


def bare_pass(config: ConfigDict, kind: str, batches: int) -> Callable[[], object]:
    """One such pass of one network."""
    model, key, side = (
        build_model(config.model, CLASS_COUNT),
        jax.random.key(0),
        config.data.image_size,
    )
    images = jax.random.normal(key, (batches * config.train.batch_size, side, side, 3))
    variables = sslkd.jit(model.init)(key, images[:1])

    def total(params: dict, images: jax.Array) -> jax.Array:
        train = kind in ("learn", "teach")
        (logits, _), _ = model.apply(
            variables | {"params": params}, images, train, rngs=key, mutable="batch_stats"
        )
        return jnp.square(logits).sum()

    backward = {"learn": jax.grad(total), "probe": jax.grad(total, 1)}
    compiled = sslkd.jit(backward.get(kind, total))
    return functools.partial(compiled, variables["params"], images)


def time_pass(dispatch: Callable[[], object], repeats: int) -> float:
    """The seconds that a pass takes. Like steps, its repeats do not wait for the host."""
    started = timeit.default_timer()
    jax.block_until_ready([dispatch() for _ in range(repeats)])
    return (timeit.default_timer() - started) / repeats


def measure(base: ConfigDict, methods: Iterable[str], count: int = 3) -> Iterator[str]:
    """A line of a table for each method. Its step and its passes take `count` turns."""
    hardware.cache_compilations()
    base, key = apply_overrides(base, {"ensemble.size": 1}), jax.random.key(0)
    bare = functools.cache(functools.partial(bare_pass, base))
    repeats = 1 if hardware.is_cpu_backend() else 32
    for name in methods:
        config = apply_overrides(base, {"method.name": name})
        trainer = make_trainer(config)
        trainer.compile()
        state, lessons, turns = trainer.init(key), plan_steps(config, trainer, repeats), []
        for _ in range(1 + count):
            started = timeit.default_timer()
            state, _ = trainer.train(state, lessons, key, 0)
            step = (timeit.default_timer() - started) / repeats
            turns.append((step, sum(time_pass(bare(*x), repeats) for x in PASSES[name])))
        step, passes = (1000 * statistics.median(x) for x in zip(*turns[1:], strict=True))
        ratios = sorted(a / b for a, b in turns[1:])
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        yield f"| `{name}` | {step:,.1f} | {passes:,.1f} | {spread} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=PASSES, choices=PASSES)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    config = validate_config(sslkd.get_config("isic2018", dict(x.split("=", 1) for x in args.set)))
    print(HEADER)
    for line in measure(config, args.methods, args.turns):
        print(line, flush=True)


if __name__ == "__main__":
    main()

"""A finished run, opened for prediction. It needs the run folder and nothing else."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from sslkd import hardware
from sslkd.config import apply_overrides, validate_config
from sslkd.data.augment import Images, Views
from sslkd.data.images import ImageSource, ResizeSpec, require_images
from sslkd.data.store import decode_batches
from sslkd.data.tasks import make_task
from sslkd.ensemble import Variables, split_variables
from sslkd.errors import UserError
from sslkd.evaluation.inference import (
    MAX_UNROLLED_MEMBERS,
    choose_execution,
    make_forward,
    prediction_batch_size,
    prefetch_to_host,
)
from sslkd.fused_attention import enable_fused_attention
from sslkd.models import build_model
from sslkd.runs.run_directory import RunDirectory


class TrainedEnsemble:
    """The ensemble of a finished run.

    Attributes:
        classes: The name of each column of a prediction.
        config: The run's resolved config.
        folder: The run's files.
        model: The Flax module of one member.
        task: What the logits mean.
        views: The crop and the normalization that the members expect.
    """

    def __init__(self, folder: RunDirectory, *, fast: bool = False) -> None:
        folder.require_finished()
        manifest = folder.read_manifest()
        self.folder, self.classes = folder, list(manifest["classes"])
        self.config = validate_config(manifest["config"])
        self.task = make_task(self.config.data, self.classes)
        # The `cpu` and `gpu` backends target the training hardware, which may differ from this.
        backend = "reference" if self.config.model.backend == "reference" else "auto"
        model_config = apply_overrides(self.config, {"model.backend": backend}).model
        self.model = build_model(model_config, len(self.classes))
        self.views = Views(size=self.config.data.image_size, **manifest["normalization"])
        self.batch_size = prediction_batch_size(self.config.train.batch_size, self.views.size)
        model = enable_fused_attention(self.model, self.views.size) if fast else self.model
        make = functools.partial(make_forward, model, self.views, exact=not fast)
        jit = functools.partial(hardware.jit, ops_backend=hardware.resolve_backend(backend))
        self._forward = {x: jit(make(execution=x)) for x in ("vmap", "loop", "scan")}

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        """results.json."""
        return self.folder.read_json("results.json")

    @functools.cached_property
    def variables(self) -> Variables:
        """The members' stacked variables."""
        return jax.device_put(self.folder.read_arrays("model.safetensors"))

    def check_member(self, member: int) -> int:
        """`member`, if the run has one of that number."""
        if not 0 <= member < (size := self.config.ensemble.size):
            raise UserError(f"There is no member {member}: this run has members 0 to {size - 1}.")
        return member

    def _select(self, member: int | None) -> Variables:
        if member is None:
            return self.variables
        stacked, index = split_variables(self.variables)[1], [self.check_member(member)]
        return self.variables | jax.device_put(
            jax.tree.map(lambda x: np.asarray(x)[index], stacked)
        )

    def predict(self, images: Any, member: int | None = None) -> Float[np.ndarray, "N C"]:
        """The probability of each of `classes`, by the ensemble or by one member.

        Args:
            images: A file; a folder, whose images are taken in the order of their paths; a PIL
                image; a uint8 array; or a sequence of files, images or arrays, of any sizes.
            member: Counted from 0.
        """
        if isinstance(images, str | os.PathLike):
            images = list(require_images(Path(images)).values())
        elif isinstance(images, Image.Image) or _is_one_array(images):
            images = [images]
        batches = map(self.task.probabilities, self.iterate_logits(images, member))
        return np.concatenate([np.empty((0, len(self.classes))), *batches])

    def iterate_logits(
        self, sources: Sequence[ImageSource], member: int | None = None
    ) -> Iterator[Float[np.ndarray, "K B C"]]:
        """The members' logits, batch by batch, in the same memory however many images there are."""
        geometry = ResizeSpec(self.config.data.image_size, self.config.data.crop_fraction)
        batches = decode_batches(sources, geometry, self.batch_size)
        return self.compute_logits((Images(*batch) for batch in batches), len(sources), member)

    def compute_logits(
        self, batches: Iterable[Images], count: int, member: int | None = None
    ) -> Iterator[Float[np.ndarray, "K B C"]]:
        """The members' logits for `count` decoded images in batches of `batch_size`."""
        variables = self._select(member)
        members = self.config.ensemble.size if member is None else 1
        lean = members > MAX_UNROLLED_MEMBERS or self.config.ensemble.execution == "scan"
        forward = self._forward[choose_execution("scan" if lean else "auto", members)]
        # A few images take a small batch, of one of a few sizes so that each compiles only once.
        index = np.arange(min(self.batch_size, 1 << (count - 1).bit_length()))
        results = (forward(variables, b.take(index % len(b.sizes)), index) for b in batches)
        for done, logits in enumerate(prefetch_to_host(results)):
            yield logits[:, : count - done * self.batch_size]


def _is_one_array(images: Any) -> bool:
    """Whether `images` is one grey or colour image, and not a stack of them."""
    shape: Sequence[int] = getattr(images, "shape", ())
    return len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4)


def load(workdir: str | Path, *, fast: bool = False) -> TrainedEnsemble:
    """Opens the finished run in `workdir`. It predicts in float32, or if `fast` as it trained."""
    hardware.cache_compilations()
    return TrainedEnsemble(RunDirectory.from_path(workdir), fast=fast)

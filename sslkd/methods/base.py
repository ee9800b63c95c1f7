"""What a method is: the loss of one member, and what becomes of the pool between rounds."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, ClassVar, NamedTuple, Protocol

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float, Int

from sslkd import config
from sslkd.data.augment import Views
from sslkd.methods.batch import LABELED, Batch, LossOutput, View
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool

# The types of settings, each with the rule that its value must obey.
NonNegativeFloat = Annotated[float, config.NOT_NEGATIVE]
PositiveFloat = Annotated[float, config.POSITIVE]
Fraction = Annotated[float, config.PROBABILITY]
PositiveInt = Annotated[int, config.POSITIVE]


class Stream(NamedTuple):
    """More images in each step: `ratio` times the batch, drawn from the pool with these `odds`."""

    ratio: int
    odds: Callable[[Pool], np.ndarray]


class PoolPredictor(Protocol):
    """The ensemble's opinion of the training images, on the host.

    Attributes:
        budget: The most images that `Pool.ask` may set aside now.
    """

    budget: int

    def __call__(
        self, rows: Int[np.ndarray, " M"], *, plain: bool = False
    ) -> Float[np.ndarray, "M *F C"]:
        """The probabilities for some rows of the pool: from weak views, or the central crop."""

    def extract_features(self) -> tuple[Float[np.ndarray, "N *F C"], Float[np.ndarray, "N D"]]:
        """Every row's probabilities, and features whose product is the members' mean cosine."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """Class-weighted cross-entropy on the pool. Every field is a config key under `method`.

    Attributes:
        distillation_weight: λ, the weight of the distillation that the step adds to `loss`.
        temperature: T, which softens both sides of that distillation.
        has_rounds: Whether each of `train.rounds` starts afresh. If not, they form one schedule.
        stage_starts: Without rounds: the shares of the training at which a new stage begins,
            with a new optimizer and schedule, and its own compilation.
        requires_pixels: Whether `loss` needs pixels, where a shared trunk would hand it features.
        requirements: Any of `"one class"`, `"features"`, `"head"` and `"maps"`.
    """

    distillation_weight: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 1.0
    has_rounds: ClassVar[bool] = False
    stage_starts: ClassVar[tuple[float, ...]] = ()
    requires_pixels: ClassVar[bool] = False
    requirements: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            for rule in getattr(field.type, "__metadata__", ()):
                config.check(f"method.{field.name}", getattr(self, field.name), rule)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        """The loss of one member, before distillation."""
        return batch.supervised(net(batch.images))

    def relabel(self, pool: Pool, scan: PoolPredictor, round: int) -> Pool:
        """The pool after `round`. Runs on the host."""
        return pool

    # What a step holds.

    @property
    def views(self) -> tuple[View, ...]:
        """What `batch.views` holds."""
        return (LABELED,)

    @property
    def streams(self) -> dict[str, Stream]:
        """The streams beside the labeled one, which then holds pseudo-labels only in rounds."""
        return {}

    def should_update_pseudo_labels(self, round: int, epoch: int) -> bool:
        """Whether to call `relabel` after an epoch that ends no round."""
        return False

    # What a member owns beside its classifier.

    @property
    def peers(self) -> tuple[str, ...]:
        """The names of further copies of the model, each with a head of its own."""
        return ()

    def aides(self, views: Views) -> dict[str, nn.Module]:
        """Other networks to train, by name."""
        return {}

    def init_pool(self, pool: Pool) -> Pool:
        """The pool before training, with any columns of the method's own."""
        return pool

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        """Initializes `net.aides` and fills `net.memory`, given a blank labeled batch."""

    def ship(self, net: Net) -> Net:
        """The classifier that is scored, that labels the pool, and that the run keeps."""
        return net


@dataclasses.dataclass(frozen=True, kw_only=True)
class SemiSupervised(Method):
    """A method whose steps hold unlabeled images too; or labeled ones, if there are no others.

    Attributes:
        weight: Of the main unlabeled term.
        unlabeled_ratio: The unlabeled images of a step, as a multiple of `train.batch_size`.
    """

    weight: NonNegativeFloat = 1.0
    unlabeled_ratio: PositiveInt = 1

    @property
    def streams(self) -> dict[str, Stream]:
        return {"unlabeled": Stream(self.unlabeled_ratio, unlabeled)}


def unlabeled(pool: Pool) -> np.ndarray:
    """Marks the images of the unlabeled stream."""
    return ~pool.has_ground_truth | pool.has_ground_truth.all()

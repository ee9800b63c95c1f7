"""What a member is given in a step, and what it gives back."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from sslkd import losses

type Scalar = Float[ArrayLike, ""]


class View(NamedTuple):
    """One random copy of some of a step's images.

    Attributes:
        stream: `"labeled"`, one of `Method.streams`, or `"all"`: labeled, and then unlabeled.
        kind: The method of `sslkd.Views` that draws it.
    """

    stream: str
    kind: str = "augmented"


LABELED, UNLABELED, ALL = View("labeled"), View("unlabeled"), View("all")
STRONG = View("unlabeled", "distorted")


class StreamBatch(NamedTuple):
    """What the pool says of the images of one stream, and their `places` in it."""

    targets: Float[Array, "B *F C"]
    pool_indices: Int[Array, " B"]
    columns: dict[str, Array]


class LossOutput(NamedTuple):
    """A member's loss before distillation.

    Attributes:
        loss: All of it.
        logits: For distillation. Row i must show labeled image i, or one mixture, in every member.
        unlabeled_loss: For the log: the part of `loss` beyond the labeled cross-entropy.
        accepted: For the log: the share of unlabeled images that count toward that.
    """

    loss: Scalar
    logits: Float[Array, "B *F C"]
    unlabeled_loss: Scalar = 0.0
    accepted: Scalar = 1.0


class Batch(NamedTuple):
    """One member's views of the images that all members see in a step.

    Attributes:
        views: As `Method.views` asks for them.
        rows: By stream.
        class_weights: Those of the labeled stream.
        stage: Which of the method's stages this is, from 0. It is known when the step compiles.
        step: The number of steps that this round or stage has taken.
        steps: The number that it will take in all.
        shared_key: The same in every member.
    """

    views: tuple[Float[Array, "_ S S 3"], ...]
    rows: dict[str, StreamBatch]
    class_weights: Float[Array, "*F C"]
    stage: int
    step: Scalar
    steps: Scalar
    shared_key: PRNGKeyArray

    @property
    def images(self) -> Float[Array, "B S S 3"]:
        """The first view."""
        return self.views[0]

    @property
    def targets(self) -> Float[Array, "B *F C"]:
        """Those of the labeled images."""
        return self.rows["labeled"].targets

    def supervised(
        self, logits: Float[Array, "_ *F C"], unlabeled_loss: Scalar = 0.0, accepted: Scalar = 1.0
    ) -> LossOutput:
        """Class-weighted cross-entropy (Eq. 3) on the labeled rows, which come first."""
        logits = logits[: len(self.targets)]
        per_image = losses.weighted_cross_entropy(logits, self.targets, self.class_weights)
        return LossOutput(per_image.mean() + unlabeled_loss, logits, unlabeled_loss, accepted)

    def compute_joint_loss(
        self, logits: list[Float[Array, "_ *F C"]], unlabeled_loss: Scalar, weight: float = 1
    ) -> LossOutput:
        """The same for several networks: the sum of their losses, and the mean of their logits."""
        outs = [self.supervised(x) for x in logits]
        mean = jnp.stack([out.logits for out in outs]).mean(0)
        return LossOutput(
            weight * sum(out.loss for out in outs) + unlabeled_loss, mean, unlabeled_loss
        )

    def linear_rampup(self, end: float, start: float = 0.0) -> Float[Array, ""]:
        """A straight line from 0 to 1, between two shares of the training."""
        return jnp.clip((self.step / self.steps - start) / max(end - start, 1e-9), 0, 1)

    def ramp(self, end: float) -> Float[Array, ""]:
        """Laine and Aila's `exp(-5 (1 - t)²)`, which reaches 1 at a share of the training."""
        return jnp.exp(-5 * (1 - self.linear_rampup(end)) ** 2)

    def clip_ema_decay(self, max_decay: float) -> Float[Array, ""]:
        """The decay of a moving average, lowered to remember at most a twentieth of the steps."""
        return jnp.clip(1 - 20 / jnp.asarray(self.steps), 0, max_decay)

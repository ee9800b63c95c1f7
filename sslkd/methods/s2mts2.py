"""The self-supervised mean teacher (Liu et al. 2021)."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sslkd import terms
from sslkd.data.augment import Views
from sslkd.methods.base import PositiveFloat, PositiveInt
from sslkd.methods.batch import STRONG, Batch, LossOutput, View
from sslkd.methods.mean_teacher import MeanTeacher
from sslkd.methods.net import Net
from sslkd.methods.pool import Pool
from sslkd.models.auxiliary_networks import ProjectionHead

_DIMENSIONS, _MOST_QUEUED, _FINAL_SPREAD = 128, 4096, 2.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class S2MTS2(MeanTeacher):
    """Mean Teacher, after a contrastive stage that matches one view with several of the teacher's.

    Attributes:
        keys: The number of the teacher's views.
        contrast_temperature: Divides the cosines of embeddings.
    """

    keys: PositiveInt = 5
    contrast_temperature: PositiveFloat = 0.07
    stage_starts = (0.2,)
    requirements = ("features",)

    @property
    def views(self) -> tuple[View, ...]:
        return *super().views, *[STRONG] * (1 + self.keys)

    def aides(self, views: Views) -> dict[str, nn.Module]:
        return {"projection": ProjectionHead(_DIMENSIONS, normalize_output=True)}

    def init(self, net: Net, pool: Pool, images: Float[Array, "B S S 3"]) -> None:
        super().init(net, pool, images)
        net.aides["projection"].init(net.guess(images).features)
        queued = min(_MOST_QUEUED, len(pool.targets) // 2)
        net.memory["projection"] = net.aides["projection"].params
        net.memory["queue"] = terms.l2_normalize(
            jax.random.normal(net.next_key(), (queued, _DIMENSIONS))
        )

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        if batch.stage == 1:
            return super().loss(net, batch)
        (_, _, view, *others), project = batch.views, net.aides["projection"]
        query = project(net.output(view).features) / self.contrast_temperature
        net.memory["projection"] = self.follow(batch, net.memory["projection"], project.params)
        features = self.teach(net, batch, jnp.concatenate(others)).features
        keys = project.copy(params=net.memory["projection"])(features).reshape(-1, *query.shape)

        matches = (query[None] * keys).sum(-1)
        # Their variance is qᵀSq, for the keys' covariance S.
        positive = matches.mean(0) + _FINAL_SPREAD * batch.linear_rampup(1) * matches.var(0) / 2
        rivals = jnp.column_stack([positive, query @ net.memory["queue"].T])
        term = (jax.nn.logsumexp(rivals, 1) - matches.mean(0)).mean()
        net.memory["queue"] = terms.enqueue(net.memory["queue"], keys.mean(0))
        return LossOutput(
            term, jnp.zeros_like(batch.targets), term
        )  # Constant logits distil nothing.

"""The paper's method: ensemble self-training with online distillation (Manivannan 2025)."""

import dataclasses

from sslkd.methods.base import Fraction, Method, PoolPredictor
from sslkd.methods.pool import Pool


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsembleDistillation(Method):
    """After each round, the images of which the ensemble is confident join the pool for good.

    Attributes:
        threshold: τ, the probability that a pseudo-label must exceed.
    """

    threshold: Fraction = 0.95
    has_rounds = True

    def relabel(self, pool: Pool, scan: PoolPredictor, round: int) -> Pool:
        return pool.add(pool.open, scan(pool.open), round, above=self.threshold)

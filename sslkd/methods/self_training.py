"""Self-training (Bai et al. 2017)."""

import dataclasses

from sslkd.methods.base import Fraction, Method, PoolPredictor
from sslkd.methods.pool import Pool


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfTraining(Method):
    """After each round, every unlabeled image is labeled afresh from its central crop.

    Attributes:
        threshold: The probability that a pseudo-label must exceed.
    """

    threshold: Fraction = 0.0
    has_rounds = True

    def relabel(self, pool: Pool, scan: PoolPredictor, round: int) -> Pool:
        pool = pool.without_guesses()
        return pool.add(pool.open, scan(pool.open, plain=True), round, above=self.threshold)

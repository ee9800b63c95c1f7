"""Multi-symptom multi-label learning with an expert in the loop (Liu et al. 2020)."""

import dataclasses

import numpy as np

from sslkd.data.tasks import margins
from sslkd.methods.base import Fraction, Method, PoolPredictor
from sslkd.methods.pool import Pool, any_per_image


@dataclasses.dataclass(frozen=True, kw_only=True)
class MSML(Method):
    """An expert labels the closest calls, within the budget, and the ensemble the clearest cases.

    Attributes:
        threshold: The probability that the answer on every finding must exceed.
    """

    threshold: Fraction = 0.95
    has_rounds = True

    def relabel(self, pool: Pool, scan: PoolPredictor, round: int) -> Pool:
        pool = pool.without_guesses()
        rows, shares = pool.open, scan(pool.open, plain=True)
        closest = margins(shares).min(tuple(range(1, shares.ndim - 1)))
        pool = pool.ask(rows[np.argsort(closest, kind="stable")[: scan.budget]])
        clear = ~any_per_image(shares.max(-1) <= self.threshold)
        return pool.add(rows[clear], shares[clear], round)

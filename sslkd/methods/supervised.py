"""The paper's baseline."""

import dataclasses

from sslkd.methods.base import Method, NonNegativeFloat


@dataclasses.dataclass(frozen=True, kw_only=True)
class Supervised(Method):
    """One round on the labeled images alone, with members that ignore each other."""

    distillation_weight: NonNegativeFloat = 0.0

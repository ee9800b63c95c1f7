"""An approximation of FaxMatch, whose formulas we could not find."""

import dataclasses

from sslkd.methods.base import Fraction
from sslkd.methods.flexmatch import FlexMatch


@dataclasses.dataclass(frozen=True, kw_only=True)
class FaxMatch(FlexMatch):
    """FlexMatch with smoothed pseudo-labels."""

    smoothing: Fraction = 0.1

"""The type that holds an estimate and its confidence interval."""

import math
from typing import NamedTuple


class Interval(NamedTuple):
    """An estimate and its 95% bounds, in the estimate's own unit. An unknown number is NaN.

    Example:
        >>> change = detbench.Interval(0.012, 0.004, 0.020)
        >>> change.excludes_zero
        True
    """

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.value)

    @property
    def has_bounds(self) -> bool:
        return not math.isnan(self.low)

    @property
    def excludes_zero(self) -> bool:
        """Whether both bounds are on one side of zero, so that a difference is significant."""
        return self.low > 0 or self.high < 0

    def __neg__(self) -> "Interval":
        return Interval(-self.value, -self.high, -self.low)

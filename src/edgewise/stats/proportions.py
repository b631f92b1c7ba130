"""Wilson's interval for a share, such as an accuracy."""

import math

from scipy.special import ndtri

from edgewise.stats.plain import Json
from edgewise.stats.settings import LEVEL


def wilson(share: float | None, n: float | None) -> Json:
    """`n` need not be whole: a weighted mean has an effective number of examples."""
    if share is None or not n:
        return {"value": None, "low": None, "high": None}
    z = float(ndtri(1 - LEVEL / 2))
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    reach = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return {"value": share, "low": max(centre - reach, 0.0), "high": min(centre + reach, 1.0)}

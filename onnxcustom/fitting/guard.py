"""``early_stopping="guard"``: keep the last epoch that held-out rows do not show to be worse.

Plain early stopping takes the lowest loss, which on a few rows is mostly the luckiest. The guard
compares an epoch with the best one part by part, so that it knows how much of a gap is noise.
"""

from __future__ import annotations

import numpy as np

PARTS = 16
"""The validation rows are measured in so many parts."""
_STANDARD_ERRORS = 1.0


def excess(parts: np.ndarray, best: np.ndarray) -> tuple[float, float]:
    """Compute how much higher a mean loss is than the best one, and how much could be noise.

    Each array has a row for each part, with its mean loss and its mass.
    """
    gaps, masses = parts[:, 0] - best[:, 0], parts[:, 1]
    shares = masses / (masses.sum() or 1)
    gap, count = float(shares @ gaps), np.count_nonzero(shares)
    variance = np.square(shares * (gaps - gap)).sum() * count / max(count - 1, 1)
    return gap, _STANDARD_ERRORS * float(np.sqrt(variance))

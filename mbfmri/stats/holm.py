"""Holm's (1979) step-down correction. That of statsmodels runs the garbage collector on every call."""

import numpy as np
from numpy.typing import ArrayLike


def adjust_holm(p_values: ArrayLike) -> np.ndarray:
    """Correct p-values for the family-wise error rate.

    Parameters
    ----------
    p_values : array of shape (n_tests,)
        A NaN is no member of the family.

    Returns
    -------
    array of shape (n_tests,)
        NaN where `p_values` is.
    """
    p = np.asarray(p_values, float)
    order = np.argsort(p)  # NaN sorts last
    remaining_counts = np.count_nonzero(~np.isnan(p)) - np.arange(len(p))
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * remaining_counts).clip(max=1)
    return adjusted

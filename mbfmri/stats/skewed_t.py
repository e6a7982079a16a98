"""The distribution of t when the estimate is skewed.

A small sample of skewed values usually lacks the rare large ones. It then understates the skewness just
when t is extreme, which misleads the bootstrap too. So the sample's skewness is inflated, by a factor that
``benchmarks/null_studies/behavior_tests.py`` checks on exponential and log-normal data.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from mbfmri.stats.linear import compute_row_weights

_MAX_INFLATION = 4.5
_INFLATION_DF = 80  # the inflation is 2 at this many degrees of freedom, and tends to 1
# In a very small sample, a slight skewness is inflated further, up to a limit on the result. The inflation is
# interpolated between these degrees of freedom.
_SMALL_SAMPLE_DFS = (5, 7, 13)
_SMALL_SAMPLE_INFLATIONS = (17, 10, _MAX_INFLATION)
_MAX_SMALL_SAMPLE_SKEWNESS = 2.5
_CONFIDENCE_QUANTILE = 0.975
_BISECTION_COUNT = 52  # the bits in the mantissa of a float


@dataclass(frozen=True, eq=False)
class SkewedT:
    """Student's t, with the tail opposite to the skewness lengthened by Johnson's (1978) first term.

    The attributes and the methods' arguments are scalars, or arrays that broadcast together.

    Attributes
    ----------
    df
        The degrees of freedom.
    skewness
        The estimated skewness of the estimate, not that of the data. NaN counts as 0.
    """

    df: float | np.ndarray
    skewness: float | np.ndarray

    def _compute_tail_skewness(self, sign: ArrayLike) -> np.ndarray:
        """Compute the inflated skewness that lengthens the tail on the side of `sign`; 0 for the other."""
        with np.errstate(divide="ignore"):
            inflation = np.minimum(_MAX_INFLATION, 1 + np.divide(_INFLATION_DF, self.df))
        skewness = np.fmax(-np.multiply(sign, self.skewness), 0)
        small_sample_inflation = np.interp(self.df, _SMALL_SAMPLE_DFS, _SMALL_SAMPLE_INFLATIONS, right=0)
        small_sample_skewness = np.minimum(small_sample_inflation * skewness, _MAX_SMALL_SAMPLE_SKEWNESS)
        return np.maximum(inflation * skewness, small_sample_skewness)

    def compute_critical_value(self, sign: float) -> np.ndarray:
        """Compute the |t| that has a two-sided p of .05, on the side of `sign`."""
        shift = _compute_shift(self._compute_tail_skewness(sign), special.ndtri(_CONFIDENCE_QUANTILE))
        return special.stdtrit(self.df, _CONFIDENCE_QUANTILE) + shift

    def compute_p(self, t: ArrayLike) -> np.ndarray:
        """Compute the two-sided p, which is at least Student's."""
        df, tail_skewness, absolute_t = np.broadcast_arrays(
            self.df, self._compute_tail_skewness(np.sign(t)), np.abs(t)
        )
        student_t = absolute_t.astype(float)
        is_shifted = (tail_skewness > 0) & np.isfinite(absolute_t)
        if is_shifted.any():
            student_t[is_shifted] = _remove_shift(
                absolute_t[is_shifted], df[is_shifted], tail_skewness[is_shifted]
            )
        return 2 * special.stdtr(df, -student_t)


def _compute_shift(tail_skewness: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Compute Johnson's term for the quantile of t that has the tail probability of the normal `z`."""
    return tail_skewness * (2 * z**2 + 1) / 6


def _remove_shift(absolute_t: np.ndarray, df: np.ndarray, tail_skewness: np.ndarray) -> np.ndarray:
    """Find the quantiles of Student's t that `_compute_shift` moves to `absolute_t`; 0 if there is none."""
    student_t = np.zeros(len(absolute_t))
    for bisection_index in range(1, _BISECTION_COUNT + 1):
        candidate = student_t + absolute_t / 2**bisection_index
        z = special.ndtri(special.stdtr(df, -candidate))
        is_below = candidate + _compute_shift(tail_skewness, z) <= absolute_t
        student_t = np.where(is_below, candidate, student_t)
    return student_t


def estimate_contrast_skewness(scores: np.ndarray, groups: np.ndarray, contrast: np.ndarray) -> float:
    """Estimate the skewness of a contrast of independent groups' means.

    Parameters
    ----------
    scores : array of shape (n_participants,)
    groups : int array of shape (n_participants,)
        Group codes from 0.
    contrast : array of shape (n_groups,)

    Returns
    -------
    float
    """
    sizes = np.bincount(groups)
    residuals = scores - (np.bincount(groups, scores) / sizes)[groups]
    variances = np.bincount(groups, residuals**2) / (sizes - 1)
    third_cumulants = np.bincount(groups, residuals**3) * sizes / ((sizes - 1) * (sizes - 2).clip(1))
    return contrast**3 @ (third_cumulants / sizes**2) / (contrast**2 @ (variances / sizes)) ** 1.5


def estimate_coefficient_skewness(design: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Estimate the skewness of least-squares coefficients, from the pooled skewness of the residuals.

    Parameters
    ----------
    design : array of shape (n_rows, n_terms)
        Of full rank.
    residuals : array of shape (n_rows,)

    Returns
    -------
    array of shape (n_terms,)
    """
    weights = compute_row_weights(design, np.eye(design.shape[1]))
    residual_skewness = np.mean(residuals**3) / np.mean(residuals**2) ** 1.5
    return residual_skewness * np.sum(weights**3, axis=1) / np.sum(weights**2, axis=1) ** 1.5

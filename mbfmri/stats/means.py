"""One-sample t tests of many means at once, which allow for skewed values.

With skewed values the t test rejects too often in one tail. So t is referred to `SkewedT`.
"""

from dataclasses import dataclass

import numpy as np

from mbfmri.stats.linear import make_hypothesis
from mbfmri.stats.skewed_t import SkewedT
lazy from mbfmri.stats.permutation import generate_permutations

_NULL_VALUES_PER_BATCH = 2**17
_MIN_VARIANCE = 1e-30  # of standardised values
# A mean belongs to a family if it has this fraction of the largest count, or else this count.
_MIN_COUNT_FRACTION = 0.75
_SUFFICIENT_COUNT = 12
_TIE_TOLERANCE = 1e-9  # relative


@dataclass(frozen=True, eq=False)
class MeanTests:
    """Two-sided tests of means against 0. Each attribute has shape (n_means,).

    Attributes
    ----------
    mean, se : ndarray
        The means and their standard errors.
    count : ndarray of int
        The sample sizes.
    skewness : ndarray
        The samples' bias-adjusted skewness; NaN counts as 0.
    """

    mean: np.ndarray
    se: np.ndarray
    count: np.ndarray
    skewness: np.ndarray

    @property
    def t(self) -> np.ndarray:
        """Student's t; NaN for a sample without variance."""
        return self.mean / np.where(self.se > 0, self.se, np.nan)

    @property
    def df(self) -> np.ndarray:
        """The degrees of freedom; NaN where `t` is."""
        return np.where(np.isnan(self.t), np.nan, self.count - 1)

    @property
    def _distribution(self) -> SkewedT:
        return SkewedT(self.count - 1, self.skewness / np.sqrt(np.maximum(self.count, 1)))

    def compute_p(self) -> np.ndarray:
        """Return the p-values, which are at least Student's."""
        return self._distribution.compute_p(self.t)

    def compute_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of the 95% intervals, which cover Student's."""
        low = self.mean - self.se * self._distribution.compute_critical_value(1)
        high = self.mean + self.se * self._distribution.compute_critical_value(-1)
        return low, high


def summarize_means(values: np.ndarray) -> MeanTests:
    """Summarise each column of `values`, shape (n_participants, n_means), in which NaN is missing."""
    counts = np.isfinite(values).sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        means = np.nansum(values, axis=0) / counts
        residuals = values - means
        sds = np.sqrt(np.nansum(residuals**2, axis=0) / np.maximum(counts - 1, 0))
        adjustment = np.where(counts > 2, counts / ((counts - 1) * (counts - 2)), np.nan)
        skewness = adjustment * np.nansum((residuals / sds) ** 3, axis=0)
        return MeanTests(means, sds / np.sqrt(counts), counts, skewness)


def compute_max_t_p(values: np.ndarray, resample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Correct the tests of several means for their family, by the null distribution of the maximum t.

    Sign flips are exact for symmetric values but liberal for skewed ones, and in the far tails that a family
    needs, `SkewedT` does not repair that. So each p is the larger of that from sign flips and
    that from an equal-tailed bootstrap of the centred values (Westfall and Young 1993).

    Parameters
    ----------
    values : ndarray, shape (n_participants, n_means)
        NaN is missing. A participant's values are resampled together, so the means may depend on each other.
    resample_count : int
        The size of each null distribution. All sign flips are used if there are no more than this.
    rng : Generator

    Returns
    -------
    ndarray, shape (n_means,)
        Two-sided family-wise p-values, at least `MeanTests.compute_p`. NaN where there is no t, and for a
        mean of so few participants that its heavy tails would decide the maximum.
    """
    tests = summarize_means(values)
    min_count = min(_MIN_COUNT_FRACTION * tests.count.max(), _SUFFICIENT_COUNT)
    is_tested = np.isfinite(tests.t) & (tests.count >= min_count)
    corrected_p = np.full(len(is_tested), np.nan)
    if not is_tested.any():
        return corrected_p
    family = values[:, is_tested]
    t = tests.t[is_tested]

    flip_p = _compute_tail_p(np.abs(t), _compute_sign_flip_maxima(family, resample_count, rng))
    lowest_t, highest_t = _compute_bootstrap_extrema(family, resample_count, rng)
    bootstrap_p = 2 * np.where(t > 0, _compute_tail_p(t, highest_t), _compute_tail_p(-t, -lowest_t))
    corrected_p[is_tested] = np.maximum(flip_p, bootstrap_p.clip(max=1))
    return np.maximum(corrected_p, tests.compute_p())


def _compute_tail_p(observed: np.ndarray, resampled: np.ndarray) -> np.ndarray:
    """Return the fraction of `resampled`, and of the data themselves, that reach each of `observed`."""
    smaller_counts = np.searchsorted(np.sort(resampled), observed - _TIE_TOLERANCE * np.abs(observed))
    return (len(resampled) - smaller_counts + 1) / (len(resampled) + 1)


def _split_into_batches(rows: np.ndarray, mean_count: int) -> list[np.ndarray]:
    batch_size = max(1, _NULL_VALUES_PER_BATCH // mean_count)
    return np.split(rows, range(batch_size, len(rows), batch_size))


def _compute_sign_flip_maxima(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the largest ``abs(t)`` under each sign flip of the rows of `values`, except the identity."""
    counts = np.isfinite(values).sum(axis=0)
    # A sign flip leaves the sum of squares unchanged, so t is a function of the normalised sum.
    normalized_values = np.nan_to_num(values) / np.sqrt(counts * np.nansum(values**2, axis=0))
    hypothesis = make_hypothesis(np.ones((len(values), 1)), np.ones(len(values)))
    maxima = []
    for signs in _split_into_batches(generate_permutations(hypothesis, count, rng).table, len(counts)):
        explained_fractions = (signs @ normalized_values) ** 2
        squared_t = (counts - 1) * explained_fractions / (1 - explained_fractions).clip(min=_MIN_VARIANCE)
        maxima.append(np.sqrt(squared_t.max(axis=1)))
    return np.concatenate(maxima)


def _compute_bootstrap_extrema(
    values: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest t in each of ``count - 1`` resamples of the centred rows."""
    has_value = np.isfinite(values).astype(float)
    residuals = np.nan_to_num((values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0))
    squares = residuals**2
    all_multiplicities = rng.multinomial(len(values), np.full(len(values), 1 / len(values)), count - 1)
    lowest_t = []
    highest_t = []
    for multiplicities in _split_into_batches(all_multiplicities.astype(float), values.shape[1]):
        counts = (multiplicities @ has_value).clip(min=1)
        means = multiplicities @ residuals / counts
        variances = (multiplicities @ squares / counts - means**2).clip(min=_MIN_VARIANCE)
        t = means * np.sqrt((counts - 1) / variances)
        lowest_t.append(t.min(axis=1))
        highest_t.append(t.max(axis=1))
    return np.concatenate(lowest_t), np.concatenate(highest_t)

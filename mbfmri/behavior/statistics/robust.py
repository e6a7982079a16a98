"""Tests of means, ranks and correlations that hold their level under skew and unequal variances.

A resampling test alone is liberal in some small samples where its classical counterpart is not. Where
that applies, p is the larger of the two, and the confidence interval covers both intervals.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
lazy from scipy import stats

from mbfmri.behavior.statistics import classical
from mbfmri.behavior.statistics.classical import Row
from mbfmri.stats.means import summarize_means
from mbfmri.stats.skewed_t import SkewedT, estimate_contrast_skewness

MAX_RESAMPLED_VALUES = 20_000_000  # participants x resamples, which limits the memory
CHUNK_SIZE = 2**16  # the permuted values that are processed at once, which bounds the memory
MAX_JACKKNIFE_GROUPS = 100
TIE_TOLERANCE = 1e-9  # relative; statistics that differ by rounding error are tied


@dataclass(frozen=True)
class Resampling:
    """The random generator of a test, and the number of resamples that it requests."""

    rng: np.random.Generator
    count: int

    def get_count(self, sample_size: int) -> int:
        """Return the number of resamples, reduced for a very large sample."""
        return min(self.count, max(199, MAX_RESAMPLED_VALUES // sample_size))


def _compute_tail_probability(observed: float, resampled: np.ndarray) -> float:
    """Return the Monte Carlo probability of a statistic at least as large as `observed`."""
    is_extreme = resampled >= observed - TIE_TOLERANCE * abs(observed)
    return (int(is_extreme.sum()) + 1) / (len(resampled) + 1)


class Bootstrap:
    """Resamples of the participants within each group, shared by all contrasts of one analysis.

    Parameters
    ----------
    groups : int array of shape (n_participants,)
        Group codes from 0.
    resampling
        The source of the resamples.
    """

    def __init__(self, groups: np.ndarray, resampling: Resampling) -> None:
        self.groups = groups
        resample_count = resampling.get_count(len(groups))
        self.weights = []
        for size in np.bincount(groups):
            indices = resampling.rng.integers(size, size=(resample_count, size))
            indices += size * np.arange(resample_count)[:, None]
            counts = np.bincount(indices.ravel(), minlength=indices.size)
            self.weights.append(counts.reshape(indices.shape) / size)

    def studentize_contrast(self, scores: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        """Resample a contrast of group means under the null hypothesis.

        Parameters
        ----------
        scores : array of shape (n_participants, n_scores)
        contrast : array of shape (n_rows, n_groups)

        Returns
        -------
        array of shape (n_resamples, n_rows * n_scores)
            The estimates, divided by the square root of the sum of their variances.
        """
        means = []
        variances = []
        for group, weights in enumerate(self.weights):
            residuals = scores[self.groups == group] - scores[self.groups == group].mean(axis=0)
            mean = weights @ residuals
            variance = weights @ (residuals**2).sum(axis=1) - (mean**2).sum(axis=1)
            means.append(mean)
            variances.append(np.maximum(variance, 0) / (len(residuals) - 1))
        estimates = np.hstack(list(np.tensordot(contrast, means, 1)))
        total_variance = (contrast**2).sum(axis=0) @ variances
        return estimates / np.sqrt(np.maximum(total_variance, 1e-200))[:, None]

    def test_contrast(self, scores: np.ndarray, contrast: np.ndarray) -> Row:
        """Test a contrast of group means by a skew-adjusted Welch's t and the bootstrap-t (Efron 1981).

        Parameters
        ----------
        scores : array of shape (n_participants,)
        contrast : array of shape (n_groups,)

        Returns
        -------
        Row
            With the larger p of the two tests, and an interval that covers both of theirs.
        """
        sizes = np.bincount(self.groups)
        means = np.bincount(self.groups, scores) / sizes
        residuals = scores - means[self.groups]
        variances = np.bincount(self.groups, residuals**2) / (sizes - 1)
        components = contrast**2 * variances / sizes
        estimate = contrast @ means
        se = np.sqrt(components.sum())
        df = se**4 / (components**2 / (sizes - 1)).sum()
        t = estimate / se
        distribution = SkewedT(df, estimate_contrast_skewness(scores, self.groups, contrast))

        resampled = self.studentize_contrast(scores[:, None], contrast[None])[:, 0]
        bootstrap_p = 2 * _compute_tail_probability(abs(t), np.sign(t) * resampled)
        p = np.maximum(distribution.compute_p(t), min(bootstrap_p, 1))
        # Resamples without variance have an unbounded t, which leaves the interval open.
        quantiles = np.quantile(resampled, [0.025, 0.975])
        lower_t, upper_t = np.where(abs(quantiles) < 1e6, quantiles, np.nan)
        return {
            "estimate": estimate,
            "se": se,
            "low": estimate - se * np.maximum(distribution.compute_critical_value(1), upper_t),
            "high": estimate + se * np.maximum(distribution.compute_critical_value(-1), -lower_t),
            "stat": t,
            "df": df,
            "p": p,
        }

    def test_effect(self, scores: np.ndarray, contrast: np.ndarray) -> Row:
        """Test an ANOVA effect by the ANOVA-type statistic (Brunner et al. 1997) and its bootstrap.

        With one group its degrees of freedom are Greenhouse and Geisser's. With one numerator degree of
        freedom it is the square of Welch's t.

        Parameters
        ----------
        scores : array of shape (n_participants, n_scores)
            Orthonormal contrasts of the within-participant cells.
        contrast : array of shape (n_rows, n_groups)
            Orthonormal contrasts of the groups.

        Returns
        -------
        Row
            With the larger p of the F approximation and the bootstrap.
        """
        sizes = np.bincount(self.groups)
        samples = [scores[self.groups == group] for group in range(len(sizes))]
        means = np.array([sample.mean(axis=0) for sample in samples])
        covariances = np.array([np.cov(sample.T).ravel() / len(sample) for sample in samples])
        traces = covariances @ np.eye(scores.shape[1]).ravel()
        product_traces = covariances @ covariances.T
        projection = contrast.T @ contrast
        total_variance = np.diag(projection) @ traces
        f = ((contrast @ means) ** 2).sum() / total_variance
        df_terms = projection**2 * product_traces
        df = total_variance**2 / df_terms.sum()
        df_error = total_variance**2 / (np.diag(df_terms) / (sizes - 1)).sum()
        if len(contrast) == scores.shape[1] == 1:
            p = self.test_contrast(scores[:, 0], contrast[0])["p"]
        else:
            resampled = (self.studentize_contrast(scores, contrast) ** 2).sum(axis=1)
            p = np.maximum(stats.f.sf(f, df, df_error), _compute_tail_probability(f, resampled))
        return {"stat": f, "df": df, "df_error": df_error, "p": p, "p_corrected": p}


def compare_means(first: np.ndarray, second: np.ndarray | None, resampling: Resampling) -> Row:
    """Test the mean of `first` against 0, or against the mean of the independent sample `second`.

    Parameters
    ----------
    first : array of shape (n_first,)
    second : array of shape (n_second,), or None
    resampling
        The source of the bootstrap resamples, which only two samples need.

    Returns
    -------
    Row
        With Cohen's d. One sample has the p and the interval of `MeanTests`, and two have those of
        `Bootstrap.test_contrast`.
    """
    row = classical.run_t_test(first, second)
    if second is None:
        test = summarize_means(first[:, None])
        low, high = test.compute_interval()
        return row | {"low": low.item(), "high": high.item(), "p": test.compute_p().item()}
    bootstrap = Bootstrap(np.repeat([0, 1], [len(first), len(second)]), resampling)
    return row | bootstrap.test_contrast(np.r_[first, second], np.array([1.0, -1.0]))


def compute_bayes_factor(first: np.ndarray, second: np.ndarray, prior_scale: float) -> Row:
    """Compute the JZS Bayes factor from Welch's t, without the evidence that skewness could explain.

    Parameters
    ----------
    first, second : arrays of shape (n_first,) and (n_second,)
    prior_scale
        The scale of the Cauchy prior on Cohen's d.

    Returns
    -------
    Row
        That of Welch's test, with ``bayes_factor``. Skewness lowers it to no less than 1.
    """
    row = classical.compute_bayes_factor(first, second, prior_scale, equal_variances=False)
    sizes = (len(first), len(second))
    skewness = estimate_contrast_skewness(np.r_[first, second], np.repeat([0, 1], sizes), np.array([1, -1]))
    p = SkewedT(row["df"], skewness).compute_p(row["stat"])
    adjusted_t = min(stats.t.isf(p / 2, row["df"]), abs(row["stat"]))
    adjusted = classical.compute_jzs_bayes_factor(adjusted_t, row["df"], sizes, prior_scale)
    return row | {"p": p, "bayes_factor": min(row["bayes_factor"], max(adjusted, 1))}


def _replace_p(row: Row, p: float) -> Row:
    return row | {"p": p, "z": classical.compute_signed_z(p, row["effect_size"])}


def compare_median(differences: np.ndarray) -> Row:
    """Test a median against 0 by the signed-rank test and the mid-p sign test (Lancaster 1961).

    The signed-rank test alone also rejects for a skewed distribution whose median is 0.

    Parameters
    ----------
    differences : array of shape (n,)

    Returns
    -------
    Row
        That of the signed-rank test, with the larger p of the two tests.
    """
    row = classical.run_wilcoxon_test(differences)
    nonzero_count = np.count_nonzero(differences)
    minority_count = min((differences > 0).sum(), (differences < 0).sum())
    sign_p = stats.binom.cdf([minority_count - 1, minority_count], nonzero_count, 0.5).sum()
    return _replace_p(row, np.maximum(row["p"], min(sign_p, 1)))


def _sum_below(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each of the (n,) `values`, sum the (n, resamples) `weights` of smaller values and half of ties."""
    order = np.argsort(values)
    cumulative = np.zeros((len(values) + 1, weights.shape[1]))
    np.cumsum(weights[order], axis=0, out=cumulative[1:])
    below = cumulative[np.searchsorted(values[order], values, "left")]
    return (below + cumulative[np.searchsorted(values[order], values, "right")]) / 2


def _draw_permutations(sample_size: int, resampling: Resampling) -> np.ndarray:
    """Return (sample_size, resamples + 1) indices. The first column is the identity."""
    indices = np.tile(np.arange(sample_size), (resampling.get_count(sample_size) + 1, 1))
    resampling.rng.permuted(indices[1:], axis=1, out=indices[1:])
    return np.ascontiguousarray(indices.T)


def compare_ranks(first: np.ndarray, second: np.ndarray, resampling: Resampling) -> Row:
    """Test P(first > second) = 1/2 by the permuted Brunner-Munzel test (Neubert and Brunner 2007).

    Parameters
    ----------
    first, second : arrays of shape (n_first,) and (n_second,)
    resampling
        The source of the permutations. They are enumerated if there are no more than it requests.

    Returns
    -------
    Row
        That of the Mann-Whitney test, with this test's p.
    """
    values = np.r_[first, second]
    if math.comb(len(values), len(first)) <= resampling.get_count(len(values)):
        subsets = np.array(list(itertools.combinations(range(len(values)), len(first))))
        is_first = (subsets == np.arange(len(values))[:, None, None]).any(axis=2)
    else:
        is_first = _draw_permutations(len(values), resampling) < len(first)

    first_below = _sum_below(values, is_first)
    second_below = (stats.rankdata(values) - 0.5)[:, None] - first_below
    variance = np.zeros(is_first.shape[1])
    for is_member, placements, size in (
        (~is_first, first_below / len(first), len(second)),
        (is_first, second_below / len(second), len(first)),
    ):
        placements *= is_member
        relative_effect = placements.sum(axis=0) / size
        variance += ((placements**2).sum(axis=0) / size - relative_effect**2) / (size - 1)
    statistics = abs(relative_effect - 0.5).round(12) / np.sqrt(np.maximum(variance, 1e-12))
    p = _compute_tail_probability(statistics[0], statistics[1:])
    return _replace_p(classical.run_mann_whitney_test(first, second), p)


def compute_correlation(x: np.ndarray, y: np.ndarray, method: str, resampling: Resampling) -> Row:
    """Test a correlation by the classical and a studentised permutation test (DiCiccio and Romano 2017).

    Parameters
    ----------
    x, y : arrays of shape (n,)
    method : {"spearman", "pearson"}
    resampling
        The source of the permutations.

    Returns
    -------
    Row
        Its ``fisher_se`` is the larger of the classical and jackknife standard errors of Fisher's z.
    """
    row = classical.compute_correlation(x, y, method)
    fisher_se = np.fmax(classical.get_fisher_se(len(x), method), _compute_jackknife_se(x, y, method))
    if method == "spearman":
        x = stats.rankdata(x)
        y = stats.rankdata(y)
    x = x - x.mean()
    y = y - y.mean()
    permutations = _draw_permutations(len(x), resampling)
    chunks = np.array_split(permutations, math.ceil(permutations.size / CHUNK_SIZE), axis=1)
    statistics = np.concatenate([_studentize_covariances(x, y, method, chunk) for chunk in chunks])
    p = np.maximum(row["p"], _compute_tail_probability(statistics[0], statistics[1:]))
    low, high = classical.compute_fisher_interval(row["estimate"], fisher_se)
    return row | {"p": p, "low": low, "high": high, "fisher_se": fisher_se}


def _studentize_covariances(
    x: np.ndarray, y: np.ndarray, method: str, permutations: np.ndarray
) -> np.ndarray:
    """Return the statistic of the centred `x` and `y` under each of the (n, resamples) `permutations`."""
    permuted_y = y[permutations]
    influence = x[:, None] * permuted_y
    covariance = influence.mean(axis=0)
    if method == "spearman":  # an observation also changes the ranks of the others
        permuted_x = np.empty_like(permuted_y)
        np.put_along_axis(permuted_x, permutations, x[:, None], axis=0)
        influence -= _sum_below(x, permuted_y)
        influence -= np.take_along_axis(_sum_below(y, permuted_x), permutations, axis=0)
    return np.asarray(abs(covariance) / influence.std(axis=0))


def _compute_jackknife_se(x: np.ndarray, y: np.ndarray, method: str) -> float:
    """Return the jackknife standard error of Fisher's z. Large samples omit one group of rows at a time."""
    group_count = min(len(x), MAX_JACKKNIFE_GROUPS)
    is_omitted = np.arange(len(x)) % group_count == np.arange(group_count)[:, None]
    samples = np.where(is_omitted, np.nan, np.array([x, y])[:, None])
    if method == "spearman":
        samples = np.where(is_omitted, np.nan, stats.rankdata(np.where(is_omitted, np.inf, samples), axis=2))
    samples -= np.nanmean(samples, axis=2, keepdims=True)
    samples /= np.sqrt(np.nansum(samples**2, axis=2, keepdims=True))
    z = np.arctanh(np.nansum(samples[0] * samples[1], axis=1))
    return math.sqrt(z.var() * (group_count - 1))


def compare_correlations(first: Row, second: Row) -> Row:
    """Compare two independent rows of `compute_correlation`, on Welch's degrees of freedom."""
    row = classical.compare_correlations(first, second)
    variances = np.array([first["fisher_se"], second["fisher_se"]]) ** 2
    df = variances.sum() ** 2 / (variances**2 @ [1 / first["df"], 1 / second["df"]])
    return row | {"df": df, "p": 2 * stats.t.sf(abs(row["stat"]), df)}

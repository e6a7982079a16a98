"""One-sample tests of many means, against SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mbfmri import run_roi_test, summarize_betas
from mbfmri.stats.means import compute_max_t_p, summarize_means
from mbfmri.stats.skewed_t import SkewedT


def test_t_matches_scipy_with_missing_values():
    values = np.random.default_rng(0).exponential(size=(12, 5)) - 0.5
    values[:3, 1] = np.nan

    tests = summarize_means(values)

    expected = stats.ttest_1samp(values, 0, nan_policy="omit")
    np.testing.assert_allclose(tests.t, expected.statistic)
    np.testing.assert_allclose(tests.df, expected.df)
    np.testing.assert_allclose(tests.skewness, stats.skew(values, bias=False, nan_policy="omit"))
    assert (tests.compute_p() >= expected.pvalue * (1 - 1e-9)).all()


@pytest.mark.parametrize("size", [6, 8, 10])
def test_small_log_normal_samples_keep_the_false_positive_rate(size):
    values = np.random.default_rng(size).lognormal(size=(size, 40_000)) - np.exp(0.5)

    p = summarize_means(values).compute_p()

    assert np.mean(p < 0.05) < 0.075  # the limit of the validation benchmark


def test_max_t_p_is_at_least_that_of_exhaustive_sign_flips():
    rng = np.random.default_rng(1)
    values = rng.normal(np.linspace(0, 2, 6), 1, (8, 6))
    signs = 1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)
    maxima = np.abs(stats.ttest_1samp(signs[:, :, None] * values, 0, axis=1).statistic).max(axis=1)
    observed_t = np.abs(stats.ttest_1samp(values, 0).statistic)

    p = compute_max_t_p(values, 1000, rng)

    flip_p = (maxima[:, None] >= observed_t - 1e-9).mean(axis=0)
    assert (p >= flip_p - 1e-12).all()
    assert p.argmin() == observed_t.argmax()


def test_max_t_p_of_independent_normal_means_approaches_sidak():
    rng = np.random.default_rng(3)
    values = rng.normal(size=(400, 5))
    values += np.array([0.13, 0.11, 0, 0, 0]) - values.mean(axis=0)
    expected = 1 - (1 - stats.ttest_1samp(values, 0).pvalue[:2]) ** 5

    p = compute_max_t_p(values, 10_000, rng)

    np.testing.assert_allclose(p[:2], expected, rtol=0.25)


def test_sparse_mean_is_left_out_of_the_family():
    rng = np.random.default_rng(4)
    values = rng.normal(1.5, 1, (20, 2))
    values[2:, 1] = np.nan

    p = compute_max_t_p(values, 1000, rng)

    assert p[0] < 0.01
    assert np.isnan(p[1])


def test_mean_without_variance_gets_no_test():
    rng = np.random.default_rng(2)
    values = np.column_stack([rng.normal(size=10), np.zeros(10), np.full(10, np.nan)])

    p = compute_max_t_p(values, 200, rng)

    assert list(np.isnan(p)) == [False, True, True]


def test_p_falls_steadily_as_the_mean_of_a_skewed_sample_rises():
    residuals = np.array([-2.0, -0.1, 0.3, 0.5, 0.6, 0.7])
    t = np.arange(4.0, 21)

    p = summarize_means(residuals[:, None] + t * stats.sem(residuals)).compute_p()

    assert (p[1:] < 0.9 * p[:-1]).all()
    assert p[-1] < 0.005


def test_p_is_the_tail_probability_of_the_shifted_quantile():
    df = np.array([5, 19, 160])
    skewness = np.array([-0.6, -0.2, -0.1])
    expected = np.array([0.2, 0.01, 1e-12])
    johnson_term = -skewness * (2 * stats.norm.isf(expected / 2) ** 2 + 1) / 6
    t = stats.t.isf(expected / 2, df) + np.array([4.5, 4.5, 1.5]) * johnson_term

    np.testing.assert_allclose(SkewedT(df, skewness).compute_p(t), expected, rtol=1e-9)
    np.testing.assert_allclose(SkewedT(df, skewness).compute_p(-t), 2 * stats.t.sf(t, df))


def test_regional_mean_has_one_p_in_the_summary_and_in_a_test():
    estimates = np.random.default_rng(5).exponential(size=(8, 12)) - 1.5
    betas = pd.DataFrame(estimates).reset_index(names="participant_id")
    betas = betas.melt("participant_id", var_name="region", value_name="estimate").astype({"region": str})

    means = summarize_betas(betas).set_index("region")
    tests = run_roi_test(betas, against=0, by="region").set_index("level")

    np.testing.assert_allclose(tests["p"], means["p"][tests.index], rtol=1e-9)

"""The default tests, on simulated data with skew and unequal variances."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mbfmri import InputError, run_test
from mbfmri.behavior.statistics.robust import Bootstrap, Resampling


def make_groups(first, second):
    return pd.DataFrame({"group": ["a"] * len(first) + ["b"] * len(second), "y": np.r_[first, second]})


def make_trials(rng, slope_sd):
    participants = np.repeat(np.arange(20), 24)
    x = rng.normal(size=len(participants))
    intercepts, slopes = rng.normal(size=(2, 20))[:, participants]
    y = intercepts + slope_sd * slopes * x + rng.normal(size=len(x))
    return pd.DataFrame({"participant_id": participants, "group": participants % 2, "x": x, "y": y})


def test_bootstrap_resamples_have_the_quantiles_of_the_bootstrap_t():
    rng = np.random.default_rng(0)
    y = rng.lognormal(size=20)
    resamples = rng.choice(y, (50_000, len(y)))
    t = (resamples.mean(axis=1) - y.mean()) / stats.sem(resamples, axis=1)

    bootstrap = Bootstrap(np.zeros(len(y), int), Resampling(rng, 9999))
    resampled = bootstrap.studentize_contrast(y[:, None], np.ones((1, 1)))

    assert np.quantile(resampled, 0.025) == pytest.approx(np.quantile(t, 0.025), rel=0.05)


def test_t_interval_is_wider_than_students_only_on_the_skewed_side():
    y = np.random.default_rng(0).lognormal(size=20)
    johnson_term = stats.skew(y, bias=False) / np.sqrt(20) * (2 * 1.959964**2 + 1) / 6

    row = run_test(pd.DataFrame({"y": y}), values="y", against=0).iloc[0]

    expected_t = stats.t.isf(0.025, 19) + 4.5 * johnson_term
    assert (row["high"] - y.mean()) / stats.sem(y) == pytest.approx(expected_t)
    assert row["low"] == pytest.approx(stats.ttest_1samp(y, 0).confidence_interval().low)


def test_t_p_agrees_with_its_interval():
    table = pd.DataFrame({"y": np.random.default_rng(0).lognormal(size=20)})
    high = run_test(table, values="y", against=0)["high"][0]
    assert run_test(table, values="y", against=high)["p"][0] == pytest.approx(0.05, abs=0.001)


def test_rank_test_is_the_permuted_brunner_munzel_test():
    first = [1, 9, 4, 12, 4, 15]
    second = [3, 4, 2, 5, 3, 1, 6]

    def compute_statistic(x, y, axis):
        return abs(stats.brunnermunzel(x, y, axis=axis, distribution="normal").statistic)

    with np.errstate(divide="ignore"):
        expected = stats.permutation_test((first, second), compute_statistic, alternative="greater")
    result = run_test(make_groups(first, second), kind="mann_whitney", values="y", between="group")
    assert result["p"][0] == pytest.approx(expected.pvalue)


def test_rank_test_accepts_four_against_four():
    table = make_groups([5, 6, 7, 8], [1, 2, 3, 4])
    assert run_test(table, kind="mann_whitney", values="y", between="group")["p"][0] == pytest.approx(2 / 70)


@pytest.mark.parametrize("kind", ["t", "mann_whitney", "anova", "bayes_factor"])
def test_five_against_thirty_is_rejected(kind):
    with pytest.raises(InputError, match=r"group = 'a' has 5 participants.*6 or more"):
        run_test(make_groups(range(5), range(30)), kind=kind, values="y", between="group")


def test_wilcoxon_does_not_mistake_skew_for_a_median():
    table = pd.DataFrame({"y": stats.lognorm.ppf(np.linspace(0.005, 0.995, 200), 1) - 1})
    settings = {"kind": "wilcoxon", "values": "y", "against": 0}
    assert run_test(table, inference="classical", **settings)["p"][0] < 0.05
    assert run_test(table, **settings)["p"][0] > 0.5


def test_anova_pairs_are_games_howell_tests():
    rng = np.random.default_rng(1)
    samples = [rng.normal(0, sd, size) for sd, size in ((3, 8), (1, 15), (1, 30))]
    table = pd.DataFrame({"group": np.repeat([0, 1, 2], [8, 15, 30]), "y": np.concatenate(samples)})
    expected = stats.tukey_hsd(*samples, equal_var=False).pvalue[np.triu_indices(3, 1)]

    result = run_test(table, kind="anova", values="y", between="group")["p_corrected"][1:]

    assert (result > expected - 1e-9).all()  # the bootstrap can only raise p
    assert np.isclose(result, expected).any()


def test_anova_in_one_group_has_the_greenhouse_geisser_degrees_of_freedom():
    table = make_trials(np.random.default_rng(0), 0).assign(condition=np.tile([0, 1, 2], 160))
    settings = {"kind": "anova", "values": "y * condition", "within": "condition"}
    classical = run_test(table, inference="classical", **settings).iloc[0]
    robust = run_test(table, **settings).iloc[0]
    assert robust["stat"] == pytest.approx(classical["stat"])
    assert robust["df"] == pytest.approx(classical["df"] * classical["epsilon"])
    assert robust["df_error"] == pytest.approx(classical["df_error"] * classical["epsilon"])


@pytest.mark.parametrize("kind", ["anova", "bayes_factor"])
def test_two_groups_use_welchs_degrees_of_freedom(kind):
    rng = np.random.default_rng(0)
    samples = (rng.normal(0, 3, 8), rng.normal(0, 1, 30))
    row = run_test(make_groups(*samples), kind=kind, values="y", between="group").iloc[0]
    assert row.get("df_error", row["df"]) == pytest.approx(stats.ttest_ind(*samples, equal_var=False).df)


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "correlation", "against": "x", "method": "pearson", "resamples": 199},
        {"kind": "mixed", "formula": "x"},
    ],
)
def test_noise_that_grows_with_the_predictor_is_no_association(settings):
    rng = np.random.default_rng(0)
    rejection_count = 0
    for _ in range(60):
        x = rng.exponential(size=40)
        table = pd.DataFrame({"x": x, "y": x * rng.normal(size=40)})
        rejection_count += run_test(table, values="y", **settings)["p"].iloc[-1] < 0.05
    assert rejection_count <= 9  # the classical tests reject in about 24


def test_jackknife_of_a_balanced_group_effect_is_welchs_standard_error():
    rng = np.random.default_rng(0)
    samples = (rng.normal(0, 3, 6), rng.normal(0, 1, 6))
    row = run_test(make_groups(*samples), kind="mixed", values="y", formula="group").iloc[1]
    assert row["se"] == pytest.approx(np.hypot(*map(stats.sem, samples)))


def test_default_random_terms_are_the_within_participant_terms():
    table = make_trials(np.random.default_rng(0), 0.5)
    settings = {"kind": "mixed", "values": "y", "formula": "group * x"}
    result = run_test(table, **settings)
    assert set(result["random"]) == {"Intercept + x"}
    pd.testing.assert_frame_equal(result, run_test(table, random="1 + x", **settings))


def test_default_random_terms_leave_a_residual_with_one_row_for_each_cell():
    table = make_trials(np.random.default_rng(0), 0).groupby("participant_id").head(4)
    table = table.assign(a=np.tile([0, 0, 1, 1], 20), b=np.tile([0, 1], 40))
    assert (
        run_test(table, kind="mixed", values="y", formula="group * a * b")["random"][0] == "Intercept + a + b"
    )


def test_a_term_that_rests_on_one_participant_is_rejected():
    with pytest.raises(InputError, match="this participant alone"):
        run_test(make_groups([1], range(20)), kind="mixed", values="y", formula="group")


def test_t_test_against_a_column_is_rejected():
    with pytest.raises(InputError, match="against names a column; expected a number"):
        run_test(pd.DataFrame({"x": range(8), "y": range(8)}), values="y", against="x")

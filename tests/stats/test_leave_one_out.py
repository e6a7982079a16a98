"""The bounds on leave-one-out z scores, against refitting without each row."""

from dataclasses import replace

import numpy as np
import pytest
from stats_cases import GROUP_INDICATORS, GROUPS, make_contrast_hypothesis, make_sample, make_smooth_maps

from mbfmri.stats.leave_one_out import bound_leave_one_out_z
from mbfmri.stats.linear import estimate_contrast

DESIGN = np.c_[GROUP_INDICATORS, np.random.default_rng(0).lognormal(size=len(GROUPS))]
CONTRASTS = {"t": [1, -1, 0, 0], "slope": [0, 0, 0, 1], "F": [[1, -1, 0, 0], [0, 1, -1, 0], [0, 0, 0, 1]]}


def refit_without_each_row(hypothesis, sample):
    """Return the `Estimates` of the full sample, and those without each row."""
    estimates = [estimate_contrast(hypothesis, sample)]
    for row in range(len(sample.values)):
        values = sample.values.copy()
        values[row] = np.nan
        estimates.append(estimate_contrast(hypothesis, replace(sample, values=values)))
    return estimates


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("contrast_name", "groups"), [("t", GROUPS), ("slope", GROUPS), ("t", None), ("F", None)]
)
def test_bound_is_the_largest_root_of_the_wald_statistic(contrast_name, groups, is_weighted):
    rng = np.random.default_rng(1)
    values = make_smooth_maps(len(GROUPS)) * (1 + GROUPS[:, None])
    values[rng.random(values.shape) < 0.05] = np.nan
    sample = make_sample(values, rng.uniform(0.2, 1, values.shape) if is_weighted else None)
    hypothesis = make_contrast_hypothesis(DESIGN, CONTRASTS[contrast_name], groups)

    bounds = bound_leave_one_out_z(hypothesis, sample)

    stats = np.array([estimates.stat for estimates in refit_without_each_row(hypothesis, sample)])
    roots = stats if hypothesis.is_signed else np.sqrt(3 * stats)
    expected = np.column_stack([roots.max(axis=0), -roots.min(axis=0)]).clip(0)
    np.testing.assert_allclose(bounds, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("groups", [GROUPS, None])
@pytest.mark.parametrize("contrast_name", CONTRASTS)
def test_bound_holds_with_gross_outliers_and_few_rows(contrast_name, groups):
    rng = np.random.default_rng(2)
    values = make_smooth_maps(len(GROUPS))
    values[3, ::2] *= 10 ** rng.uniform(0, 12, values[3, ::2].shape)
    values[:, ::5] += 1e4
    values[rng.random(values.shape) < np.linspace(0, 0.8, values.shape[1])] = np.nan
    sample = make_sample(values)
    hypothesis = make_contrast_hypothesis(DESIGN, CONTRASTS[contrast_name], groups)

    upper, negated_lower = bound_leave_one_out_z(hypothesis, sample).T

    z = np.array([estimates.z for estimates in refit_without_each_row(hypothesis, sample)])
    assert np.isfinite(z).mean() > 0.5
    assert not (z > upper).any()
    assert not (hypothesis.is_signed and (-z > negated_lower).any())

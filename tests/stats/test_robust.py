"""The compiled bisquare iterations, against a plain fit of one outcome at a time."""

import numpy as np
import pytest

from mbfmri.stats.robust import DEFAULT_TUNE, fit_bisquare


def fit_one_outcome(design, outcome):
    """Return the coefficients and weights after robustfit's iterations."""
    leverage_factors = 1 / np.sqrt(1 - np.diag(design @ np.linalg.pinv(design)).clip(max=0.9999))
    coefficients = np.linalg.lstsq(design, outcome)[0]
    for _ in range(50):
        residuals = (outcome - design @ coefficients) * leverage_factors
        scale = np.median(np.sort(np.abs(residuals))[design.shape[1] - 1 :]) / 0.6745
        root_weights = (1 - (residuals / (DEFAULT_TUNE * scale)) ** 2).clip(0)
        previous = coefficients
        coefficients = np.linalg.lstsq(design * root_weights[:, None], outcome * root_weights)[0]
        if (np.abs(coefficients - previous) <= 2**-26 * np.abs([coefficients, previous]).max(axis=0)).all():
            break
    return coefficients, root_weights**2


@pytest.mark.parametrize("seed", range(8))
def test_fits_equal_those_of_each_outcome_without_its_missing_rows(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(20, 80)
    design = np.c_[np.ones(row_count), rng.lognormal(size=(row_count, seed % 4))]
    outcomes = rng.standard_t(2, size=(6, row_count))
    outcomes[rng.random(outcomes.shape) < 0.1] = np.nan

    fit = fit_bisquare(design, outcomes)

    for outcome, coefficients, weights in zip(outcomes, fit.coefficients, fit.weights):
        is_present = ~np.isnan(outcome)
        expected_coefficients, expected_weights = fit_one_outcome(design[is_present], outcome[is_present])
        np.testing.assert_allclose(coefficients, expected_coefficients, atol=1e-7)
        np.testing.assert_allclose(weights[is_present], expected_weights, atol=1e-7)
        assert not weights[~is_present].any()

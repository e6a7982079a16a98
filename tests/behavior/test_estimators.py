"""The estimators, against numerical integration and simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

from mbfmri import fit_model, simulate_choices, workers
from mbfmri.behavior.estimators.objective import Objective

GRID_CELL_AREA = 0.01 * 0.2


def simulate_sample(participant_count, trial_count):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame({"participant_id": range(participant_count)})
    truth["alpha"] = rng.beta(3, 5, participant_count)
    truth["beta"] = rng.gamma(6, 0.7, participant_count)
    return truth, simulate_choices("q_learning", truth, n_trials=trial_count)


@pytest.fixture(scope="module")
def trials():
    _, trials = simulate_sample(12, 200)
    return trials


@pytest.fixture(scope="module")
def fit(trials):
    return fit_model(trials, "q_learning", starts=10)


@pytest.fixture(scope="module")
def grid_posterior(fit):
    """The first participant's log evidence, posterior mean and posterior SD, by integration on a grid."""
    alpha, beta = np.meshgrid(np.linspace(0.005, 0.995, 100), np.linspace(0.1, 19.9, 100))
    grid = np.column_stack([alpha.ravel(), beta.ravel()])
    objective = Objective.in_natural_units(fit.bound_model.get_likelihood(0), use_priors=True)
    log_density = -objective.compute_costs(grid)
    weights = np.exp(log_density - logsumexp(log_density))
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    return {"log_evidence": logsumexp(log_density) + np.log(GRID_CELL_AREA), "mean": mean, "sd": sd}


def test_laplace_evidence_matches_grid_integration(fit, grid_posterior):
    assert fit.parameters["log_evidence"][0] == pytest.approx(grid_posterior["log_evidence"], abs=0.1)


def test_standard_errors_match_grid_integration(fit, grid_posterior):
    standard_errors = fit.parameters.loc[0, ["se_alpha", "se_beta"]].astype(float)

    np.testing.assert_allclose(standard_errors, grid_posterior["sd"], rtol=0.15)


def test_posterior_draws_match_grid_integration(fit, grid_posterior):
    draws = fit.bound_model.sample_posterior(fit.parameters, 0, draw_count=400)[["alpha", "beta"]]

    assert (abs(draws.mean() - grid_posterior["mean"]) < 0.2 * grid_posterior["sd"]).all()
    np.testing.assert_allclose(draws.std(), grid_posterior["sd"], rtol=0.15)


def test_evaluating_the_estimates_reproduces_the_compiled_log_posterior(fit):
    evaluated = fit.bound_model.evaluate(fit.parameters)

    np.testing.assert_allclose(evaluated["logpost"], fit.parameters["logpost"], rtol=1e-12)


@pytest.mark.parametrize("use_priors", [True, False])
def test_scipy_cannot_improve_the_minimum_of_a_single_start(fit, use_priors):
    rng = np.random.default_rng(0)
    for participant_id in fit.bound_model.participant_ids:
        objective = Objective.in_natural_units(fit.bound_model.get_likelihood(participant_id), use_priors)

        minimum, (cost,) = objective.minimize(rng.uniform([0.1, 1], [0.9, 10], (1, 2)))

        bounds = np.column_stack([objective.low, objective.high])
        polished = minimize(objective.compute_costs, minimum, method="L-BFGS-B", bounds=bounds, tol=1e-14)
        assert cost == pytest.approx(polished.fun, abs=1e-7)


def test_estimates_do_not_depend_on_worker_count(fit):
    with workers(3):
        actual = fit.bound_model.fit()

    pd.testing.assert_frame_equal(actual, fit.parameters)


def test_estimate_does_not_depend_on_other_participants(fit):
    actual = fit.bound_model.select_participants([5]).fit()

    assert actual["alpha"][0] == fit.parameters["alpha"][5]


def test_differential_evolution_finds_the_same_optimum(trials, fit):
    evolved = fit_model(
        trials, "q_learning", rows="participant_id < 2", optimizer="differential_evolution", population=30
    )

    np.testing.assert_allclose(evolved.parameters["logpost"], fit.parameters["logpost"][:2], atol=1e-6)


@pytest.fixture(scope="module")
def short_sessions():
    """The true values and the trials of 24 participants, with a condition that has no effect."""
    truth, trials = simulate_sample(24, 60)
    return truth, trials.assign(side=trials["trial"] % 2)


@pytest.fixture(scope="module")
def hierarchical_fit(short_sessions):
    _, trials = short_sessions
    return fit_model(trials, "q_learning", method="hierarchical", by={"alpha": "side"}, starts=10)


def test_hierarchical_fit_has_lower_error_than_maximum_likelihood(short_sessions, hierarchical_fit):
    truth, trials = short_sessions

    mle_fit = fit_model(trials, "q_learning", method="mle", by={"alpha": "side"}, starts=10)

    for name, true_name in (("alpha_0", "alpha"), ("beta", "beta")):
        hierarchical_error = np.mean((hierarchical_fit.parameters[name] - truth[true_name]) ** 2)
        mle_error = np.mean((mle_fit.parameters[name] - truth[true_name]) ** 2)
        assert hierarchical_error < 0.7 * mle_error


def test_levels_of_a_parameter_share_the_population_prior(hierarchical_fit):
    parameters = hierarchical_fit.parameters

    np.testing.assert_allclose(parameters["prior_mean_alpha_0"], parameters["prior_mean_alpha_1"])


def test_hierarchical_draws_are_in_natural_units(hierarchical_fit):
    draws = hierarchical_fit.bound_model.sample_posterior(hierarchical_fit.parameters, 0, draw_count=20)

    assert draws["alpha_0"].between(0, 1).all()


def test_every_column_has_a_description(hierarchical_fit):
    descriptions = hierarchical_fit.bound_model.describe_columns(hierarchical_fit.parameters)

    assert list(descriptions) == list(hierarchical_fit.parameters)


@pytest.mark.parametrize("method", ["mle", "map", "hierarchical"])
def test_degenerate_participants_get_finite_flagged_fits(method):
    _, trials = simulate_sample(5, 60)
    participant_ids = trials["participant_id"]
    is_missed = ((participant_ids == 1) & (trials["trial"] > 2)) | (participant_ids == 2)
    trials["choice"] = trials["choice"].mask(participant_ids == 0, 2).mask(is_missed)

    parameters = fit_model(trials, "q_learning", method=method, starts=10).parameters

    assert np.isfinite(parameters[["alpha", "beta", "loglik", "logpost", "bic", "log_evidence"]]).all(
        axis=None
    )
    assert "constant_choice" in parameters["flags"][0]
    assert "mostly_missed" in parameters["flags"][1]
    assert "no_trials:alpha" in parameters["flags"][2]


def test_evidence_without_free_parameters_is_the_likelihood(trials):
    parameters = fit_model(trials, "q_learning", fixed={"alpha": 0, "beta": 1}).parameters

    np.testing.assert_allclose(parameters[["loglik", "log_evidence"]], 200 * np.log(0.5))

"""The Laplace approximation at a kink or a discontinuity, against numerical integration."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

from mbfmri import Beta, Model, Parameter, fit_model, simulate_choices
from mbfmri.behavior.estimators.laplace import compute_laplace_approximation
from mbfmri.behavior.estimators.objective import Objective

PRECISION = np.array([[4.0, 2.5], [2.5, 3.0]])
KINK_NORMAL = np.array([1.0, -0.6])
GRID_SPACING = 0.02


def make_objective(kink_slope, jump=0.0):
    """Make a normal log density with its mode at 0, plus a kink and a `jump` through that mode."""

    def compute_costs(points):
        distances = points @ KINK_NORMAL
        quadratic_costs = np.vecdot(points @ PRECISION, points) / 2
        return quadratic_costs + kink_slope * abs(distances) + jump * (distances > 0)

    return SimpleNamespace(
        low=np.full(2, -6.0), high=np.full(2, 6.0), scale=np.ones(2), compute_costs=compute_costs
    )


def test_smooth_posterior_has_the_inverse_hessian_as_covariance():
    approximation = compute_laplace_approximation(make_objective(0), np.zeros(2))

    np.testing.assert_allclose(approximation.covariance, np.linalg.inv(PRECISION), rtol=1e-8)


@pytest.mark.parametrize("jump", [0, 1, 8])
@pytest.mark.parametrize("offset", [0, 5e-4, 2e-3, 2e-2])
def test_volume_and_standard_errors_near_a_kink_or_jump_match_grid_integration(offset, jump):
    objective = make_objective(0.1, jump)
    axis = np.arange(-6, 6, GRID_SPACING)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    densities = np.exp(-objective.compute_costs(grid))
    expected_log_volume = np.log(densities.sum() * GRID_SPACING**2)
    expected_sd = np.sqrt(np.diag(np.cov(grid.T, aweights=densities, ddof=0)))

    approximation = compute_laplace_approximation(objective, -offset * KINK_NORMAL)

    assert approximation.log_volume == pytest.approx(expected_log_volume, abs=0.1)
    np.testing.assert_allclose(approximation.standard_errors, expected_sd, rtol=0.1)


@pytest.mark.parametrize(("interior_count", "bound_count"), [(1, 1), (1, 7), (6, 6), (1, 11)])
def test_volume_at_a_jump_matches_the_closed_form_with_many_coordinates_on_a_bound(
    interior_count, bound_count
):
    def compute_costs(points):
        deviations = points[:, :interior_count] - 0.5
        bound_costs = 100 * points[:, interior_count:].sum(axis=1)
        return np.sum((deviations / 0.05) ** 2, axis=1) / 2 + bound_costs + 3 * (deviations[:, 0] > 0)

    mode = np.r_[np.full(interior_count, 0.5), np.zeros(bound_count)]
    ones = np.ones(len(mode))
    objective = SimpleNamespace(low=0 * ones, high=ones, scale=ones / 4, compute_costs=compute_costs)
    normal_volume = (0.05 * np.sqrt(2 * np.pi)) ** interior_count
    expected = np.log(normal_volume * (1 + np.exp(-3)) / 2 / 100**bound_count)

    approximation = compute_laplace_approximation(objective, mode)

    assert approximation.log_volume == pytest.approx(expected, abs=0.15)


class EpsilonGreedy(Model):
    parameters = {"alpha": Parameter(0, 1, prior=Beta(2, 2)), "epsilon": Parameter(0, 1, prior=Beta(2, 2))}
    signals = ("rpe",)

    def start(state, params):
        state.q = np.full(2, 0.5)

    def choose(state, params, trial, logits):
        best_action = int(state.q[1] > state.q[0])
        logits[best_action] = np.log(1 - params.epsilon / 2)
        logits[1 - best_action] = np.log(params.epsilon / 2)

    def learn(state, params, trial, signals):
        signals.rpe = trial.reward - state.q[trial.choice]
        state.q[trial.choice] += params.alpha * signals.rpe


def test_evidence_and_standard_errors_of_a_greedy_model_match_grid_integration():
    truth = pd.DataFrame({"participant_id": range(6)}).assign(alpha=0.3, beta=6.0)
    fit = fit_model(simulate_choices("q_learning", truth, n_trials=150), EpsilonGreedy, starts=30)
    axes = [(np.arange(count) + 0.5) / count for count in (600, 60)]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)

    expected_evidence = []
    expected_errors = []
    for participant_id in fit.parameters["participant_id"]:
        likelihood = fit.bound_model.get_likelihood(participant_id)
        log_densities = -Objective.in_natural_units(likelihood, use_priors=True).compute_costs(grid)
        expected_evidence.append(logsumexp(log_densities) - np.log(len(grid)))
        expected_errors.append(np.sqrt(np.diag(np.cov(grid.T, aweights=softmax(log_densities), ddof=0))))

    np.testing.assert_allclose(fit.parameters["log_evidence"], expected_evidence, atol=0.15)
    np.testing.assert_allclose(fit.parameters[["se_alpha", "se_epsilon"]], expected_errors, rtol=0.15)


def estimate_log_evidence(objective, mode, rng):
    """Integrate the posterior by importance sampling, with a proposal that is adapted twice."""
    mean = mode
    covariance = np.diag(objective.scale**2)
    for _ in range(3):
        proposal = stats.multivariate_t(mean, covariance, df=6, seed=rng)
        draws = proposal.rvs(4000)
        points = draws[((draws > objective.low) & (draws < objective.high)).all(axis=1)]
        log_weights = -objective.compute_costs(points) - proposal.logpdf(points)
        weights = np.exp(log_weights - logsumexp(log_weights))
        mean = weights @ points
        covariance = np.cov(points.T, aweights=weights, ddof=0) + np.diag((objective.scale / 20) ** 2)
    return logsumexp(log_weights) - np.log(len(draws))


def test_evidence_of_a_model_that_clips_its_error_matches_importance_sampling():
    truth = pd.DataFrame({"participant_id": range(6)})
    truth = truth.assign(mu=0.3, beta=0.8, eta=0.4, gamma=0.4, delta_limit=4.0)
    fit = fit_model(simulate_choices("risk_utility", truth, n_trials=150), "risk_utility", starts=10)
    rng = np.random.default_rng(0)

    expected = []
    for participant_id, mode in fit.bound_model.extract_values(fit.parameters).items():
        objective = Objective.in_natural_units(
            fit.bound_model.get_likelihood(participant_id), use_priors=True
        )
        expected.append(estimate_log_evidence(objective, mode, rng))

    np.testing.assert_allclose(fit.parameters["log_evidence"], expected, atol=1.2)

"""Empirical Bayes with predicted E-steps, against exact normal posteriors and plain EM."""

import numpy as np
import pandas as pd
import pytest

from mbfmri import fit_model, simulate_choices
from mbfmri.behavior.estimators import empirical_bayes
from mbfmri.behavior.estimators.base import PopulationPrior
from mbfmri.behavior.estimators.normal_posteriors import NormalPosteriors

PARTICIPANT_COUNT = 12


def sample_prior(rng, parameter_count):
    return PopulationPrior(rng.normal(size=parameter_count), rng.uniform(0.3, 2, parameter_count))


def compute_exact_posteriors(prior, precisions, centers):
    covariances = np.linalg.inv(precisions + np.diag(prior.sd**-2))
    modes = np.matvec(covariances, np.matvec(precisions, centers) + prior.mean / prior.sd**2)
    return modes, covariances


@pytest.mark.parametrize("rank", [1, 2, 4])
def test_prediction_is_exact_for_normal_likelihoods(rank):
    rng = np.random.default_rng(rank)
    factors = rng.normal(size=(PARTICIPANT_COUNT, 4, rank))
    precisions = factors @ factors.mT
    centers = rng.normal(size=(PARTICIPANT_COUNT, 4))
    prior = sample_prior(rng, 4)
    new_prior = sample_prior(rng, 4)
    posteriors = NormalPosteriors.from_laplace(prior, *compute_exact_posteriors(prior, precisions, centers))

    modes, variances = posteriors.predict_moments(new_prior)

    expected_modes, expected_covariances = compute_exact_posteriors(new_prior, precisions, centers)
    np.testing.assert_allclose(modes, expected_modes, atol=1e-10)
    np.testing.assert_allclose(variances, expected_covariances.diagonal(axis1=1, axis2=2), atol=1e-10)


def test_prediction_for_the_same_prior_limits_variances_on_a_ridge_and_at_a_bound():
    prior = PopulationPrior(np.zeros(3), np.array([1.0, 2.0, 1.0]))
    modes = np.array([[0.5, -1.0, 15.0]])
    covariances = np.array([[[0.5, 2.0, 0.0], [2.0, 30.0, 0.0], [0.0, 0.0, 0.0]]])

    predicted_modes, variances = NormalPosteriors.from_laplace(prior, modes, covariances).predict_moments(
        prior
    )

    np.testing.assert_allclose(predicted_modes, modes)
    np.testing.assert_allclose(variances, [[0.5, 4.0, 0.0]], rtol=1e-6)


def fit_and_count_e_steps(trials, monkeypatch):
    priors = []
    from_laplace = NormalPosteriors.from_laplace

    def record_e_step(prior, *moments):
        priors.append(prior)
        return from_laplace(prior, *moments)

    with monkeypatch.context() as patch:
        patch.setattr(NormalPosteriors, "from_laplace", record_e_step)
        fit = fit_model(trials, "q_learning", method="hierarchical", starts=5)
    return fit.parameters, len(priors)


@pytest.mark.parametrize("seed", [0, 1])
def test_predicted_e_steps_reach_the_fixed_point_of_plain_em_with_fewer_fits(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame({"participant_id": range(PARTICIPANT_COUNT)})
    truth["alpha"] = rng.beta(3, 5, PARTICIPANT_COUNT)
    truth["beta"] = rng.gamma(6, 0.7, PARTICIPANT_COUNT)
    trials = simulate_choices("q_learning", truth, n_trials=60, seed=seed)
    monkeypatch.setattr(empirical_bayes, "TOLERANCE", 1e-4)

    actual, e_step_count = fit_and_count_e_steps(trials, monkeypatch)
    monkeypatch.setattr(empirical_bayes, "MAX_SHIFT", 0.0)
    expected, plain_e_step_count = fit_and_count_e_steps(trials, monkeypatch)

    columns = ["prior_mean_alpha", "prior_sd_alpha", "prior_mean_beta", "prior_sd_beta", "alpha", "beta"]
    np.testing.assert_allclose(actual[columns], expected[columns], atol=2e-3)
    assert e_step_count <= plain_e_step_count / 2

"""The sampler reproduces Stan's posteriors and exact ones, wherever the likelihood is zero or bimodal."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp, ndtr
from scipy.stats import norm
from stan_cases import compare_with_reference, load_case

from mbfmri import (
    InputError,
    Model,
    Number,
    Parameter,
    fit_model,
    recover_model,
    run_test,
    simulate_choices,
    trajectories,
    workers,
)
from mbfmri.behavior.recovery import recover_parameters
from mbfmri.behavior.responses.catalog import Gaussian

TRIAL_COUNT = 4
STANDARD_ERROR = 1 / np.sqrt(TRIAL_COUNT)
PRIORS = {"level": {"intercept": "normal(0.5, 1)", "effect": "normal(0, 1)", "sd": "half_normal(1)"}}


class ConstantRating(Model):
    """Ratings with an SD of 1 around `level` or its absolute value. Levels below `floor` are invalid."""

    responses = {"rating": Gaussian("rating")}
    inputs = {"floor": Number(), "is_folded": Number()}
    parameters = {"level": Parameter(-10, 10, link="identity")}
    signals = ("square",)

    def start(state, params):
        pass

    def predict(state, params, trial, responses):
        responses.rating.mean = abs(params.level) if trial.is_folded > 0 else params.level
        responses.rating.sd = 1.0 if params.level > trial.floor else -1.0

    def learn(state, params, trial, signals):
        signals.square = params.level**2


def make_ratings(means, floor=-100.0, is_folded=0.0):
    """Return ratings whose mean is exactly `means` for each participant."""
    return pd.DataFrame(
        {
            "participant_id": np.repeat([f"sub-{index:02}" for index in range(len(means))], TRIAL_COUNT),
            "rating": np.add.outer(means, [-1, 1, -0.5, 0.5]).ravel(),
            "floor": floor,
            "is_folded": is_folded,
        }
    )


def fit_ratings(trials, **settings):
    return fit_model(trials, ConstantRating, method="mcmc", population_priors=PRIORS, **settings)


class Grid:
    """The exact posterior of the intercept and the SD, with the participants integrated out analytically."""

    def __init__(self, means, floor=-100.0, is_folded=False):
        self.intercept, self.sd = np.meshgrid(np.linspace(-4, 5, 181), np.arange(0.01, 5, 0.02))
        observed = np.reshape(means, (-1, 1, 1))
        self.logliks = self._integrate(observed, floor, self.intercept)
        if is_folded:
            self.logliks = np.logaddexp(
                *(self._integrate(observed, 0, sign * self.intercept) for sign in (1, -1))
            )
        self.log_posterior = (
            self.logliks.sum(axis=0) + norm.logpdf(self.intercept, 0.5) + norm.logpdf(self.sd)
        )
        self.log_posterior -= logsumexp(self.log_posterior)

    def _integrate(self, observed, floor, intercept):
        variance = 1 / (self.sd**-2 + STANDARD_ERROR**-2)
        mean = variance * (intercept / self.sd**2 + observed / STANDARD_ERROR**2)
        valid_mass = np.maximum(ndtr((mean - floor) / np.sqrt(variance)), 1e-300)
        return norm.logpdf(observed, intercept, np.hypot(self.sd, STANDARD_ERROR)) + np.log(valid_mass)

    def assert_matches(self, population):
        weights = np.exp(self.log_posterior)
        for values, row in zip((self.intercept, self.sd), population.itertuples(), strict=True):
            expected_mean = np.sum(weights * values)
            assert row.mean == pytest.approx(expected_mean, abs=4 * row.mcse)
            assert row.sd == pytest.approx(np.sqrt(np.sum(weights * (values - expected_mean) ** 2)), rel=0.08)


MEANS = np.random.default_rng(0).normal(0.5, 0.7, 12)


@pytest.fixture(scope="module")
def normal_fit():
    return fit_ratings(make_ratings(MEANS))


@pytest.mark.parametrize("name", ["bandit", "effects"])
def test_posterior_agrees_with_stan(name):
    case = load_case(name)

    fit = fit_model(case.trials, **case.settings)

    comparison = compare_with_reference(fit, case)
    assert fit.posterior.summary.has_converged
    assert np.sqrt(np.mean(comparison["z"] ** 2)) < 1.4
    assert comparison["z"].abs().max() < 4
    assert comparison["sd_ratio"].between(0.87, 1.15).all()


def test_normal_model_has_its_exact_posterior(normal_fit):
    Grid(MEANS).assert_matches(normal_fit.population)


def test_region_of_zero_likelihood_is_excluded_exactly():
    fit = fit_ratings(make_ratings(MEANS, floor=0.3))

    assert fit.posterior.summary.has_converged
    assert fit.posterior.participant_draws.min() > 0.3
    Grid(MEANS, floor=0.3).assert_matches(fit.population)


def test_chains_cross_between_the_modes_of_each_participant():
    means = np.linspace(1, 3, 8)

    fit = fit_ratings(make_ratings(means, is_folded=1.0))

    assert fit.posterior.summary.has_converged
    Grid(means, is_folded=True).assert_matches(fit.population)


def test_elpd_equals_exact_leave_one_participant_out_density(normal_fit):
    grid = Grid(MEANS)
    expected_given_mean = -logsumexp(grid.log_posterior - grid.logliks, axis=(1, 2))
    within_participant = norm.logpdf([-1, 1, -0.5, 0.5]).sum() - norm.logpdf(0, 0, STANDARD_ERROR)

    elpd = normal_fit.parameters["elpd_loo"]

    np.testing.assert_allclose(elpd, expected_given_mean + within_participant, atol=0.2)
    assert elpd.sum() == pytest.approx(np.sum(expected_given_mean + within_participant), abs=0.25)


def test_signal_is_the_posterior_mean_and_not_the_value_at_the_mean(normal_fit):
    draws = normal_fit.posterior.select_signal_draws()[..., 0]

    signals = normal_fit.trials.groupby("participant_id")["square"].first().to_numpy()

    np.testing.assert_allclose(signals, np.mean(draws**2, axis=0))
    np.testing.assert_allclose(draws.mean(axis=0), normal_fit.parameters["level"], atol=0.08)
    np.testing.assert_allclose(draws.std(axis=0), normal_fit.parameters["se_level"], rtol=0.25)


def test_draws_do_not_depend_on_the_workers(normal_fit):
    with workers(3):
        parallel_fit = fit_ratings(make_ratings(MEANS))

    np.testing.assert_array_equal(
        parallel_fit.posterior.participant_draws, normal_fit.posterior.participant_draws
    )
    pd.testing.assert_frame_equal(parallel_fit.parameters, normal_fit.parameters, check_exact=True)


def test_short_chains_are_extended_until_they_converge():
    summary = fit_ratings(make_ratings(MEANS), draws=50).posterior.summary

    assert summary.has_converged
    assert summary.iteration_count in (200, 400, 800, 1600)


def test_unconverged_fit_warns_and_withholds_its_signals():
    with pytest.warns(RuntimeWarning, match="not converged after 50 iterations.*sub-00.*allow_unconverged"):
        fit = fit_ratings(make_ratings(MEANS), draws=50, max_iterations=50)

    assert fit.trials[["square", "logp"]].isna().all(axis=None)
    assert fit.comparison["elpd_loo"].isna().all()
    assert fit.parameters["flags"].str.contains("not_converged").all()
    with pytest.raises(InputError, match="not converged"):
        run_test(fit.parameters, fit=fit, values=fit.parameter_names[0], against=1, estimates="fitted")
    with pytest.raises(InputError, match="not converged after"):
        recover_model(fit, checks="predictive")
    with pytest.raises(InputError, match="the simulated agents have not converged"):
        recover_parameters(fit.bound_model, agents=4)


def test_unbalanced_groups_recover_their_own_sds():
    means = np.concatenate([np.linspace(-3, 3, 8), np.linspace(0.5, 1.5, 20)])
    trials = make_ratings(means).assign(group=np.repeat(["a", "b"], [8 * TRIAL_COUNT, 20 * TRIAL_COUNT]))

    population = fit_ratings(trials, formula="group").population.set_index("term")

    assert list(population.index) == ["Intercept", "group", "sd", "sd[a]", "sd[b]"]
    assert population.loc["sd[a]", "lower"] > 1 > 0.5 > population.loc["sd[b]", "upper"]


@pytest.mark.filterwarnings("ignore:the chains of hgf_binary have not converged")
def test_default_priors_keep_the_amplitude_of_the_third_level_of_the_hgf():
    agents = pd.DataFrame({"participant_id": list("abcdef"), "omega2": -3.0, "omega3": -6.0, "zeta": 3.0})
    trials = simulate_choices("hgf_binary", agents, n_trials=80)
    short_chains = {"chains": 2, "warmup": 50, "draws": 200, "max_iterations": 200, "starts": 2}

    fit = fit_model(trials, "hgf_binary", method="mcmc", allow_unconverged=True, **short_chains)

    true_sds = trajectories(trials, "hgf_binary", agents).groupby("participant_id")[["epsilon3", "mu3"]].std()
    ratios = fit.trials.groupby("participant_id")[["epsilon3", "mu3"]].std() / true_sds
    assert ratios.median().between(2 / 3, 1.5).all()

"""Parameter recovery, model recovery and predictive checks, on simulated participants."""

import numpy as np
import pandas as pd
import pytest

from mbfmri import InputError, fit_model, simulate_choices
from mbfmri.behavior.binding import bind_model
from mbfmri.behavior.estimators.empirical_bayes import EmpiricalBayes
from mbfmri.behavior.predictive import run_predictive_check
from mbfmri.behavior.recovery import compute_confusion_matrix, recover_model, recover_parameters
from mbfmri.behavior.settings import ModelSettings


@pytest.fixture(scope="module", params=[[], ["payoff_1", "payoff_2"]], ids=["payoffs", "no payoffs"])
def fit(request):
    """Twelve Q-learners. Without payoff columns, simulated outcomes come from matching trials."""
    rng = np.random.default_rng(0)
    parameters = pd.DataFrame(
        {"participant_id": range(12), "alpha": rng.beta(3, 5, 12), "beta": rng.gamma(6, 0.7, 12)}
    )
    trials = simulate_choices("q_learning", parameters, n_trials=200)
    return fit_model(trials.drop(columns=request.param), "q_learning", starts=5)


@pytest.fixture(scope="module")
def pooled_study():
    """A hierarchical model and its parameters, with seven participants in one pool and three in another."""
    participant_ids = [f"sub-{index}" for index in range(10)]
    parameters = pd.DataFrame(
        {"participant_id": participant_ids, "alpha": [0.2] * 7 + [0.8] * 3, "beta": 5.0}
    )
    trials = simulate_choices("q_learning", parameters, n_trials=30)
    trials["group"] = np.where(trials["participant_id"] < "sub-7", "slow", "fast")
    settings = {"model": "q_learning", "method": "hierarchical", "pool_by": "group", "starts": 2}
    return bind_model(trials, ModelSettings.parse(settings)), parameters


def test_recovered_parameters_correlate_with_truth(fit):
    recovery = recover_model(fit, checks=["parameters"], agents=24, truth={"alpha": "uniform(0, 1)"})

    assert (recovery.summary["spearman"] > 0.7).all()
    assert recovery.poorly_recovered == []


def test_fitted_model_predicts_stay_probability(fit):
    recovery = recover_model(fit, checks=["predictive"], predictive_simulations=4)

    stay = recovery.predictive.set_index("measure").loc["p_stay"]
    assert stay["pearson"] > 0.7
    assert stay["predicted"] == pytest.approx(stay["observed"], abs=0.04)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"checks": ["confusions"]}, "checks: .*'confusions'"),
        ({"truth": {"gamma": "uniform(0, 1)"}}, "truth: .*'gamma'"),
        ({"agents": 1}, "agents: .*1"),
    ],
)
def test_recover_model_names_invalid_value(fit, keywords, message):
    with pytest.raises(InputError, match=message):
        recover_model(fit, **keywords)


def test_confusion_matrix_selects_generating_model():
    values = {"alpha": 0.15, "gamma": 0.9, "beta": 1.0, "alpha_plus": 0.15, "alpha_minus": 0.3}
    trials = simulate_choices("fpeq", pd.DataFrame({"participant_id": range(4), **values}), miss_rate=0.03)
    fit = fit_model(trials, "fpeq", compare=["stdq"], likelihood_ratio="mean", starts=5)

    confusion = recover_model(fit, checks=["confusion"], confusion_agents=6).confusion

    diagonal = confusion.query("simulated == fitted")
    assert list(diagonal["fitted"]) == ["fpeq", "stdq"]
    assert (diagonal["share_best"] > 0.8).all()


def test_agents_are_drawn_and_fitted_within_pools(pooled_study, monkeypatch):
    pool_sizes = []
    fit_pool = EmpiricalBayes.fit

    def record_pool_size(estimator, likelihoods, *arguments):
        pool_sizes.append(len(likelihoods))
        return fit_pool(estimator, likelihoods, *arguments)

    monkeypatch.setattr(EmpiricalBayes, "fit", record_pool_size)

    agents = recover_parameters(*pooled_study, agents=5)

    assert pool_sizes == [4, 3]
    assert list(agents.query("parameter == 'alpha'")["true"]) == [0.2] * 4 + [0.8] * 3


def test_confusion_matrix_has_three_agents_in_each_pool(pooled_study):
    bound_model, parameters = pooled_study

    confusion = compute_confusion_matrix({"only": bound_model}, {"only": parameters}, agents=2)

    assert confusion["n"].item() == 6


def test_predictive_check_replaces_draws_in_the_invalid_region():
    options = {"variant": "hgf"}
    agent = pd.DataFrame({"participant_id": ["sub-01"], "omega2": -3.0, "omega3": -6.0, "zeta": 5.0})
    trials = simulate_choices("hgf_binary", agent, n_trials=160, options=options)
    bound_model = fit_model(trials, "hgf_binary", parameters=agent, options=options).bound_model
    invalid_agent = agent.assign(omega2=2.0)
    draws = pd.concat([invalid_agent.assign(draw_=0), agent.assign(draw_=1)])

    predictions = run_predictive_check(bound_model, draws, simulations=10)

    assert len(predictions)
    np.testing.assert_allclose(predictions["predicted"], predictions["observed"], atol=0.1)
    with pytest.raises(InputError, match="cannot be simulated"):
        run_predictive_check(bound_model, invalid_agent, simulations=1)

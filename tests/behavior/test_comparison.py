"""Likelihood ratios, model selection and their reports, on simulated choices."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import digamma, softmax

from mbfmri import fit_model, run_study, simulate_choices
from mbfmri.behavior.comparison import CONVERGENCE_TOLERANCE, compare_models, select_models
from mbfmri.behavior.likelihood_ratio import compute_bootstrap_p, compute_likelihood_ratios


def make_parameters(count, **values):
    return pd.DataFrame({"participant_id": [f"sub-{index}" for index in range(count)], **values})


@pytest.fixture(scope="module")
def fits():
    trials = simulate_choices("q_learning", make_parameters(10, alpha=0.4, beta=5.0), n_trials=60)
    variants = {"full": {}, "slow": {"fixed": {"alpha": 0.02}}, "forgets": {"options": {"forgetting": True}}}
    return {name: fit_model(trials, "q_learning", starts=5, **keys) for name, keys in variants.items()}


@pytest.mark.parametrize(("scale", "nonzero_fraction"), [(1, 1), (1.6, 1), (1, 0.5)])
def test_bootstrap_p_is_calibrated_for_inflated_and_boundary_statistics(scale, nonzero_fraction):
    rng = np.random.default_rng(0)
    shape = (2000, 30, 6)
    studies = scale * rng.chisquare(1, shape) * (rng.random(shape) < nonzero_fraction)

    rate = np.mean([compute_bootstrap_p(statistics, nominal_df=30) < 0.05 for statistics in studies])

    assert 0.03 < rate < 0.07


def test_bootstrap_p_is_one_if_no_statistic_is_positive():
    assert compute_bootstrap_p(np.zeros((30, 6)), nominal_df=30) == 1


def test_bootstrap_rejects_a_false_constraint_and_keeps_a_true_one_at_a_bound(fits):
    bound_models = {name: fit.bound_model for name, fit in fits.items()}
    tables = {name: fit.parameters for name, fit in fits.items()}

    ratios = compute_likelihood_ratios(bound_models, tables).set_index(["model", "nested_in"])

    assert ratios.loc[("slow", "full"), "p_sample"] < 0.001
    assert ratios.loc[("full", "forgets"), "p_sample"] > 0.05


def test_printed_comparison_leads_with_the_laplace_evidence(fits):
    table = compare_models({name: fit.parameters for name, fit in fits.items()})

    assert repr(table).split()[:2] == ["model", "protected_exceedance_laplace"]


def iterate_dirichlet_posterior(log_evidence):
    """Run the variational updates of Stephan et al. (2009) on one problem, in the log domain."""
    alpha = np.ones(log_evidence.shape[1])
    while True:
        previous_alpha = alpha
        alpha = 1 + softmax(log_evidence + digamma(alpha), axis=1).sum(axis=0)
        if np.linalg.norm(alpha - previous_alpha) <= CONVERGENCE_TOLERANCE:
            return alpha


@pytest.mark.parametrize("evidence_sd", [0.3, 3, 3000])
def test_selection_of_many_problems_equals_plain_updates_of_each(evidence_sd):
    log_evidence = np.random.default_rng(0).normal(-500, evidence_sd, (10, 25, 4))
    expected = [iterate_dirichlet_posterior(problem) for problem in log_evidence]

    selection = select_models(log_evidence)

    np.testing.assert_allclose(selection.alpha, expected, rtol=1e-10)
    assert np.isfinite(selection.protected_exceedance).all()


@pytest.fixture(scope="module")
def four_model_fit():
    """Agents with one learning rate. The model "other" differs in an option, so it contains no model."""
    rng = np.random.default_rng(0)
    parameters = pd.DataFrame(
        {"participant_id": range(12), "alpha": rng.beta(3, 5, 12), "beta": rng.gamma(6, 0.7, 12)}
    )
    trials = simulate_choices("q_learning", parameters, n_trials=200)
    comparison_models = [
        {"name": "two", "model": "q_learning", "options": {"rates": 2}},
        {"name": "slow", "model": "q_learning", "fixed": {"alpha": 0.02}},
        {"name": "other", "model": "q_learning", "options": {"rates": 2, "q0": 0}},
    ]
    return fit_model(trials, "q_learning", name="one", starts=10, compare=comparison_models)


def test_selection_favours_generating_model(four_model_fit):
    comparison = four_model_fit.comparison.set_index("model")

    assert comparison.loc["one", "protected_exceedance"] > 0.9


def test_only_nested_models_get_likelihood_ratios(four_model_fit):
    ratios = four_model_fit.likelihood_ratios.set_index(["model", "nested_in"])

    assert ratios["df"].to_dict() == {("one", "two"): 1, ("slow", "one"): 1, ("slow", "two"): 2}


def test_bootstrap_rejects_a_false_value_and_keeps_true_tied_rates(four_model_fit):
    p_values = four_model_fit.likelihood_ratios.set_index(["model", "nested_in"])["p_sample"]

    assert p_values["slow", "one"] < 1e-10
    assert p_values["one", "two"] > 0.01


@pytest.mark.parametrize(
    ("method", "expected_column", "expected_citation"),
    [("bootstrap", "p of the sample", "Rocke, 1989"), ("mean", "p of the mean", "(Tobia et al., 2016)")],
)
def test_report_describes_the_comparison(tmp_path, fits, method, expected_column, expected_citation):
    fits["full"].bound_model.trials.to_csv(tmp_path / "trials.tsv", sep="\t", index=False)
    (tmp_path / "study.toml").write_text(
        f'[behavior]\nmodel = "q_learning"\ntable = "trials.tsv"\nstarts = 5\nlikelihood_ratio = "{method}"\n'
        'compare = [{ name = "slow", model = "q_learning", fixed = { alpha = 0.02 }, method = "mle" }]'
    )

    output = run_study(tmp_path / "study.toml", "run", jobs=1).output

    methods = (output / "methods.md").read_text()
    assert "“slow” had the free parameter beta, with fixed values alpha = 0.02; estimation by max" in methods
    assert expected_citation in methods
    report = (output / "report.html").read_text()
    assert expected_column in report
    assert "by the Laplace evidence" in report


def test_methods_say_that_unfinished_trials_were_scored(tmp_path):
    fixed = {"alpha": 0.5, "lam": 0.5, "w": 0.5, "pi": 0.0, "rho": 0.0, "eta": 1.0}
    trials = simulate_choices("hybrid", make_parameters(2, beta=0.5), n_trials=20, fixed=fixed)
    trials.loc[3, "reward"] = np.nan
    trials.to_csv(tmp_path / "trials.tsv", sep="\t", index=False, na_rep="n/a")
    (tmp_path / "study.toml").write_text(
        '[behavior]\nmodel = "hybrid"\ntable = "trials.tsv"\nstarts = 1\n'
        'options = { second_stage_miss = "score" }'
    )

    output = run_study(tmp_path / "study.toml", "run", jobs=1).output

    assert "that choice entered the likelihood" in (output / "methods.md").read_text()

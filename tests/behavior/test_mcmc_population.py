"""The population model of ``method = "mcmc"``: designs, priors, natural units and invalid settings."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from mbfmri import InputError, fit_model
from mbfmri.behavior.api import bind_models
from mbfmri.behavior.mcmc.design import assign_sd_groups, build_design
from mbfmri.behavior.mcmc.fitting import bind_population
from mbfmri.behavior.mcmc.state import Draws
from mbfmri.behavior.mcmc.summary import summarize_population
from mbfmri.behavior.settings import FitSettings
from mbfmri.behavior.statistics.estimates import FittedModel, list_parameter_columns, validate_parameter_test
from mbfmri.behavior.statistics.settings import StatisticSettings

PARTICIPANTS = pd.DataFrame(
    {
        "participant_id": [f"sub-{index:02}" for index in range(12)],
        "group": ["control", "patient"] * 6,
        "site": ["x"] * 3 + ["y"] * 4 + ["z:1"] * 5,
        "age": np.arange(20.0, 80, 5),
    }
)


def make_trials():
    rng = np.random.default_rng(0)
    trials = PARTICIPANTS[["participant_id"]].loc[np.repeat(PARTICIPANTS.index, 8)].reset_index(drop=True)
    return trials.assign(choice=rng.integers(1, 3, 96), reward=rng.integers(0, 2, 96), block=["a", "b"] * 48)


def bind_populations(participants=PARTICIPANTS, **settings):
    models = FitSettings.parse({"model": "q_learning", "method": "mcmc"} | settings).resolve_models()
    return [
        bind_population(model) for model in bind_models(make_trials(), models, None, participants).values()
    ]


def test_design_is_centred_and_interactions_are_products():
    design = build_design("group * age", PARTICIPANTS)

    assert [term.name for term in design.terms] == ["Intercept", "group", "age", "group:age"]
    assert design.terms[1].description == "patient - control"
    np.testing.assert_allclose(design.values[0], [1, -0.5, -27.5, 13.75])


def test_intercept_is_the_unweighted_mean_of_three_groups():
    design = build_design("site", PARTICIPANTS)
    values = PARTICIPANTS["site"].map({"x": 1.0, "y": 2.0, "z:1": 6.0})

    coefficients = np.linalg.lstsq(design.values, values)[0]

    np.testing.assert_allclose(coefficients, [3, 1, 5])
    assert [term.description for term in design.terms[1:]] == ["y - x", "z:1 - x"]


@pytest.mark.parametrize(
    ("formula", "rule", "expected_labels"),
    [
        ("group + age", "auto", [""]),
        ("group", "separate", ["control", "patient"]),
        ("I(age > 35) + group", "common", [""]),
        ("site", "auto", [""]),  # a site has only three participants
        ("is_old + group", "auto", ["0", "1"]),
    ],
)
def test_only_unbalanced_groups_get_their_own_sd_by_default(formula, rule, expected_labels):
    predictors = PARTICIPANTS.assign(is_old=(PARTICIPANTS["age"] > 35).astype(int))

    _, labels = assign_sd_groups([formula], predictors, rule)

    assert labels == expected_labels


def test_parameter_without_a_formula_gets_every_predictor():
    settings = {"formula": {"alpha": "group", "kappa": "1"}, "options": {"stickiness": True}}

    main, compared = bind_populations(**settings, compare=["pearce_hall"])

    assert {entry.name: entry.formula for entry in main.coordinates} == {
        "alpha": "group",
        "beta": "group",
        "kappa": "1",
    }
    assert {entry.name: entry.formula for entry in compared.coordinates}["eta"] == "group"


def test_default_priors_follow_the_units_and_user_priors_replace_them():
    (population,) = bind_populations(
        formula="age",
        links={"kappa": "identity", "beta": "log"},
        options={"stickiness": True},
        priors={"kappa": "normal(0, 2)"},
        population_priors={"alpha": {"effect": "normal(mean=0, sd=0.3)", "sd": "half_normal(sd=0.2)"}},
    )

    priors = {
        entry.name: [*map(str, entry.coefficient_priors), str(entry.sd_prior)]
        for entry in population.coordinates
    }

    # The SD of age is 17.26, and the median of gamma(2, 3) is exp(1.62).
    assert priors == {
        "alpha": ["normal(mean=0, sd=1.5)", "normal(mean=0, sd=0.3)", "half_normal(sd=0.2)"],
        "beta": ["normal(mean=1.62, sd=1.5)", "normal(mean=0, sd=0.0579)", "half_normal(sd=1)"],
        "kappa": ["normal(mean=0, sd=3)", "normal(mean=0, sd=0.116)", "half_normal(sd=2)"],
    }


def test_effects_in_natural_units_are_differences_of_the_inverse_link():
    (population,) = bind_populations(formula="group", by={"alpha": "block"}, links={"beta": "log"})
    jitter = np.random.default_rng(0).normal(0, 1e-9, (2, 50, 1, 1))
    coefficients = np.array([[-1, 0.8], [0.6, 0.2], [1, 0.5]]) + jitter
    draws = Draws(None, None, coefficients, np.full((3, 1), 0.5) + jitter)

    table, _, _ = summarize_population(population, draws)

    natural = table.set_index(["parameter", "term"])["natural_mean"]
    control, patient = (
        expit(mean + np.array([-0.5, 0.5]) * contrast) for mean, contrast in ((-1.4, 0.5), (-0.6, 0.7))
    )
    assert natural["alpha", "group"] == pytest.approx(expit(-0.6) - expit(-1.4))
    assert natural["alpha_b - alpha_a", "Intercept"] == pytest.approx(expit(-0.7) - expit(-1.3))
    assert natural["alpha_b - alpha_a", "group"] == pytest.approx(np.diff(patient - control)[0])
    assert natural["beta", "Intercept"] == pytest.approx(np.e)
    assert natural["beta", "sd"] == pytest.approx(np.sqrt(np.expm1(0.25) * np.exp(2.25)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"formula": "grup"}, "grup.*group"),
        ({"formula": {"alfa": "group"}}, "formula: .*alfa.*alpha"),
        ({"formula": "alpha ~ group"}, "predictors only"),
        ({"formula": "0 + group"}, "no intercept"),
        ({"formula": "group:age"}, "without its main effects"),
        ({"formula": "age + I(2 * age)"}, "collinear"),
        ({"formula": "block"}, "'block' has 2 values for sub-00.*by = "),
        ({"formula": "group", "by": {"alpha": "group"}}, "'group' has one value for each participant"),
        ({"population_priors": {"alfa": {}}}, "population_priors: .*alfa"),
        ({"population_priors": {"alpha": {"sd": "normal(0, 1)"}}}, r"expected a prior such as half_normal"),
        ({"links": {"kappa": "log"}, "options": {"stickiness": True}}, "needs a positive parameter"),
        ({"method": "map", "formula": "group"}, 'formula needs method = "mcmc"'),
        ({"pool_by": "group"}, 'Write formula = "group"'),
        ({"chains": 1}, "chains: "),
        ({"draws": 500, "max_iterations": 100}, "expected at least draws"),
    ],
)
def test_invalid_setting_is_explained(settings, message):
    with pytest.raises(InputError, match=message):
        bind_populations(**settings)


def validate_pooled_test(population_formula, value, **test_settings):
    settings = FitSettings.parse({"model": "q_learning", "method": "mcmc", "formula": population_formula})
    (bound_model,) = bind_models(make_trials(), settings.resolve_models(), None, PARTICIPANTS).values()
    columns = list_parameter_columns(FittedModel(bound_model, bound_model.participant_ids, None, seed=0))
    rng = np.random.default_rng(0)
    table = PARTICIPANTS.assign(alpha=rng.random(12), beta=rng.random(12), score=rng.random(12))
    test = StatisticSettings.parse({"name": "test", "values": value} | test_settings)
    validate_parameter_test(table, value, test, columns)


@pytest.mark.parametrize(
    ("value", "covariate", "message"),
    [
        ("alpha", "score", "against score is circular"),
        ("alpha", "beta", "against beta is circular"),
        ("score", "alpha", "expected 'group' in this model too"),
    ],
)
def test_posterior_means_with_predictors_are_not_correlated(value, covariate, message):
    validate_pooled_test("group", value, kind="correlation", against=[covariate])
    validate_pooled_test("1", value, kind="correlation", against=[covariate], estimates="fitted")

    with pytest.raises(InputError, match=message):
        validate_pooled_test("group", value, kind="correlation", against=[covariate], estimates="fitted")


def test_missing_predictor_names_the_participant():
    participants = PARTICIPANTS.assign(age=PARTICIPANTS["age"].mask(PARTICIPANTS.index == 3))

    with pytest.raises(InputError, match="'age' is n/a for sub-03"):
        bind_populations(participants, formula="age")


def test_two_participants_are_too_few():
    with pytest.raises(InputError, match="found 2 participants; expected 3 or more"):
        fit_model(make_trials()[:16], "q_learning", method="mcmc")

"""A study with ``method = "mcmc"``, from choices to maps, against the Python API."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit
from studies import Study, make_trials, read_tsv, write_tsv

from mbfmri import design_matrices, fit_model, load_results

PARTICIPANTS = pd.DataFrame(
    {
        "participant_id": [f"sub-{index:02}" for index in range(1, 11)],
        "group": ["control", "patient"] * 5,
        "is_patient": [0, 1] * 5,
        "age": [21, 35, 48, 29, 60, 41, 25, 52, 33, 44],
        "score": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3],
    }
)
BEHAVIOR = """\
[behavior]
model = "q_learning"
method = "mcmc"
formula = { alpha = "group + age" }
population_priors = { alpha = { intercept = "normal(mean=0, sd=1.5)", sd = "half_normal(sd=1)" } }
chains = 4
"""
SHORT_CHAINS = "warmup = 50\ndraws = 50\nmax_iterations = 50\n"
DESIGN = '[[design.events]]\nname = "cue"\nmodulators = ["rpe"]\n'
GROUP = '[[group]]\nname = "rpe"\neffect = "cue_x_rpe"\n'
COMPARISON = 'compare = [{ name = "random", model = "q_learning", fixed = { alpha = 0, beta = 0 } }]\n'


def simulate_events(seed):
    """Return a run of a Q-learner with alpha = 0.4 and beta = 6, whose better option changes halfway."""
    rng = np.random.default_rng(seed)
    events = make_trials(seed)
    values = np.full(2, 0.5)
    for row in events.index:
        choice = int(rng.random() < expit(6 * (values[1] - values[0])))
        reward = int(rng.random() < (0.9 if choice == (row < 15) else 0.1))
        values[choice] += 0.4 * (reward - values[choice])
        events.loc[row, ["choice", "reward"]] = choice + 1, reward
    return events


def create_study(directory):
    study = Study(directory)
    for seed, participant_id in enumerate(PARTICIPANTS["participant_id"]):
        study.add_run(f"{participant_id}_task-x_run-1", simulate_events(seed), beta=0)
    write_tsv(PARTICIPANTS, study.bids_directory / "participants.tsv")
    return study


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    study = create_study(tmp_path_factory.mktemp("mcmc")).write_file(BEHAVIOR + COMPARISON + DESIGN + GROUP)
    study.run_command("run")
    return study


@pytest.fixture(scope="module")
def editable_study(tmp_path_factory):
    return create_study(tmp_path_factory.mktemp("mcmc_edits"))


@pytest.fixture(scope="module")
def python_fit():
    events = [
        simulate_events(seed).assign(participant_id=name)
        for seed, name in enumerate(PARTICIPANTS["participant_id"])
    ]
    settings = {"method": "mcmc", "formula": {"alpha": "group + age"}, "participants": PARTICIPANTS}
    return fit_model(pd.concat(events, ignore_index=True), "q_learning", **settings)


def test_command_and_function_give_the_same_posterior(finished_study, python_fit):
    results = load_results(finished_study.output_directory)

    pd.testing.assert_frame_equal(results.population, python_fit.population, rtol=1e-12)
    np.testing.assert_array_equal(
        results.fit.posterior.participant_draws, python_fit.posterior.participant_draws
    )
    np.testing.assert_allclose(results.trials["rpe"], python_fit.trials["rpe"], rtol=1e-12)


def test_design_has_the_signal_averaged_over_draws(finished_study, python_fit):
    events = python_fit.trials[python_fit.trials["participant_id"] == "sub-01"]

    (expected,) = design_matrices([events], 2.0, 100, [{"name": "cue", "modulators": ["rpe"]}])

    np.testing.assert_allclose(finished_study.read_design()["cue_x_rpe"], expected["cue_x_rpe"], atol=1e-6)


def test_saved_draws_have_the_layout_of_arviz_and_the_means_of_the_tables(finished_study):
    directory = finished_study.output_directory / "behavior"

    draws = xr.load_datatree(directory / "posterior.nc")["posterior"]

    assert draws["alpha"].dims == ("chain", "draw", "participant_id")
    np.testing.assert_allclose(
        draws["alpha"].mean(["chain", "draw"]), read_tsv(directory / "parameters.tsv")["alpha"]
    )
    effect = read_tsv(directory / "population.tsv").query("parameter == 'alpha' and term == 'group'")
    assert draws["population"].sel(coefficient="alpha: group").mean() == pytest.approx(effect["mean"].item())


def test_cross_validation_prefers_the_true_model_to_guessing(finished_study):
    comparison = read_tsv(finished_study.output_directory / "behavior/comparison.tsv").set_index("model")

    assert comparison.loc["random", "elpd_loo"] == pytest.approx(10 * 30 * np.log(0.5))
    assert comparison.loc["random", "elpd_difference"] < -3 * comparison.loc["random", "se_elpd_difference"]


def test_report_describes_the_population_and_the_comparison(finished_study):
    report = (finished_study.output_directory / "report.html").read_text(encoding="utf-8")

    assert "Population of q_learning" in report
    assert "q_learning predicts best" in report
    assert "The population mean of alpha and beta was a linear function of group + age." in report
    assert "The chains met the criteria" in report
    assert "random starting" not in report


def test_predictive_check_and_audit_run_on_the_posterior(finished_study):
    sections = (
        "[recover]\nagents = 6\nconfusion_agents = 0\npredictive_simulations = 10\n[audit]\ndraws = 3\n"
    )
    finished_study.write_file(BEHAVIOR + COMPARISON + DESIGN + GROUP + sections)

    finished_study.run_command("recover")
    finished_study.run_command("audit")

    checks = read_tsv(finished_study.output_directory / "behavior/predictive_participants.tsv").dropna()
    assert checks["observed"].between(checks["low"], checks["high"]).mean() > 0.6


def test_unconverged_fit_feeds_a_map_only_if_allowed(editable_study):
    study = editable_study.write_file(BEHAVIOR + SHORT_CHAINS + DESIGN)

    study.assert_input_error("have not converged", "max_iterations", "allow_unconverged", command="run")

    assert not list(study.output_directory.rglob("*statmap*"))
    assert read_tsv(study.output_directory / "behavior/trials.tsv")["rpe"].isna().all()
    assert len(read_tsv(study.output_directory / "behavior/population.tsv")) == 8
    printed = study.write_file(BEHAVIOR + SHORT_CHAINS + "allow_unconverged = true\n" + DESIGN).run_command()
    assert "have not converged" in printed
    assert np.isfinite(study.read_map("cue_x_rpe")).all()


def test_unconverged_fit_reaches_no_test_comparison_or_finding(editable_study):
    sections = BEHAVIOR + SHORT_CHAINS + COMPARISON
    sections += '[[test]]\nname = "t"\nkind = "correlation"\nagainst = ["score"]\n'
    directory = editable_study.output_directory

    editable_study.write_file(sections + 'values = "age"\n').run_command("run")

    results = load_results(directory)
    assert results.trials["logp"].isna().all()
    assert results.fit.comparison["elpd_loo"].isna().all()
    assert not list(directory.glob("behavior/*predict*"))
    results_text = (directory / "results.md").read_text()
    assert "no estimates are reported" in results_text
    assert "CrI" not in results_text
    editable_study.assert_input_error("have not converged", command="recover")
    editable_study.write_file(sections + 'values = "loglik"\n')
    editable_study.assert_input_error("test 't'", "have not converged", command="fit")


def test_edited_predictor_is_refitted(editable_study):
    study = editable_study.write_file(BEHAVIOR + SHORT_CHAINS)
    population_path = study.output_directory / "behavior/population.tsv"
    study.run_command("fit")
    before = read_tsv(population_path).query("term == 'age'")["sd"]

    write_tsv(PARTICIPANTS.assign(age=12 * PARTICIPANTS["age"]), study.bids_directory / "participants.tsv")
    study.run_command("fit")

    np.testing.assert_allclose(read_tsv(population_path).query("term == 'age'")["sd"], before / 12, rtol=0.5)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('[[test]]\nname = "t"\nvalues = "alpha"\nbetween = "group"\n', "circular"),
        ('[[test]]\nname = "t"\nvalues = "beta"\nbetween = "is_patient"\n', "circular"),
        ('[[test]]\nname = "t"\nkind = "correlation"\nvalues = "age"\nagainst = ["alpha"]\n', "circular"),
        (GROUP + 'formula = "alpha + group"\n', "expected 'age' in this model too"),
        (
            "[regions]\nall = { spheres = [[4, 4, 4]], radius = 6 }\n"
            '[[roi_regression]]\nname = "r"\nregion = "all"\neffect = "cue_x_rpe"\nformula = "alpha"\n',
            "expected 'group', 'age' in this model too",
        ),
    ],
)
def test_pooled_parameter_is_not_tested_against_its_predictor(editable_study, section, message):
    editable_study.write_file(BEHAVIOR + DESIGN + section).assert_input_error(message, command="check")


def test_pooled_parameter_may_be_tested_against_another_column(editable_study):
    sections = (
        '[[test]]\nname = "t"\nkind = "correlation"\nvalues = "alpha"\nagainst = ["score"]\n'
        + GROUP
        + 'formula = "alpha + group + age"\n'
    )

    printed = editable_study.write_file(BEHAVIOR + DESIGN + sections).run_command("check")

    assert "circular" not in printed


def test_models_of_different_responses_are_not_compared(editable_study):
    sections = '[columns]\nrt = "0.5 + abs(value)"\n' + BEHAVIOR + 'compare = ["rl_ddm"]\n'

    editable_study.write_file(sections).assert_input_error(
        "q_learning scores choice;", "rl_ddm scores choice + rt", command="check"
    )

"""The report's section on behaviour: model comparison, parameters, model checks and statistical tests."""

import pandas as pd

from mbfmri.behavior.choice_predictions import PREDICTIONS_FILE
from mbfmri.behavior.comparison import DECISIVE_EXCEEDANCE
from mbfmri.behavior.results import has_measures
from mbfmri.plots import charts
from mbfmri.plots.predictions import plot_predictions
from mbfmri.report.formatting import format_count, format_value
from mbfmri.report.methods.behavior_tests import read_tests
from mbfmri.report.page import Page
from mbfmri.report.population import add_cross_validation, add_population, has_cross_validation
from mbfmri.report.reader import OutputReader
from mbfmri.report.statistical_tests import add_test

_MAX_LISTED_PARAMETERS = 8


def add_behavior_section(page: Page, reader: OutputReader) -> None:
    """Add the section "Behaviour" to `page`, if a model was fitted or a test was run."""
    model = reader.read_json("behavior/model.json")
    tests = read_tests(reader, is_roi=False)
    if not model and not tests:
        return
    page.add_section("Behaviour")
    if model:
        _add_model_comparison(page, reader)
        add_population(page, reader, model["model"])
        page.link_findings("population")
        _add_parameters(page, reader, model["model"], list(model["parameters"]))
        _add_predictive_checks(page, reader)
        _add_recovery(page, reader)
        _add_trajectories(page, reader, model["signals"])
    for name, rows in tests.items():
        add_test(page, reader, name, rows)


def _add_model_comparison(page: Page, reader: OutputReader) -> None:
    comparison = reader.read_table("behavior/comparison.tsv")
    if len(comparison) < 2 or not has_measures(comparison):
        return
    page.add_heading("Model comparison")
    page.link_findings("model_comparison")
    if has_cross_validation(comparison):
        add_cross_validation(page, comparison)
    else:
        _add_model_selection(page, comparison)
    likelihood_ratios = reader.read_table("behavior/likelihood_ratios.tsv")
    if not likelihood_ratios.empty:
        _add_likelihood_ratios(page, likelihood_ratios)


def _add_model_selection(page: Page, comparison: pd.DataFrame) -> None:
    """Add the random-effects selection: by the Laplace evidence if every model has one, or else by BIC."""
    evidence = "the Laplace evidence"
    suffix = "_laplace"
    if comparison["protected_exceedance_laplace"].isna().any():
        evidence = "BIC"
        suffix = ""
    exceedance = comparison[f"protected_exceedance{suffix}"]
    best_index = exceedance.idxmax()
    best_model = comparison["model"][best_index]
    study_model = comparison["model"].iloc[0]
    pairwise_exceedance = comparison[f"pairwise_exceedance{suffix}"][best_index]

    model_count = len(comparison)
    support = f"protected exceedance {exceedance.max():.2f}, by {evidence}"
    if model_count > 2:
        support += f"; {pairwise_exceedance:.2f} against its closest rival alone"
    if min(exceedance.max(), pairwise_exceedance) > DECISIVE_EXCEEDANCE:
        page.add_paragraphs(f"Of {model_count} models, {best_model} is the most frequent ({support}).")
        if best_model != study_model:
            page.add_warning(f"{best_model} fits the behaviour better than {study_model}, the study's model.")
    else:
        page.add_paragraphs(f"Of {model_count} models, none clearly wins; {best_model} leads ({support}).")

    headings = {
        "model": "model",
        f"protected_exceedance{suffix}": "protected exceedance",
        f"expected_frequency{suffix}": "expected frequency",
        f"n_best{suffix}": "best for",
        "n_parameters": "parameters",
        "mean_loglik": "mean log-likelihood",
        "mean_log_evidence": "mean log evidence",
        "mean_bic": "mean BIC",
    }
    page.add_table(comparison, headings)
    bars = comparison.assign(panel="", name=comparison["model"], value=exceedance)
    figure = charts.plot_probability_bars(bars, "protected exceedance", DECISIVE_EXCEEDANCE)
    page.add_figure(figure, ["behavior", "comparison"], f"Random-effects selection by {evidence}.")


def _add_likelihood_ratios(page: Page, likelihood_ratios: pd.DataFrame) -> None:
    headings = {"model": "model", "nested_in": "nested in", "chi2": "mean χ²", "df": "df"}
    if likelihood_ratios["p_sample"].notna().all():
        headings["chi2_null"] = "mean χ² in simulations of the smaller model"
        headings["p_sample"] = "p of the sample (uncorrected)"
    else:
        headings["p"] = "p of the mean χ², as one participant's (uncorrected)"
    headings["n_significant"] = "participants with p < .05"
    page.add_table(likelihood_ratios, headings)


def _add_parameters(page: Page, reader: OutputReader, model_label: str, parameter_names: list[str]) -> None:
    parameters = reader.read_table("behavior/parameters.tsv")
    page.add_heading(f"Parameters of {model_label}")
    if parameter_names and not reader.has_file("behavior/population.tsv"):
        listed_names = parameter_names[:_MAX_LISTED_PARAMETERS]
        medians = ", ".join(f"{name} {format_value(parameters[name].median())}" for name in listed_names)
        participant_count = format_count(len(parameters), "participant")
        page.add_finding(f"Median parameters of {model_label} in {participant_count}: {medians}.")
    if parameter_names:
        # Unlike melt, stack accepts a parameter that is called "value".
        estimates = parameters.set_index("participant_id")[parameter_names].rename_axis(columns="panel")
        strips = reader.join_groups(estimates.stack().reset_index(name="value"))
        caption = "Each participant's estimate, with the mean and its standard error."
        page.add_figure(charts.plot_strips(strips), ["behavior", "parameters"], caption)
    columns = ["participant_id", *parameter_names, "loglik", "bic", "n_trials", "flags"]
    page.add_table(parameters[columns], collapsed_title="Each participant's fit")


def _add_predictive_checks(page: Page, reader: OutputReader) -> None:
    trials = reader.join_groups(reader.read_table("behavior/trials.tsv"))
    if trials["logp"].isna().all():  # the model has no response
        return
    page.add_heading("Observed against predicted behaviour")
    choice_predictions = reader.read_table(f"behavior/{PREDICTIONS_FILE}")
    if choice_predictions.empty:
        _add_likelihoods(page, reader, trials)
    else:
        caption = (
            "Observed choices (points, with standard errors over participants) and the fitted model's "
            "predictions from each participant's own earlier trials (lines). Calibration pools all options "
            "and trials by predicted probability. The last panel has a point for each participant."
        )
        if "responses" in reader.read_table("behavior/parameters.tsv"):
            caption += " A choice that is modelled with its response time is predicted given that time."
        page.add_figure(
            plot_predictions(reader.join_groups(choice_predictions)), ["behavior", "predicted"], caption
        )
    _add_simulated_summaries(page, reader)


def _add_likelihoods(page: Page, reader: OutputReader, trials: pd.DataFrame) -> None:
    quantity = "probability that the fitted model gave to the choices that were made"
    if "responses" in reader.read_table("behavior/parameters.tsv"):
        quantity = "density that the fitted model gave to the responses"
    caption = f"The {quantity}: mean and standard error."
    page.add_figure(charts.plot_choice_probabilities(trials), ["behavior", "predicted"], caption)


def _add_simulated_summaries(page: Page, reader: OutputReader) -> None:
    predictions = reader.read_table("behavior/predictive_participants.tsv")
    if predictions.empty:
        return
    points = predictions.rename(columns={"measure": "panel", "observed": "x", "predicted": "y"})
    figure = charts.plot_agreement(points, "observed", "predicted")
    caption = "Each participant's behaviour, against its mean in simulations from their fitted parameters."
    page.add_figure(figure, ["behavior", "predictive"], caption)


def _add_recovery(page: Page, reader: OutputReader) -> None:
    agents = reader.read_table("behavior/recovery_agents.tsv")
    if agents.empty:
        page.add_paragraphs("For parameter recovery and posterior predictive checks, run mbfmri recover.")
        return
    page.add_heading("Recovery")
    points = agents.rename(columns={"parameter": "panel", "true": "x", "recovered": "y"})
    figure = charts.plot_agreement(points, "true", "recovered")
    page.add_figure(figure, ["behavior", "recovery"], "Simulated agents on the participants' schedules.")
    page.add_table(reader.read_table("behavior/recovery.tsv"))

    confusion = reader.read_table("behavior/confusion.tsv")
    if confusion.empty:
        return
    page.add_paragraphs(
        "For agents of each model (rows), the fraction for which each model has the highest evidence:"
    )
    matrix = confusion.pivot_table("share_best_laplace", index="simulated", columns="fitted", sort=False)
    page.add_table(matrix.reset_index(names="simulated by"))


def _add_trajectories(page: Page, reader: OutputReader, signal_names: list[str]) -> None:
    if not signal_names:
        return
    trials = reader.read_table("behavior/trials.tsv")
    participants = reader.join_groups(trials[["participant_id"]])
    figure = charts.plot_trial_means(trials[signal_names], participants, "model's units")
    caption = "The model's signals: mean and standard error over participants."
    page.add_heading("Trajectories")
    page.add_figure(figure, ["behavior", "trajectories"], caption)

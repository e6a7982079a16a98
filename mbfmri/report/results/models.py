"""The findings on behavioural models: their comparison, and the effects on their parameters."""

from dataclasses import replace
from typing import Any

import pandas as pd

from mbfmri.behavior.comparison import DECISIVE_EXCEEDANCE, MAX_PARETO_K
from mbfmri.behavior.mcmc.posterior import SamplingSummary
from mbfmri.behavior.results import get_file_prefix, has_measures
from mbfmri.report.finding_types import ALPHA, EffectSize, Finding, get_direction
from mbfmri.report.formatting import format_count, format_value
from mbfmri.report.labels import Labels, get_labels
from mbfmri.report.population import MIN_ELPD_DIFFERENCE, MIN_STANDARD_ERRORS, has_cross_validation
from mbfmri.report.reader import OutputReader
from mbfmri.report.statistics_text import format_probability

_COMPARISON = "comparison"
_UNCONVERGED_NOTE = "The chains did not converge, so this estimate is unreliable."


def list_comparison_findings(reader: OutputReader) -> list[Finding]:
    """List the comparison of all models, and then each likelihood-ratio test of nested ones."""
    comparison = reader.read_table("behavior/comparison.tsv")
    if len(comparison) < 2 or not has_measures(comparison):
        return []
    labels = get_labels(reader)
    compare = _compare_by_elpd if has_cross_validation(comparison) else _compare_by_exceedance
    finding = compare(comparison, labels)
    notes = [finding.note, *_describe_unconverged_models(reader, comparison["model"], labels)]
    findings = [replace(finding, note=" ".join(notes).strip())]
    for row in reader.read_table("behavior/likelihood_ratios.tsv").to_dict("records"):
        findings.append(_make_likelihood_ratio_finding(row, labels))
    return findings


def _describe_unconverged_models(reader: OutputReader, models: pd.Series, labels: Labels) -> list[str]:
    main_label = reader.read_json("behavior/model.json")["model"]
    names = []
    for model in models:
        sampling = reader.read_json(f"behavior/{get_file_prefix(model, main_label)}posterior.json")
        if sampling and not SamplingSummary.model_validate(sampling).has_converged:
            names.append(model)
    if not names:
        return []
    return [f"The chains of {labels.format_names(names)} did not converge, so the comparison is unreliable."]


def _make_comparison_finding(
    models: pd.Series, has_winner: bool, effect: EffectSize, statistic: str, note: str, labels: Labels
) -> Finding:
    """Make the finding on `models`, which are sorted from the best to the worst."""
    best_label = labels.format_name(models.iloc[0])
    statement = f"Of the {len(models)} models, {best_label} accounted best for the behaviour"
    if not has_winner:
        subject = "Neither model" if len(models) == 2 else f"None of the {len(models)} models"
        statement = f"{subject} was clearly superior, although {best_label} ranked first"
    return Finding(
        kind="model_comparison",
        analysis=_COMPARISON,
        term=models.iloc[0],
        measure=best_label,
        description=f"{best_label}, among {len(models)} models",
        statement=statement,
        is_significant=bool(has_winner),
        effect=effect,
        statistic=statistic,
        note=note,
    )


def _compare_by_exceedance(comparison: pd.DataFrame, labels: Labels) -> Finding:
    suffix = "_laplace"
    evidence = "by the Laplace evidence"
    if comparison["protected_exceedance_laplace"].isna().any():
        suffix = ""
        evidence = "by BIC"
    ranking = comparison.sort_values(f"protected_exceedance{suffix}", ascending=False, kind="stable")
    best = ranking.iloc[0]
    exceedance = best[f"protected_exceedance{suffix}"]
    pairwise_exceedance = best[f"pairwise_exceedance{suffix}"]
    details = [f"expected frequency = {best[f'expected_frequency{suffix}']:.2f}"]
    if len(ranking) > 2:
        details.append(f"against its closest rival alone, probability = {format_value(pairwise_exceedance)}")
    has_winner = min(exceedance, pairwise_exceedance) > DECISIVE_EXCEEDANCE
    effect = EffectSize("protected exceedance probability", float(exceedance))
    statistic = "; ".join([*details, evidence])
    return _make_comparison_finding(ranking["model"], has_winner, effect, statistic, "", labels)


def _compare_by_elpd(comparison: pd.DataFrame, labels: Labels) -> Finding:
    ranking = comparison.dropna(subset="elpd_loo").sort_values("elpd_loo", ascending=False)
    deficits = -ranking["elpd_difference"].iloc[1:]
    standard_errors = ranking["se_elpd_difference"].iloc[1:]
    margins = MIN_STANDARD_ERRORS * standard_errors
    has_winner = bool(((deficits > MIN_ELPD_DIFFERENCE) & (deficits > margins)).all())
    lead = float(deficits.iloc[0])
    effect = EffectSize(
        name=f"leave-one-participant-out ELPD above {labels.format_name(ranking['model'].iloc[1])}",
        value=lead,
        low=lead - margins.iloc[0],
        high=lead + margins.iloc[0],
        interval_name=f"± {MIN_STANDARD_ERRORS} SE",
    )
    note = ""
    if ranking["n_high_pareto_k"].any():
        note = f"The Pareto k diagnostic exceeded {MAX_PARETO_K} for some participants."
    return _make_comparison_finding(ranking["model"], has_winner, effect, "", note, labels)


def _make_likelihood_ratio_finding(row: dict[Any, Any], labels: Labels) -> Finding:
    smaller_model = labels.format_name(row["model"])
    larger_model = labels.format_name(row["nested_in"])
    p = row["p"] if pd.isna(row["p_sample"]) else row["p_sample"]
    is_significant = p < ALPHA
    outcome = "fitted better" if is_significant else "did not fit significantly better"
    return Finding(
        kind="model_comparison",
        analysis=_COMPARISON,
        term=f"{row['nested_in']} - {row['model']}",
        measure=larger_model,
        description=f"{larger_model} against the nested {smaller_model}",
        statement=f"In a likelihood-ratio test, {larger_model} {outcome} than the nested {smaller_model}",
        is_significant=is_significant,
        effect=EffectSize("mean χ²", row["chi2"]),
        statistic=format_count(int(row["df"]), "additional parameter"),
        p=p,
        n=int(row["n"]),
    )


def is_population_withheld(reader: OutputReader) -> bool:
    """Return whether the main model's chains have not converged, and the study does not allow that."""
    sampling = reader.read_json("behavior/posterior.json")
    if not sampling or SamplingSummary.model_validate(sampling).has_converged:
        return False
    return not has_measures(reader.read_table("behavior/comparison.tsv"))


def list_population_findings(reader: OutputReader) -> list[Finding]:
    """List each effect on a parameter in the study's model, if it was fitted by MCMC."""
    population = reader.read_table("behavior/population.tsv")
    if population.empty or is_population_withheld(reader):
        return []
    labels = get_labels(reader)
    summary = SamplingSummary.model_validate(reader.read_json("behavior/posterior.json"))
    model_label = reader.read_json("behavior/model.json")["model"]
    findings = []
    for row in population.dropna(subset="contrast").to_dict("records"):
        findings.append(_make_population_finding(row, model_label, summary.has_converged, labels))
    return findings


def make_posterior_estimate(row: dict[Any, Any]) -> EffectSize:
    """Return a `row` of ``population.tsv`` in the parameter's own units."""
    interval = (row["natural_lower"], row["natural_upper"])
    return EffectSize("posterior mean", row["natural_mean"], *interval, interval_name="95% CrI")


def _make_population_finding(
    row: dict[Any, Any], model_label: str, has_converged: bool, labels: Labels
) -> Finding:
    parameter = labels.format_name(row["parameter"])
    contrast = labels.format_term(row["contrast"])  # such as "patient - control" or "per unit of age"
    subject = f"effect of {contrast.removeprefix('per unit of ')} on {parameter}"
    if contrast.startswith("per unit of "):
        subject += ", per unit,"
    if row["contrast"] == row["parameter"] or row["contrast"].startswith(f"{row['parameter']} ×"):
        subject = f"contrast {contrast}"
    direction = get_direction(row["mean"])
    excludes_zero = row["lower"] > 0 or row["upper"] < 0
    outcome = f"credibly {direction}" if excludes_zero else "not credibly different from zero"
    return Finding(
        kind="population",
        analysis=model_label,
        term=row["term"],
        measure=parameter,
        description=subject.rstrip(","),
        statement=f"The {subject} was {outcome}" if has_converged else f"The {subject} was estimated",
        is_significant=excludes_zero and has_converged,
        direction=direction,
        effect=make_posterior_estimate(row),
        statistic=f"P(effect > 0) {format_probability(row['probability_positive'])}",
        note="" if has_converged else _UNCONVERGED_NOTE,
    )

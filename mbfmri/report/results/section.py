"""Assembling the results section from the findings."""

from collections.abc import Sequence

from mbfmri.behavior.mcmc.design import INTERCEPT
from mbfmri.behavior.mcmc.posterior import SamplingSummary
from mbfmri.group.settings import BRAIN
from mbfmri.report.finding_types import Finding
from mbfmri.report.formatting import format_count, format_value, join_with_and
from mbfmri.report.labels import get_labels
from mbfmri.report.reader import OutputReader
from mbfmri.report.results.models import is_population_withheld, make_posterior_estimate
from mbfmri.report.statistics_text import format_effect, format_evidence, format_p

# Of one analysis. The tables have the others.
_MAX_SIGNIFICANT_FINDINGS = 20
_MAX_NULL_FINDINGS = 12
_SELECTION_CAVEAT = (
    "Estimates at a peak are in the units of the participants' maps. Because the peak was selected for its "
    "height, they overestimate the effect, and their intervals are not adjusted for that selection."
)
_SKEW_CAVEAT = (
    "The p-value of a mean estimate allows for skew, which its t statistic and confidence interval do not. "
    "It can therefore be considerably larger than they imply."
)


def build_results_section(reader: OutputReader, findings: Sequence[Finding]) -> dict[str, list[str]]:
    """Put the results of every stage into prose.

    Parameters
    ----------
    reader : OutputReader
    findings : sequence of Finding
        From `list_findings`.

    Returns
    -------
    dict of str to list of str
        The paragraphs of each subsection that has any, by its title.
    """
    roi_test_names = [
        test["name"] for test in reader.get_settings("roi", "test") or () if test["table"] == "roi"
    ]
    families_by_title: dict[str, dict[tuple[str, ...], list[Finding]]] = {}
    for finding in findings:
        families = families_by_title.setdefault(_get_subsection_title(finding, roi_test_names), {})
        family_key = (finding.kind, finding.analysis)
        map_key = (finding.term, finding.description) if finding.kind == "map" else ()
        families.setdefault((*family_key, *map_key), []).append(finding)

    subsections = {"Behavioural modelling": [_describe_parameters(reader), _describe_recovery(reader)]}
    for title, families in families_by_title.items():
        subsections.setdefault(title, []).extend(map(_describe_family, families.values()))
    if any(finding.kind == "map" and finding.effect for finding in findings):
        subsections["Group maps"].insert(0, _SELECTION_CAVEAT)
    if any(finding.kind == "region_mean" for finding in findings):
        subsections["Regions of interest"].insert(0, _SKEW_CAVEAT)
    nonempty_subsections = {title: list(filter(None, texts)) for title, texts in subsections.items()}
    return {title: paragraphs for title, paragraphs in nonempty_subsections.items() if paragraphs}


def _get_subsection_title(finding: Finding, roi_test_names: list[str]) -> str:
    match finding.kind:
        case "model_comparison" | "population":
            return "Behavioural modelling"
        case "test" if finding.analysis not in roi_test_names:
            return "Behavioural statistics"
        case "map":
            return "Group maps"
        case "time_course":
            return "Time courses"
        case "multivariate":
            return "Decoding and RSA"
    return "Regions of interest"


def _describe_parameters(reader: OutputReader) -> str:
    model = reader.read_json("behavior/model.json")
    if not model or not model["parameters"]:
        return ""
    labels = get_labels(reader)
    parameters = reader.read_table("behavior/parameters.tsv")
    population = reader.read_table("behavior/population.tsv")
    context = f"Under {labels.format_name(model['model'])}, in {format_count(len(parameters), 'participant')}"
    if is_population_withheld(reader):
        return f"{context}, the chains did not converge, so no estimates are reported."
    phrases = []
    if population.empty:
        for name in model["parameters"]:
            low, median, high = map(format_value, parameters[name].quantile([0.25, 0.5, 0.75]))
            phrases.append(f"{median} [{low}, {high}] for {labels.format_name(name)}")
        return f"{context}, the median [interquartile range] of the parameters was {join_with_and(phrases)}."

    intercepts = population[(population["term"] == INTERCEPT) & population["contrast"].isna()]
    for row in intercepts.to_dict("records"):
        phrases.append(
            f"{labels.format_name(row['parameter'])} ({format_effect(make_posterior_estimate(row))})"
        )
    text = f"{context}, the population's parameters were {join_with_and(phrases)}."
    if not SamplingSummary.model_validate(reader.read_json("behavior/posterior.json")).has_converged:
        text += " The chains did not converge, so these estimates are unreliable."
    return text


def _describe_recovery(reader: OutputReader) -> str:
    labels = get_labels(reader)
    phrases = []
    for row in reader.read_table("behavior/recovery.tsv").to_dict("records"):
        phrases.append(f"{format_value(row['pearson'])} for {labels.format_name(row['parameter'])}")
    if not phrases:
        return ""
    return f"In simulated agents, true and recovered parameters correlated at r = {join_with_and(phrases)}."


def _describe_family(findings: Sequence[Finding]) -> str:
    """Describe the findings of one analysis, or of one group map, as a paragraph."""
    significant = [finding for finding in findings if finding.is_significant]
    null_results = [finding for finding in findings if not finding.is_significant]
    omitted = sorted(significant, key=lambda finding: finding.p or 0)[_MAX_SIGNIFICANT_FINDINGS:]
    is_summarized = len(null_results) > _MAX_NULL_FINDINGS
    omitted_ids = {id(finding) for finding in [*omitted, *(null_results if is_summarized else [])]}

    sentences = [_introduce_map(findings)] if findings[0].kind == "map" else []
    for finding in findings:
        if id(finding) not in omitted_ids:
            sentences.append(_describe_finding(finding))
    if omitted:
        sentences.append(f"The tables list {format_count(len(omitted), 'further significant result')}.")
    if is_summarized:
        sentences.append(_summarize_null_results(null_results, has_significant_result=bool(significant)))
    return " ".join(sentences)


def _introduce_map(findings: Sequence[Finding]) -> str:
    sentence = f"We tested the {findings[0].description} in {findings[0].n} participants"
    cluster_count = 0
    for finding in findings:
        location = finding.location
        cluster_count += bool(location and location.search == BRAIN and location.cluster)
    if cluster_count > 1:
        return f"{sentence}, and found significant effects in {cluster_count} clusters."
    return f"{sentence}."


def _describe_finding(finding: Finding) -> str:
    evidence = format_evidence(finding)
    if finding.kind in ("map", "time_course") and not finding.statistic:
        evidence = f"smallest {evidence}"
    sentence = f"{finding.statement} ({evidence})." if evidence else f"{finding.statement}."
    return f"{sentence} {finding.note}".strip()


def _summarize_null_results(findings: Sequence[Finding], has_significant_result: bool) -> str:
    tested = [finding for finding in findings if finding.p is not None]
    subject = f"the {'other ' if has_significant_result else ''}{len(findings)} effects"
    if not tested:
        return f"There was no clear evidence for {subject}, which the tables list."
    closest = min(tested, key=lambda finding: finding.p or 0)
    sentence = (
        f"None of {subject} was significant (smallest {format_p(closest.p or 0)}, for {closest.description})."
    )
    if len(tested) < len(findings):
        sentence += f" Of these, {len(findings) - len(tested)} could not be tested."
    return sentence

"""The methods of the tests on parameters, behaviour and regional estimates."""

from typing import Any

import pandas as pd

from mbfmri.report.labels import Labels, get_labels
from mbfmri.report.reader import OutputReader

CORRECTION_NAMES = {"holm": "Holm", "bonferroni": "Bonferroni", "fdr": "FDR"}
_CORRECTION_METHODS = {
    "holm": "Holm's method (Holm, 1979)",
    "bonferroni": "the Bonferroni method",
    "fdr": "controlling the false discovery rate (Benjamini and Hochberg, 1995)",
}
_CLASSICAL_METHODS = {
    "t": "t test",
    "mann_whitney": "the Mann–Whitney test",
    "wilcoxon": "the Wilcoxon signed-rank test",
    "anova": "an ANOVA with Greenhouse–Geisser correction and Tukey's tests",
    "bayes_factor": "a Bayes factor for two means",
    "correlation": "correlation",
    "reliability": "correlation between split halves",
    "mixed": "a mixed-effects regression",
    "bayesian": "a Bayesian hierarchical regression",
}
_ROBUST_METHODS = _CLASSICAL_METHODS | {
    "mann_whitney": "a permuted Brunner–Munzel test (Neubert and Brunner, 2007)",
    "anova": "ANOVA-type tests (Brunner et al., 1997) and Games–Howell tests (Games and Howell, 1976)",
}
_PERMUTATION_DETAILS = (
    "Each p was the larger of the classical test's and a studentised permutation test's (after DiCiccio and "
    "Romano, 2017; up to {resamples:,} permutations). Intervals and differences of correlations used the "
    "larger of the classical and jackknife standard errors of Fisher's z."
)
_ONE_SAMPLE_DETAILS = "Each p was adjusted for skewness (after Johnson, 1978)."
_ROBUST_DETAILS = {
    "t": (
        "Each p was the larger of the t test's, adjusted for skewness (after Johnson, 1978), and an "
        "equal-tailed bootstrap-t test's (Efron, 1981; up to {resamples:,} resamples)."
    ),
    "mann_whitney": "It used up to {resamples:,} permutations.",
    "wilcoxon": "Each p was the larger of that test's and a mid-p sign test's (Lancaster, 1961).",
    "anova": (
        "Each p was the larger of the parametric test's and a studentised bootstrap test's (Efron, 1981; up "
        "to {resamples:,} resamples)."
    ),
    "bayes_factor": (
        "It was computed from Welch's t and degrees of freedom, and evidence for a difference was adjusted "
        "for skewness (after Johnson, 1978)."
    ),
    "correlation": _PERMUTATION_DETAILS,
    "reliability": _PERMUTATION_DETAILS,
    "mixed": (
        "Each term used the model's standard error or the adjusted jackknife over participants (Hansen, "
        "2025), whichever gave the wider interval, and was adjusted for skewness (after Johnson, 1978)."
    ),
    "bayesian": (
        "A coefficient's posterior was widened (after Müller, 2013) where the adjusted jackknife over "
        "participants (Hansen, 2025) or REML gave a wider interval."
    ),
}
_ESTIMATES = {
    "hierarchical": (
        "Parameters were posterior means under an empirical Bayes prior (after Huys et al., 2011) that "
        "omitted the tested effect and let the other parameters depend on the predictors."
    ),
    "halves": "Each half was fitted under one empirical Bayes prior (Huys et al., 2011).",
    "fitted": "Parameters were the estimates of the model's own fitting method.",
    "mle": "Parameters were maximum-likelihood estimates.",
}


def list_test_settings(reader: OutputReader, is_roi: bool) -> list[dict[str, Any]]:
    """List each ``[[test]]`` on regional estimates, or each other one, if its stage has results."""
    tests = reader.get_settings("roi" if is_roi else "tests", "test") or ()
    return [test for test in tests if (test["table"] == "roi") == is_roi]


def read_tests(reader: OutputReader, is_roi: bool) -> dict[str, pd.DataFrame]:
    """Read the rows of those `list_test_settings` that were run, by name."""
    table = reader.read_table("behavior/tests.tsv")
    if table.empty:
        return {}
    names = [test["name"] for test in list_test_settings(reader, is_roi)]
    return {str(name): rows for name, rows in table.groupby("name", sort=False) if name in names}


def describe_behavior_tests(reader: OutputReader, is_roi: bool = False) -> list[str]:
    """Return the sentences on each of `list_test_settings`."""
    labels = get_labels(reader)
    columns = ["name", "statistic", "p_corrected", "estimates", "random", "resamples"]
    all_results = reader.read_table("behavior/tests.tsv").reindex(columns=columns)
    sentences = []
    names_by_details: dict[str, str] = {}
    for test in list_test_settings(reader, is_roi):
        results = all_results[all_results["name"] == test["name"]]
        if results.empty:
            continue
        is_robust = test["inference"] == "robust" and test["variance"] == "unequal"
        sentences.append(_describe_test_design(test, is_robust, labels))
        if is_robust:
            resample_count = int(max([test["resamples"], *results["resamples"].dropna()]))
            details = _ROBUST_DETAILS[test["kind"]].format(resamples=resample_count)
            if test["kind"] == "t" and not test["between"]:
                details = _ONE_SAMPLE_DETAILS
            first_name = names_by_details.setdefault(details, test["name"])
            reference = f"Inference was as in the analysis “{labels.format_name(first_name)}”."
            sentences.append(details if first_name == test["name"] else reference)
        sentences += _describe_correction(test, results)
        sentences += _describe_test_inputs(test, results)
    return sentences


def _get_method_name(test: dict[str, Any], is_robust: bool) -> str:
    methods = _ROBUST_METHODS if is_robust else _CLASSICAL_METHODS
    method = methods[test["kind"]]
    if test["kind"] == "t" and test["between"]:
        return f"Welch's {method}" if test["variance"] == "unequal" else f"a pooled-variance {method}"
    if test["kind"] == "t":
        return f"a paired {method}" if test["within"] else f"a one-sample {method}"
    if test["kind"] in ("correlation", "reliability"):
        return f"{test['method'].title()}'s {method}"
    return method


def _describe_test_design(test: dict[str, Any], is_robust: bool, labels: Labels) -> str:
    subject = labels.format_names(test["values"])
    if test["table"] == "roi":
        subject = "the regional estimates" if test["values"] == ["estimate"] else f"{subject} in the regions"
    method = _get_method_name(test, is_robust)
    if isinstance(test["against"], list):
        method += f" with {labels.format_names(test['against'])}"
    elif test["against"] is not None:
        method += f" against {test['against']:g}"
    if test["formula"]:
        method += f" on {labels.format_term(test['formula'])}"
    clauses = [f"In the analysis “{labels.format_name(test['name'])}”, we analysed {subject} with {method}"]
    factors = []
    if test["between"]:
        factors.append(f"{labels.format_name(test['between'])} varying between participants")
    if test["within"]:
        factors.append(f"{labels.format_names(test['within'])} varying within participants")
    if factors:
        clauses.append(f"with {' and '.join(factors)}")
    if test["by"]:
        clauses.append(f"separately for each {labels.format_names(test['by'])}")
    if test["match"]:
        clauses.append(f"in pairs matched on {labels.format_name(test['match']['on'])}")
    if test["rows"]:
        clauses.append(f"restricted to observations with {test['rows']}")
    return f"{', '.join(clauses)}."


def _describe_correction(test: dict[str, Any], results: pd.DataFrame) -> list[str]:
    """Describe the correction over a test's rows, if it had more than one to correct."""
    if test["kind"] == "anova" or results["p_corrected"].isna().all():
        return []
    if results.dropna(subset="p_corrected")["statistic"].value_counts().max() == 1:
        return ["The test was two-sided."]
    return [
        f"Tests were two-sided, and corrected for their number by {_CORRECTION_METHODS[test['correction']]}."
    ]


def _describe_test_inputs(test: dict[str, Any], results: pd.DataFrame) -> list[str]:
    """Describe the random terms and the kind of estimates that the test's `results` record."""
    sentences = []
    for terms in results["random"].dropna().unique():
        sentences.append(f"The random effects for participants were {terms}.")
    for estimates in results["estimates"].dropna().unique():
        if estimates == "hierarchical" and test["kind"] == "reliability":
            sentences.append(_ESTIMATES["halves"])
        else:
            sentences.append(_ESTIMATES[estimates])
    return sentences

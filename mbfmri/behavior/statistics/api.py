"""Running one ``[[test]]`` on one table."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
lazy from statsmodels.stats.multitest import multipletests

from mbfmri.behavior.results import Fit
from mbfmri.behavior.statistics.classical import Row
from mbfmri.behavior.statistics.estimates import (
    FittedModel,
    ParameterColumns,
    ParameterEstimates,
    check_bounds,
    list_parameter_columns,
    select_participant_level,
    validate_parameter_test,
)
from mbfmri.behavior.statistics.methods import prepare_computation
from mbfmri.behavior.statistics.samples import PARTICIPANT_ID, encode_factor, match_participants
from mbfmri.behavior.statistics.settings import StatisticSettings
from mbfmri.behavior.statistics.tables import list_read_fits
from mbfmri.errors import InputError
from mbfmri.stats.holm import adjust_holm
from mbfmri.tabular.columns import find_column, get_column
from mbfmri.tabular.expressions import evaluate_condition, list_expression_columns

COLUMN_DESCRIPTIONS = {
    "name": "The test's name",
    "kind": "The kind of test",
    "value": "What was tested",
    "level": "The level of the `by` columns",
    "term": "The effect, contrast or coefficient",
    "n": "Participants",
    "estimate": "Mean or difference of means (medians for rank tests), correlation, or coefficient",
    "se": "Standard error, or posterior SD",
    "low": "Lower end of the 95% confidence or credible interval",
    "high": "Upper end of that interval",
    "statistic": "The name of the test statistic",
    "stat": "Its value",
    "z": "The normal deviate with the same p, signed like the effect",
    "df": "Degrees of freedom, before any multiplication by epsilon",
    "df_error": "Error degrees of freedom of F, before any multiplication by epsilon",
    "epsilon": "Greenhouse-Geisser epsilon, by which both degrees of freedom are multiplied",
    "p": "Two-sided p, uncorrected",
    "p_corrected": "p after epsilon (F), the studentised range (pairs), or `correction` over the test's rows",
    "effect_size": "Cohen's d, rank-biserial r, partial eta squared, or Spearman-Brown reliability",
    "bayes_factor": "Evidence for unequal over equal means",
    "p_positive": "Posterior probability that the coefficient is above 0",
    "r_hat": "Split R-hat",
    "ess": "Effective sample size",
    "divergences": "Divergent transitions after warm-up",
    "converged": "Whether the optimiser converged, or the chains passed their checks",
    "estimates": "The estimates of fitted parameters that were tested: hierarchical, fitted or mle",
    "random": "The terms that vary by participant",
    "note": "Why there is no test, in a region that was chosen from the data",
    "resamples": "The number of resamples, where it was raised for a large family of regions",
}
_INFERENCE_COLUMNS = ("se", "low", "high", "stat", "df", "p", "p_positive")
_KINDS_WITH_CORRECTION = ("t", "mann_whitney", "wilcoxon", "correlation", "reliability")
_STATSMODELS_CORRECTIONS = {"bonferroni": "bonferroni", "fdr": "fdr_bh"}

# Takes the data of one level of ``by``, a tested value, the test and its rows. Returns the rows to report.
type TermReview = Callable[[pd.DataFrame, str, StatisticSettings, list[Row]], list[Row]]


@dataclass(frozen=True)
class _Analysis:
    """The validated test of one value at one level of ``by``. Each of its rows gets the `labels`."""

    labels: Row
    table: pd.DataFrame
    settings: StatisticSettings
    compute_rows: Callable[[], list[Row]]


def run_test(table: pd.DataFrame, *, fit: Fit | None = None, seed: int = 0, **settings: Any) -> pd.DataFrame:
    """Test the columns of any table.

    Parameters
    ----------
    table : DataFrame
        With ``participant_id`` if any participant has several rows.
    fit : Fit, optional
        The result of `fit_model`, if `table` has columns of its parameters.
    seed : int
        The seed of all resampling.
    **settings
        The keys of ``[[test]]``: kind, values, between, within, against, formula, ...

    Returns
    -------
    DataFrame
        A row for each value, level and term.
    """
    test_settings = StatisticSettings.parse({"name": "test"} | settings)
    if fit is not None:
        table = table.assign(participant_id=get_column(table, PARTICIPANT_ID))
    return compute_test(table, test_settings, find_fitted_columns(table, test_settings, fit, seed), seed)


def find_fitted_columns(
    table: pd.DataFrame, settings: StatisticSettings, fit: Fit | None, seed: int
) -> ParameterColumns:
    """Find the origin of the parameters of `fit`, after checking their convergence and values in `table`."""
    if fit is None:
        return {}
    fit.check_convergence(*list_read_fits(settings, {fit.label: fit.bound_model, **fit.bound_models}))
    _check_fitted_values(table, fit)
    participant_ids = list(fit.parameters[PARTICIPANT_ID])
    model = FittedModel(fit.bound_model, participant_ids, fit.parameters, seed, fit.has_given_parameters)
    return list_parameter_columns(model)


def _check_fitted_values(table: pd.DataFrame, fit: Fit) -> None:
    """Reject a column with a parameter's name and other values, which its estimates would replace."""
    fitted = fit.parameters.set_index(PARTICIPANT_ID).reindex(table[PARTICIPANT_ID])
    for name in table.columns.intersection(fit.bound_model.parameter_names):
        values = pd.to_numeric(table[name], errors="coerce")
        if not np.allclose(values, fitted[name]):
            raise InputError(
                f"the column '{name}' differs from fit.parameters. Keep its values and participant_id, "
                f'and transform them in `values`, as in "log({name})".'
            )


def compute_test(
    table: pd.DataFrame,
    settings: StatisticSettings,
    parameter_columns: ParameterColumns,
    seed: int,
    review_terms: TermReview | None = None,
) -> pd.DataFrame:
    """Run a test, and correct the p-values of its rows together.

    Parameters
    ----------
    table
        The data, before ``rows`` and ``match`` are applied.
    settings
        The test.
    parameter_columns
        The columns of `table` that hold fitted parameters.
    seed
        The seed of all resampling.
    review_terms
        May withhold or raise p-values, before they are corrected.

    Returns
    -------
    DataFrame
        A row for each value, level and term, with the applicable columns of `COLUMN_DESCRIPTIONS`.
    """
    analyses = _prepare_analyses(table, settings, parameter_columns, seed)
    rows = []
    with np.errstate(all="ignore"):  # a constant sample gives NaN
        for analysis in analyses:
            terms = analysis.compute_rows()
            if review_terms is not None:
                terms = review_terms(analysis.table, analysis.labels["value"], analysis.settings, terms)
            rows += [analysis.labels | row for row in terms]
    results = pd.DataFrame(rows)

    if settings.kind in _KINDS_WITH_CORRECTION:
        families = results.dropna(subset="p").groupby("statistic")["p"]
        results["p_corrected"] = families.transform(_correct_family, settings.correction)
    if results["estimates"].isna().all():
        results = results.drop(columns="estimates")
    return results[[name for name in COLUMN_DESCRIPTIONS if name in results]]


def check_test(
    table: pd.DataFrame,
    settings: StatisticSettings,
    parameter_columns: ParameterColumns,
    placeholder_columns: list[str],
) -> None:
    """Raise the errors of `compute_test` that can be known before any model is fitted.

    Parameters
    ----------
    table, settings, parameter_columns
        As for `compute_test`.
    placeholder_columns
        The columns of `table` that have placeholders for the results of a fit.

    Raises
    ------
    InputError
    """
    is_selected = evaluate_condition(table, settings.rows).to_numpy()
    condition_columns = list_expression_columns(settings.rows) if settings.rows else []
    if any(find_column(placeholder_columns, name) for name in condition_columns):
        # Which rows remain is known only after the fit, so all of them are validated.
        for value in settings.values:
            if isinstance(settings.against, float):
                check_bounds(table, value, settings.against, parameter_columns)
            if not settings.by:
                validate_parameter_test(table, value, settings, parameter_columns)
        return

    # The matched pairs may depend on the fit too, so the test is validated without matching.
    if settings.match:
        match_participants(table[is_selected], settings.match)
    _prepare_analyses(table, settings.model_copy(update={"match": None}), parameter_columns, seed=0)


def _prepare_analyses(
    table: pd.DataFrame, settings: StatisticSettings, parameter_columns: ParameterColumns, seed: int
) -> list[_Analysis]:
    """Validate a test, without computing anything slow."""
    if settings.kind == "bayesian" and find_spec("numpyro") is None:
        raise InputError('kind = "bayesian" needs numpyro. Run pip install numpyro, or use kind = "mixed".')
    table = table[evaluate_condition(table, settings.rows).to_numpy()]
    if table.empty:
        raise InputError("no row is left to test; expected at least 1. Check `rows`.")
    if settings.match:
        table = table[get_column(table, PARTICIPANT_ID).isin(match_participants(table, settings.match))]

    analyses = []
    for level, rows in _split_levels(table, settings.by):
        participant_count = rows[PARTICIPANT_ID].nunique() if PARTICIPANT_ID in rows else len(rows)
        for value, single_settings in itertools.product(settings.values, _split_correlates(settings)):
            compute_rows = prepare_computation(rows, value, single_settings, seed)
            validate_parameter_test(rows, value, single_settings, parameter_columns)
            estimates = ParameterEstimates(rows, value, single_settings, parameter_columns)
            if estimates.label and settings.kind != "reliability":
                compute_rows = partial(_test_estimates, estimates, value, seed)
            labels = {
                "name": settings.name,
                "kind": settings.kind,
                "value": value,
                "level": level,
                "n": participant_count,
                "estimates": estimates.label,
            }
            analyses.append(_Analysis(labels, rows, single_settings, compute_rows))
    return analyses


def _split_levels(table: pd.DataFrame, by: tuple[str, ...]) -> Iterator[tuple[str | None, pd.DataFrame]]:
    """Yield the label and the rows of each combination of the `by` columns."""
    if not by:
        yield None, table
        return
    row_codes, factor_levels = zip(*(encode_factor(table, name) for name in by))
    for codes, rows in table.groupby(list(row_codes)):
        yield ", ".join(levels[code] for code, levels in zip(codes, factor_levels)), rows


def _split_correlates(settings: StatisticSettings) -> list[StatisticSettings]:
    """Return a test for each column in `against`."""
    if not isinstance(settings.against, tuple):
        return [settings]
    return [settings.model_copy(update={"against": (correlate,)}) for correlate in settings.against]


def _test_estimates(estimates: ParameterEstimates, value: str, seed: int) -> list[Row]:
    """Test each term on the estimates that belong to its null hypothesis."""
    results = []
    for is_within in estimates.list_hypotheses():
        compute_rows = prepare_computation(estimates.build_table(is_within), value, estimates.settings, seed)
        results.append(compute_rows())

    rows = results[0]
    if len(results) > 1:
        between_names = list(select_participant_level(estimates.table, estimates.predictor_names))
        for index, within_row in enumerate(results[1]):
            if _is_within_term(within_row, between_names):
                rows[index] = within_row
    if estimates.label == "hierarchical" and estimates.is_outcome:
        # Shrinkage toward the sample's mean understates the standard error of that mean.
        for row in rows:
            if row.get("is_intercept"):
                row |= {name: np.nan for name in _INFERENCE_COLUMNS if name in row}
    return rows


def _is_within_term(row: Row, between_names: list[str]) -> bool:
    """Return whether the term of a row involves none of the between-participant predictors."""
    if "is_within" in row:
        return row["is_within"]
    # formulaic names a regression's term after its variables, with their levels in brackets.
    patterns = (rf"(?<![\w.\[]){re.escape(name)}(?!\w)" for name in between_names)
    return not any(re.search(pattern, row["term"], re.IGNORECASE) for pattern in patterns)


def _correct_family(p: pd.Series, correction: str) -> np.ndarray:
    if correction == "holm":
        return adjust_holm(p)
    return np.asarray(multipletests(p, method=_STATSMODELS_CORRECTIONS[correction])[1])

"""A ``[[test]]`` on regional estimates: its table, and which of its terms a region allows."""

import itertools
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from mbfmri.behavior.statistics.api import check_test, compute_test
from mbfmri.behavior.statistics.classical import Row
from mbfmri.behavior.statistics.estimates import ParameterColumns
from mbfmri.behavior.statistics.samples import compute_cell_means
from mbfmri.behavior.statistics.settings import StatisticSettings
from mbfmri.errors import InputError, format_list
from mbfmri.roi.regression import RegressionInputs, RegressionResult, fit_regression
from mbfmri.roi.selection import SelectionContrast
from mbfmri.roi.settings import RegressionSettings
from mbfmri.tabular.columns import find_column
from mbfmri.tabular.expressions import evaluate_condition, list_expression_columns

# A two-sided bootstrap p is at least 2 / resamples, which is then at most .02 after Holm's correction.
_RESAMPLES_PER_TEST = 100
_MAX_RESAMPLES = 1_000_000
_DESCRIPTIVE_COLUMNS = ("term", "n", "estimate", "statistic", "estimates", "random")
_INTERVAL_COLUMNS = ("se", "low", "high", "z")
_KINDS_WITH_RESAMPLED_FAMILIES = ("t", "mann_whitney", "correlation")
_KINDS_WITH_SLOPES = ("t", "mann_whitney", "correlation")

# Whether a term can be tested: the p-value of its slope, or else why not.
type _SlopeTest = float | str


def build_roi_table(betas: pd.DataFrame, atlas_by_region: Mapping[str, str]) -> pd.DataFrame:
    """Build the table that ``table = "roi"`` names.

    Parameters
    ----------
    betas : DataFrame
        With ``participant_id``, ``region``, ``estimate`` and any other columns.
    atlas_by_region : mapping of str to str
        The whole atlas of each region that belongs to one.

    Returns
    -------
    DataFrame
        `betas` with ``atlas``, which is empty for other regions, and ``coverage``, the fraction of the
        region's rows that have an estimate. An atlas's regions without any are omitted.
    """
    table = betas.astype(dict.fromkeys(betas.select_dtypes("category"), object))
    table["atlas"] = [atlas_by_region.get(name, "") for name in table["region"]]
    table["coverage"] = table["estimate"].notna().groupby(table["region"]).transform("mean")
    return table[(table["coverage"] > 0) | (table["atlas"] == "")].reset_index(drop=True)


def check_roi_test(
    table: pd.DataFrame,
    settings: StatisticSettings,
    parameter_columns: ParameterColumns,
    placeholder_columns: list[str],
) -> None:
    """Raise the errors of `compute_roi_test` that are known in advance. The arguments are `check_test`'s."""
    _check_pooling(table, settings)
    check_test(table, settings, parameter_columns, [*placeholder_columns, "estimate", "n_voxels", "coverage"])


def compute_roi_test(
    table: pd.DataFrame,
    settings: StatisticSettings,
    parameter_columns: ParameterColumns,
    selections: Mapping[str, SelectionContrast],
    seed: int,
) -> pd.DataFrame:
    """Run a test on regional estimates.

    Parameters
    ----------
    table : DataFrame
        From `build_roi_table`, with the participants' columns.
    settings, parameter_columns, seed
        As for `compute_test`.
    selections : mapping of str to SelectionContrast
        For each region that was chosen from these data, the contrast whose peak it is.

    Returns
    -------
    DataFrame
        As from `compute_test`. A term that depends on a selection has a ``note`` in place of a test.
    """
    _check_pooling(table, settings)
    resample_count = _get_resample_count(table, settings)
    family_settings = settings.model_copy(update={"resamples": resample_count})
    results = compute_test(
        table, family_settings, parameter_columns, seed, partial(_review_terms, selections)
    )
    if resample_count > settings.resamples and settings.is_robust:
        results["resamples"] = resample_count
    return results


def _get_resample_count(table: pd.DataFrame, settings: StatisticSettings) -> int:
    """Return ``settings.resamples``, whose default grows so that a large family can be significant."""
    is_default = settings.resamples == StatisticSettings.model_fields["resamples"].default
    by_columns = [find_column(table.columns, name) for name in settings.by]
    is_one_sample = settings.kind == "t" and not settings.between
    is_resampled = settings.kind in _KINDS_WITH_RESAMPLED_FAMILIES and not is_one_sample
    if not is_default or not is_resampled or not by_columns or None in by_columns:
        return settings.resamples
    selected_rows = table[evaluate_condition(table, settings.rows).to_numpy()]
    test_count = len(selected_rows[by_columns].drop_duplicates()) * len(settings.values)
    return min(max(settings.resamples, _RESAMPLES_PER_TEST * test_count), _MAX_RESAMPLES)


def _check_pooling(table: pd.DataFrame, settings: StatisticSettings) -> None:
    """Reject a test that would average over regions or effects without naming that column."""
    selected_rows = table[evaluate_condition(table, settings.rows).to_numpy()]
    for name in ("region", "effect"):
        if name not in table or find_column(settings.list_columns(), name):
            continue
        labels = selected_rows[name].unique()
        if len(labels) > 1:
            raise InputError(
                f"the rows hold {len(labels)} values of {name} ({format_list(labels, 5)}); expected 1. "
                f'Choose one with rows = "{name} == {labels[0]!r}", or test each with by = "{name}".'
            )


def _review_terms(
    selections: Mapping[str, SelectionContrast],
    table: pd.DataFrame,
    value: str,
    settings: StatisticSettings,
    rows: list[Row],
) -> list[Row]:
    """Apply the rules for regions that were chosen from the data to the `rows` of one value and level.

    A difference between groups or a correlation is tested if the same slope would be in a regression. Its p
    is at least that slope's, whose standard error allows for the selection. At a common peak, unequal
    variances bias even these, so nothing is tested.
    """
    region_names = table["region"].unique()
    selected_names = [name for name in region_names if name in selections]
    if not selected_names:
        return rows
    selection = selections[selected_names[0]]
    slope_tests: list[_SlopeTest] = []
    if len(region_names) == 1 and not selection.is_common_peak and settings.kind in _KINDS_WITH_SLOPES:
        if settings.kind == "correlation":
            slope_tests = _test_correlation_slopes(table, value, settings, selection)
        elif settings.between:
            slope_tests = _test_group_slopes(table, value, settings.between, selection)
    slope_tests = slope_tests or [selection.explain_untested_mean()] * len(rows)

    reviewed_rows = []
    for row, slope_test in zip(rows, slope_tests, strict=True):
        if isinstance(slope_test, str):
            description = {name: row[name] for name in _DESCRIPTIVE_COLUMNS if name in row}
            reviewed_rows.append(description | {"p": np.nan, "note": slope_test})
        else:
            test = {name: entry for name, entry in row.items() if name not in _INTERVAL_COLUMNS}
            reviewed_rows.append(test | {"p": np.maximum(row["p"], slope_test)})
    return reviewed_rows


def _fit_slope(
    sample: pd.DataFrame, predictor_name: str, selection: SelectionContrast, by: str | None = None
) -> RegressionResult:
    """Regress the column ``outcome`` of `sample` on ``predictor``, which messages call `predictor_name`."""
    settings = RegressionSettings(name="slope", region="peak", formula="predictor", by=by)
    outcomes = {"raw": sample["outcome"].to_numpy()}
    result = fit_regression(RegressionInputs(sample, outcomes, settings, selection))
    is_untested_slope = result.coefficients["note"].notna() & (result.coefficients["role"] == "predictor")
    result.coefficients.loc[is_untested_slope, "note"] = selection.explain_untested_slope([predictor_name])
    return result


def _list_slope_tests(result: RegressionResult) -> dict[str | None, _SlopeTest]:
    """Return the test of the slope at each level of the regression's ``by``."""
    slopes = result.coefficients[result.coefficients["role"] == "predictor"]
    return {slope.level: slope.p if pd.isna(slope.note) else slope.note for slope in slopes.itertuples()}


def _test_group_slopes(
    table: pd.DataFrame, value: str, between: str, selection: SelectionContrast
) -> list[_SlopeTest]:
    """Test each pair of groups, in the order of the test's rows."""
    means = compute_cell_means(table, value, between)
    sample = pd.DataFrame(
        {"participant_id": means.participant_ids, "outcome": means.values[:, 0], "predictor": means.groups}
    )
    slope_tests: list[_SlopeTest] = []
    for pair in itertools.combinations(range(len(means.factors[between])), 2):
        result = _fit_slope(sample[sample["predictor"].isin(pair)], between, selection)
        slope_tests += _list_slope_tests(result).values()
    return slope_tests


def _test_correlation_slopes(
    table: pd.DataFrame, value: str, settings: StatisticSettings, selection: SelectionContrast
) -> list[_SlopeTest]:
    """Test the whole sample, each group and each pair of groups; nothing unless one side is the estimate."""
    assert isinstance(settings.against, tuple)
    sides = [value, settings.against[0]]
    predictors = [side for side in sides if not _reads_estimate(table, side)]
    if len(predictors) != 1:
        return []
    sides.remove(predictors[0])
    outcome_means = compute_cell_means(table, sides[0], settings.between)
    predictor_means = compute_cell_means(table, predictors[0], settings.between)
    columns = {
        "participant_id": outcome_means.participant_ids,
        "outcome": outcome_means.values[:, 0],
        "predictor": predictor_means.values[:, 0],
        "group": outcome_means.groups,
    }
    sample = pd.DataFrame(columns)
    slope_tests = list(_list_slope_tests(_fit_slope(sample, predictors[0], selection)).values())
    if not settings.between:
        return slope_tests

    result = _fit_slope(sample, predictors[0], selection, by="group")
    group_tests = _list_slope_tests(result)
    slope_tests += group_tests.values()
    for difference in result.differences.itertuples():
        pair_tests = [group_tests[difference.level], group_tests[difference.other]]
        notes = [test for test in pair_tests if isinstance(test, str)]
        slope_tests.append(notes[0] if notes else difference.p)
    return slope_tests


def _reads_estimate(table: pd.DataFrame, value: str) -> bool:
    """Return whether `value`, a column's name or an expression, depends on the column ``estimate``."""
    names = [value] if find_column(table.columns, value) else list_expression_columns(value)
    return find_column(names, "estimate") is not None

"""Bisquare regression of regional estimates on participants' columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import special

from mbfmri.errors import ErrorCollector, InputError, add_error_context, format_list
from mbfmri.labels import make_natural_sort_key
from mbfmri.roi.selection import SelectionContrast
from mbfmri.roi.settings import RegressionSettings
from mbfmri.stats.holm import adjust_holm
from mbfmri.stats.linear import check_full_rank, compute_row_weights
from mbfmri.stats.robust import fit_bisquare
from mbfmri.stats.sandwich import compute_degrees_of_freedom, compute_standard_errors
from mbfmri.tabular.columns import format_label, get_column
from mbfmri.tabular.formulas import build_model_matrix
from mbfmri.tabular.source import format_source_location

INTERCEPT = "Intercept"
ALPHA = 0.05
MIN_PARTICIPANTS = 4
LINE_POINT_COUNT = 50
SIGNIFICANT = "significant"
DEPENDS_ON_SCALING = "depends_on_scaling"

type _Columns = dict[str, object]


@dataclass(frozen=True, eq=False, repr=False)
class RegressionResult:
    """A robust regression, fitted separately for each level of ``by``.

    Attributes
    ----------
    coefficients : DataFrame
        level, scaling, term, estimate, se, t, df, p, n, role (intercept, predictor or covariate), note,
        se_robustfit and p_robustfit (MATLAB's inference), p_holm and conclusion (see `correct_family`).
    differences : DataFrame
        Whether a predictor's slope differs between two levels: level, other, scaling, term, estimate, se,
        t, df and p.
    points : DataFrame
        For each participant and predictor: level, scaling, term, participant_id, x, y, adjusted (y minus
        the other terms' effects) and the robust weight.
    lines : DataFrame
        For each predictor: level, scaling, term, x, the fit with other terms at their means, and its
        95% band from low to high.
    """

    coefficients: pd.DataFrame
    differences: pd.DataFrame
    points: pd.DataFrame
    lines: pd.DataFrame

    def list_warnings(self) -> list[str]:
        """List why terms other than the intercept got no test, as ``TERM: reason``."""
        terms = self.coefficients
        untested_terms = terms[terms["note"].notna() & (terms["role"] != "intercept")]
        return list(dict.fromkeys(f"{row.term}: {row.note}" for row in untested_terms.itertuples()))

    def _get_display_tables(self) -> dict[str, pd.DataFrame]:
        tables = {"Bisquare regression": self.coefficients, "Differences in slope": self.differences}
        return {title: table.dropna(axis=1, how="all") for title, table in tables.items() if len(table)}

    def __repr__(self) -> str:
        tables = self._get_display_tables()
        return "\n".join(f"{title}\n{table.to_string(index=False)}" for title, table in tables.items())

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{escape(title)}</p>{table.to_html(index=False, na_rep='n/a', float_format='{:.3g}'.format)}"
            for title, table in self._get_display_tables().items()
        )


@dataclass(frozen=True, eq=False)
class RegressionInputs:
    """The data and settings of one regression.

    Attributes
    ----------
    participants_table : DataFrame, n_participants rows
        With ``participant_id`` and the columns that `settings` names.
    outcomes : mapping of str to ndarray, shape (n_participants,)
        The estimates under each scaling, from `mbfmri.roi.scaling`.
    settings : RegressionSettings
    selection : SelectionContrast or None
        The contrast whose peak chose the region. Terms that depend on it get no test.
    unique_outcomes : mapping of str to ndarray, shape (n_participants,), or None
        For a modulator that later ones are orthogonalised against: `outcomes` without that orthogonalisation.
    """

    participants_table: pd.DataFrame
    outcomes: Mapping[str, np.ndarray]
    settings: RegressionSettings
    selection: SelectionContrast | None = None
    unique_outcomes: Mapping[str, np.ndarray] | None = None


@dataclass(frozen=True, eq=False)
class LevelDesign:
    """The design of a regression at one level of ``by``.

    Attributes
    ----------
    level : str or None
        None without ``by``.
    rows : ndarray of int, shape (n_level_participants,)
        Positions in the participants table.
    matrix : DataFrame, shape (n_level_participants, n_terms)
        Indexed by participant ID.
    predictors : list of str
        The terms that are neither the intercept nor covariates.
    """

    level: str | None
    rows: np.ndarray
    matrix: pd.DataFrame
    predictors: list[str]


def build_level_designs(participants_table: pd.DataFrame, settings: RegressionSettings) -> list[LevelDesign]:
    """Build and validate the design matrix of each level of ``settings.by``.

    Parameters
    ----------
    participants_table : DataFrame, n_participants rows
        With ``participant_id`` and the columns that `settings` names.
    settings : RegressionSettings

    Returns
    -------
    list of LevelDesign
        In the natural order of the levels.
    """
    labels = _get_level_labels(participants_table, settings.by)
    designs = []
    for level in sorted(set(labels), key=make_natural_sort_key):
        rows = np.flatnonzero(labels == level)
        level_table = participants_table.iloc[rows]
        location = None if level is None else f"{settings.by} = {level}"
        with add_error_context(location):
            matrix = build_model_matrix(settings.full_formula, level_table)
            formula_terms = matrix.columns
            if settings.covariates:
                formula_terms = build_model_matrix(settings.formula, level_table).columns
        predictors = [term for term in matrix if term in formula_terms and term != INTERCEPT]
        if not predictors:
            raise InputError(
                f'formula = "{settings.formula}" has no predictor; expected at least one. Name a column, '
                'such as "beta". For a test of the mean, use a [[test]] with table = "roi".'
            )
        with add_error_context(location):
            if len(rows) < MIN_PARTICIPANTS:
                raise InputError(
                    f"too few participants: {len(rows)}; a regression needs at least {MIN_PARTICIPANTS}."
                )
            check_full_rank(matrix, settings.full_formula)
        matrix = matrix.set_axis(level_table["participant_id"].to_numpy())
        designs.append(LevelDesign(level, rows, matrix, predictors))
    return designs


def _get_level_labels(participants_table: pd.DataFrame, by: str | None) -> np.ndarray:
    if not by:
        return np.full(len(participants_table), None)
    values = get_column(participants_table, by)
    if values.isna().any():
        location = format_source_location(participants_table, values.isna())
        raise InputError(
            f"{location}: '{by}' is n/a; expected a level of by. Fill it in, or leave the participant out "
            "by name with exclude."
        )
    return np.array([format_label(value) for value in values], object)


def fit_regressions(regressions: Sequence[RegressionInputs]) -> dict[str, RegressionResult]:
    """Fit several regressions, and correct those with the same ``family`` together.

    Parameters
    ----------
    regressions : sequence of RegressionInputs

    Returns
    -------
    dict of str to RegressionResult
        By ``settings.name``, in the order of `regressions`.
    """
    results = {}
    names_by_family: dict[str, list[str]] = {}
    errors = ErrorCollector()
    for regression in regressions:
        name = regression.settings.name
        names_by_family.setdefault(regression.settings.family, []).append(name)
        with errors.collect_errors(f"roi_regression '{name}'"):
            results[name] = fit_regression(regression)
    errors.raise_if_errors()
    for names in names_by_family.values():
        corrected_results = correct_family([results[name] for name in names])
        results.update(zip(names, corrected_results))
    return results


def fit_regression(regression: RegressionInputs) -> RegressionResult:
    """Fit a bisquare regression for each scaling and each level of ``by``.

    Parameters
    ----------
    regression : RegressionInputs

    Returns
    -------
    RegressionResult
        With this regression as a family of its own.
    """
    is_missing = ~np.isfinite(list(regression.outcomes.values())).all(axis=0)
    if is_missing.any():
        missing_ids = regression.participants_table["participant_id"][is_missing]
        raise InputError(
            f"{format_list(missing_ids)}: no estimate, as the region is outside the coverage or the value is "
            "n/a. Use another region, or leave the participant out by name with exclude."
        )
    designs = build_level_designs(regression.participants_table, regression.settings)
    coefficient_tables = []
    point_tables = []
    line_tables = []
    for scaling, outcome in regression.outcomes.items():
        for design in designs:
            level_fit = _LevelFit(design, outcome[design.rows], regression.settings, regression.selection)
            labels = {"level": design.level, "scaling": scaling}
            coefficient_tables.append(pd.DataFrame(labels | level_fit.test_terms()))
            for term in design.predictors:
                point_tables.append(pd.DataFrame(labels | level_fit.adjust_points(term)))
                line_tables.append(pd.DataFrame(labels | level_fit.predict_line(term)))
    coefficients = pd.concat(coefficient_tables, ignore_index=True)
    coefficients = coefficients.assign(unique_estimate=np.nan, unique_p=np.nan)
    if regression.unique_outcomes is not None:
        unique_regression = replace(regression, outcomes=regression.unique_outcomes, unique_outcomes=None)
        unique_terms = fit_regression(unique_regression).coefficients
        coefficients = coefficients.assign(
            unique_estimate=unique_terms["estimate"], unique_p=unique_terms["p"]
        )
    result = RegressionResult(
        coefficients=coefficients,
        differences=_test_slope_differences(coefficients),
        points=pd.concat(point_tables, ignore_index=True),
        lines=pd.concat(line_tables, ignore_index=True),
    )
    return correct_family([result])[0]


class _LevelFit:
    """The fit of one `outcome`, shape (n_level_participants,), to the design of one level."""

    def __init__(
        self,
        design: LevelDesign,
        outcome: np.ndarray,
        settings: RegressionSettings,
        selection: SelectionContrast | None,
    ) -> None:
        self.design = design
        self.outcome = outcome
        self.settings = settings
        self.selection = selection
        self.terms = design.matrix.columns
        self.matrix = design.matrix.to_numpy()
        self.fit = fit_bisquare(self.matrix, outcome[None], settings.tune)
        if not np.isfinite(self.fit.covariance).all():
            raise InputError(
                "the estimates are constant, or the formula fits them exactly. Check the region and the maps."
            )
        self.coefficients = self.fit.coefficients[0]
        self.term_df = compute_degrees_of_freedom(self.matrix, settings.standard_error)

    def _compute_standard_errors(self, contrasts: np.ndarray) -> np.ndarray:
        selection_basis = None
        if self.selection is not None:
            selection_basis = self.selection.compute_basis(self.design.matrix.index)
        standard_errors = compute_standard_errors(
            self.fit,
            self.matrix,
            self.outcome[None],
            contrasts,
            self.settings.standard_error,
            selection_basis,
        )
        return np.asarray(standard_errors[0])

    def _explain_untested_terms(self) -> list[str | None]:
        if self.selection is None:
            return [None for _ in self.terms]
        if self.selection.is_common_peak and self.settings.standard_error != "robustfit":
            return [self.selection.explain_common_peak() for _ in self.terms]
        notes = []
        for term, weights in zip(self.terms, compute_row_weights(self.matrix, np.eye(len(self.terms)))):
            participant_weights = pd.Series(weights, self.design.matrix.index)
            notes.append(
                self.selection.explain_circularity(
                    participant_weights, term == INTERCEPT, self.settings.formula
                )
            )
        return notes

    def test_terms(self) -> _Columns:
        """Return the columns of `RegressionResult.coefficients`, with a value for each term."""
        notes = self._explain_untested_terms()
        is_tested = pd.isna(notes)
        se = np.where(is_tested, self._compute_standard_errors(np.eye(len(self.terms))), np.nan)
        robustfit_se = np.where(is_tested, np.sqrt(np.diag(self.fit.covariance[0])), np.nan)
        role_masks = [self.terms == INTERCEPT, self.terms.isin(self.design.predictors)]
        return {
            "term": self.terms,
            **_compute_t_test(self.coefficients, se, self.term_df),
            "n": len(self.outcome),
            "role": np.select(role_masks, ["intercept", "predictor"], "covariate"),
            "note": notes,
            "se_robustfit": robustfit_se,
            "p_robustfit": _compute_t_test(self.coefficients, robustfit_se, self.fit.df[0])["p"],
        }

    def adjust_points(self, term: str) -> _Columns:
        """Return the columns of `RegressionResult.points` for one predictor."""
        other_coefficients = np.where(self.terms == term, 0, self.coefficients)
        centered_matrix = self.matrix - self.matrix.mean(axis=0)
        return {
            "term": term,
            "participant_id": self.design.matrix.index,
            "x": self.design.matrix[term].to_numpy(),
            "y": self.outcome,
            "adjusted": self.outcome - centered_matrix @ other_coefficients,
            "weight": self.fit.weights[0],
        }

    def predict_line(self, term: str) -> _Columns:
        """Return the columns of `RegressionResult.lines` for one predictor."""
        predictor = self.design.matrix[term]
        x = np.linspace(predictor.min(), predictor.max(), LINE_POINT_COUNT)
        contrasts = np.where(self.terms == term, x[:, None], self.matrix.mean(axis=0))
        prediction = contrasts @ self.coefficients
        half_width = np.full(len(x), np.nan)
        if self.selection is None:  # the band includes the intercept, which a selection biases
            critical_t = special.stdtrit(self.term_df[self.terms.get_loc(term)], 1 - ALPHA / 2)
            half_width = critical_t * self._compute_standard_errors(contrasts)
        return {
            "term": term,
            "x": x,
            "fit": prediction,
            "low": prediction - half_width,
            "high": prediction + half_width,
        }


def _compute_t_test(estimate: np.ndarray, se: np.ndarray, df: np.ndarray) -> _Columns:
    t = estimate / se
    return {"estimate": estimate, "se": se, "t": t, "df": df, "p": 2 * special.stdtr(df, -abs(t))}


def _test_slope_differences(coefficients: pd.DataFrame) -> pd.DataFrame:
    """Apply Welch's test to each pair of levels' slopes, so that each level keeps its own error scale."""
    slopes = coefficients[coefficients["role"] == "predictor"]
    rows = []
    for (scaling, term), levels in slopes.groupby(["scaling", "term"], sort=False):
        for first, second in combinations(levels.itertuples(), 2):
            variance = first.se**2 + second.se**2
            df = variance**2 / (first.se**4 / first.df + second.se**4 / second.df)
            labels = {"level": first.level, "other": second.level, "scaling": scaling, "term": term}
            rows.append(labels | _compute_t_test(first.estimate - second.estimate, np.sqrt(variance), df))
    return pd.DataFrame(rows, columns=["level", "other", "scaling", "term", "estimate", "se", "t", "df", "p"])


def correct_family(results: Sequence[RegressionResult]) -> list[RegressionResult]:
    """Correct the slopes of several regressions together, and draw a conclusion on each.

    Parameters
    ----------
    results : sequence of RegressionResult
        The regressions of one family.

    Returns
    -------
    list of RegressionResult
        With two columns of `coefficients` set: ``p_holm``, which covers the family's predictors under one
        scaling, and the ``conclusion`` of `draw_conclusions`.
    """
    family_terms = pd.concat([result.coefficients for result in results], keys=range(len(results)))
    slope_p = family_terms["p"].where(family_terms["role"] == "predictor")
    family_terms["p_holm"] = slope_p.groupby(family_terms["scaling"]).transform(adjust_holm)
    corrected_results = []
    for index, result in enumerate(results):
        coefficients = family_terms.loc[index]
        coefficients = coefficients.assign(conclusion=draw_conclusions(coefficients))
        corrected_results.append(replace(result, coefficients=coefficients))
    return corrected_results


def draw_conclusions(coefficients: pd.DataFrame) -> pd.Series:
    """Decide whether each slope is significant whatever the scaling.

    Parameters
    ----------
    coefficients : DataFrame
        The `RegressionResult.coefficients` of one regression, with ``p_holm``.

    Returns
    -------
    Series
        ``significant`` if ``p_holm`` is below .05, with one sign, under each of the slope's scalings;
        ``depends_on_scaling`` if it is only under some; and otherwise None.
    """
    significant_signs = np.sign(coefficients["estimate"]).where(coefficients["p_holm"] < ALPHA, 0)
    slopes = significant_signs.groupby([coefficients["level"], coefficients["term"]], dropna=False)
    lowest_signs = slopes.transform("min")
    highest_signs = slopes.transform("max")
    conclusions = np.full(len(coefficients), None)
    conclusions[highest_signs != 0] = SIGNIFICANT
    conclusions[lowest_signs != highest_signs] = DEPENDS_ON_SCALING
    return pd.Series(conclusions, coefficients.index, dtype=object)

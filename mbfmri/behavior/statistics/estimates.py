"""The rules for tests on fitted parameters: which estimates they use, and which tests are invalid."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.mcmc.posterior import check_refit_convergence
from mbfmri.behavior.mcmc.predictors import (
    check_not_pooled,
    check_not_retested,
    check_predictors_are_modeled,
    read_pooling_predictors,
)
from mbfmri.behavior.parameters import FreeParameter
from mbfmri.behavior.recovery import fit_halves
from mbfmri.behavior.statistics.posterior import PosteriorDraws, estimate_under_null, sample_posteriors
from mbfmri.behavior.statistics.samples import PARTICIPANT_ID, evaluate_value
from mbfmri.behavior.statistics.settings import StatisticSettings
from mbfmri.errors import InputError, format_list
from mbfmri.memoization import memoize
from mbfmri.tabular.columns import find_column, get_column
from mbfmri.tabular.expressions import evaluate_expression, list_expression_columns
from mbfmri.tabular.formulas import list_formula_columns


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A model whose parameters can be tested. It keeps its posterior draws and refits for later tests.

    Attributes
    ----------
    bound_model : BoundModel
    participant_ids : list of str
        The participants who are analysed.
    parameters : DataFrame or None
        Their rows of the table of fitted parameters; None to validate a test before fitting.
    seed : int
        The seed of the posterior draws and refits.
    is_given : bool
        Whether the user supplied the parameters. They are then tested as they are.
    allow_unconverged : bool
        Whether refits by MCMC may be tested if their chains have not converged.
    """

    bound_model: BoundModel
    participant_ids: list[str]
    parameters: pd.DataFrame | None
    seed: int
    is_given: bool = False
    allow_unconverged: bool = False

    @cached_property
    def draws(self) -> PosteriorDraws:
        """Importance samples of each participant's parameters."""
        likelihoods = list(map(self.bound_model.get_likelihood, self.participant_ids))
        return sample_posteriors(likelihoods, self.seed)

    @memoize
    def refit_halves(self, split: str, estimates: str) -> pd.DataFrame:
        """Fit the model to each half of the trials.

        Parameters
        ----------
        split : {"odd_even", "halves"}
        estimates : {"hierarchical", "fitted"}
            Fit under one population prior within the same bounds, or by the model's own method.

        Returns
        -------
        DataFrame
            As from `fit_halves`.
        """
        bound_model = self.bound_model
        if estimates == "hierarchical":
            priors = {}
            for free_parameter in bound_model.free_parameters:
                priors[free_parameter.parameter] = f"uniform({free_parameter.low}, {free_parameter.high})"
            changes = {
                "method": "hierarchical",
                "pool_by": None,
                "optimizer": "quasi_newton",
                "priors": priors,
            }
            # fit_halves binds the model anew from these settings.
            bound_model = replace(bound_model, settings=bound_model.settings.model_copy(update=changes))
        halves = fit_halves(bound_model, self.participant_ids, split, self.seed)
        if not self.allow_unconverged:
            check_refit_convergence(halves["flags"], "the halves of the trials")
        return halves


@dataclass(frozen=True)
class ParameterColumn:
    """The origin of a column of fitted parameters.

    Attributes
    ----------
    sources
        The model and the index of its free parameter, for each value of the column `selector`.
    selector
        None if all rows have the same source, whose key is then None.
    """

    sources: Mapping[Any, tuple[FittedModel, int]]
    selector: str | None = None


@dataclass(frozen=True)
class _Source:
    """The rows of one column that hold one free parameter."""

    column: str
    rows: np.ndarray
    model: FittedModel
    index: int

    @property
    def free_parameter(self) -> FreeParameter:
        return self.model.bound_model.free_parameters[self.index]


type ParameterColumns = Mapping[str, ParameterColumn]


def list_parameter_columns(model: FittedModel, prefix: str = "") -> dict[str, ParameterColumn]:
    """Return a column for each of the model's free parameters, with `prefix` before its name."""
    names = model.bound_model.parameter_names
    return {prefix + name: ParameterColumn({None: (model, index)}) for index, name in enumerate(names)}


def _list_columns(table: pd.DataFrame, expression: str) -> list[str]:
    """List the columns that a value reads, as `table` spells them."""
    names = [expression] if find_column(table.columns, expression) else list_expression_columns(expression)
    return [str(get_column(table, name).name) for name in names]


def _list_predictors(table: pd.DataFrame, settings: StatisticSettings) -> list[str]:
    """Return the columns that `between`, `against` and `formula` read."""
    names = list_formula_columns(settings.formula or "1")
    if settings.between:
        names.append(settings.between)
    if isinstance(settings.against, tuple):
        for expression in settings.against:
            names += _list_columns(table, expression)
    return list(dict.fromkeys(str(get_column(table, name).name) for name in names))


def _find_sources(table: pd.DataFrame, names: list[str], parameters: ParameterColumns) -> list[_Source]:
    sources = []
    for name in dict.fromkeys(names):
        if name not in parameters:
            continue
        selector = parameters[name].selector
        for key, (model, index) in parameters[name].sources.items():
            rows = table[PARTICIPANT_ID].isin(model.participant_ids)
            if selector:
                rows &= table[selector] == key
            if rows.any():
                sources.append(_Source(name, rows.to_numpy(), model, index))
    return sources


def _find_estimated_sources(
    table: pd.DataFrame, names: list[str], parameters: ParameterColumns
) -> list[_Source]:
    return [source for source in _find_sources(table, names, parameters) if not source.model.is_given]


def select_participant_level(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return those of the columns that vary only between participants, with a row for each participant."""
    grouped = table[list(dict.fromkeys(names))].groupby(table[PARTICIPANT_ID].to_numpy())
    values = grouped.first()
    return values.loc[:, (grouped.nunique() == 1).all() & (values.nunique() > 1)]


def validate_parameter_test(
    table: pd.DataFrame, value: str, settings: StatisticSettings, parameters: ParameterColumns
) -> None:
    """Reject a test of the expression `value` whose result the fitting would determine.

    Parameters
    ----------
    table, value, settings, parameters
        As for `ParameterEstimates`.

    Raises
    ------
    InputError
        If `value` is tested against its bound or on the predictors of ``pool_by`` or ``formula``, or if it
        holds estimates whose model is unknown.
    """
    value_columns = _list_columns(table, value)
    names = value_columns + _list_predictors(table, settings)
    for name in names:
        is_estimate = f"mle_{name}" in table or (f"se_{name}" in table and "loglik" in table)
        if is_estimate and name not in parameters and settings.estimates == "hierarchical":
            raise InputError(
                f"'{name}' holds fitted estimates, whose bias depends on each participant's choice noise. "
                "A valid test needs the model: pass fit= to run_test, or test the parameters of the study's "
                '[behavior] model. To test the column as it is, set estimates = "fitted".'
            )
    if isinstance(settings.against, float):
        check_bounds(table, value, settings.against, parameters)
    for source in _find_sources(table, names, parameters):
        if source.model.bound_model.settings.pool_by and not source.model.is_given:
            covariate_names = [name for name in names if name not in parameters]
            covariates = select_participant_level(table[source.rows], covariate_names)
            _check_pooled_groups(source, covariates, settings)
    sources = _find_estimated_sources(table, names, parameters)
    for source in sources:
        if source.model.bound_model.settings.method == "mcmc":
            # A parameter that is a predictor is tested against the value, and not against other predictors.
            is_outcome = source.column in value_columns
            opposed_names = [
                name for name in (names if is_outcome else value_columns) if name not in parameters
            ]
            _check_sampled_predictors(source, select_participant_level(table[source.rows], opposed_names))
            if settings.estimates == "fitted":
                _check_posterior_means(source, is_outcome, table[source.rows], settings)
            if is_outcome and settings.estimates == "fitted":
                _check_sampled_levels(source, sources, settings)


def check_bounds(table: pd.DataFrame, value: str, against: float, parameters: ParameterColumns) -> None:
    """Reject a constant that `value` cannot fall on both sides of, within the parameters' bounds.

    Parameters
    ----------
    table, value, parameters
        As for `ParameterEstimates`.
    against
        The constant.

    Raises
    ------
    InputError
    """
    rng = np.random.default_rng(0)
    points = {}
    for name in _list_columns(table, value):
        parameter_name = name if name in parameters else name.removeprefix("mle_")
        sources = _find_sources(table, [parameter_name], parameters)
        if not sources:
            return
        # Two thirds of the points lie on a bound.
        free_parameter = sources[0].free_parameter
        points[name] = np.interp(rng.uniform(-1, 2, 1000), [0, 1], [free_parameter.low, free_parameter.high])
    if not points:
        return
    grid = pd.DataFrame(points)
    is_column = find_column(grid.columns, value) is not None
    values = get_column(grid, value) if is_column else evaluate_expression(grid, value).astype(float)
    if not values.min() < against < values.max():
        raise InputError(
            f"against = {against:g} is at or beyond a bound of '{value}', which ranges from {values.min():g} "
            f"to {values.max():g}. All estimation errors have one sign, so the test would be significant "
            "without an effect. Add a model with the parameter `fixed` at that value to [behavior] compare, "
            "and use the likelihood ratio in behavior/likelihood_ratios.tsv."
        )


def _check_pooled_groups(source: _Source, covariates: pd.DataFrame, settings: StatisticSettings) -> None:
    """Reject a covariate that the levels of `pool_by` determine, or that determines them."""
    bound_model = source.model.bound_model
    pool_by = bound_model.settings.pool_by
    pools = pd.Series(bound_model.pool_labels)[covariates.index]
    if pools.nunique() < 2:
        return
    for name, values in covariates.items():
        is_determined = (values.groupby(pools).nunique() == 1).all()
        determines_pool = (pools.groupby(values).nunique() == 1).all()
        if values.dtype.kind in "fiu" and not find_column([str(name)], settings.between or ""):
            ranges = values.groupby(pools).agg(["min", "max"]).sort_values("min").to_numpy()
            determines_pool = (ranges[1:, 0] > ranges[:-1, 1]).all()
        if is_determined or determines_pool:
            raise InputError(
                f"'{source.column}' was fitted with pool_by = \"{pool_by}\", which shrinks the estimates of "
                f"{format_list(sorted(set(pools)))} toward separate means, so a test on '{name}' is "
                "circular. Remove pool_by, or test within each level with `by`."
            )


def _check_sampled_predictors(source: _Source, covariates: pd.DataFrame) -> None:
    """Reject a covariate that is a predictor in the parameter's population formula."""
    bound_model = source.model.bound_model
    parameter = source.free_parameter
    predictors = read_pooling_predictors(
        bound_model.trials, bound_model.settings, parameter, covariates.index
    )
    check_not_retested(source.column, predictors, covariates)


def _check_posterior_means(
    source: _Source, is_outcome: bool, rows: pd.DataFrame, settings: StatisticSettings
) -> None:
    """Reject a test in which a parameter's posterior means would stand in for its population's predictors."""
    bound_model = source.model.bound_model
    participant_ids = rows[PARTICIPANT_ID].unique()
    predictors = read_pooling_predictors(
        bound_model.trials, bound_model.settings, source.free_parameter, participant_ids
    )
    covariate_names = _list_predictors(rows, settings)
    if is_outcome:
        check_not_pooled(source.column, predictors, select_participant_level(rows, covariate_names))
    else:
        check_predictors_are_modeled(source.column, predictors, covariate_names)


def _check_sampled_levels(source: _Source, sources: list[_Source], settings: StatisticSettings) -> None:
    """Reject a test between the posterior means of a parameter's `by` levels, whose contrast was pooled."""
    parameter = source.free_parameter
    for other in sources:
        is_same_parameter = (
            other.model is source.model and other.free_parameter.parameter == parameter.parameter
        )
        is_compared = other.column != source.column or settings.within or settings.formula
        if is_same_parameter and other.index != source.index and is_compared:
            raise InputError(
                f'estimates = "fitted": {parameter.name} and {other.free_parameter.name} were shrunk toward '
                "their mean difference, so a test between them is circular. That difference and its interval "
                "are in behavior/population.tsv. Use that, or remove `estimates`."
            )


class ParameterEstimates:
    """The estimates with which one value is tested.

    Parameters
    ----------
    table
        The rows to test, with the fitted values.
    value
        The tested column or expression.
    settings
        The test.
    parameters
        The columns of `table` that hold fitted parameters.

    Attributes
    ----------
    label
        "hierarchical", "fitted" or "mle"; None if the test reads no fitted parameter.
    is_outcome
        Whether `value` reads fitted parameters.
    """

    def __init__(
        self, table: pd.DataFrame, value: str, settings: StatisticSettings, parameters: ParameterColumns
    ) -> None:
        value_columns = _list_columns(table, value)
        predictors = _list_predictors(table, settings)
        self.table = table
        self.settings = settings
        self.covariate_names = [name for name in value_columns + predictors if name not in parameters]
        self.predictor_names = predictors
        self.outcomes = _find_estimated_sources(table, value_columns, parameters)
        self.predictors = _find_estimated_sources(table, predictors, parameters)
        self.sources = self.outcomes + self.predictors
        self.is_outcome = bool(self.outcomes)
        self.label: str | None = settings.estimates
        if not self.sources:
            self.label = None
        elif isinstance(settings.against, float) and not self._is_condition_contrast(value):
            self.label = "mle"  # any prior moves all estimates toward or away from the constant
        elif settings.estimates == "hierarchical" and self._compares_models():
            self.label = "mle"  # each model's prior would shrink its estimates toward a separate mean

    def _compares_models(self) -> bool:
        """Whether the conditions of the test are different models' estimates of one parameter."""
        origins = {(source.column, source.model) for source in self.outcomes}
        has_several_models = len(origins) > len({name for name, _ in origins})
        return has_several_models and bool(self.settings.within or self.settings.formula)

    def _is_condition_contrast(self, value: str) -> bool:
        """Whether the null hypothesis is that one parameter is equal across its `by` levels."""
        families = {(source.model, source.free_parameter.parameter) for source in self.outcomes}
        if self.settings.estimates != "hierarchical" or len(families) > 1 or self.covariate_names:
            return False
        free_parameter = self.outcomes[0].free_parameter
        equal_values = np.linspace(free_parameter.low, free_parameter.high, 7)[1:-1]
        grid = pd.DataFrame({source.column: equal_values for source in self.outcomes})
        return bool(np.allclose(evaluate_value(grid, value), self.settings.against or 0))

    def list_hypotheses(self) -> list[bool]:
        """Return `is_within` for each set of estimates that the test's terms need."""
        if self.label != "hierarchical":
            return [False]
        if isinstance(self.settings.against, float):
            return [True]
        has_conditions = len({source.column for source in self.outcomes}) < len(self.outcomes)
        if not (has_conditions and (self.settings.within or self.settings.formula)):
            return [False]
        if select_participant_level(self.table, self.predictor_names).empty:
            return [True]
        return [False, True]

    def build_table(self, is_within: bool) -> pd.DataFrame:
        """Return the table with the estimates for within-participant terms, or for all other terms."""
        columns = {
            source.column: self.table[source.column].to_numpy(float, copy=True) for source in self.sources
        }
        for model in dict.fromkeys(source.model for source in self.sources):
            sources = [source for source in self.sources if source.model is model]
            if self.label == "hierarchical":
                estimates = self._estimate_model(model, sources, is_within)
            else:
                estimates = self._load_fitted(model)
            for source in sources:
                participants = self.table[PARTICIPANT_ID].to_numpy()[source.rows]
                columns[source.column][source.rows] = estimates.loc[participants, source.free_parameter.name]
        return self.table.assign(**columns)

    def _load_fitted(self, model: FittedModel) -> pd.DataFrame:
        assert model.parameters is not None
        fitted = model.parameters.set_index(PARTICIPANT_ID)
        if self.label != "mle":
            return fitted
        names = model.bound_model.parameter_names
        return fitted.assign(**{name: fitted[f"mle_{name}"] for name in names if f"mle_{name}" in fitted})

    def _estimate_model(self, model: FittedModel, sources: list[_Source], is_within: bool) -> pd.DataFrame:
        rows = np.any([source.rows for source in sources], axis=0)
        covariates = select_participant_level(self.table[rows], self.covariate_names)
        between = find_column(covariates.columns, self.settings.between or "")
        if between:
            covariates = covariates.astype({between: str})
        design = np.ones((len(covariates), 1))
        if not covariates.empty:
            predictors = pd.get_dummies(covariates, drop_first=True).to_numpy(float)
            standardized = (predictors - predictors.mean(axis=0)) / predictors.std(axis=0)
            design = np.column_stack([design, standardized])

        outcome_indices = {source.index for source in self.outcomes if source.model is model}
        predictor_indices = {source.index for source in self.predictors if source.model is model}
        associated_indices = []
        if outcome_indices and predictor_indices:
            associated_indices = sorted(outcome_indices | predictor_indices)
        estimates = estimate_under_null(
            model.draws.select_participants(pd.Index(model.participant_ids).get_indexer(covariates.index)),
            design,
            [source.index for source in sources],
            is_within=is_within,
            use_ranks=self.settings.uses_ranks,
            associated_indices=associated_indices,
        )
        return pd.DataFrame(estimates, covariates.index, model.bound_model.parameter_names)

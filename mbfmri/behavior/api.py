"""Fitting models and computing their trajectories, from a table of trials.

`fit_model` is a sequence of the functions below it. The fit stage calls the same ones, and caches the
result of `estimate_model`.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from mbfmri.behavior.binding import align_trial_mask, bind_model
from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.likelihood_ratio import compute_likelihood_ratios
from mbfmri.behavior.mcmc.fitting import is_sampled, sample_model
from mbfmri.behavior.mcmc.posterior import Posterior
from mbfmri.behavior.model import Model
from mbfmri.behavior.response_checks import check_comparable
from mbfmri.behavior.results import Fit
from mbfmri.behavior.settings import FitSettings, ModelSettings
from mbfmri.errors import ErrorCollector, InputError, add_error_context, format_list
from mbfmri.tabular.columns import check_label_consistency, find_column, get_column
from mbfmri.tabular.expressions import evaluate_condition
from mbfmri.tabular.formulas import build_model_matrix
from mbfmri.tabular.participants import join_participants
from mbfmri.tabular.source import format_source_location, has_source_index

DEFAULT_PARTICIPANT_ID = "sub-01"


def fit_model(
    trials: pd.DataFrame,
    model: str | type[Model],
    *,
    seed: int = 0,
    missed: str | pd.Series | None = None,
    parameters: pd.DataFrame | Mapping[str, float] | None = None,
    participants: pd.DataFrame | None = None,
    **settings: Any,
) -> Fit:
    """Fit a model to each participant's choices.

    Parameters
    ----------
    trials : DataFrame
        A row for each trial, in time order. Without ``participant_id``, all rows are one participant's.
    model : str or Model subclass
        A built-in name, ``"file.py:Class"``, or the class.
    seed : int
        The seed of the starting points, and of the simulations for likelihood ratios.
    missed : str or Series of bool, optional
        An expression or mask for the missed trials, besides those whose choice is n/a.
    parameters : DataFrame or mapping, optional
        Values to use instead of fitting `model`: a row for each participant, or one value of each
        parameter for all. The models in ``compare`` are still fitted.
    participants : DataFrame, optional
        A row for each participant, with ``participant_id`` and the columns that ``group_by``, ``pool_by``
        and ``formula`` name.
    **settings
        The other keys of ``[behavior]``, except ``table``: ``inputs``, ``choice_labels``, ``options``,
        ``by``, ``fixed``, ``priors``, ``method``, ``compare``, ``rows``, ``trajectories_from`` and so on.

    Returns
    -------
    Fit
        With the tables `parameters`, `trials`, `comparison` and `likelihood_ratios`. A fit by MCMC also
        has `population` and `posterior`. If its chains have not converged, there is a warning, and the
        signals in `trials` and the measures in `comparison` are n/a unless ``allow_unconverged=True``.
    """
    fit_settings = FitSettings.parse({"model": model} | settings)
    trials, is_missed = _select_trials(trials, fit_settings.rows, missed)
    bound_models = bind_models(trials, fit_settings.resolve_models(), is_missed, participants)
    main_model = bound_models[fit_settings.label]
    groups = get_median_groups(fit_settings, main_model.participant_ids, participants)

    parameter_tables = {}
    posteriors = {}
    for label, bound_model in bound_models.items():
        given_parameters = parameters if bound_model is main_model else None
        parameter_tables[label], posterior = estimate_model(bound_model, given_parameters, seed)
        if posterior is not None:
            posteriors[label] = posterior
            if not posterior.summary.has_converged:
                warnings.warn(posterior.summary.format_failure(label), RuntimeWarning, stacklevel=2)
    main_posterior = posteriors.get(fit_settings.label)
    trajectory_parameters = select_trajectory_parameters(
        parameter_tables[fit_settings.label],
        main_model.parameter_names,
        fit_settings.trajectories_from,
        groups,
        main_posterior and main_posterior.tabulate_signal_draws(),
    )
    fit = build_fit(
        bound_models, parameter_tables, trajectory_parameters, fit_settings.likelihood_ratio, seed
    )
    fit = attach_posteriors(fit, posteriors, fit_settings.allow_unconverged)
    return replace(fit, settings=fit_settings, has_given_parameters=parameters is not None)


def trajectories(
    trials: pd.DataFrame,
    model: str | type[Model],
    parameters: pd.DataFrame | Mapping[str, float],
    *,
    missed: str | pd.Series | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Compute a model's signals at given parameter values.

    Parameters
    ----------
    trials, model, missed
        As in `fit_model`.
    parameters : DataFrame or mapping
        A row for each participant, or one value of each parameter for all.
    **settings
        The keys of ``[behavior]`` that concern one model: ``inputs``, ``choice_labels``, ``options``, ``by``,
        ``fixed``, ``reset`` and so on.

    Returns
    -------
    DataFrame
        `trials` with a column for each signal and for ``logp``.
    """
    model_settings = ModelSettings.parse({"model": model} | settings)
    trials, is_missed = _select_trials(trials, None, missed)
    bound_model = bind_model(trials, model_settings, is_missed)
    return compute_trajectories(bound_model, estimate_parameters(bound_model, parameters))


def _select_trials(
    trials: pd.DataFrame, rows: str | None, missed: str | pd.Series | None
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the trials that meet the condition `rows`, and which of them `missed` declares."""
    if find_column(trials.columns, "participant_id") is None:
        trials = trials.assign(participant_id=DEFAULT_PARTICIPANT_ID)
    with add_error_context("rows"):
        is_selected = evaluate_condition(trials, rows).to_numpy()
    selected_trials = trials[is_selected]
    if isinstance(missed, str):
        with add_error_context("missed"):
            return selected_trials, evaluate_condition(selected_trials, missed)
    is_missed = align_trial_mask(trials, missed, "missed", default=False)
    return selected_trials, pd.Series(is_missed[is_selected], selected_trials.index)


def bind_models(
    trials: pd.DataFrame,
    models: Mapping[str, ModelSettings],
    missed: pd.Series | None = None,
    participants: pd.DataFrame | None = None,
) -> dict[str, BoundModel]:
    """Bind several models to the same trials, and report the errors of all of them together.

    Parameters
    ----------
    trials : DataFrame, n_trials rows
    models : mapping of str to ModelSettings
        The result of `FitSettings.resolve_models`.
    missed : Series of bool, length n_trials, optional
    participants : DataFrame, optional
        The source of the columns that `list_missing_pool_columns` lists, which are added to the trials.

    Returns
    -------
    dict of str to BoundModel
        With the keys of `models`.
    """
    if participants is not None:
        missing_names = list_missing_pool_columns(trials, models)
        for name in missing_names:
            values = get_participant_column(participants, name, get_column(trials, "participant_id"))
            trials = trials.assign(**{name: values.array})
        for settings in models.values():
            _check_predictors(participants, settings, trials, missing_names)
    errors = ErrorCollector()
    bound_models = {}
    for label, settings in models.items():
        with errors.collect_errors():
            bound_models[label] = bind_model(trials, settings, missed)
    errors.raise_if_errors()
    check_comparable(bound_models)
    return bound_models


def list_missing_pool_columns(trials: pd.DataFrame, models: Mapping[str, ModelSettings]) -> list[str]:
    """List the columns of the ``pool_by`` and ``formula`` of `models` that `trials` lacks."""
    names = []
    for settings in models.values():
        names += [settings.pool_by, *settings.predictor_names]
    return [name for name in dict.fromkeys(names) if name and not find_column(trials.columns, name)]


def _check_predictors(
    participants: pd.DataFrame, settings: ModelSettings, trials: pd.DataFrame, joined_names: Sequence[str]
) -> None:
    """Validate the predictors that come from `participants` there, so that an error names its row."""
    for name in settings.predictor_names:
        if name in joined_names:
            rows = join_participants(get_column(trials, "participant_id").unique(), participants)
            build_model_matrix(f"`{name}`", rows)


def get_participant_column(
    participants: pd.DataFrame, name: str, participant_ids: Sequence[str]
) -> pd.Series:
    """Look up a column of labels in the participants table.

    Parameters
    ----------
    participants : DataFrame
        With a row for each of `participant_ids`.
    name : str
    participant_ids : sequence of str
        They may repeat.

    Returns
    -------
    Series
        Indexed by `participant_ids`.
    """
    distinct_ids = list(dict.fromkeys(participant_ids))
    values = get_column(join_participants(distinct_ids, participants), name)
    check_label_consistency(values)
    return values.set_axis(distinct_ids).loc[list(participant_ids)]


def estimate_model(
    bound_model: BoundModel, given_parameters: pd.DataFrame | Mapping[str, float] | None = None, seed: int = 0
) -> tuple[pd.DataFrame, Posterior | None]:
    """Return the result of `estimate_parameters`, and the posterior if it is sampled."""
    if given_parameters is None and is_sampled(bound_model):
        return sample_model(bound_model, seed)
    table = estimate_parameters(bound_model, given_parameters, seed)
    if bound_model.settings.method == "mcmc" and not bound_model.free_parameters:
        table["elpd_loo"] = table["loglik"]  # nothing is learnt from the other participants
    return table, None


def estimate_parameters(
    bound_model: BoundModel, given_parameters: pd.DataFrame | Mapping[str, float] | None = None, seed: int = 0
) -> pd.DataFrame:
    """Fit a model, or evaluate it at given values.

    Parameters
    ----------
    bound_model : BoundModel
    given_parameters : DataFrame or mapping, optional
        A row for each participant of `bound_model`, or one value of each parameter for all.
    seed : int

    Returns
    -------
    DataFrame
        A row of estimates, measures of fit and flags for each participant.
    """
    if given_parameters is None:
        return bound_model.fit(seed=seed)
    if isinstance(given_parameters, Mapping):
        given_parameters = pd.DataFrame({"participant_id": bound_model.participant_ids, **given_parameters})
    check_given_parameters(bound_model, given_parameters)
    return bound_model.evaluate(given_parameters)


def check_given_parameters(bound_model: BoundModel, parameters: pd.DataFrame) -> None:
    """Raise InputError unless `parameters` has valid values for each participant of `bound_model`."""
    given_ids = set(get_column(parameters, "participant_id"))
    missing_ids = [
        participant_id for participant_id in bound_model.participant_ids if participant_id not in given_ids
    ]
    if missing_ids:
        location = format_source_location(parameters) if has_source_index(parameters) else "parameters"
        raise InputError(
            f"{location}: no row for {format_list(missing_ids)}; expected one for each participant who has "
            "trials. Add the row, or exclude the participant."
        )
    bound_model.extract_values(parameters)


def get_median_groups(
    settings: FitSettings, participant_ids: Sequence[str], participants: pd.DataFrame | None
) -> pd.Series | None:
    """Look up the groups within which ``trajectories_from = "group_median"`` takes medians.

    Parameters
    ----------
    settings : FitSettings
    participant_ids : sequence of str
    participants : DataFrame or None
        The participants table, with the column ``group_by``.

    Returns
    -------
    Series or None
        Indexed by `participant_ids`; None for the other values of ``trajectories_from``.
    """
    if settings.trajectories_from != "group_median":
        return None
    if participants is None:
        raise InputError(
            f'trajectories_from = "group_median" needs `participants`, a table with the columns '
            f"participant_id and {settings.group_by}."
        )
    groups = get_participant_column(participants, settings.group_by, participant_ids)
    if groups.isna().any():
        raise InputError(
            f"{format_source_location(participants)}: '{settings.group_by}' is n/a for "
            f"{format_list(groups.index[groups.isna()])}; expected a group for each participant. Fill it in."
        )
    return groups


def select_trajectory_parameters(
    parameters: pd.DataFrame,
    names: Sequence[str],
    trajectories_from: Literal["individual", "group_median", "sample_median"],
    groups: pd.Series | None = None,
    draws: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Select the values at which each participant's signals are computed.

    Parameters
    ----------
    parameters : DataFrame
        The estimates, with a row for each participant.
    names : sequence of str
        The free parameters.
    trajectories_from : {"individual", "group_median", "sample_median"}
    groups : Series, optional
        The result of `get_median_groups`.
    draws : DataFrame, optional
        The result of `Posterior.tabulate_signal_draws`, if the model was sampled.

    Returns
    -------
    DataFrame
        The rows of `parameters`, with ``participant_id`` and `names`; or `draws`, over which individual
        signals are averaged.
    """
    if trajectories_from == "individual" and draws is not None:
        return draws
    if trajectories_from == "individual":
        return parameters[["participant_id", *names]]
    return compute_median_parameters(parameters, names, groups)


def compute_median_parameters(
    parameters: pd.DataFrame, names: Sequence[str], groups: Sequence[Any] | pd.Series | None = None
) -> pd.DataFrame:
    """Replace each participant's values with the medians of a group, or of the sample.

    Parameters
    ----------
    parameters : DataFrame
        With a row for each participant.
    names : sequence of str
        The columns to take medians of.
    groups : sequence or Series, optional
        A label for each row of `parameters`, or a Series indexed by participant ID.

    Returns
    -------
    DataFrame
        The rows of `parameters`, with ``participant_id`` and `names`.
    """
    participant_ids = parameters["participant_id"]
    if groups is None:
        labels = np.zeros(len(parameters))
    elif isinstance(groups, pd.Series) and participant_ids.isin(groups.index).all():
        labels = groups.loc[participant_ids.to_numpy()].to_numpy()
    else:
        labels = np.asarray(groups)
    if pd.isna(labels).any():
        missing_ids = format_list(participant_ids[pd.isna(labels)])
        raise InputError(f"groups: n/a for {missing_ids}; expected a group for each participant. Fill it in.")
    medians = parameters[list(names)].groupby(labels).transform("median")
    return pd.concat([participant_ids, medians], axis=1)


def build_fit(
    bound_models: Mapping[str, BoundModel],
    parameter_tables: Mapping[str, pd.DataFrame],
    trajectory_parameters: pd.DataFrame,
    likelihood_ratio: Literal["bootstrap", "mean"],
    seed: int,
) -> Fit:
    """Compute the main model's signals, and test the nested models.

    Parameters
    ----------
    bound_models, parameter_tables : mapping
        Each model and its result of `estimate_parameters`, by label. The main model is first.
    trajectory_parameters : DataFrame
        The result of `select_trajectory_parameters` for the main model.
    likelihood_ratio : {"bootstrap", "mean"}
    seed : int

    Returns
    -------
    Fit
    """
    main_label, *comparison_labels = bound_models
    main_model = bound_models[main_label]
    ratios = None
    if comparison_labels:
        ratios = compute_likelihood_ratios(bound_models, parameter_tables, method=likelihood_ratio, seed=seed)
        if ratios.empty:
            ratios = None
    return Fit(
        parameters=parameter_tables[main_label],
        trials=compute_trajectories(main_model, trajectory_parameters),
        parameter_names=main_model.parameter_names,
        label=main_label,
        comparison_parameters={label: parameter_tables[label] for label in comparison_labels},
        likelihood_ratios=ratios,
        bound_models=bound_models,
    )


def attach_posteriors(fit: Fit, posteriors: Mapping[str, Posterior], allow_unconverged: bool) -> Fit:
    """Add `posteriors`, by label. The signals of unconverged chains become n/a, so that they feed no map."""
    fit = replace(fit, posteriors=posteriors, allow_unconverged=allow_unconverged)
    if not fit.is_withheld(fit.label):
        return fit
    return replace(fit, trials=fit.trials.assign(**dict.fromkeys(fit.bound_model.signal_names, np.nan)))


def compute_trajectories(bound_model: BoundModel, parameters: pd.DataFrame) -> pd.DataFrame:
    """Return the trials of the participants in `parameters`, with the signals at those values."""
    trials = bound_model.trials
    is_selected = get_column(trials, "participant_id").isin(get_column(parameters, "participant_id"))
    return join_signals(trials[is_selected.to_numpy()], bound_model.compute_signals(parameters))


def join_signals(trials: pd.DataFrame, signals: pd.DataFrame) -> pd.DataFrame:
    """Append the columns of `signals` to `trials` by position. A column of the same name gains ``_input``."""
    new_names = {}
    for name in trials.columns.intersection(signals.columns):
        new_name = f"{name}_input"
        while new_name in trials:
            new_name += "_input"
        new_names[name] = new_name
    signal_columns = {name: signals[name].to_numpy() for name in signals}
    return trials.rename(columns=new_names).assign(**signal_columns)

"""The fit stage: from choices to parameters, signals and a comparison of models.

Other stages get its results through the ``get_`` functions, which compute the fits that are not current.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd

from mbfmri.behavior import api
from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.catalog import clear_model_files, load_model
from mbfmri.behavior.estimators.catalog import make_estimator
from mbfmri.behavior.mcmc.fitting import bind_population, is_sampled
from mbfmri.behavior.response_checks import check_fittable
from mbfmri.behavior.settings import ModelSettings
from mbfmri.errors import ErrorCollector, InputError, add_error_context, format_list
from mbfmri.memoization import memoize
from mbfmri.study.events import add_derived_columns
from mbfmri.study.schema import BehaviorSettings
from mbfmri.study.trials import Trials, concatenate_tables
from mbfmri.tabular.expressions import evaluate_condition
from mbfmri.tabular.io import read_table
from mbfmri.tabular.source import format_source_location, get_line_numbers
from mbfmri.workflow.cache import MissingResultError, Step
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.fit_steps import add_deferred_columns, get_fit_filename, make_fit_call, save_fit_tables
from mbfmri.workflow.stages import imported, posterior

TABLES_STEP = "fit/tables"


def check_stage(context: PipelineContext) -> None:
    """Validate the models, the trials, the given parameters and the groups, without fitting."""
    if context.study.imported:
        imported.check_stage(context)
        return
    get_model_settings(context)
    errors = ErrorCollector()
    for participant_id in _list_required_participants(context):
        with errors.collect_errors():
            context.dataset.load_trials(participant_id)
    with errors.collect_errors():
        bound_model = get_bound_model(context)
        _report_coding(context)
        required_model = bound_model.select_participants(_list_fitted_participants(context, bound_model))
        with errors.collect_errors():
            given_parameters = _read_given_parameters(context)
            if given_parameters is None:
                check_fittable(required_model)
                _check_scored_trials(required_model)
            else:
                api.check_given_parameters(required_model, given_parameters)
        for participant_id in context.dataset.list_selected_participants():
            _check_deferred_columns(context.dataset.load_trials(participant_id), bound_model.signal_names)
        for label in _list_sampled_models(context) if context.pooled_ids is None else ():
            with errors.collect_errors(f"{context.study_path}: behavior, model {label}"):
                bind_population(get_bound_model(context, label))
    with errors.collect_errors():
        _get_median_groups(context)
    errors.raise_if_errors()


def run_stage(context: PipelineContext) -> None:
    """Fit the models, and write the tables unless the job is at the participant level."""
    if context.study.imported:
        imported.run_stage(context)
        return
    labels = list(get_model_settings(context))
    if not context.cache.can_compute:
        for label in labels:
            with suppress(MissingResultError):  # one model's missing fits do not invalidate another's
                _get_available_fits(context, label)
    for flags, participant_ids in get_or_fit_parameters(context).groupby("flags")["participant_id"]:
        context.add_warning("fit", f"Fit flagged ({flags}): {format_list(participant_ids)}.")
    posterior_paths = {label: _get_posterior_path(context, label) for label in _list_sampled_models(context)}
    for label, path in posterior_paths.items():
        summary = posterior.read_sampling_summary(path)
        if not summary.has_converged:
            context.add_warning("fit", f"MCMC: {summary.format_failure(label)}")
    if context.is_participant_level:
        return

    selected_ids = context.dataset.list_selected_participants()
    bound_models = get_bound_models(context)
    trials = get_bound_model(context).trials
    line_numbers = None
    if context.dataset.trials_table_path:
        line_numbers = get_line_numbers(trials[trials["participant_id"].isin(selected_ids)])
    call = partial(
        save_fit_tables,
        bound_models,
        {label: get_or_fit_parameters(context, label) for label in labels},
        _select_trajectory_parameters(context, None),
        posterior_paths,
        get_settings(context).allow_unconverged,
        get_deferred_columns(context),
        line_numbers,
        get_settings(context).likelihood_ratio,
        context.seed,
        [
            trials,
            get_model_settings(context),
            [get_fit_paths(context, selected_ids, label) for label in labels],
        ],
    )
    context.cache.run_step(TABLES_STEP, call)


def get_settings(context: PipelineContext) -> BehaviorSettings:
    """Return the study's ``[behavior]`` section, or raise InputError if it has none."""
    if context.study.behavior is None:
        raise InputError(f"{context.study_path}: this needs a [behavior] section with a model. Add one.")
    return context.study.behavior


@memoize
def get_model_settings(context: PipelineContext) -> dict[str, ModelSettings]:
    """Return the settings of the main model and then of those in ``compare``, by label."""
    clear_model_files()
    return get_settings(context).resolve_models(key_prefix=f"{context.study_path}: behavior.")


@memoize
def get_bound_models(context: PipelineContext) -> dict[str, BoundModel]:
    """Return each model bound to the trials, by label, with the main model first.

    They are bound to all indexed participants, so that every job codes the labels alike. Errors in the data
    of participants outside ``--participant-label`` matter only if results are pooled.
    """
    get_model_settings(context)
    dataset = context.dataset
    readable_ids = []
    for participant_id in dataset.list_all_participants():
        with suppress(InputError):  # `check_stage` reports the errors that matter
            dataset.load_trials(participant_id)
            readable_ids.append(participant_id)
    selected_ids = list(filter(dataset.is_participant_selected, readable_ids))
    if not selected_ids:
        dataset.load_trials(dataset.list_selected_participants()[0])  # raises that participant's error
    try:
        return _bind_participants(context, readable_ids)
    except InputError:
        if has_pooled_results(context) or selected_ids == readable_ids:
            raise
        bound_models = _bind_participants(context, selected_ids)
        trials, is_missed = _load_trials(context, readable_ids)
        if not all(bound_model.covers_choices(trials[~is_missed]) for bound_model in bound_models.values()):
            raise
        return bound_models


def get_bound_model(context: PipelineContext, label: str | None = None) -> BoundModel:
    """Return the model with `label`, by default the main one, bound to the trials."""
    return get_bound_models(context)[label or get_settings(context).label]


def get_or_fit_parameters(context: PipelineContext, label: str | None = None) -> pd.DataFrame:
    """Return the selected participants' table of parameters of a model, by default the main one."""
    return _select_fits(context, label, context.dataset.list_selected_participants())


def get_fit_paths(
    context: PipelineContext, participant_ids: Sequence[str], label: str | None = None
) -> list[Path]:
    """Return the files of these participants' fits. As a step's argument, they tie its result to the fits."""
    _require_fits(context, label, participant_ids)
    bound_model = get_bound_model(context, label)
    filenames = [get_fit_filename(bound_model, participant_id) for participant_id in participant_ids]
    return [context.output_directory / filename for filename in filenames]


def check_convergence(context: PipelineContext, label: str | None = None) -> None:
    """Raise InputError if a model's chains have not converged, unless the study allows that."""
    label = label or get_settings(context).label
    if label in _list_sampled_models(context) and not get_settings(context).allow_unconverged:
        summary = posterior.read_sampling_summary(_get_posterior_path(context, label))
        if not summary.has_converged:
            raise InputError(f"{context.study_path}: behavior: {summary.format_failure(label)}")


def get_posterior_draws(context: PipelineContext, label: str | None = None) -> pd.DataFrame | None:
    """Return the selected participants' draws as from `tabulate_draws`; None unless the model is sampled."""
    label = label or get_settings(context).label
    if label not in _list_sampled_models(context):
        return None
    bound_model = get_bound_model(context, label)
    fitted_ids = context.pooled_ids or _list_fitted_participants(context, bound_model)
    draws = posterior.read_signal_draws(_get_posterior_path(context, label), bound_model, fitted_ids)
    return draws[draws["participant_id"].isin(context.dataset.list_selected_participants())]


@memoize
def get_trajectory_parameters(context: PipelineContext, label: str | None = None) -> pd.DataFrame:
    """Return the values at which the selected participants' signals of a model are computed.

    With computing disabled, a participant whose individual fit is missing has no row. A participant of a
    sampled model has a row for each draw, and chains that have not converged raise InputError.
    """
    check_convergence(context, label)
    return _select_trajectory_parameters(context, label)


def _select_trajectory_parameters(context: PipelineContext, label: str | None) -> pd.DataFrame:
    bound_model = get_bound_model(context, label)
    trajectories_from = get_settings(context).trajectories_from
    if trajectories_from == "individual":
        fits = _get_available_fits(context, bound_model.settings.label).reset_index(drop=True)
    else:
        fits = _select_fits(context, label, _list_study_participants(context))
    groups = _get_median_groups(context)
    draws = get_posterior_draws(context, label)
    table = api.select_trajectory_parameters(
        fits, bound_model.parameter_names, trajectories_from, groups, draws
    )
    return table[table["participant_id"].isin(context.dataset.list_selected_participants())]


def get_trials(context: PipelineContext) -> pd.DataFrame:
    """Return the selected participants' trials in time order, with the signals and every derived column."""
    get_or_fit_parameters(context)
    trials = api.compute_trajectories(get_bound_model(context), get_trajectory_parameters(context))
    return add_deferred_columns(trials, get_deferred_columns(context))


def get_participant_column(context: PipelineContext, name: str, participant_ids: Sequence[str]) -> pd.Series:
    """Return a column of labels from the participants table, indexed by `participant_ids`."""
    return api.get_participant_column(context.dataset.load_participants_table(), name, participant_ids)


def _list_sampled_models(context: PipelineContext) -> list[str]:
    """List the labels of the models that are fitted by MCMC."""
    return [
        label
        for label, model in get_bound_models(context).items()
        if is_sampled(model) and not _has_given_parameters(context, label)
    ]


def _get_posterior_path(context: PipelineContext, label: str) -> Path:
    """Return the file of a sampled model's draws, after fitting it if necessary."""
    _get_available_fits(context, label)
    return posterior.get_posterior_path(context.output_directory, label)


def has_pooled_results(context: PipelineContext) -> bool:
    """Return whether any participant's parameters or signals depend on other participants."""
    estimators = map(make_estimator, get_model_settings(context).values())
    has_pooled_fit = any(estimator.is_pooled for estimator in estimators)
    return has_pooled_fit or get_settings(context).trajectories_from != "individual"


def _list_study_participants(context: PipelineContext) -> list[str]:
    return context.pooled_ids or context.dataset.list_all_participants()


def _list_required_participants(context: PipelineContext) -> list[str]:
    if has_pooled_results(context):
        return context.dataset.list_all_participants()
    return context.dataset.list_selected_participants()


def _list_fitted_participants(context: PipelineContext, bound_model: BoundModel) -> list[str]:
    """List the required participants, without those whose trials could not be read."""
    required_ids = _list_required_participants(context)
    return [participant_id for participant_id in required_ids if participant_id in bound_model.row_indices]


def _read_given_parameters(context: PipelineContext) -> pd.DataFrame | None:
    path = get_settings(context).parameters
    if path is None:
        return None
    return context.dataset.read_user_table(path)


def _get_median_groups(context: PipelineContext) -> pd.Series | None:
    settings = get_settings(context)
    if settings.trajectories_from != "group_median":  # the participants table need not exist
        return None
    participant_ids = _list_study_participants(context)
    return api.get_median_groups(settings, participant_ids, context.dataset.load_participants_table())


def get_deferred_columns(context: PipelineContext) -> dict[str, dict[str, str]]:
    """Return each selected participant's ``[columns]`` that need the model's signals."""
    deferred_columns = {}
    for participant_id in context.dataset.list_selected_participants():
        deferred_columns[participant_id] = context.dataset.load_trials(participant_id).deferred_columns
    return deferred_columns


def _load_trials(context: PipelineContext, participant_ids: Sequence[str]) -> tuple[pd.DataFrame, pd.Series]:
    """Return the participants' trials in one table, and which of them ``[data] missed`` declares."""
    tables = [context.dataset.load_trials(participant_id).table for participant_id in participant_ids]
    trials = concatenate_tables(tables)
    with add_error_context("[data] missed"):
        return trials, evaluate_condition(trials, context.study.data.missed or "False")


def _bind_participants(context: PipelineContext, participant_ids: Sequence[str]) -> dict[str, BoundModel]:
    dataset = context.dataset
    models = get_model_settings(context)
    trials, is_missed = _load_trials(context, participant_ids)
    participants = None
    if api.list_missing_pool_columns(trials, models):
        participants = dataset.load_participants_table()
    errors = ErrorCollector()
    with errors.collect_errors():
        bound_models = api.bind_models(trials, models, is_missed, participants)
    if errors.messages:  # a derived column that failed may be why an input has no column
        signal_names = ["logp"]
        for settings in models.values():
            signal_names += load_model(settings.model).signals
        with errors.collect_errors():
            _check_deferred_columns(dataset.load_trials(participant_ids[0]), signal_names)
    errors.raise_if_errors()
    if not dataset.trials_table_path:
        _check_events_columns(bound_models[get_settings(context).label])
    return bound_models


def _check_deferred_columns(trials: Trials, signal_names: Sequence[str]) -> None:
    """Evaluate the derived columns that need signals, with 0 for each signal."""
    if trials.deferred_columns:
        add_derived_columns(trials.table.assign(**dict.fromkeys(signal_names, 0.0)), trials.deferred_columns)


def _check_events_columns(bound_model: BoundModel) -> None:
    """Reject an events file that lacks a column, which concatenation fills with n/a as for missed trials."""
    trials = bound_model.trials
    errors = ErrorCollector()
    is_file_missed = pd.Series(bound_model.encoded.is_missed, trials.index).groupby(level=0, sort=False).all()
    for path in is_file_missed.index[is_file_missed]:
        is_empty_column = trials.loc[path].isna().all() & trials.notna().any()
        missing_names = sorted(set(trials.columns[is_empty_column]) - set(read_table(path).columns))
        if missing_names:
            errors.add(
                f"{path}: every trial counts as missed, and the column {format_list(missing_names)} is "
                "absent. Add it."
            )
    errors.raise_if_errors()


def _check_scored_trials(bound_model: BoundModel) -> None:
    errors = ErrorCollector()
    for participant_id, rows in bound_model.row_indices.items():
        if not len(bound_model.get_scored_rows(participant_id)):
            location = format_source_location(bound_model.trials.iloc[rows])
            errors.add(
                f"{location}: every trial of {participant_id} is missed, so there is nothing to fit. "
                "Correct the choices, or use [data] exclude."
            )
    errors.raise_if_errors()


def _report_coding(context: PipelineContext) -> None:
    """Report the coding of the main model, and whatever another model codes differently."""
    reported_lines: list[str] = []
    for label, bound_model in get_bound_models(context).items():
        new_lines = [line for line in bound_model.format_coding() if line not in reported_lines]
        if new_lines:
            context.add_warning("fit", f"Coding for {label}. {'; '.join(new_lines)}")
        reported_lines += new_lines


@memoize
def _get_available_fits(context: PipelineContext, label: str) -> pd.DataFrame:
    """Return the required participants' fits, indexed by ID. With computing disabled, some may be missing."""
    if context.pooled_ids is None:
        step_names = _run_fit_steps(context, label)
    else:
        step_names = list(_group_by_step(context, label, context.pooled_ids))
    rows = []
    for name in step_names:
        if manifest := context.cache.find_confirmed_result(name):
            rows += manifest.info
    if not rows:
        raise MissingResultError(f"model {label} has no fit.")
    return pd.DataFrame(rows).set_index("participant_id", drop=False).rename_axis(None)


def _group_by_step(context: PipelineContext, label: str, participant_ids: list[str]) -> dict[str, list[str]]:
    """Return the participants whom each step of a model fits, by the step's name."""
    if _is_fitted_jointly(context, label):
        return {format_pooled_step_name(label): participant_ids}
    return {f"fit/{label}/{participant_id}": [participant_id] for participant_id in participant_ids}


def format_pooled_step_name(label: str) -> str:
    """Return the name of the step that fits the model `label` to all participants together."""
    return f"fit/{label}/pooled"


def _has_given_parameters(context: PipelineContext, label: str) -> bool:
    settings = get_settings(context)
    return label == settings.label and settings.parameters is not None


def _is_fitted_jointly(context: PipelineContext, label: str) -> bool:
    return get_bound_model(context, label).is_pooled and not _has_given_parameters(context, label)


def _run_fit_steps(context: PipelineContext, label: str) -> list[str]:
    """Fit a model to the required participants, and return the names of the steps that have a result."""
    bound_model = get_bound_model(context, label)
    given_parameters = _read_given_parameters(context) if _has_given_parameters(context, label) else None
    is_joint = _is_fitted_jointly(context, label)
    fitted_ids = _list_fitted_participants(context, bound_model)
    steps = []
    for name, participant_ids in _group_by_step(context, label, fitted_ids).items():
        call = make_fit_call(bound_model, participant_ids, given_parameters, context.seed)
        steps.append(Step(name, call, None if is_joint else participant_ids[0]))
    with suppress(MissingResultError):
        context.cache.run_steps(steps, f"Fitting {label}")
    return [step.name for step in steps if step.name in context.cache.used]


def _require_fits(
    context: PipelineContext, label: str | None, participant_ids: Sequence[str]
) -> pd.DataFrame:
    """Return `_get_available_fits`, or raise MissingResultError unless it has all of `participant_ids`."""
    label = label or get_settings(context).label
    fits = _get_available_fits(context, label)
    missing_ids = [participant_id for participant_id in participant_ids if participant_id not in fits.index]
    if missing_ids:
        raise MissingResultError(f"model {label} has no fit of {format_list(missing_ids)}.")
    return fits


def _select_fits(context: PipelineContext, label: str | None, participant_ids: Sequence[str]) -> pd.DataFrame:
    fits = _require_fits(context, label, participant_ids)
    return fits.loc[list(participant_ids)].reset_index(drop=True)

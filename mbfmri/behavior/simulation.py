"""Simulating responses, on a built-in task's schedule, a user's own, or the participants'."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.behavior.binding import bind_model
from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.catalog import load_model_spec
from mbfmri.behavior.encoding import resolve_choice_labels
from mbfmri.behavior.label_sets import check_declared_labels, format_labels, parse_label, sort_labels
from mbfmri.behavior.model import Labels, Model
from mbfmri.behavior.schedules import (
    add_choice_placeholders,
    add_numeric_placeholders,
    get_declared_labels,
    get_input_column,
    repeat_schedule,
)
from mbfmri.behavior.settings import ModelSettings
from mbfmri.behavior.simulator import Simulator
from mbfmri.behavior.spec import ModelSpec
from mbfmri.behavior.tasks.base import Task
from mbfmri.behavior.tasks.catalog import get_task, merge_records, resolve_task
from mbfmri.behavior.tasks.response_summaries import find_missed_records
from mbfmri.errors import InputError, format_list
from mbfmri.limits import MAX_TABLE_ROWS
from mbfmri.rng import make_rng
from mbfmri.tabular.columns import find_column, get_column

# The columns of the built-in schedules that are n/a on a missed trial.
RESPONSE_COLUMNS = ("choice", "choice1", "choice2", "state2", "market_change", "reward")
MIN_TRIALS = 4
MAX_DEFAULT_TRIALS = 320  # the length of the longest built-in schedule


def simulate_choices(
    model: str | type[Model],
    parameters: pd.DataFrame,
    *,
    task: str | None = None,
    schedule: pd.DataFrame | None = None,
    n_trials: int | None = None,
    miss_rate: float = 0.0,
    seed: int = 0,
    task_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Simulate agents on a built-in task, or on a schedule of your own.

    Parameters
    ----------
    model : str or Model subclass
        A built-in name, ``"file.py:Class"``, or the class.
    parameters : DataFrame
        A row for each agent, with ``participant_id`` and the model's parameters. An agent's trials do not
        depend on the other rows.
    task : str, optional
        A built-in task, such as "bandit" or "two_step". By default the model's ``task``.
    schedule : DataFrame, optional
        Your own trials, with a column for each of the model's inputs other than its responses. Without
        ``participant_id``, every agent plays all rows. An outcome that depends on the choice comes from the
        columns ``payoff_<option>``, or else from nearby trials with the same recorded choice.
    n_trials : int, optional
        The number of trials of each agent. The default depends on the task.
    miss_rate : float
        The probability that a trial is missed, and has n/a for its responses and outcome.
    seed : int
    task_options : mapping, optional
        Keywords of the task's ``make_schedule`` in `mbfmri.behavior.tasks`, such as ``{"design": "kool"}``.
    **settings
        The model's ``inputs``, ``options``, ``by``, ``fixed`` and ``reset``. ``choice_labels`` names the
        options in the result.

    Returns
    -------
    DataFrame
        A row for each trial, with ``participant_id``, ``trial`` and the task's columns.
    """
    model_settings = ModelSettings.parse({"model": model} | settings)
    spec = load_model_spec(model_settings.model)
    spec = spec.resolve_responses(spec.resolve_options(model_settings.options))
    if not 0 <= miss_rate < 1:
        raise InputError(f"miss_rate: found {miss_rate}; expected at least 0 and less than 1.")
    schedule_options = dict(task_options or {})
    if n_trials is not None:
        schedule_options["n_trials"] = n_trials
    if schedule is None:
        return _simulate_task(spec, model_settings, parameters, task, schedule_options, miss_rate, seed)
    if schedule_options:
        raise InputError(
            f"schedule: found it together with {format_list(schedule_options)}, which only a built-in task "
            "takes. Remove either."
        )
    return _simulate_schedule(spec, model_settings, parameters, task, schedule, miss_rate, seed)


def _simulate_task(
    spec: ModelSpec,
    settings: ModelSettings,
    parameters: pd.DataFrame,
    task_name: str | None,
    schedule_options: Mapping[str, Any],
    miss_rate: float,
    seed: int,
) -> pd.DataFrame:
    task = get_task(task_name or spec.model.task)
    task.check_options(schedule_options)
    participant_ids = get_column(parameters, "participant_id")
    trial_count = schedule_options.get("n_trials", MAX_DEFAULT_TRIALS)
    if trial_count < MIN_TRIALS:
        raise InputError(f"n_trials: found {trial_count}; expected at least {MIN_TRIALS}.")
    _check_simulation_size(len(participant_ids), trial_count)

    schedules, is_missed = _make_schedules(task, schedule_options, participant_ids, miss_rate, seed)
    task_settings = settings.model_copy(update={"choice_labels": _get_task_labels(spec, settings, schedules)})
    bound_model = _bind_schedules(schedules, spec, task_settings, is_missed)
    label_maps = _map_declared_labels(bound_model, settings)
    trials, is_missed = _simulate_agents(bound_model, parameters, task_name, [], seed)

    observed_columns = set()
    if spec.learns_from_missed:
        observed_columns = set(bound_model.encoded.source_columns.values())
    for name in trials.columns.intersection(RESPONSE_COLUMNS).difference(observed_columns):
        trials[name] = trials[name].mask(is_missed)
    trials = task.complete_simulation(trials, is_missed, seed)
    trials = trials.drop(columns=[name for name in trials if name.startswith("_")])
    return _relabel_choices(trials, bound_model, label_maps)


def _simulate_schedule(
    spec: ModelSpec,
    settings: ModelSettings,
    parameters: pd.DataFrame,
    task_name: str | None,
    schedule: pd.DataFrame,
    miss_rate: float,
    seed: int,
) -> pd.DataFrame:
    if not isinstance(schedule, pd.DataFrame):
        raise InputError(f"schedule: found a {type(schedule).__name__}; expected a DataFrame of trials.")
    if task_name:
        get_task(task_name)
    participant_ids = get_column(parameters, "participant_id").unique()
    is_shared = find_column(schedule.columns, "participant_id") is None
    _check_simulation_size(len(participant_ids), len(schedule) if is_shared else 1)
    recorded_trials = repeat_schedule(schedule, participant_ids)
    trials, choice_labels, fixed_inputs = add_choice_placeholders(recorded_trials, spec, settings)

    is_missed = pd.Series(False, trials.index)
    for participant_id, rows in trials.groupby(get_column(trials, "participant_id")).indices.items():
        is_missed.iloc[rows] = make_rng(seed, "schedule", participant_id).random(len(rows)) < miss_rate
    settings = settings.model_copy(update={"choice_labels": choice_labels})
    bound_model = _bind_schedules(trials, spec, settings, is_missed)
    needs_choices = resolve_task(bound_model, task_name).environment_class.needs_recorded_choices
    if needs_choices and trials is not recorded_trials:
        raise InputError(
            f"schedule: expected the columns {format_list(spec.choices)}, since the transitions of this task "
            "are read from recorded choices. Add any choices that agree with the states."
        )
    trials, _ = _simulate_agents(bound_model, parameters, task_name, fixed_inputs, seed)
    return trials


def _bind_schedules(
    schedules: pd.DataFrame, spec: ModelSpec, settings: ModelSettings, is_missed: pd.Series
) -> BoundModel:
    trials = add_numeric_placeholders(schedules, spec, settings)
    if spec.learns_from_missed:  # it must not learn from the outcome of a placeholder choice
        outcome_columns = [get_input_column(trials, settings, name) for name in spec.outcome_inputs]
        for column_name in trials.columns.intersection(outcome_columns):
            trials[column_name] = trials[column_name].mask(is_missed)
    return bind_model(trials, settings, is_missed)


def _simulate_agents(
    bound_model: BoundModel,
    parameters: pd.DataFrame,
    task_name: str | None,
    fixed_inputs: list[str],
    seed: int,
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the agents' trials, and which of them are missed. Those have no responses and outcomes."""
    task = resolve_task(bound_model, task_name)
    simulated_records = {}
    for participant_id, values in bound_model.extract_values(parameters).items():
        simulator = Simulator(bound_model, participant_id, task, fixed_inputs)
        simulated_records[participant_id] = simulator.simulate(
            values, make_rng(seed, "agent", participant_id)
        )
    trials = build_simulated_table(bound_model, simulated_records).reset_index(drop=True)
    is_missed = pd.Series(find_missed_records(bound_model, *merge_records(bound_model, simulated_records)))

    for name, column_name in bound_model.encoded.source_columns.items():
        if name in (*bound_model.spec.response_inputs, *simulator.outcome_inputs):
            trials[column_name] = trials[column_name].mask(is_missed)
    return trials, is_missed


def build_simulated_table(
    bound_model: BoundModel, simulated_records: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Write simulated responses and outcomes into a copy of the participants' trials.

    Parameters
    ----------
    bound_model : BoundModel
    simulated_records : mapping of str to structured ndarray
        Results of `Simulator.simulate`, by participant ID.

    Returns
    -------
    DataFrame
        Those participants' rows of ``bound_model.trials``. The inputs that the simulation changed are decoded
        into their source columns.
    """
    encoded = bound_model.encoded
    row_indices, records = merge_records(bound_model, simulated_records)
    trials = encoded.trials.iloc[row_indices].copy()
    for name, column_name in encoded.source_columns.items():
        values = records[name]
        is_unchanged = values.tobytes() == bound_model.records[name][row_indices].tobytes()
        if values.ndim > 1 or is_unchanged:
            continue
        if name in encoded.labels:
            values = pd.Series(encoded.labels[name]).reindex(values).to_numpy()
        elif name in bound_model.spec.response_inputs:
            # The recorded time of a missed trial tells an exclusion from a timeout, which is n/a.
            recorded_values = pd.to_numeric(trials[column_name], errors="coerce")
            values = np.where(encoded.status.is_simulated[row_indices], values, recorded_values)
            values[np.isinf(values)] = np.nan
        trials[column_name] = values
    return trials


def declare_task_options(
    settings: ModelSettings, task: str | None = None, task_options: Mapping[str, Any] | None = None
) -> ModelSettings:
    """Declare a built-in task's options, so that its simulated choices can be fitted.

    Parameters
    ----------
    settings : ModelSettings
    task, task_options
        As in `simulate_choices`.

    Returns
    -------
    ModelSettings
        With the task's own labels for each choice that `settings` has no `choice_labels` for.
    """
    spec = load_model_spec(settings.model)
    scheduled_task = get_task(task or spec.model.task)
    schedule_options = task_options or {}
    scheduled_task.check_options(schedule_options)
    schedule = scheduled_task.make_schedule(np.random.default_rng(0), **schedule_options)
    task_labels = _get_task_labels(spec, settings.model_copy(update={"inputs": {}}), schedule)
    return settings.model_copy(update={"choice_labels": task_labels | get_declared_labels(spec, settings)})


def _check_simulation_size(agent_count: int, trial_count: int) -> None:
    if agent_count == 0:
        raise InputError("parameters: found 0 rows; expected one for each agent.")
    if agent_count * trial_count > MAX_TABLE_ROWS:
        raise InputError(
            f"parameters: found {agent_count:,} agents of {trial_count:,} trials; expected at most "
            f"{MAX_TABLE_ROWS:,} trials in all. Simulate fewer agents, or lower n_trials."
        )


def _make_schedules(
    task: Task, options: Mapping[str, Any], participant_ids: pd.Series, miss_rate: float, seed: int
) -> tuple[pd.DataFrame, pd.Series]:
    """Return all agents' schedules in one table, and which of its trials are missed."""
    schedules = []
    missed_masks = []
    for participant_id in participant_ids.unique():
        rng = make_rng(seed, "schedule", participant_id)
        schedule = task.make_schedule(rng, **options)
        schedule.insert(0, "participant_id", participant_id)
        schedule.insert(1, "trial", np.arange(1, len(schedule) + 1))
        schedules.append(schedule)
        missed_masks.append(rng.random(len(schedule)) < miss_rate)
    return pd.concat(schedules, ignore_index=True), pd.Series(np.concatenate(missed_masks))


def _get_task_labels(
    spec: ModelSpec, settings: ModelSettings, schedule: pd.DataFrame
) -> dict[str, tuple[str, ...]]:
    """Get the schedule's options for each choice of which the model fixes neither labels nor count."""
    task_labels = {}
    for name in spec.choices:
        kind = spec.inputs[name]
        is_fixed = isinstance(kind, Labels) and (kind.values is not None or kind.count is not None)
        columns = settings.inputs.get(name, (name,))
        if not is_fixed and len(columns) == 1 and columns[0] in schedule:
            task_labels[name] = tuple(sort_labels(format_labels(schedule[columns[0]])))
    return task_labels


def _map_declared_labels(bound_model: BoundModel, settings: ModelSettings) -> dict[str, dict[Any, Any]]:
    """Map the task's labels to the declared ones, for each declared choice."""
    model = bound_model.spec.model
    label_maps = {}
    for name, labels in resolve_choice_labels(bound_model.encoded, model, settings.choice_labels).items():
        task_labels = bound_model.encoded.labels[name]
        if len(labels) != len(task_labels):
            raise InputError(
                f"choice_labels: found {len(labels)} labels for {name}, but the simulated task has "
                f"{len(task_labels)} options. Make them agree: a bandit has an arm for each value of "
                "task_options.p_reward."
            )
        kind = bound_model.spec.inputs[name]
        if isinstance(kind, Labels):
            check_declared_labels(name, kind, labels)
        label_maps[name] = dict(zip(task_labels, map(parse_label, labels)))
    return label_maps


def _relabel_choices(
    trials: pd.DataFrame, bound_model: BoundModel, label_maps: Mapping[str, Mapping[Any, Any]]
) -> pd.DataFrame:
    """Apply `label_maps` to the choices, and to the columns and payoff names that refer to them."""
    for name, label_map in label_maps.items():
        column_name = bound_model.encoded.source_columns[name]
        trials[column_name] = trials[column_name].map(label_map)
        if column_name == "choice1":
            trials["left1"] = trials["left1"].map(label_map)
            continue
        for other_name, other_column in bound_model.encoded.source_columns.items():
            kind = bound_model.spec.inputs[other_name]
            if isinstance(kind, Labels) and kind.like == name:
                trials[other_column] = trials[other_column].map(label_map)
        # A payoff's name ends in the last choice: payoff_<choice> or payoff_<state2>_<choice2>.
        new_names = {}
        for payoff_name in trials.columns[trials.columns.str.startswith("payoff_")]:
            prefix, _, label = payoff_name.rpartition("_")
            new_names[payoff_name] = f"{prefix}_{label_map.get(parse_label(label), label)}"
        trials = trials.rename(columns=new_names)
    return trials

"""The tasks by name, and the summaries of a model's trials under its task."""

from collections import ChainMap
from collections.abc import Mapping

import numpy as np
import pandas as pd

from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.tasks import described, learning, prediction
from mbfmri.behavior.tasks.base import Task
from mbfmri.behavior.tasks.response_summaries import compute_response_summaries, find_missed_records
from mbfmri.behavior.tasks.single_step import BanditTask, GamblesTask, GoNoGoTask
from mbfmri.behavior.tasks.ssit import InvestmentTask
from mbfmri.behavior.tasks.two_step import DawTask, TwoStepTask
from mbfmri.errors import InputError, format_unknown_name
from mbfmri.tabular.columns import get_column

# The keys are the values of a model's `task` attribute.
TASKS: dict[str, Task] = {
    "ssit": InvestmentTask(),
    "two_step": TwoStepTask(),
    "daw": DawTask(),
    "bandit": BanditTask(),
    "go_nogo": GoNoGoTask(),
    "gambles": GamblesTask(),
    "intertemporal": described.IntertemporalTask(),
    "effort": described.EffortTask(),
    "lotteries": described.LotteryTask(),
    "allocation": described.AllocationTask(),
    "ultimatum": described.UltimatumTask(),
    "discrimination": described.DiscriminationTask(),
    "rated_gambles": described.RatedGamblesTask(),
    "reversal": learning.ReversalTask(),
    "restless_bandit": learning.RestlessBanditTask(),
    "learning_pairs": learning.LearningPairsTask(),
    "iowa": learning.IowaTask(),
    "set_size": learning.SetSizeTask(),
    "balloon": learning.BalloonTask(),
    "volatile_outcomes": prediction.VolatileOutcomesTask(),
    "change_point": prediction.ChangePointTask(),
}
GENERIC_TASK = Task()
SUMMARY_DESCRIPTIONS = {
    "participant_id": "Participant",
    "share_missed": "Share of trials missed",
    **GENERIC_TASK.summary_descriptions,
    **ChainMap(*(dict(task.summary_descriptions) for task in TASKS.values())),
}


def get_task(name: str) -> Task:
    """Return the built-in task `name`, or raise InputError if there is none."""
    if name not in TASKS:
        raise InputError(format_unknown_name("task", name, TASKS))
    return TASKS[name]


def resolve_task(bound_model: BoundModel, name: str | None = None) -> Task:
    """Return the task whose environment and summaries apply to a model's trials.

    Parameters
    ----------
    bound_model : BoundModel
    name : str, optional
        By default the model's ``task`` attribute.

    Returns
    -------
    Task
        The generic task if `name` is not built in, or if the model lacks an input that the task requires.
    """
    task = TASKS.get(name or bound_model.spec.model.task, GENERIC_TASK)
    if task.required_inputs <= bound_model.encoded.source_columns.keys():
        return task
    return GENERIC_TASK


def add_task_columns(trials: pd.DataFrame, bound_model: BoundModel) -> pd.DataFrame:
    """Add the trial variables that a model's task derives, such as ``revaluation``.

    Parameters
    ----------
    trials : DataFrame
        Rows of ``bound_model.trials``, with their index. An existing column is kept.
    bound_model : BoundModel

    Returns
    -------
    DataFrame
    """
    columns = resolve_task(bound_model).derive_columns(bound_model)
    return trials.assign(**{name: values for name, values in columns.items() if name not in trials})


def compute_task_summaries(
    bound_model: BoundModel, simulated_records: Mapping[str, np.ndarray] | None = None
) -> pd.DataFrame:
    """Compute the model-free measures of behaviour of a model's task.

    Parameters
    ----------
    bound_model : BoundModel
    simulated_records : mapping of str to structured ndarray, optional
        Results of `Simulator.simulate` by participant ID, to summarise in place of the recorded trials.

    Returns
    -------
    DataFrame
        A row for each participant, with columns from `SUMMARY_DESCRIPTIONS`.
    """
    if simulated_records:
        row_indices, records = merge_records(bound_model, simulated_records)
    else:
        records = bound_model.records
        row_indices = np.arange(len(records))
    trials = _build_input_table(bound_model, row_indices, records)
    is_missed = pd.Series(find_missed_records(bound_model, row_indices, records), trials.index)
    missed_fractions = is_missed.groupby(trials["participant_id"], sort=False).mean()
    summaries = resolve_task(bound_model).compute_summaries(trials[~is_missed], bound_model)
    summaries = compute_response_summaries(trials, bound_model) | summaries
    table = pd.DataFrame({"share_missed": missed_fractions, **summaries}, missed_fractions.index)
    return table.reset_index()


def merge_records(
    bound_model: BoundModel, records_by_participant: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate participants' records in the row order of ``bound_model.trials``, without omitted ones.

    Parameters
    ----------
    bound_model : BoundModel
    records_by_participant : mapping of str to structured ndarray
        Each participant's records, in the order of ``bound_model.row_indices``.

    Returns
    -------
    row_indices : ndarray of int, shape (n_trials,)
        The ascending positions in ``bound_model.trials``.
    records : structured ndarray, shape (n_trials,)
    """
    row_indices = np.concatenate(
        [bound_model.row_indices[participant_id] for participant_id in records_by_participant]
    )
    records = np.concatenate(list(records_by_participant.values()))
    order = np.argsort(row_indices)
    order = order[records["omitted_"][order] == 0]
    return row_indices[order], records[order]


def _build_input_table(bound_model: BoundModel, row_indices: np.ndarray, records: np.ndarray) -> pd.DataFrame:
    """Convert records to the table of `Task.compute_summaries`. Each set of offered options gets a code."""
    encoded = bound_model.encoded
    columns = {name: records[name] for name in encoded.values if records[name].ndim == 1}
    columns["participant_id"] = get_column(encoded.trials, "participant_id").to_numpy()[row_indices]
    if "offered" in encoded.source_columns and records["offered"].ndim == 2:
        _, offer_codes = np.unique(records["offered"], axis=0, return_inverse=True)
        columns["offered"] = offer_codes.ravel()
    return pd.DataFrame(columns, row_indices)

"""What the rows of an events table inherit from their trials: a model's signals, and being missed."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mbfmri.design.settings import DesignSettings
from mbfmri.errors import InputError, add_error_context
from mbfmri.rng import make_rng
from mbfmri.tabular.columns import find_column
from mbfmri.tabular.expressions import evaluate_condition, evaluate_expression
from mbfmri.tabular.source import format_source_location

NO_TRIAL = -1  # the trial index of a row that belongs to no trial


@dataclass(frozen=True)
class TrialSignals:
    """What a behavioural model gives for each of a participant's trials, over all runs.

    Attributes
    ----------
    values : DataFrame, shape (n_trials, n_signals)
    is_missed : ndarray of bool, shape (n_trials,)
    """

    values: pd.DataFrame
    is_missed: np.ndarray


def make_placeholder_signals(signals: pd.DataFrame) -> pd.DataFrame:
    """Make signals with which a design can be validated before the model is fitted.

    Parameters
    ----------
    signals : DataFrame, shape (n_trials, n_signals)
        The model's signals at arbitrary parameters.

    Returns
    -------
    DataFrame, shape (n_trials, n_signals)
        NaN where `signals` is. Other values are random, so that no signal is constant or collinear
        merely because of those parameters.
    """
    values = make_rng(0).normal(size=signals.shape)
    values[signals.isna().to_numpy()] = np.nan
    return pd.DataFrame(values, signals.index, signals.columns)


def add_signals(
    events: pd.DataFrame, signals: pd.DataFrame, trial_indices: np.ndarray, derived_columns: Mapping[str, str]
) -> pd.DataFrame:
    """Copy each trial's signals to all of its rows of an events table.

    Parameters
    ----------
    events : DataFrame, shape (n_rows, n_columns)
    signals : DataFrame, shape (n_trials, n_signals)
    trial_indices : ndarray of int, shape (n_rows,)
        Each row's index into `signals`, or `NO_TRIAL`.
    derived_columns : mapping of str to str
        The entries of ``[columns]`` whose expressions use signals.

    Returns
    -------
    DataFrame
        `events` with the new columns. A name that both tables have keeps the events' values, and is also
        available as ``NAME_input`` and ``NAME_model``.
    """
    row_signals = signals.reset_index(drop=True).reindex(trial_indices).set_axis(events.index)
    shared_names = _list_shared_names(events, signals)
    tables = [events, row_signals]
    if shared_names:
        model_names = {name: f"{name}_model" for name in shared_names}
        tables = [events, events[shared_names].add_suffix("_input"), row_signals.rename(columns=model_names)]
    table = pd.concat(tables, axis=1)
    if table.columns.has_duplicates:
        table = table.loc[:, ~table.columns.duplicated()]
    for name, expression in derived_columns.items():
        with add_error_context(f"[columns] {name}"):
            table[name] = evaluate_expression(table, expression)
    return table


def _list_shared_names(events: pd.DataFrame, signals: pd.DataFrame) -> list[str]:
    return [name for name in events.columns.tolist() if name in signals.columns]


def check_ambiguous_modulators(events: pd.DataFrame, signals: pd.DataFrame, settings: DesignSettings) -> None:
    """Raise InputError if a modulator in `settings` names a column of both `events` and `signals`."""
    shared_names = _list_shared_names(events, signals)
    for event in settings.events:
        for modulator in event.modulators:
            name = modulator.name
            if name in shared_names:
                location = format_source_location(events)
                raise InputError(
                    f"{location}: the modulator '{name}' is ambiguous: it is both a column of the "
                    f"events and a signal of the model. Write {name}_input for the column, or {name}_model "
                    "for the signal."
                )


def broadcast_missed_trials(
    events: pd.DataFrame, is_trial_missed: np.ndarray, trial_indices: np.ndarray, condition: str | None
) -> np.ndarray:
    """Find the rows of the trials that a behavioural model treats as missed.

    Parameters
    ----------
    events : DataFrame, shape (n_rows, n_columns)
    is_trial_missed : ndarray of bool, shape (n_trials,)
    trial_indices : ndarray of int, shape (n_rows,)
        Each row's index into `is_trial_missed`, or `NO_TRIAL`.
    condition : str or None
        An expression that marks missed trials. It decides for the rows that belong to no trial.

    Returns
    -------
    ndarray of bool, shape (n_rows,)
    """
    is_in_trial = trial_indices != NO_TRIAL
    is_missed = is_trial_missed[trial_indices] & is_in_trial
    if condition and not is_in_trial.all():
        is_missed |= evaluate_condition(events, condition).to_numpy() & ~is_in_trial
    return is_missed


def find_missed_rows(events: pd.DataFrame, condition: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows of trials whose ``choice`` is n/a or that meet `condition`, without a model.

    Parameters
    ----------
    events : DataFrame, shape (n_rows, n_columns)
        Rows with the same ``trial`` are missed together. Without that column, each row is a trial.
    condition : str or None
        An expression that marks further missed trials, such as ``"response_time == 0"``.

    Returns
    -------
    is_missed : ndarray of bool, shape (n_rows,)
    trial_indices : ndarray of int, shape (n_rows,)
        Each row's trial, or `NO_TRIAL`.
    """
    is_missed = _find_missing_choices(events)
    if condition:
        is_missed = is_missed | evaluate_condition(events, condition).to_numpy()
    trial_indices = _index_trials(events)
    is_in_missed_trial = np.isin(trial_indices, trial_indices[is_missed]) & (trial_indices != NO_TRIAL)
    return is_missed | is_in_missed_trial, trial_indices


def compute_missed_fraction(is_missed: np.ndarray, trial_indices: np.ndarray) -> float:
    """Compute the fraction of trials that have a missed row, from the results of `find_missed_rows`."""
    is_in_trial = trial_indices != NO_TRIAL
    trial_count = len(np.unique(trial_indices[is_in_trial]))
    missed_count = len(np.unique(trial_indices[is_in_trial & is_missed]))
    return missed_count / trial_count if trial_count else np.nan


def _index_trials(events: pd.DataFrame) -> np.ndarray:
    if "trial" not in events or events["trial"].isna().all():
        return np.arange(len(events))
    codes = events["trial"].factorize()[0]
    is_in_trial = codes != NO_TRIAL
    if "trial_type" in events and not events[is_in_trial].duplicated(["trial", "trial_type"]).any():
        return codes
    # The numbering may restart within the run, so only adjacent rows with one number form a trial.
    starts_trial = np.diff(codes, prepend=NO_TRIAL) != 0
    return np.where(is_in_trial, starts_trial.cumsum(), NO_TRIAL)


def _find_missing_choices(events: pd.DataFrame) -> np.ndarray:
    """Mark the rows whose ``choice`` is n/a, except in trial types that never have one, such as outcomes."""
    name = find_column(events.columns, "choice")
    if name is None:
        return np.zeros(len(events), bool)
    is_missing = events[name].isna().to_numpy()
    type_codes = np.zeros(len(events), int)
    if "trial_type" in events:
        type_codes = events["trial_type"].factorize()[0]
    return is_missing & np.isin(type_codes, type_codes[~is_missing])

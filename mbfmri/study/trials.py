"""Grouping the rows of events files into trials, and joining a separate trials table to them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mbfmri.bids.runs import Run
from mbfmri.design.trials import find_missed_rows
from mbfmri.errors import InputError, add_error_context
from mbfmri.study.events import RunEvents, add_derived_columns
from mbfmri.study.trial_order import is_time_column
from mbfmri.tabular.columns import find_column, format_labels
from mbfmri.tabular.expressions import evaluate_condition
from mbfmri.tabular.source import format_source_location

_NO_TRIAL = -1
_EVENT_COLUMNS = ("onset", "duration", "trial_type")  # they describe a row, and not its trial
JOIN_COLUMNS = ["participant_id", "session", "run", "trial"]
_TIME_TOLERANCE = 0.051  # seconds by which a trials table's times may differ from the events', for rounding
_VALUE_TOLERANCE = 1e-6  # relative; other values may differ only as single and double precision do


@dataclass(frozen=True)
class Trials:
    """One participant's trials, and the events that they belong to.

    Attributes
    ----------
    table : DataFrame
        A row for each trial, in time order.
    runs : list of RunEvents
        The events of each run. Empty in a study that reads only a trials table.
    trial_indices : list of ndarray of int, shape (n_events,)
        For each run, the position in `table` of each event's trial, or -1 for an event outside any trial.
    deferred_columns : dict of str to str
        The expressions of ``[columns]``, by name, that still need a model's signals.
    """

    table: pd.DataFrame
    runs: list[RunEvents]
    trial_indices: list[np.ndarray]
    deferred_columns: dict[str, str]


def build_trials(runs: Sequence[RunEvents], rows: str | None) -> Trials:
    """Make one participant's trials from their events.

    Parameters
    ----------
    runs : sequence of RunEvents
        At least one run, in time order.
    rows : str or None
        ``[behavior] rows``: the condition that selects one row for each trial. None selects all rows.

    Returns
    -------
    Trials
        Its table also has ``participant_id``, ``run_index`` (counted from 1), and the ``session`` and ``run``
        of the file names.
    """
    run_tables = []
    trial_indices = []
    trial_count = 0
    for run_index, events in enumerate(runs, 1):
        with add_error_context("[behavior] rows"):
            is_trial_row = evaluate_condition(events.table, rows).to_numpy()
        run_trial_indices = _assign_events_to_trials(events.table, is_trial_row)
        run_table = _extract_trial_rows(events.table, is_trial_row, run_trial_indices)
        _add_run_columns(run_table, events.run, run_index)
        run_tables.append(run_table)
        trial_indices.append(np.where(run_trial_indices < 0, _NO_TRIAL, run_trial_indices + trial_count))
        trial_count += len(run_table)
    if trial_count == 0:
        location = format_source_location(runs[0].table)
        raise InputError(f'{location}: [behavior] rows = "{rows}" selects no row. Check its values.')
    return Trials(concatenate_tables(run_tables), list(runs), trial_indices, runs[0].deferred_columns)


def check_unselected_missed_rows(events: pd.DataFrame, rows: str | None) -> None:
    """Reject `rows` that leave out a missed trial of `events`, which would join the trial before it."""
    if rows is None or ("trial" in events and events["trial"].notna().any()):
        return
    is_trial_row = evaluate_condition(events, rows).to_numpy()
    trial_indices = _assign_events_to_trials(events, is_trial_row)
    is_missed, _ = find_missed_rows(events, condition=None)
    is_in_answered_trial = np.isin(trial_indices, trial_indices[is_trial_row & ~is_missed])
    is_merged = is_missed & is_in_answered_trial
    if "trial_type" in events:
        is_merged &= events["trial_type"].isin(events["trial_type"][is_trial_row]).to_numpy()
    # If most trials have such a row, it is a later event of the trial, such as its outcome.
    if 0 < len(np.unique(trial_indices[is_merged])) < is_trial_row.sum() / 2:
        raise InputError(
            f'{format_source_location(events, is_merged)}: [behavior] rows = "{rows}" leaves out this '
            "missed trial, so it would count as part of the trial before it; expected a row of every "
            "trial. Select missed trials too, or add a column `trial`."
        )


def _assign_events_to_trials(events: pd.DataFrame, is_trial_row: np.ndarray) -> np.ndarray:
    """Return the index, within the run, of each event's trial."""
    if "trial" in events and events["trial"][is_trial_row].notna().all():
        return _assign_by_trial_column(events, is_trial_row)
    return _assign_by_onset(events["onset"].to_numpy(float), is_trial_row)


def _assign_by_onset(onsets: np.ndarray, is_trial_row: np.ndarray) -> np.ndarray:
    """Assign each event to the latest trial row at or before it."""
    trial_indices = np.cumsum(is_trial_row) - 1
    trial_index_by_onset = {onset: index for index, onset in enumerate(onsets[is_trial_row])}
    # An event with the same onset as a trial row belongs to it, even if the file lists it first.
    for row_index in np.flatnonzero(~is_trial_row):
        trial_indices[row_index] = trial_index_by_onset.get(onsets[row_index], trial_indices[row_index])
    return trial_indices


def _assign_by_trial_column(events: pd.DataFrame, is_trial_row: np.ndarray) -> np.ndarray:
    """Assign each event to the trial row that has the same ``trial``."""
    labels = format_labels(events["trial"])
    trial_row_indices = np.flatnonzero(is_trial_row)
    trial_labels = labels[trial_row_indices]
    is_repeat = np.r_[False, trial_labels[1:] == trial_labels[:-1]]
    if is_repeat.any():
        raise InputError(
            f"{format_source_location(events[is_trial_row], is_repeat)}: a second row for trial "
            f"{trial_labels[is_repeat][0]}. Select one row for each trial with [behavior] rows, such as "
            "\"trial_type == 'choice'\"."
        )

    candidates_by_label = defaultdict(list)
    for trial_index, label in enumerate(trial_labels):
        candidates_by_label[label].append(trial_index)
    trial_indices = np.full(len(events), _NO_TRIAL)
    for row_index, label in enumerate(labels):
        # Where the numbering restarts in each block, several trials have the label. The nearest is taken.
        candidates = candidates_by_label[label]
        distances = [abs(trial_row_indices[candidate] - row_index) for candidate in candidates]
        if candidates:
            trial_indices[row_index] = candidates[distances.index(min(distances))]
    return trial_indices


def _extract_trial_rows(
    events: pd.DataFrame, is_trial_row: np.ndarray, trial_indices: np.ndarray
) -> pd.DataFrame:
    """Return the trial rows, with the columns that only a trial's other rows fill, such as its reward."""
    trials = events[is_trial_row].copy()
    if is_trial_row.all():
        return trials
    empty_columns = trials.columns[trials.isna().all().to_numpy()]
    for name in empty_columns:
        has_value = events[name].notna().to_numpy() & (trial_indices >= 0)
        if name in _EVENT_COLUMNS or not has_value.any():
            continue
        values_by_trial = events[name][has_value].groupby(trial_indices[has_value])
        if (values_by_trial.nunique() == 1).all():
            trials[name] = values_by_trial.first().reindex(range(len(trials))).to_numpy()
    return trials


def _add_run_columns(trials: pd.DataFrame, run: Run, run_index: int) -> None:
    """Add the run's entities to `trials`, in place. A session or run column of the file is kept."""
    if run.session is not None and not find_column(trials.columns, "session"):
        trials["session"] = run.session
    run_label = run.entities.get("run")
    if run_label and not find_column(trials.columns, "run"):
        trials["run"] = int(run_label) if run_label.isdigit() else run_label
    trials["participant_id"] = run.participant
    trials["run_index"] = run_index


def concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the rows of tables that were read from different files.

    Parameters
    ----------
    tables : sequence of DataFrame
        At least one table.

    Returns
    -------
    DataFrame
        Columns whose names differ only in letter case are merged under their first spelling. A column that
        is boolean in some tables and numeric in others is of floats.
    """
    known_names: list[str] = []
    renamed_tables = []
    for table in tables:
        unmatched_names = [name for name in known_names if name not in table.columns]
        for name in table.columns:
            if name not in known_names and (first_spelling := find_column(unmatched_names, name)):
                table = table.rename(columns={name: first_spelling})
        known_names += [name for name in table.columns if name not in known_names]
        renamed_tables.append(table)
    combined = pd.concat(renamed_tables)

    # Booleans are floats in a table that has n/a among them, and pandas makes objects of the mixture.
    dtype_kinds = defaultdict(set)
    for table in renamed_tables:
        for name, dtype in table.dtypes.items():
            dtype_kinds[name].add(dtype.kind)
    mixed_names = [name for name, kinds in dtype_kinds.items() if "b" in kinds and kinds <= set("bfiu")]
    for name in mixed_names:
        if combined[name].dtype.kind == "O":
            combined[name] = combined[name].astype(float)
    return combined


def broadcast_to_events(trials: pd.DataFrame, trial_indices: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """Repeat each trial's values on all of its events.

    Parameters
    ----------
    trials : DataFrame, shape (n_trials, n_columns)
        Values in the order of `Trials.table`.
    trial_indices : ndarray of int, shape (n_events,)
        One run's entry of `Trials.trial_indices`.
    index : Index, shape (n_events,)
        The index of that run's events.

    Returns
    -------
    DataFrame, shape (n_events, n_columns)
        NaN for events outside any trial.
    """
    return trials.reset_index(drop=True).reindex(trial_indices).set_axis(index)


def join_trials_table(
    event_trials: Trials,
    table: pd.DataFrame,
    deferred_columns: Mapping[str, str],
    time_columns: Collection[str] = (),
) -> Trials:
    """Join one participant's rows of ``[behavior] table`` to the trials of their events.

    Parameters
    ----------
    event_trials : Trials
        From `build_trials`.
    table : DataFrame
        The participant's rows, in time order. It may have trials that have no events.
    deferred_columns : mapping of str to str
        The expressions of ``[columns]`` that could not be evaluated on `table` alone.
    time_columns : collection of str
        Columns that hold seconds, besides those whose name denotes a time. They may differ by rounding.

    Returns
    -------
    Trials
        With the rows of `table`. Its trials and its events each have the columns of both sources.

    Raises
    ------
    InputError
        If the trials cannot be matched, or a column of both sources has different values.
    """
    row_indices = match_trials(event_trials.table, table)
    is_out_of_order = np.r_[False, np.diff(row_indices) < 0]
    if is_out_of_order.any():
        raise InputError(
            f"{format_source_location(event_trials.table, is_out_of_order)}: this trial comes earlier in "
            f"{format_source_location(table)} than the one before it. Put that table's trials in the order "
            "of the runs, or set [data] run_order."
        )

    joined_table = table.copy()
    for name in event_trials.table.columns.difference(JOIN_COLUMNS, sort=False):
        event_values = event_trials.table[name]
        table_name = find_column(table.columns, name)
        if table_name:
            is_time = name in time_columns or is_time_column(name)
            table_values = table[table_name].iloc[row_indices]
            check_equal_values(event_values, table_values, "The trials table and the events", is_time)
        else:
            values_by_row = pd.Series(event_values.to_numpy(), row_indices)
            joined_table[name] = values_by_row.reindex(range(len(table))).to_numpy()
    if "run_index" not in table:  # a trial without events belongs to the run before it
        joined_table["run_index"] = joined_table["run_index"].ffill().fillna(0).astype(int)

    runs = []
    trial_indices = []
    for events, event_trial_indices in zip(event_trials.runs, event_trials.trial_indices):
        run_trial_indices = np.where(event_trial_indices < 0, _NO_TRIAL, row_indices[event_trial_indices])
        trial_indices.append(run_trial_indices)
        runs.append(_add_trial_columns(events, table, run_trial_indices, deferred_columns))

    # A derived column that either source could compute has been copied to the other.
    expressions = {
        name: expression
        for name, expression in deferred_columns.items()
        if name in event_trials.deferred_columns
    }
    joined_table, expressions = add_derived_columns(joined_table, expressions, defer=True)
    return Trials(joined_table, runs, trial_indices, expressions)


def _add_trial_columns(
    events: RunEvents, table: pd.DataFrame, trial_indices: np.ndarray, deferred_names: Collection[str]
) -> RunEvents:
    """Add to `events` the columns that only `table` has, and then the derived columns that need both."""
    new_names = [name for name in table.columns if not find_column(events.table.columns, name)]
    new_columns = broadcast_to_events(table[new_names], trial_indices, events.table.index)
    joined_events = pd.concat([events.table, new_columns], axis=1)
    expressions = {name: text for name, text in events.deferred_columns.items() if name in deferred_names}
    joined_events, expressions = add_derived_columns(joined_events, expressions, defer=True)
    return RunEvents(events.run, joined_events, expressions)


def make_join_keys(table: pd.DataFrame, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each row's labels in the columns `names`, so that ``run-01`` equals 1."""
    if not names:
        return [()] * len(table)
    columns = []
    for name in names:
        labels = format_labels(table[find_column(table.columns, name)])
        columns.append([label.removeprefix("ses-").removeprefix("run-").lstrip("0") for label in labels])
    return list(zip(*columns))


def list_run_columns(event_trials: pd.DataFrame, table: pd.DataFrame) -> list[str]:
    """List those of ``session`` and ``run`` that both the events' trials and a trials table have."""
    return [name for name in ("session", "run") if find_column(table.columns, name) and name in event_trials]


def match_trials(event_trials: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
    """Return the position in `table` of each of `event_trials`: by trial number, or else by order."""
    run_columns = list_run_columns(event_trials, table)
    if "trial" not in event_trials or "trial" not in table:
        return _match_trials_by_order(event_trials, table, run_columns)

    event_keys = make_join_keys(event_trials, [*run_columns, "trial"])
    table_keys = make_join_keys(table, [*run_columns, "trial"])
    row_index_by_key = {key: index for index, key in enumerate(table_keys)}
    if len(set(event_keys)) < len(event_keys) or len(row_index_by_key) < len(table_keys):
        return _match_trials_by_order(event_trials, table, run_columns)

    is_missing = np.array([key not in row_index_by_key for key in event_keys])
    if is_missing.any():
        raise InputError(
            f"{format_source_location(event_trials, is_missing)}: {format_source_location(table)} has no "
            f"such trial of {table['participant_id'].iloc[0]}. Add it there."
        )
    return np.array([row_index_by_key[key] for key in event_keys])


def _match_trials_by_order(
    event_trials: pd.DataFrame, table: pd.DataFrame, run_columns: Sequence[str]
) -> np.ndarray:
    """Pair the trials in order, within each combination of the values of `run_columns`."""
    event_keys = make_join_keys(event_trials, run_columns)
    table_keys = make_join_keys(table, run_columns)
    row_indices = np.empty(len(event_trials), int)
    for run_key in dict.fromkeys(event_keys):
        is_in_run = np.array([key == run_key for key in event_keys])
        run_row_indices = np.flatnonzero([key == run_key for key in table_keys])
        if is_in_run.sum() != len(run_row_indices):
            raise InputError(
                f"{format_source_location(table)}: {len(run_row_indices)} trials of "
                f"{table['participant_id'].iloc[0]}, but {format_source_location(event_trials[is_in_run])} "
                f"and its runs have {is_in_run.sum()}. Check [behavior] rows, or give both a trial column to "
                "join by."
            )
        row_indices[is_in_run] = run_row_indices
    return row_indices


def check_equal_values(
    event_values: pd.Series, table_values: pd.Series, sources: str, is_time: bool = False
) -> None:
    """Reject matched rows whose values differ between two `sources`. n/a agrees with any value."""
    if event_values.dtype.kind in "fiub" and table_values.dtype.kind in "fiub":
        event_numbers = event_values.to_numpy(float)
        tolerance = _VALUE_TOLERANCE * np.abs(event_numbers) + np.finfo(np.float32).eps ** 2
        if is_time:
            tolerance = _TIME_TOLERANCE
        differs = np.abs(event_numbers - table_values.to_numpy(float)) > tolerance
    else:
        has_both = event_values.notna().to_numpy() & table_values.notna().to_numpy()
        differs = has_both & (format_labels(event_values) != format_labels(table_values))
    if differs.any():
        raise InputError(
            f"{format_source_location(table_values, differs)}: '{table_values.name}' is "
            f"{table_values[differs].iloc[0]}, but {event_values[differs].iloc[0]} in "
            f"{format_source_location(event_values, differs)}. {sources} do not match. "
            "Correct or rename one of the columns."
        )

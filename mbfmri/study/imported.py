"""Signals that other software fitted: joining a table of them to the events, and verifying the alignment.

A signal that is shifted by one trial still gives a plausible map, so only a varying column that both
sources have verifies an alignment. One that rests on trial numbers gets a warning, and one that would rest
on the order of the rows alone is rejected.
"""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise

import numpy as np
import pandas as pd

from mbfmri.bids.runs import Run
from mbfmri.design.trials import NO_TRIAL, find_missed_rows
from mbfmri.errors import InputError, add_error_context, format_list
from mbfmri.study.events import RunEvents
from mbfmri.study.trial_order import sort_trials_table
from mbfmri.study.trials import (
    JOIN_COLUMNS,
    Trials,
    build_trials,
    check_equal_values,
    check_unselected_missed_rows,
    join_trials_table,
    list_run_columns,
    make_join_keys,
    match_trials,
)
from mbfmri.tabular.columns import find_column, get_column
from mbfmri.tabular.expressions import list_expression_columns
from mbfmri.tabular.participants import join_participants, normalize_participants_table
from mbfmri.tabular.source import format_source_location

_FIRST_ROW_OF_TRIAL = "trial.notna() and trial != trial.shift(1)"
# A column verifies an alignment if a shift by one trial would change at least this fraction of its values.
_MIN_CHANGE_FRACTION = 0.1


@dataclass(frozen=True)
class ImportedTrials:
    """One participant's imported trials.

    Attributes
    ----------
    trials : Trials
        Its runs' events have the table's columns.
    verified_by : list of str
        The columns in which the table agrees with the events, and would not if it were shifted. If there are
        none, only the trial numbers could be checked.
    """

    trials: Trials
    verified_by: list[str]


def import_signals(
    runs: pd.DataFrame | Sequence[pd.DataFrame],
    table: pd.DataFrame,
    *,
    rows: str | None = None,
    missed: str | None = None,
) -> list[pd.DataFrame]:
    """Add trial-wise signals that other software fitted to one participant's events.

    Parameters
    ----------
    runs : DataFrame, or a sequence of them
        The events of each run, in time order.
    table : DataFrame
        A row for each of the participant's trials. A column that the events have too, such as ``onset`` or
        ``choice``, verifies their order. Without one, ``trial`` is required, and there is a warning. ``run``
        counts `runs` from 1.
    rows : str, optional
        The condition that selects one row of the events for each trial.
    missed : str, optional
        A condition that marks missed trials, besides those whose ``choice`` is n/a. `table` may omit them.

    Returns
    -------
    list of DataFrame
        `runs` with the columns of `table`, as `design_matrices` takes them.

    Raises
    ------
    InputError
        If `table` does not line up with the events.
    """
    if isinstance(runs, pd.DataFrame):
        runs = [runs]
    if "participant_id" not in table:
        table = table.assign(participant_id="sub-01")
    participant_ids = table["participant_id"].unique()
    if len(participant_ids) != 1:
        raise InputError(
            f"table has rows of {len(participant_ids)} participants; expected 1. Select one participant's."
        )
    events = []
    for number, run_table in enumerate(runs, 1):
        get_column(run_table, "onset")
        run = Run({"sub": str(participant_ids[0]).removeprefix("sub-"), "run": str(number)})
        events.append(RunEvents(run, run_table, deferred_columns={}))
    imported = join_imported_table(events, sort_trials_table(table, run_order=()), rows, missed)
    if not imported.verified_by:
        message = "table matches the events by number only. Add onset or choice, to verify its order too."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return [run_events.table for run_events in imported.trials.runs]


def join_imported_table(
    events: Sequence[RunEvents],
    table: pd.DataFrame,
    rows: str | None,
    missed: str | None,
    deferred_columns: Mapping[str, str] | None = None,
    time_columns: Collection[str] = (),
) -> ImportedTrials:
    """Join one participant's imported rows to their events.

    Parameters
    ----------
    events : sequence of RunEvents
        At least one run, in time order.
    table : DataFrame
        The participant's rows, in time order.
    rows, missed
        As for `import_signals`.
    deferred_columns, time_columns
        As for `join_trials_table`.

    Returns
    -------
    ImportedTrials
    """
    has_trial_numbers = all("trial" in run.table and run.table["trial"].notna().any() for run in events)
    if rows is None and has_trial_numbers:
        rows = _FIRST_ROW_OF_TRIAL
    all_trials = build_trials(events, rows)
    for run_events in events:
        check_unselected_missed_rows(run_events.table, rows)
    is_missed = _find_missed_trials(all_trials, missed)
    is_numbered = _is_joined_by_number(all_trials.table, table, is_missed)
    if is_numbered:
        is_omitted = _find_absent_numbers(all_trials.table, table)
    else:
        is_omitted = ~_compare_trial_counts(all_trials.table, table, np.ones_like(is_missed))
    is_dropped = is_omitted & is_missed
    event_trials = _drop_trials(all_trials, is_dropped)

    keyed_trials = event_trials
    if not is_numbered:
        keyed_trials = replace(event_trials, table=event_trials.table.drop(columns="trial", errors="ignore"))
    trials = join_trials_table(keyed_trials, table, deferred_columns or {}, time_columns)
    row_indices = match_trials(keyed_trials.table, table)
    verified_by = _find_verifying_columns(event_trials.table, table.iloc[row_indices])
    if not verified_by and not is_numbered and is_dropped.any():
        _check_omitted_trials(all_trials.table, is_dropped, table.iloc[row_indices])
    if not verified_by:
        _check_trial_numbers(event_trials.table, table, row_indices)
    if not verified_by and "trial" not in event_trials.table and not is_dropped.any():
        _check_consecutive_numbers(event_trials.table, table.iloc[row_indices])

    if not has_trial_numbers:
        runs = [_number_trials(run, indices) for run, indices in zip(trials.runs, all_trials.trial_indices)]
        trials = replace(trials, runs=runs)
    return ImportedTrials(trials, verified_by)


def _find_missed_trials(event_trials: Trials, missed: str | None) -> np.ndarray:
    """Mark the trials that the events alone show to be missed, shape (n_trials,)."""
    columns = event_trials.table.columns
    is_missed = np.zeros(len(event_trials.table), bool)
    with add_error_context("[data] missed"):
        if missed and not all(find_column(columns, name) for name in list_expression_columns(missed)):
            missed = None  # it reads the table, which says nothing about a trial that it omits
        for run_events, trial_indices in zip(event_trials.runs, event_trials.trial_indices):
            is_row_missed, _ = find_missed_rows(run_events.table, missed)
            is_missed[trial_indices[is_row_missed & (trial_indices != NO_TRIAL)]] = True
    return is_missed


def _is_joined_by_number(event_trials: pd.DataFrame, table: pd.DataFrame, is_missed: np.ndarray) -> bool:
    """Return whether ``trial`` identifies the trials of both sources. Otherwise their order does.

    A fit's output often counts its own rows from 1, across runs or without the missed trials.
    """
    if "trial" not in event_trials or "trial" not in table:
        return False
    run_columns = list_run_columns(event_trials, table)
    for source in (event_trials, table):
        if len(set(make_join_keys(source, [*run_columns, "trial"]))) < len(source):
            return False
    if not (_find_absent_numbers(event_trials, table) & ~is_missed).any():
        return True

    numbers = pd.to_numeric(table["trial"], errors="coerce").to_numpy(float)
    counts_rows = numbers[0] == 1 and ((np.diff(numbers) == 1) | (numbers[1:] == 1)).all()
    has_all_trials = _compare_trial_counts(event_trials, table, np.ones_like(is_missed))
    has_answered_trials = _compare_trial_counts(event_trials, table, ~is_missed)
    return not (counts_rows and (has_all_trials.all() or has_answered_trials.all()))


def _find_absent_numbers(event_trials: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
    """Mark the trials whose number has no row in `table`, shape (n_trials,)."""
    key_columns = [*list_run_columns(event_trials, table), "trial"]
    table_keys = set(make_join_keys(table, key_columns))
    return np.array([key not in table_keys for key in make_join_keys(event_trials, key_columns)])


def _compare_trial_counts(
    event_trials: pd.DataFrame, table: pd.DataFrame, is_counted: np.ndarray
) -> np.ndarray:
    """Mark the trials of the runs that have as many rows in `table` as counted trials, shape (n_trials,)."""
    run_columns = list_run_columns(event_trials, table)
    run_keys = make_join_keys(event_trials, run_columns)
    trial_counts = Counter(compress(run_keys, is_counted))
    row_counts = Counter(make_join_keys(table, run_columns))
    return np.array([trial_counts[key] == row_counts[key] for key in run_keys])


def _drop_trials(event_trials: Trials, is_dropped: np.ndarray) -> Trials:
    """Remove trials, whose events then belong to no trial."""
    is_kept = ~is_dropped
    new_indices = np.where(is_kept, is_kept.cumsum() - 1, NO_TRIAL)
    new_indices = np.append(new_indices, NO_TRIAL)  # so that NO_TRIAL, which is -1, maps to itself
    trial_indices_by_run = [new_indices[indices] for indices in event_trials.trial_indices]
    return replace(event_trials, table=event_trials.table[is_kept], trial_indices=trial_indices_by_run)


def _number_trials(run_events: RunEvents, trial_indices: np.ndarray) -> RunEvents:
    """Give all rows of a trial one ``trial``, by which the design treats it as missed as a whole.

    The imported table's numbers are kept. A trial that it omits gets a fraction after the preceding number.
    """
    table = run_events.table
    numbers = pd.Series(np.where(trial_indices == NO_TRIAL, np.nan, trial_indices + 1), table.index)
    if "trial" in table and table["trial"].notna().any():
        preceding_numbers = pd.to_numeric(table["trial"], errors="coerce").ffill().fillna(0)
        fallback_numbers = preceding_numbers + numbers / (numbers.max() + 1)
        numbers = table["trial"].where(table["trial"].notna(), fallback_numbers.to_numpy())
    return replace(run_events, table=table.assign(trial=numbers.to_numpy()))


def _find_verifying_columns(event_trials: pd.DataFrame, matched_rows: pd.DataFrame) -> list[str]:
    """List the shared columns that vary between consecutive trials. Their values are known to agree."""
    names = []
    for name in event_trials.columns.difference([*JOIN_COLUMNS, "run_index"], sort=False):
        table_name = find_column(matched_rows.columns, name)
        if table_name is None:
            continue
        has_both = event_trials[name].notna().to_numpy() & matched_rows[table_name].notna().to_numpy()
        values = event_trials[name].to_numpy()[has_both]
        change_count = np.count_nonzero(values[1:] != values[:-1])
        if change_count >= max(1, _MIN_CHANGE_FRACTION * len(event_trials)):
            names.append(name)
    return names


def _check_omitted_trials(
    event_trials: pd.DataFrame, is_dropped: np.ndarray, matched_rows: pd.DataFrame
) -> None:
    """Reject an unverified table with fewer rows, unless the gaps in ``trial`` are the missed trials."""
    if "trial" in matched_rows:
        table_numbers = pd.to_numeric(matched_rows["trial"], errors="coerce").to_numpy(float)
        run_indices = event_trials.groupby("run_index").cumcount().to_numpy()
        for indices in (np.arange(len(event_trials)), run_indices):
            if np.array_equal(table_numbers, indices[~is_dropped] + 1):
                return
    raise InputError(
        f"{format_source_location(matched_rows)}: {len(matched_rows)} trials of "
        f"{matched_rows['participant_id'].iloc[0]}, but the events have {len(event_trials)}, and nothing "
        "shows that the omitted ones are the missed trials. Add a column that the events have too, such as "
        "onset or choice."
    )


def _has_unique_numbers(table: pd.DataFrame) -> bool:
    """Return whether ``trial`` identifies each row, with any of ``session``, ``run`` and ``block``."""
    if "trial" not in table or table["trial"].isna().any():
        return False
    key_columns = [name for name in ("session", "run", "block", "trial") if find_column(table.columns, name)]
    return len(set(make_join_keys(table, key_columns))) == len(table)


def _check_consecutive_numbers(event_trials: pd.DataFrame, matched_rows: pd.DataFrame) -> None:
    """Reject a gap in the table's ``trial`` within a run, which events without numbers need not share."""
    steps = pd.to_numeric(matched_rows["trial"], errors="coerce").diff().to_numpy()
    run_keys = make_join_keys(matched_rows, list_run_columns(event_trials, matched_rows))
    is_same_run = np.array([False, *(previous == current for previous, current in pairwise(run_keys))])
    is_gap = (steps > 1) & is_same_run
    if is_gap.any():
        raise InputError(
            f"{format_source_location(matched_rows, is_gap)}: the trial numbers have a gap, and the "
            "events have no trial column; expected consecutive numbers. Add a column that the events have "
            "too, such as onset or choice."
        )


def _check_trial_numbers(event_trials: pd.DataFrame, table: pd.DataFrame, row_indices: np.ndarray) -> None:
    """Reject a table whose trial numbers, which are the only evidence, do not establish the alignment."""
    participant_id = table["participant_id"].iloc[0]
    remedy = "Add a column that the events have too, such as onset or choice"
    if not _has_unique_numbers(table):
        raise InputError(
            f"{format_source_location(table)}: nothing shows that the rows of {participant_id} line up with "
            "the events; expected a varying column that both have, or in each row a trial number that is "
            f"unique in its session and run. {remedy}, or the columns trial and run."
        )

    run_keys = make_join_keys(table, list_run_columns(event_trials, table))
    matched_run_keys = {run_keys[index] for index in row_indices}
    is_surplus = np.array([key in matched_run_keys for key in run_keys])
    is_surplus[row_indices] = False
    if is_surplus.any():
        numbers = format_list(table["trial"][is_surplus], 3)
        raise InputError(
            f"{format_source_location(table, is_surplus)}: trial {numbers} "
            f"of {participant_id} is not in the events, so the two may number their trials differently; "
            f"expected the same trials in both. {remedy}, or delete the rows."
        )

    if "trial" not in event_trials:
        return
    event_numbers = make_join_keys(event_trials, ["trial"])
    table_numbers = make_join_keys(table.iloc[row_indices], ["trial"])
    differs = np.array([first != second for first, second in zip(event_numbers, table_numbers)])
    # Numbers may restart in each run in one source and continue in the other, but must then count alike.
    event_steps = pd.to_numeric(event_trials["trial"], errors="coerce").diff().to_numpy()
    table_steps = pd.to_numeric(table["trial"].iloc[row_indices], errors="coerce").diff().to_numpy()
    is_restart = (event_steps <= 0) | (table_steps <= 0)
    is_misaligned = differs & (event_steps != table_steps) & ~is_restart
    if is_misaligned.any():
        raise InputError(
            f"{format_source_location(table.iloc[row_indices], is_misaligned)}: the trial number differs "
            f"from that in {format_source_location(event_trials, is_misaligned)}; expected the same. "
            f"{remedy}."
        )


def add_imported_parameters(participants: pd.DataFrame | None, parameters: pd.DataFrame) -> pd.DataFrame:
    """Add imported per-participant values to the participants table.

    Parameters
    ----------
    participants : DataFrame or None
        With normalized IDs. None if the study has no such table.
    parameters : DataFrame
        A row for each participant.

    Returns
    -------
    DataFrame
        The rows of `participants`, with n/a for those that `parameters` lacks.

    Raises
    ------
    InputError
        If a column of both tables has different values.
    """
    parameters = normalize_participants_table(parameters)
    if participants is None:
        return parameters
    has_row = participants["participant_id"].isin(parameters["participant_id"]).to_numpy()
    rows = join_participants(participants["participant_id"][has_row], parameters)
    participants = participants.copy()
    for name in parameters.columns.drop("participant_id"):
        existing_name = find_column(participants.columns, name)
        if existing_name is None:
            participants[name] = rows[name].set_axis(participants.index[has_row])
        else:
            check_equal_values(participants[existing_name][has_row], rows[name], "The two tables")
    return participants

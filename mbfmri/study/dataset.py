"""The events and trials of a study's participants, each read once."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

lazy import pandas as pd

from mbfmri.bids.runs import Run
from mbfmri.errors import ErrorCollector, InputError, add_error_context, format_list
from mbfmri.memoization import memoize
from mbfmri.study.sample import Sample
lazy from mbfmri.study.column_names import list_input_columns
lazy from mbfmri.study.events import RunEvents, add_derived_columns, read_events
lazy from mbfmri.study.imported import ImportedTrials, join_imported_table
lazy from mbfmri.study.metadata import RunMetadata, make_run_keys, select_entries
lazy from mbfmri.study.trial_order import is_time_column, sort_trials_table
lazy from mbfmri.study.trials import Trials, build_trials, join_trials_table
lazy from mbfmri.tabular.columns import find_column
lazy from mbfmri.tabular.expressions import evaluate_condition, list_expression_columns
lazy from mbfmri.tabular.run_columns import join_run_columns, look_up_values


class Dataset(Sample):
    """The input data of a study: a `Sample` with its events and trials."""

    # Events

    @memoize
    def load_events(self, participant_id: str) -> list[RunEvents]:
        """Load a participant's events.

        Parameters
        ----------
        participant_id : str
            Such as ``sub-01``.

        Returns
        -------
        list of RunEvents
            In time order. In a study with a model, this includes the runs whose BOLD is missing or
            excluded, since the participant learned in them too. Imported signals are among the columns.
        """
        if not (self.study.imported and self.trials_table_path):
            return self._load_own_events(participant_id)
        if not any(map(self.is_run_included, self.list_runs(participant_id))):
            return []
        events = []
        for run_events in self.load_imported_trials(participant_id).trials.runs:
            if self.is_run_included(run_events.run):
                table, _ = add_derived_columns(run_events.table, run_events.deferred_columns)
                events.append(RunEvents(run_events.run, table, deferred_columns={}))
        return events

    @memoize
    def _load_own_events(self, participant_id: str) -> list[RunEvents]:
        """Load the events with the columns that need no trials table and no model."""
        events = []
        errors = ErrorCollector()
        for run, table in self._read_events_files(participant_id):
            with errors.collect_errors():
                for name, entries in self._find_metadata_columns(table).items():
                    value = look_up_values(make_run_keys([run]), name, entries).iloc[0]
                    table = table.assign(**{name: value})
                table, deferred_columns = add_derived_columns(table, self.study.columns, self._has_trials)
                events.append(RunEvents(run, table, deferred_columns))
        errors.raise_if_errors()
        return events

    @property
    def _has_trials(self) -> bool:
        return bool(self.study.behavior or self.trials_table_path)

    @memoize
    def _read_events_files(self, participant_id: str) -> list[tuple[Run, pd.DataFrame]]:
        events = []
        errors = ErrorCollector()
        for run in self.list_runs(participant_id):
            is_included = self.is_run_included(run)
            if is_included or run.bold is None:
                errors.messages.extend(run.problems)
            if run.events is not None and (self._has_trials or is_included):
                with errors.collect_errors():
                    events.append((run, read_events(run)))
            elif is_included and not run.problems:
                assert run.bold is not None
                errors.add(
                    f"{run.bold.path}: this run has no events file. Add one, or leave the run out with "
                    f'[data] exclude = ["{run.label}"].'
                )
        errors.raise_if_errors()
        return events

    # Columns of the participants, sessions and scans files

    @cached_property
    def metadata(self) -> RunMetadata:
        """The columns of the sessions and scans files."""
        list_runs = self._list_unordered_runs if self.uses_bids else None
        return RunMetadata(self.study.data.bids, list_runs, self.indexed_ids)

    @cached_property
    def _input_column_names(self) -> list[str]:
        return list_input_columns(self.study)

    def _find_metadata_columns(self, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Find, as run columns, what the study reads from events or trials and `table` does not have."""
        own_names = {name.casefold() for name in table.columns}
        if self.trials_table_path:
            own_names.update(map(str.casefold, next(iter(self.load_trials_table().values())).columns))
        columns = {}
        for name in self._input_column_names:
            if name.casefold() not in own_names and (entries := self._load_metadata_column(name)) is not None:
                columns[name] = entries
        return columns

    @memoize
    def _load_metadata_column(self, name: str) -> pd.DataFrame | None:
        if name.casefold() in self.list_events_columns():
            return None  # its absence from some events file is an error, which another source must not hide
        sources = list(self.metadata.load_columns([name]).values())
        if self.has_participants_table:
            with suppress(InputError):  # a study need not have a valid table; the name is then unknown
                participants = self.load_participants_table()
                if column_name := find_column(participants.columns, name):
                    sources.append(select_entries(participants[["participant_id", column_name]], name))
        if not sources:
            return None
        return pd.concat(sources)

    @memoize
    def list_events_columns(self) -> set[str]:
        """Return the case-folded names of the columns that any participant's events have."""
        names: set[str] = set()
        for participant_id in self.find_all_runs() if self.uses_bids else ():
            with suppress(InputError):  # that participant's own check reports the error
                for _, table in self._read_events_files(participant_id):
                    names.update(map(str.casefold, table.columns))
        return names

    # Trials

    @memoize
    def load_trials(self, participant_id: str) -> Trials:
        """Load a participant's trials, in a study that has a model.

        Parameters
        ----------
        participant_id : str
            Such as ``sub-01``.

        Returns
        -------
        Trials
            From the events, from ``[behavior] table``, or from both joined.
        """
        assert self.study.behavior is not None
        rows = self.study.behavior.rows
        events = self.load_events(participant_id) if self.uses_bids else []
        if events:
            self._check_run_order(participant_id, events)
        if self.trials_table_path is None:
            return build_trials(events, rows)

        table, deferred_columns = self._load_table_rows(participant_id, events)
        if events:
            event_trials = build_trials(events, rows)
            return join_trials_table(event_trials, table, deferred_columns, self._list_time_columns())
        return self._select_table_trials(table, deferred_columns, rows)

    @memoize
    def load_imported_trials(self, participant_id: str) -> ImportedTrials:
        """Load a participant's trials, in a study that has ``[behavior] table`` and no model."""
        assert self.study.imported is not None
        rows = self.study.imported.rows
        events = self._load_own_events(participant_id) if self.uses_bids else []
        table, deferred_columns = self._load_table_rows(participant_id, events)
        if not events:
            return ImportedTrials(self._select_table_trials(table, deferred_columns, rows), verified_by=[])
        missed = self.study.data.missed
        return join_imported_table(events, table, rows, missed, deferred_columns, self._list_time_columns())

    def _load_table_rows(
        self, participant_id: str, events: Sequence[RunEvents]
    ) -> tuple[pd.DataFrame, dict[str, str]]:
        """Return a participant's rows of ``[behavior] table`` in time order, and the deferred columns."""
        if participant_id not in self.load_trials_table():
            unpadded_id = "sub-" + participant_id.removeprefix("sub-").lstrip("0")
            if unpadded_id in self.load_trials_table() and unpadded_id not in self.find_all_runs():
                # They are not matched, because a fit's output may hold indices in place of the IDs.
                raise InputError(
                    f"{self.trials_table_path}: the participant IDs lack the leading zeros of the BIDS "
                    "labels; expected the labels themselves, such as 01 or sub-01. Write the IDs as text."
                )
            raise InputError(
                f"{self.trials_table_path}: no trials of {participant_id}. Add them, or use [data] exclude."
            )
        table = sort_trials_table(self.load_trials_table()[participant_id], self.study.data.run_order)
        for name, entries in self._find_metadata_columns(table).items():
            try:
                table = join_run_columns(table, {name: entries})
            except InputError:
                if not events:  # otherwise each trial gets the value of its events' run
                    raise
        return add_derived_columns(table, self.study.columns, defer=True)

    def _select_table_trials(
        self, table: pd.DataFrame, deferred_columns: dict[str, str], rows: str | None
    ) -> Trials:
        """Make the trials of a participant who has no events."""
        path = self.trials_table_path
        participant_id = table["participant_id"].iloc[0]
        if not self.uses_bids:  # otherwise `rows` is a condition on the events
            with add_error_context("[behavior] rows"):
                table = table[evaluate_condition(table, rows)]
            if table.empty:
                raise InputError(f'{path}: [behavior] rows = "{rows}" selects no trial of {participant_id}.')
        return Trials(table, runs=[], trial_indices=[], deferred_columns=deferred_columns)

    def _check_run_order(self, participant_id: str, events: Sequence[RunEvents]) -> None:
        """Reject an ambiguous order of runs across which learning carries over."""
        assert self.study.behavior is not None
        reset = self.study.behavior.reset
        ambiguous_entity = self._get_run_order(participant_id).ambiguous_entity
        if ambiguous_entity is None or reset == "run" or (ambiguous_entity == "ses" and reset == "session"):
            return
        labels = [run_events.run.label for run_events in events]
        raise InputError(
            f"{participant_id}: learning carries over, but the order of {format_list(labels)} is ambiguous. "
            'Set [data] run_order, such as ["ses-pre", "ses-post"], or add acq_time to the scans file.'
        )

    def _list_time_columns(self) -> set[str]:
        """Return the columns that the study file uses as times or computes from times."""
        names: set[str] = set()
        for glm in (self.study.unnamed_glm, *self.study.glm.values()):
            for event in glm.design.events:
                names.update(timing for timing in (event.onset, event.duration) if isinstance(timing, str))
        for name, expression in self.study.columns.items():
            if any(
                source in names or is_time_column(source) for source in list_expression_columns(expression)
            ):
                names.add(name)
        return names

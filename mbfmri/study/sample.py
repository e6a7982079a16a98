"""The participants, runs and tables that a study file refers to, and the checks of its exclusions."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path

lazy import pandas as pd

from mbfmri.bids.entities import RUN_ENTITIES, is_entity_subset, parse_entities
from mbfmri.bids.layout import Layout, require_directory
from mbfmri.bids.order import RunOrder, sort_runs
from mbfmri.bids.runs import Run, find_runs, select_reconstructions
from mbfmri.bids.series import FileFilter
from mbfmri.errors import ErrorCollector, InputError, format_unknown_name
from mbfmri.labels import make_natural_sort_key, normalize_participant_id
from mbfmri.memoization import memoize
from mbfmri.study.directories import check_participant_data, list_directory_ids
from mbfmri.study.map_patterns import match_map_pattern
from mbfmri.study.schema import Study
lazy from mbfmri.study.imported import add_imported_parameters
lazy from mbfmri.tabular.io import read_table
lazy from mbfmri.tabular.participants import normalize_participants_table


def _parse_exclusion(entry: str) -> dict[str, str]:
    """Return the BIDS entities that an entry of ``exclude`` names. Any other text is a participant ID."""
    entities = parse_entities(entry)
    if entities and not entities.keys().isdisjoint(RUN_ENTITIES):
        return entities
    return {"sub": normalize_participant_id(entry).removeprefix("sub-")}


def _matches_any(run: Run, exclusions: Sequence[dict[str, str]]) -> bool:
    return any(is_entity_subset(entities, run.entities) for entities in exclusions)


class Sample:
    """The participants of a study and their files. Nothing is read until it is needed.

    Methods raise `InputError` for invalid files. Their results are cached, so do not modify them.

    Parameters
    ----------
    study : Study
        The validated study file.
    labels : sequence of str
        ``--participant-label``: analyse and check only these participants. By default, all.
    reference_ids : collection of str, optional
        If given, the files of only these participants and of `labels` are indexed, and the methods treat
        them as the whole study.

    Attributes
    ----------
    requested_ids : list of str
        `labels`, each with ``sub-``.
    indexed_ids : set of str or None
        `requested_ids` and `reference_ids`, or None if every participant is indexed.
    trials_table_path : Path or None
        ``[behavior] table``.
    imported_parameters_path : Path or None
        ``[behavior] parameters``, in a study without a model.
    uses_bids : bool
        Whether the study reads events files.
    """

    def __init__(
        self, study: Study, labels: Sequence[str] = (), reference_ids: Collection[str] | None = None
    ) -> None:
        self.study = study
        self.requested_ids = [normalize_participant_id(label) for label in labels]
        self.indexed_ids = None if reference_ids is None else {*self.requested_ids, *reference_ids}
        trial_settings = study.behavior or study.imported
        self.trials_table_path = trial_settings.table if trial_settings else None
        self.imported_parameters_path = study.imported.parameters if study.imported else None
        self.uses_bids = study.has_imaging or bool(study.behavior and not self.trials_table_path)
        self._bold_exclusions = [_parse_exclusion(entry) for entry in study.data.exclude]
        self._events_exclusions = [_parse_exclusion(entry) for entry in study.data.exclude_events]

    # Participants

    @memoize
    def list_all_participants(self) -> list[str]:
        """List the IDs that have data and are not excluded, regardless of ``--participant-label``."""
        available_ids = self._list_ids_with_data() or set(self.load_participants_table()["participant_id"])
        errors = ErrorCollector()
        for requested_id in self.requested_ids:
            if requested_id not in available_ids:
                cause = format_unknown_name("participant", requested_id, sorted(available_ids))
                errors.add(f"--participant-label: {cause}")
        with errors.collect_errors():
            self.check_participants()
        errors.raise_if_errors()

        included_ids = [label for label in available_ids if not self.is_participant_excluded(label)]
        if self.uses_bids and not self.trials_table_path and self._events_exclusions:
            included_ids = [label for label in included_ids if self.list_runs(label)]
        return sorted(included_ids, key=make_natural_sort_key)

    @memoize
    def list_selected_participants(self) -> list[str]:
        """List the IDs to analyse, of which there must be at least one, in natural order."""
        selected_ids = list(filter(self.is_participant_selected, self.list_all_participants()))
        if not selected_ids:
            raise InputError(
                "no participant is left to analyse. Check [data] exclude and --participant-label."
            )
        return selected_ids

    def is_participant_excluded(self, participant_id: str) -> bool:
        """Return whether ``[data] exclude`` or ``exclude_events`` names the whole participant."""
        entities = {"sub": participant_id.removeprefix("sub-")}
        return entities in self._bold_exclusions or entities in self._events_exclusions

    def is_participant_selected(self, participant_id: str) -> bool:
        """Return whether a participant is neither excluded nor outside ``--participant-label``."""
        is_requested = not self.requested_ids or participant_id in self.requested_ids
        return is_requested and not self.is_participant_excluded(participant_id)

    @property
    def has_participants(self) -> bool:
        """Whether any input lists participants. A study of external maps may have none."""
        paths = (self.trials_table_path, self.participants_path, self.imported_parameters_path)
        return self.uses_bids or any(paths)

    # Runs

    @cached_property
    def raw(self) -> Layout:
        """The raw BIDS data set, which holds the events."""
        return self._index_directory(self._get_raw_directory())

    @cached_property
    def derivatives(self) -> Layout:
        """The preprocessed data set, which holds the BOLD series, masks and confounds."""
        return self._index_directory(self._get_derivatives_directory())

    def list_directories(self) -> list[Path]:
        """List the directories of the BIDS data sets that the study reads, without indexing them."""
        directories = []
        if self.uses_bids:
            directories.append(self._get_raw_directory())
        if self.study.has_imaging:
            directories.append(self._get_derivatives_directory())
        return directories

    def _get_raw_directory(self) -> Path:
        directory = self.study.data.bids
        if directory is None:
            raise InputError("[data] bids is not set. Give the BIDS directory there, or with --bids.")
        require_directory(directory)
        return directory

    def _get_derivatives_directory(self) -> Path:
        directory = self.study.data.derivatives or self._get_raw_directory() / "derivatives" / "fmriprep"
        if not directory.is_dir():
            raise InputError(
                f"{directory}: directory not found. Set [data] derivatives to fMRIPrep's output directory."
            )
        return directory

    def _index_directory(self, root: Path) -> Layout:
        if self.indexed_ids is None:
            return Layout(root)
        return Layout(root, {participant_id.removeprefix("sub-") for participant_id in self.indexed_ids})

    def _is_indexed(self, participant_id: str) -> bool:
        return self.indexed_ids is None or participant_id in self.indexed_ids

    @memoize
    def find_all_runs(self) -> dict[str, list[Run]]:
        """Find every run of the task, including excluded ones, by participant ID."""
        settings = self.study.data
        file_filter = FileFilter(settings.task, settings.space, settings.filters, settings.format)
        derivatives = self.derivatives if self.study.has_imaging else None
        runs_by_participant = defaultdict(list)
        for run in find_runs(self.raw, derivatives, file_filter):
            runs_by_participant[run.participant].append(run)
        if not runs_by_participant:
            raise InputError(
                f"{self.raw.root}: no events file of a participant was found. Check [data] bids and filters."
            )
        return dict(runs_by_participant)

    def list_runs(self, participant_id: str) -> list[Run]:
        """List a participant's runs in time order, without those of ``[data] exclude_events``."""
        return self._get_run_order(participant_id).runs

    @memoize
    def _get_run_order(self, participant_id: str) -> RunOrder:
        runs = select_reconstructions(self._list_unordered_runs(participant_id), self.is_run_included)
        return sort_runs(runs, self.raw, self.study.data.run_order)

    def is_run_included(self, run: Run) -> bool:
        """Return whether `run` has a BOLD series that ``[data] exclude`` does not name."""
        return run.bold is not None and not _matches_any(run, self._bold_exclusions)

    def _list_unordered_runs(self, participant_id: str) -> list[Run]:
        runs = self.find_all_runs().get(participant_id, [])
        return [run for run in runs if not _matches_any(run, self._events_exclusions)]

    # Tables

    def read_user_table(self, path: Path, require_ids: bool = True) -> pd.DataFrame:
        """Read a table that the study file names, with IDs from ``[data] participant_column``.

        Parameters
        ----------
        path : Path
            The trials, participants, parameters or a test's table.
        require_ids : bool
            Whether to reject a table without an ID column.

        Returns
        -------
        DataFrame
            As from `read_table`.
        """
        id_column = self.study.data.participant_column
        table = read_table(path, participant_column=id_column)
        if require_ids and "participant_id" not in table:
            raise InputError(
                f"{path}: {format_unknown_name('column', id_column, table.columns)} Name the column of "
                "participant IDs with [data] participant_column."
            )
        return table

    @property
    def participants_path(self) -> Path | None:
        """``[data] participants``, or by default the BIDS ``participants.tsv``, which may not exist."""
        settings = self.study.data
        if settings.participants is None and settings.bids is not None:
            return settings.bids / "participants.tsv"
        return settings.participants

    @property
    def has_participants_table(self) -> bool:
        """Whether `participants_path` exists, or imported parameters stand in for it."""
        return self._has_participants_file or self.imported_parameters_path is not None

    @property
    def _has_participants_file(self) -> bool:
        return self.participants_path is not None and self.participants_path.exists()

    @memoize
    def load_participants_table(self) -> pd.DataFrame:
        """Load the participants table: one row for each participant, including excluded ones.

        Imported parameters are among its columns.
        """
        if self.imported_parameters_path is None:
            return self._read_participants_file()
        participants = None
        if self._has_participants_file or self.study.data.participants:
            participants = self._read_participants_file()
        return add_imported_parameters(participants, self.read_user_table(self.imported_parameters_path))

    @memoize
    def _read_participants_file(self) -> pd.DataFrame:
        if self.participants_path is None:
            raise InputError("[data] participants is not set. Give the table of participants there.")
        return normalize_participants_table(self.read_user_table(self.participants_path))

    @memoize
    def load_trials_table(self) -> dict[str, pd.DataFrame]:
        """Load the rows of ``[behavior] table`` by participant ID, in the order of the file."""
        assert self.trials_table_path is not None
        table = self.read_user_table(self.trials_table_path)
        if table.empty:
            raise InputError(f"{self.trials_table_path}: a header, but no trials.")
        return dict(list(table.groupby("participant_id", sort=False)))

    # Checks of exclusions and of missing data

    @memoize
    def check_participants(self) -> None:
        """Reject exclusions that match nothing, and selected participants whose data are missing."""
        errors = ErrorCollector()
        with errors.collect_errors():
            self._check_exclusions(self.study.data.exclude, "[data] exclude")
        with errors.collect_errors():
            self._check_exclusions(self.study.data.exclude_events, "[data] exclude_events")
        if self.uses_bids:
            expected_ids = self._list_table_ids() or list_directory_ids(self)
            selected_ids = filter(self.is_participant_selected, expected_ids)
            for participant_id in sorted(selected_ids, key=make_natural_sort_key):
                with errors.collect_errors():
                    check_participant_data(self, participant_id)
        errors.raise_if_errors()

    def check_excluded_ids(self, labels: Sequence[str], key: str) -> None:
        """Reject exclusions that name no participant in any input, since they are probably mistyped.

        Parameters
        ----------
        labels : sequence of str
            IDs, with or without ``sub-``.
        key : str
            Their key in the study file, for the message.
        """
        errors = ErrorCollector()
        for label in labels:
            excluded_id = normalize_participant_id(label)
            if excluded_id in self._list_ids_with_data() or excluded_id in self._list_known_ids():
                continue
            cause = format_unknown_name("participant", label, self._list_known_ids())
            errors.add(f"{key}: {cause} Correct the ID, or remove it.")
        errors.raise_if_errors()

    def describe_participants_without_data(self) -> list[str]:
        """Return a warning on the selected rows of the participants table that have no data, if any."""
        ids_with_data = self._list_ids_with_data()
        missing_ids = list(filter(self.is_participant_selected, self._list_table_ids() - ids_with_data))
        if not (ids_with_data and missing_ids and self.participants_path and self._has_participants_file):
            return []
        missing_ids.sort(key=make_natural_sort_key)
        return [
            f"{self.participants_path.name} lists participants without data for this task, who are not "
            f"analysed: {', '.join(missing_ids)}."
        ]

    def _check_exclusions(self, entries: Sequence[str], key: str) -> None:
        """Reject `entries` that match no participant or run."""
        runs: list[Run] = []
        if self.uses_bids:
            runs = list(chain.from_iterable(self.find_all_runs().values())) + self._find_other_tasks_runs()
        errors = ErrorCollector()
        for entry in entries:
            entities = _parse_exclusion(entry)
            if list(entities) == ["sub"]:
                with errors.collect_errors():
                    self.check_excluded_ids([entry], key)
            elif "sub" in entities and not self._is_indexed(f"sub-{entities['sub']}"):
                with errors.collect_errors():  # the run is checked where that participant is indexed
                    self.check_excluded_ids([entities["sub"]], key)
            elif not any(is_entity_subset(entities, run.entities) for run in runs):
                cause = format_unknown_name("participant or run", entry, [run.label for run in runs])
                errors.add(f"{key}: {cause}")
        errors.raise_if_errors()

    @memoize
    def _find_other_tasks_runs(self) -> list[Run]:
        """Find the runs of the tasks that named GLMs analyse, which an exclusion may also name."""
        settings = self.study.data
        runs: list[Run] = []
        for task in dict.fromkeys(glm.task for glm in self.study.glm.values() if glm.task):
            with suppress(InputError):  # that GLM's own check reports the error
                runs += find_runs(
                    self.raw,
                    self.derivatives,
                    FileFilter(task, settings.space, settings.filters, settings.format),
                )
        return runs

    def _list_table_ids(self) -> set[str]:
        """Return the IDs in the participants table. Its errors are reported where its columns are used."""
        with suppress(InputError):
            return set(self._read_participants_file()["participant_id"])
        return set()

    @memoize
    def _list_ids_with_data(self) -> set[str]:
        """Return the IDs that have a run of the task or rows in the trials table."""
        participant_ids: set[str] = set()
        if self.uses_bids:
            participant_ids.update(self.find_all_runs())
        if self.trials_table_path:
            participant_ids.update(filter(self._is_indexed, self.load_trials_table()))
        return participant_ids

    @memoize
    def _list_known_ids(self) -> list[str]:
        """Return every ID that occurs in any input of the study, excluded or not."""
        study = self.study
        known_ids = self._list_ids_with_data() | list_directory_ids(self)
        if self.trials_table_path:
            known_ids.update(self.load_trials_table())
        if self.has_participants_table:
            known_ids.update(self.load_participants_table()["participant_id"])
        paths = [entry.table for entry in study.test if isinstance(entry.table, Path)]
        if study.behavior and study.behavior.parameters:
            paths.append(study.behavior.parameters)
        for path in dict.fromkeys(paths):
            known_ids.update(self.read_user_table(path, require_ids=False).get("participant_id", ()))
        for pattern in {entry.maps for entry in (*study.group, *study.roi_regression) if entry.maps}:
            matches = match_map_pattern(study.root, pattern, known_ids)
            known_ids.update(normalize_participant_id(match["participant_id"]) for match in matches)
        return sorted(known_ids, key=make_natural_sort_key)

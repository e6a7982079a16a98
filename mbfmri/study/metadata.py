"""The columns of the BIDS sessions and scans files, as run columns (see `mbfmri.tabular.run_columns`)."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import pandas as pd

from mbfmri.bids.entities import format_entities, parse_filename
from mbfmri.bids.runs import Run
from mbfmri.memoization import memoize
from mbfmri.tabular.columns import find_column, get_column
from mbfmri.tabular.io import read_table
from mbfmri.tabular.run_columns import KEY_COLUMNS, RUN_LABEL

_SCAN_SUFFIXES = ("bold", "events", "beh")


class RunMetadata:
    """The sessions and scans files of a BIDS data set. They are read when a column is first requested.

    Parameters
    ----------
    root : Path or None
        The raw data set. With None, there are no columns.
    list_runs : callable or None
        Lists the analysed runs of a participant ID. Rows of other sessions and scans are ignored. With None,
        as for a study that reads no events, all sessions count and no scan does.
    participant_ids : collection of str, optional
        The participants whose directories are searched. By default, all.
    """

    def __init__(
        self,
        root: Path | None,
        list_runs: Callable[[str], Sequence[Run]] | None,
        participant_ids: Collection[str] | None = None,
    ) -> None:
        self._participant_ids = participant_ids
        self._root = root
        self._list_runs = list_runs

    def load_columns(self, names: Iterable[str]) -> dict[str, pd.DataFrame]:
        """Return the run column of each of `names` that any sessions or scans file has."""
        columns = {}
        for name in names:
            entries = self._load_column(name)
            if entries is not None:
                columns[name] = entries
        return columns

    @memoize
    def _load_column(self, name: str) -> pd.DataFrame | None:
        if find_column(KEY_COLUMNS, name):
            return None
        tables = [select_entries(table, name) for table in self._load_tables() if find_column(table, name)]
        if not tables:
            return None
        return pd.concat(tables)

    @memoize
    def _load_tables(self) -> list[pd.DataFrame]:
        """Load the relevant rows of every file, with their keys."""
        if self._root is None:
            return []
        tables = []
        for path in sorted([*self._root.glob("sessions.tsv"), *self._find_files("sub-*sessions.tsv")]):
            tables.append(self._read_sessions(path))
        for pattern in ("sub-*_scans.tsv", "ses-*/sub-*_scans.tsv"):
            tables += [self._read_scans(path) for path in sorted(self._find_files(pattern))]
        return [table for table in tables if len(table)]

    def _find_files(self, pattern: str) -> list[Path]:
        """Find the files that match `pattern` within the participants' directories."""
        assert self._root is not None
        if self._participant_ids is None:
            return list(self._root.glob(f"sub-*/{pattern}"))
        return [path for name in self._participant_ids for path in (self._root / name).glob(pattern)]

    def _get_participant_id(self, path: Path) -> str:
        assert self._root is not None
        return path.relative_to(self._root).parts[0]

    def _read_sessions(self, path: Path) -> pd.DataFrame:
        is_shared = path.parent == self._root
        if not is_shared and path.name != f"{self._get_participant_id(path)}_sessions.tsv":
            return pd.DataFrame()
        if not is_shared and self._list_runs and not self._list_runs(self._get_participant_id(path)):
            return pd.DataFrame()
        table = read_table(path, labels=["session_id"])
        if not is_shared:
            table["participant_id"] = self._get_participant_id(path)
        sessions = [str(label).removeprefix("ses-") for label in get_column(table, "session_id")]
        participant_ids = get_column(table, "participant_id")
        table = _assign_keys(table, {"participant_id": list(participant_ids), "session": sessions})
        if self._list_runs is None:
            return table
        is_analysed = []
        for participant_id, session in zip(participant_ids, sessions):
            is_analysed.append(any(run.session in (session, None) for run in self._list_runs(participant_id)))
        return table.loc[is_analysed]

    def _read_scans(self, path: Path) -> pd.DataFrame:
        participant_id = self._get_participant_id(path)
        runs = self._list_runs(participant_id) if self._list_runs else []
        if not runs:
            return pd.DataFrame()
        runs_by_label = {run.label: run for run in runs}
        table = read_table(path)
        row_indices = []
        row_runs = []
        for row_index, filename in enumerate(get_column(table, "filename")):
            scan = parse_filename(Path(str(filename)))
            if scan is None or scan.suffix not in _SCAN_SUFFIXES:
                continue
            run = runs_by_label.get(format_entities(scan.run_entities))
            if run is not None:
                row_indices.append(row_index)
                row_runs.append(run)
        return _assign_keys(table.iloc[row_indices], dict(make_run_keys(row_runs).items()))


def make_run_keys(runs: Sequence[Run]) -> pd.DataFrame:
    """Make a table with a row for each of `runs`, for which values of run columns can be looked up."""
    rows = [(run.participant, run.session, run.entities.get("run"), run.label) for run in runs]
    return pd.DataFrame(rows, columns=["participant_id", "session", "run", RUN_LABEL], dtype=object)


def select_entries(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """Make the run column `name` from a table that has any of the key columns."""
    return table.reindex(columns=KEY_COLUMNS).assign(value=get_column(table, name).astype(object))


def _assign_keys(table: pd.DataFrame, keys: dict[str, Iterable[object]]) -> pd.DataFrame:
    """Replace the file's own columns that are named like keys, whose meaning is unknown, by `keys`."""
    key_names = [name for name in table.columns if find_column(KEY_COLUMNS, name)]
    return table.drop(columns=key_names).assign(**{name: list(values) for name, values in keys.items()})

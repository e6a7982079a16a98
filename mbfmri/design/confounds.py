"""Choosing confound regressors and volumes to censor from an fMRIPrep table."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.design.settings import DesignSettings
from mbfmri.errors import ErrorCollector, InputError, format_unknown_name
from mbfmri.files import read_json
from mbfmri.labels import make_natural_sort_key
from mbfmri.tabular.columns import find_column, get_column, get_numeric_column
from mbfmri.tabular.io import read_table
from mbfmri.tabular.source import format_source_location

MOTION_COLUMNS = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
_STRATEGIES = ("motion6", "motion24", "compcor", "wm_csf", "non_steady")
_STRATEGY_PATTERNS = {
    "motion6": MOTION_COLUMNS,
    "motion24": MOTION_COLUMNS,
    "wm_csf": ["white_matter", "csf"],
    "non_steady": [],  # these volumes are censored under any strategy
}
_COMPCOR_STRATEGY = re.compile(r"compcor(?P<count>\d{0,3})")
_DEFAULT_COMPCOR_COUNT = 5
_HEAD_RADIUS = 50  # mm, which converts radians to displacement (Power et al., 2012)

_NON_STEADY_PREFIX = "non_steady_state_outlier"
# fMRIPrep writes these columns only for runs that need them.
_OPTIONAL_PREFIXES = (_NON_STEADY_PREFIX, "motion_outlier", "cosine")
_SINGLE_RANGE_PATTERN = re.compile(r"(?P<prefix>[^*?\[]*)(?P<range>\[\d-\d\]|\[\w+\])(?P<suffix>[^*?\[]*)")
_RANGE_CHARACTERS = string.digits + string.ascii_uppercase + "_" + string.ascii_lowercase

# The names of fMRIPrep 1.1 and earlier: those that were replaced, and those that became snake case.
_REPLACED_NAMES = {
    "X": "trans_x",
    "Y": "trans_y",
    "Z": "trans_z",
    "CSF": "csf",
    "stdDVARS": "std_dvars",
    "non-stdDVARS": "dvars",
}
_CAMEL_CASE_NAME = re.compile(
    r"Rot[XYZ]|FramewiseDisplacement|WhiteMatter|GlobalSignal|[at]CompCor\d+|Cosine\d+|NonSteadyStateOutlier\d+"
)
_WORD_BOUNDARY = re.compile(r"(?<=.)(?=[A-Z])|(?<=Cor)(?=\d)")


@dataclass(frozen=True)
class Nuisance:
    """What a run's confounds table adds to its design.

    Attributes
    ----------
    confounds : DataFrame, shape (n_volumes, n_confounds)
        Mean-centred.
    non_steady_volumes, scrubbed_volumes : sequence of int
        The indices of the volumes to censor. A volume may be in both.
    mean_fd : float
        The mean framewise displacement in mm; NaN if the table does not give it.
    """

    confounds: pd.DataFrame
    non_steady_volumes: Sequence[int] = ()
    scrubbed_volumes: Sequence[int] = ()
    mean_fd: float = np.nan

    @property
    def non_steady_columns(self) -> list[str]:
        """The names of the spike regressors of `non_steady_volumes`."""
        return [f"{_NON_STEADY_PREFIX}{volume:02}" for volume in self.non_steady_volumes]

    def make_spike_regressors(self) -> pd.DataFrame:
        """Make an indicator column for each censored volume, shape (n_volumes, n_censored)."""
        names_by_volume = dict(zip(self.non_steady_volumes, self.non_steady_columns))
        for volume in self.scrubbed_volumes:
            names_by_volume.setdefault(volume, f"scrub_{volume}")
        censored_volumes = np.array(list(names_by_volume), int)
        indicators = np.arange(len(self.confounds))[:, None] == censored_volumes
        return pd.DataFrame(indicators, columns=list(names_by_volume.values()), dtype=float)


def normalize_column_name(name: str) -> str:
    """Convert a column name of fMRIPrep 1.1 or earlier to its current spelling."""
    if _CAMEL_CASE_NAME.fullmatch(name):
        return _WORD_BOUNDARY.sub("_", name).lower()
    return _REPLACED_NAMES.get(name, name)


def read_confounds(
    path: Path, sidecar_path: Path | None, requested: Sequence[str] | None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Read a confounds table, and its JSON sidecar if a strategy needs it.

    Parameters
    ----------
    path : Path
    sidecar_path : Path or None
    requested : sequence of str or None
        The entries of ``[design] confounds``.

    Returns
    -------
    table : DataFrame, shape (n_volumes, n_columns)
    metadata : dict
        The sidecar's entry for each column; empty if the sidecar is missing or not needed.
    """
    table = read_table(path)
    needs_sidecar = any(_COMPCOR_STRATEGY.fullmatch(entry) for entry in requested or ())
    if needs_sidecar and sidecar_path is not None and sidecar_path.exists():
        return table, read_json(sidecar_path)
    return table, {}


def select_nuisance(
    table: pd.DataFrame, metadata: Mapping[str, Any], n_volumes: int, settings: DesignSettings
) -> Nuisance:
    """Select a run's confound regressors and its volumes to censor.

    Parameters
    ----------
    table : DataFrame, shape (n_volumes, n_columns)
        The confounds, as any version of fMRIPrep names them.
    metadata : mapping
        The table's JSON sidecar, which gives the mask of each CompCor component.
    n_volumes : int
        The length of the BOLD series.
    settings : DesignSettings
        Gives ``confounds``, ``scrub_fd`` and ``max_mean_fd``.

    Returns
    -------
    Nuisance
    """
    if len(table) != n_volumes:
        location = format_source_location(table)
        raise InputError(
            f"{location} ({len(table)} rows for {n_volumes} volumes): expected a row for each volume. "
            "If volumes were removed, use fMRIPrep's whole series; non-steady ones are censored."
        )
    table = table.set_axis([normalize_column_name(str(name)) for name in table.columns.tolist()], axis=1)
    is_non_steady = _find_non_steady_volumes(table)
    non_steady_volumes = np.flatnonzero(is_non_steady).tolist()
    requested = MOTION_COLUMNS if settings.confounds is None else settings.confounds
    confounds = _select_confounds(table, requested, metadata, is_non_steady)
    try:
        displacement = compute_framewise_displacement(table)
    except InputError:
        if settings.scrub_fd or settings.max_mean_fd:
            raise
        return Nuisance(confounds, non_steady_volumes)
    scrubbed_volumes = []
    if settings.scrub_fd:
        scrubbed_volumes = np.flatnonzero(displacement > settings.scrub_fd).tolist()
    return Nuisance(confounds, non_steady_volumes, scrubbed_volumes, float(displacement[1:].mean()))


def compute_framewise_displacement(table: pd.DataFrame) -> np.ndarray:
    """Return fMRIPrep's framewise displacement, or compute it as in Power et al. (2012).

    Parameters
    ----------
    table : DataFrame, shape (n_volumes, n_columns)
        With ``framewise_displacement``, or with `MOTION_COLUMNS` in mm and radians.

    Returns
    -------
    ndarray, shape (n_volumes,)
        In mm; 0 for the first volume.
    """
    is_non_steady = _find_non_steady_volumes(table)
    if find_column(table.columns, "framewise_displacement"):
        displacement = _read_confound(table, "framewise_displacement", is_non_steady)[1:]
    else:
        motion = np.column_stack([_read_confound(table, name, is_non_steady) for name in MOTION_COLUMNS])
        motion[:, 3:] *= _HEAD_RADIUS
        displacement = np.abs(np.diff(motion, axis=0)).sum(axis=1)
    return np.concatenate([[0], displacement])


def _find_non_steady_volumes(table: pd.DataFrame) -> np.ndarray:
    """Mark the volumes that fMRIPrep flags as acquired before the magnetisation was steady."""
    is_non_steady = np.zeros(len(table), bool)
    for name in _match_columns(table, f"{_NON_STEADY_PREFIX}*"):
        flags = get_numeric_column(table, name).fillna(0).to_numpy()
        is_invalid = ~np.isin(flags, (0, 1))
        if is_invalid.any():
            location = format_source_location(table, is_invalid)
            raise InputError(
                f"{location}: '{name}' is {flags[is_invalid][0]:g}; expected 1 for a "
                "non-steady volume and 0 for any other. Use the table as fMRIPrep wrote it."
            )
        is_non_steady |= flags == 1
    return is_non_steady


def _select_confounds(
    table: pd.DataFrame, requested: Sequence[str], metadata: Mapping[str, Any], is_non_steady: np.ndarray
) -> pd.DataFrame:
    """Select and centre the `requested` columns. One that is constant in the steady volumes is omitted."""
    columns: dict[str, np.ndarray] = {}
    errors = ErrorCollector()
    for entry in requested:
        with errors.collect_errors():
            for name in _expand_entry(table, entry, metadata):
                values = _read_confound(table, name, is_non_steady)
                columns[name] = values
                if entry == "motion24":
                    differences = np.diff(values, prepend=values[0])
                    columns[f"{name}_derivative1"] = differences
                    columns[f"{name}_power2"] = values**2
                    columns[f"{name}_derivative1_power2"] = differences**2
    errors.raise_if_errors()
    centered_columns = {}
    for name, values in columns.items():
        if len(np.unique(values[~is_non_steady])) > 1:
            centered_columns[name] = values - values.mean()
    return pd.DataFrame(centered_columns, index=range(len(table)))


def _read_confound(table: pd.DataFrame, name: str, is_non_steady: np.ndarray) -> np.ndarray:
    """Read a column, replacing n/a in the first row or in a non-steady volume by the column's mean."""
    values = get_numeric_column(table, name).to_numpy(copy=True)
    is_missing = np.isnan(values)
    is_invalid = is_missing & ~is_non_steady
    is_invalid[0] = is_missing.all()  # a column of differences starts with n/a
    if is_invalid.any():
        location = format_source_location(table, is_invalid)
        raise InputError(
            f"{location}: the confound '{name}' is n/a; expected a number, except in the "
            "first row and in non-steady volumes. Correct the table, or exclude the run in [data]."
        )
    values[is_missing] = values[~is_missing].mean()
    return values


def _expand_entry(table: pd.DataFrame, entry: str, metadata: Mapping[str, Any]) -> list[str]:
    """List the columns that one name, pattern or strategy selects, apart from the non-steady flags."""
    compcor_match = _COMPCOR_STRATEGY.fullmatch(entry)
    if compcor_match:
        return _select_compcor(table, metadata, int(compcor_match["count"] or _DEFAULT_COMPCOR_COUNT))
    normalized_entry = normalize_column_name(entry)
    if normalized_entry.startswith(_NON_STEADY_PREFIX):
        return []
    names = []
    for pattern in _STRATEGY_PATTERNS.get(entry, [normalized_entry]):
        names += _match_columns(table, pattern)
    return [name for name in names if not name.lower().startswith(_NON_STEADY_PREFIX)]


def _match_columns(table: pd.DataFrame, pattern: str) -> list[str]:
    """List the columns that a name or wildcard pattern selects. Only optional columns may be missing."""
    exact_name = find_column(table.columns, pattern)
    if exact_name:
        return [exact_name]
    if not re.search(r"[*?\[]", pattern):
        return [get_column(table, pattern).name]
    is_optional = pattern.startswith(_OPTIONAL_PREFIXES)

    # A pattern such as a_comp_cor_0[0-4] requires each of its five columns.
    match = _SINGLE_RANGE_PATTERN.fullmatch(pattern)
    if match and not is_optional:
        characters = [character for character in _RANGE_CHARACTERS if fnmatchcase(character, match["range"])]
        required_names = [match["prefix"] + character + match["suffix"] for character in characters]
        return [get_column(table, name).name for name in required_names]

    names = [name for name in table.columns.tolist() if fnmatchcase(name.lower(), pattern.lower())]
    if not names and not is_optional:
        location = format_source_location(table)
        raise InputError(
            f"{location}: {format_unknown_name('confound', pattern, [*_STRATEGIES, *table.columns])}"
        )
    return names


def _select_compcor(table: pd.DataFrame, metadata: Mapping[str, Any], count: int) -> list[str]:
    """Select the first `count` anatomical components of the combined mask, and their high-pass cosines."""
    names = sorted(_match_columns(table, "a_comp_cor_*"), key=make_natural_sort_key)
    default_mask = "combined" if _has_only_combined_components(table, names) else None
    selected_names: list[str] = []
    for name in names:
        if len(selected_names) == count:
            break
        mask = default_mask
        if isinstance(metadata.get(name), Mapping):
            mask = metadata[name].get("Mask", default_mask)
        if mask is None:
            location = format_source_location(table)
            raise InputError(
                f"{location}: 'compcor' expects components of the combined mask, but no JSON sidecar "
                f"gives the Mask of '{name}', which may be CSF or WM. Put fMRIPrep's sidecar beside the "
                "table (in Python, pass the table's path), or list the columns in confounds."
            )
        if mask == "combined":
            selected_names.append(name)
    if len(selected_names) < count:
        location = format_source_location(table)
        raise InputError(
            f"{location}: confounds expects {count} CompCor components of the combined mask, but this "
            f"run has {len(selected_names)}. Ask for fewer, as in 'compcor{max(len(selected_names), 1)}', "
            "or leave the run out with [data] exclude."
        )
    return selected_names + _match_columns(table, "cosine*")


def _has_only_combined_components(table: pd.DataFrame, names: Sequence[str]) -> bool:
    """Return whether `table` shows that its ``a_comp_cor`` columns `names` are of the combined mask.

    From version 1.4 to 20.2, fMRIPrep numbers the components of three masks in one sequence, whose order
    changed between versions. Later versions give the CSF and white matter prefixes of their own. Earlier
    ones write six components of the combined mask, and no derivatives.
    """
    if any(name.startswith(("c_comp_cor_", "w_comp_cor_")) for name in table.columns):
        return True
    return len(names) == 6 and "trans_x_derivative1" not in table

"""From the rows of an events table to each event's onsets, durations and amplitudes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mbfmri.design.hrf import orthogonalize
from mbfmri.design.settings import DesignSettings, Event, ResponseTime
from mbfmri.errors import ErrorCollector, InputError, format_list
from mbfmri.labels import make_natural_sort_key
from mbfmri.tabular.columns import format_label, get_column, get_numeric_column
from mbfmri.tabular.expressions import evaluate_condition
from mbfmri.tabular.source import format_source_location

# A modulator whose residual is below this fraction of its norm is collinear, up to a table's rounding.
_COLLINEARITY_TOLERANCE = 1e-3

type ScaleDivisors = dict[str, dict[str, float]]  # by event, then by modulator


@dataclass(frozen=True)
class Occurrences:
    """The occurrences of one event in one run.

    Attributes
    ----------
    event : Event
    rows : ndarray of int, shape (n_trials,)
        Indices into the events table.
    onsets, durations : ndarray, shape (n_trials,)
        Seconds.
    values : dict of str to ndarray, shape (n_trials,)
        Each modulator, in its own units.
    is_missed : bool
        Whether these are the missed trials of an event.
    """

    event: Event
    rows: np.ndarray
    onsets: np.ndarray
    durations: np.ndarray
    values: dict[str, np.ndarray] = field(default_factory=dict)
    is_missed: bool = False


@dataclass(frozen=True)
class Amplitudes:
    """The amplitude of each of an event's regressors on each trial.

    Attributes
    ----------
    names : list of str, length n_regressors
        The unmodulated regressor comes first, or else the quantile bins that replace it.
    unorthogonalized : ndarray, shape (n_trials, n_regressors)
        Centred and scaled as the settings say.
    values : ndarray, shape (n_trials, n_regressors)
        Also orthogonalised, if the event says so.
    dropped : dict of str to list of str
        Each omitted regressor, with the earlier ones that it is collinear with; none if it is constant.
    """

    names: list[str]
    unorthogonalized: np.ndarray
    values: np.ndarray
    dropped: dict[str, list[str]]


@dataclass(frozen=True)
class Condition:
    """One event in one run, ready for convolution, as SPM's conditions are."""

    occurrences: Occurrences
    amplitudes: Amplitudes

    @property
    def event(self) -> Event:
        return self.occurrences.event


def add_default_events(settings: DesignSettings, tables: Sequence[pd.DataFrame]) -> DesignSettings:
    """Give settings that name no events one event for each ``trial_type``.

    Parameters
    ----------
    settings : DesignSettings
    tables : sequence of DataFrame
        Events tables. If they have no ``trial_type``, all rows are one event, ``trial``.

    Returns
    -------
    DesignSettings
    """
    if settings.events:
        return settings
    trial_types: set[str] = set()
    for table in tables:
        if "trial_type" in table:
            trial_types.update(map(format_label, table["trial_type"].dropna()))
    events = []
    for trial_type in sorted(trial_types, key=make_natural_sort_key):
        events.append({"name": trial_type, "rows": f"trial_type == {trial_type!r}"})
    if not events:
        events.append({"name": "trial"})
    return DesignSettings.parse(settings.model_dump() | {"events": events})


def find_occurrences(
    table: pd.DataFrame, is_missed: np.ndarray, settings: DesignSettings
) -> tuple[list[Occurrences], list[Occurrences]]:
    """Find each event's occurrences in one run.

    Parameters
    ----------
    table : DataFrame, shape (n_rows, n_columns)
        The run's events, with a column for each modulator.
    is_missed : ndarray of bool, shape (n_rows,)
        The rows of missed trials.
    settings : DesignSettings

    Returns
    -------
    answered : list of Occurrences
        One for each of ``settings.events``, then one for the response time if it is modelled.
    missed : list of Occurrences
        An unmodulated event ``NAME_missed`` for each event that has missed trials.
    """
    answered = []
    missed = []
    errors = ErrorCollector()
    for event in settings.events:
        with errors.collect_errors():
            is_selected = evaluate_condition(table, event.rows).to_numpy()
            answered.append(_read_answered_trials(table, event, is_selected & ~is_missed))
            if (is_selected & is_missed).any():
                missed.append(_read_missed_trials(table, event, is_selected & is_missed))
    if settings.response_time:
        with errors.collect_errors():
            answered.append(_read_response_times(table, settings.response_time, is_missed))
    errors.raise_if_errors()
    return answered, missed


def _read_answered_trials(table: pd.DataFrame, event: Event, row_mask: np.ndarray) -> Occurrences:
    modulator_values = {}
    errors = ErrorCollector()
    for modulator in event.modulators:
        with errors.collect_errors():
            modulator_values[modulator.name] = _read_required_values(table, modulator.name, row_mask, event)
    with errors.collect_errors():
        onsets = _read_required_values(table, event.onset, row_mask, event)
        durations = _read_durations(table, event, row_mask)
    errors.raise_if_errors()
    return Occurrences(event, np.flatnonzero(row_mask), onsets, durations, modulator_values)


def _read_response_times(table: pd.DataFrame, settings: ResponseTime, is_missed: np.ndarray) -> Occurrences:
    event = Event(name="response_time", rows=settings.rows, onset=settings.onset, duration=settings.column)
    is_selected = evaluate_condition(table, event.rows).to_numpy()
    has_response_time = get_column(table, settings.column).notna().to_numpy()
    return _read_answered_trials(table, event, is_selected & ~is_missed & has_response_time)


def _read_missed_trials(table: pd.DataFrame, event: Event, row_mask: np.ndarray) -> Occurrences:
    """Omit the missed trials that have no onset, and model those that have no duration as impulses."""
    onsets = _read_optional_values(table, event.onset)
    if isinstance(event.duration, str):
        durations = np.fmax(_read_optional_values(table, event.duration), 0)
    else:
        durations = np.full(len(table), event.duration)
    rows = np.flatnonzero(row_mask & np.isfinite(onsets))
    missed_event = Event(name=f"{event.name[:90]}_missed", duration=event.duration)  # within Name's length
    return Occurrences(missed_event, rows, onsets[rows], durations[rows], is_missed=True)


def _read_durations(table: pd.DataFrame, event: Event, row_mask: np.ndarray) -> np.ndarray:
    if not isinstance(event.duration, str):
        return np.full(row_mask.sum(), event.duration)
    durations = _read_required_values(table, event.duration, row_mask, event)
    is_negative = durations < 0
    if is_negative.any():
        location = format_source_location(table[row_mask], is_negative)
        raise InputError(
            f"{location}: '{event.duration}' is a negative duration "
            f"({durations[is_negative][0]:g}); expected at least 0 s. Correct it, or declare the trial with "
            "[data] missed."
        )
    return durations


def _read_required_values(table: pd.DataFrame, name: str, row_mask: np.ndarray, event: Event) -> np.ndarray:
    """Read the rows in `row_mask` of a column as floats. Other rows may hold anything."""
    values = get_column(table, name).to_numpy()
    if values.dtype.kind not in "fiub" or np.isinf(values).any():
        values = np.full(len(table), np.nan)
        values[row_mask] = get_numeric_column(table[row_mask], name)
    is_missing = row_mask & np.isnan(values)
    if is_missing.any():
        location = format_source_location(table, is_missing)
        raise InputError(
            f"{location}: '{name}' is n/a for the event '{event.name}' on a trial that was "
            "not missed; expected a number. Fill it in, declare the trial with [data] missed, or narrow the "
            "event's rows."
        )
    return values[row_mask].astype(float)


def _read_optional_values(table: pd.DataFrame, name: str) -> np.ndarray:
    """Read a column as floats, with NaN for whatever is not a number."""
    values = pd.to_numeric(get_column(table, name).to_numpy(), errors="coerce")
    return np.asarray(values, float)


def _is_constant(values: np.ndarray) -> bool:
    """Return whether `values` differ by rounding at most."""
    return len(values) < 2 or bool(np.ptp(values) <= 1e-12 * np.abs(values).max())


def compute_pooled_sd(values_by_run: Sequence[np.ndarray]) -> float:
    """Compute the within-run standard deviation, pooled over the runs in which the values vary.

    Parameters
    ----------
    values_by_run : sequence of ndarray, shape (n_trials,)

    Returns
    -------
    float
        0 if the values vary in no run.
    """
    sum_of_squares = 0.0
    degrees_of_freedom = 0
    for values in values_by_run:
        if not _is_constant(values):
            sum_of_squares += float(np.sum((values - values.mean()) ** 2))
            degrees_of_freedom += len(values) - 1
    if not degrees_of_freedom:
        return 0.0
    return float(np.sqrt(sum_of_squares / degrees_of_freedom))


def compute_scale_divisors(
    runs: Sequence[Sequence[Occurrences]], scale: str, is_fitted: Sequence[bool]
) -> list[ScaleDivisors]:
    """Compute the standard deviations by which one participant's modulators are divided.

    Parameters
    ----------
    runs : sequence of sequence of Occurrences
        The events of each run.
    scale : {"none", "participant", "run"}
    is_fitted : sequence of bool
        The runs over which a participant's standard deviation is pooled.

    Returns
    -------
    list of dict
        For each run, the divisors by event and modulator. They are empty if `scale` is "none".
    """
    if scale == "run":
        return [_compute_raw_sds([run]) for run in runs]
    divisors = {}
    if scale == "participant":
        divisors = _compute_raw_sds([run for run, is_included in zip(runs, is_fitted) if is_included])
    return [divisors for _ in runs]


def _compute_raw_sds(runs: Sequence[Sequence[Occurrences]]) -> ScaleDivisors:
    values_by_key = defaultdict(list)
    for run in runs:
        for occurrences in run:
            for modulator_name, values in occurrences.values.items():
                values_by_key[occurrences.event.name, modulator_name].append(values)
    sds: ScaleDivisors = {}
    for (event_name, modulator_name), values_by_run in values_by_key.items():
        sds.setdefault(event_name, {})[modulator_name] = compute_pooled_sd(values_by_run)
    return sds


def compute_amplitudes(occurrences: Occurrences, divisors: Mapping[str, float]) -> Amplitudes:
    """Scale and centre an event's modulators, raise them to powers, and orthogonalise them across trials.

    Parameters
    ----------
    occurrences : Occurrences
    divisors : mapping of str to float
        By modulator. One without an entry keeps its own units.

    Returns
    -------
    Amplitudes
        A constant or collinear modulator is omitted, and the others keep their names.
    """
    event = occurrences.event
    trial_count = len(occurrences.onsets)
    columns = [np.ones(trial_count)]
    for term in event.terms:
        divisor = divisors.get(term.modulator.name) or 1
        scaled_values = occurrences.values[term.modulator.name] / divisor
        columns.append(_raise_to_power(scaled_values, term.power, event.center or event.orthogonalize))
    unorthogonalized = np.column_stack(columns)

    # Collinearity is judged on centred values, whatever the event's settings.
    centered = unorthogonalized.copy()
    centered[:, 1:] -= unorthogonalized[:, 1:].sum(axis=0) / max(trial_count, 1)
    residuals = orthogonalize(centered, tolerance=_COLLINEARITY_TOLERANCE)
    is_kept = residuals.any(axis=0)

    names = [event.name, *(term.name for term in event.terms)]
    dropped = {}
    if trial_count:
        for index in np.flatnonzero(~is_kept).tolist():
            collinear_indices = _find_collinear_columns(centered, is_kept, index)
            dropped[names[index]] = [names[other_index] for other_index in collinear_indices]
    values = residuals if event.orthogonalize else unorthogonalized
    kept_names = [names[index] for index in np.flatnonzero(is_kept)]
    amplitudes = Amplitudes(kept_names, unorthogonalized[:, is_kept], values[:, is_kept], dropped)
    if event.binned_modulator and trial_count:
        modulator_values = occurrences.values[event.binned_modulator.name]
        return _split_into_bins(amplitudes, modulator_values, event.bin_names)
    return amplitudes


def _split_into_bins(amplitudes: Amplitudes, values: np.ndarray, bin_names: list[str]) -> Amplitudes:
    """Replace the unmodulated regressor by an indicator of each quantile bin of `values` that has a trial.

    A bin includes its upper edge, as in `pandas.qcut`, so tied values share a bin. Constant values have
    no quantiles, so their trials keep the unmodulated regressor and enter no bin.
    """
    if _is_constant(values):
        return amplitudes
    bin_count = len(bin_names)
    inner_edges = np.quantile(values, np.arange(1, bin_count) / bin_count)
    tolerance = 1e-12 * np.abs(values).max()  # an edge that falls on a value may be rounded to below it
    bin_indices = np.searchsorted(inner_edges + tolerance, values)
    filled_indices = np.unique(bin_indices)
    indicators = (bin_indices[:, None] == filled_indices).astype(float)
    filled_names = [bin_names[index] for index in filled_indices]
    return Amplitudes(
        names=[*filled_names, *amplitudes.names[1:]],
        unorthogonalized=np.hstack([indicators, amplitudes.unorthogonalized[:, 1:]]),
        values=np.hstack([indicators, amplitudes.values[:, 1:]]),
        dropped=amplitudes.dropped,
    )


def _raise_to_power(values: np.ndarray, power: int, center: bool) -> np.ndarray:
    """Return zeros for a constant result. With `center`, centre both before and after."""
    if _is_constant(values):
        return np.zeros(len(values))
    if center:
        values = values - values.mean()
    powers = values**power
    if _is_constant(powers):
        return np.zeros(len(values))
    if center:
        powers -= powers.mean()
    return powers


def _find_collinear_columns(centered: np.ndarray, is_kept: np.ndarray, index: int) -> np.ndarray:
    """Return the indices of the earlier modulators that contribute to column `index`."""
    earlier_indices = np.flatnonzero(is_kept[:index])[1:]
    earlier_columns = centered[:, earlier_indices]
    coefficients = np.linalg.lstsq(earlier_columns, centered[:, index])[0]
    contributions = np.abs(coefficients * earlier_columns.std(axis=0))
    return earlier_indices[contributions > 10 * _COLLINEARITY_TOLERANCE * centered[:, index].std()]


def format_dropped_modulator(name: str, collinear_names: Sequence[str]) -> str:
    """Format an item of `Amplitudes.dropped`, as in ``cue_x_b is collinear with cue_x_a``."""
    if collinear_names:
        return f"{name} is collinear with {format_list(collinear_names)}"
    return f"{name} is constant"

"""Time courses over participants: their tests, and their files in the ``roi`` directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from mbfmri.errors import InputError, format_list
from mbfmri.files import read_json, write_json
from mbfmri.rng import make_rng
from mbfmri.roi.regression import ALPHA
from mbfmri.roi.settings import TimeCourseSettings
from mbfmri.stats.means import compute_max_t_p, summarize_means
from mbfmri.tabular.io import read_output_table, write_table

MEANS_FILE = "time_courses.tsv"
MODELS_FILE = "time_course_models.json"
_ESTIMATES_FILE = "time_course_estimates.tsv"

_KEY_COLUMNS = {
    "name": "The time course's name.",
    "region": "The region's name.",
    "term": "A signal, or Intercept for the mean response relative to the run's mean.",
    "time": "Seconds after the event's onset.",
}
_MEAN_COLUMNS = {
    **_KEY_COLUMNS,
    "mean": "The mean of the participants' estimates.",
    "se": "Its standard error.",
    "n": "The number of participants with an estimate.",
    "t": "The mean over its standard error.",
    "df": "Degrees of freedom.",
    "p": "Two-sided and uncorrected: the p of the t test, adjusted for skewness after Johnson (1978).",
    "p_corrected": "Family-wise over the term's times and regions, by the maximum t.",
}
_ESTIMATE_COLUMNS = {
    **_KEY_COLUMNS,
    "participant_id": "The participant.",
    "estimate": (
        "The coefficient across trials: in percent signal change unless signal_scaling is none, and per SD "
        "of the signal unless standardize is false."
    ),
}
_TEXT_COLUMNS = ("name", "region", "term", "participant_id")


@dataclass(frozen=True, eq=False)
class TimeCourseResult:
    """A peri-event regression of regional signals.

    Attributes
    ----------
    means : DataFrame
        A row for each region, term and time (in seconds after the event): mean, se, n, t, df, p, and
        p_corrected, which is family-wise over the term's times and regions. The term ``Intercept`` is the
        mean response.
    estimates : DataFrame
        Each participant's coefficients: region, term, time, participant_id and estimate.
    """

    means: pd.DataFrame
    estimates: pd.DataFrame

    @property
    def intervals(self) -> pd.DataFrame:
        """The `find_significant_intervals` of `means`."""
        return find_significant_intervals(self.means)

    def list_warnings(self) -> list[str]:
        """List the participants who lack a term in every region, or a region in every term."""
        warnings = []
        for column in ("term", "region"):
            counts = self.estimates.groupby([column, "participant_id"], sort=False)["estimate"].count()
            missing_rows = counts[counts == 0].reset_index()
            if len(missing_rows):
                warnings.append(
                    f"{format_list(missing_rows['participant_id'].unique())}: no estimate for the {column} "
                    f"{format_list(missing_rows[column].unique())}, so n is smaller there."
                )
        return warnings


def combine_time_courses(
    coefficients: Mapping[str, np.ndarray], terms: Sequence[str], settings: TimeCourseSettings, seed: int
) -> TimeCourseResult:
    """Average and test the participants' time courses.

    Parameters
    ----------
    coefficients : mapping of str to ndarray, shape (n_regions, n_terms, n_times)
        Each participant's `fit_participant_time_course`, by ID.
    terms : sequence of str
    settings : TimeCourseSettings
        With each whole atlas replaced by its regions.
    seed : int
        The seed of the resampling.

    Returns
    -------
    TimeCourseResult
    """
    values = np.stack(list(coefficients.values()))
    _check_terms_are_estimated(values, terms, settings)
    corrected_p = np.empty(values.shape[1:])
    for term_index in range(len(terms)):
        family = values[:, :, term_index].reshape(len(values), -1)
        family_p = compute_max_t_p(family, settings.permutations, make_rng(seed, "time course"))
        corrected_p[:, term_index] = family_p.reshape(len(settings.regions), -1)

    keys: dict[str, Sequence[str] | np.ndarray] = {
        "region": settings.regions,
        "term": list(terms),
        "time": settings.times,
    }
    tests = summarize_means(values.reshape(len(values), -1))
    means = _build_key_table(keys).assign(
        mean=tests.mean,
        se=tests.se,
        n=tests.count,
        t=tests.t,
        df=tests.df,
        p=tests.compute_p(),
        p_corrected=corrected_p.ravel(),
    )
    estimates = _build_key_table(keys | {"participant_id": list(coefficients)})
    estimates["estimate"] = np.moveaxis(values, 0, -1).ravel()
    return TimeCourseResult(means, estimates)


def _build_key_table(keys: Mapping[str, Sequence[str] | np.ndarray]) -> pd.DataFrame:
    """Return every combination of `keys`, of which the last varies fastest."""
    return pd.MultiIndex.from_product(list(keys.values()), names=list(keys)).to_frame(index=False)


def _check_terms_are_estimated(
    values: np.ndarray, terms: Sequence[str], settings: TimeCourseSettings
) -> None:
    is_estimated = np.isfinite(values).any(axis=(0, 1, 3))
    if not is_estimated[0]:
        raise InputError(
            f"no participant has both a trial of '{settings.event}' and data in "
            f"{format_list(settings.regions)}. Check rows, and that the regions lie inside the coverage."
        )
    if not is_estimated.all():
        raise InputError(
            f"no participant can estimate {format_list(np.array(terms)[~is_estimated])}; expected signals "
            "that vary within runs and are not collinear. Change signals."
        )


def find_significant_intervals(means: pd.DataFrame) -> pd.DataFrame:
    """Find the consecutive times at which a time course differs from 0 in one direction.

    Parameters
    ----------
    means : DataFrame
        As `TimeCourseResult.means`.

    Returns
    -------
    DataFrame
        The row of `means` with the largest ``abs(t)`` in each interval where ``p_corrected`` is below .05,
        with the interval's ``start`` and ``end`` in seconds.
    """
    signs = np.sign(means["t"]).where(means["p_corrected"] < ALPHA, 0)
    states = means[["region", "term"]].assign(sign=signs)
    interval_indices = (states != states.shift()).any(axis=1).cumsum()
    significant_rows = means[signs != 0]
    significant_indices = interval_indices[signs != 0]
    peak_labels = significant_rows["t"].abs().groupby(significant_indices).idxmax()
    times = significant_rows["time"].groupby(significant_indices)
    peaks = means.loc[peak_labels].reset_index(drop=True)
    return peaks.assign(start=times.min().to_numpy(), end=times.max().to_numpy())


def save_time_courses(
    results: Mapping[str, TimeCourseResult], models: Mapping[str, Mapping[str, object]], directory: Path
) -> None:
    """Write the tables of all time courses with their sidecars, and their settings.

    Parameters
    ----------
    results : mapping of str to TimeCourseResult
        By name.
    models : mapping of str to mapping
        By name, the settings and ``is_percent``.
    directory : Path
        The ``roi`` directory of the outputs.
    """
    means = pd.concat(result.means.assign(name=name) for name, result in results.items())
    write_table(means[list(_MEAN_COLUMNS)], directory / MEANS_FILE, _MEAN_COLUMNS)
    estimates = pd.concat(result.estimates.assign(name=name) for name, result in results.items())
    write_table(estimates[list(_ESTIMATE_COLUMNS)], directory / _ESTIMATES_FILE, _ESTIMATE_COLUMNS)
    write_json(models, directory / MODELS_FILE)


def load_time_courses(directory: Path) -> dict[str, TimeCourseResult]:
    """Read the time courses in the ``roi`` `directory` of the outputs, by name."""
    means = read_output_table(directory / MEANS_FILE, _TEXT_COLUMNS)
    estimates = read_output_table(directory / _ESTIMATES_FILE, _TEXT_COLUMNS)
    results = {}
    for name in read_json(directory / MODELS_FILE):
        results[name] = TimeCourseResult(_select_rows(means, name), _select_rows(estimates, name))
    return results


def _select_rows(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[table["name"] == name].drop(columns="name").reset_index(drop=True)

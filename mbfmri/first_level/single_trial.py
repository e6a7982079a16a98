"""Single-trial betas, by least squares with all trials in one model or each in a separate one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from mbfmri.design.api import ConfoundTable, design_matrices
from mbfmri.design.builder import RunDesign, convolve_condition
from mbfmri.design.events import Condition, Occurrences, compute_amplitudes
from mbfmri.design.hrf import compute_trial_responses
from mbfmri.errors import InputError, format_unknown_name
from mbfmri.first_level.estimates import GLMDesign
from mbfmri.first_level.fitter import FirstLevelFitter
from mbfmri.first_level.geometry import read_analysis_space
from mbfmri.first_level.run import FittedRun
from mbfmri.first_level.series_cache import SeriesCache
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.spaces.base import Space
from mbfmri.spaces.formats import Image, ImageLike
from mbfmri.spaces.mesh_files import MeshLike

_METHODS = ("separate", "all")


@dataclass(frozen=True)
class TrialBetas:
    """The single-trial betas of one run.

    Attributes
    ----------
    image : image
        A map for each trial, in the format of the run: for volumes, of shape (x, y, z, n_trials).
    trials : DataFrame
        The row of the events table that each volume belongs to.
    values : dict of str to float32 array of shape (n_occurrences, n_features)
        The same betas by event, in `space`.
    space : Space
    design : RunDesign
    """

    image: Image
    trials: pd.DataFrame
    values: dict[str, np.ndarray] = field(repr=False)
    space: Space = field(repr=False)
    design: RunDesign = field(repr=False)


def single_trial_betas(
    bold: ImageLike,
    table: pd.DataFrame,
    tr: float,
    events: Sequence[Mapping[str, Any]] = (),
    mask: ImageLike | None = None,
    *,
    method: Literal["separate", "all"] = "separate",
    confound_table: ConfoundTable | None = None,
    mesh: MeshLike | None = None,
    series_cache: Path | str | None = None,
    **settings: Any,
) -> TrialBetas:
    """Estimate a beta map for every event of one run.

    Parameters
    ----------
    bold : image or path
        The run, in any format that `fit_first_level` takes.
    table : DataFrame
        The run's events table, with onsets in seconds.
    tr, events
        As for `design_matrices`.
    mask : image or path, optional
        The voxels to analyse. Default: all that vary.
    method : {"separate", "all"}
        "separate" fits each trial beside one regressor for the other trials of its kind, which
        suits fast designs. "all" fits all trials of a kind at once.
    confound_table : DataFrame or path, optional
        The run's fMRIPrep confounds.
    mesh, series_cache : optional
        As for `fit_first_level`.
    **settings
        Keys of ``[design]`` and of ``[first_level]``.

    Returns
    -------
    TrialBetas
        In the order of `table`.
    """
    if method not in _METHODS:
        raise InputError(format_unknown_name("method", method, _METHODS))
    first_level_keys = {key: settings.pop(key) for key in FirstLevelSettings.model_fields if key in settings}
    first_level_settings = FirstLevelSettings.parse(first_level_keys)
    (frame,) = design_matrices([table], tr, bold, events, confound_tables=[confound_table], **settings)
    run_design = frame.run_design
    assert run_design is not None

    space = read_analysis_space([bold], [] if mask is None else [mask], first_level_settings, mesh)
    design = GLMDesign.from_matrix(run_design.design_matrix)
    fitter = FirstLevelFitter(
        [bold], [design], space, first_level_settings, SeriesCache.from_argument(series_cache)
    )
    (betas,) = fitter.fit(partial(_estimate_all_events, run_design, method))

    rows = np.concatenate([condition.occurrences.rows for condition in run_design.conditions])
    order = np.argsort(rows, kind="stable")
    image = space.to_image(np.concatenate(list(betas.values()))[order])
    return TrialBetas(image, table.iloc[rows[order]], betas, space, run_design)


def _estimate_all_events(
    run_design: RunDesign, method: str, _run_index: int, run: FittedRun, _extracted: None
) -> dict[str, np.ndarray]:
    return {
        condition.event.name: estimate_event_betas(run, run_design, condition, method)
        for condition in run_design.conditions
    }


def estimate_event_betas(
    run: FittedRun, run_design: RunDesign, condition: Condition, method: str
) -> np.ndarray:
    """Estimate the beta of each occurrence of one event.

    That event's modulators are left out of the model, and the other events are unchanged.

    Parameters
    ----------
    run
        The data and their noise model.
    run_design
        The run's design.
    condition
        The event: one of ``run_design.conditions``.
    method : {"separate", "all"}
        As for `single_trial_betas`.

    Returns
    -------
    float32 array of shape (n_trials, n_features)
        NaN for a trial that the run cannot estimate.
    """
    if run_design.settings.hrf == "fir":
        raise InputError('hrf is "fir", but single-trial betas need a response shape. Choose another hrf.')
    event_name = condition.event.name
    design = _remove_modulators(run_design, event_name)
    trials = _compute_trial_columns(run_design, condition.occurrences)
    if event_name not in design.names:  # its only trial came after the last volume
        return np.full((trials.shape[1], run.n_features), np.nan, np.float32)
    if method == "separate":
        return run.fit_trials_separately(design, event_name, trials)
    return run.fit_trials_jointly(design, event_name, trials)


def _remove_modulators(run_design: RunDesign, event_name: str) -> GLMDesign:
    """Build the run's design without the parametric modulators of one event."""
    names = []
    blocks = []
    for condition in run_design.conditions:
        if condition.event.name == event_name:
            unmodulated_event = condition.event.model_copy(update={"modulators": []})
            occurrences = replace(condition.occurrences, event=unmodulated_event)
            condition = Condition(occurrences, compute_amplitudes(occurrences, divisors={}))
        task_columns = convolve_condition(condition, run_design.timing, run_design.settings)
        names += task_columns.names
        blocks.append(task_columns.values)
    return GLMDesign.from_matrix(run_design.design_matrix).replace_task(names, np.hstack(blocks))


def _compute_trial_columns(run_design: RunDesign, occurrences: Occurrences) -> np.ndarray:
    """Compute the canonical response to each occurrence, shape (n_volumes, n_trials)."""
    trial_count = len(occurrences.onsets)
    first_volume, responses = compute_trial_responses(
        occurrences.onsets,
        occurrences.durations,
        run_design.timing,
        run_design.settings,
        np.arange(trial_count),
    )
    columns = np.zeros((run_design.timing.n_volumes, trial_count))
    columns[first_volume : first_volume + len(responses)] = responses[..., 0]
    return columns

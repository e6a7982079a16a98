"""Regional series and their peri-event regression, without a study file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from mbfmri.design.builder import RunDesign
from mbfmri.design.matrix import DesignFrame, DesignMatrix
from mbfmri.errors import InputError, add_error_context, format_list
from mbfmri.labels import make_natural_sort_key
from mbfmri.roi.epochs import fit_participant_time_course, list_terms
from mbfmri.roi.extraction import extract_regional_series
from mbfmri.roi.settings import TimeCourseSettings
from mbfmri.roi.time_courses import TimeCourseResult, combine_time_courses
from mbfmri.spaces.coordinate_spaces import check_region_spaces
from mbfmri.spaces.formats import ImageLike
from mbfmri.spaces.io import parse_space_label
from mbfmri.spaces.mesh_files import MeshLike
from mbfmri.spaces.regions import RegionLike
from mbfmri.tabular.participants import normalize_participant_ids


def extract_series(
    bold: ImageLike,
    regions: Mapping[str, RegionLike],
    mask: ImageLike | None = None,
    mesh: MeshLike | None = None,
) -> pd.DataFrame:
    """Average one run over each region, without smoothing or filtering.

    Parameters
    ----------
    bold : image or path
    regions : mapping of str to image or dict
        As for `extract_betas`.
    mask : image or path, optional
        A brain mask, outside which no voxel contributes.
    mesh : optional
        As for `extract_betas`.

    Returns
    -------
    DataFrame, shape (n_volumes, n_regions)
        In the units of the image. The column of a region without data is NaN.
    """
    if not regions:
        raise InputError("regions is empty; expected at least one region.")
    check_region_spaces(regions, parse_space_label(bold))
    return extract_regional_series(bold, regions, [] if mask is None else [mask], mesh)


def fit_time_course(
    series: Mapping[Any, Sequence[pd.DataFrame]],
    designs: Mapping[Any, Sequence[DesignFrame]],
    event: str,
    *,
    percent: bool = True,
    seed: int = 0,
    **settings: Any,
) -> TimeCourseResult:
    """Regress regional signals on an event's signals at each time around it, and test over participants.

    Parameters
    ----------
    series : mapping
        By participant ID, each run's `extract_series`, shape (n_volumes, n_regions).
    designs : mapping
        By participant ID, the `design_matrices` of the same runs.
    event : str
        The name of one of the designs' events.
    percent : bool
        Whether to express each series as a percentage of its mean. Centred series need False.
    seed : int
        The seed of the resampling.
    **settings
        The other keys of ``[[time_course]]``. ``regions`` defaults to all columns of the series.

    Returns
    -------
    TimeCourseResult
    """
    series_by_id = dict(zip(normalize_participant_ids(series), series.values()))
    designs_by_id = dict(zip(normalize_participant_ids(designs), designs.values()))
    unmatched_ids = sorted(series_by_id.keys() ^ designs_by_id.keys())
    if unmatched_ids or not series:
        raise InputError(
            f"series and designs differ in {format_list(unmatched_ids) or 'no participant, but are empty'}; "
            "expected the same participant IDs in both."
        )
    runs_by_id = {}
    for participant_id in sorted(series_by_id, key=make_natural_sort_key):
        with add_error_context(participant_id):
            runs_by_id[participant_id] = _label_runs(
                series_by_id[participant_id], designs_by_id[participant_id]
            )

    first_series, first_designs = next(iter(runs_by_id.values()))
    time_course = TimeCourseSettings.parse(
        {"name": "time course", "event": event, "regions": list(first_series["run 1"].columns)} | settings
    )
    terms = list_terms(time_course, first_designs["run 1"].settings)
    time_course = time_course.model_copy(update={"signals": terms[1:]})
    coefficients = {}
    for participant_id, (run_series, run_designs) in runs_by_id.items():
        with add_error_context(participant_id):
            coefficients[participant_id] = fit_participant_time_course(
                run_series, run_designs, time_course, percent
            )
    return combine_time_courses(coefficients, terms, time_course, seed)


def _label_runs(
    series: Sequence[pd.DataFrame], designs: Sequence[DesignFrame]
) -> tuple[dict[str, pd.DataFrame], dict[str, RunDesign]]:
    """Return one participant's series and designs by ``run N``."""
    if isinstance(series, pd.DataFrame):
        series = [series]
    if isinstance(designs, pd.DataFrame):
        designs = [designs]
    if len(series) != len(designs) or not series:
        raise InputError(
            f"found {len(series)} series and {len(designs)} designs; expected one of each per run."
        )
    run_series = {}
    run_designs = {}
    for number, (table, frame) in enumerate(zip(series, designs), start=1):
        if not isinstance(frame, DesignFrame) or frame.run_design is None:
            raise InputError(f"design {number} has no events; expected a result of design_matrices.")
        run_series[f"run {number}"] = table
        run_designs[f"run {number}"] = replace(frame.run_design, design_matrix=DesignMatrix.from_frame(frame))
    return run_series, run_designs

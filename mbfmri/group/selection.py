"""Selecting the peak of a group contrast as the centre of a region."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mbfmri.errors import InputError
from mbfmri.group.contrasts import GroupContrast
from mbfmri.group.data import GroupData, build_sample, fit_contrast, select_subspace
from mbfmri.group.design import GroupDesign
from mbfmri.group.geometry import get_feature_locations, is_parcellated
from mbfmri.group.search_volumes import draw_permutations, prepare_search_volumes
from mbfmri.group.settings import BRAIN, GroupSettings
from mbfmri.group.stat_map import orient_to_tail
from mbfmri.parallel import parallel_map
from mbfmri.spaces.regions import RegionLike
from mbfmri.stats.leave_one_out import bound_leave_one_out_z
from mbfmri.stats.linear import Sample
from mbfmri.stats.skewness import RegionalCorrection, apply_corrections

_FIRST_BATCH_SIZE = 32  # features
_BATCH_GROWTH = 8
_SKEWNESS_FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class RegionPeaks:
    """The centres of a region that is selected from the data, in mm.

    Attributes
    ----------
    common : array of shape (3,)
        The peak of all participants.
    leave_one_out : DataFrame, shape (n_participants, 3)
        ``x``, ``y`` and ``z``, indexed by participant ID: the peak of the other participants, among the
        voxels that the participant covers. It has no rows unless it was requested.
    """

    common: np.ndarray
    leave_one_out: pd.DataFrame


def select_region_peaks(
    design: GroupDesign,
    data: GroupData,
    settings: GroupSettings,
    contrast_name: str,
    within: RegionLike | None,
    leave_one_out: bool,
    seed: int = 0,
) -> RegionPeaks:
    """Find the voxel with the highest skewness-corrected z, in the tail that the analysis tests.

    Parameters
    ----------
    design, data, settings, contrast_name
        The analysis and its contrast.
    within
        The region to search. By default, the whole brain.
    leave_one_out
        Whether to find a peak for each participant too.
    seed
        Seeds the permutations.

    Returns
    -------
    RegionPeaks
    """
    if is_parcellated(data.space):
        raise InputError(
            "peak_of needs coordinates, but the maps are tables of parcels. Use atlas labels instead."
        )
    contrast = design.contrasts[contrast_name]
    sample = build_sample(contrast, data, settings)
    space = select_subspace(data.space, sample.features)
    locations = get_feature_locations(space)
    is_inside = np.ones(space.n_features, bool)
    if within is not None:
        is_inside = space.get_region_mask(within)
    inside_sample = sample.select_features(is_inside)
    coordinates = space.coordinates[is_inside]

    tail = contrast.get_tail(settings.tail)

    def find_peak(heights: np.ndarray) -> np.ndarray:
        if not np.isfinite(heights).any():
            raise InputError(
                "the region lies outside the coverage: no voxel of within is tested. Check its location."
            )
        return coordinates[np.nanargmax(heights)]

    uncorrected_z = fit_contrast(contrast, inside_sample, settings).z
    common_corrections = _estimate_corrections(contrast, sample, locations, is_inside, settings, seed)
    common_z = apply_corrections(uncorrected_z, common_corrections)
    common_peak = find_peak(orient_to_tail(common_z, tail))
    if not leave_one_out:
        return RegionPeaks(common_peak, _tabulate_peaks([], []))

    participant_count = len(design.participant_ids)
    row_participants = np.repeat(np.arange(participant_count), contrast.rows_per_participant)
    fold_count = min(_SKEWNESS_FOLD_COUNT, participant_count)
    is_skewed = not np.allclose(common_z, uncorrected_z, equal_nan=True)

    # The skewness takes the whole map and a simulation. So it is estimated without each fold, which keeps
    # a participant out of their own selection, and only if the full sample has any.
    def estimate_fold_corrections(fold_index: int) -> list[RegionalCorrection]:
        if not is_skewed:
            return []
        other_sample = _drop_rows(sample, row_participants % fold_count == fold_index)
        return _estimate_corrections(contrast, other_sample, locations, is_inside, settings, seed)

    def find_leave_one_out_peak(participant_index: int) -> np.ndarray:
        is_own_row = row_participants == participant_index
        is_missing = np.isnan(sample.values[is_own_row.argmax(), inside_sample.features])
        is_eligible = is_missing if is_missing.all() else ~is_missing
        corrections = fold_corrections[participant_index % fold_count]

        def refit(features: np.ndarray) -> np.ndarray:
            other_sample = _drop_rows(inside_sample.select_features(features), is_own_row)
            z = fit_contrast(contrast, other_sample, settings).z
            z = apply_corrections(z, [correction.select_features(features) for correction in corrections])
            return orient_to_tail(z, tail)

        return find_peak(_compute_top_heights(refit, bounds, bound_order[is_eligible[bound_order]]))

    fold_corrections = parallel_map(estimate_fold_corrections, range(fold_count))
    bounds = _bound_heights(contrast, inside_sample, settings)  # corrections only shrink z
    bound_order = np.argsort(-bounds, kind="stable")
    peaks = parallel_map(find_leave_one_out_peak, range(participant_count))
    return RegionPeaks(common_peak, _tabulate_peaks(peaks, design.participant_ids))


def _tabulate_peaks(peaks: list[np.ndarray], participant_ids: list[str]) -> pd.DataFrame:
    index = pd.Index(participant_ids, name="participant_id")
    return pd.DataFrame(peaks, index=index, columns=["x", "y", "z"])


def _bound_heights(contrast: GroupContrast, sample: Sample, settings: GroupSettings) -> np.ndarray:
    """Bound each feature's z in the tested tail without any one participant; shape (n_features,)."""
    if settings.robust or contrast.rows_per_participant > 1:
        return np.full(len(sample.features), np.inf)
    upper, negated_lower = bound_leave_one_out_z(contrast.hypothesis, sample).T
    tail = contrast.get_tail(settings.tail)
    return np.maximum(orient_to_tail(upper, tail), orient_to_tail(-negated_lower, tail))


def _compute_top_heights(
    compute_heights: Callable[[np.ndarray], np.ndarray], bounds: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Compute the heights of those `candidates` that can be the highest, and return NaN for other features.

    `candidates` are feature indices, in descending order of the upper `bounds` on their heights.
    """
    heights = np.full(len(bounds), np.nan)
    max_height = -np.inf
    batch_size = _FIRST_BATCH_SIZE
    while len(candidates) and bounds[candidates[0]] >= max_height:
        batch, candidates = np.split(candidates, [batch_size])
        batch = batch[bounds[batch] >= max_height]
        heights[batch] = compute_heights(batch)
        max_height = np.fmax.reduce(heights[batch], initial=max_height)
        batch_size *= _BATCH_GROWTH
    return heights


def _estimate_corrections(
    contrast: GroupContrast,
    sample: Sample,
    locations: np.ndarray,
    is_inside: np.ndarray,
    settings: GroupSettings,
    seed: int,
) -> list[RegionalCorrection]:
    """Estimate the skewness corrections of the features where `is_inside`.

    Calibration against sign flips is omitted, since it preserves the order of z.
    """
    z = fit_contrast(contrast, sample, settings).z
    is_testable = np.isfinite(z)
    if not (is_testable & is_inside).any():
        return []

    sample = sample.select_features(is_testable)
    search = BRAIN if is_inside.all() else "within"
    searches = {BRAIN: np.ones(is_testable.sum(), bool), search: is_inside[is_testable]}
    permutations = draw_permutations(contrast, sample, settings, seed)
    volumes = prepare_search_volumes(
        contrast.hypothesis, sample, locations[is_testable], z[is_testable], searches, settings, permutations,
        is_required=searches[search],
    )  # fmt: skip
    corrections = []
    for name, volume in volumes.items():
        features = np.flatnonzero(is_testable)[searches[name]]
        for region in volume.skewness_correction.regions if volume.skewness_correction else []:
            mask = np.zeros(len(z), bool)
            mask[features] = region.mask
            corrections.append(RegionalCorrection(mask[is_inside], region.quantiles))
    return corrections


def _drop_rows(sample: Sample, is_dropped_row: np.ndarray) -> Sample:
    """Copy the selected features of `sample`, with the rows of the mask `is_dropped_row` missing."""
    values = sample.values.take(sample.features, axis=1)
    values[is_dropped_row] = np.nan
    weights = sample.weights
    if weights is not None and weights.shape[1] > 1:
        weights = weights.take(sample.features, axis=1)
    return Sample(values, np.arange(len(sample.features)), weights)

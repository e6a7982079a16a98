"""The corrected z scores of each search volume, which do not depend on the other small volumes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mbfmri.group.contrasts import GroupContrast
from mbfmri.group.settings import BRAIN, GroupSettings
from mbfmri.rng import make_rng
from mbfmri.stats.calibration import calibrate_z
from mbfmri.stats.heteroscedasticity import RowVariances, estimate_pooled_variances, estimate_row_variances
from mbfmri.stats.linear import Hypothesis, Sample
from mbfmri.stats.permutation import Permutations, generate_permutations, prepare_null_maps
from mbfmri.stats.skewness import SkewnessCorrection, correct_skewness

_CALIBRATION_FLIP_COUNT = 1000
_MAX_ROBUST_CALIBRATION_FITS = 100_000


@dataclass(frozen=True, eq=False)
class SearchVolume:
    """The tested voxels of the whole brain or of a small volume.

    Attributes
    ----------
    sample
        Their data.
    z : array of shape (n_search_features,)
        With the corrections that apply in this volume.
    row_variances
        The weights of the null model; None if it is fitted by ordinary least squares.
    skewness_correction
        None unless this volume's errors are skewed.
    is_calibrated
        Whether calibration against sign flips changed z.
    """

    sample: Sample
    z: np.ndarray
    row_variances: RowVariances | None
    skewness_correction: SkewnessCorrection | None
    is_calibrated: bool = False

    def select_features(self, feature_mask: np.ndarray) -> Self:
        """Select the features where `feature_mask`, shape (n_search_features,), is true."""
        row_variances = self.row_variances
        if row_variances is not None:
            row_variances = replace(
                row_variances, partition_index=row_variances.partition_index[feature_mask]
            )
        sample = self.sample.select_features(feature_mask)
        return replace(self, sample=sample, z=self.z[feature_mask], row_variances=row_variances)


def draw_permutations(
    contrast: GroupContrast, sample: Sample, settings: GroupSettings, seed: int
) -> Permutations:
    """Draw the sign flips or shuffles of a contrast, which all of its search volumes share.

    Parameters
    ----------
    contrast, sample
        The model and its data.
    settings
        The analysis. Inference other than permutation needs sign flips only for calibration.
    seed
        The seed of the analysis.

    Returns
    -------
    Permutations
    """
    hypothesis = contrast.hypothesis
    count = settings.permutations
    if settings.inference != "permutation":
        count = _CALIBRATION_FLIP_COUNT
    blocks = None
    if contrast.blocks is not None:
        blocks = contrast.blocks[hypothesis.rows]
    return generate_permutations(
        hypothesis,
        count,
        make_rng(seed, "permutation"),
        allow_shuffles=not settings.allows_heteroscedasticity and sample.is_uniform(hypothesis.rows),
        blocks=blocks,
        whole_blocks=settings.exchange == "whole_blocks" or contrast.rows_per_participant > 1,
    )


def _needs_skew_correction(settings: GroupSettings, permutations: Permutations) -> bool:
    """Return whether the inference assumes symmetric errors, and the settings ask to correct that."""
    if settings.robust or not settings.skew_correction:
        return False
    if settings.inference == "permutation":
        return not permutations.is_shuffled
    return settings.variance == "unequal"


def prepare_search_volumes(
    hypothesis: Hypothesis,
    sample: Sample,
    locations: np.ndarray,
    z: np.ndarray,
    searches: Mapping[str, np.ndarray],
    settings: GroupSettings,
    permutations: Permutations,
    is_required: np.ndarray | None = None,
) -> dict[str, SearchVolume]:
    """Estimate the errors' variances and skewness in each search volume, and correct its z for skewness.

    Parameters
    ----------
    hypothesis, sample
        The model, and the features in which it is testable.
    locations : array of shape (n_features, n_axes)
        From `get_feature_locations`.
    z : array of shape (n_features,)
        The uncorrected z scores.
    searches : dict of bool arrays of shape (n_features,)
        The features of each search volume, starting with the whole brain.
    settings, permutations
        Those of the analysis.
    is_required : bool array of shape (n_features,), optional
        As for `correct_skewness`.

    Returns
    -------
    dict
        With the keys of `searches`.
    """
    pooled_variances = None
    # A bisquare fit of the null model has its own weights.
    if settings.allows_heteroscedasticity and hypothesis.nuisance.shape[1] and not settings.robust:
        pooled_variances = estimate_pooled_variances(hypothesis, sample)

    volumes: dict[str, SearchVolume] = {}
    for name, is_inside in searches.items():
        volume_sample = sample.select_features(is_inside)
        volume_locations = locations[is_inside]
        volume_z = z[is_inside]
        row_variances = None
        if pooled_variances is not None:
            row_variances = estimate_row_variances(
                hypothesis, volume_sample, volume_locations, pooled_variances
            )
        correction = None
        if _needs_skew_correction(settings, permutations):
            is_volume_required = None if is_required is None else is_required[is_inside]
            correction = correct_skewness(
                hypothesis, volume_sample, volume_locations, volume_z, row_variances, is_volume_required
            )
        if correction:
            volume_z = correction.z
        if name != BRAIN:
            # A small volume may have too few voxels to show a skewness that is evident around it.
            brain_z = volumes[BRAIN].z[is_inside]
            volume_z = np.where(np.abs(brain_z) < np.abs(volume_z), brain_z, volume_z)
        volumes[name] = SearchVolume(volume_sample, volume_z, row_variances, correction)
    return volumes


def calibrate_search_volume(
    volume: SearchVolume, hypothesis: Hypothesis, settings: GroupSettings, sign_flips: Permutations
) -> SearchVolume:
    """Calibrate a volume's z against sign flips, if the inference would otherwise take it as normal.

    The one-sample t test needs no calibration: unequal variances make it conservative.

    Parameters
    ----------
    volume
        From `prepare_search_volumes`.
    hypothesis, settings, sign_flips
        Those that `volume` was prepared with.

    Returns
    -------
    SearchVolume
    """
    if settings.inference == "permutation" or not settings.allows_heteroscedasticity:
        return volume
    has_only_intercept = hypothesis.design.shape[1] == 1 and np.ptp(hypothesis.design) < 1e-9
    if has_only_intercept and not hypothesis.groups.any() and not settings.robust:
        return volume
    if settings.robust:
        flip_count = math.ceil(_MAX_ROBUST_CALIBRATION_FITS / len(volume.z))
        sign_flips = replace(sign_flips, table=sign_flips.table[:flip_count])
    null_maps = prepare_null_maps(hypothesis, volume.sample, settings.robust, volume.row_variances)
    z = calibrate_z(volume.z, null_maps, sign_flips, hypothesis.is_signed)
    return replace(volume, z=z, is_calibrated=not np.array_equal(z, volume.z))

"""Correction of z for skewed errors, which sign flips and parametric tests assume to be symmetric.

Skewed errors give t a long tail on the opposite side. For each skewness that `skewness_detection` finds,
the model is fitted to simulated errors, with and without random sign flips, and each z in that region is
shrunk to the sign-flipped z of the same quantile.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Self

import numpy as np
lazy import joblib

from mbfmri.parallel import parallel_map
from mbfmri.rng import make_rng
from mbfmri.stats.heteroscedasticity import RowVariances
from mbfmri.stats.linear import (
    Hypothesis,
    Sample,
    compute_group_scales,
    compute_standardized_residuals,
    estimate_chunk,
    iterate_chunks,
)
from mbfmri.stats.partition import sample_evenly
from mbfmri.stats.skewness_detection import (
    compute_group_third_moments,
    compute_power_sums,
    find_skewed_regions,
)

_SIMULATED_FEATURE_COUNT = 4096  # in each batch
_SIMULATED_BATCH_COUNT = 32
# The simulation is a numerical integration, whose result depends only on the model.
_SIMULATION_SEED = 0
_SKEWNESS_GRID = np.array([0.02, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6])
_TAIL_AREAS = np.array([0.1, 0.01, 0.001, 0.0002])
_CONVERTED_TAIL_AREA = 0.13  # the statistics nearer to the centre need no conversion to z
_EXTRAPOLATED_Z = np.array([4.5, 6, 1000])
_MAX_TREND_Z = 6


@dataclass(frozen=True, eq=False)
class RegionalCorrection:
    """The correction for one skewness, and where it applies.

    Attributes
    ----------
    mask : bool array of shape (n_features,)
    quantiles : array of shape (n_tails, 2, n_areas)
        The simulated quantiles of null |z|, without and with random sign flips.
    """

    mask: np.ndarray
    quantiles: np.ndarray

    def select_features(self, features: np.ndarray) -> Self:
        """Select the features of an index array or a mask."""
        return replace(self, mask=self.mask[features])


def apply_corrections(z: np.ndarray, corrections: Iterable[RegionalCorrection]) -> np.ndarray:
    """Shrink `z`, shape (n_features,), by the strongest of the `corrections` that apply in each feature."""
    magnitude = np.abs(z)
    for correction in corrections:
        corrected_magnitude = _compute_corrected_magnitude(z[correction.mask], correction.quantiles)
        magnitude[correction.mask] = np.minimum(magnitude[correction.mask], corrected_magnitude)
    return np.copysign(magnitude, z)


@dataclass(frozen=True, eq=False)
class SkewnessCorrection:
    """The result of `correct_skewness`.

    Attributes
    ----------
    z : array of shape (n_features,)
        The corrected z scores.
    corrected_fraction : float
        The fraction of features with skewed errors.
    skewness : array of shape (n_groups,)
        The skewness of largest magnitude in each variance group.
    regions : list of RegionalCorrection
        The corrections that gave `z`.
    """

    z: np.ndarray
    corrected_fraction: float
    skewness: np.ndarray
    regions: list[RegionalCorrection]


def correct_skewness(
    hypothesis: Hypothesis,
    sample: Sample,
    coordinates: np.ndarray,
    z: np.ndarray,
    row_variances: RowVariances | None = None,
    is_required: np.ndarray | None = None,
) -> SkewnessCorrection | None:
    """Shrink z towards 0 where the errors of one search region are skewed.

    Parameters
    ----------
    hypothesis, sample
        The model, and the region's features, all of which are testable.
    coordinates : array of shape (n_features, 3)
        The locations of those features, in any unit of length.
    z : array of shape (n_features,)
    row_variances
        The variances of the simulated errors. By default each variance group has one.
    is_required : bool array of shape (n_features,), optional
        The features whose z the caller uses; by default all. Others may be left uncorrected.

    Returns
    -------
    SkewnessCorrection or None
        None if no part of the region is significantly skewed.
    """
    regions = find_skewed_regions(hypothesis, sample, coordinates)
    if regions is None:
        return None
    simulator = _ErrorSimulator.from_sample(hypothesis, sample, row_variances)
    # Rounding lets regions share a simulation.
    region_skewness = _estimate_error_skewness(simulator, regions.third_moments).round(1).T
    distinct_skewness = np.unique(region_skewness[region_skewness.any(axis=1)], axis=0)
    if not len(distinct_skewness):
        return None
    masks = {}
    is_corrected = np.zeros(len(z), bool)
    for skewness in distinct_skewness:
        mask = regions.get_mask((region_skewness == skewness).all(axis=1))
        is_corrected |= mask
        if is_required is None or is_required[mask].any():
            masks[tuple(skewness)] = mask
    all_quantiles = parallel_map(partial(_simulate_tail_quantiles, simulator), list(masks))
    corrections = list(map(RegionalCorrection, masks.values(), all_quantiles))
    return SkewnessCorrection(
        z=apply_corrections(z, corrections),
        corrected_fraction=float(is_corrected.mean()),
        skewness=select_strongest_skewness(distinct_skewness),
        regions=corrections,
    )


def select_strongest_skewness(skewness: np.ndarray) -> np.ndarray:
    """Return each group's value of largest magnitude in `skewness`, shape (n_measurements, n_groups)."""
    strongest_indices = np.abs(skewness).argmax(axis=0, keepdims=True)
    return np.take_along_axis(skewness, strongest_indices, axis=0)[0]


@dataclass(frozen=True)
class _ErrorSimulator:
    """Simulates gamma-distributed errors with the scales, weights and missing rows of a sample.

    `error_sds` has shape (n_rows, n_simulated_features), and is NaN where a row is missing. Simulators
    with the same `content_hash` are equal, so that contrasts with the same model share their simulations.
    """

    hypothesis: Hypothesis = field(compare=False)
    weights: np.ndarray | None = field(compare=False)
    error_sds: np.ndarray = field(compare=False)
    content_hash: str

    @classmethod
    def from_sample(cls, hypothesis: Hypothesis, sample: Sample, row_variances: RowVariances | None) -> Self:
        features = sample_evenly(sample.features, _SIMULATED_FEATURE_COUNT)
        weights = sample.weights
        if weights is not None:
            weight_columns = features if weights.shape[1] > 1 else np.zeros(1, int)
            weights = weights[np.ix_(hypothesis.rows, weight_columns)]
        values = sample.values[np.ix_(hypothesis.rows, features)]
        sample = Sample(values, np.arange(_SIMULATED_FEATURE_COUNT), weights)
        hypothesis = replace(hypothesis, rows=np.arange(len(hypothesis.rows)))

        if row_variances is None:
            scales = compute_group_scales(hypothesis, sample)
            relative_scales = np.median(scales / scales.sum(axis=1, keepdims=True), axis=0)
            row_scales = relative_scales[hypothesis.groups, None]
        else:
            partition_index = sample_evenly(row_variances.partition_index, _SIMULATED_FEATURE_COUNT)
            row_scales = np.sqrt(row_variances.variances[partition_index].T)
        precision = np.where(np.isnan(values), np.nan, 1 if weights is None else weights)
        error_sds = row_scales / np.sqrt(np.where(precision > 0, precision, np.nan))
        return cls(hypothesis, weights, error_sds, joblib.hash((hypothesis, weights, error_sds)))

    def make_sample(self, errors: np.ndarray | float) -> Sample:
        """Give `errors` of unit variance the scales, weights and missing rows of the sample."""
        return Sample(self.error_sds * errors, np.arange(_SIMULATED_FEATURE_COUNT), self.weights)

    def draw_errors(self, skewness: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one batch of errors with unit variance and each group's `skewness`, shaped as `error_sds`."""
        errors = np.empty(self.error_sds.shape)
        for row_errors, row_skewness in zip(errors, skewness[self.hypothesis.groups]):
            gamma_shape = 4 / max(abs(row_skewness), _SKEWNESS_GRID[0]) ** 2
            rng.standard_gamma(gamma_shape, out=row_errors)
            row_errors -= gamma_shape
            row_errors /= math.copysign(gamma_shape**0.5, row_skewness)
        return errors


@lru_cache(maxsize=4)
def _simulate_third_moments(simulator: _ErrorSimulator) -> np.ndarray:
    """Simulate the residuals' third moment for `_SKEWNESS_GRID`; shape (n_groups, n_grid_points)."""
    rng = make_rng(_SIMULATION_SEED, "skew")
    groups = simulator.hypothesis.groups
    moments = []
    for skewness in _SKEWNESS_GRID:
        sample = simulator.make_sample(simulator.draw_errors(np.full(groups.max() + 1, skewness), rng))
        residuals = compute_standardized_residuals(simulator.hypothesis, sample, simulator.hypothesis.rows)
        moments.append(compute_group_third_moments(compute_power_sums(residuals), groups))
    return np.maximum.accumulate(moments).T


def _estimate_error_skewness(simulator: _ErrorSimulator, third_moments: np.ndarray) -> np.ndarray:
    """Convert third moments of residuals (n_groups, n_regions) to the errors' skewness, which is larger."""
    magnitudes = []
    for observed, simulated in zip(third_moments, _simulate_third_moments(simulator)):
        magnitudes.append(np.interp(np.abs(observed), simulated, _SKEWNESS_GRID))
    return np.sign(third_moments) * magnitudes


@lru_cache(maxsize=64)
def _simulate_tail_quantiles(simulator: _ErrorSimulator, skewness: tuple[float, ...]) -> np.ndarray:
    """Simulate the quantiles of null |z| at `_TAIL_AREAS`, for each group's `skewness`.

    The result has shape (n_tails, 2, n_areas): the upper and, for t, the lower tail; without and with
    random sign flips.
    """
    rng = make_rng(_SIMULATION_SEED, "skew")
    hypothesis = simulator.hypothesis
    # All batches have the same weights and missing rows, so they share the model's algebra.
    sd_chunks = list(iterate_chunks(hypothesis, simulator.make_sample(1)))
    skewed_batches = []
    flipped_batches = []
    for _ in range(_SIMULATED_BATCH_COUNT):
        errors = simulator.draw_errors(np.array(skewness), rng)
        signs = 1 - 2 * rng.integers(2, size=errors.shape, dtype=np.int8)
        start = 0
        for sd_chunk in sd_chunks:
            stop = start + len(sd_chunk.values)
            values = sd_chunk.values * errors[:, start:stop].T
            skewed_batches.append(estimate_chunk(hypothesis, replace(sd_chunk, values=values)))
            values *= signs[:, start:stop].T
            flipped_batches.append(estimate_chunk(hypothesis, replace(sd_chunk, values=values)))
            start = stop

    tail_signs = [1, -1] if hypothesis.is_signed else [1]
    quantiles = np.empty((len(tail_signs), 2, len(_TAIL_AREAS)))
    for index, batches in enumerate((skewed_batches, flipped_batches)):
        _, stat, df = np.concatenate(batches, axis=1)
        is_valid = np.isfinite(stat)
        for tail_index, sign in enumerate(tail_signs):
            quantiles[tail_index, index] = _compute_z_quantiles(
                hypothesis, sign * stat[is_valid], df[is_valid]
            )
    return quantiles


def _compute_z_quantiles(hypothesis: Hypothesis, stat: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Compute the quantiles of z that cut off the upper `_TAIL_AREAS` of the statistics."""
    is_in_tail = stat >= np.quantile(stat, 1 - _CONVERTED_TAIL_AREA)
    tail_z = hypothesis.to_z(stat[is_in_tail], df[is_in_tail])
    return np.quantile(tail_z, 1 - _TAIL_AREAS / is_in_tail.mean())


def _compute_corrected_magnitude(z: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return the corrected |z|, given the result of `_simulate_tail_quantiles`."""
    upper_tail = _map_upper_quantiles(z, *quantiles[0])
    lower_tail = -z
    if len(quantiles) == 2:
        lower_tail = _map_upper_quantiles(-z, *quantiles[1])
    return np.where(z > 0, upper_tail, lower_tail)


def _map_upper_quantiles(
    z: np.ndarray, skewed_quantiles: np.ndarray, flipped_quantiles: np.ndarray
) -> np.ndarray:
    """Map positive `z` from the skewed to the flipped quantiles, wherever that shrinks it."""
    inflation = (skewed_quantiles / flipped_quantiles).clip(1)

    # In large samples the inflation is still growing at the last quantile, so its trend is extrapolated.
    last_quantile = flipped_quantiles[-1]
    growth = max(0, (inflation[-1] - inflation[1]) / (last_quantile - flipped_quantiles[1]))
    far_z = _EXTRAPOLATED_Z[last_quantile < _EXTRAPOLATED_Z]
    far_inflation = inflation[-1] + growth * (far_z.clip(max=_MAX_TREND_Z) - last_quantile).clip(0)

    corrected_knots = np.r_[0, flipped_quantiles, far_z]
    uncorrected_knots = corrected_knots * np.r_[1, inflation, far_inflation]
    return np.interp(z, uncorrected_knots, corrected_knots)

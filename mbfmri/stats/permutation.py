"""The sign flips or shuffles that a design allows (Winkler et al. 2014), and the z maps that they give.

The null model's residuals are permuted (Freedman and Lane 1983). Flipping signs, or shuffling within
variance groups, leaves each group's sum of squared residuals unchanged. All else depends on the data
through a few projections, which are one matrix product for a block of features: the effect is linear in
them, and each group's residual variance is quadratic in them. Missing rows and weights change only the
coefficients of those forms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations, pairwise

import numpy as np

from mbfmri.stats import _permutation_kernels
from mbfmri.stats.clusters import ExcursionSets
from mbfmri.stats.distributions import f_to_z, t_to_z
from mbfmri.stats.heteroscedasticity import RowVariances, compute_weighted_residuals
from mbfmri.stats.linear import (
    Chunk,
    Hypothesis,
    Sample,
    compute_orthonormal_basis,
    is_in_span,
    iterate_chunks,
)
from mbfmri.stats.robust import compute_robust_null_residuals, estimate_robust_contrast

_PROJECTIONS_PER_BLOCK = 2**17  # so that they stay in the CPU cache
_LANE_MULTIPLE = 8  # screen_t reads its flags in 64-bit words


@dataclass(frozen=True, eq=False)
class Permutations:
    """Shuffles or sign flips of a design's rows, without the identity.

    Attributes
    ----------
    table : int array of shape (n_permutations, n_rows)
        Row indices if `is_shuffled`, and otherwise signs.
    is_shuffled : bool
    is_exhaustive : bool
        Whether these are all the distinct permutations. Of exhaustive sign flips only half are listed,
        because the others are their negations.
    """

    table: np.ndarray
    is_shuffled: bool
    is_exhaustive: bool

    def permute_rows(self, matrix: np.ndarray, selection: slice | np.ndarray) -> np.ndarray:
        """Apply some of the permutations to a matrix.

        Parameters
        ----------
        matrix : array of shape (n_rows, n_columns)
        selection
            Indexes the rows of `table`.

        Returns
        -------
        array of shape (n_selected, n_rows, n_columns)
        """
        selected = self.table[selection]
        if self.is_shuffled:
            return matrix[selected]
        return matrix * selected[:, :, None]


# Takes permutations, a slice of them, region masks (n_features, n_regions) and a threshold on |z|.
type NullMaps = Callable[[Permutations, slice, np.ndarray, float], ExcursionSets]


def generate_permutations(
    hypothesis: Hypothesis,
    count: int,
    rng: np.random.Generator,
    *,
    allow_shuffles: bool = True,
    blocks: np.ndarray | None = None,
    whole_blocks: bool = False,
) -> Permutations:
    """Draw the permutations of a test, or enumerate them if there are at most `count`.

    Rows are shuffled, within variance groups and blocks, if that can remove the effect. Otherwise signs
    are flipped: those of whole blocks, unless the null model gives each block its own mean.

    Parameters
    ----------
    hypothesis
        The model.
    count
        The size of the null distribution, which includes the observed data.
    rng
        The source of random permutations.
    allow_shuffles
        Whether the rows of a variance group are exchangeable: all present in every feature, with equal
        weights and one variance.
    blocks : array of shape (n_rows,), optional
        Labels of exchangeability blocks.
    whole_blocks
        Always flip the signs of whole blocks.

    Returns
    -------
    Permutations
    """
    row_count = len(hypothesis.design)
    block_indices = np.zeros(row_count, int)
    if blocks is not None:
        block_indices = np.unique_inverse(blocks).inverse_indices
    # A stratum is the rows of one variance group in one block.
    strata = np.unique_inverse(block_indices * row_count + hypothesis.groups).inverse_indices
    if allow_shuffles and not whole_blocks and _is_testable_by_shuffles(hypothesis, strata):
        return _generate_shuffles(hypothesis.design, strata, count, rng)

    if blocks is not None:
        has_block_means = is_in_span(hypothesis.nuisance, _make_indicators(block_indices))
        if whole_blocks or not has_block_means:
            return _generate_sign_flips(block_indices, count, rng)
    return _generate_sign_flips(np.arange(row_count), count, rng)


def _make_indicators(labels: np.ndarray) -> np.ndarray:
    return np.eye(labels.max() + 1)[labels]


def _is_testable_by_shuffles(hypothesis: Hypothesis, strata: np.ndarray) -> bool:
    """Return whether the tested effect varies within strata, and the null model has each group's mean."""
    tested_basis = compute_orthonormal_basis(hypothesis.design @ hypothesis.contrast.T)
    strata_basis = compute_orthonormal_basis(_make_indicators(strata))
    max_canonical_correlation = np.linalg.norm(strata_basis.T @ tested_basis, 2)
    return bool(max_canonical_correlation < 1 - 1e-8) and is_in_span(
        hypothesis.nuisance, hypothesis.membership
    )


def _generate_sign_flips(units: np.ndarray, count: int, rng: np.random.Generator) -> Permutations:
    """Generate sign flips in which the rows with the same value of `units` (n_rows,) flip together."""
    unit_count = int(units.max()) + 1
    is_exhaustive = 2**unit_count <= count
    if is_exhaustive:
        codes = np.arange(1, 2 ** (unit_count - 1))
        bits = (codes[:, None] >> np.arange(unit_count) & 1).astype(np.int8)
    else:
        bits = rng.integers(2, size=(count - 1, unit_count), dtype=np.int8)
    return Permutations(1 - 2 * bits[:, units], is_shuffled=False, is_exhaustive=is_exhaustive)


def _generate_shuffles(
    design: np.ndarray, strata: np.ndarray, count: int, rng: np.random.Generator
) -> Permutations:
    # Swapping two rows of one class, with the same stratum and predictors, changes nothing.
    predictors = design.round(9) + 0.0  # the addition turns -0.0 into 0.0
    classes = np.unique(np.c_[strata, predictors], axis=0, return_inverse=True)[1].ravel()
    distinct_count = _count_orderings(strata) // _count_orderings(classes)
    if distinct_count <= count:
        return Permutations(_enumerate_shuffles(strata, classes), is_shuffled=True, is_exhaustive=True)

    table = np.empty((count - 1, len(strata)), np.int16)
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum).astype(np.int16)
        table[:, rows] = rng.permuted(np.tile(rows, (count - 1, 1)), axis=1)
    return Permutations(table, is_shuffled=True, is_exhaustive=False)


def _count_orderings(labels: np.ndarray) -> int:
    """Count the permutations that move rows only among those with the same label."""
    return math.prod(math.factorial(size) for size in np.bincount(labels))


def _enumerate_shuffles(strata: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Assign each class in turn to every combination of the free positions of its stratum."""
    table = np.full((1, len(strata)), -1, np.int16)
    for class_index in np.unique(classes):
        rows = np.flatnonzero(classes == class_index)
        is_free = (table < 0) & (strata == strata[rows[0]])
        free_positions = np.nonzero(is_free)[1].reshape(len(table), -1)
        choices = list(combinations(range(free_positions.shape[1]), len(rows)))
        table = table.repeat(len(choices), axis=0)
        np.put_along_axis(table, free_positions[:, choices].reshape(len(table), -1), rows, axis=1)
    is_identity = (classes[table] == classes).all(axis=1)
    return table[~is_identity]


def prepare_null_maps(
    hypothesis: Hypothesis, sample: Sample, robust: bool, row_variances: RowVariances | None
) -> NullMaps:
    """Fit the null model, and return a function that computes z maps from its permuted residuals.

    Parameters
    ----------
    hypothesis, sample
        The model, and features in which it is testable.
    robust
        Refit each permutation by bisquare regression, in place of least squares.
    row_variances
        For sign flips with least squares: weight the null model's fit by their inverse.

    Returns
    -------
    NullMaps
    """
    if robust:
        return partial(
            _compute_robust_statistics, hypothesis, compute_robust_null_residuals(hypothesis, sample)
        )
    return partial(compute_permuted_statistics, _fit_null_model(hypothesis, sample, row_variances))


def _compute_robust_statistics(
    hypothesis: Hypothesis,
    residuals: Sample,
    permutations: Permutations,
    batch: slice,
    region_masks: np.ndarray,
    threshold: float,
) -> ExcursionSets:
    z_maps = []
    for design in permutations.permute_rows(hypothesis.design, batch):
        z_maps.append(estimate_robust_contrast(replace(hypothesis, design=design), residuals).z)
    return ExcursionSets.from_maps(np.nan_to_num(z_maps), region_masks, threshold)


@dataclass(frozen=True, eq=False)
class NullModel:
    """The fitted null model, in the form that gives the statistic under any permutation.

    The statistic does not depend on a feature's scale, so each feature's residuals have unit norm.

    Attributes
    ----------
    hypothesis : Hypothesis
    bases : list of arrays of shape (n_rows, k)
        For each variance group, an orthonormal basis of its rows of the design. Together they have
        n_projections columns.
    residuals : list of float32 arrays of shape (n_features, n_group_rows)
        For each variance group, the weighted residuals.
    mean_squares : float32 array of shape (n_features, n_groups)
        Their sums of squares, divided by `df`.
    pattern_indices : int array of shape (n_features,)
        As in `Chunk`.
    linear : float32 array of shape (n_patterns, rank, n_projections)
        Maps the projections to the effect.
    quadratic : float32 array of shape (n_patterns, n_groups, n_projections, n_projections)
        Lower triangles of the quadratic forms that the full model subtracts from `mean_squares`.
    unit_covariances, df : float32 arrays
        As in `Chunk`.
    """

    hypothesis: Hypothesis
    bases: list[np.ndarray]
    residuals: list[np.ndarray]
    mean_squares: np.ndarray
    pattern_indices: np.ndarray
    linear: np.ndarray
    quadratic: np.ndarray
    unit_covariances: np.ndarray
    df: np.ndarray


def _fit_null_model(hypothesis: Hypothesis, sample: Sample, row_variances: RowVariances | None) -> NullModel:
    membership = hypothesis.membership
    nuisance = hypothesis.nuisance
    nuisance_in_design = hypothesis.design.T @ nuisance
    bases = [_compute_group_basis(hypothesis.design, indicator) for indicator in membership.T]
    group_sizes = np.bincount(hypothesis.groups)
    group_residuals = [np.empty((len(sample.features), size), np.float32) for size in group_sizes]

    chunk_arrays = []
    start = 0
    pattern_count = 0
    for chunk in iterate_chunks(hypothesis, sample):
        stop = start + len(chunk.values)
        if row_variances is None:
            gram = nuisance_in_design.T @ chunk.grams.sum(axis=1) @ nuisance_in_design
            _, residuals = chunk.fit_basis(nuisance, np.linalg.inv(gram))
        else:
            partition_index = row_variances.partition_index[start:stop]
            residuals = compute_weighted_residuals(nuisance, chunk, row_variances.variances, partition_index)
        group_squares = (chunk.weights * residuals**2) @ membership
        total_squares = group_squares.sum(axis=1, keepdims=True)
        normalized = chunk.weights * residuals / np.sqrt(total_squares)
        for group, destination in enumerate(group_residuals):
            destination[start:stop] = normalized[:, hypothesis.groups == group]

        mean_squares = (group_squares / total_squares / chunk.df[chunk.pattern_indices]).astype(np.float32)
        coefficients = _compute_form_coefficients(hypothesis, bases, chunk)
        chunk_arrays.append((mean_squares, chunk.pattern_indices + pattern_count, *coefficients))
        start = stop
        pattern_count += len(chunk.df)

    arrays = [np.ascontiguousarray(np.concatenate(pieces)) for pieces in zip(*chunk_arrays)]
    return NullModel(hypothesis, bases, group_residuals, *arrays)


def _compute_group_basis(design: np.ndarray, indicator: np.ndarray) -> np.ndarray:
    left_vectors, singular_values, _ = np.linalg.svd(design * indicator[:, None], full_matrices=False)
    return left_vectors[:, singular_values > 1e-9]


def _compute_form_coefficients(
    hypothesis: Hypothesis, bases: list[np.ndarray], chunk: Chunk
) -> list[np.ndarray]:
    """Return `linear`, `quadratic`, `unit_covariances` and `df` of a `NullModel`, for a chunk's patterns."""
    bases_in_design = hypothesis.design.T @ np.hstack(bases)
    is_group_projection = np.repeat(np.eye(len(bases)), [basis.shape[1] for basis in bases], axis=1)
    to_coefficients = (chunk.inverse_gram @ bases_in_design)[:, None]
    contrast_norm = np.linalg.norm(hypothesis.contrast)
    linear = (hypothesis.contrast / contrast_norm) @ to_coefficients[:, 0]

    cross_term = to_coefficients.mT @ (bases_in_design * is_group_projection[:, None])
    fitted_term = to_coefficients.mT @ chunk.grams @ to_coefficients
    symmetric_form = (cross_term + cross_term.mT - fitted_term) / chunk.df[:, :, None, None]
    quadratic = np.tril(symmetric_form) + np.tril(symmetric_form, -1)

    arrays = (linear, quadratic, chunk.unit_covariances / contrast_norm**2, chunk.df)
    # The kernels skip coefficients that are exactly 0.
    return [np.where(np.abs(array) < 1e-11, 0, array).astype(np.float32) for array in arrays]


def compute_permuted_statistics(
    null_model: NullModel,
    permutations: Permutations,
    batch: slice,
    region_masks: np.ndarray,
    threshold: float,
) -> ExcursionSets:
    """Compute the z maps of `linear.estimate_contrast` under a batch of permutations, in single precision.

    Parameters
    ----------
    null_model
        The residuals to permute.
    permutations, batch
        The permutations, and the slice of them to compute.
    region_masks : bool array of shape (n_features, n_regions)
        The first region holds every feature.
    threshold
        Features with a smaller |z| count only towards the regions' peaks.

    Returns
    -------
    ExcursionSets
    """
    hypothesis = null_model.hypothesis
    rank = len(hypothesis.contrast)
    feature_count, region_count = region_masks.shape
    permutation_indices = np.arange(len(permutations.table))[batch]
    lane_count = math.ceil(len(permutation_indices) / _LANE_MULTIPLE) * _LANE_MULTIPLE
    operators = _make_projection_operators(
        null_model, permutations, np.resize(permutation_indices, lane_count)
    )
    column_edges = np.cumsum([0, *(operator.shape[1] for operator in operators)])
    block_size = max(16, _PROJECTIONS_PER_BLOCK // column_edges[-1])

    projection_buffer = np.empty((block_size, column_edges[-1]), np.float32)
    candidates = np.empty((block_size * lane_count, 4), np.float32)
    screening_thresholds = np.zeros((region_count, lane_count), np.float32)
    capacity = feature_count if threshold <= 0 else 4 * block_size
    excursions = ExcursionSets.allocate(lane_count, region_count, capacity)
    z_table = _make_z_table(rank, hypothesis.is_signed)
    min_root = _find_min_root(z_table, threshold, len(hypothesis.rows))
    screen = _permutation_kernels.screen_t if rank == 1 else _permutation_kernels.screen_f
    work_arrays = _permutation_kernels.allocate_t_work_arrays(lane_count) if rank == 1 else ()
    for start, stop in _list_blocks(feature_count, block_size):
        projections = projection_buffer[: stop - start]
        for residuals, operator, (left, right) in zip(
            null_model.residuals, operators, pairwise(column_edges)
        ):
            np.matmul(residuals[start:stop], operator, out=projections[:, left:right])
        candidate_count = screen(
            projections.reshape(stop - start, -1, lane_count), start, null_model.mean_squares,
            null_model.pattern_indices, null_model.linear, null_model.quadratic, null_model.unit_covariances,
            null_model.df, region_masks, screening_thresholds, candidates, *work_arrays,
        )  # fmt: skip
        excursions = excursions.reserve_capacity(stop - start)
        _permutation_kernels.record_candidates(
            candidates[:candidate_count], start, hypothesis.is_signed, z_table, region_masks,
            float(threshold), min_root, screening_thresholds, excursions.peaks, excursions.counts,
            excursions.features, excursions.z,
        )  # fmt: skip
    return excursions.truncate_maps(len(permutation_indices))


def _make_projection_operators(
    null_model: NullModel, permutations: Permutations, lanes: np.ndarray
) -> list[np.ndarray]:
    """Return each group's permuted bases, as a float32 array of shape (n_group_rows, k * n_lanes)."""
    operators = []
    for group, basis in enumerate(null_model.bases):
        permuted = permutations.permute_rows(basis, lanes)[:, null_model.hypothesis.groups == group]
        operator = np.ascontiguousarray(permuted.transpose(1, 2, 0), np.float32)
        operators.append(operator.reshape(len(operator), -1))
    return operators


def _list_blocks(feature_count: int, block_size: int) -> list[tuple[int, int]]:
    """Return the start and stop of each block of features.

    The first blocks are short, because every feature is a candidate until the screening thresholds rise.
    """
    starts = {0, 4, 16, *range(min(64, block_size), feature_count, block_size)}
    edges = sorted(start for start in starts if start < feature_count)
    return list(pairwise([*edges, feature_count]))


def _find_min_root(z_table: np.ndarray, threshold: float, max_df: int) -> float:
    """Find a root of the Wald statistic below which `z_table` stays under `threshold`, up to `max_df`."""
    row_count, column_count = z_table.shape
    first_row = int((row_count - 2) / math.sqrt(max_df))
    max_z = z_table[first_row:].max(axis=0)
    last_column = np.clip(np.searchsorted(max_z, threshold) - 1, 0, column_count - 3)
    compressed_root = last_column / (column_count - 2)
    return float(4 * compressed_root / (1 - compressed_root))


@cache
def _make_z_table(rank: int, is_signed: bool) -> np.ndarray:
    """Tabulate z against 1 / sqrt(df) and s / (s + 4), where s is the root of the Wald statistic."""
    df = np.linspace(0, 1, 193).clip(0.004)[:, None] ** -2
    compressed_root = np.linspace(0, 1, 513).clip(0, 1 - 1e-4)
    root = 4 * compressed_root / (1 - compressed_root)
    z = t_to_z(root, df) if is_signed else f_to_z(root**2 / rank, rank, df)
    return np.pad(z.clip(0), (0, 1), "edge").astype(np.float32)

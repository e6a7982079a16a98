"""The group-level linear model, with a variance for each group and missing rows in any feature.

Coefficients are least-squares estimates. Their covariance is a sum over variance groups, each term scaled
by that group's residual variance, with the degrees of freedom of Johansen (1980). That is Student's t and
Fisher's F for one group, and Welch's t and F (Winkler's v and G) where each group has its own coefficients.

In shapes, `n_rows` counts the model's rows (usually participants), `n_columns` the design's columns,
`rank` the contrast's rows and `n_groups` the variance groups.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy import pandas as pd

from mbfmri.errors import InputError, format_list
from mbfmri.stats.distributions import f_to_z, t_to_z

_VALUES_PER_CHUNK = 200_000  # so that a chunk stays in the CPU cache
_MIN_FEATURES_PER_CHUNK = 64


@dataclass(frozen=True, eq=False)
class Sample:
    """A selection of features from a stack of maps.

    Attributes
    ----------
    values : array of shape (n_maps, n_all_features)
        NaN is missing.
    features : int array of shape (n_features,)
        The selected columns of `values`. Selecting by index avoids copying a large array.
    weights : array of shape (n_maps, 1) or (n_maps, n_all_features), optional
        Relative precisions.
    """

    values: np.ndarray
    features: np.ndarray
    weights: np.ndarray | None = None

    def select_features(self, selection: np.ndarray) -> Self:
        """Return the sample of ``features[selection]``, for indices or a bool mask."""
        return replace(self, features=self.features[selection])

    def is_uniform(self, rows: np.ndarray) -> bool:
        """Return whether the maps with the indices `rows` are unweighted and present in every feature."""
        if self.weights is not None:
            return False
        return not any(np.isnan(self.values[row, self.features]).any() for row in rows)


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A contrast in a linear model, as `make_hypothesis` returns it.

    Attributes
    ----------
    design : array of shape (n_rows, n_columns)
        With orthonormal columns.
    contrast : array of shape (rank, n_columns)
        Of full rank.
    groups : int array of shape (n_rows,)
        The variance group of each row, numbered from 0.
    rows : int array of shape (n_rows,)
        The maps of the sample that the model describes.
    is_signed : bool
        True for a t test, False for an F test.
    """

    design: np.ndarray
    contrast: np.ndarray
    groups: np.ndarray
    rows: np.ndarray
    is_signed: bool

    @property
    def membership(self) -> np.ndarray:
        """Indicators of the variance groups, shape (n_rows, n_groups)."""
        return np.eye(self.groups.max() + 1)[self.groups]

    @property
    def nuisance(self) -> np.ndarray:
        """An orthonormal basis of the null model, shape (n_rows, n_columns - rank)."""
        right_vectors = np.linalg.svd(self.contrast).Vh
        null_space = right_vectors[len(self.contrast) :]
        return self.design @ null_space.T

    def to_z(self, stat: np.ndarray, df: np.ndarray | float) -> np.ndarray:
        """Convert this test's t or F values, with `df` error degrees of freedom, to z scores."""
        if self.is_signed:
            return t_to_z(stat, df)
        return f_to_z(stat, len(self.contrast), df)


def compute_orthonormal_basis(matrix: np.ndarray) -> np.ndarray:
    """Compute an orthonormal basis of a column space. Its dimension does not depend on the columns' units.

    Parameters
    ----------
    matrix : array of shape (n_rows, n_columns)

    Returns
    -------
    array of shape (n_rows, matrix_rank)
    """
    norms = np.linalg.norm(matrix, axis=0)
    is_nonzero = norms > 0
    normalized = matrix[:, is_nonzero] / norms[is_nonzero]
    left_vectors, singular_values, _ = np.linalg.svd(normalized, full_matrices=False)
    return left_vectors[:, singular_values > 1e-9]


def is_in_span(basis: np.ndarray, columns: np.ndarray) -> bool:
    """Return whether all `columns` (n_rows, n) lie in the span of an orthonormal `basis` (n_rows, k)."""
    residuals = columns - basis @ (basis.T @ columns)
    return bool(np.abs(residuals).max() <= 1e-8 * np.abs(columns).max())


def check_full_rank(matrix: pd.DataFrame, formula: str) -> None:
    """Check that a design matrix has full rank, and leaves at least 2 error degrees of freedom.

    Parameters
    ----------
    matrix
        One row for each participant, and one named column for each predictor.
    formula
        The formula that gave `matrix`, for the error message.

    Raises
    ------
    InputError
    """
    values = matrix.to_numpy(float)
    row_count, column_count = values.shape
    if row_count < column_count + 2:
        raise InputError(
            f'too few participants: {row_count}, for the {column_count} columns of the formula "{formula}"; '
            f"expected at least {column_count + 2}. Use fewer terms."
        )

    normalized = values / np.linalg.norm(values, axis=0).clip(1e-300)
    _, singular_values, right_vectors = np.linalg.svd(normalized, full_matrices=False)
    null_space = right_vectors[singular_values < 1e-8]
    is_collinear = (np.abs(null_space) > 1e-6).any(axis=0)
    if is_collinear.any():
        names = format_list(np.array(matrix.columns)[is_collinear])
        raise InputError(
            f'the formula "{formula}" is rank-deficient: the columns {names} are constant or collinear in '
            "these participants, so their effects are not estimable. Remove one of the terms."
        )


def compute_row_weights(design: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Compute the weight of each row in the least-squares estimate of a contrast.

    Parameters
    ----------
    design : array of shape (n_rows, n_columns)
        Of full rank.
    contrast : array of shape ([rank,] n_columns)

    Returns
    -------
    array of shape ([rank,] n_rows)
    """
    norms = np.linalg.norm(design, axis=0)
    return (contrast / norms) @ np.linalg.pinv(design / norms)


def make_hypothesis(design: np.ndarray, weights: np.ndarray, groups: np.ndarray | None = None) -> Hypothesis:
    """Make the test of a contrast, restricted to the rows that affect it.

    Rows that share neither a coefficient nor a variance with the tested rows are dropped. In a two-group
    model with unequal variances, the test of one group's mean is thus that group's one-sample test.

    Parameters
    ----------
    design : array of shape (n_maps, n_columns)
    weights : array of shape (n_maps,) for a t test, or (rank, n_maps) for an F test
        The contrast, as `compute_row_weights` returns it.
    groups : array of shape (n_maps,), optional
        Labels of the variance groups. By default all rows have one variance.

    Returns
    -------
    Hypothesis
    """
    if groups is None:
        groups = np.zeros(len(design), int)
    is_signed = weights.ndim == 1
    tested_weights = weights[None] if is_signed else compute_orthonormal_basis(weights.T).T
    basis = compute_orthonormal_basis(design)
    is_used = _find_linked_rows(basis, groups, tested_weights)

    # The dropped rows form a separate block of the model, so each singular value is 0 or 1.
    left_vectors, singular_values, _ = np.linalg.svd(basis[is_used], full_matrices=False)
    used_basis = left_vectors[:, singular_values > 0.5]
    return Hypothesis(
        design=used_basis,
        contrast=tested_weights[:, is_used] @ used_basis,
        groups=np.unique_inverse(groups[is_used]).inverse_indices,
        rows=np.flatnonzero(is_used),
        is_signed=is_signed,
    )


def _find_linked_rows(basis: np.ndarray, groups: np.ndarray, tested_weights: np.ndarray) -> np.ndarray:
    """Find the rows that a chain of shared coefficients or variances links to the tested rows."""
    group_indices = np.unique_inverse(groups).inverse_indices
    shares_coefficient = np.abs(basis @ basis.T) > 1e-10
    shares_variance = group_indices[:, None] == group_indices
    are_linked = shares_coefficient | shares_variance
    magnitudes = np.abs(tested_weights)
    is_used = magnitudes.max(axis=0) > 1e-10 * magnitudes.max()
    while True:
        is_reached = are_linked[is_used].any(axis=0)
        if is_reached.sum() == is_used.sum():
            return is_used
        is_used = is_reached


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive features of a sample, with the model's algebra for each pattern of weights among them.

    Features with the same weights and missing rows have one pattern, so complete data have only one.

    Attributes
    ----------
    values, weights : arrays of shape (n_features, n_rows)
        0 where a row is missing. They are column-major, like the maps, so that inner loops run over features.
    pattern_indices : int array of shape (n_features,)
    grams : array of shape (n_patterns, n_groups, n_columns, n_columns)
        Each variance group's term of X'WX.
    inverse_gram : array of shape (n_patterns, n_columns, n_columns)
        The inverse of X'WX.
    df : array of shape (n_patterns, n_groups)
        Error degrees of freedom; 0 where the model cannot be fitted.
    unit_covariances : array of shape (n_patterns, n_groups, rank, rank)
        Each group's term of the contrast's covariance, for an error variance of 1.
    """

    values: np.ndarray
    weights: np.ndarray
    pattern_indices: np.ndarray
    grams: np.ndarray
    inverse_gram: np.ndarray
    df: np.ndarray
    unit_covariances: np.ndarray

    def fit_basis(self, basis: np.ndarray, inverse_gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit a model by weighted least squares.

        Parameters
        ----------
        basis : array of shape (n_rows, k)
        inverse_gram : array of shape (n_patterns, k, k)
            The inverse of the weighted Gram matrix of `basis`.

        Returns
        -------
        coefficients : array of shape (n_features, k)
        residuals : array of shape (n_features, n_rows)
        """
        projections = basis.T @ (self.weights * self.values).T
        coefficients = np.einsum("klb,lb->kb", self.expand_patterns(inverse_gram), projections)
        fitted = (basis @ coefficients).T
        return coefficients.T, np.subtract(self.values, fitted, out=fitted)

    def expand_patterns(self, pattern_values: np.ndarray) -> np.ndarray:
        """Give each feature the values of its pattern: (n_patterns, ...) to (..., n_features)."""
        return np.moveaxis(pattern_values, 0, -1).take(self.pattern_indices, axis=-1)

    def sum_squares(self, values: np.ndarray, membership: np.ndarray) -> np.ndarray:
        """Sum the weighted squares of `values` (n_features, n_rows) to shape (n_groups, n_features)."""
        squares = values * values
        squares *= self.weights
        return membership.T @ squares.T


def iterate_chunks(hypothesis: Hypothesis, sample: Sample) -> Iterator[Chunk]:
    """Split a sample into chunks that fit in the CPU cache.

    Parameters
    ----------
    hypothesis, sample
        The model and the data.

    Yields
    ------
    Chunk
        In the order of the sample's features.
    """
    design = hypothesis.design
    membership = hypothesis.membership
    row_count, column_count = design.shape
    outer_products = np.einsum("ig,ik,il->igkl", membership, design, design).reshape(row_count, -1)
    chunk_size = max(_MIN_FEATURES_PER_CHUNK, _VALUES_PER_CHUNK // max(outer_products.shape))
    for start in range(0, len(sample.features), chunk_size):
        features = sample.features[start : start + chunk_size]
        values = sample.values.take(features, axis=1)[hypothesis.rows].astype(float).T
        is_present = ~np.isnan(values)
        np.copyto(values, 0, where=~is_present)
        patterns, pattern_indices = _find_weight_patterns(sample, hypothesis.rows, features, is_present)

        grams = (patterns @ outer_products).reshape(len(patterns), -1, column_count, column_count)
        total_gram = grams.sum(axis=1)
        has_full_rank = np.linalg.eigvalsh(total_gram)[:, 0] > 1e-10
        inverse_gram = np.linalg.inv(np.where(has_full_rank[:, None, None], total_gram, np.eye(column_count)))
        group_sizes = (patterns > 0) @ membership
        group_leverages = np.einsum("jkl,jgkl->jg", inverse_gram, grams)
        df = np.where(has_full_rank[:, None], group_sizes - group_leverages, 0)
        contrast_operator = (hypothesis.contrast @ inverse_gram)[:, None]
        yield Chunk(
            values=values,
            weights=patterns.T.take(pattern_indices, axis=1).T,
            pattern_indices=pattern_indices,
            grams=grams,
            inverse_gram=inverse_gram,
            df=df.round(9),
            unit_covariances=contrast_operator @ grams @ contrast_operator.mT,
        )


def _find_weight_patterns(
    sample: Sample, rows: np.ndarray, features: np.ndarray, is_present: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct weights (n_patterns, n_rows), with a maximum of 1, and each feature's index."""
    if sample.weights is not None and sample.weights.shape[1] > 1:
        patterns = np.where(is_present, sample.weights.take(features, axis=1)[rows].T, 0.0)
        pattern_indices = np.arange(len(features))
    else:
        # Adjacent features mostly share a pattern, and comparing packed bytes is faster than axis=0.
        starts_run = np.r_[True, (is_present[1:] != is_present[:-1]).any(axis=1)]
        run_patterns = np.ascontiguousarray(is_present[starts_run])
        packed = np.packbits(run_patterns, axis=1)
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, first_runs, run_indices = np.unique(keys, return_index=True, return_inverse=True)
        pattern_indices = run_indices[starts_run.cumsum() - 1]
        shared_weights = 1.0 if sample.weights is None else sample.weights[rows, 0]
        patterns = run_patterns[first_runs] * shared_weights
    return patterns / patterns.max(axis=1, keepdims=True).clip(1e-300), pattern_indices


@dataclass(frozen=True, eq=False)
class Estimates:
    """The test of a contrast in each feature.

    All arrays have shape (n_features,), and are NaN where the model cannot be fitted or leaves a variance
    group with no residual variance.

    Attributes
    ----------
    effect
        The contrast's value, in the data's units. NaN for an F test.
    stat
        t or F.
    df
        The error degrees of freedom.
    z
        The z score with the tail probability of `stat`.
    """

    effect: np.ndarray
    stat: np.ndarray
    df: np.ndarray
    z: np.ndarray


def estimate_contrast(hypothesis: Hypothesis, sample: Sample) -> Estimates:
    """Fit the model and test the contrast in every feature.

    Parameters
    ----------
    hypothesis, sample
        The model and the data.

    Returns
    -------
    Estimates
    """
    effect, stat, df = estimate_statistic(hypothesis, sample)
    return Estimates(effect, stat, df, hypothesis.to_z(stat, df))


def estimate_statistic(hypothesis: Hypothesis, sample: Sample) -> np.ndarray:
    """Return the `effect`, `stat` and `df` of `estimate_contrast`, stacked to shape (3, n_features)."""
    results = [estimate_chunk(hypothesis, chunk) for chunk in iterate_chunks(hypothesis, sample)]
    return np.concatenate(results, axis=1)


def estimate_chunk(hypothesis: Hypothesis, chunk: Chunk) -> np.ndarray:
    """Apply `estimate_statistic` to one chunk."""
    rank = len(hypothesis.contrast)
    membership = hypothesis.membership
    coefficients, residuals = chunk.fit_basis(hypothesis.design, chunk.inverse_gram)
    residual_squares = chunk.sum_squares(residuals, membership)
    total_squares = chunk.sum_squares(chunk.values, membership)
    group_df = chunk.expand_patterns(chunk.df)
    has_variance = residual_squares > 1e-13 * total_squares
    is_valid = ((group_df >= 1) & has_variance).all(axis=0) & (group_df.sum(axis=0) >= 2)

    group_df = group_df.compress(is_valid, axis=-1)
    group_variances = residual_squares.compress(is_valid, axis=-1) / group_df
    effect = (hypothesis.contrast @ coefficients.T).compress(is_valid, axis=-1)
    unit_covariances = chunk.expand_patterns(chunk.unit_covariances).compress(is_valid, axis=-1)
    group_covariances = unit_covariances * group_variances[:, None, None]
    covariance = group_covariances.sum(axis=0)
    precision = np.linalg.inv(covariance.T).T if rank > 1 else 1 / covariance
    wald = np.einsum("ab,acb,cb->b", effect, precision, effect)
    error_df = group_df.sum(axis=0)
    if membership.shape[1] > 1:
        # Johansen's (1980) correction for estimated variances.
        ratios = np.einsum("acb,gcdb->gadb", precision, group_covariances)
        traces = np.einsum("gaab->gb", ratios) ** 2 + np.einsum("gacb,gcab->gb", ratios, ratios)
        correction = (traces / group_df).sum(axis=0) / (2 * rank * (rank + 2))
        wald /= 1 + 2 * (rank - 1) * correction
        error_df = np.clip(1 / (3 * correction), 1, error_df)

    effects, stats, dfs = result = np.full((3, len(is_valid)), np.nan)
    if hypothesis.is_signed:
        effects[is_valid] = effect[0]
        stats[is_valid] = np.copysign(np.sqrt(wald), effect[0])
    else:
        stats[is_valid] = wald / rank
    dfs[is_valid] = error_df
    return result


def _compute_residuals_and_scales(hypothesis: Hypothesis, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    """Return the whitened residuals (n_features, n_rows), and their RMS in each variance group."""
    membership = hypothesis.membership
    _, residuals = chunk.fit_basis(hypothesis.design, chunk.inverse_gram)
    whitened = residuals * np.sqrt(chunk.weights)
    group_sizes = (chunk.weights > 0).astype(float) @ membership
    return whitened, np.sqrt((whitened**2 @ membership) / group_sizes)


def compute_group_scales(hypothesis: Hypothesis, sample: Sample) -> np.ndarray:
    """Compute the root mean square residual of each variance group.

    Parameters
    ----------
    hypothesis, sample
        The model and the data.

    Returns
    -------
    array of shape (n_features, n_groups)
        In the data's units.
    """
    chunks = iterate_chunks(hypothesis, sample)
    return np.concatenate([_compute_residuals_and_scales(hypothesis, chunk)[1] for chunk in chunks])


def compute_standardized_residuals(hypothesis: Hypothesis, sample: Sample, rows: np.ndarray) -> np.ndarray:
    """Compute residuals, divided by the root mean square residual of their variance group.

    Parameters
    ----------
    hypothesis, sample
        The model and the data.
    rows : int array of shape (n,)
        The rows of the model to return.

    Returns
    -------
    float32 array of shape (n, n_features)
        NaN where a row is missing.
    """
    result = np.empty((len(rows), len(sample.features)), np.float32)
    start = 0
    for chunk in iterate_chunks(hypothesis, sample):
        stop = start + len(chunk.values)
        residuals, scales = _compute_residuals_and_scales(hypothesis, chunk)
        result[:, start:stop] = residuals.T[rows] / scales.T[hypothesis.groups[rows]]
        np.copyto(result[:, start:stop], np.nan, where=chunk.weights.T[rows] <= 0)
        start = stop
    return result

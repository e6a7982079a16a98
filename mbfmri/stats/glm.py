"""Generalised least squares (GLS) for many features and many designs, from one pass over the data.

The data are reduced once to their ordinary least-squares (OLS) coefficients and residuals under a first
design. Any design is then fitted from the few cross-products that it adds. The data are never prewhitened
explicitly, and working on residuals keeps float32 accurate however large the effects are.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from mbfmri.jit import compile_kernel
from mbfmri.parallel import map_in_threads

MAX_LAG = 8  # volumes; the residual autocovariance is computed up to this lag
_CHUNK_FEATURES = 8192  # features of one noise bin per matrix product, which bounds temporary memory
_MAX_BATCH_VALUES = 500_000  # values in the whitened designs of one batch of noise bins
_RANK_TOLERANCE = 1e-4  # a singular value of unit-norm task columns below this is rounding error

# Takes whitened design columns, shape (n_bins, rank, n_columns), in the coordinates of a basis that spans
# them. Returns two sets of rows to apply to the whitened data in those coordinates: the rows that give the
# estimates, shape (n_bins, n_estimates, rank), and orthonormal rows that span the residual part of the basis.
type _Estimator = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class NoiseModel(Protocol):
    """A temporal covariance V, up to scale, for each of a few bins of features."""

    @property
    def bins(self) -> np.ndarray:
        """The bin index of each feature, shape (n_features,)."""

    def solve(self, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Multiply each column of `values` (n_volumes, n) by V⁻¹ of its bin; 0 at censored volumes."""

    def whiten(self, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Remove the autocorrelation of each column of `values` (n_volumes, n), given its bin."""


def compute_orthogonal_complement(columns: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Compute an orthonormal basis of what some columns add to a subspace.

    Parameters
    ----------
    columns : array of shape (n_volumes, n_columns)
    basis : array of shape (n_volumes, rank)
        Orthonormal columns that span the subspace.

    Returns
    -------
    array of shape (n_volumes, added rank)
    """
    norms = np.linalg.norm(columns, axis=0)
    unit_columns = columns[:, norms > 0] / norms[norms > 0]
    remainder = unit_columns - basis @ (basis.T @ unit_columns)
    left_vectors, singular_values, _ = np.linalg.svd(remainder, full_matrices=False)
    return left_vectors[:, singular_values > 1e-7]


@dataclass(frozen=True)
class DesignBasis:
    """A design matrix in orthonormal form.

    Attributes
    ----------
    columns : array of shape (n_volumes, rank)
        The directions of the baseline, then of the confounds, then of the task; 0 at censored volumes.
    sample_mask : bool array of shape (n_volumes,)
        False at the volumes that a spike regressor censors.
    baseline_rank : int
        The number of the baseline's directions.
    to_betas : array of shape (n_task_columns, task rank)
        Converts the coefficients of the task's directions to those of the task columns.
    column_norms : array of shape (n_task_columns,)
    null_space : array of shape (n_task_columns - task rank, n_task_columns)
        Orthonormal combinations of the unit-norm task columns that the design cannot estimate.
    """

    columns: np.ndarray
    sample_mask: np.ndarray
    baseline_rank: int
    to_betas: np.ndarray
    column_norms: np.ndarray
    null_space: np.ndarray

    @classmethod
    def from_columns(cls, task: np.ndarray, confounds: np.ndarray, baseline: np.ndarray) -> Self:
        """Orthonormalise a design.

        Parameters
        ----------
        task : array of shape (n_volumes, n_task_columns)
        confounds : array of shape (n_volumes, n_confounds)
            A column that is constant but for one volume censors that volume.
        baseline : array of shape (n_volumes, n_baseline_columns)
            The constant and the drifts.

        Returns
        -------
        DesignBasis
        """
        is_deviant = confounds != np.median(confounds, axis=0)
        is_spike = is_deviant.sum(axis=0) == 1
        sample_mask = ~is_deviant[:, is_spike].any(axis=1)
        row_weights = sample_mask[:, None]

        empty_basis = np.empty((len(sample_mask), 0))
        baseline_basis = compute_orthogonal_complement(baseline * row_weights, empty_basis)
        confound_basis = compute_orthogonal_complement(confounds[:, ~is_spike] * row_weights, baseline_basis)
        nuisance_basis = np.hstack([baseline_basis, confound_basis])

        column_norms = np.linalg.norm(task, axis=0)
        column_norms[column_norms == 0] = 1
        unit_task = task * row_weights / column_norms
        unit_task -= nuisance_basis @ (nuisance_basis.T @ unit_task)
        is_wide = unit_task.shape[1] > len(unit_task)  # only then does the thin SVD lack null vectors
        left_vectors, singular_values, right_vectors = np.linalg.svd(unit_task, full_matrices=is_wide)
        task_rank = int(np.sum(singular_values > _RANK_TOLERANCE))
        return cls(
            columns=np.hstack([nuisance_basis, left_vectors[:, :task_rank]]),
            sample_mask=sample_mask,
            baseline_rank=baseline_basis.shape[1],
            to_betas=right_vectors[:task_rank].T / singular_values[:task_rank] / column_norms[:, None],
            column_norms=column_norms,
            null_space=right_vectors[task_rank:],
        )

    @property
    def rank(self) -> int:
        """The rank of the design on the uncensored volumes."""
        return self.columns.shape[1]

    @property
    def nuisance_rank(self) -> int:
        """The number of directions before the task's."""
        return self.rank - self.to_betas.shape[1]

    @property
    def task_columns(self) -> np.ndarray:
        """The task's directions, shape (n_volumes, task rank)."""
        return self.columns[:, self.nuisance_rank :]

    @property
    def df(self) -> int:
        """The residual degrees of freedom."""
        return int(self.sample_mask.sum()) - self.rank


def is_estimable(weights: np.ndarray, column_norms: np.ndarray, null_space: np.ndarray) -> bool:
    """Return whether a contrast has the same value for every least-squares solution.

    Parameters
    ----------
    weights : array of shape (n_task_columns,)
    column_norms, null_space
        As in `DesignBasis`.

    Returns
    -------
    bool
    """
    unit_weights = weights / column_norms
    null_component = np.linalg.norm(null_space @ unit_weights)
    return bool(null_component <= 30 * _RANK_TOLERANCE * np.linalg.norm(unit_weights))


def _split_features(volume_count: int, feature_count: int) -> list[slice]:
    """Split the features into blocks whose time series fit in the CPU cache."""
    block_size = max(384, 65_536 // volume_count // 16 * 16)
    starts = range(0, feature_count, block_size)
    return [slice(start, min(start + block_size, feature_count)) for start in starts]


@compile_kernel(fastmath={"contract"}, _nrt=False)
def _copy_centered_block(
    series: np.ndarray,
    start: int,
    sample_mask: np.ndarray,
    total: np.ndarray,
    mean: np.ndarray,
    block: np.ndarray,
) -> None:
    """Fill `mean` and the centred `block` from the features of `series` that begin at index `start`.

    `block` is 0 at censored volumes, and for a feature whose mean is not finite. `total` holds float64
    zeros, in which the sums are accumulated.
    """
    width = block.shape[1]
    sample_count = 0
    for t in range(len(series)):
        if sample_mask[t]:
            row = series[t, start:]
            sample_count += 1
            for v in range(width):
                total[v] += row[v]
    for v in range(width):  # as an array expression, this takes seconds to compile
        mean[v] = total[v] / sample_count
    for t in range(len(series)):
        row = series[t, start:]
        block_row = block[t]
        for v in range(width):
            block_row[v] = row[v] - mean[v] if sample_mask[t] and np.isfinite(mean[v]) else 0


@compile_kernel(fastmath={"contract"}, _nrt=False)
def _store_residuals(
    block: np.ndarray, fitted: np.ndarray, series: np.ndarray, start: int, lagged_sums: np.ndarray
) -> None:
    """Store ``block - fitted`` in `series` from feature `start` on, and add to their `lagged_sums`."""
    width = block.shape[1]
    for t in range(len(block)):
        residuals = block[t]
        fitted_row = fitted[t]
        series_row = series[t, start:]
        for v in range(width):
            residuals[v] -= fitted_row[v]
        for v in range(width):
            series_row[v] = residuals[v]
        for lag in range(min(t, MAX_LAG) + 1):
            earlier_residuals = block[t - lag]
            sums = lagged_sums[lag, start:]
            for v in range(width):
                sums[v] += residuals[v] * earlier_residuals[v]


@dataclass(frozen=True)
class OLSFit:
    """A run's data, as their least-squares fit under a first design. All arrays are float32.

    Attributes
    ----------
    basis : DesignBasis
    residuals : array of shape (n_volumes, n_features)
    coefficients : array of shape (n_features, rank)
        Of the centred data on ``basis.columns``.
    mean : array of shape (n_features,)
        Not finite where the data were not; the other arrays are 0 there.
    lagged_sums : array of shape (MAX_LAG + 1, n_features)
        The sums of products of residuals that are 0 to `MAX_LAG` volumes apart.
    """

    basis: DesignBasis
    residuals: np.ndarray
    coefficients: np.ndarray
    mean: np.ndarray
    lagged_sums: np.ndarray

    @property
    def residual_squares(self) -> np.ndarray:
        """The residual sum of squares, shape (n_features,)."""
        return self.lagged_sums[0]

    def compute_explained_squares(self, start: int = 0) -> np.ndarray:
        """Compute the sum of squares, shape (n_features,), of the basis's directions from index `start`."""
        coefficients = self.coefficients[:, start:]
        return np.einsum("ij,ij->i", coefficients, coefficients)


def fit_ols(series: np.ndarray, basis: DesignBasis) -> OLSFit:
    """Fit a design by ordinary least squares, in place.

    Parameters
    ----------
    series : float32 array of shape (n_volumes, n_features)
        It is overwritten by the residuals.
    basis
        A design that includes a constant.

    Returns
    -------
    OLSFit
    """
    volume_count, feature_count = series.shape
    columns = basis.columns.astype(np.float32)
    coefficients = np.empty((feature_count, basis.rank), np.float32)
    mean = np.empty(feature_count, np.float32)
    lagged_sums = np.zeros((MAX_LAG + 1, feature_count), np.float32)

    def fit_block(features: slice) -> None:
        total = np.zeros(features.stop - features.start)
        block = np.empty((volume_count, len(total)), np.float32)
        _copy_centered_block(series, features.start, basis.sample_mask, total, mean[features], block)
        np.matmul(block.T, columns, out=coefficients[features])
        _store_residuals(block, columns @ coefficients[features].T, series, features.start, lagged_sums)

    map_in_threads(fit_block, _split_features(volume_count, feature_count))
    return OLSFit(basis, series, coefficients, mean, lagged_sums)


@dataclass(frozen=True)
class GLSFit:
    """The generalised least-squares fit of one design.

    Attributes
    ----------
    betas : float32 array of shape (n_task_columns, n_features)
    variance : float32 array of shape (n_features,)
        The residual variance.
    covariance : array of shape (n_bins, n_task_columns, n_task_columns)
        A feature's betas have the covariance ``variance[feature] * covariance[noise.bins[feature]]``.
    """

    betas: np.ndarray
    variance: np.ndarray
    covariance: np.ndarray


class GLSSolver:
    """Fits any design that censors the same volumes as the first, under one noise model.

    Parameters
    ----------
    ols_fit
        The data. Its residuals r are overwritten by V⁻¹ r.
    noise
        The temporal covariance V of each feature.
    """

    def __init__(self, ols_fit: OLSFit, noise: NoiseModel) -> None:
        self._basis = ols_fit.basis
        self._coefficients = ols_fit.coefficients
        self._noise = noise
        sorted_features = np.argsort(noise.bins, kind="stable")
        self._features_by_bin = np.split(sorted_features, np.cumsum(np.bincount(noise.bins))[:-1])

        self._weighted_residuals = ols_fit.residuals  # V⁻¹ r
        self._cross_products = np.empty_like(ols_fit.coefficients)  # U' V⁻¹ r, for the basis U
        self._weighted_squares = np.empty(len(noise.bins), np.float32)  # r' V⁻¹ r
        columns = ols_fit.basis.columns.astype(np.float32)

        def weight_block(features: slice) -> None:
            residuals = ols_fit.residuals[:, features].copy()
            weighted = noise.solve(residuals, noise.bins[features])
            self._weighted_residuals[:, features] = weighted
            self._weighted_squares[features] = np.einsum("tv,tv->v", residuals, weighted)
            np.matmul(weighted.T, columns, out=self._cross_products[features])

        map_in_threads(weight_block, _split_features(*ols_fit.residuals.shape))

    def fit(self, basis: DesignBasis) -> GLSFit:
        """Fit the design `basis` to every feature."""
        task = slice(basis.nuisance_rank, basis.rank)
        covariance_batches = []

        def solve_least_squares(design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            q, r = np.linalg.qr(design, mode="complete")
            covariance_root = basis.to_betas @ np.linalg.inv(r[:, task, task])
            covariance_batches.append(covariance_root @ covariance_root.mT)
            return covariance_root @ q.mT[:, task], q.mT[:, basis.rank :]

        betas, squares = self._apply_estimator(basis.columns, solve_least_squares, len(basis.to_betas))
        return GLSFit(betas, squares / basis.df, np.concatenate(covariance_batches))

    def fit_trials_separately(self, basis: DesignBasis, trials: np.ndarray, event_index: int) -> np.ndarray:
        """Estimate each trial's beta beside one regressor for the other trials (LSS; Mumford et al. 2012).

        Each trial's model is the design with one more column, so all follow from the design's fit.

        Parameters
        ----------
        basis
            The design.
        trials : array of shape (n_volumes, n_trials)
            The predicted response to each trial.
        event_index
            The index of the task column that is the sum of `trials`.

        Returns
        -------
        float32 array of shape (n_trials, n_features)
        """
        event_weights = np.r_[np.zeros(basis.nuisance_rank), basis.to_betas[event_index]]

        def solve_each_trial(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            design = columns[..., : basis.rank]
            responses = columns[..., basis.rank :]
            pseudoinverse = np.linalg.pinv(design)
            event_row = (event_weights @ pseudoinverse)[:, None]
            unique_responses = responses - design @ (pseudoinverse @ responses)
            unique_squares = np.sum(unique_responses**2, axis=1)
            # An event's only trial adds nothing to the design, and its beta is the event's.
            is_redundant = unique_squares <= _RANK_TOLERANCE**2 * np.sum(responses**2, axis=1)
            deviation_rows = (unique_responses / np.where(is_redundant, np.inf, unique_squares)[:, None]).mT
            trial_rows = event_row + (1 - event_row @ responses).mT * deviation_rows
            return trial_rows, deviation_rows[:, :0]

        all_columns = np.hstack([basis.columns, trials * basis.sample_mask[:, None]])
        betas, _ = self._apply_estimator(all_columns, solve_each_trial, trials.shape[1])
        return betas

    def _iterate_cholesky_factors(self, columns: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of bin indices, with each bin's Cholesky factor of U' V⁻¹ U for the `columns` U."""
        rank = columns.shape[1]
        bin_count = len(self._features_by_bin)
        batch_count = min(bin_count, bin_count * columns.size // _MAX_BATCH_VALUES + 1)
        for bins in np.array_split(np.arange(bin_count), batch_count):
            weighted = self._noise.solve(np.tile(columns, len(bins)), np.repeat(bins, rank))
            gram_matrices = (columns.T @ weighted).reshape(rank, len(bins), rank).transpose(1, 0, 2)
            yield bins, np.linalg.cholesky(gram_matrices)

    def _apply_estimator(
        self, columns: np.ndarray, estimator: _Estimator, estimate_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply a linear estimator for the design `columns` to each feature's whitened data.

        Let U span the first design and `columns`, and L L' = U' V⁻¹ U. The whitened data within that span
        are L' b + L⁻¹ z, for the OLS coefficients b and the cross-products z = U' V⁻¹ r.

        Returns
        -------
        estimates : array of shape (estimate_count, n_features)
        residual_squares : array of shape (n_features,)
        """
        first_rank = self._basis.rank
        added_basis = compute_orthogonal_complement(columns, self._basis.columns)
        joint_basis = np.hstack([self._basis.columns, added_basis])
        cross_products = self._cross_products
        if added_basis.size:
            added_products = self._weighted_residuals.T @ added_basis.astype(np.float32)
            cross_products = np.hstack([cross_products, added_products])
        coordinates = joint_basis.T @ columns
        squares = self._weighted_squares.copy()
        estimates = np.empty((len(squares), estimate_count), np.float32)

        def evaluate_chunk(chunk: tuple[np.ndarray, np.ndarray, np.ndarray]) -> None:
            features, operator, inverse_factor = chunk
            chunk_products = cross_products.take(features, axis=0)
            outputs = self._coefficients.take(features, axis=0) @ operator[:, :first_rank].T
            outputs += chunk_products @ operator[:, first_rank:].T
            estimates[features] = outputs[:, :estimate_count]
            unexplained = outputs[:, estimate_count:]
            # The joint basis explains L⁻¹ z of the OLS residuals; the design leaves `unexplained` within it.
            explained = chunk_products @ inverse_factor.T
            unexplained_squares = np.einsum("ij,ij->i", unexplained, unexplained)
            squares[features] += unexplained_squares - np.einsum("ij,ij->i", explained, explained)

        for bins, factors in self._iterate_cholesky_factors(joint_basis):
            inverse_factors = np.linalg.inv(factors)
            estimate_rows, residual_rows = estimator(factors.mT @ coordinates)
            to_whitened = np.concatenate([factors.mT[..., :first_rank], inverse_factors], axis=2)
            rows = np.concatenate([estimate_rows, residual_rows], axis=1)
            operators = (rows @ to_whitened).astype(np.float32)
            chunks = []
            for bin_index, operator, inverse in zip(bins, operators, inverse_factors.astype(np.float32)):
                features = self._features_by_bin[bin_index]
                for start in range(0, len(features), _CHUNK_FEATURES):
                    chunks.append((features[start : start + _CHUNK_FEATURES], operator, inverse))
            map_in_threads(evaluate_chunk, chunks)
        return np.ascontiguousarray(estimates.T), squares

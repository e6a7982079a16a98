"""Models of temporal autocorrelation, each a `NoiseModel` of the GLM.

The default is an ARMA(1,1) process for each feature, estimated without the bias that a design puts into
residuals. A process is parametrised by its autocorrelations, ``rho * phi ** (lag - 1)``. That covers white
noise, AR(1) (phi = rho) and AR(1) plus white noise, and stays exact across censored volumes.

SPM's model is one covariance for all features of a run, near AR(1) with a coefficient of 0.2.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from mbfmri.jit import compile_kernel
from mbfmri.parallel import map_in_threads
from mbfmri.stats.glm import MAX_LAG, DesignBasis, OLSFit
from mbfmri.stats.reml import estimate_variance_components

_PHI_GRID = np.array([-0.3, 0.0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97])
_RHO_STEP = 0.025  # the width of a bin, in arctanh(rho)
_RHO_LEVEL_OFFSET = 200  # makes the index of any bin of rho positive
_MAX_MA_COEFFICIENT = 0.8  # at 1 the spectrum reaches zero, which would give one frequency unbounded weight
_CHUNK_FEATURES = 16_384  # whose autocorrelations fit in the CPU cache
_SPM_AR_COEFFICIENT = 0.2

# Takes a map of shape (n_features,) and returns its weighted mean around each feature.
type LocalAverage = Callable[[np.ndarray], np.ndarray]


@compile_kernel(fastmath={"contract"}, error_model="numpy", _nrt=False)
def _apply_kalman_filter(
    values: np.ndarray,
    rho: np.ndarray,
    phi: np.ndarray,
    sample_mask: np.ndarray,
    run_backward: bool,
    out: np.ndarray,
    work: np.ndarray,
) -> None:
    """Fill `out` with the innovations of each column of `values`, divided by their variances.

    With `run_backward`, the transposed filter follows, which gives V⁻¹ times the column. `work` has a row
    for each volume's Kalman gains, and then three rows of zeros.
    """
    volume_count, width = values.shape
    prediction = work[volume_count]
    prediction_variance = work[volume_count + 1]
    adjoint = work[volume_count + 2]
    one = values.dtype.type(1)
    for t in range(volume_count):
        is_observed = values.dtype.type(sample_mask[t])
        observation = values[t]
        innovation = out[t]
        gain = work[t]
        for v in range(width):
            precision = is_observed / (one - prediction_variance[v])
            innovation[v] = (observation[v] - prediction[v]) * precision
            gain[v] = precision
        for v in range(width):
            covariance = rho[v] - phi[v] * prediction_variance[v]  # of this innovation with the next value
            gain[v] *= covariance
            prediction[v] = phi[v] * prediction[v] + covariance * innovation[v]
            prediction_variance[v] = phi[v] * phi[v] * prediction_variance[v] + covariance * gain[v]
    if not run_backward:
        return
    for t in range(volume_count - 1, -1, -1):
        innovation = out[t]
        gain = work[t]
        for v in range(width):
            innovation[v] += gain[v] * adjoint[v]
            adjoint[v] = phi[v] * adjoint[v] - innovation[v]


@dataclass(frozen=True)
class ARMANoise:
    """An ARMA(1,1) process for each bin of features. See `NoiseModel` for the methods.

    Attributes
    ----------
    bins : int array of shape (n_features,)
    rho : array of shape (n_bins,)
        The autocorrelation at lag 1.
    phi : array of shape (n_bins,)
        The autoregressive coefficient, by which the autocorrelation decays with each further lag.
    sample_mask : bool array of shape (n_volumes,)
        False at censored volumes.
    """

    bins: np.ndarray
    rho: np.ndarray
    phi: np.ndarray
    sample_mask: np.ndarray

    def solve(self, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Multiply each column of `values` (n_volumes, n) by V⁻¹ of its bin."""
        return self._filter(values, bins, run_backward=True)

    def whiten(self, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Return the innovations of each column of `values` (n_volumes, n), divided by their variances."""
        return self._filter(values, bins, run_backward=False)

    def _filter(self, values: np.ndarray, bins: np.ndarray, run_backward: bool) -> np.ndarray:
        rho = self.rho[bins].astype(values.dtype)
        phi = self.phi[bins].astype(values.dtype)
        out = np.empty_like(values)
        work = np.empty((len(values) + 3, len(bins)), values.dtype)
        work[-3:] = 0
        _apply_kalman_filter(values, rho, phi, self.sample_mask, run_backward, out, work)
        return out


def make_white_noise(ols_fit: OLSFit) -> ARMANoise:
    """Make the noise model under which the GLS fit of the data in `ols_fit` is the OLS fit."""
    bins = np.zeros(len(ols_fit.mean), np.uint16)
    return ARMANoise(bins, rho=np.zeros(1), phi=np.zeros(1), sample_mask=ols_fit.basis.sample_mask)


def compute_residual_bias(basis: DesignBasis) -> np.ndarray:
    """Compute the linear map from the noise's autocovariances to the residuals' expected lagged sums.

    For the residual projector R and the shift S of one lag, that lag's row holds the sums along the
    diagonals of R S R. R is the identity minus a low-rank term, so these are cross-correlations of columns.

    Parameters
    ----------
    basis
        The design.

    Returns
    -------
    array of shape (MAX_LAG + 1, n_volumes)
    """
    columns = basis.columns
    sample_weights = basis.sample_mask.astype(float)
    volume_count = len(sample_weights)
    fft_length = 2 * volume_count
    column_spectra = np.fft.rfft(columns, fft_length, axis=0).conj()
    bias = np.zeros((MAX_LAG + 1, volume_count))
    for lag in range(min(MAX_LAG + 1, volume_count)):
        overlap = volume_count - lag
        shifted = np.zeros_like(columns)
        shifted[lag:] += columns[:overlap] / 2
        shifted[:overlap] += columns[lag:] / 2
        low_rank_factor = columns @ (columns.T @ shifted) - 2 * shifted * sample_weights[:, None]
        cross_spectrum = (column_spectra * np.fft.rfft(low_rank_factor, fft_length, axis=0)).sum(axis=1)
        diagonal_sums = np.fft.irfft(cross_spectrum, fft_length)
        bias[lag] = diagonal_sums[:volume_count]
        bias[lag, 1:] += diagonal_sums[:volume_count:-1]
        bias[lag, lag] += sample_weights[lag:] @ sample_weights[:overlap]
    return bias


def _shrink_autocorrelations(observed: np.ndarray, df: int, average_locally: LocalAverage) -> np.ndarray:
    """Shrink autocorrelations, shape (MAX_LAG, n_features), towards their local means.

    Where neighbours differ by more than sampling error explains, as they do between tissues, a feature
    keeps that fraction of its deviation at lag 1. The other lags follow by their regression on it.
    """
    local_means = np.stack([average_locally(lag_values) for lag_values in observed])
    deviations = observed - local_means

    # Bartlett's variance of a lag-1 autocorrelation, times the degrees of freedom
    sampling_variance = (1 - 2 * local_means[0] ** 2 + local_means[1]) ** 2
    for previous, current, following in zip(local_means, local_means[1:], local_means[2:]):
        sampling_variance += (following + previous - 2 * local_means[0] * current) ** 2
    local_variance = np.maximum(average_locally(deviations[0] ** 2), 1e-12)
    retained_deviation = np.clip(1 - sampling_variance / df / local_variance, 0, 1) * deviations[0]

    slopes = deviations @ retained_deviation / max(deviations[0] @ retained_deviation, 1e-12)
    for lag_means, slope in zip(local_means, slopes):
        lag_means += slope * retained_deviation
    return local_means


def _compute_rho(phi: np.ndarray, ma_coefficient: float) -> np.ndarray:
    """Compute the lag-1 autocorrelation of ARMA(1,1) processes from their coefficients."""
    covariance = (1 + phi * ma_coefficient) * (phi + ma_coefficient)
    return covariance / (1 + 2 * phi * ma_coefficient + ma_coefficient**2)


def _compute_expected_autocorrelations(bias: np.ndarray, rho: np.ndarray, phi: np.ndarray) -> np.ndarray:
    """Compute the residuals' expected autocorrelations under each process, shape (n_processes, MAX_LAG)."""
    autocorrelations = rho[:, None] * (phi[:, None] ** np.arange(bias.shape[1] - 1))
    lagged_sums = bias[:, 0] + autocorrelations @ bias[:, 1:].T
    return lagged_sums[:, 1:] / lagged_sums[:, :1]


def _match_arma(observed: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each feature's rho, and its index in `_PHI_GRID`, from its `observed` autocorrelations.

    For one phi, the expected autocorrelations lie on a line segment from the lowest to the highest rho.
    Lag 1 is matched exactly, since it governs the high frequencies, and the other lags choose the segment.
    """
    min_rho = np.minimum(_compute_rho(_PHI_GRID, -_MAX_MA_COEFFICIENT / 2), -0.4 * (1 - _PHI_GRID))
    max_rho = _compute_rho(_PHI_GRID, _MAX_MA_COEFFICIENT)
    starts = _compute_expected_autocorrelations(bias, min_rho, _PHI_GRID)
    directions = _compute_expected_autocorrelations(bias, max_rho, _PHI_GRID) - starts
    squared_lengths = (directions**2).sum(axis=1)[:, None].astype(np.float32)
    starts = starts.astype(np.float32)
    directions = directions.astype(np.float32)

    # Shape (n_phis, n_features). The squared distances omit a term that is the same for all segments.
    fractions = np.clip((observed[0] - starts[:, :1]) / directions[:, :1], 0, 1)
    projections = directions @ observed - (directions * starts).sum(axis=1)[:, None]
    start_distances = (starts**2).sum(axis=1)[:, None] - 2 * starts @ observed
    distances = start_distances + fractions * (fractions * squared_lengths - 2 * projections)
    phi_indices = distances.argmin(axis=0)
    fraction = np.take_along_axis(fractions, phi_indices[None], axis=0)[0]

    # `fraction` interpolates autocorrelations. To interpolate rho, divide by each end's residual variance.
    variance_slopes = (_PHI_GRID[:, None] ** np.arange(bias.shape[1] - 1)) @ bias[0, 1:]
    min_weight = (1 - fraction) / (bias[0, 0] + min_rho * variance_slopes)[phi_indices]
    max_weight = fraction / (bias[0, 0] + max_rho * variance_slopes)[phi_indices]
    rho = (min_weight * min_rho[phi_indices] + max_weight * max_rho[phi_indices]) / (min_weight + max_weight)
    rho_limits = np.tanh(np.arctanh(max_rho) - _RHO_STEP / 2)  # so that binning cannot exceed max_rho
    return np.minimum(rho, rho_limits[phi_indices]), phi_indices


def _match_ar1(observed: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Find the AR(1) coefficient whose expected residual autocorrelation at lag 1 is each feature's."""
    candidates = np.linspace(-0.9, 0.97, 188)
    expected = _compute_expected_autocorrelations(bias, candidates, candidates)[:, 0]
    return np.interp(observed[0], np.maximum.accumulate(expected), candidates)


def estimate_arma_noise(
    ols_fit: OLSFit, average_locally: LocalAverage | None = None, has_moving_average: bool = True
) -> ARMANoise:
    """Give each feature the process whose expected residual autocorrelation is nearest to the observed one.

    Parameters
    ----------
    ols_fit
        The data, under the design whose residuals are used.
    average_locally
        Pools the estimates of neighbouring features. By default each feature is estimated alone.
    has_moving_average
        False restricts the processes to AR(1).

    Returns
    -------
    ARMANoise
        Features with similar processes share a bin.
    """
    observed = ols_fit.lagged_sums[1:] / np.maximum(ols_fit.residual_squares, np.finfo(np.float32).tiny)
    feature_count = observed.shape[1]
    if average_locally is not None:
        observed = _shrink_autocorrelations(observed, ols_fit.basis.df, average_locally)
    bias = compute_residual_bias(ols_fit.basis)
    if has_moving_average:
        chunks = np.array_split(observed, feature_count // _CHUNK_FEATURES + 1, axis=1)
        rho_chunks, index_chunks = zip(*map_in_threads(partial(_match_arma, bias=bias), chunks))
        rho = np.concatenate(rho_chunks)
        phi_indices = np.concatenate(index_chunks)
    else:
        rho = _match_ar1(observed, bias)
        phi_indices = np.zeros(feature_count, int)

    # Number the distinct pairs of rho and phi. bincount does it in linear time, where np.unique sorts.
    rho_levels = np.round(np.arctanh(rho) / _RHO_STEP).astype(int) + _RHO_LEVEL_OFFSET
    codes = rho_levels * len(_PHI_GRID) + phi_indices
    is_used = np.bincount(codes) > 0
    bins = (np.cumsum(is_used) - 1).astype(np.uint16)[codes]
    bin_levels, bin_phi_indices = np.divmod(np.flatnonzero(is_used), len(_PHI_GRID))
    bin_rho = np.tanh((bin_levels - _RHO_LEVEL_OFFSET) * _RHO_STEP)
    bin_phi = _PHI_GRID[bin_phi_indices] if has_moving_average else bin_rho
    return ARMANoise(bins, bin_rho, bin_phi, ols_fit.basis.sample_mask)


@dataclass(frozen=True)
class DenseNoise:
    """One arbitrary covariance V for all features. See `NoiseModel` for the methods.

    Attributes
    ----------
    bins : int array of shape (n_features,)
        All 0.
    precision : array of shape (n_volumes, n_volumes)
        V⁻¹ on the uncensored volumes, and 0 elsewhere.
    covariance_root : array of shape (n_volumes, n_volumes)
        The symmetric square root of V.
    """

    bins: np.ndarray
    precision: np.ndarray
    covariance_root: np.ndarray

    def solve(self, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Multiply `values` (n_volumes, n) by V⁻¹."""
        return self.precision.astype(values.dtype, copy=False) @ values

    def whiten(self, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Multiply `values` (n_volumes, n) by the inverse square root of V."""
        return self.covariance_root @ self.solve(values, bins)


def _make_ar1_correlation(volume_count: int, coefficient: float) -> np.ndarray:
    lags = np.arange(volume_count)
    autocorrelations = coefficient**lags
    autocorrelations[autocorrelations <= 1e-4] = 0  # as in spm_Q
    return autocorrelations[np.abs(np.subtract.outer(lags, lags))]


def _make_spm_components(volume_count: int) -> list[np.ndarray]:
    """Make the two covariance components of ``spm_Ce``, which span AR(1) to first order around 0.2."""
    step = np.exp(-8)
    correlation = _make_ar1_correlation(volume_count, _SPM_AR_COEFFICIENT)
    derivative = (_make_ar1_correlation(volume_count, _SPM_AR_COEFFICIENT + step) - correlation) / step
    offset = _SPM_AR_COEFFICIENT * derivative
    return [correlation - offset, correlation + offset]


def estimate_spm_noise(sample_covariance: np.ndarray, basis: DesignBasis, feature_count: int) -> DenseNoise:
    """Estimate SPM's noise model of one run, by restricted maximum likelihood.

    Parameters
    ----------
    sample_covariance : array of shape (n_volumes, n_volumes)
        The mean outer product of the standardised residuals of the features that respond to the design.
    basis
        The design.
    feature_count
        The number of features that the model will be applied to.

    Returns
    -------
    DenseNoise
    """
    components = _make_spm_components(len(basis.sample_mask))
    uncensored = np.ix_(basis.sample_mask, basis.sample_mask)
    weights = estimate_variance_components(
        sample_covariance[uncensored],
        basis.columns[basis.sample_mask],
        [component[uncensored] for component in components],
        np.array([1.0, 0.0]),
    )
    eigenvalues, eigenvectors = np.linalg.eigh(np.tensordot(weights, components, 1))
    # On very smooth noise, the sum of the two components need not be positive definite.
    eigenvalues = np.maximum(eigenvalues, 1e-3 * eigenvalues.max())
    covariance = (eigenvectors * eigenvalues) @ eigenvectors.T
    precision = np.zeros_like(covariance)
    precision[uncensored] = np.linalg.inv(covariance[uncensored])
    covariance_root = (eigenvectors * np.sqrt(eigenvalues)) @ eigenvectors.T
    return DenseNoise(np.zeros(feature_count, np.uint16), precision, covariance_root)

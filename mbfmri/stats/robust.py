"""Bisquare regression with the inference of MATLAB's ``robustfit``.

Residuals are adjusted for leverage, and the error scale is that of DuMouchel and O'Brien (1989).
Without both, one gross outlier can make standard errors many times too small.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from mbfmri.jit import compile_kernel
from mbfmri.stats.linear import Estimates, Hypothesis, Sample

DEFAULT_TUNE = 4.685  # 95% efficiency under normal errors

# These five constants are robustfit's.
_MAX_ITERATIONS = 50
_CONVERGENCE_TOLERANCE = 2**-26
_MAX_LEVERAGE = 0.9999
_NORMAL_MAD = 0.6745
_DERIVATIVE_STEP = 1e-4

_RIDGE = 1e-14  # matters only where the weights leave a coefficient with no data
_VALUES_PER_CHUNK = 50_000  # so that a chunk stays in the CPU cache


@dataclass(frozen=True, eq=False)
class RobustFit:
    """Bisquare fits of one design to several outcomes.

    Attributes
    ----------
    coefficients : ndarray, shape (n_outcomes, n_columns)
        NaN for an outcome that has too few values, or that the design fits exactly.
    covariance : ndarray, shape (n_outcomes, n_columns, n_columns)
        The covariance of the coefficients, assuming one error variance.
    weights : ndarray, shape (n_outcomes, n_rows)
        From 0, for an outlier or a missing value, to 1.
    df : ndarray, shape (n_outcomes,)
        The residual degrees of freedom.
    """

    coefficients: np.ndarray
    covariance: np.ndarray
    weights: np.ndarray
    df: np.ndarray


@dataclass(frozen=True, eq=False)
class _OrthonormalDesign:
    """The QR factors of a design. Coefficients are fitted on `basis`, which is well conditioned.

    Attributes
    ----------
    basis : ndarray, shape (n_rows, n_columns)
    inverse_triangle : ndarray, shape (n_columns, n_columns)
        Converts coefficients on `basis` to coefficients on the design.
    row_products : ndarray, shape (n_rows, n_columns ** 2)
        The outer product of each row of `basis` with itself.
    """

    basis: np.ndarray
    inverse_triangle: np.ndarray
    row_products: np.ndarray

    @classmethod
    def from_matrix(cls, design: np.ndarray) -> Self:
        basis, triangle = np.linalg.qr(design)
        row_products = np.einsum("ik,il->ikl", basis, basis).reshape(len(basis), -1)
        return cls(basis, np.linalg.inv(triangle), row_products)

    @property
    def column_count(self) -> int:
        return int(self.basis.shape[1])

    def compute_gram_matrices(self, weights: np.ndarray) -> np.ndarray:
        return np.reshape(weights @ self.row_products, (-1, self.column_count, self.column_count))

    def compute_residuals(self, outcomes: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return np.asarray(outcomes - coefficients @ self.basis.T)

    def convert_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        return np.asarray(coefficients @ self.inverse_triangle.T)


def fit_bisquare(design: np.ndarray, outcomes: np.ndarray, tune: float = DEFAULT_TUNE) -> RobustFit:
    """Fit a design to each outcome by iteratively reweighted least squares with Tukey's bisquare weights.

    Parameters
    ----------
    design : ndarray, shape (n_rows, n_columns)
        Of full column rank.
    outcomes : ndarray, shape (n_outcomes, n_rows)
        NaN marks a missing value.
    tune : float
        The residual at which the weight reaches 0, in robust standard deviations.

    Returns
    -------
    RobustFit
    """
    factors = _OrthonormalDesign.from_matrix(design)
    column_count = factors.column_count
    is_present = np.ascontiguousarray(~np.isnan(outcomes))
    values = np.where(is_present, outcomes, 0).astype(float, order="C")
    row_counts = is_present.sum(axis=1)
    df = (row_counts - column_count).clip(1)

    gram_matrices = factors.compute_gram_matrices(is_present)
    has_full_rank = np.linalg.eigvalsh(gram_matrices)[:, 0] > 1e-10
    is_estimable = has_full_rank & (row_counts >= column_count + 2)
    inverse_grams = np.linalg.inv(np.where(is_estimable[:, None, None], gram_matrices, np.eye(column_count)))
    leverage = np.minimum(inverse_grams.reshape(len(values), -1) @ factors.row_products.T, _MAX_LEVERAGE)
    leverage_factors = is_present / np.sqrt(1 - leverage)

    ridged_grams = gram_matrices + _RIDGE * np.eye(column_count)
    coefficients = np.linalg.solve(ridged_grams, (values @ factors.basis)[..., None])[..., 0]
    ols_residuals = factors.compute_residuals(values, coefficients)
    ols_variance = (is_present * ols_residuals**2).sum(axis=1) / df
    is_estimable &= ols_variance > 1e-26 * (values**2).mean(axis=1)

    weights = is_present.astype(float)
    scales = _compute_min_scale(values, is_present, row_counts)
    _iterate_fits(
        np.flatnonzero(is_estimable), np.ascontiguousarray(factors.basis.T), factors.inverse_triangle, values,
        leverage_factors, row_counts, float(tune), np.abs(ols_residuals * leverage_factors).argsort(axis=1),
        coefficients, weights, scales, np.empty(len(design)), np.empty((column_count, column_count + 1)),
    )  # fmt: skip

    residuals = factors.compute_residuals(values, coefficients) * leverage_factors
    cutoff = tune * scales
    robust_variance = _estimate_robust_variance(residuals, cutoff, is_present, leverage, column_count)
    # DuMouchel and O'Brien shrink the robust variance towards the least-squares one, but only upwards.
    shrunken_variance = column_count**2 * ols_variance + row_counts * robust_variance
    shrunken_variance /= column_count**2 + row_counts
    variance = np.maximum(robust_variance, shrunken_variance)

    coefficients[~is_estimable] = np.nan
    variance[~is_estimable] = np.nan
    unscaled_covariance = factors.inverse_triangle @ inverse_grams @ factors.inverse_triangle.T
    return RobustFit(
        coefficients=factors.convert_coefficients(coefficients),
        covariance=variance[:, None, None] * unscaled_covariance,
        weights=weights,
        df=df.astype(float),
    )


@compile_kernel(error_model="numpy", fastmath={"contract", "reassoc"}, _nrt=False)
def _iterate_fits(
    outcome_indices: np.ndarray, basis: np.ndarray, inverse_triangle: np.ndarray, values: np.ndarray,
    leverage_factors: np.ndarray, row_counts: np.ndarray, tune: float, orders: np.ndarray,
    coefficients: np.ndarray, weights: np.ndarray, scales: np.ndarray, residuals: np.ndarray,
    equations: np.ndarray,
) -> None:  # fmt: skip
    """Reweight and refit each of `outcome_indices` until its coefficients converge.

    `basis` has shape (n_columns, n_rows). On entry, `coefficients` are those of least squares, `orders` sort
    their absolute residuals, and `scales` are lower bounds. `coefficients`, `weights` and `scales` get the
    result. `residuals` (n_rows,) and `equations` (n_columns, n_columns + 1) are work arrays.
    """
    column_count, row_count = basis.shape
    for index in range(len(outcome_indices)):
        outcome = np.uint64(outcome_indices[index])
        min_scale = scales[outcome]
        # The median omits the column_count - 1 smallest residuals, and those of missing rows, which are 0.
        rank_sum = 2 * row_count - row_counts[outcome] + column_count - 2
        has_converged = False
        for iteration in range(_MAX_ITERATIONS + 1):
            for row in range(row_count):
                residuals[row] = values[outcome, row]
            for column in range(column_count):
                coefficient = coefficients[outcome, column]
                for row in range(row_count):
                    residuals[row] -= coefficient * basis[column, row]
            for row in range(row_count):
                residuals[row] = abs(residuals[row] * leverage_factors[outcome, row])

            # Insertion sort takes linear time here, because an iteration hardly changes the order.
            for rank in range(1, row_count):
                row = orders[outcome, np.uint64(rank)]
                residual = residuals[np.uint64(row)]
                while rank > 0 and residuals[np.uint64(orders[outcome, np.uint64(rank - 1)])] > residual:
                    orders[outcome, rank] = orders[outcome, rank - 1]
                    rank -= 1
                    orders[outcome, rank] = row
            lower_median = residuals[orders[outcome, rank_sum >> 1]]
            upper_median = residuals[orders[outcome, (rank_sum + 1) >> 1]]
            scale = (lower_median + upper_median) / (2 * _NORMAL_MAD)
            scales[outcome] = scale if scale > min_scale else min_scale
            if has_converged or iteration == _MAX_ITERATIONS:
                break

            inverse_cutoff = 1 / (tune * scales[outcome])
            for row in range(row_count):
                ratio = residuals[row] * inverse_cutoff
                root = 1 - ratio * ratio
                is_weighted = (root > 0) & (leverage_factors[outcome, row] > 0)
                weights[outcome, row] = root * root if is_weighted else 0.0
            for column in range(column_count):
                total = 0.0
                for row in range(row_count):
                    total += weights[outcome, row] * basis[column, row] * values[outcome, row]
                equations[column, column_count] = total
                for other in range(column + 1):
                    total = 0.0
                    for row in range(row_count):
                        total += weights[outcome, row] * basis[column, row] * basis[other, row]
                    equations[column, other] = total
                    equations[other, column] = total
                equations[column, column] += _RIDGE

            # Gauss-Jordan elimination needs no pivoting, because the equations are positive definite.
            for column in range(column_count):
                inverse_pivot = 1 / equations[column, column]
                for entry in range(column_count + 1):
                    equations[column, entry] *= inverse_pivot
                for other in range(column_count):
                    multiplier = equations[other, column] if other != column else 0.0
                    for entry in range(column_count + 1):
                        equations[other, entry] -= multiplier * equations[column, entry]

            # As in robustfit, convergence is that of the coefficients on the design.
            has_converged = True
            for column in range(column_count):
                previous = 0.0
                current = 0.0
                for other in range(column_count):
                    previous += inverse_triangle[column, other] * coefficients[outcome, other]
                    current += inverse_triangle[column, other] * equations[other, column_count]
                change = abs(current - previous) / _CONVERGENCE_TOLERANCE
                if change > abs(current) and change > abs(previous):
                    has_converged = False
            for column in range(column_count):
                coefficients[outcome, column] = equations[column, column_count]


def _compute_influence(scaled_residuals: np.ndarray) -> np.ndarray:
    """Evaluate the bisquare's psi function."""
    return np.asarray(scaled_residuals * np.square(1 - np.minimum(scaled_residuals * scaled_residuals, 1)))


def _compute_min_scale(values: np.ndarray, is_present: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Compute a floor for the scale, without which a nearly exact fit would make outliers of other rows."""
    means = values.sum(axis=1, keepdims=True) / row_counts[:, None].clip(1)
    deviations = is_present * (values - means)
    standard_deviations = np.sqrt((deviations**2).sum(axis=1) / (row_counts - 1).clip(1))
    return np.asarray(1e-6 * standard_deviations + 1e-300)


def _estimate_robust_variance(
    residuals: np.ndarray, cutoff: np.ndarray, is_present: np.ndarray, leverage: np.ndarray, column_count: int
) -> np.ndarray:
    """Estimate the error variance with Huber's (1981) correction. `cutoff` is tune times the scale."""
    row_counts = is_present.sum(axis=1)
    df = (row_counts - column_count).clip(1)
    with np.errstate(all="ignore"):
        scaled_residuals = residuals / cutoff[:, None]
        upper_influence = _compute_influence(scaled_residuals + _DERIVATIVE_STEP)
        lower_influence = _compute_influence(scaled_residuals - _DERIVATIVE_STEP)
        derivatives = (upper_influence - lower_influence) / (2 * _DERIVATIVE_STEP)
        mean_derivative = (is_present * derivatives).sum(axis=1) / row_counts
        mean_square = ((1 - leverage) * _compute_influence(scaled_residuals) ** 2).sum(axis=1) / df
        correction = 1 + column_count / row_counts * (1 - mean_derivative) / mean_derivative
        return np.asarray((correction * cutoff / mean_derivative) ** 2 * mean_square)


def _fit_features(
    design: np.ndarray, rows: np.ndarray, sample: Sample
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coefficients, covariance and df of every feature. Chunks bound the memory of the weights."""
    coefficients = []
    covariances = []
    dfs = []
    chunk_size = math.ceil(_VALUES_PER_CHUNK / len(rows))
    boundaries = range(chunk_size, len(sample.features), chunk_size)
    for features in np.split(sample.features, boundaries):
        fit = fit_bisquare(design, sample.values.take(features, axis=1)[rows].T)
        coefficients.append(fit.coefficients)
        covariances.append(fit.covariance)
        dfs.append(fit.df)
    return np.concatenate(coefficients), np.concatenate(covariances), np.concatenate(dfs)


def estimate_robust_contrast(hypothesis: Hypothesis, sample: Sample) -> Estimates:
    """Test a contrast of bisquare coefficients in every feature, with one error scale for all rows.

    Parameters
    ----------
    hypothesis : Hypothesis
        The design and the contrast.
    sample : Sample
        The data. Its weights are ignored.

    Returns
    -------
    Estimates
        Arrays of shape (n_features,), with NaN where the fit fails. An F contrast has no effect.
    """
    contrast = hypothesis.contrast
    coefficients, coefficient_covariance, df = _fit_features(hypothesis.design, hypothesis.rows, sample)
    effects = coefficients @ contrast.T
    covariance = contrast @ coefficient_covariance @ contrast.T
    is_valid = np.isfinite(covariance).all(axis=(1, 2))
    precision = np.linalg.inv(covariance[is_valid])
    wald = np.full(len(df), np.nan)
    wald[is_valid] = np.einsum("va,vab,vb->v", effects[is_valid], precision, effects[is_valid])
    if hypothesis.is_signed:
        effect = effects[:, 0]
        statistic = np.copysign(np.sqrt(wald), effect)
    else:
        effect = np.full(len(df), np.nan)
        statistic = wald / len(contrast)
    return Estimates(effect, statistic, np.where(is_valid, df, np.nan), hypothesis.to_z(statistic, df))


def compute_robust_null_residuals(hypothesis: Hypothesis, sample: Sample) -> Sample:
    """Subtract the bisquare fit of the null model, so that the residuals can be permuted.

    Parameters
    ----------
    hypothesis : Hypothesis
    sample : Sample

    Returns
    -------
    Sample
        A copy that holds only the selected features of `sample`.
    """
    values = sample.values[:, sample.features]
    nuisance = hypothesis.nuisance
    if nuisance.shape[1]:
        coefficients, _, _ = _fit_features(nuisance, hypothesis.rows, sample)
        values[hypothesis.rows] -= nuisance @ coefficients.T
    return Sample(values, np.arange(values.shape[1]))

"""Upper bounds on the z scores of all leave-one-out fits, for about the cost of one fit.

Omitting a row changes the inverse of X'WX by a matrix of rank 1 (Sherman and Morrison 1950). So the effect
and its covariance follow from the full fit, in a time that does not depend on the number of rows. The root of
their Wald statistic bounds |z|, and only features with a high bound can be the peak of a leave-one-out fit.

In this module the last two axes of an array are features (or patterns) and omitted rows.
"""

import numpy as np

from mbfmri.stats.linear import Chunk, Hypothesis, Sample, iterate_chunks

# Downdating subtracts sums of squares, so its rounding error is relative to those of the full fit.
_SQUARES_TOLERANCE = 1e-9
_BOUND_TOLERANCE = 1e-6


def bound_leave_one_out_z(hypothesis: Hypothesis, sample: Sample) -> np.ndarray:
    """Bound the z of `linear.estimate_contrast` when any one row, or none, is missing.

    Parameters
    ----------
    hypothesis, sample
        The model and the data.

    Returns
    -------
    array of shape (n_features, 2)
        Upper bounds on z and, for a t test, on -z. They are at least 0, and may be infinite.
    """
    with np.errstate(all="ignore"):  # a fit that is not testable may give any bound
        bounds = [_bound_chunk(hypothesis, chunk) for chunk in iterate_chunks(hypothesis, sample)]
    return np.concatenate(bounds) * (1 + _BOUND_TOLERANCE) + _BOUND_TOLERANCE


def _bound_chunk(hypothesis: Hypothesis, chunk: Chunk) -> np.ndarray:
    effect, covariance = _downdate_chunk(hypothesis, chunk)
    root = np.sqrt(_compute_wald(effect, covariance))
    if hypothesis.is_signed:
        root = np.copysign(root, effect[0])
    return np.column_stack([np.fmax.reduce(sign * root, axis=1, initial=0) for sign in (1, -1)])


def _append_null_row(values: np.ndarray) -> np.ndarray:
    """Append a row of zeros, on the last axis, whose omission leaves the full fit."""
    return np.concatenate([values, np.zeros((*values.shape[:-1], 1))], axis=-1)


def _downdate_chunk(hypothesis: Hypothesis, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    """Return the effect (rank, n_features, n_rows + 1) and its covariance (rank, rank, ...) without a row."""
    coefficients, residuals = chunk.fit_basis(hypothesis.design, chunk.inverse_gram)
    weighted_residuals = _append_null_row(chunk.weights * residuals)
    squares = weighted_residuals * _append_null_row(residuals)
    predictors = _append_null_row(hypothesis.design.T)
    patterns = chunk.pattern_indices
    pattern_weights = np.empty((len(chunk.df), len(hypothesis.rows)))
    pattern_weights[patterns] = chunk.weights
    pattern_weights = _append_null_row(pattern_weights)

    # Omitting a row moves the coefficients by minus its direction times its step.
    directions = chunk.inverse_gram @ predictors
    inflation = 1 / (1 - pattern_weights * (directions * predictors).sum(axis=1))  # 1 / (1 - leverage)
    gains = pattern_weights * inflation
    steps = weighted_residuals * inflation[patterns]
    effect_directions = (hypothesis.contrast @ directions).swapaxes(0, 1)
    effect = (hypothesis.contrast @ coefficients.T)[..., None] - effect_directions[:, patterns] * steps

    covariance = np.zeros((len(effect), *effect.shape))
    for group, is_member in enumerate(_append_null_row(hypothesis.membership.T)):
        gram_directions = chunk.grams[:, group] @ directions
        curvatures = (directions * gram_directions).sum(axis=1)
        is_omitted = is_member * (pattern_weights > 0)
        df = chunk.df[:, group, None] - gains * curvatures + is_omitted * (inflation - 2)

        operator_directions = (hypothesis.contrast @ chunk.inverse_gram @ gram_directions).swapaxes(0, 1)
        half_quadratic = (gains * curvatures - is_member * inflation) / 2
        half_update = (gains * effect_directions)[:, None] * (
            operator_directions + half_quadratic * effect_directions
        )
        unit_covariance = np.moveaxis(chunk.unit_covariances[:, group], 0, -1)[..., None]
        unit_covariance = unit_covariance + half_update + half_update.swapaxes(0, 1)

        scores = weighted_residuals @ (predictors * is_member).T
        slopes = np.einsum("bkl,bl->bk", chunk.inverse_gram[patterns], scores) @ predictors
        residual_squares = (squares @ is_member)[:, None] * (1 - _SQUARES_TOLERANCE)
        residual_squares = residual_squares + steps * (2 * slopes + steps * curvatures[patterns])
        residual_squares -= squares * (is_member * inflation**2)[patterns]
        covariance += (unit_covariance / df)[:, :, patterns] * residual_squares.clip(0)
    return effect, covariance


def _compute_wald(effect: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Compute Wald statistics by Gaussian elimination, which gives infinity for a singular covariance."""
    wald = np.zeros(effect.shape[1:])
    while len(effect):
        pivot = np.where(covariance[0, 0] > 0, covariance[0, 0], 0)
        wald += np.nan_to_num(effect[0] ** 2 / pivot, posinf=np.inf)
        multipliers = covariance[1:, 0] / pivot
        effect = effect[1:] - multipliers * effect[0]
        covariance = covariance[1:, 1:] - multipliers[:, None] * covariance[0, 1:]
    return wald

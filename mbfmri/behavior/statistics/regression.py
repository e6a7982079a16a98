"""Linear regression with random effects for participants, by restricted maximum likelihood (REML).

As is usual for mixed models, `x` is the design of the fixed effects and `z` that of the random effects.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from scipy import optimize, stats

from mbfmri.behavior.statistics.classical import Row
from mbfmri.stats.skewed_t import SkewedT, estimate_coefficient_skewness

_INITIAL_RELATIVE_SDS = (0.2, 1, 5)  # of the random effects, over the residual SD
_GRADIENT_TOLERANCE = 0.01


@dataclass(frozen=True)
class RegressionData:
    """The data of one regression.

    Attributes
    ----------
    outcome : array of shape (n_rows,)
    fixed : DataFrame of shape (n_rows, n_terms)
    random : DataFrame of shape (n_rows, n_random_terms)
        It has no columns if each participant has a single row.
    participant_codes : int array of shape (n_rows,)
        Numbered from 0.
    """

    outcome: np.ndarray
    fixed: pd.DataFrame
    random: pd.DataFrame
    participant_codes: np.ndarray


@dataclass(frozen=True)
class _RemlFit:
    """A REML fit. A participant's rows have a covariance proportional to ``I + scaled_z @ scaled_z.T``."""

    coefficients: np.ndarray
    standard_errors: np.ndarray
    scaled_z: np.ndarray
    has_converged: bool


def fit_mixed_model(data: RegressionData, is_robust: bool) -> list[Row]:
    """Estimate the fixed effects, and test them by t on between-within degrees of freedom.

    Parameters
    ----------
    data
        The outcome and the designs.
    is_robust
        Use the jackknife's standard error and degrees of freedom where they give the wider interval, and
        allow for skewed residuals.

    Returns
    -------
    list of Row
        One for each column of ``data.fixed``.
    """
    x = data.fixed.to_numpy()
    fit = _fit_reml(data.outcome, x, data.random.to_numpy(), data.participant_codes)
    standard_errors = fit.standard_errors
    degrees_of_freedom = _compute_between_within_df(data)
    skewness = np.zeros(x.shape[1])
    if is_robust:
        residuals = data.outcome - x @ fit.coefficients
        skewness = estimate_coefficient_skewness(x, residuals)
        robust_errors, robust_df = _compute_jackknife_errors(
            x, residuals, fit.scaled_z, data.participant_codes
        )
        robust_margins = robust_errors * stats.t.isf(0.025, robust_df)
        is_wider = robust_margins > standard_errors * stats.t.isf(0.025, degrees_of_freedom)
        standard_errors = np.where(is_wider, robust_errors, standard_errors)
        degrees_of_freedom = np.where(is_wider, robust_df, degrees_of_freedom)

    rows = []
    for term, estimate, se, df, term_skewness in zip(
        data.fixed.columns, fit.coefficients, standard_errors, degrees_of_freedom, skewness
    ):
        distribution = SkewedT(df, term_skewness)
        t = estimate / se
        rows.append(
            {
                "term": term,
                "estimate": estimate,
                "se": se,
                "low": estimate - se * distribution.compute_critical_value(1),
                "high": estimate + se * distribution.compute_critical_value(-1),
                "statistic": "t",
                "stat": t,
                "df": df,
                "p": distribution.compute_p(t),
                "converged": fit.has_converged,
            }
        )
    return rows


def compute_participant_products(
    z: np.ndarray, columns: np.ndarray, participant_codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the cross-products that are sufficient statistics for each participant's rows.

    Parameters
    ----------
    z : array of shape (n_rows, n_random_terms)
    columns : array of shape (n_rows, n_columns)
    participant_codes : int array of shape (n_rows,)

    Returns
    -------
    z_z : array of shape (n_participants, n_random_terms, n_random_terms)
    z_columns : array of shape (n_participants, n_random_terms, n_columns)
    """
    row_indices = _list_row_indices(participant_codes)
    z_z = np.array([z[rows].T @ z[rows] for rows in row_indices])
    z_columns = np.array([z[rows].T @ columns[rows] for rows in row_indices])
    return z_z, z_columns


def _list_row_indices(participant_codes: np.ndarray) -> list[np.ndarray]:
    """List the indices of each participant's rows, in the order of the codes."""
    boundaries = np.cumsum(np.bincount(participant_codes))[:-1]
    return np.split(np.argsort(participant_codes, kind="stable"), boundaries)


def _fit_reml(y: np.ndarray, x: np.ndarray, z: np.ndarray, participant_codes: np.ndarray) -> _RemlFit:
    """Minimise the profiled deviance over a Cholesky factor of the random effects' relative covariance.

    That covariance may be singular. There statsmodels' MixedLM can return wrong fixed effects, and report
    convergence.
    """
    row_count, term_count = x.shape
    random_count = z.shape[1]
    basis, triangle = np.linalg.qr(np.column_stack([x, y]))
    z = z / np.sqrt((z**2).mean(axis=0))
    z_z, z_basis = compute_participant_products(z, basis, participant_codes)
    lower_indices = np.tril_indices(random_count)
    multiplicities = np.append(np.ones(term_count), row_count - term_count)

    def unpack_root(elements: np.ndarray) -> np.ndarray:
        root = np.zeros((random_count, random_count))
        root[lower_indices] = elements
        return root

    def evaluate_deviance(elements: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the profiled deviance, its gradient, and the triangular factor of the whitened (x, y)."""
        root = unpack_root(elements)
        z_z_root = z_z @ root
        inner = np.eye(random_count) + root.T @ z_z_root
        inverse_inner = np.linalg.inv(inner)
        cross = root.T @ z_basis
        solution = inverse_inner @ cross
        products = (1 + 1e-14) * np.eye(term_count + 1) - (cross.mT @ solution).sum(axis=0)
        factor = np.linalg.cholesky(products).T
        deviance = np.linalg.slogdet(inner)[1].sum() + 2 * np.log(np.diag(factor)) @ multiplicities
        inverse_factor = np.linalg.inv(factor)
        weights = inverse_factor * multiplicities @ inverse_factor.T
        gradients = z_z_root @ inverse_inner - (z_basis - z_z_root @ solution) @ weights @ solution.mT
        return deviance, 2 * gradients.sum(axis=0)[lower_indices], factor @ triangle

    best_elements = np.empty(0)
    has_converged = True
    if random_count:
        results = []
        for relative_sd in _INITIAL_RELATIVE_SDS:
            start = relative_sd * np.eye(random_count)[lower_indices]
            results.append(
                optimize.minimize(lambda elements: evaluate_deviance(elements)[:2], start, jac=True)
            )
        best_result = min(results, key=lambda result: result.fun)
        best_elements = best_result.x
        has_converged = bool(abs(best_result.jac).max() < _GRADIENT_TOLERANCE)

    _, _, factor = evaluate_deviance(best_elements)
    inverse_x_factor = np.linalg.inv(factor[:-1, :-1])
    residual_norm = abs(factor[-1, -1])
    return _RemlFit(
        coefficients=inverse_x_factor @ factor[:-1, -1],
        standard_errors=np.linalg.norm(inverse_x_factor, axis=1)
        * residual_norm
        / np.sqrt(row_count - term_count),
        scaled_z=z @ unpack_root(best_elements),
        has_converged=has_converged,
    )


def _compute_between_within_df(data: RegressionData) -> np.ndarray:
    """Return each term's degrees of freedom: from participants if the random effects span it, else rows."""
    x = data.fixed.to_numpy()
    z = data.random.to_numpy()
    row_count, term_count = x.shape
    if not z.size:
        return np.full(term_count, row_count - term_count)

    row_indices = _list_row_indices(data.participant_codes)
    residuals = np.vstack([x[rows] - z[rows] @ np.linalg.lstsq(z[rows], x[rows])[0] for rows in row_indices])
    is_spanned = abs(residuals).max(axis=0) < 1e-8 * abs(x).max(axis=0)
    is_participant_level = (data.fixed.groupby(data.participant_codes).nunique() == 1).all()
    between_df = len(row_indices) - max(1, is_participant_level.sum())
    within_df = row_count - len(row_indices) * z.shape[1] - (~is_spanned).sum()
    return np.maximum(1, np.where(is_spanned, between_df, within_df))


def _compute_jackknife_errors(
    x: np.ndarray, residuals: np.ndarray, scaled_z: np.ndarray, participant_codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return leave-one-participant-out standard errors and their degrees of freedom (Hansen 2025).

    The variance components stay fixed.
    """
    basis, triangle = np.linalg.qr(x)
    columns = np.column_stack([basis, residuals])
    z_z, z_columns = compute_participant_products(scaled_z, columns, participant_codes)
    products = np.zeros((len(z_z), columns.shape[1], columns.shape[1]))
    for index, values in enumerate(columns.T):
        np.add.at(products[:, index], participant_codes, values[:, None] * columns)
    products -= z_columns.mT @ np.linalg.solve(np.eye(scaled_z.shape[1]) + z_z, z_columns)

    # In these coordinates the participants' information matrices sum to the identity.
    whitening = np.linalg.inv(np.linalg.cholesky(products[:, :-1, :-1].sum(axis=0)))
    information = whitening @ products[:, :-1, :-1] @ whitening.T
    scores = products[:, :-1, -1] @ whitening.T
    deletions = np.linalg.inv(np.eye(len(whitening)) - information)
    errors = []
    degrees_of_freedom = []
    for contrast in np.linalg.solve(triangle, whitening.T):
        loadings = deletions @ contrast
        projected = np.matvec(information, loadings)
        diagonal = np.vecdot(loadings, projected)
        squared_norms = np.vecdot(projected, projected)
        # The variance estimate is a quadratic form with the matrix diag(diagonal) - projected projected'.
        trace = (diagonal - squared_norms).sum()
        trace_of_square = diagonal @ (diagonal - 2 * squared_norms) + ((projected.T @ projected) ** 2).sum()
        variance = (np.vecdot(loadings, scores) ** 2).sum()
        errors.append(np.sqrt(variance * (contrast @ contrast) / trace))
        degrees_of_freedom.append(trace**2 / trace_of_square)
    return np.array(errors), np.array(degrees_of_freedom)

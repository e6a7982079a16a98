"""The shape of a posterior around its mode: standard errors, the Laplace evidence and draws."""

import math
from dataclasses import dataclass

import numpy as np

from mbfmri.behavior.estimators.discontinuities import has_discontinuity, integrate_posterior
from mbfmri.behavior.estimators.objective import Objective

BOUND_TOLERANCE = 1e-4  # in units of a coordinate's scale
MIN_FLAT_LOADING = 0.1  # the squared loading on flat directions above which a parameter is unidentified
METROPOLIS_STEPS_PER_PARAMETER = 40
MIN_CURVATURE = math.tau  # in units of the bounds' widths; less would give more volume than the box has
RELATIVE_STEP = 2e-3  # of the Hessian's differences, in units of a coordinate's scale
MAX_BOUND_FRACTION = 0.25  # of the distance to a bound, that one step may cover
MIN_STEPS_FROM_BOUND = 20
KINK_TOLERANCE = 0.03  # on the relative change in curvature when the step is doubled
KINK_STEP = 0.5  # in posterior SDs
KINK_ITERATION_COUNT = 4


@dataclass(frozen=True)
class LaplaceApproximation:
    """A normal approximation at a minimum of an objective, in the objective's coordinates.

    Attributes
    ----------
    is_at_bound, is_unidentified : ndarray of bool, shape (n_free_parameters,)
        The coordinates that lie on a bound, and those along which the posterior is flat.
    covariance : ndarray, shape (n_free_parameters, n_free_parameters)
        Zero in the rows and columns of coordinates on a bound.
    log_volume : float
        The logarithm of the posterior's integral divided by its density at the mode.
    """

    is_at_bound: np.ndarray
    is_unidentified: np.ndarray
    covariance: np.ndarray
    log_volume: float

    @property
    def standard_errors(self) -> np.ndarray:
        """The standard error of each coordinate; NaN if it is on a bound or is unidentified."""
        return np.where(self.is_at_bound | self.is_unidentified, np.nan, np.sqrt(np.diag(self.covariance)))


def compute_laplace_approximation(objective: Objective, mode: np.ndarray) -> LaplaceApproximation:
    """Approximate a posterior within its bounds.

    Parameters
    ----------
    objective : Objective
    mode : ndarray, shape (n_free_parameters,)
        A minimum of `objective`.

    Returns
    -------
    LaplaceApproximation
    """
    widths = objective.high - objective.low
    bound_distances = np.minimum(mode - objective.low, objective.high - mode)
    is_at_bound = bound_distances < BOUND_TOLERANCE * objective.scale
    if has_discontinuity(objective, mode):
        return _approximate_by_sampling(objective, mode, is_at_bound)

    interior = np.flatnonzero(~is_at_bound)
    hessian = _compute_hessian(objective, mode, interior, bound_distances)
    interior_covariance, flat_loadings, log_volume = _invert_hessian(hessian, widths[interior])
    covariance = np.zeros((len(mode), len(mode)))
    covariance[np.ix_(interior, interior)] = interior_covariance
    is_unidentified = np.zeros(len(mode), bool)
    is_unidentified[interior] = flat_loadings > MIN_FLAT_LOADING

    for index in np.flatnonzero(is_at_bound).tolist():
        log_volume += math.log(_integrate_from_bound(objective, mode, index))
    return LaplaceApproximation(is_at_bound, is_unidentified, covariance, log_volume)


def _approximate_by_sampling(
    objective: Objective, mode: np.ndarray, is_at_bound: np.ndarray
) -> LaplaceApproximation:
    """Take the covariance and the volume from importance sampling, in place of the Hessian."""
    covariance, log_volume = integrate_posterior(objective, mode)
    widths = objective.high - objective.low
    uniform_precision = np.diag(12 / widths**2)  # which the bounds alone give
    _, flat_loadings, _ = _invert_hessian(np.linalg.inv(covariance) - uniform_precision, widths)
    is_unidentified = (flat_loadings > MIN_FLAT_LOADING) & ~is_at_bound
    covariance *= np.outer(~is_at_bound, ~is_at_bound)
    return LaplaceApproximation(is_at_bound, is_unidentified, covariance, log_volume)


def _invert_hessian(hessian: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the covariance, each coordinate's squared loading on flat directions, and the log volume."""
    width_products = np.outer(widths, widths)
    eigenvalues, eigenvectors = np.linalg.eigh(hessian * width_products)
    is_flat_direction = eigenvalues < MIN_CURVATURE
    eigenvalues = np.maximum(eigenvalues, MIN_CURVATURE)
    covariance = (eigenvectors / eigenvalues) @ eigenvectors.T * width_products
    flat_loadings = (eigenvectors[:, is_flat_direction] ** 2).sum(axis=1)
    log_volume = float(np.log(math.tau / eigenvalues).sum() / 2 + np.log(widths).sum())
    return covariance, flat_loadings, log_volume


def _integrate_from_bound(objective: Objective, mode: np.ndarray, index: int) -> float:
    """Integrate the relative density along a coordinate that is on a bound, where it is not quadratic."""
    low = objective.low[index]
    high = objective.high[index]
    distances = (high - low) * np.r_[0, np.geomspace(1e-6, 1, 60)]
    points = np.tile(mode, (len(distances), 1))
    if mode[index] - low <= high - mode[index]:
        points[:, index] = low + distances
    else:
        points[:, index] = high - distances
    costs = objective.compute_costs(points)
    return float(np.trapezoid(np.exp(costs.min() - costs), distances))


def _compute_hessian(
    objective: Objective, mode: np.ndarray, indices: np.ndarray, bound_distances: np.ndarray
) -> np.ndarray:
    """Compute the Hessian among the coordinates `indices` by central differences.

    A model that takes a maximum or clips a value has kinks, and a mode often lies on one. A short step across
    a kink gives a curvature that is inversely proportional to the step, so the steps are then lengthened.
    If that iteration would shrink them, as at a very steep slope, the short steps are kept.
    """
    if not len(indices):
        return np.zeros((0, 0))
    distances = bound_distances[indices]
    step_sizes = np.minimum(RELATIVE_STEP * objective.scale[indices], MAX_BOUND_FRACTION * distances)
    differences = _compute_second_differences(objective, mode, indices, np.diag(step_sizes))
    local_hessian = np.where(np.isfinite(differences), differences, 0) / np.outer(step_sizes, step_sizes)
    if not _has_kink(objective, mode, indices, step_sizes, distances):
        return local_hessian

    widths = (objective.high - objective.low)[indices]
    hessian = local_hessian
    for _ in range(KINK_ITERATION_COUNT):
        covariance, _, _ = _invert_hessian(hessian, widths)
        steps = _make_wide_steps(covariance, distances)
        differences = _compute_second_differences(objective, mode, indices, steps)
        if not np.isfinite(differences).all():  # a step has reached the model's invalid region
            break
        inverse_steps = np.linalg.inv(steps)
        hessian = inverse_steps @ differences @ inverse_steps.T
        is_step_shortened = np.diag(hessian) * step_sizes**2 > KINK_STEP**2
        if is_step_shortened.any():
            return local_hessian
    return hessian


def _compute_second_differences(
    objective: Objective, mode: np.ndarray, indices: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Estimate ``steps @ hessian @ steps.T`` among `indices`, for a square matrix with a step in each row."""
    full_steps = np.zeros((len(indices), len(mode)))
    full_steps[:, indices] = steps
    rows, columns = np.triu_indices(len(indices))
    corners = []
    for row_sign, column_sign in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        corners.append(mode + row_sign * full_steps[rows] + column_sign * full_steps[columns])
    corner_costs = objective.compute_costs(np.concatenate(corners)).reshape(4, -1)
    differences = np.empty_like(steps)
    differences[rows, columns] = [1, -1, -1, 1] @ corner_costs / 4
    differences[columns, rows] = differences[rows, columns]
    return differences


def _has_kink(
    objective: Objective, mode: np.ndarray, indices: np.ndarray, step_sizes: np.ndarray, distances: np.ndarray
) -> bool:
    """Return whether the curvature along one of `indices` depends on the length of the step."""
    steps = np.eye(len(mode))[indices] * step_sizes[:, None]
    points = mode + np.multiply.outer([-2, -1, 0, 1, 2], steps)
    costs = objective.compute_costs(points.reshape(-1, len(mode))).reshape(5, -1)
    # Next to a bound, a prior's logarithm also changes the curvature.
    is_tested = np.isfinite(costs).all(axis=0) & (distances > MIN_STEPS_FROM_BOUND * step_sizes)
    short_difference = [0, 1, -2, 1, 0] @ costs[:, is_tested]
    long_difference = [0.25, 0, -0.5, 0, 0.25] @ costs[:, is_tested]
    widths = (objective.high - objective.low)[indices]
    flat_difference = MIN_CURVATURE * (step_sizes / widths)[is_tested] ** 2
    tolerance = KINK_TOLERANCE * np.maximum(abs(long_difference), flat_difference)
    return bool((abs(short_difference - long_difference) > tolerance).any())


def _make_wide_steps(covariance: np.ndarray, bound_distances: np.ndarray) -> np.ndarray:
    """Make steps, as rows, that are uncorrelated under `covariance` and stay within the bounds."""
    # The coordinate that is closest to a bound comes first in the factor, so that it shortens only one step.
    order = np.argsort(bound_distances / np.sqrt(np.diag(covariance)))
    steps = np.empty_like(covariance)
    steps[:, order] = KINK_STEP * np.linalg.cholesky(covariance[np.ix_(order, order)], upper=True)
    excess = np.max(abs(steps) / (MAX_BOUND_FRACTION * bound_distances), axis=1, keepdims=True)
    return np.asarray(steps / np.maximum(excess, 1))


def sample_metropolis(
    objective: Objective, mode: np.ndarray, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw from a posterior as the ends of short Metropolis chains, which respect its bounds and skew.

    Parameters
    ----------
    objective : Objective
    mode : ndarray, shape (n_free_parameters,)
        The start of every chain. The Laplace approximation there shapes the proposals.
    draw_count : int
    rng : Generator

    Returns
    -------
    ndarray, shape (draw_count, n_free_parameters)
        In the objective's coordinates.
    """
    mode = np.clip(mode, objective.low, objective.high)
    approximation = compute_laplace_approximation(objective, mode)
    bound_variances = np.where(approximation.is_at_bound, (objective.scale / 2) ** 2, 0)
    cholesky = np.linalg.cholesky(approximation.covariance + np.diag(bound_variances))
    chains = np.tile(mode, (draw_count, 1))
    costs = objective.compute_costs(chains)
    for iteration in range(METROPOLIS_STEPS_PER_PARAMETER * len(mode)):
        step_size = (2.4 if iteration % 2 else 1.0) / math.sqrt(len(mode))
        proposals = chains + step_size * rng.standard_normal(chains.shape) @ cholesky.T
        is_within_bounds = ((proposals >= objective.low) & (proposals <= objective.high)).all(axis=1)
        proposal_costs = objective.compute_costs(np.where(is_within_bounds[:, None], proposals, chains))
        is_accepted = is_within_bounds & (proposal_costs - costs < rng.exponential(size=draw_count))
        chains[is_accepted] = proposals[is_accepted]
        costs[is_accepted] = proposal_costs[is_accepted]
    return chains

"""The compiled objective and multi-start optimiser, shared by all models.

Importing this module compiles it, or loads it from numba's cache. The functions share these arguments:

compute_loglik
    The result of `CompiledModel.compile`.
problem
    ``(flat_params, assignments, flat_trials, flat_signals)``, which `Objective` assembles.
coordinates
    Records of shape (n_free_parameters,), with the fields `OBJECTIVE_FIELDS` and `SEARCH_FIELDS`.
hessian, cholesky
    Arrays of shape (n_free_parameters, n_free_parameters).

The vectors are fields of one array, and the compiled code allocates nothing, since that compiles faster.
"""

import math
from typing import Any

import numpy as np
from numba import float64, from_dtype, int64, njit, types

from mbfmri.behavior.priors import LogDensityCoefficients
from mbfmri.jit import can_cache

# If width is positive, x is a logit and the model reads origin + width * logistic(x).
OBJECTIVE_FIELDS = ("low", "high", "scale", "origin", "width", *LogDensityCoefficients._fields)
# The cost is always evaluated at candidate.
SEARCH_FIELDS = ("x", "candidate", "gradient", "gradient_change", "predicted_change", "step", "is_active")

MAX_LINE_SEARCH_STEPS = 25
ARMIJO_FRACTION = 1e-4
MAX_STALLS = 2
MIN_HESSIAN_SCALING = 0.5
# Every fifth start converges almost fully, in case a better minimum lies close to the best one.
STRICT_START_INTERVAL = 5

_COORDINATE_DTYPE = np.dtype([(name, float) for name in OBJECTIVE_FIELDS + SEARCH_FIELDS], align=True)
_CAN_CACHE = can_cache(lambda: None)  # the cache directory depends only on the source file
_VECTOR = float64[::1]
_MATRIX = float64[:, ::1]
_LOGLIK_FUNCTION = types.FunctionType(float64(_VECTOR, _VECTOR, _VECTOR))
_PROBLEM = types.Tuple((_VECTOR, int64[:, ::1], _VECTOR, _VECTOR))
_COORDINATES = from_dtype(_COORDINATE_DTYPE)[::1]
_SIGNATURE = int64(
    _LOGLIK_FUNCTION, _PROBLEM, _COORDINATES, _MATRIX, _MATRIX, _MATRIX, _VECTOR, types.boolean
)
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_compile_helper = njit(no_cpython_wrapper=True, **_OPTIONS)


@_compile_helper
def _compute_cost(compute_loglik: Any, problem: Any, coordinates: Any) -> float:
    """Compute the negative log posterior at ``candidate``, which is infinite where it is undefined."""
    flat_params, assignments, flat_trials, flat_signals = problem
    for row in range(len(assignments)):
        coordinate = coordinates[assignments[row, 1]]
        value = coordinate.candidate
        if coordinate.width > 0:
            value = coordinate.origin + coordinate.width / (1 + math.exp(-value))
        flat_params[assignments[row, 0]] = value
    logpost = compute_loglik(flat_params, flat_trials, flat_signals)
    for coordinate in coordinates:
        value = coordinate.candidate
        logpost += coordinate.constant + value * (coordinate.linear + value * coordinate.square)
        if coordinate.log != 0:
            logpost += coordinate.log * math.log(value)
        if coordinate.log_complement != 0:
            logpost += coordinate.log_complement * math.log(1 - value)
    if not math.isfinite(logpost):
        return math.inf
    return -logpost


@_compile_helper
def _update_gradient(compute_loglik: Any, problem: Any, coordinates: Any, cost: float) -> None:
    """Set ``gradient`` at ``x`` by forward differences, or backward ones at an upper bound."""
    for coordinate in coordinates:
        coordinate.candidate = coordinate.x
    for coordinate in coordinates:
        increment = 1e-7 * coordinate.scale
        coordinate.candidate = coordinate.x + increment
        if coordinate.candidate > coordinate.high:
            coordinate.candidate = coordinate.x - increment
        cost_change = _compute_cost(compute_loglik, problem, coordinates) - cost
        slope = cost_change / (coordinate.candidate - coordinate.x)
        if not math.isfinite(slope):
            slope = 0.0
        coordinate.gradient_change = slope - coordinate.gradient
        coordinate.gradient = slope
        coordinate.candidate = coordinate.x


@_compile_helper
def _solve_newton_step(coordinates: Any, hessian: Any, cholesky: Any) -> None:
    """Set ``step``, decoupling the coordinates whose bound is active (Bertsekas, 1982)."""
    n = len(coordinates)
    for i in range(n):
        coordinate = coordinates[i]
        distance = coordinate.high - coordinate.x
        if coordinate.gradient > 0:
            distance = coordinate.x - coordinate.low
        coordinate.is_active = distance < 1e-3 * coordinate.scale

        diagonal = hessian[i, i]
        min_diagonal = 1e-12 * diagonal
        residual = -coordinate.gradient
        for j in range(i):  # row i of the factor, and of the forward substitution
            other = coordinates[j]
            value = hessian[i, j]
            if coordinate.is_active + other.is_active > 0:
                value = 0.0
            for k in range(j):
                value -= cholesky[i, k] * cholesky[j, k]
            value /= cholesky[j, j]
            cholesky[i, j] = value
            diagonal -= value * value
            residual -= value * other.step
        pivot = math.sqrt(max(diagonal, min_diagonal))
        cholesky[i, i] = pivot
        coordinate.step = residual / pivot

    for i in range(n - 1, -1, -1):  # back substitution
        coordinate = coordinates[i]
        for k in range(i + 1, n):
            coordinate.step -= cholesky[k, i] * coordinates[k].step
        coordinate.step /= cholesky[i, i]


@_compile_helper
def _search_line(compute_loglik: Any, problem: Any, coordinates: Any, cost: float) -> float:
    """Backtrack along the projection of ``step`` on the bounds. Return the cost at ``candidate``, or inf."""
    length = 1.0
    for coordinate in coordinates:
        length = min(length, 2 * max(coordinate.scale, abs(coordinate.x)) / abs(coordinate.step))
    for _ in range(MAX_LINE_SEARCH_STEPS):
        slope = 0.0
        for coordinate in coordinates:
            low = coordinate.low
            high = coordinate.high
            # Where the prior vanishes at a bound, one step covers at most 90% of the distance to it.
            if coordinate.log > 0:
                low = max(low, 0.1 * coordinate.x)
            if coordinate.log_complement > 0:
                high = min(high, 1 - 0.1 * (1 - coordinate.x))
            coordinate.candidate = min(max(coordinate.x + length * coordinate.step, low), high)
            slope += coordinate.gradient * (coordinate.candidate - coordinate.x)
        shrinkage = 0.3
        if slope < 0:
            new_cost = _compute_cost(compute_loglik, problem, coordinates)
            if new_cost <= cost + ARMIJO_FRACTION * slope:
                return new_cost
            quadratic_minimum = -slope / (2 * (new_cost - cost - slope))
            shrinkage = min(max(quadratic_minimum, 0.1), 0.5)
        length *= shrinkage
    return math.inf


@_compile_helper
def _is_in_same_basin(
    compute_loglik: Any,
    problem: Any,
    coordinates: Any,
    cost: float,
    best_point: Any,
    best_cost: float,
    is_strict: bool,
) -> bool:
    """Return whether ``x`` is close to the best minimum, and the cost is convex between the two."""
    max_excess_cost = 0.05 if is_strict else 3.0
    max_distance = 0.2 if is_strict else 2.0
    excess_cost = cost - best_cost
    if not 0 <= excess_cost < max_excess_cost:
        return False
    for i in range(len(coordinates)):
        coordinate = coordinates[i]
        best_x = best_point[i]
        if abs(coordinate.x - best_x) > max_distance * coordinate.scale:
            return False
        coordinate.candidate = (coordinate.x + best_x) / 2
    return 0 <= _compute_cost(compute_loglik, problem, coordinates) - best_cost <= 0.5 * excess_cost


@_compile_helper
def _reset_hessian(coordinates: Any, hessian: Any) -> None:
    """Make `hessian` diagonal, so that the next step is at most half of each coordinate's scale."""
    for i in range(len(coordinates)):
        for j in range(len(coordinates)):
            hessian[i, j] = 0.0
        coordinate = coordinates[i]
        scale = coordinate.scale
        hessian[i, i] = (2 + 2 * abs(coordinate.gradient) * scale) / (scale * scale)


@_compile_helper
def _update_hessian(coordinates: Any, hessian: Any) -> bool:
    """Apply the BFGS update with Powell's damping. Return whether `hessian` is still positive definite.

    A Hessian that overestimates the curvature along ``step`` is first scaled down as a whole (Al-Baali,
    1998), because the update alone corrects only one direction in each iteration.
    """
    n = len(coordinates)
    predicted_curvature = 0.0
    curvature = 0.0
    for i in range(n):
        coordinate = coordinates[i]
        coordinate.predicted_change = 0.0
        for j in range(n):
            coordinate.predicted_change += hessian[i, j] * coordinates[j].step
        predicted_curvature += coordinate.step * coordinate.predicted_change
        curvature += coordinate.step * coordinate.gradient_change

    scaling = 1.0
    if 0 < curvature < predicted_curvature:
        scaling = max(curvature / predicted_curvature, MIN_HESSIAN_SCALING)
    scaled_curvature = scaling * predicted_curvature
    if curvature < 0.2 * scaled_curvature:
        weight = 0.8 * scaled_curvature / (scaled_curvature - curvature)
        for coordinate in coordinates:
            scaled_change = scaling * coordinate.predicted_change
            coordinate.gradient_change = weight * coordinate.gradient_change + (1 - weight) * scaled_change
        curvature = 0.2 * scaled_curvature

    for i in range(n):
        row = coordinates[i]
        for j in range(n):
            column = coordinates[j]
            added = row.gradient_change * column.gradient_change / curvature
            removed = row.predicted_change * column.predicted_change / predicted_curvature
            hessian[i, j] = scaling * (hessian[i, j] - removed) + added
    return predicted_curvature > 0


@njit(inline="always")  # or LLVM would optimise all the helpers once more, within this function
def _minimize_bfgs(
    compute_loglik: Any,
    problem: Any,
    coordinates: Any,
    hessian: Any,
    cholesky: Any,
    cost: float,
    best_point: Any,
    best_cost: float,
    is_strict: bool,
) -> float:
    """Move ``x``, where the objective is `cost`, to a minimum by projected BFGS. Return the cost there.

    The search ends early in the basin of `best_point`, the best minimum so far, and then returns `best_cost`.
    That is infinite if there is no minimum yet.
    """
    has_moved = True
    needs_reset = True
    stall_count = 0
    for _ in range(200 + 20 * len(coordinates)):
        if has_moved:
            _update_gradient(compute_loglik, problem, coordinates, cost)
        if not needs_reset:
            needs_reset = not _update_hessian(coordinates, hessian)
        if needs_reset:
            _reset_hessian(coordinates, hessian)
        _solve_newton_step(coordinates, hessian, cholesky)
        new_cost = _search_line(compute_loglik, problem, coordinates, cost)
        has_moved = new_cost < math.inf
        if not has_moved:
            if needs_reset or stall_count > 0:
                break
            needs_reset = True
            continue
        needs_reset = False

        # Only a start that improves on the best minimum needs full precision.
        tolerance = 1e-9 if new_cost < best_cost else 1e-5
        if cost - new_cost < tolerance:
            stall_count += 1
        else:
            stall_count = 0
        cost = new_cost
        for coordinate in coordinates:
            coordinate.step = coordinate.candidate - coordinate.x
            coordinate.x = coordinate.candidate
        if _is_in_same_basin(compute_loglik, problem, coordinates, cost, best_point, best_cost, is_strict):
            return best_cost
        if stall_count == MAX_STALLS:
            break
    return cost


@njit(_SIGNATURE, cache=_CAN_CACHE, nogil=True, **_OPTIONS)
def _visit_points(
    compute_loglik: Any,
    problem: Any,
    coordinates: Any,
    hessian: Any,
    cholesky: Any,
    points: Any,
    costs: Any,
    should_minimize: bool,
) -> int:
    """Fill `costs`, and return the index of the lowest. See `minimize_multistart`."""
    best_index = 0
    best_cost = math.inf
    for index in range(len(points)):
        for i in range(len(coordinates)):
            coordinate = coordinates[i]
            coordinate.x = points[index, i]
            coordinate.candidate = coordinate.x
        cost = _compute_cost(compute_loglik, problem, coordinates)
        if should_minimize and cost < math.inf:
            is_strict = index % STRICT_START_INTERVAL == 0
            best_point = points[best_index]
            cost = _minimize_bfgs(
                compute_loglik,
                problem,
                coordinates,
                hessian,
                cholesky,
                cost,
                best_point,
                best_cost,
                is_strict,
            )
            for i in range(len(coordinates)):
                points[index, i] = coordinates[i].x
        costs[index] = cost
        if cost < best_cost:
            best_index = index
            best_cost = cost
    return best_index


def minimize_multistart(
    compute_loglik: Any, problem: Any, objective_rows: np.ndarray, points: np.ndarray, should_minimize: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate or minimise the objective from several points.

    Parameters
    ----------
    compute_loglik, problem
        See the module's docstring.
    objective_rows : ndarray, shape (n_free_parameters, 10)
        The values of `OBJECTIVE_FIELDS`.
    points : ndarray, shape (n_points, n_free_parameters)
        Moved in place if `should_minimize`.
    should_minimize : bool

    Returns
    -------
    best_point : ndarray, shape (n_free_parameters,)
        The row of `points` with the lowest cost.
    costs : ndarray, shape (n_points,)
    """
    parameter_count = len(objective_rows)
    cells = np.zeros((parameter_count, len(OBJECTIVE_FIELDS + SEARCH_FIELDS)))
    cells[:, : len(OBJECTIVE_FIELDS)] = objective_rows
    coordinates = cells.ravel().view(_COORDINATE_DTYPE)
    hessian, cholesky = np.empty((2, parameter_count, parameter_count))
    costs = np.empty(len(points))
    best_index = _visit_points(
        compute_loglik, problem, coordinates, hessian, cholesky, points, costs, should_minimize
    )
    return points[best_index], costs

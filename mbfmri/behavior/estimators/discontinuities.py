"""Detecting and integrating a posterior with discontinuities, whose curvature says nothing about its width.

A greedy choice rule is the usual cause: the likelihood jumps wherever the best option on a trial changes.
"""

import math
from dataclasses import dataclass

import numpy as np
lazy from scipy import special, stats

from mbfmri.behavior.estimators.objective import Objective
from mbfmri.rng import make_rng

_SCAN_DISTANCES = np.geomspace(1 / 32, 2, 4)  # from the mode, in units of a coordinate's scale
_MAX_COST_INCREASE = 2.0  # over the mode's cost; a jump at a lower density has little effect
_MIN_JUMP = 0.7  # in the log posterior
_BISECTION_COUNT = 30
_PROPOSAL_DF = 5
_ADAPTATION_COUNT = 14
_ADAPTATION_DRAW_COUNT = 1000
_FINAL_DRAW_COUNT = 16_000
_MIN_EFFECTIVE_DRAW_COUNT = 100  # in each adaptation
_TEMPERING_FACTOR = 0.7


def has_discontinuity(objective: Objective, mode: np.ndarray) -> bool:
    """Return whether the cost jumps near `mode`, along any coordinate.

    Intervals over which the cost changes much are bisected. Only those that contain a jump remain.
    """
    if not len(mode):
        return False
    offsets = np.r_[-_SCAN_DISTANCES[::-1], 0, _SCAN_DISTANCES]
    points = mode + np.multiply.outer(offsets, np.diag(objective.scale))
    points = points.clip(objective.low, objective.high)
    costs = objective.compute_costs(points.reshape(-1, len(mode))).reshape(len(offsets), -1)
    max_cost = costs[len(_SCAN_DISTANCES), 0] + _MAX_COST_INCREASE

    # The first axis runs along a line, and the second over lines.
    for _ in range(_BISECTION_COUNT):
        lower_costs = np.minimum(costs[:-1], costs[1:])
        upper_costs = np.maximum(costs[:-1], costs[1:])
        is_steep = (lower_costs < max_cost) & (upper_costs > lower_costs + _MIN_JUMP)
        if not is_steep.any():
            return False
        starts = points[:-1][is_steep]
        ends = points[1:][is_steep]
        points = np.stack([starts, (starts + ends) / 2, ends])
        costs = np.stack([costs[:-1][is_steep], objective.compute_costs(points[1]), costs[1:][is_steep]])

    # An infinite cost marks a bound or a model's invalid region, and not a jump within the posterior.
    finite_costs = costs[:, np.isfinite(costs).all(axis=0)]
    return bool((abs(np.diff(finite_costs, axis=0)) > _MIN_JUMP).any())


def integrate_posterior(objective: Objective, mode: np.ndarray) -> tuple[np.ndarray, float]:
    """Integrate a posterior by adaptive importance sampling, with fixed random numbers.

    The proposal is on the logit of each position between the bounds, so that no draw falls outside them.
    The final draws include the wide initial proposal, because the adapted one can miss a low, wide tail.

    Parameters
    ----------
    objective : Objective
    mode : ndarray, shape (n_free_parameters,)

    Returns
    -------
    covariance : ndarray, shape (n_free_parameters, n_free_parameters)
    log_volume : float
        The logarithm of the posterior's integral divided by its density at `mode`.
    """
    rng = make_rng(0, "importance sampling")
    widths = objective.high - objective.low
    margins = np.minimum(objective.scale / widths, 0.5)  # a mode on a bound has no logit
    positions = np.clip((mode - objective.low) / widths, margins, 1 - margins)
    logit_sds = margins / (positions * (1 - positions))
    initial_proposal = _Proposal(special.logit(positions), np.diag(logit_sds))
    proposal = initial_proposal
    for _ in range(_ADAPTATION_COUNT):
        logits, log_weights = _draw_weighted(objective, [proposal], _ADAPTATION_DRAW_COUNT, rng)
        mean, covariance = _compute_moments(logits, _temper_weights(log_weights))
        proposal = _Proposal(mean, np.linalg.cholesky(covariance))

    logits, log_weights = _draw_weighted(objective, [initial_proposal, proposal], _FINAL_DRAW_COUNT, rng)
    _, covariance = _compute_moments(_convert_to_points(objective, logits), special.softmax(log_weights))
    log_integral = special.logsumexp(log_weights) - math.log(_FINAL_DRAW_COUNT)
    return covariance, float(log_integral + objective.compute_costs(mode[None])[0])


@dataclass(frozen=True)
class _Proposal:
    """A multivariate t distribution, with the Cholesky factor of its scale matrix."""

    mean: np.ndarray
    cholesky: np.ndarray

    def sample(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        draws = stats.multivariate_t.rvs(0 * self.mean, df=_PROPOSAL_DF, size=draw_count, random_state=rng)
        return np.asarray(self.mean + draws.reshape(draw_count, -1) @ self.cholesky.T)

    def compute_log_densities(self, logits: np.ndarray) -> np.ndarray:
        draws = np.linalg.solve(self.cholesky, (logits - self.mean).T).T
        log_densities = stats.multivariate_t.logpdf(draws, 0 * self.mean, df=_PROPOSAL_DF)
        return np.asarray(log_densities - np.log(np.diag(self.cholesky)).sum())


def _draw_weighted(
    objective: Objective, proposals: list[_Proposal], draw_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw equally from `proposals`, and return the logits of positive density with their log weights."""
    logits = np.concatenate([proposal.sample(draw_count // len(proposals), rng) for proposal in proposals])
    component_densities = [proposal.compute_log_densities(logits) for proposal in proposals]
    log_densities = special.logsumexp(component_densities, axis=0) - math.log(len(proposals))
    widths = objective.high - objective.low
    log_slopes = np.log(widths) + special.log_expit(logits) + special.log_expit(-logits)
    costs = objective.compute_costs(_convert_to_points(objective, logits))
    log_weights = log_slopes.sum(axis=1) - costs - log_densities
    is_possible = np.isfinite(log_weights)
    return logits[is_possible], log_weights[is_possible]


def _convert_to_points(objective: Objective, logits: np.ndarray) -> np.ndarray:
    return np.asarray(objective.low + (objective.high - objective.low) * special.expit(logits))


def _temper_weights(log_weights: np.ndarray) -> np.ndarray:
    """Normalise the weights, flattened until enough draws contribute to keep the proposal from collapsing."""
    min_effective_count = min(_MIN_EFFECTIVE_DRAW_COUNT, len(log_weights) / 2)
    weights = special.softmax(log_weights)
    while weights @ weights * min_effective_count > 1:
        log_weights = _TEMPERING_FACTOR * log_weights
        weights = special.softmax(log_weights)
    return weights


def _compute_moments(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = weights @ points
    deviations = points - mean
    return mean, deviations.T * weights @ deviations

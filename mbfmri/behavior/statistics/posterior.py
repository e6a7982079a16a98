"""Participants' posteriors under a population prior that is estimated under a test's null hypothesis.

An estimate from noisy choices lies closer to the prior's centre, or without a prior closer to the middle of
the bounds, so anything that predicts choice noise also predicts the estimate. The posterior mean under
the true population prior has no such bias: its expectation is the population mean at every noise level.
That prior is estimated here by expectation-maximisation (Huys et al. 2011), with an importance-sampling
E-step. The draws are made once for a model, and reweighted for each hypothesis. A participant is sampled
again when the prior has moved too far for that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
lazy from scipy.special import ndtri, softmax
lazy from scipy.stats import qmc

from mbfmri.behavior.estimators.laplace import compute_laplace_approximation
from mbfmri.behavior.estimators.objective import LOGIT_LIMIT, Objective
from mbfmri.behavior.likelihood import Likelihood
from mbfmri.behavior.parameters import (
    FreeParameter,
    convert_from_logits,
    convert_to_logits,
    sample_initial_values,
)
from mbfmri.parallel import parallel_map
from mbfmri.rng import make_rng

ADAPTATION_COUNT = 2  # rounds that move the proposals toward the population prior
DRAWS_PER_PARAMETER = 128
START_COUNT = 3
MIN_EFFECTIVE_DRAWS = 40
MAX_ITERATIONS = 200
TOLERANCE = 0.005  # on the change in the prior's mean and SD, in units of its SD
# The proposal is an equal mixture of the Laplace approximation at these multiples of its SD.
PROPOSAL_SCALES = np.array([1.0, 1.0, 1.3, 2.0])


@dataclass(frozen=True)
class PosteriorDraws:
    """Importance samples of each participant's parameters.

    Attributes
    ----------
    likelihoods
        Each participant's likelihood.
    sample
        Draws again for a likelihood and a prior's mean and SD.
    logits : array of shape (n_participants, n_draws, n_parameters)
        The logit of each value's position between its bounds.
    log_ratios : array of shape (n_participants, n_draws)
        The log-likelihood minus the log density of the proposal.
    prior_mean, prior_sd : array of shape (n_parameters,)
        The population prior on the logits, without predictors.
    default_variance : array of shape (n_parameters,)
        The variance of the logits under the model's own priors.
    """

    likelihoods: Sequence[Likelihood]
    sample: Callable[[tuple[Likelihood, np.ndarray, np.ndarray]], tuple[np.ndarray, np.ndarray]]
    logits: np.ndarray
    log_ratios: np.ndarray
    prior_mean: np.ndarray
    prior_sd: np.ndarray
    default_variance: np.ndarray

    @property
    def parameters(self) -> tuple[FreeParameter, ...]:
        """The model's free parameters."""
        return self.likelihoods[0].free_parameters

    def select_participants(self, indices: np.ndarray) -> Self:
        """Return the draws of the participants at `indices`."""
        likelihoods = [self.likelihoods[index] for index in indices]
        return replace(
            self, likelihoods=likelihoods, logits=self.logits[indices], log_ratios=self.log_ratios[indices]
        )


def sample_posteriors(likelihoods: Sequence[Likelihood], seed: int) -> PosteriorDraws:
    """Draw importance samples for each participant, with proposals adapted to the population prior.

    Parameters
    ----------
    likelihoods
        One for each participant, all of one model.
    seed
        Seeds the draws.

    Returns
    -------
    PosteriorDraws
    """
    parameters = likelihoods[0].free_parameters
    default_values = sample_initial_values(parameters, 4000, np.random.default_rng(0), uniform_fraction=0)
    default_logits = convert_to_logits(parameters, default_values)
    default_variance = default_logits.var(axis=0)
    mean = default_logits.mean(axis=0)
    sd = np.sqrt(default_variance)
    exponent = math.ceil(math.log2(DRAWS_PER_PARAMETER * len(parameters)))
    sobol_points = qmc.Sobol(len(parameters), rng=make_rng(seed, "sobol")).random_base2(exponent)
    intercept = np.ones((len(likelihoods), 1))
    for round_index in range(ADAPTATION_COUNT + 1):
        is_adapting = round_index < ADAPTATION_COUNT
        draw_count = len(sobol_points) // 4 if is_adapting else len(sobol_points)
        sample = partial(_sample_participant, points=sobol_points[:draw_count], seed=seed)
        samples = parallel_map(sample, [(likelihood, mean, sd) for likelihood in likelihoods])
        logits, log_ratios = map(np.array, zip(*samples))
        draws = PosteriorDraws(likelihoods, sample, logits, log_ratios, mean, sd, default_variance)
        if is_adapting:
            _, _, means, sd = _fit_prior(
                draws, intercept, np.zeros(len(parameters), bool), np.eye(len(parameters))
            )
            mean = means[0]
    return draws


def _sample_participant(
    task: tuple[Likelihood, np.ndarray, np.ndarray], points: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return one participant's logits and log ratios, from randomly shifted quasi-random `points`."""
    likelihood, mean, sd = task
    rng = make_rng(seed, "posterior", likelihood.participant_id)
    objective = Objective.in_logits(likelihood, mean, sd)
    mode, _ = objective.minimize(np.vstack([mean, rng.normal(mean, sd, (START_COUNT - 1, len(mean)))]))
    # In units of the prior's SD. Along a ridge the Laplace variance diverges, so it is limited.
    covariance = compute_laplace_approximation(objective, mode).covariance
    variances, axes = np.linalg.eigh(covariance / np.outer(sd, sd))
    root = sd[:, None] * axes * np.sqrt(np.clip(variances, 1e-8, 1.5))

    uniforms = (points + rng.random(len(mean))) % 1
    offsets = ndtri(uniforms) * np.repeat(PROPOSAL_SCALES, len(points) // len(PROPOSAL_SCALES))[:, None]
    squared_radii = (offsets**2).sum(axis=1, keepdims=True)
    log_components = -squared_radii / (2 * PROPOSAL_SCALES**2) - len(mean) * np.log(PROPOSAL_SCALES)
    log_proposal = np.logaddexp.reduce(log_components, axis=1)

    logits = np.clip(mode + offsets @ root.T, -2 * LOGIT_LIMIT, 2 * LOGIT_LIMIT)
    log_prior = -(((logits - mean) / sd) ** 2).sum(axis=1) / 2
    return logits, -objective.compute_costs(logits) - log_prior - log_proposal


def _fit_prior(
    draws: PosteriorDraws, design: np.ndarray, is_constant: np.ndarray, averaging: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Estimate independent normal priors on the logits, with means that are linear in `design`.

    Parameters
    ----------
    design : array of shape (n_participants, n_predictors)
    is_constant : array of shape (n_parameters,)
        The parameters whose prior mean is the same for all participants.
    averaging : array of shape (n_parameters, n_parameters)
        Averages the prior means of the parameters that share one.

    Returns
    -------
    logits : array of shape (n_participants, n_draws, n_parameters)
    weights : array of shape (n_participants, n_draws)
    means : array of shape (n_participants, n_parameters)
    sd : array of shape (n_parameters,)
    """
    participant_count, _, parameter_count = draws.logits.shape
    powers = np.concatenate([draws.logits, draws.logits**2], axis=2).mT.copy()
    log_ratios = draws.log_ratios.copy()
    min_effective_draws = np.full(participant_count, float(MIN_EFFECTIVE_DRAWS))
    design_inverse = np.linalg.pinv(design)
    means = np.tile(draws.prior_mean, (participant_count, 1))
    sd = draws.prior_sd
    for _ in range(MAX_ITERATIONS):
        coefficients = np.hstack([means, np.full_like(means, -0.5)]) / np.tile(sd**2, 2)
        weights = softmax(log_ratios + np.vecmat(coefficients, powers), axis=1)
        degenerate = np.flatnonzero(1 / np.vecdot(weights, weights) < min_effective_draws).tolist()
        tasks = [(draws.likelihoods[index], means[index], sd) for index in degenerate]
        for index, (logits, ratios) in zip(degenerate, parallel_map(draws.sample, tasks)):
            powers[index] = np.hstack([logits, logits**2]).T
            log_ratios[index] = ratios
            weights[index] = softmax(ratios + coefficients[index] @ powers[index])
            # A posterior that its own proposal fits badly is not sampled again in every iteration.
            min_effective_draws[index] = min(MIN_EFFECTIVE_DRAWS, 0.5 / (weights[index] @ weights[index]))
        first_moments, second_moments = np.hsplit(np.matvec(powers, weights), [parameter_count])
        predicted_means = design @ (design_inverse @ first_moments)
        new_means = np.where(is_constant, first_moments.mean(axis=0), predicted_means) @ averaging
        squares = (second_moments - 2 * first_moments * new_means + new_means**2).sum(axis=0)
        # One pseudo-observation with the default variance keeps the variance from collapsing.
        new_sd = np.sqrt((squares + draws.default_variance) / (participant_count + 1))
        change = np.maximum(abs(new_means - means).max(axis=0), abs(new_sd - sd)) / sd
        means = new_means
        sd = new_sd
        if change.max() < TOLERANCE:
            break
    return powers[:, :parameter_count].mT, weights, means, sd


def estimate_under_null(
    draws: PosteriorDraws,
    design: np.ndarray,
    tested_indices: Sequence[int],
    *,
    is_within: bool,
    use_ranks: bool,
    associated_indices: Sequence[int] = (),
) -> np.ndarray:
    """Estimate each participant's parameters under a prior that omits only the tested effect.

    Parameters
    ----------
    draws
        The importance samples.
    design : array of shape (n_participants, n_predictors)
        The intercept and the between-participant predictors. The prior means of the other parameters,
        such as the inverse temperature, depend on them and on the condition.
    tested_indices
        The indices of the tested parameters in ``draws.parameters``.
    is_within
        Whether the tested effect is that of the conditions, rather than that of `design`.
    use_ranks
        Average the logits rather than the values. The estimates are then symmetric on a monotone scale, so
        that unequal shrinkage does not change mean ranks.
    associated_indices
        The parameters whose association with each other is tested.

    Returns
    -------
    array of shape (n_participants, n_parameters)
        Posterior means, in the parameters' own units.
    """
    names = np.array([free_parameter.parameter for free_parameter in draws.parameters])
    is_tested = np.isin(np.arange(len(names)), tested_indices)
    are_tested_conditions = (names[:, None] == names) & is_tested[:, None] & is_tested
    shares_mean = np.eye(len(names), dtype=bool) | (are_tested_conditions & is_within)
    averaging = shares_mean / shares_mean.sum(axis=0)
    logits, weights, _, _ = _fit_prior(draws, design, is_tested & (not is_within), averaging)
    if not (use_ranks or associated_indices):
        return np.vecmat(weights, convert_from_logits(draws.parameters, logits))
    means = np.vecmat(weights, logits)
    if len(associated_indices) > 1:
        means[:, associated_indices] = _restore_covariances(logits[:, :, associated_indices], weights)
    return convert_from_logits(draws.parameters, means)


def _restore_covariances(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return posterior means, transformed so that their covariances estimate those of the true values.

    Parameters that trade off in the likelihood have correlated posterior means even if they are
    independent. By the law of total covariance, adding the mean posterior covariance removes that bias.
    """
    means = np.vecmat(weights, logits)
    deviations = logits - means[:, None]
    posterior_covariance = np.tensordot(deviations * weights[..., None], deviations, ([0, 1], [0, 1]))
    posterior_covariance /= len(means)
    center = means.mean(axis=0)
    sd = means.std(axis=0)
    correlation = np.corrcoef(means.T)
    target = correlation + posterior_covariance / np.outer(sd, sd)
    np.fill_diagonal(target, 1)
    transform = _compute_matrix_power(correlation, -0.5) @ _compute_matrix_power(target, 0.5)
    return center + ((means - center) / sd) @ transform * sd


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.maximum(eigenvalues, 1e-6) ** exponent @ eigenvectors.T

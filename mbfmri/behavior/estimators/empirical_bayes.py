"""Empirical Bayes by expectation-maximisation, with a Laplace E-step (Huys et al., 2011).

EM needs many iterations if a parameter is weakly identified, and more in a large sample. So most E-steps are
predicted from the last Laplace approximations, and convergence is tested on one that is not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from mbfmri.behavior.estimators.base import Estimate, PopulationPrior
from mbfmri.behavior.estimators.laplace import compute_laplace_approximation, sample_metropolis
from mbfmri.behavior.estimators.normal_posteriors import NormalPosteriors
from mbfmri.behavior.estimators.objective import Objective
from mbfmri.behavior.estimators.point import count_converged_starts, evaluate_values, fit_maximum_likelihood
from mbfmri.behavior.likelihood import Likelihood
from mbfmri.behavior.parameters import (
    FreeParameter,
    convert_from_logits,
    convert_to_logits,
    get_bounds,
    sample_initial_values,
)
from mbfmri.errors import InputError, format_list
from mbfmri.parallel import parallel_map
from mbfmri.rng import make_rng

MIN_POOL_SIZE = 3
MAX_ITERATIONS = 200
RESTART_INTERVAL = 5  # in E-steps that fit the participants, between those with random starting points
TOLERANCE = 0.005  # on the change in the prior's mean and SD, in units of its SD
MAX_SHIFT = 0.5  # of the prior, in the same units, after which the participants are fitted again

# A participant's likelihood, and the logits of the last posterior mode.
type _Participant = tuple[Likelihood, np.ndarray]


@dataclass(frozen=True)
class EmpiricalBayes:
    """The estimator of ``method = "hierarchical"``: posterior modes under a learnt `PopulationPrior`.

    The ``by`` levels of a parameter share their prior. One for each level would pull the levels' estimates
    apart and make paired tests liberal.

    Attributes
    ----------
    start_count : int
        The number of starting points of each participant's final fit.
    """

    start_count: int

    is_pooled: ClassVar[bool] = True

    def fit(
        self, likelihoods: Sequence[Likelihood], seed: int, progress_label: str | None = None
    ) -> list[Estimate]:
        """See `Estimator.fit`."""
        if len(likelihoods) < MIN_POOL_SIZE:
            participant_ids = format_list(likelihood.participant_id for likelihood in likelihoods)
            raise InputError(
                f'method = "hierarchical": found a pool of {len(likelihoods)} ({participant_ids}); expected '
                f'{MIN_POOL_SIZE} or more participants. Use method = "map".'
            )
        prior, modes, has_converged = self._fit_population_prior(likelihoods, seed)
        fit_participant = partial(self._fit_participant, prior=prior, has_converged=has_converged, seed=seed)
        return parallel_map(fit_participant, list(zip(likelihoods, modes)), label=progress_label)

    def evaluate(self, likelihood: Likelihood, values: np.ndarray) -> Estimate:
        """See `Estimator.evaluate`. Given values have no population prior, so `logpost` is `loglik`."""
        return evaluate_values(likelihood, values, use_priors=False)

    def sample_posterior(
        self,
        likelihood: Likelihood,
        values: np.ndarray,
        population_prior: PopulationPrior | None,
        draw_count: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """See `Estimator.sample_posterior`. Without `population_prior`, the parameters' own priors apply."""
        if population_prior is None:
            objective = Objective.in_natural_units(likelihood, use_priors=True)
            return sample_metropolis(objective, values, draw_count, rng)
        objective = Objective.in_logits(likelihood, population_prior.mean, population_prior.sd)
        mode = convert_to_logits(likelihood.free_parameters, values)
        logits = sample_metropolis(objective, mode, draw_count, rng)
        return convert_from_logits(likelihood.free_parameters, logits)

    def _fit_population_prior(
        self, likelihoods: Sequence[Likelihood], seed: int
    ) -> tuple[PopulationPrior, np.ndarray, bool]:
        """Return the prior, the modes of shape (n_participants, n_free_parameters), and the convergence."""
        parameters = likelihoods[0].free_parameters
        level_averaging = _build_level_averaging(parameters)
        initial_values = sample_initial_values(parameters, 4000, np.random.default_rng(0), uniform_fraction=0)
        initial_logits = convert_to_logits(parameters, initial_values)
        initial_variance = level_averaging @ initial_logits.var(axis=0)
        prior = PopulationPrior(level_averaging @ initial_logits.mean(axis=0), np.sqrt(initial_variance))
        update_prior = partial(
            _update_prior, level_averaging=level_averaging, initial_variance=initial_variance
        )
        modes = np.tile(prior.mean, (len(likelihoods), 1))

        iteration_count = 0
        e_step_count = 0
        max_shift = MAX_SHIFT
        previous_change = np.inf
        while iteration_count < MAX_ITERATIONS:
            random_start_count = self.start_count // 5 if e_step_count % RESTART_INTERVAL == 0 else 0
            compute_moments = partial(
                _compute_moments, prior=prior, random_start_count=random_start_count, seed=seed + e_step_count
            )
            moments = parallel_map(compute_moments, list(zip(likelihoods, modes)))
            e_step_count += 1
            modes = np.array([mode for mode, _ in moments])
            covariances = np.array([covariance for _, covariance in moments])
            posteriors = NormalPosteriors.from_laplace(prior, modes, covariances)

            updated_prior = update_prior(*posteriors.predict_moments(prior))
            change = _measure_change(prior, updated_prior)
            if change < TOLERANCE:
                return updated_prior, modes, True
            if change > previous_change:  # the prediction was poor, as at a kink of the likelihood
                max_shift /= 2
            previous_change = change
            priors = _iterate_em(posteriors, update_prior, max_shift, MAX_ITERATIONS - iteration_count)
            iteration_count += len(priors)
            prior = priors[-1]
        return prior, modes, False

    def _fit_participant(
        self, participant: _Participant, prior: PopulationPrior, has_converged: bool, seed: int
    ) -> Estimate:
        likelihood, previous_mode = participant
        objective = Objective.in_logits(likelihood, prior.mean, prior.sd)
        mode, costs = _find_mode(objective, previous_mode, prior, self.start_count - 1, seed)
        values = convert_from_logits(likelihood.free_parameters, mode)
        approximation = compute_laplace_approximation(objective, mode)
        replay = likelihood.evaluate_and_verify(values)

        low, high = get_bounds(likelihood.free_parameters)
        slopes = (values - low) * (high - values) / (high - low)  # of each value with respect to its logit
        rng = make_rng(seed, "fit", likelihood.participant_id)
        mle_values, max_loglik = fit_maximum_likelihood(likelihood, values, self.start_count, rng)
        return Estimate(
            values=values,
            loglik=float(replay.logp.sum()),
            logpost=-costs.min(),
            chance_loglik=replay.chance_loglik,
            is_at_bound=approximation.is_at_bound,
            is_unidentified=approximation.is_unidentified,
            flags=() if has_converged else ("prior_not_converged",),
            standard_errors=slopes * approximation.standard_errors,
            log_evidence=approximation.log_volume - costs.min(),
            start_count=len(costs),
            converged_start_count=count_converged_starts(costs),
            max_loglik=max_loglik,
            mle_values=mle_values,
            population_prior=prior,
        )


def _build_level_averaging(parameters: Sequence[FreeParameter]) -> np.ndarray:
    """Build the square matrix that replaces each entry with the mean over its parameter's ``by`` levels."""
    names = np.array([parameter.parameter for parameter in parameters], object)
    is_same_parameter = np.equal.outer(names, names).astype(float)
    return is_same_parameter / is_same_parameter.sum(axis=1, keepdims=True)


def _find_mode(
    objective: Objective,
    previous_mode: np.ndarray,
    prior: PopulationPrior,
    random_start_count: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    rng = make_rng(seed, "pooled", objective.likelihood.participant_id)
    random_points = rng.normal(prior.mean, prior.sd, (random_start_count, len(prior.mean)))
    return objective.minimize(np.vstack([previous_mode, random_points]))


def _compute_moments(
    participant: _Participant, prior: PopulationPrior, random_start_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the E-step for one participant: the posterior mode and covariance of the logits."""
    likelihood, previous_mode = participant
    objective = Objective.in_logits(likelihood, prior.mean, prior.sd)
    mode, _ = _find_mode(objective, previous_mode, prior, random_start_count, seed)
    return mode, compute_laplace_approximation(objective, mode).covariance


def _update_prior(
    modes: np.ndarray, variances: np.ndarray, level_averaging: np.ndarray, initial_variance: np.ndarray
) -> PopulationPrior:
    """Compute the M-step from `modes` and `variances` of shape (n_participants, n_free_parameters)."""
    mean = level_averaging @ modes.mean(axis=0)
    sum_of_squares = level_averaging @ ((modes - mean) ** 2 + variances).sum(axis=0)
    # One pseudo-participant with the initial variance keeps the estimate from collapsing to zero.
    return PopulationPrior(mean, np.sqrt((sum_of_squares + initial_variance) / (len(modes) + 1)))


def _measure_change(prior: PopulationPrior, new_prior: PopulationPrior) -> float:
    """Return the largest change in a mean or an SD, in units of the SD of `prior`."""
    changes = np.maximum(abs(new_prior.mean - prior.mean), abs(new_prior.sd - prior.sd))
    return float(np.max(changes / prior.sd, initial=0))


def _iterate_em(
    posteriors: NormalPosteriors,
    update_prior: Callable[[np.ndarray, np.ndarray], PopulationPrior],
    max_shift: float,
    max_iteration_count: int,
) -> list[PopulationPrior]:
    """List the priors of successive iterations that predict each E-step from `posteriors`, without fitting.

    The first iteration is exact, so the fixed point is that of plain EM. The list ends at convergence, or
    once the prior has moved by more than `max_shift` of its SDs.
    """
    prior = posteriors.prior
    priors: list[PopulationPrior] = []
    while len(priors) < max_iteration_count:
        next_prior = update_prior(*posteriors.predict_moments(prior))
        priors.append(next_prior)
        has_converged = _measure_change(prior, next_prior) < TOLERANCE
        if has_converged or _measure_change(posteriors.prior, next_prior) > max_shift:
            break
        prior = next_prior
    return priors

"""The function that the estimators minimise: one participant's negative log posterior."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mbfmri.behavior.likelihood import Likelihood
from mbfmri.behavior.parameters import convert_from_logits, convert_to_logits, estimate_location_and_scale
from mbfmri.behavior.priors import LogDensityCoefficients, Normal
from mbfmri.behavior.valid_region import move_to_valid_region
from mbfmri.errors import InputError
lazy from mbfmri.behavior.estimators._bfgs import minimize_multistart

LOGIT_LIMIT = 15.0
SUPPORT_MARGIN = 1e-9
COORDINATE_COLUMN_COUNT = 10


@dataclass(frozen=True)
class Objective:
    """A negative log posterior (the cost) over a box, with one coordinate for each free parameter.

    Attributes
    ----------
    likelihood : Likelihood
    coordinates : ndarray, shape (n_free_parameters, 10)
        Each coordinate's bounds, scale, transform and log prior, as in `_bfgs.OBJECTIVE_FIELDS`.
    """

    likelihood: Likelihood
    coordinates: np.ndarray

    @classmethod
    def in_natural_units(cls, likelihood: Likelihood, use_priors: bool) -> Self:
        """Build an objective whose coordinates are the parameter values.

        Parameters
        ----------
        likelihood : Likelihood
        use_priors : bool
            Whether to include the parameters' priors. Otherwise the cost is the negative log-likelihood.

        Returns
        -------
        Objective
        """
        rows = []
        for parameter in likelihood.free_parameters:
            coefficients = parameter.prior.coefficients if use_priors else LogDensityCoefficients()
            low = parameter.low
            high = parameter.high
            # A density with a logarithmic term is zero or infinite at that end of its support.
            if coefficients.log:
                low = max(low, SUPPORT_MARGIN)
            if coefficients.log_complement:
                high = min(high, 1 - SUPPORT_MARGIN)
            _, scale = estimate_location_and_scale(parameter)
            rows.append((low, high, scale, 0.0, 0.0, *coefficients))
        return cls(likelihood, np.array(rows, float).reshape(-1, COORDINATE_COLUMN_COUNT))

    @classmethod
    def in_logits(cls, likelihood: Likelihood, prior_mean: np.ndarray, prior_sd: np.ndarray) -> Self:
        """Build an objective whose coordinates are those of `convert_to_logits`, under normal priors.

        Parameters
        ----------
        likelihood : Likelihood
        prior_mean, prior_sd : ndarray, shape (n_free_parameters,)
            The priors on the logits.

        Returns
        -------
        Objective
        """
        rows = []
        for parameter, mean, sd in zip(likelihood.free_parameters, prior_mean, prior_sd):
            scale = min(sd, 1.0)
            width = parameter.high - parameter.low
            rows.append(
                (-LOGIT_LIMIT, LOGIT_LIMIT, scale, parameter.low, width, *Normal(mean, sd).coefficients)
            )
        return cls(likelihood, np.array(rows, float).reshape(-1, COORDINATE_COLUMN_COUNT))

    @property
    def low(self) -> np.ndarray:
        """The lower bound of each coordinate."""
        return self.coordinates[:, 0]

    @property
    def high(self) -> np.ndarray:
        """The upper bound of each coordinate."""
        return self.coordinates[:, 1]

    @property
    def scale(self) -> np.ndarray:
        """The characteristic length of each coordinate."""
        return self.coordinates[:, 2]

    def compute_costs(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the objective.

        Parameters
        ----------
        points : ndarray, shape (n_points, n_free_parameters) or (n_free_parameters,)

        Returns
        -------
        ndarray, shape (n_points,)
            Infinite where the posterior is zero or undefined.
        """
        _, costs = self._run_optimizer(np.array(points, float, order="C", ndmin=2), should_minimize=False)
        return costs

    def minimize(self, starting_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Minimise the objective by bounded BFGS.

        Parameters
        ----------
        starting_points : ndarray, shape (n_starts, n_free_parameters)
            Those with zero likelihood are first moved to where it is positive.

        Returns
        -------
        minimum : ndarray, shape (n_free_parameters,)
            The best point that any start reached.
        costs : ndarray, shape (n_starts,)
            The cost that each start reached.
        """
        points = np.ascontiguousarray(np.clip(starting_points, self.low, self.high))
        is_invalid = np.isinf(self.compute_costs(points))
        if is_invalid.any():
            points[is_invalid] = np.clip(self._move_to_valid_region(points[is_invalid]), self.low, self.high)
        minimum, costs = self._run_optimizer(points, should_minimize=True)
        if not np.isfinite(costs.min()):
            raise InputError(
                f"{self.likelihood.participant_id}: the model gives no finite likelihood at any of "
                f"{len(costs)} starting points. Look for a division by zero or a choice of probability 0, or "
                "narrow the bounds."
            )
        return minimum, costs

    def _move_to_valid_region(self, points: np.ndarray) -> np.ndarray:
        parameters = self.likelihood.free_parameters
        is_in_logits = self.coordinates[:, 4].any()
        if not is_in_logits:
            return move_to_valid_region(self.likelihood, points)
        values = move_to_valid_region(self.likelihood, convert_from_logits(parameters, points))
        return convert_to_logits(parameters, values)

    def _run_optimizer(self, points: np.ndarray, should_minimize: bool) -> tuple[np.ndarray, np.ndarray]:
        likelihood = self.likelihood
        compiled_model = likelihood.compiled_model
        flat_params = likelihood.params.copy().view(float)
        flat_trials = likelihood.trials.view(float)
        flat_signals = np.zeros(len(compiled_model.signals_dtype.descr))
        problem = (flat_params, likelihood.assignments, flat_trials, flat_signals)
        compute_loglik = compiled_model.compile()
        return minimize_multistart(compute_loglik, problem, self.coordinates, points, should_minimize)

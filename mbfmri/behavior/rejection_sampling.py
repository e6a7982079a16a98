"""Repeating a simulation that reaches a model's invalid region."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from mbfmri.behavior.simulator import InvalidParametersError, Simulator

MAX_ATTEMPT_COUNT = 100


def retry_until_valid[Result](simulate: Callable[[int], Result]) -> Result:
    """Call `simulate` with 0, 1, 2 and so on, until it raises no InvalidParametersError.

    The error of the last of `MAX_ATTEMPT_COUNT` attempts is raised.
    """
    for attempt_index in range(MAX_ATTEMPT_COUNT - 1):
        with suppress(InvalidParametersError):
            return simulate(attempt_index)
    return simulate(MAX_ATTEMPT_COUNT - 1)


def simulate_valid_agent(simulator: Simulator, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Simulate agents until one stays in the model's valid region, as the participant did.

    Values that are valid on a participant's own history need not be on another.

    Parameters
    ----------
    simulator : Simulator
    draws : ndarray, shape (n_draws, n_free_parameters) or (n_free_parameters,)
        The agents' values, which are used in turn.
    rng : Generator

    Returns
    -------
    structured ndarray, shape (n_trials,)
        As from `Simulator.simulate`.
    """
    values = np.atleast_2d(draws)
    return retry_until_valid(lambda index: simulator.simulate(values[index % len(values)], rng))

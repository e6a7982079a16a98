"""Simulating agents on one participant's schedule, with the compiled model."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mbfmri.behavior._trial_loops import FIELD_SIZE
from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.observations import PredictionError
from mbfmri.behavior.tasks.base import Task
from mbfmri.behavior.tasks.catalog import resolve_task
from mbfmri.errors import InputError


class InvalidParametersError(InputError):
    """A model cannot be simulated, because its predictions are undefined at the parameter values."""


class Simulator:
    """Agents that play one participant's schedule, and miss the trials that the participant missed.

    Under a deadline, an agent has timeouts of its own instead of the participant's.

    Parameters
    ----------
    bound_model : BoundModel
    participant_id : str
    task : Task, optional
        By default the result of `resolve_task`.
    fixed_inputs : collection of str
        Outcomes that keep their recorded values, whatever the agent chooses.
    """

    def __init__(
        self,
        bound_model: BoundModel,
        participant_id: str,
        task: Task | None = None,
        fixed_inputs: Collection[str] = (),
    ) -> None:
        environment = (task or resolve_task(bound_model)).environment_class(bound_model, participant_id)
        environment.outcome_inputs = [name for name in environment.outcome_inputs if name not in fixed_inputs]
        self.bound_model = bound_model
        self.participant_id = participant_id
        self.is_scored = bound_model.encoded.is_scored[environment.row_indices]
        self.outcome_inputs = environment.outcome_inputs
        self._environment = environment
        key_inputs = environment.payoff_inputs if environment.outcome_inputs else []
        label_counts = [len(bound_model.encoded.labels[name]) for name in key_inputs]
        self._key_fields = np.column_stack([self._get_offsets(key_inputs), np.array(label_counts, np.int64)])
        self._outcome_fields = self._get_offsets(environment.outcome_inputs)

    def simulate(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Simulate one agent.

        Parameters
        ----------
        values : ndarray, shape (n_free_parameters,)
        rng : Generator

        Returns
        -------
        structured ndarray, shape (n_trials,)
            The participant's ``bound_model.records``, with the agent's responses and outcomes. Those that
            `is_scored` marks are the trials of its likelihood.

        Raises
        ------
        InvalidParametersError
        """
        environment = self._environment
        likelihood = self.bound_model.empty_likelihood
        simulate_trials = likelihood.compiled_model.compile_simulation(environment.functions)
        records = environment.records.copy()
        failed_index = simulate_trials(
            likelihood.pack_parameters(values).view(float),
            records.view(np.int64),
            self.is_scored,
            np.ascontiguousarray(environment.build_table(rng), float),
            np.ascontiguousarray(environment.outcome_source.sample_outcomes(rng)),
            self._key_fields,
            self._outcome_fields,
            rng,
        )
        if failed_index >= 0:
            raise self._explain_failure(values, records[: failed_index + 1])
        return records

    def _get_offsets(self, names: Sequence[str]) -> np.ndarray:
        fields: Any = self.bound_model.records.dtype.fields
        return np.array([fields[name][1] // FIELD_SIZE for name in names], np.int64)

    def _explain_failure(self, values: np.ndarray, records: np.ndarray) -> InputError:
        """Replay `records`, whose last trial failed, as plain Python."""
        named_values = dict(zip(self.bound_model.parameter_names, values.tolist()))
        context = f"{self.participant_id} at {named_values}"
        trials = records[self.is_scored[: len(records)]]
        for name in self._environment.choice_inputs:
            trials[name][-1] = max(trials[name][-1], 0)
        try:
            with np.errstate(all="ignore"):
                failures = self.bound_model.make_agent(values).replay(trials).failures
        except PredictionError as error:
            return InputError(f"{context}: {error}")
        reason = failures.get(len(trials) - 1, "a response that was drawn is not finite.")
        return InvalidParametersError(
            f"{context}: the model cannot be simulated on trial {len(records)}, where {reason} Use other "
            "parameter values, or correct the model."
        )

"""The plan of a power analysis, and the simulated agents who follow it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.behavior.api import fit_model, trajectories
from mbfmri.behavior.binding import bind_model
from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.catalog import load_model, load_model_spec
from mbfmri.behavior.parameters import FreeParameter, sample_initial_values
from mbfmri.behavior.recovery import parse_true_distributions
from mbfmri.behavior.rejection_sampling import retry_until_valid
from mbfmri.behavior.settings import ModelSettings
from mbfmri.behavior.simulation import declare_task_options, simulate_choices
from mbfmri.behavior.simulator import InvalidParametersError
from mbfmri.design.settings import Event
from mbfmri.errors import ErrorCollector, InputError, format_unknown_name
from mbfmri.rng import make_rng
from mbfmri.simulate.settings import PlannedEvent, PowerSettings

MAX_STARTS = 20  # starting points of each agent's fit
VALIDATION_TRIAL_COUNT = 12


@dataclass(frozen=True)
class PowerPlan:
    """A validated plan of a study. `make_power_plan` creates it.

    Attributes
    ----------
    model : ModelSettings
        As it applies to simulated trials.
    settings : PowerSettings
        With the default `events` filled in.
    effect : str
        The regressor that is tested, such as ``outcome_x_rpe``.
    parameter : str
        The free parameter on which its betas are regressed.
    """

    model: ModelSettings
    settings: PowerSettings
    effect: str
    parameter: str

    def compute_cache_key(self) -> list[Any]:
        """Return the settings and a hash of the model's code, which together determine the other fields."""
        return [self.model, load_model_spec(self.model.model).compute_cache_key(), self.settings]


@dataclass(frozen=True, eq=False)
class SimulatedAgents:
    """Agents that played a planned task and were fitted.

    Attributes
    ----------
    true_parameters, fitted_parameters : DataFrame
        A row for each agent.
    true_trials, fitted_trials : DataFrame
        The same trials, with the model's signals at the true and at the fitted values.
    """

    true_parameters: pd.DataFrame
    fitted_parameters: pd.DataFrame
    true_trials: pd.DataFrame
    fitted_trials: pd.DataFrame


def make_power_plan(
    model: ModelSettings, settings: PowerSettings, design_events: Sequence[Event] = ()
) -> PowerPlan:
    """Fill in the defaults of a planned study, and validate its names.

    Parameters
    ----------
    model : ModelSettings
    settings : PowerSettings
    design_events : sequence of Event
        Those that have a model signal as a modulator are the default events. Without any, a trial has a
        choice, and an outcome that is modulated by the model's last signal.

    Returns
    -------
    PowerPlan
    """
    model = _adapt_to_simulation(declare_task_options(model, settings.task, settings.task_options))
    signal_names = list(load_model(model.model).signals)
    events = settings.events or _make_default_events(design_events, signal_names)
    bound_model = _bind_example_trials(model, settings, VALIDATION_TRIAL_COUNT)
    effect_names = []
    modulator_names = []
    for event in events:
        effect_names += [f"{event.name}_x_{name}" for name in event.modulators]
        modulator_names += event.modulators
    effect = settings.effect or next(iter(effect_names), "")
    parameter = settings.parameter or bound_model.parameter_names[0]

    errors = ErrorCollector()
    if effect not in effect_names:
        errors.add(format_unknown_name("effect", effect, effect_names))
    if parameter not in bound_model.parameter_names:
        errors.add(format_unknown_name("parameter", parameter, bound_model.parameter_names))
    column_names = [*signal_names, *bound_model.trials.columns]
    for name in modulator_names:
        if name not in column_names:
            errors.add(format_unknown_name("modulator", name, column_names))
    errors.raise_if_errors()
    return PowerPlan(model, settings.model_copy(update={"events": events}), effect, parameter)


def _adapt_to_simulation(model: ModelSettings) -> ModelSettings:
    """Drop the settings that name columns of the user's data, and limit the starting points."""
    values = {key: getattr(model, key) for key in ModelSettings.model_fields}
    for key in ("inputs", "reset", "pool_by", "formula"):
        del values[key]
    values["starts"] = min(model.starts, MAX_STARTS)
    return ModelSettings.parse(values)


def _make_default_events(design_events: Sequence[Event], signal_names: list[str]) -> list[PlannedEvent]:
    events = []
    for event in design_events:
        modulator_names = [modulator.name for modulator in event.modulators if modulator.name in signal_names]
        if modulator_names:
            events.append(PlannedEvent(name=event.name, modulators=modulator_names))
    return events or [PlannedEvent(name="choice"), PlannedEvent(name="outcome", modulators=signal_names[-1:])]


def _simulate_task(
    model: ModelSettings, settings: PowerSettings, parameters: pd.DataFrame, trial_count: int, seed: int
) -> pd.DataFrame:
    return simulate_choices(
        parameters=parameters,
        task=settings.task,
        task_options=settings.task_options,
        n_trials=trial_count,
        seed=seed,
        **dict(model),
    )


def _bind_example_trials(model: ModelSettings, settings: PowerSettings, trial_count: int) -> BoundModel:
    """Bind the model to one simulated agent, since its free parameters depend on the task's ``by`` levels."""
    parameters = load_model(model.model).parameters
    rng = make_rng(0, "example")

    def simulate_example(attempt_index: int) -> pd.DataFrame:
        values: dict[str, Any] = {"participant_id": "sub-1"}
        for name, parameter in parameters.items():
            fraction = rng.random() if attempt_index else 0.5
            values[name] = model.fixed.get(name, parameter.low + fraction * (parameter.high - parameter.low))
        return _simulate_task(model, settings, pd.DataFrame([values]), trial_count, seed=0)

    return bind_model(retry_until_valid(simulate_example), model)


def _sample_agents(
    free_parameters: Sequence[FreeParameter], participant_ids: Sequence[str], rng: np.random.Generator
) -> pd.DataFrame:
    """Draw a row of true values for each of `participant_ids`."""
    values = sample_initial_values(free_parameters, len(participant_ids), rng, uniform_fraction=0)
    agents = pd.DataFrame(values, columns=[parameter.name for parameter in free_parameters])
    agents.insert(0, "participant_id", list(participant_ids))
    return agents


def _replace_invalid_agents(
    agents: pd.DataFrame,
    sample_agents: Callable[[Sequence[str]], pd.DataFrame],
    simulate: Callable[[pd.DataFrame], pd.DataFrame],
) -> pd.DataFrame:
    """Draw the values of each of `agents` again until `simulate` accepts them."""

    def draw_valid_agent(agent: pd.DataFrame, attempt_index: int) -> pd.DataFrame:
        candidate = sample_agents(list(agent["participant_id"])) if attempt_index else agent
        simulate(candidate)
        return candidate

    rows = [retry_until_valid(partial(draw_valid_agent, agents.loc[[index]])) for index in agents.index]
    return pd.concat(rows, ignore_index=True)


def simulate_agents(plan: PowerPlan, agent_count: int, trial_count: int, seed: int) -> SimulatedAgents:
    """Draw agents' parameters, simulate their choices, and fit them.

    Values at which an agent reaches the model's invalid region are drawn again.

    Parameters
    ----------
    plan : PowerPlan
    agent_count : int
    trial_count : int
        The number of trials of each agent.
    seed : int

    Returns
    -------
    SimulatedAgents
    """
    bound_model = _bind_example_trials(plan.model, plan.settings, trial_count)
    distributions = parse_true_distributions(bound_model, plan.settings.parameters)
    free_parameters = [
        replace(parameter, initial_distribution=distribution or parameter.initial_distribution)
        for parameter, distribution in zip(bound_model.free_parameters, distributions)
    ]
    sample_agents = partial(_sample_agents, free_parameters, rng=make_rng(seed, "truth"))
    simulate = partial(_simulate_task, plan.model, plan.settings, trial_count=trial_count, seed=seed)
    true_parameters = sample_agents([f"sub-{index + 1}" for index in range(agent_count)])
    try:
        trials = simulate(true_parameters)
    except InvalidParametersError:  # an agent's trials do not depend on the other agents
        true_parameters = _replace_invalid_agents(true_parameters, sample_agents, simulate)
        trials = simulate(true_parameters)

    fit = fit_model(trials, seed=seed, **dict(plan.model))
    if fit.is_withheld(fit.label):
        raise InputError(
            f"the chains of {fit.label} have not converged for the agents with {trial_count} trials. Raise "
            'max_iterations, or estimate the power with method = "hierarchical".'
        )
    true_trials = trajectories(trials, parameters=true_parameters, **dict(plan.model))
    return SimulatedAgents(true_parameters, fit.parameters, true_trials, fit.trials)

"""The power of a planned study, estimated from agents that play its task."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mbfmri.behavior.model import Model
from mbfmri.behavior.recovery import RECOVERY_DESCRIPTIONS, summarize_recovery
from mbfmri.behavior.settings import ModelSettings
from mbfmri.design.api import design_matrices
from mbfmri.design.builder import RunDesign
from mbfmri.design.diagnostics import compute_modulator_sds, compute_regressor_diagnostics
from mbfmri.errors import InputError
from mbfmri.files import write_json
from mbfmri.parallel import parallel_map
from mbfmri.rng import make_rng
from mbfmri.simulate.power_agents import PowerPlan, SimulatedAgents, make_power_plan, simulate_agents
from mbfmri.simulate.settings import PowerSettings
from mbfmri.stats.noise import ARMANoise
from mbfmri.stats.robust import fit_bisquare
from mbfmri.stats.sandwich import compute_standard_errors
from mbfmri.tabular.io import write_table

IMPULSE_PEAK = 0.2105  # the peak of SPM's response to an impulse with a beta of 1
RUN_TAIL = 16  # seconds of scanning after a run's last event
STUDIES_PER_SAMPLE = 4  # simulated studies that share their agents, and so one call of the regression

POWER_DESCRIPTIONS = {
    "trials": "Trials for each participant",
    "participants": "Participants in the study",
    "minutes": "Mean scanning time for each participant",
    "regressor": "A task column of the design",
    "efficiency": "1 / variance of the regressor's beta under the planned noise; the median over agents",
    "vif": "Variance inflation before orthogonalisation; the median over runs",
    "high_pass_share": "Share of its variance that the high-pass filter removes; the median over runs",
    "power_effect": "Share of simulated studies whose one-sample t test finds the regional effect",
    "power_regression": (
        "Share whose bisquare regression of betas on the fitted parameter finds the planted slope"
    ),
}


@dataclass(frozen=True, eq=False)
class PowerAnalysis:
    """The result of `estimate_power`. `POWER_DESCRIPTIONS` explains the columns.

    Attributes
    ----------
    power : DataFrame
        A row for each number of trials and of participants.
    design : DataFrame
        A row for each number of trials and regressor, with its efficiency and collinearity.
    recovery : DataFrame
        A row for each number of trials and parameter, as in `Recovery.summary`.
    plan : PowerPlan
    """

    power: pd.DataFrame
    design: pd.DataFrame
    recovery: pd.DataFrame
    plan: PowerPlan


def estimate_power(
    model: str | type[Model],
    *,
    model_settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    **settings: Any,
) -> PowerAnalysis:
    """Estimate the power of a planned study to detect a regional effect, and its relation to a parameter.

    Simulated agents play the task and are fitted. Each agent's design gives the bias and the standard error
    of its beta, and simulated studies are drawn from these agents.

    Parameters
    ----------
    model : str or Model subclass
        A built-in name, ``"file.py:Class"``, or the class.
    model_settings : mapping, optional
        The keys of ``[behavior]`` that concern one model: ``options``, ``by``, ``fixed`` and so on.
    seed : int
    **settings
        The keys of ``[power]``: ``trials``, ``participants``, ``events``, ``effect``, ``effect_size``,
        ``parameter``, ``correlation`` and so on. Times are in seconds, and amplitudes in percent of the
        baseline signal.

    Returns
    -------
    PowerAnalysis
        With the tables `power`, `design` and `recovery`.
    """
    plan = make_power_plan(
        ModelSettings.parse({**(model_settings or {}), "model": model}), PowerSettings.parse(settings)
    )
    power_rows = []
    design_tables = []
    recovery_tables = []
    for trial_count in plan.settings.trials:
        agents = simulate_agents(plan, plan.settings.agents, trial_count, seed)
        agent_table, design_table = _evaluate_agents(plan, agents, trial_count, seed)
        for participant_count in plan.settings.participants:
            rng = make_rng(seed, "power", trial_count, participant_count)
            power_rows.append(
                {
                    "trials": trial_count,
                    "participants": participant_count,
                    "minutes": agent_table["minutes"].mean(),
                    **_simulate_studies(plan.settings, agent_table, participant_count, rng),
                }
            )
        recovery_table = _summarize_agent_recovery(agents)
        design_table.insert(0, "trials", trial_count)
        recovery_table.insert(0, "trials", trial_count)
        design_tables.append(design_table)
        recovery_tables.append(recovery_table)
    return PowerAnalysis(
        power=pd.DataFrame(power_rows),
        design=pd.concat(design_tables, ignore_index=True),
        recovery=pd.concat(recovery_tables, ignore_index=True),
        plan=plan,
    )


def save_power(analysis: PowerAnalysis, directory: Path) -> None:
    """Write the tables of `analysis` with their sidecars, and its plan, to `directory`."""
    descriptions = RECOVERY_DESCRIPTIONS | POWER_DESCRIPTIONS
    tables = {"power": analysis.power, "design": analysis.design, "recovery": analysis.recovery}
    for name, table in tables.items():
        write_table(table, directory / f"{name}.tsv", {column: descriptions[column] for column in table})
    plan = analysis.plan
    resolved_values = {"model": plan.model.label, "effect": plan.effect, "parameter": plan.parameter}
    write_json(plan.settings.model_dump() | resolved_values, directory / "plan.json")


def _summarize_agent_recovery(agents: SimulatedAgents) -> pd.DataFrame:
    parameter_names = agents.true_parameters.columns.drop("participant_id")
    values = agents.true_parameters.melt("participant_id", var_name="parameter", value_name="true")
    values["recovered"] = agents.fitted_parameters[parameter_names].melt()["value"]
    return summarize_recovery(values)


def build_planned_designs(
    plan: PowerPlan, trials: pd.DataFrame, rng: np.random.Generator, orthogonalize: bool = True
) -> list[RunDesign]:
    """Draw the timing of one agent's trials, and build its designs.

    Parameters
    ----------
    plan : PowerPlan
    trials : DataFrame
        One agent's trials with signals. An event occurs on those on which its modulators are defined.
    rng : Generator
        The source of the gaps between events.
    orthogonalize : bool
        Whether each event's modulators are orthogonalised serially.

    Returns
    -------
    list of RunDesign
    """
    settings = plan.settings
    onset_columns = [f"onset {index}" for index in range(len(settings.events))]
    durations = np.array([event.duration for event in settings.events])
    run_count = math.ceil(len(trials) / settings.trials_per_run)
    run_tables = []
    volume_counts = []
    for row_indices in np.array_split(np.arange(len(trials)), run_count):
        gaps = [rng.uniform(min(event.gap), max(event.gap), len(row_indices)) for event in settings.events]
        intervals = np.column_stack(gaps) + durations
        onsets = intervals.cumsum().reshape(intervals.shape) - durations
        run_tables.append(trials.iloc[row_indices].assign(**dict(zip(onset_columns, onsets.T))))
        volume_counts.append(math.ceil((intervals.sum() + RUN_TAIL) / settings.tr))

    design_events = []
    for event, onset_column in zip(settings.events, onset_columns):
        condition = " and ".join(f"`{name}`.notna()" for name in event.modulators)
        keys = {"onset": onset_column, "rows": condition or None, "orthogonalize": orthogonalize}
        design_events.append(event.model_dump(exclude={"gap"}) | keys)
    frames = design_matrices(run_tables, settings.tr, volume_counts, design_events)
    return [frame.run_design for frame in frames if frame.run_design]


def _evaluate_agents(
    plan: PowerPlan, agents: SimulatedAgents, trial_count: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row for each agent whose effect is estimable, and each regressor's median diagnostics.

    An agent's row has the measures of `_evaluate_designs`, and the ``true`` and ``fitted`` planned parameter.
    """
    agent_trials = []
    for participant_id, true_trials in agents.true_trials.groupby("participant_id", sort=False):
        agent_trials.append((participant_id, true_trials, agents.fitted_trials.loc[true_trials.index]))
    evaluate = partial(_evaluate_designs, plan, seed)
    results = parallel_map(evaluate, agent_trials, f"Designs of {trial_count} trials", processes=True)
    measures, diagnostic_tables = zip(*results)

    agent_table = pd.DataFrame(measures)
    agent_table["true"] = agents.true_parameters[plan.parameter]
    agent_table["fitted"] = agents.fitted_parameters[plan.parameter]
    agent_table = agent_table.dropna()
    if len(agent_table) < len(agent_trials) / 2:
        raise InputError(
            f"effect: {plan.effect} is constant for most agents, and varies for {len(agent_table)} of "
            f"{len(agent_trials)}; expected at least half. Change effect or parameters."
        )
    diagnostics = pd.concat(diagnostic_tables).groupby("regressor", sort=False).median()
    return agent_table, diagnostics.reset_index()


def _evaluate_designs(
    plan: PowerPlan, seed: int, agent: tuple[str, pd.DataFrame, pd.DataFrame]
) -> tuple[dict[str, float], pd.DataFrame]:
    """Compute how well the design from an agent's fitted signals measures the effect of its true ones.

    The measures are the expected estimate of a true beta of 1 (``attenuation``), its standard error (``se``),
    the true modulator's ``sd``, and the ``minutes`` of scanning. The table has each regressor's diagnostics.
    """
    participant_id, true_trials, fitted_trials = agent
    # Equal generators give both designs the same timing.
    true_designs = build_planned_designs(
        plan, true_trials, make_rng(seed, participant_id), orthogonalize=False
    )
    fitted_designs = build_planned_designs(plan, fitted_trials, make_rng(seed, participant_id))
    weighted_estimate = 0.0
    run_tables = []
    for true_design, fitted_design in zip(true_designs, fitted_designs):
        regressors = fitted_design.design_matrix.values
        task_names = fitted_design.design_matrix.get_names("task")
        weighted_regressors = _apply_noise_precision(regressors, plan.settings.autocorrelation)
        covariance = np.linalg.pinv(regressors.T @ weighted_regressors, hermitian=True)
        efficiencies = 1 / (np.diag(covariance)[: len(task_names)] * plan.settings.noise_sd**2)
        run_tables.append(compute_regressor_diagnostics(fitted_design).assign(efficiency=efficiencies))

        true_matrix = true_design.design_matrix
        if plan.effect in task_names and plan.effect in true_matrix.names:
            index = task_names.index(plan.effect)
            true_regressor = true_matrix.values[:, true_matrix.names.index(plan.effect)]
            run_estimate = covariance[index] @ weighted_regressors.T @ true_regressor
            weighted_estimate += run_estimate * efficiencies[index]

    regressor_groups = pd.concat(run_tables).groupby("regressor", sort=False)
    diagnostics = regressor_groups.agg({"efficiency": "sum", "vif": "median", "high_pass_share": "median"})
    precision = diagnostics["efficiency"].get(plan.effect, np.nan)
    measures = {
        "attenuation": weighted_estimate / precision,
        "se": precision**-0.5,
        "sd": compute_modulator_sds(true_designs).get(plan.effect, np.nan),
        "minutes": sum(design.timing.duration for design in fitted_designs) / 60,
    }
    return measures, diagnostics


def _apply_noise_precision(regressors: np.ndarray, autocorrelation: float) -> np.ndarray:
    """Multiply `regressors`, of shape (n_volumes, n_columns), by the inverse AR(1) correlation matrix."""
    volume_count, column_count = regressors.shape
    coefficient = np.array([autocorrelation])
    noise = ARMANoise(np.zeros(1, int), coefficient, coefficient, np.ones(volume_count, bool))
    return noise.solve(np.ascontiguousarray(regressors), np.zeros(column_count, int))


def sample_true_betas(
    settings: PowerSettings, z_scores: np.ndarray, modulator_sd: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw true betas with the planned mean, standard deviation and correlation with a parameter.

    Parameters
    ----------
    settings : PowerSettings
    z_scores : ndarray
        The participants' standardised values of the parameter.
    modulator_sd : float
        The modulator's typical standard deviation. ``effect_size`` is the peak response to one such unit.
    rng : Generator

    Returns
    -------
    ndarray, in the shape of `z_scores`
        In percent signal change for each unit of the regressor.
    """
    residuals = math.sqrt(1 - settings.correlation**2) * rng.normal(size=z_scores.shape)
    standardized_betas = settings.correlation * z_scores + residuals
    peak_responses = settings.effect_size + settings.between_sd * standardized_betas
    return peak_responses / (IMPULSE_PEAK * modulator_sd)


def _simulate_studies(
    settings: PowerSettings, agent_table: pd.DataFrame, participant_count: int, rng: np.random.Generator
) -> dict[str, float]:
    """Draw studies from `agent_table`, with new betas and noise, and return the power of both tests."""
    true_values = agent_table["true"]
    z_scores = ((true_values - true_values.mean()) / true_values.std()).to_numpy()
    attenuations = agent_table["attenuation"].to_numpy()
    standard_errors = agent_table["se"].to_numpy()
    fitted_values = agent_table["fitted"].to_numpy()
    modulator_sd = agent_table["sd"].median()
    with_replacement = participant_count > len(agent_table) / 4

    mean_statistics = []
    slope_statistics = []
    for _ in range(math.ceil(settings.simulations / STUDIES_PER_SAMPLE)):
        sample = rng.choice(len(agent_table), participant_count, replace=with_replacement)
        study_z_scores = np.tile(z_scores[sample], (STUDIES_PER_SAMPLE, 1))
        true_betas = sample_true_betas(settings, study_z_scores, modulator_sd, rng)
        noise = standard_errors[sample] * rng.normal(size=true_betas.shape)
        betas = attenuations[sample] * true_betas + noise
        mean_statistics.append(betas.mean(axis=1) / betas.std(axis=1, ddof=1) * math.sqrt(participant_count))
        slope_statistics.append(_compute_slope_statistics(fitted_values[sample], betas))
    return {
        "power_effect": _compute_detection_rate(
            mean_statistics, settings.effect_size, participant_count - 1, settings.alpha
        ),
        "power_regression": _compute_detection_rate(
            slope_statistics, settings.correlation, participant_count - 2, settings.alpha
        ),
    }


def _compute_slope_statistics(predictor: np.ndarray, betas: np.ndarray) -> np.ndarray:
    """Return the t of the bisquare slope of each row of `betas` on `predictor`; 0 if that is constant."""
    if np.ptp(predictor) == 0:
        return np.zeros(len(betas))
    design = np.column_stack([np.ones(len(predictor)), predictor])
    fit = fit_bisquare(design, betas)
    standard_errors = compute_standard_errors(fit, design, betas, np.array([[0.0, 1.0]]))
    return np.asarray(fit.coefficients[:, 1] / standard_errors[:, 0])


def _compute_detection_rate(
    statistics: Sequence[np.ndarray], true_effect: float, df: int, alpha: float
) -> float:
    """Return the fraction of two-sided t tests that are significant with the sign of `true_effect`."""
    signed_statistics = np.concatenate(statistics) * math.copysign(1, true_effect)
    return float(np.mean(signed_statistics > special.stdtrit(df, 1 - alpha / 2)))

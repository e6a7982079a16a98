"""Posterior predictive checks: the task summaries of participants, against those of simulated agents."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.rejection_sampling import simulate_valid_agent
from mbfmri.behavior.simulator import Simulator
from mbfmri.behavior.tasks.catalog import compute_task_summaries
from mbfmri.parallel import parallel_map
from mbfmri.rng import make_rng

# Misses and second-stage response times belong to the schedule, so no model predicts these summaries.
UNPREDICTED_SUMMARIES = ["share_missed", "slowing"]


def run_predictive_check(
    bound_model: BoundModel, parameters: pd.DataFrame, *, simulations: int = 20, seed: int = 0
) -> pd.DataFrame:
    """Compare each participant's task summaries with those of agents that have the same parameters.

    Parameters
    ----------
    bound_model : BoundModel
    parameters : DataFrame
        The fitted values, with a row for each participant; or posterior draws, of which each simulation
        takes another. An agent that reaches the model's invalid region is replaced.
    simulations : int
        The number of agents on each participant's schedule.
    seed : int

    Returns
    -------
    DataFrame
        A row for each participant and summary, with the observed value, and the mean and the central 95%
        interval of the simulated ones.
    """
    fitted_values = bound_model.extract_draws(parameters)
    simulators = {participant_id: Simulator(bound_model, participant_id) for participant_id in fitted_values}
    simulate = partial(_simulate_summaries, bound_model, simulators, fitted_values, seed)
    simulated = pd.concat(parallel_map(simulate, range(simulations), label="Simulating from the fits"))
    simulated = simulated.melt("participant_id", var_name="measure")
    keys = ["participant_id", "measure"]
    grouped = simulated.groupby(keys)["value"]
    predictions = pd.DataFrame(
        {"predicted": grouped.mean(), "low": grouped.quantile(0.025), "high": grouped.quantile(0.975)}
    )
    observed = compute_task_summaries(bound_model).drop(columns=UNPREDICTED_SUMMARIES, errors="ignore")
    observed = observed[observed["participant_id"].isin(fitted_values)]
    observed = observed.melt("participant_id", var_name="measure", value_name="observed")
    return observed.join(predictions, on=keys)


def _simulate_summaries(
    bound_model: BoundModel,
    simulators: Mapping[str, Simulator],
    fitted_values: Mapping[str, np.ndarray],
    seed: int,
    simulation_index: int,
) -> pd.DataFrame:
    simulated_records = {}
    for participant_id, draws in fitted_values.items():
        rotated_draws = np.roll(draws, -simulation_index, axis=0)
        rng = make_rng(seed, "predictive", participant_id, simulation_index)
        simulated_records[participant_id] = simulate_valid_agent(
            simulators[participant_id], rotated_draws, rng
        )
    return compute_task_summaries(bound_model, simulated_records)


def summarize_predictions(predictions: pd.DataFrame) -> pd.DataFrame:
    """Compute each summary's observed and predicted mean, and their correlation over participants.

    Parameters
    ----------
    predictions : DataFrame
        The result of `run_predictive_check`.

    Returns
    -------
    DataFrame
        A row for each summary.
    """
    rows = []
    for name, table in predictions.dropna().groupby("measure", sort=False):
        pearson, spearman = compute_correlations(table[["observed", "predicted"]])
        rows.append(
            (name, len(table), table["observed"].mean(), table["predicted"].mean(), pearson, spearman)
        )
    return pd.DataFrame(rows, columns=["measure", "n", "observed", "predicted", "pearson", "spearman"])


def compute_correlations(pair: pd.DataFrame) -> tuple[float, float]:
    """Return the Pearson and the Spearman correlation of two columns."""
    return pair.corr().iloc[0, 1], pair.rank().corr().iloc[0, 1]

"""Likelihood-ratio tests between nested models, with a parametric bootstrap of their sum over participants.

One participant's statistic is only asymptotically chi-square. Its mean is too high in a few hundred
trials, and too low if the smaller model fixes a parameter at a bound. The sum over participants
accumulates that error, so its null distribution is estimated by simulating the smaller model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
lazy from scipy.special import chdtrc, fdtrc

from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.estimators.objective import Objective
from mbfmri.behavior.parameters import sample_initial_values
from mbfmri.behavior.rejection_sampling import simulate_valid_agent
from mbfmri.behavior.simulator import Simulator
from mbfmri.errors import add_error_context
from mbfmri.parallel import parallel_map
from mbfmri.rng import make_rng

MIN_SIMULATIONS = 150  # over all participants
MIN_SIMULATIONS_PER_PARTICIPANT = 5
RANDOM_START_COUNT = 3
LOGLIK_TOLERANCE = 1e-4  # a smaller gain is the optimiser's rounding error

RATIO_DESCRIPTIONS = {
    "model": "Model",
    "nested_in": "The model of which this one is a special case",
    "chi2": "Twice the gain in maximum log-likelihood, averaged over participants",
    "df": "Its degrees of freedom, for one participant",
    "p": "p of that average statistic, as if it were one participant's (Tobia et al., 2016)",
    "p_sample": (
        "The main result: p of the statistics' sum over participants, against simulations from the "
        'smaller model; n/a with likelihood_ratio = "mean"'
    ),
    "n_significant": "Participants whose own statistic has an asymptotic p < 0.05",
    "n": "Participants",
    "chi2_null": "The mean of chi2 in simulations from the smaller model",
    "p_sample_asymptotic": "p of the sum against chi-square; too small unless there are very many trials",
}


@dataclass(frozen=True)
class Extension:
    """A model that contains a smaller one as a special case.

    Attributes
    ----------
    bound_model : BoundModel
        The larger model.
    constraints : mapping of int to int or float
        For the index of each of its free parameters, what the smaller model sets it to: the index of
        one of its own free parameters (int), or a constant (float).
    """

    bound_model: BoundModel
    constraints: Mapping[int, int | float]


def compute_likelihood_ratios(
    bound_models: Mapping[str, BoundModel],
    parameter_tables: Mapping[str, pd.DataFrame],
    *,
    method: Literal["bootstrap", "mean"] = "bootstrap",
    seed: int = 0,
) -> pd.DataFrame:
    """Test each fitted model against each other one of which it is a special case.

    Parameters
    ----------
    bound_models, parameter_tables : mapping
        Each model and its table of fitted parameters, by label.
    method : {"bootstrap", "mean"}
        ``"bootstrap"`` simulates the smaller model for ``p_sample``. ``"mean"`` simulates nothing, and
        leaves ``p``, the test of the mean statistic in Tobia et al. (2016).
    seed : int
        The seed of the simulations.

    Returns
    -------
    DataFrame
        A row for each nested pair, with the columns of `RATIO_DESCRIPTIONS`.
    """
    maximized_labels = [
        label for label, table in parameter_tables.items() if table["max_loglik"].notna().all()
    ]
    rows = []
    for label in maximized_labels:
        nested_model = bound_models[label]
        nested_table = parameter_tables[label]
        extensions = []
        tests = []
        for other_label in maximized_labels:
            constraints = find_constraints(nested_model, bound_models[other_label])
            if constraints is None:
                continue
            extensions.append(Extension(bound_models[other_label], constraints))
            test = _compute_asymptotic_tests(nested_table, parameter_tables[other_label])
            tests.append({"model": label, "nested_in": other_label, **test})

        if extensions and method == "bootstrap":
            step = f'simulating {label} for its likelihood ratio (likelihood_ratio = "mean" skips this)'
            with add_error_context(step):
                statistics = _simulate_statistics(nested_model, nested_table, extensions, seed)
            for test, pair_statistics in zip(tests, statistics):
                test["p_sample"] = compute_bootstrap_p(pair_statistics, test["total_df"])
                test["chi2_null"] = pair_statistics[:, 1:].mean()
        rows += tests
    return pd.DataFrame(rows, columns=list(RATIO_DESCRIPTIONS))


def _compute_asymptotic_tests(nested_table: pd.DataFrame, extended_table: pd.DataFrame) -> dict[str, Any]:
    """Return the columns of a likelihood ratio that rest on the chi-square distribution."""
    measures = ["max_loglik", "n_parameters"]
    nested = nested_table.set_index("participant_id")[measures].astype(float)
    extended = extended_table.set_index("participant_id")[measures].astype(float)
    gain = extended - nested
    chi2 = 2 * gain["max_loglik"].clip(lower=0)
    df = gain["n_parameters"]
    is_significant = (chdtrc(df, chi2) < 0.05) & (df > 0)
    return {
        "chi2": chi2.mean(),
        "df": int(df.max()),
        "total_df": df.sum(),
        "p": chdtrc(df.max(), chi2.mean()),
        "p_sample_asymptotic": chdtrc(df.sum(), chi2.sum()),
        "n_significant": int(is_significant.sum()),
        "n": len(df),
    }


def find_constraints(nested: BoundModel, extended: BoundModel) -> dict[int, int | float] | None:
    """Find the constraints that turn one model into another.

    Parameters
    ----------
    nested, extended : BoundModel
        Two models that are bound to the same trials.

    Returns
    -------
    dict or None
        The `Extension.constraints` on `extended`; None if `nested` is not a special case of it.
    """
    if len(nested.free_parameters) >= len(extended.free_parameters):
        return None
    if not _differ_only_in_parameters(nested, extended):
        return None

    is_scored = nested.encoded.is_scored
    nested_conditions = nested.layout.condition_indices[is_scored].tolist()
    extended_conditions = extended.layout.condition_indices[is_scored].tolist()
    parameter_names = nested.layout.sources.keys() & nested.spec.params_attributes
    constraints: dict[int, int | float] = {}
    for nested_condition, extended_condition in set(zip(nested_conditions, extended_conditions)):
        for name in parameter_names:
            nested_source = nested.layout.sources[name][nested_condition]
            extended_source = extended.layout.sources[name][extended_condition]
            if not isinstance(extended_source, int):
                if not _is_same_source(nested_source, extended_source):
                    return None
                continue
            low, high = _get_source_range(nested, nested_source)
            parameter = extended.free_parameters[extended_source]
            if not parameter.low <= low <= high <= parameter.high:
                return None
            if not _is_same_source(constraints.setdefault(extended_source, nested_source), nested_source):
                return None
    return constraints


def _differ_only_in_parameters(first: BoundModel, second: BoundModel) -> bool:
    """Return whether two models run the same code with the same options on the same inputs."""
    first_params = first.empty_likelihood.params
    second_params = second.empty_likelihood.params
    if first.spec.code_hash != second.spec.code_hash or first_params.dtype != second_params.dtype:
        return False
    is_scored = first.encoded.is_scored
    if not np.array_equal(is_scored, second.encoded.is_scored):
        return False
    for name in _list_shared_fields(first.records):
        if first.records[name][is_scored].tobytes() != second.records[name][is_scored].tobytes():
            return False
    option_names = [name for name in first_params.dtype.names or () if name not in first.layout.sources]
    return all(first_params[name][0] == second_params[name][0] for name in option_names)


def _list_shared_fields(records: np.ndarray) -> list[str]:
    """List the fields that nested models share. Each model numbers its own conditions."""
    return [name for name in records.dtype.names or () if name != "condition_"]


def _is_same_source(first: int | float, second: int | float) -> bool:
    """Compare two entries of `ParameterLayout.sources`, in which the index 1 is not the constant 1.0."""
    return isinstance(first, int) == isinstance(second, int) and first == second


def _get_source_range(bound_model: BoundModel, source: int | float) -> tuple[float, float]:
    if isinstance(source, int):
        parameter = bound_model.free_parameters[source]
        return parameter.low, parameter.high
    return source, source


def _simulate_statistics(
    nested: BoundModel, parameters: pd.DataFrame, extensions: Sequence[Extension], seed: int
) -> np.ndarray:
    """Compute the statistics of the observed choices, and of choices simulated from `nested` at `parameters`.

    The observed choices are refitted from as many starts as the simulated ones, so that a more thorough
    search cannot pass for an effect. The shape is (n_extensions, n_participants, 1 + n_simulations).
    """
    fitted_values = nested.extract_values(parameters)
    simulation_count = max(MIN_SIMULATIONS_PER_PARTICIPANT, math.ceil(MIN_SIMULATIONS / len(fitted_values)))
    simulate = partial(_simulate_participant, nested, extensions, simulation_count, seed)
    statistics = parallel_map(simulate, fitted_values.items(), f"Simulating {nested.settings.label}")
    return np.transpose(statistics, (2, 0, 1))


def _simulate_participant(
    nested: BoundModel,
    extensions: Sequence[Extension],
    simulation_count: int,
    seed: int,
    participant_fit: tuple[str, np.ndarray],
) -> list[list[float]]:
    """Return one participant's statistics, with shape (1 + simulation_count, n_extensions)."""
    participant_id, values = participant_fit
    row_indices = nested.row_indices[participant_id]
    simulator = Simulator(nested, participant_id)
    is_scored = simulator.is_scored
    statistics = []
    for index in range(1 + simulation_count):
        rng = make_rng(seed, "likelihood ratio", participant_id, index)
        records = simulate_valid_agent(simulator, values, rng) if index else nested.records[row_indices]
        maximize = partial(_maximize_loglik, participant_id, records[is_scored], row_indices[is_scored])
        starting_points = sample_initial_values(nested.free_parameters, 1 + RANDOM_START_COUNT, rng)
        starting_points[0] = values
        optimum, nested_loglik = maximize(nested, starting_points)

        gains = []
        for extension in extensions:
            extended = extension.bound_model
            starting_points = sample_initial_values(extended.free_parameters, 1 + RANDOM_START_COUNT, rng)
            for parameter_index, source in extension.constraints.items():
                starting_points[0, parameter_index] = optimum[source] if isinstance(source, int) else source
            _, extended_loglik = maximize(extended, starting_points)
            gains.append(extended_loglik - nested_loglik)
        statistics.append([2 * gain if gain > LOGLIK_TOLERANCE else 0.0 for gain in gains])
    return statistics


def _maximize_loglik(
    participant_id: str,
    records: np.ndarray,
    row_indices: np.ndarray,
    bound_model: BoundModel,
    starting_points: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Return the maximum-likelihood estimate of `bound_model` on `records`, and its log-likelihood."""
    model_records = bound_model.records[row_indices]
    for name in _list_shared_fields(records):
        model_records[name] = records[name]
    likelihood = bound_model.make_likelihood(participant_id, model_records)
    optimum, costs = Objective.in_natural_units(likelihood, use_priors=False).minimize(starting_points)
    return optimum, -float(costs.min())


def compute_bootstrap_p(statistics: np.ndarray, nominal_df: float) -> float:
    """Test the sum of the observed statistics against its mean under the smaller model.

    This is Bartlett's correction with a bootstrapped mean (Rocke, 1989). The degrees of freedom match the
    simulated variance (Satterthwaite, 1946), which is relatively larger for a value fixed at a bound.
    The reference is F in place of chi-square, since the mean is itself an average of simulated sums.

    Parameters
    ----------
    statistics : ndarray, shape (n_participants, 1 + n_simulations)
        Twice the gain in maximum log-likelihood. Column 0 is observed, and the others are simulated.
    nominal_df
        The asymptotic degrees of freedom of the sum, which limit the estimated ones.

    Returns
    -------
    float
        The p-value.
    """
    observed_sum = statistics[:, 0].sum()
    simulated = statistics[:, 1:]
    simulation_count = simulated.shape[1]
    null_mean = simulated.mean(axis=1).sum()
    null_variance = simulated.var(axis=1, ddof=1).sum()
    if null_variance == 0:  # no distribution can be fitted, so only the rank is known
        return 1 / (1 + simulation_count) if observed_sum > null_mean else 1.0
    df = min(nominal_df, 2 * null_mean**2 / null_variance)
    return float(fdtrc(df, df * simulation_count, observed_sum / null_mean))

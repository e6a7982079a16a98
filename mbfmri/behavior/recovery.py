"""Parameter recovery, model recovery, posterior predictive checks and split-half fits."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.behavior.binding import bind_model
from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.estimators.empirical_bayes import MIN_POOL_SIZE
from mbfmri.behavior.mcmc.posterior import check_refit_convergence
from mbfmri.behavior.parameters import sample_initial_values
from mbfmri.behavior.predictive import compute_correlations, run_predictive_check, summarize_predictions
from mbfmri.behavior.priors import Prior, parse_prior
from mbfmri.behavior.rejection_sampling import retry_until_valid, simulate_valid_agent
from mbfmri.behavior.response_checks import NO_RESPONSE
from mbfmri.behavior.results import Fit
from mbfmri.behavior.settings import RecoverySettings
from mbfmri.behavior.simulation import build_simulated_table
from mbfmri.behavior.simulator import Simulator
from mbfmri.behavior.tasks.catalog import merge_records
from mbfmri.errors import InputError, format_unknown_name
from mbfmri.rng import make_rng
from mbfmri.tabular.io import write_table

CHECKS = ("parameters", "confusion", "predictive")
MIN_RECOVERY_CORRELATION = 0.5  # Spearman's, between the true and the recovered values
MIN_FITS_TO_RESAMPLE = 10  # fewer fits say too little about a parameter's distribution

RECOVERY_DESCRIPTIONS = {
    "agent": "Simulated agent",
    "participant_id": "The participant whose schedule of trials was used",
    "parameter": "Parameter",
    "true": "The value that generated the agent's responses",
    "recovered": "The value fitted to those responses",
    "n": "Agents or participants",
    "pearson": "Pearson correlation of the two",
    "spearman": "Spearman correlation of the two",
    "bias": "Mean of recovered minus true",
    "rmse": "Root mean squared error",
    "simulated": "The model that generated the responses",
    "fitted": "The model fitted to them",
    "share_best": "Share of the simulated model's agents for which the fitted model has the lowest BIC",
    "share_best_laplace": "The share for which it has the highest Laplace evidence (elpd_loo with MCMC)",
    "measure": "A column of summaries.tsv",
    "observed": "The participants' own value",
    "predicted": "Mean over simulations at the fitted parameters",
    "low": "2.5th percentile of the simulations",
    "high": "97.5th percentile of the simulations",
}


@dataclass(frozen=True, eq=False)
class Recovery:
    """The result of `recover_model`. The tables of a check that did not run are None.

    `RECOVERY_DESCRIPTIONS` explains the columns.

    Attributes
    ----------
    summary : DataFrame or None
        A row for each parameter: its correlation with the truth, its bias and its error.
    agents : DataFrame or None
        A row for each agent and parameter, with the true and the recovered value.
    confusion : DataFrame or None
        A row for each simulated and fitted model.
    predictive : DataFrame or None
        A row for each summary of the task, with its observed and its predicted mean.
    predictive_participants : DataFrame or None
        A row for each participant and summary.
    """

    summary: pd.DataFrame | None = None
    agents: pd.DataFrame | None = None
    confusion: pd.DataFrame | None = None
    predictive: pd.DataFrame | None = None
    predictive_participants: pd.DataFrame | None = None

    @property
    def poorly_recovered(self) -> list[str]:
        """The parameters whose Spearman correlation is undefined or below `MIN_RECOVERY_CORRELATION`."""
        if self.summary is None:
            return []
        is_recovered = self.summary["spearman"] >= MIN_RECOVERY_CORRELATION
        return list(self.summary["parameter"][~is_recovered])


def recover_model(fit: Fit, *, checks: Collection[str] = CHECKS, seed: int = 0, **settings: Any) -> Recovery:
    """Validate a fitted model with agents that are simulated on the participants' own schedules.

    Parameters
    ----------
    fit : Fit
        The result of `fit_model`.
    checks : collection of {"parameters", "confusion", "predictive"}
        Parameter recovery, the confusion matrix of the model and those in ``compare``, and the posterior
        predictive check. By default all; the confusion matrix is omitted if there is only one model.
    seed : int
    **settings
        The keys of ``[recover]``: ``agents``, ``truth``, ``confusion_agents``, ``predictive_simulations``
        and ``starts``.

    Returns
    -------
    Recovery
    """
    recovery_settings = RecoverySettings.parse(settings)
    if isinstance(checks, str):
        checks = [checks]
    for name in checks:
        if name not in CHECKS:
            raise InputError(f"checks: {format_unknown_name('check', name, CHECKS)}")
    bound_models = {fit.label: fit.bound_model, **fit.bound_models}
    if recovery_settings.starts:
        for label, bound_model in bound_models.items():
            bound_models[label] = bound_model.with_settings(starts=recovery_settings.starts)
    main_model = bound_models[fit.label]
    check_recoverable(main_model)
    selected_checks = set(checks) & set(list_applicable_checks(recovery_settings, len(bound_models)))
    fit.check_convergence(*(bound_models if "confusion" in selected_checks else [fit.label]))

    tables = {}
    if "parameters" in selected_checks:
        tables["agents"] = recover_parameters(
            main_model,
            fit.parameters,
            agents=recovery_settings.agents,
            truth=recovery_settings.truth,
            seed=seed,
            allow_unconverged=fit.allow_unconverged,
        )
        tables["summary"] = summarize_recovery(tables["agents"])
    if "confusion" in selected_checks:
        parameter_tables = {fit.label: fit.parameters, **fit.comparison_parameters}
        tables["confusion"] = compute_confusion_matrix(
            bound_models,
            parameter_tables,
            agents=recovery_settings.confusion_agents,
            seed=seed,
            allow_unconverged=fit.allow_unconverged,
        )
    if "predictive" in selected_checks:
        parameters = fit.posterior.tabulate_signal_draws() if fit.label in fit.posteriors else fit.parameters
        tables["predictive_participants"] = run_predictive_check(
            main_model, parameters, simulations=recovery_settings.predictive_simulations, seed=seed
        )
        tables["predictive"] = summarize_predictions(tables["predictive_participants"])
    return Recovery(**tables)


def check_recoverable(bound_model: BoundModel) -> None:
    """Raise InputError if a model has no response to simulate."""
    if bound_model.response_description == NO_RESPONSE:
        raise InputError(
            f"{bound_model.settings.label} has no response, so there is nothing to simulate and to fit. "
            "Leave out the recovery."
        )


def list_applicable_checks(settings: RecoverySettings, model_count: int) -> list[str]:
    """List the `CHECKS` that `settings` enable for a fit of `model_count` models."""
    checks = ["parameters"]
    if settings.confusion_agents and model_count > 1:
        checks.append("confusion")
    if settings.predictive_simulations:
        checks.append("predictive")
    return checks


def save_recovery(recovery: Recovery, directory: Path) -> None:
    """Write the tables of `recovery` with their sidecars to `directory`."""
    tables = {
        "recovery": recovery.summary,
        "recovery_agents": recovery.agents,
        "confusion": recovery.confusion,
        "predictive": recovery.predictive,
        "predictive_participants": recovery.predictive_participants,
    }
    for name, table in tables.items():
        if table is not None:
            sidecar = {column: RECOVERY_DESCRIPTIONS[column] for column in table}
            write_table(table, directory / f"{name}.tsv", sidecar)


def recover_parameters(
    bound_model: BoundModel,
    parameters: pd.DataFrame | None = None,
    *,
    agents: int = 100,
    truth: Mapping[str, str] | None = None,
    seed: int = 0,
    allow_unconverged: bool = False,
) -> pd.DataFrame:
    """Simulate agents on the participants' schedules, and fit them as the participants were fitted.

    Each true value is drawn independently: from `truth` where it names the parameter, else from the
    fitted `parameters` if there are ten or more, else from the model's prior. With ``pool_by``, an agent
    belongs to the pool of the participant whose schedule it plays, both for that draw and for the fit.
    Values at which the model is invalid are drawn again.

    Parameters
    ----------
    bound_model : BoundModel
    parameters : DataFrame, optional
        The fitted values. Only these participants' schedules are used.
    agents : int
        The number of agents. A hierarchical fit raises it to three in each pool.
    truth : mapping of str to str, optional
        Distributions of true values, such as ``{"alpha": "beta(2, 2)"}``.
    seed : int
    allow_unconverged : bool
        Whether the agents' chains may be used if they have not converged.

    Returns
    -------
    DataFrame
        A row for each agent and parameter, with ``true`` and ``recovered``.
    """
    fitted_values = {}
    if parameters is not None:
        fitted_values = bound_model.extract_values(parameters)
    schedule_ids = _assign_schedules(
        list(fitted_values) or bound_model.participant_ids, agents, [bound_model]
    )
    agents_by_pool: dict[str, list[int]] = {}
    for agent_index, participant_id in enumerate(schedule_ids):
        agents_by_pool.setdefault(bound_model.pool_labels[participant_id], []).append(agent_index)
    sample_truth = cache(
        partial(_sample_true_values, bound_model, fitted_values, truth or {}, agents_by_pool, seed)
    )
    true_values = sample_truth(0).copy()

    simulators = {name: Simulator(bound_model, name) for name in dict.fromkeys(schedule_ids)}

    def simulate_draw(agent_index: int, rng: np.random.Generator, draw_index: int) -> np.ndarray:
        true_values[agent_index] = sample_truth(draw_index)[agent_index]
        return simulators[schedule_ids[agent_index]].simulate(true_values[agent_index], rng)

    likelihoods = []
    for agent_index, participant_id in enumerate(schedule_ids):
        simulator = simulators[participant_id]
        rng = make_rng(seed, "recovery", agent_index)
        records = retry_until_valid(partial(simulate_draw, agent_index, rng))
        agent_id = f"agent {agent_index + 1}"
        likelihoods.append(bound_model.make_likelihood(agent_id, records[simulator.is_scored]))
    recovered_values = np.empty_like(true_values)
    for agent_indices in agents_by_pool.values():
        pool_likelihoods = [likelihoods[agent_index] for agent_index in agent_indices]
        estimates = bound_model.estimator.fit(pool_likelihoods, seed, "Recovering parameters")
        if not allow_unconverged:
            check_refit_convergence((estimate.flags for estimate in estimates), "the simulated agents")
        recovered_values[agent_indices] = [estimate.values for estimate in estimates]

    rows = []
    for agent_index, participant_id in enumerate(schedule_ids):
        entries = zip(bound_model.parameter_names, true_values[agent_index], recovered_values[agent_index])
        rows += [(agent_index + 1, participant_id, *entry) for entry in entries]
    return pd.DataFrame(rows, columns=["agent", "participant_id", "parameter", "true", "recovered"])


def parse_true_distributions(bound_model: BoundModel, truth: Mapping[str, str]) -> list[Prior | None]:
    """Parse the distributions of simulated agents' true values.

    Parameters
    ----------
    bound_model : BoundModel
    truth : mapping of str to str
        Distributions by the name of a free parameter (``w_5``), or of all its ``by`` levels (``w``).

    Returns
    -------
    list of Prior or None, length n_free_parameters
        None where `truth` has no entry.
    """
    known_names = []
    for parameter in bound_model.free_parameters:
        known_names += [parameter.name, parameter.parameter]
    unknown_names = [name for name in truth if name not in known_names]
    if unknown_names:
        raise InputError(
            *(f"truth: {format_unknown_name('parameter', name, known_names)}" for name in unknown_names)
        )
    distributions = []
    for parameter in bound_model.free_parameters:
        text = truth.get(parameter.name, truth.get(parameter.parameter))
        distributions.append(parse_prior(text) if text else None)
    return distributions


def _assign_schedules(
    participant_ids: list[str], agent_count: int, bound_models: Iterable[BoundModel]
) -> list[str]:
    """Return the participant whose schedule each agent plays, evenly spaced over `participant_ids`.

    Agents are added until each pool of the hierarchical `bound_models` has `MIN_POOL_SIZE`.
    """
    indices = np.arange(agent_count) * len(participant_ids) // agent_count
    schedule_ids = [participant_ids[index] for index in indices]
    for bound_model in bound_models:
        if not bound_model.is_pooled:
            continue
        pool_labels = bound_model.pool_labels
        pool_sizes = Counter(pool_labels[participant_id] for participant_id in schedule_ids)
        for participant_id in participant_ids * MIN_POOL_SIZE:
            if pool_sizes[pool_labels[participant_id]] < MIN_POOL_SIZE:
                schedule_ids.append(participant_id)
                pool_sizes[pool_labels[participant_id]] += 1
    return schedule_ids


def _sample_true_values(
    bound_model: BoundModel,
    fitted_values: Mapping[str, np.ndarray],
    truth: Mapping[str, str],
    agents_by_pool: Mapping[str, list[int]],
    seed: int,
    draw_index: int,
) -> np.ndarray:
    """Draw values as `recover_parameters` describes, with shape (n_agents, n_free_parameters)."""
    rng = make_rng(seed, "truth", draw_index) if draw_index else make_rng(seed, "truth")
    agent_count = sum(map(len, agents_by_pool.values()))
    true_values = sample_initial_values(bound_model.free_parameters, agent_count, rng, uniform_fraction=0)
    fits_by_pool: dict[str, list[np.ndarray]] = {}
    for participant_id, values in fitted_values.items():
        fits_by_pool.setdefault(bound_model.pool_labels[participant_id], []).append(values)

    for index, distribution in enumerate(parse_true_distributions(bound_model, truth)):
        if distribution:
            parameter = replace(bound_model.free_parameters[index], initial_distribution=distribution)
            true_values[:, [index]] = sample_initial_values([parameter], agent_count, rng, uniform_fraction=0)
        elif len(fitted_values) >= MIN_FITS_TO_RESAMPLE:
            for pool_label, agent_indices in agents_by_pool.items():
                candidates = [values[index] for values in fits_by_pool[pool_label]]
                true_values[agent_indices, index] = rng.choice(candidates, len(agent_indices))
    return true_values


def summarize_recovery(agents: pd.DataFrame) -> pd.DataFrame:
    """Compute each parameter's correlation with the truth, its bias and its root mean squared error.

    Parameters
    ----------
    agents : DataFrame
        The result of `recover_parameters`.

    Returns
    -------
    DataFrame
        A row for each parameter.
    """
    rows = []
    for name, table in agents.groupby("parameter", sort=False):
        pearson, spearman = compute_correlations(table[["true", "recovered"]])
        errors = table["recovered"] - table["true"]
        rmse = (errors**2).mean() ** 0.5
        rows.append((name, len(table), pearson, spearman, errors.mean(), rmse))
    return pd.DataFrame(rows, columns=["parameter", "n", "pearson", "spearman", "bias", "rmse"])


def compute_confusion_matrix(
    bound_models: Mapping[str, BoundModel],
    parameter_tables: Mapping[str, pd.DataFrame],
    *,
    agents: int = 30,
    seed: int = 0,
    allow_unconverged: bool = False,
) -> pd.DataFrame:
    """Simulate each model at the participants' values, fit every model, and count the best-fitting ones.

    Parameters
    ----------
    bound_models, parameter_tables : mapping
        Each model and its table of fitted parameters, by label.
    agents : int
        The number of agents of each model. A hierarchical fit raises it to three in each pool.
    seed : int
    allow_unconverged : bool
        Whether the agents' chains may be used if they have not converged.

    Returns
    -------
    DataFrame
        A row for each simulated and fitted model, with the fraction of agents for which the fitted model
        is best by BIC and by the Laplace evidence.
    """
    rows = []
    for simulated_label, simulated_model in bound_models.items():
        fitted_values = simulated_model.extract_values(parameter_tables[simulated_label])
        participant_ids = make_rng(seed, "confusion").permutation(list(fitted_values)).tolist()
        schedule_ids = _assign_schedules(participant_ids, agents, bound_models.values())
        agent_tables = []
        for agent_index, participant_id in enumerate(schedule_ids):
            rng = make_rng(seed, "confusion", simulated_label, agent_index)
            simulator = Simulator(simulated_model, participant_id)
            records = simulate_valid_agent(simulator, fitted_values[participant_id], rng)
            table = build_simulated_table(simulated_model, {participant_id: records})
            row_indices, _ = merge_records(simulated_model, {participant_id: records})
            is_skipped = ~simulated_model.encoded.status.is_simulated[row_indices]
            agent_tables.append(
                table.assign(participant_id=agent_index, _schedule_id=participant_id, _is_skipped=is_skipped)
            )
        trials = pd.concat(agent_tables, ignore_index=True)

        fits = {label: _fit_agents(bound_model, trials, seed) for label, bound_model in bound_models.items()}
        if not allow_unconverged:
            for label, table in fits.items():
                check_refit_convergence(table["flags"], f"{label} on the agents of {simulated_label}")
        measures = pd.concat(fits, axis=1).swaplevel(axis=1)
        best_by_bic = measures["bic"].idxmin(axis=1)
        best_by_laplace = measures["log_evidence"].idxmax(axis=1)
        for fitted_label in bound_models:
            bic_fraction = (best_by_bic == fitted_label).mean()
            laplace_fraction = (best_by_laplace == fitted_label).mean()
            rows.append((simulated_label, fitted_label, bic_fraction, laplace_fraction, len(schedule_ids)))
    return pd.DataFrame(rows, columns=["simulated", "fitted", "share_best", "share_best_laplace", "n"])


def _fit_agents(bound_model: BoundModel, trials: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Fit a model to simulated `trials`, with each agent in the pool of its ``_schedule_id``."""
    settings = bound_model.settings
    if settings.pool_by:
        trials = trials.assign(_pool=trials["_schedule_id"].map(bound_model.pool_labels))
        settings = settings.model_copy(update={"pool_by": "_pool"})
    return bind_model(trials, settings, trials["_is_skipped"]).fit(seed=seed)


def fit_halves(
    bound_model: BoundModel, participant_ids: Sequence[str], split: str, seed: int = 0
) -> pd.DataFrame:
    """Fit each half of the trials, for split-half reliability.

    The model learns from every trial, as the participant did, and is scored on one half's choices.

    Parameters
    ----------
    bound_model : BoundModel
    participant_ids : sequence of str
    split : {"odd_even", "halves"}
    seed : int

    Returns
    -------
    DataFrame
        Two rows of parameters for each participant. The column ``half`` is "odd" or "even", or "first" or
        "second".
    """
    trials = bound_model.trials
    is_second_half = pd.Series(False, trials.index)
    for row_indices in bound_model.row_indices.values():
        ordered_rows = np.sort(row_indices)
        if split == "odd_even":
            is_second_half.iloc[ordered_rows[1::2]] = True
        else:
            is_second_half.iloc[ordered_rows[(len(ordered_rows) + 1) // 2 :]] = True
    half_names = ("odd", "even") if split == "odd_even" else ("first", "second")
    is_missed = pd.Series(bound_model.encoded.status.is_declared_missed, trials.index)
    tables = []
    for name, is_counted in zip(half_names, (~is_second_half, is_second_half)):
        half_model = bind_model(trials, bound_model.settings, is_missed, is_counted)
        tables.append(half_model.fit(participant_ids, seed).assign(half=name))
    return pd.concat(tables, ignore_index=True)

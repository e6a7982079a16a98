"""Choosing every participant's surrogates, and checking that they can test the signal."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mbfmri.errors import ErrorCollector, InputError, format_list
from mbfmri.multivariate.settings import MultivariateSettings, SurrogateSource
from mbfmri.multivariate.surrogates import build_comparison, permute_runs, select_donors
from mbfmri.multivariate.variables import BEHAVIOR_ROW, RUN, TRIAL, VariableLayout, check_trial_counts
from mbfmri.rng import make_rng
lazy from mbfmri.behavior.bound_model import BoundModel
lazy from mbfmri.behavior.rejection_sampling import simulate_valid_agent
lazy from mbfmri.behavior.simulator import Simulator

MAX_SURROGATE_CORRELATION = 0.9
_HIGH_SURROGATE_CORRELATION = 0.7


@dataclass(frozen=True, eq=False)
class SampleSurrogates:
    """The surrogates of all participants of one analysis.

    Attributes
    ----------
    layout : VariableLayout
    values : dict of str to array of shape (n_surrogates, n_runs, n_trials_per_run, n_columns)
        By participant ID.
    summary : dict of str to float
        The medians over participants of ``surrogate_correlation``, ``n_surrogates`` and ``n_trials``.
    """

    layout: VariableLayout
    values: dict[str, np.ndarray]
    summary: dict[str, float]

    def list_warnings(self) -> list[str]:
        """List what users should know about the surrogates."""
        correlation = self.summary["surrogate_correlation"]
        warnings = []
        if correlation > _HIGH_SURROGATE_CORRELATION:
            warnings.append(
                f"the surrogates correlate with the signal at {correlation:.2f}, which lowers power."
            )
        if len(self.values) == 1:
            warnings.append(
                "with one participant there is no group test, and p is the signal's rank among "
                f"{self.summary['n_surrogates']:g} surrogates."
            )
        return warnings


def resolve_surrogates[Entry: MultivariateSettings](
    settings: Entry, participant_count: int, model_signals: Collection[str]
) -> Entry:
    """Return `settings` with ``surrogates`` set, or raise InputError if the requested ones are unavailable.

    Parameters
    ----------
    settings : MultivariateSettings
    participant_count : int
    model_signals : collection of str
        The signals of the fitted behavioural model, if there is one.
    """
    other_names = [name for name in settings.column_names if name.removesuffix("_model") not in model_signals]
    can_simulate = not other_names and settings.resolved_method != "crossnobis"
    if settings.surrogates == "simulated" and not can_simulate:
        raise InputError(
            f'surrogates is "simulated", but a fitted model cannot simulate '
            f"{format_list(other_names or settings.column_names)}; expected only its signals, also as "
            'covariates. Set surrogates = "participants".'
        )
    if settings.surrogates == "participants" and participant_count < 2:
        raise InputError(
            f'surrogates is "participants", but found {participant_count} participant; expected at least 2. '
            'Set it to "simulated" or "runs".'
        )
    default: SurrogateSource = "participants"
    if participant_count < 2:
        default = "simulated" if can_simulate else "runs"
    return settings.model_copy(update={"surrogates": settings.surrogates or default})


def simulate_signals(
    bound_model: BoundModel,
    parameters: pd.DataFrame,
    trials: pd.DataFrame,
    settings: MultivariateSettings,
    seed: int,
) -> np.ndarray:
    """Let agents with a participant's parameters play that participant's schedule, and return their signals.

    Parameters
    ----------
    bound_model : BoundModel
        Restricted to the participant.
    parameters : DataFrame
        The participant's estimates, or posterior draws.
    trials : DataFrame
        The participant's `select_trials`.
    settings : MultivariateSettings
    seed : int

    Returns
    -------
    array of shape (n_surrogates, n_trials, len(settings.column_names))
    """
    ((participant_id, draws),) = bound_model.extract_draws(parameters).items()
    simulator = Simulator(bound_model, participant_id)
    rng = make_rng(seed, "simulated surrogates", participant_id)
    names = [name.removesuffix("_model") for name in settings.column_names]
    signals = np.full((settings.surrogate_count, len(bound_model.records), len(names)), np.nan)
    for agent_signals in signals:
        values = draws[rng.integers(len(draws))]
        records = simulate_valid_agent(simulator, values, rng)[simulator.is_scored]
        computed = bound_model.make_likelihood(participant_id, records).compute_signals(values)
        agent_signals[bound_model.get_scored_rows(participant_id)] = np.column_stack(
            [computed[name] for name in names]
        )
    return signals[:, trials[BEHAVIOR_ROW]]


def check_sample_trials(trials_by_participant: Mapping[str, pd.DataFrame]) -> None:
    """Raise InputError unless there are participants, and all have enough runs and trials."""
    if not trials_by_participant:
        raise InputError("found no participant with a fitted run; expected at least 1. Check exclude.")
    check_trial_counts({label: trials[RUN].to_numpy() for label, trials in trials_by_participant.items()})


def collect_surrogates(
    trials_by_participant: Mapping[str, pd.DataFrame],
    simulated_signals: Mapping[str, np.ndarray],
    settings: MultivariateSettings,
    seed: int,
) -> SampleSurrogates:
    """Collect the surrogates that ``settings.surrogates`` names, and check them against the signals.

    Parameters
    ----------
    trials_by_participant : mapping of str to DataFrame
        Each participant's `select_trials`.
    simulated_signals : mapping of str to array
        Each participant's `simulate_signals`. Empty for other surrogates.
    settings : MultivariateSettings
        From `resolve_surrogates`.
    seed : int

    Returns
    -------
    SampleSurrogates
    """
    check_sample_trials(trials_by_participant)
    layout = VariableLayout.from_trials(list(trials_by_participant.values()), settings)
    all_values = np.array([layout.encode_trials(trials) for trials in trials_by_participant.values()])
    surrogates = {}
    rows = []
    errors = ErrorCollector()
    for index, (participant_id, trials) in enumerate(trials_by_participant.items()):
        if settings.surrogates == "participants":
            values = all_values[select_donors(index, len(all_values), settings.surrogate_count)]
        elif settings.surrogates == "runs":
            rng = make_rng(seed, "run permutations", participant_id)
            values = permute_runs(all_values[index], settings.surrogate_count, rng)
        else:
            columns = [settings.column_names.index(name) for name, _ in layout.columns]
            values = np.full((settings.surrogate_count, *all_values.shape[1:]), np.nan)
            values[:, trials[RUN], trials[TRIAL]] = simulated_signals[participant_id][..., columns]
        surrogates[participant_id] = values
        with errors.collect_errors(participant_id):
            correlations = build_comparison(all_values[index], values, layout).correlations
            rows.append([correlations.mean(), len(correlations), len(trials)])
    errors.raise_if_errors()
    medians = np.median(rows, axis=0).tolist()
    summary = dict(zip(["surrogate_correlation", "n_surrogates", "n_trials"], medians))
    _check_correlation(summary["surrogate_correlation"])
    return SampleSurrogates(layout, surrogates, summary)


def _check_correlation(correlation: float) -> None:
    if correlation > MAX_SURROGATE_CORRELATION:
        raise InputError(
            "the surrogates hardly differ from the signal: their median absolute correlation with it is "
            f"{correlation:.2f}; expected at most {MAX_SURROGATE_CORRELATION}. The signal then cannot be "
            "distinguished from anything else with its time course. If everyone had the same sequence but "
            'the runs differ, set surrogates = "runs". Otherwise test a signal that differs between '
            "participants."
        )

"""The posterior of a model that was fitted by MCMC, and its files."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel
lazy import xarray as xr

from mbfmri.behavior.mcmc.sampler import MAX_R_HAT, MIN_ESS
from mbfmri.behavior.mcmc.summary import POPULATION_DESCRIPTIONS
from mbfmri.behavior.parameters import DRAW_COLUMN
from mbfmri.errors import InputError, format_list
from mbfmri.files import read_json, sanitize_filename, write_json
from mbfmri.tabular.io import read_output_table, write_table

SIGNAL_DRAW_COUNT = 200  # the Monte Carlo error of a signal is then 7% of its posterior SD
_UNCONVERGED_FLAG = re.compile(r"\b(population_)?not_converged\b")


class SamplingSummary(BaseModel):
    """The content of ``posterior.json``.

    Attributes
    ----------
    parameter_names : list of str
        The free parameters.
    formulas : dict of str to str
        The formula of each parameter of the population table.
    sd_groups : list of str
        The groups that have their own SDs; empty if those are common.
    chain_count, warmup_count, iteration_count, draw_count : int
        The chains; and the sweeps that each discarded, made after that, and stored.
    max_r_hat, min_ess_bulk : float
        Over the population and all participants.
    unconverged_parameters, unconverged_participants : list of str
        The parameters whose population, and the participants whose values, miss the criteria.
    """

    parameter_names: list[str]
    formulas: dict[str, str]
    sd_groups: list[str]
    chain_count: int
    warmup_count: int
    iteration_count: int
    draw_count: int
    max_r_hat: float
    min_ess_bulk: float
    unconverged_parameters: list[str]
    unconverged_participants: list[str]

    @property
    def has_converged(self) -> bool:
        """Whether R-hat and the effective sample size meet their criteria everywhere."""
        return not (self.unconverged_parameters or self.unconverged_participants)

    def format_failure(self, label: str) -> str:
        """Describe what has not converged in the model `label`, and the remedies."""
        subjects = []
        if self.unconverged_parameters:
            subjects.append(f"the population of {format_list(self.unconverged_parameters)}")
        if self.unconverged_participants:
            subjects.append(format_list(self.unconverged_participants))
        return (
            f"the chains of {label} have not converged after {self.iteration_count} iterations, for "
            f"{' and for '.join(subjects)}: found R-hat up to {self.max_r_hat:.3f} and a bulk "
            f"ESS down to {self.min_ess_bulk:.0f}; expected below {MAX_R_HAT} and above {MIN_ESS}. "
            "Raise max_iterations, fix or drop parameters that trade off, or narrow population_priors. To "
            "use the fit as it is, set allow_unconverged = true."
        )


@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """The draws of a hierarchical model, and their summaries.

    Attributes
    ----------
    population : DataFrame, n_rows rows
        The intercepts, effects and SDs; the content of ``population.tsv``.
    population_draws, natural_population_draws : ndarray, shape (n_chains, n_draws, n_rows)
        On the link scale, and in natural units.
    participant_ids : list of str
    participant_draws : ndarray, shape (n_chains, n_draws, n_participants, n_free_parameters)
        In natural units.
    marginal_logliks : ndarray, shape (n_chains, n_used_draws, n_participants)
        Each participant's log-likelihood given the population, for a subset of the draws.
    summary : SamplingSummary
    """

    population: pd.DataFrame
    population_draws: np.ndarray
    natural_population_draws: np.ndarray
    participant_ids: list[str]
    participant_draws: np.ndarray
    marginal_logliks: np.ndarray
    summary: SamplingSummary

    def __repr__(self) -> str:
        columns = ["parameter", "term", "mean", "lower", "upper", "natural_mean", "r_hat", "ess_bulk"]
        return str(self.population[columns].round(3))

    def select_signal_draws(self) -> np.ndarray:
        """Return the draws over which signals are averaged, of shape (n_selected, n_participants, n_free).

        They are evenly spaced, and alternate between the chains.
        """
        chain_count, draw_count = self.participant_draws.shape[:2]
        selected_count = min(SIGNAL_DRAW_COUNT, draw_count)
        indices = np.arange(selected_count)
        return self.participant_draws[indices % chain_count, indices * draw_count // selected_count]

    def tabulate_signal_draws(self) -> pd.DataFrame:
        """Return `select_signal_draws` in the form of `tabulate_draws`."""
        return tabulate_draws(self.select_signal_draws(), self.participant_ids, self.summary.parameter_names)

    def to_datatree(self) -> xr.DataTree:
        """Convert the draws to the ``DataTree`` that ArviZ takes.

        Returns
        -------
        DataTree
            Its ``posterior`` has ``population`` and ``population_natural``, along ``coefficient``, and each
            free parameter along ``participant_id``. Its ``log_likelihood`` has `marginal_logliks`.
        """
        chain_count, draw_count = self.population_draws.shape[:2]
        coefficient_axes = ("chain", "draw", "coefficient")
        participant_axes = ("chain", "draw", "participant_id")
        variables = {
            "population": (coefficient_axes, self.population_draws),
            "population_natural": (coefficient_axes, self.natural_population_draws),
        }
        for index, name in enumerate(self.summary.parameter_names):
            variables[sanitize_filename(name)] = (participant_axes, self.participant_draws[..., index])
        labels = {"chain": np.arange(chain_count), "participant_id": self.participant_ids}
        coefficient_names = list(self.population["parameter"] + ": " + self.population["term"])
        posterior = xr.Dataset(
            variables, labels | {"draw": np.arange(draw_count), "coefficient": coefficient_names}
        )
        log_likelihood = xr.Dataset(
            {"responses": (participant_axes, self.marginal_logliks)},
            labels | {"draw": np.arange(self.marginal_logliks.shape[1])},
        )
        return xr.DataTree.from_dict({"posterior": posterior, "log_likelihood": log_likelihood})


def check_refit_convergence(flags: Iterable[object], subject: str) -> None:
    """Raise InputError if the `flags` of the fits to `subject` show unconverged chains.

    Each of `flags` is a cell of that column in a table of parameters, or the flags of an `Estimate`.
    """
    if any(_UNCONVERGED_FLAG.search(str(text)) for text in flags):
        raise InputError(
            f"the chains for {subject} have not converged; expected R-hat below {MAX_R_HAT} and a bulk ESS "
            f"above {MIN_ESS}. Raise max_iterations. To use them as they are, set allow_unconverged = true."
        )


def tabulate_draws(draws: np.ndarray, participant_ids: Sequence[str], names: Sequence[str]) -> pd.DataFrame:
    """Convert draws to the table of parameters over which `BoundModel.compute_signals` averages.

    Parameters
    ----------
    draws : ndarray, shape (n_draws, n_participants, n_free_parameters)
    participant_ids, names : sequence of str

    Returns
    -------
    DataFrame
        A row for each participant and draw, with ``participant_id``, `DRAW_COLUMN` and `names`.
    """
    table = pd.DataFrame(np.concatenate(draws.swapaxes(0, 1)), columns=list(names))
    table.insert(0, "participant_id", np.repeat(np.array(participant_ids, object), len(draws)))
    table.insert(1, DRAW_COLUMN, np.tile(np.arange(len(draws)), len(participant_ids)))
    return table


def save_posterior(posterior: Posterior, directory: Path, prefix: str = "") -> None:
    """Write ``population.tsv``, ``posterior.json`` and ``posterior.nc``, each with `prefix` before it."""
    write_table(posterior.population, directory / f"{prefix}population.tsv", POPULATION_DESCRIPTIONS)
    write_json(posterior.summary.model_dump(), directory / f"{prefix}posterior.json")
    posterior.to_datatree().to_netcdf(directory / f"{prefix}posterior.nc", engine="netcdf4")


def load_posterior(directory: Path, prefix: str = "") -> Posterior:
    """Read what `save_posterior` wrote."""
    summary = SamplingSummary.model_validate(read_json(directory / f"{prefix}posterior.json"))
    tree = xr.load_datatree(directory / f"{prefix}posterior.nc", engine="netcdf4")
    draws = tree["posterior"]
    participant_draws = [draws[sanitize_filename(name)].to_numpy() for name in summary.parameter_names]
    return Posterior(
        population=read_output_table(
            directory / f"{prefix}population.tsv", ["parameter", "term", "contrast"]
        ),
        population_draws=draws["population"].to_numpy(),
        natural_population_draws=draws["population_natural"].to_numpy(),
        participant_ids=draws["participant_id"].to_numpy().tolist(),
        participant_draws=np.stack(participant_draws, axis=-1),
        marginal_logliks=tree["log_likelihood"]["responses"].to_numpy(),
        summary=summary,
    )

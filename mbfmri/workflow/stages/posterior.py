"""The fit stage's hidden files of a model that is fitted by MCMC."""

from pathlib import Path

import numpy as np
import pandas as pd

from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.mcmc.posterior import (
    Posterior,
    SamplingSummary,
    load_posterior,
    save_posterior,
    tabulate_draws,
)
from mbfmri.files import read_json, sanitize_filename
from mbfmri.workflow.cache import MissingResultError

# Later stages need only these draws, and reading them does not load the netCDF library.
_SIGNAL_DRAWS_FILENAME = "signal_draws.npy"


def get_posterior_path(root: Path, label: str) -> Path:
    """Return the file of a model's draws below `root`, an output or staging directory."""
    return root / ".mbfmri/posteriors" / sanitize_filename(label) / "posterior.nc"


def store_posterior(posterior: Posterior, staging_directory: Path, label: str) -> None:
    """Write a model's posterior as part of its fit."""
    directory = get_posterior_path(staging_directory, label).parent
    save_posterior(posterior, directory)
    np.save(directory / _SIGNAL_DRAWS_FILENAME, posterior.select_signal_draws())


def read_posterior(path: Path) -> Posterior:
    """Read the posterior whose file is `path`, a result of `get_posterior_path`."""
    return load_posterior(path.parent)


def read_sampling_summary(path: Path) -> SamplingSummary:
    """Read the diagnostics of the posterior whose file is `path`."""
    return SamplingSummary.model_validate(read_json(path.with_suffix(".json")))


def read_signal_draws(path: Path, bound_model: BoundModel, participant_ids: list[str]) -> pd.DataFrame:
    """Read the draws over which signals are averaged, for the model and participants in `path`."""
    try:
        draws = np.load(path.with_name(_SIGNAL_DRAWS_FILENAME))
    except OSError, ValueError, EOFError:  # deleted or edited, which only a command that computes repairs
        raise MissingResultError(f"model {bound_model.settings.label} has no posterior draws.") from None
    return tabulate_draws(draws, participant_ids, bound_model.parameter_names)

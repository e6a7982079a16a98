"""The steps of the fit stage: estimating parameters, and writing the ``behavior`` directory."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from mbfmri.behavior import api
from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.choice_predictions import save_choice_predictions
from mbfmri.behavior.mcmc.fitting import is_sampled
from mbfmri.behavior.mcmc.predictors import read_predictors
from mbfmri.behavior.results import save_fit
from mbfmri.files import sanitize_filename, to_json_value
from mbfmri.study.events import add_derived_columns
from mbfmri.study.trials import concatenate_tables
from mbfmri.tabular.columns import get_column
from mbfmri.workflow.stages import posterior


def get_fit_filename(bound_model: BoundModel, participant_id: str) -> str:
    """Return the path of a participant's fit, relative to the output directory."""
    directory = "pooled_fits" if bound_model.is_pooled else "fits"
    model_name = sanitize_filename(bound_model.settings.label)
    return f".mbfmri/{directory}/{model_name}/{sanitize_filename(participant_id.removeprefix('sub-'))}.json"


def make_fit_call(
    bound_model: BoundModel, participant_ids: list[str], given_parameters: pd.DataFrame | None, seed: int
) -> partial[Any]:
    """Bind `_save_estimates` to only these participants' data."""
    if given_parameters is not None:
        given_parameters = given_parameters[
            get_column(given_parameters, "participant_id").isin(participant_ids)
        ]
    selected_model = bound_model.select_participants(participant_ids)
    predictors = None
    if given_parameters is None and is_sampled(selected_model):
        predictors = read_predictors(selected_model.trials, selected_model.settings.predictor_names)
    return partial(_save_estimates, selected_model, given_parameters, seed, predictors)


def _save_estimates(
    bound_model: BoundModel,
    given_parameters: pd.DataFrame | None,
    seed: int,
    predictors: pd.DataFrame | None,
    staging_directory: Path,
) -> list[dict[str, Any]]:
    """Write each participant's row of the parameters table to its own file, and return the rows.

    `predictors` only enters the cache key, since that of `bound_model` omits the columns of ``formula``.
    """
    table, model_posterior = api.estimate_model(bound_model, given_parameters, seed)
    if model_posterior is not None:
        posterior.store_posterior(model_posterior, staging_directory, bound_model.settings.label)
    rows = table.to_dict("records")
    for row in rows:
        path = staging_directory / get_fit_filename(bound_model, row["participant_id"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(row, default=to_json_value), encoding="utf-8")
    return list(rows)


def add_deferred_columns(
    trials: pd.DataFrame, deferred_columns: Mapping[str, Mapping[str, str]]
) -> pd.DataFrame:
    """Add each participant's derived columns, and move ``participant_id`` to the front."""
    tables = []
    for participant_id, table in trials.groupby("participant_id", sort=False):
        table, _ = add_derived_columns(table, deferred_columns[participant_id])
        tables.append(table)
    trials = concatenate_tables(tables)
    return trials[["participant_id", *trials.columns.drop("participant_id")]]


def save_fit_tables(
    bound_models: Mapping[str, BoundModel],
    parameter_tables: Mapping[str, pd.DataFrame],
    trajectory_parameters: pd.DataFrame,
    posterior_paths: Mapping[str, Path],
    allow_unconverged: bool,
    deferred_columns: Mapping[str, Mapping[str, str]],
    line_numbers: np.ndarray | None,
    likelihood_ratio: Literal["bootstrap", "mean"],
    seed: int,
    dependencies: list[Any],
    staging_directory: Path,
) -> list[str]:
    """Write the ``behavior`` directory, and return the IDs of its participants.

    `line_numbers` restores the row order of ``[behavior] table``. `dependencies` only enters the cache key:
    it has the files of the fits, and the columns and settings that the keys of `bound_models` omit.
    """
    fit = api.build_fit(bound_models, parameter_tables, trajectory_parameters, likelihood_ratio, seed)
    posteriors = {label: posterior.read_posterior(path) for label, path in posterior_paths.items()}
    fit = api.attach_posteriors(fit, posteriors, allow_unconverged)
    trials = add_deferred_columns(fit.trials, deferred_columns)
    if line_numbers is not None:
        trials = trials.iloc[np.argsort(line_numbers, kind="stable")]
    save_fit(replace(fit, trials=trials), staging_directory / "behavior")
    if not fit.is_withheld(fit.label):
        save_choice_predictions(fit.bound_model, fit.parameters, staging_directory / "behavior")
    return list(fit.parameters["participant_id"])

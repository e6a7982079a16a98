"""The result of fitting a model, and its files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.comparison import COMPARISON_DESCRIPTIONS, LOO_DESCRIPTIONS, compare_models
from mbfmri.behavior.definition import describe_definition
from mbfmri.behavior.estimators.hierarchical_mcmc import describe_sampled_columns
from mbfmri.behavior.likelihood_ratio import RATIO_DESCRIPTIONS
from mbfmri.behavior.mcmc.posterior import Posterior, load_posterior, save_posterior
from mbfmri.behavior.response_checks import describe_likelihood
from mbfmri.behavior.settings import FitSettings
from mbfmri.errors import InputError
from mbfmri.files import read_json, sanitize_filename, write_json
from mbfmri.tabular.io import read_output_table, write_table


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A fitted model, and the models that it was compared with.

    Only `parameters` and `trials` are required, so that saved tables suffice.

    Attributes
    ----------
    parameters : DataFrame
        A row for each participant: estimates, measures of fit and flags.
    trials : DataFrame
        The trials with the model's signals. An input column named like a signal gets the suffix ``_input``.
    parameter_names : list of str
        The free parameters. By default, the columns between ``participant_id`` and ``loglik``.
    label : str
        The model's name.
    comparison_parameters : mapping of str to DataFrame
        The `parameters` of each model in ``compare``, by label.
    likelihood_ratios : DataFrame or None
        The tests between nested models; None if no two models are nested.
    bound_models : mapping of str to BoundModel
        Each model bound to the trials, by label. It is empty for saved results.
    settings : FitSettings or None
        The keywords of `fit_model`; None for saved results.
    has_given_parameters : bool
        Whether the values were given to `fit_model`, so that there is no posterior to draw from.
    posteriors : mapping of str to Posterior
        Of each model that was fitted with ``method = "mcmc"``, by label.
    allow_unconverged : bool
        Whether results may be derived from chains that have not converged.
    """

    parameters: pd.DataFrame
    trials: pd.DataFrame
    parameter_names: list[str] = field(default_factory=list)
    label: str = "model"
    comparison_parameters: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    likelihood_ratios: pd.DataFrame | None = None
    bound_models: Mapping[str, BoundModel] = field(default_factory=dict)
    settings: FitSettings | None = None
    has_given_parameters: bool = False
    posteriors: Mapping[str, Posterior] = field(default_factory=dict)
    allow_unconverged: bool = False

    def __post_init__(self) -> None:
        if not self.parameter_names and not self.bound_models:
            columns = list(self.parameters.columns)
            object.__setattr__(self, "parameter_names", columns[1 : columns.index("loglik")])

    @property
    def bound_model(self) -> BoundModel:
        """The model bound to its trials, for recovery, predictive checks and posterior draws."""
        if self.label not in self.bound_models:
            raise InputError(
                f"the fit of {self.label} has saved tables but no model. Call fit_model instead."
            )
        return self.bound_models[self.label]

    @property
    def posterior(self) -> Posterior:
        """The draws of a fit by MCMC. ``posterior.to_datatree()`` gives them to ArviZ."""
        if self.label not in self.posteriors:
            raise InputError(f'{self.label} has no posterior draws. Fit it with method = "mcmc".')
        return self.posteriors[self.label]

    @property
    def population(self) -> pd.DataFrame:
        """The intercepts, effects and SDs of a fit by MCMC, with their intervals and diagnostics."""
        return self.posterior.population

    def is_withheld(self, label: str) -> bool:
        """Return whether no result may be derived from the model `label`, for lack of convergence."""
        if self.allow_unconverged or label not in self.posteriors:
            return False
        return not self.posteriors[label].summary.has_converged

    def check_convergence(self, *labels: str) -> None:
        """Raise InputError if any of the models `labels` `is_withheld`."""
        for label in filter(self.is_withheld, labels):
            raise InputError(f"fit: {self.posteriors[label].summary.format_failure(label)}")

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """The result of `compare_models` for this model and those in ``compare``; n/a if any is withheld."""
        comparison = compare_models({self.label: self.parameters, **self.comparison_parameters})
        if any(map(self.is_withheld, self.posteriors)):
            return comparison[["model", "n_parameters"]].reindex(columns=comparison.columns)
        return comparison

    def summary(self) -> pd.DataFrame:
        """Return the quartiles of each parameter and of the BIC, with a row for each."""
        quartiles = self.parameters[[*self.parameter_names, "bic"]].quantile([0.25, 0.5, 0.75])
        return quartiles.set_axis(["25%", "median", "75%"]).T

    def _format_heading(self) -> list[str]:
        counts = f"{len(self.parameters)} participants, {self.parameters['flags'].notna().sum()} flagged"
        if not self.bound_models:
            return [f"{self.label}: {counts}"]
        return [
            f"{self.label} ({self.bound_model.settings.method}): {counts}",
            *self.bound_model.format_coding(),
        ]

    def __repr__(self) -> str:
        return "\n".join([*self._format_heading(), str(self.summary().round(3))])

    def _repr_html_(self) -> str:
        heading = "<br>".join(map(escape, self._format_heading()))
        return f"<p>{heading}</p>{self.summary().round(3).to_html()}"


def save_fit(fit: Fit, directory: Path) -> None:
    """Write the tables of a fit with their sidecars, and the descriptions of its models.

    Parameters
    ----------
    fit : Fit
        With `bound_models`.
    directory : Path
        The ``behavior`` directory of the outputs.
    """
    bound_model = fit.bound_model
    for label, table in {fit.label: fit.parameters, **fit.comparison_parameters}.items():
        prefix = get_file_prefix(label, fit.label)
        descriptions = fit.bound_models[label].describe_columns(table)
        if "elpd_loo" in table:
            sampled_descriptions = describe_sampled_columns(fit.bound_models[label].parameter_names)
            descriptions |= {name: text for name, text in sampled_descriptions.items() if name in table}
        write_table(table, directory / f"{prefix}parameters.tsv", descriptions)
        if label in fit.posteriors:
            save_posterior(fit.posteriors[label], directory, prefix)

    descriptions = dict.fromkeys(fit.trials.columns, "From the input")
    if "run_index" in descriptions:
        descriptions["run_index"] = "The run's place in time, from 1"
    write_table(fit.trials, directory / "trials.tsv", descriptions | bound_model.describe_columns(fit.trials))

    descriptions = COMPARISON_DESCRIPTIONS | LOO_DESCRIPTIONS
    write_table(
        fit.comparison, directory / "comparison.tsv", {name: descriptions[name] for name in fit.comparison}
    )
    if fit.likelihood_ratios is not None:
        write_table(fit.likelihood_ratios, directory / "likelihood_ratios.tsv", RATIO_DESCRIPTIONS)
    write_json(_describe_main_model(bound_model), directory / "model.json")
    model_descriptions = {label: _describe_settings(model) for label, model in fit.bound_models.items()}
    write_json(model_descriptions, directory / "models.json")


def load_fit(directory: Path) -> Fit:
    """Read what `save_fit` wrote.

    Parameters
    ----------
    directory : Path
        The ``behavior`` directory of the outputs.

    Returns
    -------
    Fit
        Without `bound_models`.
    """
    main_model = read_json(directory / "model.json")
    comparison_parameters = {}
    posteriors = {}
    comparison = read_output_table(directory / "comparison.tsv", ["model"])
    for label in comparison["model"]:
        prefix = get_file_prefix(label, main_model["model"])
        if prefix:
            comparison_parameters[label] = read_output_table(directory / f"{prefix}parameters.tsv")
        if "elpd_loo" in comparison and (directory / f"{prefix}posterior.nc").exists():
            posteriors[label] = load_posterior(directory, prefix)
    likelihood_ratios = None
    if (directory / "likelihood_ratios.tsv").exists():
        likelihood_ratios = read_output_table(directory / "likelihood_ratios.tsv", ["model", "nested_in"])
    return Fit(
        parameters=read_output_table(directory / "parameters.tsv"),
        trials=read_output_table(directory / "trials.tsv", ["session"]),
        parameter_names=list(main_model["parameters"]),
        label=main_model["model"],
        comparison_parameters=comparison_parameters,
        likelihood_ratios=likelihood_ratios,
        posteriors=posteriors,
        allow_unconverged=has_measures(comparison),
    )


def has_measures(comparison: pd.DataFrame) -> bool:
    """Return whether a `Fit.comparison` has its numbers, which unconverged chains withhold."""
    return bool(comparison["mean_loglik"].notna().any())


def get_file_prefix(label: str, main_label: str) -> str:
    """Return the start of the file names of the model `label`, which is empty for the study's model."""
    return "" if label == main_label else f"model-{sanitize_filename(label)}_"


def _describe_main_model(bound_model: BoundModel) -> dict[str, Any]:
    """Return the content of ``model.json``."""
    parameters = {}
    for parameter in bound_model.free_parameters:
        parameters[parameter.name] = {
            "low": parameter.low,
            "high": parameter.high,
            "prior": str(parameter.prior),
        }
    encoded = bound_model.encoded
    return {
        "model": bound_model.settings.label,
        "parameters": parameters,
        "signals": list(bound_model.spec.signals),
        "labels": {name: labels for name, labels in encoded.labels.items() if name in encoded.source_columns},
    }


def _describe_settings(bound_model: BoundModel) -> dict[str, Any]:
    """Return a model's entry in ``models.json``. Its settings include those that it inherited."""
    settings = bound_model.settings.model_dump(mode="json", exclude={"name"})
    model_name = settings.pop("model")
    return {
        "model": model_name,
        "free_parameters": bound_model.parameter_names,
        "settings": settings,
        **describe_definition(bound_model),
        **describe_likelihood(bound_model),
    }

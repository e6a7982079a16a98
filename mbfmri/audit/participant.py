"""One participant's audit: every variant of the design, fitted on one read of each run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mbfmri.audit.evidence import SignalLikelihood, compute_log_bayes_factor
from mbfmri.audit.plan import AuditPlan, list_design_variants
from mbfmri.audit.signals import ModelAlternatives, list_model_modulators
from mbfmri.audit.variants import Check, DesignVariant, TaskModel
from mbfmri.design.builder import RunDesign, TaskColumns, convolve_condition
from mbfmri.design.events import (
    Amplitudes,
    Condition,
    compute_amplitudes,
    compute_pooled_sd,
    compute_scale_divisors,
)
from mbfmri.design.hrf import get_basis_suffixes
from mbfmri.design.settings import DesignSettings
from mbfmri.errors import InputError, add_error_context
from mbfmri.first_level.contrasts import Contrast, combine_runs
from mbfmri.first_level.estimates import GLMDesign, RunEstimates
from mbfmri.first_level.fitter import FirstLevelFitter
from mbfmri.first_level.geometry import read_analysis_space
from mbfmri.first_level.run import FittedRun, fit_independent_series
from mbfmri.first_level.series_cache import NO_SERIES_CACHE, SeriesCache
from mbfmri.first_level.single_trial import estimate_event_betas
from mbfmri.spaces.base import Space, TimeSeries
from mbfmri.spaces.formats import ImageLike
from mbfmri.spaces.mesh_files import MeshLike
from mbfmri.spaces.regions import RegionSettings, parse_region

ESTIMATE_TEXT_COLUMNS = ["check", "variant", "effect", "region"]
_ESTIMATE_NUMERIC_COLUMNS = ["value", "estimate", "se", "modulator_sd", "similarity", "attenuation"]
_ESTIMATE_COLUMNS = [
    "participant_id",
    "check",
    "variant",
    "value",
    "effect",
    "region",
    "estimate",
    "se",
    "modulator_sd",
    "similarity",
    "attenuation",
]


@dataclass(frozen=True, eq=False)
class ParticipantAudit:
    """One participant's results.

    Attributes
    ----------
    estimates : DataFrame
        A row for each variant, effect and region. For a model, ``estimate`` is the log Bayes factor
        against the baseline. ``similarity`` is the correlation of a variant's regressor with the
        study's, and ``attenuation`` the beta that the study's design finds if the variant's true beta is 1.
    single_trials : DataFrame or None
        The events rows of the trials, with ``participant_id``, ``run``, ``event``, ``volume`` and a column
        ``beta_REGION`` for each region. None if no trial gets a beta.
    space : Space
        The features of the maps below.
    log_bayes_factors : dict of str to ndarray, shape (n_features,)
        By model. Empty without ``maps``.
    trial_betas : dict of (str, str) to ndarray, shape (n_trials, n_features)
        By run label and event. Empty without ``single_trial_maps``.
    """

    estimates: pd.DataFrame
    single_trials: pd.DataFrame | None
    space: Space
    log_bayes_factors: dict[str, np.ndarray]
    trial_betas: dict[tuple[str, str], np.ndarray]


def audit_participant(
    participant_id: str,
    bolds: Sequence[ImageLike],
    masks: Sequence[ImageLike],
    designs: Mapping[str, RunDesign],
    plan: AuditPlan,
    alternatives: ModelAlternatives | None,
    mesh: MeshLike | None = None,
    series_cache: SeriesCache = NO_SERIES_CACHE,
) -> ParticipantAudit:
    """Fit every variant of the design to each region's mean series, and each model's design to every voxel.

    Parameters
    ----------
    participant_id : str
    bolds : sequence of image, length n_runs
        Each is read once.
    masks : sequence of image
        The voxels in all of them are analysed.
    designs : mapping of str to RunDesign, length n_runs
        By run label, in the order of `bolds`.
    plan : AuditPlan
    alternatives : ModelAlternatives or None
        Of this participant alone; None without a behavioural model.
    mesh : MeshFiles, optional
        The meshes of surface data.
    series_cache : SeriesCache, optional

    Returns
    -------
    ParticipantAudit
    """
    run_designs = list(designs.values())
    model_modulators = []
    if alternatives is not None:
        model_modulators = list_model_modulators(run_designs[0], alternatives.main_model.signal_names)
    variants = list_design_variants(run_designs, plan, alternatives, model_modulators)
    builder = _VariantDesignBuilder(run_designs, plan.fir_settings)
    space = read_analysis_space(bolds, masks, plan.first_level, mesh)
    auditor = _RunAuditor(participant_id, designs, builder, variants, model_modulators, plan, space)

    fitter = FirstLevelFitter(
        bolds, builder.study_designs, space, plan.first_level, series_cache, auditor.average_regions
    )
    runs = fitter.fit(auditor.audit_run)

    log_bayes_factors = {}
    for label in runs[0].voxel_likelihoods:
        log_bayes_factors[label] = compute_log_bayes_factor([run.voxel_likelihoods[label] for run in runs])
    trial_tables = []
    trial_betas: dict[tuple[str, str], np.ndarray] = {}
    for run in runs:
        trial_tables += run.trial_tables
        trial_betas |= run.trial_betas
    return ParticipantAudit(
        estimates=_build_estimates_table(participant_id, variants, runs, builder, plan),
        single_trials=pd.concat(trial_tables, ignore_index=True) if trial_tables else None,
        space=space,
        log_bayes_factors=log_bayes_factors,
        trial_betas=trial_betas,
    )


class _ConvolvedEvent(NamedTuple):
    amplitudes: Amplitudes
    columns: TaskColumns


class _VariantDesignBuilder:
    """Builds the variants' designs, which keep each run's confounds and drifts."""

    def __init__(self, run_designs: Sequence[RunDesign], fir_settings: DesignSettings) -> None:
        self.run_designs = run_designs
        self.fir_settings = fir_settings
        self.study_designs = [GLMDesign.from_matrix(design.design_matrix) for design in run_designs]
        # By the identity of the occurrences, so that variants share the events that they leave unchanged.
        self._convolved_events: dict[tuple[int, bool], _ConvolvedEvent] = {}

    def convolve_events(self, task_model: TaskModel, run_index: int) -> list[_ConvolvedEvent]:
        run_design = self.run_designs[run_index]
        is_fitted = [True for _ in task_model.runs]
        divisors = compute_scale_divisors(task_model.runs, run_design.settings.scale, is_fitted)[run_index]
        events = []
        for occurrences in task_model.runs[run_index]:
            is_fir = occurrences.event.name == task_model.fir_event
            key = (id(occurrences), is_fir)
            if key not in self._convolved_events:
                amplitudes = compute_amplitudes(occurrences, divisors.get(occurrences.event.name, {}))
                settings = self.fir_settings if is_fir else run_design.settings
                columns = convolve_condition(Condition(occurrences, amplitudes), run_design.timing, settings)
                self._convolved_events[key] = _ConvolvedEvent(amplitudes, columns)
            events.append(self._convolved_events[key])
        return events

    def build_design(self, task_model: TaskModel, run_index: int) -> GLMDesign:
        blocks = [event.columns for event in self.convolve_events(task_model, run_index)]
        names = [name for block in blocks for name in block.names]
        values = np.hstack([block.values for block in blocks])
        return self.study_designs[run_index].replace_task(names, values)

    def list_modulator_columns(self, task_model: TaskModel, modulators: Collection[str]) -> list[str]:
        """List the columns of `modulators` that `task_model` has in any run, in the order of the design."""
        existing_names = set()
        for run_index in range(len(self.run_designs)):
            for event in self.convolve_events(task_model, run_index):
                existing_names.update(event.columns.names)
        settings = self.run_designs[0].settings
        suffixes = get_basis_suffixes(settings, self.run_designs[0].timing.tr)
        terms = [term for event in settings.events for term in event.terms]
        names = []
        for term in terms:
            if term.modulator.name in modulators:
                names += [term.name + suffix for suffix in suffixes]
        return [name for name in names if name in existing_names]

    def compare_regressor(self, task_model: TaskModel, name: str) -> dict[str, float]:
        """Return the ``modulator_sd``, ``similarity`` and ``attenuation`` of the variant's column `name`.

        The result is empty unless `name` is a modulated regressor that the study's design can estimate.
        """
        amplitudes_by_run = []
        covariance = np.zeros((2, 2))
        weighted_beta_sum = 0.0
        precision_sum = 0.0
        for run_index, study_design in enumerate(self.study_designs):
            if not study_design.regressors.is_estimable({name: 1}):
                continue
            study_index = study_design.names.index(name)
            for amplitudes, columns in self.convolve_events(task_model, run_index):
                if name not in columns.names or name not in amplitudes.names[1:]:
                    continue
                amplitudes_by_run.append(amplitudes.unorthogonalized[:, amplitudes.names.index(name)])
                variant_column = columns.unorthogonalized[:, columns.names.index(name)]
                study_column = self.run_designs[run_index].unorthogonalized[:, study_index]
                covariance += np.cov(variant_column, study_column)

                # The least-squares beta of the study's column, if the data are the variant's column.
                to_beta = study_design.basis.to_betas[study_index]
                beta = to_beta @ (study_design.basis.task_columns.T @ variant_column)
                beta_variance = to_beta @ to_beta
                weighted_beta_sum += beta / beta_variance
                precision_sum += 1 / beta_variance
        if not amplitudes_by_run:
            return {}
        return {
            "modulator_sd": compute_pooled_sd(amplitudes_by_run),
            "similarity": covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]),
            "attenuation": weighted_beta_sum / precision_sum,
        }


@dataclass(frozen=True, eq=False)
class _RunAudit:
    """What is kept of one run. The likelihoods are by model, and the rest is as in `ParticipantAudit`."""

    voxel_likelihoods: dict[str, SignalLikelihood]
    region_likelihoods: dict[str, SignalLikelihood]
    region_estimates: dict[TaskModel, RunEstimates]
    trial_tables: list[pd.DataFrame]
    trial_betas: dict[tuple[str, str], np.ndarray]


class _RunAuditor:
    """The callbacks of `FirstLevelFitter`, which use each run while it is in memory."""

    def __init__(
        self,
        participant_id: str,
        designs: Mapping[str, RunDesign],
        builder: _VariantDesignBuilder,
        variants: Sequence[DesignVariant],
        model_modulators: Collection[str],
        plan: AuditPlan,
        space: Space,
    ) -> None:
        self.participant_id = participant_id
        self.run_labels = list(designs)
        self.builder = builder
        self.variants = variants
        self.model_modulators = model_modulators
        self.plan = plan
        self.region_masks = {}
        self.region_weights = {}
        for name, region in plan.regions.items():
            with add_error_context(f"region '{name}'"):
                self.region_masks[name] = space.get_region_mask(region)
                features = np.flatnonzero(self.region_masks[name])
                self.region_weights[name] = np.ones(len(features))
                parsed_region = parse_region(region)
                if not isinstance(parsed_region, RegionSettings) or parsed_region.weights == "area":
                    self.region_weights[name] = space.get_mean_weights(features)

    def average_regions(self, _run_index: int, series: TimeSeries) -> TimeSeries:
        means = np.empty((len(series.values), len(self.region_masks)), np.float32)
        for region_index, (name, region_mask) in enumerate(self.region_masks.items()):
            values = series.values[:, region_mask]
            has_data = np.isfinite(values).all(axis=0)
            if not has_data.any():
                raise InputError(
                    f"the region '{name}' has no voxel with data; expected at least 1. Leave it out of "
                    "[audit] regions."
                )
            means[:, region_index] = np.average(values[:, has_data], 1, self.region_weights[name][has_data])
        return TimeSeries(means, series.global_means)

    def audit_run(self, run_index: int, voxel_run: FittedRun, region_series: TimeSeries) -> _RunAudit:
        voxel_likelihoods = {}
        if self.plan.settings.maps:
            voxel_likelihoods = self._fit_models(voxel_run, run_index)

        region_run = None
        region_likelihoods = {}
        region_estimates = {}
        if self.region_masks:
            # The intensity threshold selects voxels, and must not remove a region.
            settings = self.plan.first_level.model_copy(update={"mask_threshold": 0})
            region_run = fit_independent_series(
                region_series, self.builder.study_designs[run_index], settings
            )
            region_likelihoods = self._fit_models(region_run, run_index)
            for variant in self.variants:
                if variant.check != Check.MODEL and variant.task_model not in region_estimates:
                    design = self.builder.build_design(variant.task_model, run_index)
                    region_estimates[variant.task_model] = region_run.fit_design(design)

        run_design = self.builder.run_designs[run_index]
        trial_tables = []
        trial_betas = {}
        for condition in run_design.conditions:
            if condition.event.name not in self.plan.single_trial_events:
                continue
            trial_tables.append(self._build_trial_table(region_run, run_index, condition))
            if self.plan.settings.single_trial_maps:
                betas = estimate_event_betas(
                    voxel_run, run_design, condition, self.plan.settings.single_trial_method
                )
                trial_betas[self.run_labels[run_index], condition.event.name] = betas
        return _RunAudit(voxel_likelihoods, region_likelihoods, region_estimates, trial_tables, trial_betas)

    def _fit_models(self, run: FittedRun, run_index: int) -> dict[str, SignalLikelihood]:
        noise_variance = run.fit_design(self.builder.study_designs[run_index]).variance
        likelihoods = {}
        for variant in self.variants:
            if variant.check == Check.MODEL:
                estimates = run.fit_design(self.builder.build_design(variant.task_model, run_index))
                columns = self.builder.list_modulator_columns(variant.task_model, self.model_modulators)
                likelihoods[variant.name] = SignalLikelihood.from_estimates(
                    estimates, columns, noise_variance
                )
        return likelihoods

    def _build_trial_table(
        self, region_run: FittedRun | None, run_index: int, condition: Condition
    ) -> pd.DataFrame:
        run_design = self.builder.run_designs[run_index]
        rows = condition.occurrences.rows
        columns: dict[str, Any] = {
            "participant_id": self.participant_id,
            "run": self.run_labels[run_index],
            "event": condition.event.name,
            "volume": np.arange(len(rows)),
        }
        if region_run is not None:
            betas = estimate_event_betas(
                region_run, run_design, condition, self.plan.settings.single_trial_method
            )
            for region_name, region_betas in zip(self.region_masks, betas.T):
                columns[format_beta_column(region_name)] = region_betas
        return run_design.events.iloc[rows].assign(**columns)


def format_beta_column(region_name: str) -> str:
    """Return the name of a region's column in `ParticipantAudit.single_trials`."""
    return f"beta_{region_name}"


def _build_estimates_table(
    participant_id: str,
    variants: Sequence[DesignVariant],
    runs: Sequence[_RunAudit],
    builder: _VariantDesignBuilder,
    plan: AuditPlan,
) -> pd.DataFrame:
    rows = []
    regional_variants = variants if plan.regions else []
    for variant in regional_variants:
        labels = {
            "participant_id": participant_id,
            "check": variant.check.value,
            "variant": variant.name,
            "value": variant.value,
        }
        if variant.check == Check.MODEL:
            factors = compute_log_bayes_factor([run.region_likelihoods[variant.name] for run in runs])
            variant_rows = [
                {"region": name, "estimate": factor} for name, factor in zip(plan.regions, factors)
            ]
        else:
            run_estimates = [run.region_estimates[variant.task_model] for run in runs]
            variant_rows = _estimate_effects(variant, run_estimates, builder, plan)
        rows += [labels | row for row in variant_rows]
    table = pd.DataFrame(rows, columns=_ESTIMATE_COLUMNS)
    return table.astype(dict.fromkeys(_ESTIMATE_NUMERIC_COLUMNS, float))


def _estimate_effects(
    variant: DesignVariant, runs: list[RunEstimates], builder: _VariantDesignBuilder, plan: AuditPlan
) -> list[dict[str, Any]]:
    """Combine the runs, and return a row for each region and each effect that they can estimate."""
    contrasts = plan.contrasts
    if variant.effect_columns is not None:
        contrasts = {
            effect: Contrast([{column: 1.0}], is_f=False) for effect, column in variant.effect_columns.items()
        }
    rows = []
    for effect, contrast in contrasts.items():
        if not contrast.is_estimable([run.regressors for run in runs]):
            continue
        comparison = {}
        if variant.effect_columns is None and len(contrast.columns) == 1:
            comparison = builder.compare_regressor(variant.task_model, contrast.columns[0])
        maps = combine_runs(runs, contrast, plan.first_level)
        for region, estimate, variance in zip(plan.regions, maps["effect"], maps["variance"]):
            rows.append(
                {
                    "effect": effect,
                    "region": region,
                    "estimate": estimate,
                    "se": np.sqrt(variance),
                    **comparison,
                }
            )
    return rows

"""The audit stage: a step for each participant's variants of the design, and one for the answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from mbfmri.audit.participant import ESTIMATE_TEXT_COLUMNS, audit_participant
from mbfmri.audit.plan import AuditPlan, build_audit_plan, check_audit_settings, select_regions
from mbfmri.audit.results import save_audit, summarize_audit
from mbfmri.audit.scaling import (
    AuditedRegression,
    format_unaudited_warning,
    remove_excluded_participants,
    select_auditable_regressions,
)
from mbfmri.audit.settings import AuditSettings
from mbfmri.audit.signals import ModelAlternatives, build_model_alternatives
from mbfmri.bids.alignment import check_alignment
from mbfmri.errors import ErrorCollector, InputError
from mbfmri.files import sanitize_filename
from mbfmri.first_level.geometry import read_analysis_space
from mbfmri.first_level.series_cache import SeriesCache
from mbfmri.glm_names import format_glm_directory, parse_effect
from mbfmri.spaces.formats import MapFormat, format_map_path
from mbfmri.spaces.mesh_files import MeshFiles
from mbfmri.tabular.columns import find_column
from mbfmri.tabular.expressions import list_expression_columns
from mbfmri.tabular.io import read_output_table, write_table
from mbfmri.workflow import geometry
from mbfmri.workflow.cache import Step
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.covariates import load_covariates
from mbfmri.workflow.manifest import StepManifest
from mbfmri.workflow.stages import design, first_level, fit, single_trial

_PARTICIPANT_DIRECTORY = ".mbfmri/audit"


@dataclass(frozen=True)
class _ParticipantFiles:
    """The files of one participant's step. `evidence` has a map for each model, by label."""

    estimates: Path
    trials: Path | None
    evidence: dict[str, Path]


def check_stage(context: PipelineContext) -> None:
    """Validate the first level, ``[audit]`` and the regions, without reading the BOLD."""
    errors = ErrorCollector()
    with errors.collect_errors():
        first_level.check_stage(context)
    for glm_context in _list_audited_glms(context):
        with errors.collect_errors():
            _check_glm(glm_context)
    errors.raise_if_errors()


def run_stage(context: PipelineContext) -> None:
    """Audit each GLM that can be audited."""
    errors = ErrorCollector()
    for glm_context in _list_audited_glms(context):
        with errors.collect_errors():
            _audit_glm(glm_context)
    for glm_context in context.list_glms():
        if reason := _find_reason_to_skip(glm_context):
            glm_context.add_warning("audit", f"The audit skipped this GLM, since {reason}.")
    errors.raise_if_errors()


def _find_reason_to_skip(context: PipelineContext) -> str | None:
    study = context.study
    if study.design.ppi:
        return "it has a PPI, whose terms do not follow changes of the design"
    if study.design.hrf == "fir":
        return "it has no response shape"
    if context.glm.task and not (select_regions(study.regions, study.audit) or study.audit.single_trial_maps):
        return "it has no behavioural model, and no region is audited"
    return None


def _list_audited_glms(context: PipelineContext) -> list[PipelineContext]:
    """List the GLMs to audit. If there is none, list the first, whose check gives the reason."""
    glm_contexts = context.list_glms()
    return [glm for glm in glm_contexts if not _find_reason_to_skip(glm)] or glm_contexts[:1]


def _get_audit_settings(context: PipelineContext) -> AuditSettings:
    """Return ``[audit]`` without the events and modulators that only other GLMs have."""
    foreign_events: set[str] = set()
    foreign_modulators: set[str] = set()
    for glm_context in _list_audited_glms(context):
        for event in design.get_design_settings(glm_context).events:
            foreign_events.add(event.name)
            foreign_modulators.update(modulator.name for modulator in event.modulators)
    for event in design.get_design_settings(context).events:
        foreign_events.discard(event.name)
        foreign_modulators.difference_update(modulator.name for modulator in event.modulators)

    settings = context.study.audit
    expectations = {
        key: value for key, value in settings.expectations.items() if key not in foreign_modulators
    }
    single_trial = settings.single_trial and [
        name for name in settings.single_trial if name not in foreign_events
    ]
    return settings.model_copy(update={"expectations": expectations, "single_trial": single_trial})


def _check_glm(context: PipelineContext) -> None:
    study = context.study
    design_settings = design.get_design_settings(context)
    participant_ids = design.list_bold_participants(context)
    errors = ErrorCollector()
    if design_settings.ppi:
        errors.add(f"{context.location}: the audit does not cover a PPI. Add a GLM without one.")
    with errors.collect_errors(f"{context.study_path}: audit"):
        has_model = study.behavior is not None
        check_audit_settings(
            _get_audit_settings(context), design_settings, study.regions, len(participant_ids), has_model
        )
    for participant_id in participant_ids:
        with errors.collect_errors():  # the audit pools sessions, even where the first level separates them
            check_alignment(design.list_bold_runs(context, participant_id), context.dataset.derivatives)
    for name, region in select_regions(study.regions, study.audit).items():
        with errors.collect_errors(f"{context.study_path}: regions.{name}"):
            for participant_id in participant_ids[:1]:
                bold_path = design.get_bold_path(design.list_bold_runs(context, participant_id)[0])
                mesh = geometry.get_participant_mesh(context, participant_id)
                read_analysis_space([bold_path], [], study.first_level, mesh).get_region_mask(region)
    errors.raise_if_errors()


def _audit_glm(context: PipelineContext) -> None:
    """Audit each participant who has a fitted run, and write the tables and maps over all of them."""
    participant_ids = [
        participant_id
        for participant_id in design.list_bold_participants(context)
        if design.get_or_build_designs(context, participant_id).fitted_runs
    ]
    plan = _build_plan(context)
    alternatives = _build_alternatives(context)
    steps = [
        _make_participant_step(context, participant_id, plan, alternatives)
        for participant_id in participant_ids
    ]
    manifests = context.cache.run_steps(steps, "Audit", processes=True)
    if plan.settings.single_trial_maps:
        _write_trial_maps(context, participant_ids, plan)

    participant_files = [
        _list_participant_files(context, participant_id, manifest)
        for participant_id, manifest in zip(participant_ids, manifests)
    ]
    regressions = _load_regressions(context, plan, participant_ids)
    call = partial(
        _save_summary,
        participant_files,
        regressions,
        list(plan.regions),
        plan.settings.simulations,
        context.seed,
        context.glm_name,
        geometry.get_participant_mesh(context, participant_ids[0]),
    )
    manifest = context.cache.run_step(context.format_step_name("audit", "tables"), call)
    context.add_warning("audit", *manifest.info)


def _build_plan(context: PipelineContext) -> AuditPlan:
    repetition_times = []
    for participant_id in design.list_bold_participants(context):
        repetition_times += [timing.tr for timing in design.read_timings(context, participant_id)]
    return build_audit_plan(
        _get_audit_settings(context),
        design.get_design_settings(context),
        context.study.first_level,
        first_level.get_contrasts(context),
        context.study.regions,
        repetition_times,
    )


def _build_alternatives(context: PipelineContext) -> ModelAlternatives | None:
    behavior = context.study.behavior
    if behavior is None:
        return None
    dataset = context.dataset
    root = context.root
    model_label = design.get_model_label(context) or behavior.label
    bound_models = {model_label: fit.get_bound_model(root, model_label)} | fit.get_bound_models(root)
    estimates = fit.get_or_fit_parameters(root, model_label)
    groups = None
    if dataset.has_participants_table and find_column(
        dataset.load_participants_table().columns, behavior.group_by
    ):
        groups = fit.get_participant_column(context, behavior.group_by, estimates["participant_id"])
    return build_model_alternatives(
        bound_models,
        {label: fit.get_trajectory_parameters(root, label) for label in bound_models},
        estimates,
        groups,
        has_given_parameters=behavior.parameters is not None and model_label == behavior.label,
        settings=context.study.audit,
        seed=context.seed,
        posterior_draws=fit.get_posterior_draws(root, model_label),
    )


def _load_regressions(
    context: PipelineContext, plan: AuditPlan, participant_ids: Sequence[str]
) -> list[AuditedRegression]:
    study = context.study
    own_regressions = []
    for settings in study.roi_regression:
        if isinstance(settings.effect, str):
            glm_name, contrast_name = parse_effect(settings.effect, study.glm)
            if glm_name == context.glm_name:
                own_regressions.append(settings.model_copy(update={"effect": contrast_name}))
    auditable_settings = select_auditable_regressions(
        own_regressions,
        plan.regions,
        study.design,
        study.first_level,
        has_model=study.behavior is not None,
    )
    regressions = []
    for settings in auditable_settings:
        try:
            names = settings.list_columns()
            if settings.rows:
                names += list_expression_columns(settings.rows)
            included_ids = remove_excluded_participants(participant_ids, settings)
            table = load_covariates(context.root, names, included_ids)
        except InputError as error:
            context.add_warning("audit", format_unaudited_warning(settings, error))
        else:
            regressions.append(AuditedRegression(settings, table))
    return regressions


# Each participant's files, relative to the output directory


def _get_estimates_path(glm_name: str | None, participant_id: str) -> str:
    return f"{format_glm_directory(_PARTICIPANT_DIRECTORY, glm_name)}/{participant_id}_estimates.tsv"


def _get_trials_path(glm_name: str | None, participant_id: str) -> str:
    return f"{format_glm_directory(_PARTICIPANT_DIRECTORY, glm_name)}/{participant_id}_trials.tsv"


def _get_evidence_path(
    glm_name: str | None, participant_id: str, model_index: int, map_format: MapFormat
) -> str:
    directory = format_glm_directory(_PARTICIPANT_DIRECTORY, glm_name)
    return format_map_path(f"{directory}/{participant_id}_evidence{model_index}", map_format)


def _get_trial_map_path(
    glm_name: str | None, participant_id: str, run_label: str, event_name: str, map_format: MapFormat
) -> str:
    event_label = sanitize_filename(event_name)
    directory = format_glm_directory("audit", glm_name)
    stem = f"{directory}/{participant_id}/{run_label}_event-{event_label}_stat-trialBeta_statmap"
    return format_map_path(stem, map_format)


def _list_participant_files(
    context: PipelineContext, participant_id: str, manifest: StepManifest
) -> _ParticipantFiles:
    output_directory = context.output_directory
    glm_name = context.glm_name
    trials_path = None
    if _get_trials_path(glm_name, participant_id) in manifest.files:
        trials_path = output_directory / _get_trials_path(glm_name, participant_id)
    map_format = geometry.get_map_format(context, participant_id)
    evidence_paths = {
        label: output_directory / _get_evidence_path(glm_name, participant_id, index, map_format)
        for index, label in enumerate(manifest.info)
    }
    return _ParticipantFiles(
        output_directory / _get_estimates_path(glm_name, participant_id), trials_path, evidence_paths
    )


# Steps


def _make_participant_step(
    context: PipelineContext, participant_id: str, plan: AuditPlan, alternatives: ModelAlternatives | None
) -> Step:
    fitted_labels = {run.label for run in design.get_or_build_designs(context, participant_id).fitted_runs}
    bold_runs = [run for run in design.list_bold_runs(context, participant_id) if run.label in fitted_labels]
    if alternatives is not None:
        alternatives = alternatives.select_participant(participant_id)
    # Only the summary uses `simulations`, and other steps write the trials' maps, so neither is in the key.
    settings = plan.settings.model_copy(update={"simulations": 0, "single_trial_maps": False})
    call = partial(
        _save_participant_audit,
        design.collect_design_inputs(context, participant_id),
        {run.label: design.get_bold_path(run) for run in bold_runs},
        first_level.list_masks(context, bold_runs),
        geometry.get_participant_mesh(context, participant_id),
        SeriesCache(context.study.data.series_cache),
        replace(plan, settings=settings),
        alternatives,
        context.glm_name,
    )
    return Step(context.format_step_name("audit", participant_id), call, participant_id)


def _save_participant_audit(
    design_inputs: design.DesignInputs,
    bolds: dict[str, Path],
    masks: list[Path],
    mesh: MeshFiles | None,
    series_cache: SeriesCache,
    plan: AuditPlan,
    alternatives: ModelAlternatives | None,
    glm_name: str | None,
    staging_directory: Path,
) -> list[str]:
    """Audit the runs in `bolds`, which are by label. Return the labels of the models that have a map."""
    participant_id = design_inputs.participant_id
    all_designs = design_inputs.build_designs()
    designs = {label: all_designs[label] for label in bolds}
    audit = audit_participant(
        participant_id, list(bolds.values()), masks, designs, plan, alternatives, mesh, series_cache
    )
    map_format = audit.space.map_format

    write_table(audit.estimates, staging_directory / _get_estimates_path(glm_name, participant_id))
    if audit.single_trials is not None:
        write_table(audit.single_trials, staging_directory / _get_trials_path(glm_name, participant_id))
    for index, values in enumerate(audit.log_bayes_factors.values()):
        audit.space.write_data(
            values, staging_directory / _get_evidence_path(glm_name, participant_id, index, map_format)
        )
    return list(audit.log_bayes_factors)


def _write_trial_maps(context: PipelineContext, participant_ids: Sequence[str], plan: AuditPlan) -> None:
    """Write the betas of the single-trial stage as images, with the GLM's smoothing."""
    all_betas = single_trial.get_or_estimate_betas(
        context,
        participant_ids,
        plan.single_trial_events,
        plan.settings.single_trial_method,
        is_smoothed=True,
    )
    steps = []
    for participant_id, betas in all_betas.items():
        call = partial(_save_trial_maps, betas, participant_id, context.glm_name)
        steps.append(Step(context.format_step_name("audit/trials", participant_id), call, participant_id))
    context.cache.run_steps(steps, "Single-trial maps")


def _save_trial_maps(
    betas: single_trial.SavedBetas, participant_id: str, glm_name: str | None, staging_directory: Path
) -> None:
    space = betas.files.read_space()
    for (run_label, event_name), betas_path in betas.paths.items():
        path = _get_trial_map_path(glm_name, participant_id, run_label, event_name, space.map_format)
        space.write_data(np.load(betas_path), staging_directory / path)


def _save_summary(
    participants: Sequence[_ParticipantFiles],
    regressions: Sequence[AuditedRegression],
    region_names: list[str],
    simulation_count: int,
    seed: int,
    glm_name: str | None,
    mesh: MeshFiles | None,
    staging_directory: Path,
) -> list[str]:
    """Write the audit's tables and maps, and return its warnings."""
    result = summarize_audit(
        [read_output_table(files.estimates, ESTIMATE_TEXT_COLUMNS) for files in participants],
        [read_output_table(files.trials) for files in participants if files.trials],
        [files.evidence for files in participants],
        regressions,
        simulation_count,
        seed,
        mesh,
    )
    save_audit(result, region_names, staging_directory / format_glm_directory("audit", glm_name))
    return result.warnings

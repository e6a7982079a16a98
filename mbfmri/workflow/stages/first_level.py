"""The first-level stage. A GLM and its contrasts are separate steps, so a new contrast reads no BOLD.

`check_stage`, `run_stage` and the functions of an effect cover all GLMs. The others act on the GLM of their
context.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from mbfmri.bids.alignment import check_alignment
from mbfmri.bids.entities import format_entities
from mbfmri.bids.runs import Run
from mbfmri.design.summary import RunSummary
from mbfmri.errors import ErrorCollector, InputError, add_error_context, format_list, format_unknown_name
from mbfmri.first_level.contrasts import (
    Contrast,
    check_contrasts_within_sessions,
    group_runs,
    make_contrasts,
    select_estimable_contrasts,
)
from mbfmri.first_level.geometry import read_analysis_space
from mbfmri.first_level.run import RunDiagnostics
from mbfmri.first_level.saving import FirstLevelSummary, SavedFirstLevel
from mbfmri.first_level.series_cache import SeriesCache
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.first_level.variants import (
    AS_FITTED,
    ContrastPlan,
    Scaling,
    Variant,
    list_scalings,
    plan_contrast,
)
from mbfmri.glm_names import format_effect, parse_effect
from mbfmri.memoization import memoize
from mbfmri.spaces.io import count_volumes
from mbfmri.spaces.mesh_files import MeshFiles
from mbfmri.workflow import geometry
from mbfmri.workflow.cache import Step
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.first_level_steps import (
    FirstLevelInputs,
    fit_and_save_glms,
    write_contrasts,
    write_runs_table,
)
from mbfmri.workflow.paths import FirstLevelPaths
from mbfmri.workflow.stages import design

_EFFECT_MAP_COLUMNS = ["participant_id", "session", "map", "variance", "bold", "modulator_sd"]


@dataclass(frozen=True)
class RunGroup:
    """The runs that are combined into one set of maps: a participant's, or one session's.

    Attributes
    ----------
    participant_id : str
    session : str or None
        None unless sessions are separate.
    paths : FirstLevelPaths
    runs : list of RunSummary
    contrasts : dict of str to Contrast
        The GLM's contrasts that these runs can estimate.
    """

    participant_id: str
    session: str | None
    paths: FirstLevelPaths
    runs: list[RunSummary]
    contrasts: dict[str, Contrast]

    @property
    def name(self) -> str:
        """The group's name in step names and messages, such as ``sub-01`` or ``ses-a/sub-01``."""
        if self.session:
            return f"ses-{self.session}/{self.participant_id}"
        return self.participant_id

    def get_map_path(self, contrast_name: str, statistic: str, variant: Variant = AS_FITTED) -> str:
        """Return the path of a contrast's map, relative to the output directory."""
        return self.paths.get_map_path(contrast_name, statistic, variant)


def check_stage(context: PipelineContext) -> None:
    """Validate the designs, the contrasts, the masks and the runs' alignment, without reading the BOLD."""
    errors = ErrorCollector()
    with errors.collect_errors():
        design.check_stage(context)
    has_valid_designs = not errors.messages
    for glm_context in context.list_glms():
        with errors.collect_errors():
            _check_glm(glm_context, has_valid_designs)
    errors.raise_if_errors()


def _check_glm(context: PipelineContext, has_valid_designs: bool) -> None:
    errors = ErrorCollector()
    with errors.collect_errors():
        get_contrasts(context)
    estimable_names: set[str] = set()
    for participant_id in design.list_bold_participants(context):
        for mask in list_masks(context, design.list_bold_runs(context, participant_id)):
            with errors.collect_errors():
                count_volumes(mask)  # validates the header
        with errors.collect_errors():
            for run_group in list_run_groups(context, participant_id, dry_run=True):
                estimable_names.update(run_group.contrasts)
                check_alignment(list_group_bold_runs(context, run_group), context.dataset.derivatives)
                count_features(context, run_group)  # validates the space
    errors.raise_if_errors()

    inestimable_names = sorted(set(get_contrasts(context)) - estimable_names)
    is_whole_study = not context.dataset.requested_ids  # a subset need not have every regressor
    if inestimable_names and is_whole_study and has_valid_designs:
        raise InputError(
            f"{context.location}: {format_list(inestimable_names)} is constant in all participants' runs; "
            "expected it to vary in at least 1. Remove it."
        )


def count_features(context: PipelineContext, run_group: RunGroup) -> int:
    """Count the features in which `run_group` is fitted, from headers and masks."""
    bold_runs = list_group_bold_runs(context, run_group)
    bolds = tuple(design.get_bold_path(run) for run in bold_runs)
    masks = tuple(list_masks(context, bold_runs))
    mesh = geometry.get_participant_mesh(context, run_group.participant_id)
    settings_json = _get_fit_settings(context, run_group.participant_id).model_dump_json()
    return _count_features(context.root, bolds, masks, settings_json, mesh)


@memoize
def _count_features(
    context: PipelineContext,
    bolds: tuple[Path, ...],
    masks: tuple[Path, ...],
    settings_json: str,
    mesh: MeshFiles | None,
) -> int:
    settings = FirstLevelSettings.model_validate_json(settings_json)
    return read_analysis_space(bolds, masks, settings, mesh).n_features


def _get_fit_settings(context: PipelineContext, participant_id: str) -> FirstLevelSettings:
    """Get the settings that the fit depends on."""
    settings = geometry.get_applied_settings(context, participant_id)
    return settings.reset_keys("contrasts", "combine_runs", "sessions")


def run_stage(context: PipelineContext) -> None:
    """Fit each participant's runs, and write their contrasts' maps and each GLM's table of runs."""
    errors = ErrorCollector()
    fits = []
    for glm_context in context.list_glms():
        with errors.collect_errors():
            for participant_id in design.list_bold_participants(glm_context):
                with errors.collect_errors():
                    fits += [(glm_context, group) for group in list_run_groups(glm_context, participant_id)]

    glm_steps = [_make_glm_step(glm_context, run_group) for glm_context, run_group in fits]
    with errors.collect_errors():  # every participant whose data could be read still gets maps
        context.cache.run_steps(glm_steps, "First level")

    contrast_steps = []
    for (glm_context, run_group), glm_step in zip(fits, glm_steps):
        if glm_step.name in context.cache.used:
            contrast_steps.append(_make_contrast_step(glm_context, run_group))
            _add_warnings(glm_context, run_group)
    with errors.collect_errors():
        context.cache.run_steps(contrast_steps, "Contrasts")

    table_steps = []
    if not context.is_participant_level:
        for glm_context in context.list_glms():  # one GLM's missing fits do not invalidate another's table
            with suppress(InputError):  # the cause has been recorded above
                table_steps.append(_make_table_step(glm_context))
    with errors.collect_errors():
        context.cache.run_steps(table_steps)
    errors.raise_if_errors()


def _make_table_step(context: PipelineContext) -> Step:
    diagnostics: dict[str, dict[str, RunDiagnostics]] = {}
    for participant_id in design.list_bold_participants(context):
        for run_group in list_run_groups(context, participant_id):
            manifest = context.cache.get_manifest(_format_glm_step_name(context, run_group))
            participant_diagnostics = diagnostics.setdefault(participant_id, {})
            for run_label, fields in manifest.info.items():
                participant_diagnostics[run_label] = RunDiagnostics.model_validate(fields)
    call = partial(write_runs_table, diagnostics, context.glm_name)
    return Step(context.format_step_name("first-level", "table"), call)


def _add_warnings(context: PipelineContext, run_group: RunGroup) -> None:
    missing_names = sorted(set(get_contrasts(context)) - set(run_group.contrasts))
    if missing_names:
        message = f"{run_group.name} has no map of {format_list(missing_names)}: no run can estimate it."
        context.add_warning("first-level", message)
    has_mask = bool(list_masks(context, list_group_bold_runs(context, run_group)))
    if run_group.paths.map_format == "nifti" and not has_mask:
        message = f"{run_group.name} has no brain mask, so every voxel that varies was fitted."
        context.add_warning("first-level", message)
    context.add_warning("first-level", *geometry.list_warnings(context, run_group.participant_id))


def _format_stem(bold_run: Run, participant_id: str, session: str | None) -> str:
    assert bold_run.bold is not None
    entities = {
        key: value for key, value in bold_run.bold.entities.items() if key in ("sub", "task", "space")
    }
    if session is None:
        return f"{participant_id}/{format_entities(entities)}"
    return f"{participant_id}/ses-{session}/{format_entities(entities | {'ses': session})}"


# Steps


def _format_glm_step_name(context: PipelineContext, run_group: RunGroup) -> str:
    return context.format_step_name("first-level/glm", run_group.name)


def _make_glm_step(context: PipelineContext, run_group: RunGroup) -> Step:
    bold_runs = list_group_bold_runs(context, run_group)
    inputs = FirstLevelInputs(
        name=run_group.name,
        paths=run_group.paths,
        run_labels=[run.label for run in run_group.runs],
        bolds=[design.get_bold_path(run) for run in bold_runs],
        designs=[run.get_saved_design(context.output_directory) for run in run_group.runs],
        masks=list_masks(context, bold_runs),
        mesh=geometry.get_participant_mesh(context, run_group.participant_id),
        settings=_get_fit_settings(context, run_group.participant_id),
        series_cache=SeriesCache(context.study.data.series_cache),
    )
    step_name = _format_glm_step_name(context, run_group)
    return Step(
        step_name, partial(fit_and_save_glms, [inputs]), run_group.participant_id, batch=inputs.read_key
    )


def _make_contrast_step(context: PipelineContext, run_group: RunGroup) -> Step:
    paths = run_group.paths
    directory = context.output_directory
    bold_runs = list_group_bold_runs(context, run_group)
    first_level = SavedFirstLevel(
        estimate_paths=[directory / paths.get_estimates_path(run.label) for run in run_group.runs],
        space_path=directory / paths.space_path,
        source_names=[design.get_bold_path(run).name for run in bold_runs],
        settings=geometry.get_applied_settings(context, run_group.participant_id).reset_keys("contrasts"),
    )
    first_bold = bold_runs[0].bold
    assert first_bold is not None
    plans = plan_contrasts(context, run_group)
    summary = FirstLevelSummary(
        space_label=first_bold.entities.get("space"),
        sidecar_paths={name: paths.get_sidecar_path(name) for name in plans},
        geometry=geometry.summarize_geometry(context, run_group.participant_id),
    )
    call = partial(write_contrasts, first_level, plans, summary, paths)
    return Step(context.format_step_name("first-level/maps", run_group.name), call, run_group.participant_id)


# What later stages use


def list_masks(context: PipelineContext, bold_runs: Sequence[Run]) -> list[Path]:
    """List the masks of `bold_runs`: the study's ``[first_level] mask``, or else their brain masks."""
    if context.study.first_level.mask:
        return [context.study.first_level.mask]
    return list(dict.fromkeys(run.mask for run in bold_runs if run.mask))


def list_group_bold_runs(context: PipelineContext, run_group: RunGroup) -> list[Run]:
    """List the BIDS runs of `run_group`."""
    runs_by_label = {run.label: run for run in design.list_bold_runs(context, run_group.participant_id)}
    return [runs_by_label[run.label] for run in run_group.runs]


def _iterate_repetition_times(context: PipelineContext) -> Iterator[float]:
    for participant_id in design.list_bold_participants(context):
        for timing in design.read_timings(context, participant_id):
            yield timing.tr


@memoize
def get_contrasts(context: PipelineContext) -> dict[str, Contrast]:
    """Return the GLM's contrasts, by name."""
    expressions = context.study.first_level.contrasts
    design_settings = design.get_design_settings(context)
    repetition_times = _iterate_repetition_times(context)
    if context.glm_name is None:
        key = "first_level.contrasts"
    elif expressions == context.root.study.first_level.contrasts:
        key = f"glm.{context.glm_name} inherits first_level.contrasts"
    else:
        key = f"glm.{context.glm_name}.first_level.contrasts"
    with add_error_context(context.study_path):
        return make_contrasts(expressions, design_settings, repetition_times, key)


def list_effects(context: PipelineContext) -> dict[str, Contrast]:
    """Return the contrasts of all GLMs, by the name that analyses use, such as ``split.reward``."""
    effects = {}
    for glm_context in context.list_glms():
        for name, contrast in get_contrasts(glm_context).items():
            effects[format_effect(glm_context.glm_name, name)] = contrast
    return effects


def resolve_effect(context: PipelineContext, effect: str) -> tuple[PipelineContext, str]:
    """Find the GLM and the contrast that `effect` names, or raise InputError.

    Parameters
    ----------
    context
        Of any GLM.
    effect
        A contrast of the unnamed GLM, or ``GLM.CONTRAST``.

    Returns
    -------
    glm_context : PipelineContext
    contrast_name : str
    """
    study = context.root.study
    glm_name, contrast_name = parse_effect(effect, study.glm)
    if glm_name in study.glm_names and contrast_name in get_contrasts(context.select_glm(glm_name)):
        return context.select_glm(glm_name), contrast_name

    if glm_name is None and "." in effect:
        cause = format_unknown_name("GLM", effect.partition(".")[0], study.glm)
        remedy = "" if study.glm else " Define it in a section [glm.NAME]."
        raise InputError(f"effect '{effect}': {cause}{remedy}")
    raise InputError(format_unknown_name("first-level contrast", effect, list_effects(context)))


def get_scalings(context: PipelineContext) -> dict[str, Scaling]:
    """Return the GLM's `list_scalings`."""
    has_separate_sessions = context.study.first_level.sessions == "separate"
    return list_scalings(design.get_design_settings(context), has_separate_sessions)


def list_run_groups(context: PipelineContext, participant_id: str, dry_run: bool = False) -> list[RunGroup]:
    """List a participant's sets of maps.

    Parameters
    ----------
    context
    participant_id
    dry_run
        Use the designs that are built for validation, so that nothing is fitted or written.

    Returns
    -------
    list of RunGroup
        Without the excluded runs.
    """
    return _list_run_groups(context, participant_id, dry_run)


@memoize
def _list_run_groups(context: PipelineContext, participant_id: str, dry_run: bool) -> list[RunGroup]:
    get_designs = design.validate_designs if dry_run else design.get_or_build_designs
    settings = context.study.first_level
    runs_by_session = group_runs(get_designs(context, participant_id).fitted_runs, settings)

    first_bold_run = design.list_bold_runs(context, participant_id)[0]
    if len(runs_by_session) > 1:
        explicit_contrasts = {name: get_contrasts(context)[name] for name in settings.contrasts}
        with add_error_context(context.location):
            check_contrasts_within_sessions(
                explicit_contrasts, list(runs_by_session.values()), participant_id
            )
    run_groups = []
    for session, runs in runs_by_session.items():
        contrasts = get_contrasts(context)
        with add_error_context(context.location):
            estimable = select_estimable_contrasts(contrasts, runs, participant_id, settings.contrasts)
        map_format = geometry.get_map_format(context, participant_id)
        paths = FirstLevelPaths(
            _format_stem(first_bold_run, participant_id, session), context.glm_name, map_format
        )
        run_groups.append(RunGroup(participant_id, session, paths, runs, estimable))
    return run_groups


def plan_contrasts(context: PipelineContext, run_group: RunGroup) -> dict[str, ContrastPlan]:
    """Return the `plan_contrast` of each contrast of `run_group`, which must not come from a dry run."""
    return _plan_contrasts(context, run_group.participant_id)[run_group.session]


@memoize
def _plan_contrasts(
    context: PipelineContext, participant_id: str
) -> dict[str | None, dict[str, ContrastPlan]]:
    design_summary = design.get_or_build_designs(context, participant_id)
    design_settings = design.get_design_settings(context)
    plans = {}
    for run_group in list_run_groups(context, participant_id):
        modulator_sds = design_summary.get_modulator_sds(run_group.session)
        plans[run_group.session] = {
            name: plan_contrast(
                contrast, run_group.runs, modulator_sds, design_settings, context.study.first_level
            )
            for name, contrast in run_group.contrasts.items()
        }
    return plans


def list_effect_maps(context: PipelineContext, effect: str, dry_run: bool = False) -> pd.DataFrame:
    """List every participant's maps of a t contrast.

    Parameters
    ----------
    context
    effect
        As for `resolve_effect`.
    dry_run
        List the paths that the maps will have, without fitting or writing anything.

    Returns
    -------
    DataFrame
        A row for each `RunGroup`: ``participant_id``; ``session``; the paths ``map`` and ``variance``;
        ``bold``, a file in the same space; and ``modulator_sd``, which is NaN in a dry run and unless
        the contrast is of a single modulator.
    """
    context, name = resolve_effect(context, effect)
    if get_contrasts(context)[name].is_f:
        raise InputError(f"'{effect}' is an F contrast, which has no effect map; expected a t contrast.")

    rows = []
    for participant_id in design.list_bold_participants(context):
        for run_group in list_run_groups(context, participant_id, dry_run):
            if name not in run_group.contrasts:
                raise InputError(
                    f"{participant_id}: no run can estimate '{effect}' (no such trials, or a constant "
                    "modulator). Leave the participant out with [data] exclude."
                )
            modulator_sd = np.nan if dry_run else plan_contrasts(context, run_group)[name].modulator_sd
            row = {
                "participant_id": participant_id,
                "session": run_group.session,
                "map": context.output_directory / run_group.get_map_path(name, "effect"),
                "variance": context.output_directory / run_group.get_map_path(name, "variance"),
                "bold": geometry.get_placeholder_map(context, participant_id),
                "modulator_sd": modulator_sd,
            }
            rows.append(row)
    return pd.DataFrame(rows, columns=_EFFECT_MAP_COLUMNS)

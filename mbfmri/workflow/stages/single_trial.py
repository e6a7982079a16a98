"""The single-trial stage: a cached beta map for each trial, which decoding, RSA and the audit share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mbfmri.bids.alignment import check_alignment
from mbfmri.design.builder import RunDesign
from mbfmri.errors import ErrorCollector, InputError
from mbfmri.files import sanitize_filename
from mbfmri.first_level.estimates import GLMDesign
from mbfmri.first_level.fitter import FirstLevelFitter
from mbfmri.first_level.geometry import read_analysis_space
from mbfmri.first_level.run import FittedRun
from mbfmri.first_level.series_cache import SeriesCache
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.first_level.single_trial import estimate_event_betas
from mbfmri.multivariate.settings import MultivariateSettings
from mbfmri.multivariate.variables import check_events
from mbfmri.spaces.base import Space
from mbfmri.spaces.mesh_files import MeshFiles
from mbfmri.tabular.participants import normalize_participant_ids
from mbfmri.workflow import geometry
from mbfmri.workflow.cache import Step
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.stages import design, first_level


@dataclass(frozen=True)
class RunFiles:
    """The runs of one participant that are fitted, and how they are read.

    Attributes
    ----------
    bolds : dict of str to Path
        By run label.
    masks : list of Path
    mesh : MeshFiles or None
    settings : FirstLevelSettings
    series_cache : SeriesCache
    """

    bolds: dict[str, Path]
    masks: list[Path]
    mesh: MeshFiles | None
    settings: FirstLevelSettings
    series_cache: SeriesCache

    def read_space(self) -> Space:
        """Read the features of the betas, from headers and masks."""
        return read_analysis_space(list(self.bolds.values()), self.masks, self.settings, self.mesh)


@dataclass(frozen=True)
class SavedBetas:
    """One participant's single-trial betas, as the argument of a step.

    Attributes
    ----------
    files : RunFiles
    run_labels : list of str
        All of the participant's runs in time order, including excluded ones.
    paths : dict of (str, str) to Path
        By run label and event: a ``.npy`` file of float32, shape (n_occurrences, n_features).
    """

    files: RunFiles
    run_labels: list[str]
    paths: dict[tuple[str, str], Path]


@dataclass(frozen=True)
class _EventInputs:
    """All that the betas of one event depend on. `directory` is relative to the output directory."""

    design_inputs: design.DesignInputs
    files: RunFiles
    method: str
    event_name: str
    directory: str


def check_stage(context: PipelineContext) -> None:
    """Validate the GLM, the events and the runs of each analysis, without reading the BOLD."""
    errors = ErrorCollector()
    for settings in context.study.multivariate:
        with errors.collect_errors(format_location(context, settings)):
            glm_context = select_glm(context, settings)
            design_settings = design.get_design_settings(glm_context)
            check_events(settings, design_settings)
            if design_settings.hrf == "fir":
                raise InputError('hrf is "fir"; expected a response shape for single-trial betas. Set glm.')
            context.dataset.check_excluded_ids(settings.exclude, "exclude")
            for participant_id in list_candidates(glm_context, settings):  # sessions are pooled
                check_alignment(
                    design.list_bold_runs(glm_context, participant_id), context.dataset.derivatives
                )
    errors.raise_if_errors()


def run_stage(context: PipelineContext) -> None:
    """Estimate the betas of every event that is decoded or compared."""
    errors = ErrorCollector()
    steps = {}
    for settings in context.study.multivariate:
        glm_context = select_glm(context, settings)
        for participant_id in list_candidates(glm_context, settings):
            with errors.collect_errors():
                for step in _make_steps(glm_context, participant_id, settings.event_names, "separate", False):
                    steps[step.name] = step
    with errors.collect_errors():
        context.cache.run_steps(list(steps.values()), "Single-trial betas")
    errors.raise_if_errors()


def format_location(context: PipelineContext, settings: MultivariateSettings) -> str:
    """Return the study file and the entry, for error messages."""
    return f"{context.study_path}: {settings.section} '{settings.name}'"


def select_glm(context: PipelineContext, settings: MultivariateSettings) -> PipelineContext:
    """Return the context of the GLM that `settings` names, or else of the study's first."""
    if settings.glm is None:
        return context.list_glms()[0]
    return context.select_glm(settings.glm)


def list_candidates(glm_context: PipelineContext, settings: MultivariateSettings) -> list[str]:
    """List the participants who have BOLD runs and whom `settings` does not exclude."""
    excluded_ids = set(normalize_participant_ids(settings.exclude))
    return [label for label in design.list_bold_participants(glm_context) if label not in excluded_ids]


def get_or_estimate_betas(
    glm_context: PipelineContext,
    participant_ids: Iterable[str],
    event_names: Sequence[str],
    method: str = "separate",
    is_smoothed: bool = False,
) -> dict[str, SavedBetas]:
    """Return the saved betas of some participants, which are estimated if they are not current.

    Parameters
    ----------
    glm_context : PipelineContext
    participant_ids : iterable of str
    event_names : sequence of str
    method : {"separate", "all"}
        As for `single_trial_betas`.
    is_smoothed : bool
        Whether to apply the GLM's smoothing.

    Returns
    -------
    dict of str to SavedBetas
        By participant ID.
    """
    steps = {
        label: _make_steps(glm_context, label, event_names, method, is_smoothed) for label in participant_ids
    }
    cache = glm_context.cache
    cache.run_steps([step for own_steps in steps.values() for step in own_steps], "Single-trial betas")
    saved = {}
    for participant_id, own_steps in steps.items():
        paths = {}
        for event_name, step in zip(event_names, own_steps):
            for run_label, path in cache.get_manifest(step.name).info.items():
                paths[run_label, event_name] = glm_context.output_directory / path
        run_labels = [run.label for run in design.list_bold_runs(glm_context, participant_id)]
        files = collect_run_files(glm_context, participant_id, is_smoothed)
        saved[participant_id] = SavedBetas(files, run_labels, paths)
    return saved


def collect_run_files(
    glm_context: PipelineContext, participant_id: str, is_smoothed: bool = False, dry_run: bool = False
) -> RunFiles:
    """Collect a participant's runs that are not excluded. With `dry_run`, no model is fitted."""
    get_designs = design.validate_designs if dry_run else design.get_or_build_designs
    labels = {run.label for run in get_designs(glm_context, participant_id).fitted_runs}
    runs = [run for run in design.list_bold_runs(glm_context, participant_id) if run.label in labels]
    settings = geometry.get_applied_settings(glm_context, participant_id)
    settings = settings.reset_keys("contrasts", "combine_runs", "sessions")
    if not is_smoothed:
        settings = settings.reset_keys("smoothing_fwhm")
    return RunFiles(
        bolds={run.label: design.get_bold_path(run) for run in runs},
        masks=first_level.list_masks(glm_context, runs),
        mesh=geometry.get_participant_mesh(glm_context, participant_id),
        settings=settings,
        series_cache=SeriesCache(glm_context.study.data.series_cache),
    )


def _make_steps(
    glm_context: PipelineContext,
    participant_id: str,
    event_names: Sequence[str],
    method: str,
    is_smoothed: bool,
) -> list[Step]:
    """Make a step for each event. Those that are pending share one read of the runs."""
    files = collect_run_files(glm_context, participant_id, is_smoothed)
    if not files.bolds:
        return []
    design_inputs = design.collect_design_inputs(glm_context, participant_id)
    variant = f"{method}-smoothed" if files.settings.smoothing_fwhm else method
    batch_name = glm_context.format_step_name("single-trial", f"{variant}/{participant_id}")
    steps = []
    for event_name in event_names:
        step_name = f"{batch_name}/{sanitize_filename(event_name)}"
        inputs = _EventInputs(design_inputs, files, method, event_name, f".mbfmri/{step_name}")
        steps.append(Step(step_name, partial(_save_betas, [inputs]), participant_id, batch=batch_name))
    return steps


def _save_betas(
    all_inputs: Sequence[_EventInputs], staging_directories: Sequence[Path]
) -> list[dict[str, str]]:
    """Write the betas of several events, and return each event's paths by run label."""
    files = all_inputs[0].files
    all_designs = all_inputs[0].design_inputs.build_designs()
    labels = list(files.bolds)

    def save_run(run_index: int, run: FittedRun, _extracted: None) -> list[str | None]:
        label = labels[run_index]
        return [
            _save_event(run, all_designs[label], inputs, f"{inputs.directory}/{label}_betas.npy", directory)
            for inputs, directory in zip(all_inputs, staging_directories)
        ]

    designs = [GLMDesign.from_matrix(all_designs[label].design_matrix) for label in labels]
    bolds = list(files.bolds.values())
    fitter = FirstLevelFitter(bolds, designs, files.read_space(), files.settings, files.series_cache)
    paths_by_event = zip(*fitter.fit(save_run))
    return [{label: path for label, path in zip(labels, paths) if path} for paths in paths_by_event]


def _save_event(
    run: FittedRun, run_design: RunDesign, inputs: _EventInputs, path: str, staging_directory: Path
) -> str | None:
    """Write one run's betas to `path` and return it, or None if the event does not occur."""
    for condition in run_design.conditions:
        if condition.event.name == inputs.event_name:
            (staging_directory / path).parent.mkdir(parents=True, exist_ok=True)
            np.save(staging_directory / path, estimate_event_betas(run, run_design, condition, inputs.method))
            return path
    return None

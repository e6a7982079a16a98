"""The seed series of a GLM's PPI. Each participant's is a step, so a new design reads no BOLD for it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mbfmri.design.ppi import check_ppi_terms
from mbfmri.errors import ErrorCollector, InputError, add_error_context
from mbfmri.memoization import memoize
from mbfmri.rng import make_rng
from mbfmri.spaces.base import Space
from mbfmri.spaces.coordinate_spaces import check_region_space
from mbfmri.spaces.io import read_space
from mbfmri.spaces.mesh_files import MeshFiles
from mbfmri.spaces.regions import RegionSettings
from mbfmri.workflow.cache import Step
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.regions import get_region
from mbfmri.workflow.space_checks import get_bold_space
lazy from mbfmri.roi.atlases import convert_parcels_to_labels
lazy from mbfmri.roi.seed import SignalScaling, read_seed, select_covered_features
lazy from mbfmri.workflow.geometry import get_participant_mesh
lazy from mbfmri.workflow.stages import design


@dataclass(frozen=True)
class _SeedInputs:
    """All that one participant's seed series depend on. `bolds` and `masks` are by run label.

    The masks are the runs' own, since ``[first_level] mask`` may restrict the targets to another region.
    """

    bolds: dict[str, Path]
    masks: dict[str, Path | None]
    mesh: MeshFiles | None
    region: RegionSettings
    signal_scaling: SignalScaling

    def find_features(self) -> tuple[Space, dict[str, np.ndarray]]:
        """Return the space of the runs, and the seed's features within each run's mask."""
        space = read_space(list(self.bolds.values()), order="F", mesh=self.mesh)
        is_in_region = space.get_region_mask(self.region)
        features = {}
        errors = ErrorCollector()
        for label, mask in self.masks.items():
            with errors.collect_errors(label):
                features[label] = select_covered_features(space, is_in_region, mask)
        errors.raise_if_errors()
        return space, features


def make_placeholder_seeds(context: PipelineContext, participant_id: str) -> dict[str, np.ndarray]:
    """Validate the GLM's PPI from headers and masks, and return random series by run label, if it has one."""
    settings = design.get_design_settings(context)
    if settings.ppi is None:
        return {}
    with add_error_context(_format_location(context)):
        check_ppi_terms(settings, settings.ppi)
    inputs = _collect_inputs(context, participant_id)
    with add_error_context(_format_seed_location(context)):
        name = context.format_step_name("check/seed", participant_id)
        context.cache.run_check(name, partial(_check_coverage, inputs))
    timings = design.read_timings(context, participant_id)
    return {label: make_rng(0).normal(size=timing.n_volumes) for label, timing in zip(inputs.bolds, timings)}


def extract_all_seeds(context: PipelineContext) -> None:
    """Compute, on all workers, the seed series that are not current, if the GLM has a PPI."""
    if context.study.design.ppi is None:
        return
    steps = [_make_step(context, label) for label in design.list_bold_participants(context)]
    with add_error_context(_format_seed_location(context)):
        context.cache.run_steps(steps, "Seeds")


def get_or_extract_seeds(context: PipelineContext, participant_id: str) -> dict[str, np.ndarray]:
    """Return a participant's seed series, shape (n_volumes,), by run label; none without a PPI."""
    if context.study.design.ppi is None:
        return {}
    with add_error_context(_format_seed_location(context)):
        (manifest,) = context.cache.run_steps([_make_step(context, participant_id)])
    return {label: np.array(series) for label, series in manifest.info.items()}


def _format_location(context: PipelineContext) -> str:
    if context.glm_name is None:
        return f"{context.location}: design.ppi"
    return f"{context.location}.ppi"


def _format_seed_location(context: PipelineContext) -> str:
    assert context.study.design.ppi is not None
    return f"{_format_location(context)}.seed = '{context.study.design.ppi.seed}'"


@memoize
def _collect_inputs(context: PipelineContext, participant_id: str) -> _SeedInputs:
    assert context.study.design.ppi is not None
    with add_error_context(_format_seed_location(context)):
        region = get_region(context.root, context.study.design.ppi.seed)
        check_region_space(region, get_bold_space(context))
        if region.peak_of:
            raise InputError(
                "this region is at a peak of a group result; expected a seed that is fixed in advance. Use "
                "spheres, a mask or atlas labels."
            )
        region = convert_parcels_to_labels(region, context.study.first_level.parcellation)
    runs = design.list_bold_runs(context, participant_id)
    return _SeedInputs(
        bolds={run.label: design.get_bold_path(run) for run in runs},
        masks={run.label: run.mask for run in runs},
        mesh=get_participant_mesh(context, participant_id),
        region=region,
        signal_scaling=context.study.first_level.signal_scaling,
    )


def _make_step(context: PipelineContext, participant_id: str) -> Step:
    call = partial(_read_seeds, _collect_inputs(context, participant_id))
    return Step(context.format_step_name("design", f"seed/{participant_id}"), call, participant_id)


def _check_coverage(inputs: _SeedInputs) -> None:
    inputs.find_features()


def _read_seeds(inputs: _SeedInputs, _staging_directory: Path) -> dict[str, list[float]]:
    space, features = inputs.find_features()
    is_weighted = inputs.region.weights != "equal"
    seeds = {}
    for label, bold in inputs.bolds.items():
        with add_error_context(label):
            seeds[label] = read_seed(
                bold, space, features[label], inputs.signal_scaling, is_weighted
            ).tolist()
    return seeds

"""The ROI stage: estimates in each region, their group means, and the tests and regressions on them."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd

from mbfmri.errors import ErrorCollector, InputError, add_error_context
from mbfmri.map_table import list_within_factors
from mbfmri.roi import extraction, saving
from mbfmri.roi.atlases import get_atlas_by_region
from mbfmri.roi.extraction import MapCollection, PeakRegion
from mbfmri.roi.means import average_by_condition, collect_groupings, compute_group_means
from mbfmri.roi.selection import SelectionContrast
from mbfmri.spaces.base import Space
from mbfmri.spaces.io import read_space
from mbfmri.spaces.mesh_files import MeshFiles
from mbfmri.spaces.regions import RegionSettings
from mbfmri.workflow import regional_betas, roi_regressions
from mbfmri.workflow.bins import write_bin_table
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.geometry import get_group_mesh
from mbfmri.workflow.maps import get_fixed_regions, read_shared_space
from mbfmri.workflow.regions import get_atlas_labels
from mbfmri.workflow.session_columns import add_session_conditions
from mbfmri.workflow.stages import first_level, group
lazy from mbfmri.workflow import roi_tests

# The names of some regions, and the maps and the mesh that give the space of their masks.
type _MaskSpace = tuple[list[str], list[Path], MeshFiles | None]


def check_stage(context: PipelineContext) -> None:
    """Validate the regressions, the regions and the tests, from tables and headers."""
    get_atlas_labels(context)
    errors = ErrorCollector()
    with errors.collect_errors():
        roi_regressions.check_regressions(context)

    spaces_by_region: dict[str, list[Space]] = {name: [] for name in context.study.regions}
    with errors.collect_errors():
        collections = _collect_maps(context, dry_run=True)
        for collection in collections.values():
            space = read_shared_space(context, collection.maps)
            for name in regional_betas.list_collection_regions(context, collection):
                spaces_by_region[name].append(space)
        if context.study.roi_tests:
            labels = [regional_betas.label_betas(context, collection) for collection in collections.values()]
            roi_tests.check_tests(context, labels)
    for name, region in context.study.regions.items():
        if region.peak_of:
            with errors.collect_errors(f"{context.study_path}: region '{name}'"):
                _check_peak_region(context, region.peak_of, region.within)
            continue
        with errors.collect_errors(context.study_path):
            for space in dict.fromkeys(spaces_by_region[name]):
                extraction.find_features_by_region({name: region}, space)
    errors.raise_if_errors()


def _check_peak_region(context: PipelineContext, reference: str, within: str | None) -> None:
    get_fixed_regions(context, [within] if within else [])
    analysis_name, _ = group.resolve_contrast(context, reference, dry_run=True)
    read_shared_space(context, group.get_group_design(context, analysis_name, dry_run=True).maps)


def run_stage(context: PipelineContext) -> None:
    """Write the regions' masks, the betas and their means, the regressions and the tests."""
    collections = _collect_maps(context, dry_run=False)
    if not collections:
        return
    tables = [
        regional_betas.extract_betas(context, collection, "roi/means") for collection in collections.values()
    ]
    betas = pd.concat(tables, ignore_index=True)
    atlas_by_region = get_atlas_by_region(get_atlas_labels(context))
    with add_error_context(context.study_path):
        extraction.check_coverage(betas, atlas_by_region)

    regions = regional_betas.resolve_regions(context)
    call = partial(
        _save_region_masks, context.study.regions, regions, _list_mask_spaces(context, collections)
    )
    context.cache.run_step("roi/regions", call)

    factor_names: dict[str, None] = {}
    for collection in collections.values():
        factor_names |= dict.fromkeys(list_within_factors(collection.maps))
    selections = regional_betas.collect_selections(context, collections)
    labeled_betas = add_session_conditions(context, betas.drop(columns="map"))
    condition_names = list(labeled_betas.columns.difference(betas.columns, sort=False))
    estimates, mean_factors = average_by_condition(labeled_betas, list(factor_names), condition_names)
    call = partial(
        _save_betas,
        labeled_betas,
        [*factor_names, *condition_names],
        estimates,
        mean_factors,
        _collect_groupings(context),
        selections,
        atlas_by_region,
        context.seed,
    )
    context.cache.run_step("roi/betas", call)
    write_bin_table(context, estimates, mean_factors, selections)

    if context.study.roi_regression:
        roi_regressions.run_regressions(context, betas, collections, selections)
    if context.study.roi_tests:
        roi_tests.run_tests(context, betas, selections)


def _collect_maps(context: PipelineContext, dry_run: bool) -> dict[str, MapCollection]:
    """Collect every first-level t contrast by its effect, and every set of external maps by its pattern."""
    study = context.study
    contrasts = first_level.list_effects(context) if study.has_imaging else {}
    collections = {}
    first_error = None
    for effect, contrast in contrasts.items():
        if contrast.is_f:
            continue
        try:
            collections[effect] = regional_betas.collect_effect_maps(context, effect, dry_run)
        except InputError as error:  # an analysis that needs this contrast fails its own check
            context.add_warning("roi", f"The regions have no estimates of '{effect}'. {error.problems[0]}")
            first_error = first_error or error
    for index, regression in enumerate(study.roi_regression):
        if regression.maps:
            maps = roi_regressions.get_sample(context, index, dry_run).maps
            extraction.add_external_maps(collections, regression.maps, regression.name, maps)
    for analysis in study.group:
        if analysis.maps:
            maps = group.get_group_design(context, analysis.name, dry_run).maps
            extraction.add_external_maps(collections, analysis.maps, analysis.name, maps)
    if first_error and study.roi_tests and not collections:
        raise first_error  # the reason why the tests have no rows
    return collections


def _list_mask_spaces(context: PipelineContext, collections: Mapping[str, MapCollection]) -> list[_MaskSpace]:
    """Assign each region to the first of `collections` that is averaged in it."""
    mask_spaces = []
    assigned_names: set[str] = set()
    for collection in collections.values():
        region_names = regional_betas.list_collection_regions(context, collection)
        new_names = [name for name in region_names if name not in assigned_names]
        if new_names:
            map_paths = list(collection.maps["map"])
            mask_spaces.append((new_names, map_paths, get_group_mesh(context, map_paths)))
            assigned_names.update(new_names)
    return mask_spaces


def _save_region_masks(
    settings: Mapping[str, RegionSettings],
    regions: Mapping[str, RegionSettings | PeakRegion],
    mask_spaces: list[_MaskSpace],
    staging_directory: Path,
) -> None:
    for region_names, map_paths, mesh in mask_spaces:
        space = read_space(map_paths, mesh=mesh)
        for name in region_names:
            region = regions[name]
            features = extraction.find_features_by_region({name: region}, space)
            saving.save_region_mask(name, settings[name], region, features, space, staging_directory / "roi")


def _collect_groupings(context: PipelineContext) -> dict[str, pd.Series]:
    samples = []
    for index, settings in enumerate(context.study.roi_regression):
        if settings.by:
            sample = roi_regressions.get_sample(context, index, dry_run=False)
            samples.append((sample.participants_table, [settings.by]))
    for name in group.get_analyses(context):
        # The means need no group analysis, whose own check rejects a sample that cannot support it.
        with suppress(InputError):
            group_design = group.get_group_design(context, name, dry_run=False)
            samples.append((group_design.participants_table, group_design.between_factors))
    return collect_groupings(samples)


def _save_betas(
    betas: pd.DataFrame,
    beta_factors: list[str],
    estimates: pd.DataFrame,
    mean_factors: list[str],
    groupings: Mapping[str, pd.Series],
    selections: Mapping[str, SelectionContrast],
    atlas_by_region: Mapping[str, str],
    seed: int,
    staging_directory: Path,
) -> None:
    """Write `betas`, and the means of `estimates`, which are their `average_by_condition`."""
    means = compute_group_means(estimates, mean_factors, groupings, selections, atlas_by_region, seed)
    saving.save_betas(betas, means, beta_factors, staging_directory / "roi")

"""Group analyses and conjunctions of images, without a study file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from mbfmri.errors import InputError, format_unknown_name
from mbfmri.group.conjunction import ConjunctionInput, infer_conjunction
from mbfmri.group.design import build_group_design
from mbfmri.group.model import fit_group_model
from mbfmri.group.peak_labels import add_default_atlas, read_peak_atlas
from mbfmri.group.plan import ModulatorSDs, plan_external_analysis
from mbfmri.group.results import ConjunctionResult, ContrastResult, GroupResult
from mbfmri.group.settings import BRAIN, ConjunctionSettings, GroupSettings
from mbfmri.map_table import Maps, build_map_table, list_within_factors, select_maps
from mbfmri.spaces.atlas import AtlasSettings
from mbfmri.spaces.coordinate_spaces import check_atlas_space, check_region_spaces
from mbfmri.spaces.formats import ImageLike
from mbfmri.spaces.io import parse_space_label
from mbfmri.spaces.mesh_files import MeshLike, parse_mesh
from mbfmri.spaces.regions import RegionLike


def fit_group(
    maps: Maps,
    participants: pd.DataFrame | None = None,
    *,
    regions: Mapping[str, RegionLike] | None = None,
    mask: ImageLike | None = None,
    mesh: MeshLike | None = None,
    variances: Maps | None = None,
    modulator_sds: ModulatorSDs | None = None,
    seed: int = 0,
    **settings: Any,
) -> GroupResult:
    """Fit a group model to contrast maps, and test its contrasts with correction for multiple comparisons.

    Parameters
    ----------
    maps
        Images or paths, by participant ID: volumes, CIFTI images, surface images or tables of parcels. For a
        repeated design, give each participant a dictionary of maps, whose keys become the factor
        ``condition``, or give a table with the columns ``participant_id``, ``map`` and one for each factor.
    participants
        A ``participant_id`` column and the columns that the formula refers to. Rows are joined by ID.
    regions
        Small volumes by name: mask images, or the keys of ``[regions]`` as dictionaries. All are tested
        unless ``small_volumes`` names some.
    mask
        The features to test. Without it, a background of zeros counts as missing.
    mesh
        For surface and CIFTI maps: the paths of the midthickness surfaces as ``{"left": ..., "right": ...}``,
        a nilearn ``PolyMesh``, or "fsaverage5". A ``SurfaceImage`` has its own.
    variances
        First-level variances, in the layout of `maps`. Giving them fits mixed effects.
    modulator_sds
        For raw betas of a parametric modulator: its SD over trials, in the layout of `maps`. A difference
        or a slope is then significant only where it is so for both the raw and the standardized betas.
    seed
        Seeds the permutations and simulations.
    **settings
        Keys of ``[[group]]``, such as ``formula``, ``contrasts``, ``inference`` and ``tail``.

    Returns
    -------
    GroupResult
        Index it by the name of a contrast for that contrast's images, peak table and ``info``.
    """
    regions = dict(regions or {})
    map_table = build_map_table(maps)
    defaults = {"name": "group", "small_volumes": list(regions), "mixed_effects": variances is not None}
    group_settings = GroupSettings.parse(defaults | settings)
    for name in group_settings.small_volumes:
        if name not in regions:
            raise InputError(f"small_volumes: {format_unknown_name('region', name, regions)}")
    if participants is not None and isinstance(maps, Sequence):
        raise InputError(
            "maps is a list, but maps are joined to participants by ID. Give them as {participant_id: map}."
        )
    if group_settings.mixed_effects:
        map_table["variance_map"] = _align_variance_maps(variances, map_table)

    design = build_group_design(select_maps(map_table, participants, group_settings), group_settings)
    first_map = design.maps["map"].iloc[0]
    space_label = parse_space_label(first_map)
    check_region_spaces(regions if mask is None else regions | {"mask": mask}, space_label)
    check_atlas_space(group_settings.atlas, space_label)
    group_settings = add_default_atlas(group_settings, first_map)
    plan = plan_external_analysis(design, group_settings, mask, modulator_sds)
    return fit_group_model(replace(plan, mesh=parse_mesh(mesh)), regions, seed)


def _align_variance_maps(variances: Maps | None, map_table: pd.DataFrame) -> pd.Series:
    """Return the variance map of each row of `map_table`."""
    keys = ["participant_id", *list_within_factors(map_table)]
    if variances is not None:
        variance_table = build_map_table(variances)
        if list(variance_table) == list(map_table) and variance_table[keys].equals(map_table[keys]):
            return variance_table["map"]
    raise InputError("mixed effects need a variance for each map. Give variances, in the layout of maps.")


def conjunction(
    *parts: ContrastResult,
    tail: str = "both",
    small_volumes: Sequence[str] | None = None,
    atlas: Mapping[str, Any] | None = None,
) -> ConjunctionResult:
    """Test where all of several contrasts hold, under the conjunction null hypothesis.

    Parameters
    ----------
    *parts
        Contrasts of one or several `fit_group` results, such as ``result["young"]``.
    tail
        "positive", "negative", or "both" for one common sign.
    small_volumes
        Names of regions that every part was fitted with. By default, all of those.
    atlas
        The keys of ``atlas`` in ``[[group]]``.

    Returns
    -------
    ConjunctionResult
        The images of the minimum statistic, its peak table and ``info``.
    """
    if small_volumes is None:
        small_volumes = _list_shared_small_volumes(parts)
    contrast_names = [part.name for part in parts]
    settings = ConjunctionSettings.parse(
        {"name": "conjunction", "of": contrast_names, "tail": tail, "small_volumes": small_volumes}
    )
    peak_atlas = read_peak_atlas(AtlasSettings.parse(atlas)) if atlas else None
    inputs = [ConjunctionInput.from_result(part) for part in parts]
    name = " & ".join(contrast_names)
    return infer_conjunction(name, inputs, settings.tail, settings.small_volumes, peak_atlas)


def _list_shared_small_volumes(parts: Sequence[ContrastResult]) -> list[str]:
    if not parts:
        return []
    names = []
    for name in parts[0].stat_map.searches:
        if name != BRAIN and all(name in part.stat_map.searches for part in parts):
            names.append(name)
    return names

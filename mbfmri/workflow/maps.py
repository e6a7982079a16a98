"""Loading the maps, participants and regions that a ``[[group]]`` or ``[[roi_regression]]`` entry names."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.errors import ErrorCollector, InputError, add_error_context, format_list
from mbfmri.files import require_file
from mbfmri.group.settings import BRAIN
from mbfmri.labels import normalize_participant_id
from mbfmri.map_table import (
    MapSelection,
    MapSettings,
    build_map_table,
    list_map_sources,
    list_within_factors,
    select_maps,
)
from mbfmri.memoization import memoize
from mbfmri.spaces.base import Space
from mbfmri.spaces.io import count_volumes, read_space
from mbfmri.spaces.regions import RegionSettings
from mbfmri.study.map_patterns import PLACEHOLDER, match_map_pattern, select_left_hemisphere
from mbfmri.tabular.columns import find_column, format_label
from mbfmri.tabular.expressions import list_expression_columns
from mbfmri.tabular.participants import normalize_participant_ids
from mbfmri.tabular.source import format_source_location
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.covariates import load_covariates
from mbfmri.workflow.regions import get_region
from mbfmri.workflow.session_columns import apply_session_columns
lazy from mbfmri.workflow.geometry import get_group_mesh
lazy from mbfmri.workflow.stages import first_level, fit, multivariate

UNIT_KEYS = ("design.scale", "first_level.signal_scaling")  # they set the units of a GLM's effects
_MAX_LISTED_MISSING_FILES = 5


def load_entry_maps(
    context: PipelineContext,
    settings: MapSettings,
    columns: Sequence[str],
    dry_run: bool,
    variance_pattern: str | None = None,
) -> MapSelection:
    """Load the maps and the participants that an entry of the study file selects.

    Parameters
    ----------
    context
        The study.
    settings
        The entry.
    columns
        The participants' columns, fitted parameters and within-participant factors that the entry uses.
    dry_run
        Whether to use placeholders for first-level maps and fitted values, so that nothing is computed.
    variance_pattern
        The pattern of the variance maps that go with ``settings.maps``.

    Returns
    -------
    MapSelection
    """
    context.dataset.check_participants()
    context.dataset.check_excluded_ids(settings.exclude, "exclude")
    maps = build_map_table(_list_entry_maps(context, settings, dry_run, variance_pattern))
    sessions = apply_session_columns(context, maps, settings, columns)
    maps = sessions.maps
    settings = sessions.settings

    condition_columns = list_expression_columns(settings.rows) if settings.rows else []
    within_factors = list_within_factors(maps)
    covariate_names = [name for name in (*columns, *condition_columns) if name not in within_factors]
    is_excluded = maps["participant_id"].isin(normalize_participant_ids(settings.exclude))
    included_ids = list(maps["participant_id"][~is_excluded].unique())
    participants_table = load_covariates(context, covariate_names, included_ids, dry_run, sessions.covariates)

    # An ID in exclude may have no map, if the command is limited to other participants.
    overrides: dict[str, Any] = {"exclude": list(maps["participant_id"][is_excluded].unique())}
    other_columns = [name for name in condition_columns if name not in sessions.covariates]
    if dry_run and _uses_fitted_values(context, other_columns):
        overrides["rows"] = None  # on placeholders, the condition would select arbitrary participants
    selection = select_maps(maps, participants_table, settings.model_copy(update=overrides))
    if context.study.behavior:
        fit.get_bound_model(context).check_pooled_predictors(columns, selection.participant_ids)
    if settings.maps and dry_run:
        _check_single_volumes(list_map_sources(selection.maps))
    return selection


def _list_entry_maps(
    context: PipelineContext, settings: MapSettings, dry_run: bool, variance_pattern: str | None
) -> pd.DataFrame:
    if settings.maps:
        patterns = {"map": settings.maps}
        if variance_pattern:
            patterns["variance_map"] = variance_pattern
        patterns = {column: select_left_hemisphere(pattern) for column, pattern in patterns.items()}
        return _expand_map_patterns(context, settings, patterns)
    if not settings.effect_names:
        raise InputError("give effect, the name of a first-level contrast, or maps, a pattern of files.")

    if uses_searchlight(context, settings):
        return multivariate.list_searchlight_maps(context, settings.effect_names, dry_run)

    check_comparable_effects(context, settings.effect_names, [*UNIT_KEYS, "first_level.sessions"])
    tables = []
    for effect in settings.effect_names:
        table = list_first_level_maps(context, effect, dry_run).drop(columns="modulator_sd")
        if len(settings.effect_names) > 1:
            table["effect"] = effect
        tables.append(table)
    return pd.concat(tables)


def uses_searchlight(context: PipelineContext, settings: MapSettings) -> bool:
    """Return whether an effect of `settings` is the name of a searchlight."""
    return not context.study.searchlights.keys().isdisjoint(settings.effect_names)


def check_comparable_effects(context: PipelineContext, effects: Sequence[str], keys: Sequence[str]) -> None:
    """Reject `effects` whose GLMs differ in any of `keys`, such as `UNIT_KEYS`."""
    glms = {effect: first_level.resolve_effect(context, effect)[0].glm for effect in effects}
    for key in keys:
        values = {effect: attrgetter(key)(glm) for effect, glm in glms.items()}
        if len(set(values.values())) > 1:
            value_list = format_list(f'"{value}" for {effect}' for effect, value in values.items())
            raise InputError(
                f"{key} is {value_list}; expected one value for all effects that are analysed together. "
                "Give their GLMs the same."
            )


def _uses_fitted_values(context: PipelineContext, column_names: Sequence[str]) -> bool:
    """Return whether any of `column_names` must come from the behavioural fit."""
    if not context.study.behavior or not column_names:
        return False
    table_columns = ["participant_id"]
    if context.dataset.has_participants_table:
        table_columns.extend(context.dataset.load_participants_table().columns)
    return any(find_column(table_columns, name) is None for name in column_names)


def _check_single_volumes(paths: Iterable[Path]) -> None:
    errors = ErrorCollector()
    for path in filter(Path.is_file, paths):  # `read_shared_space` reports the missing ones
        with errors.collect_errors():
            volume_count = count_volumes(path)
            if volume_count != 1:
                errors.add(
                    f"{path}: holds {volume_count} volumes; expected 1. "
                    "Save the volume to use as a 3-D image."
                )
    errors.raise_if_errors()


@memoize
def list_first_level_maps(context: PipelineContext, effect: str, dry_run: bool) -> pd.DataFrame:
    """List the maps of a first-level t contrast.

    Parameters
    ----------
    context, effect
        The study, and the name of the contrast, after that of a named GLM.
    dry_run
        Whether to list a BOLD run in place of each map. It is on the same grid, and exists before any fit.

    Returns
    -------
    DataFrame
        ``participant_id``, ``session`` if sessions are separate, ``map``, ``variance_map`` and
        ``modulator_sd``.
    """
    table = first_level.list_effect_maps(context, effect, dry_run)
    table = table.rename(columns={"variance": "variance_map"})
    if dry_run:
        table = table.assign(map=table["bold"], variance_map=table["bold"])
    if table["session"].isna().all():
        table = table.drop(columns="session")
    return table.drop(columns="bold")


# Maps that other software made


def _expand_map_patterns(
    context: PipelineContext, settings: MapSettings, patterns: Mapping[str, str]
) -> pd.DataFrame:
    """List paths for each row of the participants table, and for each level of any other placeholder.

    `patterns` holds the pattern of each image column of the map table. The files need not exist.
    """
    participants_table = context.dataset.load_participants_table()
    matches = match_map_pattern(context.study.root, patterns["map"], participants_table["participant_id"])
    # File names may write an ID with or without sub-.
    id_spellings = {
        normalize_participant_id(match["participant_id"]): match["participant_id"] for match in matches
    }
    _check_maps_have_rows(context, list(id_spellings), participants_table, settings.exclude)

    levels = {}
    for name in PLACEHOLDER.findall(patterns["map"]):
        if name in participants_table:
            continue
        requested_levels = [str(level) for level in settings.levels.get(name, [])]
        levels[name] = requested_levels or list(dict.fromkeys(match[name] for match in matches))
        if not levels[name]:
            path = context.study.root / patterns["map"]
            raise InputError(f"no file matches {path}. Check the path and its placeholders.")

    rows = []
    for participant in participants_table.to_dict("records"):
        participant_id = participant["participant_id"]
        if not context.dataset.is_participant_selected(participant_id):
            continue
        for cell in product(*levels.values()):
            row = {"participant_id": participant_id, **dict(zip(levels, cell))}
            values = participant | row | {"participant_id": id_spellings.get(participant_id, participant_id)}
            for column, pattern in patterns.items():
                row[column] = context.study.root / _fill_placeholders(pattern, values)
            rows.append(row)
    return pd.DataFrame(rows)


def _check_maps_have_rows(
    context: PipelineContext, map_ids: list[str], participants_table: pd.DataFrame, excluded_ids: list[str]
) -> None:
    known_ids = {*participants_table["participant_id"], *normalize_participant_ids(excluded_ids)}
    unknown_ids = [
        participant_id
        for participant_id in map_ids
        if participant_id not in known_ids and context.dataset.is_participant_selected(participant_id)
    ]
    if unknown_ids:
        raise InputError(
            f"{format_source_location(participants_table)}: there are maps but no row for "
            f"{format_list(unknown_ids)}. Add the row, or leave the participant out by name with "
            "[data] exclude."
        )


def _fill_placeholders(pattern: str, values: Mapping[str, object]) -> str:
    """Replace each placeholder of `pattern` that `values` has."""
    return PLACEHOLDER.sub(lambda match: format_label(values.get(match[1], match[0])), pattern)


# Spaces and regions


def read_shared_space(context: PipelineContext, maps: pd.DataFrame) -> Space:
    """Read the full space of all images in the map table `maps`, from their headers."""
    return _read_shared_space(context, tuple(dict.fromkeys(list_map_sources(maps))))


@memoize
def _read_shared_space(context: PipelineContext, paths: tuple[Path, ...]) -> Space:
    errors = ErrorCollector()
    for path in paths:
        with errors.collect_errors():
            require_file(path)
    unlisted_count = len(errors.messages) - _MAX_LISTED_MISSING_FILES
    if unlisted_count > 0:
        del errors.messages[_MAX_LISTED_MISSING_FILES:]
        errors.add(f"{unlisted_count} more of the maps are not found.")
    errors.raise_if_errors()
    return read_space(paths, mesh=get_group_mesh(context, paths))


def get_fixed_regions(context: PipelineContext, names: Iterable[str]) -> dict[str, RegionSettings]:
    """Get the study's regions `names` for use as search volumes, which must not depend on the data."""
    regions = {}
    for name in names:
        regions[name] = get_region(context, name)
        if regions[name].peak_of or name == BRAIN:
            raise InputError(
                f"region '{name}' cannot be searched in: such a volume must be fixed in advance, and 'brain' "
                "names the whole search volume. Use spheres, a mask or atlas labels, under another name."
            )
    return regions


@memoize
def find_named_region_features(context: PipelineContext, name: str, space: Space) -> np.ndarray:
    """Find the indices of the features of `space` in the study's fixed region `name`."""
    with add_error_context(f"{context.study_path}: region '{name}'"):
        return np.flatnonzero(space.get_region_mask(get_region(context, name)))

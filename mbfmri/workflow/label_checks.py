"""Checking that each key of ``[labels]`` names something in the study."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from mbfmri.errors import InputError, format_unknown_name
from mbfmri.map_table import list_within_factors
from mbfmri.tabular.columns import format_labels
from mbfmri.workflow.context import PipelineContext
lazy from mbfmri.behavior.statistics.tables import list_fitted_columns
lazy from mbfmri.group.peak_labels import add_default_atlas, read_peak_atlas
lazy from mbfmri.spaces.parcels import ParcelSpace
lazy from mbfmri.workflow import roi_regressions
lazy from mbfmri.workflow.maps import read_shared_space
lazy from mbfmri.workflow.regions import get_regions
lazy from mbfmri.workflow.session_columns import load_run_columns
lazy from mbfmri.workflow.stages import behavior_tests, fit, group

_WORD = re.compile(r"\w+")
_MODULATOR_SEPARATOR = "_x_"
_REGRESSOR_AFFIXES = re.compile(r"^ppi_|(_(missed|bin\d+|power\d+|derivative|dispersion|delay_\d+))+$")
# Names that results can have although no input does. T is formulaic's mark of a treatment contrast.
_GENERATED_NAMES = (
    "T",
    "Intercept",
    "session",
    "run",
    "region",
    "effect",
    "estimate",
    "seed",
    "response_time",
)


def check_label_keys(context: PipelineContext) -> None:
    """Raise InputError for each key of ``[labels]`` with a word that the study and its data do not have.

    A key such as ``group[hc]`` or ``outcome_x_rpe`` is checked by its parts. The data are read only as far as
    is needed to find all words.
    """
    known_words = dict.fromkeys(_GENERATED_NAMES)
    unknown_words = {key: _WORD.findall(key) for key in context.study.labels}
    try:
        for names in _iterate_names(context):
            known_words |= dict.fromkeys(word for name in names for word in _WORD.findall(name))
            for key, words in unknown_words.items():
                unknown_words[key] = [word for word in words if _find_unknown_part(word, known_words)]
            if not any(unknown_words.values()):
                return
    except InputError:  # the stage that reads this input reports it, and it may hold the remaining words
        return

    problems = []
    for key, words in unknown_words.items():
        if words:
            cause = format_unknown_name("name", _find_unknown_part(words[0], known_words), known_words)
            # The words are too many to list.
            problems.append(f'{context.study_path}: labels."{key}": {cause.partition(" Choose from")[0]}')
    raise InputError(*(f"{problem} Correct or remove the key." for problem in problems))


def _find_unknown_part(word: str, known_words: dict[str, None]) -> str | None:
    """Return the first part of `word`, which may be a regressor's name, that is none of `known_words`."""
    if word in known_words:
        return None
    parts = _REGRESSOR_AFFIXES.sub("", word).split(_MODULATOR_SEPARATOR, 1)
    return next((part for part in parts if part not in known_words), None)


def _iterate_names(context: PipelineContext) -> Iterator[Iterable[str]]:
    """Yield the names and levels that the study has, by source, with the cheapest sources first."""
    study = context.study
    dataset = context.dataset
    yield _iterate_texts(study.model_dump(exclude={"labels", "imported"}, exclude_defaults=True))
    if study.behavior:
        bound_models = fit.get_bound_models(context)
        yield [*bound_models, *list_fitted_columns(bound_models)]
        for bound_model in bound_models.values():
            yield [*bound_model.spec.parameters, *bound_model.spec.inputs]
        yield behavior_tests.get_task_summaries(context).columns
        yield _list_table_names(fit.get_bound_model(context).trials)
    yield get_regions(context)
    if dataset.has_participants_table:
        yield _list_table_names(dataset.load_participants_table())
    key_words = [word for key in study.labels for word in _WORD.findall(key)]
    study_words = _WORD.findall(" ".join(_iterate_texts(study.model_dump(exclude={"labels", "imported"}))))
    for name, entries in load_run_columns(context, dict.fromkeys([*key_words, *study_words])).items():
        yield [name, *_list_table_names(entries)]
    yield from _iterate_map_names(context)

    table_paths = [dataset.trials_table_path, *(test.table for test in study.test)]
    for path in dict.fromkeys(table_paths):
        if isinstance(path, Path):
            yield _list_table_names(dataset.read_user_table(path, require_ids=False))
    for glm_context in context.list_glms() if study.has_imaging else ():
        for participant_id in glm_context.dataset.list_all_participants():
            for run_events in glm_context.dataset.load_events(participant_id):
                yield [*run_events.run.entities.values(), *_list_table_names(run_events.table)]


def _iterate_map_names(context: PipelineContext) -> Iterator[Iterable[str]]:
    """Yield the contrasts, levels, parcels and anatomical labels of the group-level analyses."""
    map_tables = []
    for settings in context.study.group:
        group_design = group.get_group_design(context, settings.name, dry_run=True)
        yield group_design.contrasts
        map_tables.append(group_design.maps)
        space = read_shared_space(context, group_design.maps)
        if isinstance(space, ParcelSpace):
            yield space.all_names
        first_map = group_design.maps["map"].iloc[0]
        atlas = read_peak_atlas(add_default_atlas(settings, first_map, context.study.data.space).atlas)
        if atlas:
            yield atlas.names.values()
    for index in range(len(context.study.roi_regression)):
        map_tables.append(roi_regressions.get_sample(context, index, dry_run=True).maps)
    for maps in map_tables:
        yield _list_table_names(maps[list_within_factors(maps)])


def _iterate_texts(value: Any) -> Iterator[str]:
    """Yield the strings in nested settings, including their keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _iterate_texts([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _iterate_texts(element)


def _list_table_names(table: pd.DataFrame) -> list[str]:
    """List the columns of `table`, and their distinct values."""
    names = list(map(str, table.columns))
    for _, values in table.items():
        names += list(format_labels(values.dropna().unique()))
    return names

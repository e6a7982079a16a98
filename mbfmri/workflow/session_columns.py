"""Columns of the sessions and scans files in the formulas, levels and conditions of group-level analyses."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from mbfmri.errors import InputError, format_list
from mbfmri.labels import make_natural_sort_key
from mbfmri.map_table import MapSettings, list_within_factors, select_levels
from mbfmri.study.column_names import list_input_columns
from mbfmri.study.schema import Study
from mbfmri.tabular.columns import check_label_consistency, find_column, format_labels
from mbfmri.tabular.expressions import evaluate_condition, list_expression_columns
from mbfmri.tabular.participants import join_participants, normalize_participant_ids
from mbfmri.tabular.run_columns import look_up_values
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.covariates import list_fitted_names
lazy from mbfmri.group.design import list_participant_columns

_SESSION = "session"


@dataclass(frozen=True, eq=False)
class SessionSelection:
    """An analysis whose columns of the sessions and scans files have been resolved.

    Attributes
    ----------
    maps : DataFrame
        A map table, in which the columns that vary within participants have replaced ``session``.
    settings : MapSettings
        Without the ``levels`` and ``rows`` that have been applied to `maps`.
    covariates : DataFrame
        The columns that are constant within each participant's maps, indexed by participant ID.
    """

    maps: pd.DataFrame
    settings: MapSettings
    covariates: pd.DataFrame


def load_run_columns(context: PipelineContext, names: Iterable[str]) -> dict[str, pd.DataFrame]:
    """Return the run column of each of `names` that a sessions or scans file has.

    Any of `names` may be meant for another table, so an invalid file gives a warning and no columns.
    """
    try:
        return context.dataset.metadata.load_columns(names)
    except InputError as error:
        for stage in ("tests", "group", "roi"):
            context.add_warning(stage, f"No column of the sessions and scans files can be used: {error}")
        return {}


def apply_session_columns(
    context: PipelineContext, maps: pd.DataFrame, settings: MapSettings, columns: Sequence[str]
) -> SessionSelection:
    """Resolve the names of an analysis that only the sessions and scans files have.

    Parameters
    ----------
    context
        The study.
    maps
        A table from `build_map_table`.
    settings
        The entry of the study file.
    columns
        The columns that its model uses.

    Returns
    -------
    SessionSelection
        With `maps` and `settings` as given, if there is no such name.
    """
    condition_names = list_expression_columns(settings.rows) if settings.rows else []
    names = dict.fromkeys([*columns, *settings.levels, *condition_names])
    run_columns = _find_session_columns(context, [name for name in names if name not in maps])
    if not run_columns:
        return SessionSelection(maps, settings, pd.DataFrame())

    maps = maps[~maps["participant_id"].isin(normalize_participant_ids(settings.exclude))]
    levels = dict(settings.levels)
    if _SESSION in levels:
        maps = select_levels(maps, _SESSION, levels.pop(_SESSION))
    values = pd.DataFrame(
        {name: look_up_values(maps, name, entries) for name, entries in run_columns.items()}
    )

    condition = settings.rows
    if condition and any(
        _varies_within_participants(maps, values[name]) for name in values if name in condition_names
    ):
        is_selected = _evaluate_on_maps(context, maps.join(values), condition, condition_names)
        maps = maps[is_selected]
        values = values[is_selected]
        condition = None
    factor_names = []
    for name in values:
        if name in levels or (name in columns and _varies_within_participants(maps, values[name])):
            factor_names.append(name)

    covariates = values.drop(columns=factor_names).groupby(maps["participant_id"]).first()
    maps = _replace_session_factor(maps, values[factor_names], _SESSION in columns)
    return SessionSelection(
        maps, settings.model_copy(update={"levels": levels, "rows": condition}), covariates
    )


def add_session_conditions(context: PipelineContext, betas: pd.DataFrame) -> pd.DataFrame:
    """Add the within-participant conditions that the study models, such as a counterbalanced drug.

    A condition is a column of the sessions or scans files that the study names, and that varies within
    participants but has no more levels than a participant has sessions.

    Parameters
    ----------
    context
        The study.
    betas
        With ``participant_id`` and ``effect``, and ``session`` if any effect has separate sessions.

    Returns
    -------
    DataFrame
        `betas` with a column of labels for each condition. It is n/a for an effect without sessions.
    """
    if _SESSION not in betas:
        return betas
    keys = ["participant_id", _SESSION]
    sessions = betas[keys].dropna().drop_duplicates(ignore_index=True)
    max_level_count = sessions["participant_id"].value_counts().max()
    names = [name for name in _list_modeled_columns(context.study) if not find_column(betas.columns, name)]
    conditions = {}
    for name, entries in _find_session_columns(context, names).items():
        values = pd.Series(index=sessions.index, dtype=object)
        for _, rows in sessions.groupby("participant_id"):
            with suppress(InputError):  # it varies within a session, or a session has no row
                labels = look_up_values(rows, name, entries).dropna()
                values[labels.index] = format_labels(labels)
        values = values.dropna()
        is_varying = _varies_within_participants(sessions.loc[values.index], values)
        if is_varying and values.nunique() <= max_level_count:
            conditions[name] = values
    return betas.merge(sessions.assign(**conditions), "left", on=keys) if conditions else betas


def _list_modeled_columns(study: Study) -> list[str]:
    """List the columns that the model, the designs, the tests and the group-level analyses name."""
    names = list_input_columns(study)
    for test in study.test:
        names += test.list_columns()
    for analysis in study.group:
        names += list_participant_columns(analysis)
    for regression in study.roi_regression:
        names += [*regression.list_columns(), *regression.list_factors()]
    for entry in (*study.group, *study.roi_regression):
        names += [*entry.levels, *list_expression_columns(entry.rows or "True")]
    return list({name.casefold(): name for name in reversed(names)}.values())[::-1]


def _find_session_columns(context: PipelineContext, names: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Load those of `names` that are neither a participants' column nor a fitted value."""
    run_columns = load_run_columns(context, names)
    if not run_columns:
        return {}
    participant_names = list_fitted_names(context)
    if context.dataset.has_participants_table:
        with suppress(InputError):  # reported where the table's columns are used
            participant_names += list(context.dataset.load_participants_table().columns)

    session_columns = {}
    for name, entries in run_columns.items():
        if name.casefold() not in map(str.casefold, participant_names):
            session_columns[name] = entries
        elif _varies_within_participants(entries, entries["value"]):
            message = (
                f"'{name}' is the participant's value. The sessions or scans files have a column of that "
                "name too; rename it to use it."
            )
            context.add_warning("group", message)
            context.add_warning("roi", message)
    return session_columns


def _varies_within_participants(table: pd.DataFrame, values: pd.Series) -> bool:
    level_counts = values.groupby(table["participant_id"].to_numpy()).nunique(dropna=False)
    return bool((level_counts > 1).any())


def _evaluate_on_maps(
    context: PipelineContext, table: pd.DataFrame, condition: str, names: Sequence[str]
) -> pd.Series:
    """Evaluate ``rows`` for each map, so that it selects sessions."""
    if _SESSION in table:
        table = table.astype({_SESSION: str})
    if not all(find_column(table.columns, name) for name in names) and context.dataset.has_participants_table:
        participants = join_participants(table["participant_id"], context.dataset.load_participants_table())
        table = table.join(participants[participants.columns.difference(table.columns)].set_axis(table.index))
    is_selected = evaluate_condition(table, condition)
    if not is_selected.any():
        raise InputError(f"rows = {condition!r} selects no map; expected at least 1. Check its values.")
    return is_selected


def _replace_session_factor(maps: pd.DataFrame, factors: pd.DataFrame, uses_session: bool) -> pd.DataFrame:
    """Add `factors` to the map table, and remove ``session`` where they or ``rows`` make it redundant."""
    for name in factors:
        is_missing = factors[name].isna()
        if is_missing.any():
            missing_ids = maps["participant_id"][is_missing].unique()
            raise InputError(
                f"{format_list(missing_ids)}: '{name}' is n/a in a session; expected a label. Fill it in, or "
                "leave the participant out by name with exclude."
            )
        check_label_consistency(factors[name])
        labels = format_labels(factors[name])
        maps = maps.assign(**{name: pd.Categorical(labels, sorted(set(labels), key=make_natural_sort_key))})

    other_factors = [name for name in list_within_factors(maps) if name != _SESSION]
    has_replicates = maps.duplicated(["participant_id", *other_factors]).any()
    if _SESSION in maps and not has_replicates and not uses_session:
        maps = maps.drop(columns=_SESSION)
    if _SESSION in maps and len(factors.columns):
        _check_crossed_with_session(maps, list(factors))
    return maps


def _check_crossed_with_session(maps: pd.DataFrame, names: list[str]) -> None:
    if len(maps[[_SESSION, *names]].drop_duplicates()) > maps[_SESSION].nunique():
        raise InputError(
            f"{format_list(names)} cannot be modelled beside session, because participants differ in which "
            "session has which level; expected one session of each participant at each level. Select "
            "sessions with levels = { session = [...] }, and model their order with a participants' column, "
            f'as in "{names[0]} * order".'
        )

"""The table that a ``[[test]]`` names, built from a study's fits, summaries and participants."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.statistics.estimates import FittedModel, ParameterColumn, list_parameter_columns
from mbfmri.behavior.statistics.methods import HALF_COLUMN
from mbfmri.behavior.statistics.samples import PARTICIPANT_ID
from mbfmri.behavior.statistics.settings import StatisticSettings
from mbfmri.behavior.tasks.catalog import add_task_columns
from mbfmri.errors import InputError, format_list, format_unknown_name
from mbfmri.rng import make_rng
from mbfmri.tabular.columns import find_column
from mbfmri.tabular.expressions import CONSTANTS
from mbfmri.tabular.participants import join_participants
from mbfmri.tabular.run_columns import join_run_columns
from mbfmri.tabular.source import format_source_location

FIT_MEASURES = ("loglik", "logpost", "aic", "bic", "pseudo_r2", "log_evidence", "n_trials")
_CONDITION_COLUMN = "_condition"  # the index of a row's combination of the model's `by` levels
_MODEL_COLUMN = "model"


@dataclass(frozen=True, eq=False)
class DataSources:
    """The data of a study from which a test's table is built.

    Attributes
    ----------
    models : mapping of str to FittedModel
        By label, in the study's order. It has at least the models of `list_used_models`.
    summaries : DataFrame or None
        The task summaries, with a row for each analysed participant.
    participants : DataFrame or None
        The analysed participants' rows of the participants table.
    rows : DataFrame or None
        The trials or the user's table, if the test's ``table`` names them.
    run_columns : mapping of str to DataFrame
        The columns of the sessions and scans files that the test names, for `join_run_columns`.
    """

    models: Mapping[str, FittedModel] = field(default_factory=dict)
    summaries: pd.DataFrame | None = None
    participants: pd.DataFrame | None = None
    rows: pd.DataFrame | None = None
    run_columns: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    def select_used_columns(self, settings: StatisticSettings) -> Self:
        """Return these sources without the columns that cannot affect the test `settings`."""
        names = [PARTICIPANT_ID, *CONSTANTS]  # in an expression, a column hides a constant such as inf
        if self.run_columns:
            names += ["session", "run"]
        for name in settings.list_columns():
            # `validate_parameter_test` recognises estimates by the columns that accompany them.
            names += [name, name.removeprefix("mle_"), f"mle_{name}", f"se_{name}", "loglik"]

        def select_columns(table: pd.DataFrame | None) -> pd.DataFrame | None:
            return None if table is None else table[_filter_names(table.columns, names)]

        return replace(
            self,
            summaries=select_columns(self.summaries),
            participants=select_columns(self.participants),
            rows=select_columns(self.rows),
        )


def list_used_models(settings: StatisticSettings, bound_models: Mapping[str, BoundModel]) -> list[str]:
    """List the models whose fits a test reads.

    Parameters
    ----------
    settings
        The test.
    bound_models
        The study's models by label, with the main model first.

    Returns
    -------
    list of str
        Labels, in the order of `bound_models`.
    """
    tested_label = _get_tested_label(settings, bound_models)
    read_labels = list_read_fits(settings, bound_models)
    return [
        label
        for label in bound_models
        if label == tested_label or settings.table == "fits" or label in read_labels
    ]


def list_read_fits(settings: StatisticSettings, bound_models: Mapping[str, BoundModel]) -> list[str]:
    """List those of `list_used_models` of which the test names a parameter or a measure of fit."""
    tested_label = _get_tested_label(settings, bound_models)
    used_names = settings.list_columns()
    labels = []
    for label, bound_model in bound_models.items():
        fit_columns = _list_fit_columns(bound_model)
        names = [f"{label}_{name}" for name in fit_columns]
        if label == tested_label or settings.table == "fits":
            names += [*fit_columns, *(parameter.parameter for parameter in bound_model.free_parameters)]
        if _filter_names(names, used_names):
            labels.append(label)
    return labels


def list_fitted_columns(bound_models: Mapping[str, BoundModel]) -> list[str]:
    """List the names under which a test's table can hold a parameter, measure of fit or signal."""
    names = []
    for label, bound_model in bound_models.items():
        for name in [*_list_fit_columns(bound_model), *bound_model.signal_names]:
            names += [name, f"{label}_{name}"]
    return list(dict.fromkeys(names))


def make_placeholder_values(index: pd.Index, names: list[str]) -> pd.DataFrame:
    """Make arbitrary values for the columns `names`, with which to validate a test before fitting."""
    values = make_rng(0, *names).uniform(0.1, 0.9, (len(index), len(names)))
    return pd.DataFrame(values, index, names)


def select_completed_trials(trials: pd.DataFrame, bound_model: BoundModel) -> pd.DataFrame:
    """Return those `trials` of `bound_model` that are not missed, with the columns that its task derives."""
    is_missed = pd.Series(bound_model.encoded.is_missed, bound_model.trials.index)
    return add_task_columns(trials, bound_model)[~is_missed.loc[trials.index].to_numpy()]


def build_test_table(settings: StatisticSettings, sources: DataSources) -> pd.DataFrame:
    """Build the table that a test names, with the participants', sessions' and scans' columns that it lacks.

    Parameters
    ----------
    settings
        The test.
    sources
        The study's data. A model without parameters contributes placeholders.

    Returns
    -------
    DataFrame
    """
    return join_run_columns(_build_base_table(settings, sources), sources.run_columns)


def _build_base_table(settings: StatisticSettings, sources: DataSources) -> pd.DataFrame:
    participant_table = _build_participant_table(settings, sources)
    if sources.rows is not None:
        if participant_table is None or PARTICIPANT_ID not in sources.rows:
            return sources.rows
        return _add_participant_columns(sources.rows, participant_table)
    if participant_table is None:
        raise InputError("there is no table to test. Give `table`, [data] participants or [behavior].")

    if settings.table == "conditions":
        tested_model = sources.models[_get_tested_label(settings, sources.models)]
        conditions = _build_condition_table(tested_model.bound_model, participant_table)
        return _add_participant_columns(conditions, participant_table)
    if settings.table == "fits":
        fits = []
        for label, model in sources.models.items():
            fits.append(_build_fit_table(settings, model).assign(**{_MODEL_COLUMN: label}))
        return _add_participant_columns(pd.concat(fits, ignore_index=True), participant_table)
    return participant_table


def find_parameter_columns(settings: StatisticSettings, sources: DataSources) -> dict[str, ParameterColumn]:
    """Find the origin of each column of fitted parameters in the result of `build_test_table`.

    Parameters
    ----------
    settings, sources
        As for `build_test_table`.

    Returns
    -------
    dict of str to ParameterColumn
    """
    if not sources.models:
        return {}
    columns: dict[str, ParameterColumn] = {}
    for label, model in sources.models.items():
        columns |= list_parameter_columns(model, prefix=f"{label}_")
    tested_model = sources.models[_get_tested_label(settings, sources.models)]
    columns |= list_parameter_columns(tested_model)

    if settings.table == "conditions":
        for name, parameter_indices in _find_condition_parameters(tested_model.bound_model).items():
            origins = {condition: (tested_model, index) for condition, index in parameter_indices.items()}
            columns[name] = ParameterColumn(origins, _CONDITION_COLUMN)
    elif settings.table == "fits":
        origins_by_name: dict[str, dict[str, tuple[FittedModel, int]]] = {}
        for label, model in sources.models.items():
            for index, name in enumerate(model.bound_model.parameter_names):
                origins_by_name.setdefault(name, {})[label] = (model, index)
        for name, model_origins in origins_by_name.items():
            columns[name] = ParameterColumn(model_origins, _MODEL_COLUMN)
    elif sources.rows is not None:
        if PARTICIPANT_ID not in sources.rows:
            return {}
        # The table's own columns take precedence.
        columns = {name: origin for name, origin in columns.items() if name not in sources.rows}
    return columns


def _get_tested_label(settings: StatisticSettings, labels: Iterable[str]) -> str:
    """Return the label of the model whose parameters have no prefix."""
    labels = list(labels)
    if settings.model and settings.model not in labels:
        raise InputError(format_unknown_name("model", settings.model, labels))
    return settings.model or labels[0]


def _filter_names(columns: Iterable[str], requested_names: list[str]) -> list[str]:
    """Return the `columns` that any of `requested_names` can refer to."""
    return [column for column in columns if any(find_column([column], name) for name in requested_names)]


def _list_fit_columns(bound_model: BoundModel) -> list[str]:
    return [*bound_model.parameter_names, *FIT_MEASURES]


def _list_key_columns(settings: StatisticSettings) -> list[str]:
    """List the columns that identify a row of `_build_fit_table`."""
    if settings.kind == "reliability":
        return [PARTICIPANT_ID, HALF_COLUMN]
    return [PARTICIPANT_ID]


def _build_fit_table(settings: StatisticSettings, model: FittedModel) -> pd.DataFrame:
    """Return a model's parameters and measures of fit for each participant, or for each half of theirs."""
    names = _list_fit_columns(model.bound_model)
    if model.parameters is None:
        keys = pd.DataFrame({PARTICIPANT_ID: model.participant_ids})
        if settings.kind == "reliability":
            keys = keys.merge(pd.DataFrame({HALF_COLUMN: ["first", "second"]}), how="cross")
        return keys.join(make_placeholder_values(keys.index, names))

    fits = model.parameters
    if settings.kind == "reliability":
        fits = model.refit_halves(settings.split, settings.estimates)
    return fits[_list_key_columns(settings)].join(fits[names].astype(float))


def _build_participant_table(settings: StatisticSettings, sources: DataSources) -> pd.DataFrame | None:
    """Join the fits, the task summaries and the participants table, as far as the study has them."""
    if not sources.models:
        return sources.participants

    key_columns = _list_key_columns(settings)
    table = _build_fit_table(settings, sources.models[_get_tested_label(settings, sources.models)])
    for label, model in sources.models.items():
        fits = _build_fit_table(settings, model).set_index(key_columns).add_prefix(f"{label}_")
        table = table.join(fits[fits.columns.difference(table.columns)], on=key_columns)
    if sources.summaries is not None and settings.kind != "reliability":
        table = _add_participant_columns(table, sources.summaries)
    if sources.participants is None:
        return table

    used_columns = _filter_names(sources.participants.columns.drop(PARTICIPANT_ID), settings.list_columns())
    ambiguous_columns = [name for name in used_columns if name in table]
    if ambiguous_columns:
        raise InputError(
            f"{format_source_location(sources.participants)}: {format_list(ambiguous_columns)} is both a "
            "column here and a computed value. Rename the column."
        )
    if used_columns and settings.table == "participants" and not settings.rows:
        # Every participant is tested, so each needs a row.
        join_participants(
            table[PARTICIPANT_ID], sources.participants, remedy="Add it, or use [data] exclude."
        )
    return _add_participant_columns(table, sources.participants)


def _add_participant_columns(table: pd.DataFrame, participants: pd.DataFrame) -> pd.DataFrame:
    """Add the columns of `participants` that `table` lacks. They are n/a for a participant without a row."""
    has_row = table[PARTICIPANT_ID].isin(participants[PARTICIPANT_ID]).to_numpy()
    new_names = [name for name in participants if name not in table]
    joined = join_participants(table[PARTICIPANT_ID][has_row], participants)[new_names]
    new_columns = joined.set_axis(np.flatnonzero(has_row)).reindex(range(len(table)))
    return pd.concat([table, new_columns.set_axis(table.index)], axis=1)


def _find_condition_parameters(bound_model: BoundModel) -> dict[str, dict[int, int]]:
    """For each model parameter, map the conditions in which it is free to the index of its free parameter."""
    result = {}
    for name, sources in bound_model.layout.sources.items():
        result[name] = {condition: index for condition, index in enumerate(sources) if isinstance(index, int)}
    return result


def _build_condition_table(bound_model: BoundModel, fits: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each participant and combination of the `by` columns, with unsuffixed parameters."""
    levels = bound_model.layout.levels.copy()
    if levels.columns.empty:
        raise InputError('table = "conditions" needs a model with `by`. Use the default table.')
    for name in levels:
        numbers = pd.to_numeric(levels[name], errors="coerce")
        if numbers.notna().all():
            levels[name] = numbers

    condition_parameters = _find_condition_parameters(bound_model)
    tables = []
    for condition, level_values in enumerate(levels.to_dict("records")):
        table = fits[[PARTICIPANT_ID]].assign(**level_values)
        for name, parameter_indices in condition_parameters.items():
            if condition in parameter_indices:
                table[name] = fits[bound_model.parameter_names[parameter_indices[condition]]]
        table[_CONDITION_COLUMN] = condition
        tables.append(table)
    return pd.concat(tables, ignore_index=True)

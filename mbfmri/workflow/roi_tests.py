"""The ROI stage's tests: each ``[[test]]`` with ``table = "roi"``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.behavior.statistics.settings import StatisticSettings
from mbfmri.behavior.statistics.tables import (
    DataSources,
    build_test_table,
    find_parameter_columns,
    make_placeholder_values,
)
from mbfmri.errors import ErrorCollector, InputError
from mbfmri.roi.atlases import get_atlas_by_region
from mbfmri.roi.selection import SelectionContrast
from mbfmri.roi.significance import build_roi_table, check_roi_test, compute_roi_test
from mbfmri.tabular.columns import get_column
from mbfmri.tabular.expressions import evaluate_condition
from mbfmri.tabular.run_columns import join_run_columns
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.maps import UNIT_KEYS, check_comparable_effects
from mbfmri.workflow.regions import get_atlas_labels
from mbfmri.workflow.stages import behavior_tests, first_level


def check_tests(context: PipelineContext, labels: Sequence[pd.DataFrame]) -> None:
    """Validate the tests with placeholders for the estimates. `labels` are each effect's `label_betas`."""
    if not labels or not context.study.regions:
        raise InputError(
            f'{behavior_tests.format_location(context, context.study.roi_tests[0])}: table = "roi" has no '
            "rows; expected [regions], and a first-level t contrast or an analysis with maps. Add them."
        )
    betas = pd.concat(labels, ignore_index=True)
    betas = betas.join(make_placeholder_values(betas.index, ["estimate", "n_voxels"]))
    errors = ErrorCollector()
    for settings in context.study.roi_tests:
        with errors.collect_errors(behavior_tests.format_location(context, settings)):
            sources = _load_sources(context, settings, betas, dry_run=True)
            table = build_test_table(settings, sources)
            _check_units(context, table, settings)
            check_roi_test(
                table,
                settings,
                find_parameter_columns(settings, sources),
                behavior_tests.list_placeholder_columns(context),
            )
    errors.raise_if_errors()


def _check_units(context: PipelineContext, table: pd.DataFrame, settings: StatisticSettings) -> None:
    """Reject first-level effects of different units within one level of the test's ``by``."""
    if not context.study.has_imaging:
        return
    is_first_level = table["effect"].isin(first_level.list_effects(context))
    rows = table[is_first_level.to_numpy() & evaluate_condition(table, settings.rows).to_numpy()]
    levels = [get_column(rows, name).to_numpy() for name in settings.by] or [np.zeros(len(rows))]
    for effects in dict.fromkeys(map(tuple, rows["effect"].groupby(levels).unique())):
        check_comparable_effects(context, effects, UNIT_KEYS)


def run_tests(
    context: PipelineContext, betas: pd.DataFrame, selections: Mapping[str, SelectionContrast]
) -> None:
    """Write the table of each test of `betas`, and warn of the terms that `selections` leave untested."""
    errors = ErrorCollector()
    for settings in context.study.roi_tests:
        with errors.collect_errors(behavior_tests.format_location(context, settings)):
            sources = _load_sources(context, settings, betas, dry_run=False)
            call = partial(_save_test, settings, sources, selections, context.seed)
            rows = context.cache.run_step(behavior_tests.get_step_name(settings), call).info
            behavior_tests.report_convergence(context, "roi", settings, rows)
            notes = [row["note"] for row in rows if isinstance(row.get("note"), str)]
            context.add_warning("roi", *(f"Test '{settings.name}': {note}" for note in notes))
    errors.raise_if_errors()


def _load_sources(
    context: PipelineContext, settings: StatisticSettings, betas: pd.DataFrame, dry_run: bool
) -> DataSources:
    sources = behavior_tests.load_sources(context, settings, dry_run).select_used_columns(settings)
    table = build_roi_table(betas.drop(columns="map"), get_atlas_by_region(get_atlas_labels(context)))
    return _drop_effects_without_run_columns(settings, replace(sources, rows=table))


def _drop_effects_without_run_columns(settings: StatisticSettings, sources: DataSources) -> DataSources:
    """Drop each effect that has no single value of a sessions' column, if ``rows`` selects only others.

    So a GLM that pools its sessions does not prevent a test by `drug` on another GLM's effects.
    """
    assert sources.rows is not None
    if not sources.run_columns:
        return sources
    tables = []
    failed_effects = []
    for effect, table in sources.rows.groupby("effect", sort=False):
        try:
            tables.append(join_run_columns(table, sources.run_columns))
        except InputError:
            tables.append(table)
            failed_effects.append(effect)
    if len(failed_effects) in (0, len(tables)):
        return sources

    rows = pd.concat(tables).sort_index()
    is_failed = rows["effect"].isin(failed_effects).to_numpy()
    # `rows` may read a missing column, so such an effect is tried with every value that the others have.
    run_column_names = rows.columns.difference(sources.rows.columns)
    values = rows.loc[~is_failed, run_column_names].drop_duplicates()
    candidates = sources.rows[is_failed].merge(values, how="cross")
    candidate_table = build_test_table(settings, replace(sources, rows=candidates))
    if evaluate_condition(candidate_table, settings.rows).any():
        return sources  # building the test's table raises the error
    return replace(sources, rows=sources.rows[~is_failed].reset_index(drop=True))


def _save_test(
    settings: StatisticSettings,
    sources: DataSources,
    selections: Mapping[str, SelectionContrast],
    seed: int,
    staging_directory: Path,
) -> list[dict[str, Any]]:
    table = build_test_table(settings, sources)
    results = compute_roi_test(table, settings, find_parameter_columns(settings, sources), selections, seed)
    return behavior_tests.save_test_results(results, settings, staging_directory)

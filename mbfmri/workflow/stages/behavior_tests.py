"""The tests stage: the task summaries, and each ``[[test]]`` that needs no regional estimates."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mbfmri.behavior.api import compute_trajectories, join_signals
from mbfmri.behavior.bound_model import BoundModel
from mbfmri.behavior.statistics.api import COLUMN_DESCRIPTIONS, check_test, compute_test
from mbfmri.behavior.statistics.estimates import FittedModel
from mbfmri.behavior.statistics.settings import StatisticSettings
from mbfmri.behavior.statistics.tables import (
    DataSources,
    build_test_table,
    find_parameter_columns,
    list_fitted_columns,
    list_read_fits,
    list_used_models,
    make_placeholder_values,
    select_completed_trials,
)
from mbfmri.behavior.tasks.catalog import SUMMARY_DESCRIPTIONS, compute_task_summaries
from mbfmri.behavior.tasks.response_summaries import describe_response_summaries
from mbfmri.errors import ErrorCollector, InputError
from mbfmri.files import sanitize_filename
from mbfmri.memoization import memoize
from mbfmri.tabular.io import write_table
from mbfmri.workflow.cache import Step
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.fit_steps import add_deferred_columns
from mbfmri.workflow.session_columns import load_run_columns
from mbfmri.workflow.stages import fit, imported


@dataclass(frozen=True, eq=False)
class _TrialInputs:
    """The arguments for the table of trials, whose signals are too costly to compute outside a step.

    `trials` is ``bound_model.trials``, of which the model's cache key covers only the inputs.
    """

    bound_model: BoundModel
    trials: pd.DataFrame
    trajectory_parameters: pd.DataFrame
    deferred_columns: Mapping[str, Mapping[str, str]]

    def build_table(self) -> pd.DataFrame:
        trials = compute_trajectories(self.bound_model, self.trajectory_parameters)
        trials = add_deferred_columns(trials, self.deferred_columns)
        return select_completed_trials(trials, self.bound_model)


def check_stage(context: PipelineContext) -> None:
    """Validate each test, with placeholders for the results of the fits."""
    if context.study.behavior:
        fit.get_bound_models(context)
    _list_valid_tests(context)


def run_stage(context: PipelineContext) -> None:
    """Write the task summaries and each test's table."""
    if context.study.behavior:
        descriptions = SUMMARY_DESCRIPTIONS | describe_response_summaries(fit.get_bound_model(context))
        call = partial(_save_summaries, get_task_summaries(context), descriptions)
        context.cache.run_step("tests/summaries", call)

    errors = ErrorCollector()
    for settings in _list_valid_tests(context):
        with errors.collect_errors(format_location(context, settings)):
            rows = _run_test_step(context, settings)
            report_convergence(context, "tests", settings, rows)
    errors.raise_if_errors()


def get_step_name(settings: StatisticSettings) -> str:
    """Return the name of a test's step, whose ``info`` is the rows of its results."""
    stage_name = "roi" if settings.table == "roi" else "tests"
    return f"{stage_name}/test/{settings.name}"


def list_summary_steps(context: PipelineContext, stage_names: Collection[str]) -> list[Step]:
    """List the step, if any, that writes one table of the tests of the complete `stage_names`."""
    rows = []
    for settings in context.study.test:
        manifest = context.cache.used.get(get_step_name(settings))
        if manifest is not None and manifest.stage in stage_names:
            rows += manifest.info
    if not rows:
        return []
    return [Step("about/tests", partial(_save_all_tests, rows), is_summary=True)]


@memoize
def get_task_summaries(context: PipelineContext) -> pd.DataFrame:
    """Return the model-free measures of behaviour, with a row for each selected participant."""
    summaries = compute_task_summaries(fit.get_bound_model(context))
    return _select_participant_rows(context, summaries).reset_index(drop=True)


def format_location(context: PipelineContext, settings: StatisticSettings) -> str:
    """Name a test in an error message."""
    return f"{context.study_path}: test '{settings.name}'"


@memoize
def _list_valid_tests(context: PipelineContext) -> list[StatisticSettings]:
    """Validate the tests. Under ``--participant-label``, those that fail are skipped with a warning."""
    errors = ErrorCollector()
    valid_tests = []
    for settings in context.study.test:
        if settings.table == "roi":
            continue
        with errors.collect_errors(format_location(context, settings)):
            _check_test_entry(context, settings)
            valid_tests.append(settings)
    if not context.dataset.requested_ids:
        errors.raise_if_errors()
    warnings = [f"Not run on the selected participants: {message}" for message in errors.messages]
    if warnings:
        context.add_warning("tests", *warnings)
    return valid_tests


def _check_test_entry(context: PipelineContext, settings: StatisticSettings) -> None:
    sources = load_sources(context, settings, dry_run=True)
    if settings.table == "trials" and sources.rows is None:
        sources = replace(sources, rows=_build_placeholder_trials(context))
    table = build_test_table(settings, sources)
    check_test(table, settings, find_parameter_columns(settings, sources), list_placeholder_columns(context))


def list_placeholder_columns(context: PipelineContext) -> list[str]:
    """List the columns whose values in a dry run stand in for the results of the fits."""
    if not context.study.behavior:
        return []
    return list_fitted_columns(fit.get_bound_models(context))


def _run_test_step(context: PipelineContext, settings: StatisticSettings) -> list[dict[str, Any]]:
    sources = load_sources(context, settings, dry_run=False).select_used_columns(settings)
    trial_inputs = None
    if settings.table == "trials" and sources.rows is None:
        bound_model = fit.get_bound_model(context)
        fit.get_or_fit_parameters(context)  # raises unless every selected participant has a fit
        trial_inputs = _TrialInputs(
            bound_model,
            bound_model.trials,
            fit.get_trajectory_parameters(context),
            fit.get_deferred_columns(context),
        )
    call = partial(_save_test, settings, sources, trial_inputs, context.seed)
    return context.cache.run_step(get_step_name(settings), call).info


def report_convergence(
    context: PipelineContext, stage_name: str, settings: StatisticSettings, rows: list[dict[str, Any]]
) -> None:
    """Warn if any of a test's `rows` did not converge."""
    if all(row.get("converged", True) for row in rows):
        return
    remedy = "Raise `draws`, or simplify `random`." if settings.kind == "bayesian" else "Simplify `random`."
    context.add_warning(stage_name, f"Test '{settings.name}' did not converge. {remedy}")


def load_sources(context: PipelineContext, settings: StatisticSettings, dry_run: bool) -> DataSources:
    """Load all that a test's table is built from, except a model's trials and the regional estimates."""
    models = {}
    summaries = None
    rows = None
    if settings.table == "trials" and context.study.imported:
        rows = imported.load_completed_trials(context)
    if context.study.behavior or (settings.needs_model and rows is None):
        for label in list_used_models(settings, fit.get_bound_models(context)):
            models[label] = _get_fitted_model(context, label, dry_run)
        if not dry_run:
            for label in list_read_fits(settings, fit.get_bound_models(context)):
                fit.check_convergence(context, label)
        if settings.kind != "reliability":
            summaries = get_task_summaries(context)

    participants = None
    if context.dataset.has_participants_table:
        participants = _select_participant_rows(context, context.dataset.load_participants_table())
    if isinstance(settings.table, Path):
        rows = _read_user_table(context, settings.table)
    run_columns = load_run_columns(context, settings.list_columns())
    return DataSources(models, summaries, participants, rows, run_columns)


@memoize
def _get_fitted_model(context: PipelineContext, label: str, dry_run: bool) -> FittedModel:
    """Return one object for all tests of a model, so that they share its posterior draws and refits."""
    behavior = fit.get_settings(context)
    return FittedModel(
        bound_model=fit.get_bound_model(context, label),
        participant_ids=context.dataset.list_selected_participants(),
        parameters=None if dry_run else fit.get_or_fit_parameters(context, label),
        seed=context.seed,
        is_given=label == behavior.label and behavior.parameters is not None,
        allow_unconverged=behavior.allow_unconverged,
    )


def _read_user_table(context: PipelineContext, path: Path) -> pd.DataFrame:
    table = context.dataset.read_user_table(path, require_ids=False)
    if table.empty:
        raise InputError(f"{path}: a header, but no rows.")
    if "participant_id" not in table:
        return table
    return _select_participant_rows(context, table)


def _select_participant_rows(context: PipelineContext, table: pd.DataFrame) -> pd.DataFrame:
    return table[table["participant_id"].map(context.dataset.is_participant_selected).to_numpy(bool)]


def _build_placeholder_trials(context: PipelineContext) -> pd.DataFrame:
    bound_model = fit.get_bound_model(context)
    signals = make_placeholder_values(bound_model.trials.index, bound_model.signal_names)
    trials = join_signals(bound_model.trials, signals)
    trials = trials[trials["participant_id"].isin(context.dataset.list_selected_participants())]
    trials = add_deferred_columns(trials, fit.get_deferred_columns(context))
    return select_completed_trials(trials, bound_model)


def _save_summaries(
    summaries: pd.DataFrame, descriptions: Mapping[str, str], staging_directory: Path
) -> None:
    _write_described_table(summaries, staging_directory / "behavior/summaries.tsv", descriptions)


def _save_test(
    settings: StatisticSettings,
    sources: DataSources,
    trial_inputs: _TrialInputs | None,
    seed: int,
    staging_directory: Path,
) -> list[dict[str, Any]]:
    """Run one test, write its table, and return the rows."""
    if trial_inputs is not None:
        sources = replace(sources, rows=trial_inputs.build_table())
    table = build_test_table(settings, sources)
    results = compute_test(table, settings, find_parameter_columns(settings, sources), seed)
    return save_test_results(results, settings, staging_directory)


def save_test_results(
    results: pd.DataFrame, settings: StatisticSettings, staging_directory: Path
) -> list[dict[str, Any]]:
    """Write the table of one test, and return its rows."""
    path = staging_directory / f"behavior/test-{sanitize_filename(settings.name)}.tsv"
    _write_described_table(results, path, COLUMN_DESCRIPTIONS)
    return list(results.to_dict("records"))


def _save_all_tests(rows: list[dict[str, Any]], staging_directory: Path) -> None:
    table = pd.DataFrame(rows).reindex(columns=list(COLUMN_DESCRIPTIONS))
    _write_described_table(table, staging_directory / "behavior/tests.tsv", COLUMN_DESCRIPTIONS)


def _write_described_table(table: pd.DataFrame, path: Path, descriptions: Mapping[str, str]) -> None:
    write_table(table, path, {name: descriptions[name] for name in table})

"""Running a study file, from Python or for the command line."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mbfmri.errors import InputError, format_list, format_unknown_name, merge_error_messages
from mbfmri.study.schema import load_study
from mbfmri.workflow import planning
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.executors import open_executor
from mbfmri.workflow.output import OutputDirectory
lazy from mbfmri.first_level.series_cache import SeriesCache
lazy from mbfmri.results import StudyResults, load_results
lazy from mbfmri.workflow import runner
lazy from mbfmri.workflow.participant_jobs import restrict_context
lazy from mbfmri.workflow.series_cache import describe_series_cache, format_byte_count
lazy from mbfmri.workflow.study_hash import hash_study

_COMMANDS = ("run", "check", "report", "participant", "clean", *planning.STAGES)
_REPORTING_COMMANDS = ("run", "report", "recover", "audit", "power")
_PARTICIPANT_STAGES = ("fit", "design", "first-level", "export")


@dataclass(frozen=True)
class Outcome:
    """What a command did.

    Attributes
    ----------
    output
        The output directory.
    stages
        The stages that were checked or run.
    notes
        Warnings about the data and the results.
    report
        The path of the report, if the command wrote or confirmed one.
    stale_files
        The files that were moved to ``stale``, or that ``clean`` deleted there, relative to that directory.
    """

    output: Path
    stages: list[str]
    notes: list[str]
    report: Path | None = None
    stale_files: Sequence[str] = ()

    @cached_property
    def results(self) -> StudyResults:
        """The saved results, as `load_results` opens them."""
        return load_results(self.output)


def run_study(
    study_file: Path | str,
    command: str = "run",
    *,
    bids: Path | str | None = None,
    derivatives: Path | str | None = None,
    output: Path | str | None = None,
    participants: Sequence[str] = (),
    jobs: int | None = None,
    force: bool = False,
    scheduler: str | None = None,
    cluster: bool = False,
    progress: Any = None,
    keep_series_cache: bool = False,
) -> Outcome:
    """Do what ``mbfmri COMMAND STUDY_FILE`` does.

    Parameters
    ----------
    study_file
        The path of the TOML study file.
    command
        A command such as ``"fit"``, or ``"participant"``: the first level as one of many simultaneous jobs,
        which writes no study-wide file.
    bids, derivatives, output
        Directories that override those of ``[data]``.
    participants
        Analyse only these, as ``--participant-label`` does.
    jobs
        The number of workers. Default: the usable cores.
    force
        Recompute the command's own stage even if it is current.
    scheduler
        The address of a Dask scheduler to work on.
    cluster
        Submit `jobs` workers to the study's ``[cluster]``.
    progress
        A ``rich.progress.Progress`` to show bars in.
    keep_series_cache
        For ``"clean"``: do not empty ``[data] series_cache``.

    Returns
    -------
    Outcome

    Raises
    ------
    InputError
        For bad input, with every problem that was found.
    """
    if command not in _COMMANDS:
        raise InputError(format_unknown_name("command", command, _COMMANDS))
    overrides = {"bids": bids, "derivatives": derivatives, "output": output}
    study = load_study(Path(study_file), **{key: Path(value) for key, value in overrides.items() if value})
    if cluster and not study.cluster:
        raise InputError(f"{study_file}: --cluster needs a [cluster] section. Add one.")
    context = PipelineContext(
        study, Path(study_file), participants, is_participant_level=command == "participant"
    )
    if command == "clean":
        return _clean_output(context.cache.output, None if keep_series_cache else study.data.series_cache)

    try:
        if command != "check":
            hash_study(context)  # memoized before any data are read
        if command == "participant":
            job_stages = planning.list_command_stages(context, _resolve_command(context, command))
            context = restrict_context(context, job_stages, force)
        stage_names, notes = _check_command(context, command)
        if command == "check":
            if study.data.series_cache and "first-level" in stage_names:
                notes.append(describe_series_cache(context))
            return Outcome(context.output_directory, stage_names, context.list_warnings(stage_names) + notes)
        cluster_settings = study.cluster if cluster else None
        with open_executor(jobs, scheduler, cluster_settings, progress, context.cache.output.cache_directory):
            return _run_command(context, command, stage_names, force, notes)
    except InputError as error:
        if stale_files := _list_retired_files(context):
            logging.getLogger("mbfmri").warning(describe_stale_files(context.output_directory, stale_files))
        raise InputError(*merge_error_messages(error.problems)) from None


def describe_stale_files(output_directory: Path, stale_files: Sequence[str]) -> str:
    """Return the sentence that tells users which files were moved to ``stale``."""
    top_level_names = sorted({Path(name).parts[0] for name in stale_files})
    return (
        f"Moved {len(stale_files)} superseded files ({format_list(top_level_names, 8)}) to "
        f"{output_directory / 'stale'}. Undoing the change restores them; mbfmri clean deletes them."
    )


def _resolve_command(context: PipelineContext, command: str) -> str:
    if command == "participant":
        return "first-level" if context.study.has_imaging else "fit"
    return command


def _check_command(context: PipelineContext, command: str) -> tuple[list[str], list[str]]:
    """Return the command's stages after checking them, and notes on those that are skipped."""
    command = _resolve_command(context, command)
    stage_names = planning.list_command_stages(context, command)
    notes = []
    if (
        not context.is_participant_level
        and command not in ("check", "power")
        and runner.has_wider_results(context)
    ):
        context.is_participant_level = True
        stage_names = [name for name in stage_names if name in _PARTICIPANT_STAGES]
        notes.append(
            "The output directory has results of more participants than --participant-label selects, so no "
            "study-wide result was computed. To analyse only those selected, use another --output."
        )
    skipped_stages = planning.check_stages(context, command, stage_names)
    for name, reason in skipped_stages.items():
        notes.append(f"The {name} stage was skipped for these participants: {reason}")
    return [name for name in stage_names if name not in skipped_stages], notes


def _run_command(
    context: PipelineContext, command: str, stage_names: list[str], force: bool, notes: list[str]
) -> Outcome:
    forced_stages = []
    if force:
        forced_stages = [*stage_names, "report"] if command in ("run", "participant") else [command]
    if command == "participant":
        stage_notes = runner.run_participant_job(context, stage_names, forced_stages)
        return Outcome(context.output_directory, stage_names, stage_notes, None, _list_retired_files(context))

    report_path = context.output_directory / "report.html"
    writes_report = command in _REPORTING_COMMANDS or (command == "export" and report_path.exists())
    stage_notes = runner.run_command(context, stage_names, forced_stages, writes_report)
    report = report_path if writes_report and report_path.exists() else None
    return Outcome(
        context.output_directory, stage_names, stage_notes + notes, report, _list_retired_files(context)
    )


def _list_retired_files(context: PipelineContext) -> list[str]:
    return sorted(
        name for manifest in context.cache.output.retired.values() for name in manifest.visible_files
    )


def _clean_output(output: OutputDirectory, series_directory: Path | None) -> Outcome:
    deleted_files = []
    if output.stale.manifest_directory.is_dir():
        with output.open():
            for manifest in output.delete_stale_results():
                deleted_files += manifest.visible_files
    notes = []
    if series_directory is not None:
        byte_count = SeriesCache(series_directory).delete_entries()
        notes.append(f"Emptied series_cache {series_directory}, which held {format_byte_count(byte_count)}.")
    return Outcome(output.root, [], notes, None, sorted(deleted_files))

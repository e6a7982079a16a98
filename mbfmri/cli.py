"""The command line. Heavy packages are imported only once a command runs."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter
lazy from rich import progress
lazy from rich.console import Console

from mbfmri import __version__
from mbfmri.errors import InputError
lazy from mbfmri.analysis import Outcome, describe_stale_files, run_study
lazy from mbfmri.simulate.study import simulate_study, write_demo
lazy from mbfmri.study.template import render_study_template
lazy from mbfmri.workflow.executors import open_executor

_MAX_MESSAGE_COUNT = 60
_EXIT_FAILURE = 1
_EXIT_BAD_INPUT = 2
_STUDY_COMMANDS = {
    "run": "Run every stage that the study file describes, from check to report.",
    "check": "List every problem in the study file, tables and headers. Writes nothing.",
    "fit": "Fit the behavioural models, and run the tests on them.",
    "design": "Build the design matrices.",
    "first-level": "Fit each participant's GLM and contrasts.",
    "single-trial": "Estimate the single-trial betas that decoding and RSA use.",
    "multivariate": "Run the decoding and representational similarity analyses.",
    "group": "Run the group analyses and conjunctions.",
    "roi": "Extract regional estimates, and run their tests, regressions and time courses.",
    "time-course": "Run only the peri-event time courses.",
    "report": "Write report.html, methods.md, results.md and references.bib.",
    "recover": "Check the recovery of parameters and models by simulation.",
    "audit": "Test how far the result depends on model, parameters, order and scaling.",
    "power": "Plan a study: efficiency, recovery and power, before any scanning.",
    "export": "Write the modulators for SPM, FSL, AFNI and pybids, and any group maps for NeuroVault.",
}
_APP_OPTIONS: dict[str, Any] = {
    "name": "mbfmri",
    "help_format": "plaintext",
    "help_formatter": "plain",
    "default_parameter": Parameter(negative=()),
    "result_action": "return_value",
}

_StudyArgument = Annotated[Path, Parameter(help="The study file.")]
_BIDSOption = Annotated[Path | None, Parameter(help="The BIDS directory. Overrides the study file.")]
_OutputOption = Annotated[Path | None, Parameter(help="The output directory. Overrides the study file.")]

app = App(
    version=__version__,
    help="Model-based fMRI from one study file.",
    usage=(
        "Usage: mbfmri COMMAND STUDY.toml\n"
        "       mbfmri BIDS_DIR OUTPUT_DIR {participant,group} --study STUDY.toml"
    ),
    **_APP_OPTIONS,
)
bids_app = App(help="The BIDS App form.", **_APP_OPTIONS)


@Parameter(name="*")
@dataclass(kw_only=True)
class ExecutionOptions:
    """The flags of every command that runs a study."""

    participant_label: Annotated[
        list[str],
        Parameter(
            help="Only these participants.",
            name=("--participant-label", "--participant_label"),
            consume_multiple=True,
        ),
    ] = field(default_factory=list)
    jobs: Annotated[int | None, Parameter(help="Workers. Default: the usable cores, within memory.")] = None
    force: Annotated[bool, Parameter(help="Recompute the command's stages even if they are current.")] = False
    quiet: Annotated[bool, Parameter(help="Print only errors.")] = False
    scheduler: Annotated[str | None, Parameter(help="Work on the Dask scheduler at this address.")] = None
    cluster: Annotated[bool, Parameter(help="Submit --jobs workers to the study file's [cluster].")] = False
    derivatives: Annotated[Path | None, Parameter(help="fMRIPrep's output. Overrides the study file.")] = None


def _print_messages(*messages: str) -> None:
    for message in messages[:_MAX_MESSAGE_COUNT]:
        print(message, file=sys.stderr)
    if len(messages) > _MAX_MESSAGE_COUNT:
        print(f"... and {len(messages) - _MAX_MESSAGE_COUNT} more.", file=sys.stderr)


@contextmanager
def _show_progress(quiet: bool) -> Iterator[progress.Progress | None]:
    """Show progress bars on a terminal, and elsewhere a line for each stage."""
    if quiet or not sys.stderr.isatty():
        logger = logging.getLogger("mbfmri")
        logger.handlers = [logging.StreamHandler()]
        logger.propagate = False
        logger.setLevel(logging.ERROR if quiet else logging.INFO)
        yield None
        return
    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    ]
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as progress_bars:
        yield progress_bars


def _run_command(
    command: str,
    study_path: Path,
    options: ExecutionOptions | None,
    bids_directory: Path | None = None,
    output_directory: Path | None = None,
    keep_series_cache: bool = False,
) -> None:
    options = options or ExecutionOptions()
    start_time = time.monotonic()
    with _show_progress(options.quiet) as progress_bars:
        outcome = run_study(
            study_path,
            command,
            bids=bids_directory,
            derivatives=options.derivatives,
            output=output_directory,
            participants=options.participant_label,
            jobs=options.jobs,
            force=options.force,
            scheduler=options.scheduler,
            cluster=options.cluster,
            progress=progress_bars,
            keep_series_cache=keep_series_cache,
        )
    if not options.quiet:
        _print_summary(command, outcome, time.monotonic() - start_time)


def _print_summary(command: str, outcome: Outcome, elapsed_seconds: float) -> None:
    _print_messages(*(f"note: {note}" for note in outcome.notes))
    stage_list = ", ".join(outcome.stages)
    if command == "check":
        _print_messages(f"No problems found for: {stage_list}.")
        return
    if command == "clean":
        _print_messages(
            f"Deleted {len(outcome.stale_files)} superseded files from {outcome.output / 'stale'}."
        )
        return
    if outcome.stale_files:
        _print_messages(describe_stale_files(outcome.output, outcome.stale_files))
    _print_messages(f"Done in {elapsed_seconds:.0f} s: {stage_list}.", f"Results: {outcome.output}")
    if outcome.report:
        _print_messages(f"Report:  {outcome.report}")


def _make_study_command(command: str) -> Callable[..., None]:
    def run_study_command(
        study: _StudyArgument,
        /,
        *,
        bids: _BIDSOption = None,
        output: _OutputOption = None,
        options: ExecutionOptions | None = None,
    ) -> None:
        _run_command(command, study, options, bids, output)

    return run_study_command


def _register_study_commands() -> None:
    for index, (command, help_text) in enumerate(_STUDY_COMMANDS.items()):
        usage = f"Usage: mbfmri {command} STUDY.toml [OPTIONS]"
        app.command(_make_study_command(command), name=command, help=help_text, usage=usage, sort_key=index)


_register_study_commands()


@app.command(name="clean", usage="Usage: mbfmri clean STUDY.toml [OPTIONS]", sort_key=len(_STUDY_COMMANDS))
def _run_clean(
    study: _StudyArgument,
    /,
    *,
    keep_series_cache: Annotated[bool, Parameter(help="Delete only the superseded results.")] = False,
    bids: _BIDSOption = None,
    output: _OutputOption = None,
    options: ExecutionOptions | None = None,
) -> None:
    """Delete the superseded results in the output directory's stale/, and empty the series cache."""
    _run_command("clean", study, options, bids, output, keep_series_cache)


@bids_app.default
def _run_bids_app(
    bids_dir: Path,
    output_dir: Path,
    level: Literal["participant", "group"],
    /,
    *,
    study: Path,
    options: ExecutionOptions | None = None,
) -> None:
    command = "run" if level == "group" else "participant"
    _run_command(command, study, options, bids_dir, output_dir)


@app.command(name="init", usage="Usage: mbfmri init BIDS_DIR [OPTIONS]")
def _run_init(
    bids_dir: Annotated[Path, Parameter(help="The BIDS directory.")],
    /,
    *,
    output: Annotated[Path | None, Parameter(help="The study file to write. Default: print it.")] = None,
    derivatives: Annotated[
        Path | None, Parameter(help="fMRIPrep's output. Default: found under derivatives/.")
    ] = None,
    task: Annotated[str | None, Parameter(help="Default: the task with the most runs.")] = None,
    quiet: bool = False,
) -> None:
    """Draft a commented study file from what a data set holds."""
    if output and output.exists():
        raise InputError(f"--output {output}: this file exists already; expected the name of a new file.")
    text = render_study_template(bids_dir.resolve(), derivatives and derivatives.resolve(), task)
    if output is None:
        print(text, end="")
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(text, encoding="utf-8")
    if not quiet:
        _print_messages(f"Wrote {output}. Edit it, then run: mbfmri check {output}")


@app.command(name="simulate", usage="Usage: mbfmri simulate OUTPUT_DIR [OPTIONS]")
def _run_simulate(
    output_dir: Annotated[Path, Parameter(help="A new or empty directory.")],
    /,
    *,
    task: Literal["ssit", "two_step", "bandit"] = "ssit",
    participants: Annotated[int | None, Parameter(help="In both groups together. Default: 28.")] = None,
    runs: Annotated[
        int | None, Parameter(help="For each participant. Default: 3; two_step 4; bandit 2.")
    ] = None,
    trials: Annotated[
        int | None, Parameter(help="For each participant. Default: 240; two_step 320; bandit 120.")
    ] = None,
    pace: Annotated[float | None, Parameter(help="Trial length; 1 is the paper's. Default: 0.41.")] = None,
    space: Annotated[
        Literal["MNI152NLin2009cAsym", "fsaverage5", "fsLR"], Parameter(help="Volumes, GIFTI or CIFTI.")
    ] = "MNI152NLin2009cAsym",
    vertices: Annotated[
        int | None, Parameter(help="fsLR: 642, 2562 or 10242 in each hemisphere. Default: 2562.")
    ] = None,
    atlas: Annotated[bool, Parameter(help="Write a parcellation too, for an analysis of parcels.")] = False,
    voxel_size: Annotated[float | None, Parameter(help="In mm. Default: 6.")] = None,
    whole_brain: Annotated[bool, Parameter(help="In place of a fronto-striatal slab.")] = False,
    effect_size: Annotated[
        float | None, Parameter(help="Multiplies the planted effects. Default: 1.")
    ] = None,
    behavior_only: Annotated[bool, Parameter(help="Write no images.")] = False,
    stable: Annotated[
        bool, Parameter(help="two_step: 200 trials without changes, as in the alcohol study.")
    ] = False,
    seed: int = 0,
    jobs: int | None = None,
    quiet: bool = False,
) -> None:
    """Write a simulated BIDS study with known truth."""
    flags: dict[str, Any] = {
        "task": task,
        "participants": participants,
        "runs": runs,
        "trials": trials,
        "pace": pace,
        "space": space,
        "vertices": vertices,
        "atlas": atlas,
        "voxel_size": voxel_size,
        "whole_brain": whole_brain,
        "effect_size": effect_size,
        "behavior_only": behavior_only,
        "stable": stable,
        "seed": seed,
    }
    given_flags = {name: value for name, value in flags.items() if value is not None}
    with _show_progress(quiet) as progress_bars, open_executor(jobs, progress=progress_bars):
        simulate_study(output_dir, **given_flags)
    if not quiet:
        _print_messages(f"Simulated study: {output_dir}")


@app.command(name="demo", usage="Usage: mbfmri demo OUTPUT_DIR [OPTIONS]")
def _run_demo(
    output_dir: Annotated[Path, Parameter(help="The directory for data and results.")],
    /,
    *,
    options: ExecutionOptions | None = None,
) -> None:
    """Simulate the example study, analyse it, and write its report."""
    options = options or ExecutionOptions()
    with _show_progress(options.quiet) as progress_bars, open_executor(options.jobs, progress=progress_bars):
        study_path = write_demo(output_dir)
    _run_command("run", study_path, options)


def _is_bids_app_call(arguments: list[str]) -> bool:
    if any(argument.partition("=")[0] == "--study" for argument in arguments):
        return True
    return len(arguments) > 2 and arguments[2] in ("participant", "group") and arguments[0] not in app


def main(arguments: list[str] | None = None) -> None:
    """Run a command. The exit status is 2 for bad input, and 1 for any other failure.

    Parameters
    ----------
    arguments
        The command line without the program's name. Default: this process's.
    """
    if arguments is None:
        arguments = sys.argv[1:]
    selected_app = bids_app if _is_bids_app_call(arguments) else app
    try:
        selected_app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        error.verbose = False
        _print_messages(f"error: {error}")
        sys.exit(_EXIT_BAD_INPUT)
    except InputError as error:
        _print_messages(*(f"error: {problem}" for problem in error.problems))
        sys.exit(_EXIT_BAD_INPUT)
    except MemoryError as error:
        _print_messages(f"error: out of memory. {error} Finished steps are kept.")
        sys.exit(_EXIT_FAILURE)
    except OSError as error:  # such as a full disk, for which a traceback is no help
        _print_messages(f"error: {error}. Finished steps are kept; correct this and run the command again.")
        sys.exit(_EXIT_FAILURE)

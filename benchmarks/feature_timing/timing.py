"""What a feature is, and how one is timed."""

import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from string import Template

from measure import MBFMRI, measure_command

import mbfmri


@dataclass(frozen=True)
class Setup:
    """A study, and the results that its features need. They are computed once, and are not timed.

    Attributes
    ----------
    sections : str
        The study file. ``$inputs`` stands for the directory of inputs, and ``$size`` for their size.
    sizes : (int, int)
        The numbers of participants or agents in the small and the large input.
    commands : tuple of str
        The commands that compute the results.
    parent : Setup, optional
        A setup whose results those commands start from.
    """

    sections: str
    sizes: tuple[int, int]
    commands: tuple[str, ...] = ()
    parent: Setup | None = None

    def extend(self, sections, *commands):
        """Return a setup with further `sections`, and the results of further `commands`."""
        return Setup(self.sections + sections, self.sizes, commands, self)


@dataclass(frozen=True)
class Workspace:
    """The `directory` of one measurement, with a study file for the inputs of one `size`."""

    directory: Path
    input_directory: Path
    size: int

    @property
    def study_path(self):
        return self.directory / "study.toml"

    @property
    def output_directory(self):
        return self.directory / "results/study"

    def substitute(self, template):
        """Replace ``$study``, ``$output``, ``$inputs`` and ``$size`` in `template`."""
        return Template(template).substitute(
            study=self.study_path, output=self.output_directory, inputs=self.input_directory, size=self.size
        )

    def read_modification_times(self, pattern):
        """Return the modification time of each non-empty output file that matches the glob `pattern`."""
        statuses = {path: path.stat() for path in self.output_directory.glob(pattern) if path.is_file()}
        return {path: status.st_mtime_ns for path, status in statuses.items() if status.st_size}


@dataclass(frozen=True)
class Feature:
    """One row of the table.

    Attributes
    ----------
    name : str
    setup : Setup
    sections : str
        What the feature adds to the study file of `setup`.
    arguments : tuple of str
        The command line, as templates for `Workspace.substitute`. Empty if there is no command.
    function : callable or None
        The same work in Python. It takes a `Workspace`.
    outputs : str or None
        A glob of the files in the output directory that the work must write or delete: one for each
        participant if it contains ``sub-*``, and otherwise at least one. With None, `function` must
        return a non-empty result instead.
    """

    name: str
    setup: Setup
    sections: str = ""
    arguments: tuple[str, ...] = ()
    function: Callable[[Workspace], object] | None = None
    outputs: str | None = None

    @property
    def interfaces(self):
        """Those of ``"python"`` and ``"command"`` that the feature has."""
        implementations = {"python": self.function, "command": self.arguments}
        return [interface for interface, implementation in implementations.items() if implementation]


def make_stage_feature(name, command, setup, sections, outputs):
    """Make the `Feature` that runs ``mbfmri COMMAND`` and `run_study`."""

    def run_stage(workspace):
        return mbfmri.run_study(workspace.study_path, command, jobs=1).stages

    arguments = (command, "$study", "--jobs", "1", "--quiet")
    return Feature(name, setup, sections, arguments, run_stage, outputs)


class FeatureTimer:
    """Times each feature on a fresh copy of its setup's results, so that only its own work is left to do.

    Parameters
    ----------
    input_directory : Path
        As `write_inputs` wrote it.
    scratch_directory : Path
        Receives the workspaces.
    """

    def __init__(self, input_directory, scratch_directory):
        self._input_directory = input_directory
        self._scratch_directory = scratch_directory
        self._setup_workspaces = {}

    def measure(self, feature, interface, size):
        """Return the wall time of `feature` in seconds. Raise RuntimeError if it did no work."""
        workspace = self._make_workspace(feature.setup, feature.setup.sections + feature.sections, size)
        times_before = workspace.read_modification_times(feature.outputs) if feature.outputs else {}
        if interface == "command":
            seconds = measure_command([*MBFMRI, *map(workspace.substitute, feature.arguments)]).seconds
        else:
            start_time = time.perf_counter()
            result = feature.function(workspace)
            seconds = time.perf_counter() - start_time
            if not feature.outputs and not result:
                raise RuntimeError(f"{feature.name}: the function returned {result!r}; expected a result.")
        if feature.outputs:
            _check_outputs(feature, workspace, times_before)
        shutil.rmtree(workspace.directory)
        return seconds

    def _make_workspace(self, setup, sections, size):
        """Make a workspace with the study file `sections`, and a copy of the results of `setup`, if any."""
        directory = Path(tempfile.mkdtemp(dir=self._scratch_directory))
        if setup is not None:
            shutil.copytree(self._get_setup_workspace(setup, size).directory, directory, dirs_exist_ok=True)
        workspace = Workspace(directory, self._input_directory, size)
        workspace.study_path.write_text(workspace.substitute(sections), encoding="utf-8")
        return workspace

    def _get_setup_workspace(self, setup, size):
        if (setup, size) not in self._setup_workspaces:
            workspace = self._make_workspace(setup.parent, setup.sections, size)
            for command in setup.commands:
                mbfmri.run_study(workspace.study_path, command, jobs=1)
            self._setup_workspaces[setup, size] = workspace
        return self._setup_workspaces[setup, size]


def _check_outputs(feature, workspace, times_before):
    times_after = workspace.read_modification_times(feature.outputs)
    changed_paths = {path for path, _ in times_before.items() ^ times_after.items()}
    expected_count = workspace.size if "sub-*" in feature.outputs else 1
    if len(changed_paths) < expected_count:
        raise RuntimeError(
            f"{feature.name}: {len(changed_paths)} files that match {feature.outputs} changed; "
            f"expected at least {expected_count}."
        )

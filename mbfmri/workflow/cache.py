"""The cache of steps: each is computed only if the output directory has no result with its key."""

import hashlib
import json
import shutil
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from mbfmri.cache_keys import encode_argument
from mbfmri.errors import InputError
from mbfmri.files import sanitize_filename, to_json_value
from mbfmri.parallel import get_worker_count, parallel_map
from mbfmri.signatures import compute_input_signature, hash_code
from mbfmri.spaces.headers import list_image_files
from mbfmri.workflow.manifest import StepManifest, get_stage_name
from mbfmri.workflow.output import OutputDirectory


@dataclass(frozen=True)
class Step:
    """A unit of cached work.

    Attributes
    ----------
    name
        ``stage/what``.
    call
        A module-level function with all of its arguments but the last: an empty staging directory, which
        stands for the output directory. The arguments are the cache key (see `encode_argument`). A path
        stands for its file's name and content. The return value becomes the manifest's `info`.
    participant
        The participant, if the step concerns only one.
    is_summary
        Whether the step only summarises other results, so that a new version need not keep the old one.
    batch
        Steps with the same value are computed in one call, so that they can share work. Their `call` has
        a list of one item as its argument. Its function gets all steps' items and staging directories, and
        returns a list of results. A step's result must not depend on the other steps of the batch.
    """

    name: str
    call: partial[Any]
    participant: str | None = None
    is_summary: bool = False
    batch: Hashable = None


class MissingResultError(InputError):
    """A step has no result, and computing is disabled."""


class StepCache:
    """Finds, restores or computes the results of steps.

    Attributes
    ----------
    can_compute
        If false, a step that has no current or stale result with its key raises `MissingResultError`.
    forced_stages
        The stages whose steps are computed even if they have a result.
    labels
        The `StepManifest.labels` of the study-wide steps that are computed.
    used
        The manifests of the steps that were requested and have a result, by name.
    computed
        The names of the steps that were computed.
    has_changed_results
        Whether a computed result differs from the one that it replaced.
    input_paths
        The input files of each stage's steps.
    """

    def __init__(self, output: OutputDirectory, can_compute: bool = True) -> None:
        self.output = output
        self.can_compute = can_compute
        self.forced_stages: set[str] = set()
        self.labels: list[str] | None = None
        self.used: dict[str, StepManifest] = {}
        self.computed: set[str] = set()
        self.has_changed_results = False
        self.input_paths: dict[str, set[Path]] = {}
        self._output_signatures: dict[Path, str | None] = {}
        self._unsaved_checks: dict[Path, str] = {}

    def get_manifest(self, name: str) -> StepManifest:
        """Return the manifest of a step that was requested earlier."""
        if name not in self.used:
            raise MissingResultError(f"step {name} has no result.")
        return self.used[name]

    def find_confirmed_result(self, name: str) -> StepManifest | None:
        """Return a step's result without computing it, if a probe has found that the study asks for it.

        A command's work follows a probe, which has moved every other result to ``stale``.
        """
        if self.can_compute and name not in self.used:
            manifest = self.output.current.load_manifest(name)
            if manifest is not None:
                self._use_result(manifest)
        return self.used.get(name)

    def run_steps(
        self, steps: Sequence[Step], label: str | None = None, processes: bool = False
    ) -> list[StepManifest]:
        """Return the results of `steps`, computing on the workers. A failure does not stop the other steps.

        `label` and `processes` are passed to `parallel_map`.
        """
        pending = []
        for step in steps:
            if step.name in self.used:
                continue
            planned = self._plan_step(step)
            if not self._find_result(planned):
                pending.append((planned, step))
        if pending and self.can_compute:
            self._compute_steps(pending, label, processes)
        return [self.get_manifest(step.name) for step in steps]

    def run_step(self, name: str, call: partial[Any], participant: str | None = None) -> StepManifest:
        """Return the result of one `Step`, computing it in this thread if necessary."""
        return self.run_steps([Step(name, call, participant)])[0]

    def run_check(self, name: str, call: partial[Any]) -> Any:
        """Return the JSON result of a validation, cached on the arguments of `call` by `save_checks`."""
        key = self._plan_step(Step(name, call)).key
        path = self.output.cache_directory / "checks" / f"{sanitize_filename(name)}.json"
        with suppress(OSError, ValueError):
            saved_key, result = json.loads(path.read_bytes())
            if saved_key == key:
                return result
        result = call()
        self._unsaved_checks[path] = json.dumps([key, result], default=to_json_value)
        return result

    def save_checks(self) -> None:
        """Write the results that `run_check` computed."""
        for path, text in self._unsaved_checks.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        self._unsaved_checks.clear()

    def _plan_step(self, step: Step) -> StepManifest:
        """Return the manifest that the step's result would have, without `info` and `files`."""
        stage = get_stage_name(step.name)
        code_hash = hash_code(include_presentation=stage == "report")
        arguments = [step.call.func.__qualname__, step.call.args, step.call.keywords]
        encoded_arguments = encode_argument(arguments, partial(self._encode_path, stage))
        key = hashlib.sha256(json.dumps([code_hash, encoded_arguments]).encode()).hexdigest()
        labels = self.labels if step.participant is None else None
        return StepManifest(step.name, key, code_hash, step.participant, labels)

    def _encode_path(self, stage: str, path: Path) -> list[Any]:
        """Return what stands for a file in a key.

        An output counts as it was written, whatever the user has done to it since. It counts as an output
        only once its own step has been confirmed, so a result made from a superseded file never matches.
        """
        if path in self._output_signatures:
            return ["output", path.name, self._output_signatures[path]]
        self.input_paths.setdefault(stage, set()).add(path)
        parts = list_image_files(path)  # a header and its data may be separate files
        signatures = [compute_input_signature(part, self.output.signature_directory) for part in parts]
        return ["input", path.name, signatures]

    def _find_result(self, planned: StepManifest) -> bool:
        """Use the current or stale result that has the planned key, and return whether there is one."""
        manifest = self.output.current.load_manifest(planned.name)
        if manifest is None or manifest.key != planned.key:
            manifest = self.output.restore(planned.name, planned.key)
        if manifest is None or planned.stage in self.forced_stages:
            return False
        if self.can_compute and self.output.current.list_modified_files(manifest):
            return False
        self._use_result(manifest)
        return True

    def _use_result(self, manifest: StepManifest) -> None:
        self.used[manifest.name] = manifest
        for name, signature in manifest.files.items():
            self._output_signatures[self.output.root / name] = signature

    def _compute_steps(self, pending: list[_PendingStep], label: str | None, processes: bool) -> None:
        # Superseded results go first, so that none stays current if its replacement fails.
        superseded = []
        previous_contents = {}
        for planned, step in pending:
            previous = self.output.current.load_manifest(planned.name)
            if previous is None:
                continue
            previous_contents[previous.name] = previous.compute_cache_key()
            if previous.key != planned.key and not step.is_summary:
                superseded.append(previous)
        self.output.retire(superseded)

        batches = _group_into_batches(pending)
        compute_batch = partial(_compute_batch, self.output)
        if 2 * len(batches) <= get_worker_count() or len(batches) == 1:  # workers are of more use within each
            outcomes = [compute_batch(batch) for batch in batches]
        else:
            outcomes = parallel_map(compute_batch, batches, label, processes)

        errors = []
        for outcome in chain.from_iterable(outcomes):
            if isinstance(outcome, StepManifest):
                self._use_result(outcome)
                self.computed.add(outcome.name)
                content = outcome.compute_cache_key()
                self.has_changed_results |= previous_contents.get(outcome.name, content) != content
            else:
                errors.append(outcome)
        for error in errors:
            if not isinstance(error, InputError):
                raise error
        if errors:
            raise InputError(*(problem for error in errors for problem in error.args))


type _PendingStep = tuple[StepManifest, Step]


def _group_into_batches(pending: list[_PendingStep]) -> list[list[_PendingStep]]:
    batches: dict[Hashable, list[_PendingStep]] = {}
    for planned, step in pending:
        batch_key = step.name if step.batch is None else (step.call.func, step.batch)
        batches.setdefault(batch_key, []).append((planned, step))
    return list(batches.values())


def _call_steps(steps: list[Step], staging_directories: list[Path]) -> list[Any]:
    first_step = steps[0]
    if first_step.batch is None:
        return [first_step.call(staging_directories[0])]
    arguments = [argument for step in steps for argument in step.call.args[0]]
    return list(first_step.call.func(arguments, staging_directories))


def _compute_batch(output: OutputDirectory, batch: list[_PendingStep]) -> list[StepManifest | Exception]:
    """Compute and commit one batch. An error is returned, so that the worker's other steps go on."""
    staging_directories = [output.make_staging_path() for _ in batch]
    outcomes: list[StepManifest | Exception] = []
    try:
        for directory in staging_directories:
            directory.mkdir()
        results = _call_steps([step for _, step in batch], staging_directories)
        for (planned, step), result, directory in zip(batch, results, staging_directories, strict=True):
            info = json.loads(json.dumps(result, default=to_json_value))
            outcomes.append(output.commit(replace(planned, info=info), directory, overwrite=step.is_summary))
    except Exception as error:
        # The staged files stay, since an interrupted commit is completed from them. Closing removes them.
        return [*outcomes, error]
    for directory in staging_directories:
        shutil.rmtree(directory)
    return outcomes

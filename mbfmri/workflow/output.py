"""The output directory: its current results, its stale ones, and the moves between them.

Every change is one transaction under one file lock, so any number of processes may share the directory.
"""

import shutil
import socket
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mbfmri.files import sanitize_filename
from mbfmri.signatures import compute_signature, is_running_code
from mbfmri.workflow.manifest import CACHE_DIRECTORY, Generation, StepManifest
from mbfmri.workflow.migration import migrate_output
from mbfmri.workflow.transaction import back_up_file, complete_transaction, move_files

STALE_DIRECTORY = "stale"

type Moves = dict[Path, Path | None]


class OutputDirectory:
    """The files under `root`. Creating this object writes nothing.

    Attributes
    ----------
    current, stale
        The results that belong to the present study, and the latest superseded result of each step.
    retired
        The results that this object moved to ``stale`` and that are still there, by step name.
    """

    def __init__(self, root: Path, session_name: str | None = None) -> None:
        self.root = root
        self.current = Generation(root)
        self.stale = Generation(root / STALE_DIRECTORY)
        self.retired: dict[str, StepManifest] = {}
        self.cache_directory = root / CACHE_DIRECTORY
        self.signature_directory = self.cache_directory / "signatures"
        self._session_name = session_name or f"{_get_host_label()}.{uuid.uuid4().hex}"
        self._staging_root = self.cache_directory / "staging"
        self._lock = FileLock(self.cache_directory / "lock", poll_interval=0.005)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.root, self._session_name)  # a remote worker takes the lock for itself

    def compute_cache_key(self) -> None:
        """Return None, since no result depends on where the directory is."""

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers, and complete the transaction of any that was interrupted. Reentrant."""
        with self._lock:
            complete_transaction(self.root)
            yield

    @contextmanager
    def open(self) -> Iterator[None]:
        """Create or migrate the directory, and own a staging directory for the duration of the block.

        Ownership is a file lock, which the operating system releases however the process ends.
        """
        self.signature_directory.mkdir(parents=True, exist_ok=True)
        self._staging_root.mkdir(exist_ok=True)
        session_directory = self._staging_root / self._session_name
        session_lock = FileLock(f"{session_directory}.lock", preserve_lock_file=True)
        with self.lock():
            migrate_output(self.root)
            self._remove_abandoned_staging()
            session_lock.acquire()
        try:
            session_directory.mkdir()
            yield
        finally:
            session_lock.release()
            with self.lock():
                self._remove_abandoned_staging()

    def make_staging_path(self) -> Path:
        """Return a new path at which to write before moving into the output."""
        return self._staging_root / self._session_name / uuid.uuid4().hex

    def list_tracked_files(self) -> set[Path]:
        """Return the current and stale files that mbfmri wrote."""
        paths = set()
        for generation in (self.current, self.stale):
            for manifest in generation.list_manifests():
                paths |= {generation.root / name for name in manifest.files}
        return paths

    def commit(self, planned: StepManifest, staging_directory: Path, overwrite: bool) -> StepManifest:
        """Make the files in `staging_directory` the step's current result, and return its manifest.

        The result that it replaces becomes stale, unless it has the same key or `overwrite` is set.
        """
        staged_paths = sorted(path for path in staging_directory.rglob("*") if path.is_file())
        files = {
            path.relative_to(staging_directory).as_posix(): compute_signature(path) for path in staged_paths
        }
        manifest = replace(planned, files=files)
        moves = self._plan_write(manifest, self.current)
        moves |= {staging_directory / name: self.root / name for name in files}
        with self.lock():
            previous = self.current.load_manifest(manifest.name)
            displaced = self._find_other_owners(manifest, previous)
            if previous is not None and (overwrite or previous.key == manifest.key):
                moves |= self._plan_removal(previous, self.current, None)
            elif previous is not None:
                displaced.append(previous)
            move_files(self.root, self._plan_retirement(displaced) | moves)
        return manifest

    def retire(self, manifests: Collection[StepManifest]) -> None:
        """Move current results to ``stale``."""
        if not manifests:
            return
        with self.lock():
            # Another process may have retired or replaced one since it was read.
            unchanged = []
            for manifest in manifests:
                saved = self.current.load_manifest(manifest.name)
                if saved is not None and saved.key == manifest.key:
                    unchanged.append(saved)
            move_files(self.root, self._plan_retirement(unchanged))

    def restore(self, step_name: str, key: str) -> StepManifest | None:
        """Exchange a step's current result for its stale one, if that has `key`."""
        if not self.stale.get_manifest_path(step_name).exists():
            return None
        with self.lock():
            manifest = self.stale.load_manifest(step_name)
            if manifest is None or manifest.key != key:
                return None
            previous = self.current.load_manifest(step_name)
            displaced = self._find_other_owners(manifest, previous)
            self.retired.pop(step_name, None)
            if previous is not None:
                displaced.append(previous)
            moves = self._plan_retirement(displaced)
            moves |= self._plan_removal(manifest, self.stale, self.root)
            moves[self.stale.get_manifest_path(step_name)] = self.current.get_manifest_path(step_name)
            move_files(self.root, moves)
        return manifest

    def delete_stale_results(self) -> list[StepManifest]:
        """Delete the stale results, and return their manifests. Users' files and edits stay."""
        with self.lock():
            manifests = self.stale.list_manifests()
            moves: Moves = {}
            for manifest in manifests:
                moves |= self._plan_removal(manifest, self.stale, None)
            move_files(self.root, moves)
        return manifests

    def _find_other_owners(self, manifest: StepManifest, previous: StepManifest | None) -> list[StepManifest]:
        """Return the other steps whose current files are at paths that `manifest` needs."""
        new_files = manifest.files.keys() - (previous.files.keys() if previous else ())
        occupied = {name for name in new_files if (self.root / name).exists()}
        if not occupied:
            return []
        return [other for other in self.current.list_manifests() if not occupied.isdisjoint(other.files)]

    def _plan_retirement(self, manifests: Iterable[StepManifest]) -> Moves:
        moves: Moves = {}
        for manifest in manifests:
            older = self.stale.load_manifest(manifest.name)
            if older is not None and not is_running_code(older.code_hash):
                moves |= self._plan_archival(older)
            elif older is not None:
                moves |= self._plan_removal(older, self.stale, None)
            moves |= self._plan_removal(manifest, self.current, self.stale.root)
            moves[self.current.get_manifest_path(manifest.name)] = self.stale.get_manifest_path(manifest.name)
            self.retired[manifest.name] = manifest
        return moves

    def _plan_archival(self, manifest: StepManifest) -> Moves:
        """Plan to keep a stale result of other code in ``stale/version-<hash>``: it cannot be recomputed."""
        prefix = f"version-{manifest.code_hash[:8]}"
        if any((self.stale.root / prefix / name).exists() for name in manifest.files):
            prefix += f"-{manifest.key[:8]}"  # that version left two results of this step
        files = {f"{prefix}/{name}": signature for name, signature in manifest.files.items()}
        archived = replace(manifest, name=f"{manifest.name}@{manifest.key}", labels=None, files=files)
        moves = self._plan_removal(manifest, self.stale, self.stale.root / prefix)
        return moves | self._plan_write(archived, self.stale)

    def _plan_removal(
        self, manifest: StepManifest, generation: Generation, target_root: Path | None
    ) -> Moves:
        """Plan to delete a manifest, and to move its files to `target_root`, or delete them if that is None.

        A file that the user edited is theirs, and is renamed at once.
        """
        modified_files = set(generation.list_modified_files(manifest))
        moves: Moves = {generation.get_manifest_path(manifest.name): None}
        for name in manifest.files:
            path = generation.root / name
            if name not in modified_files:
                moves[path] = target_root and target_root / name
            elif path.exists():
                back_up_file(path)
        return moves

    def _plan_write(self, manifest: StepManifest, generation: Generation) -> Moves:
        draft_path = self.make_staging_path()
        manifest.save(draft_path)
        return {draft_path: generation.get_manifest_path(manifest.name)}

    def _remove_abandoned_staging(self) -> None:
        # Some cluster file systems lock only within a host, so other hosts' directories are left alone.
        for lock_path in self._staging_root.glob(f"{_get_host_label()}.*.lock"):
            with suppress(Timeout):
                with FileLock(lock_path, blocking=False, preserve_lock_file=True):
                    shutil.rmtree(lock_path.with_suffix(""), ignore_errors=True)
                lock_path.unlink(missing_ok=True)


def _get_host_label() -> str:
    return sanitize_filename(socket.gethostname())

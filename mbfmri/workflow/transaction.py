"""Moving a set of files so that an interruption at any moment loses none of them.

The moves are first written to a journal. Phase one gathers every source in the journal's directory, and
phase two moves each to its target. Either phase can be repeated, and a target may be another move's source.
"""

import filecmp
import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mbfmri.workflow.manifest import CACHE_DIRECTORY

_DIRECTORY = f"{CACHE_DIRECTORY}/transaction"
_GATHER_JOURNAL = "gather.json"
_SCATTER_JOURNAL = "scatter.json"


def move_files(root: Path, moves: Mapping[Path, Path | None]) -> None:
    """Move each source to its target, or delete it where that is None. The caller holds the lock on `root`.

    A file that is still at a target after all sources have left is renamed by `back_up_file`.
    """
    entries = []
    for source, target in moves.items():
        relative_target = None if target is None else target.relative_to(root).as_posix()
        entries.append([source.relative_to(root).as_posix(), relative_target])
    directory = root / _DIRECTORY
    directory.mkdir(exist_ok=True)
    draft_path = directory / "draft.json"
    draft_path.write_text(json.dumps(entries), encoding="utf-8")
    draft_path.replace(directory / _GATHER_JOURNAL)
    complete_transaction(root)


def complete_transaction(root: Path) -> None:
    """Carry out the journal's remaining moves, if there is a journal."""
    directory = root / _DIRECTORY
    gather_path = directory / _GATHER_JOURNAL
    scatter_path = directory / _SCATTER_JOURNAL
    if gather_path.exists():
        for index, (source, _) in enumerate(json.loads(gather_path.read_bytes())):
            gathered_path = directory / str(index)
            if not gathered_path.exists() and (root / source).exists():
                (root / source).replace(gathered_path)
        gather_path.replace(scatter_path)

    if scatter_path.exists():
        entries = json.loads(scatter_path.read_bytes())
        for index, (_, target) in enumerate(entries):
            _scatter_file(directory / str(index), target and root / target)
        for source_directory in {Path(source).parent for source, _ in entries}:
            _remove_empty_directories(root, source_directory)
        scatter_path.unlink()  # the empty directory stays, since removing it takes longer than the moves


def back_up_file(path: Path) -> None:
    """Rename `path` to ``kept-<n>_<name>``, with the first number that is free."""
    for index in itertools.count(1):
        backup_path = path.with_name(f"kept-{index}_{path.name}")
        if not backup_path.exists():
            path.rename(backup_path)
            return


def _scatter_file(gathered_path: Path, target_path: Path | None) -> None:
    if not gathered_path.exists():
        return
    if target_path is None:
        gathered_path.unlink()
        return
    if target_path.exists() and not filecmp.cmp(target_path, gathered_path, shallow=False):
        back_up_file(target_path)
    target_path.parent.mkdir(parents=True, exist_ok=True)
    gathered_path.replace(target_path)


def _remove_empty_directories(root: Path, relative_directory: Path) -> None:
    if relative_directory.parts[:1] == (CACHE_DIRECTORY,):  # running jobs write there without the lock
        return
    with suppress(OSError):
        for directory in [relative_directory, *relative_directory.parents][:-1]:
            (root / directory).rmdir()

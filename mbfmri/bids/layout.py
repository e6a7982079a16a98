"""An index of the functional files in a BIDS directory, and the inheritance of their metadata."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from mbfmri.bids.entities import BIDSFile, is_entity_subset, parse_filename
from mbfmri.errors import InputError, format_list
from mbfmri.files import read_json

DATATYPE_DIRECTORIES = ("func", "beh")
_INDEXED_EXTENSIONS = (".json", ".tsv", ".nii", ".nii.gz", ".func.gii")
# The directory levels of the inheritance principle. A data set without sessions skips one.
_ROOT_LEVEL, _SUBJECT_LEVEL, _SESSION_LEVEL, _DATATYPE_LEVEL = range(4)
_SUBDIRECTORY_ENTITIES = {_ROOT_LEVEL: "sub", _SUBJECT_LEVEL: "ses"}


type _DirectoryListing = tuple[int, dict[str, str], list[os.DirEntry[str]]]


def _scan_directory(
    directory: Path | str, level: int, entities: dict[str, str], subjects: Collection[str] | None
) -> Iterator[_DirectoryListing]:
    """Yield the level, the entities and the indexed files of `directory` and of each relevant one below."""
    with os.scandir(directory) as scanner:
        entries = sorted(scanner, key=attrgetter("name"))
    files = [entry for entry in entries if entry.name.endswith(_INDEXED_EXTENSIONS) and not entry.is_dir()]
    yield level, entities, files
    if level == _DATATYPE_LEVEL:
        return
    for entry in entries:
        if not entry.is_dir():
            continue
        if level != _ROOT_LEVEL and entry.name in DATATYPE_DIRECTORIES:
            yield from _scan_directory(entry.path, _DATATYPE_LEVEL, entities, subjects)
            continue
        key, _, label = entry.name.partition("-")
        if key != _SUBDIRECTORY_ENTITIES.get(level) or not label.replace("+", "").isalnum():
            continue
        if key != "sub" or subjects is None or label in subjects:
            yield from _scan_directory(entry.path, level + 1, entities | {key: label}, subjects)


def require_directory(root: Path) -> None:
    """Raise InputError unless `root` is a directory."""
    if not root.is_dir():
        raise InputError(f"{root}: directory not found. Check the path.")


def iterate_indexed_paths(root: Path) -> Iterator[str]:
    """Yield the path of every file that a `Layout` of `root` could index, without parsing any name."""
    for _, _, entries in _scan_directory(root, _ROOT_LEVEL, {}, subjects=None):
        for entry in entries:
            yield entry.path


def _parse_directories(root: Path, subjects: Collection[str] | None) -> Iterator[tuple[int, BIDSFile]]:
    """Yield the files below `root` that can apply to a functional run, each with its level."""
    for level, directory_entities, entries in _scan_directory(root, _ROOT_LEVEL, {}, subjects):
        for entry in entries:
            file = parse_filename(Path(entry.path))
            if file is None:
                continue
            # A file applies only within its directory, whether or not its name repeats the entity.
            entities = directory_entities | file.entities
            if is_entity_subset(directory_entities, entities):  # false in a renamed copy of a directory
                yield level, BIDSFile(file.path, entities, file.suffix, file.extension)


class Layout:
    """The functional files of one raw or derivative data set.

    Parameters
    ----------
    root : Path
        The directory that holds the ``sub-*`` directories. It is scanned once, on construction.
    subjects : collection of str, optional
        The labels, without ``sub-``, of the directories to index. By default, all.
    """

    def __init__(self, root: Path, subjects: Collection[str] | None = None) -> None:
        require_directory(root)
        self.root = root
        # By (subject, suffix): each file with its level. Files at the root have no subject.
        self._files: dict[tuple[str | None, str], list[tuple[int, BIDSFile]]] = defaultdict(list)
        self._sidecars: dict[Path, dict[str, Any]] = {}
        for level, file in _parse_directories(root, subjects):
            self._files[file.entities.get("sub"), file.suffix].append((level, file))

    def list_files(self, suffix: str, *extensions: str, subject: str | None = None) -> list[BIDSFile]:
        """List files in the participants' directories.

        Parameters
        ----------
        suffix : str
            Such as ``"bold"``.
        *extensions : str
            The allowed extensions, such as ``".nii.gz"``.
        subject : str, optional
            One participant's label, without ``sub-``. By default, all participants.

        Returns
        -------
        list of BIDSFile
        """
        if subject:
            keys: list[tuple[str | None, str]] = [(subject, suffix)]
        else:
            keys = [key for key in self._files if key[1] == suffix]
        files = []
        for key in keys:
            for level, file in self._files.get(key, ()):
                if level != _ROOT_LEVEL and file.extension in extensions:
                    files.append(file)
        return files

    def find_applicable_files(
        self, entities: Mapping[str, str], suffix: str, extension: str
    ) -> list[list[BIDSFile]]:
        """Find the metadata files that a functional run inherits.

        Parameters
        ----------
        entities : mapping of str to str
            The entities of the data file.
        suffix, extension : str
            Those of the metadata files. Events match without their variant entities, such as ``echo``.

        Returns
        -------
        list of list of BIDSFile
            The files at each directory level that has any, from the root down.
        """
        files_by_level = defaultdict(list)
        for subject in (None, entities.get("sub")):
            for level, file in self._files.get((subject, suffix), ()):
                if level == _DATATYPE_LEVEL and file.path.parent.name != "func":
                    continue
                required_entities = file.run_entities if suffix == "events" else file.entities
                if file.extension == extension and is_entity_subset(required_entities, entities):
                    files_by_level[level].append(file)
        return [files_by_level[level] for level in sorted(files_by_level)]

    def read_metadata(self, entities: Mapping[str, str], suffix: str) -> dict[str, Any]:
        """Merge the JSON sidecars of a data file, from the root down.

        Parameters
        ----------
        entities : mapping of str to str
            The entities of the data file.
        suffix : str
            Its suffix.

        Returns
        -------
        dict
            All fields. A lower directory overrides a higher one.

        Raises
        ------
        InputError
            If several sidecars at one level apply.
        """
        metadata: dict[str, Any] = {}
        for files in self.find_applicable_files(entities, suffix, ".json"):
            if entities.keys() & {"desc", "seg", "atlas"}:
                # The sidecar of the series without a space, or without parcels, lies beside the others.
                files = [file for file in files if file.entities == entities] or files
            if len(files) > 1:
                raise make_inheritance_error(files)
            metadata |= self._read_sidecar(files[0].path)
        return metadata

    def read_fields(self, entities: Mapping[str, str], suffix: str, keys: Collection[str]) -> dict[str, Any]:
        """Merge some fields of the JSON sidecars, allowing several at one level if they agree on these.

        Parameters
        ----------
        entities, suffix
            As for `read_metadata`.
        keys : collection of str
            The fields to read.

        Returns
        -------
        dict
            Those of `keys` that some sidecar has.
        """
        metadata: dict[str, Any] = {}
        for files in self.find_applicable_files(entities, suffix, ".json"):
            sidecars = [self._read_sidecar(file.path) for file in files]
            for key in keys:
                values = [sidecar[key] for sidecar in sidecars if key in sidecar]
                if any(value != values[0] for value in values[1:]):
                    raise make_inheritance_error(files)
                if values:
                    metadata[key] = values[0]
        return metadata

    def _read_sidecar(self, path: Path) -> dict[str, Any]:
        if path not in self._sidecars:
            self._sidecars[path] = read_json(path)
        return self._sidecars[path]


def make_inheritance_error(files: Collection[BIDSFile]) -> InputError:
    """Make the error for several applicable metadata `files` at one directory level."""
    return InputError(
        f"{format_list(file.path for file in files)}: more than one of these files applies to the same run; "
        "BIDS allows one at each directory level. Remove or rename all but one."
    )

"""The manifests that say which step wrote which files."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mbfmri.files import sanitize_filename
from mbfmri.signatures import compute_signature

CACHE_DIRECTORY = ".mbfmri"


def get_stage_name(step_name: str) -> str:
    """Return the first part of a step's name, which mbfmri chooses and never the user."""
    return step_name.partition("/")[0]


@dataclass(frozen=True)
class StepManifest:
    """The result of one step.

    Attributes
    ----------
    name
        ``stage/what``.
    key
        A hash of the step's inputs and of the code.
    code_hash
        The hash of the code alone.
    participant
        The participant, if the step concerns only one.
    labels
        For a result over several participants, the ``--participant-label`` that it was computed under;
        empty for the whole study. Otherwise None.
    info
        The return value of the step's function.
    files
        The signature of each output, by its path relative to the output directory.
    """

    name: str
    key: str
    code_hash: str
    participant: str | None = None
    labels: list[str] | None = None
    info: Any = None
    files: dict[str, str | None] = field(default_factory=dict)

    @property
    def stage(self) -> str:
        return get_stage_name(self.name)

    @property
    def visible_files(self) -> list[str]:
        """The outputs that are meant for users."""
        return [name for name in self.files if CACHE_DIRECTORY not in Path(name).parts]

    def compute_cache_key(self) -> Any:
        """Return what a step that reads this result depends on: its content, not how it was computed."""
        return [self.name, self.files, self.info]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(vars(self)), encoding="utf-8")


@dataclass(frozen=True)
class Generation:
    """A directory with at most one result of each step: the output directory itself, or its ``stale``."""

    root: Path

    @property
    def manifest_directory(self) -> Path:
        return self.root / CACHE_DIRECTORY / "manifests"

    def get_manifest_path(self, step_name: str) -> Path:
        parts = [sanitize_filename(part) for part in step_name.split("/", 2)]
        return self.manifest_directory / f"{'.'.join(parts)}.json"

    def load_manifest(self, step_name: str) -> StepManifest | None:
        return _read_manifest(self.get_manifest_path(step_name))

    def list_manifests(self) -> list[StepManifest]:
        manifests = map(_read_manifest, sorted(self.manifest_directory.glob("*.json")))
        return [manifest for manifest in manifests if manifest is not None]

    def list_modified_files(self, manifest: StepManifest) -> list[str]:
        """Return the step's outputs that were edited or deleted after it wrote them."""
        return [
            name
            for name, signature in manifest.files.items()
            if compute_signature(self.root / name) != signature
        ]


def _read_manifest(path: Path) -> StepManifest | None:
    """Return None for a missing or corrupt manifest, whose files then count as the user's."""
    try:
        manifest = StepManifest(**json.loads(path.read_bytes()))
    except FileNotFoundError, NotADirectoryError, ValueError, TypeError:
        return None
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.files):
        return None
    return manifest

"""A cheap hash of the whole study, which tells a participant job whether the stored results are current."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mbfmri.bids.layout import iterate_indexed_paths
from mbfmri.errors import InputError
from mbfmri.files import to_json_value
from mbfmri.memoization import memoize
from mbfmri.signatures import hash_code
from mbfmri.study.map_patterns import list_pattern_paths
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.safety import iterate_paths
lazy from mbfmri.behavior.catalog import load_model_spec
lazy from mbfmri.workflow.stages.fit import get_model_settings


@memoize
def hash_study(context: PipelineContext) -> str:
    """Return a hash that changes with the settings, the code, the models or the status of any input file.

    It reads no data, and a change without effect costs no more than one probe. Call it before reading the
    data, so that an edit during the command invalidates the hash.
    """
    study = context.study
    state = [study, sorted(study.model_fields_set), hash_code(), _hash_models(context)]
    digest = hashlib.sha256(json.dumps(state, default=to_json_value).encode())
    for path in _iterate_input_paths(context):
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time)
        except OSError:  # such as a link to content that has not been fetched
            continue
        digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
    return digest.hexdigest()


def get_study_hash_path(context: PipelineContext) -> Path:
    """Return the file with the `hash_study` of the study that all current results belong to."""
    return context.cache.output.cache_directory / "study_hash"


def is_reconciled(context: PipelineContext) -> bool:
    """Return whether a probe of this study has moved every result of another to ``stale``."""
    try:
        return get_study_hash_path(context).read_text(encoding="utf-8") == hash_study(context)
    except FileNotFoundError, NotADirectoryError:
        return False


def _hash_models(context: PipelineContext) -> list[str]:
    with suppress(InputError):  # the check reports the error
        if context.study.behavior:
            models = get_model_settings(context).values()
            return [load_model_spec(settings.model).compute_cache_key() for settings in models]
    return []


def _iterate_input_paths(context: PipelineContext) -> Iterator[Path | str]:
    study = context.study
    paths = list(iterate_paths([study.model_dump(), context.dataset.participants_path]))
    for entry in (*study.group, *study.roi_regression):
        if entry.maps:
            paths += list_pattern_paths(study.root, entry.maps)
    yield from sorted(filter(Path.is_file, paths))
    with suppress(InputError):  # a power analysis runs without its data
        for root in context.dataset.list_directories():
            yield from iterate_indexed_paths(root)

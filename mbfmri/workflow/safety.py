"""The check that writing to the output directory cannot change any input."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mbfmri.errors import InputError
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.migration import check_format


def check_output_directory(context: PipelineContext) -> None:
    """Raise an InputError if the output directory or the series cache is unusable, or overlaps an input."""
    output = context.output_directory
    _check_written_directory(context, output, "the output directory", "[data] output or --output")
    if series_cache := context.study.data.series_cache:
        _check_written_directory(context, series_cache, "the series cache", "[data] series_cache")
    description_path = output / "dataset_description.json"
    if description_path.is_file() and b'"mbfmri"' not in description_path.read_bytes():
        raise InputError(f"{output}: this directory holds another data set. Choose a new or empty one.")
    check_format(output)
    check_inputs_are_not_outputs(context)


def check_inputs_are_not_outputs(context: PipelineContext) -> None:
    """Raise an InputError if the study file names a file that a command could move or replace."""
    output = context.output_directory
    paths = [path for path in iterate_paths(context.study.model_dump()) if output in path.parents]
    entries = (*context.study.group, *context.study.roi_regression)
    patterns = [(context.study.root / entry.maps).resolve() for entry in entries if entry.maps]
    patterns = [pattern for pattern in patterns if output in pattern.parents]
    if not paths and not patterns:
        return

    tracked_paths = context.cache.output.list_tracked_files()
    conflicts = [path for path in paths if path in tracked_paths or path.parent == output / "behavior"]
    for pattern in patterns:
        literal_parts = re.split(r"\{\w+\}", str(pattern))
        regex = re.compile("[^/]+".join(map(re.escape, literal_parts)))
        if any(regex.fullmatch(str(path)) for path in tracked_paths):
            conflicts.append(pattern)
    if conflicts:
        raise InputError(
            f"{conflicts[0]}: this input lies among the outputs, which are rewritten. Copy it elsewhere, "
            "or choose another [data] output."
        )


def _check_written_directory(context: PipelineContext, directory: Path, description: str, key: str) -> None:
    data = context.study.data
    derivatives = data.derivatives or (data.bids and data.bids / "derivatives" / "fmriprep")
    for dataset in (derivatives, data.bids):
        if not dataset or not directory.is_relative_to(dataset):
            continue
        top_directory = "".join(directory.relative_to(dataset).parts[:1])
        is_raw_data = dataset == data.bids and top_directory != "derivatives"
        if is_raw_data or not top_directory or top_directory.startswith("sub-"):
            raise InputError(
                f"{directory}: {description} lies within the input data ({dataset}). "
                f"Choose another with {key}."
            )
    if any(path.exists() and not path.is_dir() for path in (directory, *directory.parents)):
        raise InputError(f"{directory}: a file is in the way of {description}. Choose another with {key}.")


def iterate_paths(value: Any) -> Iterator[Path]:
    """Yield the paths in dumped settings, at any depth."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, dict):
        yield from iterate_paths(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_paths(item)

"""The files that describe an output directory: its dataset description, its sample and its provenance."""

import platform
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mbfmri import __version__
from mbfmri.errors import InputError
from mbfmri.files import read_json, write_json
from mbfmri.signatures import get_library_versions
from mbfmri.tabular.columns import get_column
from mbfmri.tabular.io import write_table
from mbfmri.tabular.participants import join_participants
from mbfmri.workflow.cache import Step
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.migration import FORMAT_VERSION
from mbfmri.workflow.planning import STAGES
lazy from mbfmri.workflow.stages.behavior_tests import list_summary_steps

_NON_BIDS_FILES = (
    "*_statmap.*",
    "*_design.*",
    "/*.html",
    "/sample.*",
    "/methods.md",
    "/results.md",
    "/references.bib",
    "/provenance.json",
)
_NON_BIDS_DIRECTORIES = (
    "audit behavior design export figures first_level group multivariate power report roi stale"
)


def _write_description(directory: Path) -> None:
    description = {
        "Name": "Model-based fMRI analysis",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "mbfmri", "Version": __version__}],
    }
    write_json(description, directory / "dataset_description.json")
    patterns = [*_NON_BIDS_FILES, *(f"/{name}" for name in _NON_BIDS_DIRECTORIES.split())]
    (directory / ".bidsignore").write_text("\n".join(patterns) + "\n", encoding="utf-8")


DESCRIPTION_STEP = Step("about/description", partial(_write_description))


def make_provenance_steps(context: PipelineContext, stage_names: list[str]) -> list[Step]:
    """Return the steps that write ``provenance.json`` and ``sample.tsv`` for the complete `stage_names`."""
    provenance = {
        "format": FORMAT_VERSION,
        "versions": {"mbfmri": __version__, "python": platform.python_version()} | get_library_versions(),
        "study_file": context.study_path.name,
        "dataset": _read_dataset_name(context),
        "seed": context.seed,
        "labels": context.study.labels,
        "stages": {name: _describe_stage(context, name) for name in stage_names},
    }
    steps = [Step("about/provenance", partial(_write_provenance, provenance), is_summary=True)]
    if stage_names != ["power"] and context.dataset.has_participants:
        group_column = context.study.behavior.group_by if context.study.behavior else "group"
        sample = _build_sample_table(context, group_column)
        write_sample = partial(_write_sample, sample, group_column)
        steps.append(Step("about/participants", write_sample, is_summary=True))
    if context.study.test:  # two stages run tests, so neither can write the table of them all
        steps += list_summary_steps(context, stage_names)
    return steps


def _write_provenance(provenance: dict[str, Any], directory: Path) -> None:
    write_json(provenance, directory / "provenance.json")


def _describe_stage(context: PipelineContext, name: str) -> dict[str, Any]:
    has_participants = name != "power" and context.dataset.has_participants
    participant_ids = context.dataset.list_selected_participants() if has_participants else []
    input_paths = set(context.cache.input_paths.get(name, ()))
    if name == "fit" and context.dataset.trials_table_path:
        input_paths.add(context.dataset.trials_table_path)
    if name == "fit" and context.dataset.uses_bids:
        for participant_id in participant_ids:
            input_paths |= {run.events for run in context.dataset.list_runs(participant_id) if run.events}
    settings = context.study.model_dump(include={"seed", "data", *STAGES[name].sections})
    return {
        "settings": _make_paths_portable(context, settings),
        "participants": participant_ids,
        "inputs": sorted(_format_path(context, path) for path in input_paths if path.is_file()),
        "notes": sorted(context.warnings.get(name, [])),
    }


def _format_path(context: PipelineContext, path: Path) -> str:
    """Return `path` relative to the study file or its data set, so that moving them changes nothing."""
    data = context.study.data
    if path == context.output_directory:
        return "."
    if path.is_relative_to(context.study.root):
        return path.relative_to(context.study.root).as_posix()
    for dataset in (data.bids, data.derivatives):
        if dataset and path.is_relative_to(dataset):
            return path.relative_to(dataset.parent).as_posix()
    return path.name


def _make_paths_portable(context: PipelineContext, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _make_paths_portable(context, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_make_paths_portable(context, item) for item in value]
    if isinstance(value, Path):
        return _format_path(context, value)
    return value


def _read_dataset_name(context: PipelineContext) -> Any:
    with suppress(InputError):  # nothing else needs this file, so it may be missing
        return context.study.data.bids and read_json(
            context.study.data.bids / "dataset_description.json"
        ).get("Name")


def _build_sample_table(context: PipelineContext, group_column: str) -> pd.DataFrame:
    """Return each participant's group, by which the report colours its figures. A study need not have any."""
    sample = pd.DataFrame({"participant_id": context.dataset.list_selected_participants()})
    with suppress(InputError):
        participants_table = context.dataset.load_participants_table()
        is_listed = sample["participant_id"].isin(participants_table["participant_id"])
        rows = join_participants(sample["participant_id"][is_listed], participants_table)
        sample["group"] = get_column(rows, group_column).set_axis(sample.index[is_listed])
    return sample


def _write_sample(sample: pd.DataFrame, group_column: str, directory: Path) -> None:
    descriptions = {
        "participant_id": "An analysed participant",
        "group": f"Their '{group_column}' in the input",
    }
    write_table(sample, directory / "sample.tsv", {name: descriptions[name] for name in sample})

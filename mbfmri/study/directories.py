"""What the participants' directories show about data that should exist."""

from itertools import chain
from pathlib import Path

from mbfmri.bids.series import NIFTI_EXTENSIONS
from mbfmri.errors import InputError
lazy from mbfmri.study.sample import Sample


def check_participant_data(sample: Sample, participant_id: str) -> None:
    """Reject a participant whose directories show that data of the task are missing."""
    remedy = f'add "{participant_id}" to [data] exclude'
    runs = sample.find_all_runs().get(participant_id, [])
    if any(run.bold for run in runs):
        return

    for root in sample.list_directories():
        participant_directory = root / participant_id
        directories = [participant_directory]
        if not runs or root != sample.raw.root:
            directories += sorted(participant_directory.glob("func"))
            directories += sorted(participant_directory.glob("ses-*/func"))
        for directory in directories:
            if _is_empty_directory(directory):
                raise InputError(
                    f"{directory}: the directory is empty, but should hold data of {participant_id}. "
                    f"Restore its files, or {remedy}."
                )

    if runs or sample.study.data.filters:
        return
    any_run = next(chain.from_iterable(sample.find_all_runs().values()))
    subject = participant_id.removeprefix("sub-")
    for file in sample.raw.list_files("bold", *NIFTI_EXTENSIONS, subject=subject):
        if file.entities.get("task") == any_run.entities["task"]:
            raise InputError(f"{file.path}: this run has no events file. Add one, or {remedy}.")


def list_directory_ids(sample: Sample) -> set[str]:
    """Return the IDs that have a directory in the raw or the preprocessed data set."""
    participant_ids: set[str] = set()
    for root in sample.list_directories():
        participant_ids.update(directory.name for directory in root.glob("sub-*/"))
    return participant_ids


def _is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` exists and has only subdirectories and hidden files below it."""
    if not directory.is_dir():
        return False
    file_names = chain.from_iterable(names for _, _, names in directory.walk())
    return all(name.startswith(".") for name in file_names)

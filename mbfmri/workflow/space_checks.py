"""Checking the study's regions and atlases against the space of its images."""

from contextlib import suppress
from pathlib import Path

from mbfmri.errors import ErrorCollector, InputError
from mbfmri.spaces.coordinate_spaces import check_atlas_space, check_region_space, check_region_spaces
from mbfmri.spaces.io import parse_space_label
from mbfmri.workflow.context import PipelineContext


def get_bold_space(context: PipelineContext) -> str | None:
    """Return ``[data] space``, or else the ``space`` entity of the runs, if they have one."""
    if context.study.data.space or not context.study.has_imaging:
        return context.study.data.space
    with suppress(InputError):  # the design stage reports runs that cannot be found
        for runs in context.dataset.find_all_runs().values():
            for run in runs:
                if run.bold:
                    return run.bold.entities.get("space")
    return None


def _get_map_space(context: PipelineContext, pattern: str | None) -> str | None:
    """Return the space of an entry whose ``maps`` is `pattern`, or which tests first-level maps."""
    if pattern is None:
        return get_bold_space(context)
    return parse_space_label(Path(pattern)) or context.study.data.space


def check_coordinate_spaces(context: PipelineContext) -> None:
    """Raise InputError for each region, mask or atlas that is in another space than the images."""
    study = context.study
    errors = ErrorCollector()
    space_labels = [_get_map_space(context, entry.maps) for entry in (*study.group, *study.roi_regression)]
    if study.has_imaging:
        space_labels.append(get_bold_space(context))
    for space_label in dict.fromkeys(space_labels):  # every region is applied to all maps
        with errors.collect_errors(context.study_path):
            check_region_spaces(study.regions, space_label)
    for analysis in study.group:
        space_label = _get_map_space(context, analysis.maps)
        with errors.collect_errors(f"{context.study_path}: group '{analysis.name}'"):
            check_atlas_space(analysis.atlas, space_label)
            if analysis.mask:
                check_region_space(analysis.mask, space_label)
    errors.raise_if_errors()

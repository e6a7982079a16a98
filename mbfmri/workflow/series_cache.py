"""The size of a study's series cache, which ``check`` states."""

from mbfmri.first_level.fitter import encode_read_settings
from mbfmri.first_level.series_cache import compute_entry_size, get_available_bytes
from mbfmri.spaces.io import count_volumes
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.stages import design, first_level


def describe_series_cache(context: PipelineContext) -> str:
    """Return a sentence on the disk space that the checked first levels need in ``[data] series_cache``."""
    entry_sizes = {}
    for glm_context in context.list_glms():
        read_settings = encode_read_settings(glm_context.study.first_level)
        mask = glm_context.study.first_level.mask
        for participant_id in design.list_bold_participants(glm_context):
            for run_group in first_level.list_run_groups(glm_context, participant_id, dry_run=True):
                feature_count = first_level.count_features(glm_context, run_group)
                for run in first_level.list_group_bold_runs(glm_context, run_group):
                    bold = design.get_bold_path(run)
                    entry_size = compute_entry_size(count_volumes(bold), feature_count)
                    entry_sizes[bold, mask, read_settings, feature_count] = entry_size

    directory = context.study.data.series_cache
    assert directory is not None
    required_size = format_byte_count(sum(entry_sizes.values()))
    available_size = format_byte_count(get_available_bytes(directory))
    return (
        f"series_cache {directory} will hold {required_size} for {len(entry_sizes):,} series, and can "
        f"still grow by {available_size}. Runs that do not fit are read from their images."
    )


def format_byte_count(byte_count: int) -> str:
    """Format a size such as ``1.2 GB``."""
    if byte_count < 1e9:
        return f"{byte_count / 1e6:,.1f} MB"
    return f"{byte_count / 1e9:,.1f} GB"

"""Restricting a participant job to a few participants' data, so that its cost does not grow with the study.

A participant's results depend on the others in two ways:

- The *coding*: the models' inputs and their labels, the levels of ``by``, and the default events.
  A job reads a small *reference sample* besides its own participants, if that has the whole study's coding.
- Pooled fits and median parameters. A job takes them from the output directory, if they are current.

Otherwise the job reads the whole study, and saves a reference sample for the other jobs.
"""

import hashlib
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from mbfmri.errors import InputError
from mbfmri.labels import make_natural_sort_key
from mbfmri.study.directories import list_directory_ids
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.planning import check_stage
from mbfmri.workflow.study_hash import hash_study, is_reconciled
lazy from mbfmri.behavior.bound_model import BoundModel
lazy from mbfmri.behavior.encoding import find_inputs
lazy from mbfmri.behavior.model import Labels
lazy from mbfmri.workflow.stages import design, fit

# The first participants determine the task, space and format, and any option that the job's own never chose.
INITIAL_REFERENCE_COUNT = 10


class ReferenceSample(BaseModel):
    """Participants who together have the coding of the study whose `hash_study` is `study_hash`."""

    study_hash: str
    coding_hash: str
    participant_ids: list[str]


def restrict_context(context: PipelineContext, stage_names: list[str], force: bool) -> PipelineContext:
    """Return a checked context that indexes few participants, or else `context` itself.

    Parameters
    ----------
    context
        A participant job that has read no data yet.
    stage_names
        The job's stages.
    force
        Whether they are recomputed even if they are current.
    """
    if not context.dataset.requested_ids:
        return context
    try:
        pooled_ids = None
        if context.study.behavior and fit.has_pooled_results(context):
            pooled_ids = None if force else _list_pooled_participants(context)
            if pooled_ids is None:
                return context
        reference = _load_reference_sample(context)
        reference_ids = reference.participant_ids if reference else []
        restricted = context.restrict([*_list_first_participants(context), *reference_ids], pooled_ids)
        for name in stage_names:
            check_stage(restricted, name)
    except InputError:  # the check of the whole study decides, and its messages list all known values
        return context
    has_study_coding = _is_coding_complete(restricted) or (
        reference is not None and reference.coding_hash == _hash_coding(restricted)
    )
    return restricted if has_study_coding else context


def save_reference_sample(context: PipelineContext) -> None:
    """Save a reference sample, if the job `context` has read the whole study. The caller holds the lock."""
    if context.dataset.indexed_ids is not None or _is_coding_complete(context):
        return
    reference_ids = []
    covered_labels: set[Hashable] = set()
    for participant_id in context.dataset.list_all_participants():
        labels = _collect_labels(context, participant_id)
        if not labels <= covered_labels:
            reference_ids.append(participant_id)
            covered_labels |= labels
    reference = ReferenceSample(
        study_hash=hash_study(context), coding_hash=_hash_coding(context), participant_ids=reference_ids
    )
    draft_path = context.cache.output.make_staging_path()
    draft_path.write_text(reference.model_dump_json(), encoding="utf-8")
    draft_path.replace(_get_reference_path(context))


def _get_reference_path(context: PipelineContext) -> Path:
    return context.cache.output.cache_directory / "reference_sample.json"


def _load_reference_sample(context: PipelineContext) -> ReferenceSample | None:
    with suppress(OSError, ValidationError):
        reference = ReferenceSample.model_validate_json(_get_reference_path(context).read_bytes())
        if reference.study_hash == hash_study(context):
            return reference
    return None


def _list_first_participants(context: PipelineContext) -> list[str]:
    dataset = context.dataset
    participant_ids = list_directory_ids(dataset) if dataset.uses_bids else dataset.load_trials_table()
    included_ids = [label for label in participant_ids if not dataset.is_participant_excluded(label)]
    return sorted(included_ids, key=make_natural_sort_key)[:INITIAL_REFERENCE_COUNT]


def _list_pooled_participants(context: PipelineContext) -> list[str] | None:
    """List all participants of the study if the output directory has their current fits; else return None."""
    if not is_reconciled(context):
        return None
    current = context.cache.output.current
    tables = current.load_manifest(fit.TABLES_STEP)
    if tables is None or tables.labels != []:  # only the tables of the whole study imply all fits
        return None
    for label in fit.get_model_settings(context):
        manifest = current.load_manifest(fit.format_pooled_step_name(label))
        if manifest is not None and current.list_modified_files(manifest):
            return None
    return list(tables.info)


def _list_bound_models(context: PipelineContext) -> list[BoundModel]:
    return list(fit.get_bound_models(context).values()) if context.study.behavior else []


def _list_glms_with_default_events(context: PipelineContext) -> list[PipelineContext]:
    glm_contexts = context.list_glms() if context.study.has_imaging else []
    return [glm_context for glm_context in glm_contexts if not glm_context.study.design.events]


def _is_coding_complete(context: PipelineContext) -> bool:
    """Return whether the valid data of further participants could not change the coding."""
    if _list_glms_with_default_events(context):
        return False
    for bound_model in _list_bound_models(context):
        encoded = bound_model.encoded
        input_names = encoded.labels.keys() & encoded.source_columns.keys()
        has_conditions = len(bound_model.layout.levels.columns) > 0
        if has_conditions or _has_dropped_input(bound_model):
            return False
        if not all(_has_all_labels(bound_model, name) for name in input_names):
            return False
    return True


def _has_dropped_input(bound_model: BoundModel) -> bool:
    """Return whether `Model.review` dropped an input, and its parameters, because of the sample's values."""
    _, columns = find_inputs(bound_model.trials, bound_model.spec, bound_model.settings.inputs)
    return columns.keys() != bound_model.encoded.source_columns.keys()


def _has_all_labels(bound_model: BoundModel, input_name: str) -> bool:
    """Return whether any further label of a categorical input would be an error."""
    spec = bound_model.spec
    encoded = bound_model.encoded
    kind = spec.inputs[input_name]
    if isinstance(kind, Labels) and kind.like is not None:
        return _has_all_labels(bound_model, kind.like)
    if isinstance(kind, Labels) and kind.values is not None:
        return True
    is_choice = input_name in spec.choices and input_name in encoded.source_columns
    if is_choice and input_name not in encoded.inferred_choices:
        return True
    has_count = isinstance(kind, Labels) and kind.count is not None
    has_offers = any(encoded.values[name].ndim == 2 for name in encoded.source_columns)
    is_limited = has_count or (is_choice and not has_offers)  # more than two options must be declared
    return is_limited and bool(encoded.count_labels(input_name).all())


def _hash_coding(context: PipelineContext) -> str:
    parts: list[object] = []
    for bound_model in _list_bound_models(context):
        encoded = bound_model.encoded
        parts += [encoded.source_columns, encoded.labels, bound_model.layout.levels.to_dict()]
    for glm_context in _list_glms_with_default_events(context):
        parts.append(design.get_design_settings(glm_context).model_dump())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _collect_labels(context: PipelineContext, participant_id: str) -> set[Hashable]:
    """Return an element for each label, offered option, condition and trial type that a participant has."""
    labels: set[Hashable] = set()
    for model_index, bound_model in enumerate(_list_bound_models(context)):
        if participant_id not in bound_model.row_indices:
            continue
        records = bound_model.records[bound_model.get_scored_rows(participant_id)]
        for name in (*bound_model.encoded.values, "condition_"):
            values = records[name]
            if values.dtype.kind == "i":
                codes = np.unique(values) if values.ndim == 1 else np.flatnonzero(values.any(axis=0))
                labels.update((model_index, name, code) for code in codes.tolist())
    for glm_context in _list_glms_with_default_events(context):
        with suppress(InputError):  # that participant's own job reports the error
            for events in glm_context.dataset.load_events(participant_id):
                if "trial_type" in events.table:
                    trial_types = events.table["trial_type"].dropna().unique()
                    labels.update((glm_context.glm_name, trial_type) for trial_type in trial_types)
    return labels

"""Running a command's stages, while the output directory holds only results of the present study.

Before and after the work, a *probe* runs every stage that has results with computing disabled. It restores
the stale results that the study asks for again, and whatever it does not ask for is moved to ``stale``.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from mbfmri.errors import InputError
from mbfmri.workflow.cache import Step
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.manifest import StepManifest
from mbfmri.workflow.participant_jobs import save_reference_sample
from mbfmri.workflow.planning import STAGES, check_stage
from mbfmri.workflow.provenance import DESCRIPTION_STEP, make_provenance_steps
from mbfmri.workflow.safety import check_inputs_are_not_outputs
from mbfmri.workflow.stages.report import make_report_step
from mbfmri.workflow.study_hash import get_study_hash_path, hash_study, is_reconciled

_logger = logging.getLogger("mbfmri")


@dataclass(frozen=True)
class Probe:
    """A context that computed nothing, and the stages of which it found every result."""

    context: PipelineContext
    complete_stages: list[str]


def has_wider_results(context: PipelineContext) -> bool:
    """Return whether the output holds study-wide results of more participants than `context` selects."""
    if not context.dataset.requested_ids:
        return False
    output = context.cache.output
    labels = _get_widest_labels([*output.current.list_manifests(), *output.stale.list_manifests()])
    with suppress(InputError):  # the check reports it
        return labels is not None and len(labels or context.dataset.list_all_participants()) > len(
            context.dataset.list_selected_participants()
        )
    return False


def run_participant_job(
    context: PipelineContext, stage_names: list[str], forced_stages: Collection[str]
) -> list[str]:
    """Run the checked stages as one of many simultaneous jobs, and return their notes.

    The whole study is probed only if it may have changed, so that a job array does not take quadratic time.
    """
    output = context.cache.output
    with output.open():
        _prepare_output(context)
        with output.lock():
            if not is_reconciled(context):
                _reconcile(context)
            save_reference_sample(context)
        worker = context.fork(can_compute=True)
        try:
            _run_stages(worker, stage_names, forced_stages)
        finally:
            if output.retired or worker.cache.has_changed_results:
                _reconcile(context)
    return worker.list_warnings(stage_names)


def run_command(
    context: PipelineContext, stage_names: list[str], forced_stages: Collection[str], write_report: bool
) -> list[str]:
    """Run the checked stages and return their notes. With `write_report`, update the report too."""
    with context.cache.output.open():
        _prepare_output(context)
        probe = _reconcile(context)
        edited_stages = _list_edited_stages(probe) if write_report else set()
        worker = context.fork(can_compute=True)
        _run_stages(
            worker, [name for name in STAGES if name in {*stage_names, *edited_stages}], forced_stages
        )
        if worker.cache.computed:
            probe = _reconcile(context, keep_summaries=True)
        _write_summaries(probe, write_report, forced_stages)
    return worker.list_warnings(stage_names)


def _prepare_output(context: PipelineContext) -> None:
    check_inputs_are_not_outputs(context)  # the files of an earlier format are known only after the migration
    context.cache.save_checks()
    context.cache.run_steps([DESCRIPTION_STEP])


def _run_stages(context: PipelineContext, stage_names: list[str], forced_stages: Collection[str]) -> None:
    context.cache.forced_stages = set(forced_stages)
    for name in stage_names:
        _logger.info("Stage %s ...", name)
        is_study_wide = not context.is_participant_level and name != "power"
        context.cache.labels = context.dataset.requested_ids if is_study_wide else None
        STAGES[name].import_module().run_stage(context)


def _list_edited_stages(probe: Probe) -> set[str]:
    """Return the complete stages with an edited or deleted output, which a report must not show."""
    current = probe.context.cache.output.current
    stage_names = set()
    for manifest in probe.context.cache.used.values():
        modified_files = current.list_modified_files(manifest)
        if not set(modified_files).isdisjoint(manifest.visible_files):
            stage_names.add(manifest.stage)
    return stage_names.intersection(probe.complete_stages)


def _get_widest_labels(manifests: list[StepManifest]) -> list[str] | None:
    """Return the `labels` of the study-wide result that covers the most participants, if there is any."""
    selections = [manifest.labels for manifest in manifests if manifest.labels is not None]
    if [] in selections:
        return []
    return max(selections, key=len, default=None)


def _reconcile(context: PipelineContext, keep_summaries: bool = False) -> Probe:
    """Make the current results exactly those that the study asks for, and return the study-wide probe."""
    output = context.cache.output
    hash_path = get_study_hash_path(context)
    with output.lock():
        hash_path.unlink(missing_ok=True)  # an interrupted probe leaves results of two studies
        current_manifests = output.current.list_manifests()
        stored_stages = {manifest.stage for manifest in [*current_manifests, *output.stale.list_manifests()]}
        labels = context.dataset.requested_ids
        if context.is_participant_level:
            labels = _get_widest_labels(current_manifests) or []

        probes = []
        participant_stages = {
            name for name in stored_stages if name in STAGES and STAGES[name].has_participant_steps
        }
        if labels:  # other participants' own results stay
            probes.append(
                _probe_stages(
                    _select_participants(context, [], is_participant_level=True), participant_stages
                )
            )
        if context.is_participant_level:
            probes.append(_probe_stages(context, participant_stages))
        study_context = (
            _select_participants(context, labels, is_participant_level=False)
            if context.is_participant_level
            else context
        )
        probe = _probe_stages(study_context, stored_stages)
        _probe_summaries(probe)

        requested_steps = {DESCRIPTION_STEP.name}
        for finished_probe in [*probes, probe]:
            requested_steps.update(finished_probe.context.cache.used)
        obsolete = [
            manifest for manifest in output.current.list_manifests() if manifest.name not in requested_steps
        ]
        if keep_summaries:  # they were current before the work, and are about to be replaced
            obsolete = [manifest for manifest in obsolete if manifest.stage in STAGES]
        output.retire(obsolete)
        hash_path.write_text(hash_study(context), encoding="utf-8")
    return probe


def _select_participants(
    context: PipelineContext, labels: list[str], is_participant_level: bool
) -> PipelineContext:
    selected_context = PipelineContext(context.study, context.study_path, labels, is_participant_level)
    selected_context.cache = context.cache
    return selected_context


def _probe_stages(checked_context: PipelineContext, stage_names: Collection[str]) -> Probe:
    context = checked_context.fork(can_compute=False)
    complete_stages: list[str] = []
    for name, stage in STAGES.items():
        if name not in stage_names or not stage.is_applicable(context.study):
            continue
        with suppress(InputError):
            check_stage(context, name)
        is_valid = name in context.checked_stages
        # A problem in one participant's data does not invalidate the others' own results.
        if not is_valid and (stage.is_on_request or not stage.has_participant_steps):
            continue
        try:
            stage.import_module().run_stage(context)
        except InputError:
            continue
        required_stages = [
            required for required in stage.dependencies if STAGES[required].is_applicable(context.study)
        ]
        if is_valid and set(required_stages) <= set(complete_stages):
            complete_stages.append(name)
    context.cache.save_checks()
    return Probe(context, complete_stages)


def _probe_summaries(probe: Probe) -> None:
    if probe.complete_stages:
        with suppress(InputError):
            probe.context.cache.run_steps(make_provenance_steps(probe.context, probe.complete_stages))
            probe.context.cache.run_steps([_make_report_step(probe)])


def _write_summaries(probe: Probe, write_report: bool, forced_stages: Collection[str]) -> None:
    cache = probe.context.cache
    summary_names = [name for name, manifest in cache.used.items() if manifest.stage not in STAGES]
    if write_report:
        for name in summary_names:  # requested again with computing enabled, which repairs edited files
            del cache.used[name]
    cache.can_compute = True
    cache.forced_stages = set(forced_stages)
    if probe.complete_stages:
        cache.run_steps(make_provenance_steps(probe.context, probe.complete_stages))
    if probe.complete_stages and write_report:
        cache.run_steps([_make_report_step(probe)])
    summaries = [
        manifest for manifest in cache.output.current.list_manifests() if manifest.stage not in STAGES
    ]
    requested_steps = {DESCRIPTION_STEP.name, *cache.used}
    cache.output.retire([manifest for manifest in summaries if manifest.name not in requested_steps])


def _make_report_step(probe: Probe) -> Step:
    reported_stages = ("about", *probe.complete_stages)
    manifests = [
        manifest for manifest in probe.context.cache.used.values() if manifest.stage in reported_stages
    ]
    return make_report_step(probe.context.cache.output, manifests)

"""The audit of a model-based analysis, from images and design matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.audit.participant import ParticipantAudit, audit_participant
from mbfmri.audit.plan import AuditPlan, build_audit_plan, check_audit_settings
from mbfmri.audit.results import AuditResult, summarize_audit
from mbfmri.audit.scaling import (
    AuditedRegression,
    remove_excluded_participants,
    select_auditable_regressions,
)
from mbfmri.audit.settings import AuditSettings
from mbfmri.audit.signals import ModelAlternatives, build_model_alternatives
from mbfmri.behavior.api import get_median_groups, get_participant_column, select_trajectory_parameters
from mbfmri.behavior.results import Fit
from mbfmri.design.builder import RunDesign
from mbfmri.design.matrix import DesignFrame
from mbfmri.design.settings import DesignSettings
from mbfmri.design.trials import NO_TRIAL
from mbfmri.errors import InputError, add_error_context, format_list
from mbfmri.first_level.contrasts import make_contrasts
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.labels import make_natural_sort_key
from mbfmri.parallel import parallel_map
from mbfmri.roi.api import add_participant_columns
from mbfmri.roi.settings import RegressionSettings
from mbfmri.spaces.formats import ImageLike
from mbfmri.spaces.mesh_files import MeshLike
from mbfmri.spaces.regions import RegionLike, parse_region
from mbfmri.tabular.columns import find_column
from mbfmri.tabular.participants import join_participants, normalize_participant_ids


@dataclass(frozen=True)
class _ParticipantRuns:
    """One participant's images, and their designs by run label."""

    participant_id: str
    bolds: list[ImageLike]
    designs: dict[str, RunDesign]


def audit_analysis(
    runs: Mapping[Any, ImageLike | Sequence[ImageLike]],
    designs: Mapping[Any, DesignFrame | Sequence[DesignFrame]],
    regions: Mapping[str, RegionLike],
    *,
    fit: Fit | None = None,
    mask: ImageLike | None = None,
    mesh: MeshLike | None = None,
    participants: pd.DataFrame | None = None,
    regressions: Sequence[Mapping[str, Any]] = (),
    columns: Mapping[str, str] | None = None,
    seed: int = 0,
    **settings: Any,
) -> AuditResult:
    """Check whether a model-based result depends on the model, its parameters, the order or the scaling.

    Parameters
    ----------
    runs : mapping
        Each participant's 4-D images or their paths, by ID. Each is read once.
    designs : mapping
        Each participant's result of `design_matrices`, unmodified, by ID. All must have the same settings.
    regions : mapping of str to image or dict
        By name: mask images on any grid, or the keys of ``[regions]``. They must be fixed in advance.
    fit : Fit, optional
        The result of `fit_model` whose signals are in the designs; the models of its ``compare`` are compared
        too. Each run's events must be rows of ``fit.trials``, with their index. Without `fit`, the checks of
        the models, the parameters and the scaling are omitted.
    mask : image, optional
        The voxels to analyse. Default: all that vary.
    mesh : dict, str or PolyMesh, optional
        The meshes of surface data, as for `fit_first_level`.
    participants : DataFrame, optional
        A row for each participant, with the fit's ``group_by`` and the columns that `regressions` name.
    regressions : sequence of mapping
        The keys of each ``[[roi_regression]]`` whose scaling to check. Fitted parameters may be predictors.
    columns : mapping of str to str, optional
        The expression of each modulator that you computed from the signals, such as
        ``{"surprise": "abs(rpe)"}``. An undeclared one keeps its values under all parameters and models.
    seed : int
        The seed of the posterior draws and of the scaling check.
    **settings
        The other keys of ``[audit]``, and those of ``[first_level]``.

    Returns
    -------
    AuditResult
        Runs are labelled ``run-1``, ``run-2`` and so on.
    """
    first_level_keys = {key: settings.pop(key) for key in FirstLevelSettings.model_fields if key in settings}
    first_level = FirstLevelSettings.parse(first_level_keys)
    audit_settings = AuditSettings.parse(settings)
    regions = {name: parse_region(region) for name, region in regions.items()}
    sample = _pair_runs_with_designs(runs, designs)
    run_designs = [design for participant in sample for design in participant.designs.values()]
    design_settings = _get_common_settings(run_designs)
    check_audit_settings(audit_settings, design_settings, regions, len(sample), has_model=fit is not None)

    repetition_times = [design.timing.tr for design in run_designs]
    contrasts = make_contrasts(first_level.contrasts, design_settings, repetition_times)
    plan = build_audit_plan(
        audit_settings, design_settings, first_level, contrasts, regions, repetition_times
    )
    participant_ids = [participant.participant_id for participant in sample]
    audited_regressions = _prepare_regressions(
        regressions, plan, design_settings, participant_ids, fit, participants
    )
    alternatives = None
    if fit is not None:
        alternatives = _build_alternatives(fit, participants, audit_settings, seed)
        sample = [_link_trials(participant, fit, columns or {}) for participant in sample]

    masks = [] if mask is None else [mask]
    audits = parallel_map(partial(_audit_runs, masks, mesh, plan, alternatives), sample, "Audit")

    evidence_maps = []
    single_trial_maps = {}
    for participant_id, audit in zip(participant_ids, audits):
        to_image = audit.space.to_image
        evidence_maps.append({label: to_image(values) for label, values in audit.log_bayes_factors.items()})
        for (run_label, event_name), betas in audit.trial_betas.items():
            single_trial_maps[participant_id, run_label, event_name] = to_image(betas)
    result = summarize_audit(
        [audit.estimates for audit in audits],
        [audit.single_trials for audit in audits if audit.single_trials is not None],
        evidence_maps,
        audited_regressions,
        audit_settings.simulations,
        seed,
    )
    return replace(result, single_trial_maps=single_trial_maps)


def _audit_runs(
    masks: Sequence[ImageLike],
    mesh: MeshLike | None,
    plan: AuditPlan,
    alternatives: ModelAlternatives | None,
    runs: _ParticipantRuns,
) -> ParticipantAudit:
    if alternatives is not None:
        alternatives = alternatives.select_participant(runs.participant_id)
    return audit_participant(runs.participant_id, runs.bolds, masks, runs.designs, plan, alternatives, mesh)


def _index_by_participant(entries: Mapping[Any, Any], parameter_name: str) -> dict[str, list[Any]]:
    """Normalize the IDs of `entries`, and wrap a value that is a single run's in a list."""
    indexed_entries = {}
    for participant_id, entry in zip(normalize_participant_ids(entries), entries.values()):
        if participant_id in indexed_entries:
            raise InputError(f"{parameter_name} has two entries for {participant_id}; expected one.")
        indexed_entries[participant_id] = list(entry) if isinstance(entry, list | tuple) else [entry]
    return indexed_entries


def _pair_runs_with_designs(runs: Mapping[Any, Any], designs: Mapping[Any, Any]) -> list[_ParticipantRuns]:
    bolds_by_id = _index_by_participant(runs, "runs")
    frames_by_id = _index_by_participant(designs, "designs")
    sample = []
    for participant_id in sorted(bolds_by_id | frames_by_id, key=make_natural_sort_key):
        bolds = bolds_by_id.get(participant_id, [])
        frames = frames_by_id.get(participant_id, [])
        if not bolds or len(bolds) != len(frames):
            raise InputError(
                f"{participant_id}: found {len(bolds)} runs and {len(frames)} designs; expected at least 1 "
                "run, and one design for each."
            )
        with add_error_context(f"designs of {participant_id}"):
            run_designs = {f"run-{number}": _get_run_design(frame) for number, frame in enumerate(frames, 1)}
        sample.append(_ParticipantRuns(participant_id, bolds, run_designs))
    return sample


def _get_run_design(frame: pd.DataFrame) -> RunDesign:
    """Return what `frame` was built from. Variants are built from that, so they would ignore an edit."""
    design = frame.run_design if isinstance(frame, DesignFrame) else None
    if design is None or not np.array_equal(frame.to_numpy(), design.design_matrix.values):
        raise InputError(
            "expected an unmodified result of design_matrices, since the audit builds it again from the "
            "events. Give further columns to design_matrices, as events or confounds."
        )
    return design


def _get_common_settings(designs: Sequence[RunDesign]) -> DesignSettings:
    if not designs:
        raise InputError("runs is empty; expected each participant's images, by ID.")
    settings = designs[0].settings
    for design in designs:
        # The start time may follow each run's acquisition.
        differing_keys = [
            key for key, value in design.settings if value != getattr(settings, key) and key != "start_time"
        ]
        if differing_keys:
            raise InputError(
                f"designs differ in {format_list(differing_keys)}; expected the same settings for all "
                "participants. Give design_matrices the same arguments."
            )
    return settings


def _build_alternatives(
    fit: Fit, participants: pd.DataFrame | None, settings: AuditSettings, seed: int
) -> ModelAlternatives:
    fit_settings = fit.settings
    if fit_settings is None:
        raise InputError("fit has saved tables but no model; expected the result of fit_model.")
    participant_ids = fit.bound_model.participant_ids
    median_groups = get_median_groups(fit_settings, participant_ids, participants)
    fit.check_convergence(*fit.posteriors)
    draws = {label: posterior.tabulate_signal_draws() for label, posterior in fit.posteriors.items()}
    trajectory_parameters = {}
    for label, table in {fit.label: fit.parameters, **fit.comparison_parameters}.items():
        names = fit.bound_models[label].parameter_names
        trajectory_parameters[label] = select_trajectory_parameters(
            table, names, fit_settings.trajectories_from, median_groups, draws.get(label)
        )
    groups = None
    if participants is not None and find_column(participants.columns, fit_settings.group_by):
        groups = get_participant_column(participants, fit_settings.group_by, participant_ids)
    return build_model_alternatives(
        fit.bound_models,
        trajectory_parameters,
        fit.parameters,
        groups,
        fit.has_given_parameters,
        settings,
        seed,
        draws.get(fit.label),
    )


def _link_trials(runs: _ParticipantRuns, fit: Fit, derived_columns: Mapping[str, str]) -> _ParticipantRuns:
    """Give each design the index of each events row among the participant's trials in `fit`."""
    trials = fit.trials[fit.trials["participant_id"] == runs.participant_id]
    if trials.empty:
        raise InputError(
            f"fit has no trials of {runs.participant_id}; expected those of each participant in runs. It has "
            f"{format_list(fit.bound_model.participant_ids)}."
        )
    if not trials.index.is_unique:
        raise InputError(
            f"fit.trials repeats index values for {runs.participant_id}; expected a unique index, which "
            "links the events to the trials. Call fit_model on trials.reset_index(drop=True)."
        )
    designs = {}
    for label, design in runs.designs.items():
        trial_indices = trials.index.get_indexer(design.events.index)
        designs[label] = replace(design, trial_indices=trial_indices, derived_columns=derived_columns)
        with add_error_context(f"designs of {runs.participant_id}, {label}"):
            _check_signals(designs[label], trials[fit.bound_model.signal_names])
    return replace(runs, designs=designs)


def _check_signals(design: RunDesign, signals: pd.DataFrame) -> None:
    """Raise InputError unless the events hold the `signals` of the trials that they are linked to."""
    has_trial = design.trial_indices != NO_TRIAL
    for name in signals.columns.intersection(design.events.columns):
        expected = np.where(has_trial, signals[name].to_numpy()[design.trial_indices], np.nan)
        if not np.allclose(design.events[name].to_numpy(float), expected, equal_nan=True):
            raise InputError(
                f"the events' column '{name}' differs from that of fit.trials at the same index. Build the "
                "design from rows of fit.trials, with their index and their signals unchanged."
            )


def _prepare_regressions(
    entries: Sequence[Mapping[str, Any]],
    plan: AuditPlan,
    design_settings: DesignSettings,
    participant_ids: Sequence[str],
    fit: Fit | None,
    participants: pd.DataFrame | None,
) -> list[AuditedRegression]:
    regressions = []
    for number, entry in enumerate(entries, 1):
        with add_error_context(f"regressions[{number}]"):
            settings = RegressionSettings.parse(entry)
            is_auditable = select_auditable_regressions(
                [settings], plan.regions, design_settings, plan.first_level, has_model=fit is not None
            )
            if fit is None or not is_auditable or settings.effect not in plan.contrasts:
                raise InputError(
                    f'the scaling check needs fit, designs with scale = "none", one effect of '
                    f"{format_list(plan.contrasts)} and a region of {format_list(plan.regions)}; found "
                    f"effect = {settings.effect!r} and region = {settings.region!r}."
                )
            included_ids = remove_excluded_participants(participant_ids, settings)
            table = join_participants(included_ids, fit.parameters, table_name="fit.parameters")
            if participants is not None:
                table = add_participant_columns(table, participants)
        regressions.append(AuditedRegression(settings, table))
    return regressions

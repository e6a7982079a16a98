"""The state of one command on one study."""

import copy
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

from mbfmri.errors import InputError, format_unknown_name
from mbfmri.glm_names import format_glm_directory
from mbfmri.study.dataset import Dataset
from mbfmri.study.glm import GLMSettings
from mbfmri.study.schema import Study
from mbfmri.workflow.cache import StepCache
from mbfmri.workflow.output import OutputDirectory


class PipelineContext:
    """What a stage needs to gather the arguments of its steps. A step itself never gets the context.

    Functions of a context may be decorated with `memoize`. A context stands for one GLM: the unnamed one,
    unless it comes from `select_glm`.

    Attributes
    ----------
    study, study_path
        The study file's settings, and its path.
    dataset
        The input data, restricted to `participant_labels` if any are given.
    cache
        Runs the steps.
    is_participant_level
        Whether only the participants' own results are computed, and no study-wide one.
    pooled_ids
        All participants of the study, if this context takes their fits from the output directory without
        reading their data. Otherwise None.
    warnings
        What users should know, by stage. They are printed, saved, and shown in the report.
    checked_stages
        The stages whose `check_stage` has passed.
    glm_name, glm
        The name of the GLM, and its settings. ``study.design`` and ``study.first_level`` are the GLM's.
    """

    def __init__(
        self,
        study: Study,
        study_path: Path,
        participant_labels: Sequence[str] = (),
        is_participant_level: bool = False,
    ) -> None:
        assert study.data.output is not None
        self.study = study
        self.study_path = study_path
        self.is_participant_level = is_participant_level
        self.output_directory = study.data.output
        self.seed = study.seed
        self.dataset = Dataset(study, participant_labels)
        self.cache = StepCache(OutputDirectory(self.output_directory))
        self.pooled_ids: list[str] | None = None
        self.warnings: dict[str, list[str]] = {}
        self.checked_stages: set[str] = set()
        self.glm_name: str | None = None
        self.glm: GLMSettings = study.unnamed_glm
        self._root: Self | None = None
        self._glm_contexts: dict[str, Self] = {}

    @property
    def root(self) -> Self:
        """The context of the study as a whole, which holds what all GLMs share, such as the fitted models."""
        return self._root or self

    @property
    def location(self) -> str:
        """The study file and the section of a named GLM, for error messages."""
        if self.glm_name is None:
            return str(self.study_path)
        return f"{self.study_path}: glm.{self.glm_name}"

    def format_key_location(self, key: str) -> str:
        """Return the location of one of this GLM's keys, such as ``study.toml: glm.split.design``."""
        separator = ": " if self.glm_name is None else "."
        return f"{self.location}{separator}{key}"

    def format_step_name(self, prefix: str, subject: str) -> str:
        """Return the name of one of this GLM's steps, such as ``design/glm-split/sub-01``."""
        return f"{format_glm_directory(prefix, self.glm_name)}/{subject}"

    def list_glms(self) -> list[Self]:
        """Return the context of each GLM that the study fits."""
        return [self.select_glm(name) for name in self.root.study.glm_names]

    def select_glm(self, glm_name: str | None) -> Self:
        """Return the context of a GLM, which shares this one's cache and warnings. None is the unnamed."""
        root = self.root
        if glm_name is None:
            return root
        if glm_name not in root.study.glm:
            raise InputError(format_unknown_name("GLM", glm_name, root.study.glm))
        if glm_name not in root._glm_contexts:
            root._glm_contexts[glm_name] = root._make_glm_context(glm_name)
        return root._glm_contexts[glm_name]

    def _make_glm_context(self, glm_name: str) -> Self:
        glm = self.study.glm[glm_name]
        context = copy.copy(self)
        vars(context)["_memory"] = {}
        context._root = self
        context.glm_name = glm_name
        context.glm = glm
        context.study = self.study.model_copy(update={"design": glm.design, "first_level": glm.first_level})
        if glm.task:
            data = self.study.data.model_copy(
                update={"task": glm.task, "missed": glm.missed, "run_order": []}
            )
            sections: dict[str, Any] = {"data": data, "behavior": None, "imported": None, "columns": {}}
            context.study = context.study.model_copy(update=sections)
            context.dataset = Dataset(context.study, self.dataset.requested_ids, self.dataset.indexed_ids)
        return context

    def add_warning(self, stage: str, *messages: str) -> None:
        """Record each of `messages` that `stage` does not have yet, after the name of a named GLM."""
        recorded = self.warnings.get(stage, [])
        new_messages = [message for message in messages if message not in recorded]
        if self.glm_name is not None:
            new_messages = [f"GLM {self.glm_name}: {message}" for message in new_messages]
        self.warnings[stage] = list(dict.fromkeys([*recorded, *new_messages]))

    def list_warnings(self, stage_names: Sequence[str]) -> list[str]:
        """Return the distinct warnings of `stage_names`, in that order."""
        messages = [message for name in stage_names for message in self.warnings.get(name, [])]
        return list(dict.fromkeys(messages))

    def fork(self, can_compute: bool) -> Self:
        """Return a context that starts with what this one has read and checked, and has used no step yet.

        Memoized values are shared with the fork, so one that a check makes must not hold the context.
        """
        forked = self._copy()
        forked.warnings = dict(self.warnings)
        forked.checked_stages = set(self.checked_stages)
        forked.cache = StepCache(self.cache.output, can_compute)
        forked._glm_contexts = {}
        for glm_name, glm_context in self._glm_contexts.items():
            forked_glm = glm_context._copy()
            forked_glm._root = forked
            forked_glm.is_participant_level = forked.is_participant_level
            forked_glm.warnings = forked.warnings
            forked_glm.checked_stages = forked.checked_stages
            forked_glm.cache = forked.cache
            forked._glm_contexts[glm_name] = forked_glm
        return forked

    def restrict(self, reference_ids: Collection[str], pooled_ids: list[str] | None) -> Self:
        """Return a fork that indexes only `reference_ids` and the selected participants.

        This context must not have checked any stage yet. `pooled_ids` becomes that attribute of the fork.
        """
        restricted = self.fork(self.cache.can_compute)
        restricted.dataset = Dataset(self.study, self.dataset.requested_ids, reference_ids)
        restricted.pooled_ids = pooled_ids
        return restricted

    def _copy(self) -> Self:
        duplicate = copy.copy(self)
        vars(duplicate)["_memory"] = dict(vars(self).get("_memory", {}))
        return duplicate

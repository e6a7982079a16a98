"""The list of stages, which of them a command needs, and checking them all before any runs."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from mbfmri.errors import ErrorCollector, InputError
from mbfmri.study.schema import Study
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.safety import check_output_directory
lazy from mbfmri.workflow.label_checks import check_label_keys
lazy from mbfmri.workflow.space_checks import check_coordinate_spaces


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A module of `workflow.stages`.

    The module has ``check_stage(context)``, which reads only tables and headers and raises one InputError for
    all that it finds, and ``run_stage(context)``, whose steps' names start with the stage's name.

    Attributes
    ----------
    module_name
        The module. It is imported only when the stage is needed.
    sections
        The sections of the study file that the provenance records for the stage.
    required_section
        The section that a study needs for the stage to apply, for the error message.
    is_applicable
        Whether a study has the stage.
    dependencies
        The stages that must run before it.
    is_on_request
        Whether only its own command runs it, and ``run`` does not.
    has_participant_steps
        Whether some of its steps concern one participant alone.
    """

    module_name: str
    sections: tuple[str, ...]
    required_section: str
    is_applicable: Callable[[Study], bool]
    dependencies: tuple[str, ...] = ()
    is_on_request: bool = False
    has_participant_steps: bool = False

    def import_module(self) -> ModuleType:
        """Return the stage's module."""
        return import_module(f"mbfmri.workflow.stages.{self.module_name}")


def _has_behavior(study: Study) -> bool:
    return study.behavior is not None


def _has_fitted_values(study: Study) -> bool:
    return _has_behavior(study) or study.imported is not None


def _has_tests(study: Study) -> bool:
    return _has_behavior(study) or len(study.test) > len(study.roi_tests)


def _has_imaging(study: Study) -> bool:
    return study.has_imaging


def _has_group_analyses(study: Study) -> bool:
    return bool(study.group or study.conjunction)


def _has_roi_analyses(study: Study) -> bool:
    has_maps = study.has_imaging or any(entry.maps for entry in study.group)
    return bool(study.roi_regression or study.roi_tests or (study.regions and has_maps))


def _has_multivariate_analyses(study: Study) -> bool:
    return bool(study.multivariate)


def _has_time_courses(study: Study) -> bool:
    return bool(study.time_course)


STAGES = {
    "fit": Stage(
        module_name="fit",
        sections=("columns", "behavior", "imported"),
        required_section="[behavior]",
        is_applicable=_has_fitted_values,
        has_participant_steps=True,
    ),
    "tests": Stage(
        module_name="behavior_tests",
        sections=("test",),
        required_section="[[test]]",
        is_applicable=_has_tests,
        dependencies=("fit",),
    ),
    "design": Stage(
        module_name="design",
        sections=("columns", "design", "glm"),
        required_section="[design]",
        is_applicable=_has_imaging,
        dependencies=("fit",),
        has_participant_steps=True,
    ),
    "first-level": Stage(
        module_name="first_level",
        sections=("first_level", "glm"),
        required_section="[first_level]",
        is_applicable=_has_imaging,
        dependencies=("fit", "design"),
        has_participant_steps=True,
    ),
    "single-trial": Stage(
        module_name="single_trial",
        sections=("first_level", "glm"),
        required_section="[[decoding]] or [[rsa]]",
        is_applicable=_has_multivariate_analyses,
        dependencies=("fit", "design"),
        has_participant_steps=True,
    ),
    "multivariate": Stage(
        module_name="multivariate",
        sections=("regions", "decoding", "rsa"),
        required_section="[[decoding]] or [[rsa]]",
        is_applicable=_has_multivariate_analyses,
        dependencies=("fit", "design", "single-trial"),
    ),
    "group": Stage(
        module_name="group",
        sections=("regions", "group", "conjunction"),
        required_section="[[group]]",
        is_applicable=_has_group_analyses,
        dependencies=("fit", "design", "first-level", "single-trial", "multivariate"),
    ),
    "roi": Stage(
        module_name="roi",
        sections=("regions", "roi_regression", "test"),
        required_section="[[roi_regression]]",
        is_applicable=_has_roi_analyses,
        dependencies=("fit", "design", "first-level"),
    ),
    "time-course": Stage(
        module_name="time_course",
        sections=("regions", "time_course"),
        required_section="[[time_course]]",
        is_applicable=_has_time_courses,
        dependencies=("fit", "design"),
        has_participant_steps=True,
    ),
    "recover": Stage(
        module_name="recover",
        sections=("behavior", "recover"),
        required_section="[behavior]",
        is_applicable=_has_behavior,
        dependencies=("fit",),
        is_on_request=True,
    ),
    "audit": Stage(
        module_name="audit",
        sections=("behavior", "design", "first_level", "regions", "roi_regression", "audit"),
        required_section="[design]",
        is_applicable=_has_imaging,
        dependencies=("fit", "design"),
        is_on_request=True,
        has_participant_steps=True,
    ),
    "power": Stage(
        module_name="power",
        sections=("behavior", "design", "power"),
        required_section="[behavior]",
        is_applicable=_has_behavior,
        is_on_request=True,
    ),
    "export": Stage(
        module_name="export",
        sections=("design",),
        required_section="[design]",
        is_applicable=_has_imaging,
        dependencies=("fit", "design"),
        is_on_request=True,
        has_participant_steps=True,
    ),
    "export-maps": Stage(
        module_name="export_maps",
        sections=(),
        required_section="[[group]]",
        is_applicable=_has_group_analyses,
        dependencies=("group",),
        is_on_request=True,
    ),
}


def list_command_stages(context: PipelineContext, command: str) -> list[str]:
    """Return the names of the stages that `command` runs on the study, in order."""
    applicable = [name for name, stage in STAGES.items() if stage.is_applicable(context.study)]
    requested = set()
    if command not in STAGES:
        requested = {name for name in applicable if not STAGES[name].is_on_request}
    elif command in applicable:
        requested = {*STAGES[command].dependencies, command}
    if command == "fit" and not context.is_participant_level:
        requested.add("tests")
    if command == "roi":
        requested.add("time-course")
    if command == "export" and not context.is_participant_level:
        requested.add("export-maps")
        if not context.study.has_imaging:  # with BOLD runs, an export must not start their first level
            requested |= {*STAGES["group"].dependencies, "group"}

    stage_names = [name for name in applicable if name in requested]
    if not stage_names:
        expected = (
            STAGES[command].required_section if command in STAGES else "[behavior], [design] or [[group]]"
        )
        raise InputError(f"{context.study_path}: nothing to do for '{command}'. Add the section {expected}.")
    return stage_names


def check_stage(context: PipelineContext, stage_name: str) -> None:
    """Check the participants and one stage, unless that has already passed."""
    if stage_name in context.checked_stages:
        return
    errors = ErrorCollector()
    if stage_name != "power" and context.dataset.has_participants:  # a power analysis reads no data
        with errors.collect_errors():
            context.dataset.check_participants()
            context.add_warning(stage_name, *context.dataset.describe_participants_without_data())
    if "regions" in STAGES[stage_name].sections:
        with errors.collect_errors():
            check_coordinate_spaces(context)
    with errors.collect_errors():
        STAGES[stage_name].import_module().check_stage(context)
    errors.raise_if_errors()
    context.checked_stages.add(stage_name)


def check_stages(context: PipelineContext, command: str, stage_names: list[str]) -> dict[str, str]:
    """Raise one InputError for all problems that tables and headers show. Writes nothing.

    Returns
    -------
    dict
        The stages that the participants in ``--participant-label`` cannot support, each with the reason.
    """
    errors = ErrorCollector()
    with errors.collect_errors():
        check_output_directory(context)
    optional_stages = set()
    if (
        context.dataset.requested_ids
    ):  # a few participants are tried out, and need not fill the study's groups
        optional_stages = {"group", "roi"} - {command, *stage_names[:1]}

    skipped_stages = {}
    for name in stage_names:
        try:
            check_stage(context, name)
        except InputError as error:
            if name in optional_stages:
                skipped_stages[name] = error.problems[0]
            else:
                errors.messages += error.problems
    if context.study.labels and not context.is_participant_level:
        with errors.collect_errors():
            check_label_keys(context)
    errors.raise_if_errors()
    return skipped_stages

"""The commands that are no stage of an analysis, and those that run or present a whole study."""

import mbfmri
from feature_timing.inputs import BOLD_SIZES
from feature_timing.runs import DESIGNED, FIRST_LEVEL
from feature_timing.timing import Feature, Setup, make_stage_feature
from mbfmri.study.template import render_study_template

_NO_STUDY = Setup("", BOLD_SIZES)
_UNFITTED = Setup(FIRST_LEVEL.sections, BOLD_SIZES)
_REPORTED = FIRST_LEVEL.extend("", "run")
# Another high-pass filter supersedes the designs and the first level.
_SUPERSEDED = Setup(f"{DESIGNED.sections}[design]\nhigh_pass = 100", BOLD_SIZES, ("design",), FIRST_LEVEL)
_SIMULATED_RUNS = "derivatives/fmriprep/sub-*/func/*_bold.nii.gz"


def generate_features():
    """Yield each `Feature`, in the order of the table."""
    arguments = ("simulate", "$output", "--participants", "$size", "--jobs", "1", "--quiet")
    yield Feature("simulate", _NO_STUDY, "", arguments, _simulate_study, _SIMULATED_RUNS)
    arguments = ("init", "$inputs/volumes$size", "--output", "$output/draft.toml", "--quiet")
    yield Feature("init", _NO_STUDY, "", arguments, _draft_study, "draft.toml")
    yield make_stage_feature("check", "check", _UNFITTED, "", None)
    yield make_stage_feature(
        "report: participants", "report", FIRST_LEVEL.extend("", "roi"), "", "report/sub-*"
    )
    arguments = ("$inputs/volumes$size", "$output", "participant", "--study", "$study", "--quiet")
    arguments += ("--participant-label", "01", "--jobs", "1")
    yield Feature("one participant job", _UNFITTED, "", arguments, _run_participant_job, "sub-01/*_statmap.*")
    yield make_stage_feature("run, with nothing to do", "run", _REPORTED, "", None)
    yield make_stage_feature("clean", "clean", _SUPERSEDED, "", "stale/sub-*/*_statmap.nii.gz")


def _simulate_study(workspace):
    mbfmri.simulate_study(workspace.output_directory, participants=workspace.size)


def _run_participant_job(workspace):
    mbfmri.run_study(workspace.study_path, "participant", participants=["01"], jobs=1)


def _draft_study(workspace):
    text = render_study_template(workspace.input_directory / f"volumes{workspace.size}", None, None)
    workspace.output_directory.mkdir(parents=True)
    (workspace.output_directory / "draft.toml").write_text(text, encoding="utf-8")

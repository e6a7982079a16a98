"""Early errors for effects of different units, regions in another space, and misspelt labels."""

import re

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from studies import AFFINE, CUE_SECTIONS, LEARNING_SECTIONS, Study, write_tsv

from mbfmri import InputError, extract_betas, fit_group

PARTICIPANT_IDS = [f"sub-0{number}" for number in range(1, 7)]
SPHERE = {"spheres": [[4, 4, 4]], "radius": 5}
REGIONS = "[regions]\nmiddle = { spheres = [[4, 4, 4]], radius = 5 }\n"
GROUP = '[[group]]\nname = "learning"\neffect = "cue_x_rpe"\n'
TEST_OF_TWO_GLMS = """\
[glm.other.{setting}
[[test]]
name = "glms"
table = "roi"
rows = "effect in ['cue_x_value', 'other.cue_x_value']"
values = "estimate"
{comparison}
"""


def create_study(directory):
    study = Study(directory)
    for participant_id in PARTICIPANT_IDS:
        study.add_run(f"{participant_id}_task-x", beta=0)
    participants = pd.DataFrame({"participant_id": PARTICIPANT_IDS, "group": ["control", "patient"] * 3})
    write_tsv(participants, study.bids_directory / "participants.tsv")
    return study


@pytest.fixture(scope="module")
def mni_study(tmp_path_factory):
    return create_study(tmp_path_factory.mktemp("mni"))


@pytest.fixture(scope="module")
def t1w_study(tmp_path_factory):
    study = create_study(tmp_path_factory.mktemp("t1w"))
    for path in list(study.bids_directory.rglob("*space-MNI*")):
        path.rename(path.with_name(path.name.replace("space-MNI", "space-T1w")))
    nib.Nifti1Image(np.ones((4, 4, 4), "f4"), AFFINE).to_filename(
        study.directory / "space-MNI152Lin_mask.nii"
    )
    return study


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('first_level]\nsignal_scaling = "none"', "first_level.signal_scaling is"),
        ('design]\nscale = "run"', 'design.scale is "none" for cue_x_value'),
    ],
)
def test_roi_test_rejects_effects_of_different_units(mni_study, setting, message):
    sections = TEST_OF_TWO_GLMS.format(setting=setting, comparison='within = "effect"')

    mni_study.write_file(CUE_SECTIONS + REGIONS + sections).assert_input_error(message, command="check")


@pytest.mark.parametrize(
    ("setting", "comparison"),
    [
        ('design]\nscale = "run"', 'against = 0\nby = "effect"'),
        ('first_level]\nnoise = "ols"', 'within = "effect"'),
    ],
)
def test_roi_test_accepts_effects_that_are_tested_apart_or_share_units(mni_study, setting, comparison):
    sections = TEST_OF_TWO_GLMS.format(setting=setting, comparison=comparison)

    printed = mni_study.write_file(CUE_SECTIONS + REGIONS + sections).run_command("check")

    assert "error" not in printed


@pytest.mark.parametrize(
    ("sections", "command", "message"),
    [
        (REGIONS, "check", 'add space = "T1w"'),
        (REGIONS + '[glm.coupling.ppi]\nseed = "middle"\n', "design", "the spheres have MNI coordinates"),
        ('[regions]\nmiddle = { mask = "space-MNI152Lin_mask.nii" }', "check", "MNI152Lin; expected T1w"),
        (
            '[[group]]\nname = "g"\neffect = "cue_x_value"\natlas = { builtin = "harvard_oxford" }',
            "check",
            "harvard_oxford is in an MNI space",
        ),
    ],
)
def test_mni_definitions_are_rejected_for_images_in_t1w(t1w_study, sections, command, message):
    t1w_study.write_file(CUE_SECTIONS + sections).assert_input_error(message, command=command)


def test_spheres_may_be_declared_in_the_space_of_the_images(t1w_study, mni_study):
    sections = CUE_SECTIONS + REGIONS.replace("radius", 'space = "T1w", radius')

    t1w_study.write_file(sections).run_command("check")

    mni_study.write_file(sections).assert_input_error("the spheres have T1w coordinates", command="check")


def test_functions_check_the_space_in_the_names_of_maps(tmp_path):
    maps = {name: tmp_path / f"{name}_space-T1w_statmap.nii" for name in PARTICIPANT_IDS}
    for path in maps.values():
        nib.Nifti1Image(np.ones((4, 4, 4), "f4"), AFFINE).to_filename(path)

    betas = extract_betas(maps, {"middle": SPHERE | {"space": "T1w"}})

    assert (betas["estimate"] == 1).all()
    with pytest.raises(InputError, match="region 'middle': the spheres have MNI coordinates"):
        extract_betas(maps, {"middle": SPHERE})
    with pytest.raises(InputError, match="region 'middle': the spheres have MNI coordinates"):
        fit_group(maps, regions={"middle": SPHERE})


def write_labels(study, keys):
    labels = "".join(f'"{key}" = "a label"\n' for key in keys)
    return study.write_file(f"{LEARNING_SECTIONS}{REGIONS}{GROUP}[labels]\n{labels}")


def test_labels_may_name_anything_in_the_study_or_its_data(mni_study):
    keys = [
        "q_learning",
        "alpha",
        "q_chosen",
        "value",
        "cue_x_rpe",
        "middle",
        "group[patient]",
        "control",
        "learning.mean",
    ]

    printed = write_labels(mni_study, keys).run_command("check")

    assert "labels" not in printed


def test_misspelt_labels_get_suggestions(mni_study):
    suggestions = {
        "alpah": "alpha",
        "Middle": "middle",
        "cue_x_q_chosn": "q_chosen",
        "group[pateint]": "patient",
        "learning.meen": "mean",
    }

    printed = write_labels(mni_study, suggestions).assert_input_error(command="check")

    for key, name in suggestions.items():
        assert re.search(rf"{re.escape(key)}.*Did you mean '{name}'", printed)

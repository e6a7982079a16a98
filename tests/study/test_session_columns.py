"""Columns of the participants, sessions and scans files in events, models, tests and group formulas."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from studies import Study, make_trials, read_tsv, write_tsv

from mbfmri.errors import InputError
from mbfmri.roi.means import average_by_condition
from mbfmri.study.dataset import Dataset
from mbfmri.study.schema import load_study
from mbfmri.tabular.run_columns import join_run_columns

PARTICIPANT_IDS = [f"sub-0{number}" for number in range(1, 7)]
BETAS = {"active": 9.0, "placebo": 3.0}
SEPARATE_SESSIONS = """\
[[design.events]]
name = "cue"
modulators = ["value"]
[first_level]
sessions = "separate"
noise = "ols"
contrasts = { value = "cue_x_value" }
"""


def get_drug_order(participant_id):
    return ["active", "placebo"] if int(participant_id[-1]) % 2 else ["placebo", "active"]


def write_sessions(study, participant_id, **columns):
    table = pd.DataFrame({"session_id": ["ses-1", "ses-2"], **columns})
    write_tsv(table, study.bids_directory / participant_id / f"{participant_id}_sessions.tsv")


def write_participants(study, participant_ids, **columns):
    table = pd.DataFrame({"participant_id": participant_ids, **columns})
    write_tsv(table, study.bids_directory / "participants.tsv")


def add_participant(study, participant_id):
    drugs = get_drug_order(participant_id)
    for session, drug in enumerate(drugs, 1):
        study.add_run(f"{participant_id}_ses-{session}_task-x", beta=BETAS[drug])
    write_sessions(study, participant_id, drug=drugs, site=int(participant_id[-1]) ** 2)


def load_dataset(study, sections):
    return Dataset(load_study(study.write_file(sections).path))


@pytest.fixture(scope="module")
def crossover(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("crossover"))
    for participant_id in PARTICIPANT_IDS:
        add_participant(study, participant_id)
    write_participants(study, PARTICIPANT_IDS, age=[20, 31, 25, 40, 22, 35])
    return study


def test_derived_columns_read_all_three_files(study):
    add_participant(study, "sub-02")
    write_participants(study, ["sub-02"], age=[30])
    for session, dose in ((1, 5), (2, 7)):
        prefix = f"sub-02_ses-{session}"
        scans = {"filename": [f"anat/{prefix}_T1w.nii", f"func/{prefix}_task-x_bold.nii"], "dose": [0, dose]}
        write_tsv(pd.DataFrame(scans), study.bids_directory / f"sub-02/ses-{session}/{prefix}_scans.tsv")
    sections = "[columns]\ntotal = \"age + dose + 100 * (drug == 'active')\"\n[design]"

    events = load_dataset(study, sections).load_events("sub-02")

    assert [set(run.table["total"]) for run in events] == [{35}, {137}]


def test_trials_get_only_the_columns_that_the_model_names(crossover):
    sections = """\
[behavior]
model = "q_learning"
starts = 1
by = { alpha = "drug" }
[[test]]
name = "drug"
table = "trials"
values = "reward"
within = "drug"
rows = "site > 0"
"""
    trials = load_dataset(crossover, sections).load_trials("sub-02").table

    assert list(trials["drug"]) == ["placebo"] * 30 + ["active"] * 30
    assert "site" not in trials  # a model must not take a column that only a test names for an input


def test_events_and_signals_take_precedence(study):
    add_participant(study, "sub-01")
    write_sessions(study, "sub-01", value=[7, 8], rpe=[1, 2], state=["a", "b"])
    sections = (
        '[behavior]\nmodel = "q_learning"\n[[design.events]]\nname = "cue"\nmodulators = ["value", "rpe"]'
    )

    trials = load_dataset(study, sections).load_trials("sub-01").table

    np.testing.assert_array_equal(trials["value"][:30], make_trials(1)["value"])
    assert not {"rpe", "state"} & set(trials)


def test_a_column_that_one_events_file_lacks_is_not_filled_in(study):
    study.add_run("sub-01_task-x")
    study.add_run("sub-02_task-x", events=make_trials().drop(columns="value"), beta=0)
    write_participants(study, ["sub-01", "sub-02"], value=[1, 2])

    study.write_file().assert_input_error("unknown column 'value'", command="check")


def test_contradicting_files_are_rejected(study):
    add_participant(study, "sub-01")
    write_participants(study, ["sub-01"], drug=["active"])
    study.write_file('[[design.events]]\nname = "cue"\nrows = "drug == \'active\'"')

    study.assert_input_error("sub-01_ses-2_task-x", "placebo, active", "participants.tsv", command="check")


def test_a_session_without_a_row_is_rejected(study):
    add_participant(study, "sub-01")
    study.add_run("sub-01_ses-3_task-x")
    study.write_file('[[design.events]]\nname = "cue"\nrows = "drug == \'active\'"')

    study.assert_input_error("sub-01_ses-3_task-x: no value of 'drug'", command="check")


def test_group_models_follow_the_counterbalancing(crossover):
    groups = """\
[[group]]
name = "paired"
effect = "value"
formula = "0 + drug"
contrasts = { difference = "drug[active] - drug[placebo]" }
scaling = "fitted"
inference = "fdr"
[[group]]
name = "placebo"
effect = "value"
rows = "drug == 'placebo'"
formula = "site"
contrasts = { mean = "Intercept" }
scaling = "fitted"
inference = "fdr"
"""
    crossover.write_file(SEPARATE_SESSIONS + groups).run_command("group")

    means = {}
    for name in ("paired", "placebo"):
        (path,) = crossover.output_directory.glob(f"group/*{name}*stat-effect*.nii.gz")
        means[name] = np.nanmean(nib.load(path).get_fdata())
    assert means["paired"] == pytest.approx(BETAS["active"] - BETAS["placebo"], abs=0.5)
    assert means["placebo"] == pytest.approx(BETAS["placebo"], abs=0.5)


@pytest.mark.parametrize(
    ("sections", "formula", "expected"),
    [
        (SEPARATE_SESSIONS, "drug + session", "cannot be modelled beside session"),
        (SEPARATE_SESSIONS.replace("separate", "pooled"), "drug", 'sessions = "separate"'),
    ],
)
def test_an_impossible_within_factor_is_explained(crossover, sections, formula, expected):
    crossover.write_file(f'{sections}[[group]]\nname = "g"\neffect = "value"\nformula = "{formula}"')

    crossover.assert_input_error(expected, command="check")


def test_a_paired_test_joins_the_drug_by_session(crossover):
    rows = []
    for index, participant_id in enumerate(PARTICIPANT_IDS):
        for session, drug in enumerate(get_drug_order(participant_id), 1):
            rows.append((participant_id, session, (drug == "active") * (2 + index)))
    write_tsv(
        pd.DataFrame(rows, columns=["participant_id", "session", "mood"]), crossover.directory / "m.tsv"
    )
    crossover.write_file('[[test]]\nname = "mood"\ntable = "m.tsv"\nvalues = "mood"\nwithin = "drug"')

    crossover.run_command("run")

    estimate = read_tsv(crossover.output_directory / "behavior/tests.tsv")["estimate"].item()
    assert abs(estimate) == pytest.approx(4.5)


def test_a_table_without_sessions_cannot_take_a_varying_column():
    entries = pd.DataFrame({"participant_id": "sub-01", "session": ["1", "2"], "value": ["a", "b"]})

    with pytest.raises(InputError, match="'drug' has the values a, b"):
        join_run_columns(pd.DataFrame({"participant_id": ["sub-01"]}), {"drug": entries})


def test_a_participants_column_keeps_its_meaning_in_a_group_model(study):
    for participant_id in PARTICIPANT_IDS:
        add_participant(study, participant_id)
    write_participants(study, PARTICIPANT_IDS, drug=["x", "x", "x", "y", "y", "y"])
    group = 'name = "g"\neffect = "value"\nformula = "0 + drug"\ncontrasts = { c = "drug[x] - drug[y]" }'
    study.write_file(f'{SEPARATE_SESSIONS}[[group]]\n{group}\nvariance = "equal"')

    printed = study.run_command("check")

    assert "'drug' is the participant's value" in printed


def test_regional_means_and_bins_are_of_the_modelled_condition(crossover):
    sections = """\
[glm.shape.first_level]
contrasts = {}
[[glm.shape.design.events]]
name = "cue"
modulators = [{ name = "value", bins = 2 }]
[regions]
all = { spheres = [[4, 4, 4]], radius = 9 }
[[test]]
name = "drug"
table = "roi"
rows = "effect == 'value' and site > 0"
values = "estimate"
within = "drug"
"""

    crossover.write_file(SEPARATE_SESSIONS + sections).run_command("roi")
    crossover.run_command("report")

    means = read_tsv(crossover.output_directory / "roi/means.tsv").query("effect == 'value'")
    assert dict(zip(means["drug"], means["mean"])) == pytest.approx(BETAS, rel=0.1)
    assert list(means["n"]) == [6, 6]
    assert not {"session", "site"} & set(means)
    bins = read_tsv(crossover.output_directory / "roi/bins.tsv").pivot_table("mean", "drug", "bin")
    slopes = bins[2] - bins[1]
    assert slopes["active"] / slopes["placebo"] == pytest.approx(3, rel=0.25)
    assert "for drug active" in (crossover.output_directory / "results.md").read_text()


def test_sessions_at_one_level_count_as_one_participant():
    columns = {"participant_id": "sub-01", "region": "a", "effect": "b", "session": ["1", "2", "3", "4"]}
    betas = pd.DataFrame(columns).assign(drug=["on", "off", "on", None], estimate=[1.0, 5, 3, 100])

    estimates, factor_names = average_by_condition(betas, ["session"], ["drug"])

    assert factor_names == ["drug"]
    assert estimates[["drug", "estimate"]].to_numpy().tolist() == [["on", 2], ["off", 5]]

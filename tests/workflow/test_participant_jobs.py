"""A participant job reads few participants' data, and has the results of a command on the whole study."""

import numpy as np
import pandas as pd
import pytest
from stored_results import PARTICIPANT_IDS, read_files, record_computed_steps
from studies import CUE_SECTIONS, LEARNING_SECTIONS, ROOT, make_trials, run_cli, write_tsv

from mbfmri.bids import layout
from mbfmri.workflow import participant_jobs

RARE_LABEL_RUN = "sub-04_task-x_run-1"
DEFAULT_EVENTS = "[first_level]\nnoise = 'ols'\n"


def add_behavior_keys(keys):
    return LEARNING_SECTIONS.replace("starts = 3\n", f"starts = 3\n{keys}\n")


@pytest.fixture
def study(study, monkeypatch):
    """Six participants, of whom the first is the initial reference sample and the fourth has rare labels."""
    monkeypatch.setattr(participant_jobs, "INITIAL_REFERENCE_COUNT", 1)
    for seed, participant_id in enumerate(PARTICIPANT_IDS):
        run_name = f"{participant_id}_task-x_run-1"
        events = make_trials(seed).assign(block="b")
        if run_name == RARE_LABEL_RUN:
            events.loc[:9, ["block", "trial_type"]] = "a"
        study.add_run(run_name, events, beta=0)
    participants = pd.DataFrame({"participant_id": PARTICIPANT_IDS, "group": ["x", "y"] * 3})
    write_tsv(participants, study.bids_directory / "participants.tsv")
    return study


@pytest.fixture
def indexed_ids(monkeypatch):
    """A set that gains a participant's ID whenever one of their files is indexed."""
    participant_ids = set()
    parse_filename = layout.parse_filename

    def record_file(path):
        if path.name.startswith("sub-"):
            participant_ids.add(path.name.partition("_")[0])
        return parse_filename(path)

    monkeypatch.setattr(layout, "parse_filename", record_file)
    return participant_ids


def run_job(study, label, *flags, expected_status=0):
    arguments = ["participant", "--study", study.path, "--participant-label", label, "--jobs", 1, *flags]
    status, printed = run_cli(study.bids_directory, study.output_directory, *arguments)
    assert status == expected_status, printed
    return printed


def assert_job_is_current(study, participant_id, monkeypatch):
    """Assert that a command on the whole study keeps and reuses all results of a participant."""
    expected = read_files(study.output_directory / participant_id)
    computed_steps = record_computed_steps(monkeypatch)

    study.run_command("design")

    assert expected
    assert [name for name in computed_steps if name.endswith(participant_id)] == []
    assert read_files(study.output_directory / participant_id) == expected


@pytest.mark.parametrize("sections", [CUE_SECTIONS, LEARNING_SECTIONS], ids=["no model", "model"])
def test_first_job_indexes_only_the_reference_sample(study, indexed_ids, monkeypatch, sections):
    study.write_file(sections, 'exclude = ["sub-02", "sub-03_run-1"]')

    run_job(study, "06")

    assert indexed_ids == {"sub-01", "sub-06"}
    assert_job_is_current(study, "sub-06", monkeypatch)


@pytest.mark.parametrize(
    "sections",
    [
        add_behavior_keys('inputs = { state = "block" }'),
        add_behavior_keys('by = { alpha = "block" }'),
        DEFAULT_EVENTS,
    ],
    ids=["states", "conditions", "default events"],
)
def test_later_job_has_the_labels_of_the_whole_study(study, indexed_ids, monkeypatch, sections):
    run_job(study.write_file(sections), "05")
    assert indexed_ids == set(PARTICIPANT_IDS)
    indexed_ids.clear()

    run_job(study, "06")

    assert indexed_ids == {"sub-01", "sub-04", "sub-06"}
    assert_job_is_current(study, "sub-06", monkeypatch)


def test_option_that_the_reference_sample_never_chose_is_coded(study, monkeypatch):
    for participant_id in ("sub-01", "sub-06"):
        write_tsv(make_trials().assign(choice=2), study.get_events_path(f"{participant_id}_task-x_run-1"))

    run_job(study.write_file(LEARNING_SECTIONS), "06")

    assert_job_is_current(study, "sub-06", monkeypatch)


def test_parameter_that_only_other_participants_identify_is_fitted(study, monkeypatch):
    for seed, participant_id in enumerate(PARTICIPANT_IDS):
        run_name = f"{participant_id}_task-x_run-1"
        states = np.random.default_rng(seed).integers(1, 3, (2, 30))
        events = make_trials(seed).rename(columns={"choice": "choice1"})
        events = events.assign(state1=states[0], state2=states[1], variable=int(run_name == RARE_LABEL_RUN))
        write_tsv(events, study.get_events_path(run_name))
    study.write_file(LEARNING_SECTIONS.replace("q_learning", "hybrid").replace("rpe", "rpe1"))

    run_job(study, "05")
    run_job(study, "06")

    assert_job_is_current(study, "sub-05", monkeypatch)
    assert_job_is_current(study, "sub-06", monkeypatch)


def test_third_option_in_the_reference_sample_is_rejected(study):
    write_tsv(
        make_trials().assign(choice=np.tile([1, 2, 3], 10)), study.get_events_path("sub-01_task-x_run-1")
    )

    printed = run_job(study.write_file(LEARNING_SECTIONS), "06", expected_status=2)

    assert "choice_labels = [1, 2, 3]" in printed


def test_exclusion_of_an_unknown_participants_run_is_rejected(study):
    study.write_file(CUE_SECTIONS, 'exclude = ["sub-07_run-1"]')

    assert "sub-07" in run_job(study, "06", expected_status=2)


@pytest.mark.parametrize(
    "keys",
    [
        'method = "hierarchical"',
        'trajectories_from = "group_median"',
        'method = "mcmc"\nchains = 2\nwarmup = 50\ndraws = 50\nmax_iterations = 50\nallow_unconverged = true',
    ],
    ids=["hierarchical", "median", "mcmc"],
)
def test_job_takes_pooled_results_from_the_output_directory(study, indexed_ids, monkeypatch, keys):
    study.write_file(add_behavior_keys(keys)).run_command("fit")
    indexed_ids.clear()

    run_job(study, "06")

    assert indexed_ids == {"sub-01", "sub-06"}
    assert_job_is_current(study, "sub-06", monkeypatch)


def test_job_repeats_a_pooled_fit_if_another_participants_choices_changed(study, monkeypatch):
    study.write_file(add_behavior_keys('method = "hierarchical"')).run_command("fit")
    write_tsv(make_trials(99), study.get_events_path("sub-03_task-x_run-1"))

    run_job(study, "06")

    assert not (study.output_directory / "behavior").exists()
    assert_job_is_current(study, "sub-06", monkeypatch)


def test_job_repeats_a_pooled_fit_if_the_model_file_changed(study, monkeypatch):
    model_source = (ROOT / "pipelines/my_model.py").read_text()
    model_path = study.directory / "model.py"
    model_path.write_text(model_source)
    sections = add_behavior_keys('method = "hierarchical"').replace("q_learning", "model.py:RescorlaWagner")
    study.write_file(sections).run_command("fit")
    model_path.write_text(model_source.replace("Parameter(0, 20", "Parameter(0, 1"))

    run_job(study, "06")

    assert_job_is_current(study, "sub-06", monkeypatch)


def test_job_retires_the_results_of_another_participant_whose_events_changed(study):
    run_job(study.write_file(), "03")
    write_tsv(make_trials(99), study.get_events_path("sub-03_task-x_run-1"))

    run_job(study, "06")

    assert not (study.output_directory / "sub-03").exists()
    assert (study.output_directory / "stale/sub-03").is_dir()

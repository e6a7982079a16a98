"""A command never destroys a result, and never presents a stale one as current."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from stored_results import (
    BEHAVIOR,
    DESIGN,
    GROUP,
    REGIONS,
    drop_summaries,
    make_study,
    read_files,
    record_computed_steps,
    replace_report_with_checksums,
    write_ages,
)
from studies import AFFINE, Study, make_noise, make_trials, read_tsv, run_cli, write_tsv

from mbfmri import signatures
from mbfmri.workflow import cache
from mbfmri.workflow.output import OutputDirectory

RUN = "sub-01_task-x_run-1"


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as monkeypatch:
        replace_report_with_checksums(monkeypatch)
        make_study(directory).run_command("run")
    return directory


@pytest.fixture
def finished(finished_directory, tmp_path, monkeypatch):
    """A copy of a study on which ``mbfmri run`` has finished."""
    replace_report_with_checksums(monkeypatch)
    shutil.copytree(finished_directory, tmp_path / "copy", copy_function=shutil.copy)
    return Study(tmp_path / "copy")


@pytest.fixture
def computed_steps(monkeypatch):
    return record_computed_steps(monkeypatch)


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize("command", ["fit", "run"])
def test_copied_and_touched_study_is_not_recomputed(finished, computed_steps, command):
    expected = read_files(finished.output_directory)
    for path in finished.bids_directory.rglob("*"):
        os.utime(path, (1e9, 1e9))

    finished.run_command(command)

    assert computed_steps == []
    assert read_files(finished.output_directory) == expected
    assert not (finished.output_directory / "stale").exists()


def test_moved_study_keeps_its_audit(finished, computed_steps):
    finished.write_file(BEHAVIOR + DESIGN + REGIONS + "[audit]\ngrid = 2\ndraws = 1\nmaps = false")
    finished.run_command("audit")
    expected = read_files(finished.output_directory)
    moved = Study(finished.directory.rename(finished.directory.with_name("moved")))
    computed_steps.clear()

    moved.run_command("audit")

    assert computed_steps == []
    assert read_files(moved.output_directory) == expected


@pytest.mark.parametrize(
    ("old", "new"), [("Beta(2, 2)", "Beta(20, 2)"), ("Parameter(0, 20", "Parameter(0, 1")]
)
def test_edited_model_declaration_is_refitted(finished, old, new):
    previous = read_tsv(finished.output_directory / "behavior/parameters.tsv")
    replace_text(finished.directory / "model.py", old, new)

    finished.run_command("fit")

    refitted = read_tsv(finished.output_directory / "behavior/parameters.tsv")
    assert not np.allclose(refitted[["alpha", "beta"]], previous[["alpha", "beta"]], atol=0.01)


def test_edited_prior_recomputes_power(finished, computed_steps):
    power = "[power]\nsimulations = 100\nagents = 10\nparticipants = [12]\ntrials = [60]\n"
    finished.write_file(BEHAVIOR + DESIGN + power).run_command("power")
    replace_text(finished.directory / "model.py", "Beta(2, 2)", "Beta(20, 2)")
    computed_steps.clear()

    finished.run_command("power")

    assert "power/tables" in computed_steps


def test_code_hash_follows_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr(signatures, "_PACKAGE_DIRECTORY", tmp_path)
    source_path = tmp_path / "glm.py"
    source_path.write_text("df = n - 1")
    previous_hash = signatures.hash_code.__wrapped__()

    source_path.write_text("df = n - 2")

    assert signatures.hash_code.__wrapped__() != previous_hash


def simulate_upgrade(monkeypatch):
    for module in (cache, signatures):
        monkeypatch.setattr(module, "hash_code", lambda include_presentation=False: "upgraded")


def test_upgrade_keeps_both_generations_of_the_earlier_code(finished, monkeypatch):
    first_table = read_files(finished.output_directory)["behavior/parameters.tsv"]
    finished.write_file(STUDY_EDITS["fit setting"]).run_command("fit")
    second_table = read_files(finished.output_directory)["behavior/parameters.tsv"]
    simulate_upgrade(monkeypatch)

    finished.write_file(BEHAVIOR + "fixed = { beta = 2 }").run_command("fit")
    finished.write_file(BEHAVIOR + "fixed = { beta = 3 }").run_command("fit")

    stale_paths = finished.output_directory.glob("stale/**/behavior/parameters.tsv")
    assert {first_table, second_table} <= {path.read_bytes() for path in stale_paths}


def test_results_of_other_code_are_stale_and_outlive_later_edits(finished, monkeypatch):
    previous = read_files(finished.output_directory)
    simulate_upgrade(monkeypatch)

    finished.run_command("run")
    assert read_files(finished.output_directory / "stale") == previous

    finished.write_file(BEHAVIOR + 'method = "mle"\n' + DESIGN + GROUP + REGIONS).run_command("run")
    (archived_path,) = finished.output_directory.glob("stale/version-*/behavior/parameters.tsv")
    assert archived_path.read_bytes() == previous["behavior/parameters.tsv"]


@pytest.mark.parametrize("shape", [(4, 4, 3), (70, 70, 60)], ids=["small", "memoized"])
def test_swapped_uncompressed_maps_with_one_time_stamp_are_noticed(study, shape, monkeypatch):
    monkeypatch.setattr(signatures, "_CLOCK_RESOLUTION_NS", 0)
    paths = [study.directory / f"sub-{index}.nii" for index in range(8)]
    for index, path in enumerate(paths):
        nib.Nifti1Image(make_noise(index, shape), AFFINE).to_filename(path)
        os.utime(path, (1e9, 1e9))
    participants = pd.DataFrame({"participant_id": range(8), "age": range(8)})
    write_tsv(participants, study.directory / "participants.tsv")
    study.path.write_text(
        '[data]\nparticipants = "participants.tsv"\noutput = "out"\n[regions]\n'
        'r = { spheres = [[4, 4, 4]], radius = 5 }\n[[roi_regression]]\nname = "g"\nregion = "r"\n'
        'maps = "{participant_id}.nii"\nformula = "age"'
    )
    study.run_command("roi")
    expected = read_tsv(study.output_directory / "roi/betas.tsv")["estimate"][[1, 0]]
    paths[0].rename(study.directory / "swap")
    paths[1].rename(paths[0])
    (study.directory / "swap").rename(paths[1])

    study.run_command("roi")

    assert list(read_tsv(study.output_directory / "roi/betas.tsv")["estimate"][:2]) == list(expected)


STUDY_EDITS = {
    "fit setting": BEHAVIOR + 'method = "mle"\n' + DESIGN + GROUP + REGIONS,
    "first-level setting": BEHAVIOR + DESIGN + GROUP + REGIONS + '[first_level]\nnoise = "ols"',
    "no imaging": BEHAVIOR,
}


@pytest.mark.parametrize("edit", STUDY_EDITS)
def test_superseded_maps_move_to_stale(finished, edit):
    maps = {
        name: content for name, content in read_files(finished.output_directory).items() if "statmap" in name
    }

    printed = finished.write_file(STUDY_EDITS[edit]).run_command("fit")

    assert "stale" in printed
    assert maps.keys().isdisjoint(read_files(finished.output_directory))
    assert maps.items() <= read_files(finished.output_directory / "stale").items()


@pytest.mark.parametrize("command", ["fit", "run"])
@pytest.mark.parametrize("edit", STUDY_EDITS)
def test_undoing_an_edit_restores_results_without_computing(finished, computed_steps, edit, command):
    expected = read_files(finished.output_directory)
    original_text = finished.path.read_text()
    finished.write_file(STUDY_EDITS[edit]).run_command(command)
    finished.path.write_text(original_text)
    computed_steps.clear()

    finished.run_command(command)

    assert computed_steps == []
    assert read_files(finished.output_directory) == expected


def test_changed_seed_keeps_the_group_result_in_stale(finished):
    peaks_name = "group/analysis-g_contrast-age_peaks.tsv"
    expected = read_files(finished.output_directory)[peaks_name]
    finished.path.write_text("seed = 1\n" + finished.path.read_text())

    finished.run_command("fit")

    assert read_files(finished.output_directory / "stale")[peaks_name] == expected


def test_second_study_file_on_the_same_output_loses_nothing(finished, computed_steps):
    expected = read_files(finished.output_directory)
    second_file = finished.directory / "second.toml"
    second_file.write_text(
        '[data]\nbids = "bids"\noutput = "out"\n[behavior]\nmodel = "q_learning"\nstarts = 3'
    )
    assert run_cli("run", second_file)[0] == 0
    computed_steps.clear()

    finished.run_command("run")

    assert computed_steps == []
    assert read_files(finished.output_directory) == expected


def test_outputs_cannot_be_the_maps_of_a_study_that_would_move_them(finished):
    pattern = "out/{participant_id}/{participant_id}_task-x_space-MNI_contrast-cue_stat-effect_statmap.nii.gz"

    finished.write_file(f'[[group]]\nname = "h"\nmaps = "{pattern}"')
    finished.assert_input_error("among the outputs", command="group")


def test_clean_deletes_only_superseded_results(finished):
    finished.write_file(BEHAVIOR).run_command("fit")
    expected = read_files(finished.output_directory)
    (finished.output_directory / "stale/notes.txt").write_text("mine")

    finished.run_command("clean")

    assert read_files(finished.output_directory) == expected
    assert [path.name for path in (finished.output_directory / "stale").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("command", ["run", "fit", "group", "export"])
def test_participant_label_leaves_results_of_the_whole_sample(finished, command):
    finished.run_command("export")
    expected = read_files(finished.output_directory)

    printed = finished.run_command(command, "--participant-label", "01")

    assert read_files(finished.output_directory) == expected
    assert "--output" in printed


def test_participant_label_with_new_data_makes_study_wide_results_stale(finished):
    other_maps = {
        name: content for name, content in read_files(finished.output_directory).items() if "sub-02" in name
    }
    write_tsv(make_trials(99), finished.get_events_path(RUN))

    finished.run_command("run", "--participant-label", "01")

    assert other_maps.items() <= read_files(finished.output_directory).items()
    assert not (finished.output_directory / "group").exists()
    assert len(read_tsv(finished.output_directory / "stale/behavior/parameters.tsv")) == 6


def test_trying_one_participant_after_another_keeps_both(tmp_path):
    study = make_study(tmp_path)
    study.run_command("first-level", "--participant-label", "01")

    study.run_command("first-level", "--participant-label", "02")

    assert list(read_tsv(study.output_directory / "behavior/parameters.tsv")["participant_id"]) == ["sub-02"]
    assert np.isfinite(study.read_map("cue_x_rpe", subdirectory="sub-01")).all()


def test_report_omits_group_results_of_a_corrected_covariate(finished):
    write_ages(finished, [71, 34, 28, 45, 52, 39])

    finished.run_command("export")

    report = (finished.output_directory / "report.html").read_text()
    assert "group/" not in report
    assert "first_level/runs.tsv" in report


def test_report_omits_an_audit_of_replaced_images(finished):
    finished.write_file(BEHAVIOR + DESIGN + REGIONS + "[audit]\ngrid = 2\ndraws = 1\nmaps = false")
    finished.run_command("audit")
    assert "audit/" in (finished.output_directory / "report.html").read_text()
    image = nib.load(finished.get_derivative_path(RUN))
    nib.Nifti1Image(make_noise(77, image.shape), AFFINE, image.header).to_filename(
        finished.get_derivative_path(RUN)
    )

    finished.run_command("run")

    assert "audit/" not in (finished.output_directory / "report.html").read_text()


@pytest.mark.parametrize("name", ["report.html", "behavior/parameters.tsv"])
@pytest.mark.parametrize("study_text", [None, STUDY_EDITS["fit setting"]], ids=["same study", "edited study"])
def test_edited_output_is_kept(finished, name, study_text):
    path = finished.output_directory / name
    path.write_text("my paragraph")
    if study_text:
        finished.write_file(study_text)

    finished.run_command("run")
    finished.run_command("clean")

    assert path.with_name(f"kept-1_{path.name}").read_text() == "my paragraph"
    assert path.read_text() != "my paragraph"


def test_staging_directory_of_a_running_job_is_kept_whatever_its_pid(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.pid_exists", lambda pid: False)  # as in another PID namespace
    running_job = OutputDirectory(tmp_path)
    with running_job.open():
        staging_path = running_job.make_staging_path()
        staging_path.write_text("unfinished")

        with OutputDirectory(tmp_path).open():
            assert staging_path.exists()


def test_group_named_like_a_participant_is_study_wide(finished):
    finished.write_file(BEHAVIOR + DESIGN + GROUP.replace('"g"', '"sub-cortical"')).run_command("run")
    expected = read_files(finished.output_directory)

    finished.run_command("run", "--participant-label", "01")
    assert read_files(finished.output_directory) == expected

    finished.write_file(BEHAVIOR + DESIGN).run_command("run", "--participant-label", "01")
    assert not (finished.output_directory / "group").exists()


def test_one_cause_in_many_files_gives_one_message(finished):
    for path in finished.bids_directory.glob("sub-*/func/*_events.tsv"):
        write_tsv(read_tsv(path).assign(duration="long"), path)

    printed = finished.assert_input_error("duration", command="check")

    assert printed.count("error:") == 1


@pytest.fixture
def format_1_study(tmp_path):
    """A simulated study with the output that release 0.1.0 wrote for ``run`` and ``export``."""
    with tarfile.open(Path(__file__).parent / "data/format_1_study.tar.xz") as archive:
        archive.extractall(tmp_path)
    return Study(tmp_path)


@pytest.mark.parametrize("arguments", [["fit"], ["run"], ["run", "--participant-label", "01"]], ids=" ".join)
def test_format_1_output_opens_with_nothing_lost(format_1_study, arguments, monkeypatch):
    replace_report_with_checksums(monkeypatch)
    expected = read_files(format_1_study.output_directory)

    format_1_study.run_command(*arguments)

    assert read_files(format_1_study.output_directory / "stale") == expected
    assert not list(format_1_study.output_directory.rglob("kept-*"))
    assert json.loads((format_1_study.output_directory / "provenance.json").read_text())["format"] == 2


def test_format_1_output_keeps_an_edited_methods_section(format_1_study):
    (format_1_study.output_directory / "methods.md").write_text("my paragraph")

    format_1_study.run_command("fit")

    assert (format_1_study.output_directory / "kept-1_methods.md").read_text() == "my paragraph"


def test_output_of_a_later_format_is_rejected(finished):
    (finished.output_directory / ".mbfmri/format").write_text("3")
    expected = drop_summaries(read_files(finished.output_directory))

    finished.assert_input_error("format 3", "Upgrade")

    assert drop_summaries(read_files(finished.output_directory)) == expected


def test_participant_with_emptied_directories_is_rejected_and_keeps_their_maps(finished):
    expected = read_files(finished.output_directory)
    for path in finished.bids_directory.rglob("sub-03_*"):
        path.unlink()

    finished.assert_input_error("sub-03", "exclude", command="run")

    assert read_files(finished.output_directory) == expected


def test_participant_who_never_had_data_is_reported(finished):
    participants = read_tsv(finished.bids_directory / "participants.tsv")
    participants.loc[len(participants)] = ["sub-07", 60]
    write_tsv(participants, finished.bids_directory / "participants.tsv")

    assert "sub-07" in finished.run_command("check")


def write_map_study(study, suffix):
    for index in range(6):
        nib.save(
            nib.Nifti1Pair(make_noise(index, (4, 4, 3)), AFFINE), study.directory / f"sub-{index}{suffix}"
        )
    write_tsv(pd.DataFrame({"participant_id": range(6)}), study.directory / "participants.tsv")
    study.path.write_text(
        '[data]\nparticipants = "participants.tsv"\noutput = "out"\n'
        f'[[group]]\nname = "g"\ninference = "fdr"\nmaps = "{{participant_id}}{suffix}"'
    )


def test_replaced_data_file_of_a_header_is_noticed(study, computed_steps):
    write_map_study(study, ".hdr")
    study.run_command("group")
    shutil.copy(study.directory / "sub-1.img", study.directory / "sub-0.img")
    computed_steps.clear()

    study.run_command("group")

    assert "group/analysis/g" in computed_steps


def test_check_rejects_a_map_with_several_volumes(study):
    write_map_study(study, ".nii")
    nib.Nifti1Image(make_noise(0, (4, 4, 3, 2)), AFFINE).to_filename(study.directory / "sub-0.nii")

    study.assert_input_error("sub-0.nii", "2 volumes", command="check")


def test_participant_job_retires_a_group_result_whose_covariate_changed(finished):
    arguments = ["participant", "--study", finished.path, "--participant-label", "01", "--jobs", 1]
    finished.run_command("fit")
    write_ages(finished, [71, 34, 28, 45, 52, 39])

    status, printed = run_cli(finished.bids_directory, finished.output_directory, *arguments)

    assert status == 0, printed
    assert not (finished.output_directory / "group").exists()

"""Time one participant job, and the commands on a whole study, among 100 and among 1,000 participants.

    python benchmarks/participant_job_speed.py DIRECTORY [--studies none map hierarchical] [--complete]

Every simulated participant has one small run, so that the costs that grow with the study are as large a share
as they can be. A job should cost at most 1.3 times as much in the larger study, and the other commands at
most 10 times. Each time is of a whole command on one core; that of a job is the median of several.

Only the first job is timed, unless --complete is given. That computes all results, which takes about
four minutes for each kind of study, and then times the last job and the other commands.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import median

import nibabel as nib
import numpy as np
import pandas as pd
from measure import MBFMRI, measure_command, print_table

VOLUME_SHAPE = (4, 4, 3)
VOLUME_COUNT = 100
TRIAL_COUNT = 30
REPETITION_TIME = 2.0  # seconds
BEHAVIOR = '[behavior]\nmodel = "q_learning"\nstarts = 3\n'
DESIGN = '[[design.events]]\nname = "cue"\nmodulators = ["{modulator}"]\n'
GROUP = '[[group]]\nname = "all"\neffect = "cue_x_{modulator}"\npermutations = 100\n'
# The [behavior] section and the modulator of each kind of study.
STUDIES = {
    "none": ("", "value"),
    "map": (BEHAVIOR, "rpe"),
    "hierarchical": (BEHAVIOR + 'method = "hierarchical"\n', "rpe"),
}


def simulate_events(rng):
    """Return one run of a Q-learner on a bandit with two arms."""
    learning_rate = rng.beta(3, 5)
    values = np.full(2, 0.5)
    rows = []
    for onset in rng.uniform(4, 7, TRIAL_COUNT).cumsum().round(3):
        choice = np.argmax(4 * values + rng.gumbel(size=2))
        reward = int(rng.random() < (0.3, 0.7)[choice])
        rows.append((onset, 0, "cue", round(rng.normal(), 3), choice + 1, reward))
        values[choice] += learning_rate * (reward - values[choice])
    return pd.DataFrame(rows, columns=["onset", "duration", "trial_type", "value", "choice", "reward"])


def write_dataset(root, participant_count):
    """Write a BIDS data set with derivatives, unless `root` exists."""
    if root.exists():
        return
    rng = np.random.default_rng(0)
    affine = np.diag([4.0, 4.0, 4.0, 1.0])
    participant_ids = [f"sub-{number:04}" for number in range(1, participant_count + 1)]
    for participant_id in participant_ids:
        raw_directory = root / participant_id / "func"
        derivative_directory = root / "derivatives/fmriprep" / participant_id / "func"
        raw_directory.mkdir(parents=True)
        derivative_directory.mkdir(parents=True)
        run_label = f"{participant_id}_task-x_run-1"
        simulate_events(rng).to_csv(raw_directory / f"{run_label}_events.tsv", sep="\t", index=False)

        stem = derivative_directory / f"{run_label}_space-MNI_desc"
        bold = nib.Nifti1Image(rng.normal(100, 1, (*VOLUME_SHAPE, VOLUME_COUNT)).astype(np.float32), affine)
        bold.header.set_zooms((4, 4, 4, REPETITION_TIME))
        bold.to_filename(f"{stem}-preproc_bold.nii.gz")
        nib.Nifti1Image(np.ones(VOLUME_SHAPE, np.uint8), affine).to_filename(f"{stem}-brain_mask.nii.gz")
        Path(f"{stem}-preproc_bold.json").write_text(json.dumps({"RepetitionTime": REPETITION_TIME}))
    pd.DataFrame({"participant_id": participant_ids}).to_csv(root / "participants.tsv", sep="\t", index=False)


class StudyTimer:
    """Runs commands on one kind of study of one size, and returns their seconds."""

    def __init__(self, directory, kind, participant_count):
        self.kind = kind
        self.labels = [f"{number:04}" for number in range(1, participant_count + 1)]
        self.bids_directory = directory / f"bids-{participant_count}"
        self.output_directory = directory / f"{kind}-{participant_count}"
        self.study_path = self.output_directory.with_suffix(".toml")
        write_dataset(self.bids_directory, participant_count)
        behavior, modulator = STUDIES[kind]
        data = f'[data]\nbids = "{self.bids_directory.name}"\noutput = "{self.output_directory.name}"\n'
        self.study_path.write_text(data + behavior + (DESIGN + GROUP).format(modulator=modulator))

    def reset_output(self):
        """Empty the output directory, and run the fit that a hierarchical model needs before any job."""
        shutil.rmtree(self.output_directory, ignore_errors=True)
        if self.kind == "hierarchical":
            self.time_command("fit")

    def time_command(self, command):
        return measure_command([*MBFMRI, command, self.study_path, "--quiet"]).seconds

    def time_level(self, level, labels=()):
        arguments = [self.bids_directory, self.output_directory, level, "--study", self.study_path]
        if labels:
            arguments += ["--participant-label", *labels]
        return measure_command([*MBFMRI, *arguments, "--quiet"]).seconds

    def time_first_job(self, repeat):
        """Time a job in an output directory without first levels. A pooled fit is not repeated."""
        if repeat == 0 or self.kind != "hierarchical":
            self.reset_output()
        return self.time_level("participant", [self.labels[50 + repeat]])

    def time_last_job(self, repeat):
        return self.time_level("participant", [self.labels[-1 - repeat]])


def time_interleaved_jobs(timers, time_job, repeat_count):
    """Return each timer's median seconds. Alternating between them cancels the machine's drift."""
    seconds = [[time_job(timer, repeat) for timer in timers] for repeat in range(repeat_count)]
    return [median(column) for column in zip(*seconds)]


def iterate_rows(directory, kind, arguments):
    timers = [StudyTimer(directory, kind, count) for count in arguments.participants]

    def format_row(work, seconds):
        small, large = seconds
        return kind, work, f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}"

    timers[0].time_first_job(0)  # compiles the kernels
    yield format_row("first job", time_interleaved_jobs(timers, StudyTimer.time_first_job, arguments.repeats))
    if not arguments.complete:
        return
    for timer in timers:
        timer.time_level("participant", timer.labels[: -arguments.repeats])
    yield format_row("last job", time_interleaved_jobs(timers, StudyTimer.time_last_job, arguments.repeats))
    yield format_row("group level", [timer.time_level("group") for timer in timers])
    yield format_row("run, with nothing to do", [timer.time_command("run") for timer in timers])
    yield format_row("check", [timer.time_command("check") for timer in timers])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--participants", nargs=2, type=int, default=[100, 1000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--complete", action="store_true")
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    header = ["model", "work", *(f"{count:,} participants, s" for count in arguments.participants), "ratio"]
    rows = (row for kind in arguments.studies for row in iterate_rows(directory, kind, arguments))
    print_table(header, rows)


if __name__ == "__main__":
    main()

"""The first level on full-size runs, beside nilearn on the same core with the same model.

    python benchmarks/first_level_speed.py DIRECTORY [nilearn] [scaling] [cores]

A run is 97 x 115 x 97 voxels by 170 volumes, gzipped, smoothed by 8 mm, with 23 columns and 4
contrasts. The simulated inputs and the series cache (about 4 GB) are kept in DIRECTORY. Runs share one file
of noise, which is non-zero throughout the head as in fMRIPrep's output; each is still read and fitted
separately.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path
from statistics import median, median_low

import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip
from measure import MBFMRI, Cost, measure_command, print_table
lazy from nilearn.glm.first_level import FirstLevelModel
lazy from nilearn.maskers import NiftiMasker
lazy from scipy import ndimage

lazy import mbfmri
lazy from mbfmri.spaces.atlas import make_mni_brain_space

TR = 2.38
VOLUME_COUNT = 170
RUN_COUNT = 6
TRIAL_COUNT = 29  # in a run of VOLUME_COUNT volumes
SMOOTHING_FWHM = 8
REPEAT_COUNT = 4
FIELD_OF_VIEW = np.array([[-96, -132, -78], [96, 96, 114]])  # mm; that of fMRIPrep's MNI output
MODULATORS = {"choice": ["value", "q"], "response": [], "outcome": ["td"], "loss": ["fpe"], "gain": ["fpe"]}
CONTRASTS = {"q": "choice_x_q", "td": "outcome_x_td", "plus": "loss_x_fpe", "minus": "gain_x_fpe"}
MOTION_COLUMNS = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]


def write_noise(path, dtype, volume_count):
    """Write a run of AR(1) plus white noise to `path`, and the brain mask beside it."""
    rng = np.random.default_rng(0)
    brain = make_mni_brain_space(FIELD_OF_VIEW, voxel_size=2)
    brain_mask = brain.mask.T  # (z, y, x), as in the file
    head_mask = ndimage.binary_dilation(brain_mask, iterations=12)
    baseline = 300 + 700 * ndimage.gaussian_filter(brain_mask.astype(np.float32), 2)[head_mask]

    header = brain.to_image(np.zeros(brain.n_features, dtype)).header
    header.set_data_shape((*brain.mask.shape, volume_count))
    header.set_zooms((2, 2, 2, TR))
    header.set_slope_inter(1, 0)
    volume = np.zeros(head_mask.shape, dtype)
    ar_noise = 0
    with igzip.open(path, "wb", 1) as file:
        header.write_to(file)
        for _ in range(volume_count):
            ar_noise = 0.6 * ar_noise + rng.standard_normal(len(baseline), np.float32)
            volume[head_mask] = baseline + 10 * (ar_noise + rng.standard_normal(len(baseline), np.float32))
            file.write(volume.tobytes())
    brain.write_data(np.ones(brain.n_features, bool), path.with_name("mask.nii.gz"))


def make_events(trial_count, rng):
    trial_onsets = 13.4 * np.arange(trial_count)[:, None]
    onsets = trial_onsets + np.array([0, 1.2, 4.5, 8.5]) + rng.uniform(0, 1, (trial_count, 4))
    trial_types = []
    for trial in range(trial_count):
        trial_types += ["choice", "response", "outcome", "gain" if trial % 2 else "loss"]
    events = pd.DataFrame({"onset": onsets.ravel(), "duration": 0, "trial_type": trial_types})
    events[["value", "q", "td", "fpe"]] = rng.normal(size=(len(events), 4))
    return events


def format_study_file():
    lines = ["[data]", 'bids = "."', 'output = "derivatives/mbfmri"']
    lines += ["[first_level]", f"smoothing_fwhm = {SMOOTHING_FWHM}", "[first_level.contrasts]"]
    lines += [f'{name} = "{expression}"' for name, expression in CONTRASTS.items()]
    for name, modulators in MODULATORS.items():
        lines += ["[[design.events]]", f'name = "{name}"', f"rows = \"trial_type == '{name}'\""]
        lines.append(f"modulators = {modulators}")
    return "\n".join(lines)


def write_run(root, participant_id, run_number, noise_path, volume_count, rng):
    label = f"{participant_id}_task-x_run-{run_number}"
    raw_directory = root / participant_id / "func"
    fmriprep_directory = root / "derivatives/fmriprep" / participant_id / "func"
    raw_directory.mkdir(parents=True, exist_ok=True)
    fmriprep_directory.mkdir(parents=True, exist_ok=True)
    events = make_events(volume_count * TRIAL_COUNT // VOLUME_COUNT, rng)
    events.to_csv(raw_directory / f"{label}_events.tsv", sep="\t", index=False)
    motion = pd.DataFrame(rng.normal(0, 0.01, (volume_count, 6)).cumsum(axis=0), columns=MOTION_COLUMNS)
    motion.to_csv(fmriprep_directory / f"{label}_desc-confounds_timeseries.tsv", sep="\t", index=False)
    stem = fmriprep_directory / f"{label}_space-MNI"
    Path(f"{stem}_desc-preproc_bold.nii.gz").symlink_to(noise_path)
    Path(f"{stem}_desc-brain_mask.nii.gz").symlink_to(noise_path.with_name("mask.nii.gz"))
    Path(f"{stem}_desc-preproc_bold.json").write_text(json.dumps({"RepetitionTime": TR}))


def make_study(directory, dtype, run_count=RUN_COUNT, volume_count=VOLUME_COUNT, participant_count=1):
    """Write a study unless it exists, and return the path of its study file."""
    noise_path = directory / f"{dtype}_{volume_count}.nii.gz"
    if not noise_path.exists():
        write_noise(noise_path, dtype, volume_count)
    study_path = directory / f"{dtype}_{participant_count}x{run_count}x{volume_count}/study.toml"
    if study_path.exists():
        return study_path

    rng = np.random.default_rng(1)
    for number in range(1, participant_count + 1):
        for run_number in range(1, run_count + 1):
            write_run(study_path.parent, f"sub-{number:02}", run_number, noise_path, volume_count, rng)
    study_path.write_text(format_study_file())
    return study_path


def load_inputs(root):
    """Return the paths of the runs, the design matrices that mbfmri wrote, and the path of the mask."""
    bolds = sorted(root.glob("derivatives/fmriprep/sub-01/func/*_bold.nii.gz"))
    design_paths = sorted(root.glob("derivatives/mbfmri/sub-01/func/*_design.tsv"))
    designs = [pd.read_csv(path, sep="\t") for path in design_paths]
    return bolds, designs, root.parent / "mask.nii.gz"


def run_nilearn(root):
    """Fit nilearn's defaults to mbfmri's design matrices, and write the same four maps of each contrast."""
    bolds, designs, mask = load_inputs(root)
    # Given an unfitted masker, nilearn reads every run again for a mask that it discards.
    masker = NiftiMasker(mask, smoothing_fwhm=SMOOTHING_FWHM).fit()
    model = FirstLevelModel(mask_img=masker).fit(bolds, design_matrices=designs)
    for name, expression in CONTRASTS.items():
        maps = model.compute_contrast([expression] * len(bolds), output_type="all")
        for statistic in ("effect_size", "effect_variance", "stat", "z_score"):
            maps[statistic].to_filename(root / f"nilearn_{name}_{statistic}.nii.gz")


def shift_modulators(design, shift):
    return design.assign(**{name: np.roll(design[name], shift) for name in design.filter(like="_x_")})


def run_several_designs(root, design_count):
    """Fit the model and `design_count` - 1 variants of its modulators, through the Python API."""
    bolds, designs, mask = load_inputs(root)
    variants = {}
    for shift in range(design_count):
        variants[f"design{shift}"] = [shift_modulators(design, shift) for design in designs]
    for variant_name, fit in mbfmri.fit_designs(bolds, variants, mask, smoothing_fwhm=SMOOTHING_FWHM).items():
        for name, expression in CONTRASTS.items():
            fit.contrast(expression)["z"].to_filename(root / f"{variant_name}_{name}.nii")


def time_decompression(path):
    start_time = time.perf_counter()
    with igzip.open(path) as file:
        while file.read(1 << 21):
            pass
    return time.perf_counter() - start_time


def correlate_with_nilearn(study_path):
    """Correlate the effects, with runs averaged as in nilearn, so that only the noise models differ."""
    root = study_path.parent
    averaged_path = study_path.with_name("averaged.toml")
    averaged_text = study_path.read_text().replace("[first_level]", '[first_level]\ncombine_runs = "mean"')
    averaged_path.write_text(averaged_text)
    measure_command([*MBFMRI, "first-level", averaged_path, "--quiet"])
    effect = nib.load(next(root.glob("derivatives/mbfmri/sub-01/*contrast-td_stat-effect*"))).get_fdata()
    nilearn_effect = nib.load(root / "nilearn_td_effect_size.nii.gz").get_fdata()
    has_data = np.isfinite(effect)
    correlation = np.corrcoef(effect[has_data], nilearn_effect[has_data])[0, 1]
    if correlation < 0.95:
        raise SystemExit(f"The effects correlate with nilearn's at r = {correlation:.3f}; expected 0.95.")
    return correlation


def measure_first_level(study_path, cores=1):
    """Measure the whole command on an empty output directory, so with its checks and designs."""
    shutil.rmtree(study_path.parent / "derivatives/mbfmri", ignore_errors=True)
    return measure_command([*MBFMRI, "first-level", study_path, "--quiet"], cores)


def measure_with_cache(study_path, hrf):
    """Measure the whole command with a series cache, after a change of the design's `hrf`."""
    text = study_path.read_text().replace("[data]", '[data]\nseries_cache = "derivatives/series"')
    cached_path = study_path.with_name("cached.toml")
    cached_path.write_text(f'{text}\n[design]\nhrf = "{hrf}"')
    previous_maps = read_maps(study_path)
    cost = measure_command([*MBFMRI, "first-level", cached_path, "--quiet"])
    if read_maps(study_path) == previous_maps:
        raise SystemExit(f"hrf = {hrf} changed no map; expected the command to fit a new design.")
    return cost


def read_maps(study_path):
    paths = sorted(study_path.parent.glob("derivatives/mbfmri/sub-01/*.nii.gz"))
    return [path.read_bytes() for path in paths]


def measure_further_design(root):
    """Return the time of one further design, as a fraction of the time of a fit with one design."""
    command = [sys.executable, __file__, root, "--designs"]
    one_design_seconds = measure_command([*command, 1]).seconds
    five_design_seconds = measure_command([*command, 5]).seconds
    return (five_design_seconds - one_design_seconds) / 4 / one_design_seconds


def compare_with_nilearn(study_path):
    """Return a column of the table. The machine's speed drifts, so the measurements alternate."""
    root = study_path.parent
    shutil.rmtree(root / "derivatives/series", ignore_errors=True)
    measure_first_level(study_path)  # compiles the kernels
    expected_maps = read_maps(study_path)
    filling_cost = measure_with_cache(study_path, hrf="glover")
    shutil.rmtree(root / "derivatives/mbfmri")  # otherwise the first result would be restored from stale/
    measure_with_cache(study_path, hrf="spm")
    if read_maps(study_path) != expected_maps:
        raise SystemExit("The maps from the series cache differ from those of the images.")

    bolds, _, _ = load_inputs(root)
    first_costs = []
    cached_costs = []
    inflation_seconds = []
    for repeat in range(REPEAT_COUNT):
        first_costs.append(measure_first_level(study_path))
        if repeat == REPEAT_COUNT // 2:
            nilearn_cost = measure_command([sys.executable, __file__, root, "--nilearn"])
        inflation_seconds.append(sum(map(time_decompression, bolds)))
        cached_costs.append(measure_with_cache(study_path, hrf="glover"))
    first_cost = median_low(first_costs)
    cached_cost = median_low(cached_costs)
    return {
        "nilearn": nilearn_cost,
        "first pass": first_cost,
        "first pass, times faster": f"{nilearn_cost.seconds / first_cost.seconds:.1f}",
        "new design, series cached": cached_cost,
        "series cached, times faster": f"{nilearn_cost.seconds / cached_cost.seconds:.1f}",
        "first pass that fills the cache": filling_cost,
        "inflating alone": f"{median(inflation_seconds):.1f} s",
        "first pass over inflating": f"{first_cost.seconds / median(inflation_seconds):.2f}",
        "a further design in `fit_designs`": f"{measure_further_design(root):.0%}",
        "r of effects": f"{correlate_with_nilearn(study_path):.3f}",
    }


def print_comparison(directory):
    columns = {dtype: compare_with_nilearn(make_study(directory, dtype)) for dtype in ("float32", "int16")}
    rows = [[name, *(column[name] for column in columns.values())] for name in columns["float32"]]
    print_table(["six runs", *columns], rows)


def print_scaling(directory):
    rows = []
    for run_count, volume_count in ((1, 170), (1, 1700), (24, 170)):
        cost = measure_first_level(make_study(directory, "int16", run_count, volume_count))
        rows.append([f"{run_count} x {volume_count:,}", cost])
    print_table(["int16, runs x volumes", "one core"], rows)


def print_core_scaling(directory):
    rows = []
    for participant_count in (1, 12):
        study_path = make_study(directory, "int16", participant_count=participant_count)
        earlier_cost = measure_first_level(study_path, cores=2)
        one_core_cost = measure_first_level(study_path, cores=1)
        later_cost = measure_first_level(study_path, cores=2)
        two_core_cost = Cost(*np.mean([earlier_cost, later_cost], axis=0))  # which cancels a steady drift
        speedup = one_core_cost.seconds / two_core_cost.seconds
        rows.append([participant_count, one_core_cost, two_core_cost, f"{speedup:.2f}"])
    print_table(["participants with six int16 runs", "one core", "two cores", "times faster"], rows)


def main():
    tables = {"nilearn": print_comparison, "scaling": print_scaling, "cores": print_core_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*", choices=tables)
    # These two select one of the subprocesses that are measured. `directory` is then a study's.
    parser.add_argument("--nilearn", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--designs", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    if arguments.nilearn:
        run_nilearn(directory)
    elif arguments.designs:
        run_several_designs(directory, arguments.designs)
    else:
        directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.tables or tables:
            tables[name](directory)
            print()


if __name__ == "__main__":
    main()

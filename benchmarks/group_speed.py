"""The cost of a permutation beside nilearn's and the tfce package's, and of whole group commands.

    python benchmarks/group_speed.py [permutation] [study] [memory]

Maps are simulated: smooth noise in 235,366 voxels of 2 mm. A permutation's cost is the CPU time that
further permutations add to a whole analysis of 30 against 19 participants, on one core.
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from measure import MBFMRI, measure_command, print_table
from scipy import ndimage
lazy import tfce
lazy from nilearn.maskers import NiftiMasker
lazy from nilearn.mass_univariate import permuted_ols

from mbfmri import fit_group
from mbfmri.parallel import workers
from mbfmri.spaces.nifti import write_image

SHAPE = (97, 115, 97)
AFFINE = np.diag([2.0, 2, 2, 1])
# The mask is an ellipsoid with as many voxels as the MNI brain.
SQUARED_RADII = (((np.indices(SHAPE).T - [48.1, 57.2, 48.3]) / [35, 45, 36]) ** 2).sum(axis=-1).T
MAX_SQUARED_RADIUS = np.sort(SQUARED_RADII.ravel())[235_365]
MASK = SQUARED_RADII <= MAX_SQUARED_RADIUS
SAMPLE_SIZE = 49
REPEAT_COUNT = 2  # the fastest counts, since drift in the fixed cost would otherwise dominate a difference
CONTRASTS = '{ a = "group[a]", b = "group[b]", difference = "group[a] - group[b]" }'


def make_noise_volume(seed):
    volume = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(SHAPE, np.float32), 1.7)
    return volume / volume.std()


def make_participants(count):
    groups = np.where(np.arange(count) < count * 30 / SAMPLE_SIZE, "a", "b")
    return pd.DataFrame({"participant_id": [f"sub-{index}" for index in range(count)], "group": groups})


def measure_marginal_cost(run_permutations, small_count, large_count):
    """Return the CPU time of each further permutation, in milliseconds."""
    run_permutations(2)  # compiles the kernels
    durations = {small_count: [], large_count: []}
    for count in [small_count, large_count] * REPEAT_COUNT:
        start_time = time.process_time()
        run_permutations(count)
        durations[count].append(time.process_time() - start_time)
    return 1000 * (min(durations[large_count]) - min(durations[small_count])) / (large_count - small_count)


def benchmark_permutations():
    volumes = np.array([make_noise_volume(seed) * MASK for seed in range(SAMPLE_SIZE)])
    participants = make_participants(SAMPLE_SIZE)
    images = [nib.Nifti1Image(volume, AFFINE) for volume in volumes]
    maps = dict(zip(participants["participant_id"], images))
    mask = nib.Nifti1Image(MASK.astype(np.uint8), AFFINE)
    masker = NiftiMasker(mask).fit()
    is_first_group = (participants[["group"]] == "a").to_numpy(float)
    model = {"formula": "0 + group", "contrasts": {"difference": "group[a] - group[b]"}, "mask": mask}

    def run_mbfmri(statistic, count):
        fit_group(maps, participants, statistic=statistic, permutations=count, **model)

    def run_nilearn(count, **options):
        permuted_ols(is_first_group, volumes[:, MASK].astype(float), n_perm=count, verbose=0, **options)

    def run_tfce_package(count):  # the enhancement alone, without the statistic
        tfce.tfce(np.moveaxis(volumes[:count], 0, -1), connectivity=18)

    cases = [
        ("peak", 5121, "nilearn", run_nilearn, 200),
        ("cluster_mass", 5121, "nilearn", partial(run_nilearn, threshold=0.001, masker=masker), 50),
        ("tfce", 257, "tfce", run_tfce_package, 24),
    ]
    rows = []
    with workers(1), warnings.catch_warnings(action="ignore"):
        for statistic, count, peer_name, run_peer, peer_count in cases:
            cost = measure_marginal_cost(partial(run_mbfmri, statistic), 2, count)
            peer_cost = measure_marginal_cost(run_peer, 4, peer_count)
            rows.append(
                [statistic, f"{cost:.2f} ms", f"{peer_name}: {peer_cost:.1f} ms", f"{peer_cost / cost:.1f}"]
            )
    print_table(["one permutation", "mbfmri", "peer", "times faster"], rows)


def write_maps(directory, participant_count):
    """Write noise maps, each with its own irregular edge of missing voxels."""
    noise_volumes = [make_noise_volume(seed) for seed in range(min(participant_count, SAMPLE_SIZE))]
    for index in range(participant_count):
        repetition, noise_index = divmod(index, SAMPLE_SIZE)
        volume = np.roll(noise_volumes[noise_index], 9 * repetition, axis=0)
        is_covered = MASK & (0.04 * volume[::-1, ::-1] + SQUARED_RADII <= MAX_SQUARED_RADIUS)
        image = nib.Nifti1Image(np.where(is_covered, volume, np.nan), AFFINE)
        write_image(image, directory / f"sub-{index}.nii.gz")


def benchmark_command(participant_count, analysis_count, permutation_count):
    """Measure the command ``group`` on two cores."""
    lines = ["[data]", 'participants = "participants.tsv"']
    for index in range(analysis_count):
        lines += [
            "[[group]]",
            f'name = "g{index}"',
            'maps = "{participant_id}.nii.gz"',
            'formula = "0 + group"',
            f"contrasts = {CONTRASTS}",
            f"permutations = {permutation_count}",
        ]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_maps(directory, participant_count)
        make_participants(participant_count).to_csv(directory / "participants.tsv", sep="\t", index=False)
        (directory / "study.toml").write_text("\n".join(lines))
        cost = measure_command([*MBFMRI, "group", directory / "study.toml", "--quiet"], cores=2)
    workload = f"{3 * analysis_count} contrasts of {permutation_count:,} permutations"
    print(f"{participant_count} participants, {workload}: {cost}")


if __name__ == "__main__":
    benchmarks = {
        "permutation": benchmark_permutations,
        "study": partial(benchmark_command, SAMPLE_SIZE, 4, 10_000),
        "memory": partial(benchmark_command, 500, 1, 500),
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()

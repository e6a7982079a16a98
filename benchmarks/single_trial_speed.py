"""Time single-trial betas beside a loop over nilearn's first level, on one core.

python benchmarks/single_trial_speed.py
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from measure import print_table
from nilearn.glm.first_level import FirstLevelModel
from nilearn.maskers import NiftiMasker
from threadpoolctl import threadpool_limits

import mbfmri
from mbfmri.simulate.geometry import make_brain_space


def compare_single_trial_betas(bold_path=None):
    """Time 40 least-squares-separate models of a whole-brain 4 mm run, beside a loop in nilearn.

    The run is read from a new file at `bold_path`, or else from memory. Returns the cells of a table row.
    """
    tr = 2
    volume_count = 170
    trial_count = 40
    rng = np.random.default_rng(0)
    brain = make_brain_space(4, whole_brain=True)
    mask = brain.to_image(np.ones(brain.n_features, bool))
    volumes = rng.normal(100, 1, (*brain.mask.shape, volume_count)).astype(np.float32)
    bold = nib.Nifti1Image(volumes, brain.affine)
    if bold_path is not None:
        bold.to_filename(bold_path)
        bold = bold_path
    onsets = rng.uniform(6, 10, trial_count).cumsum()
    events = pd.DataFrame({"onset": onsets, "duration": 0.0, "trial_type": "cue"})

    estimate_betas = partial(mbfmri.single_trial_betas, bold, events, tr, mask=mask, noise="ols")
    estimate_betas()  # compiles
    start_time = time.perf_counter()
    betas = estimate_betas()
    mbfmri_seconds = time.perf_counter() - start_time

    nilearn_seconds = 0.0
    max_difference = 0.0
    for trial in range(trial_count):
        trial_types = np.where(events.index == trial, "target", "other")
        designs = mbfmri.design_matrices([events.assign(trial_type=trial_types)], tr, volume_count)
        start_time = time.perf_counter()
        model = FirstLevelModel(mask_img=NiftiMasker(mask).fit(), noise_model="ols")
        model.fit(bold, design_matrices=designs)
        expected = model.compute_contrast("target", output_type="effect_size")
        nilearn_seconds += time.perf_counter() - start_time
        differences = np.abs(betas.image.dataobj[..., trial] - expected.get_fdata())
        max_difference = max(max_difference, np.nanmax(differences))

    speedup = nilearn_seconds / mbfmri_seconds
    return [f"{mbfmri_seconds:.2f} s", f"{nilearn_seconds:.1f} s", f"{speedup:.0f}", f"{max_difference:.0e}"]


def generate_rows():
    with tempfile.TemporaryDirectory() as directory:
        yield ["from a file", *compare_single_trial_betas(Path(directory, "run.nii.gz"))]
    yield ["from memory", *compare_single_trial_betas()]


if __name__ == "__main__":
    with threadpool_limits(1):
        print_table(["40 trials", "mbfmri", "nilearn", "times faster", "largest difference"], generate_rows())

"""Sampling a map for a figure."""

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from mbfmri.plots.brain import BrainMap
from mbfmri.spaces.volume import VolumeSpace


@pytest.mark.parametrize("value_count", [0, 1, 5, 400])
@pytest.mark.parametrize("seed", range(3))
def test_sampling_within_the_box_of_values_equals_sampling_everywhere(seed, value_count):
    rng = np.random.default_rng(seed)
    oblique_axes = Rotation.random(rng=rng).as_matrix() * rng.uniform(1, 6, 3)
    space = VolumeSpace.from_mask(rng.random((9, 10, 11)) < 0.8, nib.affines.from_matvec(oblique_axes))
    values = np.full(space.n_features, np.nan, np.float32)
    values[rng.choice(space.n_features, value_count, replace=False)] = rng.normal(size=value_count)
    brain_map = BrainMap(values, space)
    coordinates = space.coordinates + rng.normal(0, 2, (20, space.n_features, 3))

    samples = brain_map.sample_values(coordinates)

    np.testing.assert_array_equal(samples, brain_map.sample(coordinates))
    assert np.isfinite(samples).any() == (value_count > 0)

"""The MNI template and its brain mask, which are read from nilearn's files without its loaders."""

import numpy as np
from nilearn import datasets

from mbfmri.spaces.atlas import load_mni_template, make_mni_brain_space


def test_template_equals_nilearns():
    expected = datasets.load_mni152_template()

    values, space = load_mni_template()

    assert np.array_equal(space.to_volume(values), expected.get_fdata(dtype=np.float32))
    assert np.array_equal(space.affine, expected.affine)


def test_brain_mask_equals_nilearns():
    expected = datasets.load_mni152_brain_mask()
    origin = expected.affine[:3, 3]

    space = make_mni_brain_space(np.array([origin, origin + expected.shape - 1]), voxel_size=3)

    assert np.array_equal(space.mask, expected.get_fdata()[::3, ::3, ::3] > 0)

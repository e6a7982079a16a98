"""Cluster labels against SciPy, and TFCE against the tfce package."""

from itertools import pairwise

import numpy as np
import pytest
import tfce
from scipy import ndimage
from stats_cases import make_adjacency

from mbfmri.stats.clusters import label_clusters
from mbfmri.stats.tfce import compute_max_tfce, compute_tfce

CONNECTIVITIES = [6, 18, 26]


def make_volume_and_mask(seed):
    rng = np.random.default_rng(seed)
    volume = ndimage.gaussian_filter(rng.normal(size=(24, 20, 18)), 0.8) * 8
    return volume, rng.random(volume.shape) > 0.1


@pytest.mark.parametrize("connectivity", CONNECTIVITIES)
def test_labels_and_local_maxima_match_ndimage(connectivity):
    volume, mask = make_volume_and_mask(connectivity)

    labels, is_local_maximum = label_clusters(volume[mask], 1.5, make_adjacency(mask, connectivity))

    structure = ndimage.generate_binary_structure(3, CONNECTIVITIES.index(connectivity) + 1)
    is_above = mask & (volume > 1.5)
    highest = ndimage.maximum_filter(volume * is_above, footprint=structure, mode="constant")
    np.testing.assert_array_equal(labels, ndimage.label(is_above, structure)[0][mask])
    np.testing.assert_array_equal(is_local_maximum, (is_above & (volume == highest))[mask])


@pytest.mark.parametrize(
    ("values", "expected"), [([3, np.nan, 3, 4], [1, 0, 2, 2]), ([0, 1, np.nan, 2], [0, 0, 0, 0])]
)
def test_missing_and_subthreshold_features_are_in_no_cluster(values, expected):
    labels, _ = label_clusters(np.array(values), 2, make_adjacency(np.ones((4, 1, 1), bool), 6))

    assert labels.tolist() == expected


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("connectivity", CONNECTIVITIES)
def test_tfce_matches_the_tfce_package(connectivity, has_ties):
    volume, mask = make_volume_and_mask(connectivity)
    if has_ties:
        volume = volume.round(1)

    actual = compute_tfce(volume[mask], make_adjacency(mask, connectivity))

    expected = tfce.tfce(volume * mask, connectivity=connectivity)[mask]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-9)


def integrate_tfce_by_thresholds(volume, connectivity):
    """Compute the TFCE of the positive values by labelling the clusters at each distinct value."""
    structure = ndimage.generate_binary_structure(3, CONNECTIVITIES.index(connectivity) + 1)
    result = np.zeros(volume.shape)
    for lower, upper in pairwise(np.unique(np.r_[0, volume[volume > 0]])):
        labels, _ = ndimage.label(volume >= upper, structure)
        extents = np.bincount(labels.ravel())[labels] * (labels > 0)
        result += np.sqrt(extents) * (upper**3 - lower**3) / 3
    return result


@pytest.mark.parametrize("seed", range(30))
def test_tfce_and_its_maxima_match_labelling_at_each_threshold(seed):
    rng = np.random.default_rng(seed)
    connectivity = CONNECTIVITIES[seed % 3]
    noise = ndimage.gaussian_filter(rng.normal(size=rng.integers(1, 18, 3)), rng.uniform(0, 2))
    mask = rng.random(noise.shape) < rng.choice([0.5, 0.9, 1])
    mask.flat[0] = True
    level_count = rng.choice([2, 8, 64])  # of each sign, so that neighbours tie
    volume = mask * np.round(level_count * noise / np.abs(noise).max()) / level_count
    z = volume[mask]
    adjacency = make_adjacency(mask, connectivity)

    values = compute_tfce(z, adjacency)
    features = np.flatnonzero(z).astype(np.int32)
    maxima = compute_max_tfce(features, z[features], (1, -1), adjacency)

    positive, negative = (integrate_tfce_by_thresholds(sign * volume, connectivity) for sign in (1, -1))
    np.testing.assert_allclose(values, (positive - negative)[mask], rtol=1e-12)
    np.testing.assert_allclose(maxima, [positive.max(), negative.max()], rtol=1e-12)

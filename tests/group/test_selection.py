"""The selection of a contrast's peak as the centre of a region."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from group_cases import SHAPE, make_maps, simulate_volumes
from scipy import stats

from mbfmri.group.data import build_sample, read_group_data
from mbfmri.group.design import build_group_design
from mbfmri.group.selection import select_region_peaks
from mbfmri.group.settings import GroupSettings
from mbfmri.group.stat_map import orient_to_tail
from mbfmri.map_table import build_map_table, select_maps
from mbfmri.stats.linear import estimate_contrast


def select_mean_peaks(maps, leave_one_out, skew_correction=True):
    settings = GroupSettings(name="a", skew_correction=skew_correction)
    design = build_group_design(select_maps(build_map_table(maps), None, settings), settings)
    data = read_group_data(design.maps, settings)
    return select_region_peaks(design, data, settings, "mean", None, leave_one_out)


def find_largest_t(volumes):
    """Return the location of the largest one-sample |t|, in mm."""
    t = stats.ttest_1samp(volumes, 0).statistic
    return 3 * np.array(np.unravel_index(np.abs(t).argmax(), SHAPE))


def test_leave_one_out_peak_is_that_of_the_other_participants():
    volumes = simulate_volumes(effect=0)

    peaks = select_mean_peaks(make_maps(volumes), leave_one_out=True)

    expected = [find_largest_t(np.delete(volumes, index, axis=0)) for index in range(20)]
    np.testing.assert_array_equal(peaks.leave_one_out, expected)
    np.testing.assert_array_equal(peaks.common, find_largest_t(volumes))


@pytest.mark.parametrize(("skew_correction", "expected_peak"), [(True, (5, 5, 5)), (False, (1, 1, 1))])
def test_peak_is_that_of_the_corrected_z(skew_correction, expected_peak):
    volumes = np.random.default_rng(0).exponential(size=(20, 6, 6, 6)) - 1
    errors = np.linspace(-1, 1, 20)
    volumes[:, 1, 1, 1] = errors - 2.2  # on the side of t's long tail
    volumes[:, 5, 5, 5] = errors + 2

    peaks = select_mean_peaks(make_maps(volumes, np.eye(4)), False, skew_correction)

    assert tuple(peaks.common) == expected_peak


def test_skewed_leave_one_out_peak_is_corrected_and_ignores_the_participant():
    volumes = np.random.default_rng(0).exponential(size=(20, 6, 6, 6)) - 1
    errors = np.resize([-1.0, 1.0], 20)
    volumes[:, 1, 1, 1] = errors - 3.3  # on the side of t's long tail
    volumes[:, 5, 5, 5] = errors + 3
    volumes[0] *= -30  # must not affect this participant's peak

    peaks = select_mean_peaks(make_maps(volumes, np.eye(4)), leave_one_out=True)
    uncorrected_peaks = select_mean_peaks(make_maps(volumes, np.eye(4)), True, skew_correction=False)

    assert tuple(peaks.leave_one_out.iloc[0]) == (5, 5, 5)
    assert tuple(uncorrected_peaks.leave_one_out.iloc[0]) == (1, 1, 1)


@pytest.mark.parametrize("seed", range(12))
def test_leave_one_out_peaks_are_those_of_a_refit_in_every_voxel(seed):
    rng = np.random.default_rng(seed)
    volumes = rng.standard_t(4, size=(16, 9, 9, 9)) + rng.choice([0, 0.5])
    volumes[rng.random(volumes.shape) < rng.choice([0, 0.15])] = np.nan
    maps = make_maps(volumes)
    participants = pd.DataFrame(
        {"participant_id": list(maps), "group": np.resize(["a", "b"], 16), "age": rng.lognormal(size=16)}
    )
    settings = GroupSettings(
        name="a",
        formula=["0 + group", "0 + group + age"][seed % 2],
        contrasts={"c": ["group[a]", "group[a] - group[b]", ["group[a]", "group[b]"]][seed % 3]},
        tail=str(rng.choice(["both", "positive", "negative"])),
        variance=str(rng.choice(["unequal", "equal", "spm"])),
        skew_correction=False,
    )
    design = build_group_design(select_maps(build_map_table(maps), participants, settings), settings)
    data = read_group_data(design.maps, settings)

    peaks = select_region_peaks(design, data, settings, "c", None, leave_one_out=True)

    contrast = design.contrasts["c"]
    sample = build_sample(contrast, data, settings)
    for row in range(16):
        values = sample.values.copy()
        values[row] = np.nan
        z = estimate_contrast(contrast.hypothesis, replace(sample, values=values)).z
        z[np.isnan(sample.values[row, sample.features])] = np.nan
        peak_feature = sample.features[np.nanargmax(orient_to_tail(z, contrast.get_tail(settings.tail)))]
        np.testing.assert_array_equal(peaks.leave_one_out.iloc[row], data.space.coordinates[peak_feature])

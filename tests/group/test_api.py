"""`fit_group` on real and simulated maps."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from group_cases import (
    ACTIVE_VOXEL,
    AFFINE,
    PARTICIPANTS,
    SHAPE,
    TWO_GROUP_MODEL,
    make_maps,
    simulate_volumes,
)
from scipy import stats

from mbfmri import fit_group
from mbfmri.errors import InputError


# In one voxel the bisquare iteration does not converge, so that rounding decides where it stops: relative
# errors of 1e-15 in the data move its t by up to 0.1.
@pytest.mark.parametrize(("method", "unconverged_count"), [("ols", 0), ("rob", 1)])
def test_t_maps_equal_those_of_the_wager_lab(shared, method, unconverged_count):
    directory = shared / "data/fmri/wager2008_reappraisal"
    maps = {path.name[:6]: path for path in (directory / "contrasts").iterdir()}
    participants = pd.read_csv(directory / "participants.tsv", sep="\t")
    settings = {"formula": "reappraisal_success", "inference": "fdr", "robust": method == "rob"}

    result = fit_group(maps, participants, mask=directory / "reference/mask.nii.gz", **settings)

    coverage = result.coverage.get_fdata()
    assert (coverage >= 29).sum() == 31_081
    for number, name in enumerate(["mean", "reappraisal_success"], start=1):
        t = result[name].stat.get_fdata()
        expected_t = nib.load(directory / f"reference/{method}_tmap_000{number}.nii.gz").get_fdata()
        differences = np.abs(t - expected_t)[coverage == 30]
        assert (differences > 1e-4).sum() <= unconverged_count
        assert differences.max() < 0.2
        assert np.isfinite(t[coverage >= 29]).all()


@pytest.mark.parametrize("statistic", ["cluster_mass", "cluster_size", "peak", "tfce"])
def test_negating_the_data_negates_z_and_keeps_p(statistic):
    regions = {"active": {"spheres": [[12, 12, 12]], "radius": 6}}
    settings = {"regions": regions, "statistic": statistic, "permutations": 200}

    original = fit_group(make_maps(simulate_volumes()), **settings)["mean"]
    negated = fit_group(make_maps(-simulate_volumes()), **settings)["mean"]

    np.testing.assert_array_equal(original.z.get_fdata(), -negated.z.get_fdata())
    for search in ("brain", "active"):
        expected_p = original.corrected_p(search).get_fdata()
        np.testing.assert_array_equal(negated.corrected_p(search).get_fdata(), expected_p)
        significant_z = negated.significant(search).get_fdata()
        assert significant_z[ACTIVE_VOXEL] < -3
        assert significant_z[9, 9, 0] == 0


@pytest.fixture(scope="module")
def effect_in_group_a():
    """Return the volumes, and their two-group analysis."""
    volumes = simulate_volumes(effect=[2] * 12 + [0] * 8)
    return volumes, fit_group(make_maps(volumes), PARTICIPANTS, **TWO_GROUP_MODEL)


def test_mean_of_one_group_equals_its_one_sample_test(effect_in_group_a):
    volumes, result = effect_in_group_a

    one_sample = fit_group(make_maps(volumes[:12]))["mean"]

    expected_t = stats.ttest_1samp(volumes[:12].astype(float), 0).statistic
    np.testing.assert_allclose(result["a"].stat.get_fdata(), expected_t, atol=1e-5)
    pd.testing.assert_frame_equal(result["a"].peaks, one_sample.peaks)
    assert one_sample.peaks["significant"][0]


def test_small_group_gets_all_of_its_sign_flips(effect_in_group_a):
    _, result = effect_in_group_a

    assert result["b"].info["permutations"] == 2**8
    assert result["b"].info["exhaustive"] is True


def test_group_result_lists_its_contrasts(effect_in_group_a):
    _, result = effect_in_group_a

    assert "difference: n = 20" in repr(result)
    assert set(result.peaks["contrast"]) >= {"a", "difference"}


def test_exhaustive_sign_flips_reach_the_minimum_p_value():
    result = fit_group(make_maps(simulate_volumes(participant_count=6, effect=8)))["mean"]

    expected_p = 2 / 2**6  # two-sided, over all sign flips
    assert result.peaks["cluster_p_fwe"].min() == expected_p


def test_fit_group_warns_if_the_minimum_p_value_exceeds_alpha():
    result = fit_group(make_maps(simulate_volumes(participant_count=5, effect=8)), alpha=0.05)["mean"]

    assert "0.0625" in result.info["notes"][0]  # 2 / 2**5


@pytest.fixture
def volumes_with_zeros():
    volumes = simulate_volumes(effect=0) + 5
    volumes[:8, :2] = 0  # 12 of 20 remain
    volumes[:11, -1] = 0  # 9 remain, which is below min_coverage
    volumes[0, 5, 5, 5] = 0  # not connected to the border
    return volumes


def test_zero_background_is_missing(volumes_with_zeros):
    result = fit_group(make_maps(volumes_with_zeros), inference="fdr")

    coverage = result.coverage.get_fdata()
    assert [coverage[0, 0, 0], coverage[9, 5, 5], coverage[5, 5, 5]] == [12, 9, 20]
    expected_effect = volumes_with_zeros[8:, :2].mean(axis=0)
    np.testing.assert_allclose(result["mean"].effect.get_fdata()[:2], expected_effect, rtol=1e-6)
    assert np.isnan(result["mean"].z.get_fdata()[-1]).all()


def test_zeros_inside_a_mask_are_data(volumes_with_zeros):
    mask = nib.Nifti1Image(np.ones(SHAPE), AFFINE)

    result = fit_group(make_maps(volumes_with_zeros), mask=mask, inference="fdr")

    np.testing.assert_allclose(result["mean"].effect.get_fdata(), volumes_with_zeros.mean(axis=0), rtol=1e-6)


def test_min_coverage_selects_the_tested_voxels(volumes_with_zeros):
    result = fit_group(make_maps(volumes_with_zeros), min_coverage=0.45, inference="fdr")

    expected_effect = volumes_with_zeros[11:, -1].mean(axis=0)  # 9 of 20 participants
    np.testing.assert_allclose(result["mean"].effect.get_fdata()[-1], expected_effect, rtol=1e-6)


@pytest.mark.parametrize("method", ["mixed_effects", "robust"])
def test_noisy_participant_is_downweighted(method):
    volumes = simulate_volumes()
    volumes[0] = simulate_volumes(participant_count=1, effect=0, seed=9)[0] - 10
    variances = np.full((20, *SHAPE), 0.5, np.float32)
    variances[0] = 150
    settings = {"robust": True} if method == "robust" else {"variances": make_maps(variances)}
    expected_effect = volumes[1:, *ACTIVE_VOXEL].mean()
    assert abs(volumes[:, *ACTIVE_VOXEL].mean() - expected_effect) > 0.5

    result = fit_group(make_maps(volumes), permutations=40, **settings)["mean"]

    assert result.effect.get_fdata()[ACTIVE_VOXEL] == pytest.approx(expected_effect, abs=0.15)
    assert result.significant().get_fdata()[ACTIVE_VOXEL] > 3


def test_mixed_effects_need_a_variance_for_each_map():
    variances = make_maps(np.ones((19, *SHAPE)))

    with pytest.raises(InputError, match="variances"):
        fit_group(make_maps(simulate_volumes()), variances=variances)


@pytest.mark.parametrize("inference", ["random_field", "cluster_simulation", "fdr"])
def test_parametric_inference_finds_a_mean_and_no_difference(inference):
    maps = make_maps(simulate_volumes(effect=-5))

    result = fit_group(maps, PARTICIPANTS, inference=inference, simulations=100, **TWO_GROUP_MODEL)

    assert result["a"].significant().get_fdata()[ACTIVE_VOXEL] < -3
    assert not result["difference"].significant().get_fdata().any()


def test_fdr_q_values_equal_those_of_scipy():
    result = fit_group(make_maps(simulate_volumes(effect=-5)), inference="fdr")["mean"]

    uncorrected_p = 2 * stats.norm.sf(np.abs(result.stat_map.z))
    np.testing.assert_allclose(result.p_values["brain"], stats.false_discovery_control(uncorrected_p))

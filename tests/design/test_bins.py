"""Quantile bins of a modulator."""

import numpy as np
import pandas as pd
import pytest
from studies import make_trials

from mbfmri import InputError, design_matrices
from mbfmri.design.conversions import compute_conversions

BINNED_VALUE = {"name": "value", "bins": 3}
BIN_NAMES = ["cue_x_value_bin1", "cue_x_value_bin2", "cue_x_value_bin3"]


def make_design(events, modulators, **settings):
    return design_matrices([events], 2.0, 100, [{"name": "cue", "modulators": modulators}], **settings)[0]


@pytest.mark.parametrize("trial_count", [28, 29, 30])
@pytest.mark.parametrize("hrf", ["spm + derivative", "fir"])
def test_bins_equal_conditions_that_pandas_cut(trial_count, hrf):
    events = make_trials(trial_count=trial_count)
    conditions = events.assign(trial_type=pd.qcut(events["value"], 3, labels=BIN_NAMES).astype(str))

    design = make_design(events, [BINNED_VALUE], hrf=hrf)

    (expected,) = design_matrices([conditions], 2.0, 100, hrf=hrf)
    pd.testing.assert_frame_equal(pd.DataFrame(design), pd.DataFrame(expected), atol=1e-12)


def test_bins_recover_a_nonlinear_response_beside_a_modulator():
    events = make_trials()
    amplitudes = np.array([4.0, 1.0, 5.0])[pd.qcut(events["value"], 3, labels=False)]
    events["amplitude"] = amplitudes + 2 * (events["reward"] - events["reward"].mean())
    uncentered = {"name": "cue", "modulators": ["amplitude"], "orthogonalize": False, "center": False}
    bold = design_matrices([events], 2.0, 100, [uncentered])[0]["cue_x_amplitude"]

    design = make_design(events, ["reward", BINNED_VALUE])

    betas = pd.Series(np.linalg.lstsq(design, bold)[0], design.columns)
    assert betas["cue_x_reward"] == pytest.approx(2)
    np.testing.assert_allclose(np.diff(betas[BIN_NAMES]), [-3, 4])
    assert compute_conversions(design.run_design)["cue_x_reward"].unique_weights == {"cue_x_reward": 1}


def test_trials_with_a_constant_modulator_are_modelled_outside_the_bins():
    events = make_trials().assign(value=0.5)

    design = make_design(events, [BINNED_VALUE])

    assert [name for name in BIN_NAMES if name in design] == []
    np.testing.assert_allclose(design["cue"], make_design(events, [])["cue"])


def test_tied_values_share_a_bin():
    events = make_trials().assign(value=[0] * 21 + list(range(1, 10)))

    design = make_design(events, [BINNED_VALUE])

    assert [name for name in BIN_NAMES if name in design] == [BIN_NAMES[0], BIN_NAMES[2]]
    assert "cue_x_value_bin2 has no trial" in design.warnings[0]


@pytest.mark.parametrize(
    ("modulators", "expected"),
    [
        ([BINNED_VALUE, {"name": "reward", "bins": 2}], "at most one such modulator"),
        ([BINNED_VALUE | {"degree": 2}], "has bins and degree"),
        ([{"name": "value", "bins": 1}], "bins"),
    ],
)
def test_invalid_bins_are_rejected(modulators, expected):
    with pytest.raises(InputError, match=expected):
        make_design(make_trials(), modulators)

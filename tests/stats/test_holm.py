"""Holm's correction, against statsmodels."""

import numpy as np
import pytest
from statsmodels.stats.multitest import multipletests

from mbfmri.stats.holm import adjust_holm


def test_equals_statsmodels_on_the_p_values_that_are_not_missing():
    rng = np.random.default_rng(0)
    p_values = (rng.uniform(size=40) ** 4).round(3)  # rounding makes ties
    p_values[[0, 7, 39]] = np.nan
    is_tested = ~np.isnan(p_values)

    adjusted = adjust_holm(p_values)

    assert adjusted[is_tested] == pytest.approx(multipletests(p_values[is_tested], method="holm")[1])
    assert np.isnan(adjusted[~is_tested]).all()


def test_leaves_a_single_p_value_unchanged():
    assert adjust_holm([0.03]).tolist() == [0.03]

"""The power stage, for a study that has no data yet."""

import numpy as np
import pytest
from scipy import stats
from studies import read_tsv, run_cli

from mbfmri.behavior.settings import ModelSettings
from mbfmri.simulate.power_agents import make_power_plan, simulate_agents
from mbfmri.simulate.settings import PowerSettings

# Without noise, only the SD between participants is left, so Cohen's d is 0.5.
STUDY_TEXT = """
[behavior]
model = "q_learning"
starts = 2
[power]
agents = 12
trials = [120]
participants = [10, 30]
noise_sd = 0.001
effect_size = 0.05
between_sd = 0.1
correlation = 0
"""


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("power") / "plan.toml"
    path.write_text(STUDY_TEXT)
    status, printed = run_cli("power", path)
    assert status == 0, printed
    return path.parent / "results/plan"


def test_power_of_the_effect_follows_the_noncentral_t_distribution(output_directory):
    power = read_tsv(output_directory / "power/power.tsv")

    df = power["participants"] - 1
    expected = stats.nct.sf(stats.t.isf(0.025, df), df, 0.5 * np.sqrt(power["participants"]))
    np.testing.assert_allclose(power["power_effect"], expected, rtol=0, atol=0.05)


def test_regression_has_no_power_without_a_correlation(output_directory):
    assert (read_tsv(output_directory / "power/power.tsv")["power_regression"] < 0.06).all()


def test_report_gives_the_sample_size(output_directory):
    assert "A power of 0.8" in (output_directory / "report.html").read_text()


def test_agents_in_the_invalid_region_are_drawn_again():
    model = ModelSettings.parse({"model": "hgf_binary", "options": {"variant": "hgf"}, "starts": 1})
    plan = make_power_plan(model, PowerSettings.parse({"parameters": {"omega2": "uniform(-4, 2)"}}))

    agents = simulate_agents(plan, agent_count=8, trial_count=160, seed=0)

    assert agents.true_trials["epsilon3"].notna().all()
    assert agents.true_parameters["omega2"].max() < 0  # the third level's precision is negative above that

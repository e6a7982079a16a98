"""The built-in models against the values of hBayesDM, the HGF Toolbox and Piray and Daw's filter."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from studies import ROOT

from mbfmri.behavior.api import trajectories
from mbfmri.behavior.binding import bind_model
from mbfmri.behavior.settings import ModelSettings
from mbfmri.tabular.io import read_table

TOLERANCE = 1e-6
HGF_OPTIONS = ["variant", "kappa", "mu2_0", "mu3_0", "var2_0", "var3_0"]
HGF_PARAMETERS = ["omega2", "omega3", "zeta"]


@dataclass(frozen=True)
class StanCase:
    """A model of hBayesDM as settings of mbfmri. The mappings go from mbfmri's names to those of the case."""

    model: str
    inputs: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    options: dict[str, float] = field(default_factory=dict)
    choice_labels: tuple[int, ...] = ()


STAN_CASES = {
    "dd_hyperbolic": StanCase("delay_discounting"),
    "cra_linear": StanCase(
        "risk_ambiguity",
        {
            "probability": "prob",
            "ambiguity": "ambig",
            "amount": "reward_var",
            "reference_amount": "reward_fix",
        },
        {"rho": "alpha", "ambiguity_aversion": "beta", "beta": "gamma"},
    ),
    "ug_delta": StanCase(
        "norm_adaptation", {"choice": "accept"}, {"envy": "alpha", "beta": "tau", "alpha": "ep"}
    ),
    "prl_ewa": StanCase("ewa", {"reward": "outcome"}),
    "prl_fictitious": StanCase(
        "fictitious_update", {"reward": "outcome"}, {"alpha": "eta", "indecision": "alpha"}, {"bias": True}
    ),
    "igt_pvl_delta": StanCase(
        "igt_pvl_delta", {}, {"alpha": "A", "rho": "alpha", "consistency": "cons", "lam": "lambda"}
    ),
    "igt_orl": StanCase(
        "igt_orl",
        {},
        {
            "alpha_gain": "Arew",
            "alpha_loss": "Apun",
            "decay": "K",
            "beta_frequency": "betaF",
            "beta_perseverance": "betaP",
        },
    ),
    "bandit4arm2_kalman_filter": StanCase(
        "kalman_bandit",
        {"reward": "outcome"},
        {"decay": "lambda", "center": "theta", "mean0": "mu0", "sd0": "s0", "diffusion_sd": "sD"},
        choice_labels=(1, 2, 3, 4),
    ),
    "pstRT_rlddm1": StanCase(
        "rl_ddm",
        {"state": "cond", "rt": "RT", "reward": "fd"},
        {"boundary": "a", "nondecision": "tau", "drift_scale": "v"},
        {"q0": 0},
    ),
}


def load_reference(case_name, table_name):
    return read_table(ROOT / "tests" / "reference" / "behavior" / case_name / f"{table_name}.tsv")


def load_case(case_name, case_number):
    """Return the row of a case's settings, and its expected trajectories."""
    settings = load_reference(case_name, "parameters").set_index("case").loc[case_number]
    expected = load_reference(case_name, "trajectories").query("case == @case_number")
    return settings, expected.drop(columns=["case", "trial"])


@pytest.mark.parametrize("case_name", STAN_CASES)
def test_loglik_matches_stan(case_name):
    case = STAN_CASES[case_name]
    trials = load_reference(f"loglik_{case_name}", "trials")
    if case_name.startswith("igt"):
        trials["gain"] = 100 * trials["outcome"].clip(lower=0)
        trials["loss"] = 100 * trials["outcome"].clip(upper=0)
    expected = load_reference(f"loglik_{case_name}", "parameters")
    column_names = {reference_name: name for name, reference_name in case.parameters.items()}
    parameters = expected.rename(columns=column_names)

    signals = trajectories(
        trials,
        case.model,
        parameters.drop(columns="loglik"),
        inputs=case.inputs,
        options=case.options,
        choice_labels=case.choice_labels,
    )

    logliks = signals.groupby("participant_id")["logp"].sum(skipna=False)
    np.testing.assert_allclose(logliks, expected["loglik"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("case_number", [1, 2, 3, 5, 6, 7, 8])
def test_hgf_matches_toolbox(case_number):
    settings, expected = load_case("hgf_binary", case_number)

    signals = trajectories(
        load_reference("hgf_binary", "trials"),
        "hgf_binary",
        settings[HGF_PARAMETERS].to_dict(),
        options=settings[HGF_OPTIONS].to_dict(),
    )

    np.testing.assert_allclose(signals[expected.columns], expected, rtol=0, atol=TOLERANCE)


def test_hgf_has_zero_likelihood_where_toolbox_finds_negative_precision():
    settings, _ = load_case("hgf_binary", 4)
    trials = load_reference("hgf_binary", "trials").assign(participant_id="sub-01")
    model_settings = ModelSettings.parse({"model": "hgf_binary", "options": settings[HGF_OPTIONS].to_dict()})
    likelihood = bind_model(trials, model_settings).get_likelihood("sub-01")

    loglik = likelihood.compute_loglik(settings[HGF_PARAMETERS].to_numpy(float))

    assert settings["status"] == "invalid"
    assert loglik == -np.inf


def test_hgf_learns_from_missed_trials():
    settings, expected = load_case("hgf_binary", 5)
    trials = load_reference("hgf_binary", "trials")
    trials["choice"] = trials["choice"].mask(trials["trial"] % 7 == 0)

    signals = trajectories(trials, "hgf_binary", settings[HGF_PARAMETERS].to_dict())

    np.testing.assert_allclose(signals["epsilon3"], expected["epsilon3"], rtol=0, atol=TOLERANCE)
    assert signals["logp"].isna().tolist() == trials["choice"].isna().tolist()


def test_hgf_without_choices_is_an_ideal_observer():
    settings, expected = load_case("hgf_binary", 5)
    trials = load_reference("hgf_binary", "trials").drop(columns="choice")

    signals = trajectories(trials, "hgf_binary", settings[["omega2", "omega3"]].to_dict())

    np.testing.assert_allclose(signals["epsilon2"], expected["epsilon2"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("case_number", range(1, 7))
def test_volatile_kalman_matches_authors(case_number):
    settings, expected = load_case("vkf", case_number)

    signals = trajectories(
        load_reference("vkf", "trials"),
        "volatile_kalman",
        settings[["lam", "v0", "noise"]].to_dict(),
        inputs={"outcome": f"outcome_{settings['variant']}"},
        options={"variant": settings["variant"]},
    )

    np.testing.assert_allclose(signals[expected.columns], expected, rtol=0, atol=TOLERANCE)

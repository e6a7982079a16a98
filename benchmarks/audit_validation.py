"""How often the audit gives the correct answer, and how well power is predicted, on simulated studies.

python benchmarks/audit_validation.py [--studies 40] [--power-studies 300]
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from measure import print_table
from scipy import signal, stats

import mbfmri
from mbfmri.design.diagnostics import compute_modulator_sds
from mbfmri.simulate.power import build_planned_designs, estimate_power, sample_true_betas
from mbfmri.simulate.power_agents import simulate_agents


class Scenario(NamedTuple):
    """What is planted in a region, which question is asked of it, and the verdicts that are correct."""

    description: str
    question: str
    correct_verdicts: list[str]


PARTICIPANT_COUNT = 24
RUN_COUNT = 2
TRIAL_COUNT = 160
TR = 2.0
NOISE_BURN_IN = 20  # volumes
# By region. Each region is one voxel.
SCENARIOS = {
    "based": Scenario("the generating, model-based value", "model_comparison", ["based"]),
    "free": Scenario("the fitted model-free rival's value", "model_comparison", ["free"]),
    "noise": Scenario("nothing", "model_comparison", ["none"]),
    "error": Scenario("a prediction error", "prediction_errors", ["prediction error"]),
    "outcome": Scenario("the outcome alone", "prediction_errors", ["outcome"]),
    "adapted": Scenario("equal gain, adapted to range", "scaling", ["artefact", "none"]),
    "equal": Scenario("equal gain, in own units", "scaling", ["artefact", "none"]),
    "real": Scenario("gain that rises with alpha", "scaling", ["real"]),
}
SUBJECT_TEMPLATES = {
    "model_comparison": "{}",
    "prediction_errors": "outcome_x_rpe2 in {}",
    "scaling": "{} (alpha, raw)",
}
PLANTED_EVENTS = [
    {"name": "c", "modulators": ["q_chosen", "free"], "orthogonalize": False},
    {"name": "o", "onset": "outcome_onset", "modulators": ["rpe2", "reward"], "orthogonalize": False},
]
EVENT_COLUMNS = ["onset", "duration", "outcome_onset", "state1", "choice1", "state2", "reward"]
STUDY_TEXT = """
[data]
bids = "."
output = "derivatives/mbfmri"
[behavior]
name = "based"
model = "hybrid"
options = { transitions = "known" }
fixed = { w = 1.0, lam = 0.5, pi = 0.0 }
compare = [{ name = "free", model = "hybrid", fixed = { w = 0.0 } }]
starts = 3
[[design.events]]
name = "choice"
modulators = ["q_chosen"]
[[design.events]]
name = "outcome"
onset = "outcome_onset"
modulators = ["rpe2"]
[audit]
maps = false
grid = 0
draws = 5
window = 2
single_trial = []
simulations = 500
"""
POWER_SCENARIOS = [
    {"participants": [12], "trials": [60], "effect_size": 0.06},
    {"participants": [24], "trials": [120], "effect_size": 0.04, "between_sd": 0.08, "correlation": 0.7},
]


def simulate_ar1_noise(rng, shape, autocorrelation):
    """Simulate noise of unit variance, with time along the last axis of `shape`."""
    innovations = rng.normal(size=(*shape[:-1], shape[-1] + NOISE_BURN_IN))
    noise = signal.lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], innovations)
    return noise[..., NOISE_BURN_IN:]


def simulate_trials(rng, seed):
    """Return model-based agents' parameters, and their trials with the true and the model-free values."""
    options = {"transitions": "known"}
    parameters = pd.DataFrame({"participant_id": [f"sub-{index}" for index in range(PARTICIPANT_COUNT)]})
    parameters["alpha"] = rng.uniform(0.05, 0.9, PARTICIPANT_COUNT)
    parameters = parameters.assign(w=1.0, lam=0.5, pi=0.0, rho=0.0)
    parameters["beta"] = rng.uniform(0.5, 1.2, PARTICIPANT_COUNT)
    model_settings = {"options": options, "fixed": {"eta": 1.0}}
    choices = mbfmri.simulate_choices(
        "hybrid",
        parameters,
        n_trials=TRIAL_COUNT,
        seed=seed,
        task_options={"design": "kool"},
        **model_settings,
    )
    trials = mbfmri.trajectories(choices, "hybrid", parameters, **model_settings)
    model_free_fit = mbfmri.fit_model(
        choices.drop(columns=["left1", "variable"]),
        "hybrid",
        fixed={"w": 0.0, "lam": 0.5, "pi": 0.0},
        starts=3,
        options=options,
    )
    return parameters, trials.assign(free=model_free_fit.trials["q_chosen"])


def compute_planted_signals(design, value_sd, alpha):
    """Return each region's signal for a gain of 1, shape (n_regions, n_volumes)."""
    value = design["c_x_q_chosen"]
    signals = {
        "based": value,
        "free": design["c_x_free"],
        "noise": 0 * value,
        "error": design["o_x_rpe2"],
        "outcome": design["o_x_reward"],
        "adapted": 2 * value / value_sd,
        "equal": value,
        "real": value * (0.4 + 2 * alpha),
    }
    return np.array([signals[region] for region in SCENARIOS])


def write_run(root, participant_id, run_number, events, series):
    label = f"{participant_id}_task-x_run-{run_number}"
    events_directory = root / participant_id / "func"
    bold_directory = root / "derivatives/fmriprep" / participant_id / "func"
    events_directory.mkdir(parents=True, exist_ok=True)
    bold_directory.mkdir(parents=True, exist_ok=True)
    events[EVENT_COLUMNS].to_csv(events_directory / f"{label}_events.tsv", sep="\t", index=False)
    image = nib.Nifti1Image(series[:, None, None].astype(np.float32), np.eye(4))
    image.to_filename(bold_directory / f"{label}_space-T1w_desc-preproc_bold.nii")
    (bold_directory / f"{label}_space-T1w_desc-preproc_bold.json").write_text(
        json.dumps({"RepetitionTime": TR})
    )


def format_study_file():
    lines = [STUDY_TEXT, "[regions]"]
    for index, region in enumerate(SCENARIOS):
        lines.append(f"{region} = {{ spheres = [[{index}, 0, 0]], radius = 0 }}")
    for region, scenario in SCENARIOS.items():
        if scenario.question == "scaling":
            lines += ["[[roi_regression]]", f'name = "{region}"', f'region = "{region}"']
            lines += ['effect = "choice_x_q_chosen"', 'formula = "alpha"']
    return "\n".join(lines)


def write_study(root, seed):
    """Write a simulated BIDS study into `root`, and return the path of its study file."""
    rng = np.random.default_rng(seed)
    parameters, all_trials = simulate_trials(rng, seed)
    for (participant_id, trials), alpha in zip(
        all_trials.groupby("participant_id", sort=False), parameters["alpha"]
    ):
        gains = 1 + 0.2 * rng.normal(size=len(SCENARIOS))
        for run_number, rows in enumerate(np.array_split(np.arange(TRIAL_COUNT), RUN_COUNT), 1):
            times = rng.uniform(2, 5, 2 * len(rows)).cumsum().round(2)
            events = trials.iloc[rows].assign(onset=times[::2], outcome_onset=times[1::2], duration=0)
            volume_count = int(times[-1] / TR) + 8
            (design,) = mbfmri.design_matrices([events], TR, volume_count, PLANTED_EVENTS)
            signals = compute_planted_signals(design, trials["q_chosen"].std(), alpha)
            series = 100 + gains[:, None] * signals + simulate_ar1_noise(rng, signals.shape, 0.3)
            write_run(root, participant_id, run_number, events, series)
    (root / "study.toml").write_text(format_study_file())
    return root / "study.toml"


def audit_simulated_study(seed):
    """Return the verdict in each region."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        mbfmri.run_study(write_study(root, seed), "audit", jobs=1)
        answers = pd.read_csv(root / "derivatives/mbfmri/audit/answers.tsv", sep="\t", keep_default_na=False)
    verdicts = answers.set_index(["question", "subject"])["verdict"]
    return {
        region: verdicts[scenario.question, SUBJECT_TEMPLATES[scenario.question].format(region)]
        for region, scenario in SCENARIOS.items()
    }


def build_audit_rows(study_count):
    verdicts = pd.DataFrame(Parallel(-1)(map(delayed(audit_simulated_study), range(study_count))))
    for region, scenario in SCENARIOS.items():
        counts = ", ".join(f"{verdict} {count}" for verdict, count in Counter(verdicts[region]).most_common())
        accuracy = verdicts[region].isin(scenario.correct_verdicts).mean()
        yield [scenario.question.replace("_", " "), scenario.description, f"{accuracy:.0%}", counts]


def simulate_effect_map(plan, true_trials, fitted_trials, true_beta, rng):
    """Simulate one voxel's BOLD from the true signals, and estimate the effect with the fitted ones."""
    timing_seed = rng.integers(2**32)
    true_designs = build_planned_designs(
        plan, true_trials, np.random.default_rng(timing_seed), orthogonalize=False
    )
    fitted_designs = build_planned_designs(plan, fitted_trials, np.random.default_rng(timing_seed))
    runs = []
    for design in true_designs:
        regressor = design.design_matrix.to_frame()[plan.effect].to_numpy()
        noise = simulate_ar1_noise(rng, regressor.shape, plan.settings.autocorrelation)
        series = 100 + true_beta * regressor + plan.settings.noise_sd * noise
        runs.append(nib.Nifti1Image(series.reshape(1, 1, 1, -1), np.eye(4)))
    matrices = [design.design_matrix.to_frame() for design in fitted_designs]
    return mbfmri.fit_first_level(runs, matrices).contrast(plan.effect)["effect"]


def run_planned_study(plan, modulator_sd, seed):
    """Simulate a study from choices to BOLD. Return whether the effect and the slope are detected."""
    rng = np.random.default_rng(seed)
    agents = simulate_agents(plan, plan.settings.participants[0], plan.settings.trials[0], seed)
    z_scores = (agents.true_parameters["alpha"].to_numpy() - 0.5) / np.sqrt(0.05)  # of Beta(2, 2)
    true_betas = sample_true_betas(plan.settings, z_scores, modulator_sd, rng)
    maps = {}
    for (participant_id, trials), true_beta in zip(
        agents.true_trials.groupby("participant_id", sort=False), true_betas
    ):
        fitted_trials = agents.fitted_trials.loc[trials.index]
        maps[participant_id] = simulate_effect_map(plan, trials, fitted_trials, true_beta, rng)

    betas = mbfmri.extract_betas(maps, {"r": {"spheres": [[0, 0, 0]], "radius": 0}})
    regression = mbfmri.robust_regression(betas, "alpha", participants=agents.fitted_parameters)
    slope = regression.coefficients.set_index("term").loc["alpha"]
    effect = stats.ttest_1samp(betas["estimate"], 0)
    return effect.pvalue < 0.05 and effect.statistic > 0, slope["p"] < 0.05 and slope["t"] > 0


def estimate_median_modulator_sd(plan):
    agents = simulate_agents(plan, 100, plan.settings.trials[0], 0)
    sds = []
    for _, trials in agents.true_trials.groupby("participant_id"):
        designs = build_planned_designs(plan, trials, np.random.default_rng(0))
        sds.append(compute_modulator_sds(designs)[plan.effect])
    return np.median(sds)


def build_power_rows(study_count):
    for settings in POWER_SCENARIOS:
        analysis = estimate_power(
            "q_learning",
            model_settings={"starts": 3},
            parameters={"alpha": "beta(2, 2)"},
            parameter="alpha",
            **settings,
        )
        predicted = analysis.power.iloc[0]
        modulator_sd = estimate_median_modulator_sd(analysis.plan)
        seeds = range(1, study_count + 1)
        detections = Parallel(-1)(
            delayed(run_planned_study)(analysis.plan, modulator_sd, seed) for seed in seeds
        )
        size = f"{settings['participants'][0]} participants, {settings['trials'][0]} trials"
        for test, rate in zip(("effect", "regression"), np.mean(detections, axis=0)):
            yield [f"{test}, {size}", f"{predicted[f'power_{test}']:.2f}", f"{rate:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=40)
    parser.add_argument("--power-studies", type=int, default=300)
    options = parser.parse_args()
    if options.studies:
        print_table(["check", "planted", "right", "verdicts"], build_audit_rows(options.studies))
    if options.power_studies:
        print()
        print_table(["test", "predicted power", "observed"], build_power_rows(options.power_studies))


if __name__ == "__main__":
    main()

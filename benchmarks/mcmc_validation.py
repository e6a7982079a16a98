"""Validate ``method = "mcmc"``: against Stan's posteriors, by simulation-based calibration, and at scale."""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_table
from null_studies.population_effects import MAX_BETA, DeltaRule, sample_briefly, simulate_bandit
from scipy.special import expit
from threadpoolctl import threadpool_limits

from mbfmri import fit_model, simulate_choices, trajectories
from mbfmri.behavior.binding import bind_model
from mbfmri.behavior.mcmc.fitting import bind_population
from mbfmri.behavior.mcmc.sampler import start_chains
from mbfmri.behavior.settings import ModelSettings

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from stan_cases import REAL_CASE_NAMES, SIMULATED_CASE_NAMES, compare_with_reference, load_case


def compare_case(name: str, shared_directory: Path | None) -> list:
    """Fit one reference case with the default sampler, and summarise its differences from Stan."""
    case = load_case(name, shared_directory)
    start_time = time.process_time()
    fit = fit_model(case.trials, **case.settings)
    seconds = time.process_time() - start_time
    table = compare_with_reference(fit, case)
    summary = fit.posterior.summary
    return [
        *(name, len(table), f"{np.sqrt(np.mean(table['z'] ** 2)):.2f}", f"{table['z'].abs().max():.1f}"),
        f"{table['sd_ratio'].min():.2f} to {table['sd_ratio'].max():.2f}",
        *(
            summary.iteration_count,
            summary.has_converged,
            fit.comparison["n_high_pareto_k"][0],
            f"{seconds:.0f}",
        ),
    ]


def check_references(arguments: argparse.Namespace) -> None:
    """Print how far the posterior means lie from Stan's, in Monte Carlo standard errors."""
    names = arguments.cases or SIMULATED_CASE_NAMES + (REAL_CASE_NAMES if arguments.shared else ())
    header = ["case", "quantities", "RMS z", "largest z", "SD / Stan's", "iterations", "converged"]
    header += ["Pareto k > 0.7", "CPU-seconds"]
    print_table(header, (compare_case(name, arguments.shared) for name in names))


def check_calibration(arguments: argparse.Namespace) -> None:
    """Draw studies from the default priors, and print how often the central 90% intervals hold the truth.

    Each has 8 + 12 participants, so SDs of their own, with effects of the group, a covariate and a condition.
    """
    participant_count = 20
    conditions = np.tile(np.repeat([0, 1], 15), 2)
    zeros = np.zeros((participant_count, len(conditions)))
    rng = np.random.default_rng(0)
    schedule = simulate_bandit(zeros, zeros, rng).assign(
        condition=np.tile(conditions, participant_count),
        group=np.repeat(["a", "b"], np.multiply([8, 12], len(conditions))),
        age=np.repeat(rng.normal(40, 10, participant_count), len(conditions)),
    )
    settings = {"model": DeltaRule, "method": "mcmc", "formula": "group + age", "by": {"alpha": "condition"}}
    bound_model = bind_model(schedule, ModelSettings.parse(settings))
    population = bind_population(bound_model)
    hierarchy = population.build_hierarchy()

    rows = []
    for _ in range(arguments.studies):
        truth = {"coefficients": rng.normal(hierarchy.prior_mean, hierarchy.prior_sd)}
        truth["sd"] = np.abs(rng.normal(0, hierarchy.sd_scale[:, None], (len(hierarchy.sd_scale), 2)))
        means = np.matvec(hierarchy.design, truth["coefficients"])
        truth["theta"] = rng.normal(means, truth["sd"][:, hierarchy.sd_groups]).T
        values = population.convert_to_values(truth["theta"])
        trials = simulate_bandit(values[:, conditions], values[:, [2]] + zeros, rng)
        draws = sample_briefly(bound_model, population, trials, rng)
        is_covered = {}
        for name, true_values in truth.items():
            lower, upper = np.quantile(getattr(draws, name), [0.05, 0.95], axis=(0, 1))
            is_covered[name] = (lower < true_values) & (true_values < upper)
        row = dict(
            zip(["intercepts", "group effects", "covariate effects"], is_covered["coefficients"].mean(axis=0))
        )
        rows.append(row | {"SDs": is_covered["sd"].mean(), "participants": is_covered["theta"].mean()})
    coverage = pd.DataFrame(rows)
    cells = [(name, f"{values.mean():.3f}", f"{values.sem():.3f}") for name, values in coverage.items()]
    print_table(["quantities", "coverage of 90% intervals", "standard error"], cells)


def check_scale(arguments: argparse.Namespace) -> None:
    """Print the cost of a sweep for growing samples, and fit the largest, with 12 parameters."""
    rng = np.random.default_rng(0)
    conditions = np.repeat(np.arange(6), 40)
    alpha, beta = (
        expit(
            rng.normal(mean, sd, (arguments.participants, 1))
            + rng.normal(0, sd / 2, (arguments.participants, 6))
        )
        for mean, sd in ((-0.7, 0.7), (-2.2, 0.4))
    )
    trials = simulate_bandit(alpha[:, conditions], MAX_BETA * beta[:, conditions], rng)
    trials["condition"] = np.tile(conditions, arguments.participants)
    settings = {"model": DeltaRule, "method": "mcmc", "by": {"alpha": "condition", "beta": "condition"}}

    def time_sweep(participant_count: int) -> list:
        bound_model = bind_model(trials[: participant_count * len(conditions)], ModelSettings.parse(settings))
        likelihoods = list(map(bound_model.get_likelihood, bound_model.participant_ids))
        chains = start_chains(likelihoods, bind_population(bound_model), chain_count=1, seed=0)
        start_time = time.process_time()
        chains.sample(40)
        seconds = (time.process_time() - start_time) / 40
        return [participant_count, f"{1e3 * seconds:.1f}", f"{1e6 * seconds / participant_count:.0f}"]

    sizes = [arguments.participants // divisor for divisor in (10, 4, 1)]
    print_table(["participants", "ms per sweep", "µs per sweep and participant"], map(time_sweep, sizes))
    start_time = time.process_time()
    fit = fit_model(trials, **settings)
    summary = fit.posterior.summary
    print(
        f"\nconverged: {summary.has_converged}, after {summary.warmup_count} + {summary.iteration_count} "
        f"iterations and {time.process_time() - start_time:.0f} CPU-seconds; highest R-hat "
        f"{summary.max_r_hat:.4f}, lowest bulk ESS {summary.min_ess_bulk:.0f}\n\n{fit.posterior}"
    )


def compare_hgf_signals(mean_omega3: float, seed: int) -> pd.DataFrame:
    """Fit 12 simulated agents, and return each one's ratio of fitted to true SD, and correlation."""
    rng = np.random.default_rng(seed)
    agents = pd.DataFrame({"participant_id": [f"sub-{index:02}" for index in range(12)]})
    agents["omega2"] = rng.normal(-3, 0.8, len(agents))
    agents["omega3"] = rng.normal(mean_omega3, 1, len(agents))
    agents["zeta"] = rng.lognormal(1, 0.4, len(agents))
    trials = simulate_choices("hgf_binary", agents, n_trials=160, seed=seed)
    true_trials = trajectories(trials, "hgf_binary", agents)
    short_chains = {"chains": 2, "warmup": 150, "draws": 500, "max_iterations": 500, "starts": 2}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        fit = fit_model(trials, "hgf_binary", method="mcmc", allow_unconverged=True, **short_chains)
    measures = {}
    for name in ("epsilon2", "epsilon3", "mu3"):
        fitted_signals = fit.trials.groupby("participant_id")[name]
        true_signals = true_trials.groupby("participant_id")[name]
        measures[f"{name}: SD ratio"] = fitted_signals.std() / true_signals.std()
        measures[f"{name}: r"] = fitted_signals.corr(true_trials[name])
    return pd.DataFrame(measures)


def check_hgf(_arguments: argparse.Namespace) -> None:
    """Compare the HGF's averaged signals with the true ones: the median over three studies' agents."""
    rows = []
    for mean_omega3 in (-8, -6, -3):
        medians = pd.concat([compare_hgf_signals(mean_omega3, seed) for seed in range(3)]).median()
        rows.append([mean_omega3, *medians.round(2)])
    print_table(["true mean of omega3", *medians.index], rows)


def main() -> None:
    checks = {
        "references": check_references,
        "calibration": check_calibration,
        "scale": check_scale,
        "hgf": check_hgf,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--cases", nargs="+", choices=SIMULATED_CASE_NAMES + REAL_CASE_NAMES)
    parser.add_argument("--shared", type=Path, help="the directory of real data and their reference values")
    parser.add_argument("--studies", type=int, default=400, help="for calibration")
    parser.add_argument("--participants", type=int, default=500, help="for scale")
    arguments = parser.parse_args()
    with threadpool_limits(1):
        checks[arguments.check](arguments)


if __name__ == "__main__":
    main()

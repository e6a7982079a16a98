"""The tests of ``[[test]]`` and `run_test`, on simulated measures. See also `parameter_tests`."""

from typing import Any

import numpy as np
import pandas as pd

from mbfmri import run_test
from null_studies import Scenario

type Rejections = dict[str, float]
RESAMPLE_COUNT = 399


def draw_errors(rng: np.random.Generator, distribution: str, size: Any, centre: str = "mean") -> np.ndarray:
    """Draw values with an SD of 1 whose mean or median is 0. Skewness is 0, 2, 1.75 or 6.2."""
    if distribution == "normal":
        return rng.normal(size=size)
    if distribution == "exponential":
        return rng.exponential(size=size) - {"mean": 1, "median": np.log(2)}[centre]
    if distribution == "very skewed":
        return (rng.lognormal(0, 1, size) - {"mean": np.exp(0.5), "median": 1}[centre]) / 2.161
    return (rng.lognormal(0, 0.5, size) - {"mean": np.exp(0.125), "median": 1}[centre]) / 0.604


def run_both_methods(
    rng: np.random.Generator, table: pd.DataFrame, **settings: Any
) -> dict[str, pd.DataFrame]:
    """Return the default's results, and those of the classical method for power studies."""
    seed = int(rng.integers(2**32))
    if settings.get("kind") not in ("wilcoxon", "bayes_factor", "mixed"):
        settings["resamples"] = RESAMPLE_COUNT
    results = {"": run_test(table, values="y", seed=seed, **settings)}
    if table.attrs["has_effect"]:
        results[", classical"] = run_test(table, values="y", inference="classical", **settings)
    return results


def detect_last_term(rng: np.random.Generator, name: str, table: pd.DataFrame, **settings: Any) -> Rejections:
    rejections = {}
    for suffix, result in run_both_methods(rng, table, **settings).items():
        if "bayes_factor" in result:
            rejections[name + suffix] = result["bayes_factor"].iloc[-1] > 3
        else:
            rejections[name + suffix] = result["p"].iloc[-1] < 0.05
    return rejections


def make_table(effect: float, **columns: Any) -> pd.DataFrame:
    table = pd.DataFrame(columns)
    table.attrs["has_effect"] = effect != 0
    return table


def simulate_one_sample(
    rng: np.random.Generator, size: int, distribution: str, effect: float = 0
) -> Rejections:
    """The second of two conditions has a third of the first's SD."""
    rejections = {}
    for kind, centre in (("t", "mean"), ("wilcoxon", "median")):
        differences = draw_errors(rng, distribution, size, centre) + effect
        table = make_table(effect, y=differences)
        rejections |= detect_last_term(rng, f"{kind} against 0", table, kind=kind, against=0)
        if kind == "t":
            differences = (
                draw_errors(rng, distribution, size) - draw_errors(rng, distribution, size) / 3 + effect
            )
        baseline = rng.normal(size=size)
        table = make_table(
            effect,
            participant_id=np.tile(np.arange(size), 2),
            condition=np.repeat(["a", "b"], size),
            y=np.r_[baseline + differences, baseline],
        )
        rejections |= detect_last_term(rng, f"paired {kind}", table, kind=kind, within="condition")
    return rejections


def simulate_two_groups(
    rng: np.random.Generator, sizes: tuple[int, int], distribution: str, sd_ratio: float, effect: float = 0
) -> Rejections:
    """The means are equal, or for the rank test P(first > second) is 1/2."""
    group = np.repeat(["a", "b"], sizes)
    is_first = group == "a"
    scale = np.where(is_first, sd_ratio, 1)
    y = rng.normal(size=len(group)) * scale + effect * is_first
    if distribution != "normal":
        y = np.exp(y / 2)
    rejections = detect_last_term(
        rng, "mann_whitney", make_table(effect, group=group, y=y), kind="mann_whitney", between="group"
    )
    if min(sizes) < 5:
        return rejections
    table = make_table(
        effect, group=group, y=draw_errors(rng, distribution, len(group)) * scale + effect * is_first
    )
    rejections |= detect_last_term(rng, "t between groups", table, between="group")
    rejections |= detect_last_term(rng, "Bayes factor > 3", table, kind="bayes_factor", between="group")
    return rejections | detect_last_term(rng, "regression on group", table, kind="mixed", formula="group")


def simulate_anova(
    rng: np.random.Generator,
    sizes: tuple[int, ...],
    condition_count: int,
    distribution: str,
    effect: float = 0,
) -> Rejections:
    """Without an effect, the SD falls from 2 to 1 over the groups, and rises from 1 to 2 over conditions."""
    group = np.repeat(np.arange(len(sizes)), sizes)
    cells = draw_errors(rng, distribution, (len(group), condition_count))
    if not effect:
        cells *= np.linspace(1, 2, condition_count)
    cells += draw_errors(rng, distribution, (len(group), 1))
    if not effect:
        cells *= np.linspace(2, 1, len(sizes))[group, None]
    cells[group == 0, 0] += effect
    participants, conditions = np.indices(cells.shape).reshape(2, -1)
    table = make_table(
        effect, participant_id=participants, condition=conditions, group=group[participants], y=cells.ravel()
    )
    within = ["condition"] * (condition_count > 1)
    rejections = {}
    for suffix, result in run_both_methods(rng, table, kind="anova", between="group", within=within).items():
        is_pair = result["statistic"] != "F"
        families = result["term"].str.split(" - ").str[0].str.replace(r"\[\w+\]", "", regex=True)
        names = "anova, " + families + np.where(is_pair, ", any pair", "") + suffix
        rejections |= (result["p_corrected"] < 0.05).groupby(names, sort=False).any().to_dict()
    return rejections


def draw_predictor(rng: np.random.Generator, distribution: str, size: int) -> np.ndarray:
    samplers = {"normal": rng.normal, "exponential": rng.exponential, "lognormal": rng.lognormal}
    return samplers[distribution](size=size)


def simulate_correlation(
    rng: np.random.Generator, size: int, distribution: str, effect: float = 0
) -> Rejections:
    """Without an effect, the SD of y is proportional to the absolute value of x."""
    x = draw_predictor(rng, distribution, size)
    y = rng.normal(size=size) * (1 if effect else abs(x)) + effect * x
    table = make_table(effect, x=x, y=y)
    rejections = detect_last_term(rng, "regression on a covariate", table, kind="mixed", formula="x")
    for method in ("spearman", "pearson"):
        rejections |= detect_last_term(rng, method, table, kind="correlation", against="x", method=method)
    return rejections


def simulate_correlation_difference(
    rng: np.random.Generator, sizes: tuple[int, int], distribution: str, effect: float = 0
) -> Rejections:
    """Without an effect, both groups have the same positive correlation, and the SD of y grows with x."""
    group = np.repeat(["a", "b"], sizes)
    x = draw_predictor(rng, distribution, len(group))
    y = rng.normal(size=len(x)) * abs(x) + x / 2
    if effect:
        y = rng.normal(size=len(x)) + effect * x * (group == "a")
    table = make_table(effect, x=x, y=y, group=group)
    rejections = {}
    for method in ("spearman", "pearson"):
        settings = {"kind": "correlation", "against": "x", "between": "group", "method": method}
        settings["correction"] = "fdr"  # faster than Holm's, and the uncorrected p is used
        rejections |= detect_last_term(rng, f"Fisher's z, {method}", table, **settings)
    return rejections


def simulate_bayesian_regression(rng: np.random.Generator, sizes: tuple[int, int]) -> Rejections:
    """The first group has twice the SD. A term counts if its 95% credible interval excludes 0."""
    group = np.repeat([0.5, -0.5], sizes)
    y = draw_errors(rng, "exponential", len(group)) * (1.5 + group)
    table = make_table(0, group=group, y=y)
    settings = {"kind": "bayesian", "formula": "group", "chains": 2, "draws": 300}
    row = run_test(table, values="y", seed=int(rng.integers(2**32)), **settings).iloc[-1]
    return {"Bayesian regression on group": row["low"] > 0 or row["high"] < 0}


def simulate_reliability(rng: np.random.Generator, size: int) -> Rejections:
    """All participants have the same true value, and each has their own noise level in both halves."""
    y = rng.normal(size=(2, size)) * rng.lognormal(0, 0.7, size)
    table = make_table(
        0, participant_id=np.tile(np.arange(size), 2), half=np.repeat([1, 2], size), y=y.ravel()
    )
    rejections = {}
    for method in ("spearman", "pearson"):
        rejections |= detect_last_term(
            rng, f"reliability, {method}", table, kind="reliability", method=method
        )
    return rejections


def simulate_trials(
    rng: np.random.Generator, sizes: tuple[int, int], distribution: str, effect: float = 0
) -> Rejections:
    """Each has 10 to 40 trials. Without an effect, slopes vary and the first group has twice the SD."""
    group = np.repeat([0.5, -0.5], sizes)
    participants = np.repeat(np.arange(len(group)), rng.integers(10, 41, len(group)))
    x = draw_predictor(rng, distribution, len(participants))
    intercepts, slopes = draw_errors(rng, distribution, (2, len(group)))[:, participants]
    errors = draw_errors(rng, distribution, len(x))
    if effect:
        y = intercepts + effect * x + errors
    else:
        y = (intercepts + 0.3 * slopes * x + errors) * (1.5 + group[participants])
    table = make_table(effect, participant_id=participants, group=group[participants], x=x, y=y)
    settings = {"kind": "mixed", "values": "y", "formula": "group * x"}
    p = run_test(table, **settings).set_index("term")["p"]
    if not effect:
        return {f"mixed, {term}": p[term] < 0.05 for term in ("group", "x", "group:x")}
    classical_p = run_test(table, inference="classical", random="1", **settings).set_index("term")["p"]
    return {"mixed, x": p["x"] < 0.05, 'mixed, x, classical with random = "1"': classical_p["x"] < 0.05}


def list_scenarios() -> list[Scenario]:
    scenarios = []

    def add(description: str, simulate: Any, *arguments: Any, effect: float = 0) -> None:
        bound = (
            (lambda rng: simulate(rng, *arguments, effect))
            if effect
            else lambda rng: simulate(rng, *arguments)
        )
        scenarios.append(Scenario(description, bound, is_null=not effect, study_count=200 if effect else 500))

    for size, distribution in (
        (15, "exponential"),
        (40, "lognormal"),
        (6, "very skewed"),
        (15, "very skewed"),
        (60, "very skewed"),
    ):
        add(f"one sample of {size}, {distribution}", simulate_one_sample, size, distribution)
    for sizes, distribution in (
        ((4, 4), "normal"),
        ((4, 8), "normal"),
        ((6, 30), "normal"),
        ((15, 15), "exponential"),
        ((15, 45), "lognormal"),
        ((15, 45), "exponential"),
        ((15, 45), "very skewed"),
        ((6, 30), "exponential"),
    ):
        description = f"two groups of {sizes[0]} and {sizes[1]}, SD 2:1, {distribution}"
        add(description, simulate_two_groups, sizes, distribution, 2)
    add("ANOVA, groups of 10, 20 and 30, SD 2:1, exponential", simulate_anova, (10, 20, 30), 1, "exponential")
    add(
        "ANOVA, groups of 15 and 45 x 3 conditions, SD 2:1, lognormal",
        simulate_anova,
        (15, 45),
        3,
        "lognormal",
    )
    for size, distribution in ((15, "exponential"), (30, "lognormal"), (60, "normal")):
        add(f"{size} pairs, SD proportional to a {distribution} x", simulate_correlation, size, distribution)
    for sizes, distribution in (((15, 15), "normal"), ((15, 45), "exponential")):
        description = (
            f"equal correlations in {sizes[0]} and {sizes[1]}, SD proportional to a {distribution} x"
        )
        add(description, simulate_correlation_difference, sizes, distribution)
    add("one measure in 15 and 45, SD 2:1, exponential", simulate_bayesian_regression, (15, 45))
    add("halves of 30 participants with unequal noise", simulate_reliability, 30)
    for sizes, distribution in (((3, 30), "normal"), ((15, 30), "exponential")):
        description = (
            f"trials of {sizes[0]} and {sizes[1]} participants, varying slopes, SD 2:1, {distribution}"
        )
        add(description, simulate_trials, sizes, distribution)

    add("one sample of 30, normal, d = 0.55", simulate_one_sample, 30, "normal", effect=0.55)
    add("one sample of 15, normal, d = 0.8", simulate_one_sample, 15, "normal", effect=0.8)
    add("two groups of 20, normal, d = 0.9", simulate_two_groups, (20, 20), "normal", 1, effect=0.9)
    add("ANOVA, three groups of 15, normal, d = 1", simulate_anova, (15, 15, 15), 1, "normal", effect=1.4)
    for size, slope in ((15, 0.85), (40, 0.47)):
        add(f"{size} normal pairs, slope {slope}", simulate_correlation, size, "normal", effect=slope)
    add(
        "correlations of .62 and 0 in two groups of 30",
        simulate_correlation_difference,
        (30, 30),
        "normal",
        effect=0.8,
    )
    add(
        "trials of 30 participants, one slope of 0.1, normal", simulate_trials, (15, 15), "normal", effect=0.1
    )
    return scenarios


SCENARIOS = list_scenarios()

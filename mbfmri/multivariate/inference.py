"""Tests of the difference between a signal's score and its surrogates' scores."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
lazy from scipy import special

from mbfmri.multivariate.scoring import RegionScores
from mbfmri.multivariate.settings import MultivariateSettings
from mbfmri.multivariate.surrogates import select_donors
from mbfmri.stats.holm import adjust_holm

ALPHA = 0.05
NO_DONOR = -1
_TIE_TOLERANCE = 1e-6  # relative to the largest score


def compute_rank_p(scores: np.ndarray) -> float:
    """Rank a signal's score among the surrogates'. `scores` has the shape (2, n_surrogates)."""
    if np.isnan(scores).any():
        return np.nan
    reaches_signal = scores[1] >= scores[0] - _TIE_TOLERANCE * np.abs(scores).max()
    return (1 + reaches_signal.sum()) / (1 + len(reaches_signal))


def compute_prevalence_bound(all_scores: Sequence[np.ndarray]) -> float:
    """Bound the proportion of the population that has the information (Allefeld et al. 2016).

    Parameters
    ----------
    all_scores : sequence of arrays of shape (2, n_surrogates)
        Each participant's scores.

    Returns
    -------
    float
        The lower 95% confidence bound from the minimum statistic. 0 if the minimum is not significant.
    """
    # The observed value is the signal's score in one pair, since a mean over pairs with different trials
    # would vary less than a surrogate's score. Centring on all values keeps them exchangeable.
    distributions = []
    for scores in all_scores:
        values = np.append(scores[0, 0], scores[1])
        distributions.append(values - values.mean())
    minimum = min(values[0] for values in distributions)
    # The geometric mean is the root of the exact p-value over all combinations of the participants' values.
    root_p = np.exp(np.mean([np.log(np.mean(values >= minimum)) for values in distributions]))
    root_alpha = ALPHA ** (1 / len(all_scores))
    if root_p >= root_alpha:
        return 0.0
    return float((root_alpha - root_p) / (1 - root_p))


def compute_jackknife_se(differences: Sequence[np.ndarray], donors: Sequence[np.ndarray]) -> float:
    """Compute the standard error of the mean over participants of their mean differences.

    A participant's signal is also the others' surrogate, so their differences are not independent. The
    jackknife leaves each participant out in both roles. Without donors it gives the usual standard error.

    Parameters
    ----------
    differences : sequence of arrays of shape (n_surrogates,)
        Each participant's signal score less each surrogate's score.
    donors : sequence of int arrays of shape (n_surrogates,)
        The index of the participant whom each surrogate comes from, or `NO_DONOR`.
    """
    participant_count = len(differences)
    means = np.array([values.mean() for values in differences])
    # Row i holds participant i's mean difference when each participant in turn is no surrogate.
    reduced_means = np.repeat(means[:, None], participant_count, axis=1)
    for row, values, indices in zip(reduced_means, differences, donors):
        has_donor = indices != NO_DONOR
        if len(values) > 1:
            row[indices[has_donor]] = (values.sum() - values[has_donor]) / (len(values) - 1)
    estimates = (reduced_means.sum(axis=0) - means) / (participant_count - 1)
    return float(np.sqrt((participant_count - 1) * estimates.var()))


def run_score_test(
    all_scores: Sequence[np.ndarray], donors: Sequence[np.ndarray] | None = None
) -> dict[str, float]:
    """Test whether signals score above their surrogates, in one tail.

    Parameters
    ----------
    all_scores : sequence of arrays of shape (2, n_surrogates)
        Each participant's scores. A participant with NaN is left out.
    donors : sequence of int arrays of shape (n_surrogates,), optional
        If the surrogates are other participants' signals, their indices in `all_scores`.

    Returns
    -------
    dict
        ``n``, ``score``, ``se``, ``t``, ``df``, ``p`` and ``prevalence``. A single participant has no t, and
        the p of `compute_rank_p`.
    """
    included = [index for index, scores in enumerate(all_scores) if np.isfinite(scores).all()]
    differences = [all_scores[index][0] - all_scores[index][1] for index in included]
    result = dict.fromkeys(["score", "se", "t", "df", "p", "prevalence"], np.nan) | {"n": len(included)}
    if len(included) == 0:
        return result
    result["score"] = np.mean([values.mean() for values in differences])
    if len(included) == 1:
        return result | {"p": compute_rank_p(all_scores[included[0]])}

    included_donors = [np.full(len(values), NO_DONOR) for values in differences]
    if donors is not None:
        new_indices = np.full(len(all_scores), NO_DONOR)
        new_indices[included] = np.arange(len(included))
        included_donors = [new_indices[donors[index]] for index in included]
    se = compute_jackknife_se(differences, included_donors)
    t = result["score"] / se if se > 0 else np.nan
    df = len(included) - 1
    prevalence = compute_prevalence_bound([all_scores[index] for index in included])
    return result | {"se": se, "t": t, "df": df, "p": special.stdtr(df, -t), "prevalence": prevalence}


def tabulate_participants(scores_by_participant: Mapping[str, Mapping[str, RegionScores]]) -> pd.DataFrame:
    """Tabulate `ParticipantData.score_regions`, with a row for each participant and region."""
    rows = []
    for participant_id, scores_by_region in scores_by_participant.items():
        for region, result in scores_by_region.items():
            signal_score, surrogate_score = result.scores.mean(axis=1)
            row = {
                "participant_id": participant_id,
                "region": region,
                "score": signal_score - surrogate_score,
                "p": compute_rank_p(result.scores),
                "signal_score": signal_score,
                "surrogate_score": surrogate_score,
                "score_without_mean": np.mean(result.scores_without_mean[0] - result.scores_without_mean[1]),
                "accuracy": result.accuracy,
                "n_features": result.feature_count,
            }
            rows.append(row)
    return pd.DataFrame(rows)


def run_region_tests(
    scores_by_participant: Mapping[str, Mapping[str, RegionScores]], settings: MultivariateSettings
) -> pd.DataFrame:
    """Test each region with and without its mean, and correct for the number of regions by Holm's method.

    The participants must be in the order that `collect_surrogates` was given.
    """
    rows = []
    for region in next(iter(scores_by_participant.values())):
        results = [scores_by_region[region] for scores_by_region in scores_by_participant.values()]
        donors = None
        if settings.surrogates == "participants":
            donors = [
                select_donors(index, len(results), settings.surrogate_count)[result.surrogate_indices]
                for index, result in enumerate(results)
            ]
        row = {"region": region} | run_score_test([result.scores for result in results], donors)
        without_mean = run_score_test([result.scores_without_mean for result in results], donors)
        rows.append(row | {f"{key}_without_mean": without_mean[key] for key in ("score", "t", "p")})
    tests = pd.DataFrame(rows)
    tests["p_corrected"] = adjust_holm(tests["p"])
    return tests

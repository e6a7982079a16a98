"""Null residuals for sign flips that keep each participant's error variance.

Sign flips of the null model's residuals are a wild bootstrap (Davidson and Flachaire 2008; Zhu et al.
2007). Least-squares residuals spread a noisy participant's error over the others, so their flips
understate the heteroscedasticity and the test is liberal. Here the null model is fitted by weighted
least squares, with each row's variance pooled over features, and each residual is divided by
sqrt(1 - leverage). The weights affect only the null distribution, not the estimates.
"""

from dataclasses import dataclass, replace

import numpy as np

from mbfmri.stats.linear import Chunk, Hypothesis, Sample, iterate_chunks
from mbfmri.stats.partition import partition_features

_MAX_PARTITION_COUNT = 128
_MIN_PARTITION_FEATURES = 100
_MAX_SAMPLED_FEATURES = 384
_PRIOR_FEATURE_COUNT = 4  # the prior's weight, which keeps the estimate stable in a few features
_ITERATION_COUNT = 4


@dataclass(frozen=True, eq=False)
class RowVariances:
    """The relative error variance of each row of a model, in each partition of a search region.

    Attributes
    ----------
    variances : array of shape (n_partitions, n_rows)
        Relative to the inverse of the sample's weights.
    partition_index : int array of shape (n_features,)
        The partition of each of the sample's features.
    """

    variances: np.ndarray
    partition_index: np.ndarray


def compute_weighted_residuals(
    nuisance: np.ndarray, chunk: Chunk, variances: np.ndarray, partition_index: np.ndarray
) -> np.ndarray:
    """Fit the null model by weighted least squares, and return residuals adjusted for leverage.

    Parameters
    ----------
    nuisance : array of shape (n_rows, k)
        An orthonormal basis of the null model.
    chunk
        The data.
    variances : array of shape (n_partitions, n_rows)
    partition_index : int array of shape (n_features,)

    Returns
    -------
    array of shape (n_features, n_rows)
        In the data's units; 0 where a row is missing.
    """
    weights = chunk.weights / variances.T.take(partition_index, axis=1).T
    keys = chunk.pattern_indices * len(variances) + partition_index
    _, first_features, pattern_indices = np.unique(keys, return_index=True, return_inverse=True)
    weighted_basis = weights[first_features, :, None] * nuisance
    inverse_gram = np.linalg.inv(nuisance.T @ weighted_basis)
    leverage = ((weighted_basis @ inverse_gram) * nuisance).sum(axis=2)
    scale = 1 / np.sqrt((1 - leverage).clip(1e-8))
    weighted_chunk = replace(chunk, weights=weights, pattern_indices=pattern_indices)
    _, residuals = weighted_chunk.fit_basis(nuisance, inverse_gram)
    return residuals * weighted_chunk.expand_patterns(scale * (weights[first_features] > 0)).T


def estimate_pooled_variances(
    hypothesis: Hypothesis, sample: Sample, prior: np.ndarray | None = None
) -> np.ndarray:
    """Estimate each row's relative error variance under the null model, pooled over features.

    Parameters
    ----------
    hypothesis, sample
        The model, and features in which it is testable.
    prior : array of shape (n_rows,), optional
        The variances to shrink towards. By default they are equal.

    Returns
    -------
    array of shape (n_rows,)
    """
    if prior is None:
        prior = np.ones(len(hypothesis.rows))
    feature_count = len(sample.features)
    sampled_count = min(feature_count, _MAX_SAMPLED_FEATURES)
    sampled = sample.select_features(np.arange(sampled_count) * feature_count // sampled_count)
    sampled_chunks = list(iterate_chunks(hypothesis, sampled))
    nuisance = hypothesis.nuisance
    counts = np.sum([(chunk.weights > 0).sum(axis=0) for chunk in sampled_chunks], axis=0)
    data_weight = counts / (counts + _PRIOR_FEATURE_COUNT)

    variances = prior
    for _ in range(_ITERATION_COUNT):
        sums = np.zeros(len(prior))
        for chunk in sampled_chunks:
            partition_index = np.zeros(len(chunk.values), int)
            residuals = compute_weighted_residuals(nuisance, chunk, variances[None], partition_index)
            squares = chunk.weights * residuals**2 / variances
            # Each feature counts equally, whatever its own scale.
            feature_scale = squares.sum(axis=1) / (chunk.weights > 0).sum(axis=1)
            sums += (squares / feature_scale[:, None]).sum(axis=0)
        # The lower bound applies to rows with a leverage of 1, whose residuals are 0.
        ratios = (sums / counts.clip(1)).clip(0.05)
        variances = (variances * ratios) ** data_weight * prior ** (1 - data_weight)
    return variances


def estimate_row_variances(
    hypothesis: Hypothesis, sample: Sample, coordinates: np.ndarray, prior: np.ndarray
) -> RowVariances:
    """Estimate the rows' variances in compact partitions of a search region, since they vary in space.

    Parameters
    ----------
    hypothesis, sample
        The model, and the features of one search region.
    coordinates : array of shape (n_features, n_dimensions)
        The locations of those features.
    prior : array of shape (n_rows,)
        The variances pooled over the whole map.

    Returns
    -------
    RowVariances
    """
    partitions = partition_features(coordinates, _MAX_PARTITION_COUNT, _MIN_PARTITION_FEATURES)
    partition_index = np.empty(len(sample.features), int)
    variances = []
    for index, features in enumerate(partitions):
        partition_index[features] = index
        variances.append(estimate_pooled_variances(hypothesis, sample.select_features(features), prior))
    return RowVariances(np.array(variances), partition_index)

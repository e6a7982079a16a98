"""Null distributions of the maximum peak, cluster and TFCE value, which control the family-wise error rate.

A null distribution is an array of shape (n_maps, n_statistics, n_regions, 2). Its second axis follows
`STATISTICS`, and its last holds the maxima for positive and then for negative z.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from mbfmri.parallel import get_worker_count, parallel_map
from mbfmri.stats.adjacency import Adjacency
from mbfmri.stats.clusters import ExcursionSets, measure_largest_clusters
from mbfmri.stats.heteroscedasticity import RowVariances
from mbfmri.stats.linear import Hypothesis, Sample
from mbfmri.stats.permutation import NullMaps, Permutations, prepare_null_maps
from mbfmri.stats.tfce import compute_max_tfce

STATISTICS = ("peak", "cluster_size", "cluster_mass", "tfce")
TAIL_SIGNS = {"both": (1, -1), "positive": (1,), "negative": (-1,)}

_SIGN_INDICES = {1: 0, -1: 1}
# Null maps are computed in single precision, and a permutation that ties with the data must count.
_RELATIVE_TIE_TOLERANCE = 2e-4
_ABSOLUTE_TIE_TOLERANCE = 1e-6
_RELATIVE_AREA_TOLERANCE = 1e-9  # for sums of areas in different orders
_BATCH_SIZE = 256
_TFCE_BATCH_SIZE = 32
_ROBUST_BATCH_SIZE = 8
_TASKS_PER_WORKER = 8


@dataclass(frozen=True, eq=False)
class SearchRegions:
    """The regions over which maxima are taken, and the definition of their clusters.

    Attributes
    ----------
    adjacency : Adjacency
        The neighbours of the features.
    masks : bool array of shape (n_features, n_regions)
        The first region holds every feature.
    threshold : float
        The cluster-forming |z|.
    tfce_signs : tuple of int
        The signs of z for which TFCE is computed; by default neither.
    """

    adjacency: Adjacency
    masks: np.ndarray
    threshold: float
    tfce_signs: tuple[int, ...] = ()

    @property
    def excursion_threshold(self) -> float:
        """The |z| below which a feature can affect only the peak statistic."""
        return 0.0 if self.tfce_signs else self.threshold

    def compute_max_statistics(self, excursions: ExcursionSets) -> np.ndarray:
        """Compute the maximum of each of `STATISTICS` in sparse maps.

        Parameters
        ----------
        excursions
            The maps, thresholded at `excursion_threshold`.

        Returns
        -------
        array of shape (n_maps, n_statistics, n_regions, 2)
            TFCE is 0 for a sign that is not in `tfce_signs`.
        """
        sizes, masses = measure_largest_clusters(excursions, self.adjacency, self.masks, self.threshold)
        tfce = np.zeros_like(sizes)
        if self.tfce_signs:
            for map_index, count in enumerate(excursions.counts):
                features = excursions.features[map_index, :count]
                tfce[map_index] = self._compute_max_tfce(features, excursions.z[map_index, :count])
        return np.stack([excursions.peaks, sizes, masses, tfce], axis=1)

    def compute_map_statistics(self, z: np.ndarray) -> np.ndarray:
        """Apply `compute_max_statistics` to dense maps `z`, shape (n_maps, n_features)."""
        return self.compute_max_statistics(ExcursionSets.from_maps(z, self.masks, self.excursion_threshold))

    def _compute_max_tfce(self, features: np.ndarray, z: np.ndarray) -> np.ndarray:
        maxima = np.zeros((self.masks.shape[1], 2))
        sign_indices = [_SIGN_INDICES[sign] for sign in self.tfce_signs]
        for region in range(len(maxima)):
            selection = self.masks[features, region] if region else slice(None)  # a slice copies nothing
            maxima[region, sign_indices] = compute_max_tfce(
                features[selection], z[selection], self.tfce_signs, self.adjacency
            )
        return maxima


def compute_permutation_null(
    hypothesis: Hypothesis,
    sample: Sample,
    observed_z: np.ndarray,
    permutations: Permutations,
    regions: SearchRegions,
    robust: bool = False,
    label: str | None = None,
    row_variances: RowVariances | None = None,
) -> np.ndarray:
    """Compute the permutation distribution of the maximum statistics.

    Parameters
    ----------
    hypothesis, sample
        The model, and features in which it is testable.
    observed_z : array of shape (n_features,)
    permutations
        All regions share them.
    regions
        The regions over which maxima are taken.
    robust, row_variances
        As for `prepare_null_maps`.
    label
        The title of a progress bar.

    Returns
    -------
    array of shape (n_maps, n_statistics, n_regions, 2)
        The first map is the observed one. It does not depend on the number of workers.
    """
    batch_size = _BATCH_SIZE
    if robust:
        batch_size = _ROBUST_BATCH_SIZE
    elif regions.tfce_signs:
        batch_size = _TFCE_BATCH_SIZE
    # Batches are the same for any number of workers, and so is the rounding within them.
    batches = [slice(start, start + batch_size) for start in range(0, len(permutations.table), batch_size)]
    batches_per_task = max(1, len(batches) // (_TASKS_PER_WORKER * get_worker_count()))
    tasks = batched(batches, batches_per_task, strict=False)

    null_maps = prepare_null_maps(hypothesis, sample, robust, row_variances)
    permuted = parallel_map(partial(_compute_batch_maxima, null_maps, permutations, regions), tasks, label)
    null = np.concatenate([regions.compute_map_statistics(observed_z[None]), *permuted])
    if permutations.is_exhaustive and not permutations.is_shuffled:
        # Negating a sign flip negates t, and leaves F unchanged.
        negated = null[..., ::-1] if hypothesis.is_signed else null
        null = np.concatenate([null, negated])
    return null


def _compute_batch_maxima(
    null_maps: NullMaps, permutations: Permutations, regions: SearchRegions, batches: tuple[slice, ...]
) -> np.ndarray:
    maxima = []
    for batch in batches:
        excursions = null_maps(permutations, batch, regions.masks, regions.excursion_threshold)
        maxima.append(regions.compute_max_statistics(excursions))
        del excursions  # so that the next batch reuses its memory
    return np.concatenate(maxima)


def get_null_maxima(null: np.ndarray, statistic: str, region_index: int, tail: str) -> np.ndarray:
    """Get the null distribution of one statistic's maximum over a region and the tested signs.

    Parameters
    ----------
    null : array of shape (n_maps, n_statistics, n_regions, 2)
    statistic
        One of `STATISTICS`.
    region_index
        The search region.
    tail
        A key of `TAIL_SIGNS`.

    Returns
    -------
    array of shape (n_maps,)
        In ascending order.
    """
    return np.sort(_select_maxima(null, statistic, region_index, tail))


def _select_maxima(null: np.ndarray, statistic: str, region_index: int, tail: str) -> np.ndarray:
    maxima_by_sign = null[:, STATISTICS.index(statistic), region_index]
    sign_indices = [_SIGN_INDICES[sign] for sign in TAIL_SIGNS[tail]]
    return maxima_by_sign[:, sign_indices].max(axis=1)


def compute_corrected_p(
    null: np.ndarray,
    statistic: str,
    region_index: int,
    tail: str,
    values: np.ndarray,
    family: Sequence[int] = (),
) -> np.ndarray:
    """Compute family-wise p-values: the fraction of the null maxima that reach each value.

    Regions whose statistics have different units, such as cortex and subcortex, cannot share a maximum.
    Each value then gets a p within its own region, which is referred to the null distribution of the
    regions' smallest p (Westfall and Young 1993).

    Parameters
    ----------
    null, statistic, region_index, tail
        As for `get_null_maxima`.
    values
        Observed values of the statistic, positive in the tested direction.
    family
        The indices of the regions that are corrected together with this one.

    Returns
    -------
    array of the shape of `values`
        At least 1 / n_maps.
    """
    if statistic == "cluster_size":
        values = values * (1 - _RELATIVE_AREA_TOLERANCE)
    else:
        values = values - (_RELATIVE_TIE_TOLERANCE * np.abs(values) + _ABSOLUTE_TIE_TOLERANCE)
    counts = _count_exceedances(get_null_maxima(null, statistic, region_index, tail), values)
    min_counts = _compute_min_counts(null, statistic, {region_index, *family}, tail)
    family_counts = np.bincount(min_counts, minlength=len(null) + 1).cumsum()
    return family_counts[counts].clip(1) / len(null)


def compute_critical_value(
    null: np.ndarray, statistic: str, region_index: int, tail: str, alpha: float, family: Sequence[int] = ()
) -> float | None:
    """Compute the value that a statistic must exceed for `compute_corrected_p` to be at most `alpha`.

    Parameters
    ----------
    null, statistic, region_index, tail, family
        As for `compute_corrected_p`.
    alpha
        The family-wise error rate.

    Returns
    -------
    float or None
        None if there are too few null maps for any value to be significant.
    """
    rejection_count = int(alpha * len(null) + 1e-9)
    min_counts = np.sort(_compute_min_counts(null, statistic, {region_index, *family}, tail))
    exceedance_count = min_counts[rejection_count] - 1
    if rejection_count == 0 or exceedance_count == 0:
        return None
    return float(get_null_maxima(null, statistic, region_index, tail)[-1 - exceedance_count])


def _count_exceedances(sorted_maxima: np.ndarray, values: np.ndarray) -> np.ndarray:
    return len(sorted_maxima) - np.searchsorted(sorted_maxima, values)


def _compute_min_counts(null: np.ndarray, statistic: str, region_indices: set[int], tail: str) -> np.ndarray:
    """Compute the smallest p over some regions in each null map, times n_maps; shape (n_maps,)."""
    counts = []
    for region_index in region_indices:
        maxima = _select_maxima(null, statistic, region_index, tail)
        counts.append(_count_exceedances(np.sort(maxima), maxima))
    return np.min(counts, axis=0)

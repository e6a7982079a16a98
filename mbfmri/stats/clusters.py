"""Clusters of suprathreshold features: all those of an observed map, and the largest of each null map."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from scipy import sparse

from mbfmri.jit import compile_kernel
from mbfmri.stats.adjacency import Adjacency

# Rows that are a power of two apart in memory would compete for the same cache lines.
_ROW_PADDING = 17


def label_clusters(
    values: np.ndarray, threshold: float, adjacency: Adjacency
) -> tuple[np.ndarray, np.ndarray]:
    """Label the connected sets of features above a threshold, and find their local maxima.

    Parameters
    ----------
    values : array of shape (n_features,)
        NaN for a feature outside the search region.
    threshold
        The cluster-forming threshold, in the units of `values`.
    adjacency
        The neighbours of the features.

    Returns
    -------
    labels : int array of shape (n_features,)
        Clusters are numbered from 1 in the order of their first feature. 0 is no cluster.
    is_local_maximum : bool array of shape (n_features,)
        Whether a feature is in a cluster, and has no higher neighbour.
    """
    is_above = values > threshold
    features = np.flatnonzero(is_above)
    neighbors = adjacency.get_neighbors(features)
    is_edge = (neighbors >= 0) & is_above[neighbors]

    # The graph's nodes are indices into `features`.
    sources = np.nonzero(is_edge)[0]
    targets = np.searchsorted(features, neighbors[is_edge])
    graph = sparse.csr_array(
        (np.ones(len(sources), bool), (sources, targets)), (len(features), len(features))
    )
    _, components = sparse.csgraph.connected_components(graph, directed=False)
    labels = np.zeros(len(values), int)
    labels[features] = components + 1

    highest_neighbors = values[neighbors].max(axis=1, where=is_edge, initial=-np.inf)
    is_local_maximum = np.zeros(len(values), bool)
    is_local_maximum[features] = values[features] >= highest_neighbors
    return labels, is_local_maximum


@dataclass(frozen=True, eq=False)
class ExcursionSets:
    """A sparse form of z maps: their extremes, and the features whose |z| is above a threshold.

    Attributes
    ----------
    peaks : float32 array of shape (n_maps, n_regions, 2)
        The maximum of z, and of -z, in each search region.
    counts : int array of shape (n_maps,)
        The number of filled entries in each row of `features` and `z`.
    features : int32 array of shape (n_maps, capacity)
        The indices of the suprathreshold features, in ascending order.
    z : float32 array of shape (n_maps, capacity)
        Their z scores.
    """

    peaks: np.ndarray
    counts: np.ndarray
    features: np.ndarray
    z: np.ndarray

    @classmethod
    def allocate(cls, map_count: int, region_count: int, capacity: int) -> Self:
        """Allocate empty sets that can hold `capacity` features of each map."""
        shape = (map_count, capacity + _ROW_PADDING)
        return cls(
            peaks=np.full((map_count, region_count, 2), -np.inf, np.float32),
            counts=np.zeros(map_count, np.int64),
            features=np.empty(shape, np.int32),
            z=np.empty(shape, np.float32),
        )

    @classmethod
    def from_maps(cls, z: np.ndarray, region_masks: np.ndarray, threshold: float) -> Self:
        """Threshold dense maps.

        Parameters
        ----------
        z : array of shape (n_maps, n_features)
        region_masks : bool array of shape (n_features, n_regions)
        threshold
            The lower bound on |z|.

        Returns
        -------
        ExcursionSets
        """
        is_above = np.abs(z) > threshold
        counts = is_above.sum(axis=1)
        excursions = cls.allocate(len(z), region_masks.shape[1], int(counts.max()))
        excursions.counts[:] = counts
        is_filled = excursions.is_filled
        excursions.features[is_filled] = np.nonzero(is_above)[1]
        excursions.z[is_filled] = z[is_above]
        for region_index, region_mask in enumerate(region_masks.T):
            region_z = z[:, region_mask]
            excursions.peaks[:, region_index, 0] = region_z.max(axis=1, initial=-np.inf)
            excursions.peaks[:, region_index, 1] = -region_z.min(axis=1, initial=np.inf)
        return excursions

    @property
    def is_filled(self) -> np.ndarray:
        """Which entries of `features` and `z` hold a feature, shape (n_maps, capacity)."""
        return np.arange(self.z.shape[1]) < self.counts[:, None]

    def reserve_capacity(self, feature_count: int) -> Self:
        """Return these sets, reallocated if necessary so that every map can take `feature_count` more."""
        capacity = self.z.shape[1]
        if self.counts.max() + feature_count <= capacity:
            return self
        padding = ((0, 0), (0, capacity + feature_count))
        return replace(self, features=np.pad(self.features, padding), z=np.pad(self.z, padding))

    def truncate_maps(self, map_count: int) -> Self:
        """Return the sets of the first `map_count` maps."""
        maps = slice(map_count)
        return type(self)(self.peaks[maps], self.counts[maps], self.features[maps], self.z[maps])


def measure_largest_clusters(
    excursions: ExcursionSets, adjacency: Adjacency, region_masks: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Measure the largest cluster of each map, search region and sign. Clusters end at a region's edge.

    Parameters
    ----------
    excursions
        The maps, thresholded at `threshold` or lower.
    adjacency
        The neighbours of the features.
    region_masks : bool array of shape (n_features, n_regions)
    threshold
        The cluster-forming |z|.

    Returns
    -------
    max_sizes, max_masses : arrays of shape (n_maps, n_regions, 2)
        For positive and then negative z. A size counts features, and a mass sums ``|z| - threshold``.
        Both weight the vertices of a mesh by their areas.
    """
    max_sizes = np.zeros(excursions.peaks.shape)
    max_masses = np.zeros(excursions.peaks.shape)
    unvisited_z = np.zeros(adjacency.size, np.float32)
    seeds, queue = np.empty((2, excursions.z.shape[1]), np.int64)
    _flood_fill(
        excursions.counts, excursions.features, excursions.z, *adjacency.table, region_masks,
        float(threshold), unvisited_z, seeds, queue, max_sizes, max_masses,
    )  # fmt: skip
    return max_sizes, max_masses


@compile_kernel(_nrt=False)
def _flood_fill(
    counts: np.ndarray, features: np.ndarray, z: np.ndarray, positions: np.ndarray, offsets: np.ndarray,
    sizes: np.ndarray, row_stride: int, region_masks: np.ndarray, threshold: float, unvisited_z: np.ndarray,
    seeds: np.ndarray, queue: np.ndarray, max_sizes: np.ndarray, max_masses: np.ndarray,
) -> None:  # fmt: skip
    """Search each cluster breadth-first. Visiting a position resets `unvisited_z` to 0 for the next map."""
    for map_index in range(len(counts)):
        for region in range(region_masks.shape[1]):
            seed_count = 0
            for entry in range(counts[map_index]):
                if abs(z[map_index, entry]) > threshold and region_masks[features[map_index, entry], region]:
                    seeds[seed_count] = positions[features[map_index, entry]]
                    unvisited_z[seeds[seed_count]] = z[map_index, entry]
                    seed_count += 1

            for seed_index in range(seed_count):
                seed = seeds[seed_index]
                seed_z = unvisited_z[seed]
                if seed_z == 0:
                    continue
                queue[0] = seed
                unvisited_z[seed] = 0
                size = sizes[seed * row_stride]
                mass = size * (abs(seed_z) - threshold)
                head = 0
                tail = 1
                while head < tail:
                    position = queue[head]
                    for column in range(offsets.shape[1]):
                        neighbor = position + offsets[position * row_stride, column]
                        if unvisited_z[neighbor] * seed_z > 0:
                            size += sizes[neighbor * row_stride]
                            mass += sizes[neighbor * row_stride] * (abs(unvisited_z[neighbor]) - threshold)
                            unvisited_z[neighbor] = 0
                            queue[tail] = neighbor
                            tail += 1
                    head += 1
                side = np.int64(seed_z < 0)
                if size > max_sizes[map_index, region, side]:
                    max_sizes[map_index, region, side] = size
                if mass > max_masses[map_index, region, side]:
                    max_masses[map_index, region, side] = mass

"""Which features are neighbours, and their areas. This is all that clusters and TFCE know of a space."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

FACE_COUNT = 6
_FLOAT32_EXPONENT_BIAS = 127


class NeighborTable(NamedTuple):
    """An `Adjacency` as one numba type, so that each kernel serves grids and meshes.

    The row of a position is ``position * row_stride``. A grid has one row, which stays in the CPU cache.

    Attributes
    ----------
    positions : int32 array of shape (n_features,)
    offsets : int32 array of shape (n_rows, n_neighbors)
    sizes : float64 array of shape (n_rows,)
        What a feature adds to the size of its cluster: its area, or 1.
    row_stride : int
        0 or 1.
    """

    positions: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    row_stride: int


class Stencil(NamedTuple):
    """The neighbours that all voxels of a grid share, as the bits of a mask. Any other graph has none.

    Attributes
    ----------
    distances : int array of shape (n_neighbors / 2,)
        Bit ``2 * i`` is the neighbour at the offset ``distances[i]``, and bit ``2 * i + 1`` the opposite one.
        The neighbours that share a face with the voxel come first.
    adjacent_masks : uint32 array of shape (FACE_COUNT,)
        For each of the first bits, the later bits whose neighbours are adjacent to its own.
    offset_by_exponent : int array of shape (256,)
        The offset of each bit, indexed by the biased exponent of its value as a float32. Others are 0.
    """

    distances: np.ndarray
    adjacent_masks: np.ndarray
    offset_by_exponent: np.ndarray


@dataclass(frozen=True, eq=False)
class Adjacency:
    """The neighbour relation of a space's features, in a form that needs no bounds check.

    Each feature has a position in a flat work array, and its neighbours are the features at that position
    plus its offsets. Each such position is within the array, but may hold no feature.

    Attributes
    ----------
    positions : int array of shape (n_features,)
    offsets : int array of shape (n_neighbors,) or (size, n_neighbors)
        The voxels of a grid share their offsets. In any other graph each position has a row, padded with 0.
    size : int
        The length of the work array.
    areas : array of shape (n_features,), or None
        The areas of a mesh's vertices in mm², which weight their clusters. With None, features are counted.
    """

    positions: np.ndarray
    offsets: np.ndarray
    size: int
    areas: np.ndarray | None = None

    @classmethod
    def from_edges(cls, edges: np.ndarray, feature_count: int, areas: np.ndarray | None = None) -> Self:
        """Create the adjacency of an undirected graph.

        Parameters
        ----------
        edges : int array of shape (n_edges, 2)
            Pairs of feature indices, in either order. Duplicates, and pairs with a negative index, are
            ignored. Parcels have no edges.
        feature_count
            The number of features.
        areas : array of shape (n_features,), optional
            In mm².

        Returns
        -------
        Adjacency
        """
        edges = edges[(edges >= 0).all(axis=1)].astype(np.int64)
        directed_edges = np.concatenate([edges, edges[:, ::-1]])
        edge_keys = np.unique(directed_edges[:, 0] * feature_count + directed_edges[:, 1], sorted=True)
        sources, targets = np.divmod(edge_keys, feature_count)
        columns = np.arange(len(sources)) - np.searchsorted(sources, sources)
        offsets = np.zeros((feature_count, columns.max(initial=0) + 1), np.int32)
        offsets[sources, columns] = targets - sources
        return cls(np.arange(feature_count), offsets, feature_count, areas)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join graphs that have no edge between them, such as two hemispheres and the subcortex.

        Parameters
        ----------
        parts
            At least one graph, in the order of their features.

        Returns
        -------
        Adjacency
            It has areas only if every part has.
        """
        if len(parts) == 1:
            return parts[0]
        edges = []
        feature_count = 0
        for part in parts:
            neighbors = part.get_neighbors(np.arange(len(part.positions)))
            is_edge = neighbors >= 0
            edges.append(np.column_stack([np.nonzero(is_edge)[0], neighbors[is_edge]]) + feature_count)
            feature_count += len(part.positions)
        part_areas = [part.areas for part in parts if part.areas is not None]
        areas = np.concatenate(part_areas) if len(part_areas) == len(parts) else None
        return cls.from_edges(np.concatenate(edges), feature_count, areas)

    @cached_property
    def table(self) -> NeighborTable:
        """The form that the kernels take."""
        offsets = np.atleast_2d(self.offsets).astype(np.int32)
        sizes = np.ones(len(offsets))
        if self.areas is not None:
            sizes[self.positions] = self.areas
        return NeighborTable(self.positions.astype(np.int32), offsets, sizes, self.offsets.ndim - 1)

    @cached_property
    def stencil(self) -> Stencil:
        """The shared offsets, as bits."""
        shared_offsets = self.offsets if self.offsets.ndim == 1 else np.zeros(0, int)
        distances = shared_offsets[shared_offsets > 0].astype(np.int64)
        # A neighbour that shares a face is adjacent to the most other neighbours.
        degrees = np.isin(distances[:, None] - shared_offsets, shared_offsets).sum(axis=1)
        distances = distances[np.argsort(-degrees, kind="stable")]
        offsets = np.column_stack([distances, -distances]).ravel()
        bit_indices = np.arange(len(offsets))

        is_later_neighbor = np.triu(np.isin(offsets[:FACE_COUNT, None] - offsets, offsets))
        adjacent_masks = np.zeros(FACE_COUNT, np.uint32)
        adjacent_masks[: len(offsets)] = is_later_neighbor @ (1 << bit_indices)
        offset_by_exponent = np.zeros(256, np.int64)
        offset_by_exponent[_FLOAT32_EXPONENT_BIAS + bit_indices] = offsets
        return Stencil(distances, adjacent_masks, offset_by_exponent)

    def get_neighbors(self, features: np.ndarray) -> np.ndarray:
        """Get the neighbours of some features.

        Parameters
        ----------
        features : int array of shape (n,)
            Feature indices.

        Returns
        -------
        int array of shape (n, n_neighbors)
            Feature indices, with -1 where a neighbour is outside the space. There is at least one column.
        """
        feature_by_position = np.full(self.size, -1, np.int32)
        feature_by_position[self.positions] = np.arange(len(self.positions))
        positions = self.positions[features]
        offsets = self.offsets if self.offsets.ndim == 1 else self.offsets[positions]
        return np.where(offsets != 0, feature_by_position[positions[:, None] + offsets], np.int32(-1))

"""Threshold-free cluster enhancement (Smith and Nichols 2009), integrated exactly.

A feature's TFCE value is the integral of ``extent(h) ** E * h ** 2`` from 0 to its height. The extent
changes only at the heights of features, so one pass in descending order gives the integral with no step size.
On a grid the extent counts voxels and E is 0.5. On a mesh it is an area in mm² and E is 1, as in Connectome
Workbench.

A feature joins the clusters of its higher neighbours, and two of those that are adjacent to each other are in
one cluster already. In a smooth volume, that leaves one or two of a voxel's 18 neighbours to look up.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mbfmri.jit import compile_kernel
from mbfmri.stats.adjacency import FACE_COUNT, Adjacency

_compile = compile_kernel(error_model="numpy", _nrt=False)
# Unlike constants, which numba widens to 64 bits, these keep eight masks in a vector register.
_BIT_VALUES = np.uint32(1) << np.arange(32, dtype=np.uint32)
_POSITIONS_PER_BLOCK = 2048  # so that a block stays in the CPU cache


def compute_tfce(z: np.ndarray, adjacency: Adjacency) -> np.ndarray:
    """Compute the signed TFCE of a map. Positive and negative values are enhanced separately.

    Parameters
    ----------
    z : array of shape (n_features,)
    adjacency
        The neighbours of the features.

    Returns
    -------
    array of shape (n_features,)
    """
    features = np.arange(len(z), dtype=np.int32)
    value_by_position = np.zeros(adjacency.size)
    signs = (1, -1)
    for sign, (positions, values) in zip(signs, _enhance_signs(features, z, signs, adjacency)):
        value_by_position[positions] = sign * values
    return value_by_position[adjacency.positions]


def compute_max_tfce(
    features: np.ndarray, z: np.ndarray, signs: Sequence[int], adjacency: Adjacency
) -> list[float]:
    """Compute the largest TFCE of each sign in a sparse map.

    Parameters
    ----------
    features : int32 array of shape (n,)
        Feature indices. All other features count as 0.
    z : array of shape (n,)
        Their values.
    signs
        1, -1 or both.
    adjacency
        The neighbours of the features.

    Returns
    -------
    list of float
        One unsigned value for each of `signs`.
    """
    return [values.max(initial=0) for _, values in _enhance_signs(features, z, signs, adjacency)]


def _enhance_signs(
    features: np.ndarray, z: np.ndarray, signs: Sequence[int], adjacency: Adjacency
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each of `signs`, the positions of the features with that sign and their unsigned TFCE."""
    table = adjacency.table
    stencil = adjacency.stencil
    z = z.astype(np.float32, copy=False)
    z_by_position = np.zeros(adjacency.size, np.float32)
    keys = np.empty(len(features), np.int64)
    positive_stop, negative_start = _pack_keys(
        features, z, z.view(np.int32), table.positions, z_by_position, keys
    )
    links = np.empty(adjacency.size, np.uint16)
    block_masks = np.zeros(_POSITIONS_PER_BLOCK, np.uint32)
    _find_links(z_by_position, stencil.distances, _BIT_VALUES, stencil.adjacent_masks, block_masks, links)

    for sign in signs:
        sign_keys = keys[:positive_stop] if sign > 0 else keys[negative_start:]
        sign_keys.view(np.float64).sort()  # the same order, and faster than for integers
        positions = sign_keys.view(np.uint32)[::2] ^ np.uint32(0 if sign > 0 else 0xFFFFFFFF)
        heights = sign_keys.view(np.float32)[1::2]
        count = len(positions)
        labels = np.zeros(adjacency.size, np.uint32)
        parents, peak_counts, roots = np.empty((3, count + 1), np.uint32)
        merges = np.empty((count + 1, 3), np.uint32)
        cluster_count = _join_clusters(
            positions, links, stencil.offset_by_exponent, table.offsets, table.row_stride, labels, parents,
            peak_counts, roots, merges,
        )  # fmt: skip

        extents = np.zeros(cluster_count + 1)
        latest_members = np.full(cluster_count + 1, count, np.uint32)
        successors = np.empty(count + 1, np.uint32)
        values = np.empty(count + 1)
        _integrate_extents(
            positions, heights, roots, merges, table.sizes, table.row_stride, adjacency.areas is not None,
            extents, latest_members, successors, values,
        )  # fmt: skip
        yield positions, values[:count]


@_compile
def _pack_keys(
    features: np.ndarray, z: np.ndarray, z_bits: np.ndarray, positions: np.ndarray, z_by_position: np.ndarray,
    keys: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Fill `z_by_position`, and write (|z|, position) as an int64 for each feature that is not 0.

    Positive floats sort as their bits do, and sorting such keys is several times as fast as argsort. The keys
    of positive z fill `keys` up to the first result, and those of negative z from the second result on. The
    latter have inverted positions, so that both signs break ties as `_find_links` does.
    """
    front = 0
    back = len(keys) - 1
    for entry in range(len(features)):
        position = np.uint32(positions[np.uint32(features[entry])])
        z_by_position[position] = z[entry]
        bits = np.int64(z_bits[entry])
        key = (bits & 0x7FFFFFFF) << 32 | np.uint32(position ^ (bits >> 32))
        # Writing to both ends avoids a branch: a later key overwrites the wrong one.
        keys[np.uint64(front)] = key
        keys[np.uint64(back)] = key
        front += z[entry] > 0
        back -= z[entry] < 0
    return front, back + 1


@_compile
def _find_links(
    z_by_position: np.ndarray, distances: np.ndarray, bit_values: np.ndarray, adjacent_masks: np.ndarray,
    block_masks: np.ndarray, links: np.ndarray,
) -> None:  # fmt: skip
    """Find for each position two neighbours, perhaps the same, that are in every cluster which it will join.

    Each byte of `links` is the float32 exponent of a neighbour's `Stencil` bit, or 0 if no pair is found.
    `block_masks` is a zeroed work array. The inner loops have no branch, so that they vectorise.
    """
    size = len(z_by_position)
    used_bits = np.uint32((1 << 2 * len(distances)) - 1)
    for block_start in range(0, size, len(block_masks)):
        block_stop = min(block_start + len(block_masks), size)
        for pair in range(len(distances)):
            distance = distances[pair]
            next_bit = bit_values[2 * pair]
            previous_bit = bit_values[2 * pair + 1]
            start = max(block_start, distance)
            for step in range(min(block_stop, size - distance) - start):
                z = z_by_position[np.uint64(start + step)]
                # Of two equal values, the one at the later position counts as greater.
                is_next_greater = z_by_position[np.uint64(start + distance + step)] >= z
                is_previous_greater = z_by_position[np.uint64(start - distance + step)] > z
                bits = np.uint32(next_bit * is_next_greater | previous_bit * is_previous_greater)
                block_masks[np.uint64(start - block_start + step)] |= bits

        for step in range(block_stop - block_start):
            position = np.uint64(block_start + step)
            higher = np.uint32(block_masks[step] ^ used_bits * (z_by_position[position] < 0))
            block_masks[step] = 0
            # A higher neighbour that is adjacent to an earlier one is in that one's cluster.
            redundant = np.uint32(0)
            for bit in range(FACE_COUNT):
                redundant = np.uint32(redundant | adjacent_masks[bit] * (higher & bit_values[bit] != 0))
            required = np.uint32(higher & ~redundant)
            others = np.uint32(required & (required - 1))  # without the lowest bit
            first = np.int32(required ^ others)
            second = np.int32(others) if others else first
            exponents = np.float32(first).view(np.uint32) >> 23 | np.float32(second).view(np.uint32) >> 15
            has_at_most_two = np.uint32(others & (others - 1)) == 0
            links[position] = exponents * has_at_most_two


@_compile
def _join_clusters(
    positions: np.ndarray, links: np.ndarray, offset_by_exponent: np.ndarray, offsets: np.ndarray,
    row_stride: int, labels: np.ndarray, parents: np.ndarray, peak_counts: np.ndarray, roots: np.ndarray,
    merges: np.ndarray,
) -> np.uint32:  # fmt: skip
    """Add features, from the last of `positions` to the first, to a union-find forest of clusters.

    Clusters are numbered from 1, and the last number is returned. `roots` gets the cluster that each feature
    joined. `merges` gets a row (feature's index, root, absorbed root) for each merge, and then a sentinel.
    `labels` is a zeroed work array by position, and `parents` and `peak_counts` are work arrays by cluster.
    Indices are unsigned, so that numba does not test them for wraparound.
    """
    count = len(positions)
    cluster_count = np.uint32(0)
    merge_count = 0
    parents[0] = 0
    # In a separate loop the cache misses overlap. `roots` holds each link until its feature joins.
    for entry in range(count):
        roots[entry] = links[positions[entry]]
    for step in range(count):
        index = np.uint32(count - 1 - step)
        position = np.int64(positions[index])
        row = np.uint64(position * row_stride)
        link = roots[index]
        if link:
            first_label = labels[np.uint64(position + offset_by_exponent[link & 255])]
            second_label = labels[np.uint64(position + offset_by_exponent[link >> 8])]
            root = parents[first_label]
            has_one_parent = root == parents[second_label]
        else:
            # Most features touch one cluster only. Testing that needs no branch, because 0 - 1 wraps around.
            min_parent_minus_one = np.uint32(0xFFFFFFFF)
            root = np.uint32(0)
            for column in range(offsets.shape[1]):
                parent = parents[labels[np.uint64(position + offsets[row, column])]]
                min_parent_minus_one = min(min_parent_minus_one, np.uint32(parent - np.uint32(1)))
                root = max(root, parent)
            has_one_parent = min_parent_minus_one + 1 == root

        if root == 0:
            cluster_count = np.uint32(cluster_count + 1)
            root = cluster_count
            parents[root] = root
            peak_counts[root] = 1
        elif not has_one_parent or parents[root] != root:
            root = np.uint32(0)
            for column in range(offsets.shape[1]):
                neighbor_label = labels[np.uint64(position + offsets[row, column])]
                other_root = neighbor_label
                while parents[other_root] != other_root:
                    other_root = parents[other_root]
                parents[neighbor_label] = other_root
                if root == 0:
                    root = other_root
                elif other_root != 0 and other_root != root:
                    if peak_counts[other_root] > peak_counts[root]:
                        root, other_root = other_root, root
                    parents[other_root] = root
                    peak_counts[root] += peak_counts[other_root]
                    merges[merge_count, 0] = index
                    merges[merge_count, 1] = root
                    merges[merge_count, 2] = other_root
                    merge_count += 1
        labels[np.uint64(position)] = root
        roots[index] = root
    merges[merge_count, 0] = count
    return cluster_count


@_compile
def _integrate_extents(
    positions: np.ndarray, heights: np.ndarray, roots: np.ndarray, merges: np.ndarray, sizes: np.ndarray,
    row_stride: int, is_mesh: bool, extents: np.ndarray, latest_members: np.ndarray, successors: np.ndarray,
    values: np.ndarray,
) -> None:  # fmt: skip
    """Replay the result of `_join_clusters` to measure the extents, and integrate them upwards into `values`.

    `extents` (zeroed) and `latest_members` (filled with ``len(positions)``) are work arrays by cluster.
    `successors` gets the next feature to join each feature's cluster, or ``len(positions)`` for none.
    """
    count = len(positions)
    merge = np.uint64(0)
    for step in range(count):
        index = np.uint32(count - 1 - step)
        while merges[merge, 0] == index:
            absorbed_root = merges[merge, 2]
            successors[latest_members[absorbed_root]] = index
            extents[merges[merge, 1]] += extents[absorbed_root]
            merge += np.uint64(1)
        root = roots[index]
        successors[latest_members[root]] = index
        successors[index] = count
        latest_members[root] = index
        extents[root] += sizes[np.uint64(positions[index] * row_stride)]
        values[index] = extents[root]

    # A cluster keeps its extent down to the height of its next member.
    values[count] = 0
    for lower_count in range(count):
        index = np.uint32(lower_count)
        successor = successors[index]
        upper = np.float64(heights[index])
        lower = np.float64(heights[successor]) if successor < count else 0.0
        support = values[index] if is_mesh else np.sqrt(values[index])
        values[index] = values[successor] + support * (upper**3 - lower**3) * (1 / 3)

"""The compiled loops of `permutation.compute_permuted_statistics`.

A screening kernel takes `projections`, shape (n_block_features, n_projections, n_lanes), where a lane is one
permutation. It lists the candidates whose Wald statistic reaches `screening_thresholds`, shape (n_regions,
n_lanes). The root of that statistic bounds |z|, so no other feature can affect a result. A row of
`candidates` is (index in the block, lane, signed root of the statistic, 1 / degrees of freedom).

`permutation.NullModel` documents the other arrays. Innermost loops run over lanes, so that they vectorise.
"""

import numpy as np

from mbfmri.jit import compile_kernel

_compile = compile_kernel(error_model="numpy", fastmath={"contract"})
_compile_without_allocation = compile_kernel(error_model="numpy", fastmath={"contract"}, _nrt=False)
_MIN_VARIANCE = np.float32(1e-12)
_MAX_ROOT = np.float32(1e8)
_ZERO = np.float32(0)
_ONE = np.float32(1)


def allocate_t_work_arrays(lane_count: int) -> tuple[np.ndarray, ...]:
    """Allocate the parameters of `screen_t` from `effect` on. `lane_count` is a multiple of 8."""
    is_candidate = np.zeros(lane_count, np.uint8)
    hit_lanes = np.zeros(lane_count + 1, np.uint32)
    return *np.zeros((4, lane_count), np.float32), is_candidate, is_candidate.view(np.uint64), hit_lanes


@_compile_without_allocation
def screen_t(
    projections: np.ndarray, first_feature: int, mean_squares: np.ndarray, pattern_indices: np.ndarray,
    linear: np.ndarray, quadratic: np.ndarray, unit_covariances: np.ndarray, df: np.ndarray,
    region_masks: np.ndarray, screening_thresholds: np.ndarray, candidates: np.ndarray,
    effect: np.ndarray, unexplained: np.ndarray, variance: np.ndarray, satterthwaite_sum: np.ndarray,
    is_candidate: np.ndarray, candidate_words: np.ndarray, hit_lanes: np.ndarray,
) -> np.int64:  # fmt: skip
    """Screen a contrast of rank 1, whose variance is one quadratic form. Return the number of candidates.

    `allocate_t_work_arrays` gives the work arrays, which hold a value for each lane.
    """
    block_size, projection_count, lane_count = projections.shape
    group_count = mean_squares.shape[1]
    candidate_count = np.int64(0)
    for row in range(block_size):
        feature = np.uint64(first_feature + row)
        pattern = np.uint64(pattern_indices[feature])
        total = _ZERO
        for group in range(group_count):
            total += unit_covariances[pattern, group, 0, 0] * mean_squares[feature, group]
        for k in range(projection_count):
            for m in range(k + 1):
                slope = linear[pattern, 0, k] if m == k else _ZERO
                weight = _ZERO
                for group in range(group_count):
                    weight += unit_covariances[pattern, group, 0, 0] * quadratic[pattern, group, k, m]
                if k == 0:
                    for lane in range(lane_count):
                        projection = projections[row, 0, lane]
                        effect[lane] = slope * projection
                        unexplained[lane] = total - weight * projection * projection
                elif weight != 0 or slope != 0:
                    for lane in range(lane_count):
                        projection = projections[row, k, lane]
                        unexplained[lane] -= weight * projection * projections[row, m, lane]
                        effect[lane] += slope * projection
        for region in range(len(screening_thresholds)):
            if region_masks[feature, region]:
                for lane in range(lane_count):
                    bound = screening_thresholds[region, lane] * unexplained[lane]
                    is_candidate[lane] |= effect[lane] * effect[lane] >= bound

        hit_count = np.uint64(0)
        for word_index in range(len(candidate_words)):
            if candidate_words[word_index]:  # tests eight lanes at once
                for byte in range(8):
                    hit = np.uint32(8 * word_index + byte)
                    hit_lanes[hit_count] = hit
                    hit_count += is_candidate[hit]
                candidate_words[word_index] = 0
        if hit_count == 0:
            continue

        # Each group's variance, from the first hit to the last: usually one lane, and for TFCE all.
        first_hit = np.int64(hit_lanes[0])
        span = np.int64(hit_lanes[hit_count - np.uint64(1)]) + 1 - first_hit
        for step in range(span):
            unexplained[step] = 0
            variance[step] = _MIN_VARIANCE
            satterthwaite_sum[step] = 0
        for group in range(group_count):
            for k in range(projection_count):
                for m in range(k + 1):
                    weight = quadratic[pattern, group, k, m]
                    if weight != 0:
                        for step in range(span):
                            index = np.uint64(first_hit + step)
                            unexplained[step] -= (
                                weight * projections[row, k, index] * projections[row, m, index]
                            )
            mean_square = mean_squares[feature, group]
            unit_covariance = unit_covariances[pattern, group, 0, 0]
            inverse_df = _ONE / df[pattern, group]
            for step in range(span):
                term = unit_covariance * (mean_square + unexplained[step])
                term = term if term > 0 else _ZERO
                unexplained[step] = 0
                variance[step] += term
                satterthwaite_sum[step] += term * term * inverse_df

        first_inverse_df = _ONE / df[pattern, 0]
        for hit_index in range(np.int64(hit_count)):
            hit = hit_lanes[hit_index]
            index = np.uint64(hit - first_hit)
            candidate = np.uint64(candidate_count + hit_index)
            inverse_df = satterthwaite_sum[index] / (variance[index] * variance[index])
            candidates[candidate, 2] = effect[hit] / np.sqrt(variance[index])
            candidates[candidate, 0] = row
            candidates[candidate, 1] = hit
            candidates[candidate, 3] = inverse_df if inverse_df else first_inverse_df
        candidate_count += np.int64(hit_count)
    return candidate_count


@_compile
def _add_product(total: np.ndarray, weight: float, left: np.ndarray, right: np.ndarray) -> None:
    for lane in range(len(total)):
        total[lane] += np.float32(weight) * left[lane] * right[lane]


@_compile
def screen_f(
    projections: np.ndarray, first_feature: int, mean_squares: np.ndarray, pattern_indices: np.ndarray,
    linear: np.ndarray, quadratic: np.ndarray, unit_covariances: np.ndarray, df: np.ndarray,
    region_masks: np.ndarray, screening_thresholds: np.ndarray, candidates: np.ndarray,
) -> int:  # fmt: skip
    """Screen a contrast of higher rank, whose covariance is inverted. Return the number of candidates."""
    block_size, projection_count, lane_count = projections.shape
    group_count = mean_squares.shape[1]
    rank = unit_covariances.shape[2]
    candidate_count = 0
    variances = np.empty((group_count, lane_count), np.float32)
    effect = np.empty((rank, lane_count), np.float32)
    swept = np.empty((rank, rank, lane_count), np.float32)
    ones = np.ones(lane_count, np.float32)
    wald = np.empty(lane_count, np.float32)
    multiplier = np.empty(lane_count, np.float32)
    min_threshold = np.empty(lane_count, np.float32)
    for row in range(block_size):
        feature = first_feature + row
        pattern = pattern_indices[feature]
        effect[:] = 0
        swept[:] = 0
        wald[:] = 0
        for k in range(projection_count):
            for a in range(rank):
                _add_product(effect[a], linear[pattern, a, k], projections[row, k], ones)
        for group in range(group_count):
            # The margin keeps rounding from making the variance negative.
            variances[group] = mean_squares[feature, group] * np.float32(1 + 1e-6)
            for k in range(projection_count):
                for m in range(k + 1):
                    weight = quadratic[pattern, group, k, m]
                    if weight != 0:
                        _add_product(variances[group], -weight, projections[row, k], projections[row, m])
            for a in range(rank):
                for b in range(a + 1):
                    _add_product(swept[a, b], unit_covariances[pattern, group, a, b], variances[group], ones)

        # The sweep operator (Goodnight 1979) turns the covariance's lower triangle into minus its inverse.
        for a in range(rank):
            for lane in range(lane_count):
                swept[a, a, lane] = np.float32(-1) / swept[a, a, lane]
            for b in range(rank):
                if b != a:
                    multiplier[:] = 0
                    _add_product(multiplier, np.float32(-1), swept[max(a, b), min(a, b)], swept[a, a])
                    for c in range(b, rank):
                        if c != a:
                            _add_product(swept[c, b], np.float32(-1), multiplier, swept[max(a, c), min(a, c)])
                    for lane in range(lane_count):
                        swept[max(a, b), min(a, b), lane] = multiplier[lane]
        for a in range(rank):
            for b in range(a + 1):
                multiplicity = np.float32(1 if a == b else 2)
                for lane in range(lane_count):
                    wald[lane] -= multiplicity * effect[a, lane] * effect[b, lane] * swept[a, b, lane]

        for lane in range(lane_count):
            min_threshold[lane] = screening_thresholds[0, lane]  # region 0 holds every feature
        for region in range(1, len(screening_thresholds)):
            if region_masks[feature, region]:
                for lane in range(lane_count):
                    min_threshold[lane] = min(min_threshold[lane], screening_thresholds[region, lane])
        for lane in range(lane_count):
            if wald[lane] >= min_threshold[lane]:
                # Johansen's (1980) correction, as in `linear.estimate_contrast`.
                correction = 0.0
                total_df = 0.0
                for group in range(group_count):
                    trace = 0.0
                    trace_of_square = 0.0
                    for a in range(rank):
                        for b in range(rank):
                            left = 0.0
                            right = 0.0
                            for c in range(rank):
                                left += (
                                    swept[max(a, c), min(a, c), lane] * unit_covariances[pattern, group, c, b]
                                )
                                right += (
                                    swept[max(b, c), min(b, c), lane] * unit_covariances[pattern, group, c, a]
                                )
                            if a == b:
                                trace += left
                            trace_of_square += left * right
                    traces = trace * trace + trace_of_square
                    correction += traces * variances[group, lane] ** 2 / df[pattern, group]
                    total_df += df[pattern, group]
                correction *= (group_count > 1) / (2 * rank * (rank + 2))
                candidates[candidate_count, 0] = row
                candidates[candidate_count, 1] = lane
                candidates[candidate_count, 2] = np.sqrt(wald[lane] / (1 + 2 * (rank - 1) * correction))
                candidates[candidate_count, 3] = max(1 / total_df, 3 * correction)
                candidate_count += 1
    return candidate_count


@_compile_without_allocation
def record_candidates(
    candidates: np.ndarray, first_feature: int, is_signed: bool, z_table: np.ndarray,
    region_masks: np.ndarray, threshold: float, min_root: float, screening_thresholds: np.ndarray,
    peaks: np.ndarray, counts: np.ndarray, features: np.ndarray, z_values: np.ndarray,
) -> None:  # fmt: skip
    """Interpolate each candidate's z in `z_table`, and add it to the arrays of an `ExcursionSets`.

    A screening threshold then rises to the square of the region's peak or, once that reaches `threshold`, to
    the square of `min_root`, below which no root gives a z above `threshold`.
    """
    row_scale = np.float32(z_table.shape[0] - 2)
    column_scale = np.float32(z_table.shape[1] - 2)
    for index in range(len(candidates)):
        feature = np.uint64(first_feature + np.int64(candidates[index, 0]))
        lane = np.uint32(candidates[index, 1])
        signed_root = candidates[index, 2]
        inverse_df = candidates[index, 3]
        # The comparisons are false for NaN, from a degenerate permutation, which keeps it inside the table.
        root = abs(signed_root) if abs(signed_root) < _MAX_ROOT else _MAX_ROOT
        x = row_scale * np.sqrt(inverse_df if inverse_df < _ONE else _ONE)
        y = column_scale * (root / (root + np.float32(4)))
        row = np.uint32(x)
        column = np.uint32(y)
        next_row = row + np.uint64(1)
        next_column = column + np.uint64(1)
        fraction = y - np.float32(column)
        lower = z_table[row, column] + fraction * (z_table[row, next_column] - z_table[row, column])
        upper = z_table[next_row, column]
        upper += fraction * (z_table[next_row, next_column] - upper)
        magnitude = lower + (x - np.float32(row)) * (upper - lower)
        z = np.copysign(magnitude, signed_root)  # the root of F is positive

        # Writing unconditionally avoids a branch: the next candidate overwrites a subthreshold entry.
        count = counts[lane]
        features[lane, np.uint64(count)] = feature
        z_values[lane, np.uint64(count)] = z
        counts[lane] = count + (magnitude > threshold)
        for region in range(len(screening_thresholds)):
            max_z = peaks[lane, region, 0]
            max_negated_z = peaks[lane, region, 1]
            if (z > max_z or -z > max_negated_z) and region_masks[feature, region]:
                max_z = z if z > max_z else max_z
                max_negated_z = -z if -z > max_negated_z else max_negated_z
                peaks[lane, region, 0] = max_z
                peaks[lane, region, 1] = max_negated_z
                peak = max_negated_z if is_signed and max_negated_z < max_z else max_z
                bound = peak if peak < threshold else min_root
                screening_thresholds[region, lane] = bound * bound if bound > 0 else 0

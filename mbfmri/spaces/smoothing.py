"""Gaussian smoothing that computes only what the voxels of a mask need.

The kernel and the mirrored borders are those of ``scipy.ndimage.gaussian_filter``, which nilearn uses.
The mask's padded bounding box is filtered one plane at a time, so that the work arrays stay in the CPU cache.
The box is flattened, which makes the filter along any axis a sum of shifted slices. A tap is one such
shift, and taps come in symmetric pairs that share a weight.
"""

import math
from typing import NamedTuple

import numpy as np

from mbfmri.jit import compile_kernel

FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
_ALIGNMENT = 8  # rows start at multiples of this many values, so that no vector straddles two cache lines


@compile_kernel(fastmath={"contract", "reassoc"}, _nrt=False, no_cpython_wrapper=True)
def _convolve(source: np.ndarray, start: int, taps: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Set ``out[i]`` to the sum over j and k of ``weights[k] * source[start + i + taps[j, k]]``."""
    for k in range(0, len(weights), 4):  # four pairs of taps per pass keep the sums in registers
        weight0 = weights[k]
        weight1 = weights[k + 1]
        weight2 = weights[k + 2]
        weight3 = weights[k + 3]
        left0 = source[start + taps[0, k] :]
        left1 = source[start + taps[0, k + 1] :]
        left2 = source[start + taps[0, k + 2] :]
        left3 = source[start + taps[0, k + 3] :]
        right0 = source[start + taps[1, k] :]
        right1 = source[start + taps[1, k + 1] :]
        right2 = source[start + taps[1, k + 2] :]
        right3 = source[start + taps[1, k + 3] :]
        for i in range(len(out)):
            out[i] = (out[i] if k else np.float32(0)) + (
                weight0 * (left0[i] + right0[i])
                + weight1 * (left1[i] + right1[i])
                + weight2 * (left2[i] + right2[i])
                + weight3 * (left3[i] + right3[i])
            )


@compile_kernel(_nrt=False)
def _filter_box(
    box: np.ndarray,
    taps: tuple,
    weights: tuple,
    plane_bounds: np.ndarray,
    plane_positions: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Filter the flattened, padded `box` into `out`, and return whether all of `out` is finite.

    Parameters
    ----------
    taps, weights
        The filter of each axis.
    plane_bounds : array of shape (n_planes + 1,)
        The index in `out` of the first voxel of each plane of the unpadded box.
    plane_positions : array of shape (n_voxels,)
        The index of each voxel of the mask within its flattened, padded plane.
    work : array of shape (2, plane size)
        For intermediate results.
    """
    scratch_a = work[0]
    scratch_b = work[1]
    plane_margin = taps[0][1, -1]
    row_margin = taps[1][1, -1]
    column_margin = taps[2][1, -1]
    is_finite = True
    for plane in range(len(plane_bounds) - 1):
        positions = plane_positions[plane_bounds[plane] : plane_bounds[plane + 1]]
        if len(positions) == 0:
            continue
        plane_out = out[plane_bounds[plane] :]
        plane_start = plane_margin + plane * len(scratch_a)

        # Each pass covers the range of the plane that the next one reads.
        start = np.int64(positions[0])
        stop = np.int64(positions[-1]) + 1
        second_start = (start - column_margin) // _ALIGNMENT * _ALIGNMENT
        second_stop = stop + column_margin
        first_start = second_start - row_margin
        first_stop = second_stop + row_margin
        _convolve(box, plane_start + first_start, taps[0], weights[0], scratch_a[first_start:first_stop])
        _convolve(scratch_a, second_start, taps[1], weights[1], scratch_b[second_start:second_stop])
        _convolve(scratch_b, start, taps[2], weights[2], scratch_a[start:stop])

        for i in range(len(positions)):
            plane_out[i] = scratch_a[positions[i]]
        for i in range(len(positions)):
            is_finite &= np.isfinite(plane_out[i])
    return is_finite


def _make_tap_pairs(fwhm_voxels: float) -> tuple[np.ndarray, np.ndarray]:
    """Make the offsets (2, n_pairs) and weights (n_pairs,) of a kernel, padded to a multiple of 4 pairs."""
    sigma = max(fwhm_voxels / FWHM_PER_SIGMA, 1e-3)
    offsets = np.arange(int(4 * sigma + 0.5) + 1)
    half_kernel = np.exp(-0.5 * (offsets / sigma) ** 2)
    half_kernel[0] /= 2  # the centre counts as a pair of taps
    padding = (0, -len(offsets) % 4)
    weights = np.pad(half_kernel / (2 * half_kernel.sum()), padding).astype(np.float32)
    return np.outer([-1, 1], np.pad(offsets, padding, "edge")), weights


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    size = math.prod(shape)
    memory = np.zeros(size + _ALIGNMENT, np.float32)
    start = -memory.ctypes.data // memory.itemsize % _ALIGNMENT
    return memory[start : start + size].reshape(shape)


class _PaddedAxis(NamedTuple):
    """One axis of a mask's bounding box, padded by the kernel's radius.

    Attributes
    ----------
    length
        With the padding.
    mask_range
        The unpadded range, in the volume's indices.
    volume_range, box_range
        The part that lies within the volume, in the volume's indices and in the box's.
    outside_indices, mirror_indices
        The box's other indices, and those in `box_range` whose values they repeat.
    """

    length: int
    mask_range: slice
    volume_range: slice
    box_range: slice
    outside_indices: np.ndarray
    mirror_indices: np.ndarray


def _pad_axis(mask: np.ndarray, axis: int, radius: int) -> _PaddedAxis:
    occupied = np.flatnonzero(mask.any(axis=(axis - 1, axis - 2)))
    start = occupied[0] - radius
    stop = occupied[-1] + 1 + radius
    mirrored_indices = np.pad(np.arange(mask.shape[axis]), radius, "symmetric")
    source_indices = mirrored_indices[start + radius : stop + radius] - start
    outside_indices = np.flatnonzero(source_indices != np.arange(stop - start))
    volume_range = slice(max(start, 0), min(stop, mask.shape[axis]))
    return _PaddedAxis(
        length=stop - start,
        mask_range=slice(occupied[0], occupied[-1] + 1),
        volume_range=volume_range,
        box_range=slice(volume_range.start - start, volume_range.stop - start),
        outside_indices=outside_indices,
        mirror_indices=source_indices[outside_indices],
    )


class MaskedGaussianFilter:
    """Smooths volumes, and returns their values inside a mask.

    Voxels outside the mask contribute, as in SPM and nilearn. An instance holds work arrays, so it is
    not thread-safe.

    Parameters
    ----------
    mask : 3-D bool array
        With at least one voxel.
    fwhm_voxels : float, or array of shape (3,)
        The kernel's width along each axis, in voxels. 0 leaves the values unchanged.
    """

    def __init__(self, mask: np.ndarray, fwhm_voxels: float | np.ndarray) -> None:
        widths = np.where(np.array(mask.shape) > 1, fwhm_voxels, 0.0)
        offsets, self._weights = zip(*map(_make_tap_pairs, widths))
        radii = [axis_offsets.max() for axis_offsets in offsets]
        self._axes = [_pad_axis(mask, axis, radius) for axis, radius in enumerate(radii)]

        plane_count, padded_row_count, row_length = (axis.length for axis in self._axes)
        row_length += -row_length % _ALIGNMENT
        plane_size = padded_row_count * row_length
        self._taps = (offsets[0] * plane_size, offsets[1] * row_length, offsets[2])
        self._box = _allocate_aligned((plane_count, padded_row_count, row_length))
        self._work = _allocate_aligned((2, plane_size))

        box_mask = mask[tuple(axis.mask_range for axis in self._axes)]
        _, row_count, column_count = box_mask.shape
        positions = np.arange(plane_size, dtype=np.uint32).reshape(-1, row_length)
        positions = positions[radii[1] : radii[1] + row_count, radii[2] : radii[2] + column_count]
        self._plane_positions = np.broadcast_to(positions, box_mask.shape)[box_mask]
        self._plane_bounds = np.cumsum([0, *map(np.count_nonzero, box_mask)])

        self._mask = mask
        # The non-finite voxels of the last volume that had any, and the kernel weight that they leave.
        self._is_missing: np.ndarray | None = None
        self._valid_weight = np.empty(0, np.float32)

    def _filter(self, volume: np.ndarray, out: np.ndarray) -> bool:
        box_ranges = tuple(axis.box_range for axis in self._axes)
        self._box[box_ranges] = volume[tuple(axis.volume_range for axis in self._axes)]
        for index, axis in enumerate(self._axes):
            if len(axis.outside_indices):
                box = self._box.swapaxes(0, index)
                box[axis.outside_indices] = box[axis.mirror_indices]
        return _filter_box(
            self._box.reshape(-1),
            self._taps,
            self._weights,
            self._plane_bounds,
            self._plane_positions,
            self._work,
            out,
        )

    def apply(self, volume: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Smooth one volume.

        Parameters
        ----------
        volume : array of the mask's shape
            A non-finite voxel becomes NaN, and is left out of its neighbours' weighted means.
        out : float32 array of shape (n_voxels,), optional
            The array to write to.

        Returns
        -------
        float32 array of shape (n_voxels,)
            In the order of ``volume[mask]``.
        """
        if out is None:
            out = np.empty(len(self._plane_positions), np.float32)
        if self._is_missing is None and self._filter(volume, out):
            return out

        volume = volume.astype(np.float32, copy=False)
        is_missing = ~np.isfinite(volume)
        if self._is_missing is None or not np.array_equal(is_missing, self._is_missing):
            self._is_missing = is_missing
            self._valid_weight = np.empty_like(out)
            self._filter((~is_missing).astype(np.float32), self._valid_weight)
            self._valid_weight[is_missing[self._mask]] = np.nan
        self._filter(np.where(is_missing, 0, volume), out)
        return np.divide(out, self._valid_weight, out=out)

"""The smoothness of residuals (Kiebel et al. 1999) and a volume's resel counts (Worsley et al. 1996)."""

from itertools import combinations

import numpy as np

from mbfmri.jit import compile_kernel

_MAX_RESIDUAL_IMAGES = 64


def select_residual_indices(image_count: int) -> np.ndarray:
    """Select the indices of the at most 64 evenly spaced images from which SPM estimates smoothness."""
    positions = np.linspace(0, image_count - 1, min(image_count, _MAX_RESIDUAL_IMAGES))
    return np.floor(positions + 0.5).astype(int)


@compile_kernel(error_model="numpy", _nrt=False)
def _accumulate_gradient_products(image: np.ndarray, stencils: np.ndarray, sums: np.ndarray) -> None:
    """Add one image's count and six products of forward differences to `sums`, shape (n_stencils, 7)."""
    for v in range(len(stencils)):
        origin = image[stencils[v, 0]]
        dx = image[stencils[v, 1]] - origin
        dy = image[stencils[v, 2]] - origin
        dz = image[stencils[v, 3]] - origin
        if not np.isnan(dx + dy + dz):
            sums[v, 0] += 1
            sums[v, 1] += dx * dx
            sums[v, 2] += dy * dy
            sums[v, 3] += dz * dz
            sums[v, 4] += dx * dy
            sums[v, 5] += dx * dz
            sums[v, 6] += dy * dz


def _find_cells(mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Mark the first voxel of each block that is two voxels long on `axes` and lies wholly in `mask`."""
    for axis in axes:
        mask = np.delete(mask, -1, axis) & np.delete(mask, 0, axis)
    return mask


def _make_stencils(mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """List each cell's first voxel and its successors along x, y and z, as indices into ``volume[mask]``.

    On an axis that is not in `axes`, the successor is the voxel itself.
    """
    voxel_numbers = np.zeros(mask.shape, np.int32)
    voxel_numbers[mask] = np.arange(mask.sum())
    # Repeating the last plane clips each cell to the image, with a difference of 0 there.
    padding = [(0, int(axis in axes)) for axis in range(3)]
    voxel_numbers = np.pad(voxel_numbers, padding, "edge")
    cells = _find_cells(np.pad(mask, padding, "edge"), axes)
    origins = np.ravel_multi_index(np.nonzero(cells), voxel_numbers.shape)
    _, y_length, z_length = voxel_numbers.shape
    strides = (y_length * z_length, z_length, 1)
    offsets = np.zeros(4, int)
    for axis in axes:
        offsets[axis + 1] = strides[axis]
    return voxel_numbers.ravel()[np.add.outer(origins, offsets)]


def estimate_fwhm(residuals: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Estimate the smoothness of the noise along each axis, as SPM does.

    Parameters
    ----------
    residuals : array of shape (n_images, n_voxels)
        Each voxel's residuals over their root mean square, sqrt(RSS / n), in the order of
        ``volume[mask]``. NaN is missing. Only the rows of `select_residual_indices` are used, and it is
        enough to give those.
    mask : bool array of shape (x, y, z)

    Returns
    -------
    array of shape (3,)
        The FWHM in voxels. NaN along an axis on which the mask is one voxel thick, and on all axes if it
        has no interior.
    """
    axes = tuple(axis for axis in range(3) if _find_cells(mask, (axis,)).any())
    stencils = _make_stencils(mask, axes)
    sums = np.zeros((len(stencils), 7), np.float32)
    for index in select_residual_indices(len(residuals)):
        _accumulate_gradient_products(np.ascontiguousarray(residuals[index], np.float32), stencils, sums)
    sums = sums[sums[:, 0] > len(axes)]  # with fewer images, the gradients' covariance is singular

    fwhm = np.full(3, np.nan)
    if not axes or len(sums) == 0:
        return fwhm
    moments = sums.T[1:] / (4 * np.log(2) * sums[:, 0].astype(float))
    flat_axes = [axis for axis in range(3) if axis not in axes]
    moments[flat_axes] = 1
    xx, yy, zz, xy, xz, yz = moments
    determinants = xx * yy * zz + 2 * xy * xz * yz - xx * yz**2 - yy * xz**2 - zz * xy**2
    resels_per_voxel = np.sqrt(determinants.clip(0)).mean()
    roughness = np.sqrt(moments[list(axes)]).mean(axis=1)
    if resels_per_voxel > 0:
        fwhm[list(axes)] = (roughness.prod() / resels_per_voxel) ** (1 / len(axes)) / roughness
    return fwhm


def count_resels(mask: np.ndarray, fwhm: np.ndarray) -> np.ndarray:
    """Count the resels of a search volume.

    Parameters
    ----------
    mask : bool array of shape (x, y, z)
    fwhm : array of shape (3,)
        In voxels. NaN for an axis without extent.

    Returns
    -------
    array of shape (4,)
        The resel counts in 0 to 3 dimensions.
    """
    roughness = np.nan_to_num(1 / fwhm)
    cell_counts = {}  # of points, edges, faces and cubes, by the axes that they span
    for dimension in range(4):
        for axes in combinations(range(3), dimension):
            cell_counts[axes] = _find_cells(mask, axes).sum()
    resels = np.zeros(4)
    for axes in cell_counts:
        alternating_sum = 0
        for containing_axes, count in cell_counts.items():
            if set(axes) <= set(containing_axes):
                alternating_sum += (-1) ** (len(containing_axes) - len(axes)) * count
        resels[len(axes)] += alternating_sum * roughness[list(axes)].prod()
    return resels


def compute_sphere_resels(radius: float) -> np.ndarray:
    """Compute the resel counts, shape (4,), of a ball whose `radius` is in units of the FWHM."""
    return np.array([1, 4 * radius, 2 * np.pi * radius**2, 4 / 3 * np.pi * radius**3])

"""The voxel grid of an image: coordinates, storage orders and resampling."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import nibabel as nib
import numpy as np
lazy from scipy import ndimage

XFORM_ALIGNED = 2  # NIFTI_XFORM_ALIGNED_ANAT: world coordinates of no named template
_TIE_TOLERANCE = 1e-4  # voxels; exceeds the rounding error of a float32 affine
_RADIUS_TOLERANCE = 1e-4  # mm; keeps the voxels that lie exactly on a sphere
_MAX_NIFTI1_LENGTH = np.iinfo(np.int16).max


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """The geometry in the header of a volume image. Other packages use `VolumeSpace` instead.

    Attributes
    ----------
    shape
        The number of voxels along (x, y, z).
    affine : array of shape (4, 4)
        From voxel indices to world coordinates in mm.
    xform_code
        The NIfTI code of the world space.
    """

    shape: tuple[int, int, int]
    affine: np.ndarray
    xform_code: int = XFORM_ALIGNED

    @property
    def voxel_size(self) -> np.ndarray:
        """The lengths of a voxel's edges in mm, shape (3,)."""
        return nib.affines.voxel_sizes(self.affine)

    @property
    def voxel_volume(self) -> float:
        """The volume of one voxel, in mm³."""
        return float(abs(np.linalg.det(self.affine)))

    def matches(self, other: Self) -> bool:
        """Return whether both have the same voxels in the same order, to the precision of a NIfTI header."""
        return self.shape == other.shape and np.allclose(self.affine, other.affine, atol=1e-3, rtol=0)

    def find_orientation(self, target: VoxelGrid) -> np.ndarray | None:
        """Find the flips and the axis permutation that turn this grid into `target`.

        Parameters
        ----------
        target
            A grid that may hold the same voxels in another order.

        Returns
        -------
        array of shape (3, 2), or None
            The argument of ``nibabel.apply_orientation``. None if the voxel centres differ.
        """
        orientation = nib.io_orientation(np.linalg.solve(target.affine, self.affine))
        if np.isnan(orientation).any():
            return None
        x, y, z = (self.shape[axis] for axis in np.argsort(orientation[:, 0]))
        affine = self.affine @ nib.orientations.inv_ornt_aff(orientation, self.shape)
        if not VoxelGrid((x, y, z), affine).matches(target):
            return None
        return orientation

    def to_mm(self, voxel_indices: np.ndarray) -> np.ndarray:
        """Convert voxel indices, shape (..., 3), to world coordinates in mm."""
        return nib.affines.apply_affine(self.affine, voxel_indices)

    def to_fractional_indices(self, coordinates: np.ndarray) -> np.ndarray:
        """Convert world coordinates in mm, shape (..., 3), to voxel indices without rounding."""
        return nib.affines.apply_affine(np.linalg.inv(self.affine), coordinates)

    def find_nearest_voxels(self, coordinates: np.ndarray) -> np.ndarray:
        """Find the voxels that contain some points.

        Parameters
        ----------
        coordinates : array of shape (..., 3)
            In mm.

        Returns
        -------
        float array of shape (..., 3)
            Whole-number voxel indices, which may lie outside the grid.
        """
        return np.floor(self.to_fractional_indices(coordinates) + 0.5 + self._get_tie_offsets())

    def _get_tie_offsets(self) -> np.ndarray:
        """Get offsets that give a tie to the right, anterior or superior voxel in any storage order."""
        return _TIE_TOLERANCE * nib.io_orientation(self.affine)[:, 1]

    def resample(self, volume: np.ndarray, source: Self) -> np.ndarray:
        """Resample a volume to this grid by nearest neighbour.

        Parameters
        ----------
        volume : array of shape ``source.shape``
        source
            The grid of `volume`.

        Returns
        -------
        array of shape ``self.shape``
            0 beyond the edges of `source`.
        """
        if source.matches(self):
            return volume
        to_source = np.linalg.solve(source.affine, self.affine)
        to_source[:3, 3] += source._get_tie_offsets()
        return ndimage.affine_transform(
            volume, to_source, output_shape=self.shape, order=0, mode="grid-constant"
        )

    def make_sphere_mask(self, centers: np.ndarray, radius: float) -> np.ndarray:
        """Mark the voxels within `radius` of any centre, and the voxel that contains each centre.

        Parameters
        ----------
        centers : array of shape (n_spheres, 3)
            In mm.
        radius
            In mm.

        Returns
        -------
        bool array of shape ``self.shape``
        """
        mask = np.zeros(self.shape, bool)
        voxels_per_mm = np.linalg.norm(np.linalg.inv(self.affine)[:3, :3], axis=1)
        half_width = np.ceil(radius * voxels_per_mm) + 1
        for center in centers:
            center_voxel = self.find_nearest_voxels(center)
            box_start = np.clip(center_voxel - half_width, 0, self.shape).astype(int)
            box_stop = np.clip(center_voxel + half_width + 1, 0, self.shape).astype(int)
            box_voxels = np.moveaxis(np.indices(box_stop - box_start), 0, -1) + box_start
            distances = np.linalg.norm(self.to_mm(box_voxels) - center, axis=-1)
            is_inside = distances <= radius + _RADIUS_TOLERANCE
            is_inside |= (box_voxels == center_voxel).all(axis=-1)
            mask[tuple(box_voxels[is_inside].T)] = True
        return mask

    def list_sphere_offsets(self, radius: float) -> np.ndarray:
        """List the index offsets, shape (n, 3), of the voxels within `radius` mm of a voxel's centre."""
        voxels_per_mm = np.linalg.norm(np.linalg.inv(self.affine)[:3, :3], axis=1)
        half_width = np.minimum(np.ceil(radius * voxels_per_mm), self.shape).astype(int)
        offsets = np.indices(2 * half_width + 1).reshape(3, -1).T - half_width
        distances = np.linalg.norm(offsets @ self.affine[:3, :3].T, axis=1)
        return offsets[distances <= radius + _RADIUS_TOLERANCE]

    def make_image(self, volume: np.ndarray) -> nib.Nifti1Image:
        """Wrap an array on this grid as an image.

        Parameters
        ----------
        volume : array of shape (x, y, z[, n_volumes])
            Floats are stored as float32, booleans as uint8 and 64-bit integers as int32.

        Returns
        -------
        nibabel.Nifti1Image
            A `Nifti2Image` if an axis is too long for NIfTI-1.
        """
        image_class = nib.Nifti1Image
        if max(volume.shape) > _MAX_NIFTI1_LENGTH:
            image_class = nib.Nifti2Image
        values = np.asarray(volume, _get_storage_dtype(volume.dtype))
        header = _make_header(image_class, np.asarray(self.affine, float).tobytes(), self.xform_code)
        return image_class(values, self.affine, header, dtype=values.dtype)

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.shape))
        size = " x ".join(f"{length:g}" for length in self.voxel_size.round(2))
        origin = ", ".join(f"{mm:g}" for mm in self.affine[:3, 3].round(2))
        axis_codes = "".join(map(str, nib.aff2axcodes(self.affine)))
        return f"{shape} voxels of {size} mm from ({origin}), {axis_codes}"


@lru_cache(maxsize=16)
def _make_header(
    image_class: type[nib.Nifti1Image], affine_bytes: bytes, xform_code: int
) -> nib.Nifti1Header:
    """Make a header with the transforms of a grid, which take longer to compute than a small map to write."""
    affine = np.frombuffer(affine_bytes).reshape(4, 4)
    header = image_class(np.zeros((1, 1, 1), np.uint8), affine).header
    header.set_sform(affine, xform_code)
    axes = affine[:3, :3] / nib.affines.voxel_sizes(affine)
    if np.allclose(axes.T @ axes, np.eye(3), atol=1e-5):  # a qform cannot express shear
        header.set_qform(affine, xform_code)
    header.set_xyzt_units("mm", "sec")
    return header


def _get_storage_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "f":
        return np.dtype(np.float32)
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if dtype.itemsize > 4:
        return np.dtype(np.int32)
    return dtype

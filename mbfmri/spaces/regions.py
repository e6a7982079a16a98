"""Regions of interest: their definitions, and their masks on a voxel grid."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from mbfmri.errors import InputError, format_list
from mbfmri.settings import InputPath, Name, Settings
from mbfmri.spaces.grid import VoxelGrid
from mbfmri.spaces.nifti import ImageLike, get_image_name, read_volume

_OPTIONS_BY_KIND: dict[str, set[str]] = {
    "spheres": {"radius", "space"},
    "mask": {"threshold", "bilateral"},
    "atlas": {"labels", "bilateral"},
    "peak_of": {"within", "radius", "leave_one_out"},
    "vertices": {"radius"},
    "structures": set(),
    "parcels": set(),
}
_MAX_LISTED_LABELS = 40

_VertexIndices = Annotated[list[NonNegativeInt], Field(min_length=1, max_length=1000)]


class RegionSettings(Settings):
    """One entry of ``[regions]``. ``docs/regions.md`` explains each key."""

    spheres: list[tuple[float, float, float]] | None = Field(default=None, min_length=1, max_length=1000)
    radius: float | None = Field(default=None, ge=0, le=200)
    space: Name = "MNI"
    mask: InputPath | None = None
    threshold: float | None = None
    atlas: InputPath | None = None
    labels: list[int] | None = Field(default=None, min_length=1, max_length=10_000)
    peak_of: str | None = None
    within: Name | None = None
    leave_one_out: bool = True
    vertices: dict[Literal["left", "right"], _VertexIndices] | None = Field(default=None, min_length=1)
    structures: list[Name] | None = Field(default=None, min_length=1, max_length=100)
    parcels: list[Name] | None = Field(default=None, min_length=1, max_length=10_000)
    bilateral: bool = False
    weights: Literal["area", "equal"] = "area"

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given_keys = set(self.model_dump(exclude_defaults=True))
        kinds = given_keys & set(_OPTIONS_BY_KIND)
        if len(kinds) != 1:
            raise ValueError(
                f"a region needs exactly one of {format_list(_OPTIONS_BY_KIND)}; "
                f"found {format_list(sorted(kinds)) or 'none'}."
            )
        unused_keys = given_keys - kinds - _OPTIONS_BY_KIND[self.kind] - {"weights"}
        if unused_keys:
            raise ValueError(
                f"{format_list(sorted(unused_keys))} has no meaning with {self.kind}. Remove it."
            )
        if self.spheres and self.radius is None:
            raise ValueError("spheres need a radius in mm. Add one; 0 takes the nearest voxel.")
        if self.vertices and self.radius is None:
            raise ValueError("vertices need a radius in mm. Add one; 0 takes the vertices alone.")
        if self.is_whole_atlas and self.bilateral:
            raise ValueError("bilateral has no meaning with a whole atlas. Remove it, or give labels.")
        return self

    @property
    def is_whole_atlas(self) -> bool:
        """Whether this is an atlas without labels, which stands for one region for each label."""
        return self.atlas is not None and self.labels is None

    def check_single_region(self) -> None:
        """Raise InputError for a whole atlas, where only one region can be used."""
        if self.is_whole_atlas:
            raise InputError(
                "an atlas without labels stands for one region for each label; expected a single region "
                "here. Give labels, the numbers of the parcels to include."
            )

    @property
    def kind(self) -> str:
        """The key that defines the region, such as "spheres", "mask", "atlas" or "peak_of"."""
        return next(kind for kind in _OPTIONS_BY_KIND if getattr(self, kind) is not None)


# In Python a region may also be the keys as a dictionary, or a mask image.
type RegionLike = RegionSettings | Mapping[str, Any] | ImageLike


def parse_region(region: RegionLike) -> RegionSettings | ImageLike:
    """Validate `region` if it is a dictionary of keys, and otherwise return it unchanged."""
    if isinstance(region, Mapping):
        return RegionSettings.parse(region)
    return region


def rasterize_region(region: RegionLike, grid: VoxelGrid) -> np.ndarray:
    """Mark the voxels of a region.

    Parameters
    ----------
    region
        Spheres, a mask or atlas labels. Images may be on any grid.
    grid
        The grid of the result.

    Returns
    -------
    bool array of shape ``grid.shape``

    Raises
    ------
    InputError
        If the region, or one of its spheres or labels, is empty.
    """
    region = parse_region(region)
    if not isinstance(region, RegionSettings):
        return _read_mask(region, grid, threshold=0)
    region.check_single_region()
    if region.mask:
        return _read_mask(region.mask, grid, region.threshold or 0)
    if region.atlas:
        return _read_atlas_mask(region.atlas, region.labels or [], grid)
    if region.peak_of:
        raise InputError(
            f'the region has peak_of = "{region.peak_of}", which depends on a group result; expected '
            "spheres, mask or atlas here."
        )
    if not region.spheres:
        raise InputError(
            f"a region of {region.kind} needs surface, CIFTI or parcel data; expected spheres, mask or atlas "
            "for a volume."
        )
    return _make_spheres(np.array(region.spheres, float), region.radius or 0, grid)


def _make_spheres(centers: np.ndarray, radius: float, grid: VoxelGrid) -> np.ndarray:
    mask = np.zeros(grid.shape, bool)
    for center in centers:
        sphere = grid.make_sphere_mask(center[None], radius)
        if not sphere.any():
            raise InputError(
                f"the sphere at {center.tolist()} mm is empty: it lies outside the maps ({grid}). "
                "Check its coordinates."
            )
        mask |= sphere
    return mask


def _read_mask(source: ImageLike, grid: VoxelGrid, threshold: float) -> np.ndarray:
    values, source_grid = read_volume(source)
    mask = values > threshold
    if not mask.any():
        raise InputError(
            f"{get_image_name(source)}: the mask is empty (no value above {threshold:g}). Replace it."
        )
    return _resample_mask(mask, source, source_grid, grid)


def _read_atlas_mask(path: Path, labels: list[int], grid: VoxelGrid) -> np.ndarray:
    values, source_grid = read_volume(path)
    values = values.round()
    mask = np.isin(values, labels)
    missing_labels = sorted(set(labels) - set(np.unique(values[mask]).tolist()))
    if missing_labels:
        available = format_list((f"{label:g}" for label in np.unique(values)), _MAX_LISTED_LABELS)
        raise InputError(
            f"{path}: label {format_list(missing_labels)} is empty in this atlas. Choose from: {available}."
        )
    return _resample_mask(mask, path, source_grid, grid)


def _resample_mask(
    mask: np.ndarray, source: ImageLike, source_grid: VoxelGrid, grid: VoxelGrid
) -> np.ndarray:
    resampled = grid.resample(mask, source_grid)
    if not resampled.any():
        raise InputError(
            f"{get_image_name(source)}: the region is empty on the maps' grid ({grid}): it lies outside it, "
            "or between its voxels. Check that both are in the same space, or use a larger region."
        )
    return resampled

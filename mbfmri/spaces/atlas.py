"""Anatomical references: atlases that name coordinates, and the MNI template that nilearn ships."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, Self

import nibabel as nib
import numpy as np
from pydantic import model_validator
lazy import pandas as pd
lazy from nilearn import datasets

from mbfmri.errors import InputError, format_list
from mbfmri.settings import InputPath, Settings
from mbfmri.spaces.grid import VoxelGrid
from mbfmri.spaces.nifti import ImageLike, read_volume
from mbfmri.spaces.nilearn_data import find_nilearn_data
from mbfmri.spaces.volume import VolumeSpace
lazy from mbfmri.tabular.columns import format_label
lazy from mbfmri.tabular.io import read_table

_DATA_DIRECTORY = Path(__file__).with_name("data")  # its LICENSE.md gives the source of each file
_BUILTIN_MAX_DISTANCE = 4  # mm; peaks of smoothed maps often lie just outside the grey matter
_MNI_TEMPLATE_FILE = "mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
_MIN_BRAIN_INTENSITY = 0.2  # of the template, as in nilearn's load_mni152_brain_mask
# The function of nilearn.datasets that fetches each atlas, and its arguments.
_FETCHERS = {
    "harvard_oxford_cortical": ("fetch_atlas_harvard_oxford", {"atlas_name": "cort-maxprob-thr25-2mm"}),
    "harvard_oxford_subcortical": ("fetch_atlas_harvard_oxford", {"atlas_name": "sub-maxprob-thr25-2mm"}),
    "aal": ("fetch_atlas_aal", {}),
    "pauli_2017": ("fetch_atlas_pauli_2017", {"atlas_type": "deterministic"}),
}


class AtlasSettings(Settings):
    """A label `image` with an optional table of its `names`, a `builtin` atlas, or one to `fetch`."""

    image: InputPath | None = None
    names: InputPath | None = None
    builtin: Literal["harvard_oxford"] | None = None
    fetch: Literal["harvard_oxford_cortical", "harvard_oxford_subcortical", "aal", "pauli_2017"] | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        sources = [source for source in (self.image, self.builtin, self.fetch) if source is not None]
        if len(sources) != 1 or (self.names and self.image is None):
            raise ValueError("an atlas needs either image (with names, if you have them), builtin or fetch.")
        return self


@dataclass(frozen=True, eq=False)
class Atlas:
    """A parcellation, on a grid that need not be the data's.

    Attributes
    ----------
    labels : int32 array of shape ``grid.shape``
        0 is the background.
    grid
        The grid of `labels`.
    names
        The name of each parcel, by its label as text.
    max_distance
        In mm. A point in the background that is this close to a parcel is named "near" that parcel.
    """

    labels: np.ndarray
    grid: VoxelGrid
    names: dict[str, str]
    max_distance: float = 0

    def get_parcel_name(self, coordinates: np.ndarray) -> str | None:
        """Get the name of the parcel that contains a point.

        Parameters
        ----------
        coordinates : array of shape (3,)
            In mm.

        Returns
        -------
        str or None
            The label's number if it has no name; None in the background or outside the atlas.
        """
        voxel = self.grid.find_nearest_voxels(coordinates).astype(int)
        if (voxel < 0).any() or (voxel >= self.grid.shape).any():
            return None
        label = self.labels[tuple(voxel)]
        if label == 0:
            return self._find_nearby_name(voxel) if self.max_distance else None
        return self.names.get(str(label), str(label))

    def _find_nearby_name(self, voxel: np.ndarray) -> str | None:
        offsets = self.grid.list_sphere_offsets(self.max_distance)
        distances = np.linalg.norm(offsets * self.grid.voxel_size, axis=1)
        neighbors = voxel + offsets[np.argsort(distances, kind="stable")]
        is_inside = ((neighbors >= 0) & (neighbors < self.grid.shape)).all(axis=1)
        labels = self.labels[*neighbors[is_inside].T]
        if not labels.any():
            return None
        nearest_label = str(labels[labels > 0][0])
        return f"near {self.names.get(nearest_label, nearest_label)}"


def _fetch_atlas(name: str) -> tuple[ImageLike, pd.DataFrame]:
    function_name, arguments = _FETCHERS[name]
    try:
        fetched = getattr(datasets, function_name)(verbose=0, **arguments)
    except OSError as error:
        raise InputError(
            f"nilearn could not fetch the atlas '{name}' ({error}). Give its file as image."
        ) from None
    return fetched.maps, fetched.lut[["index", "name"]]


def _parse_parcel_names(table: pd.DataFrame, location: Path | str) -> dict[str, str]:
    """Take labels from the column "index" or the first numeric one, and names from "name" or other text."""
    numeric_columns = [column for column in table if table[column].dtype.kind in "fiu"]
    text_columns = [column for column in table if column not in numeric_columns]
    if not (numeric_columns and text_columns):
        raise InputError(
            f"{location}: the columns are {format_list(table)}; expected one of label numbers "
            "and one of names."
        )
    label_column = "index" if "index" in numeric_columns else numeric_columns[0]
    name_column = "name" if "name" in text_columns else text_columns[0]
    return {format_label(label): str(name) for label, name in zip(table[label_column], table[name_column])}


def read_parcel_names(path: Path) -> dict[str, str]:
    """Read a table of parcels' names, such as a BIDS ``dseg.tsv``, by each label as text."""
    return _parse_parcel_names(read_table(path), path)


def read_atlas(settings: AtlasSettings) -> Atlas:
    """Read the atlas that `settings` names, fetching it if necessary."""
    if settings.builtin:
        return _load_builtin_atlas(settings.builtin)
    source: ImageLike = settings.image
    names = {}
    if settings.fetch:
        source, table = _fetch_atlas(settings.fetch)
        names = _parse_parcel_names(table, settings.fetch)
    elif settings.names:
        names = read_parcel_names(settings.names)
    values, grid = read_volume(source)
    return Atlas(np.nan_to_num(values).round().astype(np.int32), grid, names)


@cache
def _load_builtin_atlas(name: str) -> Atlas:
    image_path = _DATA_DIRECTORY / f"{name}_dseg.nii.gz"
    atlas = read_atlas(AtlasSettings(image=image_path, names=_DATA_DIRECTORY / f"{name}_dseg.tsv"))
    return replace(atlas, max_distance=_BUILTIN_MAX_DISTANCE)


@cache
def _read_mni_volume() -> tuple[np.ndarray, VoxelGrid]:
    """Read the template at 1 mm, scaled to a maximum of 1. Calls share the array."""
    volume, grid = read_volume(find_nilearn_data(_MNI_TEMPLATE_FILE))
    return volume / volume.max(), grid


@cache
def load_mni_template(voxel_size: int = 1) -> tuple[np.ndarray, VolumeSpace]:
    """Load the ICBM152 symmetric 2009a T1 template.

    Parameters
    ----------
    voxel_size : int
        In mm.

    Returns
    -------
    values : float32 array of shape (n_features,)
        From 0 to 1. Calls share the array, so do not modify it.
    space : VolumeSpace
        Every voxel of the template's grid.
    """
    volume, grid = _read_mni_volume()
    decimated = volume[::voxel_size, ::voxel_size, ::voxel_size]
    affine = grid.affine @ np.diag([voxel_size, voxel_size, voxel_size, 1])
    space = VolumeSpace.from_mask(np.ones(decimated.shape, bool), affine)
    return decimated.ravel(), space


def make_mni_brain_space(bounds: np.ndarray, voxel_size: float) -> VolumeSpace:
    """Make the space of the MNI brain mask within a box.

    Parameters
    ----------
    bounds : array of shape (2, 3)
        The lowest and the highest coordinates, in mm.
    voxel_size
        In mm.

    Returns
    -------
    VolumeSpace
        With its features in file order.
    """
    lowest, highest = bounds
    x, y, z = ((highest - lowest) // voxel_size + 1).astype(int).tolist()
    grid = VoxelGrid((x, y, z), nib.affines.from_matvec(voxel_size * np.eye(3), lowest))
    template, template_grid = _read_mni_volume()
    return VolumeSpace(grid, grid.resample(template, template_grid) > _MIN_BRAIN_INTENSITY, order="F")

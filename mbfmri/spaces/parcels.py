"""The space of the parcels of an atlas, whose series are computed from a run or read from a file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

import numpy as np
lazy import pandas as pd
lazy from scipy import sparse

from mbfmri import limits
from mbfmri.errors import InputError, format_list, format_unknown_name
from mbfmri.spaces.base import Component, ReadBuffer, Smoother, Space, TimeSeries, compute_global_mean
from mbfmri.spaces.formats import ImageLike, MapFormat, get_format, get_image_name, list_hemisphere_paths
from mbfmri.spaces.grid import VoxelGrid
from mbfmri.spaces.labels import LabelMap, StoredMap, read_label_map, read_parcel_names_by_label
from mbfmri.spaces.parcel_tables import check_same_parcels, read_parcel_table, write_parcel_table
from mbfmri.spaces.regions import RegionLike, RegionSettings, parse_region
from mbfmri.spaces.surface import SurfaceSpace
from mbfmri.spaces.surface_io import expand_maps, find_varying_features
from mbfmri.spaces.surface_regions import MIN_SUBCORTICAL_FRACTION
from mbfmri.stats.adjacency import Adjacency


@dataclass(frozen=True, eq=False)
class Parcellation:
    """Averages a run within parcels.

    Attributes
    ----------
    source_space : Space
        The voxels or vertices that are in a parcel.
    weights : csr_array of shape (n_parcels, source_space.n_features)
        Not normalised.
    """

    source_space: Space
    weights: sparse.csr_array

    def compute_cache_key(self) -> list[Any]:
        """Return all that the means depend on."""
        weights = self.weights
        return [self.source_space, weights.shape, weights.data, weights.indices, weights.indptr]

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, shape (n_volumes, n_features), over each parcel's features that are never NaN.

        The result has the shape (n_volumes, n_parcels), and is NaN for a parcel without such features.
        """
        has_data = np.isfinite(values.sum(axis=0))
        weights = self.weights.copy()
        weights.data *= has_data[weights.indices]
        weights.eliminate_zeros()
        with np.errstate(invalid="ignore"):
            return np.stack([weights @ row for row in values]) / weights.sum(axis=1)


@dataclass(frozen=True, eq=False)
class ParcelSpace:
    """Named parcels, as a `Space` without geometry. `VolumeSpace` documents the methods.

    Create one with `read_space` or `from_atlas`.

    Attributes
    ----------
    all_names
        The parcels of the files that are written.
    indices : int array of shape (n_features,)
        The features among them, in ascending order.
    parcellation
        What computes the series of `all_names`. None if they are read from files.
    """

    all_names: tuple[str, ...]
    indices: np.ndarray
    parcellation: Parcellation | None = None

    @classmethod
    def from_names(cls, names: Sequence[str]) -> Self:
        """Create the space of the parcels `names`."""
        return cls(tuple(names), np.arange(len(names)))

    @classmethod
    def from_atlas(cls, atlas: ImageLike, space: Space, weighting: Literal["area", "equal"] = "area") -> Self:
        """Create the space of an atlas's parcels, which averages the runs that it reads.

        Parameters
        ----------
        atlas
            As for `read_label_map`.
        space
            The voxels or vertices of the runs that may contribute.
        weighting
            Whether a vertex is weighted by its area, which needs the meshes.

        Returns
        -------
        ParcelSpace
            It has every parcel of the atlas, in the order of the labels.
        """
        label_map = read_label_map(atlas)
        if len(label_map.names) > limits.MAX_PARCELS:
            raise InputError(
                f"{get_image_name(atlas)}: {len(label_map.names):,} labels exceed the limit of "
                f"{limits.MAX_PARCELS:,} parcels. Check that it is an atlas."
            )
        labels = _sample_labels(label_map, space)
        features = np.flatnonzero(labels)
        if not len(features):
            raise InputError(
                f"{get_image_name(atlas)}: no parcel lies in the data ({space}); expected at least 1. Use an "
                "atlas in the data's space and format."
            )
        feature_weights = space.get_mean_weights(features) if weighting == "area" else np.ones(len(features))
        parcel_indices = np.searchsorted(list(label_map.names), labels[features])
        shape = (len(label_map.names), len(features))
        weights = sparse.csr_array((feature_weights, (parcel_indices, np.arange(len(features)))), shape=shape)
        parcellation = Parcellation(space.select_features(labels > 0), weights)
        return cls(tuple(label_map.names.values()), np.arange(len(label_map.names)), parcellation)

    # Features

    @property
    def map_format(self) -> MapFormat:
        """Maps are tables with the columns ``parcel`` and ``value``."""
        return "table"

    @property
    def feature_noun(self) -> str:
        """What messages call a feature."""
        return "parcel"

    @property
    def n_features(self) -> int:
        """The number of parcels."""
        return len(self.indices)

    @cached_property
    def names(self) -> list[str]:
        """The name of each feature."""
        return [self.all_names[index] for index in self.indices]

    @property
    def coordinates(self) -> np.ndarray:
        """NaN, shape (n_features, 3)."""
        return np.full((self.n_features, 3), np.nan)

    @property
    def feature_sizes(self) -> np.ndarray:
        """1 for each parcel."""
        return np.ones(self.n_features)

    @property
    def components(self) -> list[Component]:
        """All parcels, as one component without extent."""
        return [Component("parcels", np.arange(self.n_features), 0)]

    def describe_features(self, features: np.ndarray) -> pd.DataFrame:
        """Tabulate the ``parcel`` names of `features`."""
        return pd.DataFrame({"parcel": [self.names[feature] for feature in features]}, dtype=str)

    def get_mean_weights(self, features: np.ndarray) -> np.ndarray:
        """Get equal weights for `features`."""
        return np.ones(len(features))

    def require_geometry(self) -> None:
        """Do nothing, since parcels need no further file."""

    def __str__(self) -> str:
        return f"{len(self.all_names)} parcels: {format_list(self.all_names, 3)}"

    # Subspaces

    def select_features(self, feature_mask: np.ndarray) -> Self:
        """Return the subspace of the features where `feature_mask`, shape (n_features,), is true."""
        return replace(self, indices=self.indices[feature_mask])

    def get_full_space(self) -> Self:
        """Get the space of all parcels."""
        return replace(self, indices=np.arange(len(self.all_names)))

    def is_aligned_with(self, other: Space) -> bool:
        """Return whether both spaces select from the same parcels, in the same order."""
        return isinstance(other, ParcelSpace) and self.all_names == other.all_names

    def find_features(self, other: Self) -> np.ndarray:
        """Find the index here of each feature of `other`; -1 where it is missing."""
        return pd.Index(self.names).get_indexer(pd.Index(other.names))

    def find_nearest_features(self, coordinates: np.ndarray) -> np.ndarray:
        """Return -1 for each of `coordinates` (n, 3), since parcels have no location."""
        return np.full(len(coordinates), -1)

    def get_region_mask(self, region: RegionLike) -> np.ndarray:
        """Get the parcels that `region` names, or that its atlas labels or its mask of parcels select."""
        region = parse_region(region)
        if not isinstance(region, RegionSettings):
            return self.read_map(region) > 0
        region.check_single_region()
        if region.mask:
            return self.read_map(region.mask) > (region.threshold or 0)
        if not (region.parcels or region.atlas):
            self._reject_geometry(f"a region defined by {region.kind}")
        names = region.parcels or _get_label_names(region)
        for name in names:
            if name not in self.all_names:
                raise InputError(format_unknown_name("parcel", name, self.all_names))
        return np.isin(self.names, names)

    # Neighbourhoods

    def _reject_geometry(self, purpose: str) -> NoReturn:
        raise InputError(
            f"{purpose} needs voxels or vertices, but the data are parcels. Remove it, or define a region by "
            "parcels, a list of their names."
        )

    def get_sphere_mask(self, centers: np.ndarray | Sequence[Sequence[float]], radius: float) -> np.ndarray:
        """Raise InputError."""
        self._reject_geometry("a sphere")

    def find_neighborhoods(self, centers: np.ndarray, radius: float) -> sparse.csr_array:
        """Raise InputError."""
        self._reject_geometry("a searchlight")

    def make_smoother(self, fwhm: float | np.ndarray) -> Smoother:
        """Raise InputError."""
        self._reject_geometry("smoothing")

    def sample_map(self, stored: StoredMap) -> np.ndarray:
        """Raise InputError."""
        self._reject_geometry(stored.name)

    def get_adjacency(self, connectivity: int) -> Adjacency:
        """Get a graph without edges."""
        return Adjacency.from_edges(np.empty((0, 2), int), self.n_features)

    # Files

    def _read_columns(self, source: ImageLike) -> np.ndarray:
        """Read a file of parcels as float32, shape (n_samples, n_features), matching them by name."""
        table = read_parcel_table(source)
        check_same_parcels(source, table.columns, self.all_names)
        return table[self.names].to_numpy(np.float32, copy=True)

    def read_map(self, source: ImageLike, zero_background: bool = False) -> np.ndarray:
        """Read one value for each parcel. Zeros are data."""
        values = self._read_columns(source)
        if len(values) != 1:
            raise InputError(
                f"{get_image_name(source)}: holds {len(values)} values for each parcel; expected 1. Save the "
                "map to use by itself."
            )
        return np.where(np.isinf(values[0]), np.nan, values[0])

    def read_nonzero_mask(self, source: ImageLike) -> np.ndarray:
        """Read where a table of parcels is neither 0 nor missing, as a bool array of shape (n_features,)."""
        return np.abs(self.read_map(source)) > 0

    def read_series(
        self,
        source: ImageLike,
        smoothing_fwhm: float = 0,
        compute_global_means: bool = False,
        buffer: ReadBuffer | None = None,
    ) -> TimeSeries:
        """Read or compute the parcels' series. They are never smoothed, whatever `smoothing_fwhm`."""
        if self.parcellation is not None:
            series = self.parcellation.source_space.read_series(source, 0, compute_global_means, buffer)
            means = self.parcellation.compute_means(series.values)[:, self.indices]
            return TimeSeries(np.ascontiguousarray(means, np.float32), series.global_means)
        values = np.ascontiguousarray(self._read_columns(source))
        values[:, ~find_varying_features(values)] = np.nan
        global_means = (
            np.array([compute_global_mean(row) for row in values]) if compute_global_means else None
        )
        return TimeSeries(values, global_means)

    def to_image(self, data: np.ndarray, fill_value: float | None = None) -> pd.Series | pd.DataFrame:
        """Convert a map to a Series by parcel name, or several to a DataFrame with a row for each map."""
        dtype = np.float32 if data.dtype.kind == "f" else np.int32
        values = expand_maps(data.astype(dtype), self.indices, len(self.all_names), fill_value)
        names = pd.Index(self.all_names, name="parcel")
        if values.ndim == 1:
            return pd.Series(values, names, name="value")
        return pd.DataFrame(values, columns=names)

    def write_data(self, data: np.ndarray, path: Path, fill_value: float | None = None) -> None:
        """Write ``to_image(data, fill_value)`` with `write_parcel_table`."""
        write_parcel_table(self.to_image(data, fill_value), path)

    def write_series(
        self, maps: Iterable[np.ndarray], path: Path, volume_count: int, tr: float, description: str
    ) -> None:
        """Write a run as a TSV file with a column for each parcel. It records no timing."""
        self.write_data(np.fromiter(maps, np.dtype((np.float32, self.n_features)), volume_count), path)


def _sample_labels(label_map: LabelMap, space: Space) -> np.ndarray:
    """Sample an atlas, without the cortical parcels of a volume that only touch a CIFTI file's voxels."""
    labels = label_map.sample(space)
    grid = label_map.stored.geometry
    if not (isinstance(space, SurfaceSpace) and isinstance(grid, VoxelGrid) and space.subcortex):
        return labels
    atlas_labels, atlas_counts = np.unique(label_map.stored.values, return_counts=True)
    label_indices = np.searchsorted(atlas_labels, labels)
    sampled_volumes = np.bincount(label_indices, minlength=len(atlas_labels)) * space.subcortex.voxel_volume
    is_subcortical = sampled_volumes >= MIN_SUBCORTICAL_FRACTION * atlas_counts * grid.voxel_volume
    return labels * is_subcortical[label_indices]


def _get_label_names(region: RegionSettings) -> list[str]:
    """Get the names that `ParcelSpace.from_atlas` gives to the labels of an atlas region."""
    assert region.atlas is not None and region.labels is not None
    paths: Sequence[Path] = [region.atlas]
    if region.bilateral and get_format(region.atlas) == "gifti":
        paths = list_hemisphere_paths(region.atlas)
    tables = [read_parcel_names_by_label(path) for path in paths]
    missing_labels = [label for label in region.labels if not any(label in table for table in tables)]
    if missing_labels:
        raise InputError(
            f"{region.atlas}: label {format_list(missing_labels)} is empty or the background; expected only "
            "parcels of this atlas."
        )
    return [table[label] for table in tables for label in region.labels if label in table]

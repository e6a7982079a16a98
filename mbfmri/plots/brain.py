"""Brain maps: voxels on orthogonal slices, vertices on the cortex, and parcels as bars."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from mbfmri.group.geometry import SURFACE_DIMENSION
from mbfmri.group.results import MapResult
from mbfmri.plots.cortex import CORTEX_HEIGHT, CORTEX_WIDTH, draw_cortex
from mbfmri.plots.glass import GLASS_BOUNDS, draw_glass_brain, measure_thickness
from mbfmri.plots.overlay import draw_overlay, set_image_title
from mbfmri.plots.parcels import plot_parcels
from mbfmri.plots.style import GRAY, Canvas, Figure, TargetAxes
from mbfmri.spaces.atlas import load_mni_template
from mbfmri.spaces.base import Space
from mbfmri.spaces.formats import ImageLike
from mbfmri.spaces.io import read_space
from mbfmri.spaces.mesh_files import MeshLike
from mbfmri.spaces.parcels import ParcelSpace
from mbfmri.spaces.surface import SurfaceSpace
from mbfmri.spaces.volume import VolumeSpace

MIN_Z_LIMIT = 4.0  # of the colour scale, so that a map of noise looks pale

# The anatomy that is shown around a map, in mm: more along an axis on which the map covers only a slab.
_MAX_SLAB_EXTENT = 100
_SLAB_MARGIN = 24.0
_WHOLE_BRAIN_MARGIN = 6.0
_GLASS_PIXEL_SIZE = 2.0

# The layout, in inches.
_MAX_ROW_WIDTH = 8.4
_MAX_SLICE_HEIGHT = 2.5
_TITLE_HEIGHT = 0.3
_SLICE_GAP = 0.12
_COLORBAR_WIDTH = 1.3
_MAX_COLORBAR_HEIGHT = 2.0


class _Plane(NamedTuple):
    """The world axes of a slice: 0 for x, 1 for y and 2 for z."""

    horizontal: int
    vertical: int
    normal: int
    name: str


_PLANES = (_Plane(1, 2, 0, "sagittal"), _Plane(0, 2, 1, "coronal"), _Plane(0, 1, 2, "axial"))


@dataclass(frozen=True, eq=False)
class BrainMap:
    """A map to draw.

    Attributes
    ----------
    values : float array of shape (n_features,)
        NaN where there is no value.
    space : Space
    """

    values: np.ndarray
    space: Space

    @classmethod
    def from_image(cls, source: ImageLike, mesh: MeshLike | None = None) -> Self:
        """Read an image of one map, or its file. A surface map needs a `mesh`, unless it has its own."""
        space = read_space([source], mesh=mesh)
        return cls(space.read_map(source), space)

    @classmethod
    def from_mni_template(cls, voxel_size: int = 1) -> Self:
        """Load the MNI template at `voxel_size` mm. Its values are from 0 to 1."""
        return cls(*load_mni_template(voxel_size))

    def select_voxels(self) -> Self | None:
        """Select the part that slices can show: a whole volume, or the subcortex. None if there is none."""
        if isinstance(self.space, VolumeSpace):
            return self
        subcortex = self.space.to_subcortex(self.values) if isinstance(self.space, SurfaceSpace) else None
        return type(self)(*subcortex) if subcortex else None

    def sample(self, coordinates: np.ndarray, order: int = 0) -> np.ndarray:
        """Return `VolumeSpace.interpolate` at `coordinates`, shape (..., 3), in mm."""
        assert isinstance(self.space, VolumeSpace)
        return self.space.interpolate(self.values, coordinates, order)

    def sample_values(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the same as `sample` at order 0, but look up only the points in the box of the values."""
        assert isinstance(self.space, VolumeSpace)
        voxel_extents = np.abs(self.space.affine[:3, :3]).sum(axis=1)
        lowest, highest = self._value_bounds + np.array([-voxel_extents, voxel_extents])
        is_inside = np.ones(coordinates.shape[:-1], bool)
        for positions, low, high in zip(np.unstack(coordinates, axis=-1), lowest, highest):
            is_inside &= (positions >= low) & (positions <= high)
        samples = np.full(is_inside.shape, np.nan, self.values.dtype)
        samples[is_inside] = self.sample(coordinates[is_inside])
        return samples

    def find_peak(self) -> np.ndarray:
        """Return the coordinates of the largest absolute value, in mm, shape (3,)."""
        magnitudes = np.nan_to_num(np.abs(self.values))
        return self.space.coordinates[magnitudes.argmax()]

    def compute_bounds(self) -> np.ndarray:
        """Return the lowest and highest coordinates to show, in mm, shape (2, 3)."""
        is_slab = np.ptp(self._value_bounds, axis=0) <= _MAX_SLAB_EXTENT
        margins = np.where(is_slab, _SLAB_MARGIN, _WHOLE_BRAIN_MARGIN)
        return self._value_bounds + np.array([-margins, margins])

    @cached_property
    def _value_bounds(self) -> np.ndarray:
        """The lowest and highest coordinates of the features with a value, or else of all: shape (2, 3)."""
        has_value = np.isfinite(self.values)
        space = self.space.select_features(has_value) if has_value.any() else self.space
        coordinates = space.coordinates
        return np.array([coordinates.min(axis=0), coordinates.max(axis=0)])

    def compute_color_limit(self, min_limit: float) -> float:
        """Return the largest absolute value, or `min_limit` if that is larger."""
        return float(np.nanmax(np.abs(self.values), initial=min_limit))


@dataclass(frozen=True)
class MapLayout:
    """What to show of a map, and where.

    Attributes
    ----------
    is_shown : bool array of shape (n_features,), optional
        The features that pass a threshold. Default: all.
    is_glass : bool
        Whether voxels are projected through a glass brain instead of being sliced.
    target
        The axes to draw in. Default: a new figure.
    """

    is_shown: np.ndarray | None = None
    is_glass: bool = False
    target: TargetAxes = None


_DEFAULT_LAYOUT = MapLayout()


def get_z_map(result: MapResult) -> BrainMap:
    """Return the whole-brain z scores of a group contrast or conjunction."""
    return BrainMap(result.stat_map.z.astype(np.float32), result.stat_map.space)


def plot_z_map(
    z_map: BrainMap,
    is_significant: np.ndarray,
    cuts: Sequence[np.ndarray],
    anatomy: BrainMap | None,
    layout: MapLayout = _DEFAULT_LAYOUT,
) -> Figure:
    """Plot z scores. Significant features are opaque and outlined, and the others fade with their z.

    Parameters
    ----------
    z_map : BrainMap
    is_significant : bool array of shape (n_features,)
    cuts, anatomy, layout
        As for `plot_map`.

    Returns
    -------
    Figure
    """
    limit = z_map.compute_color_limit(MIN_Z_LIMIT)
    color_scale = ScalarMappable(Normalize(-limit, limit), "RdBu_r")
    highlight = BrainMap(is_significant.astype(np.float32), z_map.space)
    return plot_map(z_map, cuts, anatomy, color_scale, "z", highlight, layout)


def plot_signed_map(
    brain_map: BrainMap,
    anatomy: BrainMap | None,
    cuts: Sequence[np.ndarray] = (),
    layout: MapLayout = _DEFAULT_LAYOUT,
) -> Figure:
    """Plot any map on a colour scale that is symmetric about 0. See `plot_map`."""
    limit = brain_map.compute_color_limit(1e-30)
    color_scale = ScalarMappable(Normalize(-limit, limit), "RdBu_r")
    return plot_map(brain_map, cuts, anatomy, color_scale, "value", layout=layout)


def plot_coverage(participant_counts: BrainMap, anatomy: BrainMap | None) -> Figure:
    """Plot the number of participants with data, translucent, at the map's centre. See `plot_map`."""
    color_scale = ScalarMappable(Normalize(0, participant_counts.compute_color_limit(1)), "viridis")
    voxels = participant_counts.select_voxels()
    cuts = [voxels.compute_bounds().mean(axis=0)] if voxels else []
    no_highlight = replace(participant_counts, values=np.zeros_like(participant_counts.values))
    return plot_map(participant_counts, cuts, anatomy, color_scale, "participants", no_highlight)


def plot_map(
    brain_map: BrainMap,
    cuts: Sequence[np.ndarray],
    anatomy: BrainMap | None,
    color_scale: ScalarMappable,
    colorbar_label: str,
    highlight: BrainMap | None = None,
    layout: MapLayout = _DEFAULT_LAYOUT,
) -> Figure:
    """Plot a map's vertices on the cortex, its voxels in rows of three orthogonal slices, or its parcels.

    Parameters
    ----------
    brain_map : BrainMap
    cuts : sequence of arrays of shape (3,)
        The point that each row's slices pass through, in mm. If empty, the voxel of largest magnitude.
    anatomy : BrainMap or None
        The background of slices, from 0 to 1. With None, the voxels that have a value are the background.
    color_scale : ScalarMappable
    colorbar_label : str
    highlight : BrainMap, optional
        Positive where the map is to be opaque and outlined. By default all of it is opaque.
    layout : MapLayout

    Returns
    -------
    Figure
    """
    space = brain_map.space
    shown_map = brain_map
    if layout.is_shown is not None:
        shown_map = replace(brain_map, values=np.where(layout.is_shown, brain_map.values, np.nan))
    if isinstance(space, ParcelSpace):
        is_highlighted = highlight.values > 0 if highlight else None
        return plot_parcels(
            space.names, shown_map.values, color_scale, colorbar_label, is_highlighted, layout.target
        )

    width = height = 0.0
    voxels = brain_map.select_voxels()
    if voxels:
        cuts = [voxels.find_peak()] if layout.is_glass or not cuts else cuts
        bounds = GLASS_BOUNDS if layout.is_glass and anatomy else voxels.compute_bounds()
        row_layout = _RowLayout.from_bounds(bounds)
        width = row_layout.row_width
        height = row_layout.row_height * len(cuts) + 0.05
    cortex_bottom = height
    has_cortex = any(component.dimension == SURFACE_DIMENSION for component in space.components)
    if has_cortex:
        width = CORTEX_WIDTH
        height += CORTEX_HEIGHT

    canvas = Canvas.from_target(width + _COLORBAR_WIDTH, height, layout.target)
    if isinstance(space, SurfaceSpace) and has_cortex:
        highlights = space.to_hemispheres(highlight.values) if highlight else None
        values = space.to_hemispheres(shown_map.values)
        draw_cortex(canvas, cortex_bottom, space.meshes, values, color_scale, highlights)
    if voxels:
        layers = _VoxelLayers(
            background=anatomy or replace(voxels, values=np.where(np.isfinite(voxels.values), 0.7, 0)),
            is_anatomical=anatomy is not None,
            overlay=shown_map.select_voxels() or voxels,
            highlight=highlight.select_voxels() if highlight else None,
            color_scale=color_scale,
        )
        left = 0.05 + (width - row_layout.row_width) / 2
        for row, cut in enumerate(cuts):
            bottom = (len(cuts) - 1 - row) * row_layout.row_height + 0.03
            panels = row_layout.add_row(canvas, left, bottom)
            if layout.is_glass:
                _draw_projections(panels, bounds, layers)
            else:
                _draw_slices(panels, bounds, cut, layers)
    colorbar_height = min(0.7 * height, _MAX_COLORBAR_HEIGHT)
    colorbar_axes = canvas.add_axes(width + 0.5, (height - colorbar_height) / 2, 0.12, colorbar_height)
    canvas.figure.colorbar(color_scale, colorbar_axes, label=colorbar_label)
    return canvas.figure


@dataclass(frozen=True)
class _RowLayout:
    """The size of a row of three orthogonal views, in inches, with `extents` of shape (3,) in mm."""

    extents: np.ndarray
    inches_per_mm: float
    row_width: float
    row_height: float

    @classmethod
    def from_bounds(cls, bounds: np.ndarray) -> Self:
        extents = bounds[1] - bounds[0]
        width_mm = sum(extents[plane.horizontal] for plane in _PLANES)
        height_mm = max(extents[plane.vertical] for plane in _PLANES)
        inches_per_mm = min(_MAX_ROW_WIDTH / width_mm, _MAX_SLICE_HEIGHT / height_mm)
        return cls(
            extents, inches_per_mm, width_mm * inches_per_mm, height_mm * inches_per_mm + _TITLE_HEIGHT
        )

    def add_row(self, canvas: Canvas, left: float, bottom: float) -> list[Axes]:
        """Add axes for each of `_PLANES`, with the sides marked where both are in view."""
        panels = []
        for plane in _PLANES:
            width = self.extents[plane.horizontal] * self.inches_per_mm
            axes = canvas.add_axes(left, bottom, width, self.row_height - _TITLE_HEIGHT)
            if plane.horizontal == 0:
                set_image_title(axes, " L", loc="left", color=GRAY)
                set_image_title(axes, "R ", loc="right", color=GRAY)
            panels.append(axes)
            left += width + _SLICE_GAP
        return panels


@dataclass(frozen=True)
class _VoxelLayers:
    """The volumes of one view. Unless it `is_anatomical`, the `background` is a uniform mask."""

    background: BrainMap
    is_anatomical: bool
    overlay: BrainMap
    highlight: BrainMap | None
    color_scale: ScalarMappable

    def sample_overlay(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Sample `overlay` and `highlight` at `coordinates`, shape (..., 3), in mm.

        Only a point with a value can be highlighted.
        """
        values = self.overlay.sample_values(coordinates)
        if self.highlight is None:
            return values, None
        has_value = np.isfinite(values)
        is_highlighted = np.zeros_like(has_value)
        is_highlighted[has_value] = self.highlight.sample(coordinates[has_value]) > 0
        return values, is_highlighted


@lru_cache(maxsize=1)
def _prepare_projections(
    background: BrainMap, *bounds: Sequence[float]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return a grid between the corners `bounds`, shape (x, y, z, 3) in mm, and `measure_thickness` on it.

    All glass brains of a report share them.
    """
    ticks = [np.arange(low, high + _GLASS_PIXEL_SIZE, _GLASS_PIXEL_SIZE) for low, high in zip(*bounds)]
    coordinates = np.stack(np.meshgrid(*ticks, indexing="ij"), axis=-1)
    return coordinates, measure_thickness(background.sample(coordinates))


def _draw_projections(panels: list[Axes], bounds: np.ndarray, layers: _VoxelLayers) -> None:
    coordinates, thicknesses = _prepare_projections(layers.background, *map(tuple, bounds))
    values, is_highlighted = layers.sample_overlay(coordinates)
    for axes, plane in zip(panels, _PLANES):
        thickness = thicknesses[plane.normal]
        draw_glass_brain(axes, plane.normal, values, thickness, layers.color_scale, is_highlighted)
        set_image_title(axes, plane.name)


def _draw_slices(panels: list[Axes], bounds: np.ndarray, cut: np.ndarray, layers: _VoxelLayers) -> None:
    pixel_size = max(0.5, np.ptp(bounds, axis=0).max() / 300)
    for axes, plane in zip(panels, _PLANES):
        coordinates = _make_pixel_coordinates(bounds, plane, cut[plane.normal], pixel_size)
        intensity = np.nan_to_num(layers.background.sample(coordinates, order=int(layers.is_anatomical)))
        brain_opacity = np.clip(intensity / 0.25, 0, 1)  # the background is white outside the brain
        gray_levels = np.clip(1.25 * intensity - 0.2, 0.2, 0.93)
        background = 1 - brain_opacity * (1 - gray_levels)
        values, is_highlighted = layers.sample_overlay(coordinates)
        draw_overlay(axes, values, background, layers.color_scale, is_highlighted)
        set_image_title(axes, f"{'xyz'[plane.normal]} = {cut[plane.normal]:z.0f} mm")


def _make_pixel_coordinates(
    bounds: np.ndarray, plane: _Plane, position: float, pixel_size: float
) -> np.ndarray:
    """Return the coordinates of a slice's pixels in mm, shape (n_rows, n_columns, 3)."""
    lowest, highest = bounds
    horizontal = np.arange(lowest[plane.horizontal], highest[plane.horizontal] + pixel_size, pixel_size)
    vertical = np.arange(lowest[plane.vertical], highest[plane.vertical] + pixel_size, pixel_size)
    coordinates = np.full((len(vertical), len(horizontal), 3), position, float)
    coordinates[..., plane.horizontal] = horizontal
    coordinates[..., plane.vertical] = vertical[:, None]
    return coordinates

"""Lateral and medial views of the inflated cortex.

A depth buffer finds the vertex at each pixel once for a mesh. Any map is then drawn as an image, which is
much faster and smaller than matplotlib's three-dimensional polygons.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from matplotlib.cm import ScalarMappable
lazy from scipy import sparse

from mbfmri.jit import compile_kernel
from mbfmri.plots.overlay import draw_overlay, set_image_title
from mbfmri.plots.style import Canvas
from mbfmri.spaces.formats import Hemisphere
from mbfmri.spaces.mesh import Mesh

# The layout, in inches.
CORTEX_WIDTH = 8.4
CORTEX_HEIGHT = 1.85
_VIEW_HEIGHT = 1.5
_VIEW_GAP = 0.08

_IMAGE_SHAPE = (270, 360)
_VERTICES_PER_INFLATION_STEP = 120  # a diffusion's number of steps grows as the number of vertices
_MAX_INFLATION_STEPS = 500
# The hemisphere, the side of it that is seen, and the sign of x at the camera.
_VIEWS: tuple[tuple[Hemisphere, str, int], ...] = (
    ("left", "lateral", -1),
    ("left", "medial", 1),
    ("right", "medial", -1),
    ("right", "lateral", 1),
)


@dataclass(frozen=True, eq=False)
class _InflatedMesh:
    """Coordinates in mm and unit normals, shape (n_vertices, 3), and how deep each vertex lay, in mm."""

    coordinates: np.ndarray
    faces: np.ndarray
    normals: np.ndarray
    sulcal_depths: np.ndarray


def draw_cortex(
    canvas: Canvas,
    bottom: float,
    meshes: Mapping[Hemisphere, Mesh],
    values: Mapping[Hemisphere, np.ndarray],
    color_scale: ScalarMappable,
    highlights: Mapping[Hemisphere, np.ndarray] | None,
) -> None:
    """Draw a row of views, of `CORTEX_WIDTH` by `CORTEX_HEIGHT`, at the left of a canvas.

    Parameters
    ----------
    canvas : Canvas
    bottom : float
        The lower edge of the row, in inches.
    meshes : mapping of str to Mesh
        By "left" and "right".
    values : mapping of str to array of shape (n_vertices,)
        NaN where there is no value.
    color_scale : ScalarMappable
    highlights : mapping of str to array of shape (n_vertices,), or None
        Positive where the map is to be opaque and outlined. With None, all of it is opaque.
    """
    view_width = CORTEX_WIDTH / len(_VIEWS)
    for index, (hemisphere, side, camera_sign) in enumerate(_VIEWS):
        if hemisphere not in meshes:
            continue
        vertices, background = _render_views(meshes[hemisphere])[camera_sign]
        is_cortex = vertices >= 0
        pixel_values = np.where(is_cortex, values[hemisphere][vertices], np.nan)
        is_highlighted = None
        if highlights is not None:
            is_highlighted = is_cortex & (highlights[hemisphere][vertices] > 0)
        left = 0.05 + index * view_width
        axes = canvas.add_axes(left, bottom + 0.05, view_width - _VIEW_GAP, _VIEW_HEIGHT)
        draw_overlay(axes, pixel_values, background, color_scale, is_highlighted)
        set_image_title(axes, f"{hemisphere}, {side}")


@lru_cache(maxsize=2)  # the two hemispheres, which the maps of an analysis share
def _render_views(mesh: Mesh) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return `_render_view` of the inflated `mesh`, by the sign of x at the camera."""
    inflated_mesh = _inflate_mesh(mesh)
    return {camera_sign: _render_view(inflated_mesh, camera_sign) for camera_sign in (-1, 1)}


def _inflate_mesh(mesh: Mesh) -> _InflatedMesh:
    """Move each vertex repeatedly to the mean of its neighbours, which brings the sulci into view."""
    faces = mesh.faces
    vertex_count = len(mesh.coordinates)
    sources = faces.ravel()
    targets = np.roll(faces, 1, axis=1).ravel()
    weights = 1 / np.bincount(sources)[sources]
    average = sparse.csr_array((weights, (sources, targets)), (vertex_count, vertex_count))
    original = mesh.coordinates - mesh.coordinates.mean(axis=0, dtype=float)
    coordinates = original
    for _ in range(min(vertex_count // _VERTICES_PER_INFLATION_STEP, _MAX_INFLATION_STEPS)):
        coordinates = average @ coordinates
    coordinates = coordinates * (original.std() / coordinates.std())

    corners = coordinates[faces]
    face_normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    normals = np.column_stack([np.bincount(sources, axis.repeat(3), vertex_count) for axis in face_normals.T])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-12)
    normals *= np.sign(np.vdot(normals, coordinates))  # outwards, whichever way the faces wind
    sulcal_depths = np.vecdot(coordinates - original, normals)
    return _InflatedMesh(coordinates, faces, normals, sulcal_depths - np.median(sulcal_depths))


def _render_view(mesh: _InflatedMesh, camera_sign: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertex at each pixel, or -1, and the pixel's grey level. Both have `_IMAGE_SHAPE`."""
    x, y, z = mesh.coordinates.T
    points = np.column_stack([z, camera_sign * y])  # rows and columns
    points -= (points.min(axis=0) + points.max(axis=0)) / 2
    image_size = np.array(_IMAGE_SHAPE)
    pixels_per_mm = ((image_size - 4) / np.ptp(points, axis=0).clip(1e-6)).min()
    points = points * pixels_per_mm + image_size / 2

    illumination = 0.55 + 0.45 * np.abs(mesh.normals[:, 0])
    gray_levels = illumination * (0.82 - 0.1 * np.tanh(mesh.sulcal_depths / 2))
    vertices = np.full(_IMAGE_SHAPE, -1)
    background = np.ones(_IMAGE_SHAPE)
    depths = np.full(_IMAGE_SHAPE, np.inf)
    _rasterize_faces(
        points, -camera_sign * x, gray_levels, mesh.faces.astype(np.int64), depths, vertices, background
    )
    return vertices, background


@compile_kernel()
def _rasterize_faces(
    points: np.ndarray, vertex_depths: np.ndarray, gray_levels: np.ndarray, faces: np.ndarray,
    depths: np.ndarray, vertices: np.ndarray, background: np.ndarray,
) -> None:  # fmt: skip
    """Give each pixel the nearest corner, and the interpolated grey level, of the foremost face over it."""
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        rows = (points[a, 0], points[b, 0], points[c, 0])
        columns = (points[a, 1], points[b, 1], points[c, 1])
        area = (rows[1] - rows[0]) * (columns[2] - columns[0]) - (rows[2] - rows[0]) * (
            columns[1] - columns[0]
        )
        if area == 0:
            continue
        for row in range(int(min(rows)), int(max(rows)) + 1):
            for column in range(int(min(columns)), int(max(columns)) + 1):
                # Barycentric coordinates.
                weight_a = (
                    (rows[1] - row) * (columns[2] - column) - (rows[2] - row) * (columns[1] - column)
                ) / area
                weight_b = (
                    (rows[2] - row) * (columns[0] - column) - (rows[0] - row) * (columns[2] - column)
                ) / area
                weight_c = 1 - weight_a - weight_b
                depth = (
                    weight_a * vertex_depths[a] + weight_b * vertex_depths[b] + weight_c * vertex_depths[c]
                )
                if min(weight_a, weight_b, weight_c) < -1e-9 or depth >= depths[row, column]:
                    continue
                depths[row, column] = depth
                background[row, column] = (
                    weight_a * gray_levels[a] + weight_b * gray_levels[b] + weight_c * gray_levels[c]
                )
                if weight_a >= max(weight_b, weight_c):
                    vertices[row, column] = a
                else:
                    vertices[row, column] = b if weight_b >= weight_c else c

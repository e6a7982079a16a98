"""The glass brain: a map's maximum intensity projection, inside the outline of the brain."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
lazy from scipy import ndimage

from mbfmri.plots.overlay import draw_overlay
from mbfmri.plots.style import GRAY

# The lowest and highest coordinates of the MNI brain with a margin, in mm.
GLASS_BOUNDS = np.array([[-78.0, -112.0, -76.0], [78.0, 80.0, 88.0]])
_MIN_BRAIN_INTENSITY = 0.25
_MAX_SHADE = 0.16


def project_maximum(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the signed value of largest magnitude along `axis` of a volume, or NaN where all are NaN."""
    highest = np.fmax.reduce(values, axis)
    lowest = np.fmin.reduce(values, axis)
    return np.where(highest >= -lowest, highest, lowest)


def measure_thickness(intensity: np.ndarray) -> list[np.ndarray]:
    """Count the brain's voxels along each axis of the anatomy `intensity`, shape (x, y, z), from 0 to 1."""
    is_brain = intensity > _MIN_BRAIN_INTENSITY
    return [is_brain.sum(axis) for axis in range(is_brain.ndim)]


def draw_glass_brain(
    axes: Axes,
    axis: int,
    values: np.ndarray,
    thickness: np.ndarray,
    color_scale: ScalarMappable,
    is_highlighted: np.ndarray | None,
) -> None:
    """Draw one projection of a volume.

    Parameters
    ----------
    axes : Axes
    axis : int
        The world axis to project along: 0 for x, 1 for y and 2 for z.
    values : array of shape (x, y, z)
        On a grid along the world axes, with NaN where there is nothing to show.
    thickness : array with the shape of `values` without `axis`
        From `measure_thickness`. The brain is shaded by it.
    color_scale : ScalarMappable
    is_highlighted : bool array of shape (x, y, z), or None
        The voxels that are opaque and outlined. They hide any others on their line of sight.
    """
    projection = project_maximum(values, axis).T
    has_highlight = None
    if is_highlighted is not None:
        highlights = project_maximum(np.where(is_highlighted, values, np.nan), axis).T
        has_highlight = np.isfinite(highlights)
        projection = np.where(has_highlight, highlights, projection)
    background = 1 - _MAX_SHADE * thickness.T / thickness.max(initial=1)
    draw_overlay(axes, projection, background, color_scale, has_highlight)
    silhouette = ndimage.gaussian_filter((thickness.T > 0).astype(float), sigma=0.8)
    if silhouette.min() < 0.5 < silhouette.max():
        axes.contour(silhouette, [0.5], colors=GRAY, linewidths=0.8)

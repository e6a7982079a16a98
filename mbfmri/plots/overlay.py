"""Drawing a map's colours over an anatomical image, be it a slice or a view of the cortex."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable


def draw_overlay(
    axes: Axes,
    values: np.ndarray,
    background: np.ndarray,
    color_scale: ScalarMappable,
    is_highlighted: np.ndarray | None,
) -> None:
    """Draw an image of a map, with its first row at the bottom.

    Parameters
    ----------
    axes : Axes
    values : array of shape (n_rows, n_columns)
        NaN where there is no value.
    background : array of shape (n_rows, n_columns)
        From 0 for black to 1 for white.
    color_scale : ScalarMappable
    is_highlighted : bool array of shape (n_rows, n_columns), or None
        Where the map is opaque and outlined. Elsewhere it fades with its magnitude. With None, all of it
        is opaque.
    """
    is_opaque = np.isfinite(values)
    if is_highlighted is not None:
        is_opaque &= is_highlighted
    relative_magnitude = np.nan_to_num(np.abs(values) / color_scale.norm.vmax)
    opacity = np.where(is_opaque, 1, 0.6 * relative_magnitude)[..., None]
    foreground = color_scale.to_rgba(values)[..., :3]
    pixels = opacity * foreground + (1 - opacity) * background[..., None]
    axes.imshow(pixels, origin="lower", interpolation="none")
    if is_highlighted is not None and is_opaque.any() and not is_opaque.all():
        axes.contour(is_opaque, [0.5], colors="black", linewidths=0.6)
    axes.set_axis_off()


def set_image_title(axes: Axes, title: str, **properties: Any) -> None:
    """Title axes that have no ticks. Without ``y``, matplotlib would lay out ticks to position the title."""
    axes.set_title(title, y=1, **properties)

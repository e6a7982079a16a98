"""Charts of long-format tables, with one panel for each value of the ``panel`` column."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mbfmri.plots.style import (
    COLORS,
    GRAY,
    Figure,
    TargetAxes,
    add_legend,
    assign_colors,
    format_levels,
    make_panels,
)

LOW_ROBUST_WEIGHT = 0.5  # a point with a lower bisquare weight is drawn hollow
_TITLE_CHARACTERS_PER_INCH = 11
_MAX_TRIAL_BINS = 20
_NON_FACTOR_COLUMNS = ["participant_id", "estimate", "n_voxels", "modulator_sd"]
_MAX_UNROTATED_CHARACTERS = 18  # of all tick labels of one strip plot


def _split_into_panels(
    table: pd.DataFrame,
    max_columns: int = 4,
    width: float = 2.5,
    height: float = 2.3,
    target: TargetAxes = None,
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """Make titled axes for each ``panel`` of `table`, and pair them with that panel's rows."""
    grouped = table.groupby("panel", sort=False)
    figure, all_axes = make_panels(len(grouped), max_columns, width, height, target)
    panels = []
    for axes, (title, rows) in zip(all_axes, grouped):
        axes.set_title(_wrap_title(str(title), round(width * _TITLE_CHARACTERS_PER_INCH)))
        panels.append((axes, rows))
    return figure, panels


def _wrap_title(title: str, max_length: int) -> str:
    """Break a `title` that exceeds `max_length` into two lines, after the separator nearest its middle."""
    break_indices = [separator.end() for separator in re.finditer(r"[ _.](?=\D)", title)]
    if len(title) <= max_length or not break_indices:
        return title
    break_index = min(break_indices, key=lambda index: abs(index - len(title) / 2))
    return f"{title[:break_index].rstrip()}\n{title[break_index:]}"


def _get_axis_label(rows: pd.DataFrame, default: str) -> str:
    if "axis_label" in rows:
        return rows["axis_label"].iloc[0]
    return default


def _widen_left_margin(axes: Axes, fraction: float) -> None:
    """Give `fraction` of the axes' width to its tick labels."""
    box = axes.get_position()
    axes.set_position((box.x0 + box.width * fraction, box.y0, box.width * (1 - fraction), box.height))


def plot_strips(table: pd.DataFrame, y_label: str = "", target: TargetAxes = None) -> Figure:
    """Plot each participant's value by group, with the group's mean and its standard error.

    Parameters
    ----------
    table : DataFrame
        The columns ``panel``, ``group`` and ``value``. Optionally ``axis_label``, which replaces `y_label`,
        and ``has_error_bar``, which is false where the standard error would be invalid.
    y_label : str
    target
        As for `make_panels`.

    Returns
    -------
    Figure
    """
    table = table.assign(group=format_levels(table["group"]))
    colors = assign_colors(table["group"])
    label_length = sum(len(group) for group in colors)
    rotation = 30 if label_length > _MAX_UNROTATED_CHARACTERS else 0
    figure, panels = _split_into_panels(table, max_columns=5, width=2.05, target=target)
    for axes, rows in panels:
        for position, (group, color) in enumerate(colors.items()):
            group_rows = rows[rows["group"] == group].dropna(subset="value")
            _draw_strip(axes, position, group_rows, color)
        axes.set_xticks(range(len(colors)), list(colors), rotation=rotation)
        axes.set(xlim=(-0.5, len(colors) - 0.4), ylabel=_get_axis_label(rows, y_label))
    return figure


def _draw_strip(axes: Axes, position: int, rows: pd.DataFrame, color: str) -> None:
    if rows.empty:
        return
    values = rows["value"]
    jitter = np.random.default_rng(0).uniform(-0.2, 0.1, len(values))
    axes.plot(position + jitter, values, "o", color=color, alpha=0.6, markersize=3.5, markeredgewidth=0)
    standard_error = values.sem()
    if "has_error_bar" in rows and not rows["has_error_bar"].all():
        standard_error = np.nan
    axes.errorbar(position + 0.27, values.mean(), standard_error, fmt="_", color="black", markersize=9)


def format_beta_titles(betas: pd.DataFrame) -> pd.Series:
    """Name the panel of each regional estimate.

    Parameters
    ----------
    betas : DataFrame
        As `extract_betas` returns it.

    Returns
    -------
    Series of str
        Each row's region, effect and levels of the within-participant factors, where it has them.
    """
    labels = betas.drop(columns=_NON_FACTOR_COLUMNS, errors="ignore")
    levels = labels.apply(format_levels).to_numpy()
    has_level = labels.notna().to_numpy()
    return pd.Series([", ".join(row[is_present]) for row, is_present in zip(levels, has_level)], betas.index)


def plot_probability_bars(table: pd.DataFrame, x_label: str, threshold: float) -> Figure:
    """Plot horizontal bars on an axis from 0 to 1.

    Parameters
    ----------
    table : DataFrame
        The columns ``panel``, ``name`` and ``value``, with a row for each bar.
    x_label : str
    threshold : float
        The position of a dotted line.

    Returns
    -------
    Figure
    """
    height = 0.9 + 0.25 * table["name"].nunique()
    figure, panels = _split_into_panels(table, max_columns=3, width=3.3, height=height)
    for axes, rows in panels:
        _widen_left_margin(axes, 0.25)
        positions = range(len(rows))
        axes.barh(positions, rows["value"], color=COLORS[0])
        axes.set_yticks(positions, rows["name"].astype(str))
        axes.invert_yaxis()
        axes.axvline(threshold, color=GRAY, linestyle=":")
        axes.set(xlim=(0, 1), xlabel=x_label)
    return figure


def plot_curves(
    table: pd.DataFrame,
    x_label: str,
    y_label: str,
    reference: float | None = None,
    marker: str = "",
    target: TargetAxes = None,
) -> Figure:
    """Plot a curve for each group.

    Parameters
    ----------
    table : DataFrame
        The columns ``panel``, ``group``, ``x`` and ``y``. Optionally ``low`` and ``high``, for a band.
    x_label, y_label : str
    reference : float, optional
        The position of a dotted horizontal line.
    marker : str
        A matplotlib marker for the points.
    target
        As for `make_panels`.

    Returns
    -------
    Figure
    """
    table = table.assign(group=format_levels(table["group"]))
    colors = assign_colors(table["group"])
    figure, panels = _split_into_panels(table, target=target)
    for axes, rows in panels:
        for group, color in colors.items():
            curve = rows[rows["group"] == group].sort_values("x")
            axes.plot(curve["x"], curve["y"], color=color, marker=marker, markersize=3, linewidth=1.3)
            if "low" in curve and len(curve):
                axes.fill_between(
                    curve["x"], curve["low"], curve["high"], color=color, alpha=0.2, linewidth=0
                )
        if reference is not None:
            axes.axhline(reference, color=GRAY, linewidth=0.6, linestyle=":")
        axes.set(xlabel=x_label, ylabel=y_label)
    add_legend(figure, colors, None if target is None else panels[0][0])
    return figure


def plot_trial_means(
    values: pd.DataFrame, participants: pd.DataFrame, y_label: str, target: TargetAxes = None
) -> Figure:
    """Plot each group's mean and standard error over participants, in bins of consecutive trials.

    Parameters
    ----------
    values : DataFrame, shape (n_trials, n_panels)
        Each participant's trials in time order. The column names are the panels' titles.
    participants : DataFrame, shape (n_trials, 2)
        The ``participant_id`` and ``group`` of each trial, with the index of `values`.
    y_label : str
    target
        As for `make_panels`.

    Returns
    -------
    Figure
    """
    participant_ids = participants["participant_id"]
    groups = format_levels(participants["group"])
    trial_indices = participant_ids.groupby(participant_ids).cumcount()
    bin_width = np.ceil((trial_indices.max() + 1) / _MAX_TRIAL_BINS)
    bin_centers = trial_indices // bin_width * bin_width + (bin_width + 1) / 2

    curves = []
    for title, column in values.items():
        participant_means = column.groupby([groups, bin_centers.rename("x"), participant_ids]).mean()
        curve = participant_means.groupby(["group", "x"]).agg(y="mean", standard_error="sem")
        curves.append(curve.reset_index().assign(panel=title))
    table = pd.concat(curves, ignore_index=True)
    table["low"] = table["y"] - table["standard_error"]
    table["high"] = table["y"] + table["standard_error"]
    return plot_curves(table, "trial", y_label, target=target)


def plot_choice_probabilities(trials: pd.DataFrame, target: TargetAxes = None) -> Figure:
    """Plot the probability or density that a model gave to the responses, with `plot_trial_means`.

    Parameters
    ----------
    trials : DataFrame
        The columns ``participant_id``, ``group`` and ``logp``.
    target
        As for `make_panels`.

    Returns
    -------
    Figure
    """
    probabilities = pd.DataFrame({"": np.exp(trials["logp"])})
    return plot_trial_means(probabilities, trials[["participant_id", "group"]], "likelihood", target)


def plot_agreement(table: pd.DataFrame, x_label: str, y_label: str) -> Figure:
    """Plot two measurements of one quantity against each other, with the identity line.

    Parameters
    ----------
    table : DataFrame
        The columns ``panel``, ``x`` and ``y``.
    x_label, y_label : str

    Returns
    -------
    Figure
    """
    figure, panels = _split_into_panels(table, max_columns=5, width=2.05, height=2.05)
    for axes, rows in panels:
        axes.plot(rows["x"], rows["y"], "o", alpha=0.6, markersize=3, markeredgewidth=0)
        center = rows["x"].fillna(0).mean()  # the axis limits extend to the line's anchor
        axes.axline((center, center), slope=1, color=GRAY, linewidth=0.6)
        axes.set(xlabel=x_label, ylabel=y_label)
    return figure


def plot_intervals(table: pd.DataFrame, x_label: str = "") -> Figure:
    """Plot a forest plot: for each row, a dot at its value and a bar over its interval.

    Parameters
    ----------
    table : DataFrame
        The columns ``panel``, ``name``, ``value``, ``low`` and ``high``. Optionally ``axis_label``, which
        replaces `x_label`.
    x_label : str

    Returns
    -------
    Figure
    """
    height = 0.9 + 0.24 * table.groupby("panel").size().max()
    figure, panels = _split_into_panels(table, max_columns=2, width=5, height=height)
    for axes, rows in panels:
        _widen_left_margin(axes, 0.35)
        positions = range(len(rows))
        axes.hlines(positions, rows["low"], rows["high"], color="#BBBBBB", linewidth=4)
        axes.plot(rows["value"], positions, "o", markersize=4)
        axes.axvline(0, color=GRAY, linewidth=0.6, linestyle=":")
        axes.set_yticks(positions, rows["name"].astype(str))
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=_get_axis_label(rows, x_label))
    return figure


def plot_regression(
    points: pd.DataFrame, lines: pd.DataFrame, y_labels: Mapping[str, str], target: TargetAxes = None
) -> Figure:
    """Plot regional estimates against each predictor, with the robust line and its confidence band.

    Parameters
    ----------
    points, lines : DataFrame
        As in `RegressionResult`. A point whose weight is below `LOW_ROBUST_WEIGHT` is hollow.
    y_labels : mapping of str to str
        The label of the vertical axis, by scaling. Default: "estimate".
    target
        As for `make_panels`.

    Returns
    -------
    Figure
        With a panel for each scaling and predictor.
    """
    points = points.assign(level=format_levels(points["level"]))
    lines = lines.assign(level=format_levels(lines["level"]))
    colors = assign_colors(points["level"])
    grouped_points = points.groupby(["scaling", "term"], sort=False)
    figure, panels = make_panels(len(grouped_points), max_columns=3, width=3.4, height=2.9, target=target)
    for axes, ((scaling, term), panel_points) in zip(panels, grouped_points):
        panel_lines = lines[(lines["scaling"] == scaling) & (lines["term"] == term)]
        for level, color in colors.items():
            level_points = panel_points[panel_points["level"] == level]
            level_line = panel_lines[panel_lines["level"] == level]
            _draw_regression(axes, level_points, level_line, color)
        axes.set(title=scaling, xlabel=str(term), ylabel=y_labels.get(scaling, "estimate"))
    add_legend(figure, colors, None if target is None else panels[0])
    return figure


def _draw_regression(axes: Axes, points: pd.DataFrame, line: pd.DataFrame, color: str) -> None:
    face_colors = np.where(points["weight"] < LOW_ROBUST_WEIGHT, "none", color).tolist()
    axes.scatter(points["x"], points["adjusted"], 20, facecolors=face_colors, edgecolors=color)
    if len(line):
        axes.plot(line["x"], line["fit"], color=color)
        axes.fill_between(line["x"], line["low"], line["high"], color=color, alpha=0.15, linewidth=0)


def plot_design_matrix(matrix: pd.DataFrame, target: TargetAxes = None) -> Figure:
    """Plot a design matrix with time along the horizontal axis, and each regressor scaled to its range.

    Parameters
    ----------
    matrix : DataFrame, shape (n_volumes, n_columns)
    target
        As for `make_panels`.

    Returns
    -------
    Figure
    """
    column_count = matrix.shape[1]
    height = 0.6 + 0.15 * column_count
    if target is None:
        figure = Figure(figsize=(10, height))
        axes = figure.add_axes((0.22, 0.45 / height, 0.76, 1 - 0.55 / height))
    else:
        figure, (axes,) = make_panels(1, target=target)
    scaled_values = scale_to_unit_range(matrix.to_numpy(float))
    axes.imshow(scaled_values.T, aspect="auto", cmap="gray", interpolation="none")
    axes.set_yticks(range(column_count), matrix.columns, fontsize=7)
    axes.set_xlabel("volume")
    return figure


def scale_to_unit_range(values: np.ndarray) -> np.ndarray:
    """Scale each column linearly to the range from 0 to 1.

    Parameters
    ----------
    values : ndarray, shape (n_rows,) or (n_rows, n_columns)

    Returns
    -------
    ndarray
        Of the same shape. A constant column is 1.
    """
    ranges = np.ptp(values, axis=0)
    return np.divide(values - values.min(axis=0), ranges, out=np.ones(values.shape), where=ranges > 0)

"""Regional estimates, their tests and robust regression, without a study file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mbfmri.errors import InputError, format_unknown_name
from mbfmri.map_table import Maps, MapSelection, build_map_table, select_maps
from mbfmri.roi.atlases import get_atlas_by_region, read_atlas_labels
from mbfmri.roi.contrasts import compute_map_weights
from mbfmri.roi.extraction import check_coverage, compute_regional_means
from mbfmri.roi.means import compute_group_means
from mbfmri.roi.regression import RegressionInputs, RegressionResult, fit_regression
from mbfmri.roi.scaling import compute_outcomes
from mbfmri.roi.selection import SelectionContrast
from mbfmri.roi.settings import RegressionSettings
from mbfmri.spaces.coordinate_spaces import check_region_spaces
from mbfmri.spaces.io import parse_space_label
from mbfmri.spaces.mesh_files import MeshLike
from mbfmri.spaces.regions import RegionLike
from mbfmri.tabular.columns import get_column, get_numeric_column
from mbfmri.tabular.participants import (
    join_participants,
    normalize_participant_ids,
    normalize_participants_table,
)
lazy from mbfmri.behavior.results import Fit
lazy from mbfmri.behavior.statistics.api import find_fitted_columns
lazy from mbfmri.behavior.statistics.settings import StatisticSettings
lazy from mbfmri.roi.significance import build_roi_table, compute_roi_test

_BETA_COLUMNS = ("participant_id", "region", "atlas", "effect", "estimate", "n_voxels")


def extract_betas(
    maps: Maps, regions: Mapping[str, RegionLike], mesh: MeshLike | None = None
) -> pd.DataFrame:
    """Average each participant's map over the voxels of each region that it covers.

    Parameters
    ----------
    maps : mapping, sequence or DataFrame
        Images or paths, by participant ID, as for `fit_group`. NaN and a background of zeros are missing.
    regions : mapping of str to image or dict
        By name: mask images on any grid, or the keys of ``[regions]``. An atlas without labels gives a
        region ``NAME_LABEL`` for each label.
    mesh : optional
        The meshes of surface maps: ``{"left": ..., "right": ...}``, a PolyMesh or a template's name.

    Returns
    -------
    DataFrame, n_regions * n_maps rows
        participant_id, region, estimate (in the maps' units) and n_voxels. The estimate is NaN where
        n_voxels is 0. With a whole atlas, the column ``atlas`` names it in the rows of its regions.
    """
    if not regions:
        raise InputError("regions is empty; expected at least one region.")
    map_table = build_map_table(maps)
    check_region_spaces(regions, parse_space_label(map_table["map"].iloc[0]))
    betas = compute_regional_means(map_table, regions, is_external=True, mesh=mesh)
    atlas_by_region = get_atlas_by_region(read_atlas_labels(regions))
    check_coverage(betas, atlas_by_region)
    if atlas_by_region:
        betas["atlas"] = betas["region"].map(atlas_by_region)
    return betas


def summarize_betas(betas: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Average regional estimates over participants, and test each mean against 0, as in ``roi/means.tsv``.

    Parameters
    ----------
    betas : DataFrame
        From `extract_betas`, in regions that were fixed in advance.
    seed : int
        The seed of the resampling over an atlas's regions.

    Returns
    -------
    DataFrame
        A row for each region and each level of any other column: mean, se, n, t, df, p, and p_corrected,
        which is family-wise over the regions of a whole atlas.
    """
    factor_names = [name for name in betas if name not in _BETA_COLUMNS]
    effects = betas.get("effect", "")
    means = compute_group_means(betas.assign(effect=effects), factor_names, {}, {}, _get_atlases(betas), seed)
    return means.drop(columns=[name for name in ("effect", "by", "level") if name not in betas])


def run_roi_test(
    betas: pd.DataFrame,
    *,
    participants: pd.DataFrame | None = None,
    fit: Fit | None = None,
    selected_by: Mapping[str, pd.Series] | None = None,
    seed: int = 0,
    **settings: Any,
) -> pd.DataFrame:
    """Run a ``[[test]]`` on regional estimates.

    Parameters
    ----------
    betas : DataFrame
        From `extract_betas`, or the ``roi_betas`` of `load_results`.
    participants : DataFrame, optional
        More columns, joined to `betas` by ``participant_id``.
    fit : Fit, optional
        The result of `fit_model`, whose parameters become columns.
    selected_by : mapping of str to Series, optional
        For each region at leave-one-out peaks of a contrast of these data: each participant's weight in
        that contrast, indexed by ID. Terms that depend on it get no test. No test is valid at a common peak.
    seed : int
        The seed of all resampling.
    **settings
        The keys of ``[[test]]``. ``values`` defaults to ``"estimate"``.

    Returns
    -------
    DataFrame
        As from `run_test`, with a ``note`` for each term that gets no test.
    """
    test_settings = StatisticSettings.parse({"name": "test", "values": "estimate", "table": "roi"} | settings)
    table = build_roi_table(betas, _get_atlases(betas))
    table["participant_id"] = normalize_participant_ids(get_column(table, "participant_id"))
    if fit is not None:
        table = add_participant_columns(table, fit.parameters)
    if participants is not None:
        table = add_participant_columns(table, participants)
    selections = {}
    for name, weights in (selected_by or {}).items():
        if not (table["region"] == name).any():
            raise InputError(f"selected_by: {format_unknown_name('region', name, table['region'].unique())}")
        selections[name] = _build_selection(weights, table["participant_id"])
    parameter_columns = find_fitted_columns(table, test_settings, fit, seed)
    return compute_roi_test(table, test_settings, parameter_columns, selections, seed)


def _get_atlases(betas: pd.DataFrame) -> dict[str, str]:
    """Return the whole atlas of each region of `betas` that belongs to one."""
    regions = betas.assign(region=get_column(betas, "region")).reindex(columns=["region", "atlas"]).dropna()
    return dict(zip(regions["region"], regions["atlas"]))


def robust_regression(
    table: pd.DataFrame,
    formula: str,
    *,
    outcome: str = "estimate",
    participants: pd.DataFrame | None = None,
    modulator_sd: str | None = None,
    selected_by: pd.Series | None = None,
    **settings: Any,
) -> RegressionResult:
    """Fit a bisquare regression, with standard errors that allow for unequal error variances.

    Parameters
    ----------
    table : DataFrame
        One row for each participant, such as one region's rows of `extract_betas`. With ``contrast``,
        one for each participant and level of the factors that it names.
    formula : str
        The predictors, such as ``"beta"``, or the outcome too: ``"estimate ~ beta"``.
    outcome : str
        The column to explain, if the formula does not name it.
    participants : DataFrame, optional
        More columns, joined to `table` by ``participant_id``.
    modulator_sd : str, optional
        The column with the SD of each participant's modulator. With it, both scalings are tested.
        The outcome must then be per raw unit of the modulator, from a design whose ``scale`` is "none".
    selected_by : Series, optional
        For a region at leave-one-out peaks of a contrast of these data: each participant's weight in that
        contrast, indexed by ID. Terms that depend on it get no test.
    **settings
        ``by``, ``contrast``, ``covariates``, ``rows``, ``exclude``, ``tune`` and ``standard_error``, as in
        ``[[roi_regression]]``.

    Returns
    -------
    RegressionResult
        Holm's correction covers this call's slopes; `correct_family` extends it over several calls.
    """
    if "~" in formula:
        outcome, formula = (side.strip() for side in formula.split("~", 1))
    regression_settings = RegressionSettings.parse(
        {"name": "regression", "region": outcome, "formula": formula} | settings
    )
    sample, rows = _select_sample(table, participants, regression_settings)
    row_ids = sample.maps["participant_id"]

    def arrange_values(values: np.ndarray) -> np.ndarray:
        return values.reshape(row_ids.nunique(), -1)

    estimates = arrange_values(get_numeric_column(rows, outcome).to_numpy())
    modulator_sds = None
    if modulator_sd is not None:
        modulator_sds = arrange_values(_read_modulator_sds(rows, modulator_sd))
    selection = None
    if selected_by is not None:
        selection = _build_selection(selected_by, row_ids)
    map_weights = compute_map_weights(sample.maps, regression_settings.contrast)
    outcomes = compute_outcomes(estimates, map_weights, modulator_sds)
    return fit_regression(
        RegressionInputs(sample.participants_table, outcomes, regression_settings, selection)
    )


def _select_sample(
    table: pd.DataFrame, participants: pd.DataFrame | None, settings: RegressionSettings
) -> tuple[MapSelection, pd.DataFrame]:
    """Apply ``exclude`` and ``rows``. Also return the row of `table` that stands for each selected map."""
    has_ids = "participant_id" in table or table.index.name == "participant_id"
    if not has_ids and participants is None:
        table = table.assign(participant_id=np.arange(1, len(table) + 1))
    if settings.contrast:
        table = table.assign(participant_id=normalize_participant_ids(get_column(table, "participant_id")))
    else:
        table = normalize_participants_table(table)
    factors = {name: get_column(table, name).array for name in settings.list_factors()}
    maps = table[["participant_id"]].assign(map=np.arange(len(table)), **factors)
    row_indices = maps["map"].to_numpy()
    if participants is not None:
        is_included = ~table["participant_id"].isin(normalize_participant_ids(settings.exclude)).to_numpy()
        table = add_participant_columns(table[is_included], participants)
        row_indices = np.cumsum(is_included) - 1

    _check_participant_level(table, settings)
    sample = select_maps(build_map_table(maps), table.drop_duplicates("participant_id"), settings)
    return sample, table.iloc[row_indices[sample.maps["map"]]]


def _check_participant_level(table: pd.DataFrame, settings: RegressionSettings) -> None:
    """Reject a predictor that differs between the rows of one participant."""
    for name in settings.list_columns():
        value_counts = get_column(table, name).groupby(table["participant_id"].to_numpy()).nunique()
        if (value_counts > 1).any():
            raise InputError(
                f"'{name}' varies within {value_counts.idxmax()}; expected one value for each participant. "
                "Give each level a column of its own, and write their difference as I(a - b)."
            )


def add_participant_columns(table: pd.DataFrame, participants: pd.DataFrame) -> pd.DataFrame:
    """Join more columns to a table by ``participant_id``.

    Parameters
    ----------
    table : DataFrame
    participants : DataFrame
        With a row for each participant in `table`.

    Returns
    -------
    DataFrame
        `table` with the columns of `participants`. One whose name is taken gains ``_participant``.
    """
    rows = join_participants(table["participant_id"], participants).drop(columns="participant_id")
    new_names = {name: f"{name}_participant" for name in rows.columns.intersection(table.columns)}
    table = table.copy()
    for name, values in rows.rename(columns=new_names).items():
        table[name] = values.array
    return table


def _read_modulator_sds(sample: pd.DataFrame, column_name: str) -> np.ndarray:
    sds = get_numeric_column(sample, column_name).to_numpy()
    is_invalid = ~(np.isfinite(sds) & (sds > 0))
    if is_invalid.any():
        participant_id = sample["participant_id"][is_invalid].iloc[0]
        raise InputError(
            f"modulator_sd: column '{column_name}' is {sds[is_invalid][0]:g} for {participant_id}; "
            "expected a positive number. Correct it, or use exclude."
        )
    return np.asarray(sds)


def _build_selection(selected_by: pd.Series, participant_ids: pd.Series) -> SelectionContrast:
    """Return the contrast with the weights `selected_by`, which must cover `participant_ids`."""
    table = normalize_participants_table(
        selected_by.dropna().rename_axis("participant_id").to_frame("weight")
    )
    remedy = "Give a weight of 0 to those who were not in the contrast."
    join_participants(participant_ids, table, table_name="selected_by", remedy=remedy)
    weights = get_numeric_column(table, "weight").to_numpy()
    return SelectionContrast("selected_by", list(table["participant_id"]), weights[None])

"""The files in the ``roi`` directory of the outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from mbfmri.files import read_json, sanitize_filename, write_json
from mbfmri.roi.extraction import PeakRegion, Region
from mbfmri.roi.regression import RegressionResult, draw_conclusions
from mbfmri.roi.settings import RegressionSettings
from mbfmri.spaces.base import Space
from mbfmri.spaces.formats import format_map_path
from mbfmri.spaces.regions import RegionSettings
from mbfmri.tabular.io import read_output_table, write_table

# The columns of each table, in order, with the text of its sidecar.
_REGION_COLUMNS = {
    "region": "The region's name.",
    "effect": "The first-level contrast, or the name of the first analysis that gave these maps.",
}
_BETA_COLUMNS = {
    "participant_id": "The participant.",
    **_REGION_COLUMNS,
    "estimate": "The mean over the region's voxels that the participant covers, in the map's units.",
    "n_voxels": "The number of those voxels.",
}
_MEAN_COLUMNS = {
    **_REGION_COLUMNS,
    "by": "The column that divides participants; n/a for all of them together.",
    "level": "Its value.",
    "mean": "The mean of the participants' estimates.",
    "se": "Its standard error; n/a for the effect whose peak chose the region.",
    "n": "The number of participants with an estimate.",
    "t": "The mean over its standard error; n/a in a region that was chosen from the data.",
    "df": "Degrees of freedom.",
    "p": "Two-sided and uncorrected: the p of the t test, adjusted for skewness after Johnson (1978).",
    "p_corrected": "Family-wise over the regions of a whole atlas, by the maximum t; n/a for other regions.",
}
_FACTOR_DESCRIPTION = "The level of a factor that varies within participants."
_PEAK_COLUMNS = {"participant_id": "The participant.", **dict.fromkeys("xyz", "The others' peak, in mm.")}
_TERM_COLUMNS = {
    "name": "The regression's name.",
    "level": "The level of its by column; n/a without one.",
    "scaling": "raw: the beta per unit of the modulator. standardized: per SD of the participant's.",
    "term": "The column of the design.",
}
_TEST_COLUMNS = {
    "se": "By the regression's standard_error; n/a if the term depends on the region's selection.",
    "t": "The estimate over its standard error.",
    "df": "Degrees of freedom.",
    "p": "Two-sided, uncorrected.",
}
_COEFFICIENT_COLUMNS = {
    **_TERM_COLUMNS,
    "estimate": "The bisquare coefficient.",
    **_TEST_COLUMNS,
    "n": "The number of participants.",
    "p_holm": "Holm's p, over the predictors of all regressions of one family and scaling.",
    "role": "intercept, predictor or covariate.",
    "note": "Why there is no test, if there is none.",
    "se_robustfit": "The standard error of MATLAB's robustfit, which assumes one error variance.",
    "p_robustfit": "The two-sided, uncorrected p that follows from it.",
    "conclusion": (
        "significant: p_holm < .05, with one sign, under each of the slope's scalings. "
        "depends_on_scaling: only under some. n/a: under none."
    ),
    "unique_estimate": "For an earlier modulator: the coefficient of its betas without orthogonalisation.",
    "unique_p": "Its two-sided, uncorrected p.",
}
_DIFFERENCE_COLUMNS = {
    **_TERM_COLUMNS,
    "other": "The level that is compared with.",
    "estimate": "The slope of level less the slope of other, tested by Welch's method.",
    **_TEST_COLUMNS,
}
_POINT_COLUMNS = {
    **_TERM_COLUMNS,
    "participant_id": "The participant.",
    "x": "The term's value.",
    "y": "The region's estimate.",
    "adjusted": "y less the effects of the other terms, taken about their means.",
    "weight": "The bisquare weight, from 0 (an outlier) to 1.",
}
_LINE_COLUMNS = {
    **_TERM_COLUMNS,
    "x": "The term's value.",
    "fit": "The fitted estimate, with the other terms at their means.",
    "low": "The lower end of its 95% confidence interval; n/a in a region chosen from the data.",
    "high": "The upper end.",
}
# By attribute of RegressionResult.
_REGRESSION_FILES = {
    "coefficients": ("regressions.tsv", _COEFFICIENT_COLUMNS),
    "differences": ("slope_differences.tsv", _DIFFERENCE_COLUMNS),
    "points": ("points.tsv", _POINT_COLUMNS),
    "lines": ("lines.tsv", _LINE_COLUMNS),
}
_REGRESSION_TEXT_COLUMNS = [*_TERM_COLUMNS, "other", "role", "note", "conclusion"]


class RegionMetadata(BaseModel):
    """The sidecar of a region's mask.

    Attributes
    ----------
    region : str
        The region's name.
    kind : str
        As `RegionSettings.kind`.
    chosen : {"in_advance", "common_peak", "leave_one_out_peak"}
    definition : dict
        The keys that the study file gives, with a file's name for its path.
    peak_mm : list of float or None
        The peak of all participants.
    n_voxels : int
        The number of features.
    volume_mm3 : float or None
        None unless the maps are volumes.
    feature_noun : str
        What a feature is, as in `Space.feature_noun`.
    atlas_regions : list of str
        For a whole atlas, the names of its regions. The mask is their union.
    """

    region: str
    kind: str
    chosen: Literal["in_advance", "common_peak", "leave_one_out_peak"]
    definition: dict[str, Any]
    peak_mm: list[float] | None
    n_voxels: int
    volume_mm3: float | None
    feature_noun: str = "voxel"
    atlas_regions: list[str] = []


@dataclass(frozen=True)
class RegressionMetadata:
    """A regression's entry in ``models.json``.

    Attributes
    ----------
    settings : RegressionSettings
    effects : list of str
        Its maps, as the ``effect`` column of the betas names them.
    averaged_over : list of str
        The factors that distinguish one participant's maps.
    """

    settings: RegressionSettings
    effects: list[str]
    averaged_over: list[str]


def save_betas(betas: pd.DataFrame, means: pd.DataFrame, factors: Sequence[str], directory: Path) -> None:
    """Write ``betas.tsv`` and ``means.tsv`` with their sidecars.

    Parameters
    ----------
    betas, means : DataFrame
        The participants' estimates of every effect, and their `compute_group_means`.
    factors : sequence of str
        The columns that distinguish one participant's maps of an effect.
    directory : Path
        The ``roi`` directory of the outputs.
    """
    factor_columns = dict.fromkeys(factors, _FACTOR_DESCRIPTION)
    write_table(betas[[*_BETA_COLUMNS, *factors]], directory / "betas.tsv", _BETA_COLUMNS | factor_columns)
    mean_columns = _MEAN_COLUMNS | factor_columns
    write_table(means, directory / "means.tsv", {name: mean_columns[name] for name in means})


def load_betas(directory: Path) -> pd.DataFrame:
    """Read the saved regional estimates.

    Parameters
    ----------
    directory : Path
        The ``roi`` directory of the outputs.

    Returns
    -------
    DataFrame
        The columns of `extract_betas`, and ``effect``, which names the maps.
    """
    text_columns = set(read_json(directory / "betas.json")) - {"estimate", "n_voxels"}
    return read_output_table(directory / "betas.tsv", text_columns)


def save_region_mask(
    name: str,
    settings: RegionSettings,
    region: Region,
    features_by_region: Mapping[str, np.ndarray],
    space: Space,
    directory: Path,
) -> None:
    """Write a region's mask, and a sidecar that says how it was chosen.

    Parameters
    ----------
    name : str
    settings : RegionSettings
    region : RegionSettings or PeakRegion
        `settings` itself, or the peak that its ``peak_of`` gave.
    features_by_region : mapping of str to ndarray of int
        The indices in `space` of the region, or of each region of a whole atlas.
    space : Space
    directory : Path
        The ``roi`` directory of the outputs.
    """
    chosen: Literal["in_advance", "common_peak", "leave_one_out_peak"] = "in_advance"
    peak_mm = None
    if isinstance(region, PeakRegion):
        peak_mm = region.center
        chosen = "leave_one_out_peak" if settings.leave_one_out else "common_peak"
    features = np.concatenate(list(features_by_region.values()))
    volume_mm3 = space.feature_sizes[features].sum() if space.map_format == "nifti" else None
    metadata = RegionMetadata(
        region=name,
        kind=settings.kind,
        chosen=chosen,
        definition=settings.model_dump(exclude_defaults=True),
        peak_mm=peak_mm,
        n_voxels=len(features),
        volume_mm3=volume_mm3,
        feature_noun=space.feature_noun,
        atlas_regions=list(features_by_region) if settings.is_whole_atlas else [],
    )
    mask = np.zeros(space.n_features, bool)
    mask[features] = True
    stem = f"region-{sanitize_filename(name)}_mask"
    space.write_data(mask, directory / format_map_path(stem, space.map_format))
    write_json(metadata, directory / f"{stem}.json")


def load_region_metadata(directory: Path) -> dict[str, RegionMetadata]:
    """Read the sidecar of each region's mask in the ``roi`` `directory`, by region name."""
    paths = sorted(directory.glob("region-*_mask.json"))
    sidecars = [RegionMetadata.model_validate(read_json(path)) for path in paths]
    return {sidecar.region: sidecar for sidecar in sidecars}


def save_participant_peaks(name: str, peaks: pd.DataFrame, directory: Path) -> None:
    """Write the leave-one-out `peaks` of region `name`: x, y and z in mm, indexed by participant ID."""
    path = directory / f"region-{sanitize_filename(name)}_peaks.tsv"
    write_table(peaks.reset_index(names="participant_id"), path, _PEAK_COLUMNS)


def save_regressions(
    results: Mapping[str, RegressionResult], metadata: Sequence[RegressionMetadata], directory: Path
) -> None:
    """Write each table of the regressions with its sidecar, and ``models.json``.

    Parameters
    ----------
    results : mapping of str to RegressionResult
        By name.
    metadata : sequence of RegressionMetadata
        One for each of `results`.
    directory : Path
        The ``roi`` directory of the outputs.
    """
    models = {}
    for entry in metadata:
        maps_description = {"effects": entry.effects, "averaged_over": entry.averaged_over}
        models[entry.settings.name] = entry.settings.model_dump() | maps_description
    write_json(models, directory / "models.json")

    for attribute, (filename, columns) in _REGRESSION_FILES.items():
        tables = [getattr(result, attribute).assign(name=name) for name, result in results.items()]
        # An empty table has no data types, and would turn the others' columns into objects.
        nonempty_tables = [table for table in tables if len(table)]
        combined_table = pd.concat(nonempty_tables or tables, ignore_index=True)
        write_table(combined_table[list(columns)], directory / filename, columns)


def load_regressions(directory: Path) -> dict[str, RegressionResult]:
    """Read the saved regressions.

    Parameters
    ----------
    directory : Path
        The ``roi`` directory of the outputs.

    Returns
    -------
    dict of str to RegressionResult
        By name, in the order of the study file. It is empty if there are no regressions.
    """
    if not (directory / "regressions.tsv").exists():
        return {}
    tables = {}
    for attribute, (filename, _) in _REGRESSION_FILES.items():
        tables[attribute] = read_output_table(directory / filename, _REGRESSION_TEXT_COLUMNS)
    results = {}
    for name in tables["coefficients"]["name"].unique():
        result_tables = {}
        for attribute, table in tables.items():
            result_tables[attribute] = (
                table[table["name"] == name].drop(columns="name").reset_index(drop=True)
            )
        result_tables["coefficients"] = _upgrade_coefficients(result_tables["coefficients"])
        results[name] = RegressionResult(**result_tables)
    return results


def _upgrade_coefficients(coefficients: pd.DataFrame) -> pd.DataFrame:
    """Add the columns that mbfmri 0.1.0 did not write. Its ``se`` and ``p`` were robustfit's."""
    if "conclusion" in coefficients:
        return coefficients
    return coefficients.assign(
        se_robustfit=coefficients["se"],
        p_robustfit=coefficients["p"],
        conclusion=draw_conclusions(coefficients),
        unique_estimate=float("nan"),
        unique_p=float("nan"),
    )

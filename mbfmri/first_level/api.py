"""First-level GLMs on images and design matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mbfmri.design.matrix import DesignMatrix
from mbfmri.errors import InputError, add_error_context, format_unknown_name
from mbfmri.first_level.contrasts import Contrast, combine_runs
from mbfmri.first_level.estimates import GLMDesign, RunEstimates
from mbfmri.first_level.fitter import FirstLevelFitter, encode_read_settings, fit_jointly
from mbfmri.first_level.geometry import read_analysis_space
from mbfmri.first_level.run import FittedRun, RunDiagnostics
from mbfmri.first_level.series_cache import SeriesCache
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.spaces.base import Space
from mbfmri.spaces.formats import Image, ImageLike
from mbfmri.spaces.mesh_files import MeshLike


@dataclass(frozen=True, repr=False)
class FirstLevel:
    """One participant's fitted runs.

    Attributes
    ----------
    runs : list of RunEstimates
    space : Space
        The analysed voxels, vertices or parcels.
    settings : FirstLevelSettings
    diagnostics : DataFrame
        A row of `RunDiagnostics` for each run, indexed from 1.
    """

    runs: list[RunEstimates]
    space: Space
    settings: FirstLevelSettings
    diagnostics: pd.DataFrame

    @property
    def columns(self) -> list[str]:
        """The names that a contrast may use."""
        return list(dict.fromkeys(name for run in self.runs for name in run.regressors.names))

    def contrast(self, expression: str | Sequence[str]) -> dict[str, Image]:
        """Compute the maps of a contrast, without reading the BOLD again.

        Parameters
        ----------
        expression : str or list of str
            A t contrast of `columns`, such as ``"house - face"``, or the rows of an F contrast.

        Returns
        -------
        dict of str to image
            ``effect``, ``variance``, ``t``, ``z`` and ``df``; for an F contrast, ``F``, ``z`` and ``df``.
            Each is a `Nifti1Image`, `Cifti2Image` or `SurfaceImage`, as the runs are, or a Series of parcels.
            Features without data are NaN.
        """
        contrast = Contrast.parse(expression, self.columns)
        with add_error_context(f"contrast {expression}"):
            contrast.check_estimable([run.regressors for run in self.runs])
        maps = combine_runs(self.runs, contrast, self.settings)
        return {statistic: self.space.to_image(values) for statistic, values in maps.items()}

    def __repr__(self) -> str:
        columns = ", ".join(self.columns)
        return f"First level ({self.settings.noise} noise) of {columns}\n{self.diagnostics.round(2)}"

    def _repr_html_(self) -> str:
        return self.diagnostics.round(2).rename_axis(f"{self.settings.noise} noise", axis=1).to_html()


def fit_first_level(
    runs: ImageLike | Sequence[ImageLike],
    designs: pd.DataFrame | Sequence[pd.DataFrame],
    mask: ImageLike | None = None,
    *,
    mesh: MeshLike | None = None,
    series_cache: Path | str | None = None,
    **settings: Any,
) -> FirstLevel:
    """Fit one participant's runs.

    Parameters
    ----------
    runs : image or path, or a list of them
        4-D images on one grid; CIFTI series; nilearn's `SurfaceImage`, or either hemisphere's GIFTI file; or
        tables with a column for each parcel. Paths are streamed, which takes the least memory.
    designs : DataFrame of shape (n_volumes, n_columns), or a list of them
        A design matrix for each run, from `design_matrices` or from nilearn. A constant is implied.
    mask : image or path, optional
        The voxels to analyse, on any grid, or the cortex. Default: all that vary.
    mesh : dict, str or PolyMesh, optional
        For surface data: the keys of ``[data] mesh``, a template's name, or nilearn's meshes. Default: those
        of a `SurfaceImage`, or else the template's, if this machine has them.
    series_cache : path, optional
        A directory that keeps the masked, smoothed series of runs that are given as paths, for later fits.
    **settings
        The keys of ``[first_level]``: ``smoothing_fwhm`` (mm), ``noise``, ``signal_scaling`` and so on.

    Returns
    -------
    FirstLevel
    """
    fits = fit_designs(runs, {"design": designs}, mask, mesh=mesh, series_cache=series_cache, **settings)
    return fits["design"]


def fit_designs(
    runs: ImageLike | Sequence[ImageLike],
    designs: Mapping[str, pd.DataFrame | Sequence[pd.DataFrame]],
    mask: ImageLike | None = None,
    *,
    mesh: MeshLike | None = None,
    series_cache: Path | str | None = None,
    **settings: Any,
) -> dict[str, FirstLevel]:
    """Fit several designs on one read of the data.

    Parameters
    ----------
    runs, mask, mesh, series_cache, **settings
        As for `fit_first_level`.
    designs : mapping of str to list of DataFrame
        The design matrices of each model, by name. The first model's residuals give the noise model for
        all, so put the fullest one first.

    Returns
    -------
    dict of str to FirstLevel
    """
    first_level_settings = FirstLevelSettings.parse(settings)
    bolds = _to_list(runs)
    if not bolds or not designs:
        raise InputError(f"found {len(bolds)} runs and {len(designs)} designs; expected at least 1 of each.")
    glm_designs = {name: _prepare_designs(_to_list(frames), len(bolds)) for name, frames in designs.items()}
    space = read_analysis_space(bolds, [] if mask is None else [mask], first_level_settings, mesh)

    first_designs = next(iter(glm_designs.values()))
    fitter = FirstLevelFitter(
        bolds, first_designs, space, first_level_settings, SeriesCache.from_argument(series_cache)
    )
    run_results = fitter.fit(partial(_fit_run_designs, glm_designs))
    return {name: _build_first_level(name, fitter, run_results) for name in designs}


def fit_glms(
    runs: ImageLike | Sequence[ImageLike],
    designs: Mapping[str, pd.DataFrame | Sequence[pd.DataFrame]],
    mask: ImageLike | None = None,
    *,
    mesh: MeshLike | None = None,
    series_cache: Path | str | None = None,
    glm_settings: Mapping[str, Mapping[str, Any]] | None = None,
    **settings: Any,
) -> dict[str, FirstLevel]:
    """Fit several GLMs, each with its own noise model, as the sections ``[glm.NAME]`` do.

    Each result equals that of `fit_first_level`. GLMs with the same mask and smoothing share one read.

    Parameters
    ----------
    runs, mask, mesh, series_cache, **settings
        As for `fit_first_level`. They apply to every GLM.
    designs : mapping of str to list of DataFrame
        The design matrices of each GLM, by name.
    glm_settings : mapping of str to dict, optional
        For some GLMs, values that replace `mask` or `settings`, such as ``{"raw": {"smoothing_fwhm": 0}}``.

    Returns
    -------
    dict of str to FirstLevel
    """
    bolds = _to_list(runs)
    if not bolds or not designs:
        raise InputError(f"found {len(bolds)} runs and {len(designs)} designs; expected at least 1 of each.")
    glm_settings = glm_settings or {}
    for name in glm_settings:
        if name not in designs:
            raise InputError(f"glm_settings: {format_unknown_name('GLM', name, designs)}")

    fitters_by_read: dict[tuple[int, str], dict[str, FirstLevelFitter]] = {}
    for name, frames in designs.items():
        with add_error_context(f"GLM '{name}'"):
            keys = {"mask": mask, **settings, **glm_settings.get(name, {})}
            own_mask = keys.pop("mask")
            own_settings = FirstLevelSettings.parse(keys)
            glm_designs = _prepare_designs(_to_list(frames), len(bolds))
            space = read_analysis_space(bolds, [] if own_mask is None else [own_mask], own_settings, mesh)
        fitters = fitters_by_read.setdefault((id(own_mask), encode_read_settings(own_settings)), {})
        fitters[name] = FirstLevelFitter(
            bolds, glm_designs, space, own_settings, SeriesCache.from_argument(series_cache)
        )

    results = {}
    for fitters in fitters_by_read.values():
        callbacks = [partial(_fit_run_designs, {name: fitter.designs}) for name, fitter in fitters.items()]
        all_run_results = fit_jointly(list(fitters.values()), callbacks)
        for (name, fitter), run_results in zip(fitters.items(), all_run_results):
            results[name] = _build_first_level(name, fitter, run_results)
    return {name: results[name] for name in designs}


def _build_first_level(
    name: str, fitter: FirstLevelFitter, run_results: Sequence[tuple[dict[str, RunEstimates], RunDiagnostics]]
) -> FirstLevel:
    """Collect the design `name` from each run's result of `_fit_run_designs`."""
    estimates = [estimates_by_name[name] for estimates_by_name, _ in run_results]
    run_numbers = pd.RangeIndex(1, len(run_results) + 1, name="run")
    diagnostics = pd.DataFrame([row.model_dump() for _, row in run_results], run_numbers)
    return FirstLevel(estimates, fitter.space, fitter.settings, diagnostics)


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _prepare_designs(frames: Sequence[pd.DataFrame], run_count: int) -> list[GLMDesign]:
    if len(frames) != run_count:
        raise InputError(
            f"designs has {len(frames)} design matrices; expected one for each of the {run_count} runs."
        )
    return [GLMDesign.from_matrix(DesignMatrix.from_frame(frame)) for frame in frames]


def _fit_run_designs(
    designs: Mapping[str, Sequence[GLMDesign]], run_index: int, run: FittedRun, _extracted: None
) -> tuple[dict[str, RunEstimates], RunDiagnostics]:
    estimates = {name: run.fit_design(run_designs[run_index]) for name, run_designs in designs.items()}
    return estimates, run.diagnostics

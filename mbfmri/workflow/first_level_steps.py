"""The functions and arguments of the first-level stage's steps."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mbfmri.design.matrix import SavedDesign
from mbfmri.first_level.estimates import GLMDesign
from mbfmri.first_level.fitter import FirstLevelFitter, encode_read_settings
from mbfmri.first_level.geometry import read_analysis_space
from mbfmri.first_level.run import RunDiagnostics
from mbfmri.first_level.saving import (
    EstimateFiles,
    FirstLevelSummary,
    SavedFirstLevel,
    fit_and_save_runs,
    write_contrast,
    write_diagnostics_table,
)
from mbfmri.first_level.series_cache import SeriesCache
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.first_level.variants import ContrastPlan, Variant
from mbfmri.glm_names import format_glm_directory
from mbfmri.parallel import parallel_map
from mbfmri.spaces.base import Space
from mbfmri.spaces.mesh_files import MeshFiles
from mbfmri.workflow.paths import FirstLevelPaths


@dataclass(frozen=True)
class FirstLevelInputs:
    """All that one GLM of one set of runs depends on, as the argument of a step.

    Attributes
    ----------
    name : str
        The name of the set of runs, for the progress bar.
    paths : FirstLevelPaths
    run_labels, bolds, designs
        One entry for each run.
    masks : list of Path
    mesh : MeshFiles or None
    settings : FirstLevelSettings
        With the keys that only contrasts use at their defaults.
    series_cache : SeriesCache
    """

    name: str
    paths: FirstLevelPaths
    run_labels: list[str]
    bolds: list[Path]
    designs: list[SavedDesign]
    masks: list[Path]
    mesh: MeshFiles | None
    settings: FirstLevelSettings
    series_cache: SeriesCache

    @property
    def read_key(self) -> Hashable:
        """A value that is equal for the GLMs that can share one read of the data."""
        return (tuple(self.bolds), tuple(self.masks), self.mesh, encode_read_settings(self.settings))


def fit_and_save_glms(
    all_inputs: Sequence[FirstLevelInputs], staging_directories: Sequence[Path]
) -> list[dict[str, dict[str, Any]]]:
    """Fit GLMs that have one `FirstLevelInputs.read_key`, and write their estimates and diagnostic maps.

    Parameters
    ----------
    all_inputs, staging_directories
        One entry for each GLM.

    Returns
    -------
    list of dict
        For each GLM, the fields of each run's `RunDiagnostics` by the run's label.
    """
    first_inputs = all_inputs[0]
    space = read_analysis_space(
        first_inputs.bolds, first_inputs.masks, first_inputs.settings, first_inputs.mesh
    )
    fitters = []
    all_files = []
    for inputs, directory in zip(all_inputs, staging_directories, strict=True):
        designs = [GLMDesign.from_matrix(saved_design.load()) for saved_design in inputs.designs]
        fitters.append(FirstLevelFitter(inputs.bolds, designs, space, inputs.settings, inputs.series_cache))
        estimate_paths = [directory / inputs.paths.get_estimates_path(label) for label in inputs.run_labels]
        all_files.append(EstimateFiles(estimate_paths, directory / inputs.paths.space_path))
    all_diagnostics = fit_and_save_runs(fitters, all_files, label=f"Fitting {first_inputs.name}")

    results = []
    for inputs, directory, diagnostics in zip(all_inputs, staging_directories, all_diagnostics):
        for statistic, values in diagnostics.maps.items():
            space.write_data(values, directory / inputs.paths.get_diagnostic_path(statistic))
        has_data = np.isfinite(diagnostics.maps["tsnr"])
        space.write_data(has_data, directory / inputs.paths.mask_path)
        results.append({label: row.model_dump() for label, row in zip(inputs.run_labels, diagnostics.runs)})
    return results


def write_contrasts(
    first_level: SavedFirstLevel,
    plans: Mapping[str, ContrastPlan],
    summary: FirstLevelSummary,
    paths: FirstLevelPaths,
    staging_directory: Path,
) -> None:
    """Write the maps and sidecars of the contrasts in `plans`, which are by name, and their `summary`."""
    space = first_level.load_space()
    parallel_map(partial(_write_contrast, first_level, space, paths, staging_directory), plans.items())
    summary.save(staging_directory, paths.name, paths.glm_name)


def _write_contrast(
    first_level: SavedFirstLevel,
    space: Space,
    paths: FirstLevelPaths,
    staging_directory: Path,
    named_plan: tuple[str, ContrastPlan],
) -> None:
    contrast_name, plan = named_plan

    def get_map_path(statistic: str, variant: Variant) -> Path:
        return staging_directory / paths.get_map_path(contrast_name, statistic, variant)

    sidecar_path = staging_directory / paths.get_sidecar_path(contrast_name)
    write_contrast(first_level, space, plan, get_map_path, sidecar_path)


def write_runs_table(
    diagnostics: Mapping[str, Mapping[str, RunDiagnostics]], glm_name: str | None, staging_directory: Path
) -> None:
    """Write a GLM's ``runs.tsv``. `diagnostics` is by participant ID, and then by run label."""
    directory = staging_directory / format_glm_directory("first_level", glm_name)
    write_diagnostics_table(diagnostics, directory / "runs.tsv")

"""Read access to the current results in an output directory."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
import pandas as pd

from mbfmri.design.settings import DesignSettings
from mbfmri.design.summary import DesignSummary, RunSummary, load_design_summaries
from mbfmri.files import read_json
from mbfmri.first_level.saving import ContrastMetadata, FirstLevelSummary, load_first_level_summaries
from mbfmri.glm_names import format_glm_directory, parse_effect
from mbfmri.group.io import SavedGroupResults, load_group_results
from mbfmri.group.results import ConjunctionResult, GroupResult, MapResult
from mbfmri.labels import make_natural_sort_key
from mbfmri.plots.brain import BrainMap
from mbfmri.plots.style import COLORS
from mbfmri.roi.saving import RegionMetadata
from mbfmri.tabular.io import read_output_table

# Columns that hold users' labels, which may look like numbers.
_LABEL_COLUMNS = (
    "name",
    "region",
    "effect",
    "level",
    "other",
    "term",
    "group",
    "regressor",
    "variant",
    "model",
    "nested_in",
    "simulated",
    "fitted",
    "subject",
    "option",
)
# In these tables users name the columns, so a column called "level" may well hold numbers.
_TABLES_WITH_USER_COLUMNS = ("behavior/trials.tsv", "behavior/parameters.tsv")
# The output directories, and the sections of the study file, that each GLM has for itself.
_GLM_DIRECTORIES = ("design", "first_level", "audit")
_GLM_SECTIONS = ("design", "first_level")


class OutputReader:
    """The tables, settings and metadata of an output directory. Each is read when it is first used.

    Parameters
    ----------
    output_directory : Path
    file_names : iterable of str
        The current results, relative to `output_directory`. Any other file is treated as missing.
    glm_name : str, optional
        The GLM whose designs, first level and audit are read, under the file names and settings of the
        unnamed one. Default: the unnamed GLM.

    Attributes
    ----------
    provenance : dict
        The content of ``provenance.json``.
    """

    def __init__(
        self, output_directory: Path, file_names: Iterable[str], glm_name: str | None = None
    ) -> None:
        self.output_directory = output_directory
        self.glm_name = glm_name
        self._file_names = set(file_names)
        self._tables: dict[str, pd.DataFrame] = {}
        self._row_indices: dict[str, dict[str, np.ndarray]] = {}
        self.provenance = self.read_json("provenance.json")

    def has_file(self, file_name: str) -> bool:
        """Return whether `file_name` is a current result."""
        return self._resolve_file_name(file_name) in self._file_names

    def _resolve_file_name(self, file_name: str) -> str:
        directory, _, remainder = file_name.partition("/")
        if directory not in _GLM_DIRECTORIES:
            return file_name
        return f"{format_glm_directory(directory, self.glm_name)}/{remainder}"

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Read a JSON file, or return an empty dictionary if it is not a current result."""
        if not self.has_file(file_name):
            return {}
        return read_json(self.output_directory / self._resolve_file_name(file_name))

    def read_table(self, file_name: str) -> pd.DataFrame:
        """Read a TSV file, or return an empty table if it is not a current result. Do not modify it."""
        if not self.has_file(file_name):
            return pd.DataFrame()
        if file_name not in self._tables:
            text_columns = () if file_name in _TABLES_WITH_USER_COLUMNS else _LABEL_COLUMNS
            path = self.output_directory / self._resolve_file_name(file_name)
            self._tables[file_name] = read_output_table(path, text_columns)
        return self._tables[file_name]

    def read_participant_rows(self, file_name: str, participant_id: str) -> pd.DataFrame:
        """Return one participant's rows of `read_table`, indexed from 0. The table is scanned only once."""
        table = self.read_table(file_name)
        if table.empty:
            return table
        if file_name not in self._row_indices:
            self._row_indices[file_name] = table.groupby("participant_id").indices
        return table.take(self._row_indices[file_name].get(participant_id, [])).reset_index(drop=True)

    def get_settings(self, stage: str, section: str) -> Any:
        """Return a `section` of the study file as `stage` used it, or None if the stage has no results."""
        stages = self.provenance["stages"]
        if stage not in stages:
            return None
        settings = stages[stage]["settings"]
        if self.glm_name is not None and section in _GLM_SECTIONS:
            return settings["glm"][self.glm_name][section]
        return settings[section]

    # The GLMs

    @cached_property
    def glm_settings(self) -> dict[str, Any]:
        """The section of a named GLM, with the keys that it inherits. Empty for the unnamed GLM."""
        if self.glm_name is None:
            return {}
        return dict(self.get_settings("design", "glm")[self.glm_name])

    @cached_property
    def _glm_readers(self) -> dict[str | None, Self]:
        readers: dict[str | None, Self] = {}
        if self.has_file("design/runs.tsv"):
            readers[self.glm_name] = self
        if self.glm_name is None:
            for name in self.get_settings("design", "glm") or ():
                readers[name] = type(self)(self.output_directory, self._file_names, name)
        return readers

    def list_glms(self) -> list[Self]:
        """Return a reader for each GLM that has designs. The reader of a named GLM lists only itself."""
        return list(self._glm_readers.values())

    def resolve_effect(self, effect: str) -> tuple[Self, str]:
        """Return the reader of the GLM that `effect` belongs to, and the name of its contrast."""
        glm_name, contrast_name = parse_effect(effect, self._glm_readers)
        return self._glm_readers.get(glm_name, self), contrast_name

    def format_title(self, title: str) -> str:
        """Append the name of a named GLM to the `title` of a section."""
        if self.glm_name is None:
            return title
        return f"{title}: GLM {self.glm_name}"

    def format_message(self, message: str) -> str:
        """Put the name of a named GLM before a warning or a finding, which the report lists at its top."""
        if self.glm_name is None:
            return message
        return f"GLM {self.glm_name}: {message}"

    def qualify_name_parts(self, name_parts: list[str]) -> list[str]:
        """Add a named GLM to the `name_parts` of a figure, whose file would otherwise be another GLM's."""
        if self.glm_name is None:
            return name_parts
        return [*name_parts, "glm", self.glm_name]

    # Participants

    def join_groups(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add each participant's group, by which figures are coloured.

        Parameters
        ----------
        table : DataFrame
            With a ``participant_id`` column.

        Returns
        -------
        DataFrame
            With a ``group`` column. It is missing throughout if there are no groups, or more than colours.
        """
        sample = self.read_table("sample.tsv")
        if "group" not in sample or sample["group"].nunique() > len(COLORS):
            return table.assign(group=None)
        groups = sample.set_index("participant_id")["group"]
        return table.assign(group=table["participant_id"].map(groups))

    # Designs and the first level. The hidden summaries may include participants that were not selected.

    @cached_property
    def design_settings(self) -> DesignSettings | None:
        """The ``[design]`` section, or None if there are no designs."""
        section = self.get_settings("design", "design")
        if section is None:
            return None
        return DesignSettings.model_validate(section)

    @cached_property
    def design_summaries(self) -> list[DesignSummary]:
        """The summaries of the participants with a fitted run, in natural order of their IDs."""
        summaries = []
        for summary in load_design_summaries(self.output_directory, self.glm_name).values():
            if any(run.design_path in self._file_names for run in summary.fitted_runs):
                summaries.append(summary)
        return sorted(summaries, key=lambda summary: make_natural_sort_key(summary.participant_id))

    def load_design_matrix(self, run: RunSummary) -> pd.DataFrame:
        """Load the design matrix of a fitted `run`, shape (n_volumes, n_columns)."""
        return run.get_saved_design(self.output_directory).load().to_frame()

    @cached_property
    def first_level_summaries(self) -> list[FirstLevelSummary]:
        """A summary for each participant, or each session, that has first-level maps."""
        summaries = load_first_level_summaries(self.output_directory, self.glm_name)
        return [summary for summary in summaries if self._file_names & set(summary.sidecar_paths.values())]

    @cached_property
    def first_level_contrasts(self) -> dict[str, list[ContrastMetadata]]:
        """The metadata of every participant's maps, by contrast name."""
        contrasts: dict[str, list[ContrastMetadata]] = {}
        for summary in self.first_level_summaries:
            for name, sidecar_path in summary.sidecar_paths.items():
                metadata = ContrastMetadata.model_validate(self.read_json(sidecar_path))
                contrasts.setdefault(name, []).append(metadata)
        return contrasts

    @property
    def space_label(self) -> str | None:
        """The BIDS label of the maps' template space, if it is known."""
        for reader in self.list_glms():
            if reader.first_level_summaries:
                return reader.first_level_summaries[0].space_label
        data_settings = self.get_settings("group", "data")
        return data_settings["space"] if data_settings else None

    @cached_property
    def anatomy(self) -> BrainMap | None:
        """The MNI template, or None unless the maps are known to be in an MNI space, as fsLR's voxels are."""
        if self.space_label and self.space_label.startswith(("MNI", "fsLR")):
            return BrainMap.from_mni_template()
        return None

    # Group maps and regions

    @cached_property
    def _group_results(self) -> SavedGroupResults:
        return load_group_results(self.output_directory, self._file_names)

    def _list_group_entries(self, section: str) -> list[str]:
        return [entry["name"] for entry in self.get_settings("group", section) or ()]

    @cached_property
    def group_analyses(self) -> dict[str, GroupResult]:
        """The group analyses by name, in the order of the study file."""
        return {name: self._group_results.analyses[name] for name in self._list_group_entries("group")}

    @cached_property
    def conjunctions(self) -> list[ConjunctionResult]:
        """The conjunctions, in the order of the study file."""
        return [self._group_results.conjunctions[name] for name in self._list_group_entries("conjunction")]

    @property
    def group_maps(self) -> list[MapResult]:
        """The contrasts of each of `group_analyses`, and then the `conjunctions`."""
        contrasts: list[MapResult] = []
        for analysis in self.group_analyses.values():
            contrasts += analysis.contrasts.values()
        return [*contrasts, *self.conjunctions]

    @cached_property
    def regions(self) -> dict[str, RegionMetadata]:
        """The metadata of each region's mask, by region name."""
        sidecar_names = [
            name for name in self._file_names if PurePosixPath(name).full_match("roi/region-*_mask.json")
        ]
        sidecar_names.sort(key=make_natural_sort_key)
        regions = [RegionMetadata.model_validate(self.read_json(name)) for name in sidecar_names]
        return {metadata.region: metadata for metadata in regions}

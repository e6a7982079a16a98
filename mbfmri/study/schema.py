"""The study file: one TOML file that holds the whole analysis."""

import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mbfmri.audit.settings import AuditSettings
from mbfmri.behavior.settings import FitSettings, RecoverySettings
from mbfmri.behavior.statistics.settings import StatisticSettings
from mbfmri.bids.series import SeriesFormat
from mbfmri.design.settings import DesignSettings
from mbfmri.errors import InputError, add_error_context
from mbfmri.files import read_text
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.group.settings import ConjunctionSettings, GroupSettings
from mbfmri.multivariate.settings import (
    DecodingSettings,
    MultivariateSettings,
    RSASettings,
    adapt_group_settings,
)
from mbfmri.roi.settings import RegressionSettings, TimeCourseSettings
from mbfmri.settings import InputPath, Name, Settings
from mbfmri.simulate.settings import PowerSettings
from mbfmri.spaces.mesh_files import MeshSettings
from mbfmri.spaces.regions import RegionSettings
from mbfmri.study.glm import GLMName, GLMSettings, check_glms, inherit_sections, list_glm_names
from mbfmri.study.import_settings import ImportSettings, separate_import_section

_MAX_STUDY_FILE_BYTES = 1_000_000


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


EntityValues = Annotated[list[str | int], BeforeValidator(_wrap_in_list)]


class DataSettings(Settings):
    """``[data]``: where the data are, and which of them to use."""

    bids: InputPath | None = None
    derivatives: InputPath | None = None
    participants: InputPath | None = None
    participant_column: Name = "participant_id"
    output: InputPath | None = None
    series_cache: InputPath | None = Field(None, exclude=True)  # no result depends on it
    task: str | None = None
    space: str | None = None
    format: SeriesFormat | None = None
    mesh: MeshSettings | None = None
    filters: dict[Name, EntityValues] = Field({}, max_length=20)
    missed: str | None = None
    run_order: list[Name] = Field([], max_length=1000)
    exclude: list[Name] = Field([], max_length=100_000)
    exclude_events: list[Name] = Field([], max_length=100_000)


class BehaviorSettings(FitSettings):
    """``[behavior]``: the settings of a fit, and the files of trials and of precomputed parameters."""

    table: InputPath | None = None
    parameters: InputPath | None = None


class ClusterSettings(Settings):
    """``[cluster]``: the batch system for ``--cluster``. `options` go to dask-jobqueue."""

    kind: Literal["slurm", "pbs", "sge", "lsf"]
    memory: str = "4GB"
    options: dict[str, Any] = {}


class Study(Settings):
    """All sections of a study file. Each is optional."""

    seed: int = Field(0, ge=0)
    data: DataSettings = DataSettings()
    columns: dict[Name, str] = Field({}, max_length=500)
    labels: dict[Name, Name] = Field({}, max_length=2000)
    behavior: BehaviorSettings | None = None
    imported: InstanceOf[ImportSettings] | None = None  # a [behavior] section without a model
    test: list[StatisticSettings] = Field([], max_length=500)
    recover: RecoverySettings = RecoverySettings()
    design: DesignSettings = DesignSettings()
    first_level: FirstLevelSettings = FirstLevelSettings()
    glm: dict[GLMName, GLMSettings] = Field({}, max_length=100)  # after the sections that it inherits
    regions: dict[Name, RegionSettings] = Field({}, max_length=1000)
    decoding: list[DecodingSettings] = Field([], max_length=100)
    rsa: list[RSASettings] = Field([], max_length=100)
    group: list[GroupSettings] = Field([], max_length=500)  # after the searchlights that it may test
    conjunction: list[ConjunctionSettings] = Field([], max_length=500)
    roi_regression: list[RegressionSettings] = Field([], max_length=1000)
    time_course: list[TimeCourseSettings] = Field([], max_length=100)
    audit: AuditSettings = AuditSettings()
    power: PowerSettings = PowerSettings()
    cluster: ClusterSettings | None = None
    _root: Path = PrivateAttr(Path())

    def model_post_init(self, context: Any) -> None:
        """Store the root directory that `Settings.parse` passes as pydantic's `context`."""
        self._root = (context or {}).get("root", Path())

    @property
    def root(self) -> Path:
        """The directory that the study file's paths are relative to."""
        return self._root

    @model_validator(mode="before")
    @classmethod
    def _separate_import(cls, sections: Any, info: ValidationInfo) -> Any:
        return separate_import_section(sections, (info.context or {}).get("root"))

    @field_validator("glm", mode="before")
    @classmethod
    def _inherit_sections(cls, glms: Any, info: ValidationInfo) -> Any:
        return inherit_sections(glms, info.data)

    @field_validator("group")
    @classmethod
    def _adapt_to_searchlights(cls, entries: list[GroupSettings], info: ValidationInfo) -> Any:
        analyses = [*info.data.get("decoding", ()), *info.data.get("rsa", ())]
        return [adapt_group_settings(entry, analyses) for entry in entries]

    @model_validator(mode="after")
    def _check_glms(self) -> Self:
        check_glms(self.unnamed_glm, self.glm, self.data.task)
        return self

    @model_validator(mode="after")
    def _check_distinct_names(self) -> Self:
        names_by_section = {
            "regions": list(self.regions),
            "first_level.contrasts": list(self.first_level.contrasts),
            "glm": list(self.glm),
        }
        for name, glm in self.glm.items():
            names_by_section[f"glm.{name}.first_level.contrasts"] = list(glm.first_level.contrasts)
        for section in ("test", "group", "conjunction", "roi_regression", "time_course"):
            names_by_section[section] = [entry.name for entry in getattr(self, section)]
        names_by_section["decoding and rsa"] = [entry.name for entry in self.multivariate]
        for section, names in names_by_section.items():
            # Names become file names, and some file systems ignore letter case.
            counts = Counter(name.casefold() for name in names)
            duplicates = [name for name, count in counts.items() if count > 1]
            if duplicates:
                raise ValueError(f"{section}: two entries are called '{duplicates[0]}'. Rename one.")
        return self

    @property
    def has_imaging(self) -> bool:
        """Whether the study fits BOLD runs."""
        uses_effects = any(not entry.maps for entry in (*self.group, *self.roi_regression))
        return uses_effects or bool(
            self.glm
            or self.time_course
            or self.multivariate
            or {"design", "first_level"} & self.model_fields_set
        )

    @property
    def multivariate(self) -> list[MultivariateSettings]:
        """The entries of ``[[decoding]]`` and ``[[rsa]]``."""
        return [*self.decoding, *self.rsa]

    @property
    def searchlights(self) -> dict[str, MultivariateSettings]:
        """Those of `multivariate` whose maps are effects, by name."""
        return {entry.name: entry for entry in self.multivariate if entry.searchlight_radius}

    @property
    def roi_tests(self) -> list[StatisticSettings]:
        """The tests on regional estimates, which the ROI stage runs."""
        return [settings for settings in self.test if settings.table == "roi"]

    @property
    def unnamed_glm(self) -> GLMSettings:
        """``[design]`` and ``[first_level]``, as a GLM."""
        return GLMSettings.model_construct(design=self.design, first_level=self.first_level)

    @property
    def glm_names(self) -> list[str | None]:
        """The GLMs that a study with imaging fits. None stands for the unnamed one."""
        effects = [effect for entry in (*self.group, *self.roi_regression) for effect in entry.effect_names]
        effects = [effect for effect in effects if effect not in self.searchlights]
        return list_glm_names(self.unnamed_glm, self.glm, effects)


def load_study(path: Path, **directories: Path | None) -> Study:
    """Read and validate a study file.

    Parameters
    ----------
    path : Path
        The TOML file.
    **directories : Path or None
        Overrides of ``bids``, ``derivatives`` and ``output`` in ``[data]``, relative to the working
        directory. None keeps the file's value.

    Returns
    -------
    Study
        With absolute paths, and with ``data.output`` set.

    Raises
    ------
    InputError
        With one message for each invalid key.
    """
    try:
        content = tomllib.loads(read_text(path, _MAX_STUDY_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path}: not valid TOML: {error}. Text needs straight quotes, and paths forward slashes."
        ) from None
    data_section = content.setdefault("data", {})
    if isinstance(data_section, dict):
        data_section.setdefault("output", f"results/{path.stem}")
        for key, directory in directories.items():
            if directory is not None:
                data_section[key] = str(directory.resolve())
    with add_error_context(path):
        return Study.parse(content, path.resolve().parent)

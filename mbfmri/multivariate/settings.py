"""The ``[[decoding]]`` and ``[[rsa]]`` sections of the study file."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mbfmri.group.settings import GroupSettings
from mbfmri.settings import Name, Settings

type Method = Literal["ridge", "pattern_product", "regression", "crossnobis"]
SurrogateSource = Literal["participants", "simulated", "runs"]
Names = Annotated[list[Name], Field(min_length=1, max_length=20)]


class MultivariateSettings(Settings):
    """The keys that decoding and RSA share. ``docs/decoding.md`` explains each key."""

    name: Name
    event: Name | Annotated[list[Name], Field(min_length=1, max_length=50)]
    glm: Name | None = None
    rows: str | None = None
    exclude: list[Name] = Field(default=[], max_length=10_000)
    covariates: list[Name] = Field(default=[], max_length=10)
    regions: list[Name] = Field(default=[], max_length=1000)
    searchlight_radius: float | None = Field(default=None, gt=0, le=20)
    surrogates: SurrogateSource | None = None
    surrogate_count: int = Field(default=99, ge=1, le=999)

    @property
    def event_names(self) -> list[str]:
        """The distinct events in `event`."""
        return [self.event] if isinstance(self.event, str) else list(dict.fromkeys(self.event))

    @property
    def section(self) -> str:
        """The name of the section in the study file."""
        raise NotImplementedError

    @property
    def resolved_method(self) -> Method:
        """The method, with its default applied."""
        raise NotImplementedError

    @property
    def models(self) -> list[list[str]]:
        """The columns of the tested model, followed by those of each competing model."""
        raise NotImplementedError

    @property
    def is_whitened(self) -> bool:
        """Whether patterns are whitened by their spatial covariance."""
        return False

    @property
    def column_names(self) -> list[str]:
        """The distinct columns of the trials that the analysis reads, besides those in `rows`."""
        model_columns = [name for model in self.models for name in model]
        return list(dict.fromkeys([*model_columns, *self.covariates]))

    def _check_shared_keys(self) -> None:
        if bool(self.regions) == (self.searchlight_radius is not None):
            quantifier = "both" if self.regions else "neither"
            raise ValueError(
                f"found {quantifier} of regions and searchlight_radius; expected one. Write, for example, "
                'regions = ["vmpfc"] or searchlight_radius = 6.'
            )
        for names in (*self.models, self.covariates):
            if len(set(names)) < len(names):
                raise ValueError(f"{names} repeats a name; expected distinct names. Remove the repetition.")
        for name in self.models[0]:
            if name in self.covariates:
                raise ValueError(f"'{name}' is both tested and in covariates. Remove it from covariates.")


class DecodingSettings(MultivariateSettings):
    """One ``[[decoding]]`` entry: a signal that is predicted from activity patterns."""

    signal: Name
    method: Literal["ridge", "pattern_product"] | None = None

    @property
    def section(self) -> str:
        """The name of the section in the study file."""
        return "decoding"

    @property
    def resolved_method(self) -> Method:
        """`method`, or else ridge regression in regions and the pattern product in a searchlight."""
        return self.method or ("ridge" if self.regions else "pattern_product")

    @property
    def models(self) -> list[list[str]]:
        """The signal, as a model with one column."""
        return [[self.signal]]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self._check_shared_keys()
        return self


class RSASettings(MultivariateSettings):
    """One ``[[rsa]]`` entry: a model of the distances between trials, or conditions that may differ."""

    signals: Names | None = None
    competing_models: dict[Name, Names] = Field(default={}, max_length=10)
    conditions: Name | None = None
    covariance: Literal["shrinkage", "diagonal"] = "shrinkage"

    @property
    def section(self) -> str:
        """The name of the section in the study file."""
        return "rsa"

    @property
    def resolved_method(self) -> Method:
        """Crossnobis distances for `conditions`, and the between-run regression for `signals`."""
        return "crossnobis" if self.conditions else "regression"

    @property
    def models(self) -> list[list[str]]:
        """`conditions`, or else `signals` followed by `competing_models`."""
        if self.conditions:
            return [[self.conditions]]
        return [self.signals or [], *self.competing_models.values()]

    @property
    def is_whitened(self) -> bool:
        """Whether patterns are whitened by their spatial covariance."""
        return self.conditions is not None and self.covariance == "shrinkage"

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if bool(self.signals) == bool(self.conditions):
            quantifier = "both" if self.signals else "neither"
            raise ValueError(
                f"found {quantifier} of signals and conditions; expected one. Give signals for a model of "
                "the distances between trials, or conditions for crossnobis distances."
            )
        if self.conditions and self.competing_models:
            raise ValueError("competing_models needs signals, but found conditions. Use covariates instead.")
        if self.signals and self.covariance != "shrinkage":
            raise ValueError("covariance applies only to conditions, but found signals. Remove covariance.")
        self._check_shared_keys()
        return self


def adapt_group_settings(settings: GroupSettings, analyses: Iterable[MultivariateSettings]) -> GroupSettings:
    """Test the mean of one searchlight's maps in one tail by default, as information cannot be negative.

    Other models keep both tails, since a difference between groups or searchlights can have either sign.
    """
    searchlight_names = {analysis.name for analysis in analyses if analysis.searchlight_radius}
    if searchlight_names.isdisjoint(settings.effect_names):
        return settings
    if settings.mixed_effects:
        raise ValueError(
            f"'{settings.name}' sets mixed_effects, but a searchlight has no variance maps. Remove that key."
        )
    tests_only_mean = len(settings.effect_names) == 1 and settings.formula.strip() == "1"
    if tests_only_mean and "tail" not in settings.model_fields_set:
        return settings.model_copy(update={"tail": "positive"})
    return settings

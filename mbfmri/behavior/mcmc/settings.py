"""The keys of ``[behavior]`` that concern ``method = "mcmc"``."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mbfmri.behavior.model import Link
from mbfmri.behavior.priors import HalfNormal, Normal, Prior, parse_prior
from mbfmri.settings import Settings
from mbfmri.tabular.formulas import list_formula_columns

INTERCEPT_ONLY = "1"


def _require_family(family: type[Prior], example: str) -> BeforeValidator:
    def validate_prior(value: Any) -> Any:
        if isinstance(value, Prior):
            value = repr(value)
        if isinstance(value, str) and not isinstance(parse_prior(value), family):
            raise ValueError(f"found {value}; expected a prior such as {example}, on the link scale.")
        return value

    return BeforeValidator(validate_prior)


def _validate_formula(formula: str | dict[str, str]) -> str | dict[str, str]:
    for text in [formula] if isinstance(formula, str) else formula.values():
        if text != INTERCEPT_ONLY:  # so that other methods do not import the formula parser
            list_formula_columns(text)
    return formula


NormalText = Annotated[str, _require_family(Normal, "normal(mean=0, sd=1)")]
HalfNormalText = Annotated[str, _require_family(HalfNormal, "half_normal(sd=1)")]


class PopulationPriors(Settings):
    """The priors of one parameter's population, on the link scale. One that is omitted has its default."""

    intercept: NormalText | None = None
    effect: NormalText | None = None
    sd: HalfNormalText | None = None


class SamplerSettings(Settings):
    """The population model and the length of the chains. docs/hierarchical.md describes the keys."""

    formula: Annotated[str | dict[str, str], AfterValidator(_validate_formula)] = INTERCEPT_ONLY
    population_priors: dict[str, PopulationPriors] = {}
    links: dict[str, Link] = {}
    group_sd: Literal["auto", "common", "separate"] = "auto"
    chains: int = Field(4, ge=2, le=64)
    warmup: int = Field(400, ge=50, le=20_000)
    draws: int = Field(1000, ge=50, le=20_000)
    max_iterations: int = Field(32_000, ge=50, le=2_000_000)

    @model_validator(mode="after")
    def _check_iterations(self) -> Self:
        if self.max_iterations < self.draws:
            raise ValueError(
                f"max_iterations: found {self.max_iterations}; expected at least draws, {self.draws}."
            )
        return self

    @property
    def combined_formula(self) -> str:
        """A formula with the terms of all parameters."""
        if isinstance(self.formula, str):
            return self.formula
        formulas = [formula for formula in self.formula.values() if formula.strip() != INTERCEPT_ONLY]
        return " + ".join(dict.fromkeys(formulas)) or INTERCEPT_ONLY

    @property
    def predictor_names(self) -> list[str]:
        """The columns that any parameter's formula reads."""
        if self.formula == INTERCEPT_ONLY:  # so that other methods do not import the formula parser
            return []
        return list_formula_columns(self.combined_formula)

    def get_formula(self, keys: Sequence[str]) -> str:
        """Return the formula of the first of `keys` that has one, or else `combined_formula`.

        Parameters trade off in the likelihood. If one were pooled across groups that differ in it, such as
        the inverse temperature, the difference would show as a false effect on another.
        """
        formulas = self.formula if isinstance(self.formula, dict) else {}
        return next((formulas[key] for key in keys if key in formulas), self.combined_formula)

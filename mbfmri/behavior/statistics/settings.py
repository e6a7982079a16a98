"""The ``[[test]]`` entries of the study file."""

from contextlib import suppress
from typing import Literal, Self

from pydantic import Field, model_validator

from mbfmri.behavior.settings import Names
from mbfmri.errors import InputError
from mbfmri.settings import InputPath, Name, Settings
from mbfmri.tabular.expressions import list_expression_columns
from mbfmri.tabular.formulas import list_formula_columns

_COMMON_KEYS = ("name", "kind", "values", "table", "model", "rows", "by", "match", "estimates", "inference")
_REQUIRED_KEYS = {
    "mann_whitney": "between",
    "bayes_factor": "between",
    "correlation": "against",
    "mixed": "formula",
    "bayesian": "formula",
}
_KEYS_BY_KIND = {
    "t": ("between", "within", "against", "variance", "correction", "resamples"),
    "mann_whitney": ("between", "correction", "resamples"),
    "wilcoxon": ("within", "against", "correction"),
    "anova": ("between", "within", "resamples"),
    "bayes_factor": ("between", "prior_scale"),
    "correlation": ("against", "between", "method", "correction", "resamples"),
    "reliability": ("against", "method", "split", "correction", "resamples"),
    "mixed": ("formula", "random", "coding"),
    "bayesian": ("formula", "random", "coding", "draws", "chains"),
}


class Matching(Settings):
    """Keep only the pairs of participants, one of each group, who are each other's nearest `on` a measure."""

    on: str
    between: str


class StatisticSettings(Settings):
    """``[[test]]``: one statistical test on parameters, behaviour, regional estimates or any table."""

    name: Name
    kind: Literal[
        "t",
        "mann_whitney",
        "wilcoxon",
        "anova",
        "bayes_factor",
        "correlation",
        "reliability",
        "mixed",
        "bayesian",
    ] = "t"
    values: Names = Field(min_length=1)
    table: Literal["participants", "conditions", "trials", "fits", "roi"] | InputPath = Field(
        "participants", union_mode="left_to_right"
    )
    model: str | None = None
    rows: str | None = None
    by: Names = ()
    match: Matching | None = None
    between: str | None = None
    within: Names = ()
    against: float | Names | None = None
    estimates: Literal["hierarchical", "fitted"] = "hierarchical"
    inference: Literal["robust", "classical"] = "robust"
    resamples: int = Field(9999, ge=199, le=1_000_000)
    variance: Literal["unequal", "equal"] = "unequal"
    method: Literal["spearman", "pearson"] = "spearman"
    correction: Literal["holm", "bonferroni", "fdr"] = "holm"
    prior_scale: float = Field(2**-0.5, ge=0.01, le=100)
    split: Literal["odd_even", "halves"] = "odd_even"
    formula: str | None = None
    random: str | None = None
    coding: dict[str, dict[str, float]] = {}
    draws: int = Field(1000, ge=100, le=50_000)
    chains: int = Field(4, ge=2, le=16)

    @property
    def uses_ranks(self) -> bool:
        """Whether the test reads only the order of the values."""
        if self.kind in ("correlation", "reliability"):
            return self.method == "spearman"
        return self.kind in ("mann_whitney", "wilcoxon")

    @property
    def is_robust(self) -> bool:
        """Whether the test allows for skew and unequal variances. Student's test does not."""
        return self.inference == "robust" and self.variance == "unequal"

    @property
    def needs_model(self) -> bool:
        """Whether the test's table can be built only from a behavioural model."""
        return (
            self.kind == "reliability" or bool(self.model) or self.table in ("conditions", "trials", "fits")
        )

    def list_columns(self) -> list[str]:
        """List the names of the columns that the test may read, as the settings spell them.

        A value is either a column's name or an expression, so both readings are listed. An expression with
        a syntax error adds no name; evaluating it reports the error.
        """
        expressions = list(self.values)
        names = [*self.by, *self.within, *self.coding]
        if self.between:
            names.append(self.between)
        if isinstance(self.against, tuple):
            expressions += self.against
        if self.match:
            expressions.append(self.match.on)
            names.append(self.match.between)
        names += expressions

        for expression in filter(None, [*expressions, self.rows]):
            with suppress(InputError):
                names += list_expression_columns(expression)
        for formula in filter(None, [self.formula, self.random]):
            with suppress(InputError):
                names += list_formula_columns(formula)
        return list(dict.fromkeys(names))

    @model_validator(mode="after")
    def _check_keys_of_kind(self) -> Self:
        required_key = _REQUIRED_KEYS.get(self.kind)
        if required_key and getattr(self, required_key) is None:
            raise ValueError(f'kind = "{self.kind}" needs the key {required_key}. Add it.')
        allowed_keys = (*_COMMON_KEYS, *_KEYS_BY_KIND[self.kind])
        for key, field in type(self).model_fields.items():
            if key not in allowed_keys and getattr(self, key) != field.default:
                raise ValueError(f'{key} does not apply to kind = "{self.kind}". Remove it.')
        return self

    @model_validator(mode="after")
    def _check_comparison(self) -> Self:
        if self.kind in ("t", "wilcoxon"):
            comparison_count = len(self.within) + sum(key is not None for key in (self.between, self.against))
            if comparison_count != 1:
                keys = "between, within" if self.kind == "t" else "within"
                raise ValueError(
                    f'kind = "{self.kind}" needs exactly one of {keys} (one column) and against, but has '
                    f"{comparison_count}."
                )
            if isinstance(self.against, tuple):
                raise ValueError(
                    f'against names a column; expected a number with kind = "{self.kind}". Set '
                    'kind = "correlation", or test a difference, as in values = "a - b" with against = 0.'
                )
        elif isinstance(self.against, float):
            raise ValueError(f"against = {self.against:g}; expected the columns to correlate with.")
        if self.kind == "anova" and not (self.between or self.within):
            raise ValueError('kind = "anova" needs one between column, up to two within columns, or both.')
        if self.kind == "anova" and len(self.within) > 2:
            raise ValueError(f"within has {len(self.within)} columns; expected at most 2 in an ANOVA.")
        if self.kind == "reliability" and self.table != "participants":
            raise ValueError('kind = "reliability" refits the model, and takes no table. Remove table.')
        return self

"""The tables of findings at the top of the report."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from mbfmri.group.settings import BRAIN
from mbfmri.report.finding_types import UNCORRECTED
from mbfmri.report.findings import Finding
from mbfmri.report.formatting import format_value
from mbfmri.report.labels import Labels, get_labels
from mbfmri.report.page import Page
from mbfmri.report.reader import OutputReader
from mbfmri.report.statistics_text import format_feature_count, format_probability

_MAX_MAIN_ROWS = 5  # of each search volume of a map, and of each other analysis
_MAX_COLLAPSED_ROWS = 500
_STATISTIC_SEPARATOR = re.compile(r"[,;] (?![^(]*\))")  # not the comma between degrees of freedom
_KIND_TITLES = {
    "model_comparison": "Model comparison",
    "population": "Effects on the parameters",
    "test": "Tests",
    "map": "Group maps",
    "region_mean": "Regional means",
    "regression": "Regressions",
    "time_course": "Time courses",
    "multivariate": "Decoding and RSA",
}


@dataclass(frozen=True, kw_only=True)
class FindingRow:
    """The text of one row. Each ``*_detail`` is printed below the field that it qualifies."""

    kind: str
    kind_title: str
    anchor: str
    description: str
    description_detail: str
    direction: str
    effect: str
    effect_detail: str
    statistics: list[str]
    p: str
    p_detail: str
    location: str
    location_detail: str
    note: str


def add_findings_tables(page: Page, reader: OutputReader, findings: Iterable[Finding]) -> None:
    """Add `findings` to `page`, whose sections must be complete, since the rows link to their headings.

    The first significant findings of each analysis are shown. Further ones, and those that are not
    significant, are in collapsed tables. So are the uncorrected tests of regional means, which are made for
    every region and effect. The comparison of all models is shown whatever its outcome.
    """
    labels = get_labels(reader)
    main_rows = []
    further_rows = []
    mean_rows = []
    null_rows = []
    row_counts: Counter[tuple[str | None, ...]] = Counter()
    for finding in findings:
        row = _format_row(finding, page.find_anchor(finding.kind, finding.analysis, finding.term), labels)
        if not finding.is_significant and not _is_overall_comparison(finding):
            null_rows.append(row)
            continue
        if finding.kind == "region_mean" and finding.correction == UNCORRECTED:
            mean_rows.append(row)
            continue
        key: tuple[str | None, ...] = (finding.kind, finding.analysis)
        if finding.location and finding.location.search:
            key += (finding.term, finding.location.search)
        row_counts[key] += 1
        if row_counts[key] <= _MAX_MAIN_ROWS:
            main_rows.append(row)
        else:
            further_rows.append(row)
    _add_table(page, "significant", "", main_rows)
    _add_table(page, "further", f"Further significant results ({len(further_rows)})", further_rows)
    mean_title = f"Regional means that differ from zero without correction ({len(mean_rows)})"
    _add_table(page, "means", mean_title, mean_rows)
    _add_table(page, "null", f"Not significant ({len(null_rows)})", null_rows)


def _is_overall_comparison(finding: Finding) -> bool:
    return finding.kind == "model_comparison" and finding.p is None


def _add_table(page: Page, name: str, collapsed_title: str, rows: list[FindingRow]) -> None:
    if not rows:
        return
    shown_rows = rows[:_MAX_COLLAPSED_ROWS] if collapsed_title else rows
    kinds = list(dict.fromkeys(row.kind for row in shown_rows))
    page.finding_tables.append(
        {
            "name": name,
            "collapsed_title": collapsed_title,
            "rows": sorted(shown_rows, key=lambda row: kinds.index(row.kind)),
            "omitted_row_count": len(rows) - len(shown_rows),
        }
    )


def _format_row(finding: Finding, anchor: str, labels: Labels) -> FindingRow:
    effect, effect_detail = _format_effect(finding)
    location, location_detail = _format_location(finding)
    details = [] if finding.kind in ("model_comparison", "region_mean") else [finding.analysis]
    if finding.kind == "map" and finding.term != finding.analysis:
        details = [f"{finding.analysis}.{finding.term}"]
    if finding.location and finding.location.search not in (None, BRAIN):
        details.append(f"within {labels.format_name(str(finding.location.search))}")
    if finding.n is not None:
        details.append(f"n = {finding.n}")
    description = finding.statement if finding.kind == "model_comparison" else finding.description
    return FindingRow(
        kind=finding.kind,
        kind_title=_KIND_TITLES[finding.kind],
        anchor=anchor,
        description=description,
        description_detail=", ".join(details),
        direction=finding.direction or "",
        effect=effect,
        effect_detail=effect_detail,
        statistics=_STATISTIC_SEPARATOR.split(finding.statistic),
        p="" if finding.p is None else format_probability(finding.p).removeprefix("= "),
        p_detail=finding.correction if finding.p is not None or finding.kind == "population" else "",
        location=location,
        location_detail=location_detail,
        note=finding.note,
    )


def _prevent_breaks(text: str) -> str:
    return text.replace(" ", "\N{NO-BREAK SPACE}")


def _format_effect(finding: Finding) -> tuple[str, str]:
    """Return the estimate with its interval, and their names."""
    effect = finding.effect
    if effect is None:
        return "", ""
    if effect.low is None or effect.high is None:
        return format_value(effect.value), effect.name
    interval = f"[{format_value(effect.low)}, {format_value(effect.high)}]"
    return (
        f"{format_value(effect.value)} {interval}",
        f"{effect.name}, {_prevent_breaks(effect.interval_name)}",
    )


def _format_location(finding: Finding) -> tuple[str, str]:
    """Return the anatomical label, and the peak's coordinates with the cluster's number and size."""
    location = finding.location
    if location is None:
        return "", ""
    details = []
    if location.coordinates:
        details.append("(" + ", ".join(f"{value:z.0f}" for value in location.coordinates) + ") mm")
    if location.cluster and location.size:
        size = format_feature_count(location.size, location.feature_noun)
        details.append(_prevent_breaks(f"cluster {location.cluster}, {size}"))
    label = location.label or ""
    return f"label {label}" if label.isdigit() else label, "; ".join(details)

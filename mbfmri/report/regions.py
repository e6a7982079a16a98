"""The report's section on regions of interest: their estimates, tests and regressions."""

import pandas as pd

from mbfmri.plots import charts
from mbfmri.report.bins import add_bin_figures
from mbfmri.report.formatting import format_value
from mbfmri.report.methods.behavior_tests import read_tests
from mbfmri.report.methods.regions import describe_region, describe_regression_sample
from mbfmri.report.page import Page
from mbfmri.report.reader import OutputReader
from mbfmri.report.statistical_tests import add_test
from mbfmri.report.units import PERCENT_CAPTION, convert_effects, get_common_unit
from mbfmri.roi.regression import SIGNIFICANT

_TEST_HEADINGS = {"se": "SE", "t": "t", "df": "df", "p": "p (uncorrected)"}
_TERM_HEADINGS = {"scaling": "scaling", "term": "term"}
_COEFFICIENT_HEADINGS = {
    "level": "level",
    **_TERM_HEADINGS,
    "estimate": "slope",
    **_TEST_HEADINGS,
    "p_holm": "p (Holm)",
    "n": "n",
}
_DIFFERENCE_HEADINGS = {
    "level": "level",
    "other": "minus",
    **_TERM_HEADINGS,
    "estimate": "difference of slopes",
    **_TEST_HEADINGS,
}
_MEAN_HEADINGS = {"by": "grouped by", "mean": "mean beta", **_TEST_HEADINGS, "p_corrected": "p (max-t FWE)"}


def add_regions_section(page: Page, reader: OutputReader) -> None:
    """Add the section "Regions" to `page`, if there are regional estimates."""
    betas = reader.read_table("roi/betas.tsv")
    if betas.empty:
        return
    page.add_section("Regions")
    means = reader.read_table("roi/means.tsv")
    atlas_by_region: dict[str, str] = {}
    for name, metadata in reader.regions.items():
        atlas_by_region |= dict.fromkeys(metadata.atlas_regions, name)
    names = means["region"].map(lambda region: atlas_by_region.get(region, region))
    for name, rows in means.groupby(names, sort=False):
        page.add_heading(name)
        for region in [name, *rows["region"].unique()]:
            page.link_findings("region_mean", region)
        if name in reader.regions:
            page.add_paragraphs(describe_region(reader.regions[name]))
        if name in atlas_by_region.values():
            _add_means(
                page,
                rows.sort_values("p", kind="stable"),
                "Means and their tests against zero, in order of p",
            )
        else:
            _add_estimates(page, reader, name, betas[betas["region"] == name])
            _add_means(page, rows.drop(columns="region"), "Means and their tests against zero")
    add_bin_figures(page, reader)
    for name, rows in read_tests(reader, is_roi=True).items():
        add_test(page, reader, name, rows)
    for name in reader.read_json("roi/models.json"):
        _add_regression(page, reader, name)


def _add_means(page: Page, means: pd.DataFrame, title: str) -> None:
    headings = {column: _MEAN_HEADINGS.get(column, column) for column in means}
    page.add_table(means, headings, collapsed_title=title)


def _add_estimates(page: Page, reader: OutputReader, region: str, betas: pd.DataFrame) -> None:
    means = reader.read_table("roi/means.tsv")
    # The ROI stage saves no standard error for an effect whose peak chose the region.
    is_circular = (means["region"] == region) & means["se"].isna() & (means["n"] > 1)
    circular_effects = means.loc[is_circular, "effect"]
    if "session" in betas and "session" not in means:  # conditions such as a drug have replaced it
        keys = list(betas.columns.intersection(["participant_id", *means]))
        betas = betas.groupby(keys, sort=False, dropna=False)["estimate"].mean().reset_index()
    strips = betas.assign(
        panel=charts.format_beta_titles(betas.drop(columns="region")),
        value=betas["estimate"],
        has_error_bar=~betas["effect"].isin(circular_effects),
    )
    figure = charts.plot_strips(convert_effects(reader, reader.join_groups(strips), ["value"]))
    sentences = ["Each participant's estimate, with the mean and its standard error."]
    if is_circular.any():
        sentences.append("The effect that chose the region has no error bar.")
    sentences.append(PERCENT_CAPTION)
    page.add_figure(figure, ["region", region], " ".join(sentences))


def _read_regression_rows(reader: OutputReader, file_name: str, name: str) -> pd.DataFrame:
    table = reader.read_table(file_name)
    return table[table["name"] == name]


def _add_regression(page: Page, reader: OutputReader, name: str) -> None:
    model = reader.read_json("roi/models.json")[name]
    effects = model["maps"] or ", ".join(model["effects"])
    page.add_heading(f"Regression {name}")
    page.link_findings("regression", name)
    page.add_paragraphs(
        f"The estimates of {effects} in {model['region']} were regressed on {model['formula']} by robust "
        "(bisquare) regression."
    )
    page.add_paragraphs(*describe_regression_sample(model))
    _add_regression_figure(page, reader, name, model["effects"])

    coefficients = _read_regression_rows(reader, "roi/regressions.tsv", name)
    slopes = coefficients[coefficients["role"] != "intercept"]
    page.add_table(slopes, _COEFFICIENT_HEADINGS)
    page.add_list(slopes["note"].dropna().unique())
    differences = _read_regression_rows(reader, "roi/slope_differences.tsv", name)
    page.add_table(differences, _DIFFERENCE_HEADINGS, collapsed_title="Do the slopes differ?")

    concluded_slopes = slopes.dropna(subset="conclusion")
    for _, scalings in concluded_slopes.groupby(["level", "term"], dropna=False, sort=False):
        _add_scaling_warning(page, name, scalings)


def _add_regression_figure(page: Page, reader: OutputReader, name: str, effects: list[str]) -> None:
    points = _read_regression_rows(reader, "roi/points.tsv", name)
    lines = _read_regression_rows(reader, "roi/lines.tsv", name)
    if points.empty:
        return
    unit = get_common_unit(reader, effects)
    points["adjusted"] *= unit.factor
    lines[["fit", "low", "high"]] *= unit.factor
    y_labels = {"raw": f"effect ({unit.label})", "standardized": f"effect per SD ({unit.label})"}
    caption = (
        "The robust line and its 95% band, which a region chosen from the data does not get. Hollow "
        f"points weigh less than {charts.LOW_ROBUST_WEIGHT}. {PERCENT_CAPTION} The table is in betas."
    )
    page.add_figure(charts.plot_regression(points, lines, y_labels), ["regression", name], caption)


def _add_scaling_warning(page: Page, name: str, scalings: pd.DataFrame) -> None:
    """Warn of a slope that is significant in only some of its rows, one for each scaling."""
    slope = scalings.iloc[0]
    if slope["conclusion"] == SIGNIFICANT:
        return
    tests = "; ".join(_format_test(row) for _, row in scalings.iterrows())
    subject = slope["term"]
    if pd.notna(slope["level"]):
        subject += f" in {slope['level']}"
    page.add_warning(
        f"{name}: the slope on {subject} depends on the scaling ({tests}). Equal neural gain can give "
        "such a slope, so it is not listed as a finding."
    )


def _format_test(row: pd.Series) -> str:
    statistic = f"t({format_value(row['df'])}) = {row['t']:.2f}"
    text = f"{row['scaling']}: {statistic}, Holm p = {format_value(row['p_holm'])}"
    if pd.notna(row["unique_p"]):
        text += f", unique effect p = {format_value(row['unique_p'])}"
    return text

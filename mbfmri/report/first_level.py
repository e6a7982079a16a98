"""The report's section on the designs and the first level, and each participant's page."""

import io
from pathlib import Path

import pandas as pd
from matplotlib.image import imsave

from mbfmri.design.settings import DesignSettings
from mbfmri.design.summary import DesignSummary, RunSummary
from mbfmri.errors import format_list
from mbfmri.glm_names import add_glm_entity
from mbfmri.plots.charts import plot_design_matrix, plot_strips, scale_to_unit_range
from mbfmri.report.formatting import format_count, format_value
from mbfmri.report.methods.glms import describe_glm_inputs
from mbfmri.report.page import Page, encode_data_uri
from mbfmri.report.ppi import add_ppi_summary
from mbfmri.report.reader import OutputReader
from mbfmri.report.sample import RUN_HEADINGS, add_run_quality, average_over_runs

# The thresholds of the warnings.
_HIGH_VIF = 10
_HIGH_FILTERED_FRACTION = 0.5
_HIGH_AUTOCORRELATION = 0.15

_MAX_PLOTTED_COLUMNS = 80
# The viewBox of a trace in the template.
_TRACE_WIDTH = 1000
_TRACE_HEIGHT = 100

_RESIDUAL_HEADINGS = {
    "tsnr": "temporal SNR",
    "r_squared": "task R²",
    "autocorrelation": "lag-1 r",
    "autocorrelation_whitened": "lag-1 r, whitened",
    "fwhm_x": "FWHM in x (mm)",
    "fwhm_cortex": "FWHM on the surface (mm)",
}
_RUN_FIT_HEADINGS = {"run": "run", "df": "df", "n_voxels": "voxels", **_RESIDUAL_HEADINGS}
_RUN_COLLINEARITY_HEADINGS = {
    "regressor": "regressor",
    "vif": "VIF",
    "high_pass_share": "share lost to the high-pass",
}
_STUDY_COLLINEARITY_HEADINGS = {
    "regressor": "regressor",
    "run_count": "runs",
    "median_vif": "median VIF",
    "max_vif": "largest VIF",
    "high_pass_share": "share lost to the high-pass",
}


def add_first_level_section(page: Page, reader: OutputReader) -> None:
    """Add a section "First level" to `page` for each GLM, and write the participants' pages."""
    glm_readers = [glm_reader for glm_reader in reader.list_glms() if glm_reader.design_summaries]
    for glm_reader in glm_readers:
        _add_glm_section(page, glm_reader, glm_readers[0])


def _add_glm_section(page: Page, reader: OutputReader, first_reader: OutputReader) -> None:
    assert reader.design_settings is not None
    summaries = reader.design_summaries
    page.add_section(reader.format_title("First level"))
    page.add_paragraphs(*describe_glm_inputs(reader))
    # The section "Sample" shows the runs of the first GLM.
    if not reader.read_table("design/runs.tsv").equals(first_reader.read_table("design/runs.tsv")):
        add_run_quality(page, reader)
    _add_example_design(page, reader, summaries[0].fitted_runs[0])
    _add_modulator_order(page, reader.design_settings)
    _add_collinearity(page, reader)
    add_ppi_summary(page, reader)
    if reader.has_file("first_level/runs.tsv"):
        _add_residuals(page, reader)

    page.add_heading("Participants")
    links = []
    for summary in summaries:
        file_name = f"report/{add_glm_entity(summary.participant_id, reader.glm_name)}.html"
        _build_participant_page(reader, summary, page.directory).write(file_name, parent_url="../report.html")
        links.append((summary.participant_id, file_name))
    page.add_block("links", links=links)


def _add_example_design(page: Page, reader: OutputReader, run: RunSummary) -> None:
    # The spikes of non-steady volumes come first. There may be hundreds of others.
    scrubbing_names = run.get_names("spike")[run.non_steady_count :]
    drift_names = run.get_names("drift")
    matrix = reader.load_design_matrix(run).drop(columns=[*scrubbing_names, *drift_names])
    caption = f"The design of {run.label}"
    if drift_names:
        caption += f", without its {format_count(len(drift_names), 'drift term')}"
    name_parts = reader.qualify_name_parts(["design", "matrix"])
    page.add_figure(plot_design_matrix(matrix.iloc[:, :_MAX_PLOTTED_COLUMNS]), name_parts, f"{caption}.")


def _add_modulator_order(page: Page, settings: DesignSettings) -> None:
    rows = []
    for event in settings.events:
        if event.terms:
            order = " → ".join(modulator.name for modulator in event.modulators if not modulator.bins)
            orthogonalization = "each against those before it" if event.orthogonalize else "no"
            rows.append((event.name, order, orthogonalization))
    if not rows:
        return
    page.add_heading("Order of the modulators")
    page.add_table(pd.DataFrame(rows, columns=["event", "modulators, in order", "orthogonalised"]))
    if any(event.orthogonalize and len(event.terms) > 1 for event in settings.events):
        page.add_paragraphs(
            "Under serial orthogonalisation, variance that two modulators share is attributed to the earlier "
            "one. A group test of an earlier modulator therefore comes with the test of its unique effect."
        )


def _add_collinearity(page: Page, reader: OutputReader) -> None:
    by_regressor = reader.read_table("design/regressors.tsv").groupby("regressor", sort=False, as_index=False)
    table = by_regressor.agg(
        run_count=("run", "size"),
        median_vif=("vif", "median"),
        max_vif=("vif", "max"),
        high_pass_share=("high_pass_share", "median"),
    )
    page.add_heading("Collinearity")
    page.add_paragraphs(
        "Variance inflation (VIF) is measured before orthogonalisation, which hides collinearity but "
        "does not remove it."
    )
    page.add_table(table, _STUDY_COLLINEARITY_HEADINGS)

    table = table[~table["regressor"].isin(_list_missed_trial_columns(reader))]
    collinear_names = table.loc[table["median_vif"] > _HIGH_VIF, "regressor"]
    if len(collinear_names):
        warning = f"Variance inflation is typically above {_HIGH_VIF} for {format_list(collinear_names)}."
        page.add_warning(reader.format_message(warning))
    filtered_names = table.loc[table["high_pass_share"] > _HIGH_FILTERED_FRACTION, "regressor"]
    if len(filtered_names):
        warning = f"The high-pass filter removes over half of {format_list(filtered_names)}."
        page.add_warning(reader.format_message(warning))


def _list_missed_trial_columns(reader: OutputReader) -> set[str]:
    names: set[str] = set()
    for summary in reader.design_summaries:
        for run in summary.fitted_runs:
            names.update(column.name for column in run.columns if column.is_missed)
    return names


def _add_residuals(page: Page, reader: OutputReader) -> None:
    runs = reader.read_table("first_level/runs.tsv")
    page.add_heading("Residuals")
    headings = {column: heading for column, heading in _RESIDUAL_HEADINGS.items() if column in runs}
    figure = plot_strips(average_over_runs(reader, runs, headings))
    caption = (
        "Medians over the brain, averaged over each participant's runs. After whitening, lag-1 r "
        "should be near 0."
    )
    page.add_figure(figure, reader.qualify_name_parts(["first_level", "residuals"]), caption)

    autocorrelated_runs = runs.loc[runs["autocorrelation_whitened"].abs() > _HIGH_AUTOCORRELATION, "run"]
    if len(autocorrelated_runs):
        warning = (
            f"Residuals stay autocorrelated in {format_list(autocorrelated_runs, 4)}, so first-level "
            "p-values are off."
        )
        page.add_warning(reader.format_message(warning))
    if not reader.group_maps:
        participant_count = format_count(runs["participant_id"].nunique(), "participant")
        contrast_names = format_list(reader.first_level_contrasts)
        finding = f"First-level maps were made for {participant_count}: {contrast_names}."
        page.add_finding(reader.format_message(finding))


# A participant's page has no matplotlib figure: those would take longer than all the rest of the report.


def _build_participant_page(reader: OutputReader, summary: DesignSummary, directory: Path) -> Page:
    participant_id = summary.participant_id
    page = Page(reader.format_title(participant_id), directory)
    page.add_section("Runs")
    page.add_table(reader.read_participant_rows("design/runs.tsv", participant_id), RUN_HEADINGS)
    run_fits = reader.read_participant_rows("first_level/runs.tsv", participant_id)
    if len(run_fits):
        page.add_paragraphs("The fit of each run, as medians over voxels:")
        page.add_table(run_fits, _RUN_FIT_HEADINGS)

    uses_main_model = not (reader.glm_settings.get("model") or reader.glm_settings.get("task"))
    if reader.has_file("behavior/model.json") and uses_main_model:
        _add_participant_model(page, reader, participant_id)

    page.add_section("Designs")
    page.add_paragraphs(
        "Time runs to the right. Each regressor goes from black at its lowest to white at its highest."
    )
    for run in summary.fitted_runs:
        _add_run_design(page, reader, run)
    return page


def _add_participant_model(page: Page, reader: OutputReader, participant_id: str) -> None:
    model = reader.read_json("behavior/model.json")
    parameters = reader.read_participant_rows("behavior/parameters.tsv", participant_id)
    trials = reader.read_participant_rows("behavior/trials.tsv", participant_id)
    page.add_section("Model")
    page.add_table(parameters[[*model["parameters"], "loglik", "bic", "flags"]])
    for signal_name in model["signals"]:
        _add_trace(page, signal_name, trials[signal_name])


def _add_trace(page: Page, name: str, signal: pd.Series) -> None:
    """Add a line plot of `signal`, whose index counts the trials from 0."""
    values = signal.dropna()
    if values.empty:
        return
    x_coordinates = values.index.to_numpy() / len(signal) * _TRACE_WIDTH
    y_coordinates = _TRACE_HEIGHT - _TRACE_HEIGHT * scale_to_unit_range(values.to_numpy(float))
    points = " ".join(f"{x:.1f},{y:.0f}" for x, y in zip(x_coordinates.tolist(), y_coordinates.tolist()))
    description = f"{format_value(values.min())} to {format_value(values.max())}, over {len(signal)} trials"
    page.add_block("trace", name=name, points=points, description=description)


def _add_run_design(page: Page, reader: OutputReader, run: RunSummary) -> None:
    matrix = reader.load_design_matrix(run)
    image = io.BytesIO()
    imsave(image, scale_to_unit_range(matrix.to_numpy(float)).T, cmap="gray", format="png")
    diagnostics = pd.DataFrame([row.model_dump() for row in run.diagnostics])
    page.add_heading(run.label)
    page.add_block("matrix", names=list(matrix), source=encode_data_uri(image.getvalue(), "image/png"))
    page.add_table(diagnostics, _RUN_COLLINEARITY_HEADINGS, collapsed_title="Collinearity")

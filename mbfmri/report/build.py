"""Building the report, the participants' pages and the text for a paper."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from mbfmri.plots.style import use_style
from mbfmri.report.audit import add_audit_section
from mbfmri.report.behavior import add_behavior_section
from mbfmri.report.findings import list_findings
from mbfmri.report.first_level import add_first_level_section
from mbfmri.report.group import add_group_section
from mbfmri.report.methods.section import MethodsSection
from mbfmri.report.multivariate import add_multivariate_section
from mbfmri.report.page import Page
from mbfmri.report.paper import write_paper
from mbfmri.report.power import add_power_section
from mbfmri.report.reader import OutputReader
from mbfmri.report.regions import add_regions_section
from mbfmri.report.sample import add_sample_section
from mbfmri.report.summary import add_findings_tables
from mbfmri.report.time_courses import add_time_course_section


class StepOutputs(Protocol):
    """What the report needs of a workflow step's manifest."""

    @property
    def visible_files(self) -> Sequence[str]:
        """The step's results, relative to the output directory."""


def build_report(output_directory: Path, manifests: Iterable[StepOutputs], staging_directory: Path) -> None:
    """Write ``report.html``, the text for a paper, and the directories ``report`` and ``figures``.

    Parameters
    ----------
    output_directory : Path
        The directory that holds the results.
    manifests : iterable of StepOutputs
        The steps to report on, including those that wrote ``provenance.json`` and ``sample.tsv``.
    staging_directory : Path
        The directory to write into.
    """
    file_names: list[str] = []
    for manifest in manifests:
        file_names += manifest.visible_files
    reader = OutputReader(output_directory, file_names)
    provenance = reader.provenance

    page = Page(Path(provenance["study_file"]).stem, staging_directory)
    with use_style():
        add_sample_section(page, reader)
        add_behavior_section(page, reader)
        add_first_level_section(page, reader)
        add_group_section(page, reader)
        add_regions_section(page, reader)
        add_time_course_section(page, reader)
        add_multivariate_section(page, reader)
        add_audit_section(page, reader)
        add_power_section(page, reader)
    findings = list_findings(reader)
    add_findings_tables(page, reader, findings)
    for stage in provenance["stages"].values():
        for note in stage["notes"]:
            page.add_warning(note)

    methods = write_paper(reader, findings, staging_directory)
    _add_methods_section(page, methods)

    subtitle = f"Analysed by mbfmri {provenance['versions']['mbfmri']}."
    if provenance["dataset"]:
        subtitle = f"{provenance['dataset']}. {subtitle}"
    page.write("report.html", subtitle)


def _add_methods_section(page: Page, methods: MethodsSection) -> None:
    page.add_section("Methods")
    for title, paragraphs in methods.paragraphs.items():
        page.add_heading(title)
        page.add_paragraphs(*paragraphs)
    if methods.references:
        page.add_heading("References")
        page.add_list(methods.references)

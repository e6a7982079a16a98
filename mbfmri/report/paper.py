"""Writing the text for a paper: ``methods.md``, ``results.md`` and ``references.bib``."""

from collections.abc import Sequence
from pathlib import Path

from mbfmri.report.findings import Finding
from mbfmri.report.markdown import format_markdown
from mbfmri.report.methods.references import find_cited_references
from mbfmri.report.methods.section import MethodsSection, build_methods_section
from mbfmri.report.reader import OutputReader
from mbfmri.report.results.section import build_results_section


def write_paper(reader: OutputReader, findings: Sequence[Finding], directory: Path) -> MethodsSection:
    """Write the methods, the results and the cited works.

    Parameters
    ----------
    reader : OutputReader
    findings : sequence of Finding
        From `list_findings`.
    directory : Path
        The directory to write into.

    Returns
    -------
    MethodsSection
        For the report's own section on the methods.
    """
    methods = build_methods_section(reader)
    results = build_results_section(reader, findings)
    references = find_cited_references(map(" ".join, methods.paragraphs.values()))
    texts = {
        "methods.md": methods.to_markdown(),
        "results.md": format_markdown("Results", results),
        "references.bib": "\n".join(f"{reference.to_bibtex()}\n" for reference in references),
    }
    for file_name, text in texts.items():
        (directory / file_name).write_text(text, encoding="utf-8")
    return methods

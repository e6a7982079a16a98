"""An HTML page that is built block by block. The template escapes all text."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, Template

from mbfmri.files import sanitize_filename
from mbfmri.plots.style import Figure, render_svg
from mbfmri.report.formatting import format_value

_MAX_TABLE_ROWS = 200
_PIXELS_PER_INCH = 100


@dataclass
class Section:
    """A titled part of a page.

    Attributes
    ----------
    title, anchor : str
    blocks : list of dict
        The ``kind`` of each block, and the variables that ``templates/page.html`` renders it from.
    """

    title: str
    anchor: str
    blocks: list[dict[str, Any]] = field(default_factory=list)


class Page:
    """A page under construction. Each block is appended to the latest section.

    Parameters
    ----------
    title : str
    directory : Path
        The directory in which the page and its figures are written.

    Attributes
    ----------
    sections : list of Section
    warnings : list of str
        Shown at the top, under "Needs attention".
    finding_tables : list of dict
        Shown below the warnings, as `summary.add_findings_tables` makes them.
    findings : list of (str, str)
        Conclusions that are no test's result, shown below those: a sentence and the anchor that it links to.
    volumes : dict
        The data of the interactive viewers, for ``templates/viewer.js``.
    """

    def __init__(self, title: str, directory: Path) -> None:
        self.title = title
        self.directory = directory
        self.sections: list[Section] = []
        self.warnings: list[str] = []
        self.finding_tables: list[dict[str, Any]] = []
        self.findings: list[tuple[str, str]] = []
        self.volumes: dict[str, dict[str, Any]] = {}
        self._current_anchor = ""
        self._anchors_by_key: dict[tuple[str, ...], str] = {}

    def add_section(self, title: str) -> None:
        """Start a section, which gets a link in the table of contents."""
        self._current_anchor = title.lower().replace(" ", "-")
        self.sections.append(Section(title, self._current_anchor))

    def add_block(self, kind: str, **variables: Any) -> None:
        """Add a block of a `kind` that the template defines, with the `variables` that it uses."""
        self.sections[-1].blocks.append({"kind": kind, **variables})

    def add_heading(self, text: str) -> None:
        """Add a heading within the section."""
        section = self.sections[-1]
        self._current_anchor = f"{section.anchor}-{len(section.blocks)}"
        self.add_block("heading", text=text, anchor=self._current_anchor)

    def link_findings(self, kind: str, *names: str) -> None:
        """Link the findings of a `kind` to the latest heading. `names` selects an analysis, and its term."""
        self._anchors_by_key[kind, *names] = self._current_anchor

    def find_anchor(self, kind: str, analysis: str, term: str) -> str:
        """Return the anchor of the most specific `link_findings` that matches, or else the page's top."""
        for key in [(kind, analysis, term), (kind, analysis), (kind,)]:
            if key in self._anchors_by_key:
                return self._anchors_by_key[key]
        return "top"

    def add_paragraphs(self, *texts: str) -> None:
        """Add a paragraph for each of `texts`."""
        for text in texts:
            self.add_block("paragraph", text=text)

    def add_list(self, items: Iterable[str]) -> None:
        """Add a bulleted list, unless there are no `items`."""
        texts = list(items)
        if texts:
            self.add_block("list", texts=texts)

    def add_finding(self, text: str) -> None:
        """Add a sentence below the tables of findings. It links to the latest heading."""
        self.findings.append((text, self._current_anchor))

    def add_warning(self, text: str) -> None:
        """Add a sentence to the warnings, unless it is already there."""
        if text not in self.warnings:
            self.warnings.append(text)

    def add_table(
        self, table: pd.DataFrame, headings: Mapping[str, str] | None = None, collapsed_title: str = ""
    ) -> None:
        """Add the first rows of a table, unless it is empty.

        Parameters
        ----------
        table : DataFrame
        headings : mapping of str to str, optional
            The columns to show, with their headings. Default: all, under their names. A column that is
            missing or has no values is omitted.
        collapsed_title : str
            If given, the table is hidden until this title is clicked.
        """
        if headings is None:
            headings = {column: column for column in table}
        filled_columns = table.columns[table.notna().to_numpy().any(axis=0)]
        columns = [column for column in headings if column in filled_columns]
        if not columns:
            return
        shown_rows = table.iloc[:_MAX_TABLE_ROWS][columns]
        cells = shown_rows.to_numpy(object)
        self.add_block(
            "table",
            headings=[headings[column] for column in columns],
            rows=[list(map(format_value, row)) for row in cells],
            is_numeric=[dtype.kind in "fiu" for dtype in shown_rows.dtypes],
            omitted_row_count=len(table) - len(cells),
            collapsed_title=collapsed_title,
        )

    def add_figure(self, figure: Figure, name_parts: Sequence[str], caption: str) -> None:
        """Embed a figure, and save it as an SVG file in ``figures``.

        Parameters
        ----------
        figure : Figure
        name_parts : sequence of str
            They are sanitized and joined by hyphens to give the file's name.
        caption : str
        """
        stem = "-".join(map(sanitize_filename, name_parts))
        file_name = f"figures/{stem}.svg"
        content = render_svg(figure)
        self._write_file(file_name, content)
        self.add_block(
            "figure",
            source=encode_data_uri(content, "image/svg+xml"),
            caption=caption,
            file_name=file_name,
            width=round(figure.get_figwidth() * _PIXELS_PER_INCH),
        )

    def write(self, file_name: str, subtitle: str = "", parent_url: str = "") -> None:
        """Render the page to a file.

        Parameters
        ----------
        file_name : str
            Relative to `directory`.
        subtitle : str
        parent_url : str
            For a participant's page, the link back to the report.
        """
        html = _load_template().render(page=self, subtitle=subtitle, parent_url=parent_url)
        self._write_file(file_name, html.encode())

    def _write_file(self, file_name: str, content: bytes) -> None:
        path = self.directory / file_name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def encode_data_uri(content: bytes, media_type: str) -> str:
    """Return a ``data:`` URI that embeds `content`, so that the page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@cache
def _load_template() -> Template:
    loader = PackageLoader("mbfmri.report")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html")

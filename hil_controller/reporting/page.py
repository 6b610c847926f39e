"""The content model of a report page, and its rendering to self-contained HTML with Jinja2.

A new kind of section is a function that returns a `Section`; the templates need no change. Every string is
escaped, so user-supplied text is never interpreted as markup.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

lazy import jinja2

from hil_controller.common.formatting import sanitize_xml_text
from hil_controller.reporting.plots import LineStyle, Plot, open_svg_renderer

type ReportStatus = Literal["passed", "failed", "incomplete"]


@dataclass(frozen=True)
class StatusCell:
    """A table cell that is coloured by a verdict."""

    text: str
    passed: bool


@dataclass(frozen=True)
class ReportTable:
    """Column headings, if any, and rows of cells."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | StatusCell]]


@dataclass(frozen=True)
class LegendEntry:
    """The label of a line style, an event marker or a shaded band."""

    label: str
    color: str
    style: LineStyle | Literal["event", "band", "area"] = "solid"


@dataclass(frozen=True)
class Section:
    """A titled block. Its fields are rendered in this order."""

    title: str
    note: str = ""
    paragraphs: Sequence[str] = ()
    legend: Sequence[LegendEntry] = ()
    plot_rows: Sequence[Sequence[Plot]] = ()  # the plots of a row are side by side
    table: ReportTable | None = None
    code: str = ""
    code_summary: str = ""  # if set, `code` is collapsed under this caption


@dataclass(frozen=True, kw_only=True)
class Report:
    """A page: the verdict, a row of metrics, then the sections that are not None."""

    name: str
    status: ReportStatus
    headline: str
    reasons: Sequence[str]
    metadata: Sequence[str]
    metrics: Mapping[str, str]
    sections: Sequence[Section | None]


def format_label(name: str, units: Mapping[str, str]) -> str:
    """Return "name (unit)", or only the name if `units` has none for it."""
    return f"{name} ({units[name]})" if units.get(name) else name


def render_report(report: Report) -> str:
    """Return an HTML document with no scripts and no external resources."""
    with open_svg_renderer() as render_svg:
        return sanitize_xml_text(_load_template().render(report=report, render_svg=render_svg))


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hil_controller.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html")

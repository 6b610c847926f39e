"""Line plots and heat maps: their descriptions, and their rendering to SVG with matplotlib.

Sizes are in CSS pixels. matplotlib is imported when the first figure is rendered.
"""

import io
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import ceil, log10
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np
lazy import matplotlib
lazy from matplotlib import ticker
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.figure import Figure
lazy from matplotlib.lines import Line2D
lazy from matplotlib.patches import Rectangle

from hil_controller.common.arrays import Floats
from hil_controller.common.formatting import sanitize_xml_text

type LineStyle = Literal["solid", "dashed", "translucent", "thick", "points"]
type Rgb = tuple[float, float, float]  # each from 0 to 1

TEXT_COLOR, LABEL_COLOR, GRID_COLOR, BAND_COLOR = "#1c2430", "#5c6877", "#e3e7ec", "#f1f4f8"
BLUE, ORANGE, GREEN, PURPLE, RED, GRAY = "#2563b0", "#e08214", "#13875f", "#8a56b8", "#c2331f", "#8592a3"
COLOR_CYCLE = BLUE, ORANGE, GREEN, PURPLE, RED, GRAY

FULL_WIDTH, HALF_WIDTH, THIRD_WIDTH = 1000, 500, 326
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 58, 16, 22, 22
X_TICK_SPACING, Y_TICK_SPACING = 60, 20  # minimum, so that labels do not overlap
DECIMAL_STEPS, ANGLE_STEPS = (1, 2, 5, 10), (1, 1.8, 4.5, 9, 10)  # tick intervals, times a power of ten
AREA_OPACITY = 0.18
DATA_MARGIN = 1.1  # axis range over data range
MAX_EVENT_MARKERS = 200  # per plot; more could not be told apart
MAX_MAGNITUDE = 1e300  # larger values are drawn as gaps, because their range would overflow
MAX_LOG_MAGNITUDE = 1e100  # the same for a logarithmic axis, whose locator extends beyond the limits
MIN_RELATIVE_RANGE = 1e-12  # of an axis; below it, floating-point ticks are not distinct

CELL_WIDTH, CELL_HEIGHT = 110, 30  # of a heat map
CHARACTER_WIDTH = 6.6  # mean at the font size below
MAX_LABEL_LENGTH = 28  # characters
DARK_LUMINANCE = 0.55  # a darker cell gets white text

PIXELS_PER_INCH = 72  # matplotlib's SVG unit is the point, so one point becomes one CSS pixel
SVG_NAMESPACE = "http://www.w3.org/2000/svg"
LINE_STYLES: dict[LineStyle, dict[str, Any]] = {
    "solid": {"linewidth": 1.3, "solid_capstyle": "round"},
    "dashed": {"linewidth": 1.3, "dashes": (4, 3)},
    "translucent": {"linewidth": 1, "alpha": 0.2},
    "thick": {"linewidth": 5, "alpha": 0.4, "solid_capstyle": "butt"},
    "points": {"linestyle": "none", "marker": "o", "markersize": 7, "clip_on": False},
}
RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",  # text elements, not glyph outlines
    "svg.hashsalt": "hil",  # deterministic ids
    "text.parse_math": False,  # a $ in a user's text is literal
    "font.size": 11,
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": TEXT_COLOR,
    "axes.edgecolor": GRAY,
    "axes.labelcolor": TEXT_COLOR,
    "axes.axisbelow": True,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 12,
    "axes.titleweight": "bold",
    "axes.titley": 1.0,  # a fixed position skips the costly automatic placement
    "axes.titlepad": 8,
    "grid.color": GRID_COLOR,
    "xtick.color": GRAY,
    "xtick.labelcolor": LABEL_COLOR,
    "ytick.labelcolor": LABEL_COLOR,
    "ytick.left": False,
}

_RENDER_LOCK = threading.Lock()  # rcParams and the shared axes are global


@dataclass(frozen=True)
class PlotLine:
    """A curve y(x). NaN in `y` marks a gap."""

    x: Floats
    y: Floats
    color: str = BLUE
    style: LineStyle = "solid"


@dataclass(frozen=True)
class PlotArea:
    """The shaded region between two curves. It may be unbounded, and does not affect the axis limits."""

    x: Floats
    low: Floats
    high: Floats
    color: str = BLUE


@dataclass(frozen=True)
class EventMarker:
    """A vertical line at `x`."""

    x: float
    color: str
    tooltip: str


@dataclass(frozen=True)
class PlotAxis:
    """Range and tick format of one axis."""

    limits: tuple[float, float] | None = None  # None: the range of the data
    unit: str = ""  # appended to each tick label
    min_range: float = 0.0  # keeps numerical noise from filling the axis
    is_integer: bool = False
    is_logarithmic: bool = False
    is_angle: bool = False  # in degrees, with ticks at 45, 90 and 180


@dataclass(frozen=True)
class PlotFrame:
    """The size, axes and annotations that the plots of one group share."""

    x_axis: PlotAxis = PlotAxis()
    y_axis: PlotAxis = PlotAxis()
    markers: Sequence[EventMarker] = ()
    bands: Sequence[tuple[float, float]] = ()  # shaded intervals of x
    width: int = FULL_WIDTH
    height: int = 124
    is_planar: bool = False  # the lines are paths in a plane, and both axes have the same scale


@dataclass(frozen=True)
class LinePlot:
    """Lines on one pair of axes. Unless `frame.is_planar`, the x of each line is nondecreasing."""

    title: str
    lines: Sequence[PlotLine]
    frame: PlotFrame = PlotFrame()
    areas: Sequence[PlotArea] = ()


@dataclass(frozen=True)
class HeatMapAxis:
    """A categorical axis. An empty `name` hides it."""

    name: str
    labels: Sequence[str]


@dataclass(frozen=True)
class HeatMapCell:
    """One labelled cell."""

    color: Rgb
    label: str
    tooltip: str


@dataclass(frozen=True)
class HeatMap:
    """A grid whose `cells` are keyed by (column, row), counted from the bottom left."""

    title: str
    x_axis: HeatMapAxis
    y_axis: HeatMapAxis
    cells: Mapping[tuple[int, int], HeatMapCell]


type Plot = LinePlot | HeatMap
type _Tooltips = dict[Artist, str]


@contextmanager
def open_svg_renderer() -> Iterator[Callable[[Plot], str]]:
    """Apply RC_PARAMS, independently of the user's matplotlibrc, and yield a function like `render_svg`."""
    with _RENDER_LOCK, matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(RC_PARAMS)
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser supplies the glyphs
        yield lambda plot: _render_heat_map(plot) if isinstance(plot, HeatMap) else _render_line_plot(plot)


def render_svg(plot: Plot) -> str:
    """Return an `<svg>` element that is valid both inline in HTML and as a file."""
    with open_svg_renderer() as render:
        return render(plot)


def decimate_min_max(x: Floats, y: Floats, bin_count: int) -> tuple[Floats, Floats]:
    """Reduce y(x) to its minimum and maximum in each of `bin_count` equal bins of x, which preserves spikes.

    `x` is nondecreasing, and `y` has one value or one row for each x. The two extrema of a bin are
    ordered by the direction of the curve in that bin.
    """
    if len(x) <= 2 * bin_count:
        return x, y
    starts = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], bin_count, endpoint=False)))
    ends = np.append(starts[1:], len(x)) - 1
    low, high, is_falling = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts), y[starts] > y[ends]
    values = np.stack([np.where(is_falling, high, low), np.where(is_falling, low, high)], axis=1)
    return np.column_stack([x[starts], x[ends]]).ravel(), values.reshape(-1, *y.shape[1:])


@cache
def _get_shared_axes(x_scale: str, y_scale: str) -> Axes:
    """Return axes that are reused from plot to plot: creating axes and ticks costs more than drawing them."""
    axes = Figure(dpi=PIXELS_PER_INCH, frameon=False).add_axes((0, 0, 1, 1), xscale=x_scale, yscale=y_scale)
    axes.patch.set_visible(False)
    axes.grid(axis="both" if x_scale == "log" else "y")
    axes.minorticks_off()
    axes.xaxis.set_label_coords(0, 0)  # skips the automatic placement of the empty axis labels
    axes.yaxis.set_label_coords(0, 0)
    return axes


def _render_line_plot(plot: LinePlot) -> str:
    frame = plot.frame
    width, height = frame.width - LEFT_MARGIN - RIGHT_MARGIN, frame.height - TOP_MARGIN - BOTTOM_MARGIN
    points = [_select_visible_points(line, frame, width) for line in plot.lines]
    x_limits = _compute_limits(frame.x_axis, [x for x, _ in points])
    y_limits = _compute_limits(frame.y_axis, [y for _, y in points])
    if frame.is_planar:
        scale = max((x_limits[1] - x_limits[0]) / width, (y_limits[1] - y_limits[0]) / height)
        x_limits, y_limits = _resize_range(*x_limits, scale * width), _resize_range(*y_limits, scale * height)

    axes = _get_shared_axes(*("log" if a.is_logarithmic else "linear" for a in (frame.x_axis, frame.y_axis)))
    _set_geometry(axes, (frame.width, frame.height), (LEFT_MARGIN, BOTTOM_MARGIN, width, height))
    axes.set(xlim=x_limits, ylim=y_limits, title=sanitize_xml_text(plot.title))
    _set_ticks(axes.xaxis, frame.x_axis, width // X_TICK_SPACING)
    _set_ticks(axes.yaxis, frame.y_axis, height // Y_TICK_SPACING)
    try:
        for start, end in np.clip(np.reshape(frame.bands, (-1, 2)), *x_limits):
            axes.axvspan(start, end, color=BAND_COLOR, linewidth=0, zorder=0)
        for area in plot.areas:
            low, high = np.clip([area.low, area.high], *y_limits)
            axes.fill_between(
                area.x, low, high, color=area.color, alpha=AREA_OPACITY, linewidth=0, gid="area"
            )
        for line, (x, y) in zip(plot.lines, points):
            axes.add_line(Line2D(x, y, color=line.color, gid=line.style, **LINE_STYLES[line.style]))
        return _export_svg(axes, plot.title, _draw_markers(axes, frame.markers))
    finally:
        for artist in [*axes.lines, *axes.patches, *axes.collections]:
            artist.remove()


def _select_visible_points(line: PlotLine, frame: PlotFrame, width: int) -> tuple[Floats, Floats]:
    """Return the points within the x limits, decimated to a few per pixel of `width`."""
    x, y = _mask_unplottable(line.x, frame.x_axis), _mask_unplottable(line.y, frame.y_axis)
    if frame.x_axis.limits:
        is_visible = (x >= frame.x_axis.limits[0]) & (x <= frame.x_axis.limits[1])
        x, y = x[is_visible], y[is_visible]
    if frame.is_planar:
        stride = 1 + len(x) // (4 * width)
        return np.append(x[::stride], x[-1:]), np.append(y[::stride], y[-1:])
    if line.style == "points" or frame.x_axis.is_logarithmic:
        return x, y
    return decimate_min_max(x, y, width)


def _mask_unplottable(values: Floats, axis: PlotAxis) -> Floats:
    low, high = (
        (1 / MAX_LOG_MAGNITUDE, MAX_LOG_MAGNITUDE) if axis.is_logarithmic else (-MAX_MAGNITUDE, MAX_MAGNITUDE)
    )
    return np.where((values > low) & (values < high), values, np.nan)


def _compute_limits(axis: PlotAxis, arrays: Sequence[Floats]) -> tuple[float, float]:
    if axis.limits:
        low, high = axis.limits
        return (low, high) if low < high else _resize_range(low, high, 0.0)
    values = np.concatenate([np.empty(0), *arrays])
    values = np.log10(values[~np.isnan(values)]) if axis.is_logarithmic else values[~np.isnan(values)]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    high = max(high, low + (1.0 if axis.is_logarithmic else axis.min_range))
    low, high = _resize_range(low, high, DATA_MARGIN * (high - low))
    return (10**low, 10**high) if axis.is_logarithmic else (low, high)


def _resize_range(low: float, high: float, size: float) -> tuple[float, float]:
    """Return a range of `size` with the same midpoint, widened if it would be degenerate."""
    middle = (low + high) / 2
    if size <= max(MIN_RELATIVE_RANGE * abs(middle), np.finfo(float).tiny / MIN_RELATIVE_RANGE**2):
        size = abs(middle) if abs(middle) > MIN_RELATIVE_RANGE else 1.0
    return middle - size / 2, middle + size / 2


def _set_ticks(axis: Axis, options: PlotAxis, max_intervals: int) -> None:
    low, high = axis.get_view_interval()
    digits = max(4, ceil(log10(max(abs(low), abs(high)) / (high - low))) + 3)  # adjacent labels must differ
    locator = (
        ticker.LogLocator(numticks=max_intervals)
        if options.is_logarithmic
        else ticker.MaxNLocator(
            max_intervals,
            steps=ANGLE_STEPS if options.is_angle else DECIMAL_STEPS,
            integer=options.is_integer,
        )
    )
    values = [value for value in locator.tick_values(low, high) if low <= value <= high]
    labels = [f"{value + 0.0:.{digits}g} {options.unit}".strip() for value in values]
    axis.set_major_locator(ticker.FixedLocator(values))
    axis.set_major_formatter(ticker.FixedFormatter(labels))


def _draw_markers(axes: Axes, markers: Sequence[EventMarker]) -> _Tooltips:
    tooltips: _Tooltips = {}
    for marker in markers[:: 1 + len(markers) // MAX_EVENT_MARKERS]:
        x = float(np.clip(marker.x, *axes.get_xlim()))
        line = Line2D([x, x], [0, 1], color=marker.color, linewidth=1, marker="v", markevery=[1], gid="event")
        line.set(transform=axes.get_xaxis_transform(), clip_on=False)
        tooltips[axes.add_artist(line)] = marker.tooltip
    return tooltips


def _render_heat_map(plot: HeatMap) -> str:
    x_axis, y_axis = plot.x_axis, plot.y_axis
    column_count, row_count = len(x_axis.labels), len(y_axis.labels)
    row_labels = [_truncate_label(label, MAX_LABEL_LENGTH) for label in y_axis.labels]
    left = 34 + CHARACTER_WIDTH * max(map(len, row_labels)) if y_axis.name else 0.0
    cell_width = min(CELL_WIDTH, (FULL_WIDTH - left) / column_count)
    width, height = (
        cell_width * column_count,
        max(CELL_HEIGHT * row_count, CHARACTER_WIDTH * len(y_axis.name)),
    )
    max_length = int(cell_width / CHARACTER_WIDTH) + 1
    column_labels = [_wrap_label(label, max_length) for label in x_axis.labels]
    top, bottom = 30, 64 if any("\n" in label for label in column_labels) else 52
    text_width = 1.2 * CHARACTER_WIDTH * max(len(plot.title), len(x_axis.name))

    axes = Figure(dpi=PIXELS_PER_INCH).add_axes((0, 0, 1, 1), frameon=False)
    _set_geometry(axes, (left + max(width, text_width), top + height + bottom), (left, bottom, width, height))
    axes.set(xlim=(-0.5, column_count - 0.5), ylim=(-0.5, row_count - 0.5), title=plot.title)
    axes.set_xticks(range(column_count), column_labels)
    axes.set_yticks(range(row_count), row_labels)
    axes.set_xlabel(x_axis.name, loc="center" if CHARACTER_WIDTH * len(x_axis.name) < width else "left")
    axes.set_ylabel(y_axis.name)
    axes.tick_params(length=0)
    tooltips: _Tooltips = dict(zip(axes.get_xticklabels(), x_axis.labels))
    tooltips.update(zip(axes.get_yticklabels(), y_axis.labels))
    for (column, row), cell in plot.cells.items():
        box = Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=cell.color, edgecolor="white", linewidth=2)
        tooltips[axes.add_artist(box)] = f"{cell.label}: {cell.tooltip}"
        if len(cell.label) <= max_length:
            is_dark = np.dot(cell.color, (0.3, 0.59, 0.11)) < DARK_LUMINANCE
            color = "white" if is_dark else TEXT_COLOR
            text = axes.text(
                column, row, cell.label, color=color, ha="center", va="center_baseline", gid="cell"
            )
            tooltips[text] = tooltips[box]
    return _export_svg(axes, plot.title, tooltips)


def _truncate_label(label: str, max_length: int) -> str:
    return sanitize_xml_text(label if len(label) <= max_length else label[: max_length - 1] + "\u2026")


def _wrap_label(label: str, max_length: int) -> str:
    """Break a label that exceeds `max_length` into two lines, before " to " if it is a range."""
    first, separator, second = label.partition(" to " if " to " in label else " ")
    lines = [label] if len(label) <= max_length or not separator else [first, (separator + second).strip()]
    return "\n".join(_truncate_label(line, max_length) for line in lines)


def _set_geometry(axes: Axes, figure_size: tuple[float, float], box: tuple[float, ...]) -> None:
    """Set the figure's (width, height) and the axes' (left, bottom, width, height)."""
    _get_figure(axes).set_size_inches(tuple(np.ceil(figure_size) / PIXELS_PER_INCH))
    axes.set_position(tuple(np.divide(box, np.tile(np.ceil(figure_size), 2))))


def _get_figure(axes: Axes) -> Figure:
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure


def _export_svg(axes: Axes, label: str, tooltips: _Tooltips) -> str:
    """Save the figure, and adapt the SVG to a page that holds many.

    An artist's `gid` becomes a class, because ids must be unique in a page. A tooltip becomes a `<title>`.
    """
    tooltips_by_id = {}
    for index, (artist, tooltip) in enumerate(tooltips.items()):
        artist.set_gid(gid := f"{artist.get_gid() or 'item'} {index}")
        tooltips_by_id[gid] = tooltip
    buffer = io.StringIO()
    _get_figure(axes).savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    root = ElementTree.fromstring(sanitize_xml_text(buffer.getvalue()))
    for element in root.iter():  # an HTML parser does not resolve namespace prefixes
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.items()}
    for group in list(root.iter("g")):
        gid = group.attrib.pop("id", "")
        if gid in tooltips_by_id:
            ElementTree.SubElement(group, "title").text = tooltips_by_id[gid]
        if gid in tooltips_by_id or gid in (*LINE_STYLES, "area"):
            group.set("class", gid.split()[0])
    size = {name: root.attrib[name].removesuffix("pt") for name in ("width", "height")}
    root.attrib |= size | {"xmlns": SVG_NAMESPACE, "role": "img", "aria-label": label}
    return sanitize_xml_text(ElementTree.tostring(root, "unicode"))

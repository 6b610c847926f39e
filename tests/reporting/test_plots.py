import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from hil_controller.reporting.plots import (
    EventMarker,
    HeatMap,
    HeatMapAxis,
    HeatMapCell,
    LinePlot,
    PlotAxis,
    PlotFrame,
    PlotLine,
    decimate_min_max,
    render_svg,
)

USER_TEXT = r"$\frac{1$ <b>&amp; 角度"
RAMP = PlotLine(np.array([1.0, 1000.0]), np.array([1.0, 2.0]))


def get_texts(svg, tag="text"):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(f".//{{*}}{tag}")]


def test_decimation_keeps_spikes_and_gaps_and_bounds_size():
    x, y = np.arange(1e6), np.zeros(10**6)
    y[123_457], y[765_431], y[400_000:500_000] = 5.0, -3.0, np.nan
    decimated_x, decimated_y = decimate_min_max(x, y, 500)
    assert (np.nanmax(decimated_y), np.nanmin(decimated_y), np.isnan(decimated_y).sum()) == (5.0, -3.0, 100)
    assert decimated_x[np.nanargmax(decimated_y)] == pytest.approx(123_457, abs=2000)
    assert len(render_svg(LinePlot("", [PlotLine(x, y)]))) < 30_000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "frame", [PlotFrame(), PlotFrame(y_axis=PlotAxis(is_logarithmic=True)), PlotFrame(is_planar=True)]
)
@pytest.mark.parametrize(
    "values",
    [
        [],
        [1.0],
        [0, 0],
        [np.nan, np.inf],
        [1e308, -1e308],
        [1e299, 1e-299],
        [1e99, 1e-99],
        [1e9, 1e9 + 1e-6],
        [0, 5e-324],
    ],
)
def test_extreme_values_are_rendered(frame, values):
    line = PlotLine(np.arange(len(values), dtype=float), np.array(values, dtype=float))
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert not re.search("nan|inf", render_svg(LinePlot("", [line], frame)))


@pytest.mark.filterwarnings("error")
def test_user_text_is_literal():
    svg = render_svg(
        LinePlot(USER_TEXT, [RAMP], PlotFrame(markers=[EventMarker(2.0, "red", USER_TEXT + "\0")]))
    )
    assert USER_TEXT in get_texts(svg)
    assert get_texts(svg, "title") == [USER_TEXT + "\ufffd"]
    axis = HeatMapAxis(USER_TEXT, ["$a$"])
    svg = render_svg(HeatMap(USER_TEXT, axis, axis, {(0, 0): HeatMapCell((0, 0, 0), "$a$", USER_TEXT)}))
    assert sorted(get_texts(svg)) == sorted([USER_TEXT, "$a$"] * 3)


def test_output_is_independent_of_previous_plots_and_user_style():
    expected = render_svg(LinePlot("ramp", [RAMP]))
    frame = PlotFrame(PlotAxis((0, 5), "s"), markers=[EventMarker(2.0, "red", "")], bands=[(0, 1)], width=300)
    render_svg(LinePlot("other", [RAMP, RAMP], frame))
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight"}):
        assert render_svg(LinePlot("ramp", [RAMP])) == expected
        assert matplotlib.rcParams["text.usetex"]


def test_logarithmic_axis_has_decade_labels():
    svg = render_svg(LinePlot("", [RAMP], PlotFrame(PlotAxis(unit="Hz", is_logarithmic=True))))
    assert {"1 Hz", "10 Hz", "100 Hz", "1000 Hz"} <= set(get_texts(svg))

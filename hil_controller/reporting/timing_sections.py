"""Report sections on timing: injected and estimated clock errors, and tick lateness."""

from dataclasses import replace
from itertools import batched, islice
from statistics import median

import numpy as np

from hil_controller.common.formatting import format_number
from hil_controller.evaluation.clock_error import (
    AlignmentAccuracy,
    ClockErrorHistory,
    build_clock_histories,
    evaluate_alignment,
)
from hil_controller.reporting.page import LegendEntry, ReportTable, Section
from hil_controller.reporting.plots import (
    BLUE,
    GREEN,
    HALF_WIDTH,
    PURPLE,
    RED,
    TEXT_COLOR,
    THIRD_WIDTH,
    LinePlot,
    PlotAxis,
    PlotFrame,
    PlotLine,
)
from hil_controller.storage.run_reader import Run

MAX_CLOCK_PLOTS, MAX_CLOCKS = 12, 128  # plotted and tabulated; they bound the rendering time
MAX_PLOTTED_OFFSET_S = 10.0  # a larger offset would hide the drift, so it is moved to the title
MIN_CLOCK_RANGE_MS = 0.1  # of the y axis: about the noise of a sync exchange
MIN_COMMON_OFFSET_S = 1e-6  # the resolution of the table
MIN_LATENESS_RANGE = 4.0  # of the y axis, in us or ticks: keeps the tick labels integers


def build_clock_section(run: Run, frame: PlotFrame) -> Section | None:
    """Compare each clock's injected error with its estimates."""
    histories = build_clock_histories(run, MAX_CLOCKS)
    accuracy = evaluate_alignment(run, histories)
    if accuracy is None:
        return None
    legend = [LegendEntry("injected", BLUE, "thick"), LegendEntry("measured by sync exchanges", TEXT_COLOR)]
    if any(latency for history in histories.values() for _, latency in history.latencies):
        legend.append(LegendEntry("injected, with latency", PURPLE, "dashed"))
    note = f"Timestamp minus true time. The largest residual skew is {format_number(accuracy.error, 's')}"
    common_offset_s = 0.0
    if accuracy.batch_result:
        legend.append(LegendEntry("estimated by the learner", GREEN, "points"))
        note += " in the learning data."
        common_offset_s = median(accuracy.estimated[name] - accuracy.injected[name] for name in histories)
    else:
        note += ", excluding latencies."
    if len(histories) > MAX_CLOCK_PLOTS:
        note += f" The first {MAX_CLOCK_PLOTS} clocks are plotted, and {len(histories)} are compared."
    if abs(common_offset_s) >= MIN_COMMON_OFFSET_S:
        note += f" The estimates omit a common offset of {format_number(common_offset_s, 's')}, which has no effect."
    frame = replace(frame, width=THIRD_WIDTH, height=134, y_axis=PlotAxis(min_range=MIN_CLOCK_RANGE_MS))
    plots = [
        _build_clock_plot(frame, name, history, accuracy, common_offset_s)
        for name, history in islice(histories.items(), MAX_CLOCK_PLOTS)
    ]
    return Section(
        "Clocks",
        note,
        legend=legend,
        plot_rows=list(batched(plots, 3, strict=False)),
        table=_build_clock_table(accuracy, common_offset_s),
    )


def build_lateness_section(run: Run, frame: PlotFrame) -> Section | None:
    """Plot the wakeup latency of the control loop, and its missed ticks."""
    if run.header.virtual:
        return Section("Tick lateness", "In virtual time no tick is late.")
    if not run.statuses:
        return None
    rows = [
        (status.time_ns * 1e-9, *status.lateness, status.rig.missed_tick_count) for status in run.statuses
    ]
    times, median_s, percentile_99_s, missed_ticks = np.array(rows).T
    frame = replace(frame, width=HALF_WIDTH, height=160, y_axis=PlotAxis(min_range=MIN_LATENESS_RANGE))
    lateness_lines = [PlotLine(times, 1e6 * percentile_99_s, PURPLE), PlotLine(times, 1e6 * median_s)]
    plots = [
        LinePlot("Lateness (us)", lateness_lines, frame),
        LinePlot("Missed ticks", [PlotLine(times, missed_ticks, RED)], frame),
    ]
    legend = [LegendEntry("median", BLUE), LegendEntry("99th percentile", PURPLE)]
    return Section("Tick lateness", "Cumulative from the start of the run.", legend=legend, plot_rows=[plots])


def _build_clock_plot(
    frame: PlotFrame,
    name: str,
    history: ClockErrorHistory,
    accuracy: AlignmentAccuracy,
    common_offset_s: float,
) -> LinePlot:
    assert frame.x_axis.limits
    times = np.linspace(*frame.x_axis.limits, frame.width)
    injected_s, latency_s = history.compute_injected_error(times), history.compute_latency(times)
    lines = [PlotLine(times, injected_s, BLUE, "thick")]
    lines += [PlotLine(x, y, TEXT_COLOR) for x, y in history.sync_segments]
    if latency_s.any():
        lines.append(PlotLine(times, injected_s + latency_s, PURPLE, "dashed"))
    if accuracy.batch_result:
        estimate_s = accuracy.estimated[name] - common_offset_s
        lines.append(PlotLine(np.array([accuracy.time]), np.array([estimate_s]), GREEN, "points"))
    base_s = round(injected_s[0]) if abs(injected_s[0]) > MAX_PLOTTED_OFFSET_S else 0
    title = f"{name} (ms, beyond {base_s:,} s)" if base_s else f"{name} (ms)"
    return LinePlot(title, [replace(line, y=1e3 * (line.y - base_s)) for line in lines], frame)


def _build_clock_table(accuracy: AlignmentAccuracy, common_offset_s: float) -> ReportTable:
    corrections = accuracy.batch_result.result.clock_corrections if accuracy.batch_result else {}
    rows = []
    for name, injected_s in accuracy.injected.items():
        estimated_s = accuracy.estimated[name] - common_offset_s
        values_s = injected_s, estimated_s, estimated_s - injected_s
        cells = (f"{1e3 * value:+z.3f}" for value in values_s)
        rows.append(
            [name, *cells, "not identifiable" if corrections and not corrections[name].determined else ""]
        )
    return ReportTable(
        [f"at {accuracy.time:.4g} s", "injected (ms)", "estimated (ms)", "error (ms)", ""], rows
    )

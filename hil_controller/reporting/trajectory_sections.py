"""Report sections that plot a run's trajectory: states and inputs against time, and the paths of agents."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, pairwise

import numpy as np

from hil_controller.backends.registry import get_backend
from hil_controller.common.arrays import Floats
from hil_controller.evaluation.clock_error import get_sample_times
from hil_controller.reporting.page import LegendEntry, Section, format_label
from hil_controller.reporting.plots import (
    BAND_COLOR,
    BLUE,
    COLOR_CYCLE,
    FULL_WIDTH,
    GRAY,
    GREEN,
    HALF_WIDTH,
    ORANGE,
    PURPLE,
    RED,
    THIRD_WIDTH,
    EventMarker,
    LinePlot,
    PlotAxis,
    PlotFrame,
    PlotLine,
    decimate_min_max,
)
from hil_controller.storage.run_reader import Run
from hil_controller.storage.trajectory import Trajectory, concatenate_trajectories

type _LinesByTitle = dict[str, list[PlotLine]]

MAX_PLOTS_PER_ROLE = 8  # more states, controls or disturbances than this share one plot
MAX_SPLIT_ROWS = 16  # with more rows, the operating phase gets no second plot; this bounds the rendering time
MAX_LINES_PER_PLOT = 24
MAX_AGENT_PATHS = 50
BINS_PER_PHASE = 4 * FULL_WIDTH  # several per pixel, because bin edges do not coincide with pixel edges
MAX_OPERATING_RATIO = 3.0  # to the exploration's duration; beyond it, the exploration gets a plot of its own
EVENT_COLORS = {
    "swap": GREEN,
    **dict.fromkeys(["fault-injected", "fault-ended", "plant"], ORANGE),
    **dict.fromkeys(["fallback", "fault", "restart", "death", "interrupt"], RED),
}
VALUE_FAULT_KEYS = "latency", "loss", "stuck", "quantizer"  # these make a measurement differ from the state
TRAJECTORY_LEGEND = (
    LegendEntry("setpoint", GRAY, "dashed"),
    LegendEntry("allowed peak error", RED, "dashed"),
    LegendEntry("measured", ORANGE, "thick"),
    LegendEntry("policy swap", GREEN, "event"),
    LegendEntry("injected fault", ORANGE, "event"),
    LegendEntry("fault or fallback", RED, "event"),
    LegendEntry("exploring", BAND_COLOR, "band"),
)
PATHS_LEGEND = (
    LegendEntry("start", BLUE, "points"),
    LegendEntry("exploring", BLUE, "translucent"),
    LegendEntry("operating", BLUE),
    LegendEntry("end", GREEN, "points"),
    LegendEntry("under attack", RED),
)


def decimate_trajectory(run: Run) -> tuple[Trajectory, Floats]:
    """Reduce the trajectory to BINS_PER_PHASE min-max bins before the operating phase, and as many in it.

    Also returns the tracking errors, since their extrema do not follow from those of the states.
    """
    start_s = run.get_phase_start("operate") or 0.0
    chunks, errors = [], [np.empty((0, len(run.header.states)))]
    for chunk in run.pieces():
        for segment, phase_duration_s in zip(chunk.split_at(start_s), (start_s, run.duration - start_s)):
            times, *signals = segment.arrays
            if len(times):
                fraction = (times[-1] - times[0]) / phase_duration_s if phase_duration_s > 0 else 1.0
                bin_count = 1 + int(fraction * BINS_PER_PHASE)
                pairs = [decimate_min_max(times, values, bin_count) for values in signals]
                chunks.append(Trajectory(pairs[0][0].copy(), *(values.copy() for _, values in pairs)))
                errors.append(decimate_min_max(times, segment.errors, bin_count)[1])
    return concatenate_trajectories(chunks, run.header), np.concatenate(errors)


def build_time_frame(run: Run, trajectory: Trajectory) -> PlotFrame:
    """Return the frame of every plot against time: the run's duration, its events and its exploration phases."""
    start_s = float(min([0.0, *trajectory.times[:1]]))
    end_s = float(max([*trajectory.times[-1:], run.duration])) or 1.0
    events = [(event.time_ns * 1e-9, event) for event in run.events]
    phases = [(time_s, event.text) for time_s, event in events if event.kind == "phase"]
    return PlotFrame(
        x_axis=PlotAxis((start_s, end_s), "s"),
        markers=[
            EventMarker(time_s, EVENT_COLORS[event.kind], f"{time_s:.3f} s: {event.text}")
            for time_s, event in events
            if event.kind in EVENT_COLORS
        ],
        bands=[
            (start, end) for (start, name), (end, _) in pairwise([*phases, (end_s, "")]) if name == "explore"
        ],
    )


def build_trajectory_section(run: Run, trajectory: Trajectory, frame: PlotFrame) -> Section | None:
    """Plot each state, control and measured disturbance against time."""
    if not len(trajectory.times):
        return None
    controls = zip(run.header.controls, trajectory.controls.T)
    disturbances = (name for name in run.bench.get("disturbances", {}) if name in run.header.channels)
    lines_by_role = {
        "states": dict(_iter_state_lines(run, trajectory)),
        "controls": {name: [PlotLine(trajectory.times, values, PURPLE)] for name, values in controls},
        "disturbances": {name: [_build_channel_line(run, name)] for name in disturbances},
    }
    plots = [
        item for role, lines in lines_by_role.items() for item in _assign_titles(run, role, lines).items()
    ]
    styles: set[tuple[str, str]] = {(line.color, line.style) for _, lines in plots for line in lines}
    styles |= {(marker.color, "event") for marker in frame.markers} | {
        (BAND_COLOR, "band") for _ in frame.bands
    }
    note, frames = _split_frame(
        frame, run.get_phase_start("operate") if len(plots) <= MAX_SPLIT_ROWS else None
    )
    return Section(
        "States and inputs",
        note,
        legend=[entry for entry in TRAJECTORY_LEGEND if (entry.color, entry.style) in styles],
        plot_rows=[[LinePlot(t, lines, f) for t, f in zip((title, ""), frames)] for title, lines in plots],
    )


def build_tracking_section(
    run: Run, trajectory: Trajectory, errors: Floats, frame: PlotFrame
) -> Section | None:
    """Plot x - r during operate, for each state whose reference moves or whose error is bounded."""
    expect, start_s = run.bench["expect"], run.get_phase_start("operate")
    if start_s is None or run.capabilities.is_decentralized:
        return None
    rows = slice(*np.searchsorted(trajectory.times, [start_s, run.operate_end_s]))
    if len(times := trajectory.times[rows]) < 2:
        return None
    tracked_names = (run.summary or {}).get("tracking", run.header.states)
    lines_by_name = {}
    for name, references, values in zip(run.header.states, trajectory.references[rows].T, errors[rows].T):
        is_bounded = name in expect["peak_error"] or name in expect["rms_error"]
        if is_bounded or (np.ptp(references) > 0 and name in tracked_names):
            peak, checked_s = expect["peak_error"].get(name), np.array([start_s + expect["after"], times[-1]])
            bounds = () if peak is None else (peak, -peak)
            lines_by_name[name] = [
                *(PlotLine(checked_s, np.full(2, bound), RED, "dashed") for bound in bounds),
                PlotLine(times, values),
            ]
    frame = _crop_frame(frame, start_s, times[-1], FULL_WIDTH)
    plots = [
        [LinePlot(title, lines, frame)]
        for title, lines in _assign_titles(run, "errors", lines_by_name).items()
    ]
    return (
        Section("Tracking error", "State minus reference, during operate.", plot_rows=plots)
        if plots
        else None
    )


def build_agent_paths_section(
    run: Run, trajectory: Trajectory, errors: Floats, frame: PlotFrame
) -> Section | None:
    """Plot the path of each agent, and their RMS distance from their references."""
    times = trajectory.times
    if not run.capabilities.is_decentralized or not len(times):
        return None
    data = get_backend(run.bench["plant"]["kind"]).get_report_data(run)
    agent_count, attacked_agents = data["agent_count"], data["attacked_agents"]
    is_planar = data["dimensions"] > 1
    positions = trajectory.states.reshape(len(times), agent_count, -1)
    agents = sorted(range(agent_count), key=lambda agent: agent not in attacked_agents)[:MAX_AGENT_PATHS]
    start_s = run.get_phase_start("operate")
    split_index, lines = np.searchsorted(times, np.inf if start_s is None else start_s), []
    for agent in reversed(agents):
        x, y = positions[:, agent, :2].T if is_planar else (times, positions[:, agent, 0])
        color = RED if agent in attacked_agents else BLUE
        lines += [
            PlotLine(x[: split_index + 1], y[: split_index + 1], color, "translucent"),
            PlotLine(x[split_index:], y[split_index:], color),
            PlotLine(x[:1], y[:1], color, "points"),
            PlotLine(x[-1:], y[-1:], GREEN, "points"),
        ]
    stride = 1 + len(times) // FULL_WIDTH
    with np.errstate(all="ignore"):
        distances = np.sqrt(np.sum(errors[::stride] ** 2, axis=1) / agent_count)
    frame = replace(frame, width=HALF_WIDTH, height=360)
    paths_plot = LinePlot(
        f"{_format_shown_count(len(agents), agent_count)} agents" + (", y against x" if is_planar else ""),
        lines,
        PlotFrame(width=frame.width, height=frame.height, is_planar=True) if is_planar else frame,
    )
    distance_plot = LinePlot(
        "RMS distance from the " + ("formation" if run.bench["plant"].get("formation") else "centroid"),
        [PlotLine(times[::stride], distances)],
        replace(frame, y_axis=PlotAxis(is_logarithmic=True)),
    )
    return Section("Paths", legend=PATHS_LEGEND, plot_rows=[[paths_plot, distance_plot]])


def _split_frame(frame: PlotFrame, operating_start_s: float | None) -> tuple[str, list[PlotFrame]]:
    """Return a note and the frames of one row. After an exploration, the operating phase has its own frame."""
    if not frame.bands or operating_start_s is None:
        return "", [frame]
    assert frame.x_axis.limits
    start_s, end_s = frame.x_axis.limits
    swap_times = (marker.x for marker in frame.markers if marker.color == EVENT_COLORS["swap"])
    split_s = next((time_s for time_s in swap_times if time_s >= operating_start_s), operating_start_s)
    wide, narrow = FULL_WIDTH - THIRD_WIDTH, THIRD_WIDTH
    if end_s - split_s > MAX_OPERATING_RATIO * split_s:
        frames = [_crop_frame(frame, start_s, split_s, narrow), _crop_frame(frame, split_s, end_s, wide)]
        return "Left: the exploration phase. Right: the operating phase.", frames
    frames = [_crop_frame(frame, start_s, end_s, wide), _crop_frame(frame, split_s, end_s, narrow)]
    return "Left: the whole run. Right: the operating phase, on its own scale.", frames


def _crop_frame(frame: PlotFrame, start_s: float, end_s: float, width: int) -> PlotFrame:
    return replace(
        frame,
        x_axis=replace(frame.x_axis, limits=(start_s, end_s)),
        width=width,
        markers=[marker for marker in frame.markers if start_s <= marker.x <= end_s],
        bands=[band for band in frame.bands if band[1] > start_s],
    )


def _assign_titles(run: Run, role: str, lines_by_name: dict[str, list[PlotLine]]) -> _LinesByTitle:
    """Title each channel with its unit, or combine the last lines of many channels into one plot."""
    if len(lines_by_name) > MAX_PLOTS_PER_ROLE:
        shown = list(lines_by_name.values())[:MAX_LINES_PER_PLOT]
        title = f"{_format_shown_count(len(shown), len(lines_by_name))} {role}"
        return {title: [replace(lines[-1], color=color) for lines, color in zip(shown, cycle(COLOR_CYCLE))]}
    return {format_label(name, run.units): lines for name, lines in lines_by_name.items()}


def _iter_state_lines(run: Run, trajectory: Trajectory) -> Iterator[tuple[str, list[PlotLine]]]:
    """Yield each state's name and lines. The last line is the state itself."""
    expect, start_s, times = run.bench["expect"], run.get_phase_start("operate"), trajectory.times
    faults = [event.data for event in run.events if event.kind == "fault-injected"]
    faulty_channels = {fault["channel"] for fault in faults if any(map(fault.get, VALUE_FAULT_KEYS))}
    first_checked_s = np.inf if start_s is None else start_s + expect["after"]
    checked = slice(*np.searchsorted(times, [first_checked_s, run.operate_end_s]))
    for name, values, references in zip(run.header.states, trajectory.states.T, trajectory.references.T):
        lines = [PlotLine(times, references, GRAY, "dashed")]
        if (peak := expect["peak_error"].get(name)) is not None:
            lines += [
                PlotLine(times[checked], references[checked] + bound, RED, "dashed")
                for bound in (peak, -peak)
            ]
        if name in faulty_channels:
            lines.append(replace(_build_channel_line(run, name), color=ORANGE, style="thick"))
        yield name, [*lines, PlotLine(times, values)]


def _build_channel_line(run: Run, channel: str) -> PlotLine:
    """Return the published samples of `channel` against true time, with gaps where samples were lost."""
    samples = run.decimated.store.buffers[channel].get_samples()
    follows_gap = np.diff(samples.seq, prepend=samples.seq[:1]) > samples.decimation
    times = get_sample_times(run, samples.seq.astype(float))
    return PlotLine(times, np.where(follows_gap, np.nan, samples.values), GRAY)


def _format_shown_count(shown_count: int, total_count: int) -> str:
    return f"{shown_count} of {total_count}" if shown_count < total_count else str(total_count)

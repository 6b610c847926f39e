"""Report sections with the evidence for a verdict: the model and its fit, Bode plots, margins and step responses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.common.formatting import format_number
from hil_controller.evaluation.step_response import MeasuredStep, compute_step_metrics
from hil_controller.learning.result import (
    AnalysisPlots,
    BodeCurve,
    Curve,
    LearningResult,
    ModelSummary,
    StepResponse,
)
from hil_controller.reporting.model_description import describe_model, format_unit_ratio
from hil_controller.reporting.page import LegendEntry, ReportTable, Section, format_label
from hil_controller.reporting.plots import (
    BAND_COLOR,
    BLUE,
    COLOR_CYCLE,
    GRAY,
    GREEN,
    HALF_WIDTH,
    ORANGE,
    RED,
    THIRD_WIDTH,
    EventMarker,
    LinePlot,
    PlotArea,
    PlotAxis,
    PlotFrame,
    PlotLine,
)

type Units = Mapping[str, str]  # by channel; "" if unknown
type StepFinder = Callable[
    [str, float], MeasuredStep | None
]  # takes a state and a maximum duration in seconds

MAX_CHANNEL_ROWS = 3  # of plots in a section; bounds the rendering time
MAX_STEP_ROWS = 2  # of each kind of step
BODE_HEIGHT, STEP_HEIGHT = 200, 160
LOOP_GAIN_LIMITS_DB = -40.0, 60.0  # the margins depend only on this range
MIN_LOOP_PHASE = -360.0  # degrees; a delay makes the phase fall without bound
MAX_PHASE_SPAN = 540.0  # degrees shown of a plant, for the same reason
# To the policy's peak; an unstable start controller must not flatten the plot.
MAX_START_RESPONSE_RATIO = 10.0
TRANSIENT_FRACTION = 0.02  # of a signal's range: about two pixels of a step plot's height
MIN_FINAL_ERROR_FRACTION = 1e-4  # of the peak error; less is shown as 0


def build_analysis_sections(
    result: LearningResult, units: Units, find_measured_step: StepFinder | None = None
) -> list[Section | None]:
    """Return the sections for which `result` has data."""
    model, plots = result.model, result.plots or AnalysisPlots()
    return [
        Section("Model", table=ReportTable([], describe_model(model, units))) if model else None,
        _build_fit_section(model, plots, units) if model else None,
        _build_plant_section(model, plots, units) if model else None,
        _build_loop_section(result, plots),
        _build_setpoint_section(plots, units, find_measured_step),
        _build_load_section(plots, units),
    ]


def _convert_to_array(curve: Curve) -> Floats:
    return np.array(curve, dtype=float)  # None becomes NaN


def _convert_to_decibels(gain: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return 20 * np.log10(gain)


def _build_fit_section(model: ModelSummary, plots: AnalysisPlots, units: Units) -> Section | None:
    if (validation := plots.validation) is None:
        return None
    times = _convert_to_array(validation.times)
    frame = PlotFrame(PlotAxis((float(times[0]), float(times[-1])), "s"), height=160)
    rows = []
    for name in list(validation.measured)[:MAX_CHANNEL_ROWS]:
        measured = PlotLine(times, _convert_to_array(validation.measured[name]), GRAY, "thick")
        simulated = PlotLine(times, _convert_to_array(validation.simulated[name]))
        title = f"{format_label(name, units)}: fit {model.fit[name]:.1%}"
        rows.append([LinePlot(title, [measured, simulated], frame)])
    colors = dict(zip(validation.inputs, cycle(COLOR_CYCLE[3:] + COLOR_CYCLE[1:3])))
    lines = [
        PlotLine(times, _convert_to_array(validation.inputs[name]), color) for name, color in colors.items()
    ]
    title = ", ".join(format_label(name, units) for name in colors)
    rows.append([LinePlot(title, lines, replace(frame, height=124))])
    note = "Each simulated sample comes from parameters that were fitted without it."
    if validation.horizon is not None:
        note += f" It is predicted up to {format_number(validation.horizon, 's')} ahead."
    legend = [LegendEntry("measured", GRAY, "thick"), LegendEntry("simulated", BLUE)]
    legend += [LegendEntry(name, color) for name, color in colors.items()]
    return Section("Measured and simulated output", note, legend=legend, plot_rows=rows)


def _build_frequency_frame(frequencies: Floats, width: int) -> PlotFrame:
    x_axis = PlotAxis((float(frequencies[0]), float(frequencies[-1])), "Hz", is_logarithmic=True)
    return PlotFrame(x_axis, width=width, height=BODE_HEIGHT)


def _build_plant_section(model: ModelSummary, plots: AnalysisPlots, units: Units) -> Section | None:
    """Draw one row for each sensor, with one line for each control."""
    if not plots.plant:
        return None
    frequencies = _convert_to_array(plots.frequencies)
    colors = dict(zip(dict.fromkeys(curve.input for curve in plots.plant), cycle(COLOR_CYCLE)))
    frame = _build_frequency_frame(frequencies, HALF_WIDTH)
    if model.excited_band:
        lows, highs = zip(*model.excited_band.values())
        frame = replace(frame, bands=[(max(lows), min(highs))] if max(lows) < min(highs) else [])
    outputs = list(dict.fromkeys(curve.output for curve in plots.plant))
    rows = []
    for output in outputs[:MAX_CHANNEL_ROWS]:
        curves = [curve for curve in plots.plant if curve.output == output]
        gains = [
            PlotLine(frequencies, _convert_to_decibels(_convert_to_array(c.gain)), colors[c.input])
            for c in curves
        ]
        areas = [_build_uncertainty_area(frequencies, c, colors[c.input]) for c in curves if c.uncertainty]
        phases = [PlotLine(frequencies, _limit_phase(c), colors[c.input]) for c in curves]
        ratios = {format_unit_ratio(units.get(output, ""), units.get(curve.input, "")) for curve in curves}
        unit = f"dB of {ratio}" if len(ratios) == 1 and (ratio := ratios.pop()) else "dB"
        rows.append(
            [
                LinePlot(f"{output}: gain ({unit})", gains, frame, areas),
                LinePlot(
                    f"{output}: phase (degrees)", phases, replace(frame, y_axis=PlotAxis(is_angle=True))
                ),
            ]
        )
    legend = [LegendEntry(f"from {name}", color) for name, color in colors.items()]
    legend += (
        [LegendEntry("uncertainty", BLUE, "area")] if any(curve.uncertainty for curve in plots.plant) else []
    )
    legend += [LegendEntry("excited band", BAND_COLOR, "band")] if frame.bands else []
    note = "The identified model, sampled at the loop's rate."
    if len(model.fit) > len(rows):
        note += f" The first {len(rows)} of {len(model.fit)} sensors are shown."
    return Section("Plant frequency response", note, legend=legend, plot_rows=rows)


def _limit_phase(curve: BodeCurve) -> Floats:
    phase = _convert_to_array(curve.phase)
    return np.where(phase >= np.fmax.reduce(phase) - MAX_PHASE_SPAN, phase, np.nan)


def _build_uncertainty_area(frequencies: Floats, curve: BodeCurve, color: str) -> PlotArea:
    gain = _convert_to_array(curve.gain)
    bound = np.nan_to_num(_convert_to_array(curve.uncertainty), nan=np.inf, posinf=np.inf)
    low, high = np.maximum(gain - bound, 0.0), gain + bound
    return PlotArea(frequencies, _convert_to_decibels(low), _convert_to_decibels(high), color)


def _build_loop_section(result: LearningResult, plots: AnalysisPlots) -> Section | None:
    if not plots.loop:
        return None
    frequencies, margins = _convert_to_array(plots.frequencies), result.margins
    frame = _build_frequency_frame(frequencies, THIRD_WIDTH)
    colors = dict(zip((curve.input for curve in plots.loop), cycle(COLOR_CYCLE)))
    legend = [LegendEntry(f"broken at {name}", color) for name, color in colors.items()]
    if margins and margins.bandwidth:
        frame = replace(frame, markers=[EventMarker(margins.bandwidth, GREEN, f"{margins.bandwidth:.3g} Hz")])
        legend.append(LegendEntry("gain crossover", GREEN, "event"))

    def build_level_line(level: float, color: str = GRAY) -> PlotLine:
        return PlotLine(frequencies[[0, -1]], np.full(2, level), color, "dashed")

    gains, phases = [build_level_line(0.0)], [build_level_line(-180.0)]
    for curve in plots.loop:
        gain, phase = _convert_to_decibels(_convert_to_array(curve.gain)), _convert_to_array(curve.phase)
        is_shown = (gain >= LOOP_GAIN_LIMITS_DB[0]) & (gain <= LOOP_GAIN_LIMITS_DB[1])
        crossover_index = np.flatnonzero(gain >= 0).max(initial=0)
        phase -= 360 * np.ceil(phase[crossover_index] / 360 - 0.25)  # the crossover's is in (-270, 90]
        gains.append(PlotLine(frequencies, np.where(is_shown, gain, np.nan), colors[curve.input]))
        phases.append(
            PlotLine(frequencies, np.where(phase >= MIN_LOOP_PHASE, phase, np.nan), colors[curve.input])
        )
    sensitivities = [build_level_line(1.0), PlotLine(frequencies, _convert_to_array(plots.sensitivity))]
    note = "L is the loop broken at the plant's input, and S = 1 / (1 + L)."
    if margins:
        sensitivities.append(build_level_line(margins.peak_sensitivity, RED))
        legend.append(LegendEntry("peak sensitivity", RED, "dashed"))
    row = [
        LinePlot("Gain of L (dB)", gains, frame),
        LinePlot("Phase of L (degrees)", phases, replace(frame, y_axis=PlotAxis(is_angle=True))),
        LinePlot("Sensitivity |S|", sensitivities, frame),
    ]
    metrics = format_margins(result)
    return Section(
        "Loop frequency response",
        note if margins else f"{note} The loop is unstable on the model.",
        legend=legend,
        plot_rows=[row],
        table=ReportTable(list(metrics), [list(metrics.values())]) if metrics else None,
    )


def format_margins(result: LearningResult) -> dict[str, str]:
    """Return the loop's margins as text, by label. It is empty if there is no stable loop."""
    if (margins := result.margins) is None:
        return {}
    gain_margin, phase_margin = margins.gain_margin, margins.phase_margin
    metrics = {
        "peak sensitivity": f"{margins.peak_sensitivity:.2f}",
        "gain margin": f"{gain_margin:.3g} ({20 * np.log10(gain_margin):.1f} dB)"
        if gain_margin
        else "unlimited",
        "phase margin": "unlimited" if phase_margin is None else f"{phase_margin:.0f}°",
        "delay margin": format_number(result.policy.verdict.delay_margin if result.policy else None, "s"),
        "bandwidth": f"{margins.bandwidth:.3g} Hz" if margins.bandwidth else "none",
    }
    return {label: text for label, text in metrics.items() if text != "none"}


def _build_step_frame(step: StepResponse) -> PlotFrame:
    """End the time axis at twice the duration of the transient."""
    times, signals = _convert_to_array(step.times), np.array(list(step.outputs.values()), dtype=float)
    is_transient = np.abs(signals - signals[:, -1:]) > TRANSIENT_FRACTION * np.ptp(
        signals, axis=1, keepdims=True
    )
    end_s = min(2 * times[is_transient.any(axis=0)].max(initial=0.0), times[-1]) or times[-1]
    return PlotFrame(PlotAxis((0.0, float(end_s)), "s"), width=HALF_WIDTH, height=STEP_HEIGHT)


def _format_amplitude(amplitude: float, unit: str) -> str:
    return f"{amplitude:+.3g} {unit}".strip()


def _build_setpoint_section(
    plots: AnalysisPlots, units: Units, find_measured_step: StepFinder | None
) -> Section | None:
    steps = [step for step in plots.steps if step.kind == "setpoint" and step.amplitude][:MAX_STEP_ROWS]
    if not steps:
        return None
    legend, rows, table_rows = (
        [LegendEntry("setpoint", GRAY, "dashed"), LegendEntry("predicted", BLUE)],
        [],
        [],
    )
    for step in steps:
        name, times, frame = step.channel, _convert_to_array(step.times), _build_step_frame(step)
        values, unit = _convert_to_array(step.outputs.get(name, (None,) * len(times))), units.get(name, "")
        lines = [
            PlotLine(times, np.full(len(times), step.amplitude), GRAY, "dashed"),
            PlotLine(times, values),
        ]
        table_rows.append([f"{name}, predicted", *_format_step_metrics(times, values, step.amplitude, unit)])
        if find_measured_step and (measured := find_measured_step(name, times[-1])):
            lines.insert(
                1,
                PlotLine(
                    measured.times, measured.values * step.amplitude / measured.amplitude, ORANGE, "thick"
                ),
            )
            metrics = _format_step_metrics(measured.times, measured.values, measured.amplitude, unit)
            table_rows.append([f"{name}, measured at {measured.start_s:.4g} s", *metrics])
            legend.append(LegendEntry("measured, scaled to the predicted step", ORANGE, "thick"))
        colors = dict(zip(step.controls, cycle(COLOR_CYCLE[3:])))
        controls = [
            PlotLine(times, _convert_to_array(step.controls[c]), color) for c, color in colors.items()
        ]
        legend += [LegendEntry(control, color) for control, color in colors.items()]
        control_title = ", ".join(format_label(control, units) for control in colors)
        rows.append(
            [LinePlot(format_label(name, units), lines, frame), LinePlot(control_title, controls, frame)]
        )
    return Section(
        "Setpoint step",
        "Changes from the equilibrium. The prediction runs the controller, with its limits, on the linear model.",
        legend=list(dict.fromkeys(legend)),
        plot_rows=rows,
        table=ReportTable(
            ["", "step", "rise time (10% to 90%)", "overshoot", "settling time (5%)"], table_rows
        ),
    )


def _format_step_metrics(times: Floats, values: Floats, amplitude: float, unit: str) -> list[str]:
    metrics = compute_step_metrics(times, values, amplitude)
    rise_time, settling_time = (
        f"over {format_number(float(times[-1]), 's')}"
        if seconds is None
        else format_number(float(f"{seconds:.3g}"), "s")
        for seconds in (metrics.rise_time, metrics.settling_time)
    )
    return [_format_amplitude(amplitude, unit), rise_time, f"{metrics.overshoot:.1%}", settling_time]


def _build_load_section(plots: AnalysisPlots, units: Units) -> Section | None:
    """For a load at each control, draw that control and the sensor with the same index."""
    steps = {(step.channel, step.controller): step for step in plots.steps if step.kind == "load"}
    controls = [channel for channel, controller in steps if controller == "learned"][:MAX_STEP_ROWS]
    regulated_names = [step.channel for step in plots.steps if step.kind == "setpoint"]
    rows, table_rows = [], []
    for index, control in enumerate(controls):
        responses = [steps[control, name] for name in ("learned", "start") if (control, name) in steps]
        sensors = [name for name in regulated_names if name in responses[0].outputs] or list(
            responses[0].outputs
        )
        sensor, frame = sensors[min(index, len(sensors) - 1)], _build_step_frame(responses[0])
        amplitude = _format_amplitude(responses[0].amplitude, units.get(control, ""))
        outputs = _build_comparison_lines(responses, [step.outputs[sensor] for step in responses])
        commands = _build_comparison_lines(responses, [step.controls[control] for step in responses])
        rows.append(
            [
                LinePlot(f"{format_label(sensor, units)}, load of {amplitude} at {control}", outputs, frame),
                LinePlot(format_label(control, units), commands, frame),
            ]
        )
        for step in responses:
            errors, unit = np.abs(_convert_to_array(step.outputs[sensor])), units.get(sensor, "")
            integral = float(np.trapezoid(errors, _convert_to_array(step.times)))
            final_error = 0.0 if errors[-1] < MIN_FINAL_ERROR_FRACTION * errors.max() else float(errors[-1])
            values = (
                (float(errors.max()), unit),
                (final_error, unit),
                (integral, f"{unit} s" if unit else ""),
            )
            cells = (
                f"{value:.3g} {unit}".strip() if np.isfinite(value) else "diverges" for value, unit in values
            )
            table_rows.append([f"{sensor}, {step.controller} controller", *cells])
    legend = [LegendEntry("learned controller", BLUE)]
    legend += [LegendEntry("start controller", ORANGE, "dashed")] if len(table_rows) > len(rows) else []
    table = ReportTable(["", "peak error", "final error", "integral of absolute error"], table_rows)
    note = "Predicted on the linear model, for a constant load that adds to a control from time 0."
    return Section("Load step", note, legend=legend, plot_rows=rows, table=table) if rows else None


def _build_comparison_lines(steps: Sequence[StepResponse], curves: Sequence[Curve]) -> list[PlotLine]:
    """Return the learned controller's line, and then the start controller's if there is one."""
    times, (learned, *others) = _convert_to_array(steps[0].times), map(_convert_to_array, curves)
    limit = MAX_START_RESPONSE_RATIO * np.fmax.reduce(np.abs(learned))
    lines = [
        PlotLine(times, np.where(np.abs(values) <= limit, values, np.nan), ORANGE, "dashed")
        for values in others
    ]
    return [PlotLine(times, learned), *lines]

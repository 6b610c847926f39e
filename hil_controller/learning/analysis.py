"""The evidence that accompanies a verdict: the model's summary, the loop's margins, and the data of the plots."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import ceil, degrees, inf, isfinite, pi, sqrt

import numpy as np
from msgspec import structs
from scipy.linalg import eigvals

from hil_controller.common.arrays import Floats
from hil_controller.control.output_feedback import get_state_space
from hil_controller.control.plant_model import Complexes, StateSpaceModel
from hil_controller.control.policy import Policy, PolicyMargins, PolicyModel
from hil_controller.control.problem import LearningProblem
from hil_controller.identification.state_space_result import StateSpaceIdentification
from hil_controller.learning.result import (
    AnalysisPlots,
    BodeCurve,
    ComplexNumbers,
    Curve,
    ModelSummary,
    ProcessModel,
    StepResponse,
    TransferSummary,
    ValidationPlot,
)
from hil_controller.synthesis.basis import fit_term_weights
from hil_controller.synthesis.closed_loop import LinearController
from hil_controller.synthesis.frequency_response import (
    LoopResponses,
    PlantResponses,
    SampledController,
    build_frequency_grid,
)
from hil_controller.synthesis.operating_points import OperatingPointSet
from hil_controller.synthesis.riccati import QuadraticCost
from hil_drivers.control_law import to_rows

MAX_PLOT_POINTS = 500  # of a time series; about the width of a figure in pixels
# Sensors and controls that get a Bode curve or a step response; bounds the result's size.
MAX_PLOT_CHANNELS = 4
POINTS_PER_DECADE = 40  # of the Bode plots; resonance frequencies are added
STABILITY_GRID_FACTOR = 1e-3  # the Nyquist test starts this far below the lowest plotted frequency
SIGNIFICANT_DIGITS = 5  # of plotted values; more would only enlarge the stored result
MAX_PROCESS_MODEL_ERROR = 0.10  # relative; less than the gain variation that any PID tuning rule tolerates
# The process model is fitted until the gain has fallen to this fraction of its peak.
PROCESS_BAND_GAIN_RATIO = 0.03
STEP_HORIZON_RADIANS = 12.0  # at the loop's bandwidth; a well-damped response has settled by then
MAX_SETPOINT_STEP_TICKS = 4000  # these run through the Python controller, at about 25 us each
# Of a channel's half range: the size of a load step, and of a setpoint step with no range.
STEP_FRACTION = 0.1


def summarize_state_space(problem: LearningProblem, identification: StateSpaceIdentification) -> ModelSummary:
    """Summarize the model that `identify_state_space` found."""
    model, layout = identification.model, problem.layout
    bands = identification.uncertainty.excited_bands
    pairs = product(range(layout.measurement_count), range(layout.control_count))
    return ModelSummary(
        order=model.order,
        fit=dict(zip(layout.measurement_names, identification.fit.tolist())),
        delay=_get_control_delays(problem, model),
        poles=_split_complex(model.poles),
        units={channel.name: channel.unit for channel in layout.channels if channel.unit},
        transfers=tuple(_summarize_transfer(identification, output, control) for output, control in pairs),
        noise=dict(zip(layout.measurement_names, identification.noise_rms.tolist())),
        friction={friction.control: abs(float(friction.level)) for friction in identification.friction},
        nonlinear_controls=tuple(identification.input_curves),
        excited_band={
            name: (float(low / (2 * pi)), float(high / (2 * pi)))
            for name, (low, high) in zip(layout.control_names, bands)
            if 0 <= low < high < inf
        },
    )


def summarize_operating_point(point_set: OperatingPointSet) -> ModelSummary:
    """Summarize the weak-form model at the design point. A sensor's fit is that of its worst equation."""
    problem, identification = point_set.problem, point_set.identification
    layout, model = problem.layout, convert_operating_point(point_set)
    nrmse = identification.validation_nrmse
    return ModelSummary(
        order=model.order,
        fit={
            layout.state_names[i]: float(1 - max(nrmse[i], nrmse[layout.rate_indices.get(i, i)]))
            for i in layout.measured_indices
        },
        delay=_get_control_delays(problem, model),
        poles=_split_complex(model.poles),
        units={channel.name: channel.unit for channel in layout.channels if channel.unit},
        noise=dict(zip(layout.measurement_names, identification.noise_rms[layout.measured_indices].tolist())),
        nonlinear_controls=tuple(
            layout.control_names[j] for j in identification.input_nonlinearities.by_control
        ),
    )


def convert_operating_point(point_set: OperatingPointSet) -> StateSpaceModel:
    """Return the linearization at the design point, from the controls to the sensors."""
    (A, B, _), (x, u) = point_set.design_model, point_set.design_equilibrium
    C, delays = point_set.problem.layout.measurement_matrix, point_set.delays
    return StateSpaceModel(A, B, C, delays.controls, delays.sensors, u, C @ x, np.zeros(len(A)))


def select_controls(model: StateSpaceModel, control_count: int) -> StateSpaceModel:
    """Remove the measured disturbances from the model's inputs."""
    controls = slice(control_count)
    return replace(
        model,
        B=model.B[:, controls],
        input_delays=model.input_delays[controls],
        input_offset=model.input_offset[controls],
    )


def convert_to_policy_model(model: StateSpaceModel) -> PolicyModel:
    return PolicyModel(
        A=to_rows(model.A),
        B=to_rows(model.B),
        C=to_rows(model.C),
        input_delays=tuple(model.input_delays.tolist()),
        output_delays=tuple(model.output_delays.tolist()),
        input_offset=tuple(model.input_offset.tolist()),
        output_offset=tuple(model.output_offset.tolist()),
        drift=tuple(model.drift.tolist()),
    )


def build_model_plots(
    problem: LearningProblem,
    model: StateSpaceModel,
    duration_s: float,
    identification: StateSpaceIdentification | None,
) -> AnalysisPlots:
    """Return the plant's Bode curves and, for a state-space identification, their error bounds and the validation."""
    layout = problem.layout
    frequencies = _build_plot_grid(problem, model, duration_s) * problem.rate
    response = model.compute_frequency_response(frequencies, 1 / problem.rate)
    curves = []
    for (i, output), (j, control) in product(
        enumerate(layout.measurement_names[:MAX_PLOT_CHANNELS]),
        enumerate(layout.control_names[:MAX_PLOT_CHANNELS]),
    ):
        bound = np.zeros(0)
        if identification:
            uncertainty = identification.uncertainty
            bound = np.interp(
                frequencies, uncertainty.angular_frequencies, uncertainty.parametric_bound[:, i, j]
            )
        curves.append(_build_bode_curve(output, control, response[:, i, j], bound))
    return AnalysisPlots(
        validation=_build_validation_plot(identification) if identification else None,
        frequencies=_convert_to_curve(frequencies / (2 * pi)),
        plant=tuple(curves),
    )


def linearize_policy(policy: Policy) -> SampledController:
    """Return the policy's linear feedback from the measurements to the controls, in the rig's units."""
    if policy.output_feedback:
        return SampledController(*get_state_space(policy.output_feedback.observer))
    return SampledController(*LinearController.from_policy(policy).state_space)


def analyze_policy(
    policy: Policy, model: StateSpaceModel, control_scale: Floats, plots: AnalysisPlots
) -> tuple[PolicyMargins | None, AnalysisPlots]:
    """Return the margins of the loop on `model` (None if it is unstable), and `plots` with the loop's curves.

    In the norm of the sensitivity, the controls are divided by `control_scale`, their half ranges.
    """
    controller = linearize_policy(policy)
    plot_grid = np.minimum(2 * pi * np.array(plots.frequencies, float) / policy.rate, pi)
    grid = np.append(
        np.geomspace(STABILITY_GRID_FACTOR * plot_grid[0], plot_grid[0], 30, endpoint=False), plot_grid
    )
    scaled_model = replace(_convert_to_ticks(model, policy.rate), B=model.B * control_scale / policy.rate)
    scaled_controller = replace(
        controller, C=controller.C / control_scale[:, None], D=controller.D / control_scale[:, None]
    )
    loops, plotted = (
        LoopResponses(PlantResponses.from_models([scaled_model], grid), scaled_controller),
        slice(-len(plot_grid), None),
    )
    sensitivity = loops.sensitivity_gain[0]
    loop_curves = tuple(
        _build_bode_curve(name, name, 1 / loops.sensitivity[0, plotted, j, j] - 1, np.zeros(0))
        for j, name in enumerate(policy.layout.control_names[:MAX_PLOT_CHANNELS])
    )
    plots = structs.replace(plots, loop=loop_curves, sensitivity=_convert_to_curve(sensitivity[plotted]))
    if not loops.is_stable[0]:
        return None, plots
    gain_margin, phase_margin, crossover = loops.compute_margins()
    margins = PolicyMargins(
        peak_sensitivity=float(sensitivity.max()),
        gain_margin=gain_margin if gain_margin < inf else None,
        phase_margin=degrees(phase_margin) if phase_margin < inf else None,
        bandwidth=crossover * policy.rate / (2 * pi) or None,
    )
    # The slowest part of the response is set by the frequency at which feedback stops halving the load's effect.
    min_frequency = plot_grid[np.argmax(sensitivity[plotted] > 0.5)]
    tick_count = ceil(STEP_HORIZON_RADIANS / max(min_frequency, crossover / STEP_HORIZON_RADIANS))
    steps = (
        *_predict_setpoint_steps(policy, model, min(tick_count, MAX_SETPOINT_STEP_TICKS)),
        *_predict_load_steps(policy, controller, model, control_scale, tick_count),
    )
    return margins, structs.replace(plots, steps=steps)


def fit_process_model(frequencies: Floats, response: Complexes, integrator_count: int) -> ProcessModel | None:
    """Fit K exp(-L s) / (s^integrator_count (d2 s^2 + d1 s + 1)) to a response at `frequencies` (rad/s).

    1 / |G|^2 is a polynomial in w^2, which is fitted by relative least squares and factored; L is then fitted to the
    remaining phase. The result is the lowest order within MAX_PROCESS_MODEL_ERROR, or None.
    """
    s = 1j * frequencies
    response = response * s**integrator_count
    for order in (1, 2):
        regressors = np.vander(frequencies**2, order + 1, increasing=True) * np.abs(response[:, None]) ** 2
        coefficients = fit_term_weights(regressors, np.ones((len(s), 1)))[:, 0]
        if coefficients[0] <= 0 or coefficients[-1] <= 0:
            continue
        d2 = sqrt(coefficients[2] / coefficients[0]) if order == 2 else 0.0
        d1 = sqrt(max(coefficients[1] / coefficients[0] + 2 * d2, 0.0))
        denominator = (d2, d1, 1.0)[2 - order :]
        remainder = response * np.polyval(denominator, s)
        gain = float(np.sign(remainder[0].real) / sqrt(coefficients[0]))
        dead_time = max(
            float(-np.unwrap(np.angle(remainder / gain)) @ frequencies / (frequencies @ frequencies)), 0.0
        )
        error = float(np.abs(gain * np.exp(-dead_time * s) / remainder - 1).max())
        if error <= MAX_PROCESS_MODEL_ERROR:
            return ProcessModel(
                gain=gain,
                dead_time=dead_time,
                integrator_count=integrator_count,
                denominator=denominator,
                error=error,
            )
    return None


def _summarize_transfer(
    identification: StateSpaceIdentification, output: int, control: int
) -> TransferSummary:
    model, period_s = identification.model, identification.sample_period
    duration_s = identification.sample_count * period_s
    models = model, *identification.ensemble
    dead_times = [each.input_delays[control] + each.output_delays[output] for each in models]

    def compute_response(each: StateSpaceModel, frequencies: Floats) -> Complexes:
        characteristic = 1j * frequencies[:, None, None] * np.eye(each.order) - each.A
        return np.asarray(np.linalg.solve(characteristic, each.B[:, control]) @ each.C[output])

    # A pole slower than one radian per record cannot be told from an integrator.
    integrator_count = int((np.abs(model.poles) * duration_s < 1).sum())
    dc_gains = [compute_response(each, np.array([1e-6 / duration_s]))[0].real for each in models]
    pencil = np.block([[model.A, model.B[:, [control]]], [model.C[[output]], np.zeros((1, 1))]])
    zeros = eigvals(pencil, np.diag([1.0] * model.order + [0.0]))

    process_model, (_, max_frequency) = None, identification.uncertainty.excited_bands[control]
    min_frequency = 2 * pi / duration_s * (5 if integrator_count else 1)
    if integrator_count <= 1 and model.poles.real.max() * duration_s < 1 and min_frequency < max_frequency:
        frequencies = np.geomspace(min_frequency, min(max_frequency, pi / period_s), 100)
        response = compute_response(model, frequencies) * np.exp(-1j * frequencies * dead_times[0])
        gain = np.abs(response) * frequencies**integrator_count
        band = slice(np.flatnonzero(gain >= PROCESS_BAND_GAIN_RATIO * gain.max())[-1] + 1)
        if gain.min() > 0:
            process_model = fit_process_model(frequencies[band], response[band], integrator_count)
    return TransferSummary(
        output=identification.output_names[output],
        control=identification.input_names[control],
        dc_gain=None if integrator_count else float(dc_gains[0]),
        dc_gain_std=None if integrator_count else float(np.std(dc_gains)),
        zeros=_split_complex(zeros[np.abs(zeros) < pi / period_s]),  # faster ones are not identifiable
        dead_time=float(dead_times[0]),
        dead_time_std=float(np.std(dead_times)),
        process_model=process_model,
    )


def _predict_setpoint_steps(
    policy: Policy, model: StateSpaceModel, tick_count: int
) -> Iterator[StepResponse]:
    """Run the real controller, with its reference generator and saturation, on the linear model."""
    layout, n = policy.layout, len(policy.states)
    regulated = [i for i in layout.measured_indices if policy.states[i].is_regulated][:MAX_PLOT_CHANNELS]
    if not regulated or policy.own_terms:
        return
    plant = model.discretize(1 / policy.rate).absorb_delays()
    equilibrium = np.array(policy.equilibria[0] if policy.equilibria else (*policy.setpoint, *policy.bias))
    y_eq, u_eq = equilibrium[layout.measured_indices], equilibrium[n:]
    for i in regulated:
        state, target = policy.states[i], list(policy.setpoint)
        if state.setpoint_range:
            target[i] = max(state.setpoint_range, key=lambda end: abs(end - state.setpoint))
        else:
            target[i] += STEP_FRACTION * float(np.ptp(state.limit or np.array(policy.region)[:, i])) / 2
        controller, x = policy.controller(), np.zeros(len(plant.A))
        outputs, controls = np.zeros((tick_count, len(y_eq))), np.zeros((tick_count, len(u_eq)))
        controller.step(y_eq)
        controller.set_reference(target)
        for tick in range(tick_count):
            outputs[tick] = plant.C @ x
            controls[tick] = controller.step(y_eq + outputs[tick]) - u_eq
            x = plant.A @ x + plant.B @ controls[tick]
        stride, amplitude = ceil(tick_count / MAX_PLOT_POINTS), target[i] - state.setpoint
        yield _build_step_response(
            policy,
            ("setpoint", state.name, "learned"),
            amplitude,
            stride,
            outputs[::stride],
            controls[::stride],
        )


def _predict_load_steps(
    policy: Policy, learned: SampledController, model: StateSpaceModel, control_scale: Floats, tick_count: int
) -> Iterator[StepResponse]:
    """Compute the linear response to a step at each control, under the policy and under the start controller."""
    plant, layout = model.discretize(1 / policy.rate).absorb_delays(), policy.layout
    controllers, (n, m) = {"learned": learned}, plant.B.shape
    if np.any(policy.start_gain):
        cost = QuadraticCost(np.eye(layout.state_count), np.eye(m), inf, np.zeros(layout.state_count))
        time_constants = np.array(policy.build_fallback_law().filter_s)
        start = LinearController(layout, 1 / policy.rate, cost, np.array(policy.start_gain), time_constants)
        controllers["start"] = SampledController(*start.state_space)
    stride = ceil(tick_count / MAX_PLOT_POINTS)
    for name, controller in controllers.items():
        # The state is that of the plant, then the controller's, then the constant loads.
        size = n + len(controller.A)
        C_y, C_u = np.pad(plant.C, ((0, 0), (0, size - n))), np.hstack([controller.D @ plant.C, controller.C])
        transition = np.eye(size + m)
        transition[:n, :size] = np.pad(plant.A, ((0, 0), (0, size - n))) + plant.B @ C_u
        transition[:n, size:], transition[n:size, :size] = (
            plant.B,
            np.hstack([controller.B @ plant.C, controller.A]),
        )
        states = [np.eye(size + m)[:, size:] * STEP_FRACTION * control_scale]
        with np.errstate(
            over="ignore", invalid="ignore"
        ):  # the start controller can be unstable on the model
            stride_transition = np.linalg.matrix_power(transition, stride)
            for _ in range(tick_count // stride):
                states.append(stride_transition @ states[-1])
            outputs, controls = (C @ np.array(states)[:, :size] for C in (C_y, C_u))
        for j, control in enumerate(layout.control_names[:MAX_PLOT_CHANNELS]):
            amplitude = float(STEP_FRACTION * control_scale[j])
            yield _build_step_response(
                policy, ("load", control, name), amplitude, stride, outputs[..., j], controls[..., j]
            )


def _build_step_response(
    policy: Policy,
    labels: tuple[str, str, str],
    amplitude: float,
    stride: int,
    outputs: Floats,
    controls: Floats,
) -> StepResponse:
    kind, channel, controller = labels
    return StepResponse(
        kind=kind,
        channel=channel,
        controller=controller,
        amplitude=amplitude,
        times=_convert_to_curve(np.arange(len(outputs)) * stride / policy.rate),
        outputs=_label_columns(policy.layout.measurement_names, outputs),
        controls=_label_columns(policy.layout.control_names, controls),
    )


def _build_validation_plot(identification: StateSpaceIdentification) -> ValidationPlot:
    series = identification.validation
    rows = slice(None, None, ceil(len(series.times) / (2 * MAX_PLOT_POINTS)))
    return ValidationPlot(
        times=_convert_to_curve(series.times[rows] - series.times[0]),
        measured=_label_columns(identification.output_names, series.measured[rows]),
        simulated=_label_columns(identification.output_names, series.simulated[rows]),
        inputs=_label_columns(identification.input_names, series.inputs[rows]),
        horizon=float(series.horizon) if series.horizon < inf else None,
    )


def _build_plot_grid(problem: LearningProblem, model: StateSpaceModel, duration_s: float) -> Floats:
    """Return frequencies in radians per tick, from one radian per record to the Nyquist frequency."""
    min_frequency = min(1 / (duration_s * problem.rate), 0.01)
    return build_frequency_grid([_convert_to_ticks(model, problem.rate)], min_frequency, POINTS_PER_DECADE)


def _build_bode_curve(output: str, input_name: str, response: Complexes, uncertainty: Floats) -> BodeCurve:
    return BodeCurve(
        output=output,
        input=input_name,
        gain=_convert_to_curve(np.abs(response)),
        phase=_convert_to_curve(np.degrees(np.unwrap(np.angle(response)))),
        uncertainty=_convert_to_curve(uncertainty),
    )


def _convert_to_ticks(model: StateSpaceModel, rate: float) -> StateSpaceModel:
    return replace(
        model,
        A=model.A / rate,
        B=model.B / rate,
        input_delays=model.input_delays * rate,
        output_delays=model.output_delays * rate,
    )


def _get_control_delays(problem: LearningProblem, model: StateSpaceModel) -> dict[str, float]:
    return dict(zip(problem.layout.control_names, (model.input_delays + model.output_delays.min()).tolist()))


def _label_columns(names: tuple[str, ...], table: Floats) -> dict[str, Curve]:
    return {name: _convert_to_curve(column) for name, column in zip(names[:MAX_PLOT_CHANNELS], table.T)}


def _convert_to_curve(values: Floats) -> Curve:
    return tuple(
        float(f"{value:.{SIGNIFICANT_DIGITS}g}") if isfinite(value) else None for value in values.tolist()
    )


def _split_complex(values: Complexes) -> ComplexNumbers:
    """Sort by magnitude, and convert to pairs of real and imaginary parts."""
    return tuple((value.real, value.imag) for value in sorted(map(complex, values), key=abs))

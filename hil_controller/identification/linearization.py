"""The linear model of a fit at an operating point, and its conversion to the rig's units."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import matrix_balance, null_space, solve_continuous_lyapunov

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.problem import ClockCorrection, LearningProblem
from hil_controller.identification.nonlinear_terms import FRICTION, POWERS
from hil_controller.identification.prediction_error import Candidate, Fit, apply_matrix, multiply_real
from hil_controller.identification.sampled_data import CurveExpansion, Dataset
from hil_controller.identification.state_space_result import CoulombFriction, InputCurve

MIN_HANKEL_RATIO = 1e-6  # states that are less controllable than this are not scaled further
UNREGULATED_WEIGHT = 1e-3  # outputs without a setpoint, and the controls, only choose among equal equilibria
MAX_SLOPE_RATIO = 1.5  # of a piecewise linear curve's steepest slope to the one that represents it
MIN_CURVE_SLOPE = 0.1  # of the mean slope; keeps a fitted curve invertible


@dataclass(frozen=True)
class LinearizationPoint:
    """Standardized outputs and inputs at which a fit is linearized."""

    outputs: Floats
    inputs: Floats
    drift: Floats  # what remains of x' there, in the fit's basis; zero unless the plant has no equilibrium


def compute_curve_slope(curve: CurveExpansion, command: float) -> float:
    """Return the local slope of a smooth curve, and the mean slope, 1, of a piecewise linear one.

    Data near a dead zone have a mean slope far below the one beyond it, which the loop has at a large amplitude. The
    result is then raised until that slope is within a loop's gain margin.
    """
    slopes = np.gradient(curve.compute_effect(curve.commands), curve.commands)
    if not curve.is_smooth:
        return max(1.0, float(slopes.max()) / MAX_SLOPE_RATIO)
    return max(float(np.interp(command, curve.commands, slopes)), MIN_CURVE_SLOPE)


def linearize_candidate(candidate: Candidate, B: Floats, point: LinearizationPoint) -> tuple[Floats, Floats]:
    """Return A and B at the operating point, in standardized units and without friction."""
    A, linear_B = candidate.A.copy(), B[:, : len(point.inputs)].copy()
    for term, column in zip(candidate.terms, B[:, len(point.inputs) :].T):
        if power := POWERS.get(term.kind):
            A += (
                power * point.outputs[term.output] ** (power - 1) * np.outer(column, candidate.C[term.output])
            )
    for channel, curve in candidate.curves.items():
        index = channel - len(candidate.C)
        linear_B[:, index] *= compute_curve_slope(curve, point.inputs[index])
    return A, linear_B


def list_targets(problem: LearningProblem, dataset: Dataset) -> Floats:
    """Return standardized outputs for the middle, the low end and the high end of the setpoints; NaN if none.

    A middle outside the data is replaced by the mean of the data, and the ends are clipped to the data.
    """
    targets = np.full((3, dataset.output_count), np.nan)
    for index, state in enumerate(state for state in problem.states if not state.derived):
        if state.setpoint_range or state.setpoint or state.integral:
            ends = (
                np.array(state.setpoint_range or (state.setpoint,) * 2) - dataset.means[index]
            ) / dataset.scales[index]
            low = min(record.channels[index].values.min() for record in dataset.records)
            high = max(record.channels[index].values.max() for record in dataset.records)
            targets[:, index] = ends.mean() if low <= ends.mean() <= high else 0.0, *np.clip(ends, low, high)
    return targets


def find_operating_point(fit: Fit, targets: Floats) -> LinearizationPoint:
    """Return the equilibrium whose outputs are nearest to `targets`, with the disturbances at their means."""
    candidate, dynamics, segment = fit.candidate, fit.dynamics, fit.segments[0]
    dataset, order, control_count = segment.dataset, candidate.order, segment.dataset.control_count
    output_means = np.array(
        [segment.sample_output(each, candidate.shifts).mean() for each in range(len(targets))]
    )
    input_means = np.zeros(dataset.input_count)
    for index, channel in enumerate(range(len(targets), len(dataset.names))):
        values, curve = segment.record.channels[channel].values, candidate.curves.get(channel)
        input_means[index] = segment.sample_input(
            channel, candidate.shifts, curve and curve.compute_effect(values)
        )[0].mean()

    # With the state measured from its mean, the mean of the state equation gives the constant term.
    mean_change = -fit.transients[0] / np.sqrt(2 * len(segment.ticks))
    constant = np.linalg.solve(dynamics.mean_gain, mean_change)
    is_regulated = np.isfinite(targets)
    outputs = np.where(is_regulated, targets, output_means)
    A = candidate.A.copy()
    for term, column in zip(candidate.terms, fit.B[:, dataset.input_count :].T):
        constant -= column * term.samples[segment.key].mean()
        if power := POWERS.get(term.kind):
            output = outputs[term.output]
            slope = power * output ** (power - 1)
            A += slope * np.outer(column, candidate.C[term.output])
            constant += column * (output**power + slope * (output_means[term.output] - output))

    balanced, (scales, _) = matrix_balance(A, permute=False, separate=True)
    equations = np.hstack([balanced, fit.B[:, :control_count] / scales[:, None]])
    norms = np.maximum(np.linalg.norm(equations, axis=1), 1e-300)
    solution = np.linalg.lstsq(equations / norms[:, None], -constant / scales / norms)[0]
    directions = null_space(equations / norms[:, None])
    observed = np.vstack(
        [
            np.pad(candidate.C * scales, ((0, 0), (0, control_count))),
            np.eye(control_count, order + control_count, order),
        ]
    )
    weights = np.append(
        np.where(is_regulated, 1.0, UNREGULATED_WEIGHT), np.full(control_count, UNREGULATED_WEIGHT)
    )
    errors = np.append(outputs - output_means, np.zeros(control_count)) - observed @ solution
    solution += directions @ np.linalg.lstsq(weights[:, None] * observed @ directions, weights * errors)[0]

    inputs = input_means + np.pad(solution[order:], (0, dataset.input_count - control_count))
    for channel, curve in candidate.curves.items():
        effects, index = np.maximum.accumulate(curve.compute_effect(curve.commands)), channel - len(targets)
        inputs[index] += np.interp(inputs[index], effects, curve.commands - effects)
    outputs = output_means + observed[: len(targets)] @ solution
    return LinearizationPoint(outputs, inputs, scales * (equations @ solution) + constant)


@dataclass(frozen=True)
class ShiftConvention:
    """How the channels' shifts divide into clock offsets and delays."""

    dataset: Dataset
    clock_shifts: Floats  # ticks; the part of each channel's shift that is known to be a clock offset
    latencies: Floats  # ticks; declared for each channel, and lower bounds of the delays

    def compute_delays(self, shifts: Floats) -> Floats:
        """Return each channel's delay in ticks. The promptest sensor has none beyond its declared latency."""
        count = self.dataset.output_count
        remaining = shifts[: len(self.clock_shifts)] - self.clock_shifts
        measured = remaining[:count].max() - remaining[:count]
        output_delays = np.maximum(measured, self.latencies[:count])
        input_delays = remaining[count:] - remaining[:count].max() - (output_delays - measured).min()
        return np.concatenate([output_delays, np.maximum(input_delays, self.latencies[count:])])

    def compute_clock_corrections(
        self, fit: Fit, covariance: Floats
    ) -> dict[int, dict[str, ClockCorrection]]:
        """Return, by recording, what is subtracted from each channel's timestamps besides the delays."""
        dataset, candidate = self.dataset, fit.candidate
        signs = np.where(np.arange(len(dataset.names)) < dataset.output_count, -1.0, 1.0)
        delay_shifts = signs * self.compute_delays(candidate.shifts)
        start = int(candidate.free_B.sum())
        rows = slice(start + candidate.shift_slice.start, start + candidate.shift_slice.stop)
        corrections = {}
        for record, offset_map, drift_map in zip(dataset.records, dataset.offset_maps, dataset.drift_maps):
            offsets = delay_shifts - offset_map @ candidate.shifts
            offsets -= offsets[dataset.reference]
            drifts = -2e6 * drift_map @ candidate.shifts / (record.end - record.start)
            weights = offset_map[:, candidate.free_shifts]
            errors = np.sqrt(np.abs(np.diag(weights @ covariance[rows, rows] @ weights.T)))
            corrections[record.index] = {
                name: ClockCorrection(
                    offset=float(offset * dataset.period),
                    drift_ppm=float(drift),
                    determined=bool(error < 1),
                    uncertainty=float(error * dataset.period),
                )
                for name, offset, drift, error in zip(dataset.names, offsets, drifts, errors)
            }
        return corrections


def convert_to_model(fit: Fit, point: LinearizationPoint, convention: ShiftConvention) -> StateSpaceModel:
    """Return the fit's linearization in the rig's units: with C = I if all states are measured, else balanced."""
    dataset, candidate = convention.dataset, fit.candidate
    count, period = dataset.output_count, dataset.period
    A, B = linearize_candidate(candidate, fit.B, point)
    if set(candidate.indices) == {1}:
        transform = np.diag(dataset.scales[:count])
    else:
        transform = _compute_balancing_transform(A, B, candidate.C, 30 / fit.sample_count)
    inverse, delays = np.linalg.inv(transform), convention.compute_delays(candidate.shifts) * period
    return StateSpaceModel(
        A=transform @ A @ inverse / period,
        B=transform @ B / dataset.scales[count:] / period,
        C=dataset.scales[:count, None] * candidate.C @ inverse,
        input_delays=delays[count:],
        output_delays=delays[:count],
        input_offset=dataset.means[count:] + dataset.scales[count:] * point.inputs,
        output_offset=dataset.means[:count] + dataset.scales[:count] * point.outputs,
        drift=transform @ point.drift / period,
    )


def _compute_balancing_transform(A: Floats, B: Floats, C: Floats, min_decay: float) -> Floats:
    """Return T for which T x balances the system, shifted to the left until every pole decays at `min_decay`."""
    balanced, (scales, _) = matrix_balance(A, permute=False, separate=True)
    shifted = balanced - (min_decay + 2 * max(np.linalg.eigvals(balanced).real.max(), 0.0)) * np.eye(len(A))
    B, C = B / scales[:, None], C * scales
    observability = solve_continuous_lyapunov(shifted.T, -C.T @ C)
    norms = np.sqrt(np.maximum(np.diag(observability), 1e-300))
    values, vectors = np.linalg.eigh(observability / norms / norms[:, None])
    root = (vectors * np.sqrt(np.maximum(values, 1e-12))).T * norms
    squares, rotation = np.linalg.eigh(root @ solve_continuous_lyapunov(shifted, -B @ B.T) @ root.T)
    hankel_values = np.sqrt(np.maximum(squares, MIN_HANKEL_RATIO**2 * squares[-1]))
    return np.asarray(((rotation / np.sqrt(hankel_values)).T @ root / scales)[::-1])


def convert_curves(fit: Fit, point: LinearizationPoint) -> dict[str, InputCurve]:
    dataset, curves = fit.segments[0].dataset, {}
    for channel, curve in fit.candidate.curves.items():
        command = point.inputs[channel - dataset.output_count]
        changes = curve.compute_effect(curve.commands) - curve.compute_effect(np.array(command))
        effects = command + changes / compute_curve_slope(curve, command)
        mean, scale = dataset.means[channel], dataset.scales[channel]
        curves[dataset.names[channel]] = InputCurve(mean + scale * curve.commands, mean + scale * effects)
    return curves


def convert_friction(fit: Fit, point: LinearizationPoint) -> tuple[CoulombFriction, ...]:
    """Express each friction term through the control whose effect on the outputs resembles it most."""
    segment, dataset = fit.segments[0], fit.segments[0].dataset
    resolvent = apply_matrix(
        fit.noise.compute_whitener(segment), fit.dynamics.compute_output_resolvent(segment.z)
    )
    control_B = linearize_candidate(fit.candidate, fit.B, point)[1][:, : dataset.control_count]
    results = []
    for term, column in zip(fit.candidate.terms, fit.B[:, dataset.input_count :].T):
        if term.kind == FRICTION:
            gains = fit.dynamics.mean_gain @ np.column_stack([control_B, column])
            responses = multiply_real(gains.T, resolvent) * term.compute_spectrum(segment)
            gram = np.einsum("oaf,obf->ab", responses.conj(), responses).real
            control = int(np.argmax(gram[:-1, -1] ** 2 / np.diag(gram)[:-1]))
            channel = dataset.output_count + control
            level = -gram[control, -1] / gram[control, control] * dataset.scales[channel]
            results.append(CoulombFriction(dataset.names[term.output], dataset.names[channel], float(level)))
    return tuple(results)

"""Linear analysis of the sampled closed loop: zero-order hold, delays, state estimator and integrators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import hypot, inf, pi
from typing import Self

import numpy as np
from scipy.linalg import block_diag, expm

from hil_controller.common.arrays import Floats
from hil_controller.control.controller import build_controller_state_space
from hil_controller.control.estimator import RateEstimator
from hil_controller.control.plant_model import Complexes
from hil_controller.control.policy import Policy
from hil_controller.control.problem import ClockCorrection, LearningProblem
from hil_controller.control.signal_layout import SignalLayout
from hil_controller.signals.time_series import Recording
from hil_controller.synthesis.frequency_response import LoopResponses, PlantResponses, SampledController
from hil_controller.synthesis.riccati import LinearModel, QuadraticCost

type StateSpaceMatrices = tuple[Floats, Floats, Floats, Floats]

# A shorter delay adds under a tenth of the hold's phase lag, and is not modelled.
NEGLIGIBLE_DELAY_PERIODS = 0.05
POINTS_PER_DECADE = 25  # of the frequency grid; resonance frequencies are added, so that no peak is missed
# A, B and C of the (3, 4) Pade approximant of a unit delay. It is accurate up to 3 rad of phase lag.
_PADE_MATRICES = (
    np.vstack([[-16.0, -120.0, -480.0, -840.0], np.eye(3, 4)]),
    np.eye(4, 1),
    np.array([[-4.0, 60.0, -360.0, 840.0]]),
)


@dataclass(frozen=True)
class LoopDelays:
    """Delays in seconds. The delay common to all sensors is assigned to the controls, which gives the same loop."""

    sensors: Floats  # one for each measured state
    controls: Floats
    unexplained: float = 0.0  # additional time shift that is either clock offset or delay
    standard_error: float = 0.0  # of a measured delay

    def add_control_delay(self, delay_s: float) -> LoopDelays:
        return LoopDelays(self.sensors, self.controls + delay_s)

    @property
    def max_total(self) -> float:
        """The maximum delay from a sensor to an actuator."""
        return float(self.sensors.max() + self.controls.max())


def estimate_loop_delays(
    problem: LearningProblem,
    recordings: Sequence[Recording],
    clock_corrections: Sequence[Mapping[str, ClockCorrection]],
) -> LoopDelays:
    """Return the declared latencies, or the time shifts identified in synchronized recordings if those are larger.

    Without a synchronized recording, the shift beyond the declared latencies is reported as `unexplained`.
    """
    channel_groups = problem.layout.measurements, problem.controls
    sensor_latencies, control_latencies = (
        np.array([channel.latency for channel in group]) for group in channel_groups
    )
    sensors, controls = sensor_latencies - sensor_latencies.min(), control_latencies + sensor_latencies.min()
    unexplained = standard_error = 0.0
    for recording, corrections in zip(recordings, clock_corrections):
        groups = [
            [corrections.get(channel.name, ClockCorrection()) for channel in group]
            for group in channel_groups
        ]
        sensor_offsets, control_offsets = (
            np.array([correction.offset for correction in group]) for group in groups
        )
        if recording.is_synchronized:
            sensors = np.maximum(sensors, sensor_offsets - sensor_offsets.min())
            controls = np.maximum(controls, sensor_offsets.min() - control_offsets)
            # An unidentifiable sensor offset is only a change of state coordinates, in which the identified loop is
            # still correct, so the best-determined sensor counts.
            sensor_errors, control_errors = (
                [correction.uncertainty or 0.0 for correction in group] for group in groups
            )
            standard_error = max(standard_error, hypot(min(sensor_errors), max(control_errors)))
        else:
            shift = (sensor_offsets - sensor_latencies).max() - (control_offsets + control_latencies).min()
            unexplained = max(unexplained, float(shift))
    is_synchronized = any(recording.is_synchronized for recording in recordings)
    return LoopDelays(sensors, controls, 0.0 if is_synchronized else unexplained, standard_error)


@dataclass(frozen=True)
class LinearController:
    """The linear part of a policy: u = -K [x_hat; integrals], with its estimator and sample period."""

    layout: SignalLayout
    period_s: float
    cost: QuadraticCost
    K: Floats
    filter_time_constants: Floats  # seconds, one for each state; 0 for a measured state

    @classmethod
    def from_policy(cls, policy: Policy) -> Self:
        cost = QuadraticCost.from_game(policy.game)
        K = np.hstack([policy.gain, np.array(policy.integral_gain) @ cost.integrator_selector.T])
        return cls(policy.layout, 1 / policy.rate, cost, K, np.array(policy.filters))

    @cached_property
    def state_space(self) -> StateSpaceMatrices:
        """Discrete A, B, C and D from measurements to controls. The states are the estimator's, then the integrals."""
        estimator = RateEstimator(self.layout.derived_from, self.period_s, self.filter_time_constants)
        return build_controller_state_space(
            estimator.get_state_space(), self.K, self.cost.integrator_selector, self.period_s
        )


class SampledClosedLoop:
    """The discrete closed loop of a state-feedback policy. Its margins and noise are those of `LoopResponses`."""

    def __init__(self, model: LinearModel, controller: LinearController, delays: LoopDelays) -> None:
        self._controller, self._model = controller, model
        A, B, D, C = _discretize_plant(model, controller, delays)
        Ac, Bc, Cc, Dc = controller.state_space
        self._A = np.block([[A + B @ Dc @ C, B @ Cc], [Bc @ C, Ac]])
        self._plant_matrices = A, B, D, C
        self._poles = np.linalg.eigvals(self._A)
        self.is_stable = bool(np.abs(self._poles).max() < 1)

    def compute_attenuation(self) -> float:
        """Return the H-infinity norm from the disturbances to [R^(1/2) u; Q^(1/2) s]; inf if the loop is unstable."""
        if not self.is_stable:
            return inf
        (_, _, D, C), (_, _, Cc, Dc) = self._plant_matrices, self._controller.state_space
        cost, identity = self._controller.cost, np.eye(len(self._A))
        integrals = identity[len(identity) - len(cost.integrator_selector) :]
        outputs = np.vstack([np.hstack([Dc @ C, Cc]), identity[: len(self._model.A)], integrals])
        response = outputs @ _solve_resolvent(self._A, identity[:, : len(D)] @ D, self._frequencies)
        power = response.conj().swapaxes(1, 2) @ block_diag(cost.R, cost.state_weight) @ response
        return float(np.sqrt(np.linalg.eigvalsh(power).max()))

    def compute_peak_sensitivity(self) -> float:
        """Return the H-infinity norm of R^(1/2) S R^(-1/2), where S is the sensitivity at the plant's input.

        It is at most 1 for a continuous-time Riccati gain; sampling, delay and filters increase it.
        """
        return float(self._responses.sensitivity_gain.max()) if self.is_stable else inf

    def compute_control_noise(self, noise_rms: Floats) -> Floats:
        """Return each control's RMS under independent white noise of `noise_rms` on each measurement."""
        return self._build_responses(np.eye(len(self._controller.K))).compute_control_noise(noise_rms)

    def compute_delay_margin(self) -> float:
        """Return the minimum delay in seconds that destabilizes the loop when it is added to every control."""
        return self._responses.compute_delay_margin() * self._controller.period_s if self.is_stable else 0.0

    def compute_crossover(self) -> float:
        """Return the highest gain crossover frequency in rad/s, or 0 if there is none."""
        return self._responses.compute_margins()[2] / self._controller.period_s

    @cached_property
    def _frequencies(self) -> Floats:
        """A logarithmic grid in radians per tick, plus the open-loop and closed-loop resonance frequencies."""
        min_exponent = np.log10(np.abs(self._poles - 1).min() / 30)
        grid = np.logspace(min_exponent, np.log10(pi), int(POINTS_PER_DECADE * (1 - min_exponent)))
        resonances = np.append(
            np.angle(self._poles), np.linalg.eigvals(self._model.A).imag * self._controller.period_s
        )
        return np.union1d(grid, resonances[(resonances > grid[0]) & (resonances < pi)])

    @cached_property
    def _plant_response(self) -> Complexes:
        A, B, _, C = self._plant_matrices
        return C @ _solve_resolvent(A, B, self._frequencies)

    @cached_property
    def _responses(self) -> LoopResponses:
        return self._build_responses(np.linalg.cholesky(self._controller.cost.R).T)

    def _build_responses(self, transform: Floats) -> LoopResponses:
        """Analyze the loop in the controls `transform` u. The poles decide its stability, so their phase is omitted."""
        A, B, C, D = self._controller.state_space
        responses = (self._plant_response @ np.linalg.inv(transform))[None]
        plants = PlantResponses(self._frequencies, responses, np.zeros(responses.shape[:2]))
        return LoopResponses(plants, SampledController(A, B, transform @ C, transform @ D))


def _solve_resolvent(A: Floats, B: Floats, frequencies: Floats) -> Complexes:
    """Return (z I - A)^-1 B at each frequency, in radians per tick."""
    return np.linalg.solve(np.exp(1j * frequencies)[:, None, None] * np.eye(len(A)) - A, B[None])


def _discretize_plant(
    model: LinearModel, controller: LinearController, delays: LoopDelays
) -> StateSpaceMatrices:
    """Return A, B, D and C of the delayed plant under a zero-order hold. The model's states come first."""
    C = controller.layout.measurement_matrix
    Au, Bu, Cu, Du = _build_delay_model(delays.controls, controller.period_s)
    Ay, By, Cy, Dy = _build_delay_model(delays.sensors, controller.period_s)
    n, sensor_start = len(model.A), len(model.A) + len(Au)
    size, m = sensor_start + len(Ay), len(Du)
    control_delay, sensor_delay = slice(n, sensor_start), slice(sensor_start, size)
    system = np.zeros((size + m + model.D.shape[1],) * 2)
    system[:n, :n], system[control_delay, control_delay], system[sensor_delay, sensor_delay] = model.A, Au, Ay
    system[:n, control_delay], system[sensor_delay, :n] = model.B @ Cu, By @ C
    system[:n, size:], system[control_delay, size : size + m] = np.hstack([model.B @ Du, model.D]), Bu
    A, B, D = np.split(expm(controller.period_s * system)[:size], [size, size + m], axis=1)
    return A, B, D, np.hstack([Dy @ C, np.zeros((len(C), len(Au))), Cy])


def _build_delay_model(delays_s: Floats, period_s: float) -> StateSpaceMatrices:
    """Return continuous A, B, C and D of one Pade approximant for each channel with a non-negligible delay."""
    is_delayed = delays_s > NEGLIGIBLE_DELAY_PERIODS * period_s
    selector, inverse_delays = np.eye(len(delays_s))[is_delayed], np.diag(1 / delays_s[is_delayed])
    factors = inverse_delays, inverse_delays @ selector, selector.T
    A, B, C = (np.asarray(np.kron(factor, matrix)) for factor, matrix in zip(factors, _PADE_MATRICES))
    return A, B, C, np.diag(1.0 - is_delayed)

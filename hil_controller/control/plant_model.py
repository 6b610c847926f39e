"""A continuous-time linear plant with delays, and its exact zero-order-hold discretization."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
lazy from scipy.linalg import expm

from hil_controller.common.arrays import Floats

type Complexes = NDArray[np.complex128]

DELAY_TOLERANCE = 1e-9  # ticks; keeps rounding errors from turning a whole delay into a fractional one


@dataclass(frozen=True)
class DiscreteModel:
    """x[k+1] = A x[k] + B v[k] + drift and y[k] = w[k] delayed + output_offset, with w[k] = C x[k].

    v_j[k] = u_j[k - input_delay_ticks[j]] - input_offset[j], and output i is w_i[k - output_delay_ticks[i]].
    The state is that of the continuous model, then v_j[k - 1] for each input whose delay is fractional, then one
    state for each output whose delay is fractional.
    """

    A: Floats
    B: Floats
    C: Floats
    drift: Floats
    input_delay_ticks: tuple[int, ...]
    output_delay_ticks: tuple[int, ...]
    period: float  # seconds

    def compute_frequency_response(self, angular_frequencies: Floats) -> Complexes:
        """Return G(exp(j w period)) for w in rad/s, indexed by frequency, output and input."""
        angles = np.asarray(angular_frequencies, float)[:, None, None] * self.period
        response = self.C @ np.linalg.solve(np.exp(1j * angles) * np.eye(len(self.A)) - self.A, self.B[None])
        delays = np.add.outer(self.output_delay_ticks, self.input_delay_ticks)
        return np.asarray(response * np.exp(-1j * angles * delays))

    def absorb_delays(self) -> DiscreteModel:
        """Return the same system with one more state for each tick of delay, and no separate delay."""
        A, B, C = self.A, self.B, self.C
        for index, tick_count in enumerate(self.input_delay_ticks):
            for _ in range(tick_count):
                A, B, C = _add_input_delay(A, B, C, index)
        for index, tick_count in enumerate(self.output_delay_ticks):
            for _ in range(tick_count):
                dual_A, dual_B, dual_C = _add_input_delay(A.T, C.T, B.T, index)
                A, B, C = dual_A.T, dual_C.T, dual_B.T
        drift = np.pad(self.drift, (0, len(A) - len(self.A)))
        return DiscreteModel(A, B, C, drift, (0,) * B.shape[1], (0,) * len(C), self.period)


@dataclass(frozen=True)
class StateSpaceModel:
    """x' = A x + B (u(t - input_delays) - input_offset) + drift;  y(t) = C x(t - output_delays) + output_offset.

    Signals are in the rig's units and time is in seconds. The delays are >= 0 and exclude the zero-order hold.
    """

    A: Floats
    B: Floats
    C: Floats
    input_delays: Floats
    output_delays: Floats
    input_offset: Floats
    output_offset: Floats
    drift: Floats

    @property
    def order(self) -> int:
        return len(self.A)

    @property
    def poles(self) -> Complexes:
        """The eigenvalues of A, in rad/s."""
        return np.linalg.eigvals(self.A).astype(complex)

    def discretize(self, period: float) -> DiscreteModel:
        """Sample the plant exactly, with each input held for `period` seconds."""
        order, input_count = self.B.shape
        input_ticks = np.floor(self.input_delays / period + DELAY_TOLERANCE)
        output_ticks = np.floor(self.output_delays / period + DELAY_TOLERANCE)
        input_fractions = np.maximum(self.input_delays / period - input_ticks, 0.0)
        output_fractions = np.maximum(self.output_delays / period - output_ticks, 0.0)
        late_inputs = np.flatnonzero(input_fractions > DELAY_TOLERANCE)
        late_outputs = np.flatnonzero(output_fractions > DELAY_TOLERANCE)
        known_count = order + len(late_inputs)
        state_count = known_count + len(late_outputs)
        generator = np.zeros((order + input_count + 1,) * 2)
        generator[:order] = period * np.column_stack([self.A, self.B, self.drift])

        def propagate(fraction: float) -> Floats:
            """Return x((k + fraction) period) as a linear map of the state, v[k] and 1."""
            transition = expm(generator * fraction)[:order]
            rows = np.zeros((order, state_count + input_count + 1))
            rows[:, :order], rows[:, state_count:] = transition[:, :order], transition[:, order:]
            for state, index in enumerate(late_inputs, order):
                current = expm(generator * max(fraction - input_fractions[index], 0.0))[:order, order + index]
                rows[:, state] = transition[:, order + index] - current
                rows[:, state_count + index] = current
            return rows

        update = np.zeros((state_count, state_count + input_count + 1))
        update[:order] = propagate(1.0)
        update[np.arange(order, known_count), state_count + late_inputs] = 1.0
        C = np.pad(self.C, ((0, 0), (0, state_count - order)))
        for state, index in enumerate(late_outputs, known_count):
            update[state] = self.C[index] @ propagate(1.0 - output_fractions[index])
            C[index] = np.eye(state_count)[state]
        return DiscreteModel(
            A=update[:, :state_count],
            B=update[:, state_count:-1],
            C=C,
            drift=update[:, -1],
            input_delay_ticks=tuple(map(int, input_ticks)),
            output_delay_ticks=tuple(map(int, output_ticks)),
            period=period,
        )

    def compute_frequency_response(self, angular_frequencies: Floats, period: float) -> Complexes:
        """Return the sampled plant's response at frequencies in rad/s, indexed by frequency, output and input."""
        return self.discretize(period).compute_frequency_response(angular_frequencies)


def _add_input_delay(A: Floats, B: Floats, C: Floats, index: int) -> tuple[Floats, Floats, Floats]:
    """Append a state that delays input `index` by one tick."""
    delayed_A, delayed_B = np.pad(A, (0, 1)), np.pad(B, ((0, 1), (0, 0)))
    delayed_A[:-1, -1] = B[:, index]
    delayed_B[:, index] = np.eye(len(delayed_A))[-1]
    return delayed_A, delayed_B, np.pad(C, ((0, 0), (0, 1)))

"""Observer-based output feedback: the zero-sum game's gain, applied to the estimate of a Kalman filter.

The design model is the identified plant with a Pade approximation of each delay. The filter also estimates a
constant load at the plant's input for each regulated measurement, and a constant offset for each other measurement.
With one such state for every measurement, the regulated ones have no steady error, whatever the model's error.
Units are those of `frequency_response`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, comb, perm, pi

import numpy as np
from scipy.linalg import block_diag, eig, expm, null_space
from scipy.linalg.lapack import dgesv

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.synthesis.frequency_response import SampledController

ACTIVE_BAND_FACTOR = 6.0  # the controller acts up to this multiple of the crossover frequency
MAX_PADE_ORDER = 4  # accurate to 6 rad of lag, ten times the crossover that a delay allows
PADE_LAG_PER_ORDER = 2.0  # rad; the lag that each order follows within about 0.2 rad
MAX_PHASE_ERROR = 0.8  # rad; active damping needs the phase within this
NEGLIGIBLE_LAG = 0.1  # rad at the highest frequency of interest; the tuning still sees the exact delay
MAX_DOUBLING_COUNT = 60  # each doubles the filter's horizon
DOUBLING_TOLERANCE = 1e-6  # relative change of the covariance; the next change is about its square


@dataclass(frozen=True)
class DesignModel:
    """x' = A x + B u and y = C x. `undelayed_output` is C without the delays of the measurements."""

    A: Floats
    B: Floats
    C: Floats
    undelayed_output: Floats
    regulated: list[int]

    @classmethod
    def from_model(cls, model: StateSpaceModel, regulated: list[int], crossover: float) -> DesignModel:
        """Approximate the delays for a loop with this crossover. What all measurements share moves to the controls."""
        highest_frequency = min(ACTIVE_BAND_FACTOR * crossover, 1.0)
        shared = model.output_delays.min()
        Ai, Bi, Ci, Di = _build_pade_bank(model.input_delays + shared, highest_frequency)
        Ao, Bo, Co, Do = _build_pade_bank(model.output_delays - shared, highest_frequency)
        model = _damp_distant_modes(model, highest_frequency)
        n, end = model.order, model.order + len(Ai)
        # Give the Pade states the magnitude of the plant's own.
        input_scale, output_scale = np.linalg.norm(model.B), np.linalg.norm(model.C)
        A = block_diag(model.A, Ai, Ao)
        A[:n, n:end], A[end:, :n] = model.B @ Ci / input_scale, Bo @ model.C / output_scale
        B = np.vstack([model.B @ Di, Bi * input_scale, np.zeros((len(Ao), Bi.shape[1]))])
        C = np.hstack([Do @ model.C, np.zeros((len(Do), len(Ai))), Co * output_scale])
        return cls(A, B, C, np.pad(model.C, ((0, 0), (0, len(A) - n))), regulated)

    def discretize(self, step: float = 1.0) -> tuple[Floats, Floats]:
        """Return the transition and input matrices for a control that is held for `step` ticks."""
        n, m = self.B.shape
        transition = expm(step * np.vstack([np.hstack([self.A, self.B]), np.zeros((m, n + m))]))
        return transition[:n, :n], transition[:n, n:]

    def sample_gain(self, K: Floats, step: float = 1.0) -> Floats:
        """Return the gain whose held control is the mean of the continuous loop's control over `step` ticks."""
        n = len(self.A)
        generator = np.zeros((2 * n, 2 * n))
        generator[:n, :n], generator[:n, n:] = step * (self.A - self.B @ K), np.eye(n)
        return np.asarray(K @ expm(generator)[:n, n:])

    @cached_property
    def steady_state(self) -> tuple[Floats, Floats]:
        """The state and the smallest control that hold each regulated measurement at 1, as columns."""
        n, q = len(self.A), len(self.regulated)
        equilibria = null_space(np.hstack([self.A, self.B]), rcond=0.0)
        outputs, controls = self.C[self.regulated] @ equilibria[:n], equilibria[n:]
        particular, free = np.linalg.lstsq(outputs, np.eye(q), rcond=0.0)[0], null_space(outputs)
        solution = equilibria @ (particular - free @ np.linalg.pinv(controls @ free) @ controls @ particular)
        return solution[:n], solution[n:]

    @cached_property
    def load_directions(self) -> Floats:
        """Orthonormal directions at the plant's input, one for each regulated measurement."""
        m, q = self.B.shape[1], len(self.regulated)
        if q == m:
            return np.eye(m)
        slow = 1e-9 * np.linalg.norm(self.A) * np.eye(len(self.A))  # keeps an integrator's gain finite
        return np.asarray(
            np.linalg.svd(self.C[self.regulated] @ np.linalg.solve(slow - self.A, self.B))[2][:q].T
        )

    @cached_property
    def augmented(self) -> tuple[Floats, Floats, Floats]:
        """The sampled A, B and C for the plant's state, then the loads, then the measurement offsets."""
        (A, B), (p, n), q = self.discretize(), self.C.shape, len(self.regulated)
        transition = block_diag(A, np.eye(p))
        transition[:n, n : n + q] = B @ self.load_directions
        offsets = np.delete(np.eye(p), self.regulated, axis=1)
        return transition, np.pad(B, ((0, p), (0, 0))), np.hstack([self.C, np.zeros((p, q)), offsets])


@dataclass(frozen=True)
class ObserverController:
    """z[k+1] = F z[k] + error_input y[k] + control_input u[k];  u[k] = H z[k] + D y[k], before saturation."""

    F: Floats
    error_input: Floats
    control_input: Floats
    H: Floats
    D: Floats

    @classmethod
    def from_gains(cls, design: DesignModel, sampled_gain: Floats, kalman_gain: Floats) -> ObserverController:
        """With z the predicted state: x_hat = z + kalman_gain (y - C z), and u = -sampled_gain x_hat - load."""
        A, B, C = design.augmented
        offset_gain = np.zeros((len(sampled_gain), len(C) - len(design.regulated)))
        gain = np.concatenate([sampled_gain, design.load_directions, offset_gain], axis=1)
        correction = np.eye(len(A)) - kalman_gain @ C
        return cls(A @ correction, A @ kalman_gain, B, -gain @ correction, -gain @ kalman_gain)

    def to_sampled_controller(self) -> SampledController:
        A, B = self.F + self.control_input @ self.H, self.error_input + self.control_input @ self.D
        return SampledController(A, B, self.H, self.D)


def compute_kalman_gain(design: DesignModel, process_noise: Floats, measurement_noise: Floats) -> Floats:
    """Return M = P C' (C P C' + V)^-1, where P = A (P - M C P) A' + W, for the augmented model.

    Parameters
    ----------
    process_noise : W^(1/2), with a column for each independent noise.
    measurement_noise : the root of each diagonal entry of V.

    The structure-preserving doubling algorithm stays accurate with poles very near 1, as on oversampled plants.
    """
    transition, _, C = design.augmented
    whitened = C / measurement_noise[:, None]
    A, G, P = transition.T, whitened.T @ whitened, process_noise @ process_noise.T
    identity, n = np.eye(len(A)), len(A)
    for _ in range(MAX_DOUBLING_COUNT):
        solved = dgesv(identity + G @ P, np.concatenate([A, G], axis=1))[2]
        increment = A.T @ P @ solved[:, :n]
        A, G, P = A @ solved[:, :n], G + A @ solved[:, n:] @ A.T, P + increment
        if (increment.diagonal() <= DOUBLING_TOLERANCE * P.diagonal()).all():
            break
    return np.linalg.solve(C @ P @ C.T + np.diag(measurement_noise**2), C @ P).T


def _select_pade_order(lag: float) -> int:
    return 0 if lag < NEGLIGIBLE_LAG else min(ceil(lag / PADE_LAG_PER_ORDER), MAX_PADE_ORDER)


def _damp_distant_modes(model: StateSpaceModel, highest_frequency: float) -> StateSpaceModel:
    """Give each resonance beyond the range of the Pade approximation a high damping ratio, with the same DC gain.

    The design would otherwise damp it actively, with the wrong phase.
    """
    delay = model.input_delays.max() + model.output_delays.max()
    valid_lag = PADE_LAG_PER_ORDER * _select_pade_order(delay * highest_frequency) + MAX_PHASE_ERROR
    poles, left, right = eig(model.A, left=True)
    A, B = model.A.copy(), model.B.copy()
    for pole, w, v in zip(poles, left.T.conj(), right.T):
        if pole.imag * delay > valid_lag and -pole.imag < pole.real < 0:
            projector, damped = np.outer(v, w) / (w @ v), abs(pole) * np.exp(0.75j * pi)
            A += 2 * ((damped - pole) * projector).real
            B += 2 * ((damped / pole - 1) * projector @ model.B).real
    return replace(model, A=A, B=B)


def _build_pade_bank(delays: Floats, highest_frequency: float) -> tuple[Floats, Floats, Floats, Floats]:
    """Return A, B, C and D of a diagonal system that delays each channel."""
    blocks = []
    for delay in delays:
        order = _select_pade_order(delay * highest_frequency)
        # exp(-s) = d(-s) / d(s), in controllable canonical form
        d = np.array([comb(order, k) * perm(2 * order - k, order - k) for k in range(order + 1)], float)
        A, signs, scale = np.eye(order, k=1), (-1.0) ** np.arange(order + 1), delay or 1.0
        A[-1:] = -d[:-1]
        C = (d * (signs - signs[-1]))[None, :-1]
        blocks.append((A / scale, np.eye(order)[:, -1:].reshape(order, 1) / scale, C, signs[-1:, None]))
    A, B, C, D = (block_diag(*parts) for parts in zip(*blocks))
    return A, B, C, D

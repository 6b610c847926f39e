"""Frequency-domain analysis of a sampled linear controller on a set of plants.

Time is in ticks and frequency in radians per tick. Signals are divided by their half ranges, so no result depends
on the rig's units. The controller is u = C(z) y, so the sensitivity at the plant's input is S = (I - C G)^-1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, pi

import numpy as np
from scipy.linalg.lapack import zgees

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import Complexes, StateSpaceModel

RESONANCE_DAMPING = 0.15  # a pole with less damping is too narrow for the logarithmic grid
RESONANCE_OFFSETS = np.array([-3, -1.5, -0.7, 0, 0.7, 1.5, 3])  # extra grid points, in half-power half-widths
# The RMS of a square wave's fundamental is 0.45 steps, and 1 / |S| at the phase crossover is about 0.65.
HUNTING_RMS_STEPS = 0.3
PHASE_CROSSOVER_COMPLEMENTARY_GAIN = 0.5  # |T| there, for a gain margin of 3
SLOW_POLE_FACTOR = 30.0  # over the lowest grid frequency; a pole this fast has no phase lag there


@dataclass(frozen=True)
class SampledController:
    """z[k+1] = A z[k] + B y[k];  u[k] = C z[k] + D y[k]."""

    A: Floats
    B: Floats
    C: Floats
    D: Floats

    def compute_frequency_response(self, frequencies: Floats) -> tuple[Complexes, Complexes]:
        """Return the response, indexed by frequency, control and measurement, and the poles."""
        if not len(self.A):
            return np.tile(self.D.astype(complex), (len(frequencies), 1, 1)), np.zeros(0, complex)
        T, _, _, V, _, _ = zgees(lambda _: 0, self.A)  # the Schur form
        z, B, poles = np.exp(1j * frequencies), V.conj().T @ self.B, np.diag(T)
        states = np.zeros((len(T), len(z) * B.shape[1]), complex)
        for i in reversed(range(len(T))):
            states[i] = (((T[i] @ states).reshape(len(z), -1) + B[i]) / (z - poles[i])[:, None]).ravel()
        return (self.C @ V @ states).reshape(len(self.C), len(z), -1).transpose(1, 0, 2) + self.D, poles


@dataclass(frozen=True)
class PlantResponses:
    """The frequency responses of several plants on one grid. The first plant is the nominal one."""

    frequencies: Floats
    responses: Complexes  # by plant, frequency, measurement and control
    pole_phases: Floats  # by plant and frequency; see `_compute_pole_phase`

    @classmethod
    def from_models(cls, models: Sequence[StateSpaceModel], frequencies: Floats) -> PlantResponses:
        return cls(
            frequencies,
            np.array([model.compute_frequency_response(frequencies, 1.0) for model in models]),
            np.array([_compute_pole_phase(np.exp(model.poles), frequencies) for model in models]),
        )

    def select_plants(self, indices: Sequence[int]) -> PlantResponses:
        return PlantResponses(self.frequencies, self.responses[indices], self.pole_phases[indices])


class LoopResponses:
    """One controller in a loop with each of several plants."""

    def __init__(self, plants: PlantResponses, controller: SampledController) -> None:
        self.plants, self.frequencies = plants, plants.frequencies
        self.controller_response, self._poles = controller.compute_frequency_response(self.frequencies)
        self.loop_gain = -_multiply(self.controller_response, plants.responses)
        self._return_difference = np.eye(len(controller.D)) + self.loop_gain

    @cached_property
    def is_stable(self) -> np.ndarray:
        """For each plant, the Nyquist criterion: the characteristic function does not encircle the origin."""
        phase = np.angle(_compute_determinant(self._return_difference)) + self.plants.pole_phases
        phase += _compute_pole_phase(self._poles, self.frequencies)
        steps = (np.diff(phase, prepend=0.0) + pi) % (2 * pi) - pi
        return np.asarray((np.abs(steps[:, 0]) < pi / 3) & (np.abs(steps.sum(axis=1)) < pi / 2))

    @cached_property
    def sensitivity(self) -> Complexes:
        return _invert(self._return_difference)

    @cached_property
    def sensitivity_gain(self) -> Floats:
        """The largest singular value of S, by plant and frequency."""
        return compute_max_singular_value(self.sensitivity)

    @cached_property
    def noise_gain(self) -> Floats:
        """|S C| on the nominal plant, by frequency, control and measurement."""
        return np.abs(_multiply(self.sensitivity[0], self.controller_response))

    def compute_control_noise(self, noise_rms: Floats) -> Floats:
        """Return the RMS of each control under white sensor noise: the root of the mean of |S C|^2 sigma^2."""
        return np.sqrt(np.trapezoid(self.noise_gain**2 @ noise_rms**2, self.frequencies, axis=0) / pi)

    def compute_hunting_noise(self, steps: Floats) -> Floats:
        """Return, by frequency, the largest control RMS while quantizers with these steps hunt at that frequency.

        A sensor that alternates between two counts is a relay, whose describing function predicts a limit cycle
        near the phase crossover. Far above it the loop gain cannot sustain one.
        """
        complementary = np.abs(1 - np.diagonal(self.sensitivity[0], axis1=1, axis2=2))
        weights = np.minimum(complementary / PHASE_CROSSOVER_COMPLEMENTARY_GAIN, 1.0)
        return np.asarray((HUNTING_RMS_STEPS * weights * (self.noise_gain @ steps)).max(axis=1))

    def compute_uncertainty_gain(self, error_bound: Floats) -> Floats:
        """Return the spectral radius of |S C| times the bound on |G_true - G|, at each frequency.

        By the small-gain theorem, the loop is stable on every plant within the bound if this is under 1. Well inside
        the bandwidth a mode does no harm unless it has right-half-plane zeros, so the bound fades there with |S|^2.
        """
        weights = np.minimum(np.maximum.accumulate(self.sensitivity_gain[0]), 1.0) ** 2
        product = _multiply(self.noise_gain, error_bound) * weights[:, None, None]
        if product.shape[-1] > 2:
            return np.asarray(np.abs(np.linalg.eigvals(product)).max(axis=1))
        if product.shape[-1] == 1:
            return product[:, 0, 0]
        (a, b), (c, d) = product.T
        return np.asarray((a + d) / 2 + np.sqrt((a - d) ** 2 / 4 + b * c))

    def compute_delay_margin(self) -> float:
        """Return the shortest delay that destabilizes the nominal loop when it is added to every control.

        It is the minimum of phase margin / frequency over the unit-gain crossings of the characteristic loci.
        """
        loci = np.linalg.eigvals(self.loop_gain[0])
        loci = np.take_along_axis(loci, np.abs(loci).argsort(axis=1), axis=1)
        crossings = np.vstack(
            [_interpolate_crossings(curves[1], curves) for curves in map(self._convert_to_bode, loci.T)]
        )
        return float(np.min(crossings[:, 2] % (2 * pi) / np.exp(crossings[:, 0]), initial=inf))

    def compute_margins(self) -> tuple[float, float, float]:
        """Return the nominal loop's gain margin, phase margin (rad) and highest crossover frequency.

        The gain margin is the smallest factor, up or down, that destabilizes. With several controls each margin is
        the worst of the loops that are broken one at a time.
        """
        gain_margin = phase_margin = inf
        crossover = 0.0
        for diagonal in np.diagonal(self.sensitivity[0], axis1=1, axis2=2).T:
            loop = 1 / diagonal - 1
            _, log_gain, phase = curves = self._convert_to_bode(loop)
            for log_frequency, _, angle in _interpolate_crossings(log_gain, curves):
                crossover = max(crossover, np.exp(log_frequency))
                phase_margin = min(phase_margin, abs((angle + pi) % (2 * pi) - pi))
            log_gains = [point[1] for point in _interpolate_crossings(np.sin(phase / 2), curves)]
            log_gains += [log_gain[-1]] if loop[-1].real < 0 else []
            gain_margin = min([gain_margin, *np.exp(np.abs(log_gains))])
        return float(gain_margin), float(phase_margin), float(crossover)

    def _convert_to_bode(self, loop: Complexes) -> Floats:
        """Return rows of log frequency, log gain and the phase of -loop."""
        log_gain = np.log(np.maximum(np.abs(loop), np.finfo(float).tiny))
        return np.array([np.log(self.frequencies), log_gain, np.unwrap(np.angle(-loop))])


def build_frequency_grid(models: Sequence[StateSpaceModel], lowest: float, points_per_decade: int) -> Floats:
    """Return a logarithmic grid from `lowest` to the Nyquist frequency, refined around each model's resonances."""
    parts = [np.geomspace(lowest, pi, int(points_per_decade * np.log10(pi / lowest)) + 2)]
    for pole in np.concatenate([model.poles for model in models]):
        if abs(pole.real) < RESONANCE_DAMPING * pole.imag:
            parts.append(pole.imag + abs(pole.real) * RESONANCE_OFFSETS)
    grid = np.unique(np.concatenate(parts))
    return grid[(grid >= lowest) & (grid <= pi)]


def compute_max_singular_value(matrices: Complexes) -> Floats:
    """Return it for each square matrix of a stack. The closed forms are ten times faster than LAPACK."""
    if matrices.shape[-1] == 1:
        return np.abs(matrices[..., 0, 0])
    if matrices.shape[-1] == 2:
        half_norm = (matrices.real**2 + matrices.imag**2).sum(axis=(-2, -1)) / 2
        discriminant = np.maximum(half_norm**2 - np.abs(_compute_determinant(matrices)) ** 2, 0.0)
        return np.asarray(np.sqrt(half_norm + np.sqrt(discriminant)))
    return np.sqrt(np.linalg.eigvalsh(matrices.conj().mT @ matrices)[..., -1])


def _compute_determinant(matrices: Complexes) -> Complexes:
    if matrices.shape[-1] == 1:
        return matrices[..., 0, 0]
    if matrices.shape[-1] == 2:
        return matrices[..., 0, 0] * matrices[..., 1, 1] - matrices[..., 0, 1] * matrices[..., 1, 0]
    return np.asarray(np.linalg.det(matrices))


def _invert(matrices: Complexes) -> Complexes:
    if matrices.shape[-1] == 1:
        return 1 / matrices
    if matrices.shape[-1] == 2:
        adjugate = matrices[..., ::-1, ::-1].mT * [[1, -1], [-1, 1]]
        return np.asarray(adjugate / _compute_determinant(matrices)[..., None, None])
    return np.linalg.inv(matrices).astype(complex)


def _compute_pole_phase(poles: Complexes, frequencies: Floats) -> Floats:
    """Return the phase of the product of (z - p) / (z - p_stable) over the poles that are not clearly stable.

    Times det(I - C G), the product has the closed-loop poles as its zeros, and only stable poles.
    """
    slowest = 1 - SLOW_POLE_FACTOR * frequencies[0]
    marginal = poles[(np.abs(poles) >= 1) | (np.abs(poles - 1) < 1 - slowest)]
    mirrored = marginal * np.minimum(1 / np.abs(marginal), slowest) / np.abs(marginal)
    z = np.exp(1j * frequencies)[:, None]
    return np.asarray(np.angle((z - marginal) / (z - mirrored)).sum(axis=1))


def _interpolate_crossings(values: Floats, curves: Floats) -> Floats:
    """Return the columns of `curves`, linearly interpolated to each sign change of `values`."""
    before = np.flatnonzero(values[:-1] * values[1:] < 0)
    fractions = values[before] / (values[before] - values[before + 1])
    return np.asarray((curves[:, before] * (1 - fractions) + curves[:, before + 1] * fractions).T)


def _multiply[T: np.ndarray](left: T, right: T) -> T:
    """Multiply stacks of matrices. For small ones, a sum of outer products is several times faster than matmul."""
    if left.shape[-1] > 3:
        return np.matmul(left, right)
    product: T = left[..., :1] * right[..., :1, :]
    for k in range(1, left.shape[-1]):
        product += left[..., k : k + 1] * right[..., k : k + 1, :]
    return product

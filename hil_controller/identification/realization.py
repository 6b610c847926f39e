"""Changes of basis and of order for a pair (A, C), and the Sanathanan-Koerner iteration for its poles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import orth

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import Complexes
from hil_controller.identification.linear_algebra import eliminate_leading, solve_normal_equations
from hil_controller.identification.prediction_error import (
    MAX_POLE_MAGNITUDE,
    Candidate,
    InnovationFilter,
    SampledDynamics,
    apply_matrix,
    collect_inputs,
    collect_outputs,
)
from hil_controller.identification.sampled_data import Segment

BAND_FACTOR = 1.5  # times the outputs' bandwidth; includes the roll-off that locates the fastest poles
MIN_BIN_COUNT = 60  # twice the parameters of the largest model with one output
# Sine of the angle by which an output must differ from the others to get its own state.
MIN_INDEPENDENCE = 1e-2
# Rad/tick; leaves the minimization room to move a pole either way.
INITIAL_POLE_LIMIT = MAX_POLE_MAGNITUDE / 2


@dataclass(frozen=True)
class Modes:
    """The eigenvalues of A with Im >= 0, and the output vector of each as a column of `shapes`."""

    poles: Complexes
    shapes: Complexes

    @classmethod
    def from_matrices(cls, A: Floats, C: Floats) -> Modes:
        poles, vectors = np.linalg.eig(A)
        shapes = (C @ vectors)[:, poles.imag >= 0].astype(complex)
        return cls(
            poles[poles.imag >= 0].astype(complex),
            shapes / np.maximum(np.linalg.norm(shapes, axis=0), 1e-300),
        )

    def append(self, pole: complex, shape: Floats | Complexes) -> Modes:
        return Modes(np.append(self.poles, pole), np.column_stack([self.shapes, shape]))

    def remove(self, index: int) -> Modes:
        return Modes(np.delete(self.poles, index), np.delete(self.shapes, index, axis=1))

    def build_matrices(self) -> tuple[Floats, Floats]:
        """Return (A, C) in real modal form."""
        order = len(self.poles) + np.count_nonzero(self.poles.imag)
        A, C, index = np.zeros((order, order)), np.empty((len(self.shapes), order)), 0
        for pole, shape in zip(self.poles, self.shapes.T):
            A[index, index], C[:, index] = pole.real, shape.real
            if pole.imag:
                index += 1
                A[index, index], C[:, index] = pole.real, shape.imag
                A[index - 1, index], A[index, index - 1] = pole.imag, -pole.imag
            index += 1
        return A, C


def replace_modes(candidate: Candidate, modes: Modes) -> Candidate | None:
    """Return the candidate with these modes in observability form and B free, or None if they are unobservable."""
    A, C = modes.build_matrices()
    indices = _choose_observability_indices(A, C)
    rows = [
        C[output] @ np.linalg.matrix_power(A, power)
        for output, count in enumerate(indices)
        for power in range(count)
    ]
    last_rows = np.cumsum(indices)[np.flatnonzero(indices)] - 1
    try:
        coefficients = np.linalg.solve(np.transpose(rows), np.vstack([np.array(rows)[last_rows] @ A, C]).T).T
    except np.linalg.LinAlgError:
        return None
    new_A, new_C, free_A = np.eye(len(A), k=1), coefficients[len(last_rows) :], np.zeros(A.shape, bool)
    new_A[last_rows], free_A[last_rows] = coefficients[: len(last_rows)], True
    new_C[np.flatnonzero(indices)] = np.eye(len(A))[
        last_rows + 1 - np.array(indices)[np.flatnonzero(indices)]
    ]
    free_B = np.repeat(candidate.free_B.any(axis=0, keepdims=True), len(A), axis=0)
    return replace(candidate, indices=indices, A=new_A, C=new_C, free_A=free_A, free_B=free_B)


def _choose_observability_indices(A: Floats, C: Floats) -> tuple[int, ...]:
    """Pick rows C_i A^k greedily by their independence of the rows so far; the outputs themselves come first."""
    if len(C) == 1:
        return (len(A),)
    indices, rows, basis = np.zeros(len(C), int), C.copy(), np.zeros((0, len(A)))
    for _ in range(len(A)):
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
        residuals = rows - rows @ basis.T @ basis
        residuals -= residuals @ basis.T @ basis
        sines = np.linalg.norm(residuals, axis=1)
        best = int(np.argmax(sines + ((indices == 0) & (sines > MIN_INDEPENDENCE))))
        basis = np.vstack([basis, residuals[best] / max(sines[best], 1e-300)])
        indices[best] += 1
        rows[best] = rows[best] @ A
    return tuple(map(int, indices))


def append_lag(candidate: Candidate, output: int, rate: float) -> Candidate:
    """Return the candidate with the lag rate / (s + rate) in the equation of `output`. Numerators keep their degree."""
    last = sum(candidate.indices[: output + 1]) - 1
    A = np.insert(np.insert(candidate.A, last + 1, 0.0, axis=0), last + 1, 0.0, axis=1)
    equation = A[last].copy()
    A[last] = np.eye(len(A))[last + 1]
    A[last + 1] = equation @ A + rate * (equation - A[last])
    free_A = np.insert(candidate.free_A.any(axis=1), last, False)[:, None].repeat(len(A), axis=1)
    first = last + 1 - candidate.indices[output]
    indices = tuple(count + (index == output) for index, count in enumerate(candidate.indices))
    free_B = np.insert(candidate.free_B, first, False, axis=0)
    return replace(
        candidate,
        indices=indices,
        A=A,
        C=np.insert(candidate.C, last + 1, 0.0, axis=1),
        free_A=free_A,
        free_B=free_B,
    )


def relocate_poles(
    segments: Sequence[Segment],
    candidate: Candidate,
    noise: InnovationFilter,
    modes: Modes,
    iteration_count: int,
) -> Modes:
    """Improve the modes by linear least squares alone (Sanathanan-Koerner iteration, or vector fitting).

    With the stable pair (F, C) of the previous step, y = C (z I - F)^-1 (B u + K y) is linear in B and K, and its
    solution gives the next transition matrix F + K C. Only the band in which the outputs are above their noise is
    used: above it, the noise in the regressor y would bias K.
    """
    output_count, bands = len(modes.shapes), []
    for segment in segments:
        bandwidth = max(
            segment.record.channels[index].bandwidth for index in np.flatnonzero(modes.shapes.any(axis=1))
        )
        bins = slice(
            max(np.searchsorted(np.angle(segment.z) % (2 * np.pi), BAND_FACTOR * bandwidth), MIN_BIN_COUNT)
        )
        outputs, inputs = collect_outputs(segment, candidate), collect_inputs(segment, candidate)[0]
        signals = np.vstack([segment.impulse, outputs, inputs[candidate.free_B.any(axis=0)]])[:, bins]
        whitener = noise.compute_whitener(segment)[:, :, bins]
        transients = orth(
            segment.noise_transients[: noise.order].view(complex)[:, bins].copy().view(float).T, 1e-6
        )
        bands.append(
            (segment.z[bins], apply_matrix(whitener, outputs[:, bins]), signals, whitener, transients)
        )
    min_decay = 1 / max(len(segment.ticks) for segment in segments)
    for _ in range(iteration_count):
        # Unstable poles are mirrored, and integrators are separated so that the modal basis stays independent.
        decays = np.maximum(np.abs(modes.poles.real), min_decay * (1 + np.arange(len(modes.poles))))
        F, C = Modes(-decays + 1j * modes.poles.imag, modes.shapes).build_matrices()
        dynamics, grams = SampledDynamics(F, C), []
        for z, target, signals, whitener, transients in bands:
            resolvent = apply_matrix(whitener, dynamics.compute_output_resolvent(z))
            columns = np.empty((output_count, len(signals) * len(F) + 1, signals.shape[1]), complex)
            for start, signal in zip(range(0, columns.shape[1], len(F)), signals):
                np.multiply(resolvent, signal, out=columns[:, start : start + len(F)])
            columns[:, -1] = target
            rows = columns.view(float)
            rows -= rows @ transients @ transients.T
            grams.append(eliminate_leading((rows @ rows.mT).sum(axis=0), len(F))[0])
        total = np.sum(grams, axis=0)
        K = solve_normal_equations(total[:-1, :-1], total[:-1, -1])[: C.size].reshape(C.shape).T
        discrete = Modes.from_matrices(dynamics.transition + K @ C, C)
        modes = Modes(_convert_to_continuous(discrete.poles), discrete.shapes)
    return modes


def _convert_to_continuous(poles: Complexes) -> Complexes:
    """Return log(poles). Poles with no admissible logarithm become distinct fast ones."""
    is_real = poles.imag == 0
    logarithms = np.log(np.where(is_real, np.maximum(poles.real, 1e-9), poles))
    limits = INITIAL_POLE_LIMIT * 0.97 ** np.arange(len(poles))
    return np.asarray(logarithms * np.minimum(1.0, limits / np.maximum(np.abs(logarithms), 1e-300)))

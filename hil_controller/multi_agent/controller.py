"""The supervisor of a multi-agent rig: a `Controller` on NumPy arrays, for up to thousands of channels."""

from collections.abc import Sequence

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.safety import SafetyMonitor, compute_soft_limits
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.controller import ControllerStatus, FaultCause
from hil_drivers.rig import Mode


class VectorizedController:
    """Computes u = saturate(bias - gain (y - r) + excitation + agent_commands), with every state measured.

    It evaluates only a law's bias and gain, and applies a new law or reference in one step. The agents'
    commands also apply during a fallback, since the agents run the fallback law u = -s themselves. The common
    `SafetyMonitor` sets the mode, and is skipped while an array comparison shows that it has nothing to do.
    """

    def __init__(self, limits: Limits, fallback_law: ControlLaw) -> None:
        self._fallback_law = fallback_law
        self._safe, self._min_controls, self._max_controls = (
            np.array(row) for row in (limits.safe, limits.control_low, limits.control_high)
        )
        soft_limits = [compute_soft_limits(*bounds) for bounds in zip(limits.state_low, limits.state_high)]
        self._soft_low, self._soft_high = np.transpose(soft_limits)
        self._monitor = SafetyMonitor(limits, on_fallback=lambda: self._activate_law(self._fallback_law))
        self._was_nominal = False
        self._state = np.full(len(soft_limits), np.nan)  # the last finite value of each measurement
        self._reference = np.array(fallback_law.setpoint)
        self._activate_law(fallback_law)

    @property
    def mode(self) -> Mode:
        return self._monitor.mode

    @property
    def reference(self) -> list[float]:
        return list(self._reference.tolist())

    def get_status(self) -> ControllerStatus:
        return ControllerStatus(self._monitor.mode, self._law_version, self._monitor.cause)

    def load_law(self, law: ControlLaw) -> None:
        if self.mode is Mode.STOPPED:
            return
        if law.version == 0:
            self._fallback_law = law
        self._monitor.resume()
        self._activate_law(law)

    def set_reference(self, target: Sequence[float]) -> None:
        self._reference = np.array(target, dtype=float)

    def stop(self, cause: FaultCause | None = None) -> list[float]:
        self._monitor.stop(cause)
        return list(self._safe.tolist())

    def step(
        self,
        measurements: Sequence[float],
        excitation: Sequence[float],
        elapsed_ticks: int = 1,
        trajectory_row: Sequence[float] | None = None,
    ) -> list[float]:
        if trajectory_row is not None:
            self.apply_trajectory_row(np.array(trajectory_row, dtype=float))
        y, excitation_array = np.array(measurements, dtype=float), np.array(excitation[: len(self._safe)])
        return list(self.compute_outputs(y, excitation_array).tolist())

    def apply_trajectory_row(self, row: Floats) -> None:
        """Replace a learned law's reference and bias."""
        if self._law_version:
            self._reference, self._bias = np.split(row, [len(self._reference)])

    def compute_outputs(self, y: Floats, excitation: Floats, agent_commands: Floats | float = 0.0) -> Floats:
        """`step` on arrays, with the `agent_commands` added."""
        if self.mode is Mode.STOPPED or not self._check_measurements(y):
            return self._safe.copy()
        u = self._bias + agent_commands
        if self._gain is not None:
            with np.errstate(all="ignore"):
                u -= self._gain @ (self._state - self._reference)
        if self.mode is Mode.RUNNING:
            u += excitation
        if not (is_finite := np.isfinite(u)).all():
            return np.array(self.stop(("output", int(np.argmin(is_finite)))))
        return np.asarray(np.minimum(np.maximum(u, self._min_controls), self._max_controls))

    def _check_measurements(self, y: Floats) -> bool:
        """Update the state and the mode. Returns False if the controls must be safe."""
        is_nominal = bool(((self._soft_low < y) & (y < self._soft_high)).all())
        self._state = y if is_nominal else np.where(np.isfinite(y), y, self._state)
        can_skip, self._was_nominal = is_nominal and self._was_nominal, is_nominal
        return can_skip or self._monitor.check_inputs(y.tolist(), self._state.tolist())

    def _activate_law(self, law: ControlLaw) -> None:
        self._law_version, self._bias = law.version, np.array(law.bias)
        self._gain = np.array(law.gain) if law.gain else None


def build_supervisor_law(channel_count: int, version: int) -> ControlLaw:
    """Return a law that passes the agents' commands through. Its gain is empty, to avoid a dense zero matrix."""
    zeros = (0.0,) * channel_count
    return ControlLaw(
        version=version,
        setpoint=zeros,
        slew=(),
        filter_s=(),
        bias=zeros,
        gain=(),
        integral_gain=(),
        low=(),
        high=(),
        powers=(),
        weights=(),
    )

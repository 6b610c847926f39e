"""The safety monitor stage of the control step: stale measurements, faults, soft limits and the latched stop."""

from collections.abc import Callable, Iterable, Sequence
from math import inf, isfinite

from hil_controller.control.fault_detector import FaultDetector
from hil_controller.control.signal_layout import list_measured_indices
from hil_drivers.control_law import Limits
from hil_drivers.controller import FaultCause
from hil_drivers.fault_detection import FaultThresholds
from hil_drivers.rig import Mode

# Of the half range, from its center; the rest is the fallback law's braking distance.
SOFT_LIMIT_FRACTION = 0.9
MAX_STALE_TICKS = 10  # bridges a burst of lost samples, and is short against the time constants of a loop


def compute_soft_limits(low: float, high: float) -> tuple[float, float]:
    """Return the range outside which a state triggers the fallback. A one-sided limit has no margin."""
    margin = (1 - SOFT_LIMIT_FRACTION) * (high - low) / 2 if isfinite(high - low) else 0.0
    return low + margin, high - margin


class SafetyMonitor:
    """The state machine of the controller's mode.

        RUNNING  -> FALLBACK  a state crosses its soft limit ("near"); `on_fallback` is called
        FALLBACK -> RUNNING   `resume`
        any      -> STOPPED   a state exceeds its limit ("limit"), a measurement is not finite for more than
                              MAX_STALE_TICKS ("stale"), the fault detector trips, or `stop`; this mode is latched

    After a detected fault, the mode changes when the stop ramp ends, so STOPPED always implies safe controls.
    The fallback is edge-triggered, so a law that starts beyond a soft limit can bring the state back.
    """

    def __init__(self, limits: Limits, on_fallback: Callable[[], None] = lambda: None) -> None:
        self.mode = Mode.RUNNING
        self.cause: FaultCause | None = None
        self._limits, self._on_fallback = limits, on_fallback
        self._measured_indices = list_measured_indices(limits.derived_from)
        self._stale_ticks: dict[int, int] = {}  # by state index; only the nonzero counts
        self._beyond_soft_limit: set[int] = set()
        self._has_started = False
        self._fault_thresholds: FaultThresholds = ()
        self.fault_detector: FaultDetector | None = None
        self.stop_ramp_ticks = 0  # remaining; while it is nonzero, `advance_stop_ramp` gives the controls
        self._ramp_cause: FaultCause | None = None
        self.bias: Sequence[float] = limits.safe  # of the running law
        self.stop_controls: Sequence[float] = limits.safe  # the latest value of that ramp
        self.set_soft_limits((), ())

    def set_soft_limits(self, soft_low: Sequence[float], soft_high: Sequence[float]) -> None:
        """Use these soft limits, clipped to the limits. Empty ones restore `compute_soft_limits`."""
        limits = self._limits
        bounds: Iterable[tuple[float, float]] = map(compute_soft_limits, limits.state_low, limits.state_high)
        if soft_low:
            bounds = zip(map(max, soft_low, limits.state_low), map(min, soft_high, limits.state_high))
        self._soft_limits = [
            (i, low, high) for i, (low, high) in enumerate(bounds) if low > -inf or high < inf
        ]
        self._beyond_soft_limit &= {i for i, _, _ in self._soft_limits}

    def set_fault_thresholds(self, thresholds: FaultThresholds) -> None:
        """Restart the fault detector if `thresholds` are new. A rig with no finite limit is not monitored."""
        if thresholds == self._fault_thresholds:
            return
        limits, self._fault_thresholds = self._limits, thresholds
        bounds = limits.state_low + limits.state_high + limits.control_low + limits.control_high
        self.fault_detector = (
            FaultDetector(limits, thresholds) if thresholds and any(map(isfinite, bounds)) else None
        )

    def resume(self) -> None:
        """End a fallback."""
        if self.mode is Mode.FALLBACK:
            self.mode, self.cause = Mode.RUNNING, None

    def stop(self, cause: FaultCause | None) -> None:
        if self.mode is not Mode.STOPPED:
            self.mode, self.cause = Mode.STOPPED, cause

    def start_stop_ramp(self, cause: FaultCause, controls: Sequence[float]) -> list[float]:
        """Start to ramp the last `controls` to their safe values for a detected fault. Returns the first step."""
        assert self.fault_detector
        self.stop_ramp_ticks, self.stop_controls = self.fault_detector.plan_stop_ramp(
            cause, controls, self.bias
        )
        self._ramp_cause = cause
        return self.advance_stop_ramp()

    def advance_stop_ramp(self) -> list[float]:
        """Return the next controls of the linear ramp. Its last tick latches the stop."""
        tick_count, safe_controls = self.stop_ramp_ticks, self._limits.safe
        self.stop_ramp_ticks -= 1
        if not self.stop_ramp_ticks:
            self.stop(self._ramp_cause)
            self.stop_controls = safe_controls
            return list(safe_controls)
        self.stop_controls = [
            u + (safe - u) / tick_count for u, safe in zip(self.stop_controls, safe_controls)
        ]
        return list(self.stop_controls)

    def check_inputs(
        self, measurements: Sequence[float], state: Sequence[float], last_controls: Sequence[float] = ()
    ) -> bool:
        """Update the mode from one tick's measurements and state estimate.

        Returns False if the controls must be `stop_controls`: on a stop, and until each sensor gives a finite value.
        Only a monitor with a fault detector needs `last_controls`, from which its stop ramp starts.
        """
        if (self._stale_ticks or not isfinite(sum(measurements))) and not self._check_staleness(
            measurements, state
        ):
            return False
        for i, low, high in self._soft_limits:
            if not low <= state[i] <= high:
                if not self._handle_soft_limit(i, state[i], last_controls):
                    return False
            elif self._beyond_soft_limit:
                self._beyond_soft_limit.discard(i)
        self._has_started = True
        return True

    def _check_staleness(self, measurements: Sequence[float], state: Sequence[float]) -> bool:
        self._stale_ticks = {
            i: self._stale_ticks.get(i, 0) + 1
            for i, value in zip(self._measured_indices, measurements)
            if not isfinite(value)
        }
        for i, tick_count in self._stale_ticks.items():
            if tick_count > MAX_STALE_TICKS:
                self.stop(("stale", i))
                return False
        return all(isfinite(state[i]) for i in self._stale_ticks)

    def _handle_soft_limit(self, index: int, value: float, last_controls: Sequence[float]) -> bool:
        """Fall back if the state has just crossed its soft limit. Stop and return False beyond its limit.

        A fallback cannot brake a state that a saturated control does not, so that also stops.
        """
        if index not in self._beyond_soft_limit and self.mode is Mode.RUNNING and self._has_started:
            if self.fault_detector and (cause := self.fault_detector.check_soft_limit(index)):
                self.start_stop_ramp(cause, last_controls)
                return False
            self.mode, self.cause = Mode.FALLBACK, ("near", index)
            self._on_fallback()
        self._beyond_soft_limit.add(index)
        if self._limits.state_low[index] <= value <= self._limits.state_high[index]:
            return True
        self.stop(("limit", index))
        return False

"""The estimator stage of the control step: from the measurements y to the state estimate."""

from collections.abc import Callable, Sequence
from math import nan
from typing import NamedTuple

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.code_generation import compile_function
from hil_controller.control.signal_layout import list_measured_indices
from hil_drivers.control_law import ControlLaw, compute_filter_coefficient


class EstimatorStateSpace(NamedTuple):
    """x_hat[k] = C z[k] + D y[k];  z[k+1] = A z[k] + B_y y[k] + B_u u[k]."""

    A: Floats
    B_y: Floats
    B_u: Floats | None  # None if the estimate does not depend on the controls
    C: Floats
    D: Floats


class RateEstimator:
    """Passes the measured states through, and estimates each derived rate v of a position p by

        v[k] = v[k-1] + c ((p[k] - p[k-1]) / T - v[k-1]),  c = 1 - exp(-T / tau).

    `estimate_state(y, elapsed_ticks)` returns the estimate, in one list that it updates in place. A non-finite
    measurement is ignored, and a measured state is NaN until its first finite measurement.

    Parameters
    ----------
    derived_from : As `SignalLayout.derived_from`.
    period_s : T.
    time_constants_s : tau, for each state; 0 disables the filter.
    speed_indices : The rates of continuous positions. Each is NaN until its position has two samples, and a lost
        sample is extrapolated at that rate.
    """

    def __init__(
        self,
        derived_from: Sequence[int],
        period_s: float,
        time_constants_s: Sequence[float] | Floats,
        speed_indices: Sequence[int] = (),
    ) -> None:
        self._derived_from, self._period_s = derived_from, period_s
        self._measured_indices = list_measured_indices(derived_from)
        self._speed_indices = speed_indices
        self._state = [
            nan if source < 0 or i in speed_indices else 0.0 for i, source in enumerate(derived_from)
        ]
        self._set_time_constants(time_constants_s)

    def load_law(self, law: ControlLaw) -> None:
        """Take the filters from `law`, and keep the current estimate."""
        self._set_time_constants(law.filter_s)

    def predict_state(self, measurements: Sequence[float]) -> list[float]:
        """Return the estimate that `measurements` would give, without changing the present one."""
        state = self._state.copy()
        prediction, self._state[:] = self.estimate_state(measurements, 1).copy(), state
        return prediction

    def get_state_space(self) -> EstimatorStateSpace:
        """The realization has one state per derived rate: z[k] = (1 - c) v[k-1] - (c / T) p[k-1]."""
        order = len(self._filters)
        identity = np.eye(order + len(self._measured_indices))  # every row below is a function of (z, y)
        estimate = np.zeros((len(self._derived_from), len(identity)))
        estimate[self._measured_indices] = identity[order:]
        update = np.zeros((order, len(identity)))
        for k, (i, source, coefficient) in enumerate(self._filters):
            feedthrough = coefficient / self._period_s * estimate[source]
            estimate[i] = identity[k] + feedthrough
            update[k] = (1 - coefficient) * estimate[i] - feedthrough
        return EstimatorStateSpace(
            A=update[:, :order], B_y=update[:, order:], B_u=None, C=estimate[:, :order], D=estimate[:, order:]
        )

    def _set_time_constants(self, time_constants_s: Sequence[float] | Floats) -> None:
        self._filters = [
            (i, source, compute_filter_coefficient(self._period_s, time_constants_s[i]))
            for i, source in enumerate(self._derived_from)
            if source >= 0
        ]
        self.estimate_state = self._compile_update()

    def _compile_update(self) -> Callable[[Sequence[float], int], list[float]]:
        """Generate `estimate_state` as straight-line Python. Only numbers enter the source."""
        lines = [f"T = {float(self._period_s)} * elapsed_ticks"]
        lines += [f"p{source} = x[{source}]" for source in sorted({source for _, source, _ in self._filters})]
        for k, i in enumerate(self._measured_indices):
            lines += [f"if isfinite(y[{k}]):", f"    x[{i}] = y[{k}]"]
            for speed in (speed for speed in self._speed_indices if self._derived_from[speed] == i):
                lines += [f"    if not isfinite(x[{speed}]):", f"        x[{speed}] = (y[{k}] - p{i}) / T"]
                lines += [f"elif isfinite(x[{speed}]):", f"    x[{i}] += x[{speed}] * T"]
        for i, source, coefficient in self._filters:
            lines += [f"q = (x[{source}] - p{source}) / T", "if isfinite(q):"]
            lines.append(f"    x[{i}] += {float(coefficient)} * (q - x[{i}])")
        return compile_function("estimate_state(y, elapsed_ticks)", [*lines, "return x"], x=self._state)

"""The base class of plants of which a bench lists only measurements, and the rates derived from them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import nan

from hil_drivers.control_law import Limits
from hil_drivers.plant import Vector
from hil_drivers.unwrapping import ReadingUnwrapper


class MeasuredPlant(ABC):
    """A Plant that inserts each derived rate into its measurements. It has no outputs until `reset` is called.

    Parameters
    ----------
    derived_from : For each listed state, the index of the state whose rate it is, or -1 if it is measured. A rate
        is the backward difference over one period, and 0 before the first step.
    period_s : The duration of a step.
    controls, disturbances : The inputs before the first step.
    wrap_limits : The bench's limits, if a measurement wraps. The outputs are unwrapped.
    """

    _outputs: list[float]

    def __init__(
        self,
        derived_from: Sequence[int],
        period_s: float,
        controls: Vector,
        disturbances: Vector,
        wrap_limits: Limits | None,
    ) -> None:
        self._output_count, self._period_s = len(derived_from), period_s
        self._initial_inputs, self._wrap_limits = (controls, disturbances), wrap_limits
        self._unwrapper = wrap_limits and ReadingUnwrapper(wrap_limits)
        self._rates = [(i, source) for i, source in enumerate(derived_from) if source >= 0]

    def reset(self) -> None:
        self._restart()
        self._resume_outputs(())

    def step(self, controls: Vector, disturbances: Vector) -> None:
        self._advance(controls, disturbances)
        outputs = self._compute_outputs(controls, disturbances)
        for i, source in self._rates:
            outputs[i] = (outputs[source] - self._outputs[source]) / self._period_s
        self._outputs = outputs

    def get_outputs(self) -> Vector:
        return self._outputs

    def close(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _restart(self) -> None:
        """Return to the initial state, at time 0."""

    @abstractmethod
    def _advance(self, controls: Vector, disturbances: Vector) -> None:
        """Advance by one period."""

    @abstractmethod
    def _measure(self, controls: Vector, disturbances: Vector) -> Vector | None:
        """Return the measured states, given the inputs of the last step; None if the plant has diverged."""

    def _resume_outputs(self, previous_outputs: Vector) -> None:
        """Compute the outputs of a state that was set. Those that wrap continue from `previous_outputs`, if given."""
        self._unwrapper = self._wrap_limits and ReadingUnwrapper(self._wrap_limits)
        if self._unwrapper and previous_outputs:
            self._unwrapper.unwrap_readings(
                [y for i, y in enumerate(previous_outputs) if i not in dict(self._rates)]
            )
        self._outputs = self._compute_outputs(*self._initial_inputs)

    def _compute_outputs(self, controls: Vector, disturbances: Vector) -> list[float]:
        measurements = self._measure(controls, disturbances)
        if measurements is None:
            return [nan] * self._output_count
        outputs = self._unwrapper.unwrap_readings(measurements) if self._unwrapper else list(measurements)
        for i, _ in self._rates:
            outputs.insert(i, 0.0)
        return outputs

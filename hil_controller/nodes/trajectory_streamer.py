"""Leads a rig to the start of its trajectory, and keeps its queue of trajectory rows filled."""

from collections.abc import Mapping, Sequence
from math import inf

import msgspec
import numpy as np

from hil_controller.control.reference import BRAKING_TICKS
from hil_controller.control.signal_layout import SignalLayout, State
from hil_controller.control.trajectory_stream import DEFAULT_CROSSOVER, SetpointChange, TrajectoryStream
from hil_controller.experiment.context import ExcitationSource, RigContext, RigCoroutine
from hil_controller.experiment.loop_model import SampleWindow, load_law_and_wait
from hil_controller.messages import DeploymentPlan
from hil_drivers.control_law import ControlLaw
from hil_drivers.errors import RigError
from hil_drivers.rig import Mode

# Of queued rows, which is also the latency of `hil set`; half of it outlasts a board's watchdog.
HORIZON_S = 0.3
MIN_HORIZON_TICKS = 4
STOPPING_TICKS = 4 * BRAKING_TICKS  # after which 2% of the reference's velocity remains


class TrajectoryStreamer:
    """Streams the `trajectory` of each state, and setpoint moves within each `acceleration`.

    Its "trajectory" events record the planned reference, for a rig that does not record it.
    """

    def __init__(
        self, context: RigContext, states: Sequence[State], schedule: Sequence[SetpointChange]
    ) -> None:
        self._context, self._states, self._schedule = context, states, schedule
        self._horizon_ticks = max(MIN_HORIZON_TICKS, context.convert_to_ticks(HORIZON_S))
        self._stream: TrajectoryStream | None = None
        self._start_tick = self._zero_tick = 0  # of the approach and of operate
        for state in states:
            if state.trajectory:  # a long table takes too long to prepare within a tick
                state.trajectory.evaluate(np.zeros(1))

    @property
    def progress(self) -> float:
        """The completed fraction of the approach."""
        duration = self._zero_tick - self._start_tick
        return min(1.0, (self._context.tick - self._start_tick) / duration) if duration else 0.0

    def run_approach(self, law: ControlLaw, plan: DeploymentPlan | None) -> RigCoroutine[None]:
        """Load `law` at the rig's position, and return at time 0 of the trajectory. The caller refills the queue."""
        context = self._context
        position = yield from self._measure_position(law)
        context.rig.set_reference(position)
        yield from load_law_and_wait(context, law)
        stream = self._create_stream(law, plan, position)
        self._start_tick, self._zero_tick = context.tick, context.tick - stream.next_tick
        while context.tick < self._zero_tick:
            yield min(self._zero_tick, context.tick + context.block_ticks)
            if context.state.mode is Mode.FALLBACK:
                name = self._states[context.state.fault_channel_index].name
                raise RigError(f"{name} came near its limit on the way to the start of the trajectory")

    def begin_operate(self, law: ControlLaw, targets: Mapping[str, float]) -> None:
        """Record the plan, and move to the `targets` that were commanded before operate.

        A controller under test has had no approach, and starts at time 0.
        """
        if not self._stream:
            stream, self._zero_tick = self._create_stream(law, None, law.setpoint), self._context.tick
            stream.skip_rows(-stream.next_tick)
        self._emit_plan([state.name for state in self._states], -inf)
        if targets:
            self.set_targets(targets)

    def refill_queue(self) -> float:
        """Queue the rows up to the horizon, and return the tick at which the next call is due."""
        context, stream = self._context, self._stream
        if not stream:
            return inf
        tick = context.tick - self._zero_tick
        if stream.next_tick < tick:
            stream.skip_rows(tick - stream.next_tick)
        if stream.next_tick <= tick + 3 * self._horizon_ticks // 4:
            context.rig.queue_trajectory(stream.take_rows(tick + self._horizon_ticks - stream.next_tick))
        return self._zero_tick + stream.next_tick - 3 * self._horizon_ticks // 4

    def load_law(self, law: ControlLaw) -> None:
        if self._stream:
            self._stream.load_law(law)

    def set_targets(self, targets: Mapping[str, float]) -> None:
        if self._stream:
            start_s = self._stream.next_tick / self._context.limits.rate_hz
            self._stream.set_targets(targets)
            self._emit_plan(list(targets), start_s)

    def stop_trajectory(self, source: ExcitationSource) -> RigCoroutine[None]:
        """Queue no more rows, and return when the reference is at rest. `source` continues the disturbances."""
        context, stream, self._stream = self._context, self._stream, None
        if stream:
            tick_count = self._zero_tick + stream.next_tick + STOPPING_TICKS - context.tick
            yield from context.stream_excitation(source, tick_count, lambda _: None)

    def _create_stream(
        self, law: ControlLaw, plan: DeploymentPlan | None, position: Sequence[float]
    ) -> TrajectoryStream:
        self._stream = TrajectoryStream(
            law,
            self._states,
            rate_hz=self._context.limits.rate_hz,
            crossover=plan.crossover if plan else DEFAULT_CROSSOVER,
            position=position,
            schedule=self._schedule,
            rest_ticks=self._horizon_ticks // 2,  # a link delivers the first rows too late
        )
        return self._stream

    def _measure_position(self, law: ControlLaw) -> RigCoroutine[list[float]]:
        """Return the setpoints of `law`, with the next reading for each regulated state."""
        context, layout = self._context, SignalLayout(tuple(self._states))
        window = SampleWindow(context, 1)
        while not len(window.rows):
            yield context.tick + 1
            window.append_frames()
        position = list(law.setpoint)
        for i, reading in zip(layout.feedback_indices, window.rows[-1].tolist()):
            if self._states[i].is_regulated:
                position[i] = reading
        return position

    def _emit_plan(self, names: Sequence[str], start_s: float) -> None:
        """Record the pieces that start at or after `start_s`, and the trajectory's tick at the latest sample."""
        assert self._stream
        pieces = {
            state.name: [
                piece for piece in pieces if piece[0] >= start_s and piece[1] is not state.trajectory
            ]
            for state, pieces in zip(self._states, self._stream.pieces)
            if state.name in names
        }
        self._context.emit_event(
            "trajectory",
            "the reference was planned",
            sample=self._context.sample_count - 1,
            tick=self._context.tick - 1 - self._zero_tick,
            pieces=msgspec.to_builtins(pieces),
        )

"""The interface between a rig and the coroutines that run an experiment on it.

A coroutine is a generator. It yields the tick until which it sleeps, and may be resumed earlier.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hil_controller.common.arrays import Floats
from hil_drivers.control_law import Limits
from hil_drivers.rig import Mode, Rig, RigSamples, RigStatus

type RigCoroutine[T] = Generator[int, None, T]
# Maps seconds since the start of streaming to rows for `Rig.queue_excitation`.
type ExcitationSource = Callable[[Floats], Floats]

# Yielded in place of a tick: resume after the next one, with no new frames, since taking them is slow.
NEXT_TICK = -1
MIN_DIVIDED_POLL_TICKS = 50  # a coroutine that polls more often needs the latest sample
QUEUED_BLOCK_COUNT = 2  # blocks of excitation queued ahead, so that one late poll does not empty the queue


@dataclass
class RigContext:
    """The state that the plant node shares with its coroutines. The node updates it before it resumes one."""

    rig: Rig
    limits: Limits
    block_ticks: int  # between two polls of the rig
    state: RigStatus
    frames: RigSamples  # since the coroutine last yielded
    # The work of a poll is spread over several ticks, since it is longer than one.
    divides_polls: bool = False
    tick: int = 0  # periods elapsed, including missed ones
    sample_count: int = 0
    pending_events: list[tuple[str, str, dict[str, Any]]] = field(default_factory=list)  # kind, text and data
    pending_jobs: list[Callable[[], Any]] = field(default_factory=list)
    job_results: list[Any] = field(default_factory=list)

    @property
    def complete_rows(self) -> Floats:
        """The rows of `frames` in which no value was lost."""
        values: Floats = self.frames.values[np.isfinite(self.frames.values).all(axis=1)]
        return values

    def convert_to_ticks(self, seconds: float) -> int:
        return round(seconds * self.limits.rate_hz)

    def emit_event(self, kind: str, text: str, **data: Any) -> None:
        """Queue an event, which the node publishes."""
        self.pending_events.append((kind, text, data))

    def wait_ticks(self, tick_count: int) -> RigCoroutine[None]:
        end_tick = self.tick + tick_count
        while self.tick < end_tick:
            yield min(end_tick, self.tick + self.block_ticks)

    def run_in_background[T](self, job: Callable[[], T]) -> RigCoroutine[T]:
        """Return the result of `job`, which the node runs outside the control loop."""
        self.pending_jobs.append(job)
        result: T = yield from self.wait_for_job()
        return result

    def wait_for_job(self) -> RigCoroutine[Any]:
        while not self.job_results:
            yield self.tick + self.block_ticks
        return self.job_results.pop()

    def stream_excitation(
        self,
        source: ExcitationSource,
        tick_count: int,
        on_poll: Callable[[int], int | None],
        *,
        until_fallback: bool = False,
        poll_ticks: int | None = None,
    ) -> RigCoroutine[None]:
        """Keep the rig's excitation queue filled from `source` for `tick_count` ticks.

        `on_poll` receives the elapsed ticks at each poll, and may return the elapsed ticks at which its next call is
        due. With `until_fallback`, nothing more is queued once the rig is in fallback mode. `poll_ticks`
        replaces `block_ticks`, for a faster reaction.
        """
        start = queued_until = self.tick
        poll_ticks = poll_ticks or self.block_ticks
        end = start + tick_count
        while self.tick < end:
            due = on_poll(self.tick - start)
            queued_until = max(queued_until, self.tick)
            horizon = min(end, self.tick + QUEUED_BLOCK_COUNT * poll_ticks)
            if horizon > queued_until:
                times_s = np.arange(queued_until - start, horizon - start) / self.limits.rate_hz
                is_divided = self.divides_polls and queued_until - self.tick >= MIN_DIVIDED_POLL_TICKS
                if is_divided:
                    yield NEXT_TICK
                rows = source(times_s)
                if is_divided:
                    yield NEXT_TICK
                self.rig.queue_excitation(rows)
                queued_until = horizon
            yield min(end, self.tick + poll_ticks, end if due is None else start + due)
            if until_fallback and self.state.mode is Mode.FALLBACK:
                end = queued_until

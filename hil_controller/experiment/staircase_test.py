"""Finds the edge of a dead zone that lies behind a lag, which passes too little of a dither or a multisine."""

from collections.abc import Callable

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.experiment.context import RigContext, RigCoroutine
from hil_controller.experiment.governor import REDUCTION_THRESHOLD
from hil_controller.experiment.pulse_test import TARGET_UTILIZATION, OperatingEnvelope
from hil_drivers.rig import Mode

STEP_COUNT = 64  # up to the largest amplitude; the last step bounds the motion beyond the edge
BACKOFF_STEP_COUNT = 2  # from the step at which the state has clearly moved, to one at which it rests


def find_dead_zone_edge(
    context: RigContext,
    envelope: OperatingEnvelope,
    get_state: Callable[[], Floats],
    index: int,
    direction: float,
    step: Floats,
    step_ticks: int,
) -> RigCoroutine[Floats | None]:
    """Return the largest offset of the inputs that does not yet move the state `index` in `direction`, or None.

    The offset rises by `step` every `step_ticks`, and then falls likewise. It is applied as excitation, so the guard
    removes it.
    """

    def climb_staircase(signed_step: Floats) -> RigCoroutine[Floats | None]:
        start, start_tick = get_state(), context.tick

        def compute_offsets(times_s: Floats) -> Floats:
            return np.outer(1 + times_s * context.limits.rate_hz // step_ticks, signed_step)

        for resume_tick in context.stream_excitation(
            compute_offsets, STEP_COUNT * step_ticks, lambda _: None
        ):
            yield resume_tick
            state = get_state()
            utilization = envelope.compute_utilization(state[None], start, start)
            if context.state.mode is not Mode.RUNNING or utilization.max() > REDUCTION_THRESHOLD:
                return None
            if utilization[index] > TARGET_UTILIZATION:
                step_count = max(0, 1 + (context.tick - start_tick) // step_ticks - BACKOFF_STEP_COUNT)
                return step_count * signed_step if direction * (state - start)[index] > 0 else None
        return None

    for sign in 1, -1:
        if (offset := (yield from climb_staircase(sign * step))) is not None:
            return offset
        yield from context.wait_ticks(STEP_COUNT * step_ticks // 8)
    return None

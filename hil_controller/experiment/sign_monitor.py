"""Checks the sign of the exploration feedback during a batch.

Data cannot exclude a right-half-plane zero that is slower than their duration. A loop that ignores one holds its
setpoint while its control diverges, so the model is fitted again whenever the mean control has drifted.
"""

from functools import partial

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.experiment.context import RigContext, RigCoroutine
from hil_controller.experiment.stage_design import StageDesign, StageDesigner

AVERAGED_TICKS = 400  # of the control; the feedback cancels most of a slower excitation
MAX_DRIFT_FRACTION = 0.15  # of its distance from rest: several checks in each time constant of the zero
MAX_FITTED_TICKS = 16_000  # bounds the time of a fit


class SignMonitor:
    """`rows` are the rig's samples before the first batch, and `design` has the feedback that runs in it."""

    def __init__(
        self, context: RigContext, designer: StageDesigner, design: StageDesign, rows: Floats
    ) -> None:
        self._context, self._designer, self._design = context, designer, design
        self._blocks, self._new_row_count = [rows], 0
        self._checked_effort, self._is_job_pending = designer.compute_effort(rows[-AVERAGED_TICKS:]), False

    def poll(self) -> bool:
        """Take the latest samples, and return whether a fit has just refuted the sign."""
        context = self._context
        self._blocks.append(context.complete_rows)
        self._new_row_count += len(self._blocks[-1])
        if self._is_job_pending:
            self._is_job_pending = not context.job_results
            return not self._is_job_pending and bool(context.job_results.pop())
        if self._new_row_count >= AVERAGED_TICKS:
            rows = np.vstack(self._blocks)[-MAX_FITTED_TICKS:]
            effort = self._designer.compute_effort(rows[-self._new_row_count :])
            self._blocks, self._new_row_count = [rows], 0
            if effort > (1 + MAX_DRIFT_FRACTION) * self._checked_effort:
                self._checked_effort, self._is_job_pending = effort, True
                context.pending_jobs.append(partial(self._is_refuted, rows))
        return False

    def discard_job(self) -> RigCoroutine[None]:
        """Wait for a pending fit, whose result the next background job would otherwise receive."""
        if self._is_job_pending:
            self._is_job_pending = False
            yield from self._context.wait_for_job()

    def _is_refuted(self, rows: Floats) -> bool:
        return self._designer.is_refuted(self._design, self._designer.fit_response(rows))

"""The return value of `run`, `deploy` and `learn`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import Policy
from hil_controller.storage.run_reader import Run
from hil_drivers.errors import EXIT_FAULT, EXIT_REJECTED, EXIT_SUCCESS


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]  # what --json prints: a RunSummary with the back end's keys, or a LearningSummary
    policy: Policy | None  # also a rejected one; see its verdict
    run: Run | None = None

    @property
    def accepted(self) -> bool:
        return bool(self.summary["accepted"])

    @property
    def reason(self) -> str | None:
        """Why the policy was not accepted."""
        reason: str | None = self.summary["reason"]
        return reason

    @property
    def gain(self) -> Floats | None:
        """K of u = -K x, with a row for each control and a column for each state."""
        return None if self.summary["gain"] is None else np.array(self.summary["gain"])

    @property
    def passed(self) -> bool:
        return self.exit_code == EXIT_SUCCESS

    @property
    def exit_code(self) -> int:
        if self.summary.get("fault"):
            return EXIT_FAULT
        is_usable = self.accepted or self.summary.get("unverified")
        return EXIT_SUCCESS if is_usable and self.summary.get("passed", True) else EXIT_REJECTED


class RunInterrupted(KeyboardInterrupt):
    """A signal ended the run. The outputs are safe, and the run directory has its summary."""

    def __init__(self, result: Result, signal_number: int) -> None:
        super().__init__()
        self.result, self.signal_number = result, signal_number

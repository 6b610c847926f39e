"""The state of a running bench, as `hil status` and a handle report it."""

from msgspec import Struct


class LiveStatus(Struct, frozen=True, kw_only=True):
    """The defaults are those of a run whose plant node is not running."""

    phase: str  # "starting", or one of `messages.Phase`
    time: float = 0.0  # seconds since the start of the run
    progress: float = 0.0  # through the phase, from 0 to 1
    mode: str = "idle"  # of the control step: idle, running, fallback or stopped
    policy_version: int = 0  # 0 is the fallback law
    ticks: int = 0
    missed: int = 0
    samples: int = 0  # of each channel
    values: dict[str, float] = {}  # by channel or derived state; NaN if there is no recent sample
    setpoints: dict[str, float] = {}
    fault: str | None = None

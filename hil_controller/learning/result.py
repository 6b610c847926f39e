"""The results of learning. Nodes import this module, so it must not import scipy or the pipeline."""

from msgspec import Struct

from hil_controller.control.policy import Policy, PolicyMargins
from hil_controller.control.problem import ClockCorrection
from hil_controller.messages import Message
from hil_drivers.control_law import Row

type Curve = tuple[float | None, ...]  # None where the value is not finite, which JSON cannot store
type ComplexNumbers = tuple[tuple[float, float], ...]  # real and imaginary parts


class ProcessModel(Struct, frozen=True, kw_only=True):
    """G(s) = gain exp(-dead_time s) / (s^integrator_count * denominator(s)), with denominator(0) = 1."""

    gain: float
    dead_time: float  # seconds
    integrator_count: int  # 0 or 1
    denominator: Row  # of first or second order, highest power first
    error: float  # maximum relative deviation from the full model in the excited band


class TransferSummary(Struct, frozen=True, kw_only=True):
    """The transfer function from one control to one sensor, in the rig's units."""

    output: str
    control: str
    dc_gain: float | None  # None if the plant integrates, within what the record can show
    dc_gain_std: float | None  # over the model ensemble
    zeros: ComplexNumbers  # rad/s
    dead_time: float  # seconds
    dead_time_std: float
    process_model: ProcessModel | None  # if a first-order or second-order form fits


class ModelSummary(Struct, frozen=True, kw_only=True):
    """The identified model, linearized at the setpoint. This is the summary's `model`."""

    order: int
    fit: dict[str, float]  # 1 - NRMSE on held-out data, by sensor
    delay: dict[str, float]  # seconds from each control to the earliest sensor
    poles: ComplexNumbers  # rad/s
    transfers: tuple[TransferSummary, ...] = ()
    units: dict[str, str] = {}  # of the channels that declare one
    noise: dict[str, float] = {}  # RMS, by sensor
    friction: dict[str, float] = {}  # Coulomb friction, by control and in its unit
    nonlinear_controls: tuple[str, ...] = ()  # those with a static input nonlinearity
    excited_band: dict[str, tuple[float, float]] = {}  # Hz, by control: where the model's error is below 50%


class ValidationPlot(Struct, frozen=True, kw_only=True):
    """Measured and simulated outputs on held-out data, by channel."""

    times: Curve  # seconds
    measured: dict[str, Curve]
    simulated: dict[str, Curve]
    inputs: dict[str, Curve]
    horizon: float | None  # of the prediction, in seconds; None for a free simulation


class BodeCurve(Struct, frozen=True, kw_only=True):
    """A frequency response on `AnalysisPlots.frequencies`."""

    output: str
    input: str
    gain: Curve  # magnitude, not dB
    phase: Curve  # degrees, unwrapped
    uncertainty: Curve = ()  # bound on |G_true - G|, in the unit of `gain`; None where the data give no bound


class StepResponse(Struct, frozen=True, kw_only=True):
    """A predicted closed-loop response on the linear model, as deviations from the initial equilibrium."""

    kind: str  # "setpoint" or "load"
    channel: str  # the state whose setpoint steps, or the control at which the load enters
    controller: str  # "learned" or "start"
    amplitude: float  # of the step, in the channel's unit
    times: Curve  # seconds
    outputs: dict[str, Curve]
    controls: dict[str, Curve]


class AnalysisPlots(Struct, frozen=True, kw_only=True):
    """The data of the report's model and loop figures. The loop's fields are empty if there is no policy."""

    validation: ValidationPlot | None = None
    frequencies: Curve = ()  # Hz
    plant: tuple[BodeCurve, ...] = ()  # from each control to each sensor, in the rig's units
    loop: tuple[BodeCurve, ...] = ()  # L, broken at one control at a time
    sensitivity: Curve = ()  # the largest singular value of S at the plant's input
    steps: tuple[StepResponse, ...] = ()


class LearningResult(
    Struct,
    frozen=True,
    kw_only=True,
    rename={"needs_more_data": "wants_data", "clock_corrections": "shifts", "diagnostics": "figures"},
):
    """The result of one learning call. `accepted` and `reason` equal those of `policy.verdict`."""

    accepted: bool  # the policy passed the gate
    reason: str | None = None  # why it is not accepted, with a hint
    is_unverified: bool = False  # the gate was disabled, so the policy is neither accepted nor rejected
    needs_more_data: bool = False  # longer or stronger excitation may resolve the rejection
    policy: Policy | None = None  # also present after a rejection, if synthesis found a solution
    improves: bool = True  # False if the running policy is as good, within the estimation error
    clock_corrections: dict[str, ClockCorrection] = {}  # of the last recording, by channel
    weights: tuple[Row, ...] = ()  # after each policy iteration
    diagnostics: dict[str, float] = {}
    # These are also present after a rejection, as far as the stages got.
    model: ModelSummary | None = None
    margins: PolicyMargins | None = None
    pid: dict[str, dict[str, str | float]] = {}  # by control, with `design.structure = "pid"`
    plots: AnalysisPlots | None = None

    @property
    def is_usable(self) -> bool:
        """Whether the run may use the policy. Only a simulated plant allows the gate to be disabled."""
        return self.accepted or self.is_unverified


class BatchResult(
    Message,
    frozen=True,
    kw_only=True,
    tag="lesson",
    rename={
        "result": "outcome",
        "sync_offsets": "probed",
        "is_deployed": "pushed",
        "first_seq": "first",
        "end_seq": "end",
        "duration_s": "seconds",
    },
):
    """The learner node's result for one batch of samples."""

    batch: int
    result: LearningResult  # its clock corrections include those from the sync exchanges
    sync_offsets: dict[
        str, float
    ] = {}  # the part of each offset that the sync exchanges measured, in seconds
    is_deployed: bool
    first_seq: int = 0  # the batch has the samples with first_seq <= seq < end_seq
    end_seq: int = 0
    duration_s: float  # of the data
    comparison: LearningResult | None = None  # of `learning.compare`, on the same data and without the gate

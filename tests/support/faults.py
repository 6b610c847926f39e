"""A servo and a DC converter with PID policies and fault thresholds, in closed loops into which tests inject faults."""

from functools import cache
from math import copysign

import numpy as np
from msgspec.structs import replace
from scipy.linalg import expm

from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.policy import PolicyMargins
from hil_controller.control.signal_layout import Control, State
from hil_controller.synthesis.fault_thresholds import SignalProperties, design_fault_thresholds
from hil_drivers.rig import Mode
from support.boards import create_random_policy

RATE_HZ, ANGLE_LIMIT, MAX_VOLTS = 200.0, 3.0, 10.0
DAMPING, ACCELERATION_PER_VOLT = 20.0, 10.0  # angle'' = -DAMPING angle' + ACCELERATION_PER_VOLT volts
ENCODER_STEP = 2.0**-9  # exact in float32
FAULT_TICK, SETPOINT_STEP_TICK = 400, 500

# For each fault, the expected cause of the stop.
FAULT_CAUSES = {
    "frozen": "frozen",
    "unplugged": "jump",
    "rail": "jump",
    "jump": "jump",
    "reversed_sensor": "jump",
    "reversed_leads": "wrong_way",
    "stalled": "frozen",
    "stalled_with_noise": "no_response",
    "runaway": "wrong_way",
    "delay": "oscillation",
}


def create_servo_model():
    zero = np.zeros(1)
    A, B = np.array([[0.0, 1.0], [0.0, -DAMPING]]), np.array([[0.0], [ACCELERATION_PER_VOLT]])
    return StateSpaceModel(A, B, np.eye(1, 2), zero, zero, zero, zero, np.zeros(2))


@cache
def create_servo_policy(has_model=True):
    policy = replace(
        create_random_policy(0, n=2, m=1, terms=0),
        rate=RATE_HZ,
        states=(
            State(name="angle", limit=(-ANGLE_LIMIT, ANGLE_LIMIT), setpoint=0.5, setpoint_range=(-2.0, 2.0)),
            State(name="speed", rate_of="angle", derived=True),
        ),
        controls=(Control(name="volts", limit=(-MAX_VOLTS, MAX_VOLTS)),),
        bias=(0.0,),
        gain=((60.0, 2.0),),
        integral_gain=((200.0, 0.0),),
        start_gain=((0.0, 0.0),),
        slew=(None, None),
    )
    if not has_model:
        return policy
    margins = PolicyMargins(peak_sensitivity=1.4, gain_margin=8.0, phase_margin=60.0, bandwidth=4.0)
    signals = SignalProperties(
        noise_rms=np.array([ENCODER_STEP / 12**0.5]),
        quantization_step=np.array([ENCODER_STEP]),
        friction=np.zeros(1),
        output_widths=np.array([2 * ANGLE_LIMIT]),
        control_widths=np.array([2 * MAX_VOLTS]),
    )
    policy = replace(policy, margins=margins)
    return replace(policy, fault_thresholds=design_fault_thresholds(policy, create_servo_model(), signals))


def create_drifting_servo_policy():
    """Return the servo's policy for a constant load of -1 V, as if its friction were too small to limit a drift."""
    policy = create_servo_policy()
    return replace(
        policy, bias=(1.0,), fault_thresholds=(replace(policy.fault_thresholds[0], can_drift=True),)
    )


class Servo:
    """The plant and its encoder. `fault` starts at FAULT_TICK; `load` and `stiction` are in volts."""

    def __init__(self, fault=None, gain=1.0, stiction=0.0):
        self.angle, self.speed, self.load, self.peak_angle = 0.5, 0.0, 0.0, 0.0
        self._fault, self._gain, self._stiction = fault, gain, stiction
        self._reading, self._history, self._rng = 0.5, [], np.random.default_rng(0)

    @property
    def _active_fault(self):
        return self._fault if len(self._history) >= FAULT_TICK else None

    def read_angle(self):
        reading = round(self.angle / ENCODER_STEP) * ENCODER_STEP
        self._reading = {
            "frozen": self._reading,
            "unplugged": 0.0,
            "rail": 2 * ANGLE_LIMIT,
            "jump": reading + 1.0,
            "reversed_sensor": -reading,
            "stalled_with_noise": reading + ENCODER_STEP * int(self._rng.integers(2)),
        }.get(self._active_fault, reading)
        return self._reading

    def apply_volts(self, volts, is_stopped=False):
        """Advance by one tick. The safe output overrides an actuator fault."""
        fault = None if is_stopped else self._active_fault
        self._history.append(volts)
        # The delay starts in mid-motion. At rest, a delay beyond the timeout looks like a frozen sensor.
        delayed = self._history[-13 if len(self._history) > SETPOINT_STEP_TICK + 20 else -1]
        overrides = {"reversed_leads": -volts, "runaway": MAX_VOLTS, "delay": delayed}
        drive = self._gain * overrides.get(fault, volts) + self.load
        if fault in ("stalled", "stalled_with_noise") or (not self.speed and abs(drive) <= self._stiction):
            self.speed = 0.0
            return
        friction = copysign(self._stiction, self.speed or drive)
        speed = self.speed + (ACCELERATION_PER_VOLT * (drive - friction) - DAMPING * self.speed) / RATE_HZ
        self.speed = 0.0 if self._stiction and speed * self.speed < 0 else speed
        self.angle += self.speed / RATE_HZ
        self.peak_angle = max(self.peak_angle, abs(self.angle))


def run_servo(servo, controller, tick_count=2500, setpoints=None, loads=None):
    """Run a `PolicyController` until 100 ticks after a stop. Return (setpoint or None, reading, volts) by tick."""
    setpoints = {SETPOINT_STEP_TICK: 1.0} if setpoints is None else setpoints
    rows = []
    for tick in range(tick_count):
        if tick in setpoints:
            controller.set_reference({"angle": setpoints[tick]})
        servo.load = (loads or {}).get(tick, servo.load)
        reading = servo.read_angle()
        rows.append((setpoints.get(tick), reading, volts := float(controller.step([reading])[0])))
        if controller.mode is Mode.STOPPED:
            for _ in range(100):
                servo.apply_volts(volts, is_stopped=True)
            break
        servo.apply_volts(volts)
    return rows


CONVERTER_RATE_HZ, CONVERTER_LIMITS_V = 5000.0, (-3.0, 24.0)
SUPPLY_V, ADC_STEP_V, ADC_NOISE_V = 30.0, 2.0**-8, 0.004
CONVERTER_A, CONVERTER_B = np.array([[0.0, 1.0], [-2.5e5, -120.0]]), np.array([[0.0], [2.5e5 * SUPPLY_V]])


@cache
def create_converter_policy():
    """Return a PID policy for a DC converter whose LC filter rings at 80 Hz, with a noisy voltage sensor."""
    zero, servo_policy = np.zeros(1), create_servo_policy()
    policy = replace(
        servo_policy,
        rate=CONVERTER_RATE_HZ,
        states=(
            State(name="voltage", limit=CONVERTER_LIMITS_V, setpoint=12.0, setpoint_range=(5.0, 22.0)),
            State(name="slope", rate_of="voltage", derived=True),
        ),
        controls=(Control(name="duty", limit=(0.0, 1.0)),),
        bias=(0.4,),
        gain=((0.03, 1e-4),),
        integral_gain=((10.0, 0.0),),
        filters=(0.0, 1e-4),
        slew=(1000.0, None),
        margins=replace(servo_policy.margins, bandwidth=150.0),
    )
    model = StateSpaceModel(CONVERTER_A, CONVERTER_B, np.eye(1, 2), zero, zero, zero, zero, np.zeros(2))
    signals = SignalProperties(
        zero + ADC_NOISE_V, zero + ADC_STEP_V, zero, np.diff(CONVERTER_LIMITS_V), np.ones(1)
    )
    return replace(policy, fault_thresholds=design_fault_thresholds(policy, model, signals))


def run_converter(step, fault=None, gain=1.0, tick_count=2500):
    """Run `step(reading)`, which returns the duty cycle. Return the true voltages, readings and duty cycles."""
    transition = expm(np.block([[CONVERTER_A, gain * CONVERTER_B], [np.zeros((1, 3))]]) / CONVERTER_RATE_HZ)
    state, rows = np.array([12.0, 0.0, 0.0]), []
    for tick, noise in enumerate(np.random.default_rng(0).normal(0.0, ADC_NOISE_V, tick_count)):
        faulty_values = {"unplugged": 0.0, "frozen": 12.0, "detached": 11.98 + noise}
        value = faulty_values[fault] if fault and tick >= FAULT_TICK else state[0] + noise
        reading = round(value / ADC_STEP_V) * ADC_STEP_V
        state[2] = step(reading)
        rows.append((state[0], reading, state[2]))
        state = transition @ state
    return np.array(rows).T

"""The contract of the Rig protocol, on every implementation. Add a new one to RIG_FACTORIES."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import get_protocol_members

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.backends.replay import ReplayRig
from hil_controller.backends.serial_node import LockstepRig
from hil_controller.simulation.channel_model import ChannelModel
from hil_controller.simulation.rig import HostLoopRig, SimulationConfig
from hil_drivers.capabilities import Capabilities
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.plants.models import MotorModel
from hil_drivers.rig import Mode, Rig
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.rig import ChannelMap, SerialRig
from support.agents import create_multi_agent_rig
from support.boards import VirtualPort, create_constant_law, create_motor_limits, requires_compiler

START_NS = 5_000_000_000
CONTROL_TOLERANCE = 2e-3  # a serial board receives its excitation as int16


@dataclass
class RigHarness:
    """A rig with the arguments of `arm`. `sleep` advances the time of a device that has its own clock."""

    rig: Rig
    limits: Limits
    fallback_law: ControlLaw
    sleep: Callable[[int], None] = lambda duration_ns: None
    transient_ticks: int = 300  # for an upload to finish and for the bumpless transfer to decay
    now_ns: int = START_NS

    @property
    def period_ns(self):
        return round(1e9 / self.limits.rate_hz)

    def arm(self):
        self.rig.arm(self.limits, self.fallback_law, self.now_ns)
        return self.run_ticks(50)

    def run_ticks(self, count):
        for _ in range(count):
            self.sleep(self.period_ns)
            self.now_ns += self.period_ns
            status = self.rig.poll(self.now_ns)
        return status

    def load_constant_law(self, value, version=1):
        law = self.fallback_law
        zero_gain = tuple((0.0,) * len(row) for row in law.gain)
        self.rig.load_law(replace(law, version=version, bias=(value,) * len(law.bias), gain=zero_gain))

    def take_controls(self):
        measurement_count = sum(source < 0 for source in self.limits.derived_from)
        return self.rig.take_samples().values[
            :, measurement_count : measurement_count + len(self.limits.safe)
        ]


def create_motor_harness(rig, **options):
    limits = create_motor_limits(angle=100.0)
    return RigHarness(rig, limits, create_constant_law(0.0, limits=limits), **options)


def create_simulation_config():
    return SimulationConfig(
        plant=MotorModel(),
        initial=(0.0, 0.0),
        rate=1000.0,
        seed=0,
        virtual=True,
        states=(ChannelModel(name="angle"), ChannelModel(name="speed")),
        controls=(ChannelModel(name="volts"),),
        disturbances=(),
    )


def create_host_loop_harness():
    return create_motor_harness(HostLoopRig(create_simulation_config()))


def create_lockstep_harness():
    return create_motor_harness(LockstepRig(create_simulation_config(), BoardConnection(VirtualPort())))


def create_serial_harness():
    port = VirtualPort(overrides={"states.angle.limit": 100.0})
    rig = SerialRig(BoardConnection(port), ChannelMap((0,), (0,)), 1000.0)
    return create_motor_harness(rig, sleep=port.sleep)


def create_replay_harness():
    times_s = np.arange(5000) * 1e-3
    values = np.column_stack([np.sin(times_s), np.cos(times_s)])
    channel_models = ChannelModel(name="angle"), ChannelModel(name="volts")
    return create_motor_harness(ReplayRig(times_s, values, channel_models, 0))


def create_multi_agent_harness():
    """The rig fails after 240 ticks without a command from an agent, so each test must be shorter."""
    return RigHarness(*create_multi_agent_rig(), transient_ticks=5)


RIG_FACTORIES = [
    pytest.param(create_host_loop_harness, id="host_loop"),
    pytest.param(create_lockstep_harness, id="lockstep", marks=requires_compiler),
    pytest.param(create_serial_harness, id="serial", marks=requires_compiler),
    pytest.param(create_replay_harness, id="replay"),
    pytest.param(create_multi_agent_harness, id="multi_agent"),
]


@pytest.fixture(params=RIG_FACTORIES)
def harness(request):
    return request.param()


def assert_controls_equal(harness, expected):
    """Check the latest controls. A rig that does not respond to control only has to keep running."""
    controls = harness.take_controls()[-1]
    if harness.rig.get_capabilities().responds_to_control:
        assert controls == pytest.approx(np.broadcast_to(expected, controls.shape), abs=CONTROL_TOLERANCE)


def test_rig_has_every_protocol_member(harness):
    assert [name for name in get_protocol_members(Rig) if not hasattr(harness.rig, name)] == []
    assert harness.rig.poll_period_ns > 0


def test_capabilities_are_constant_and_describe_samples(harness):
    capabilities = harness.rig.get_capabilities()
    assert isinstance(capabilities, Capabilities)
    harness.arm()
    samples = harness.rig.take_samples()
    assert harness.rig.get_capabilities() == capabilities
    assert (samples.ground_truth is not None) == capabilities.has_ground_truth
    assert hasattr(harness.rig, "apply_fault") == capabilities.supports_value_faults
    assert not (capabilities.is_hardware and capabilities.supports_virtual_time)


def test_armed_rig_runs_fallback_law_at_configured_rate(harness):
    first_status = harness.arm()
    assert (first_status.mode, first_status.version, first_status.cause) == (Mode.RUNNING, 0, "")
    status = harness.run_ticks(100)
    assert status.tick_count - first_status.tick_count == 100
    assert (status.missed_tick_count, status.lost_sample_count, status.fault_channel_index) == (0, 0, -1)


def test_each_tick_is_returned_once_with_timestamp(harness):
    harness.arm()
    first = harness.rig.take_samples()
    status = harness.run_ticks(50)
    second = harness.rig.take_samples()
    times_ns = np.concatenate([first.times_ns, second.times_ns])
    assert times_ns.dtype == np.int64
    assert status.tick_count - len(times_ns) in (0, 1)
    assert set(np.diff(times_ns)) == {harness.period_ns}
    assert times_ns[-1] == pytest.approx(harness.now_ns, abs=5 * harness.period_ns)
    assert second.values.shape == (50, first.values.shape[1])
    assert len(harness.rig.take_samples().times_ns) == 0
    harness.rig.stop()
    times_ns = np.concatenate([times_ns, harness.rig.take_samples().times_ns])
    assert len(times_ns) >= status.tick_count
    assert set(np.diff(times_ns)) == {harness.period_ns}


def test_loaded_law_becomes_active(harness):
    harness.arm()
    harness.load_constant_law(0.25, version=3)
    status = harness.run_ticks(harness.transient_ticks)
    assert (status.mode, status.version) == (Mode.RUNNING, 3)
    assert_controls_equal(harness, 0.25)


def test_set_reference_keeps_rig_running(harness):
    harness.arm()
    harness.rig.set_reference([0.1] + [0.0] * (len(harness.limits.derived_from) - 1))
    assert harness.run_ticks(50).mode is Mode.RUNNING


def test_each_excitation_row_is_applied_for_one_tick(harness):
    harness.arm()
    harness.load_constant_law(0.0)
    harness.run_ticks(harness.transient_ticks)
    harness.take_controls()
    rows = np.tile(np.linspace(0.2, 0.4, 40)[:, None], len(harness.limits.safe))
    harness.rig.queue_excitation(rows)
    harness.run_ticks(150)
    controls = harness.take_controls()
    if harness.rig.get_capabilities().responds_to_control:
        assert controls[controls[:, 0] > 0.1] == pytest.approx(rows, abs=CONTROL_TOLERANCE)
        assert controls[-1] == pytest.approx(0.0, abs=CONTROL_TOLERANCE)


def test_external_command_persists_until_replaced(harness):
    harness.arm()
    harness.load_constant_law(0.25)
    harness.run_ticks(harness.transient_ticks)
    for value in 0.5, -0.125:
        harness.rig.set_external_command([value] * len(harness.limits.safe))
        harness.run_ticks(50)
        assert_controls_equal(harness, 0.25 + value)


def test_controls_saturate_at_limits(harness):
    harness.arm()
    harness.rig.set_external_command([1e6] * len(harness.limits.safe))
    harness.run_ticks(10)
    assert_controls_equal(harness, harness.limits.control_high)


def test_stop_is_idempotent_and_records_safe_controls(harness):
    harness.arm()
    harness.load_constant_law(0.25)
    harness.run_ticks(harness.transient_ticks)
    harness.rig.stop()
    harness.rig.stop()
    assert_controls_equal(harness, harness.limits.safe)

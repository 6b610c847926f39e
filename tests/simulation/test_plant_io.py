import pytest

from hil_controller.simulation.channel_model import ChannelModel, UniformQuantizer
from hil_controller.simulation.plant_io import PlantIo
from hil_drivers.plants.models import LinearPlantModel


def create_integrator_io(actuator, input_gains=(1.0,), initial_state=0.0):
    """x' = gain u + d with a period of 1 s, and one plant per gain."""
    models = [LinearPlantModel(((0.0,),), ((gain,),), ((1.0,),)) for gain in input_gains]
    return PlantIo(
        [model.create_plant(1.0, [initial_state], [0.0], [0.0]) for model in models],
        state_channels=[ChannelModel(name="x")],
        measured_indices=[0],
        control_channels=[actuator],
        disturbance_channels=[ChannelModel(name="d")],
        initial_controls=[0.0],
        period_s=1.0,
        seed=0,
        control_limits=([-3.0], [3.0]),
    )


def run_tick(io, command):
    controls = io.write_controls([command])
    assert io.advance()
    return pytest.approx([*controls, *io.read_sensors()])


def test_actuator_is_quantized_limited_and_then_delayed():
    io = create_integrator_io(ChannelModel(name="u", latency=1.0, quantizer=UniformQuantizer(2.0)))
    assert run_tick(io, 1.5) == [2.0, 0.0, 0.0]
    assert run_tick(io, 3.0) == [3.0, 2.0, 0.0]


def test_lost_command_repeats_the_last_one():
    io = create_integrator_io(ChannelModel(name="u"))
    run_tick(io, 1.0)
    io.apply_fault(ChannelModel(name="u", loss=1.0))
    assert run_tick(io, -2.0) == [1.0, 2.0, 0.0]


def test_change_plant_keeps_the_state():
    io = create_integrator_io(ChannelModel(name="u"), input_gains=(1.0, 10.0))
    run_tick(io, 1.0)
    io.change_plant()
    io.disturbances = [0.5]
    assert run_tick(io, 1.0) == [1.0, 11.5, 0.5]


def test_diverged_plant_is_not_advanced():
    io = create_integrator_io(ChannelModel(name="u"), initial_state=1e13)
    io.write_controls([1.0])
    assert not io.advance()
    assert list(io.outputs) == [1e13]

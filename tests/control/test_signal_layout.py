from hil_controller.control.signal_layout import Channel, Control, SignalLayout, State, list_measured_indices

LAYOUT = SignalLayout(
    states=(
        State(name="acceleration", rate_of="speed", derived=True),
        State(name="angle"),
        State(name="speed", rate_of="angle", derived=True),
        State(name="tilt"),
        State(name="gyro", rate_of="tilt"),
    ),
    controls=(Control(name="volts"),),
    disturbances=(Channel(name="load"),),
)


def test_channels_omit_derived_states():
    assert LAYOUT.channel_names == ("angle", "tilt", "gyro", "volts", "load")
    assert LAYOUT.measured_indices == list_measured_indices(LAYOUT.derived_from) == [1, 3, 4]
    assert (LAYOUT.measurement_matrix @ [10, 11, 12, 13, 14]).tolist() == [11, 13, 14]


def test_each_variable_maps_to_source_channel():
    assert LAYOUT.source_indices == [0, 0, 0, 1, 2, 3, 4]


def test_rates_map_to_their_positions():
    assert LAYOUT.derived_from == (2, -1, 1, -1, -1)
    assert LAYOUT.rate_indices == {2: 0, 1: 2, 3: 4}
    assert LAYOUT.measured_rate_indices == {3: 4}
    assert LAYOUT.differentiated_indices == (1, 2)

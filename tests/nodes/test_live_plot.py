"""The PlotJuggler stream."""

import socket
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import zmq

from hil_controller import InputError, load_bench, run


@pytest.fixture
def occupied_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.mark.realtime
def test_subscriber_receives_frame_for_each_tick(decay, occupied_socket, tmp_path):
    port = occupied_socket.getsockname()[1]
    occupied_socket.close()
    decay.write_text(decay.read_text().replace("controls.u1", "controls.timestamp"))
    bench = load_bench(decay, {"plot.port": port, "phases.operate": 1.0, "controller.timeout": 5.0})
    frames = []
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber, ThreadPoolExecutor() as executor:
        subscriber.subscribe("")
        subscriber.reconnect_ivl = 10
        subscriber.connect(f"tcp://127.0.0.1:{port}")
        future = executor.submit(run, bench, out=tmp_path / "run")
        while subscriber.poll(200) or not future.done():
            if subscriber.poll(0):
                (frame,) = subscriber.recv_multipart()
                frames.append(msgpack.unpackb(frame, strict_map_key=True))
    trajectory = future.result().run.trajectory
    assert len(frames) > len(trajectory.times) / 2
    assert all(type(frame["timestamp"]) is float for frame in frames)
    tail = slice(-len(frames), None)
    np.testing.assert_allclose([frame["timestamp"] for frame in frames], trajectory.times[tail])
    assert [frame["states"]["x1"] for frame in frames] == trajectory.states[tail, 0].tolist()
    assert [frame["controls"]["timestamp"] for frame in frames] == trajectory.controls[tail, 0].tolist()


def test_occupied_port_raises_input_error(decay, occupied_socket, simulate):
    with pytest.raises(InputError, match=r"plot\.port: cannot publish on"):
        simulate(decay, {"plot.port": occupied_socket.getsockname()[1]})

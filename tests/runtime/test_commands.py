"""The command socket, with the test acting as the launcher and the plant node."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from hil_controller.messages import PlantStatus, ReferenceCommand
from hil_controller.runtime.commands import CommandClient, CommandServer
from hil_controller.runtime.transport import IPC_SCHEME, Bus, BusEndpoints, create_socket_directory
from hil_drivers.errors import RigError
from hil_drivers.rig import Mode, RigStatus
from support.benches import TIMEOUT_S, wait_until


def build_status(phase):
    rig = RigStatus(Mode.RUNNING, 1, "", 0, 0)
    counts = {"time_ns": 0, "sample_count": 0, "first_retained_sample": 0}
    return PlantStatus(phase=phase, progress=0.0, rig=rig, lateness=(0.0, 0.0), batch=None, **counts)


@pytest.fixture
def launcher(tmp_path):
    """A server; the messages that it has published, and "stop" for a stop request; and a way to call it."""
    with ExitStack() as stack:
        directory, actions = stack.enter_context(create_socket_directory()), []
        bus = stack.enter_context(closing(Bus(BusEndpoints(f"{IPC_SCHEME}{directory}/0", (), (), 0))))
        bus.publish_message = actions.append
        context = SimpleNamespace(
            run_directory=tmp_path,
            request_stop=lambda: actions.append("stop"),
            validate_command=lambda message: None,
        )
        server = CommandServer(bus, f"{IPC_SCHEME}{directory}/cmd", context)
        threads = stack.enter_context(ThreadPoolExecutor())

        def call_client(method, *arguments):
            with closing(CommandClient(tmp_path)) as client:
                return method(client, *arguments)

        yield SimpleNamespace(
            server=server,
            actions=actions,
            submit=lambda *arguments: threads.submit(call_client, *arguments),
            serve_until=lambda condition: wait_until(lambda: server.serve_commands() or condition()),
        )


def test_command_during_startup_waits_for_the_plant_node(launcher):
    command = ReferenceCommand(setpoints={"x": 1.0})
    sent, status = (
        launcher.submit(CommandClient.send_command, command),
        launcher.submit(CommandClient.get_status),
    )
    launcher.serve_until(status.done)
    assert (status.result().phase, launcher.actions) == ("starting", [])
    launcher.server.handle_message(build_status("operate"))
    launcher.serve_until(sent.done)
    assert (sent.result(), launcher.actions) == (None, [command])


@pytest.mark.parametrize("is_confirmed", [True, False])
def test_stop_passes_an_unanswered_status_request_and_needs_confirmation(launcher, is_confirmed):
    launcher.server.handle_message(build_status("operate"))
    status = launcher.submit(CommandClient.get_status)
    launcher.serve_until(lambda: launcher.actions)
    stopped = launcher.submit(CommandClient.stop_run)
    launcher.serve_until(lambda: "stop" in launcher.actions)
    assert not stopped.done()
    if is_confirmed:
        launcher.server.handle_message(build_status("done"))
    launcher.server.close()
    assert status.result(TIMEOUT_S).phase == "done"
    assert isinstance(stopped.exception(TIMEOUT_S), type(None) if is_confirmed else RigError)

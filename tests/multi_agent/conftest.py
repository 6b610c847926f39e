from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from hil_controller import load_bench, run
from hil_controller.multi_agent import backend

SHORT_RUN = {"rate": 50, "phases.explore": 10.0, "phases.operate": 12.0}


@pytest.fixture
def run_agents(tmp_path):
    """Run the `agents` preset in virtual time, with `SHORT_RUN` and then `overrides` applied."""
    run_numbers = count()

    def run_agents(overrides=None):
        bench = load_bench("agents", SHORT_RUN | (overrides or {}))
        return run(bench, virtual=True, out=tmp_path / f"run{next(run_numbers)}", report=False)

    return run_agents


@pytest.fixture
def filter_agent_messages(monkeypatch):
    """Give each agent its own node, as in real time, and deliver only if `is_delivered(node, time_s, message)`."""
    build_topology = backend.build_multi_agent_topology

    def filter_agent_messages(is_delivered):
        def add_filter(spec):
            node = spec.config.create_node(0)
            handle_message = node.handle_message
            node.handle_message = lambda now_ns, message: (
                handle_message(now_ns, message) if is_delivered(spec.name, now_ns / 1e9, message) else ()
            )
            return replace(spec, config=SimpleNamespace(create_node=lambda boot_id: node))

        def build_filtered_topology(bench, virtual):
            topology = build_topology(bench, virtual=False)
            specs = [
                add_filter(spec) if spec.name.startswith("agent") else spec for spec in topology.node_specs
            ]
            return replace(topology, node_specs=specs)

        monkeypatch.setattr(backend, "build_multi_agent_topology", build_filtered_topology)

    return filter_agent_messages

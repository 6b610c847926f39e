"""The properties of a plant kind that code outside its back end may depend on."""

from msgspec import Struct


class Capabilities(Struct, frozen=True, kw_only=True):
    """Reported by each back end and by its rig, and recorded in `run.json`."""

    is_hardware: bool = False  # the protections are mandatory, and sweeps are not allowed
    has_ground_truth: bool = False  # a simulation: the true states are recorded
    supports_virtual_time: bool = False
    responds_to_control: bool = True  # False if the samples do not depend on the controls
    supports_value_faults: bool = True  # a channel's values can be corrupted inside the feedback loop
    is_decentralized: bool = False  # a multi-agent system: one clock for each agent, and no single policy


SIMULATION_CAPABILITIES = Capabilities(has_ground_truth=True, supports_virtual_time=True)
SERIAL_CAPABILITIES = Capabilities(is_hardware=True, supports_value_faults=False)
REPLAY_CAPABILITIES = Capabilities(supports_virtual_time=True, responds_to_control=False)
MULTI_AGENT_CAPABILITIES = Capabilities(
    has_ground_truth=True, supports_virtual_time=True, is_decentralized=True
)


def infer_capabilities(kind: str) -> Capabilities:
    """Return the capabilities of a run directory whose `run.json` records none, from its `plant.kind`.

    A new plant kind needs no entry here, because its runs record their capabilities.
    """
    by_kind = {
        "serial": SERIAL_CAPABILITIES,
        "replay": REPLAY_CAPABILITIES,
        "agents": MULTI_AGENT_CAPABILITIES,
    }
    return by_kind.get(kind, SIMULATION_CAPABILITIES)

"""Starts scheduled and live faults, and ends each after its duration."""

from collections.abc import Iterable, Mapping
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, Protocol, runtime_checkable

import msgspec
from msgspec.structs import replace

from hil_controller.experiment.context import RigContext
from hil_controller.messages import Message
from hil_controller.simulation.channel_model import ChannelModel, Fault, NodeFault

MAX_TICK = 2**62  # no run reaches it


@runtime_checkable
class SupportsChannelFaults(Protocol):
    """A rig whose channel values can be delayed, lost, frozen or quantized."""

    channel_models: dict[str, ChannelModel]  # without any fault

    def apply_fault(self, model: ChannelModel, /) -> None:
        """Use `model` for the channel `model.name` from the next tick on."""


class _FaultTransition(NamedTuple):
    tick: int
    order: int  # of scheduling, which breaks ties
    sign: int  # 1 for the start, -1 for the end
    fault: Fault


class FaultInjector:
    """Applies value faults to the rig, and sends every fault to the node that timestamps its channel.

    Its ticks exclude the trial and shutdown phases, so a trial moves no fault relative to the operate phase.
    """

    def __init__(
        self, context: RigContext, faults: Iterable[tuple[float, Fault]], node_by_channel: Mapping[str, str]
    ) -> None:
        self._context, self._node_by_channel, self._order = context, node_by_channel, count()
        self._transitions: list[_FaultTransition] = []  # a heap
        self._active_faults: list[Fault] = []
        for time_s, fault in faults:
            self.schedule_fault(fault, context.convert_to_ticks(time_s))

    @property
    def next_tick(self) -> int:
        """The tick at which the next fault starts or ends."""
        return self._transitions[0].tick if self._transitions else MAX_TICK

    def schedule_fault(self, fault: Fault, tick: int) -> None:
        """Start `fault` at `tick`. One with a duration lasts for at least one tick."""
        heappush(self._transitions, _FaultTransition(tick, next(self._order), 1, fault))
        if fault.duration is not None:
            end_tick = tick + max(1, self._context.convert_to_ticks(fault.duration))
            heappush(self._transitions, _FaultTransition(end_tick, next(self._order), -1, fault))

    def apply_due_faults(self, now_ns: int, tick: int) -> list[Message]:
        """Start and end the faults that are due at `tick`, and return the messages to their channels' nodes."""
        messages: list[Message] = []
        while self.next_tick <= tick:
            _, _, sign, fault = heappop(self._transitions)
            (self._active_faults.append if sign > 0 else self._active_faults.remove)(fault)
            if fault.alters_values:
                self._update_channel_model(fault.channel)
            node = self._node_by_channel[fault.channel]
            messages.append(NodeFault(to=node, fault=fault, at_ns=now_ns + 1, sign=sign))
            fields = {
                key: value for key, value in msgspec.to_builtins(fault).items() if value and key != "type"
            }
            settings = ", ".join(f"{key} = {value}" for key, value in fields.items() if key != "channel")
            kind, verb = ("fault-injected", "started") if sign > 0 else ("fault-ended", "ended")
            self._context.emit_event(kind, f"fault on {fault.channel} {verb}: {settings}", **fields)
        return messages

    def _update_channel_model(self, channel: str) -> None:
        rig = self._context.rig
        assert isinstance(rig, SupportsChannelFaults)
        rig.apply_fault(add_faults(rig.channel_models[channel], self._active_faults))


def add_faults(model: ChannelModel, faults: Iterable[Fault]) -> ChannelModel:
    """Combine a channel's own model with those of `faults` that name it."""
    for fault in faults:
        if fault.channel == model.name:
            model = replace(
                model,
                latency=model.latency + fault.latency,
                loss=1 - (1 - model.loss) * (1 - fault.loss),
                stuck=model.stuck or fault.stuck,
                quantizer=fault.quantizer or model.quantizer,
            )
    return model

"""The `replay` plant kind: plays back a CSV log, so that faults can be injected into recorded data."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from hil_controller.backends.registry import Backend
from hil_controller.common.arrays import Floats
from hil_controller.config.fields import ExistingFile
from hil_controller.config.plant import PlantTable
from hil_controller.control.policy import Policy
from hil_controller.nodes.base import Node, NodeConfig
from hil_controller.nodes.plant import PlantNode, PlantNodeConfig
from hil_controller.signals.time_series import resample_to_common_times
from hil_controller.simulation.channel_model import ChannelFilter, ChannelModel
from hil_controller.simulation.rig import VIRTUAL_POLL_NS
from hil_controller.storage.log_format import LogFormat
from hil_drivers.capabilities import REPLAY_CAPABILITIES, Capabilities
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.errors import InputError
from hil_drivers.rig import Mode, RigSamples, RigStatus
lazy from hil_controller.backends.topology import NO_EXCITATION
lazy from hil_controller.storage.csv_log import read_log

SETUP_ONLY_IMPORTS = "NO_EXCITATION", "read_log"  # a real-time process need not resolve these


class ReplayTable(PlantTable):
    capabilities = REPLAY_CAPABILITIES
    kind: Literal["replay"]
    log: ExistingFile


class ReplayBackend(Backend):
    config_types = {"replay": ReplayTable}

    def create_rig_config(self, config: PlantNodeConfig, policy: Policy | None) -> NodeConfig:
        """The log is the explore phase, truncated to `phases.explore` if that is set. There is no operate phase."""
        bench, excitation = self.bench, config.schedule.excitation
        assert isinstance(bench.plant, ReplayTable) and excitation
        log = ReplayLog(
            file=bench.plant.log,
            format=bench.build_log_format(),
            columns=bench.columns,
            zero_order_hold_channels=tuple(name for name in bench.channels if name not in bench.states),
        )
        duration_s = float(log.read_samples()[0][-1]) + 1 / bench.rate
        excitation = replace(
            excitation,
            inputs=tuple((name, NO_EXCITATION) for name, _ in excitation.inputs),
            seconds=min(duration_s, excitation.seconds or duration_s),
        )
        schedule = replace(config.schedule, excitation=excitation, operate_duration=0.0, update_period=None)
        return ReplayNodeConfig(
            plant_node=replace(config, schedule=schedule),
            log=log,
            channel_models=tuple(table.build_channel_model(name) for name, table in bench.channels.items()),
        )


class ReplayLog(Struct, frozen=True, kw_only=True):
    file: str
    format: LogFormat
    columns: dict[str, str]
    zero_order_hold_channels: tuple[str, ...]  # the inputs

    def read_samples(self) -> tuple[Floats, Floats]:
        """Return the times in seconds from the first sample, and the values with a column for each channel."""
        recording, *later_recordings = read_log(self.file, self.columns, self.format)
        if later_recordings:
            raise InputError(f"{self.file}: its clock restarts; replay one segment of the log at a time")
        times, values = resample_to_common_times(recording.series, self.zero_order_hold_channels)
        return times - times[0], values


class ReplayNodeConfig(NodeConfig, frozen=True, kw_only=True):
    plant_node: PlantNodeConfig
    log: ReplayLog
    channel_models: tuple[ChannelModel, ...]

    def create_node(self, boot_id: int) -> Node:
        rig = ReplayRig(*self.log.read_samples(), self.channel_models, self.plant_node.seed)
        return PlantNode(self.plant_node, rig)


class ReplayRig:
    """A Rig that returns recorded samples through the channel models, and ignores every output."""

    poll_period_ns = VIRTUAL_POLL_NS  # there is no control loop, so one poll for each block suffices

    def __init__(
        self, times: Floats, values: Floats, channel_models: Sequence[ChannelModel], seed: int
    ) -> None:
        self._times_ns, self._values = np.rint(times * 1e9).astype(np.int64), values
        self.channel_models = {model.name: model for model in channel_models}
        period_s = float(np.median(np.diff(times)))
        self._filters = {
            model.name: ChannelFilter(model, seed, period_s, initial_value)
            for model, initial_value in zip(channel_models, values[0])
        }
        self._taken_count = self._due_count = self._law_version = 0

    def get_capabilities(self) -> Capabilities:
        return REPLAY_CAPABILITIES

    def arm(self, limits: Limits, fallback_law: ControlLaw, now_ns: int) -> None:
        self._period_ns = round(1e9 / limits.rate_hz)
        self._start_ns = now_ns - now_ns % self._period_ns

    def load_law(self, law: ControlLaw) -> None:
        self._law_version = law.version

    def apply_fault(self, channel_model: ChannelModel) -> None:
        value = self._values[max(0, self._due_count - 1), list(self._filters).index(channel_model.name)]
        self._filters[channel_model.name].set_model(channel_model, value)

    def poll(self, now_ns: int) -> RigStatus:
        elapsed_ns = now_ns - self._start_ns
        self._due_count = int(np.searchsorted(self._times_ns, elapsed_ns, side="right"))
        return RigStatus(Mode.RUNNING, self._law_version, "", elapsed_ns // self._period_ns + 1, 0)

    def take_samples(self) -> RigSamples:
        rows, self._taken_count = slice(self._taken_count, self._due_count), self._due_count
        columns = [
            list(map(channel_filter.combined_filter, column))
            for channel_filter, column in zip(self._filters.values(), self._values[rows].T.tolist())
        ]
        return RigSamples(self._times_ns[rows] + self._start_ns, np.array(columns).T)

    def _ignore_call(self, *arguments: object) -> None:
        pass

    set_reference = queue_trajectory = queue_excitation = set_external_command = stop = _ignore_call

"""Base classes of the [plant] table. Each back end defines the subclasses for its plant kinds."""

from typing import TYPE_CHECKING, Any, ClassVar

from hil_controller.config.fields import ConfigTable
from hil_drivers.capabilities import Capabilities

if TYPE_CHECKING:
    from hil_controller.config.bench import Bench

type ChannelNames = tuple[list[str], list[str], list[str]]  # states, controls, disturbances


class PlantTable(ConfigTable):
    """Validators of a subclass find the bench's seed in `info.context["seed"]`."""

    capabilities: ClassVar[Capabilities]
    kind: str
    allow_faults: bool = False  # on hardware, which a simulated bench becomes with --port

    @property
    def permits_faults(self) -> bool:
        """Whether faults and clock errors may be injected."""
        return self.allow_faults or not self.capabilities.is_hardware

    @property
    def permits_added_states(self) -> bool:
        """Whether a derived state may be appended; False if the listed states are the model's state vector."""
        return True

    def get_default_channels(self) -> ChannelNames:
        """Return the names of the channels that the plant has when the bench lists none."""
        return [], [], []

    def get_channel_defaults(self, name: str) -> dict[str, Any]:
        """Return the default keys of the default channel `name`."""
        return {}

    def get_change_times(self) -> tuple[float, ...]:
        """Return the times at which the plant's parameters change, in seconds into the operate phase."""
        return ()

    def check_bench(self, bench: Bench) -> None:
        """Raise ConfigError, with the full dotted key, if the other tables do not match this plant."""


class HardwareTable(PlantTable):
    """A physical rig, with every protection."""

    capabilities = Capabilities(is_hardware=True)

"""Learn, verify and run H-infinity controllers on rigs with unsynchronized clocks.

The public names are imported on first use, so that node processes and pytest sessions start quickly.
"""

lazy from hil_controller.bench.handle import start
lazy from hil_controller.bench.loading import load_bench
lazy from hil_controller.bench.offline import identify, learn
lazy from hil_controller.bench.runner import deploy, run
lazy from hil_controller.control.policy import Policy
lazy from hil_controller.storage.run_reader import load_run
lazy from hil_controller.sweeps.runner import sweep
lazy from hil_drivers.errors import InputError, RigError

__all__ = [
    "InputError",
    "Policy",
    "RigError",
    "deploy",
    "identify",
    "learn",
    "load_bench",
    "load_run",
    "run",
    "start",
    "sweep",
]

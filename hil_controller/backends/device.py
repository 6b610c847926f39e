"""The `device` plant kind: hardware with a Python driver, and the control step on the host."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from math import ceil, isfinite, nan
from operator import add
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Struct
from pydantic import Field

from hil_controller.backends.device_watchdog import CLOSE_TIMEOUT_S, Watchdog, WatchdogConfig
from hil_controller.backends.registry import Backend, RigOptions, get_plant_table_type
from hil_controller.common.arrays import Floats
from hil_controller.common.processes import request_realtime_priority
from hil_controller.config.bench import Bench
from hil_controller.config.fields import ConfigError, FunctionReference, Seconds
from hil_controller.config.loader import read_bench_document
from hil_controller.config.plant import HardwareTable
from hil_controller.control.controller import PythonController
from hil_controller.control.policy import Policy
from hil_controller.nodes.base import Node, NodeConfig
from hil_controller.nodes.plant import PlantNode, PlantNodeConfig
from hil_drivers.capabilities import Capabilities
from hil_drivers.clock import monotonic_s
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.errors import InputError, RigError
from hil_drivers.rig import Mode, RigSamples, RigStatus
from hil_drivers.unwrapping import ReadingUnwrapper
from hil_drivers.user_code import USER_CODE_ERRORS, load_function

DEVICE_CAPABILITIES = Capabilities(is_hardware=True, supports_value_faults=False)

MAX_POLL_PERIOD_S = 0.02  # bounds the interval between heartbeats, and the time for which `poll` blocks
CONNECT_TIMEOUT_S = 15.0  # half of the launcher's startup timeout
FIRST_READING_TIMEOUT_S = 2.0  # a driver that caches broadcast values may have none at first
# A stop waits this long for the safe outputs, plus the longest read and write so far. Then the watchdog reconnects.
SAFE_WRITE_TIMEOUT_S = 0.15


class DeviceTable(HardwareTable):
    capabilities = DEVICE_CAPABILITIES
    kind: Literal["device"]
    driver: FunctionReference  # connect(), which returns an object with read(), write(outputs) and close()
    watchdog: Annotated[Seconds, Field(ge=0.1, le=10)] = 0.25  # leaves half of 0.5 s for reconnecting

    def check_bench(self, bench: Bench) -> None:
        keys = [table.column or name for name, table in bench.controls.items()]
        if len(set(keys)) < len(keys):
            raise ConfigError("controls", "two of them have the same column; give each its own output")


class DeviceBackend(Backend):
    config_types = {"device": DeviceTable}

    def __init__(self, bench: Bench, options: RigOptions) -> None:
        """The host cannot drive a disturbance, so only the measured ones are kept, without excitation."""
        no_injection = {"probe": {"rms": 0.0, "band": (bench.rate / 100, bench.rate / 10)}, "signal": None}
        disturbances = {
            name: table.model_dump(exclude_unset=True) | no_injection
            for name, table in bench.disturbances.items()
            if table.sensed
        }
        document = read_bench_document(bench)
        super().__init__(document.build_bench(get_plant_table_type, {"disturbances": disturbances}), options)

    def create_rig_config(self, config: PlantNodeConfig, policy: Policy | None) -> NodeConfig:
        bench = self.bench
        assert isinstance(bench.plant, DeviceTable)
        device = DeviceConfig(
            driver=bench.plant.driver,
            rate=bench.rate,
            sensor_keys={name: key for name, key in bench.columns.items() if name not in bench.controls},
            safe_outputs={bench.columns[name]: table.safe for name, table in bench.controls.items()},
            watchdog_s=bench.plant.watchdog,
        )
        return DeviceNodeConfig(plant_node=config, device=device)


class DeviceConfig(Struct, frozen=True, kw_only=True):
    driver: str
    rate: float  # Hz
    sensor_keys: dict[str, str]  # the key in the result of `read`, for the measured states and disturbances
    safe_outputs: dict[str, float]  # by the key in the argument of `write`, in the order of the controls
    watchdog_s: float


class DeviceNodeConfig(NodeConfig, frozen=True, kw_only=True):
    plant_node: PlantNodeConfig
    device: DeviceConfig

    def create_node(self, boot_id: int) -> Node:
        return DeviceNode(self.plant_node, DeviceRig(self.device))


class DeviceNode(PlantNode):
    def close(self) -> None:
        """Release the device, also if it was never armed."""
        assert isinstance(self._rig, DeviceRig)
        self._rig.close()


class DriverThread:
    """Makes every call to a user's driver from one thread, so that a blocked call cannot block the loop.

    The constructor connects, writes the safe outputs, and checks the first reading.
    """

    def __init__(self, config: DeviceConfig) -> None:
        self._config, self._name = config, f"plant.driver ({config.driver})"
        self._executor = ThreadPoolExecutor(1)
        self._driver: Any = None
        self.max_durations_s = {"read": 0.0, "write": 0.0}  # of the calls that took less than a period
        connect = load_function(config.driver)
        try:
            self._executor.submit(self._open_device, connect).result(CONNECT_TIMEOUT_S)
        except BaseException as error:
            wait([self.start_close()], CLOSE_TIMEOUT_S)
            if isinstance(error, TimeoutError):
                raise RigError(f"{self._name} did not respond in {CONNECT_TIMEOUT_S:g} s") from None
            raise

    def start_read(self) -> Future[list[float]]:
        """The result has a value for each sensor, which is NaN if `read` gave no number."""
        return self._executor.submit(lambda: self._parse_reading(self._call_driver("read")))

    def start_write(self, controls: Sequence[float]) -> Future[object]:
        outputs = dict(zip(self._config.safe_outputs, map(float, controls)))
        return self._executor.submit(self._call_driver, "write", outputs)

    def start_close(self) -> Future[object]:
        future = self._executor.submit(lambda: self._driver.close())
        self._executor.shutdown(wait=False)
        return future

    def _open_device(self, connect: Callable[[], Any]) -> None:
        try:
            self._driver = connect()
        except USER_CODE_ERRORS as error:
            raise RigError(f"{self._name} raised {error!r}; check the device and its connection") from error
        for method in "read", "write", "close":
            if not callable(getattr(self._driver, method, None)):
                raise InputError(f"{self._name} returned an object with no method {method}()")
        deadline_s = monotonic_s() + FIRST_READING_TIMEOUT_S
        while True:
            try:
                self._call_driver("write", dict(self._config.safe_outputs))
                self._check_reading(self._call_driver("read"))
                break
            except InputError, RigError:
                if monotonic_s() > deadline_s:
                    raise
                time.sleep(MAX_POLL_PERIOD_S)
        request_realtime_priority()

    def _check_reading(self, reading: Any) -> None:
        for (name, key), value in zip(self._config.sensor_keys.items(), self._parse_reading(reading)):
            if key not in reading:
                keys = ", ".join(map(str, reading)) or "none"
                raise InputError(
                    f"{name}: the driver's read() has no key {key!r}; it has {keys}; set `column`"
                )
            if not isfinite(value):
                raise RigError(f"{name}: the driver's read() returned {reading[key]!r}; check its sensor")

    def _parse_reading(self, reading: Any) -> list[float]:
        if not isinstance(reading, Mapping):
            raise InputError(f"the driver's read() returned {reading!r:.40}; return a dict of numbers")
        return [_convert_to_float(reading.get(key)) for key in self._config.sensor_keys.values()]

    def _call_driver(self, method: str, *arguments: object) -> Any:
        start_s = monotonic_s()
        try:
            result = getattr(self._driver, method)(*arguments)
        except USER_CODE_ERRORS as error:
            raise RigError(f"the driver's {method}() raised {error!r}") from error
        if self.max_durations_s[method] < (duration_s := monotonic_s() - start_s) < 1 / self._config.rate:
            self.max_durations_s[method] = duration_s
        return result


class DeviceRig:
    """A Rig whose tick is: read the device, run the control step, write the controls.

    A sample is lost if `read` fails or takes longer than a period, or if the previous `write` failed. The safety
    monitor stops the rig after MAX_STALE_TICKS of these. The timestamp is the start of the tick, so the duration
    of the two calls is part of the plant's delay.
    """

    def __init__(self, config: DeviceConfig) -> None:
        self._config, self._driver = config, DriverThread(config)
        try:
            self._watchdog = Watchdog(
                WatchdogConfig(config.driver, config.safe_outputs, config.watchdog_s, os.getpid())
            )
        except BaseException:
            wait([self._driver.start_close()], CLOSE_TIMEOUT_S)
            raise
        polls_per_tick = ceil(1 / (config.rate * MAX_POLL_PERIOD_S))
        self.poll_period_ns = round(1e9 / (config.rate * polls_per_tick))
        self._period_ns = polls_per_tick * self.poll_period_ns
        self._no_reading = [nan] * len(config.sensor_keys)
        self._external_command = [0.0] * len(config.safe_outputs)
        self._excitation_queue: deque[list[float]] = deque()
        self._trajectory_queue: deque[list[float]] = deque()
        self._read: Future[list[float]] | None = None  # of the tick in progress
        self._write: Future[object] | None = None  # the latest
        self._closing: Future[object] | None = None
        self._times_ns: list[int] = []
        self._rows: list[list[float]] = []
        self._tick_count = self._missed_tick_count = self._read_deadline_ns = 0
        self._elapsed_ticks = 1
        self._driver_error = ""  # of the latest tick
        self._is_armed = self._is_stopped = False

    def get_capabilities(self) -> Capabilities:
        return DEVICE_CAPABILITIES

    def arm(self, limits: Limits, fallback_law: ControlLaw, now_ns: int) -> None:
        self._controller, self._unwrapper = PythonController(limits, fallback_law), ReadingUnwrapper(limits)
        self._measurement_count = sum(source < 0 for source in limits.derived_from)
        self._tick_ns, self._is_armed = now_ns - now_ns % self._period_ns, True

    def load_law(self, law: ControlLaw) -> None:
        self._controller.load_law(law)

    def set_reference(self, target: Sequence[float]) -> None:
        self._trajectory_queue.clear()
        self._controller.set_reference(target)

    def queue_trajectory(self, rows: Floats) -> None:
        self._trajectory_queue += rows.tolist()

    def queue_excitation(self, rows: Floats) -> None:
        self._excitation_queue += rows.tolist()

    def set_external_command(self, values: Sequence[float]) -> None:
        self._external_command = list(values)

    def poll(self, now_ns: int) -> RigStatus:
        if not self._watchdog.send_heartbeat():
            raise RigError("the watchdog process has ended, so the rig was stopped")
        if not self._read and now_ns >= self._tick_ns and self._controller.mode is not Mode.STOPPED:
            self._start_tick(now_ns)
        if read := self._read:
            remaining_ns = self._read_deadline_ns - now_ns
            wait([read], 1e-9 * min(remaining_ns, self.poll_period_ns))
            if read.done() or remaining_ns <= self.poll_period_ns:
                self._finish_tick(self._take_reading(read))
        mode, law_version, cause = self._controller.get_status()
        kind, channel_index = cause or ("", -1)
        if kind == "stale" and self._driver_error:
            kind = f"{self._driver_error}, so the rig was stopped"
        return RigStatus(mode, law_version, kind, self._tick_count, self._missed_tick_count, channel_index)

    def take_samples(self) -> RigSamples:
        column_count = len(self._no_reading) + len(self._config.safe_outputs)
        samples = RigSamples(np.array(self._times_ns, np.int64), np.reshape(self._rows, (-1, column_count)))
        self._times_ns, self._rows = [], []
        return samples

    def stop(self) -> None:
        """Write the safe outputs, and record them in a last sample. If that fails, the watchdog takes over."""
        if self._is_stopped:
            return
        self._is_stopped = True
        if self._read:
            self._read.cancel()
        if self._write:
            self._write.cancel()
        safe_controls = list(self._config.safe_outputs.values())
        write = self._driver.start_write(safe_controls)
        if not self._wait_for_call(write):
            reason = str(write.exception()) if write.done() else "a call to the driver did not return"
            self._watchdog.request_safe_outputs(reason)
            return
        self._watchdog.release()
        if self._is_armed:
            read = self._driver.start_read()
            wait([read], self._get_call_timeout())
            self._record_sample(self._take_reading(read), safe_controls)
        self._closing = self._driver.start_close()

    def close(self) -> None:
        """Stop, and wait for the driver's `close`."""
        self.stop()
        if self._closing:
            wait([self._closing], CLOSE_TIMEOUT_S)

    def _start_tick(self, now_ns: int) -> None:
        missed_count = (now_ns - self._tick_ns) // self._period_ns
        for queue in self._excitation_queue, self._trajectory_queue:
            for _ in range(min(missed_count, len(queue))):
                queue.popleft()
        self._missed_tick_count += missed_count
        self._tick_ns += missed_count * self._period_ns
        self._elapsed_ticks, self._read_deadline_ns = 1 + missed_count, now_ns + self._period_ns
        self._read = self._driver.start_read()

    def _take_reading(self, read: Future[list[float]]) -> list[float]:
        self._read, self._driver_error = None, ""
        if not read.done():
            read.cancel()
            period_ms = 1e-6 * self._period_ns
            self._driver_error = f"the driver's read() and write() took over one period ({period_ms:g} ms)"
        elif error := read.exception() or (
            self._write and not self._write.cancelled() and self._write.exception()
        ):
            self._driver_error = str(error)
        return self._no_reading if self._driver_error else read.result()

    def _finish_tick(self, readings: list[float]) -> None:
        excitation = self._external_command
        if self._excitation_queue:
            excitation = list(map(add, excitation, self._excitation_queue.popleft()))
        trajectory_row = self._trajectory_queue.popleft() if self._trajectory_queue else None
        controls = self._controller.step(
            readings[: self._measurement_count], excitation, self._elapsed_ticks, trajectory_row
        )
        if self._write:
            self._write.cancel()  # if it is still queued behind a blocked call
        self._write = self._driver.start_write(controls)
        self._record_sample(readings, controls)

    def _record_sample(self, readings: list[float], controls: list[float]) -> None:
        values, count = self._unwrapper.unwrap_readings(readings), self._measurement_count
        self._rows.append([*values[:count], *controls, *values[count:]])
        self._times_ns.append(self._tick_ns)
        self._tick_ns += self._period_ns
        self._tick_count += 1

    def _get_call_timeout(self) -> float:
        durations_s = self._driver.max_durations_s
        return SAFE_WRITE_TIMEOUT_S + durations_s["read"] + durations_s["write"]

    def _wait_for_call(self, call: Future[Any]) -> bool:
        """Return whether `call` succeeds in time. The heartbeats continue meanwhile."""
        deadline_s = monotonic_s() + self._get_call_timeout()
        while not call.done() and monotonic_s() < deadline_s:
            self._watchdog.send_heartbeat()
            wait([call], MAX_POLL_PERIOD_S)
        return call.done() and not call.exception()


def _convert_to_float(value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError, OverflowError:
        return nan

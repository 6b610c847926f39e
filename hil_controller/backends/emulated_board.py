"""`hil board`: the compiled firmware core with a simulated plant, behind a link with faults, on a pseudo-terminal.

Only `PtyBoardServer` does I/O. The other classes take the time as an argument, so tests run them in virtual time.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from math import inf
from pathlib import Path
from select import select
from string import digits
from typing import BinaryIO
lazy import tty  # not available on Windows

import numpy as np

from hil_controller.backends.simulated import SimulatedTable, build_plant_schedule
from hil_controller.backends.topology import get_excitation_signals
from hil_controller.common.arrays import create_rng
from hil_controller.common.processes import request_realtime_priority
from hil_controller.config.bench import Bench
from hil_controller.config.channels import ChannelTable, UniformQuantizerTable
from hil_controller.nodes.fault_injector import add_faults
from hil_controller.signals.waveforms import Signal
from hil_controller.simulation.plant_io import PlantIo
from hil_drivers.clock import monotonic_ns
from hil_drivers.errors import InputError, RigError
from hil_drivers.native.bindings import NativeFirmware
from hil_drivers.rig import Mode
from hil_drivers.serial.codec import OutputDescriptor, SensorDescriptor

DISTURBANCE_BLOCK_TICKS = 256  # waveforms are evaluated in blocks, for speed
ENCODER_MODULUS = 1 << 16
ANALOG_MODULUS = 256.0  # of an unquantized shaft that turns without end; float32 then resolves 3e-5
FS_PER_US = 10**9
NEVER_NS = 2**62
NEVER_S = NEVER_NS * 1e-9
UNLIMITED = -inf, inf
BOOTLOADER_NOISE_BYTES = 64
MAX_SLEEP_NS = 20_000_000  # bounds the latency of a stop request, and of detecting a new host
MAX_CATCH_UP_NS = 50_000_000  # half of the default watchdog timeout

type DisturbanceSignals = Mapping[str, Signal | None]
type TraceCallback = Callable[[int, bool, list[float]], None]  # (true time in ns, is armed, outputs)


@dataclass(frozen=True)
class BoardOptions:
    """The properties of an emulated board that its bench file does not give."""

    drift_ppm: float = 0.0
    start_us: int = 0  # the value of the 32-bit timer at boot
    watchdog_ms: int = 0  # 0 selects the firmware's default
    baud: int = 0  # 0 is unlimited
    incremental: bool = False  # sensors with a uniform quantizer are 16-bit counters that need zeroing


class BoardPlant:
    """A bench's `PlantIo`, with the disturbances, plant changes and value faults that the host drives in a simulation.

    The disturbances follow `excitations` until the operate phase, and then their `signal`. `measured_names` are
    the channels that have a sensor. The times of faults count from the first `advance`.
    """

    def __init__(
        self, bench: Bench, measured_names: list[str], excitations: DisturbanceSignals, period_s: float
    ) -> None:
        assert isinstance(bench.plant, SimulatedTable)
        self._bench, self._period_s = bench, period_s
        initial_state = bench.plant.get_initial_state(bench)
        safe_controls = [control.safe for control in bench.controls.values()]
        disturbances = [0.0] * (len(bench.disturbances) or len(bench.controls))
        schedule = build_plant_schedule(bench)
        self._change_times_s = deque(time_s for time_s, _ in schedule[1:])
        self.plants = [
            model.create_plant(period_s, initial_state, safe_controls, disturbances) for _, model in schedule
        ]
        self.io = PlantIo(
            self.plants,
            state_channels=[table.build_channel_model(name) for name, table in bench.states.items()],
            measured_indices=[i for i, name in enumerate(bench.states) if name in measured_names],
            control_channels=[table.build_channel_model(name) for name, table in bench.controls.items()],
            disturbance_channels=[
                table.build_channel_model(name) if name in measured_names else None
                for name, table in bench.disturbances.items()
            ],
            initial_controls=safe_controls,
            period_s=period_s,
            seed=bench.seed,
        )
        self._disturbance_rows = self._generate_disturbances(excitations)
        self._operate_time_s: float | None = None
        self._tick = 0
        self._faults = [  # (first tick, end tick, fault)
            (
                start := round(table.at / period_s),
                start + max(1, round((table.duration or NEVER_S) / period_s)),
                fault,
            )
            for table in bench.faults
            if (fault := table.build_model()).alters_values
            and table.channel in (*measured_names, *bench.controls)
        ]

    def advance(self, is_operating: bool) -> None:
        """Advance by one period. The first call with `is_operating` starts the operate phase."""
        for start_tick, end_tick, fault in self._faults:
            if self._tick in (start_tick, end_tick):
                self._update_channel_model(fault.channel)
        self._tick += 1
        if self._operate_time_s is not None:
            self._operate_time_s += self._period_s
            while self._change_times_s and self._change_times_s[0] <= self._operate_time_s:
                self._change_times_s.popleft()
                self.io.change_plant()
        elif is_operating:
            tables = self._bench.disturbances.items()
            signals = {name: table.signal.build_model() if table.signal else None for name, table in tables}
            self._operate_time_s, self._disturbance_rows = 0.0, self._generate_disturbances(signals)
        self.io.advance()
        self.io.disturbances = next(self._disturbance_rows)

    def _update_channel_model(self, name: str) -> None:
        bench = self._bench
        table = {**bench.states, **bench.controls, **bench.disturbances}[name]
        faults = [
            fault for start_tick, end_tick, fault in self._faults if start_tick <= self._tick < end_tick
        ]
        self.io.apply_fault(add_faults(table.build_channel_model(name), faults))

    def _generate_disturbances(self, signals: DisturbanceSignals) -> Iterator[list[float]]:
        waveforms = [
            (i, signal.create_waveform(self._bench.seed, name))
            for i, (name, signal) in enumerate(signals.items())
            if signal
        ]
        for first_tick in count(0, DISTURBANCE_BLOCK_TICKS):
            times_s = (
                np.arange(first_tick, first_tick + DISTURBANCE_BLOCK_TICKS, dtype=float) * self._period_s
            )
            rows = np.zeros((DISTURBANCE_BLOCK_TICKS, len(self.io.disturbances)))
            for i, waveform in waveforms:
                rows[:, i] = waveform(times_s)
            yield from rows.tolist()


class EmulatedBoard:
    """The firmware core connected to a `BoardPlant`, which is reset and held while the board is idle.

    The host cannot excite a disturbance, so one has a sensor only if the bench specifies its `probe`.
    """

    def __init__(self, bench: Bench, options: BoardOptions, trace: TraceCallback | None = None) -> None:
        if not bench.capabilities.has_ground_truth:
            raise InputError(f"{bench.name}: plant.kind: an emulated board needs a simulated plant")
        self._bench, self._options, self._trace = bench, options, trace
        self._excitations = {
            name: signal if signal and signal.rms else None
            for name, signal in get_excitation_signals(bench)[len(bench.controls) :]
        }
        self._sensors = [
            self._describe_sensor(name, table, table.limit or UNLIMITED)
            for name, table in bench.states.items()
            if not table.derived
        ] + [
            self._describe_sensor(name, table, UNLIMITED)
            for name, table in bench.disturbances.items()
            if table.sensed and self._excitations.get(name)
        ]
        outputs = [
            OutputDescriptor(name, table.unit, *(table.limit or UNLIMITED), table.safe)
            for name, table in bench.controls.items()
        ]
        self.firmware = NativeFirmware(
            bench.name, bench.rate, self._sensors, outputs, watchdog_ms=options.watchdog_ms, baud=options.baud
        )
        # Board femtoseconds per true nanosecond. Integer arithmetic ensures that no tick is early.
        self._fs_per_ns = round(1e6 + options.drift_ppm)
        self.boot(0)

    def boot(self, true_ns: int) -> None:
        """Reset the firmware and the plant. Incremental sensors count from the plant's initial state."""
        self._boot_ns = self.next_tick_ns = true_ns
        self._mode = Mode.IDLE
        self.firmware.boot(self._options.start_us)
        self.plant = self._create_plant()
        self._sensor_origins = self.plant.io.read_sensors()
        self._update_readings()
        self._poll_firmware(true_ns)

    def receive_bytes(self, true_ns: int, data: bytes) -> bytes:
        """Deliver `data` between two ticks, and return the bytes that the board sends."""
        previous_mode = self._mode
        sent = self._poll_firmware(true_ns, data)
        if self._mode is not previous_mode and Mode.IDLE in (previous_mode, self._mode):
            self.plant = self._create_plant()
        return sent

    def run_tick(self) -> bytes:
        """Run the tick at `next_tick_ns`, and return the bytes that the board sends."""
        if self._mode is not Mode.IDLE:
            self.plant.advance(is_operating=self.firmware.io.version > 0)
        self._update_readings()
        sent = self._poll_firmware(self.next_tick_ns)
        self.plant.io.write_controls(list(self.firmware.outputs))
        return sent

    def _describe_sensor(
        self, name: str, table: ChannelTable, limit: tuple[float, float]
    ) -> SensorDescriptor:
        step = table.quantizer.step if isinstance(table.quantizer, UniformQuantizerTable) else 0.0
        bench = self._bench
        is_absolute_angle = name in bench.states and bool(
            bench.states[name].wrap
        )  # the control step unwraps it
        is_continuous = name in bench.continuous_states and not is_absolute_angle
        is_relative = step > 0 and (is_continuous or (self._options.incremental and not is_absolute_angle))
        wrap = ENCODER_MODULUS if is_relative else ANALOG_MODULUS if is_continuous else 0.0
        return SensorDescriptor(name, table.unit, *limit, step, is_relative, name in bench.disturbances, wrap)

    def _create_plant(self) -> BoardPlant:
        period_s = self.firmware.io.period_us / self._fs_per_ns
        return BoardPlant(self._bench, [sensor.name for sensor in self._sensors], self._excitations, period_s)

    def _update_readings(self) -> None:
        """Convert the sensor values to the counts that the firmware reads."""
        self.firmware.readings[:] = [
            (value - origin * sensor.relative) / (sensor.step or 1.0) % sensor.wrap
            if sensor.wrap
            else value / (sensor.step or 1.0)
            for sensor, value, origin in zip(
                self._sensors, self.plant.io.read_sensors(), self._sensor_origins
            )
        ]

    def _poll_firmware(self, true_ns: int, data: bytes = b"") -> bytes:
        firmware, previous_mode = self.firmware, self._mode
        elapsed_us = (true_ns - self._boot_ns) * self._fs_per_ns // FS_PER_US
        sent = firmware.poll(self._options.start_us + elapsed_us, data)
        due_fs = (elapsed_us + firmware.io.idle_us) * FS_PER_US
        self.next_tick_ns = self._boot_ns + (due_fs + self._fs_per_ns - 1) // self._fs_per_ns
        self._mode = firmware.mode
        if self._trace and (not data or self._mode is not previous_mode):
            self._trace(true_ns, self._mode in (Mode.RUNNING, Mode.FALLBACK), list(firmware.outputs))
        return sent


@dataclass(frozen=True)
class LinkFaults:
    """The faults of a simulated link. Each applies in both directions."""

    delay_s: float = 0.0
    batch_s: float = 0.0  # bytes are released at multiples of this, as by a USB adapter's latency timer
    corruption_probability: float = 0.0  # of one flipped bit, for each byte
    loss_probability: float = 0.0  # for each byte


class LinkDirection:
    """One direction of a simulated link: a delay queue that corrupts and drops bytes."""

    def __init__(self, faults: LinkFaults, rng: np.random.Generator) -> None:
        self._faults, self._rng = faults, rng
        self._delay_ns, self._batch_ns = round(1e9 * faults.delay_s), round(1e9 * faults.batch_s)
        self._queue: deque[tuple[int, bytes]] = deque()  # (arrival time in ns, data)

    @property
    def next_arrival_ns(self) -> int:
        return self._queue[0][0] if self._queue else NEVER_NS

    def send_bytes(self, now_ns: int, data: bytes) -> None:
        if data := self._corrupt_bytes(data):
            arrival_ns = now_ns + self._delay_ns
            if self._batch_ns:
                arrival_ns += self._batch_ns - arrival_ns % self._batch_ns
            self._queue.append((arrival_ns, data))

    def receive_bytes(self, now_ns: int) -> bytes:
        chunks = []
        while self.next_arrival_ns <= now_ns:
            chunks.append(self._queue.popleft()[1])
        return b"".join(chunks)

    def clear(self) -> None:
        self._queue.clear()

    def _corrupt_bytes(self, data: bytes) -> bytes:
        faults, rng = self._faults, self._rng
        if not faults.corruption_probability and not faults.loss_probability:
            return data
        masks = (rng.random(len(data)) < faults.corruption_probability) << rng.integers(8, size=len(data))
        corrupted = np.frombuffer(data, np.uint8) ^ masks.astype(np.uint8)
        return bytes(corrupted[rng.random(len(data)) >= faults.loss_probability])


class SimulatedLink:
    """The host's end of a link with `faults` to an emulated board. It advances the board's time."""

    def __init__(self, board: EmulatedBoard, faults: LinkFaults, seed: int = 0) -> None:
        self.board = board
        self._rng = create_rng(seed, "cable", "faults")
        self._to_board, self._to_host = LinkDirection(faults, self._rng), LinkDirection(faults, self._rng)
        self._bootloader_end_ns = 0

    @property
    def next_event_ns(self) -> int:
        """The time of the next tick or arrival of bytes."""
        return min(self.board.next_tick_ns, self._to_board.next_arrival_ns, self._to_host.next_arrival_ns)

    def exchange_bytes(self, now_ns: int, data: bytes = b"") -> bytes:
        """Send `data` at `now_ns`, run the board up to then, and return the bytes that have reached the host."""
        board, to_board = self.board, self._to_board
        if now_ns >= self._bootloader_end_ns:
            to_board.send_bytes(now_ns, data)
        while (event_ns := min(board.next_tick_ns, to_board.next_arrival_ns)) <= now_ns:
            if event_ns == board.next_tick_ns:
                sent = board.run_tick()
            else:
                sent = board.receive_bytes(event_ns, to_board.receive_bytes(event_ns))
            self._to_host.send_bytes(event_ns, sent)
        return self._to_host.receive_bytes(now_ns)

    def reboot(self, now_ns: int, bootloader_delay_s: float = 0.0) -> None:
        """Reset the board as opening an Arduino's port does: it sends noise, and ignores input for the delay."""
        self._to_board.clear()
        self.board.boot(now_ns)
        self._bootloader_end_ns = now_ns + round(1e9 * bootloader_delay_s)
        self._to_host.send_bytes(now_ns, self._rng.bytes(BOOTLOADER_NOISE_BYTES))


class PtyBoardServer:
    """Serves an emulated board on a pseudo-terminal, in real time.

    If this process stalls for more than MAX_CATCH_UP_NS, the board's clock skips the excess, so that the stall
    does not trip the watchdog. Unless `bootloader_delay_s` is None, opening the port reboots the board.
    """

    def __init__(
        self, bench: Bench, options: BoardOptions, faults: LinkFaults, bootloader_delay_s: float | None
    ) -> None:
        self._bootloader_delay_s = bootloader_delay_s
        self._trace_header = ",".join(["time", "armed", *bench.controls]) + "\n"
        self._trace_lines: list[str] | None = None  # not yet written; None without a trace
        self._link = SimulatedLink(EmulatedBoard(bench, options, self._record_outputs), faults, bench.seed)
        self._epoch_ns = 0
        self._is_host_connected = False

    def serve(
        self,
        symlink_path: Path,
        trace_path: Path | None,
        on_ready: Callable[[], None],
        is_stop_requested: Callable[[], bool],
    ) -> None:
        """Serve at `symlink_path` until a stop is requested. `trace_path` gets the outputs of each tick as CSV."""
        with ExitStack() as stack:
            master_fd = stack.enter_context(_open_pty(symlink_path))
            trace_file = stack.enter_context(_open_trace_file(trace_path)) if trace_path else None
            if trace_file:
                self._trace_lines = [self._trace_header]
                self._flush_trace(trace_file)
            on_ready()
            request_realtime_priority()
            self._epoch_ns = monotonic_ns()
            while not is_stop_requested():
                self._serve_next_event(master_fd)
                if trace_file:
                    self._flush_trace(trace_file)

    def _serve_next_event(self, master_fd: int) -> None:
        link, now_ns = self._link, monotonic_ns() - self._epoch_ns
        wakeup_ns = min(link.next_event_ns, now_ns + MAX_SLEEP_NS)
        select([master_fd] if self._is_host_connected else [], [], [], max(0, wakeup_ns - now_ns) * 1e-9)
        was_host_connected, data = self._is_host_connected, self._read_pty(master_fd)
        self._epoch_ns += max(0, monotonic_ns() - self._epoch_ns - wakeup_ns - MAX_CATCH_UP_NS)
        now_ns = monotonic_ns() - self._epoch_ns
        if self._is_host_connected and not was_host_connected and self._bootloader_delay_s is not None:
            link.reboot(now_ns, self._bootloader_delay_s)
        sent = link.exchange_bytes(now_ns, data)
        if sent and self._is_host_connected:
            with suppress(OSError):  # the host is not reading: the bytes are lost, as with a UART
                os.write(master_fd, sent)

    def _read_pty(self, master_fd: int) -> bytes:
        """Read without blocking. While no host has the port open, Linux gives EIO and macOS end of file."""
        try:
            data = os.read(master_fd, 4096)
        except OSError as error:
            self._is_host_connected = isinstance(error, BlockingIOError)
            return b""
        self._is_host_connected = bool(data)
        return data

    def _record_outputs(self, true_ns: int, is_armed: bool, outputs: list[float]) -> None:
        if self._trace_lines is not None:
            values = ",".join(f"{value:.7g}" for value in outputs)
            self._trace_lines.append(f"{(self._epoch_ns + true_ns) * 1e-9:.6f},{is_armed:d},{values}\n")

    def _flush_trace(self, trace_file: BinaryIO) -> None:
        if self._trace_lines:
            try:
                trace_file.write("".join(self._trace_lines).encode())
            except OSError as error:
                raise RigError(f"{trace_file.name}: cannot write the trace ({error.strerror})") from error
            self._trace_lines.clear()


def _open_trace_file(path: Path) -> BinaryIO:
    try:
        return path.open("wb", buffering=0)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; specify a writable file") from error


def _is_stale_symlink(path: Path, device: Path) -> bool:
    """Return whether a killed board left `path`: it links to a pty that is gone or is newer than the link."""
    if not path.is_symlink() or str(path.readlink()).rstrip(digits) != str(device).rstrip(digits):
        return False
    return path.readlink() == device or not path.exists() or path.stat().st_ctime > path.lstat().st_mtime


@contextmanager
def _open_pty(symlink_path: Path) -> Iterator[int]:
    """Yield the master descriptor of a new pty. `symlink_path` links to its device during the block."""
    if sys.platform == "win32":  # for the type checker: `hil board` rejects Windows
        raise NotImplementedError
    master_fd, slave_fd = os.openpty()
    try:
        tty.setraw(slave_fd)
        device = Path(os.ttyname(slave_fd))
        os.close(slave_fd)
        os.set_blocking(master_fd, False)
        try:
            if _is_stale_symlink(symlink_path, device):
                symlink_path.unlink()
            symlink_path.symlink_to(device)
        except OSError as error:
            raise InputError(
                f"{symlink_path}: {error.strerror}; stop any board that uses this path, or specify another"
            ) from error
        try:
            yield master_fd
        finally:
            if symlink_path.is_symlink() and symlink_path.readlink() == device:
                symlink_path.unlink()
    finally:
        os.close(master_fd)

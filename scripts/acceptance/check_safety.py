"""Measure the safety monitor on the benchmark rigs: injected faults, and fault-free runs that must not stop.

python scripts/acceptance/check_safety.py RIGS_DIRECTORY [--faults 500] [--runs 1000] [--cache DIRECTORY] [--c]

Each rig's policy is learned from a closed-loop log. Faults are injected on the rigs that need no start controller.
`--only arm` tests the `arm` preset instead, which follows its path with feedforward.
"""

import argparse
import ctypes
import json
import subprocess
import sys
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from itertools import cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec import structs
from threadpoolctl import threadpool_limits

from hil_controller import Policy, learn, load_bench, run
from hil_controller.storage.c_export import export_c
from hil_drivers.plants.models import ArmModel
from hil_drivers.rig import Mode
from hil_drivers.serial.protocol import Cause

SENSOR_FAULTS = "frozen", "detached", "zero", "rail", "reversed", "jump"
ACTUATOR_FAULTS = "stalled", "runaway"
FAULTS = *SENSOR_FAULTS, *ACTUATOR_FAULTS, "oscillation"
# The length of a run, in the rig's `phase_s`. An oscillation takes time to grow.
PHASE_COUNT, FAULT_PHASE_COUNT = 3, 8
AFFECTED_FRACTION = 0.05  # of an output's range: a final error beyond it shows that a fault affects the loop
MAX_MEASURED_RUNS = 20  # of each rig, that are repeated to measure the effect of their test pulses
ARM_SETPOINTS = 0.4, 1.3  # rad; the center of its path
HOLDABLE_FRACTION = 0.9  # of the half range of each control


@dataclass
class Scenario:
    """Setpoints and loads by tick, the plant's deviations from the logged one, and at most one fault."""

    setpoints: dict[int, np.ndarray]
    loads: dict[int, float] = field(default_factory=dict)
    gain: float = 1.0
    noise_factor: float = 1.0
    friction_factor: float = 1.0
    stiction: float = 0.0  # of the actuator, as a fraction of its range
    is_cold_start: bool = False
    fault: str | None = None
    fault_tick: int = 0
    forced_stop_tick: int | None = None  # at which an ideal detector sets the safe outputs


@dataclass
class Outcome:
    cause: str | None = None  # of the stop
    stop_tick: int = 0
    crossing_tick: int | None = None  # when a true output first reached its limit
    final_error: float = 0.0  # as a fraction of the output's range


class PythonRunner:
    def __init__(self, policy):
        self._controller = policy.controller()
        self._names, self._setpoints = policy.layout.measurement_names, None
        if any(state.trajectory for state in policy.states):
            self._controller.follow_trajectory()
            self._setpoints = list(ARM_SETPOINTS)
        self.pulse_count, self.readings = 0, []

    def set_reference(self, setpoints):
        """A trajectory continues until the setpoints change."""
        if setpoints != self._setpoints:
            self._controller.set_reference(dict(zip(self._names, setpoints)))
            self._setpoints = setpoints

    def step(self, readings):
        """Return the controls and the cause of a stop."""
        was_pulsing, controls = self._controller.is_pulsing, self._controller.step(readings).tolist()
        self.pulse_count += self._controller.is_pulsing and not was_pulsing
        self.readings.append(readings)
        return controls, self._controller.fault[0] if self._controller.mode is Mode.STOPPED else None


class ExportedRunner:
    def __init__(self, policy, library):
        self._library, self._controls = library, (ctypes.c_float * len(policy.controls))()
        self._vector_type = ctypes.c_float * len(policy.states)
        library.rig_init()

    def set_reference(self, setpoints):
        self._library.rig_aim(self._vector_type(*setpoints))

    def step(self, readings):
        is_stopped = self._library.rig_step(self._vector_type(*readings), self._controls) == Mode.STOPPED
        return list(self._controls), Cause(
            self._library.rig_get_fault(None)
        ).name.lower() if is_stopped else None


def create_arm_rig():
    """Describe the `arm` preset as a benchmark rig. Its load is a torque at the shoulder."""
    rig, bench, dynamics = import_module("rig"), load_bench("arm"), ArmModel().create_dynamics()
    joints = [(name, bench.states[name], setpoint) for name, setpoint in zip(("q1", "q2"), ARM_SETPOINTS)]
    return rig.Rig(
        name="arm",
        make_flow=lambda friction_factor: lambda x, u, a: dynamics(x, u, (a[0], 0.0)),
        measure=lambda x, u, a: x[:2],
        initial_state=(0.0,) * 4,
        outputs=tuple(
            rig.Output(name, q.limit, 0.0, q.quantizer.step, (value,) * 2) for name, q, value in joints
        ),
        inputs=tuple(rig.Input(name, control.limit) for name, control in bench.controls.items()),
        rate_hz=bench.rate,
        substeps=1,
        phase_s=2.0,
        load=-6.0,
    )


def load_policy(rig, rigs_directory, cache_directory, seed=0):
    """Return the rig's policy, which is learned from a closed-loop log unless `cache_directory` has it."""
    record, path = import_module("record"), cache_directory / f"{rig.name}.json"
    cache_directory.mkdir(exist_ok=True)
    if not path.exists() and rig.name == "arm":
        bench = load_bench("arm", {"seed": seed, "phases.operate": 0.1})
        run(bench, virtual=True, out=path.with_suffix(""), report=False).policy.save(path)
    elif not path.exists():
        references = json.loads((rigs_directory / "reference.json").read_text())
        log, bench = path.with_suffix(".csv"), path.with_suffix(".toml")
        record.record_log(rig, references[rig.name]["optimized_pid"]["gains"], log, seed)
        bench.write_text(record.format_bench(rig))
        learn(log, load_bench(bench), out=path)
    return Policy.load(path)


def compile_policy(policy, directory):
    source = export_c(policy, directory / "rig")[0]
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", directory / "rig.so"], check=True)
    return ctypes.CDLL(str(directory / "rig.so"))


@cache
def find_equilibrium(rig, setpoints):
    return import_module("score").find_equilibrium(rig, np.array(setpoints))


def advance_state(flow, x, u, a, step_s):
    """One Runge-Kutta step, on lists."""
    k1 = flow(x, u, a)
    k2 = flow([value + step_s / 2 * slope for value, slope in zip(x, k1)], u, a)
    k3 = flow([value + step_s / 2 * slope for value, slope in zip(x, k2)], u, a)
    k4 = flow([value + step_s * slope for value, slope in zip(x, k3)], u, a)
    return [value + step_s / 6 * (p + 2 * (q + r) + s) for value, p, q, r, s in zip(x, k1, k2, k3, k4)]


def simulate_scenario(rig, runner, scenario, rng):
    """Run to the end or, after a stop, for one more phase with safe controls and no load."""
    phase_ticks, flow = round(rig.phase_s * rig.rate_hz), rig.make_flow(scenario.friction_factor)
    x, u = map(list, find_equilibrium(rig, tuple(scenario.setpoints[0])))
    safe = [control.safe for control in rig.inputs]
    if scenario.is_cold_start:
        x, u = list(rig.initial_state), safe
    queues = [deque([value] * control.delay_ticks) for value, control in zip(u, rig.inputs)]
    i, j, side, size = (
        rng.integers(len(rig.outputs)),
        rng.integers(len(u)),
        rng.integers(2),
        rng.uniform(0.1, 0.3),
    )
    widths = [output.limit[1] - output.limit[0] for output in rig.outputs]
    bands = [scenario.stiction * (control.limit[1] - control.limit[0]) for control in rig.inputs]
    end_tick = (FAULT_PHASE_COUNT if scenario.fault else PHASE_COUNT) * phase_ticks
    noises = rng.normal(size=(end_tick, len(widths))) * [output.noise_rms for output in rig.outputs]
    noises = (scenario.noise_factor * noises).tolist()
    outcome, load, positions, held, last_sensed, tick = Outcome(), [0.0], list(u), 0.0, 0.0, 0
    while tick < end_tick:
        y = rig.measure(x, u, load)
        if any(not output.limit[0] < value < output.limit[1] for value, output in zip(y, rig.outputs)):
            outcome.crossing_tick = tick
            if outcome.cause or not scenario.fault or tick > scenario.fault_tick:
                return outcome
        if not outcome.cause:
            if tick in scenario.setpoints:
                runner.set_reference(setpoints := scenario.setpoints[tick].tolist())
            load = [scenario.loads.get(tick, load[0])]
            fault = scenario.fault if tick >= scenario.fault_tick else None
            sensed = list(y)
            sensed[i] = last_sensed = last_sensed if fault == "detached" else y[i]
            readings = [
                round((value + noise) / output.quantizer_step) * output.quantizer_step
                for value, noise, output in zip(sensed, noises[tick], rig.outputs)
            ]
            if fault in SENSOR_FAULTS:
                readings[i] = {
                    "frozen": held,
                    "detached": readings[i],  # constant, apart from its noise
                    "zero": 0.0,
                    "rail": rig.outputs[i].limit[side],
                    "reversed": -readings[i],
                    "jump": readings[i] + (2 * side - 1) * size * widths[i],
                }[fault]
            held = readings[i]
            commands, outcome.cause = runner.step(readings)
            if tick == scenario.forced_stop_tick:
                outcome.cause = "forced"
            positions = [
                new if abs(new - old) >= band else old for new, old, band in zip(commands, positions, bands)
            ]
            applied = [rest + scenario.gain * (value - rest) for value, rest in zip(positions, safe)]
            if fault in ACTUATOR_FAULTS:
                is_low = side == 0 and rig.inputs[j].limit[0] != safe[j]
                applied[j] = safe[j] if fault == "stalled" else rig.inputs[j].limit[0 if is_low else 1]
            elif fault == "oscillation" and tick == scenario.fault_tick:
                queues[j].extendleft([u[j]] * runner.destabilizing_ticks)
            if outcome.cause:
                if not scenario.fault:
                    outcome.stop_tick = tick
                    return outcome
                outcome.stop_tick, end_tick, applied, load = tick, tick + phase_ticks, safe, [0.0]
        for queue, value in zip(queues, applied):
            queue.append(value)
        u = [queue.popleft() for queue in queues]
        for _ in range(rig.substeps):
            x = advance_state(flow, x, u, load, 1 / rig.rate_hz / rig.substeps)
        tick += 1
    outcome.final_error = max(
        abs(value - target) / width for value, target, width in zip(y, setpoints, widths)
    )
    return outcome


def is_holdable(rig, setpoints, load, gain):
    """Return whether a control within HOLDABLE_FRACTION of its range holds the setpoints against the load."""
    flow = rig.make_flow(0.0)
    loaded = replace(rig, make_flow=lambda _: lambda x, u, a: flow(x, u, [load]))
    controls = import_module("score").find_equilibrium(loaded, setpoints)[1]
    return all(
        abs(control.safe + (value - control.safe) / gain - np.mean(control.limit))
        <= HOLDABLE_FRACTION * np.ptp(control.limit) / 2
        for value, control in zip(controls, rig.inputs)
    )


def draw_fault_free_scenario(rig, rng):
    """Two setpoint steps of up to a quarter of the range, and two steps to up to twice the rig's load."""
    tick_count = round(PHASE_COUNT * rig.phase_s * rig.rate_hz)
    first = import_module("score").get_reference(rig, 0)
    low, high = np.array([output.limit for output in rig.outputs]).T
    ticks = rng.integers(tick_count // 10, tick_count * 9 // 10, 4).tolist()
    scenario = Scenario(
        {0: first},
        gain=rng.choice([0.7, 1.0, 1.3]),
        noise_factor=rng.uniform(1, 2),
        friction_factor=rng.uniform(0.7, 2),
        stiction=rng.choice([0, 0.02]),
        is_cold_start=rng.random() < 0.3,
    )
    for tick in ticks[:2]:
        setpoints = first + (high - low) * (rng.uniform(-0.25, 0.25) + rng.uniform(-0.03, 0.03, len(first)))
        scenario.setpoints[tick] = np.clip(setpoints, low + (high - low) / 8, high - (high - low) / 8)
    for tick in ticks[2:]:
        load = rig.load * rng.uniform(-1, 2)
        if all(is_holdable(rig, setpoints, load, scenario.gain) for setpoints in scenario.setpoints.values()):
            scenario.loads[tick] = load
    return scenario


def draw_fault_scenario(rig, fault, rng):
    """The setpoint changes after the first phase and, in half of the runs, after the second."""
    phase_ticks, get_reference = round(rig.phase_s * rig.rate_hz), import_module("score").get_reference
    setpoints = {phase * phase_ticks: get_reference(rig, phase % 2) for phase in range(rng.integers(2, 4))}
    return Scenario(setpoints, fault=fault, fault_tick=int(phase_ticks * rng.uniform(0.3, 1.9)))


def simulate_fault(rig, policy, create_runner, fault, seed, forced_delay_ticks=None):
    """Return the fault's tick and the outcome. With `forced_delay_ticks`, an ideal detector stops the rig."""
    rng, runner = np.random.default_rng(seed), create_runner(policy)
    scenario = draw_fault_scenario(rig, fault, rng)
    runner.destabilizing_ticks = round(rng.uniform(1.5, 2.5) * policy.verdict.delay_margin * rig.rate_hz)
    if forced_delay_ticks is not None:
        scenario.forced_stop_tick = scenario.fault_tick + forced_delay_ticks
    return scenario.fault_tick, simulate_scenario(rig, runner, scenario, rng)


def classify_outcome(outcome, is_avoidable):
    """Return the column of the table. `is_avoidable` is called only if a limit was reached."""
    if outcome.crossing_tick is None:
        return (
            "stopped"
            if outcome.cause
            else "missed"
            if outcome.final_error > AFFECTED_FRACTION
            else "harmless"
        )
    return "unavoidable" if not is_avoidable() else "coasted" if outcome.cause else "late"


def check_faults(rigs, policies, create_runner, seeds):
    """Print the outcomes and the times to safe outputs, and return the number of failures.

    stopped      the rig was stopped, and no true output reached its limit, also during one more phase
    harmless     no stop, and the fault did not affect the loop
    missed       no stop, and the fault affected the loop
    late         a limit was reached before the outputs were safe
    coasted      a limit was reached with safe outputs
    unavoidable  a failed actuator reaches a limit even if the outputs are safe from the fault's first tick
    """
    cases, results = cycle(product(FAULTS, [rig for rig in rigs if not rig.start_pid])), defaultdict(list)
    for seed, (fault, rig) in zip(seeds, cases):
        simulate = partial(simulate_fault, rig, policies[rig.name], create_runner, fault, seed)
        fault_tick, outcome = simulate()
        column = classify_outcome(
            outcome,
            lambda fault=fault, simulate=simulate: (
                fault not in ACTUATOR_FAULTS or simulate(0)[1].crossing_tick is None
            ),
        )
        results[rig.name, fault].append(
            (column, outcome.cause, (outcome.stop_tick - fault_tick) / rig.rate_hz)
        )
        if column in ("missed", "late"):
            print(f"{rig.name} seed {seed}: {fault} at tick {fault_tick} was {column}; {outcome}")
    print(f"{'rig':11} {'fault':11} median and maximum time, s")
    for (name, fault), runs in sorted(results.items(), key=lambda item: item[0][0]):
        times = [time_s for _, cause, time_s in runs if cause] or [np.nan]
        causes = " ".join(sorted({cause for _, cause, _ in runs if cause}))
        counts = format_counts(column for column, _, _ in runs)
        print(f"{name:11} {fault:11} {np.median(times):10.4g} {max(times):10.4g}  {counts:28} {causes}")
    columns = [column for runs in results.values() for column, _, _ in runs]
    print(f"{len(columns)} faults: {format_counts(columns)}")
    return sum(column in ("missed", "late", "coasted") for column in columns)


def format_counts(columns):
    return ", ".join(f"{count} {column}" for column, count in Counter(columns).most_common())


def simulate_fault_free_run(rig, policy, seed):
    rng, runner = np.random.default_rng(seed), PythonRunner(policy)
    scenario = draw_fault_free_scenario(rig, rng)
    return scenario, runner, simulate_scenario(rig, runner, scenario, rng)


def measure_pulse_motion(rig, policy, seed, readings):
    """Return the largest difference from the same run without a detector, as a fraction of an output's range."""
    unpulsed = simulate_fault_free_run(rig, structs.replace(policy, fault_thresholds=()), seed)[1].readings
    differences = np.subtract(readings[: len(unpulsed)], unpulsed[: len(readings)])
    return np.abs(differences / [np.ptp(output.limit) for output in rig.outputs]).max()


def check_fault_free_runs(rigs, policies, seeds):
    """Print each stop and the effect of test pulses, and return the number of stops. A run ends at a true limit."""
    trip_count, crossing_count, pulses_by_rig = 0, 0, defaultdict(list)
    for seed in seeds:
        rig = rigs[seed % len(rigs)]
        scenario, runner, outcome = simulate_fault_free_run(rig, policies[rig.name], seed)
        if runner.pulse_count:
            pulses = pulses_by_rig[rig.name]
            is_measured = len(pulses) < MAX_MEASURED_RUNS
            motion = (
                measure_pulse_motion(rig, policies[rig.name], seed, runner.readings) if is_measured else 0.0
            )
            pulses.append((runner.pulse_count, motion))
        crossing_count += outcome.crossing_tick is not None
        if outcome.cause:
            trip_count += 1
            print(f"{rig.name} seed {seed}: {outcome.cause} at tick {outcome.stop_tick}; {scenario}")
    for name, pulses in pulses_by_rig.items():
        counts, motions = zip(*pulses)
        print(
            f"{name}: {sum(counts)} test pulses in {len(counts)} runs moved it by up to {max(motions):.2%} of its range"
        )
    print(f"{len(seeds)} fault-free runs: {trip_count} stopped; {crossing_count} ended at a true limit")
    return trip_count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--runs", type=int, default=1000, help="fault-free runs")
    parser.add_argument("--first", type=int, default=0, help="the first seed, and that of the logs")
    parser.add_argument("--only", nargs="+", help="names of rigs")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the learned policies")
    parser.add_argument("--c", action="store_true", help="inject the faults into exported C")
    options = parser.parse_args()
    sys.path.insert(0, str(options.directory))
    catalog = import_module("catalog").RIGS
    rigs = [create_arm_rig() if name == "arm" else catalog[name] for name in options.only or catalog]
    with TemporaryDirectory() as directory, threadpool_limits(1):
        cache_directory = options.cache or Path(directory)
        policies = {
            rig.name: load_policy(rig, options.directory, cache_directory, options.first) for rig in rigs
        }
        libraries = {
            id(policy): compile_policy(policy, Path(directory, name))
            for name, policy in policies.items()
            if options.c
        }

        def create_runner(policy):
            return ExportedRunner(policy, libraries[id(policy)]) if options.c else PythonRunner(policy)

        first = options.first
        failure_count = check_faults(rigs, policies, create_runner, range(first, first + options.faults))
        # Exported C accepts only the setpoints that the policy was verified for.
        failure_count += check_fault_free_runs(rigs, policies, range(first, first + options.runs))
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()

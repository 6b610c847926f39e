"""The checks made before a rig is armed, and those of the commands that a running bench receives."""

from math import inf, isclose
from sys import float_info

from msgspec.structs import replace

from hil_controller.backends.registry import Backend
from hil_controller.config.bench import ROLES, Bench
from hil_controller.config.channels import ClockTable
from hil_controller.config.fields import suggest_choice
from hil_controller.config.sections import DECENTRALIZED_METHODS
from hil_controller.control.policy import Policy, VerificationResult
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.control.safety import compute_soft_limits
from hil_controller.messages import Message, ReferenceCommand
from hil_controller.simulation.channel_model import Fault
from hil_drivers.errors import InputError, UnsafePolicyError
lazy from hil_controller.verification.trajectory_checks import check_trajectory


def check_run(backend: Backend, policy: Policy | None, requested_bench: Bench) -> None:
    """Raise InputError or UnsafePolicyError unless the back end's bench can run, under `policy` if given.

    `requested_bench` is the bench before the back end completed it.
    """
    bench, capabilities = backend.bench, backend.capabilities
    if capabilities.is_hardware:
        _check_hardware_channels(bench)
    for fault in bench.faults:
        validate_command(backend, policy, fault.build_model())
    if backend.virtual:
        _check_virtual_time(bench)
    if policy:
        check_policy(policy, bench)
        if capabilities.is_hardware:
            _check_policy_setpoints(policy, bench)
            _check_delay_margin(policy, requested_bench)
    elif not bench.controller and not capabilities.is_decentralized:
        check_learnable(bench)


def check_policy(policy: Policy, bench: Bench) -> None:
    """Raise InputError if `policy` does not match `bench`, and UnsafePolicyError if it is not verified."""
    if not bench.capabilities.responds_to_control:
        raise InputError(
            "plant.kind: this plant does not respond to a policy; deploy to a rig or a simulated plant"
        )
    _check_policy_channels(policy, bench)
    if not bench.controller and not isclose(policy.rate, bench.rate, rel_tol=1e-6):
        raise InputError(
            f"rate: the policy was verified at {policy.rate:g} Hz, not {bench.rate:g}; learn it at this rate"
        )
    for state, (name, table) in zip(policy.states, bench.states.items()):
        if state.derived != table.derived:
            raise InputError(
                f"states.{name}.derived: the policy has {str(state.derived).lower()}; use its bench"
            )
        if "setpoint" in table.model_fields_set:
            values = [value for _, value in table.schedule] or [table.initial_setpoint]
            for value in table.setpoint_bounds if table.trajectory else values:
                state.check_setpoints(value)
    skips_verification = bench.learning.run_refused or not bench.learning.gate
    if not (skips_verification and bench.capabilities.has_ground_truth):
        _check_verdict(policy.verdict)
        if bench.trajectories:
            try:
                check_trajectory(policy, bench.build_operating_states(policy), bench.build_problem().controls)
            except PolicyRejectedError as error:
                raise UnsafePolicyError(str(error)) from error


def check_learnable(bench: Bench) -> None:
    """Raise InputError if the size or the method of `bench` rules out learning a single policy."""
    bench.build_problem().check_size()
    for method in bench.learning.method, bench.learning.compare:
        if method in DECENTRALIZED_METHODS:
            raise InputError(
                f"learning.method: {method} is for a simulated team of agents; use reconciled here"
            )


def validate_command(backend: Backend, policy: Policy | None, message: Message) -> None:
    """Raise InputError unless `message` is a fault or a setpoint change that the run can apply."""
    backend.validate_command(message)
    match message:
        case Fault():
            _check_fault(backend.bench, message)
        case ReferenceCommand():
            _check_reference_command(backend.bench, policy, message)
        case _:
            raise InputError("a running bench accepts only setpoints and faults")


def _check_hardware_channels(bench: Bench) -> None:
    """A rate with no limit is accepted: the plant node's configuration derives one."""
    assert bench.plant
    for role in ROLES:
        for name, table in getattr(bench, role).items():
            if table.clock != ClockTable() and not bench.plant.permits_faults:
                raise InputError(
                    f"{role}.{name}.clock: this is an injected fault; remove it, or set plant.allow_faults"
                )
            requires_limit = role == "controls" or (
                role == "states" and not (table.rate_of or name in bench.continuous_states)
            )
            if requires_limit and not table.limit:
                raise InputError(f"{role}.{name}.limit: hardware requires a limit; add it")


def _check_virtual_time(bench: Bench) -> None:
    if not bench.capabilities.supports_virtual_time:
        raise InputError(
            "--virtual: this rig runs only in real time; omit it, or use --lockstep with a simulated plant"
        )
    if (bench.controller and bench.controller.socket) or (bench.network and bench.network.remote):
        raise InputError(f"{bench.name}: a ZeroMQ client or a remote node needs real time; omit --virtual")


def _check_policy_channels(policy: Policy, bench: Bench) -> None:
    for role, channels, tables in (
        ("states", policy.states, bench.states),
        ("controls", policy.controls, bench.controls),
    ):
        names = [channel.name for channel in channels]
        if names != list(tables):
            raise InputError(
                f"{role}: the policy has {', '.join(names)} and the bench {', '.join(tables)}; use its bench"
            )
        for channel in channels:
            unit = tables[channel.name].unit
            if channel.unit and unit and channel.unit != unit:
                raise InputError(
                    f"{role}.{channel.name}.unit: the policy was learned in {channel.unit}, not {unit}; "
                    "use its bench"
                )


def _check_verdict(verdict: VerificationResult) -> None:
    if not verdict.accepted:
        raise UnsafePolicyError(f"the gate did not accept this policy: {verdict.reason}")
    if verdict.delay_margin is not None and verdict.unexplained_shift >= verdict.delay_margin:
        raise UnsafePolicyError(
            f"in the policy's log the states lag the controls by {1e3 * verdict.unexplained_shift:.3g} ms, "
            f"and the delay margin is {1e3 * verdict.delay_margin:.3g} ms, so the loop is unstable if the lag "
            "is a delay; learn it again with the delay declared as `latency`, or from a run, whose clock "
            "synchronization distinguishes clock offset from delay"
        )


def _check_policy_setpoints(policy: Policy, bench: Bench) -> None:
    """The rig's limits may be tighter than those under which the policy was learned."""
    for state, table in zip(policy.states, bench.states.values()):
        low, high = compute_soft_limits(*(table.limit or (-inf, inf)))
        if "setpoint" not in table.model_fields_set and not low < state.setpoint < high:
            raise InputError(
                f"states.{state.name}.limit: the policy's setpoint, {state.setpoint:g}, is too near it; "
                "widen the limit, or give another setpoint"
            )


def _check_delay_margin(policy: Policy, bench: Bench) -> None:
    """The added delay is one tick, plus the largest sensor and actuator latencies unknown to the policy."""
    added_delay_s = 1 / policy.rate
    for channels, tables in (policy.states, bench.states), (policy.controls, bench.controls):
        added_delay_s += max(0.0, *(tables[channel.name].latency - channel.latency for channel in channels))
    margin_s = policy.verdict.delay_margin
    if margin_s is not None and added_delay_s >= margin_s:
        raise UnsafePolicyError(
            f"the policy's delay margin is {1e3 * margin_s:.3g} ms, and the bench's latencies and one tick "
            f"add {1e3 * added_delay_s:.3g} ms; learn it again with this bench"
        )


def _check_fault(bench: Bench, fault: Fault) -> None:
    assert bench.plant
    if fault.channel not in bench.channels:
        hint = suggest_choice(fault.channel, bench.channels)
        raise InputError(f"{fault.channel}: no node has this channel; {hint}")
    if not bench.plant.permits_faults:
        raise InputError("faults: this rig is hardware; set plant.allow_faults = true to inject faults")
    if fault.alters_values and not bench.capabilities.supports_value_faults:
        raise InputError(
            "faults: this rig reads its own sensors; inject only step, drift_ppm, jitter or death"
        )


def _check_reference_command(bench: Bench, policy: Policy | None, command: ReferenceCommand) -> None:
    states = {state.name: state for state in (policy or bench.build_problem()).states}
    for name, value in command.setpoints.items():
        if name not in states:
            raise InputError(f"{name}: no such state; {suggest_choice(name, states)}")
        state = states[name]
        if bench.controller and not bench.controller.policy:
            # A user's controller has no verified setpoint range, so only the soft limits apply.
            limit = state.limit or (-float_info.max, float_info.max)
            state = replace(state, setpoint_range=compute_soft_limits(*limit))
        state.check_setpoints(value)

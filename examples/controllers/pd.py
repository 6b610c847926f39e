"""A PD controller for the arm, with a common bug and without it. Both take only samples that are new."""

from operator import gt, ne

KP, KD = 30.0, 4.0


def make_trusting():
    """A sample is new if its timestamp is later. After a clock steps back or wraps, none is, and the arm diverges."""
    return _create_controller(is_new=gt)


def make():
    """A sample is new if its timestamp has changed, in either direction."""
    return _create_controller(is_new=ne)


def _create_controller(is_new):
    last_timestamps, x = {}, {}

    def step(stamps, values):
        for name in "q1", "q2", "dq1", "dq2":
            if name not in last_timestamps or is_new(stamps[name], last_timestamps[name]):
                last_timestamps[name], x[name] = stamps[name], values[name]
        return [KP * (values[f"q{j}.setpoint"] - x[f"q{j}"]) - KD * x[f"dq{j}"] for j in (1, 2)]

    return step

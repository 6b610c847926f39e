"""A PID controller that takes its time steps from the encoder's timestamps, as long as they are plausible."""

KP, KI, KD = 30.0, 90.0, 2.0
PERIOD = 0.002
FILTER_S = 0.01
MAX_VOLTS = 12.0


def make():
    """The bench calls this once per run, and the returned function once per tick."""
    previous_sample, speed, integral = None, 0.0, 0.0

    def step(stamps, values):
        nonlocal previous_sample, speed, integral
        timestamp, angle = stamps["angle"], values["angle"]
        if previous_sample and timestamp != previous_sample[0]:
            dt = timestamp - previous_sample[0]
            dt = dt if 0 < dt < 5 * PERIOD else PERIOD  # otherwise the clock has jumped
            speed += (angle - previous_sample[1] - speed * dt) / (FILTER_S + dt)
        previous_sample = timestamp, angle
        error = values["angle.setpoint"] - angle
        volts = KP * error + integral - KD * speed
        if abs(volts) < MAX_VOLTS:
            integral += KI * error * PERIOD
        return {"volts": volts}

    return step

// A PID controller under test. For each line "time timestamp angle angle_setpoint speed_setpoint" from the bench,
// it answers with the motor's voltage. See ../bench.toml.

// With 0, the controller trusts the encoder's timestamps, and fails the bench when that clock steps.
#ifndef CHECK_TIMESTAMPS
#define CHECK_TIMESTAMPS 1
#endif

const float KP = 14.0, KI = 40.0, KD = 0.9;
const float PERIOD_S = 0.01, FILTER_S = 0.01, MAX_VOLTS = 12.0;

float computeVolts(float timestamp, float angle, float setpoint) {
    static bool hasSample = false;
    static float previousTimestamp, previousAngle, speed, integral;
    float dt = hasSample ? timestamp - previousTimestamp : 0;
    if (CHECK_TIMESTAMPS && (dt < 0 || dt > 5 * PERIOD_S)) dt = PERIOD_S;
    if (dt != 0) speed += (angle - previousAngle - speed * dt) / (FILTER_S + dt);
    hasSample = true;
    previousTimestamp = timestamp;
    previousAngle = angle;

    float error = setpoint - angle;
    float volts = KP * error + integral - KD * speed;
    if (fabs(volts) < MAX_VOLTS) integral += KI * error * dt;
    return constrain(volts, -MAX_VOLTS, MAX_VOLTS);
}

void setup() {
    Serial.begin(115200);
    Serial.println("# ArmPid");
}

void loop() {
    char line[128], *cursor = line;
    size_t length = Serial.readBytesUntil('\n', line, sizeof line - 1);
    if (length == 0) return;
    line[length] = '\0';
    float inputs[4];
    for (float &input : inputs) input = strtod(cursor, &cursor);  // parseFloat reads no exponent
    Serial.println(computeVolts(inputs[1], inputs[2], inputs[3]), 4);
}

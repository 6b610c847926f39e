// The largest rig that fits an Uno. The readings are nonzero and vary, so no zero-operand fast path applies.
#include <Hil.h>

const hil_sensor sensors[] = {
    {"q1", "rad", -6, 6, 0.001, false, 65536},
    {"q2", "rad", -6, 6, 0.001, false, 65536},
    {"dq1", "rad/s", -50, 50, 0.01},
    {"dq2", "rad/s", -50, 50, 0.01},
};
const hil_output outputs[] = {{"u1", "N m", -30, 30, 0}, {"u2", "N m", -15, 15, 0}};

void sense(float *readings) {
    static uint8_t count;
    count++;
    for (uint8_t i = 0; i < 4; i++) readings[i] = uint8_t(count + 37 * i) + 1;
}

void drive(const float *values) {
    analogWrite(9, int(fabs(values[0]) * 8.5f));
    analogWrite(10, int(fabs(values[1]) * 17));
}

const hil_rig rig = {"four-states", 1000, sensors, 4, outputs, 2, sense, drive};

void setup() { Hil.begin(rig, 1000000); }

void loop() { Hil.poll(); }

// The Uno R4's PWM class.
#include <Arduino.h>

struct PwmOut {
    int pin;
    PwmOut(int pin) : pin(pin) {}
    void begin(float, float percent) { pulse_perc(percent); }
    void pulse_perc(float percent) { analogWrite(pin, int(2.55f * percent + 0.5f)); }
};

// A geared motor with a quadrature encoder, on a driver with PWM and direction inputs.
// Change the pins, the numbers, and sense() and drive() to suit your rig. On an ESP32, pins 3, 8 and 9 are in
// use by the serial port and the flash memory.
#include <Hil.h>
#include <HilWatchdog.h>
#ifdef ARDUINO_ARCH_RENESAS
#include <pwm.h>
#endif

const uint8_t ENCODER_A = 2, ENCODER_B = 3;
const uint8_t MOTOR_PWM = 9, MOTOR_DIRECTION = 8; // pull MOTOR_PWM down: pins float during a reset
const float COUNTS_PER_TURN = 2048;               // of the output shaft, counting both edges of A
const float SUPPLY_VOLTS = 12;
const float RATE_HZ = 500; // maximum; on an Uno this leaves half of each tick for the encoder
const uint32_t BAUD = 500000; // exact on an AVR; a CP2102 bridge cannot run at 1000000

const hil_sensor sensors[] = {
    // name, unit, low, high, units per count, needs zeroing, wraps after
    {"angle", "rad", -3, 3, TWO_PI / COUNTS_PER_TURN, true, 65536},
};
const hil_output outputs[] = {
    // name, unit, low, high, safe
    {"volts", "V", -SUPPLY_VOLTS, SUPPLY_VOLTS, 0},
};

volatile uint16_t count;

void onEdge() { count += digitalRead(ENCODER_A) == digitalRead(ENCODER_B) ? -1 : 1; }

void sense(float *readings) {
    noInterrupts();
    uint16_t countSnapshot = count;
    interrupts();
    readings[0] = countSnapshot;
}

// The default PWM frequency of 490 Hz would beat against the loop, and common drivers accept up to 20 kHz.
#ifdef ARDUINO_ARCH_RENESAS
PwmOut motorPwm(MOTOR_PWM);
#endif

void startPwm() {
#if defined(ARDUINO_ARCH_RENESAS)
    motorPwm.begin(16000.0f, 0.0f);
#elif defined(__AVR_ATmega1280__) || defined(__AVR_ATmega2560__) // timer 2 drives pins 9 and 10: 7.8 kHz
    TCCR2A |= _BV(WGM21);
    TCCR2B = _BV(CS21);
#elif defined(ARDUINO_ARCH_AVR) // timer 1 drives pins 9 and 10: 7.8 kHz
    TCCR1B = _BV(WGM12) | _BV(CS11);
#endif
}

void drive(const float *values) {
    digitalWrite(MOTOR_DIRECTION, values[0] < 0 ? HIGH : LOW);
#ifdef ARDUINO_ARCH_RENESAS
    motorPwm.pulse_perc(fabs(values[0]) * (100 / SUPPLY_VOLTS));
#else
    analogWrite(MOTOR_PWM, int(fabs(values[0]) * (255 / SUPPLY_VOLTS) + 0.5f));
#endif
}

const hil_rig rig = {"encoder-motor",    RATE_HZ, sensors, HIL_COUNT(sensors), outputs,
                     HIL_COUNT(outputs), sense,   drive};

void setup() {
    pinMode(MOTOR_PWM, OUTPUT);
    pinMode(MOTOR_DIRECTION, OUTPUT);
    pinMode(ENCODER_A, INPUT_PULLUP);
    pinMode(ENCODER_B, INPUT_PULLUP);
    attachInterrupt(digitalPinToInterrupt(ENCODER_A), onEdge, CHANGE);
    startPwm();
    Hil.begin(rig, BAUD);
    HilWatchdog::start();
}

void loop() {
    Hil.poll();
    HilWatchdog::refresh();
}

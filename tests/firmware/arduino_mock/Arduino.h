// A mock Arduino core for the host, in virtual time. One MOCK_* macro selects the behaviour of `Serial`.
#ifndef ARDUINO_H
#define ARDUINO_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#define TWO_PI 6.283185307179586
enum { LOW, HIGH, OUTPUT, INPUT_PULLUP, CHANGE };

unsigned long micros();
void analogWrite(int pin, int value);
void startHardwareWatchdog();
void refreshHardwareWatchdog();

inline void pinMode(int, int) {}
inline void digitalWrite(int, int) {}
inline int digitalRead(int) { return LOW; }
inline int digitalPinToInterrupt(int pin) { return pin; }
inline void attachInterrupt(int, void (*)(), int) {}
inline void noInterrupts() {}
inline void interrupts() {}
inline void enableLoopWDT() { startHardwareWatchdog(); }

class Stream {
  public:
    virtual int read() = 0;
    virtual size_t write(const uint8_t *bytes, size_t count) = 0;
#ifndef MOCK_DUE
    virtual int availableForWrite() { return 0; }
#endif
};

class MockSerial : public Stream {
  public:
    void begin(unsigned long baud);
    int read();
    size_t write(const uint8_t *bytes, size_t count);
    int availableForWrite();
};

extern MockSerial Serial;

#endif

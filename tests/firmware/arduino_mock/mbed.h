// Mbed's watchdog class.
#include <Arduino.h>

namespace mbed {
struct Watchdog {
    static Watchdog get_instance() { return {}; }
    void start(uint32_t) { startHardwareWatchdog(); }
    void kick() { refreshHardwareWatchdog(); }
};
} // namespace mbed

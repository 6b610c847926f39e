// The Uno R4's watchdog library.
#include <Arduino.h>

static struct {
    void begin(uint32_t) { startHardwareWatchdog(); }
    void refresh() { refreshHardwareWatchdog(); }
} WDT;

// The chip's hardware watchdog, which resets it if the sketch hangs. The pins then float, so pull the
// driver's inputs to their safe level. On a core that is not listed here, both functions do nothing.
#ifndef HIL_WATCHDOG_H
#define HIL_WATCHDOG_H

#include <Arduino.h>

#if defined(ARDUINO_ARCH_AVR)
#include <avr/wdt.h>
#elif defined(ARDUINO_ARCH_RENESAS)
#include <WDT.h>
#elif defined(ARDUINO_ARCH_MBED)
#include <mbed.h>
#endif

struct HilWatchdog {
    // Call at the end of setup(). The timeout is about 120 ms; on an ESP32 it is that of the task watchdog.
    static void start() {
#if defined(ARDUINO_ARCH_AVR)
        wdt_enable(WDTO_120MS);
#elif defined(ARDUINO_ARCH_RENESAS)
        WDT.begin(120);
#elif defined(ARDUINO_ARCH_MBED)
        mbed::Watchdog::get_instance().start(120);
#elif defined(ARDUINO_ARCH_ESP32)
        enableLoopWDT(); // the core refreshes it between calls of loop()
#endif
    }

    // Call in each pass of loop().
    static void refresh() {
#if defined(ARDUINO_ARCH_AVR)
#ifdef USBCON // closing the port at 1200 baud requests the bootloader, which starts by a watchdog reset
        if (Serial.baud() == 1200 && !Serial.dtr()) return;
#endif
        wdt_reset();
#elif defined(ARDUINO_ARCH_RENESAS)
        WDT.refresh();
#elif defined(ARDUINO_ARCH_MBED)
        mbed::Watchdog::get_instance().kick();
#endif
    }
};

#endif

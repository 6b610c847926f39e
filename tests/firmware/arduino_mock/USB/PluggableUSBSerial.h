// The non-blocking write of Mbed's USB serial class.
#include <Arduino.h>

struct USBSerial {
    void send_nb(uint8_t *bytes, uint32_t count, uint32_t *sentCount, bool isImmediate = true);
};

extern USBSerial _SerialUSB;

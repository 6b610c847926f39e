// Adapts an Arduino Stream to hil_port, whose `write` must not delay the watchdog. The cores differ:
//
// - AVR, Due and ESP32 UARTs report their free bytes, and a write within that count does not block.
// - The Leonardo reports the free bytes of its USB bank, but a write that fills it can block for 250 ms.
// - SAMD USB always reports 63. If the host stops reading, a write blocks for 70 ms and returns 0xFFFFFFFF.
// - The Uno R4 WiFi and Mbed UARTs always report 0, and a write can block until its bytes are sent.
// - Mbed USB always reports 0, and a write waits for the host without a timeout.
#include "Hil.h"

#if defined(ARDUINO_ARCH_MBED) && defined(SERIAL_CDC)
#include <USB/PluggableUSBSerial.h>
#define HAS_MBED_USB
#endif

static const uint16_t RECEIVE_BYTES = 63;       // the smallest receive buffer of any Arduino core
static const uint16_t USB_WRITE_BYTES = 63;     // a full packet of 64 bytes would need a second, empty one
static const uint32_t UART_WRITE_US = 250;      // of line time in one blocking write: a quarter tick at 1 kHz
static const uint32_t MAX_BLOCKING_US = 75000;  // SAMD's write timeout, with a margin
static const int32_t STALLED_WRITE_US = 5000;   // a host that is reading polls USB every millisecond
static const uint16_t MAX_DISCARD_BYTES = 4096; // more than a host sends during MAX_BLOCKING_US

static hil_port port;
static Stream *serial;
static int (*readFreeBytes)(Stream &);
static int maxFreeBytes;    // the largest count that the stream has reported
static bool hasFlowControl; // its count has decreased in a write, so it is not a constant
static bool shouldYield;

HilClass Hil;

static int readByte() { return serial->read(); }

// A heartbeat that waited during a stalled write would restart the watchdog late, so it must not be handled.
static void discardInput() {
    for (uint16_t count = 0; count < MAX_DISCARD_BYTES && serial->read() >= 0; count++) continue;
}

// The number of bytes that one write may send.
static uint16_t getWriteLimit(int freeBytes) {
    if (freeBytes > maxFreeBytes) maxFreeBytes = freeBytes;
    if (maxFreeBytes == 0) {
        uint32_t byteCount = port.baud ? 1 + port.baud / 10 / (1000000 / UART_WRITE_US) : USB_WRITE_BYTES;
        return byteCount < USB_WRITE_BYTES ? byteCount : USB_WRITE_BYTES;
    }
    if (maxFreeBytes > 1) freeBytes--; // never fill the buffer
    return freeBytes <= 0 ? 0 : freeBytes < HIL_SEND_BYTES ? freeBytes : HIL_SEND_BYTES;
}

// Whether a write that blocks for MAX_BLOCKING_US could end after the watchdog's deadline. The first quarter
// of the timeout is always available, since heartbeats arrive ten times in each timeout.
static bool isWatchdogDeadlineNear(const hil_board &board) {
    uint32_t heartbeatAgeUs = board.now_us - board.last_heartbeat_us;
    return board.is_sampling && heartbeatAgeUs > board.watchdog_us / 4 &&
           heartbeatAgeUs + MAX_BLOCKING_US > board.watchdog_us;
}

uint16_t HilClass::writeToStream(const uint8_t *bytes, uint16_t maxBytes) {
#ifdef HAS_MBED_USB
    if (serial == &Serial) {
        uint32_t sentBytes = 0;
        if (maxBytes > USB_WRITE_BYTES) maxBytes = USB_WRITE_BYTES;
        _SerialUSB.send_nb(const_cast<uint8_t *>(bytes), maxBytes, &sentBytes);
        return sentBytes;
    }
#endif
    if (shouldYield) { // the core repeats the call until it gets 0, and must check its watchdog first
        shouldYield = false;
        return 0;
    }
    if (!hasFlowControl && isWatchdogDeadlineNear(Hil.board)) return 0;
    const int freeBytes = readFreeBytes(*serial);
    uint16_t byteCount = getWriteLimit(freeBytes);
    if (byteCount == 0) return 0;
    if (byteCount > maxBytes) byteCount = maxBytes;
    const uint32_t startUs = readClock();
    const size_t writtenBytes = serial->write(bytes, byteCount);
    if (int32_t(readClock() - startUs) > STALLED_WRITE_US) discardInput();
    if (!hasFlowControl) hasFlowControl = readFreeBytes(*serial) < freeBytes;
    if (writtenBytes < byteCount) byteCount = writtenBytes; // a larger count is an error: the bytes are lost
    shouldYield = byteCount != 0 && byteCount < maxBytes;
    return byteCount;
}

void HilClass::beginStream(const hil_rig &rig, Stream &stream, uint32_t baud, int (*getFreeBytes)(Stream &)) {
    serial = &stream;
    readFreeBytes = getFreeBytes;
    maxFreeBytes = 0;
    hasFlowControl = shouldYield = false;
    port = {readClock, readByte, writeToStream, baud, RECEIVE_BYTES};
    begin(rig, port);
}

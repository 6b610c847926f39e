// Runs a sketch on the mock core, as a shared library. A blocking call advances the virtual clock.
#include <Arduino.h>
#include <USB/PluggableUSBSerial.h>

#include <algorithm>
#include <deque>
#include <vector>

void setup();
void loop();

// Shared with MockArduino in test_arduino_cores.py.
struct {
    int64_t nowUs, hostReadsUntilUs = INT64_MAX, backwardStepUs;
    int64_t motorOffUs = -1, isMotorOn, maxLoopUs, isWatchdogStarted, watchdogRefreshCount;
} state;

static const int LOOP_US = 20, BUFFER_BYTES = 64;
static std::deque<uint8_t> received;
static std::vector<uint8_t> sent;
static int64_t byteUs;

MockSerial Serial;
USBSerial _SerialUSB;

unsigned long micros() {
    static unsigned callCount;
    return uint32_t(state.nowUs - (++callCount % 97 ? 0 : state.backwardStepUs));
}

void analogWrite(int, int value) {
    if (state.isMotorOn && !value) state.motorOffUs = state.nowUs;
    state.isMotorOn = value != 0;
}

void startHardwareWatchdog() { state.isWatchdogStarted = true; }

void refreshHardwareWatchdog() { state.watchdogRefreshCount++; }

static bool isHostReading() { return state.nowUs < state.hostReadsUntilUs; }

static size_t deliverBytes(const uint8_t *bytes, size_t count) {
    if (isHostReading()) sent.insert(sent.end(), bytes, bytes + count);
    return count;
}

void MockSerial::begin(unsigned long baud) { byteUs = 10000000 / baud; }

int MockSerial::read() {
    if (received.empty()) return -1;
    int byte = received.front();
    received.pop_front();
    return byte;
}

#if defined(MOCK_SAMD_USB)
// A constant count. Without a reader, the first write times out after 70 ms, and all return (uint32_t)-1.
int MockSerial::availableForWrite() { return 63; }

size_t MockSerial::write(const uint8_t *bytes, size_t count) {
    static bool hasTimedOut;
    if (!isHostReading() && !hasTimedOut) state.nowUs += 70000;
    hasTimedOut = !isHostReading();
    return hasTimedOut ? 0xFFFFFFFF : deliverBytes(bytes, count);
}

#elif defined(MOCK_LEONARDO)
// The host empties the bank every millisecond. Without a reader, a write that fills it blocks for 250 ms.
static int64_t drainedUs;
static int bufferedBytes;

int MockSerial::availableForWrite() {
    if (isHostReading() && state.nowUs / 1000 != drainedUs / 1000) bufferedBytes = 0, drainedUs = state.nowUs;
    return BUFFER_BYTES - bufferedBytes;
}

size_t MockSerial::write(const uint8_t *bytes, size_t count) {
    if (int(count) >= availableForWrite()) state.nowUs += isHostReading() ? 1000 : 250000;
    bufferedBytes = std::min(BUFFER_BYTES, bufferedBytes + int(count));
    return deliverBytes(bytes, count);
}

#elif defined(MOCK_MBED_USB)
// Without a reader, `write` blocks without a timeout, and `send_nb` sends nothing.
int MockSerial::availableForWrite() { return 0; }

size_t MockSerial::write(const uint8_t *bytes, size_t count) {
    if (!isHostReading()) state.nowUs += 60000000;
    return deliverBytes(bytes, count);
}

void USBSerial::send_nb(uint8_t *bytes, uint32_t count, uint32_t *sentCount, bool) {
    *sentCount = isHostReading() ? deliverBytes(bytes, std::min<uint32_t>(count, BUFFER_BYTES)) : 0;
}

#elif defined(MOCK_UNBUFFERED_UART)
// A write blocks until its bytes are sent.
int MockSerial::availableForWrite() { return 0; }

size_t MockSerial::write(const uint8_t *bytes, size_t count) {
    state.nowUs += count * byteUs;
    return deliverBytes(bytes, count);
}

#else
// A buffered UART. A write blocks only for the bytes that do not fit.
static int64_t drainedUs;

int MockSerial::availableForWrite() {
    return BUFFER_BYTES - int(std::max<int64_t>(0, drainedUs - state.nowUs + byteUs - 1) / byteUs);
}

size_t MockSerial::write(const uint8_t *bytes, size_t count) {
    drainedUs = std::max(drainedUs, state.nowUs) + count * byteUs;
    state.nowUs = std::max(state.nowUs, drainedUs - BUFFER_BYTES * byteUs);
    return deliverBytes(bytes, count);
}
#endif

extern "C" void *mock_boot(int64_t nowUs) {
    state.nowUs = nowUs;
    setup();
    return &state;
}

// Receive `incoming` and run until `untilUs`. Returns the count of bytes written to `outgoing`.
extern "C" int mock_run(int64_t untilUs, const uint8_t *incoming, int count, uint8_t *outgoing) {
    received.insert(received.end(), incoming, incoming + count);
    for (sent.clear(); state.nowUs < untilUs; state.nowUs += LOOP_US) {
        int64_t startUs = state.nowUs;
        loop();
        state.maxLoopUs = std::max(state.maxLoopUs, state.nowUs - startUs);
    }
    return int(std::copy(sent.begin(), sent.end(), outgoing) - outgoing);
}

// The Arduino port: call Hil.begin in setup() and Hil.poll in loop(). Nothing in loop() may block.
#ifndef HIL_H
#define HIL_H

#include <Arduino.h>

#include "hil_board.h"

class HilClass {
  public:
    // Use the main serial port. The sketch must not access it afterwards.
    void begin(const hil_rig &rig, uint32_t baud);

    // Use an initialized stream. `baud` is its baud rate, or 0 for native USB.
    template <class StreamType> void begin(const hil_rig &rig, StreamType &stream, uint32_t baud) {
        beginStream(rig, stream, baud,
                    [](Stream &base) { return getFreeBytes(static_cast<StreamType &>(base), 0); });
    }

    // Use a custom port, which must outlive this object.
    void begin(const hil_rig &rig, const hil_port &port) { hil_start(&board, &rig, &port); }

    void poll() { hil_poll(&board); }

  private:
    // The Due's Stream has no availableForWrite, and only some of its subclasses do.
    template <class StreamType>
    static auto getFreeBytes(StreamType &stream, int) -> decltype(int(stream.availableForWrite())) {
        return int(stream.availableForWrite());
    }
    static int getFreeBytes(Stream &, long) { return 0; }

    void beginStream(const hil_rig &rig, Stream &stream, uint32_t baud, int (*getFreeBytes)(Stream &));
    static uint16_t writeToStream(const uint8_t *bytes, uint16_t maxBytes);
    static uint32_t readClock() { return micros(); }

    hil_board board;
};

extern HilClass Hil;

#endif

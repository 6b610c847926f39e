#include "hil_frame.h"

#include <string.h>

#if defined(__FLASH) && defined(__AVR_HAVE_MUL__) && !defined(__STRICT_ANSI__)
#define FAST_AVR
#define IN_FLASH __flash /* an AVR would copy the table to its RAM */
#else
#define IN_FLASH
#endif

#define CRC_BYTES 4

/* These builds are short of flash: a CRC table for 4 bits saves 1 KB, and takes three times as long. */
#if defined(__AVR_ATmega32U4__) || (defined(__AVR_ATmega328P__) && HIL_TRAJECTORY_VALUES)
#define SMALL_CRC_TABLE
#endif

/* A CRC is linear, so each entry of its table is the exclusive or of the entries for its bits. */
#define BIT(i, bit, entry) ((i) & (bit) ? entry##ul : 0)
#define ENTRY(i)                                                                                             \
    (BIT(i, 1, 0x77073096) ^ BIT(i, 2, 0xEE0E612C) ^ BIT(i, 4, 0x076DC419) ^ BIT(i, 8, 0x0EDB8832) ^         \
     BIT(i, 16, 0x1DB71064) ^ BIT(i, 32, 0x3B6E20C8) ^ BIT(i, 64, 0x76DC4190) ^ BIT(i, 128, 0xEDB88320))
#define ENTRIES_4(i) ENTRY(i), ENTRY(i + 1), ENTRY(i + 2), ENTRY(i + 3)
#define ENTRIES_16(i) ENTRIES_4(i), ENTRIES_4(i + 4), ENTRIES_4(i + 8), ENTRIES_4(i + 12)
#define ENTRIES_64(i) ENTRIES_16(i), ENTRIES_16(i + 16), ENTRIES_16(i + 32), ENTRIES_16(i + 48)

#ifdef SMALL_CRC_TABLE
#define HIGH_ENTRIES_4(i) ENTRY(i), ENTRY(i + 16), ENTRY(i + 32), ENTRY(i + 48)
static const IN_FLASH uint32_t CRC_TABLE[16] = {HIGH_ENTRIES_4(0), HIGH_ENTRIES_4(64), HIGH_ENTRIES_4(128),
                                                HIGH_ENTRIES_4(192)};
#else
static const IN_FLASH uint32_t CRC_TABLE[256] = {ENTRIES_64(0), ENTRIES_64(64), ENTRIES_64(128),
                                                 ENTRIES_64(192)};
#endif

/* Equal to zlib's crc32(seed, bytes, length). `length` must not be 0. */
static uint32_t compute_crc32(uint32_t seed, const uint8_t *bytes, uint8_t length) {
    uint32_t crc = ~seed;
#if defined(SMALL_CRC_TABLE)
    while (length--) {
        crc ^= *bytes++;
        crc = (crc >> 4) ^ CRC_TABLE[(uint8_t)crc & 15];
        crc = (crc >> 4) ^ CRC_TABLE[(uint8_t)crc & 15];
    }
#elif defined(FAST_AVR) /* the loop below, in 26 cycles a byte where the compiler takes 35 */
    __asm("1: ld r30, %a1+\n eor r30, %A0\n mul r30, %3\n movw r30, r0\n"
          "subi r30, lo8(-(%4))\n sbci r31, hi8(-(%4))\n"
          "lpm %A0, Z+\n eor %A0, %B0\n lpm %B0, Z+\n eor %B0, %C0\n"
          "lpm %C0, Z+\n eor %C0, %D0\n lpm %D0, Z\n"
          "dec %2\n brne 1b\n clr r1"
          : "+&r"(crc), "+&x"(bytes), "+&r"(length)
          : "r"((uint8_t)sizeof crc), "i"(CRC_TABLE)
          : "r30", "r31", "memory");
#else
    while (length--) crc = (crc >> 8) ^ CRC_TABLE[(uint8_t)((uint8_t)crc ^ *bytes++)];
#endif
    return ~crc;
}

/* No frame is longer than 254 bytes, so COBS is a chain of distances from one zero to the next. */
uint8_t hil_receive_byte(hil_rx_buffer *rx, uint8_t byte) {
    if (byte != 0) {
        if (rx->length < HIL_FRAME_BYTES) rx->bytes[rx->length++] = byte;
        return 0;
    }
    uint8_t length = rx->length;
    rx->length = 0;
    if (length == HIL_FRAME_BYTES || length < HIL_FRAME_OVERHEAD) return 0;
    uint16_t offset = 0;
    while (offset < length) {
        uint8_t distance = rx->bytes[offset];
        rx->bytes[offset] = 0;
        offset += distance;
    }
    return offset == length ? (uint8_t)(length - 1 - CRC_BYTES) : 0;
}

bool hil_verify_crc(const uint8_t *message, uint8_t length, uint32_t session) {
    uint32_t crc;
    memcpy(&crc, message + length, CRC_BYTES);
    return crc == compute_crc32(session, message, length);
}

uint8_t *hil_reserve_frame(hil_tx_buffer *tx, uint8_t length) {
    return tx->length + length + HIL_FRAME_OVERHEAD <= HIL_SEND_BYTES ? tx->bytes + tx->length + 1 : NULL;
}

void hil_commit_frame(hil_tx_buffer *tx, uint8_t *end, uint32_t session) {
    uint8_t *code = tx->bytes + tx->length;
    uint32_t crc = compute_crc32(session, code + 1, (uint8_t)(end - code - 1));
    memcpy(end, &crc, CRC_BYTES);
    end += CRC_BYTES;
    *end = 0;
    while (code != end) {
        uint8_t *zero = memchr(code + 1, 0, (size_t)(end - code));
        *code = (uint8_t)(zero - code);
        code = zero;
    }
    tx->length = (uint16_t)(end + 1 - tx->bytes);
}

void hil_consume_tx_bytes(hil_tx_buffer *tx, uint16_t count) {
    if (count >= tx->length) { /* a port may report more than it was given */
        tx->length = 0;
        return;
    }
    tx->length -= count;
    memmove(tx->bytes, tx->bytes + count, tx->length);
}

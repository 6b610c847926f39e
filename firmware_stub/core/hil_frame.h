/* Frames: a message and its CRC-32, COBS-encoded and terminated by a zero. The session ID seeds the CRC. */
#ifndef HIL_FRAME_H
#define HIL_FRAME_H

#include <stdbool.h>
#include <stdint.h>

#include "hil_sizes.h"

#define HIL_FRAME_OVERHEAD 6 /* COBS code, CRC and terminator */

typedef struct {
    uint8_t length;
    uint8_t bytes[HIL_FRAME_BYTES];
} hil_rx_buffer;

typedef struct {
    uint16_t length;
    uint8_t bytes[HIL_SEND_BYTES];
} hil_tx_buffer;

/* Process one byte. At the end of a valid COBS frame, returns the length of the message, which is available
 * at hil_get_message(rx) until the next byte. Otherwise returns 0. */
uint8_t hil_receive_byte(hil_rx_buffer *rx, uint8_t byte);

static inline const uint8_t *hil_get_message(const hil_rx_buffer *rx) { return rx->bytes + 1; }

/* Whether the CRC that follows a received message is valid for `session`. */
bool hil_verify_crc(const uint8_t *message, uint8_t length, uint32_t session);

/* Returns the address for a message of at most `length` bytes, or NULL if the buffer is full. */
uint8_t *hil_reserve_frame(hil_tx_buffer *tx, uint8_t length);

/* Encode the message written between the result of hil_reserve_frame and `end`. */
void hil_commit_frame(hil_tx_buffer *tx, uint8_t *end, uint32_t session);

/* Remove the first `count` bytes, which were sent. No other function moves pending bytes. */
void hil_consume_tx_bytes(hil_tx_buffer *tx, uint16_t count);

#endif

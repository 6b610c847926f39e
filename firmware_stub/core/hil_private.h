/* Declarations shared by hil_board.c, hil_commands.c and hil_tables.c. */
#ifndef HIL_PRIVATE_H
#define HIL_PRIVATE_H

#include <string.h>

#include "hil_board.h"
#include "hil_float.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The wire format is copied from memory, so the target must be little-endian."
#endif
#if HIL_FRAME_BYTES > 254 || 4 * (HIL_MAX_STATES + HIL_MAX_CONTROLS) + 16 > HIL_FRAME_BYTES
#error "HIL_FRAME_BYTES must hold every state and control, and be at most 254."
#endif
#if 4 * (HIL_MAX_SENSORS + HIL_MAX_CONTROLS) + 16 > 254 || 4 * HIL_MAX_SENSORS + 8 > HIL_FRAME_BYTES
#error "A frame must hold every sensor: lower HIL_MAX_SENSORS."
#endif

/* The fault detector's share of the tables, for each measured state and each control. The host assumes these.
 */
#define SENSOR_TEST_WORDS 7
#define LOOP_TEST_WORDS 10

#define MIN_TABLE_BYTES(m)                                                                                   \
    (12 * (2 + 5 * HIL_MAX_STATES + (m) * (1 + 2 * HIL_MAX_STATES)) +                                        \
     4 * (SENSOR_TEST_WORDS * HIL_MAX_STATES + LOOP_TEST_WORDS * (m)))
#if MIN_TABLE_BYTES(HIL_MAX_CONTROLS) > HIL_TABLE_BYTES
#error "HIL_TABLE_BYTES must hold three linear laws and a fault detector of the largest size."
#endif
#if HIL_SHARED_QUEUE_VALUES &&                                                                               \
    (HIL_SHARED_QUEUE_VALUES >= HIL_QUEUE_VALUES ||                                                          \
     MIN_TABLE_BYTES(1) + 4 * HIL_OBSERVER_VALUES > HIL_TABLE_BYTES + 2 * HIL_SHARED_QUEUE_VALUES)
#error                                                                                                       \
    "HIL_SHARED_QUEUE_VALUES must be below HIL_QUEUE_VALUES, and with the tables leave room for the observer."
#endif

enum {
    HELLO = 1,
    PING,
    HEARTBEAT,
    EXTERNAL_COMMAND,
    STOP,
    DESCRIBE,
    READ,
    ZERO,
    WRITE,
    CONFIGURE,
    LOAD,
    ARM,
    SET_REFERENCE,
    STEP,
    TRAJECTORY
};
enum { REPLY = 0x81, STATUS, SAMPLE, NO_SESSION };
enum { DONE, MALFORMED, WRONG_MODE, TOO_LARGE, NOT_ZEROED };

#define PUT(cursor, value) (memcpy(cursor, &(value), sizeof(value)), (cursor) += sizeof(value))
#define GET(cursor, value) (memcpy(&(value), cursor, sizeof(value)), (cursor) += sizeof(value))

static inline uint8_t *hil_put_floats(uint8_t *cursor, const float *values, uint8_t count) {
    memcpy(cursor, values, count * sizeof *values);
    return cursor + count * sizeof *values;
}

static inline bool hil_is_rig_supported(const hil_rig *rig) {
    return rig->sensor_count <= HIL_MAX_SENSORS && rig->output_count <= HIL_MAX_CONTROLS;
}

static inline bool hil_is_armed(const hil_board *board) {
    return board->mode == HIL_RUNNING || board->mode == HIL_FALLBACK;
}

/* The partition of board->memory, which depends only on the rig. */
static inline uint16_t hil_count_queue_values(const hil_rig *rig) {
    return HIL_QUEUE_VALUES - (rig->output_count == 1 ? HIL_SHARED_QUEUE_VALUES : 0);
}

static inline uint16_t hil_count_observer_values(const hil_rig *rig) {
    return !HIL_SHARED_QUEUE_VALUES || rig->output_count == 1 ? HIL_OBSERVER_VALUES : 0;
}

static inline uint16_t hil_get_observer_offset(const hil_rig *rig) {
    return (hil_count_queue_values(rig) + 1u) / 2;
}

static inline uint16_t hil_count_table_words(const hil_board *board) {
    return (uint16_t)(HIL_COUNT(board->memory.words) - hil_get_observer_offset(board->rig) -
                      hil_count_observer_values(board->rig));
}

static inline uint8_t hil_count_row_values(const hil_board *board) {
    return board->limits.state_count + board->limits.control_count;
}

/* hil_board.c */
void hil_stop(hil_board *board, uint8_t cause, uint8_t channel);
void hil_set_rate(hil_board *board, float rate_hz);
void hil_send_status(hil_board *board, uint16_t token);
uint8_t *hil_put_controller_status(const hil_board *board, uint8_t *cursor);

/* hil_commands.c */
void hil_handle_message(hil_board *board, const uint8_t *message, uint8_t length);

/* hil_tables.c: each returns DONE or an error code. */
uint8_t hil_stage_table_bytes(hil_board *board, uint16_t offset, const uint8_t *bytes, uint8_t length);
uint8_t hil_commit_limits(hil_board *board);
uint8_t hil_commit_law(hil_board *board, bool ends_fallback);
uint8_t hil_commit_fault_thresholds(hil_board *board);

#endif

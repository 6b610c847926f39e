/* Dispatch and handlers of the host's messages. */
#include <math.h>

#include "hil_private.h"

#define PROTOCOL_VERSION 2
#define MAX_NAME_BYTES 40 /* a longer name is truncated */
#define MAX_UNIT_BYTES 24
#define HELLO_BYTES 32
#define CHANNEL_BYTES 18
#define REPLY_HEADER_BYTES 10
#define LOAD_FAULT_THRESHOLDS 2 /* the flag of a LOAD request */

enum { RELATIVE = 1, DISTURBANCE = 2 };

static uint8_t *put_text(uint8_t *cursor, const char *text, uint8_t max_bytes) {
    while (text && *text && max_bytes--) *cursor++ = (uint8_t)*text++;
    *cursor++ = 0;
    return cursor;
}

static uint8_t *put_hello(const hil_board *board, uint8_t *cursor) {
    const uint16_t sizes[] = {(uint16_t)(sizeof(float) * hil_count_table_words(board)),
                              hil_count_queue_values(board->rig), board->port->receive_bytes,
                              (uint16_t)(board->watchdog_us / 1000)};
    const uint8_t counts[] = {board->rig->sensor_count, board->rig->output_count, HIL_MAX_SENSORS,
                              HIL_MAX_STATES,           HIL_MAX_CONTROLS,         HIL_FRAME_BYTES};
    *cursor++ = PROTOCOL_VERSION;
    PUT(cursor, board->boot_id);
    PUT(cursor, board->rig->rate_hz);
    PUT(cursor, board->port->baud);
    PUT(cursor, sizes);
    PUT(cursor, counts);
    const uint16_t value_counts[] = {hil_count_observer_values(board->rig), HIL_TRAJECTORY_VALUES};
    PUT(cursor, value_counts);
    *cursor++ = HIL_HAS_WRAP;
    return put_text(cursor, board->rig->name, MAX_NAME_BYTES);
}

/* The sensors are numbered first, and then the outputs. */
static uint8_t *put_channel(const hil_board *board, uint8_t *cursor, uint8_t index) {
    if (index < board->rig->sensor_count) {
        const hil_sensor *sensor = &board->rig->sensors[index];
        const float values[] = {sensor->low, sensor->high, sensor->step};
        PUT(cursor, values);
        *cursor++ = (uint8_t)((sensor->relative ? RELATIVE : 0) | (sensor->disturbance ? DISTURBANCE : 0));
        *cursor++ = board->is_zeroed;
        PUT(cursor, sensor->wrap);
        return put_text(put_text(cursor, sensor->name, MAX_NAME_BYTES), sensor->unit, MAX_UNIT_BYTES);
    }
    const hil_output *output = &board->rig->outputs[index - board->rig->sensor_count];
    const float values[] = {output->low, output->high, output->safe};
    PUT(cursor, values);
    memset(cursor, 0, CHANNEL_BYTES - sizeof values);
    cursor += CHANNEL_BYTES - sizeof values;
    return put_text(put_text(cursor, output->name, MAX_NAME_BYTES), output->unit, MAX_UNIT_BYTES);
}

static uint8_t get_max_reply_bytes(const hil_board *board, uint8_t message_type) {
    switch (message_type) {
    case HELLO: return HELLO_BYTES + MAX_NAME_BYTES + 1;
    case DESCRIBE: return CHANNEL_BYTES + MAX_NAME_BYTES + 1 + MAX_UNIT_BYTES + 1;
    case READ: return (uint8_t)(sizeof(float) * board->rig->sensor_count);
    case STEP: return (uint8_t)(sizeof(float) * (board->limits.control_count + board->limits.state_count));
    default: return 0;
    }
}

/* A reply is built from the board state, so a retransmitted request need not be executed again. */
static void send_reply(hil_board *board, uint8_t message_type, uint8_t index) {
    if (board->result != DONE) message_type = 0;
    uint8_t *cursor =
        hil_reserve_frame(&board->tx, REPLY_HEADER_BYTES + get_max_reply_bytes(board, message_type));
    if (!cursor) return;
    *cursor++ = REPLY;
    *cursor++ = board->sequence;
    *cursor++ = board->result;
    cursor = hil_put_controller_status(board, cursor);
    if (message_type == HELLO) cursor = put_hello(board, cursor);
    if (message_type == DESCRIBE) cursor = put_channel(board, cursor, index);
    if (message_type == READ) cursor = hil_put_floats(cursor, board->values, board->rig->sensor_count);
    if (message_type == STEP) {
        cursor = hil_put_floats(cursor, board->control.output, board->limits.control_count);
        for (uint8_t i = 0; i < board->limits.state_count; i++)
            PUT(cursor, board->control.states[i].reference);
    }
    hil_commit_frame(&board->tx, cursor, board->session);
}

/* The turns of a continuous position were not counted, so a relative sensor has lost its zero. */
static void resume_unwrapping(hil_board *board) {
    for (uint8_t i = 0; hil_is_rig_supported(board->rig) && i < board->rig->sensor_count; i++) {
        const hil_sensor *sensor = &board->rig->sensors[i];
        if (board->sensor_states[i].has_wrap || !(sensor->wrap > 0.0f)) continue;
        board->sensor_states[i].has_wrap = true;
        if (sensor->relative) board->is_zeroed = false;
    }
}

/* A new session disarms the board and discards all configuration except the sensor origins. */
static void handle_hello(hil_board *board, const uint8_t *cursor) {
    uint32_t session;
    GET(cursor, session);
    if (session == 0) return;
    if (session != board->session) {
        hil_stop(board, HIL_CAUSE_NONE, 0);
        memset(&board->control, 0, sizeof board->control);
        hil_set_rate(board, board->rig->rate_hz);
        if (HIL_HAS_WRAP) resume_unwrapping(board);
        board->session = session;
        board->mode = HIL_IDLE;
        board->is_configured = board->is_sampling = board->is_status_pending = false;
        board->missed_ticks = board->max_tick_us = board->heartbeat_sequence = board->staged_bytes =
            board->sequence = board->request = 0;
        board->result = DONE;
        if (!board->boot_id) board->boot_id = session;
    }
    if (board->sequence != 0) return;
    if (board->tx.length < HIL_SEND_BYTES)
        board->tx.bytes[board->tx.length++] = 0; /* terminates a partial frame */
    send_reply(board, HELLO, 0);
}

/* Only a newer sequence number resets the watchdog. Rows outside the queue window are dropped. */
static void handle_heartbeat(hil_board *board, const uint8_t *cursor, const uint8_t *end) {
    const uint8_t row_bytes = board->limits.control_count * sizeof *board->memory.queue;
    uint16_t sequence, tick;
    GET(cursor, sequence);
    GET(cursor, tick);
    if (!hil_is_armed(board) || (uint16_t)(sequence - board->heartbeat_sequence - 1) >= INT16_MAX) return;
    board->heartbeat_sequence = sequence;
    board->last_heartbeat_us = board->now_us;
    for (uint16_t row_offset = (uint16_t)(tick - board->tick - 1); end - cursor >= row_bytes;
         row_offset++, cursor += row_bytes) {
        if (row_offset >= board->queue_rows) continue;
        uint16_t row = board->queue_head + row_offset;
        if (row >= board->queue_rows) row -= board->queue_rows;
        memcpy(board->memory.queue + row * board->limits.control_count, cursor, row_bytes);
    }
}

#if HIL_HAS_TRAJECTORY
static bool is_all_finite(const float *values, uint8_t count) {
    while (count && hil_is_finite(*values++)) count--;
    return count == 0;
}

/* A row that is outside the queue window, or not finite, is dropped. */
static void handle_trajectory(hil_board *board, const uint8_t *cursor, const uint8_t *end) {
    const uint8_t value_count = hil_count_row_values(board), row_bytes = value_count * sizeof(float);
    uint16_t tick;
    GET(cursor, tick);
    if (!hil_is_armed(board)) return;
    for (uint16_t row_offset = (uint16_t)(tick - board->tick - 1); end - cursor >= row_bytes;
         row_offset++, cursor += row_bytes) {
        if (row_offset >= board->trajectory_rows) continue;
        uint16_t index = board->trajectory_head + row_offset;
        if (index >= board->trajectory_rows) index -= board->trajectory_rows;
        float *row = memcpy(board->trajectory + index * value_count, cursor, row_bytes);
        if (!is_all_finite(row, value_count)) *row = NAN;
    }
}
#endif

static void clear_trajectory(hil_board *board) {
#if HIL_HAS_TRAJECTORY
    board->trajectory_rows = HIL_TRAJECTORY_VALUES / hil_count_row_values(board);
    board->trajectory_head = 0;
    for (uint16_t k = 0; k < board->trajectory_rows; k++)
        board->trajectory[k * hil_count_row_values(board)] = NAN;
#else
    (void)board;
#endif
}

static void handle_external_command(hil_board *board, const uint8_t *cursor, uint8_t length) {
    if (!hil_is_armed(board) || length != sizeof(float) * board->limits.control_count) return;
    memcpy(board->external_command, cursor, length);
    board->has_external_command = true;
}

static uint8_t handle_zero(hil_board *board, const uint8_t *cursor, uint8_t length) {
    if (board->mode != HIL_IDLE) return WRONG_MODE;
    if (!hil_is_rig_supported(board->rig) || length != sizeof(float) * board->rig->sensor_count)
        return MALFORMED;
    board->is_zeroed = true;
    for (uint8_t i = 0; i < board->rig->sensor_count; i++) {
        const hil_sensor *sensor = &board->rig->sensors[i];
        float value;
        GET(cursor, value);
        if (!sensor->relative) continue;
        float origin = board->sensor_states[i].raw - (sensor->step != 0.0f ? value / sensor->step : value);
        if (isfinite(origin) && isfinite(board->values[i])) {
            board->sensor_states[i].origin = origin;
            board->values[i] = value;
        } else {
            board->is_zeroed = false;
        }
    }
    return board->is_zeroed ? DONE : NOT_ZEROED;
}

static uint8_t handle_arm(hil_board *board) {
    if (board->mode != HIL_IDLE || !board->control.fallback_law) return WRONG_MODE;
    if (!board->is_zeroed && !board->is_lockstep) return NOT_ZEROED;
    memset(board->memory.queue, 0, sizeof(int16_t) * hil_count_queue_values(board->rig));
    clear_trajectory(board);
    board->has_external_command = false;
    board->tick = board->queue_head = 0;
    board->last_heartbeat_us = board->now_us;
    board->due_us = board->now_us + board->period_us;
    board->mode = HIL_RUNNING;
    board->is_sampling = !board->is_lockstep;
    return DONE;
}

static uint8_t handle_set_reference(hil_board *board, const uint8_t *cursor, uint8_t length) {
    float target[HIL_MAX_STATES];
    if (!board->control.fallback_law) return WRONG_MODE;
    if (length != sizeof(float) * board->limits.state_count) return MALFORMED;
    memcpy(target, cursor, length);
    for (uint8_t i = 0; i < board->limits.state_count; i++)
        if (!isfinite(target[i])) return MALFORMED;
    clear_trajectory(board);
    hil_control_set_reference(&board->control, target);
    return DONE;
}

/* One lockstep control step on values from the host. The physical outputs stay safe. */
static uint8_t handle_step(hil_board *board, const uint8_t *cursor, uint8_t length) {
    float values[HIL_MAX_STATES + HIL_MAX_CONTROLS];
    uint16_t elapsed_ticks;
    if (!board->is_lockstep || board->mode == HIL_IDLE || !board->control.fallback_law) return WRONG_MODE;
    const uint8_t value_bytes =
        (uint8_t)(sizeof(float) * (board->measurement_count + board->limits.control_count));
#if HIL_HAS_TRAJECTORY
    const uint8_t row_bytes = sizeof(float) * hil_count_row_values(board);
    board->control.trajectory_row = NULL;
    if (length == sizeof elapsed_ticks + value_bytes + row_bytes && board->trajectory_rows) {
        length -= row_bytes;
        board->control.trajectory_row = memcpy(board->trajectory, cursor + length, row_bytes);
    }
#endif
    if (length != sizeof elapsed_ticks + value_bytes) return MALFORMED;
    GET(cursor, elapsed_ticks);
    if (elapsed_ticks == 0) return MALFORMED;
    memcpy(values, cursor, value_bytes);
    if (!hil_is_armed(board)) return DONE;
    memcpy(board->control.excitation, values + board->measurement_count,
           sizeof(float) * board->limits.control_count);
    hil_control_step(&board->control, values, elapsed_ticks);
    board->mode = board->control.mode;
    return DONE;
}

/* WRITE starts with a byte offset. CONFIGURE and LOAD hold the end offset of the table that they commit. */
static uint8_t handle_upload(hil_board *board, uint8_t message_type, const uint8_t *cursor, uint8_t length) {
    uint16_t offset;
    if (length < sizeof offset) return MALFORMED;
    GET(cursor, offset);
    if (message_type == WRITE)
        return hil_stage_table_bytes(board, offset, cursor, (uint8_t)(length - sizeof offset));
    if (offset == 0 || offset != board->staged_bytes) return MALFORMED;
    const uint8_t flag = length > sizeof offset ? *cursor : 0;
    const uint8_t result = message_type == CONFIGURE       ? hil_commit_limits(board)
                           : flag == LOAD_FAULT_THRESHOLDS ? hil_commit_fault_thresholds(board)
                                                           : hil_commit_law(board, flag != 0);
    board->staged_bytes = 0;
    return result;
}

static uint8_t execute_request(hil_board *board, uint8_t message_type, const uint8_t *cursor,
                               uint8_t length) {
    switch (message_type) {
    case DESCRIBE:
        return length == 1 && *cursor < board->rig->sensor_count + board->rig->output_count ? DONE
                                                                                            : MALFORMED;
    case READ: return hil_is_rig_supported(board->rig) ? DONE : TOO_LARGE;
    case ZERO: return handle_zero(board, cursor, length);
    case WRITE:
    case CONFIGURE:
    case LOAD: return handle_upload(board, message_type, cursor, length);
    case ARM: return handle_arm(board);
    case SET_REFERENCE: return handle_set_reference(board, cursor, length);
    case STEP: return handle_step(board, cursor, length);
    default: return MALFORMED;
    }
}

static void handle_request(hil_board *board, const uint8_t *message, uint8_t length) {
    const uint8_t message_type = message[0], sequence = message[1];
    const bool is_retransmission = sequence == board->sequence;
    if (is_retransmission ? message_type != board->request : sequence != board->sequence % UINT8_MAX + 1)
        return;
    if (!is_retransmission || message_type == DESCRIBE)
        board->result = execute_request(board, message_type, message + 2, length - 2);
    board->sequence = sequence;
    board->request = message_type;
    send_reply(board, message_type, message[2]);
}

/* After a reboot the host's frames fail the CRC check. This reply lets it report the reboot at once. */
static void send_no_session(hil_board *board) {
    uint8_t *cursor = hil_reserve_frame(&board->tx, 1);
    if (!cursor) return;
    *cursor++ = NO_SESSION;
    hil_commit_frame(&board->tx, cursor, 0);
}

#ifdef __AVR__
__attribute__((noinline)) /* inlined into main, its stack frame would lie under every tick */
#endif
void hil_handle_message(hil_board *board, const uint8_t *message, uint8_t length) {
    const uint8_t message_type = message[0];
    if (message_type == HELLO) {
        if (length == 5 && hil_verify_crc(message, length, 0)) handle_hello(board, message + 1);
    } else if (!board->session) {
        send_no_session(board);
    } else if (!hil_verify_crc(message, length, board->session)) {
        return;
    } else if (message_type == STOP) {
        hil_stop(board, HIL_CAUSE_NONE, 0);
    } else if (message_type == PING) {
        if (length == 3) hil_send_status(board, (uint16_t)(message[1] | (uint16_t)message[2] << 8));
    } else if (message_type == HEARTBEAT) {
        if (length >= 5) handle_heartbeat(board, message + 1, message + length);
    } else if (message_type == EXTERNAL_COMMAND) {
        handle_external_command(board, message + 1, (uint8_t)(length - 1));
#if HIL_HAS_TRAJECTORY
    } else if (message_type == TRAJECTORY) {
        if (length >= 3) handle_trajectory(board, message + 1, message + length);
#endif
    } else if (length >= 2) {
        handle_request(board, message, length);
    }
}

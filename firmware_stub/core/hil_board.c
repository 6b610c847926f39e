/* The main loop: clock, watchdog, tick scheduling and byte transfer. */
#include <math.h>

#include "hil_private.h"

#define DEFAULT_WATCHDOG_MS 100
#define SAMPLE_HEADER_BYTES 10
#define STATUS_BYTES 22
#define EXPONENT_UNIT 0x800000l /* subtracted from the bits of a float, halves it */
#define BYTES_PER_POLL (HIL_FRAME_BYTES / 4)

enum { CLIPPED = 1, LAST_SAMPLE = 2 };

/* Every poll reads the clock, so each wraparound is counted even without host traffic. Some Arduino cores
 * step back by about 1 ms, so a reading up to 65 ms in the past is ignored. */
static void read_clock(hil_board *board) {
    uint32_t now_us = board->port->micros();
    if ((uint16_t)((now_us - board->now_us) >> 16) == UINT16_MAX) return;
    if (now_us < board->now_us) board->clock_wrap_count++;
    board->now_us = now_us;
}

static uint8_t *put_time(const hil_board *board, uint8_t *cursor) {
    PUT(cursor, board->now_us);
    PUT(cursor, board->clock_wrap_count);
    return cursor;
}

static void apply_safe_outputs(const hil_rig *rig) {
    float safe[rig->output_count + 1];
    for (uint8_t j = 0; j < rig->output_count; j++) safe[j] = rig->outputs[j].safe;
    rig->drive(safe);
}

void hil_set_rate(hil_board *board, float rate_hz) {
    board->period_us = (uint32_t)(1e6f / rate_hz + 0.5f);
    board->due_us = board->now_us;
}

void hil_stop(hil_board *board, uint8_t cause, uint8_t channel) {
    apply_safe_outputs(board->rig);
    if (hil_is_armed(board)) hil_control_stop(&board->control, cause, channel);
    board->mode = HIL_STOPPED;
    board->is_status_pending = true;
}

uint8_t *hil_put_controller_status(const hil_board *board, uint8_t *cursor) {
    uint32_t version = board->control.law ? board->control.law->version : 0;
    *cursor++ = board->mode;
    *cursor++ = board->control.cause;
    *cursor++ = board->control.channel;
    PUT(cursor, version);
    return cursor;
}

void hil_send_status(hil_board *board, uint16_t token) {
    uint8_t *cursor = hil_reserve_frame(&board->tx, STATUS_BYTES);
    if (!cursor) return;
    read_clock(board);
    *cursor++ = STATUS;
    PUT(cursor, token);
    cursor = hil_put_controller_status(board, put_time(board, cursor));
    PUT(cursor, board->missed_ticks);
    PUT(cursor, board->max_tick_us);
    hil_commit_frame(&board->tx, cursor, board->session);
    board->is_status_pending = false;
}

/* Two readings below the wrap period that share their sign and exponent differ by less than half of it. */
HIL_INLINE bool may_have_wrapped(const hil_sensor *sensor, float previous_raw, float raw) {
    const uint16_t upper_bits = (uint16_t)(hil_get_float_bits(raw) >> 16);
    return (upper_bits ^ (uint16_t)(hil_get_float_bits(previous_raw) >> 16)) & 0xFF80 ||
           (upper_bits & 0x7FFF) >= hil_get_exponent_bits(sensor->wrap);
}

/* Valid while the reading changes by less than half the wrap period per tick. */
HIL_OUT_OF_LINE void unwrap_reading(const hil_sensor *sensor, hil_sensor_state *sensor_state, float raw) {
    const float raw_change = raw - sensor_state->raw;
    if (hil_get_magnitude_bits(raw_change) > hil_get_magnitude_bits(sensor->wrap) - EXPONENT_UNIT &&
        hil_is_finite(raw_change))
        sensor_state->origin += raw_change > 0.0f ? sensor->wrap : -sensor->wrap;
}

/* Clip a reading to the sensor's full scale. Returns true if it reached the full scale. */
HIL_OUT_OF_LINE bool clip_reading(const hil_sensor *sensor, float *raw) {
    if (sensor->raw_low < *raw && *raw < sensor->raw_high) return false;
    *raw = *raw <= sensor->raw_low ? sensor->raw_low : sensor->raw_high;
    return true;
}

/* Read the sensors into board->values, in units. Returns true if a reading was clipped. */
HIL_OUT_OF_LINE bool read_sensors(hil_board *board) {
    const hil_sensor *sensor = board->rig->sensors;
    hil_sensor_state *sensor_state = board->sensor_states;
    float *value = board->values;
    bool is_clipped = false;
    board->rig->sense(value);
    for (uint8_t count = board->rig->sensor_count; count; count--, value++, sensor++, sensor_state++) {
        if (!hil_is_finite(*value)) continue;
        if (sensor_state->has_full_scale && clip_reading(sensor, value)) is_clipped = true;
        if (sensor_state->has_wrap && may_have_wrapped(sensor, sensor_state->raw, *value))
            unwrap_reading(sensor, sensor_state, *value);
        float reading = sensor_state->raw = *value;
        if (!hil_is_zero(sensor_state->origin)) reading -= sensor_state->origin;
        *value = sensor_state->has_scale ? reading * sensor->step : reading;
    }
    return is_clipped;
}

static int16_t *pop_queue_row(hil_board *board) {
    int16_t *row = board->memory.queue + board->queue_head * board->limits.control_count;
    if (++board->queue_head == board->queue_rows) board->queue_head = 0;
    return row;
}

/* Read the excitation of this tick, and clear its queue row and those of missed ticks. */
HIL_OUT_OF_LINE void pop_excitation(hil_board *board, uint16_t elapsed_ticks) {
    float *excitation = board->control.excitation;
    const uint8_t m = board->limits.control_count;
    for (uint16_t k = 0; k < elapsed_ticks - 1u && k < board->queue_rows; k++)
        memset(pop_queue_row(board), 0, m * sizeof *board->memory.queue);
    int16_t *row = pop_queue_row(board);
    for (uint8_t j = 0; j < m; j++) {
        excitation[j] = row[j] ? row[j] * board->excitation_scale[j] : 0.0f;
        if (board->has_external_command) excitation[j] += board->external_command[j];
        row[j] = 0;
    }
}

#if HIL_HAS_TRAJECTORY
/* Advance the queue to this tick. Returns its row, which the caller must mark as absent after the step. */
static float *pop_trajectory_row(hil_board *board, uint16_t elapsed_ticks) {
    float *row = NULL;
    for (uint16_t k = 0; k < elapsed_ticks && k <= board->trajectory_rows && board->trajectory_rows; k++) {
        if (row) *row = NAN;
        row = board->trajectory + board->trajectory_head * hil_count_row_values(board);
        if (++board->trajectory_head == board->trajectory_rows) board->trajectory_head = 0;
    }
    return row && hil_is_finite(*row) ? row : NULL;
}
#endif

static void run_control(hil_board *board, uint16_t elapsed_ticks) {
    float measurements[HIL_MAX_STATES];
    const hil_sensor *sensor = board->rig->sensors;
    for (uint8_t i = 0; i < board->measurement_count; i++)
        measurements[i] = board->values[board->sensor_indices[i]];
    pop_excitation(board, elapsed_ticks);
#if HIL_HAS_TRAJECTORY
    float *row = pop_trajectory_row(board, elapsed_ticks);
    board->control.trajectory_row = row;
    hil_control_step(&board->control, measurements, elapsed_ticks);
    if (row) *row = NAN;
#else
    hil_control_step(&board->control, measurements, elapsed_ticks);
#endif
    for (uint8_t i = 0; i < board->rig->sensor_count; i++, sensor++)
        if (board->sensor_states[i].needs_limit_check &&
            (board->values[i] < sensor->low || board->values[i] > sensor->high))
            hil_control_stop(&board->control, HIL_CAUSE_SENSOR_LIMIT, i);
    board->rig->drive(board->control.output);
    if (board->mode != board->control.mode) board->is_status_pending = true;
    board->mode = board->control.mode;
}

/* Returns true if bytes remain in the transmit buffer. */
static bool transmit_bytes(hil_board *board) {
    hil_tx_buffer *tx = &board->tx;
    for (uint16_t written_bytes; tx->length && (written_bytes = board->port->write(tx->bytes, tx->length));)
        hil_consume_tx_bytes(tx, written_bytes);
    return tx->length != 0;
}

/* The sample is dropped if the transmit buffer is full; the host detects the gap in the tick numbers. */
static void send_sample(hil_board *board, bool is_clipped) {
    const uint8_t sensor_count = board->rig->sensor_count, output_count = board->rig->output_count;
    transmit_bytes(board);
    uint8_t *cursor = hil_reserve_frame(
        &board->tx, (uint8_t)(SAMPLE_HEADER_BYTES + sizeof(float) * (sensor_count + output_count)));
    if (!cursor) return;
    *cursor++ = SAMPLE;
    PUT(cursor, board->tick);
    cursor = put_time(board, cursor);
    *cursor++ = (uint8_t)((is_clipped ? CLIPPED : 0) | (board->is_sampling ? 0 : LAST_SAMPLE));
    cursor = hil_put_floats(cursor, board->values, sensor_count);
    hil_commit_frame(&board->tx, hil_put_floats(cursor, board->control.output, output_count), board->session);
}

/* Ticks that were missed are counted, not replayed. */
static void run_tick(hil_board *board) {
    uint32_t late_us = board->now_us - board->due_us, elapsed_ticks = 1;
    if (late_us >= board->period_us) {
        elapsed_ticks += late_us / board->period_us;
        board->due_us += (elapsed_ticks - 1) * board->period_us;
    }
    board->due_us += board->period_us;
    bool is_clipped = read_sensors(board);
    if (!board->is_sampling) return;
    run_control(board, elapsed_ticks < UINT16_MAX ? (uint16_t)elapsed_ticks : UINT16_MAX);
    board->is_sampling = hil_is_armed(board); /* a final sample records the safe outputs */
    board->tick += (uint16_t)elapsed_ticks;
    board->missed_ticks += elapsed_ticks - 1;
    send_sample(board, is_clipped);
    uint32_t tick_us = board->port->micros() - board->now_us;
    if (tick_us > board->max_tick_us && (int32_t)tick_us > 0)
        board->max_tick_us = tick_us > UINT16_MAX ? UINT16_MAX : (uint16_t)tick_us;
}

/* Read at most BYTES_PER_POLL, so that a burst cannot delay a tick. Returns true if more may be pending. */
static bool receive_bytes(hil_board *board) {
    for (uint8_t count = 0; count < BYTES_PER_POLL; count++) {
        int byte = board->port->read();
        if (byte < 0) return false;
        uint8_t length = hil_receive_byte(&board->rx, (uint8_t)byte);
        if (length) {
            hil_handle_message(board, hil_get_message(&board->rx), length);
            break;
        }
    }
    return true;
}

bool hil_start(hil_board *board, const hil_rig *rig, const hil_port *port) {
    memset(board, 0, sizeof *board);
    apply_safe_outputs(rig);
    board->rig = rig;
    board->port = port;
    board->watchdog_us = 1000ul * (rig->watchdog_ms ? rig->watchdog_ms : DEFAULT_WATCHDOG_MS);
    board->now_us = port->micros();
    hil_set_rate(board, rig->rate_hz);
    if (!hil_is_rig_supported(rig)) return false;
    board->is_zeroed = true;
    for (uint8_t i = 0; i < rig->sensor_count; i++) {
        const hil_sensor *sensor = &rig->sensors[i];
        board->sensor_states[i].raw = NAN;
        board->sensor_states[i].has_full_scale = sensor->raw_low < sensor->raw_high;
        board->sensor_states[i].has_wrap = sensor->wrap > 0.0f;
        board->sensor_states[i].has_scale = sensor->step != 0.0f;
        if (sensor->relative) board->is_zeroed = false;
    }
    return true;
}

bool hil_poll(hil_board *board) {
    read_clock(board);
    if (board->is_sampling && board->now_us - board->last_heartbeat_us >= board->watchdog_us)
        hil_stop(board, HIL_CAUSE_WATCHDOG, 0);
    if (hil_idle_us(board) == 0 && hil_is_rig_supported(board->rig)) run_tick(board);
    if (board->is_status_pending) hil_send_status(board, 0);
    bool has_pending_bytes = transmit_bytes(board);
    return receive_bytes(board) || has_pending_bytes;
}

uint32_t hil_idle_us(const hil_board *board) {
    uint32_t idle_us = board->due_us - board->now_us;
    return idle_us <= board->period_us ? idle_us : 0;
}

/* Table upload. A table is staged in an unused slot, and validated completely before it is activated. */
#include <math.h>

#include "hil_private.h"

#define LIMITS_HEADER_BYTES 7
#define STATE_BYTES 10
#define CONTROL_BYTES 12
#define LAW_HEADER_WORDS 2
#define MAX_FACTORS 16                 /* per term; bounds the duration of a tick */
#define MIN_RATE_HZ 0.01f              /* keeps the period well within the 32-bit microsecond clock */
#define EXCITATION_FULL_SCALE 32767.0f /* the queue value that represents a control's full range */

typedef char hil_check_test_sizes[sizeof(hil_sensor_test) <= 4 * SENSOR_TEST_WORDS &&
                                          sizeof(hil_loop_test) <= 4 * LOOP_TEST_WORDS
                                      ? 1
                                      : -1];

#define FLAGS_OFFSET 6 /* in a law's header */

enum { OUTPUT_FEEDBACK = 0x80, SOFT_LIMITS = 0x40, OBSERVER_ORDER_MASK = 0x3F };

static uint16_t get_linear_law_words(const hil_board *board) {
    const uint8_t n = board->limits.state_count, m = board->limits.control_count;
    return board->is_configured ? (uint16_t)(LAW_HEADER_WORDS + 5 * n + m + 2 * m * n) : 0;
}

static uint16_t get_detector_words(const hil_board *board) {
    const uint8_t p = board->measurement_count, m = board->limits.control_count;
    return board->is_configured ? (uint16_t)(p * SENSOR_TEST_WORDS + m * LOOP_TEST_WORDS) : 0;
}

static uint8_t get_wrap_words(const hil_board *board) {
    return HIL_HAS_WRAP && board->is_configured && board->limits.wrap ? board->limits.state_count : 0;
}

/* Any wrap periods and the fallback law, which is linear, are at the start of the tables, and the fault
 * detector at the end. Two slots share the remainder. */
static uint16_t get_slot_words(const hil_board *board) {
    return (uint16_t)(hil_count_table_words(board) - get_wrap_words(board) - get_linear_law_words(board) -
                      get_detector_words(board)) /
           2;
}

static float *get_tables(hil_board *board) {
    return board->memory.words + HIL_COUNT(board->memory.words) - hil_count_table_words(board) +
           get_wrap_words(board);
}

static float *get_staging_slot(hil_board *board) {
    return get_tables(board) + get_linear_law_words(board) + board->free_slot * get_slot_words(board);
}

uint8_t hil_stage_table_bytes(hil_board *board, uint16_t offset, const uint8_t *bytes, uint8_t length) {
    if (offset == 0) board->staged_bytes = 0;
    if (offset != board->staged_bytes) return MALFORMED;
    if (length > get_slot_words(board) * sizeof(float) - offset) return TOO_LARGE;
    memcpy((uint8_t *)get_staging_slot(board) + offset, bytes, length);
    board->staged_bytes += length;
    return DONE;
}

static bool parse_state_limits(hil_board *board, uint8_t i, const uint8_t *cursor) {
    hil_limits *limits = &board->limits;
    uint8_t sensor_index;
    GET(cursor, limits->derived_from[i]);
    GET(cursor, sensor_index);
    GET(cursor, limits->state_low[i]);
    GET(cursor, limits->state_high[i]);
    if (!(limits->state_low[i] <= limits->state_high[i])) return false;
    if (limits->derived_from[i] >= 0) return limits->derived_from[i] < limits->state_count;
    if (HIL_CONTINUOUS(limits->derived_from[i]) >= (HIL_HAS_WRAP ? limits->state_count : 0)) return false;
    board->sensor_indices[board->measurement_count++] = sensor_index;
    if (board->is_lockstep) return true;
    if (sensor_index >= board->rig->sensor_count) return false;
    const hil_sensor *descriptor = &board->rig->sensors[sensor_index];
    if (limits->state_low[i] >= descriptor->low && limits->state_high[i] <= descriptor->high)
        board->sensor_states[sensor_index].needs_limit_check = false;
    if (HIL_HAS_WRAP && limits->derived_from[i] != HIL_MEASURED)
        board->sensor_states[sensor_index].has_wrap = false;
    return true;
}

/* Physical outputs keep the rig's own limits and safe values, regardless of the uploaded ones. */
static bool parse_control_limits(hil_board *board, uint8_t j, const uint8_t *cursor) {
    float low, high, safe;
    GET(cursor, low);
    GET(cursor, high);
    GET(cursor, safe);
    if (!board->is_lockstep) {
        const hil_output *output = &board->rig->outputs[j];
        if (low < output->low) low = output->low;
        if (high > output->high) high = output->high;
        if (!isfinite(high - low)) return false;
        safe = output->safe;
    }
    board->limits.control_low[j] = low;
    board->limits.control_high[j] = high;
    board->limits.safe[j] = safe;
    board->excitation_scale[j] = (high - low) / EXCITATION_FULL_SCALE;
    return low <= high;
}

uint8_t hil_commit_limits(hil_board *board) {
    hil_limits *limits = &board->limits;
    const uint8_t *cursor = (const uint8_t *)get_staging_slot(board);
    if (board->mode != HIL_IDLE || board->is_configured) return WRONG_MODE;
    GET(cursor, limits->rate_hz);
    const uint8_t n = limits->state_count = *cursor++, m = limits->control_count = *cursor++;
    board->is_lockstep = *cursor++ != 0;
    if (n > HIL_MAX_STATES || m > HIL_MAX_CONTROLS || !hil_is_rig_supported(board->rig)) return TOO_LARGE;
    const uint16_t wrap_bytes =
        board->staged_bytes - (LIMITS_HEADER_BYTES + n * STATE_BYTES + m * CONTROL_BYTES);
    if (!n || !m || (wrap_bytes && wrap_bytes != HIL_HAS_WRAP * n * sizeof(float))) return MALFORMED;
    if (!(limits->rate_hz >= MIN_RATE_HZ)) return MALFORMED;
    if (!board->is_lockstep && (limits->rate_hz > board->rig->rate_hz || m != board->rig->output_count))
        return MALFORMED;
    board->measurement_count = 0;
    for (uint8_t i = 0; i < board->rig->sensor_count; i++) board->sensor_states[i].needs_limit_check = true;
    for (uint8_t i = 0; i < n; i++, cursor += STATE_BYTES)
        if (!parse_state_limits(board, i, cursor)) return MALFORMED;
    for (uint8_t j = 0; j < m; j++, cursor += CONTROL_BYTES)
        if (!parse_control_limits(board, j, cursor)) return MALFORMED;
    limits->wrap = HIL_HAS_WRAP && wrap_bytes ? memmove(get_tables(board), cursor, wrap_bytes) : NULL;
    if (!board->is_lockstep) hil_set_rate(board, limits->rate_hz);
    board->queue_rows = hil_count_queue_values(board->rig) / m;
    board->is_configured = true;
    return DONE;
}

static bool validate_factors(const hil_law *law, const uint8_t *end, uint8_t variable_count) {
    uint16_t term_count = 0;
    uint8_t factor_count = 0;
    for (const uint8_t *factor = law->factors; factor < end; factor++) {
        if (*factor == HIL_END_OF_TERM) {
            term_count++;
            factor_count = 0;
        } else if (*factor > variable_count || ++factor_count > MAX_FACTORS) {
            return false;
        }
    }
    return term_count == law->term_count && factor_count == 0;
}

/* Set the fields that follow the bias in a law with output feedback. */
static bool bind_output_feedback(const hil_board *board, hil_law *law, const uint8_t *header,
                                 uint16_t length) {
    const uint8_t n = board->limits.state_count, m = board->limits.control_count,
                  p = board->measurement_count;
    law->term_count = 0;
    law->observer_pair_count = header[4];
    law->model_pair_count = header[5];
    const uint8_t N = law->observer_order = header[6] & OBSERVER_ORDER_MASK, M = law->model_order = header[7];
    if (!p || 2 * law->observer_pair_count > N || 2 * law->model_pair_count > M) return false;
    if ((uint16_t)(N + M + 2 * p) > hil_count_observer_values(board->rig)) return false;
    const uint32_t words = LAW_HEADER_WORDS + 5u * n + m + (uint32_t)M * (2 * p + 2 * m + 1) +
                           (uint32_t)N * (p + m + 1 + (m > 1 ? m : 0)) + (uint32_t)(p + m) * (p + m) + p +
                           2u * m;
    if (words * sizeof(float) != length) return false;
    law->shift_low = law->bias + m;
    law->shift_high = law->shift_low + n;
    law->output_feedback = law->shift_high + n;
    return true;
}

/* Set the pointers of `law` into `table`, of `length` bytes. Returns false if it is incomplete or malformed.
 */
static bool bind_law(const hil_board *board, hil_law *law, const float *table, uint16_t length) {
    const uint8_t n = board->limits.state_count, m = board->limits.control_count;
    const uint8_t *header = (const uint8_t *)table, *cursor = header;
    if (length < sizeof(float) * (LAW_HEADER_WORDS + 5u * n + m)) return false;
    memset(law, 0, sizeof *law);
    GET(cursor, law->version);
    GET(cursor, law->term_count);
    law->setpoint = table + LAW_HEADER_WORDS;
    law->max_reference_step = law->setpoint + n;
    law->filter_coefficient = law->max_reference_step + n;
    law->bias = law->filter_coefficient + n;
    if (header[FLAGS_OFFSET] & OUTPUT_FEEDBACK)
        return HIL_HAS_OBSERVER && bind_output_feedback(board, law, header, length);
    const uint8_t error_bound_count = law->term_count ? n : 0;
    uint32_t words =
        get_linear_law_words(board) + (2u + m) * error_bound_count + (uint32_t)law->term_count * m;
    if (words * sizeof(float) > length) return false;
    law->gain = law->bias + m;
    law->integral_step = law->gain + m * n;
    law->shift_low = law->integral_step + m * n;
    law->shift_high = law->shift_low + n;
    law->error_low = law->shift_high + n;
    law->error_high = law->error_low + error_bound_count;
    law->integral_equilibrium = law->error_high + error_bound_count;
    law->weights = law->integral_equilibrium + m * error_bound_count;
    law->factors = (const uint8_t *)(table + words);
    return validate_factors(law, header + length, (uint8_t)(2 * n));
}

/* Apply the pairs of bounds at `cursor`, or restore the defaults if it is NULL. */
static void apply_soft_limits(hil_board *board, const uint8_t *cursor) {
    for (uint8_t i = 0; (cursor || board->has_law_soft_limits) && i < board->limits.state_count; i++) {
        float bounds[2];
        if (cursor) GET(cursor, bounds);
        hil_control_set_soft_limits(&board->control, i, cursor ? bounds : NULL);
    }
    board->has_law_soft_limits = cursor != NULL;
}

/* Without `ends_fallback`, the law was sent before the host knew of a fallback, and must not end it. */
uint8_t hil_commit_law(hil_board *board, bool ends_fallback) {
    const bool can_activate = board->mode != HIL_FALLBACK || ends_fallback;
    hil_law law;
    if (!board->is_configured || board->mode == HIL_STOPPED) return WRONG_MODE;
    const float *table = get_staging_slot(board);
    const uint8_t *soft_limits = NULL;
    uint16_t length = board->staged_bytes;
    if (length > FLAGS_OFFSET && ((const uint8_t *)table)[FLAGS_OFFSET] & SOFT_LIMITS) {
        const uint16_t soft_limit_bytes = (uint16_t)(2 * sizeof(float) * board->limits.state_count);
        if (length < soft_limit_bytes) return MALFORMED;
        length -= soft_limit_bytes;
        soft_limits = (const uint8_t *)table + length;
    }
    if (!bind_law(board, &law, table, length)) return MALFORMED;
    if (law.version == 0 ? law.term_count || law.output_feedback : !board->control.fallback_law)
        return MALFORMED;
    if (law.version == 0) {
        const uint8_t channel = board->control.channel;
        memcpy(get_tables(board), table, length);
        bind_law(board, &board->fallback_law, get_tables(board), length);
        if (!board->control.fallback_law)
            hil_control_init(&board->control, &board->limits, &board->fallback_law,
                             board->memory.words + hil_get_observer_offset(board->rig));
        hil_control_load_law(&board->control, &board->fallback_law);
        if (!can_activate) hil_control_enter_fallback(&board->control, channel);
    } else if (can_activate) {
        board->law = law;
        board->free_slot = !board->free_slot;
        hil_control_load_law(&board->control, &board->law);
    }
    if (law.version == 0 || can_activate) apply_soft_limits(board, soft_limits);
    if (hil_is_armed(board)) board->mode = board->control.mode;
    return DONE;
}

uint8_t hil_commit_fault_thresholds(hil_board *board) {
    if (!board->control.fallback_law || board->mode == HIL_STOPPED) return WRONG_MODE;
    float *sensors = board->memory.words + HIL_COUNT(board->memory.words) - get_detector_words(board);
    float *loops = sensors + board->measurement_count * SENSOR_TEST_WORDS;
    return hil_load_fault_thresholds(&board->control, (hil_sensor_test *)sensors, (hil_loop_test *)loops,
                                     (const uint8_t *)get_staging_slot(board), board->staged_bytes)
               ? DONE
               : MALFORMED;
}

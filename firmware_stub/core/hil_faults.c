/* See hil_controller.control.fault_detector for the tests and the reasons for the constants. */
#include <math.h>
#include <stddef.h>
#include <string.h>

#include "hil_control.h"
#include "hil_float.h"

#define FACTOR_2_BITS 0x0080u /* added to a hil_magnitude, doubles it */
#define FACTOR_4_BITS (2 * FACTOR_2_BITS)
#define INFINITE_MAGNITUDE 0x7F80
#define PULSE_FRACTION 0.25f
#define FIRST_PULSE_RATIO 0.25f
#define OSCILLATION_SWING 0.375f
#define MAX_SATURATION_COUNT 8
#define MIN_OSCILLATION_COUNT 3
#define MAX_QUIET_CHECKS 128
#define MAX_SCORE 10
#define WRONG_WAY_SCORE 5

enum { SETTLING, SUMMING, WAITING, PULSING };

HIL_INLINE hil_magnitude get_magnitude(float value) {
    return (hil_magnitude)(hil_get_float_bits(value) >> 16) & 0x7FFF;
}

HIL_INLINE bool is_negative(float value) { return (hil_get_float_bits(value) & 0x80000000ul) != 0; }

HIL_INLINE float expand_magnitude(hil_magnitude magnitude) {
    const union {
        uint32_t bits;
        float value;
    } number = {(uint32_t)magnitude << 16};
    return number.value;
}

/* ---- The progress and oscillation tests of one control and its sensor. */

HIL_INLINE uint8_t classify_motion(const hil_loop_test *loop) {
    const bool is_oscillating = loop->was_swing_fast && loop->saturation_count >= MIN_OSCILLATION_COUNT;
    return is_oscillating ? HIL_CAUSE_OSCILLATION : HIL_CAUSE_WRONG_WAY;
}

HIL_OUT_OF_LINE uint8_t end_window(hil_loop_test *loop, float position) {
    const float progress = position - loop->window_start, previous = loop->previous_progress;
    if (!loop->has_touched_limit) {
        loop->is_saturated = loop->is_demanding = false;
        return HIL_CAUSE_NONE;
    }
    loop->window_count = 0;
    loop->has_touched_limit = false;
    if (get_magnitude(progress) < loop->thresholds.resolution) {
        loop->previous_progress = 0.0f;
        return ++loop->score >= MAX_SCORE ? HIL_CAUSE_NO_RESPONSE : HIL_CAUSE_NONE;
    }
    loop->window_start = position;
    loop->previous_progress = progress;
    const float change = progress - previous;
    const uint8_t exponent = loop->thresholds.flags >> 4;
    const bool is_explained =
        exponent && get_magnitude(change) < loop->thresholds.resolution + (exponent - 1u) * FACTOR_2_BITS;
    const bool is_failing = progress < 0.0f && progress + loop->thresholds.braking_windows * change <= 0.0f;
    loop->score = is_failing ? loop->score + (is_explained ? 1 : WRONG_WAY_SCORE) : 0;
    return loop->score >= MAX_SCORE ? classify_motion(loop) : HIL_CAUSE_NONE;
}

HIL_INLINE uint8_t check_progress(hil_loop_test *loop, const hil_state_channel *x) {
    const bool must_rise = (loop->side > 0) != (loop->thresholds.flags & HIL_IS_REVERSE_ACTING);
    const bool was_demanding = loop->is_demanding;
    const float error = x->target - x->value;
    loop->is_demanding = loop->has_error = false;
    if (is_negative(error) == must_rise || get_magnitude(error) < loop->thresholds.resolution)
        return HIL_CAUSE_NONE;
    loop->has_error = true;
    const int32_t ordered_value = hil_float_to_ordered_int(x->value);
    if (must_rise ? ordered_value >= hil_float_to_ordered_int(loop->thresholds.reachable_high)
                  : ordered_value <= hil_float_to_ordered_int(loop->thresholds.reachable_low))
        return HIL_CAUSE_NONE;
    loop->is_demanding = true;
    const float position = must_rise ? x->value : -x->value;
    if (was_demanding && loop->thresholds.window)
        return ++loop->window_count < loop->thresholds.window ? HIL_CAUSE_NONE : end_window(loop, position);
    loop->window_start = position;
    loop->previous_progress = NAN;
    loop->window_count = loop->score = 0;
    return HIL_CAUSE_NONE;
}

HIL_INLINE void measure_swing(hil_loop_test *loop, const hil_output_state *u) {
    const hil_magnitude distance = get_magnitude(*u->output - (loop->side > 0 ? u->high : u->low));
    if (distance + FACTOR_4_BITS >= loop->min_swing) loop->is_saturated = loop->is_demanding = false;
    if (distance >= loop->min_swing) loop->has_swung = true;
}

HIL_OUT_OF_LINE uint8_t check_response(hil_control *control, const hil_sensor_test *sensor) {
    const uint8_t j = sensor->thresholds.control;
    hil_loop_test *loop = &control->detector.loops[j];
    const hil_output_state *u = &control->output_states[j];
    const hil_state_channel *x = &control->states[sensor->state_index];
    if (loop->was_pulsed && get_magnitude(x->target - x->value) < loop->thresholds.resolution)
        loop->was_pulsed = false;
    const int32_t ordered_value = hil_float_to_ordered_int(*u->output);
    const int8_t side = ordered_value >= hil_float_to_ordered_int(u->high)
                            ? 1
                            : -(ordered_value <= hil_float_to_ordered_int(u->low));
    if (!side && !loop->is_saturated && !loop->saturation_count) return HIL_CAUSE_NONE;
    if (side == -loop->side) { /* from one limit to the other */
        loop->is_saturated = loop->is_demanding = false;
        loop->has_swung = true;
    } else if (!side && (loop->is_saturated || !loop->has_swung)) {
        measure_swing(loop, u);
    }
    if ((control->mode == HIL_RUNNING && !hil_is_zero(control->excitation[j])) ||
        loop->period_count >= loop->thresholds.max_period) {
        loop->period_count = loop->saturation_count = 0;
    } else if (side && !loop->is_saturated && (loop->has_swung || !loop->saturation_count)) {
        if (++loop->saturation_count >= MAX_SATURATION_COUNT) return HIL_CAUSE_OSCILLATION;
        loop->was_swing_fast = loop->period_count <= loop->thresholds.max_period / 4;
        loop->period_count = 0;
        loop->has_swung = false;
    } else if (loop->saturation_count && !side) {
        loop->period_count++;
    }
    if (side) {
        loop->side = side;
        loop->is_saturated = true;
        loop->has_touched_limit = true;
    }
    return loop->is_saturated ? check_progress(loop, x) : HIL_CAUSE_NONE;
}

/* ---- The jump and frozen-reading tests of one sensor. */

HIL_OUT_OF_LINE void sum_effort(hil_sensor_test *sensor, float u, float safe, hil_magnitude dead_band) {
    const float from_baseline = u - sensor->baseline, from_safe = u - safe;
    const float deviation =
        fabsf(hil_get_magnitude_bits(from_safe) < hil_get_magnitude_bits(from_baseline) ? from_safe
                                                                                        : from_baseline);
    if (hil_is_zero(sensor->effort) && get_magnitude(deviation) < dead_band) return;
    const bool is_subtracted = sensor->thresholds.flags & HIL_CAN_PULSE && is_negative(from_baseline);
    const float effort = sensor->effort + (is_subtracted ? -deviation : deviation);
    const float excess = fabsf(effort) - expand_magnitude(dead_band);
    sensor->effort = is_negative(excess) ? 0.0f : is_negative(effort) ? -excess : excess;
    if (get_magnitude(sensor->effort) >= sensor->thresholds.max_effort) sensor->phase = WAITING;
}

/* Start or double the pulse, which is baseline + effort. Returns false if it already had its full size. */
HIL_OUT_OF_LINE bool increase_pulse(hil_sensor_test *sensor, const hil_output_state *u) {
    const float max_step = PULSE_FRACTION * (u->high - u->low);
    bool is_downward = is_negative(sensor->effort);
    float step = fabsf(sensor->effort);
    if (sensor->phase == PULSING) {
        if (step >= max_step) return false;
        step += step;
        if (step > max_step) step = max_step;
    } else {
        const float value = *u->output, dead_band = expand_magnitude(sensor->thresholds.dead_band);
        const bool must_fall = sensor->effort > 0.0f;
        is_downward = must_fall ? value - max_step >= u->low : value + max_step > u->high;
        step = is_downward == must_fall ? fabsf(value - sensor->baseline) : 0.0f;
        if (step < dead_band) step = dead_band;
        sensor->baseline = value;
        sensor->phase = PULSING;
    }
    sensor->effort = is_downward ? -step : step;
    if (step < max_step) sensor->check_count = sensor->thresholds.timeout / 2;
    return true;
}

/* Start a pulse away from the saturation, if one is allowed. */
HIL_OUT_OF_LINE bool start_saturation_pulse(hil_control *control, hil_sensor_test *sensor,
                                            hil_loop_test *loop) {
    const uint8_t j = sensor->thresholds.control;
    const hil_output_state *u = &control->output_states[j];
    if (!(sensor->thresholds.flags & HIL_CAN_PULSE) || loop->was_pulsed ||
        (loop->side > 0 ? u->high : u->low) == control->limits->safe[j])
        return false;
    if (sensor->phase != PULSING) control->detector.pulse_count++;
    const float fraction = loop->is_demanding ? PULSE_FRACTION : FIRST_PULSE_RATIO * PULSE_FRACTION;
    const float step = fraction * (u->high - u->low);
    loop->was_pulsed = true;
    sensor->phase = PULSING;
    sensor->check_count = loop->is_demanding ? 0 : sensor->thresholds.timeout / 2;
    sensor->baseline = *u->output;
    sensor->effort = loop->side > 0 ? -step : step;
    return true;
}

HIL_OUT_OF_LINE uint8_t check_constant_reading(hil_control *control, hil_sensor_test *sensor,
                                               hil_magnitude dead_band) {
    const uint8_t j = sensor->thresholds.control;
    hil_loop_test *loop = &control->detector.loops[j];
    const bool was_constant = sensor->has_constant_reading;
    sensor->has_constant_reading = true;
    if (sensor->last_change == INFINITE_MAGNITUDE) sensor->last_change = 0;
    if (sensor->thresholds.flags & HIL_HAS_LOOP) {
        const bool is_short_of_target = loop->is_saturated && loop->has_error;
        if (!is_short_of_target || !was_constant) loop->demand_count = 0;
        if (is_short_of_target && ++loop->demand_count >= sensor->thresholds.timeout) {
            if (loop->is_demanding && !(sensor->thresholds.flags & HIL_IS_NOISY)) return HIL_CAUSE_FROZEN;
            loop->demand_count = 0;
            if (start_saturation_pulse(control, sensor, loop)) return HIL_CAUSE_NONE;
        }
    }
    if (sensor->phase == SUMMING) {
        sum_effort(sensor, control->output[j], control->limits->safe[j], dead_band);
        if (sensor->thresholds.flags & (HIL_IS_NOISY | HIL_CAN_DRIFT) && !loop->is_quiet &&
            sensor->thresholds.flags & HIL_HAS_LOOP && ++sensor->check_count >= MAX_QUIET_CHECKS) {
            const float effort = control->output[j] - control->limits->safe[j];
            sensor->check_count = 0;
            if (!hil_is_zero(effort) &&
                sensor->last_change + 8 * FACTOR_2_BITS >= loop->thresholds.resolution) { /* 1 / 256 of it */
                sensor->phase = WAITING;
                sensor->effort = effort;
                loop->is_quiet = true;
            }
        }
        if (sensor->phase == WAITING) sensor->check_count = 0;
        return HIL_CAUSE_NONE;
    }
    if (++sensor->check_count < sensor->thresholds.timeout) return HIL_CAUSE_NONE;
    sensor->check_count = 0;
    if (sensor->phase == SETTLING) {
        sensor->phase = SUMMING;
        sensor->baseline = control->output[j];
        sensor->effort = 0.0f;
        if (sensor->thresholds.flags & HIL_HAS_LOOP) loop->anchor = sensor->reading;
        return HIL_CAUSE_NONE;
    }
    if (!(sensor->thresholds.flags & HIL_CAN_PULSE)) return HIL_CAUSE_FROZEN;
    if (sensor->phase == WAITING) control->detector.pulse_count++;
    return increase_pulse(sensor, &control->output_states[j]) ? HIL_CAUSE_NONE : HIL_CAUSE_FROZEN;
}

/* Returns the dead band for a reading that has changed by noise only, and otherwise 0. */
HIL_OUT_OF_LINE hil_magnitude get_noisy_dead_band(hil_control *control, const hil_sensor_test *sensor) {
    hil_loop_test *loop = &control->detector.loops[sensor->thresholds.control];
    if (get_magnitude(sensor->reading - loop->anchor) >= loop->thresholds.resolution) {
        loop->anchor = sensor->reading;
        return 0;
    }
    const hil_magnitude dead_band = sensor->thresholds.dead_band;
    const uint16_t ratio_bits = control->limits->control_count > 1 ? 0 : FACTOR_4_BITS;
    return loop->min_swing > dead_band + ratio_bits ? loop->min_swing - ratio_bits : dead_band;
}

HIL_INLINE uint8_t check_reading(hil_control *control, hil_sensor_test *sensor) {
    const float y = control->states[sensor->state_index].value;
    const hil_magnitude change = get_magnitude(y - sensor->reading);
    hil_magnitude dead_band = sensor->thresholds.dead_band;
    if (change) {
        if (change >= sensor->thresholds.max_jump && change < INFINITE_MAGNITUDE &&
            change >= sensor->last_change + FACTOR_4_BITS)
            return HIL_CAUSE_JUMP;
        sensor->reading = y;
        sensor->last_change = change < INFINITE_MAGNITUDE ? change : 0;
        const bool has_tolerance = !(~sensor->thresholds.flags & (HIL_IS_NOISY | HIL_HAS_LOOP));
        dead_band = has_tolerance ? get_noisy_dead_band(control, sensor) : 0;
        if (!dead_band) {
            if (sensor->phase == PULSING) control->detector.pulse_count--;
            sensor->phase = SETTLING;
            sensor->check_count = 0;
            sensor->has_constant_reading = false;
            return HIL_CAUSE_NONE;
        }
        if (sensor->phase == SUMMING) sensor->check_count = 0;
    }
    return check_constant_reading(control, sensor, dead_band);
}

/* ---- The detector. */

HIL_API void hil_advance_stop_ramp(hil_control *control) {
    hil_fault_detector *detector = &control->detector;
    const float tick_count = detector->stop_ramp_ticks--;
    for (uint8_t j = 0; j < control->limits->control_count; j++)
        control->output[j] += (control->limits->safe[j] - control->output[j]) / tick_count;
    if (!detector->stop_ramp_ticks) hil_control_stop(control, detector->ramp_cause, detector->ramp_channel);
}

HIL_OUT_OF_LINE void start_stop_ramp(hil_control *control, const hil_sensor_test *sensor, uint8_t cause) {
    hil_fault_detector *detector = &control->detector;
    const hil_output_state *u = &control->output_states[sensor->thresholds.control];
    const bool is_actuator_fault = cause == HIL_CAUSE_NO_RESPONSE || cause == HIL_CAUSE_WRONG_WAY;
    const hil_loop_test *loop = &detector->loops[sensor->thresholds.control];
    const bool is_in_transient = sensor->thresholds.flags & HIL_HAS_LOOP && loop->saturation_count &&
                                 (cause == HIL_CAUSE_OSCILLATION || loop->is_demanding ||
                                  !loop->is_saturated);
    for (uint8_t j = 0; j < control->limits->control_count; j++) {
        const float safe = control->limits->safe[j], bias = control->law->bias[j];
        if (is_in_transient && j == sensor->thresholds.control) *u->output = bias > safe ? u->high : u->low;
        const float value = control->output[j];
        const float bound = (value > safe ? bias > safe : bias < safe) ? bias : safe;
        if ((value > safe) == (value > bound)) control->output[j] = bound;
    }
    detector->stop_ramp_ticks = is_actuator_fault ? 1 : (uint16_t)(1u << (sensor->thresholds.flags >> 4));
    detector->ramp_cause = cause;
    detector->ramp_channel = sensor->state_index;
    hil_advance_stop_ramp(control);
}

HIL_API void hil_detect_faults(hil_control *control) {
    hil_fault_detector *detector = &control->detector;
    hil_sensor_test *sensor = &detector->sensors[detector->next_index];
    if (++detector->next_index == detector->sensor_count) detector->next_index = 0;
    uint8_t cause = check_reading(control, sensor);
    if (!cause && sensor->thresholds.flags & HIL_HAS_LOOP) cause = check_response(control, sensor);
    if (cause) start_stop_ramp(control, sensor, cause);
}

HIL_API bool hil_stop_if_moving_away(hil_control *control, uint8_t state_index) {
    const hil_sensor_test *sensor = control->detector.sensors;
    for (uint8_t count = control->detector.sensor_count; count; count--, sensor++) {
        if (sensor->state_index != state_index || !(sensor->thresholds.flags & HIL_HAS_LOOP)) continue;
        const hil_loop_test *loop = &control->detector.loops[sensor->thresholds.control];
        if (!loop->is_demanding || !(loop->previous_progress < 0.0f)) return false;
        start_stop_ramp(control, sensor, classify_motion(loop));
        return true;
    }
    return false;
}

HIL_API void hil_apply_test_pulses(hil_control *control) {
    const hil_sensor_test *sensor = control->detector.sensors;
    for (uint8_t count = control->detector.sensor_count; count; count--, sensor++) {
        if (sensor->phase != PULSING) continue;
        const hil_output_state *u = &control->output_states[sensor->thresholds.control];
        const float pulse = sensor->baseline + sensor->effort;
        if (hil_is_finite(pulse)) *u->output = pulse < u->low ? u->low : pulse > u->high ? u->high : pulse;
    }
}

HIL_API void hil_handle_sample_gap(hil_control *control) {
    control->detector.has_gap = false;
    for (uint8_t k = 0; k < control->detector.sensor_count; k++)
        control->detector.sensors[k].last_change = INFINITE_MAGNITUDE;
}

HIL_API void hil_handle_target_change(hil_control *control) {
    for (uint8_t j = 0; control->detector.sensor_count && j < control->limits->control_count; j++) {
        control->detector.loops[j].saturation_count = 0;
        control->detector.loops[j].is_quiet = false;
    }
}

static bool validate_thresholds(const hil_control *control, const uint8_t *table, uint16_t length) {
    uint8_t sensor_count = 0;
    uint16_t offset = 1;
    for (uint8_t i = 0; i < control->limits->state_count; i++) sensor_count += control->states[i].source < 0;
    if (!length || (table[0] && table[0] != sensor_count)) return false;
    for (uint8_t k = 0; k < table[0]; k++) {
        const uint8_t *entry = table + offset;
        offset += sizeof(hil_sensor_thresholds);
        if (offset > length ||
            entry[offsetof(hil_sensor_thresholds, control)] >= control->limits->control_count)
            return false;
        if (entry[offsetof(hil_sensor_thresholds, flags)] & HIL_HAS_LOOP)
            offset += sizeof(hil_loop_thresholds);
    }
    return offset == length;
}

HIL_API bool hil_load_fault_thresholds(hil_control *control, hil_sensor_test *sensors, hil_loop_test *loops,
                                       const uint8_t *table, uint16_t length) {
    if (!validate_thresholds(control, table, length)) return false;
    hil_fault_detector *detector = &control->detector;
    detector->sensors = sensors;
    detector->loops = loops;
    detector->sensor_count = *table++;
    detector->next_index = detector->pulse_count = 0;
    memset(sensors, 0, detector->sensor_count * sizeof *sensors);
    memset(loops, 0, control->limits->control_count * sizeof *loops);
    for (uint8_t i = 0; detector->sensor_count && i < control->limits->state_count; i++) {
        if (control->states[i].source >= 0) continue;
        memcpy(&sensors->thresholds, table, sizeof sensors->thresholds);
        table += sizeof sensors->thresholds;
        sensors->state_index = hil_get_feedback_index(control, i);
        sensors->reading = NAN;
        if (sensors->thresholds.flags & HIL_HAS_LOOP) {
            const hil_output_state *u = &control->output_states[sensors->thresholds.control];
            hil_loop_test *loop = &loops[sensors->thresholds.control];
            memcpy(&loop->thresholds, table, sizeof loop->thresholds);
            loop->anchor = NAN;
            loop->min_swing = get_magnitude(OSCILLATION_SWING * (u->high - u->low));
            table += sizeof loops->thresholds;
        }
        sensors++;
    }
    return true;
}

#include "hil_control.h"

#include <math.h>
#include <string.h>

#include "hil_float.h"

#define SOFT_LIMIT_MARGIN 0.05f /* distance of a soft limit from its limit, as a fraction of the range */
#define MAX_STALE_TICKS 10      /* ticks for which the last finite measurement is held */
#define BUMPLESS_DECAY 0.96f    /* factor per tick on the bumpless offset: a time constant of 25 ticks */
#define NEGLIGIBLE_EXPONENT_BITS                                                                             \
    0x2000                            /* 2^-63: a mode is zeroed well before it is subnormal, which is slow */
#define BRAKING_TICKS 16              /* the time constant with which a trajectory comes to rest */
#define MAX_TURN_EXPONENT_BITS 0x4B00 /* 2^23: a float this large has no fraction */
#define BUMPLESS_TICKS 500            /* after this the offset is far below float32 resolution */

static float clip_value(float value, float low, float high) {
    return value < low ? low : value > high ? high : value;
}

static bool is_all_zero(const float *values, uint16_t count) {
    while (count && hil_is_zero(*values++)) count--;
    return count == 0;
}

/* initial - gains . error */
HIL_OUT_OF_LINE float subtract_dot_product(float initial, const float *gains, const float *error,
                                           uint8_t count) {
    for (; count; count--, gains++, error++)
        if (!hil_is_zero(*gains)) initial -= *gains * *error;
    return initial;
}

/* ---- Estimator: holds the last finite value of each measurement, and low-pass filters the derived rates. */

/* Store the finite measurements. False until every sensor has given one, and after a stop. */
static bool update_measurements(hil_control *control, const float *measurements) {
    hil_state_channel *x = control->states;
    bool is_valid = true;
    for (uint8_t i = 0, n = control->limits->state_count; i < n; i++, x++) {
        if (x->source >= 0) continue;
        float value = *measurements++;
        if (hil_is_finite(value)) {
            x->value = value;
            x->stale_ticks = 0;
        } else {
            control->detector.has_gap = true;
            if (++x->stale_ticks > MAX_STALE_TICKS) hil_control_stop(control, HIL_CAUSE_STALE, i);
            if (!hil_is_finite(x->value)) is_valid = false;
        }
    }
    return is_valid && control->mode != HIL_STOPPED;
}

/* The multiple of `period` that is nearest to `distance`; 0 if that is not finite. */
HIL_OUT_OF_LINE float round_to_period(float distance, float period) {
    if (hil_get_exponent_bits(distance) + 2 * 0x80 <= hil_get_exponent_bits(period)) return 0.0f; /* < 1/2 */
    const float turns = distance / period;
    if (hil_get_exponent_bits(turns) >= MAX_TURN_EXPONENT_BITS) return 0.0f;
    return period * (float)(int32_t)(turns + (turns < 0.0f ? -0.5f : 0.5f));
}

/* Bring a state whose reading wraps nearest to its previous value, or at first into its limits. A continuous
 * position keeps its reading, and `previous` moves instead, so that no value grows with time. */
HIL_OUT_OF_LINE void unwrap_states(hil_control *control, float *previous) {
    const hil_limits *limits = control->limits;
    hil_state_channel *x = control->states;
    for (uint8_t i = 0; i < limits->state_count; i++, x++, previous++) {
        if (hil_is_zero(limits->wrap[i])) continue;
        float nearest = *previous;
        if (!hil_is_finite(nearest)) {
            if (limits->state_low[i] <= x->value && x->value <= limits->state_high[i]) continue;
            nearest = 0.5f * (limits->state_low[i] + limits->state_high[i]);
        }
        const float shift = round_to_period(nearest - x->value, limits->wrap[i]);
        if (hil_is_zero(shift)) continue;
        if (x->source == HIL_MEASURED)
            x->value += shift;
        else
            *previous -= shift;
    }
}

/* As update_measurements, then rate += filter_coefficient * (difference quotient - rate). */
HIL_OUT_OF_LINE bool update_measurements_and_rates(hil_control *control, const float *measurements,
                                                   uint16_t elapsed_ticks) {
    const uint8_t n = control->limits->state_count;
    float previous[HIL_MAX_STATES], inverse_interval = control->limits->rate_hz;
    if (elapsed_ticks != 1) inverse_interval /= (float)elapsed_ticks;
    for (uint8_t i = 0; i < n; i++) previous[i] = control->states[i].value;
    bool is_valid = update_measurements(control, measurements);
    if (HIL_HAS_WRAP && control->limits->wrap) unwrap_states(control, previous);
    hil_state_channel *x = control->states;
    for (uint8_t i = 0; i < n; i++, x++) {
        if (x->source < 0) continue;
        hil_state_channel *position = &control->states[x->source];
        const float difference_quotient = (position->value - previous[x->source]) * inverse_interval;
        if (HIL_HAS_WRAP && !hil_is_finite(x->value)) { /* a continuous position's speed, until two samples */
            if (position->stale_ticks || !hil_is_finite(difference_quotient))
                is_valid = false;
            else
                x->value = difference_quotient;
        } else if (HIL_HAS_WRAP && position->stale_ticks && position->source == HIL_CONTINUOUS(i)) {
            position->value += x->value / inverse_interval; /* a lost sample must not read as a standstill */
        } else if (hil_is_finite(difference_quotient)) {
            x->value += control->law->filter_coefficient[i] * (difference_quotient - x->value);
        }
    }
    return is_valid;
}

/* ---- Reference generator: ramps the reference to its target at the slew limit. */

#if HIL_HAS_TRAJECTORY
/* Extrapolate by `tick_count` within the law's range. An observer's measurements rest in a steady state. */
static void set_braking_target(hil_control *control, float tick_count) {
    const hil_law *law = control->law;
    const uint8_t n = control->limits->state_count;
    hil_state_channel *states = control->states;
    for (uint8_t i = 0; i < n; i++)
        states[i].target =
            clip_value(states[i].reference + tick_count * states[i].reference_change,
                       law->setpoint[i] + law->shift_low[i], law->setpoint[i] + law->shift_high[i]);
    if (!law->output_feedback) return;
    float negative_shift[HIL_MAX_STATES];
    uint8_t indices[HIL_MAX_STATES], p = 0;
    for (uint8_t i = 0; i < n; i++) {
        if (states[i].source >= 0) continue;
        const uint8_t index = indices[p] = hil_get_feedback_index(control, i);
        negative_shift[p++] = law->setpoint[index] - states[index].target;
    }
    const float *steady_output = law->output_feedback + p * (1 + law->model_order);
    for (uint8_t k = 0; k < p; k++, steady_output += p + law->model_order)
        states[indices[k]].target =
            subtract_dot_product(law->setpoint[indices[k]], steady_output, negative_shift, p);
}

/* Take the reference and the feedforward from the row. Without one, brake the reference. */
static void follow_trajectory(hil_control *control, uint16_t elapsed_ticks) {
    const float *row = control->trajectory_row;
    const bool is_consecutive = control->had_row && elapsed_ticks == 1;
    hil_state_channel *x = control->states;
    if (!row && control->had_row) set_braking_target(control, BRAKING_TICKS - 1);
    control->is_first_row = !control->is_tracking;
    control->is_tracking = true;
    control->had_row = row != NULL;
    for (uint8_t count = control->limits->state_count; count; count--, x++) {
        if (row) {
            x->reference_change = is_consecutive ? *row - x->reference : 0.0f;
            x->reference = x->target = *row++;
        } else {
            x->reference += (x->target - x->reference) * (1.0f / BRAKING_TICKS);
        }
    }
    for (uint8_t j = 0; row && j < control->limits->control_count; j++)
        control->output_states[j].feedforward = row[j];
}

/* Return to the ramp, with the present reference at rest as its target. */
static void end_trajectory(hil_control *control) {
    set_braking_target(control, 0.0f);
    control->is_tracking = control->had_row = false;
    control->is_ramping = true;
    for (uint8_t i = 0; i < control->limits->state_count; i++) control->states[i].is_at_target = false;
}
#endif

HIL_API void hil_control_set_reference(hil_control *control, const float *target) {
#if HIL_HAS_TRAJECTORY
    if (control->is_tracking) { /* the law restarts, with a bumpless transfer */
        end_trajectory(control);
        control->is_new_law = control->has_left_trajectory = true;
    }
#endif
    for (uint8_t i = 0; i < control->limits->state_count; i++) {
        if (hil_float_to_ordered_int(control->states[i].target) != hil_float_to_ordered_int(target[i]))
            hil_handle_target_change(control);
        control->states[i].target = target[i];
        control->states[i].is_at_target = false;
    }
    control->is_ramping = true;
}

/* Start the reference at the state, clipped to setpoint + [low, high]. */
HIL_OUT_OF_LINE void initialize_reference(hil_state_channel *x, float setpoint, const float *low,
                                          const float *high) {
    const float shift = x->value - setpoint;
    const int32_t ordered_value = hil_float_to_ordered_int(shift);
    const float *bound = ordered_value < hil_float_to_ordered_int(*low)    ? low
                         : ordered_value > hil_float_to_ordered_int(*high) ? high
                                                                           : NULL;
    x->reference = bound ? setpoint + *bound : x->value;
    x->is_at_target = false;
}

/* Returns true once the reference equals its target. */
HIL_OUT_OF_LINE bool step_toward_target(hil_state_channel *x, const float *max_reference_step) {
    const float distance = x->target - x->reference;
    if (hil_get_magnitude_bits(distance) <= hil_get_magnitude_bits(*max_reference_step)) {
        x->reference = x->target;
        return true;
    }
    x->reference += hil_float_to_ordered_int(distance) < 0 ? -*max_reference_step : *max_reference_step;
    return false;
}

HIL_OUT_OF_LINE void advance_reference(hil_control *control) {
    const float *max_reference_step = control->law->max_reference_step;
    hil_state_channel *x = control->states;
    control->is_ramping = false;
    for (uint8_t count = control->limits->state_count; count; count--, x++, max_reference_step++)
        if (!x->is_at_target && !(x->is_at_target = step_toward_target(x, max_reference_step)))
            control->is_ramping = true;
}

/* ---- Control law: state feedback, polynomial, integrators with anti-windup, bumpless transfer and
 * saturation. */

static void activate_law(hil_control *control, const hil_law *law) {
    const uint8_t n = control->limits->state_count;
#if HIL_HAS_TRAJECTORY
    if (control->is_tracking && law->version == 0) end_trajectory(control);
#endif
    /* An observer cancels most of its excitation, so its output without that is no start for a fallback. */
    const bool keeps_output =
        HIL_HAS_OBSERVER && !law->version && control->law && control->law->output_feedback;
    control->law = law;
    control->is_new_law = true;
    for (uint8_t j = 0; j < control->limits->control_count; j++) {
        if (keeps_output) control->output_states[j].unexcited = control->output[j];
        const float *row = law->output_feedback ? NULL : law->integral_step + j * n;
        control->output_states[j].integral_step = row && !is_all_zero(row, n) ? row : NULL;
    }
}

HIL_API void hil_control_load_law(hil_control *control, const hil_law *law) {
    if (control->mode == HIL_STOPPED) return;
    control->mode = HIL_RUNNING;
    control->cause = control->channel = 0;
    if (law->version == 0) control->fallback_law = law;
    activate_law(control, law);
}

/* Set the integrators to their steady state: they do not carry over between fallback and learned laws. */
static void initialize_integrators(hil_control *control) {
    const hil_law *law = control->law;
    const uint8_t n = control->limits->state_count;
    float negative_shift[HIL_MAX_STATES];
    for (uint8_t i = 0; law->term_count && i < n; i++)
        negative_shift[i] = law->setpoint[i] - control->states[i].reference;
    for (uint8_t j = 0; j < control->limits->control_count; j++) {
        const bool has_equilibrium = law->term_count && control->output_states[j].integral_step;
        control->output_states[j].integral =
            has_equilibrium ? subtract_dot_product(0.0f, law->integral_equilibrium + j * n, negative_shift, n)
                            : 0.0f;
    }
}

HIL_OUT_OF_LINE void compute_errors(const hil_state_channel *x, float *error, uint8_t count) {
    for (; count; count--, x++) *error++ = x->value - x->reference;
}

HIL_OUT_OF_LINE void add_polynomial(const hil_control *control, const float *error, float *u) {
    const hil_law *law = control->law;
    const uint8_t n = control->limits->state_count, *factor = law->factors;
    const float *weight = law->weights;
    float v[2 * HIL_MAX_STATES + 1], *term = &v[2 * n];
    *term = 1.0f;
    for (uint8_t i = 0; i < n; i++) {
        v[i] = clip_value(error[i], law->error_low[i], law->error_high[i]);
        v[n + i] = clip_value(control->states[i].reference - law->setpoint[i], law->shift_low[i],
                              law->shift_high[i]);
    }
    for (uint16_t k = 0; k < law->term_count; k++, factor++) {
        float product = *factor == HIL_END_OF_TERM ? 1.0f : v[*factor++];
        while (*factor != HIL_END_OF_TERM) product *= v[*factor++];
        *term = product;
        for (uint8_t j = 0; j < control->limits->control_count; j++) u[j] += *weight++ * product;
    }
}

/* Absorb the output difference at a law change. Between learned laws the integrator absorbs it, so that a
 * constant load stays compensated. Otherwise it decays. */
HIL_OUT_OF_LINE void apply_bumpless_transfer(const hil_control *control, hil_output_state *u,
                                             float difference) {
    if (!u->integral_step)
        u->integral = 0.0f;
    else if (control->law->version != 0 && control->was_learned)
        u->integral = difference;
    u->bumpless_offset = difference - u->integral;
    u->bumpless_ticks_remaining = hil_is_zero(u->bumpless_offset) ? 0 : BUMPLESS_TICKS;
}

/* What the last output would have been without its excitation. */
HIL_OUT_OF_LINE const float *get_unexcited_output(const hil_output_state *u) {
    const int32_t ordered_value = hil_float_to_ordered_int(u->unexcited);
    return ordered_value < hil_float_to_ordered_int(u->low)    ? &u->low
           : ordered_value > hil_float_to_ordered_int(u->high) ? &u->high
                                                               : &u->unexcited;
}

HIL_OUT_OF_LINE void update_integrator(hil_output_state *u, const float *error, uint8_t state_count,
                                       int8_t saturation_sign) {
    const float integral = subtract_dot_product(u->integral, u->integral_step, error, state_count);
    if (!saturation_sign || (saturation_sign < 0) == (integral > u->integral))
        u->integral = integral; /* anti-windup */
}

/* `unsaturated` is the law's value. A transfer excludes the excitation, so that it ends at once when it is
 * muted. */
HIL_OUT_OF_LINE void update_output(hil_control *control, hil_output_state *u, float unsaturated,
                                   const float *excitation, const float *error) {
    if (control->is_new_law && control->has_output && hil_is_finite(unsaturated)) {
        const float *last = get_unexcited_output(u);
        apply_bumpless_transfer(control, u, *last - unsaturated);
        unsaturated = *last; /* exact, or rounding would decide whether it is saturated */
    } else {
        if (u->integral_step) unsaturated += u->integral;
        if (u->bumpless_ticks_remaining) unsaturated += u->bumpless_offset;
    }
    u->unexcited = unsaturated;
    if (control->mode == HIL_RUNNING && !hil_is_zero(*excitation)) unsaturated += *excitation;
    if (!hil_is_finite(unsaturated)) {
        hil_control_stop(control, HIL_CAUSE_OUTPUT, (uint8_t)(u->output - control->output));
        return;
    }
    const int32_t ordered_value = hil_float_to_ordered_int(unsaturated);
    const int8_t saturation_sign = ordered_value < hil_float_to_ordered_int(u->low)
                                       ? -1
                                       : ordered_value > hil_float_to_ordered_int(u->high);
    *u->output = !saturation_sign ? unsaturated : saturation_sign < 0 ? u->low : u->high;
    if (u->bumpless_ticks_remaining) {
        u->bumpless_offset *= BUMPLESS_DECAY;
        u->bumpless_ticks_remaining--;
    }
    if (u->integral_step) update_integrator(u, error, control->limits->state_count, saturation_sign);
}

HIL_INLINE void run_state_feedback(hil_control *control) {
    const uint8_t n = control->limits->state_count, m = control->limits->control_count;
    float error[HIL_MAX_STATES], u[HIL_MAX_CONTROLS];
    compute_errors(control->states, error, n);
    const float *gains = control->law->gain, *bias = control->law->bias, *excitation = control->excitation;
    for (float *value = u; value != u + m; gains += n)
        *value++ = subtract_dot_product(*bias++, gains, error, n);
    if (control->law->term_count) add_polynomial(control, error, u);
#if HIL_HAS_TRAJECTORY
    for (uint8_t j = 0; control->is_tracking && j < m; j++) {
        hil_output_state *output = &control->output_states[j];
        const float change = output->feedforward - control->law->bias[j];
        if (control->is_first_row && !control->is_new_law && output->integral_step)
            output->integral -= change;
        u[j] += change;
    }
#endif
    hil_output_state *output_state = control->output_states;
    for (float *value = u; value != u + m && control->mode != HIL_STOPPED; value++)
        update_output(control, output_state++, *value, excitation++, error);
}

/* ---- Safety monitor: fallback at a soft limit, and the latched stop. To save a pass over the channels, the
 * estimator detects stale measurements and the control law non-finite outputs; both call hil_control_stop.
 * The tests for sensor and actuator faults are in hil_faults.c. */

HIL_API void hil_control_set_soft_limits(hil_control *control, uint8_t state_index, const float *bounds) {
    hil_state_channel *x = &control->states[state_index];
    float low = control->limits->state_low[state_index], high = control->limits->state_high[state_index];
    if (bounds) {
        if (bounds[0] > low) low = bounds[0];
        if (bounds[1] < high) high = bounds[1];
    } else if (hil_is_finite(high - low)) {
        const float margin = SOFT_LIMIT_MARGIN * (high - low);
        low += margin;
        high -= margin;
    }
    x->soft_low = hil_float_to_ordered_int(low);
    x->soft_high = hil_float_to_ordered_int(high);
    x->is_limited = hil_is_finite(low) || hil_is_finite(high);
}

HIL_API void hil_control_enter_fallback(hil_control *control, uint8_t state_index) {
    control->mode = HIL_FALLBACK;
    control->cause = HIL_CAUSE_SOFT_LIMIT;
    control->channel = state_index;
    activate_law(control, control->fallback_law);
}

HIL_API void hil_control_stop(hil_control *control, uint8_t cause, uint8_t channel) {
    if (control->mode == HIL_STOPPED) return;
    control->mode = HIL_STOPPED;
    control->cause = cause;
    control->channel = channel;
    memcpy(control->output, control->limits->safe, sizeof control->output);
}

/* Fall back when a state crosses a soft limit; stop and return false when it exceeds its limit. The fallback
 * is edge-triggered, so that a law loaded beyond the soft limit can bring the state back. */
HIL_OUT_OF_LINE bool check_state_limits(hil_control *control) {
    hil_state_channel *x = control->states;
    for (uint8_t i = 0, n = control->limits->state_count; i < n; i++, x++) {
        const int32_t ordered_value = hil_float_to_ordered_int(x->value);
        if (!x->is_limited || (x->soft_low <= ordered_value && ordered_value <= x->soft_high)) {
            x->is_beyond_soft_limit = false;
            continue;
        }
        if (!x->is_beyond_soft_limit && control->mode == HIL_RUNNING && control->has_output) {
            if (hil_stop_if_moving_away(control, i)) return false;
            hil_control_enter_fallback(control, i);
        }
        x->is_beyond_soft_limit = true;
        if (!(control->limits->state_low[i] <= x->value && x->value <= control->limits->state_high[i])) {
            hil_control_stop(control, HIL_CAUSE_LIMIT, i);
            return false;
        }
    }
    return true;
}

/* ---- Output feedback: the reference model extends the reference generator, and the observer the estimator.
 * The equations are in hil_drivers/output_feedback.py. Each function reads its coefficients from `table` in
 * order, and returns the position after them. */

typedef struct {
    float *x, *s, *g, *e; /* in observer_memory: M, N, p and p values */
    uint8_t p;
    float feedforward[HIL_MAX_CONTROLS];
    float change[HIL_MAX_STATES + HIL_MAX_CONTROLS]; /* the input of the next subtract_columns */
    float clipped[HIL_MAX_CONTROLS];                 /* w - w0, and later v_previous */
} output_feedback_variables;

/* z -= scale * column */
HIL_OUT_OF_LINE void subtract_column(const float *column, float *z, uint8_t order, float scale) {
    for (; order; order--) *z++ -= *column++ * scale;
}

/* z -= matrix * scales, for a matrix in column-major order. */
HIL_OUT_OF_LINE const float *subtract_columns(const float *table, float *z, uint8_t order,
                                              const float *scales, uint8_t column_count) {
    for (; column_count; column_count--, scales++, table += order)
        if (!hil_is_zero(*scales)) subtract_column(table, z, order, *scales);
    return table;
}

HIL_INLINE bool is_negligible(float value) { return hil_get_exponent_bits(value) < NEGLIGIBLE_EXPONENT_BITS; }

/* z += [[0, 1], mode] z: the delta-operator companion form, with half the products of the modal form. */
HIL_OUT_OF_LINE void advance_pair(const float *mode, float *z) {
    if (is_negligible(z[0]) && is_negligible(z[1])) {
        z[0] = z[1] = 0.0f;
        return;
    }
    const float change = mode[0] * z[0] + mode[1] * z[1];
    z[0] += z[1];
    z[1] += change;
}

/* z += dynamics(z) */
HIL_OUT_OF_LINE const float *advance_modes(const float *table, float *z, uint8_t order, uint8_t pair_count) {
    for (; pair_count; pair_count--, order -= 2, z += 2, table += 2) advance_pair(table, z);
    for (; order; order--, z++, table++) *z = is_negligible(*z) ? 0.0f : *z + *table * *z;
    return table;
}

/* Set g, and move the model's state by its change. */
HIL_OUT_OF_LINE const float *apply_reference(const float *table, hil_control *control,
                                             output_feedback_variables *variables) {
    for (uint8_t i = 0, k = 0; k < variables->p; i++) {
        if (control->states[i].source >= 0) continue;
        const uint8_t index = hil_get_feedback_index(control, i);
        const hil_state_channel *state = &control->states[index];
        const float *setpoint = &control->law->setpoint[index];
        float g = state->target;
        if (!state->is_at_target) {
            const float distance = g - state->reference;
            if (hil_get_magnitude_bits(distance) > hil_get_magnitude_bits(*table))
                g = state->reference + (hil_float_to_ordered_int(distance) < 0 ? -*table : *table);
        }
        g -= *setpoint;
        if (control->is_new_law) {
            bool is_at_target = control->was_learned;
#if HIL_HAS_TRAJECTORY
            is_at_target &= !control->has_left_trajectory;
#endif
            variables->g[k] = is_at_target ? g : state->value - *setpoint;
            /* The move waits one tick, or the bumpless offset would hold the negative of its feedforward. */
            if (control->has_output) g = variables->g[k];
        }
        variables->change[k] = g - variables->g[k];
        variables->g[k++] = g;
        table++;
    }
    return subtract_columns(table, variables->x, control->law->model_order, variables->change, variables->p);
}

/* Compute e and its change, and the feedforward, and advance the reference model. */
HIL_OUT_OF_LINE const float *run_reference_model(const float *table, hil_control *control,
                                                 output_feedback_variables *variables) {
    const hil_law *law = control->law;
    const uint8_t p = variables->p, m = control->limits->control_count, order = law->model_order;
    const float *control_rows = table + p * (p + order);
    /* v_previous = last output - last excitation - bias - steady_control g_previous */
    for (uint8_t j = 0; control->is_new_law && j < m; j++) {
        hil_output_state *u = &control->output_states[j];
        const float *row = control_rows + j * (order + 2 + p) + order + 2;
        u->integral = control->has_output ? *get_unexcited_output(u) - law->bias[j] : 0.0f;
        for (uint8_t k = 0; control->has_output && k < p; k++)
            u->integral += row[k] * (variables->g[k] - variables->change[k]);
    }
    for (uint8_t i = 0, k = 0; k < p; i++) {
        if (control->states[i].source >= 0) continue;
        const uint8_t index = hil_get_feedback_index(control, i);
        float e =
            subtract_dot_product(control->states[index].value - law->setpoint[index], table, variables->g, p);
        e = subtract_dot_product(e, table + p, variables->x, order);
        table += p + order;
        variables->change[k] = control->is_new_law ? 0.0f : e - variables->e[k];
        variables->e[k++] = e;
    }
    for (uint8_t j = 0; j < m; j++, table += order + 2 + p) {
        const float unclipped = subtract_dot_product(0.0f, table, variables->x, order);
        const int32_t ordered_value = hil_float_to_ordered_int(unclipped);
        const float *low = table + order, *high = low + 1;
        const float w = ordered_value < hil_float_to_ordered_int(*low)    ? *low
                        : ordered_value > hil_float_to_ordered_int(*high) ? *high
                                                                          : unclipped;
        variables->clipped[j] = w - unclipped;
        variables->feedforward[j] =
            subtract_dot_product(law->bias[j] + w, table + order + 2, variables->g, p);
    }
    table = advance_modes(table, variables->x, order, law->model_pair_count);
    return subtract_columns(table, variables->x, order, variables->clipped, m);
}

#if HIL_HAS_TRAJECTORY
/* Take e and the feedforward from the trajectory. Returns the position after the reference model's
 * coefficients. */
static const float *apply_trajectory(hil_control *control, output_feedback_variables *variables) {
    const uint8_t p = variables->p, m = control->limits->control_count;
    for (uint8_t i = 0, k = 0; k < p; i++) {
        if (control->states[i].source >= 0) continue;
        const hil_state_channel *state = &control->states[hil_get_feedback_index(control, i)];
        const float e = state->value - state->reference;
        variables->change[k] = control->is_new_law ? 0.0f : e - variables->e[k];
        variables->e[k++] = e;
    }
    for (uint8_t j = 0; j < m; j++) {
        hil_output_state *u = &control->output_states[j];
        variables->feedforward[j] = u->feedforward;
        if (control->is_new_law)
            u->integral = control->has_output ? *get_unexcited_output(u) - u->feedforward : 0.0f;
        else if (control->is_first_row)
            u->integral = control->output[j] - u->feedforward;
    }
    return control->law->output_feedback + control->law->model_order * (2 * p + 2 * m + 1) + p * (p + 1) +
           m * (p + 2);
}
#endif

/* Correct the observer, set the outputs, and predict the observer's next state from them. */
HIL_OUT_OF_LINE void run_observer(const float *table, hil_control *control,
                                  output_feedback_variables *variables) {
    const hil_law *law = control->law;
    const uint8_t p = variables->p, m = control->limits->control_count, order = law->observer_order;
    float *s = variables->s, *previous_v = variables->clipped;
    table = subtract_columns(table, s, order, variables->change, p);
    for (uint8_t j = 0; j < m; j++) previous_v[j] = control->output_states[j].integral;
    for (uint8_t j = 0; j < m && control->mode != HIL_STOPPED; j++, table += p + m) {
        hil_output_state *u = &control->output_states[j];
        float sum = 0.0f;
        if (m == 1) { /* the gain is 1 for a real mode and (1, 0) for a pair */
            for (uint8_t i = 0; i < order; i += i < 2 * law->observer_pair_count ? 2 : 1) sum += s[i];
        } else {
            sum = subtract_dot_product(sum, table, s, order);
            table += order;
        }
        sum =
            subtract_dot_product(subtract_dot_product(sum, table, variables->e, p), table + p, previous_v, m);
        update_output(control, u, variables->feedforward[j] + sum, &control->excitation[j], NULL);
        u->integral = control->output[j] - variables->feedforward[j];
        variables->change[j] = u->integral - previous_v[j];
    }
    if (control->mode == HIL_STOPPED) return;
    advance_modes(subtract_columns(table, s, order, variables->change, m), s, order,
                  law->observer_pair_count);
}

HIL_OUT_OF_LINE void run_output_feedback(hil_control *control) {
    const hil_law *law = control->law;
    output_feedback_variables variables;
    variables.p = 0;
    for (uint8_t i = 0; i < control->limits->state_count; i++) variables.p += control->states[i].source < 0;
    variables.change[0] = 0.0f; /* never read if p is 0, which the compiler cannot see */
    variables.x = control->observer_memory;
    variables.s = variables.x + law->model_order;
    variables.g = variables.s + law->observer_order;
    variables.e = variables.g + variables.p;
    if (control->is_new_law) memset(variables.x, 0, sizeof(float) * (law->model_order + law->observer_order));
#if HIL_HAS_TRAJECTORY
    if (control->is_tracking) {
        run_observer(apply_trajectory(control, &variables), control, &variables);
        return;
    }
#endif
    const float *table = apply_reference(law->output_feedback, control, &variables);
    run_observer(run_reference_model(table, control, &variables), control, &variables);
}

/* ---- The control step: the stages in sequence. */

HIL_API void hil_control_init(hil_control *control, const hil_limits *limits, const hil_law *fallback_law,
                              float *observer_memory) {
    memset(control, 0, sizeof *control);
    control->limits = limits;
    control->observer_memory = observer_memory;
    for (uint8_t i = 0; i < limits->state_count; i++) {
        hil_state_channel *x = &control->states[i];
        hil_control_set_soft_limits(control, i, NULL);
        x->source = limits->derived_from[i];
        const bool is_speed =
            HIL_HAS_WRAP && x->source >= 0 && limits->derived_from[x->source] == HIL_CONTINUOUS(i);
        x->value = x->source < 0 || is_speed ? NAN : 0.0f;
        x->reference = x->target = fallback_law->setpoint[i];
        if (x->source >= 0 || limits->wrap) control->has_rates_or_wraps = true;
    }
    for (uint8_t j = 0; j < limits->control_count; j++) {
        control->output_states[j].low = limits->control_low[j];
        control->output_states[j].high = limits->control_high[j];
        control->output_states[j].output = &control->output[j];
        control->output[j] = limits->safe[j];
    }
    control->fallback_law = fallback_law;
    hil_control_load_law(control, fallback_law);
}

/* Runs in the first step after a law change. */
HIL_OUT_OF_LINE void initialize_stages(hil_control *control) {
    const hil_law *law = control->law;
    const uint8_t n = control->limits->state_count;
    if (!control->was_learned) {
        for (uint8_t i = 0; i < n; i++)
            initialize_reference(&control->states[i], law->setpoint[i], law->shift_low + i,
                                 law->shift_high + i);
        control->is_ramping = true;
    }
    if ((law->version != 0) != control->was_learned) initialize_integrators(control);
}

HIL_API void hil_control_step(hil_control *control, const float *measurements, uint16_t elapsed_ticks) {
    if (control->mode == HIL_STOPPED) return;
    if (control->detector.stop_ramp_ticks) {
        hil_advance_stop_ramp(control);
        return;
    }
    const bool is_valid = control->has_rates_or_wraps
                              ? update_measurements_and_rates(control, measurements, elapsed_ticks)
                              : update_measurements(control, measurements);
    if (control->detector.has_gap || elapsed_ticks != 1)
        hil_handle_sample_gap(control);
    else if (control->detector.sensor_count && !control->is_new_law) /* that tick is the longest */
        hil_detect_faults(control);
    if (!is_valid || control->mode == HIL_STOPPED || control->detector.stop_ramp_ticks) return;
    if (!check_state_limits(control)) return;
    if (control->is_new_law) initialize_stages(control);
#if HIL_HAS_TRAJECTORY
    if (control->is_tracking || (control->trajectory_row && control->law->version))
        follow_trajectory(control, elapsed_ticks);
    else
#endif
        if (control->is_ramping)
        advance_reference(control);
    if (HIL_HAS_OBSERVER && control->law->output_feedback)
        run_output_feedback(control);
    else
        run_state_feedback(control);
    if (control->detector.pulse_count && control->mode != HIL_STOPPED) hil_apply_test_pulses(control);
    if (control->is_new_law) control->was_learned = control->law->version != 0;
    control->is_new_law = false;
#if HIL_HAS_TRAJECTORY
    control->has_left_trajectory = false;
#endif
    control->has_output = true;
}

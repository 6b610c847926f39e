/* The control step in float32. Its four stages are those of hil_controller.control: estimator, reference
 * generator, control law and safety monitor. */
#ifndef HIL_CONTROL_H
#define HIL_CONTROL_H

#include <stdbool.h>
#include <stdint.h>

#include "hil_faults.h"
#include "hil_sizes.h"

#ifndef HIL_API
#define HIL_API
#endif

/* An exported policy does not define HIL_OBSERVER_VALUES, and keeps the output feedback code. */
#if defined(HIL_OBSERVER_VALUES) && HIL_OBSERVER_VALUES == 0
#define HIL_HAS_OBSERVER 0
#else
#define HIL_HAS_OBSERVER 1
#endif

#if defined(HIL_TRAJECTORY_VALUES) && HIL_TRAJECTORY_VALUES == 0
#define HIL_HAS_TRAJECTORY 0
#else
#define HIL_HAS_TRAJECTORY 1
#endif

#ifndef HIL_HAS_WRAP /* 0 omits hil_limits.wrap and continuous positions; hil_sensor.wrap still applies */
#define HIL_HAS_WRAP 1
#endif

#define HIL_END_OF_TERM 255
#define HIL_MEASURED (-1)
#define HIL_CONTINUOUS(index) (-2 - (index)) /* its own inverse */

enum { HIL_IDLE, HIL_RUNNING, HIL_FALLBACK, HIL_STOPPED };
enum {
    HIL_CAUSE_NONE,
    HIL_CAUSE_SOFT_LIMIT,
    HIL_CAUSE_LIMIT,
    HIL_CAUSE_STALE,
    HIL_CAUSE_OUTPUT,
    HIL_CAUSE_WATCHDOG,
    HIL_CAUSE_SENSOR_LIMIT,
    HIL_CAUSE_JUMP,
    HIL_CAUSE_FROZEN,
    HIL_CAUSE_NO_RESPONSE,
    HIL_CAUSE_WRONG_WAY,
    HIL_CAUSE_OSCILLATION
};

/* With n states, m controls, the reference r and e = x - r:
 *
 *     u = bias - gain e + the sum over the terms of weights * product of v[factor]
 *
 * where v is (e, r - setpoint), clipped to its bounds, followed by the product of the previous term.
 * Matrices are stored in row-major order. */
typedef struct {
    uint32_t version; /* 0 is the fallback law */
    uint16_t term_count;
    uint8_t observer_pair_count, model_pair_count, observer_order, model_order; /* with output_feedback */
    const float *output_feedback; /* NULL, or coefficients that replace gain, integral_step and the terms */
    const float *setpoint;        /* n */
    const float *max_reference_step;     /* n: slew limit times the period */
    const float *filter_coefficient;     /* n: low-pass coefficient of a derived rate */
    const float *bias;                   /* m */
    const float *gain;                   /* m x n */
    const float *integral_step;          /* m x n: the integral gain times the period */
    const float *shift_low, *shift_high; /* n each: the bounds on r - setpoint */
    const float *error_low, *error_high; /* n each: the bounds on e; unused if there are no terms */
    const float *integral_equilibrium; /* m x n: steady-state integrals per unit r - setpoint; unused if there
                                          are no terms */
    const float *weights;              /* terms x m */
    const uint8_t *factors;            /* for each term, indices into v and then HIL_END_OF_TERM */
} hil_law;

typedef struct {
    uint8_t state_count, control_count;
    float rate_hz;
    const float *wrap; /* NULL, or for each state the period of its reading; 0 if it does not wrap */
    /* The index of the differentiated state, or HIL_MEASURED, or for a measured position that turns without
     * end HIL_CONTINUOUS(the index of its rate). */
    int8_t derived_from[HIL_MAX_STATES];
    float state_low[HIL_MAX_STATES], state_high[HIL_MAX_STATES];
    float control_low[HIL_MAX_CONTROLS], control_high[HIL_MAX_CONTROLS], safe[HIL_MAX_CONTROLS];
} hil_limits;

/* The variables of one state. The stages share one struct so that an AVR addresses them from one pointer. */
typedef struct {
    float value;                 /* estimator */
    float reference, target;     /* reference generator */
    int32_t soft_low, soft_high; /* safety monitor: soft limits, as ordered integers */
    int8_t source;               /* as hil_limits.derived_from */
    uint8_t stale_ticks;         /* consecutive non-finite measurements */
    bool is_beyond_soft_limit, is_limited, is_at_target;
#if HIL_HAS_TRAJECTORY
    float reference_change; /* between the last two rows of a trajectory */
#endif
} hil_state_channel;

/* The variables of the control law for one control. */
typedef struct {
    float integral; /* with output feedback: v, the last output minus its feedforward */
    float bumpless_offset, low, high;
    float unexcited;                   /* the last output before its excitation and saturation */
    float *output;                     /* its element of hil_control.output */
    const float *integral_step;        /* its row of the law's matrix; NULL if it has no integrator */
    uint16_t bumpless_ticks_remaining; /* until bumpless_offset is dropped */
#if HIL_HAS_TRAJECTORY
    float feedforward; /* of the last row of a trajectory */
#endif
} hil_output_state;

typedef struct {
    const hil_limits *limits;
    const hil_law *law, *fallback_law;
    uint8_t mode, cause, channel; /* channel: index of the state or control that `cause` refers to */
    bool has_output, is_new_law, is_ramping, has_rates_or_wraps, was_learned;
    hil_fault_detector detector;
    float output[HIL_MAX_CONTROLS];
    float excitation[HIL_MAX_CONTROLS]; /* the caller sets it immediately before a step; initially zero */
    hil_output_state output_states[HIL_MAX_CONTROLS];
    hil_state_channel states[HIL_MAX_STATES];
    float *observer_memory;
#if HIL_HAS_TRAJECTORY
    /* The caller sets it before a step: NULL, or n references and m feedforward controls. */
    const float *trajectory_row;
    bool is_tracking, had_row, is_first_row, has_left_trajectory;
#endif
} hil_control;

/* The state that an observer and the fault detector read in place of the measured state `index`. */
static inline uint8_t hil_get_feedback_index(const hil_control *control, uint8_t index) {
    const int8_t source = control->states[index].source;
    return HIL_HAS_WRAP && source < HIL_MEASURED ? (uint8_t)HIL_CONTINUOUS(source) : index;
}

/* Initialize with the fallback law running. The limits and laws are referenced, not copied. For a law with
 * output feedback and p measurements, `observer_memory` must hold observer_order + model_order + 2p values.
 */
HIL_API void hil_control_init(hil_control *control, const hil_limits *limits, const hil_law *fallback_law,
                              float *observer_memory);

/* Run `law` from the next step on. This ends a fallback, but never a stop. */
HIL_API void hil_control_load_law(hil_control *control, const hil_law *law);

/* Set the soft limits of one state to bounds[0] and bounds[1], or to their defaults if `bounds` is NULL. */
HIL_API void hil_control_set_soft_limits(hil_control *control, uint8_t state_index, const float *bounds);

/* Ramp the reference to `target` at the slew limit of the law. This ends a trajectory. */
HIL_API void hil_control_set_reference(hil_control *control, const float *target);

/* Run the fallback law without excitation, because state `state_index` crossed its soft limit. */
HIL_API void hil_control_enter_fallback(hil_control *control, uint8_t state_index);

/* Latch the safe outputs. The first cause is kept. */
HIL_API void hil_control_stop(hil_control *control, uint8_t cause, uint8_t channel);

/* Set control->output from the measured states, `elapsed_ticks` periods after the previous step. */
HIL_API void hil_control_step(hil_control *control, const float *measurements, uint16_t elapsed_ticks);

/* Restart the fault detector with the thresholds in `table`, whose format is in the serial protocol's
 * reference. `sensors` must hold one test for each measured state, and `loops` one for each control. Returns
 * false, and changes nothing, if the table is malformed. */
HIL_API bool hil_load_fault_thresholds(hil_control *control, hil_sensor_test *sensors, hil_loop_test *loops,
                                       const uint8_t *table, uint16_t length);

/* The control step calls these. They are defined in hil_faults.c. */
HIL_API void hil_detect_faults(hil_control *control);
HIL_API void hil_advance_stop_ramp(hil_control *control);
HIL_API bool hil_stop_if_moving_away(hil_control *control, uint8_t state_index);
HIL_API void hil_apply_test_pulses(hil_control *control);
HIL_API void hil_handle_sample_gap(hil_control *control);
HIL_API void hil_handle_target_change(hil_control *control);

#endif

/* The safety monitor's tests for sensor and actuator faults: the twin of
 * hil_controller.control.fault_detector. Durations are in checks, one for each sensor in turn. A
 * hil_magnitude is the upper half of a float. */
#ifndef HIL_FAULTS_H
#define HIL_FAULTS_H

#include <stdbool.h>
#include <stdint.h>

typedef uint16_t hil_magnitude;

/* The flags of a sensor. Their upper 4 bits are the exponent of its stop ramp. */
enum { HIL_CAN_PULSE = 1, HIL_HAS_LOOP = 2, HIL_IS_NOISY = 4, HIL_CAN_DRIFT = 8 };
enum { HIL_IS_REVERSE_ACTING = 1 };

/* The two threshold structs have no padding, and are also the wire format, which is little-endian. */
typedef struct {
    hil_magnitude max_jump, dead_band, max_effort;
    uint16_t timeout;
    uint8_t control, flags;
} hil_sensor_thresholds;

typedef struct {
    float reachable_low, reachable_high;
    hil_magnitude resolution;
    uint16_t window, max_period;
    uint8_t braking_windows;
    uint8_t flags; /* HIL_IS_REVERSE_ACTING; the upper 4 bits are the coupling exponent */
} hil_loop_thresholds;

/* All variables start at zero. */
typedef struct {
    hil_sensor_thresholds thresholds;
    hil_magnitude last_change;
    float reading, baseline;
    float effort; /* during a test pulse: its offset from `baseline` */
    uint16_t check_count;
    uint8_t state_index;
    uint8_t phase : 2, has_constant_reading : 1;
} hil_sensor_test;

typedef struct {
    hil_loop_thresholds thresholds;
    float window_start, previous_progress;
    float anchor;            /* a noisy reading counts as constant within `resolution` of it */
    hil_magnitude min_swing; /* of the control, in an oscillation */
    uint16_t period_count, window_count, demand_count;
    int8_t side; /* of the last saturation */
    uint8_t score, saturation_count;
    uint8_t is_saturated : 1, is_demanding : 1, has_swung : 1, has_touched_limit : 1;
    uint8_t has_error : 1, was_pulsed : 1, is_quiet : 1, was_swing_fast : 1;
} hil_loop_test;

typedef struct {
    hil_sensor_test *sensors; /* one for each measured state */
    hil_loop_test *loops;     /* one for each control */
    uint8_t sensor_count;     /* 0 disables the detector */
    uint8_t next_index, pulse_count;
    uint16_t stop_ramp_ticks;         /* remaining; while nonzero, hil_advance_stop_ramp sets the outputs */
    uint8_t ramp_cause, ramp_channel; /* of the stop at the end of that ramp */
    bool has_gap; /* a measurement of this tick is not finite */
} hil_fault_detector;

#endif

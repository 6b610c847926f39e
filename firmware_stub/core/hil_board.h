/* The firmware core. Fill in a hil_rig and a hil_port, call hil_start, and call hil_poll as often as
 * possible. The core uses no heap, never blocks and needs no interrupt. */
#ifndef HIL_BOARD_H
#define HIL_BOARD_H

#ifdef __cplusplus
extern "C" {
#endif

#include "hil_control.h"
#include "hil_frame.h"

#define HIL_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* A field that an initializer omits is zero, which disables it. */
typedef struct {
    const char *name, *unit;
    float low, high;         /* stop limits, in units; INFINITY defers to the bench file */
    float step;              /* units per count; 0 if the reading is already in units */
    bool relative;           /* incremental sensor: it must be zeroed before arming */
    float wrap;              /* the reading wraps after this many counts: 65536 for a 16-bit counter */
    float raw_low, raw_high; /* full scale: a reading that reaches it is clipped and flagged */
    bool disturbance;        /* measures a disturbance, not a state; read only by `hil init` */
} hil_sensor;

typedef struct {
    const char *name, *unit;
    float low, high; /* saturation limits, which the host cannot widen */
    float safe;      /* applied whenever the board is not armed */
} hil_output;

typedef struct {
    const char *name;
    float rate_hz; /* maximum rate that the host may request */
    const hil_sensor *sensors;
    uint8_t sensor_count;
    const hil_output *outputs;
    uint8_t output_count;
    void (*sense)(float *readings);     /* one for each sensor; NAN for one that failed */
    void (*drive)(const float *values); /* one for each output, in its units */
    uint16_t watchdog_ms;               /* 0 means 100 */
} hil_rig;

/* `write` is called with the same bytes at the same address until it reports them as written. It may
 * therefore start an interrupt-driven or DMA transfer, and return 0 until that completes. */
typedef struct {
    uint32_t (*micros)(void);                                    /* may wrap at 2^32 */
    int (*read)(void);                                           /* the next byte, or -1 if there is none */
    uint16_t (*write)(const uint8_t *bytes, uint16_t max_bytes); /* returns the count written; never blocks */
    uint32_t baud;                                               /* 0 if unlimited, as on native USB */
    uint16_t receive_bytes;                                      /* size of the receive buffer */
} hil_port;

/* The run-time state of a sensor. The flags cache comparisons, which are slow without an FPU. */
typedef struct {
    float raw, origin;
    uint8_t has_full_scale : 1, has_wrap : 1, has_scale : 1;
    uint8_t needs_limit_check : 1; /* no state limit covers the sensor's limits */
} hil_sensor_state;

/* All fields are private. Small fields come first, where an AVR addresses them fastest. */
typedef struct {
    const hil_rig *rig;
    const hil_port *port;
    uint32_t session, boot_id;
    uint32_t now_us, due_us, period_us, last_heartbeat_us, watchdog_us;
    uint32_t missed_ticks;
    uint16_t clock_wrap_count, tick, heartbeat_sequence, max_tick_us, staged_bytes;
    uint16_t queue_rows, queue_head;
    uint8_t mode, sequence, request, result, free_slot, measurement_count;
    bool is_configured : 1, is_lockstep : 1, is_zeroed : 1, is_sampling : 1, has_external_command : 1;
    bool is_status_pending : 1, has_law_soft_limits : 1;
    uint8_t sensor_indices[HIL_MAX_STATES]; /* of each measured state */
    float values[HIL_MAX_SENSORS];
    hil_sensor_state sensor_states[HIL_MAX_SENSORS];
    float excitation_scale[HIL_MAX_CONTROLS], external_command[HIL_MAX_CONTROLS];
    hil_control control;
    hil_limits limits;
    hil_rx_buffer rx;
    hil_tx_buffer tx;
    hil_law fallback_law, law;
    union { /* the excitation queue, then the observer's state, then the tables; see hil_private.h */
        int16_t queue[HIL_QUEUE_VALUES];
        float words[(HIL_QUEUE_VALUES + 1) / 2 + (HIL_SHARED_QUEUE_VALUES ? 0 : HIL_OBSERVER_VALUES) +
                    HIL_TABLE_BYTES / 4];
    } memory;
#if HIL_HAS_TRAJECTORY
    uint16_t trajectory_rows, trajectory_head;
    float trajectory[HIL_TRAJECTORY_VALUES]; /* a ring of rows; an absent one starts with NaN */
#endif
} hil_board;

/* Apply the safe outputs and wait for a host. Returns false if the rig has more channels than hil_sizes.h
 * allows; the host then gets an error and cannot arm. `rig` and `port` must outlive `board`. */
bool hil_start(hil_board *board, const hil_rig *rig, const hil_port *port);

/* Check the watchdog, run a tick if one is due, and transfer bytes. Returns true if work is pending. */
bool hil_poll(hil_board *board);

/* Microseconds from the last poll to the next tick, for a port that sleeps. */
uint32_t hil_idle_us(const hil_board *board);

#ifdef __cplusplus
}
#endif

#endif

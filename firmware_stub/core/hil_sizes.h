/* Capacities of a board. Edit them here, or define all of them on the compiler's command line. */
#ifndef HIL_SIZES_H
#define HIL_SIZES_H

#if defined(HIL_MAX_STATES)
/* Defined by the build. */
#elif defined(__AVR__) /* fits the 2 KiB of an Uno */
#define HIL_MAX_STATES 4
#define HIL_MAX_CONTROLS 2
#define HIL_MAX_SENSORS 4
#define HIL_TABLE_BYTES                                                                                      \
    732                     /* the fallback law, the fault detector, and two slots: running law and upload   \
                             */
#define HIL_QUEUE_VALUES 48 /* buffered excitation values of all controls */
#define HIL_FRAME_BYTES 48  /* maximum encoded length of a received frame; at most 254 */
#define HIL_SEND_BYTES 108  /* transmit buffer */
#ifdef __AVR_ATmega32U4__ /* its USB stack and bootloader leave too little flash for these */
#define HIL_OBSERVER_VALUES 0
#define HIL_HAS_WRAP 0
#else
#define HIL_OBSERVER_VALUES 15
#define HIL_SHARED_QUEUE_VALUES 16
#endif
#if !defined(HIL_TRAJECTORY_VALUES) && (defined(__AVR_ATmega1280__) || defined(__AVR_ATmega2560__))
#define HIL_TRAJECTORY_VALUES 384
#endif
#else
#define HIL_MAX_STATES 12
#define HIL_MAX_CONTROLS 6
#define HIL_MAX_SENSORS 16
#define HIL_TABLE_BYTES 8192
#define HIL_QUEUE_VALUES 768
#define HIL_FRAME_BYTES 128
#define HIL_SEND_BYTES 512
#endif

/* The state of a law with an observer: both model orders, plus two values per measurement. 0 omits the
 * output feedback code from the build. */
#ifndef HIL_OBSERVER_VALUES
#define HIL_OBSERVER_VALUES 96
#endif

/* The queue of a trajectory: one float for each state and control, for each buffered tick. 0 omits the
 * trajectory code from the build. */
#ifndef HIL_TRAJECTORY_VALUES
#ifdef __AVR__
#define HIL_TRAJECTORY_VALUES 0
#else
#define HIL_TRAJECTORY_VALUES 1024
#endif
#endif

/* If nonzero, no RAM is reserved for that state. Instead, a rig with one output has this many fewer queue
 * values, and the state takes their memory and part of the tables. A rig with more outputs then cannot run an
 * observer. */
#ifndef HIL_SHARED_QUEUE_VALUES
#define HIL_SHARED_QUEUE_VALUES 0
#endif

#endif

/* The rig: a 16-bit encoder counter on GPIO 0 and a 16-bit DAC on GPIO 1. Replace it with yours. */
#include "rig.h"

#define GPIO0_DATA (*(volatile uint32_t *)0x40010000)
#define GPIO1_DATA_OUT (*(volatile uint32_t *)0x40011004)
#define GPIO1_ENABLE_OUT (*(volatile uint32_t *)0x40011010)

#define RADIANS_PER_COUNT (6.2831853f / 4096)
#define SUPPLY_VOLTS 12.0f
#ifndef WATCHDOG_MS
#define WATCHDOG_MS 100
#endif

static const hil_sensor sensors[] = {
    {.name = "angle",
     .unit = "rad",
     .low = -3,
     .high = 3,
     .step = RADIANS_PER_COUNT,
     .relative = true,
     .wrap = 65536},
};
static const hil_output outputs[] = {
    {.name = "volts", .unit = "V", .low = -SUPPLY_VOLTS, .high = SUPPLY_VOLTS, .safe = 0},
};

static void read_sensors(float *readings) { readings[0] = (uint16_t)GPIO0_DATA; }

static void write_outputs(const float *values) {
    GPIO1_DATA_OUT = (uint32_t)(32768.0f + values[0] * (32767.0f / SUPPLY_VOLTS));
    GPIO1_ENABLE_OUT = 0xFFFF;
}

const hil_rig rig = {
    .name = "mps2",
    .rate_hz = 2000,
    .sensors = sensors,
    .sensor_count = HIL_COUNT(sensors),
    .outputs = outputs,
    .output_count = HIL_COUNT(outputs),
    .sense = read_sensors,
    .drive = write_outputs,
    .watchdog_ms = WATCHDOG_MS,
};

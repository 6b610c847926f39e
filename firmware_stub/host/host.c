/* The host port: a shared library whose caller supplies the time, the readings and the received bytes. */
#include <stddef.h>
#include <string.h>

#include "hil_board.h"

#define RECEIVE_BYTES 1024

/* The inputs and outputs of one hil_host_run call. */
typedef struct {
    uint32_t now_us, idle_us, period_us, version, mode;
    uint32_t incoming_count, outgoing_count, outgoing_capacity;
    const uint8_t *incoming;
    uint8_t *outgoing;
    float *readings, *outputs;
} hil_host_io;

typedef struct {
    hil_host_io *io;
    hil_rig rig;
    hil_port port;
    hil_board board;
} hil_host;

static hil_host *host; /* the current instance: calls must not overlap */

static uint32_t read_clock_us(void) { return host->io->now_us; }

static int read_byte(void) {
    hil_host_io *io = host->io;
    if (!io->incoming_count) return -1;
    io->incoming_count--;
    return *io->incoming++;
}

static uint16_t write_bytes(const uint8_t *bytes, uint16_t max_bytes) {
    hil_host_io *io = host->io;
    uint32_t free_bytes = io->outgoing_capacity - io->outgoing_count;
    uint16_t count = max_bytes < free_bytes ? max_bytes : (uint16_t)free_bytes;
    memcpy(io->outgoing + io->outgoing_count, bytes, count);
    io->outgoing_count += count;
    return count;
}

static void read_sensors(float *readings) {
    memcpy(readings, host->io->readings, host->rig.sensor_count * sizeof *readings);
}

static void write_outputs(const float *values) {
    memcpy(host->io->outputs, values, host->rig.output_count * sizeof *values);
}

size_t hil_host_size(void) { return sizeof(hil_host); }

void hil_host_boot(hil_host *memory, hil_host_io *io, const hil_rig *rig, uint32_t baud) {
    host = memory;
    host->io = io;
    host->rig = *rig;
    host->rig.sense = read_sensors;
    host->rig.drive = write_outputs;
    host->port = (hil_port){read_clock_us, read_byte, write_bytes, baud, RECEIVE_BYTES};
    hil_start(&host->board, &host->rig, &host->port);
    io->period_us = host->board.period_us;
}

void hil_host_run(hil_host *memory) {
    host = memory;
    hil_host_io *io = host->io;
    hil_board *board = &host->board;
    io->outgoing_count = 0;
    while (hil_poll(board) && (io->incoming_count || io->outgoing_count < io->outgoing_capacity)) continue;
    io->idle_us = hil_idle_us(board);
    io->period_us = board->period_us;
    io->version = board->control.law ? board->control.law->version : 0;
    io->mode = board->is_lockstep ? HIL_IDLE : board->mode;
}

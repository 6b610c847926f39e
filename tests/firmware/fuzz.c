/* Feeds the core records from standard input: microseconds to wait and a count, 16 bits each, then the bytes.
 * It aborts at an unsafe output, and ends by printing the armed ticks and a hash of all the outputs. */
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hil_board.h"

static const hil_sensor sensors[] = {{"a", "rad", -9, 9, 0.001f, false, 65536, 0, 0, false},
                                     {"b", "V", -9, 9, 0, true, 0, -0.9f, 0.9f, false}};
static const hil_output outputs[] = {{"u", "V", -3, 4, 0.25f}, {"v", "V", -3, 4, 0.25f}};

static hil_board *board;
static uint32_t now_us = 0xFFF00000, hash, armed_ticks;
static uint8_t bytes[UINT16_MAX];
static uint16_t read_index, byte_count;
static float applied[2];

static uint32_t read_clock_us(void) { return now_us; }

static int read_byte(void) { return read_index < byte_count ? bytes[read_index++] : -1; }

static uint16_t write_bytes(const uint8_t *sent, uint16_t max_bytes) {
    return sent[max_bytes - 1] ? 0 : max_bytes;
}

static void read_sensors(float *readings) {
    readings[0] = (float)(now_us / 1000 % 500);
    readings[1] = sinf((float)(now_us / 1000 % 6283));
}

static void write_outputs(const float *values) {
    for (int j = 0; j < 2; j++) {
        uint32_t bits;
        assert(outputs[j].low <= values[j] && values[j] <= outputs[j].high);
        memcpy(&bits, &values[j], sizeof bits);
        hash = hash * 31 + bits;
        applied[j] = values[j];
    }
    armed_ticks += board->mode == HIL_RUNNING;
}

int main(void) {
    static const hil_rig rig = {"fuzz", 1000, sensors, 2, outputs, 2, read_sensors, write_outputs, 0};
    static const hil_port port = {read_clock_us, read_byte, write_bytes, 0, 63};
    uint16_t header[2];
    board = malloc(sizeof *board);
    hil_start(board, &rig, &port);
    while (fread(header, sizeof header, 1, stdin) == 1) {
        now_us += header[0];
        read_index = 0;
        byte_count = (uint16_t)fread(bytes, 1, header[1], stdin);
        while (hil_poll(board)) continue;
        bool is_armed = (board->mode == HIL_RUNNING || board->mode == HIL_FALLBACK) && !board->is_lockstep;
        assert(is_armed || (applied[0] == outputs[0].safe && applied[1] == outputs[1].safe));
    }
    printf("%u %u\n", armed_ticks, hash);
    free(board);
    return 0;
}

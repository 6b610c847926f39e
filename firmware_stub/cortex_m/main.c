/* The bare-metal port, for Arm's MPS2 with a Cortex-M4 (AN386). For another chip, change the UART, the
 * timer and the memory map in link.ld. */
#include <string.h>

#include "rig.h"

#define CLOCK_HZ 25000000u
#define CLOCKS_PER_US (CLOCK_HZ / 1000000u)
#define BAUD 1000000u
#define MAX_SLEEP_US 1000u

typedef volatile struct {
    uint32_t data, state, control, interrupts, divider;
} uart_registers;
typedef volatile struct {
    uint32_t control, value, reload;
} timer_registers;
typedef volatile struct {
    uint32_t control, reload, value;
} systick_registers;

#define UART ((uart_registers *)0x40004000)
#define TIMER ((timer_registers *)0x40000000)
#define SYSTICK ((systick_registers *)0xE000E010)
#define NVIC_ENABLE (*(volatile uint32_t *)0xE000E100)
#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xE000ED88)

enum { UART_TX_FULL = 1, UART_RX_FULL = 2, UART_RX_INTERRUPT = 2, UART_ENABLE_ALL = 1 | 2 | 8 };
enum { TIMER_ENABLE = 1, SYSTICK_ENABLE_ALL = 7, UART_RX_IRQ = 0, FPU_FULL_ACCESS = 0xF << 20 };

static volatile uint8_t received[256], received_head, received_tail; /* the 8-bit indices wrap around */
static hil_board board;

static void on_receive(void) {
    UART->interrupts = UART_RX_INTERRUPT;
    while (UART->state & UART_RX_FULL) {
        uint8_t byte = (uint8_t)UART->data;
        if ((uint8_t)(received_head + 1) != received_tail) received[received_head++] = byte;
    }
}

static int read_byte(void) { return received_tail == received_head ? -1 : received[received_tail++]; }

static uint16_t write_bytes(const uint8_t *bytes, uint16_t max_bytes) {
    uint16_t count = 0;
    while (count < max_bytes && !(UART->state & UART_TX_FULL)) UART->data = bytes[count++];
    return count;
}

/* The timer counts down, and wraps every 171 s: far longer than any sleep. */
static uint32_t read_clock_us(void) {
    static uint32_t last_timer_value = UINT32_MAX, now_us;
    uint32_t elapsed_us = (last_timer_value - TIMER->value) / CLOCKS_PER_US;
    last_timer_value -= elapsed_us * CLOCKS_PER_US;
    return now_us += elapsed_us;
}

static void on_systick(void) { SYSTICK->control = 0; }

/* Sleep until a byte is received or the next tick is due. */
static void sleep_until(uint32_t due_us) {
    __asm volatile("cpsid i" ::: "memory");
    int32_t remaining_us = (int32_t)(due_us - read_clock_us());
    if (remaining_us > 0 && received_tail == received_head) {
        SYSTICK->reload =
            ((uint32_t)remaining_us < MAX_SLEEP_US ? (uint32_t)remaining_us : MAX_SLEEP_US) * CLOCKS_PER_US;
        SYSTICK->value = 0;
        SYSTICK->control = SYSTICK_ENABLE_ALL;
        __asm volatile("wfi");
    }
    __asm volatile("cpsie i" ::: "memory");
}

static void __attribute__((noinline)) run_main_loop(void) {
    static const hil_port port = {read_clock_us, read_byte, write_bytes, BAUD, sizeof received - 1};
    TIMER->reload = TIMER->value = UINT32_MAX;
    TIMER->control = TIMER_ENABLE;
    UART->divider = CLOCK_HZ / BAUD;
    UART->control = UART_ENABLE_ALL;
    NVIC_ENABLE = 1u << UART_RX_IRQ;
    hil_start(&board, &rig, &port);
    for (;;) {
        uint32_t polled_us = read_clock_us();
        if (!hil_poll(&board)) sleep_until(polled_us + hil_idle_us(&board));
    }
}

/* A crash must not leave a motor running. */
static void on_fault(void) {
    float safe[HIL_COUNT(board.limits.safe)];
    for (uint8_t j = 0; j < rig.output_count && j < HIL_COUNT(safe); j++) safe[j] = rig.outputs[j].safe;
    rig.drive(safe);
    for (;;) __asm volatile("wfi");
}

extern char data_image[], data_start[], data_end[], bss_start[], bss_end[], stack_top[];

void on_reset(void) {
    COPROCESSOR_ACCESS |= FPU_FULL_ACCESS;
    __asm volatile("dsb\n isb" ::: "memory");
    memcpy(data_start, data_image, (size_t)(data_end - data_start));
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    run_main_loop();
}

static const struct {
    void *stack;
    void (*reset)(void), (*faults[5])(void), (*unused[8])(void), (*systick)(void), (*uart_receive)(void);
} vectors __attribute__((section(".vectors"), used)) = {
    stack_top, on_reset, {on_fault, on_fault, on_fault, on_fault, on_fault}, {0}, on_systick, on_receive,
};

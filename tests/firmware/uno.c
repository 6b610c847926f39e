/* An Uno in simavr, as a shared library. It runs only inside uno_run, so the caller controls its time.
 * Once pin 9 is first driven, an encoder on pins 2 and 3 turns by `counts`. */
#include <string.h>

#include <simavr/avr_ioport.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <simavr/sim_elf.h>

#define CLOCK_HZ 16000000
#define QUARTER_CYCLES 4000 /* from one edge of the encoder to the next */
enum {
    PORTB = 0x25,
    TCCR1A = 0x80,
    PWM_ON_PIN_9 = 0x80,
    PIN_9 = 0x02,
    RAM_START = 0x100,
    RAM_FILL_PATTERN = 0xA5
};

static avr_t *avr;
static elf_firmware_t firmware;
static long phase, final_phase;
static int uart_full, is_turning, sent_count;
static uint8_t *sent, queued[256], queued_head, queued_tail; /* the 8-bit indices wrap around */

static void on_byte(avr_irq_t *irq, uint32_t value, void *unused) { sent[sent_count++] = (uint8_t)value; }

static void on_flow_control(avr_irq_t *irq, uint32_t value, void *full) { uart_full = full != NULL; }

static void discard_log(avr_t *avr, const int level, const char *format, va_list values) {}

static avr_irq_t *get_uart_irq(int irq_index) {
    return avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), irq_index);
}

int uno_is_motor_on(void) { return (avr->data[TCCR1A] & PWM_ON_PIN_9) || (avr->data[PORTB] & PIN_9); }

/* A leads B. */
static avr_cycle_count_t turn_encoder(avr_t *avr, avr_cycle_count_t when, void *unused) {
    is_turning |= uno_is_motor_on();
    if (is_turning && phase != final_phase) phase += final_phase > 0 ? 1 : -1;
    avr_raise_irq(avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ('D'), 2), (phase + 3) >> 1 & 1);
    avr_raise_irq(avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ('D'), 3), (phase + 2) >> 1 & 1);
    return when + QUARTER_CYCLES;
}

/* Returns 0, or -1 if the file cannot be read. */
int uno_boot(const char *elf, int counts) {
    uint32_t flags = 0;
    avr_global_logger_set(discard_log);
    memset(&firmware, 0, sizeof firmware);
    if (elf_read_firmware(elf, &firmware)) return -1;
    avr = avr_make_mcu_by_name("atmega328p");
    avr_init(avr);
    firmware.frequency = CLOCK_HZ;
    avr_load_firmware(avr, &firmware);
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &flags);
    avr_irq_register_notify(get_uart_irq(UART_IRQ_OUTPUT), on_byte, NULL);
    avr_irq_register_notify(get_uart_irq(UART_IRQ_OUT_XON), on_flow_control, NULL);
    avr_irq_register_notify(get_uart_irq(UART_IRQ_OUT_XOFF), on_flow_control, avr);
    avr_cycle_timer_register(avr, QUARTER_CYCLES, turn_encoder, NULL);
    memset(avr->data + RAM_START, RAM_FILL_PATTERN, avr->ramend + 1 - RAM_START);
    phase = uart_full = is_turning = queued_head = queued_tail = 0;
    final_phase = 2L * counts;
    return 0;
}

/* Send `incoming` to the UART and run until `cycle`. Returns the count of bytes received, or -1 after a
 * crash. */
int uno_run(uint64_t cycle, const uint8_t *incoming, int count, uint8_t *outgoing) {
    sent = outgoing;
    sent_count = 0;
    while (count--) queued[queued_head++] = *incoming++;
    while (avr->cycle < cycle) {
        if (!uart_full && queued_tail != queued_head)
            avr_raise_irq(get_uart_irq(UART_IRQ_INPUT), queued[queued_tail++]);
        if (avr_run(avr) == cpu_Crashed) return -1;
    }
    return sent_count;
}

/* The count of bytes above the static variables that the stack has never written. */
int uno_get_unused_ram(void) {
    const uint8_t *first = avr->data + RAM_START + firmware.datasize + firmware.bsssize, *cursor = first;
    while (*cursor == RAM_FILL_PATTERN) cursor++;
    return (int)(cursor - first);
}

/* The chip's data memory at `address`, through which a test can stand in for a sensor or an actuator. */
void *uno_get_memory(int address) { return avr->data + address; }

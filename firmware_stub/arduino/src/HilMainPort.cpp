// A separate file, so that only a sketch that uses the main port links its interrupt handlers.
#include "Hil.h"

#ifndef __AVR_ATmega328P__

void HilClass::begin(const hil_rig &rig, uint32_t baud) {
    Serial.begin(baud);
    begin(rig, Serial, baud);
}

#else // An Uno's Serial spends over 200 cycles on each byte, which would be half of every tick at 1 kHz.

static const uint8_t RING_BYTES = 64;
static const uint16_t MAX_TRANSFER_BYTES = HIL_SEND_BYTES * 2 / 3;
static const uint8_t UART_IDLE = _BV(RXCIE0) | _BV(RXEN0) | _BV(TXEN0);

// Not static, so that the assembly can name them.
__attribute__((used)) volatile uint8_t hilRing[RING_BYTES], *volatile hilRingHead = hilRing;
__attribute__((used)) const uint8_t *volatile hilSendNext, *volatile hilSendEnd;

// *hilRingHead++ = UDR0, with wraparound. An overrun discards the buffered bytes, whose frames then fail the
// CRC check. Neither handler modifies SREG, so they do not save it.
ISR(USART_RX_vect, ISR_NAKED) {
    asm volatile("push r24\n push r30\n push r31\n"
                 "lds r30, hilRingHead\n lds r31, hilRingHead + 1\n"
                 "lds r24, 0xC6\n st Z+, r24\n" // UDR0
                 "ldi r24, lo8(hilRing + %0)\n cpse r24, r30\n rjmp 1f\n"
                 "ldi r30, lo8(hilRing)\n ldi r31, hi8(hilRing)\n"
                 "1: sts hilRingHead, r30\n sts hilRingHead + 1, r31\n"
                 "pop r31\n pop r30\n pop r24\n reti\n" ::"n"(RING_BYTES));
}

// UDR0 = *hilSendNext++, and turn this interrupt off at hilSendEnd.
ISR(USART_UDRE_vect, ISR_NAKED) {
    asm volatile("push r24\n push r30\n push r31\n"
                 "lds r30, hilSendNext\n lds r31, hilSendNext + 1\n"
                 "ld r24, Z+\n sts 0xC6, r24\n" // UDR0
                 "sts hilSendNext, r30\n sts hilSendNext + 1, r31\n"
                 "lds r24, hilSendEnd\n cpse r24, r30\n rjmp 1f\n"
                 "ldi r24, 0x98\n sts 0xC1, r24\n" // UCSR0B = UART_IDLE
                 "1: pop r31\n pop r30\n pop r24\n reti\n");
}

// The low byte of the head identifies the ring position, and is read atomically.
static int readByte() {
    static volatile uint8_t *tail = hilRing;
    if (uint8_t(uintptr_t(tail)) == uint8_t(uintptr_t(hilRingHead))) return -1;
    uint8_t byte = *tail;
    if (++tail == hilRing + RING_BYTES) tail = hilRing;
    return byte;
}

// The interrupt handler sends from the core's buffer, so bytes are reported as written only after the
// transfer. New bytes extend a running transfer up to MAX_TRANSFER_BYTES, which saves the core a memmove.
static uint16_t writeBytes(const uint8_t *bytes, uint16_t maxBytes) {
    static uint8_t transferBytes;
    const bool isIdle = UCSR0B == UART_IDLE;
    if (isIdle && transferBytes) {
        uint8_t sentBytes = transferBytes;
        transferBytes = 0;
        return sentBytes;
    }
    if (isIdle || (maxBytes > transferBytes && maxBytes <= MAX_TRANSFER_BYTES)) {
        noInterrupts();
        if (isIdle) hilSendNext = bytes;
        transferBytes = min(maxBytes, UINT8_MAX);
        hilSendEnd = bytes + transferBytes;
        UCSR0B = UART_IDLE | _BV(UDRIE0);
        interrupts();
    }
    return 0;
}

void HilClass::begin(const hil_rig &rig, uint32_t baud) {
    static hil_port port = {readClock, readByte, writeBytes, 0, RING_BYTES - 1};
    port.baud = baud;
    UCSR0A = _BV(U2X0);
    UCSR0C = _BV(UCSZ01) | _BV(UCSZ00);
    UBRR0 = (F_CPU / 4 / baud - 1) / 2;
    UCSR0B = UART_IDLE;
    begin(rig, port);
}

#endif

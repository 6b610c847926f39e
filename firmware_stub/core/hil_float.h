/* Comparisons on the bit pattern of a float. Without an FPU they are several times faster than the library's.
 */
#ifndef HIL_FLOAT_H
#define HIL_FLOAT_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "The safety checks need NaN and infinity: build without -ffast-math."
#endif

#ifdef __AVR__
#define HIL_INLINE static inline __attribute__((always_inline))
#define HIL_OUT_OF_LINE static __attribute__((noinline)) /* AVR addresses a large stack frame slowly */
#else
#define HIL_INLINE static inline
#define HIL_OUT_OF_LINE static
#endif

HIL_INLINE uint32_t hil_get_float_bits(float value) {
    const union {
        float value;
        uint32_t bits;
    } number = {value};
    return number.bits;
}

/* The ordered integer of the absolute value. */
HIL_INLINE int32_t hil_get_magnitude_bits(float value) {
    return (int32_t)(hil_get_float_bits(value) & 0x7FFFFFFFul);
}

/* An integer with the same ordering as the floats. A NaN maps beyond one of the infinities. */
HIL_INLINE int32_t hil_float_to_ordered_int(float value) {
    return hil_get_float_bits(value) & 0x80000000ul ? -hil_get_magnitude_bits(value)
                                                    : hil_get_magnitude_bits(value);
}

HIL_INLINE uint16_t hil_get_exponent_bits(float value) {
    return (uint16_t)(hil_get_float_bits(value) >> 16) & 0x7F80;
}

HIL_INLINE bool hil_is_finite(float value) { return hil_get_exponent_bits(value) != 0x7F80; }

/* Also true for a subnormal. */
HIL_INLINE bool hil_is_zero(float value) { return hil_get_exponent_bits(value) == 0; }

#endif

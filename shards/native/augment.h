/* What colours.c and filters.c share. Both change uint8 [3, height, width] in place, as
   torchvision changes such a tensor.

   Their loops are plain C that compilers turn into vector code. On x86 each is compiled a second
   time for AVX2. No multiplication is fused with an addition, so all forms give the same bytes. */
#ifndef SHARDS_AUGMENT_H
#define SHARDS_AUGMENT_H

#include "resize.h"

#define INLINE static inline __attribute__((always_inline))

/* Beyond this, an amount or a position could overflow an int, so it is declined. */
#define LARGEST_AMOUNT 1e6

INLINE size_t plane_size(Planes image) { return (size_t)image.height * (size_t)image.width; }

/* In two statements, since GCC finds the vector minimum and maximum only so. */
INLINE int within(int value, int last) {
    value = value > 0 ? value : 0;
    return value < last ? value : last;
}

/* The whole part of a value, within 0 to 255. */
INLINE uint8_t clamped(float value) { return (uint8_t)within((int)value, 255); }

#endif

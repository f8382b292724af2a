/* The two passes of resize.c in AVX2. They run only where has_avx2 says so, at run time. */
#include "resize.h"

#if defined(__x86_64__)
#include <immintrin.h>

enum { OUTPUTS_AT_ONCE = 8 };

bool has_avx2(void) { return __builtin_cpu_supports("avx2"); }

WITH_AVX2 static inline __m256i rounded(__m256i sums) {
    return _mm256_srai_epi32(_mm256_add_epi32(sums, _mm256_set1_epi32(1 << (WEIGHT_BITS - 1))),
                             WEIGHT_BITS);
}

/* Four vectors of 32-bit sums as bytes. Each 128-bit half is packed by itself. */
WITH_AVX2 static inline __m256i packed(const __m256i sums[4]) {
    return _mm256_packus_epi16(_mm256_packs_epi32(rounded(sums[0]), rounded(sums[1])),
                               _mm256_packs_epi32(rounded(sums[2]), rounded(sums[3])));
}

/* Rows are taken in pairs, since one instruction multiplies and adds two neighbouring numbers. */
WITH_AVX2 static inline __attribute__((always_inline)) void
blend_rows(const uint8_t **restrict rows, const int16_t *restrict weights, int count, size_t size,
           uint8_t *restrict out) {
    const __m256i zero = _mm256_setzero_si256();
    for (size_t at = 0; at < size; at += sizeof(__m256i)) {
        __m256i sums[4] = {zero, zero, zero, zero};
        for (int tap = 0; tap < count; tap += 2) {
            int32_t both; /* After an odd count, the second weight is 0. */
            memcpy(&both, weights + tap, sizeof both);
            __m256i weight = _mm256_set1_epi32(both);
            __m256i a = _mm256_loadu_si256((const __m256i *)(rows[tap] + at));
            __m256i b = _mm256_loadu_si256((const __m256i *)(rows[tap + (tap + 1 < count)] + at));
            __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
            __m256i pairs[4] = {_mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                                _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero)};
            for (int n = 0; n < 4; n++)
                sums[n] = _mm256_add_epi32(sums[n], _mm256_madd_epi16(pairs[n], weight));
        }
        _mm256_storeu_si256((__m256i *)(out + at), packed(sums));
    }
}

/* With a constant count, the rows' addresses and weights stay in registers. */
WITH_AVX2 void blend_rows_avx2(const uint8_t **rows, const int16_t *weights, int count, size_t size,
                               uint8_t *out) {
    switch (count) {
    case 2: blend_rows(rows, weights, 2, size, out); break;
    case 3: blend_rows(rows, weights, 3, size, out); break;
    case 4: blend_rows(rows, weights, 4, size, out); break;
    default: blend_rows(rows, weights, count, size, out);
    }
}

/* Lay the weights out in the order in which blend_columns_avx2 reads them. A vector holds two taps
   of output n in its low half and of output n + 4 in its high half, once for each colour. */
int16_t *spread_weights_avx2(const Filter *across, int outputs) {
    size_t taps = (size_t)across->taps;
    int16_t *spread = malloc((size_t)outputs * taps * PIXEL_BYTES * sizeof(int16_t)), *next = spread;
    for (int first = 0; spread && first + OUTPUTS_AT_ONCE <= outputs; first += OUTPUTS_AT_ONCE)
        for (size_t group = 0; group < taps; group += 4)
            for (int n = first; n < first + 4; n++)
                for (size_t tap = group; tap < group + 4; tap += 2)
                    for (int place = 0; place < 2 * PIXEL_BYTES; place++, next += 2) {
                        size_t output = (size_t)(n + place / PIXEL_BYTES * 4);
                        memcpy(next, across->weights + output * taps + tap, 2 * sizeof(int16_t));
                    }
    return spread;
}

WITH_AVX2 int blend_columns_avx2(const uint8_t *row, const Filter *across, const int16_t *spread,
                                 int outputs, uint8_t *red, size_t plane_bytes) {
    /* Of four pixels, the first two or the last two as 16-bit numbers, paired by colour. */
    const __m256i first_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, -1, -1, -1, -1));
    const __m256i last_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, -1, -1, -1, -1));
    const __m256i by_colour = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    const __m256i halves_together = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    const __m256i zero = _mm256_setzero_si256(), *weights = (const __m256i *)spread;
    const int taps = across->taps;
    int first = 0;
    for (; first + OUTPUTS_AT_ONCE <= outputs; first += OUTPUTS_AT_ONCE) {
        __m256i sums[4] = {zero, zero, zero, zero};
        const int *firsts = across->firsts + first;
        for (int group = 0; group < taps; group += 4) {
            for (int n = 0; n < 4; n++) {
                __m256i pixels = _mm256_loadu2_m128i(
                    (const __m128i *)(row + (size_t)(firsts[n + 4] + group) * PIXEL_BYTES),
                    (const __m128i *)(row + (size_t)(firsts[n] + group) * PIXEL_BYTES));
                __m256i a = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, first_two),
                                              _mm256_loadu_si256(weights++));
                __m256i b = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, last_two),
                                              _mm256_loadu_si256(weights++));
                sums[n] = _mm256_add_epi32(sums[n], _mm256_add_epi32(a, b));
            }
        }
        __m256i colours = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(packed(sums), by_colour),
                                                      halves_together);
        uint64_t planes[4];
        _mm256_storeu_si256((__m256i *)planes, colours);
        for (size_t colour = 0; colour < 3; colour++)
            memcpy(red + colour * plane_bytes + first, planes + colour, OUTPUTS_AT_ONCE);
    }
    return first;
}

#else

bool has_avx2(void) { return false; }
int16_t *spread_weights_avx2(const Filter *across, int outputs) { abort(); }
void blend_rows_avx2(const uint8_t **rows, const int16_t *weights, int count, size_t size,
                     uint8_t *out) { abort(); }
int blend_columns_avx2(const uint8_t *row, const Filter *across, const int16_t *spread,
                       int outputs, uint8_t *red, size_t plane_bytes) { abort(); }

#endif

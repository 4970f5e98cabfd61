// Looks at 64 bytes at once. Bit `i` of a mask stands for byte `i`, so `mask << 1` reads "the byte before is in it".
//
// This is the only code for a particular processor. A hot loop is written once, with an `avx2` argument, and is
// compiled twice by two callers that pass a constant: one marked FOR_AVX2, and one FOR_ANY_CPU.
#pragma once

#include "text.h"

enum { WINDOW = 64 };

#define FOR_ANY_CPU __attribute__((flatten))

// Compilers turn the first loop into vector comparisons, on ARM too.
static inline uint64_t portable_mask(const uint8_t *window, uint8_t low, uint8_t high) {
    uint8_t flags[WINDOW];
    for (int i = 0; i < WINDOW; i++) flags[i] = (uint8_t)(window[i] - low) <= (uint8_t)(high - low);
    uint64_t mask = 0;
    // The factor moves bit 0 of byte `k` to bit 56 + k. No two of its products meet, so nothing carries.
    for (int i = 0; i < WINDOW; i += 8) mask |= load_64(flags + i) * 0x0102040810204080 >> 56 << i;
    return mask;
}

#ifdef __x86_64__
#include <immintrin.h>

#define FOR_AVX2 __attribute__((flatten, target("avx2,bmi,bmi2,popcnt")))

static inline bool cpu_has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
           __builtin_cpu_supports("popcnt");
}

FOR_AVX2 static inline uint64_t avx2_mask(const uint8_t *window, uint8_t low, uint8_t high) {
    uint64_t mask = 0;
    for (int i = 0; i < WINDOW; i += 32) {
        __m256i bytes = _mm256_loadu_si256((const void *)(window + i)), first = _mm256_set1_epi8((char)low);
        if (low != high) bytes = _mm256_subs_epu8(_mm256_sub_epi8(bytes, first), _mm256_set1_epi8((char)(high - low)));
        __m256i are_within = _mm256_cmpeq_epi8(bytes, low == high ? first : _mm256_setzero_si256());
        mask |= (uint64_t)(uint32_t)_mm256_movemask_epi8(are_within) << i;
    }
    return mask;
}
#else
#define FOR_AVX2 FOR_ANY_CPU
#define avx2_mask portable_mask

static inline bool cpu_has_avx2(void) { return false; }
#endif

// Returns the mask of the bytes from `low` to `high`. All 64 must be readable.
static inline uint64_t mask_of(const uint8_t *window, uint8_t low, uint8_t high, bool avx2) {
    return avx2 ? avx2_mask(window, low, high) : portable_mask(window, low, high);
}

// Returns WINDOW for an empty mask.
static inline size_t first_bit(uint64_t mask) { return mask ? (size_t)__builtin_ctzll(mask) : WINDOW; }

// The mask must not be empty.
static inline size_t last_bit(uint64_t mask) { return 63 - (size_t)__builtin_clzll(mask); }

static inline uint64_t bits_below(size_t count) { return count < WINDOW ? (UINT64_C(1) << count) - 1 : UINT64_MAX; }

/* Vectors, in the C extension that GCC and Clang share, and the operations that it lacks.
 *
 * A vector is PARTS parts of 16 bytes. As in AVX2, zipping and packing work on each part by itself,
 * so packing undoes zipping at any width. The plain versions at the end define them all. */
#pragma once

#include "kernel.h"

#ifdef AVX2
enum { PARTS = 2 };
#else
enum { PARTS = 1 };
#endif
enum { VECTOR = 16 * PARTS };

typedef uint8_t Bytes __attribute__((vector_size(VECTOR)));
typedef int16_t Shorts __attribute__((vector_size(VECTOR)));
typedef uint16_t Words __attribute__((vector_size(VECTOR))); /* where wrapping around is meant */
typedef int32_t Ints __attribute__((vector_size(VECTOR)));

INLINE Bytes load(const void *from) {
    Bytes vector;
    memcpy(&vector, from, VECTOR);
    return vector;
}

INLINE void store(void *to, Bytes vector) { memcpy(to, &vector, VECTOR); }

#if defined(__x86_64__) && !defined(PLAIN)

#include <immintrin.h>
#ifdef AVX2
#define X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
INLINE Bytes load_parts(const void *first, const void *last) {
    __m256i low = _mm256_castsi128_si256(_mm_loadu_si128(first));
    return (Bytes)_mm256_inserti128_si256(low, _mm_loadu_si128(last), 1);
}
INLINE Shorts load_widened(const uint8_t *from) {
    return (Shorts)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from));
}
#else
#define X86(name, a, b) _mm_##name((__m128i)(a), (__m128i)(b))
INLINE Shorts load_widened(const uint8_t *from) {
    return (Shorts)_mm_unpacklo_epi8(_mm_loadl_epi64((const void *)from), _mm_setzero_si128());
}
#endif
#define ZIP(bits, high, a, b) \
    ((high) ? X86(unpackhi_epi##bits, a, b) : X86(unpacklo_epi##bits, a, b))
INLINE Bytes zip_bytes(Bytes a, Bytes b, bool high) { return (Bytes)ZIP(8, high, a, b); }
INLINE Shorts zip_shorts(Shorts a, Shorts b, bool high) { return (Shorts)ZIP(16, high, a, b); }
INLINE Ints multiply_pairs(Shorts a, Shorts b) { return (Ints)X86(madd_epi16, a, b); }
INLINE Shorts pack_ints(Ints a, Ints b) { return (Shorts)X86(packs_epi32, a, b); }
INLINE Bytes pack_shorts(Shorts a, Shorts b) { return (Bytes)X86(packus_epi16, a, b); }

#elif defined(__aarch64__) && !defined(PLAIN)

#include <arm_neon.h>
#define ZIP(type, high, a, b) ((high) ? vzip2q_##type(a, b) : vzip1q_##type(a, b))
INLINE Shorts load_widened(const uint8_t *from) { return (Shorts)vmovl_u8(vld1_u8(from)); }
INLINE Bytes zip_bytes(Bytes a, Bytes b, bool high) { return ZIP(u8, high, a, b); }
INLINE Shorts zip_shorts(Shorts a, Shorts b, bool high) { return ZIP(s16, high, a, b); }
INLINE Ints multiply_pairs(Shorts a, Shorts b) {
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
INLINE Shorts pack_ints(Ints a, Ints b) { return vqmovn_high_s32(vqmovn_s32(a), b); }
INLINE Bytes pack_shorts(Shorts a, Shorts b) { return vqmovun_high_s16(vqmovun_s16(a), b); }

#else

INLINE Shorts load_widened(const uint8_t *from) {
    Shorts wide = {0};
    UNROLLED for (int i = 0; i < 8; i++) wide[i] = from[i];
    return wide;
}
/* The elements of a and b in turn, from the low or the high half of each. */
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif
INLINE Bytes zip_bytes(Bytes a, Bytes b, bool high) {
    return high ? SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
                : SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}
INLINE Shorts zip_shorts(Shorts a, Shorts b, bool high) {
    return high ? SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15)
                : SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
}
/* a[0] * b[0] + a[1] * b[1], a[2] * b[2] + a[3] * b[3] and so on. */
INLINE Ints multiply_pairs(Shorts a, Shorts b) {
    Ints first_a = (Ints)zip_shorts(a, a, false), first_b = (Ints)zip_shorts(b, b, false);
    Ints last_a = (Ints)zip_shorts(a, a, true), last_b = (Ints)zip_shorts(b, b, true);
    Ints first = (first_a >> 16) * (first_b >> 16), last = (last_a >> 16) * (last_b >> 16);
    return SHUFFLE(first, last, 0, 2, 4, 6) + SHUFFLE(first, last, 1, 3, 5, 7);
}
/* The elements of a and then of b, each limited to the range of the narrower type. */
#define LIMITED(v, low, high) \
    (((v) & ((v) >= (low)) & ((v) <= (high))) | ((low) & ((v) < (low))) | ((high) & ((v) > (high))))
INLINE Shorts pack_ints(Ints a, Ints b) {
    Shorts x = (Shorts)LIMITED(a, INT16_MIN, INT16_MAX),
           y = (Shorts)LIMITED(b, INT16_MIN, INT16_MAX);
    return SHUFFLE(x, y, 0, 2, 4, 6, 8, 10, 12, 14);
}
INLINE Bytes pack_shorts(Shorts a, Shorts b) {
    Bytes x = (Bytes)LIMITED(a, 0, 255), y = (Bytes)LIMITED(b, 0, 255);
    return SHUFFLE(x, y, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

#endif

#ifndef AVX2
/* 16 bytes from a place of its own for each part. */
INLINE Bytes load_parts(const void *first, const void *last) { return (void)last, load(first); }
#endif

INLINE Shorts widen(Bytes bytes, bool high) { return (Shorts)zip_bytes(bytes, (Bytes){0}, high); }

/* a, b, a, b and so on, for `multiply_pairs`. */
INLINE Shorts pairs_of(int16_t a, int16_t b) {
    return (Shorts)((Ints){0} + (int32_t)((uint16_t)a | (uint32_t)(uint16_t)b << 16));
}

/* Zips the first half of `count` vectors with the second half. Seen as one long list, that moves
 * the top bit of each element's index to the bottom, so a few rounds make a transposition. */
#define INTERLEAVE(zip, vectors, count)                                      \
    do {                                                                     \
        __typeof__((vectors)[0]) before[count];                              \
        UNROLLED for (int n = 0; n < (count); n++) before[n] = (vectors)[n]; \
        UNROLLED for (int n = 0; n < (count); n++)(vectors)[n] =             \
            zip(before[n / 2], before[n / 2 + (count) / 2], n % 2);          \
    } while (0)

/* The inverse DCT, with the integer arithmetic of libjpeg's accurate method. Each part of a vector
 * holds a row of a different block. */
#pragma once

#include "vector.h"

typedef struct {
    const uint16_t *coefficients, *quantization;
    uint16_t dc; /* in place of the first coefficient */
    uint8_t *out;
    ptrdiff_t stride;
} Block;

/* No encoder gives larger numbers, before or between the two passes. Beyond it, sums may overflow,
 * and libjpeg's own result depends on the CPU. */
enum { IDCT_RANGE = 1 << 13 };

/* Transforms the columns. The factors have 13 bits after the point. They are the products and sums
 * of libjpeg's own, so they are rounded in the same way. */
INLINE void idct_pass(Shorts rows[8], int shift, int add) {
    static const int16_t ODD[4][4] = {
        {11363, 9633, 6437, 2260},
        {9633, -2259, -11362, -6436},
        {6437, -11362, 2261, 9633},
        {2260, -6436, 9633, -11363},
    };
    Ints results[2][8];
    UNROLLED for (int high = 0; high < 2; high++) {
        Shorts r04 = zip_shorts(rows[0], rows[4], high), r26 = zip_shorts(rows[2], rows[6], high);
        Shorts r13 = zip_shorts(rows[1], rows[3], high), r57 = zip_shorts(rows[5], rows[7], high);
        int bias = (add << shift) + (1 << (shift - 1));
        Ints sum = multiply_pairs(r04, pairs_of(8192, 8192)) + bias;
        Ints difference = multiply_pairs(r04, pairs_of(8192, -8192)) + bias;
        Ints outer = multiply_pairs(r26, pairs_of(10703, 4433));
        Ints inner = multiply_pairs(r26, pairs_of(4433, -10704));
        Ints even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
        UNROLLED for (int i = 0; i < 4; i++) {
            Ints odd = multiply_pairs(r13, pairs_of(ODD[i][0], ODD[i][1])) +
                       multiply_pairs(r57, pairs_of(ODD[i][2], ODD[i][3]));
            results[high][i] = (even[i] + odd) >> shift;
            results[high][7 - i] = (even[i] - odd) >> shift;
        }
    }
    UNROLLED for (int i = 0; i < 8; i++) rows[i] = pack_ints(results[0][i], results[1][i]);
}

/* Notes in `beyond` any value outside IDCT_RANGE. */
INLINE void check_range(Shorts rows[8], Words *beyond) {
    UNROLLED for (int i = 0; i < 8; i++) *beyond |= (Words)rows[i] + IDCT_RANGE;
}

/* One block for each part; with a single part, `last` is `first`. */
INLINE void idct_parts(const Block *first, const Block *last, Words *beyond) {
    Shorts rows[8];
    UNROLLED for (int i = 0; i < 8; i++) {
        Words values = (Words)load_parts(first->coefficients + 8 * i, last->coefficients + 8 * i);
        if (i == 0) values[0] = first->dc, values[8 * (PARTS - 1)] = last->dc;
        Words factors = (Words)load_parts(first->quantization + 8 * i, last->quantization + 8 * i);
        rows[i] = (Shorts)(values * factors);
    }
    check_range(rows, beyond);
    idct_pass(rows, 11, 0);
    check_range(rows, beyond);
    UNROLLED for (int round = 0; round < 3; round++) INTERLEAVE(zip_shorts, rows, 8);
    idct_pass(rows, 18, 128);

    Bytes pixels[4];
    UNROLLED for (int i = 0; i < 4; i++) pixels[i] = pack_shorts(rows[2 * i], rows[2 * i + 1]);
    UNROLLED for (int round = 0; round < 3; round++) INTERLEAVE(zip_bytes, pixels, 4);
    UNROLLED for (int part = 0; part < PARTS; part++) {
        uint8_t *out = (part ? last : first)->out;
        ptrdiff_t stride = (part ? last : first)->stride;
        UNROLLED for (int y = 0; y < 8; y++)
            memcpy(out + y * stride, (uint8_t *)&pixels[y / 2] + 16 * part + y % 2 * 8, 8);
    }
}

/* False if a block was out of range. */
static bool idct(const Block *blocks, int count) {
    Words beyond = {0};
    for (int n = 0; n < count; n += PARTS)
        idct_parts(&blocks[n], &blocks[MIN(n + PARTS, count) - 1], &beyond);
    int any = 0;
    for (int i = 0; i < VECTOR / 2; i++) any |= beyond[i];
    return any < 2 * IDCT_RANGE;
}

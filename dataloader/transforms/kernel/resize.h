/* Resizing: down, rounded to bytes, and then across, which is cykooz.resizer's order.
 *
 * Vectors are good at adding up rows, and bad at adding up neighbours in a row. So a strip of the
 * output is resized down, transposed, resized down again and transposed back. In between, each
 * channel of each column is a row of its own, so the order of those rows is all that there is to
 * mirroring, and to interleaving the channels or not. */
#pragma once

#include "filter.h"
#include "vector.h"

enum { STRIP = VECTOR }; /* the rows of the output that are made together */
enum { ROWS_AHEAD = 4 };

/* Transposes the VECTOR rows of 16 bytes at `from`. */
INLINE void transpose_tall(uint8_t *to, ptrdiff_t to_stride, const uint8_t *from,
                           ptrdiff_t stride) {
    Bytes rows[16];
    UNROLLED for (int y = 0; y < 16; y++) rows[y] =
        load_parts(from + y * stride, from + (y + VECTOR - 16) * stride);
    UNROLLED for (int round = 0; round < 4; round++) INTERLEAVE(zip_bytes, rows, 16);
    UNROLLED for (int x = 0; x < 16; x++) store(to + x * to_stride, rows[x]);
}

/* It works in whole tiles, so both sides need room for a height and a width that are rounded up
 * to VECTOR. */
static void transpose(uint8_t *to, ptrdiff_t to_stride, const uint8_t *from, ptrdiff_t stride,
                      int height, int width) {
    for (int y = 0; y < height; y += VECTOR)
        for (int x = 0; x < width; x += 16)
            transpose_tall(to + x * to_stride + y, to_stride, from + y * stride + x, stride);
}

/* One vector of one row of the result, from the rows at `from`. */
INLINE Bytes weighted_sum(const uint8_t *from, ptrdiff_t stride, const Pair *pairs, int count,
                          int precision) {
    if (!precision) return load(from + pairs->at[0] * stride);
    Ints half = (Ints){0} + (1 << (precision - 1)), sums[4] = {half, half, half, half};
    for (const Pair *pair = pairs; pair < pairs + count; pair++) {
        Bytes a = load(from + pair->at[0] * stride), b = load(from + pair->at[1] * stride);
        int32_t both;
        memcpy(&both, pair->weights, sizeof both);
        UNROLLED for (int i = 0; i < 4; i++) sums[i] +=
            multiply_pairs(widen(zip_bytes(a, b, i / 2), i % 2), (Shorts)((Ints){0} + both));
    }
    return pack_shorts(pack_ints(sums[0] >> precision, sums[1] >> precision),
                       pack_ints(sums[2] >> precision, sums[3] >> precision));
}

/* Row `y` of the result. It reads exactly `width` bytes of each row, which is at least VECTOR. */
static void resize_row(uint8_t *to, const uint8_t *from, ptrdiff_t stride, int width,
                       const Filter *filter, int y) {
    int count = filter->pairs_each, precision = filter->precision;
    const Pair *pairs = filter->pairs + (size_t)y * count;
    /* The rows of a crop are too short for a CPU to see what comes next. */
    uintptr_t ahead = (uintptr_t)from + (pairs[count - 1].at[1] + ROWS_AHEAD) * stride;
    for (int next = 0; next < width; next += VECTOR) {
        int x = MIN(next, width - VECTOR);
        __builtin_prefetch((const void *)(ahead + x));
        __builtin_prefetch((const void *)(ahead + x + stride));
        store(to + x, weighted_sum(from + x, stride, pairs, count, precision));
    }
}

/* All `height` rows of the result, for rows of one vector. */
static void resize_column(uint8_t *to, ptrdiff_t to_stride, const uint8_t *from, ptrdiff_t stride,
                          const Filter *filter, int height) {
    int count = filter->pairs_each, precision = filter->precision;
    const Pair *pairs = filter->pairs;
    for (int y = 0; y < height; y++, pairs += count)
        store(to + y * to_stride, weighted_sum(from, stride, pairs, count, precision));
}

static int planes_of(const Pixels *pixels) { return pixels->planar ? pixels->channels : 1; }
static int row_bytes(const Pixels *pixels) {
    return pixels->width * pixels->channels / planes_of(pixels);
}

/* A copy with room for whole tiles in each plane, or if `transposed`, its transposition. The source
 * must then be planar, and have such room itself. Its data is NULL if memory ran out. */
static Pixels padded(Pixels source, bool transposed, Buffer *buffer) {
    Pixels copy = source;
    if (transposed) copy.height = source.width, copy.width = source.height;
    copy.row_stride = round_up(row_bytes(&copy), VECTOR);
    copy.plane_stride = copy.row_stride * round_up(copy.height, VECTOR);
    copy.data = reserve(buffer, copy.plane_stride * planes_of(&copy));
    for (int p = 0; copy.data && p < planes_of(&copy); p++) {
        uint8_t *to = copy.data + p * copy.plane_stride,
                *from = source.data + p * source.plane_stride;
        if (transposed)
            transpose(to, copy.row_stride, from, source.row_stride, source.height, source.width);
        else
            for (int y = 0; y < copy.height; y++)
                memcpy(to + y * copy.row_stride, from + y * source.row_stride, row_bytes(&copy));
    }
    return copy;
}

/* `source` is the part that the filters read. False if memory ran out. */
static bool resize(Pixels out, Pixels source, const Filter *down, const Filter *across,
                   Buffer buffers[2]) {
    if (row_bytes(&source) < VECTOR && !(source = padded(source, false, &buffers[0])).data)
        return false;
    /* In a strip, the planes lie side by side. */
    int width = MAX(row_bytes(&source), VECTOR), out_width = row_bytes(&out);
    int line = width * planes_of(&source), out_line = out_width * planes_of(&out);
    /* An odd number of cache lines, so that a tile's rows do not compete for a place in the cache.
     */
    size_t stride = round_up(MAX(line, out_line), 128) + 64;
    uint8_t *memory = reserve(&buffers[1], 3 * STRIP * stride + 64);
    if (!memory) return false;
    uint8_t *strip = memory + -(uintptr_t)memory % 64;
    uint8_t *columns = strip + STRIP * stride, *resized = columns + STRIP * stride;

    for (int top = 0; top < out.height; top += STRIP) {
        int height = MIN(STRIP, out.height - top);
        for (int y = 0; y < height; y++)
            for (int p = 0; p < planes_of(&source); p++)
                resize_row(strip + y * stride + p * width, source.data + p * source.plane_stride,
                           source.row_stride, width, down, top + y);
        transpose(columns, STRIP, strip, stride, STRIP, line);
        for (int c = 0; c < out.channels; c++)
            resize_column(resized + STRIP * (out.planar ? c * out_width : c),
                          STRIP * (out.planar ? 1 : out.channels),
                          columns + STRIP * (source.planar ? c * width : c),
                          STRIP * (source.planar ? 1 : source.channels), across, out.width);
        transpose(strip, stride, resized, STRIP, out_line, STRIP);
        for (int p = 0; p < planes_of(&out); p++)
            for (int y = 0; y < height; y++)
                memcpy(out.data + p * out.plane_stride + (top + y) * out.row_stride,
                       strip + y * stride + p * out_width, out_width);
    }
    return true;
}

/* Planes of Y, Cb and Cr to planes of R, G and B, with libjpeg's arithmetic. */
#pragma once

#include "jpeg.h"
#include "vector.h"

typedef struct {
    int top, left, height, width;
} Box;

/* Some whole MCUs of an image. Up to two vectors may be read beyond the end of a row. */
typedef struct {
    Box mcus;
    uint8_t *data[3];
    ptrdiff_t strides[3];
} Planes;

/* Doubles a row of Cb or Cr. Each new sample is 3/4 of the nearest and 1/4 of the next nearest,
 * first down and then across. `sums` is for the result of the first step. */
static void upsample(uint8_t *out, const uint8_t *near, const uint8_t *far, int count, bool is_420,
                     int16_t *sums) {
    for (int x = 0; x < count; x += VECTOR / 2)
        store(sums + 1 + x, (Bytes)(3 * load_widened(near + x) + load_widened(far + x)));
    sums[0] = sums[1];
    sums[count + 1] = sums[count];
    uint16_t even_bias = is_420 ? 8 : 4, odd_bias = is_420 ? 7 : 8;
    for (int x = 0; x < count; x += VECTOR / 2) {
        Words middle = 3 * (Words)load(sums + x + 1);
        Words even = (middle + (Words)load(sums + x) + even_bias) >> 4;
        Words odd = (middle + (Words)load(sums + x + 2) + odd_bias) >> 4;
        store(out + 2 * x, (Bytes)(even | odd << 8));
    }
}

/* (cb * of_cb + cr * of_cr) / 2^16, rounded. */
INLINE Shorts blend(Shorts cb, Shorts cr, int16_t of_cb, int16_t of_cr) {
    Ints low = multiply_pairs(zip_shorts(cb, cr, false), pairs_of(of_cb, of_cr));
    Ints high = multiply_pairs(zip_shorts(cb, cr, true), pairs_of(of_cb, of_cr));
    return pack_ints((low + 0x8000) >> 16, (high + 0x8000) >> 16);
}

static void convert_row(uint8_t *out, ptrdiff_t plane_stride, const uint8_t *ys, const uint8_t *cbs,
                        const uint8_t *crs, int count) {
    for (int x = 0; x < count; x += VECTOR) {
        Shorts rgb[3][2];
        UNROLLED for (int high = 0; high < 2; high++) {
            Shorts y = widen(load(ys + x), high);
            Shorts cb = widen(load(cbs + x), high) - 128, cr = widen(load(crs + x), high) - 128;
            /* Whole numbers are taken out of the factors, so that the rest fits in 16 bits. */
            rgb[0][high] = y + cr + blend(cb, cr, 0, 26345);       /* 1.402 cr */
            rgb[1][high] = y - cr + blend(cb, cr, -22554, 18734);  /* -0.344 cb - 0.714 cr */
            rgb[2][high] = y + cb + cb + blend(cb, cr, -14942, 0); /* 1.772 cb */
        }
        UNROLLED for (int c = 0; c < 3; c++)
            store(out + c * plane_stride + x, pack_shorts(rgb[c][0], rgb[c][1]));
    }
}

/* The MCUs that a box of pixels depends on. Upsampling looks at the samples around them. */
static Box mcus_for(const Jpeg *jpeg, Box box) {
    int across = 2 * (jpeg->wide - 1), down = 2 * (jpeg->high - 1);
    int top = MAX(0, box.top - down) / (8 * jpeg->high);
    int left = MAX(0, box.left - across) / (8 * jpeg->wide);
    int bottom = MIN(jpeg->mcus_down, ceil_div(box.top + box.height + down, 8 * jpeg->high));
    int right = MIN(jpeg->mcus_across, ceil_div(box.left + box.width + across, 8 * jpeg->wide));
    return (Box){top, left, bottom - top, right - left};
}

/* The pixels in a box. Their data is NULL if memory ran out. */
static Pixels to_rgb(const Jpeg *jpeg, const Planes *planes, Box box, Buffer *buffer) {
    int left = box.left - 8 * jpeg->wide * planes->mcus.left;
    int top = box.top - 8 * jpeg->high * planes->mcus.top;
    uint8_t *ys = planes->data[0] + top * planes->strides[0] + left;
    if (jpeg->channels == 1) /* the same plane three times */
        return (Pixels){ys, box.height, box.width, 3, planes->strides[0], 0, true};

    /* The samples of Cb and Cr that are in the planes, and not past the image's edge. */
    int rows = 8 * planes->mcus.height, columns = 8 * planes->mcus.width;
    rows = MIN(rows, ceil_div(jpeg->height, jpeg->high) - 8 * planes->mcus.top);
    columns = MIN(columns, ceil_div(jpeg->width, jpeg->wide) - 8 * planes->mcus.left);

    size_t width = round_up(box.width, VECTOR), size = 3 * width * round_up(box.height, VECTOR);
    size_t spare = round_up(2 * columns, VECTOR) + VECTOR; /* for each row that upsampling needs */
    uint8_t *rgb = reserve(buffer, size + 3 * spare);
    for (int y = 0; rgb && y < box.height; y++) {
        int near = (top + y) / jpeg->high, far = near;
        if (jpeg->high == 2) far = (top + y) % 2 ? MIN(near + 1, rows - 1) : MAX(near - 1, 0);
        const uint8_t *chroma[2];
        for (int c = 0; c < 2; c++) {
            const uint8_t *plane = planes->data[1 + c];
            chroma[c] = plane + near * planes->strides[1];
            if (jpeg->wide == 1) continue;
            uint8_t *doubled = rgb + size + c * spare;
            upsample(doubled, chroma[c], plane + far * planes->strides[1], columns, jpeg->high == 2,
                     (int16_t *)(rgb + size + 2 * spare));
            chroma[c] = doubled;
        }
        convert_row(rgb + 3 * width * y, width, ys + y * planes->strides[0], chroma[0] + left,
                    chroma[1] + left, box.width);
    }
    return (Pixels){rgb, box.height, box.width, 3, 3 * width, width, true};
}

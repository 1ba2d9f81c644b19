/* The structure of a JPEG file (ITU-T T.81, annex B). */
#pragma once

#include "kernel.h"

/* Where the k-th coefficient in a scan lies in its 8 x 8 block. */
extern const uint8_t ZIGZAG[64];

typedef struct {
    const uint8_t *quantization; /* 64 factors, in zigzag order */
    const uint8_t *dc, *ac;      /* Huffman codes: 16 counts by length, then the symbols */
} Component;

/* A scan is a sequence of MCUs (minimum coded units), in reading order. Each has `wide` x `high`
 * blocks of Y, and unless the image is grey, one of Cb and one of Cr for the same pixels. */
typedef struct {
    int height, width, channels;
    int wide, high;
    int mcus_across, mcus_down;
    int interval; /* the MCUs from one restart marker to the next; all of them if there is none */
    Component components[3];
    const uint8_t *scan, *end;
} Jpeg;

/* False unless this is a well-formed, sequential, 8-bit JPEG, grey or YCbCr 4:4:4, 4:2:2 or 4:2:0,
 * in a single scan. The result points into the file. */
bool read_header(Jpeg *jpeg, const uint8_t *file, size_t size);

/* Copies the scan without its escapes and markers, and notes in `starts` where each of its
 * `intervals` begins in `out`, and then where the last ends. `out` needs room for the rest of the
 * file. False unless the restart markers are all in order, and the image ends after them. */
bool unstuff(const Jpeg *jpeg, uint8_t *out, size_t *starts, int intervals);

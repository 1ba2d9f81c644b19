/* The image kernel: it decodes, crops, resizes, mirrors and lays out a batch of images.
 *
 * Its pixels are exactly libjpeg-turbo's, resized exactly as cykooz.resizer does. It declines what
 * it cannot promise that for, and the caller then uses those libraries.
 *
 *   module.c    the Python function
 *   render.h    a batch: keeps several decoders busy, and resizes what they finish
 *   jpeg.c      a file's header and the bytes of its scan
 *   huffman.c   look-up tables for the scan's codes
 *   decoder.h   the scan's bits to blocks of coefficients, for several images at once
 *   idct.h      blocks to planes of Y, Cb and Cr
 *   colour.h    those to planes of R, G and B
 *   filter.c    the weights of a resize along one axis
 *   resize.h    pixels to the output
 *   vector.h    the few operations that differ between CPUs
 *
 * render.h, with the headers that it includes, is compiled once for each instruction set, by
 * plain.c, baseline.c and avx2.c. Nothing is kept between calls, so threads may call at once. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "the kernel is for little-endian 64-bit CPUs"
#endif

#undef MIN /* some systems have their own */
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { MAX_SIDE = 1 << 20 }; /* of any image, so that products of two sides cannot overflow */

/* An image in memory. Either its channels are interleaved, or each has a plane of its own. */
typedef struct {
    uint8_t *data;
    int height, width, channels;
    ptrdiff_t row_stride, plane_stride;
    bool planar;
} Pixels;

/* Where one axis of the output comes from. A step of -1 mirrors. */
typedef struct {
    int start, step, length; /* the source's pixels start + i * step, for i below length, */
    int size;                /* are resized to this many, */
    int first, direction;    /* and pixel j of the output is pixel first + j * direction of those */
} Axis;

typedef enum { NEAREST, BILINEAR, BICUBIC } Interpolation;

typedef struct {
    const uint8_t *file; /* a JPEG, or NULL if the source is `pixels` */
    size_t file_size;
    Pixels pixels;
    bool transposed; /* `down` runs along the JPEG's rows, as for EXIF orientations 5 to 8 */
    Axis down, across;
    Interpolation interpolation;
    Pixels out;
    bool done; /* if not, `out` may hold anything */
} Job;

/* Does the jobs that it can. A lack of memory is one more reason to decline. */
typedef void Render(Job *jobs, size_t count);
Render render_plain, render_baseline, render_avx2;

/* Memory that is reused from one image to the next. */
typedef struct {
    void *data;
    size_t size;
} Buffer;

/* At least `size` bytes, or NULL. What the buffer held is lost. */
static inline void *reserve(Buffer *buffer, size_t size) {
#ifndef EXACT_BUFFERS /* with it, a sanitizer sees every access beyond `size` */
    if (buffer->data && size <= buffer->size) return buffer->data;
#endif
    free(buffer->data);
    buffer->size = size;
    return buffer->data = malloc(size);
}

static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t b) { return (a + b - 1) / b * b; }

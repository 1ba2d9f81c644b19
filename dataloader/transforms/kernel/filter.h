/* For each pixel along one axis of the output, the source's pixels that it is a weighted sum of. */
#pragma once

#include "kernel.h"

/* Two pixels at a time, since CPUs multiply and add pairs in one instruction. */
typedef struct {
    int at[2]; /* counted from `low` */
    int16_t weights[2];
} Pair;

typedef struct {
    int low, high;  /* the range of the source that is read */
    int pairs_each; /* for each pixel of the output */
    int precision;  /* the weights' bits after the point. With 0, a pixel is a copy of at[0] */
    Pair *pairs;
    Buffer memory;
} Filter;

/* Whether `count` pixels can be taken so from a source of `extent` pixels. */
bool axis_fits(const Axis *axis, int count, int extent);

/* False if memory ran out. */
bool make_filter(Filter *filter, const Axis *axis, int count, Interpolation interpolation);

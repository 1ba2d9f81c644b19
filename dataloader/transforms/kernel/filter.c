/* The order and the rounding of every floating-point operation here are those that give
 * cykooz.resizer's weights. It must be compiled with -ffp-contract=off. */
#include "filter.h"

enum { MAX_PRECISION = 21 };

static bool within(int64_t start, int step, int count, int extent) {
    int64_t last = start + (int64_t)step * (count - 1);
    return (step == 1 || step == -1) && count > 0 && MIN(start, last) >= 0 &&
           MAX(start, last) < extent;
}

bool axis_fits(const Axis *axis, int count, int extent) {
    return MAX(extent, axis->size) <= MAX_SIDE &&
           within(axis->start, axis->step, axis->length, extent) &&
           within(axis->first, axis->direction, count, axis->size);
}

static double weight_at(double distance, Interpolation interpolation) {
    double x = __builtin_fabs(distance);
    if (interpolation == BILINEAR) return MAX(1 - x, 0);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1; /* Catmull-Rom, as in Pillow */
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* Halves go away from zero. It is `round`, without the call. */
static int rounded(double x) {
    int whole = (int)x;
    return whole + (x - whole >= 0.5) - (x - whole <= -0.5);
}

/* The weights of one resized pixel, without the zeros at either end. */
typedef struct {
    int first, count;
    double *weights;
} Taps;

typedef struct {
    double scale;  /* the source's pixels for each resized one */
    double radius; /* within which they have weight. It grows with the scale, to antialias */
    double shrink; /* from a distance in them to one for `weight_at` */
} Scale;

static Taps taps_of(int pixel, int length, Scale by, Interpolation interpolation, double *weights) {
    double centre = (pixel + 0.5) * by.scale, right = centre + by.radius, sum = 0;
    int first = MAX(0, (int)(centre - by.radius)), count = 0;
    int stop = MIN(length, (int)right + ((int)right < right));
    for (int x = first; x < stop; x++)
        sum += weights[count++] = weight_at((x - (centre - 0.5)) * by.shrink, interpolation);
    for (int i = 0; i < count; i++) weights[i] /= sum;
    count -= count > 1 && weights[count - 1] == 0;
    int blank = count > 1 && weights[0] == 0;
    return (Taps){first + blank, count - blank, weights + blank};
}

static bool make_weighted(Filter *filter, const Axis *axis, int count,
                          Interpolation interpolation) {
    double scale = (double)axis->length / axis->size, widen = MAX(scale, 1);
    Scale by = {scale, widen * (interpolation == BICUBIC ? 2 : 1), 1 / widen};
    size_t most = 2 * (size_t)by.radius + 4, size = axis->size;
    Taps *all = reserve(&filter->memory, size * (sizeof(Taps) + most * sizeof(double)) +
                                             count * (most / 2) * sizeof(Pair));
    if (!all) return false;
    double *weights = (double *)(all + size), largest = 0;
    filter->pairs = (Pair *)(weights + size * most);

    /* The precision depends on all the resized pixels, also on those that are cropped away. */
    int longest = 1;
    for (int pixel = 0; pixel < axis->size; pixel++) {
        Taps taps = all[pixel] =
            taps_of(pixel, axis->length, by, interpolation, weights + pixel * most);
        for (int i = 0; i < taps.count; i++) largest = MAX(largest, taps.weights[i]);
        longest = MAX(longest, taps.count);
    }
    int precision = 1;
    while (precision < MAX_PRECISION && rounded(largest * (2 << precision)) <= INT16_MAX)
        precision++;
    filter->precision = precision;
    filter->pairs_each = ceil_div(longest, 2);

    for (int j = 0; j < count; j++) {
        Taps taps = all[axis->first + j * axis->direction];
        Pair *pairs = filter->pairs + (size_t)j * filter->pairs_each;
        for (int i = 0; i < 2 * filter->pairs_each; i++) {
            int tap = MIN(i, taps.count - 1); /* spare places repeat the last, with no weight */
            int weight = rounded(taps.weights[tap] * (1 << precision));
            pairs[i / 2].at[i % 2] = taps.first + tap;
            pairs[i / 2].weights[i % 2] = i == tap ? weight : 0;
        }
    }
    return true;
}

static bool make_nearest(Filter *filter, const Axis *axis, int count) {
    if (!(filter->pairs = reserve(&filter->memory, count * sizeof(Pair)))) return false;
    filter->precision = 0;
    filter->pairs_each = 1;
    for (int j = 0; j < count; j++) {
        int64_t pixel = axis->first + j * axis->direction;
        int at = (2 * pixel + 1) * axis->length / (2 * axis->size);
        filter->pairs[j] = (Pair){.at = {at, at}};
    }
    return true;
}

bool make_filter(Filter *filter, const Axis *axis, int count, Interpolation interpolation) {
    bool copies = interpolation == NEAREST || axis->length == axis->size;
    if (!(copies ? make_nearest(filter, axis, count)
                 : make_weighted(filter, axis, count, interpolation)))
        return false;

    Pair *pairs = filter->pairs, *end = pairs + (size_t)count * filter->pairs_each;
    int least = axis->length, most = 0;
    for (Pair *pair = pairs; pair < end; pair++) {
        least = MIN(least, pair->at[0]);
        most = MAX(most, pair->at[1]);
    }
    filter->low = axis->step > 0 ? axis->start + least : axis->start - most;
    filter->high = filter->low + most - least + 1;
    for (Pair *pair = pairs; pair < end; pair++)
        for (int i = 0; i < 2; i++)
            pair->at[i] = axis->start + pair->at[i] * axis->step - filter->low;
    return true;
}

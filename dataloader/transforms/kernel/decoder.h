/* Decoding the part of a JPEG's scan that a box needs.
 *
 * Where a symbol starts is known only once the one before it is decoded, so a CPU that decodes one
 * scan mostly waits. `read_symbols` therefore takes turns at the scans of several images, with no
 * branch that depends on their data, and the CPU overlaps them.
 *
 * A decoder works through its scan in spans: runs of MCUs that are all kept, or all skipped. Its
 * `cursor` counts the span's coefficients, 64 to a block, and `table_at[cursor]` says which table
 * comes next. For a grey image and a span of two blocks that are kept:
 *
 *     cursor     0    1 ... 63   64   65 ... 127   128
 *     table_at   DC   AC    AC   DC   AC     AC    EMPTY
 *
 * A symbol moves the cursor on, at most to the start of the next block. The empty table knows no
 * code, so the one branch that is there for long codes also notices the end of a span. Blocks that
 * are skipped differ only in their tables, which pass over several symbols at once. */
#pragma once

#include "colour.h"
#include "huffman.h"
#include "idct.h"

enum {
    DECODERS = 4,     /* with more, x86-64 runs out of registers */
    SPAN_BLOCKS = 48, /* a whole number of MCUs of 1, 3, 4 or 6 blocks */
    SPAN = 64 * SPAN_BLOCKS,
    /* How far a span can read beyond a scan that ends too soon, before that is noticed. */
    OVERRUN = SPAN * MAX_SYMBOL_BITS / 8 + 16,
};
/* A decoder's tables. There is one of the first three kinds for each component. */
enum { DC = 0, AC = 3, SKIP = 6, EMPTY = 9, TABLE_COUNT };
/* A span ends where its half of `table_at` does, and starts as far before that as it must. */
enum { KEPT_END = SPAN, SKIPPED_END = 2 * SPAN + 64 };

typedef struct {
    uint16_t coefficients[SPAN];
    Symbol tables[TABLE_COUNT * TABLE_SIZE];
    uint16_t table_at[SKIPPED_END + 1];
    uint64_t position; /* the address of the next bit, in bits */
    size_t cursor;
    bool failed;

    Jpeg jpeg;
    Code codes[SKIP];
    uint16_t quantization[3][64], dc[3];
    int blocks; /* in an MCU */
    Planes planes;
    int mcu, span_mcus, interval; /* where the span starts, its length, its restart interval */
    bool keeps;
    uint8_t *scan;
    size_t *starts; /* of the intervals in `scan` */
    Buffer scan_memory, plane_memory;
} Decoder;

typedef struct {
    Decoder each[DECODERS];
    uint16_t place[SKIPPED_END + 1]; /* in `coefficients`, of the one before a cursor */
} Decoders;

static Decoders *new_decoders(void) {
    Decoders *decoders = calloc(1, sizeof *decoders);
    for (int k = 0; decoders && k < SPAN; k++) {
        decoders->place[KEPT_END - SPAN + k + 1] = k / 64 * 64 + ZIGZAG[k % 64];
        decoders->place[SKIPPED_END - SPAN + k + 1] = k / 64 * 64 + ZIGZAG[k % 64];
    }
    return decoders;
}

static void free_decoders(Decoders *decoders) {
    for (Decoder *d = decoders->each; d < decoders->each + DECODERS; d++) {
        free(d->scan_memory.data);
        free(d->plane_memory.data);
    }
    free(decoders);
}

static int component_of(const Decoder *d, int block) {
    return MAX(0, block - (d->blocks - d->jpeg.channels));
}

static bool make_tables(Decoder *d) {
    uint16_t kept[3][64], skipped[3][64];
    for (int c = 0; c < d->jpeg.channels; c++) {
        const Component *own = &d->jpeg.components[c];
        for (int k = 0; k < 64; k++) d->quantization[c][ZIGZAG[k]] = own->quantization[k];
        if (c && own->dc == own[-1].dc && own->ac == own[-1].ac) { /* as is usual for Cr */
            memcpy(kept[c], kept[c - 1], sizeof kept[c]);
            memcpy(skipped[c], skipped[c - 1], sizeof skipped[c]);
            continue;
        }
        Code *dc = &d->codes[DC + c], *ac = &d->codes[AC + c];
        if (!read_code(dc, own->dc, false) || !read_code(ac, own->ac, true)) return false;
        fill_table(dc, d->tables + (DC + c) * TABLE_SIZE);
        fill_table(ac, d->tables + (AC + c) * TABLE_SIZE);
        int tail = fill_skip_table(ac, d->tables + (SKIP + c) * TABLE_SIZE);
        for (int k = 0; k < 64; k++) {
            kept[c][k] = ((k ? AC : DC) + c) * TABLE_SIZE;
            skipped[c][k] = k && k + tail < 64 ? (SKIP + c) * TABLE_SIZE : kept[c][k];
        }
    }
    for (int block = 0; block < SPAN_BLOCKS; block++) {
        int c = component_of(d, block % d->blocks);
        memcpy(d->table_at + 64 * block, kept[c], sizeof kept[c]);
        memcpy(d->table_at + SKIPPED_END - SPAN + 64 * block, skipped[c], sizeof skipped[c]);
    }
    d->table_at[KEPT_END] = d->table_at[SKIPPED_END] = EMPTY * TABLE_SIZE;
    return true;
}

static bool copy_scan(Decoder *d) {
    const Jpeg *jpeg = &d->jpeg;
    int mcus = jpeg->mcus_across * jpeg->mcus_down, intervals = ceil_div(mcus, jpeg->interval);
    size_t size = jpeg->end - jpeg->scan, index = (intervals + 1) * sizeof(size_t);
    /* A block takes at least two bits. So a small file cannot make us take much memory. */
    if ((size_t)mcus * d->blocks > 4 * size) return false;
    if (!(d->starts = reserve(&d->scan_memory, index + size + OVERRUN))) return false;
    d->scan = (uint8_t *)d->starts + index;
    if (!unstuff(jpeg, d->scan, d->starts, intervals)) return false;
    memset(d->scan + d->starts[intervals], 0, OVERRUN);
    return true;
}

static bool make_planes(Decoder *d, Box box) {
    Planes *planes = &d->planes;
    Box mcus = planes->mcus = mcus_for(&d->jpeg, box);
    planes->strides[0] = 8 * mcus.width * d->jpeg.wide;
    planes->strides[1] = planes->strides[2] = 8 * mcus.width;
    size_t area = (size_t)64 * mcus.height * mcus.width; /* of one block for each MCU */
    size_t spare = VECTOR * (planes->strides[0] + 2); /* vectors read on, to the right and down */
    uint8_t *data = reserve(&d->plane_memory, area * d->blocks + spare);
    for (int c = 0; data && c < d->jpeg.channels; c++)
        planes->data[c] = data + (c ? area * (d->blocks - 3 + c) : 0);
    return data;
}

/* Gets ready to decode a box of `d->jpeg`. */
static bool start_decoder(Decoder *d, Box box) {
    d->blocks = d->jpeg.wide * d->jpeg.high + d->jpeg.channels - 1;
    d->mcu = 0;
    d->interval = -1;
    d->failed = false;
    return copy_scan(d) && make_tables(d) && make_planes(d, box);
}

/* False if the box is complete. */
static bool start_span(Decoder *d) {
    Box box = d->planes.mcus;
    int across = d->jpeg.mcus_across, interval = d->jpeg.interval;
    int y = d->mcu / across, x = d->mcu % across; /* they become those of the next MCU to keep */
    if (x >= box.left + box.width) y++, x = 0;
    if (y < box.top) y = box.top, x = 0;
    if (y >= box.top + box.height) return false;
    x = MAX(x, box.left);
    int wanted = y * across + x;

    if (wanted / interval != d->interval) { /* a restart needs nothing from before it */
        d->interval = wanted / interval;
        d->mcu = d->interval * interval;
        d->position = 8 * (uintptr_t)(d->scan + d->starts[d->interval]);
        memset(d->dc, 0, sizeof d->dc);
    }
    d->keeps = d->mcu == wanted;
    int count = d->keeps ? box.left + box.width - x : wanted - d->mcu;
    count = MIN(count, (d->interval + 1) * interval - d->mcu);
    d->span_mcus = MIN(count, SPAN_BLOCKS / d->blocks);
    int size = 64 * d->blocks * d->span_mcus;
    d->cursor = (d->keeps ? KEPT_END : SKIPPED_END) - size;
    if (d->keeps) memset(d->coefficients + d->cursor, 0, size * sizeof *d->coefficients);
    return true;
}

/* Turns the span that has been read into pixels. False if it was damaged. */
static bool finish_span(Decoder *d) {
    if (d->failed || d->position > 8 * (uintptr_t)(d->scan + d->starts[d->interval + 1]))
        return false;
    const Planes *planes = &d->planes;
    int count = d->span_mcus * d->blocks, wide = d->jpeg.wide, high = d->jpeg.high;
    const uint16_t *coefficients = d->coefficients + SPAN - 64 * count;
    int y = d->mcu / d->jpeg.mcus_across - planes->mcus.top;
    int x = d->mcu % d->jpeg.mcus_across - planes->mcus.left;
    d->mcu += d->span_mcus;

    /* Each DC value is coded as a change from the one before, so skipped blocks count too. */
    Block blocks[SPAN_BLOCKS];
    for (int n = 0, in_mcu = 0; n < count; n++, coefficients += 64) {
        int c = component_of(d, in_mcu);
        d->dc[c] += *coefficients;
        if (d->keeps) {
            int row = c ? y : y * high + in_mcu / 2, column = c ? x : x * wide + in_mcu % 2;
            uint8_t *out = planes->data[c] + 8 * (row * planes->strides[c] + column);
            blocks[n] =
                (Block){coefficients, d->quantization[c], d->dc[c], out, planes->strides[c]};
        }
        if (++in_mcu == d->blocks) in_mcu = 0, x++;
    }
    return !d->keeps || idct(blocks, count);
}

static bool span_is_read(const Decoder *d) {
    return d->failed || d->table_at[d->cursor] == EMPTY * TABLE_SIZE;
}

/* At least 57 bits from a position, at the top of the result. */
INLINE uint64_t peek(uint64_t position) {
    uint64_t bytes;
    memcpy(&bytes, (const void *)(uintptr_t)(position / 8), sizeof bytes);
    return __builtin_bswap64(bytes) << position % 8;
}

/* Applies the symbol at the top of `window`. The end of a block writes a zero to its last place,
 * and a run of zeros that is too long ends there too, as in libjpeg. */
INLINE void take(Decoder *d, const uint16_t *place, const Symbol *symbol, uint64_t window,
                 uint64_t *position, size_t *cursor) {
    *position += symbol->length;
    *cursor = MIN(*cursor + symbol->advance, (*cursor | 63) + 1);
    d->coefficients[place[*cursor]] = (window >> (64 - symbol->length)) + symbol->offset;
}

/* Reads on in the first `count` decoders, until one meets a code that its table lacks, and returns
 * that one. `count` is a constant, so that all their positions and cursors stay in registers. */
INLINE Decoder *read_short_codes(Decoders *decoders, int count) {
    uint64_t positions[DECODERS];
    size_t cursors[DECODERS];
    Decoder *stopped;
    UNROLLED for (int i = 0; i < count; i++) {
        positions[i] = decoders->each[i].position;
        cursors[i] = decoders->each[i].cursor;
    }
    for (;;) {
        UNROLLED for (int i = 0; i < count; i++) {
            Decoder *d = &decoders->each[i];
            uint64_t window = peek(positions[i]);
            const Symbol *symbol =
                &d->tables[d->table_at[cursors[i]] + (window >> (64 - LOOKUP_BITS))];
            if (__builtin_expect(!symbol->length, false)) {
                stopped = d;
                goto stop;
            }
            take(d, decoders->place, symbol, window, &positions[i], &cursors[i]);
        }
    }
stop:
    UNROLLED for (int i = 0; i < count; i++) {
        decoders->each[i].position = positions[i];
        decoders->each[i].cursor = cursors[i];
    }
    return stopped;
}

/* Reads on in the first `count` decoders, until one has read its span, and returns that one. */
static __attribute__((noinline)) Decoder *read_symbols(Decoders *decoders, int count) {
    for (;;) {
        Decoder *d = count == 4   ? read_short_codes(decoders, 4)
                     : count == 3 ? read_short_codes(decoders, 3)
                     : count == 2 ? read_short_codes(decoders, 2)
                                  : read_short_codes(decoders, 1);
        if (span_is_read(d)) return d;
        int table = d->table_at[d->cursor] / TABLE_SIZE;
        uint64_t window = peek(d->position);
        Symbol symbol = find_long(&d->codes[table < SKIP ? table : table - SKIP + AC], window);
        if ((d->failed = !symbol.length)) return d;
        take(d, decoders->place, &symbol, window, &d->position, &d->cursor);
    }
}

#include "jpeg.h"

const uint8_t ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

enum Marker {
    BASELINE_FRAME = 0xC0,
    EXTENDED_FRAME = 0xC1,
    HUFFMAN_TABLES = 0xC4,
    FIRST_RESTART = 0xD0,
    START_OF_IMAGE = 0xD8,
    END_OF_IMAGE = 0xD9,
    START_OF_SCAN = 0xDA,
    QUANTIZATION_TABLES = 0xDB,
    RESTART_INTERVAL = 0xDD,
    FIRST_APPLICATION = 0xE0,
    ADOBE = 0xEE,
    LAST_APPLICATION = 0xEF,
    COMMENT = 0xFE,
};
enum { TABLES = 4, LIBJPEG_MAX_SIDE = 65500 };

/* What the segments before the scan have defined. */
typedef struct {
    const uint8_t *frame; /* for each component: its id, its sampling, its quantization table */
    const uint8_t *quantization[TABLES], *huffman[2][TABLES];
    bool not_ycbcr;
} Defined;

static int big_endian(const uint8_t *at) { return at[0] << 8 | at[1]; }

static bool read_quantization(Defined *defined, const uint8_t *at, int size) {
    for (; size > 0; at += 65, size -= 65) {
        if (size < 65 || at[0] >= TABLES) return false; /* the upper bits mean 16-bit factors */
        defined->quantization[at[0]] = at + 1;
    }
    return true;
}

static bool read_huffman(Defined *defined, const uint8_t *at, int size) {
    while (size > 0) {
        if (size < 17) return false;
        int is_ac = at[0] >> 4, id = at[0] & 15, symbols = 0;
        for (int length = 1; length <= 16; length++) symbols += at[length];
        if (is_ac > 1 || id >= TABLES || symbols > 256 || 17 + symbols > size) return false;
        defined->huffman[is_ac][id] = at + 1;
        at += 17 + symbols;
        size -= 17 + symbols;
    }
    return true;
}

static bool read_frame(Jpeg *jpeg, Defined *defined, const uint8_t *at, int size) {
    if (defined->frame || size < 6 || at[0] != 8 || size != 6 + 3 * at[5]) return false;
    jpeg->height = big_endian(at + 1);
    jpeg->width = big_endian(at + 3);
    jpeg->channels = at[5];
    if (!jpeg->height || !jpeg->width || MAX(jpeg->height, jpeg->width) > LIBJPEG_MAX_SIDE)
        return false;
    if (jpeg->channels != 1 && jpeg->channels != 3) return false;

    const uint8_t *y = defined->frame = at + 6;
    if (y[1] != 0x11 && y[1] != 0x21 && y[1] != 0x22) return false;
    jpeg->wide = jpeg->high = 1; /* a lone component's sampling means nothing */
    if (jpeg->channels == 3) {
        const uint8_t *cb = y + 3, *cr = y + 6;
        if (cb[1] != 0x11 || cr[1] != 0x11) return false;
        if (y[0] == cb[0] || y[0] == cr[0] || cb[0] == cr[0]) return false;
        defined->not_ycbcr |= y[0] == 'R';
        jpeg->wide = y[1] >> 4;
        jpeg->high = y[1] & 15;
    }
    jpeg->mcus_across = ceil_div(jpeg->width, 8 * jpeg->wide);
    jpeg->mcus_down = ceil_div(jpeg->height, 8 * jpeg->high);
    return jpeg->wide == 1 || jpeg->width > 4; /* libjpeg upsamples narrower images another way */
}

static bool read_scan_header(Jpeg *jpeg, const Defined *defined, const uint8_t *at, int size) {
    if (!defined->frame || size != 4 + 2 * jpeg->channels || at[0] != jpeg->channels) return false;
    for (int c = 0; c < jpeg->channels; c++) {
        const uint8_t *in_frame = defined->frame + 3 * c, *in_scan = at + 1 + 2 * c;
        int quantization = in_frame[2], dc = in_scan[1] >> 4, ac = in_scan[1] & 15;
        if (in_scan[0] != in_frame[0] || MAX(quantization, MAX(dc, ac)) >= TABLES) return false;
        Component *component = &jpeg->components[c];
        component->quantization = defined->quantization[quantization];
        component->dc = defined->huffman[0][dc];
        component->ac = defined->huffman[1][ac];
        if (!component->quantization || !component->dc || !component->ac) return false;
    }
    if (!jpeg->interval) jpeg->interval = jpeg->mcus_across * jpeg->mcus_down;
    jpeg->scan = at + size;
    bool is_sequential = !memcmp(jpeg->scan - 3, "\0\x3f\0", 3); /* all bits of all coefficients */
    return is_sequential && !(jpeg->channels == 3 && defined->not_ycbcr);
}

static bool read_segment(Jpeg *jpeg, Defined *defined, int marker, const uint8_t *at, int size) {
    switch (marker) {
    case BASELINE_FRAME:
    case EXTENDED_FRAME: return read_frame(jpeg, defined, at, size);
    case QUANTIZATION_TABLES: return read_quantization(defined, at, size);
    case HUFFMAN_TABLES: return read_huffman(defined, at, size);
    case START_OF_SCAN: return read_scan_header(jpeg, defined, at, size);
    case RESTART_INTERVAL:
        if (size != 2) return false;
        jpeg->interval = big_endian(at);
        return true;
    case ADOBE:
        if (size < 12) return false;
        defined->not_ycbcr |= !memcmp(at, "Adobe", 5) && at[11] != 1;
        return true;
    case COMMENT: return true;
    default: return FIRST_APPLICATION <= marker && marker <= LAST_APPLICATION;
    }
}

bool read_header(Jpeg *jpeg, const uint8_t *file, size_t size) {
    *jpeg = (Jpeg){.end = file + size};
    Defined defined = {0};
    if (size < 2 || file[0] != 0xFF || file[1] != START_OF_IMAGE) return false;
    for (const uint8_t *at = file + 2; !jpeg->scan;) {
        if (jpeg->end - at < 4 || at[0] != 0xFF) return false;
        int length = big_endian(at + 2); /* it counts its own two bytes */
        if (length < 2 || length > jpeg->end - at - 2) return false;
        if (!read_segment(jpeg, &defined, at[1], at + 4, length - 2)) return false;
        at += 2 + length;
    }
    return true;
}

bool unstuff(const Jpeg *jpeg, uint8_t *out, size_t *starts, int intervals) {
    size_t size = starts[0] = 0;
    int ended = 0;
    for (const uint8_t *at = jpeg->scan, *escape; (escape = memchr(at, 0xFF, jpeg->end - at));) {
        memcpy(out + size, at, escape - at);
        size += escape - at;
        for (at = escape; at < jpeg->end && *at == 0xFF;) at++; /* a marker may be padded */
        if (at == jpeg->end) break;
        int marker = *at++;
        if (marker == 0 && at == escape + 2) {
            out[size++] = 0xFF;
            continue;
        }
        starts[++ended] = size;
        if (ended == intervals) return marker == END_OF_IMAGE;
        if (marker != FIRST_RESTART + (ended - 1) % 8) break;
    }
    return false;
}

#include "huffman.h"

enum { END_OF_BLOCK = 64, SIXTEEN_ZEROS = 0xF0 };

static Symbol meaning(int byte, int code, int code_length, bool is_ac) {
    int value_bits = byte & 15, zeros = byte >> 4;
    if (value_bits > (is_ac ? 10 : 11)) return (Symbol){0}; /* 8-bit images have no such values */
    bool ends = is_ac && !value_bits && byte != SIXTEEN_ZEROS;
    return (Symbol){code_length + value_bits, ends ? END_OF_BLOCK : zeros + 1,
                    -(code << value_bits)};
}

/* A value of n bits whose first is 0 stands for itself less 2^n - 1. */
static Symbol negative(Symbol symbol, int code_length) {
    if (symbol.length) symbol.offset -= (1 << (symbol.length - code_length)) - 1;
    return symbol;
}

bool read_code(Code *code, const uint8_t *definition, bool is_ac) {
    const uint8_t *counts = definition, *bytes = definition + 16;
    int count = 0, next = 0; /* codes count up, and gain a zero with each length */
    for (int length = 1; length <= 16; length++, next *= 2) {
        code->offsets[length] = count - next;
        for (int left = counts[length - 1]; left; left--, count++, next++) {
            if (!is_ac && bytes[count] > 15) return false;
            code->symbols[count] = meaning(bytes[count], next, length, is_ac);
            code->code_lengths[count] = length;
        }
        if (next >= 1 << length) return false; /* a code of all ones is not allowed either */
        code->limits[length] = next << (16 - length);
    }
    code->count = count;
    return true;
}

void fill_table(const Code *code, Symbol table[TABLE_SIZE]) {
    Symbol *entry = table;
    for (int n = 0; n < code->count && code->code_lengths[n] <= LOOKUP_BITS; n++) {
        Symbol above = code->symbols[n], below = negative(above, code->code_lengths[n]);
        int entries = TABLE_SIZE >> code->code_lengths[n];
        for (int i = 0; i < entries / 2; i++) entry[i] = below;
        for (int i = entries / 2; i < entries; i++) entry[i] = above;
        if (entries == 1 && above.length > LOOKUP_BITS) *entry = (Symbol){0};
        entry += entries;
    }
    memset(entry, 0, (table + TABLE_SIZE - entry) * sizeof *entry);
}

/* A table for so many bits is made from those for fewer: each entry is its first symbol, plus the
 * entry for the bits that are left after it. */
int fill_skip_table(const Code *code, Symbol table[TABLE_SIZE]) {
    Symbol smaller[TABLE_SIZE]; /* the table for n bits starts at 2^n */
    int lead[LOOKUP_BITS + 1];  /* the furthest that an entry advances before its last symbol */
    for (int bits = 1; bits <= LOOKUP_BITS; bits++) {
        Symbol *entry = bits < LOOKUP_BITS ? smaller + (1 << bits) : table;
        Symbol *end = entry + (1 << bits);
        lead[bits] = 0;
        for (int n = 0; n < code->count && code->code_lengths[n] <= bits; n++) {
            Symbol first = code->symbols[n];
            int entries = 1 << (bits - code->code_lengths[n]), left = bits - first.length;
            /* A long run of zeros is not followed further, so that no sum exceeds a byte. */
            if (!first.length || first.advance > 8 || left < code->code_lengths[0]) {
                for (int i = 0; i < entries; i++) entry[i] = first;
            } else {
                const Symbol *rest = smaller + (1 << left);
                for (int i = 0; i < 1 << left; i++)
                    entry[i] =
                        (Symbol){first.length + rest[i].length, first.advance + rest[i].advance, 0};
                for (int i = 1 << left; i < entries; i *= 2) /* the same for each of its values */
                    memcpy(entry + i, entry, i * sizeof *entry);
                lead[bits] = MAX(lead[bits], first.advance + lead[left]);
            }
            entry += entries;
        }
        memset(entry, 0, (end - entry) * sizeof *entry);
    }
    return lead[LOOKUP_BITS];
}

Symbol find_long(const Code *code, uint64_t window) {
    int top = window >> 48, length = LOOKUP_BITS;
    if (top < code->limits[LOOKUP_BITS - 1] || top >= code->limits[16]) return (Symbol){0};
    for (int shorter = LOOKUP_BITS; shorter < 16; shorter++) length += top >= code->limits[shorter];
    Symbol symbol = code->symbols[(top >> (16 - length)) + code->offsets[length]];
    return window << length >> 63 ? symbol : negative(symbol, length);
}

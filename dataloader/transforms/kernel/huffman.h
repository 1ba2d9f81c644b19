/* Tables that tell, from the next bits of a scan, what to do with them.
 *
 * A block is coded as symbols, each a Huffman code followed by some bits of a value. The first
 * gives its DC coefficient. Each other one gives an AC coefficient and the number of zeros before
 * it, or says that the rest of the block is zero. */
#pragma once

#include "kernel.h"

enum {
    LOOKUP_BITS = 10, /* 9 and 11 were slower on photos */
    TABLE_SIZE = 1 << LOOKUP_BITS,
    MAX_SYMBOL_BITS = 16 + 11,
};

typedef struct {
    uint8_t length;  /* the bits of the code and the value; 0 if there is no such code */
    uint8_t advance; /* by how many coefficients; 64 or more ends the block */
    uint16_t offset; /* those bits as a number, plus this, are the coefficient, modulo 2^16 */
} Symbol;

typedef struct {
    int count;
    Symbol symbols[256]; /* in the order of their codes, and for a positive value */
    uint8_t code_lengths[256];
    /* For each length: the first 16 bits that begin a longer code, and a code's place less it. */
    int limits[17], offsets[17];
} Code;

/* False if the definition, as a file has it, is no prefix code. */
bool read_code(Code *code, const uint8_t *definition, bool is_ac);

/* For each value of the next LOOKUP_BITS, the symbol; or none, unless they hold both its code and
 * its value's first bit, which is the sign. */
void fill_table(const Code *code, Symbol table[TABLE_SIZE]);

/* The same for blocks that are only passed over: an entry is the sum of all the AC symbols whose
 * codes lie within those bits. It would be wrong if the block ended before the last of them, so the
 * result says how many coefficients at the end of a block must use the ordinary table. */
int fill_skip_table(const Code *code, Symbol table[TABLE_SIZE]);

/* The symbol at the top of `window`, if a table has none for it. */
Symbol find_long(const Code *code, uint64_t window);

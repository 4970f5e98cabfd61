// Remembers what was worked out for each word: some 32-bit values, such as its ids. Its size is bounded.
#pragma once

#include "words.h"

enum { STEP = 256 };  // words that are looked up together, so that their cache misses overlap

typedef struct Entry Entry;

// All zeros is an empty table.
typedef struct {
    Entry *entries;
    int bits;         // of the number of entries
    uint32_t *spill;  // for the values that do not fit in an entry, and for long words
    size_t spilled, insertions;
} WordTable;

// Appends the values of a new word to `values`.
typedef struct {
    bool (*resolve)(void *context, Text word, Buffer *values);
    void *context;
} Resolver;

// Appends the values of `count` words from `first` on, which are at most a STEP. `ends` gets the size that `values`
// has after each of them.
bool look_up(WordTable *table, const Words *words, size_t first, size_t count, Resolver resolver, Buffer *values,
             size_t ends[STEP]);

void release_table(WordTable *table);

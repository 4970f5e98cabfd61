// Remembers what was worked out for each word: some 32-bit values, such as its ids. Its size is bounded.
#pragma once

#include "words.h"

// So many words are looked up together. Their cache misses overlap, and so do those of working out the new ones.
enum { STEP = 8192 };

typedef struct Entry Entry;
typedef struct Step Step;

// All zeros is an empty table.
typedef struct {
    Entry *entries;
    int bits;         // of the number of entries
    uint32_t *spill;  // for the values that do not fit in an entry, and for long words
    size_t spilled, insertions;
    Step *step;
    Buffer new_values;
} WordTable;

// Appends the values of some new words, none of which is empty. `ends` gets the size of `values` after each word.
typedef struct {
    bool (*resolve)(void *context, const Text *words, size_t count, Buffer *values, size_t *ends);
    void *context;
    bool gives_many;  // values for most words, which only tunes their copying
} Resolver;

// Appends the values of `count` words from `first` on, which are at most a STEP. Returns the size that `values` had
// before them and after each, in an array that lasts until the next call; or NULL if the resolver or memory failed.
const size_t *look_up(WordTable *table, const Words *words, size_t first, size_t count, Resolver resolver,
                      Buffer *values);

void release_table(WordTable *table);

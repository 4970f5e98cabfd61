// Runs of words, by the words' hashes: where some phrases occur, MinHash, and Jaccard similarity.
#pragma once

#include "buffer.h"

enum { BANDS = 16, MAX_ROWS = 8, SHINGLE_WORDS = 5 };

// The hashes of one text's words.
typedef struct {
    const uint64_t *items;
    size_t count;
} Hashes;

// As `take_text`, for a column of hashes.
static inline Hashes take_hashes(Column *column, size_t index) {
    Hashes hashes = {(const uint64_t *)column->bytes, (size_t)column->lengths[index]};
    column->bytes += hashes.count * sizeof(uint64_t);
    return hashes;
}

// A Bloom filter of some phrases, and of their beginnings from `anchor` words on. No phrase is shorter than that.
// It has 2^(64 - shift) cells, and at least two.
typedef struct {
    uint64_t *cells;
    unsigned shift;
    size_t anchor;
} PhraseFilter;

// Where a phrase with this hash may begin, counted in words through all the texts.
typedef struct {
    uint64_t start, hash;
} Occurrence;

// Returns the phrase's hash.
uint64_t add_phrase(PhraseFilter filter, Hashes phrase);

// Appends every occurrence of a phrase, and a few of none, in the order of their starts.
bool find_phrases(PhraseFilter filter, Column texts, bool avx2, Buffer *occurrences);

// Sets BANDS keys for each text, each from `rows` minima. Two texts of similarity J share one with a chance of J^rows.
bool hash_bands(Column texts, size_t rows, bool avx2, uint64_t *keys);

// Sets the Jaccard similarity of the shingles of each pair of texts. The columns have the same count.
bool compare_texts(Column ones, Column others, double *similarities);

// The first layer of a fastText classifier: the mean of the rows of a text's words, their character n-grams and its
// word n-grams. The word table keeps the sum of each word's rows.
#pragma once

#include "word_table.h"

typedef struct {
    uint32_t hash, number;  // of an entry, counted from 1
} Slot;

typedef struct {
    Column entries;  // of the dictionary: the words, and then the labels
    size_t word_count;
    const uint8_t *rows;  // floats, not aligned: a row for each word, and then those of the n-grams
    size_t row_count, dimension;
    const int32_t *kept_buckets;  // each bucket's n-gram row or -1, if the model is pruned, and otherwise NULL
    uint32_t buckets, min_characters, max_characters, max_words;

    Text *spellings;  // of the entries
    Slot *slots;      // a hash table of them
    size_t slot_count;
    uint8_t *has_row;  // a bit for each bucket. Unlike `kept_buckets`, these stay in the cache
    uint8_t cuts[BYTE_PAIRS];
    WordTable table;
    Words words;
    Buffer records, bracketed, hashes, ngrams;
} Embedder;

// Starts an embedder that is all zeros but for its first group of members.
bool start_embedder(Embedder *embedder);

// Writes `dimension` floats for the first `max_characters` of each text. They are NaN if that has no row.
bool embed_texts(Embedder *embedder, Column texts, size_t max_characters, float *means);

void release_embedder(Embedder *embedder);

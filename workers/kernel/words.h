// Texts that are cut into words, and wait to be looked up.
#pragma once

#include "buffer.h"
#include "vocabulary.h"

// The words lie back to back in `text`, and at least a WINDOW of readable bytes follows them.
typedef struct {
    Buffer text;
    Buffer bounds;  // uint32: 0, and then the end of each word
} Words;

static inline size_t count_of(const Words *words) { return words->bounds.size / sizeof(uint32_t) - 1; }

bool clear_words(Words *words);

bool add_word(Words *words, Text word);

// Adds the words of a text, by the vocabulary's `splitter` and its `classes` or `cuts`.
bool add_words(Words *words, Text text, const Vocabulary *vocabulary, bool avx2);

void release_words(Words *words);

// The models, each of which appends ids. `scratch` is memory for them to use.
#pragma once

#include "buffer.h"
#include "vocabulary.h"

// `ends` gets the size of `ids` after each word.
bool encode_bpe(const Vocabulary *vocabulary, const Text *words, size_t count, Buffer *ids, size_t *ends,
                Buffer *scratch, bool avx2);

bool encode_word_piece(const Vocabulary *vocabulary, Text word, Buffer *ids);

bool encode_unigram(const Vocabulary *vocabulary, Text word, Buffer *ids, Buffer *scratch);

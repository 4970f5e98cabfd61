// The models, each of which appends the ids of one word. `scratch` is memory for them to use.
#pragma once

#include "buffer.h"
#include "vocabulary.h"

bool encode_bpe(const Vocabulary *vocabulary, Text word, Buffer *ids, Buffer *scratch, bool avx2);

bool encode_word_piece(const Vocabulary *vocabulary, Text word, Buffer *ids);

bool encode_unigram(const Vocabulary *vocabulary, Text word, Buffer *ids, Buffer *scratch);

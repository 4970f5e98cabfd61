// Turns texts into ids, in the steps of the `tokenizers` library:
//
// raw added tokens ─▶ normalizer ─▶ normalized added tokens ─▶ words ─▶ word table ─▶ model, for a new word
#pragma once

#include "added_tokens.h"
#include "word_table.h"

typedef enum { FAILED, DONE, DOUBTFUL } Status;  // for DOUBTFUL, the reference has to encode some text

// A function in Python from bytes to bytes. It appends its result, or returns false with an exception set.
typedef struct {
    bool (*call)(void *function, Text argument, Buffer *result);
    void *function;
} Callback;

typedef struct {
    bool parse_special, avx2;
    Callback normalize;  // a segment
    Callback spell;      // a word, with a space before each of its parts; or for ASK_PYTHON, give its ids
} Request;

typedef struct {
    Vocabulary vocabulary;
    Finder raw_tokens, normalized_tokens, special_tokens;
    WordTable table;
    Words words;
    Request request;
    Buffer normalized, spelled, scratch;
    Buffer ids;  // of the last call
} Encoder;

// Starts an encoder that is all zeros but for its vocabulary.
void start_encoder(Encoder *encoder);

// Fills `encoder->ids`, and writes how many of them each text has.
Status encode_texts(Encoder *encoder, Column texts, Request request, int64_t *lengths);

// Writes how many special tokens' strings each text has.
void count_special_strings(const Encoder *encoder, Column texts, int64_t *counts);

void release_encoder(Encoder *encoder);

// Ids back into bytes.
#pragma once

#include "text.h"

enum { SPELLING_BLOCK = 16 };

// Token `id` is the bytes from `offsets[id]` to `offsets[id + 1]`. The last stands for every id that is out of range.
// SPELLING_BLOCK more bytes can be read after it.
typedef struct {
    const uint8_t *bytes;
    const uint32_t *offsets;
    uint32_t last;
} Spellings;

static inline Text spelling_of(Spellings spellings, uint32_t id) {
    const uint32_t *offsets = spellings.offsets + (id < spellings.last ? id : spellings.last);
    return (Text){spellings.bytes + offsets[0], offsets[1] - offsets[0]};
}

// Sets the size of each list's text, and returns their sum.
static inline size_t measure_texts(Spellings spellings, Column lists, int64_t *sizes) {
    const uint32_t *id = (const uint32_t *)lists.bytes;
    size_t total = 0;
    for (size_t index = 0; index < lists.count; index++) {
        size_t size = 0;
        for (int64_t left = lists.lengths[index]; left; left--) size += spelling_of(spellings, *id++).size;
        sizes[index] = (int64_t)size;
        total += size;
    }
    return total;
}

// Writes the texts, whose sizes add up to `total`. It copies whole blocks, so it needs room for one more.
static inline void decode_texts(Spellings spellings, Column lists, uint8_t *texts, size_t total) {
    const uint32_t *id = (const uint32_t *)lists.bytes;
    for (uint8_t *end = texts + total; texts < end;) {
        Text token = spelling_of(spellings, *id++);
        memcpy(texts, token.bytes, SPELLING_BLOCK);
        if (token.size > SPELLING_BLOCK) memcpy(texts, token.bytes, token.size);
        texts += token.size;
    }
}

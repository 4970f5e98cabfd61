// Folds text into words that have no letter case, punctuation or spacing, and hashes those.
#pragma once

#include "buffer.h"

// A LONE_LETTER is a word by itself. A MARK belongs to the letter before it.
typedef enum { SEPARATOR, WORD_LETTER, LONE_LETTER, MARK } FoldedKind;

// A character of folded text.
typedef struct {
    uint8_t bytes[4], size, kind, combining_class, unused;
} Folded;

// Code point `c` becomes the `characters` from `firsts[c]` to `firsts[c + 1]`. One past the table is a separator.
typedef struct {
    const uint32_t *firsts;
    size_t code_points;
    const Folded *characters;
    size_t character_count;
    bool avx2;
} Folding;

// Each of these appends something about one text to `result`. The caller keeps `scratch` from one text to the next.
typedef bool FoldingJob(const Folding *folding, Text text, Buffer *scratch, Buffer *result);

// Its words as UTF-8, with some spaces around each.
FoldingJob append_folded;
// A uint64 for each word. The lowest bit tells whether the word begins with a digit.
FoldingJob append_word_hashes;
// A uint32 for each word: where in the text it begins.
FoldingJob append_word_starts;

#include "words.h"

#include "ascii_cuts.h"

// Each of these writes the ends of a text's words, counted from `offset` before the text, and returns where it stopped.

static uint32_t *cut_by_pairs(Text text, const uint8_t *cuts, size_t offset, uint32_t *bound) {
    for (size_t at = 1; at < text.size; at++) {
        *bound = (uint32_t)(offset + at);
        bound += cuts[pair_at(text.bytes + at - 1)] & 1;
    }
    *bound = (uint32_t)(offset + text.size);
    return bound + 1;
}

// Writes in groups, and so past the last cut: a loop that stopped there would be mispredicted for every window.
static inline uint32_t *write_cuts(uint64_t cuts, size_t offset, uint32_t *bound) {
    uint32_t *end = bound + __builtin_popcountll(cuts);
    for (int group = 16; bound < end; group = 8) {
        for (int i = 0; i < group; i++, cuts &= cuts - 1)
            *bound++ = (uint32_t)(offset + first_bit(cuts | UINT64_C(1) << 63));
    }
    return end;
}

static inline uint32_t *cut_by_pattern(Matcher matcher, size_t offset, uint32_t *bound, bool avx2) {
    size_t size = matcher.text.size;
    for (size_t at = 0; at < size;) {
        AsciiCuts found = ascii_cuts((Matcher){slice(matcher.text, at, size), matcher.classes, matcher.splitter}, avx2);
        size_t last_hard = at + last_bit(found.hard | 1);
        bound = write_cuts(found.cuts, offset + at, bound);
        at += last_bit(found.cuts | 1);
        while (at <= last_hard && at < size) {
            at = word_end(matcher, at);
            *bound++ = (uint32_t)(offset + at);
        }
    }
    return bound;
}

FOR_AVX2 static uint32_t *cut_with_avx2(Matcher matcher, size_t offset, uint32_t *bound) {
    return cut_by_pattern(matcher, offset, bound, true);
}

FOR_ANY_CPU static uint32_t *cut_portably(Matcher matcher, size_t offset, uint32_t *bound) {
    return cut_by_pattern(matcher, offset, bound, false);
}

static bool append_padded(Buffer *buffer, Text text) {
    if (text.size > UINT32_MAX - buffer->size || !reserve(buffer, text.size + WINDOW)) return false;
    memcpy(end_of(buffer), text.bytes, text.size);
    buffer->size += text.size;
    memset(end_of(buffer), 0, WINDOW);
    return true;
}

bool clear_words(Words *words) {
    recycle(&words->text);
    recycle(&words->bounds);
    return append_32(&words->bounds, 0);
}

bool add_word(Words *words, Text word) {
    return append_padded(&words->text, word) && append_32(&words->bounds, (uint32_t)words->text.size);
}

bool add_words(Words *words, Text text, const Vocabulary *vocabulary, bool avx2) {
    if (!text.size) return true;
    size_t offset = words->text.size;
    if (!append_padded(&words->text, text) || !reserve(&words->bounds, (text.size + WINDOW) * sizeof(uint32_t)))
        return false;
    Matcher matcher = {{words->text.bytes + offset, text.size}, vocabulary->classes, (Splitter)vocabulary->splitter};
    uint32_t *bound = end_of(&words->bounds);
    if (matcher.splitter == BY_PAIRS) {
        bound = cut_by_pairs(matcher.text, vocabulary->cuts, offset, bound);
    } else {
        bound = (avx2 ? cut_with_avx2 : cut_portably)(matcher, offset, bound);
    }
    set_end(&words->bounds, bound);
    return true;
}

void release_words(Words *words) {
    release(&words->text);
    release(&words->bounds);
}

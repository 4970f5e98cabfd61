// Unigram: the tokens with the highest sum of scores, by Viterbi's algorithm.
//
// Sums of doubles round, and ties are common in runs such as `-----`. So this adds and compares in the order in which
// the `tokenizers` library does, and the first of equal sums stays.
#include "models.h"

// The best way to spell the word up to some byte, by its last token. `size` is 0 until there is one.
typedef struct {
    double score;
    uint32_t id, size;
} Path;

static inline void offer(Path *paths, size_t at, size_t size, uint32_t id, double score) {
    Path path = {paths[at].score + score, id, (uint32_t)size}, *best = paths + at + size;
    if (!best->size || path.score > best->score) *best = path;
}

bool encode_unigram(const Vocabulary *vocabulary, Text word, Buffer *ids, Buffer *scratch) {
    if (!reserve(scratch, (word.size + 1) * sizeof(Path)) || !reserve(ids, word.size * sizeof(uint32_t))) return false;
    Path *paths = memset(scratch->bytes, 0, (word.size + 1) * sizeof(Path));
    for (size_t at = 0, size; at < word.size; at += size) {
        size = character_at(word, at).size;
        bool is_token = false;
        for (Walk walk = {.node = WORD_TOKENS}; next_token(&vocabulary->trie, slice(word, at, word.size), &walk);) {
            if (walk.token >= vocabulary->score_count) continue;
            offer(paths, at, walk.size, walk.token, vocabulary->scores[walk.token]);
            is_token |= walk.size == size;
        }
        if (!is_token) offer(paths, at, size, vocabulary->unknown_id, vocabulary->unknown_score);
    }

    // Every character's start has a path, and each path starts at one. Unknown characters in a row share one id.
    uint32_t *first = end_of(ids), *end = first + word.size, *id = end;
    for (size_t at = word.size; at; at -= paths[at].size)
        if (paths[at].id != vocabulary->unknown_id || id == end || *id != paths[at].id) *--id = paths[at].id;
    memmove(first, id, (size_t)(end - id) * sizeof *id);
    set_end(ids, first + (end - id));
    return true;
}

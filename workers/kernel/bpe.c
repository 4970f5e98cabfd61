// BPE: of a word's neighbouring parts, join the pair of the lowest rank, and the leftmost of those, until none has one.
//
// Each merge waits for two look-ups that mostly miss the cache. So many words take turns, and their waits overlap.
#include "models.h"
#include "window.h"

enum {
    GROUP = 256,  // words that take turns
    PLACE_BITS = 7,
    MAX_SHORT_PARTS = (1 << PLACE_BITS) - 2,
    LANES = 16,
};

// A word's parts are a linked list from 1 on, with NO_ID at either end. No pair with that has a rank.
typedef struct {
    uint32_t id, before, after;
} Part;

typedef struct {
    Part *parts;
    // A key is a pair's rank and then its place, so the least key is the next merge. They fill whole LANES.
    uint32_t *keys;
    uint32_t count, at, rank;
    const uint64_t *slots[2];  // of the pairs that the last merge has made
} Merging;

static inline size_t cells_for(size_t part_count) { return (part_count + 2 + LANES - 1) / LANES * LANES; }

static inline Part *add_part(Part *parts, Part *last, uint32_t id) {
    uint32_t before = (uint32_t)(last - parts);
    last[1] = (Part){id, before, before + 2};
    return last + 1;
}

// A character that is no token falls back on its bytes, and a byte that is none is dropped. Returns how many parts.
static inline uint32_t link_parts(const Vocabulary *vocabulary, Text word, Part *parts) {
    Part *last = parts;
    *last = (Part){NO_ID, 0, 1};
    for (size_t at = 0; at < word.size;) {
        Character character = vocabulary->model == CHARACTER_BPE ? character_at(word, at) : (Character){0, 1};
        uint32_t id = character.size > 1 ? value_of_pair(vocabulary->character_ids, character.code_point, 0) : NO_VALUE;
        at += id == NO_VALUE ? 1 : character.size;
        if (id == NO_VALUE) id = vocabulary->byte_ids[word.bytes[at - 1]];
        if (id != NO_ID) last = add_part(parts, last, id);
    }
    add_part(parts, last, NO_ID);
    return (uint32_t)(last - parts);
}

static inline uint64_t pair_key_at(const Part *parts, uint32_t at) {
    return pair_key(parts[at].id, parts[parts[at].after].id);
}

static inline uint32_t rank_at(const Vocabulary *vocabulary, const Part *parts, uint32_t at) {
    return value_of_pair(vocabulary->ranks, parts[at].id, parts[parts[at].after].id);
}

// The last two conditions always hold, unless the table of ranks is damaged.
static inline bool can_join(const Vocabulary *vocabulary, const Merging *word) {
    return (word->rank < vocabulary->merges) & (word->at != 0) & (word->parts[word->at].after <= word->count);
}

// Joins a part with the next one, and returns the place of that.
static inline uint32_t join(const Vocabulary *vocabulary, const Merging *word) {
    Part *parts = word->parts;
    uint32_t gone = parts[word->at].after;
    parts[word->at].id = vocabulary->merged_ids[word->rank];
    parts[word->at].after = parts[gone].after;
    parts[parts[gone].after].before = word->at;
    return gone;
}

// Node `n` of the tree holds the lesser of nodes `2n` and `2n + 1`. The keys are its leaves, and node 1 is the least.
static void set_leaf(uint64_t *tree, size_t leaves, uint32_t at, uint64_t rank) {
    size_t node = leaves + at;
    for (uint64_t key = tree[node] = rank << 32 | at; node > 1; node /= 2) {
        key = key < tree[node ^ 1] ? key : tree[node ^ 1];
        if (tree[node / 2] == key) break;
        tree[node / 2] = key;
    }
}

// Merges a long word on its own, in n log n, with its keys in a tournament tree.
static bool merge_long(const Vocabulary *vocabulary, Merging *word) {
    size_t leaves = (size_t)word->count + 2;
    uint64_t *tree = malloc(2 * leaves * sizeof *tree);
    if (!tree) return false;
    memset(tree, 0xFF, 2 * leaves * sizeof *tree);
    for (uint32_t at = 1; at <= word->count; at++) set_leaf(tree, leaves, at, rank_at(vocabulary, word->parts, at));
    for (;;) {
        word->at = (uint32_t)tree[1];
        word->rank = (uint32_t)(tree[1] >> 32);
        if (!can_join(vocabulary, word)) break;
        uint32_t before = word->parts[word->at].before;
        set_leaf(tree, leaves, join(vocabulary, word), UINT32_MAX);
        set_leaf(tree, leaves, before, rank_at(vocabulary, word->parts, before));
        set_leaf(tree, leaves, word->at, rank_at(vocabulary, word->parts, word->at));
    }
    free(tree);
    return true;
}

static inline void set_first_keys(const Vocabulary *vocabulary, Merging *word, Text text) {
    for (size_t cell = 0; cell < cells_for(word->count); cell += LANES)
        for (uint32_t lane = 0; lane < LANES; lane++) word->keys[cell + lane] = (uint32_t)NO_VALUE << PLACE_BITS;
    bool are_bytes = word->count == text.size;
    for (uint32_t at = 1; at < word->count; at++) {
        uint32_t rank = are_bytes ? vocabulary->byte_pair_ranks[pair_at(text.bytes + at - 1)]
                                  : rank_at(vocabulary, word->parts, at);
        word->keys[at] = rank << PLACE_BITS | at;
    }
}

static inline uint32_t least_key(const Merging *word) {
    uint32_t least = UINT32_MAX;
    const uint32_t *block = word->keys, *end = block + cells_for(word->count);
    do {
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) least = block[lane] < least ? block[lane] : least;
    } while ((block += LANES) < end);
    return least;
}

// In each round, every word that is not done makes one merge. Each loop asks for the memory that the next one needs.
static inline void merge_in_turns(const Vocabulary *vocabulary, Merging **words, size_t count) {
    while (count) {
        size_t left = 0;
        for (size_t n = 0; n < count; n++) {
            Merging *word = words[left] = words[n];
            uint32_t least = least_key(word);
            word->at = least % (1 << PLACE_BITS);
            word->rank = least >> PLACE_BITS;
            left += can_join(vocabulary, word);
            __builtin_prefetch((const void *)((uintptr_t)vocabulary->merged_ids + word->rank * sizeof(uint32_t)));
        }
        count = left;
        for (size_t n = 0; n < count; n++) {
            Merging *word = words[n];
            word->keys[join(vocabulary, word)] = (uint32_t)NO_VALUE << PLACE_BITS;
            uint32_t places[] = {word->parts[word->at].before, word->at};
            for (int side = 0; side < 2; side++) {
                word->slots[side] = slot_for(vocabulary->ranks, pair_key_at(word->parts, places[side]));
                __builtin_prefetch(word->slots[side]);
            }
        }
        for (size_t n = 0; n < count; n++) {
            Merging *word = words[n];
            uint32_t places[] = {word->parts[word->at].before, word->at};
            for (int side = 0; side < 2; side++) {
                uint32_t rank = value_in(*word->slots[side], pair_key_at(word->parts, places[side]));
                word->keys[places[side]] = rank << PLACE_BITS | places[side];
            }
        }
    }
}

static inline bool merge_group(const Vocabulary *vocabulary, const Text *texts, size_t count, Buffer *ids, size_t *ends,
                               Buffer *scratch) {
    size_t cells = 0, short_count = 0;
    for (size_t n = 0; n < count; n++) cells += cells_for(texts[n].size);
    if (!reserve(scratch, cells * (sizeof(uint32_t) + sizeof(Part))) || !reserve(ids, cells * sizeof(uint32_t)))
        return false;
    uint32_t *keys = (uint32_t *)scratch->bytes;
    Part *parts = (Part *)(keys + cells);

    Merging words[GROUP], *short_words[GROUP];
    for (size_t n = 0; n < count; n++) {
        Merging *word = words + n;
        *word = (Merging){.parts = parts, .keys = keys, .count = link_parts(vocabulary, texts[n], parts)};
        parts += word->count + 2;
        Walk whole = longest_token(&vocabulary->trie, WORD_TOKENS, texts[n]);
        if (whole.size == texts[n].size) {
            word->parts[1] = (Part){whole.token, 0, 2};
            word->count = 1;
        } else if (word->count <= MAX_SHORT_PARTS) {
            set_first_keys(vocabulary, short_words[short_count++] = word, texts[n]);
            keys += cells_for(word->count);
        } else if (!merge_long(vocabulary, word)) {
            return false;
        }
    }
    merge_in_turns(vocabulary, short_words, short_count);

    uint32_t *id = end_of(ids);
    for (size_t n = 0; n < count; n++) {
        for (uint32_t at = 1; at <= words[n].count; at = words[n].parts[at].after) *id++ = words[n].parts[at].id;
        set_end(ids, id);
        ends[n] = ids->size;
    }
    return true;
}

FOR_AVX2 static bool merge_with_avx2(const Vocabulary *vocabulary, const Text *texts, size_t count, Buffer *ids,
                                     size_t *ends, Buffer *scratch) {
    return merge_group(vocabulary, texts, count, ids, ends, scratch);
}

bool encode_bpe(const Vocabulary *vocabulary, const Text *words, size_t count, Buffer *ids, size_t *ends,
                Buffer *scratch, bool avx2) {
    for (size_t first = 0; first < count; first += GROUP) {
        size_t some = count - first < GROUP ? count - first : GROUP;
        if (!(avx2 ? merge_with_avx2 : merge_group)(vocabulary, words + first, some, ids, ends + first, scratch))
            return false;
    }
    return true;
}

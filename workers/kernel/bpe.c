// BPE: of a word's neighbouring parts, join the pair of the lowest rank, and the leftmost of those, until none has one.
#include "models.h"
#include "window.h"

enum { PLACE_BITS = 7, MAX_SHORT_PARTS = (1 << PLACE_BITS) - 2, LANES = 16 };

// The parts are a linked list from 1 on, with NO_ID at either end. No pair with that has a rank.
typedef struct {
    uint32_t id, before, after;
} Part;

static inline void link_parts(Part *parts, const uint32_t *ids, uint32_t count) {
    parts[0] = (Part){NO_ID, 0, 1};
    for (uint32_t at = 1; at <= count; at++) parts[at] = (Part){ids[at - 1], at - 1, at + 1};
    parts[count + 1] = (Part){NO_ID, count, count + 1};
}

static inline uint32_t rank_at(const Vocabulary *vocabulary, const Part *parts, uint32_t at) {
    return value_of_pair(vocabulary->ranks, parts[at].id, parts[parts[at].after].id);
}

// Joins a part with the next one, and returns the place of that.
static inline uint32_t join(Part *parts, uint32_t at, uint32_t merged_id) {
    uint32_t gone = parts[at].after;
    parts[at].id = merged_id;
    parts[at].after = parts[gone].after;
    parts[parts[gone].after].before = at;
    return gone;
}

static inline bool can_join(const Vocabulary *vocabulary, const Part *parts, uint32_t count, uint32_t at,
                            uint64_t rank) {
    return rank < vocabulary->merges && at && parts[at].after <= count;
}

static inline uint32_t *write_ids(const Part *parts, uint32_t count, uint32_t *id) {
    for (uint32_t at = 1; at <= count; at = parts[at].after) *id++ = parts[at].id;
    return id;
}

// A key is a pair's rank and then its place, so the least key is the next merge. Finding it takes a few vector
// instructions. `bytes` are the parts, if each is one byte.
static inline uint32_t *merge_short(const Vocabulary *vocabulary, uint32_t *ids, uint32_t count, const uint8_t *bytes) {
    Part parts[MAX_SHORT_PARTS + 2];
    uint32_t keys[MAX_SHORT_PARTS + 2], used = (count + LANES) / LANES * LANES;
    link_parts(parts, ids, count);
    for (uint32_t block = 0; block < used; block += LANES) memset(keys + block, 0xFF, LANES * sizeof *keys);
    for (uint32_t at = 1; at < count; at++) {
        uint32_t rank = bytes ? vocabulary->byte_pair_ranks[pair_at(bytes + at - 1)] : rank_at(vocabulary, parts, at);
        keys[at] = rank << PLACE_BITS | at;
    }
    for (;;) {
        uint32_t least = UINT32_MAX;
        for (const uint32_t *block = keys; block < keys + used; block += LANES)
            for (int lane = 0; lane < LANES; lane++) least = block[lane] < least ? block[lane] : least;
        uint32_t at = least % (1 << PLACE_BITS), rank = least >> PLACE_BITS;
        if (!can_join(vocabulary, parts, count, at, rank)) return write_ids(parts, count, ids);
        uint32_t before = parts[at].before;
        keys[join(parts, at, vocabulary->merged_ids[rank])] = UINT32_MAX;
        keys[before] = rank_at(vocabulary, parts, before) << PLACE_BITS | before;
        keys[at] = rank_at(vocabulary, parts, at) << PLACE_BITS | at;
    }
}

// Node `n` of the tree holds the lesser of nodes `2n` and `2n + 1`. The keys are its leaves, and node 1 is the least.
static void set_key(uint64_t *tree, size_t leaves, uint32_t at, uint64_t rank) {
    size_t node = leaves + at;
    for (uint64_t key = tree[node] = rank << 32 | at; node > 1; node /= 2) {
        key = key < tree[node ^ 1] ? key : tree[node ^ 1];
        if (tree[node / 2] == key) break;
        tree[node / 2] = key;
    }
}

// The same in n log n, with the keys in a tournament tree. Returns NULL if memory runs out.
static uint32_t *merge_long(const Vocabulary *vocabulary, uint32_t *ids, uint32_t count, Buffer *scratch) {
    size_t leaves = (size_t)count + 2;
    if (!reserve(scratch, leaves * (2 * sizeof(uint64_t) + sizeof(Part)))) return NULL;
    uint64_t *tree = memset(scratch->bytes, 0xFF, 2 * leaves * sizeof *tree);
    Part *parts = (Part *)(tree + 2 * leaves);
    link_parts(parts, ids, count);
    for (uint32_t at = 1; at < count; at++) set_key(tree, leaves, at, rank_at(vocabulary, parts, at));
    for (;;) {
        uint32_t at = (uint32_t)tree[1], rank = (uint32_t)(tree[1] >> 32);
        if (!can_join(vocabulary, parts, count, at, rank)) return write_ids(parts, count, ids);
        uint32_t before = parts[at].before;
        set_key(tree, leaves, join(parts, at, vocabulary->merged_ids[rank]), UINT32_MAX);
        set_key(tree, leaves, before, rank_at(vocabulary, parts, before));
        set_key(tree, leaves, at, rank_at(vocabulary, parts, at));
    }
}

static inline uint32_t *write_byte_ids(const Vocabulary *vocabulary, Text text, uint32_t *id) {
    for (size_t at = 0; at < text.size; at++) {
        *id = vocabulary->byte_ids[text.bytes[at]];
        id += *id != NO_ID;
    }
    return id;
}

// A character that is no token falls back on its bytes.
static inline uint32_t *write_character_ids(const Vocabulary *vocabulary, Text word, uint32_t *id) {
    for (size_t at = 0; at < word.size;) {
        Character character = character_at(word, at);
        *id = character.size > 1 ? value_of_pair(vocabulary->character_ids, character.code_point, 0) : NO_VALUE;
        id = *id != NO_VALUE ? id + 1 : write_byte_ids(vocabulary, slice(word, at, at + character.size), id);
        at += character.size;
    }
    return id;
}

static inline bool merge(const Vocabulary *vocabulary, Text word, Buffer *ids, Buffer *scratch) {
    Walk whole = longest_token(&vocabulary->trie, WORD_TOKENS, word);
    if (whole.size == word.size) return append_32(ids, whole.token);
    if (word.size > INT32_MAX || !reserve(ids, word.size * sizeof(uint32_t))) return false;
    uint32_t *first = end_of(ids);
    uint32_t *end = (vocabulary->model == BYTE_BPE ? write_byte_ids : write_character_ids)(vocabulary, word, first);
    uint32_t count = (uint32_t)(end - first);
    if (count > MAX_SHORT_PARTS) {
        end = merge_long(vocabulary, first, count, scratch);
    } else {
        end = merge_short(vocabulary, first, count,
                          count == word.size && vocabulary->model == BYTE_BPE ? word.bytes : NULL);
    }
    if (end) set_end(ids, end);
    return end;
}

FOR_AVX2 static bool merge_with_avx2(const Vocabulary *vocabulary, Text word, Buffer *ids, Buffer *scratch) {
    return merge(vocabulary, word, ids, scratch);
}

bool encode_bpe(const Vocabulary *vocabulary, Text word, Buffer *ids, Buffer *scratch, bool avx2) {
    return (avx2 ? merge_with_avx2 : merge)(vocabulary, word, ids, scratch);
}

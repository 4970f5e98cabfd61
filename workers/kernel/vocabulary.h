// A prepared vocabulary: the tables that `tables.py` makes, and how each is looked up.
//
// The tables come from a file, so no value in one is trusted. Whatever is used as an index is compared with a count.
#pragma once

#include "text.h"

enum {
    ID_BITS = 21,
    NO_ID = (1 << ID_BITS) - 1,
    VALUE_BITS = 22,
    NO_VALUE = (1 << VALUE_BITS) - 1,
};

// Maps two ids to a value, by perfect hashing. A pair's bucket has a seed, chosen so that no two pairs share a slot.
// A slot holds the pair and the value.
typedef struct {
    const uint16_t *seeds;
    const uint64_t *slots;
    size_t buckets, slot_count;  // from 1 to 2 ** 32
} PairTable;

static inline uint64_t pair_key(uint32_t left, uint32_t right) { return (uint64_t)left << ID_BITS | right; }

static inline const uint64_t *slot_for(PairTable table, uint64_t key) {
    uint64_t hash = key * 0x9E3779B97F4A7C15, seed = table.seeds[(hash >> 32) * table.buckets >> 32];
    return table.slots + (((hash ^ seed * 0x9E3779B97F4A7C15) * 0xC2B2AE3D27D4EB4F >> 32) * table.slot_count >> 32);
}

// Only the pair's own slot loses all of its upper bits here.
static inline uint32_t value_in(uint64_t slot, uint64_t key) {
    uint64_t value = slot ^ key << VALUE_BITS;
    return (uint32_t)(value < NO_VALUE ? value : NO_VALUE);
}

static inline uint32_t value_of_pair(PairTable table, uint32_t left, uint32_t right) {
    return value_in(*slot_for(table, pair_key(left, right)), pair_key(left, right));
}

// The tries share their nodes' numbers, of which the first few are these roots.
typedef enum {
    RAW_ADDED_TOKENS,         // looked for before a text is normalized
    NORMALIZED_ADDED_TOKENS,  // and after
    SPECIAL_TOKENS,
    WORD_TOKENS,    // for BPE, only those that stand for a whole word although no merges lead to them
    SUFFIX_TOKENS,  // WordPiece's, without their `##`
    ROOTS,
} Root;

// A token is an id and these flags, or NO_ID at a node where none ends.
enum { IS_SPECIAL = 1 << ID_BITS, IS_DOUBTFUL = 2 << ID_BITS };

typedef struct {
    PairTable children;      // of a node and a byte
    const uint32_t *tokens;  // by node
    size_t nodes;
} Trie;

// A walk down a trie along a text. After each `next_token`, `token` is one that the first `size` bytes spell.
typedef struct {
    uint32_t node, token;
    size_t size;
} Walk;

static inline bool next_token(const Trie *trie, Text text, Walk *walk) {
    while (walk->size < text.size) {
        walk->node = value_of_pair(trie->children, walk->node, text.bytes[walk->size++]);
        if (walk->node >= trie->nodes) return false;
        walk->token = trie->tokens[walk->node];
        if (walk->token != NO_ID) return true;
    }
    return false;
}

// Returns the longest token that the text starts with. Its size is 0 if there is none.
static inline Walk longest_token(const Trie *trie, Root root, Text text) {
    Walk walk = {.node = root}, longest = {0};
    while (next_token(trie, text, &walk)) longest = walk;
    return longest;
}

// What a pattern can ask about a character. CHANGES is for one that the normalizer may change.
enum { LETTER = 1, NUMBER = 2, WHITESPACE = 4, NEWLINE = 8, SYMBOL = 16, UPPER = 32, LOWER = 64, CHANGES = 128 };

typedef enum { BY_PAIRS, GPT_2, GPT_2_AFTER_DIGITS, LLAMA_3, QWEN, O200K, TEKKEN, SPLITTERS } Splitter;
typedef enum { BYTE_BPE, CHARACTER_BPE, WORD_PIECE, UNIGRAM, ASK_PYTHON, MODELS } Model;
// When a space goes before a segment, which is the text between two raw added tokens.
typedef enum { NEVER, IF_FIRST_AND_MISSING, IF_MISSING, ALWAYS } SpaceRule;
// Which segments Python normalizes.
typedef enum { NO_SEGMENT, THOSE_THAT_CHANGE, EVERY_SEGMENT } Normalizing;

typedef struct {
    int splitter, model, space_rule, normalizing;
    Trie trie;
    const uint8_t *classes;  // by code point
    const uint8_t *cuts;     // for BY_PAIRS: whether a word ends between two bytes

    // BPE
    const uint32_t *byte_ids;         // 256, with NO_ID for a byte that is dropped
    const uint32_t *byte_pair_ranks;  // of all pairs of bytes, which spares the first round of look-ups
    PairTable character_ids;          // of a code point and 0
    PairTable ranks;
    const uint32_t *merged_ids;  // by rank
    size_t merges;

    // WordPiece and Unigram
    const uint8_t *spellings;  // 256: what a byte becomes in a word, or 0 if Python has to spell that word
    const double *scores;      // by id
    size_t score_count;
    double unknown_score;
    uint32_t unknown_id, max_word_characters;
} Vocabulary;

static inline bool is_bpe(const Vocabulary *vocabulary) {
    return vocabulary->model == BYTE_BPE || vocabulary->model == CHARACTER_BPE;
}

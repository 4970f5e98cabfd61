// Finds added tokens in a text: the leftmost, and the longest of those.
#pragma once

#include "vocabulary.h"

// Which bytes a trie's tokens can begin with, so that most of a text needs no walk.
typedef struct {
    const Trie *trie;
    Root root;
    int first_count, some_first;
    bool can_be_first[256], can_be_second[256];
} Finder;

typedef struct {
    size_t start, stop;  // both the text's size, if there is no token
    uint32_t token;
} Found;

static inline Finder finder_for(const Trie *trie, Root root) {
    Finder finder = {.trie = trie, .root = root};
    for (uint32_t first = 0; first < 256; first++) {
        uint32_t node = value_of_pair(trie->children, root, first);
        if (node >= trie->nodes) continue;
        finder.can_be_first[first] = true;
        finder.first_count++;
        finder.some_first = (int)first;
        for (uint32_t second = 0; second < 256; second++)
            finder.can_be_second[second] |=
                trie->tokens[node] != NO_ID || value_of_pair(trie->children, node, second) != NO_VALUE;
    }
    return finder;
}

// Returns the first place from `at` on at which a token might start, or else the last byte or the end.
static inline size_t next_candidate(const Finder *finder, Text text, size_t at) {
    if (finder->first_count == 1 && finder->some_first != ' ') {
        const uint8_t *found = memchr(text.bytes + at, finder->some_first, text.size - at);
        return found ? (size_t)(found - text.bytes) : text.size;
    }
    while (at + 1 < text.size && !(finder->can_be_first[text.bytes[at]] & finder->can_be_second[text.bytes[at + 1]]))
        at++;
    return at;
}

static inline Found find_token(const Finder *finder, Text text, size_t at) {
    for (; finder->first_count && at < text.size; at++) {
        at = next_candidate(finder, text, at);
        Walk longest = longest_token(finder->trie, finder->root, slice(text, at, text.size));
        if (longest.size) return (Found){at, at + longest.size, longest.token};
    }
    return (Found){text.size, text.size, NO_ID};
}

// WordPiece: take the longest token again and again. A word in which that fails, or a very long one, is unknown.
#include "models.h"

bool encode_word_piece(const Vocabulary *vocabulary, Text word, Buffer *ids) {
    size_t start = ids->size;
    bool is_known = first_characters(word, vocabulary->max_word_characters).size == word.size;
    for (size_t at = 0; is_known && at < word.size;) {
        Walk longest = longest_token(&vocabulary->trie, at ? SUFFIX_TOKENS : WORD_TOKENS, slice(word, at, word.size));
        if (!append_32(ids, longest.token)) return false;
        is_known = longest.size;
        at += longest.size;
    }
    if (is_known) return true;
    ids->size = start;
    return append_32(ids, vocabulary->unknown_id);
}

#include "encoder.h"

#include "models.h"

enum {
    // Short texts are gathered up to this size before their words are looked up. All of it stays in the cache.
    GATHERED_BYTES = 1 << 16,
    // An added token waits among the words as this byte, which UTF-8 never has, and then its id.
    ID_MARK = 0xFF,
    MARKED_ID_BYTES = 1 + sizeof(uint32_t),
};

static bool ask(Callback callback, Text argument, Buffer *result) {
    return callback.call(callback.function, argument, result);
}

// From new words to their ids

static bool is_marked_id(Text word) { return word.bytes[0] == ID_MARK && word.size == MARKED_ID_BYTES; }

// Most words only need each byte replaced. Python has the reference's normalizer spell the others.
static bool spell(Encoder *encoder, Text word) {
    Buffer *spelled = &encoder->spelled;
    Text letters = slice(word, word.bytes[0] == ' ', word.size);
    if (!reserve(spelled, 1 + letters.size)) return false;
    bool is_plain = letters.size;
    spelled->bytes[0] = ' ';
    for (size_t at = 0; at < letters.size; at++) {
        spelled->bytes[1 + at] = encoder->vocabulary.spellings[letters.bytes[at]];
        is_plain &= spelled->bytes[1 + at] != 0;
    }
    spelled->size = is_plain ? 1 + letters.size : 0;
    return is_plain || ask(encoder->request.spell, word, spelled);
}

static bool encode_parts(Encoder *encoder, Text parts, Buffer *ids) {
    const Vocabulary *vocabulary = &encoder->vocabulary;
    for (size_t start = 0, stop; start < parts.size; start = stop) {
        for (stop = start + 1; stop < parts.size && parts.bytes[stop] != ' ';) stop++;
        // Unigram's tokens include the space, and WordPiece's do not.
        bool is_done = vocabulary->model == UNIGRAM
                           ? encode_unigram(vocabulary, slice(parts, start, stop), ids, &encoder->scratch)
                           : encode_word_piece(vocabulary, slice(parts, start + 1, stop), ids);
        if (!is_done) return false;
    }
    return true;
}

static bool encode_word(Encoder *encoder, Text word, Buffer *ids) {
    if (is_marked_id(word)) return append(ids, word.bytes + 1, sizeof(uint32_t));
    if (encoder->vocabulary.model != ASK_PYTHON)
        return spell(encoder, word) && encode_parts(encoder, contents_of(&encoder->spelled), ids);
    if (!ask(encoder->request.spell, word, ids)) return false;
    ids->size -= ids->size % sizeof(uint32_t);
    return true;
}

// BPE takes all words up to the next added token at once.
static bool encode_words(void *context, const Text *words, size_t count, Buffer *ids, size_t *ends) {
    Encoder *encoder = context;
    const Vocabulary *vocabulary = &encoder->vocabulary;
    for (size_t first = 0, stop; first < count; first = stop + 1) {
        for (stop = first; is_bpe(vocabulary) && stop < count && !is_marked_id(words[stop]);) stop++;
        if (!encode_bpe(vocabulary, words + first, stop - first, ids, ends + first, &encoder->scratch,
                        encoder->request.avx2))
            return false;
        if (stop == count) break;
        if (!encode_word(encoder, words[stop], ids)) return false;
        ends[stop] = ids->size;
    }
    return true;
}

// From a text to its words

typedef Status AddPart(Encoder *encoder, Text part, bool is_first);

static bool add_id(Encoder *encoder, uint32_t id) {
    uint8_t marked[MARKED_ID_BYTES] = {ID_MARK};
    memcpy(marked + 1, &id, sizeof id);
    return add_word(&encoder->words, (Text){marked, sizeof marked});
}

// Adds the tokens that the finder finds, and has `add_part` add what lies between them. A special token that is to
// stay text is found all the same, since in the reference it hides any other that overlaps it.
static Status add_around_tokens(Encoder *encoder, const Finder *finder, Text text, AddPart *add_part) {
    size_t start = 0;
    for (Found found = {0}; start < text.size;) {
        found = find_token(finder, text, found.stop);
        if (found.token & IS_SPECIAL && !encoder->request.parse_special) continue;
        if (found.token & IS_DOUBTFUL) return DOUBTFUL;
        Status status = start < found.start ? add_part(encoder, slice(text, start, found.start), !start) : DONE;
        if (status != DONE) return status;
        if (found.start < found.stop && !add_id(encoder, found.token & NO_ID)) return FAILED;
        start = found.stop;
    }
    return DONE;
}

static Status add_plain_text(Encoder *encoder, Text text, bool is_first) {
    (void)is_first;
    return add_words(&encoder->words, text, &encoder->vocabulary, encoder->request.avx2) ? DONE : FAILED;
}

static bool needs_normalizing(const Vocabulary *vocabulary, Text text) {
    if (vocabulary->normalizing != THOSE_THAT_CHANGE) return vocabulary->normalizing == EVERY_SEGMENT;
    for (size_t at = skip_ascii(text, 0); at < text.size; at = skip_ascii(text, at)) {
        Character character = character_at(text, at);
        if (vocabulary->classes[character.code_point] & CHANGES) return true;
        at += character.size;
    }
    return false;
}

static bool needs_space(int rule, Text text, bool is_first) {
    bool is_missing = text.size && text.bytes[0] != ' ';
    return rule == ALWAYS || (is_missing && (rule == IF_MISSING || (rule == IF_FIRST_AND_MISSING && is_first)));
}

static Status add_segment(Encoder *encoder, Text segment, bool is_first) {
    Buffer *normalized = &encoder->normalized;
    int space_rule = encoder->vocabulary.space_rule;
    bool changes = needs_normalizing(&encoder->vocabulary, segment);
    if (changes || space_rule != NEVER) {
        normalized->size = 0;
        if (!append(normalized, " ", 1)) return FAILED;
        if (!(changes ? ask(encoder->request.normalize, segment, normalized)
                      : append(normalized, segment.bytes, segment.size)))
            return FAILED;
        Text spaced = contents_of(normalized), bare = slice(spaced, 1, spaced.size);
        segment = needs_space(space_rule, bare, is_first) ? spaced : bare;
    }
    return add_around_tokens(encoder, &encoder->normalized_tokens, segment, add_plain_text);
}

// Looks up the gathered words. `lengths` comes with the number of words up to each text's end.
static bool look_up_words(Encoder *encoder, int64_t *lengths, size_t text_count) {
    size_t word_count = count_of(&encoder->words), text_start = encoder->ids.size, text = 0;
    for (size_t first = 0; text < text_count; first += STEP) {
        size_t count = word_count - first < STEP ? word_count - first : STEP;
        const size_t *bounds = look_up(&encoder->table, &encoder->words, first, count,
                                       (Resolver){encode_words, encoder, false}, &encoder->ids);
        if (!bounds) return false;
        for (; text < text_count && lengths[text] <= (int64_t)(first + count); text++) {
            size_t text_end = bounds[(size_t)lengths[text] - first];
            lengths[text] = (int64_t)((text_end - text_start) / sizeof(uint32_t));
            text_start = text_end;
        }
    }
    return true;
}

void start_encoder(Encoder *encoder) {
    encoder->raw_tokens = finder_for(&encoder->vocabulary.trie, RAW_ADDED_TOKENS);
    encoder->normalized_tokens = finder_for(&encoder->vocabulary.trie, NORMALIZED_ADDED_TOKENS);
    encoder->special_tokens = finder_for(&encoder->vocabulary.trie, SPECIAL_TOKENS);
}

Status encode_texts(Encoder *encoder, Column texts, Request request, int64_t *lengths) {
    Words *words = &encoder->words;
    encoder->request = request;
    recycle(&encoder->ids);
    for (size_t next = 0; next < texts.count;) {
        if (!clear_words(words)) return FAILED;
        size_t first = next;
        for (; next < texts.count && words->text.size < GATHERED_BYTES; next++) {
            Status status = add_around_tokens(encoder, &encoder->raw_tokens, take_text(&texts, next), add_segment);
            if (status != DONE) return status;
            lengths[next] = (int64_t)count_of(words);
        }
        if (!look_up_words(encoder, lengths + first, next - first)) return FAILED;
    }
    recycle(&encoder->normalized);
    recycle(&encoder->spelled);
    recycle(&encoder->scratch);
    return clear_words(words) ? DONE : FAILED;
}

void count_special_strings(const Encoder *encoder, Column texts, int64_t *counts) {
    for (size_t index = 0; index < texts.count; index++) {
        Text text = take_text(&texts, index);
        counts[index] = 0;
        for (Found found = {0}; (found = find_token(&encoder->special_tokens, text, found.stop)).start < text.size;)
            counts[index]++;
    }
}

void release_encoder(Encoder *encoder) {
    release_table(&encoder->table);
    release_words(&encoder->words);
    release(&encoder->normalized);
    release(&encoder->spelled);
    release(&encoder->scratch);
    release(&encoder->ids);
}

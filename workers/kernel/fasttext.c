#include "fasttext.h"

static const Text END_OF_LINE = {(const uint8_t *)"</s>", 4}, LABEL_PREFIX = {(const uint8_t *)"__label__", 9};

enum { ROWS_AHEAD = 32, FLOATS_PER_LINE = 16 };  // for prefetching

// What the table holds for a word. It holds nothing for a blank or a label.
typedef struct {
    uint32_t hash, ends_line, row_count;
    uint32_t listed;  // while it is made: how many n-grams it and the records before it have
    float sum[];
} Record;

static size_t record_size(const Embedder *embedder) { return sizeof(Record) + embedder->dimension * sizeof(float); }

static bool is_blank(size_t byte) { return byte == ' ' || byte == 0 || (byte >= '\t' && byte <= '\r'); }

// fastText's hash is FNV-1a, but of signed bytes.
static const uint32_t EMPTY_HASH = 2166136261;

static inline uint32_t extend_hash(uint32_t hash, Text text) {
    for (size_t at = 0; at < text.size; at++) {
        uint32_t widened = (uint32_t)(int8_t)text.bytes[at];
        hash = (hash ^ widened) * 16777619;
    }
    return hash;
}

static Slot *first_slot(const Embedder *embedder, uint32_t hash) {
    return embedder->slots + ((uint64_t)(hash * 0x9E3779B9) * embedder->slot_count >> 32);
}

// Returns the slot that has this entry, or the empty one where it would go.
static Slot *slot_of(const Embedder *embedder, Text word, uint32_t hash) {
    Slot *slot = first_slot(embedder, hash);
    while (slot->number && !(slot->hash == hash && are_equal(embedder->spellings[slot->number - 1], word)))
        slot = slot + 1 < embedder->slots + embedder->slot_count ? slot + 1 : embedder->slots;
    return slot;
}

static inline void prefetch_row(const Embedder *embedder, size_t row) {
    uintptr_t start = (uintptr_t)embedder->rows + row * embedder->dimension * sizeof(float);
    for (size_t line = 0; line <= embedder->dimension; line += FLOATS_PER_LINE)
        __builtin_prefetch((const void *)(start + line * sizeof(float)));
}

// Returns how many rows it has added: 0 or 1.
static inline uint32_t add_row(const Embedder *embedder, size_t row, float *restrict sum) {
    if (row >= embedder->row_count) return 0;
    const uint8_t *bytes = embedder->rows + row * embedder->dimension * sizeof(float);
    for (size_t i = 0; i < embedder->dimension; i++) {
        float value;
        memcpy(&value, bytes + i * sizeof value, sizeof value);
        sum[i] += value;
    }
    return 1;
}

// N-grams are listed first and added later, so that their cache misses overlap. The list must have room.
static inline uint32_t *list_ngram(const Embedder *embedder, uint32_t bucket, uint32_t *end) {
    *end = bucket;
    return end + (embedder->has_row[bucket / 8] >> bucket % 8 & 1);
}

static size_t count_listed(const Embedder *embedder) { return embedder->ngrams.size / sizeof(uint32_t); }

// Replaces each listed bucket with its number among the n-grams' rows.
static void find_rows(Embedder *embedder) {
    uint32_t *listed = (uint32_t *)embedder->ngrams.bytes;
    for (size_t n = 0; embedder->kept_buckets && n < count_listed(embedder); n++)
        listed[n] = (uint32_t)embedder->kept_buckets[listed[n]];
}

static uint32_t add_listed_rows(const Embedder *embedder, size_t start, size_t stop, float *sum) {
    const uint32_t *listed = (const uint32_t *)embedder->ngrams.bytes;
    uint32_t row_count = 0;
    for (size_t n = start; n < stop; n++) {
        size_t later = n + ROWS_AHEAD < count_listed(embedder) ? n + ROWS_AHEAD : n;
        prefetch_row(embedder, embedder->word_count + listed[later]);
        row_count += add_row(embedder, embedder->word_count + listed[n], sum);
    }
    return row_count;
}

// The word is in `<` and `>`, neither of which is an n-gram on its own.
static bool list_character_ngrams(Embedder *embedder, Text word) {
    uint32_t buckets = embedder->buckets, least = embedder->min_characters, most = embedder->max_characters;
    for (size_t start = 0; buckets && start < word.size; start++) {
        if (is_continuation(word.bytes[start])) continue;
        if (!reserve(&embedder->ngrams, (most < word.size ? most : word.size) * sizeof(uint32_t))) return false;
        uint32_t hash = EMPTY_HASH, *end = end_of(&embedder->ngrams);
        for (size_t stop = start, count = 1; stop < word.size && count <= most; count++) {
            do hash = extend_hash(hash, slice(word, stop, stop + 1));
            while (++stop < word.size && is_continuation(word.bytes[stop]));
            bool is_bracket = count == 1 && (start == 0 || stop == word.size);
            if (count >= least && !is_bracket) end = list_ngram(embedder, hash % buckets, end);
        }
        set_end(&embedder->ngrams, end);
    }
    return true;
}

static Text without_blank(Text word) { return slice(word, is_blank(word.bytes[0]), word.size); }

// Hashes the words. Looking one up takes three reads that wait for each other, so each is asked for in a pass over all.
static void hash_and_prefetch(const Embedder *embedder, const Text *words, size_t count, uint32_t *hashes) {
    for (size_t n = 0; n < count; n++) {
        hashes[n] = extend_hash(EMPTY_HASH, without_blank(words[n]));
        __builtin_prefetch(first_slot(embedder, hashes[n]));
    }
    for (size_t n = 0; n < count; n++) {
        size_t number = first_slot(embedder, hashes[n])->number, entry = number - (number > 0);
        __builtin_prefetch(embedder->spellings + entry);
        prefetch_row(embedder, entry);
    }
    for (size_t n = 0; n < count; n++) {
        size_t number = first_slot(embedder, hashes[n])->number;
        __builtin_prefetch(embedder->spellings[number - (number > 0)].bytes);
    }
}

static bool make_record(Embedder *embedder, Text word, uint32_t hash, Buffer *records) {
    uint32_t number = slot_of(embedder, word, hash)->number;
    bool has_prefix = word.size >= LABEL_PREFIX.size && are_equal(slice(word, 0, LABEL_PREFIX.size), LABEL_PREFIX);
    if (!word.size || (number ? number > embedder->word_count : has_prefix)) return true;

    Buffer *bracketed = &embedder->bracketed;
    bracketed->size = 0;
    if (!append(bracketed, "<", 1) || !append(bracketed, word.bytes, word.size) || !append(bracketed, ">", 1))
        return false;
    if (!reserve(records, record_size(embedder))) return false;
    Record *record = memset(end_of(records), 0, record_size(embedder));
    records->size += record_size(embedder);
    record->hash = hash;
    record->ends_line = are_equal(word, END_OF_LINE);
    if (!record->ends_line && !list_character_ngrams(embedder, contents_of(bracketed))) return false;
    if (number) record->row_count = add_row(embedder, number - 1, record->sum);
    record->listed = (uint32_t)count_listed(embedder);
    return true;
}

static bool make_records(void *context, const Text *words, size_t count, Buffer *records, size_t *ends) {
    Embedder *embedder = context;
    size_t start = records->size, added = 0;
    uint32_t hashes[STEP];
    hash_and_prefetch(embedder, words, count, hashes);
    recycle(&embedder->ngrams);
    for (size_t n = 0; n < count; n++) {
        if (!make_record(embedder, without_blank(words[n]), hashes[n], records)) return false;
        ends[n] = records->size;
    }
    find_rows(embedder);
    for (size_t at = start; at < records->size; at += record_size(embedder)) {
        Record *record = (Record *)(records->bytes + at);
        record->row_count += add_listed_rows(embedder, added, record->listed, record->sum);
        added = record->listed;
    }
    return true;
}

// fastText widens the words' hashes with their sign.
static bool list_word_ngrams(Embedder *embedder) {
    const int32_t *hashes = (const int32_t *)embedder->hashes.bytes;
    size_t count = embedder->hashes.size / sizeof *hashes;
    for (size_t first = 0; embedder->buckets && first < count; first++) {
        uint64_t hash = (uint64_t)(int64_t)hashes[first];
        for (size_t last = first + 1; last < count && last - first < embedder->max_words; last++) {
            hash = hash * 116049371 + (uint64_t)(int64_t)hashes[last];
            if (!reserve(&embedder->ngrams, sizeof(uint32_t))) return false;
            set_end(&embedder->ngrams,
                    list_ngram(embedder, (uint32_t)(hash % embedder->buckets), end_of(&embedder->ngrams)));
        }
    }
    return true;
}

// A line ends at its first `</s>`, even if the text has one of its own.
static bool embed_text(Embedder *embedder, Text text, float *restrict mean) {
    Words *words = &embedder->words;
    Buffer *records = &embedder->records;
    Vocabulary at_blanks = {.splitter = BY_PAIRS, .cuts = embedder->cuts};
    if (!clear_words(words) || !add_words(words, text, &at_blanks, false) || !add_word(words, END_OF_LINE))
        return false;
    recycle(&embedder->hashes);
    memset(mean, 0, embedder->dimension * sizeof *mean);
    size_t row_count = 0;
    bool has_ended = false;
    for (size_t first = 0; first < count_of(words) && !has_ended; first += STEP) {
        size_t count = count_of(words) - first < STEP ? count_of(words) - first : STEP;
        records->size = 0;
        if (!look_up(&embedder->table, words, first, count, (Resolver){make_records, embedder, true}, records))
            return false;
        for (size_t at = 0; at < records->size && !has_ended; at += record_size(embedder)) {
            const Record *record = (const Record *)(records->bytes + at);
            for (size_t i = 0; i < embedder->dimension; i++) mean[i] += record->sum[i];
            row_count += record->row_count;
            has_ended = record->ends_line;
            if (embedder->max_words > 1 && !append_32(&embedder->hashes, record->hash)) return false;
        }
    }
    recycle(&embedder->ngrams);
    if (!list_word_ngrams(embedder)) return false;
    find_rows(embedder);
    row_count += add_listed_rows(embedder, 0, count_listed(embedder), mean);
    for (size_t i = 0; i < embedder->dimension; i++) mean[i] /= (float)row_count;
    return true;
}

bool start_embedder(Embedder *embedder) {
    Column entries = embedder->entries;
    embedder->slot_count = 2 * entries.count + 1;
    embedder->slots = calloc(embedder->slot_count, sizeof *embedder->slots);
    embedder->spellings = calloc(entries.count + 1, sizeof *embedder->spellings);
    embedder->has_row = calloc(embedder->buckets / 8 + 1, 1);
    if (!embedder->slots || !embedder->spellings || !embedder->has_row) return false;
    for (size_t bucket = 0; bucket < embedder->buckets; bucket++)
        embedder->has_row[bucket / 8] |=
            (uint8_t)((!embedder->kept_buckets || embedder->kept_buckets[bucket] >= 0) << bucket % 8);
    for (size_t index = 0; index < entries.count; index++) {
        Text word = embedder->spellings[index] = take_text(&entries, index);
        uint32_t hash = extend_hash(EMPTY_HASH, word);
        *slot_of(embedder, word, hash) = (Slot){hash, (uint32_t)index + 1};
    }
    for (size_t pair = 0; pair < sizeof embedder->cuts; pair++) embedder->cuts[pair] = is_blank(pair >> 8);
    return true;
}

bool embed_texts(Embedder *embedder, Column texts, size_t max_characters, float *means) {
    for (size_t index = 0; index < texts.count; index++) {
        Text text = first_characters(take_text(&texts, index), max_characters);
        if (!embed_text(embedder, text, means + index * embedder->dimension)) return false;
    }
    recycle(&embedder->bracketed);
    return clear_words(&embedder->words);
}

void release_embedder(Embedder *embedder) {
    free(embedder->spellings);
    free(embedder->slots);
    free(embedder->has_row);
    release_table(&embedder->table);
    release_words(&embedder->words);
    release(&embedder->records);
    release(&embedder->bracketed);
    release(&embedder->hashes);
    release(&embedder->ngrams);
}

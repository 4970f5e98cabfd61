#define _DEFAULT_SOURCE  // for madvise
#include "word_table.h"

#include <sys/mman.h>

enum {
    KEY_BYTES = 15,        // a word of up to so many is its own key
    MAX_WORD_BYTES = 128,  // a longer one is not likely to come again
    MAX_VALUES = 1024,
    ENTRY_VALUES = 3,
    COPIED_VALUES = 8,  // so many are copied without asking how many there are
    // The table starts small, so that a short job pays for little and a forked worker soon has pages of its own.
    FIRST_BITS = 11,
    MORE_BITS = 5,
    LAST_BITS = 21,
    HUGE_PAGE = 2 << 20,
};

// A short word's bytes, padded with zeros, and its size in the last byte. For a long word, a hash and its size.
typedef struct {
    uint64_t low, high;
} Key;

// Two entries share a cache line, and a word is in either. If its values do not fit, or it is long, `values[0]`
// says where they are in the spill, and a long word's bytes follow them there.
struct Entry {
    uint32_t values[ENTRY_VALUES], count;
    Key key;
};

static size_t spill_capacity(const WordTable *table) { return (size_t)2 << table->bits; }

static Key long_key(Text word) {
    uint64_t hash = load_64(word.bytes + word.size - 8);
    for (size_t at = 0; at + 8 < word.size; at += 8)
        hash = (hash ^ hash >> 29 ^ load_64(word.bytes + at)) * 0x9E3779B97F4A7C15;
    return (Key){hash, word.size | UINT64_C(0xFF) << 56};
}

// Reads 16 bytes, whatever the word's size.
static inline Key key_of(Text word) {
    static const uint8_t ONES_THEN_ZEROS[32] = {255, 255, 255, 255, 255, 255, 255, 255,
                                                255, 255, 255, 255, 255, 255, 255};
    if (word.size > KEY_BYTES) return long_key(word);
    const uint8_t *mask = ONES_THEN_ZEROS + KEY_BYTES - word.size;
    return (Key){load_64(word.bytes) & load_64(mask),
                 (load_64(word.bytes + 8) & load_64(mask + 8)) | (uint64_t)word.size << 56};
}

static inline bool is_long(Key key) { return key.high >> 56 > KEY_BYTES; }

static inline bool has_key(const Entry *entry, Key key) {
    return !((entry->key.low ^ key.low) | (entry->key.high ^ key.high));
}

static inline Entry *pair_for(const WordTable *table, Key key) {
    uint64_t hash = (key.low ^ key.low >> 32) * 0x9E3779B97F4A7C15 + (key.high ^ key.high >> 32) * 0xC2B2AE3D27D4EB4F;
    return table->entries + (hash >> (65 - table->bits)) * 2;
}

// Replaces the table with an empty one. The common words are back within a few texts.
static bool start_anew(WordTable *table, int bits) {
    release_table(table);
    table->bits = bits;
    size_t entry_bytes = sizeof(Entry) << bits,
           bytes = entry_bytes + (spill_capacity(table) + COPIED_VALUES) * sizeof(uint32_t);
    void *memory;
    if (posix_memalign(&memory, bytes < HUGE_PAGE ? 2 * sizeof(Entry) : HUGE_PAGE, bytes)) return false;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);  // or most look-ups would miss the TLB too
#endif
    table->entries = memset(memory, 0, entry_bytes);
    table->spill = (uint32_t *)(table->entries + ((size_t)1 << bits));
    return true;
}

static bool make_room(WordTable *table) {
    if (!table->entries) return start_anew(table, FIRST_BITS);
    bool is_spill_full = table->spilled + MAX_VALUES + MAX_WORD_BYTES > spill_capacity(table);
    if (table->bits < LAST_BITS && (is_spill_full || table->insertions > (size_t)1 << table->bits >> 2))
        return start_anew(table, table->bits + MORE_BITS);
    return !is_spill_full || start_anew(table, LAST_BITS);
}

// The older of the pair's two words is forgotten.
static void insert(WordTable *table, Entry *pair, Key key, Text word, Text values) {
    size_t count = values.size / sizeof(uint32_t), word_cells = is_long(key) ? word.size / sizeof(uint32_t) + 1 : 0;
    if (word.size > MAX_WORD_BYTES || count > MAX_VALUES || has_key(pair, key)) return;
    Entry entry = {.count = (uint32_t)count, .key = key};
    if (count <= ENTRY_VALUES && !word_cells) {
        memcpy(entry.values, values.bytes, sizeof entry.values);
    } else {
        if (table->spilled + count + word_cells > spill_capacity(table)) return;
        entry.values[0] = (uint32_t)table->spilled;
        memcpy(table->spill + table->spilled, values.bytes, values.size);
        if (word_cells) memcpy(table->spill + table->spilled + count, word.bytes, word.size);
        table->spilled += count + word_cells;
    }
    pair[1] = pair[0];
    pair[0] = entry;
    table->insertions++;
}

// Returns the values of a word if the table has them. Equal hashes are not enough for a long word.
static const Entry *checked_entry(const WordTable *table, const Entry *pair, Key key, Text word) {
    const Entry *entry = pair + !has_key(pair, key);
    if (!has_key(entry, key)) return NULL;
    return !is_long(key) || !memcmp(table->spill + entry->values[0] + entry->count, word.bytes, word.size) ? entry
                                                                                                           : NULL;
}

static inline Text word_at(const uint8_t *text, const uint32_t *bounds) {
    return (Text){text + bounds[0], bounds[1] - bounds[0]};
}

// The first two loops only fetch: the entries, and then the values in the spill. The third copies, and has one
// branch for all that is unusual. The table changes last, since those loops point into it.
bool look_up(WordTable *table, const Words *words, size_t first, size_t count, Resolver resolver, Buffer *values,
             size_t ends[STEP]) {
    const size_t room = (STEP * COPIED_VALUES + ENTRY_VALUES) * sizeof(uint32_t), start = values->size;
    if (!make_room(table) || !reserve(values, room)) return false;
    const uint8_t *text = words->text.bytes;
    const uint32_t *bounds = (const uint32_t *)words->bounds.bytes + first;
    const WordTable known = *table;

    Key keys[STEP];
    Entry *pairs[STEP];
    for (size_t i = 0; i < count; i++) {
        keys[i] = key_of(word_at(text, bounds + i));
        pairs[i] = pair_for(&known, keys[i]);
        __builtin_prefetch(pairs[i]);
    }

    const void *sources[STEP];
    uint32_t counts[STEP];
    for (size_t i = 0; i < count; i++) {
        const Entry *entry = pairs[i] + !has_key(pairs[i], keys[i]);
        uintptr_t places[] = {(uintptr_t)entry, (uintptr_t)known.spill + entry->values[0] * sizeof(uint32_t)};
        sources[i] = (const void *)places[(entry->count > ENTRY_VALUES) | is_long(keys[i])];
        counts[i] = entry->count | -(uint32_t)(!has_key(entry, keys[i]) | is_long(keys[i]));
        __builtin_prefetch(sources[i]);
    }

    size_t new_words[STEP], new_count = 0, size = start;
    uint8_t *out = values->bytes;
    for (size_t i = 0; i < count; i++) {
        if (__builtin_expect(counts[i] <= COPIED_VALUES, true)) {
            memcpy(out + size, sources[i], COPIED_VALUES * sizeof(uint32_t));
            size += counts[i] * sizeof(uint32_t);
        } else {
            Text word = word_at(text, bounds + i);
            const Entry *entry = checked_entry(&known, pairs[i], keys[i], word);
            if (!entry) new_words[new_count++] = i;
            values->size = size;
            bool is_done = entry ? append(values, sources[i], entry->count * sizeof(uint32_t))
                                 : resolver.resolve(resolver.context, word, values);
            if (!is_done || !reserve(values, room)) return false;
            out = values->bytes;
            size = values->size;
        }
        ends[i] = size;
    }
    values->size = size;

    for (size_t n = 0; n < new_count; n++) {
        size_t i = new_words[n];
        insert(table, pairs[i], keys[i], word_at(text, bounds + i),
               slice(contents_of(values), i ? ends[i - 1] : start, ends[i]));
    }
    return true;
}

void release_table(WordTable *table) {
    free(table->entries);
    *table = (WordTable){0};
}

#define _DEFAULT_SOURCE  // for madvise
#include "word_table.h"

#include <sys/mman.h>

#ifndef SPILL_CELLS            // the fuzzer has a small one, which it can fill
#define SPILL_CELLS (8 << 20)  // 32 MB
#endif

enum {
    KEY_BYTES = 15,        // a word of up to so many is its own key
    MAX_WORD_BYTES = 128,  // a longer one is not likely to come again
    MAX_VALUES = 1024,
    INLINE_VALUES = 3,
    FEW_VALUES = 8,    // enough for the ids of most words
    MANY_VALUES = 20,  // and for the record of a language model
    AHEAD = 128,       // words between the request for an entry and its use
    // The table starts small, so that a short job pays for little and a forked worker soon has pages of its own.
    FIRST_BITS = 12,
    MORE_BITS = 4,
    LAST_BITS = 21,  // 64 MB
    HUGE_PAGE = 2 << 20,
    // In place of a count. `values[0]` is then the word's number among this step's new words.
    BEING_RESOLVED = INT32_MAX,
};

// A short word's bytes, padded with zeros, and its size in the last byte. For a long word, a hash and a mark.
typedef struct {
    uint64_t low, high;
} Key;

// With more than INLINE_VALUES, or for a long word, `values[0]` says where in the spill they are. A long word's
// bytes follow them there.
typedef struct {
    uint32_t values[INLINE_VALUES], count;
} Answer;

// Two entries share a cache line, and a word is in either.
struct Entry {
    Key key;
    Answer answer;
};

struct Step {
    Answer answers[STEP + MANY_VALUES];
    uint32_t unusual[STEP + 1];  // the words that are long, or not in the table
    Text new_words[STEP];
    size_t new_bounds[1 + STEP], bounds[1 + STEP], unusual_count, new_count;
};

static Key long_key(Text word) {
    uint64_t hash = load_64(word.bytes + word.size - 8);
    for (size_t at = 0; at + 8 < word.size && at < MAX_WORD_BYTES; at += 8)
        hash = (hash ^ hash >> 29) * 0x9E3779B97F4A7C15 + load_64(word.bytes + at);
    return (Key){hash, word.size | UINT64_C(0xFF) << 56};
}

// Reads 16 bytes, whatever the word's size.
static inline Key key_of(Text word) {
    static const uint64_t ONES_THEN_ZEROS[4] = {UINT64_MAX, UINT64_MAX};
    if (__builtin_expect(word.size > KEY_BYTES, false)) return long_key(word);
    const uint8_t *mask = (const uint8_t *)ONES_THEN_ZEROS + 16 - word.size;
    uint64_t high = load_64(word.bytes + 8) & load_64(mask + 8);
    return (Key){load_64(word.bytes) & load_64(mask), high | (uint64_t)word.size << 56};
}

static inline bool is_long(Key key) { return key.high >> 63; }

static inline uint64_t difference(Key one, Key other) { return (one.low ^ other.low) | (one.high ^ other.high); }

static inline Entry *pair_for(Entry *entries, int bits, Key key) {
    uint64_t hash = key.low * 0x9E3779B97F4A7C15 + key.high * 0xC2B2AE3D27D4EB4F;
    return entries + (hash >> (65 - bits)) * 2;
}

// Returns the entry of the pair that has the key, if either has.
static inline Entry *entry_for(Entry *pair, Key key) { return pair + (difference(pair->key, key) != 0); }

// The older of the pair's two words is forgotten.
static inline void insert(Entry *pair, Entry entry) {
    pair[1] = pair[0];
    pair[0] = entry;
}

static inline Text word_at(const uint8_t *text, const uint32_t *bounds) {
    return (Text){text + bounds[0], bounds[1] - bounds[0]};
}

static bool grow(WordTable *table, int bits) {
    size_t bytes = sizeof(Entry) << bits;
    void *entries;
    if (posix_memalign(&entries, bits == LAST_BITS ? HUGE_PAGE : 2 * sizeof(Entry), bytes)) return false;
#ifdef MADV_HUGEPAGE
    if (bits == LAST_BITS) madvise(entries, bytes, MADV_HUGEPAGE);  // only a long job earns back what they cost
#endif
    memset(entries, 0, bytes);
    for (size_t index = table->entries ? (size_t)1 << table->bits : 0; index--;) {
        Entry entry = table->entries[index];
        if (entry.key.high) insert(pair_for(entries, bits, entry.key), entry);
    }
    free(table->entries);
    table->entries = entries;
    table->bits = bits;
    return true;
}

// The common words are back within a few texts.
static void empty_spill(WordTable *table) {
    table->insertions = 0;
    for (Entry *entry = table->entries; entry < table->entries + ((size_t)1 << table->bits); entry++) {
        if (entry->answer.count > INLINE_VALUES || is_long(entry->key)) *entry = (Entry){0};
        table->insertions += entry->key.high != 0;  // so that the table grows only for words that it can keep
    }
    table->spilled = 0;
}

static bool make_room(WordTable *table) {
    if (!table->entries) {
        table->spill = malloc((SPILL_CELLS + MANY_VALUES) * sizeof *table->spill);
        table->step = malloc(sizeof *table->step);
        return table->spill && table->step && grow(table, FIRST_BITS);
    }
    if (table->spilled + MAX_VALUES + MAX_WORD_BYTES > SPILL_CELLS) empty_spill(table);
    if (table->bits == LAST_BITS || table->insertions < (size_t)3 << table->bits >> 2) return true;
    return grow(table, table->bits + MORE_BITS < LAST_BITS ? table->bits + MORE_BITS : LAST_BITS);
}

// The hot loop, in which no branch depends on the table. It takes each word's answer as if the word were there, and
// lists those for which that may be wrong.
static void fetch_answers(const WordTable *table, const uint8_t *text, const uint32_t *bounds, size_t count) {
    Entry *entries = table->entries, *pairs[AHEAD];
    Key keys[AHEAD];
    Step *step = table->step;
    size_t unusual_count = 0;
    int bits = table->bits;
    for (size_t next = 0; next < count + AHEAD; next++) {
        size_t turn = next % AHEAD;
        if (next >= AHEAD) {
            const Entry *entry = entry_for(pairs[turn], keys[turn]);
            step->answers[next - AHEAD] = entry->answer;
            step->unusual[unusual_count] = (uint32_t)(next - AHEAD);
            unusual_count += (difference(entry->key, keys[turn]) | is_long(keys[turn])) != 0;
        }
        if (next < count) {
            keys[turn] = key_of(word_at(text, bounds + next));
            pairs[turn] = pair_for(entries, bits, keys[turn]);
            __builtin_prefetch(pairs[turn]);
        }
    }
    step->unusual_count = unusual_count;
}

// Equal hashes are not enough for a long word.
static bool is_entry_of(const WordTable *table, const Entry *entry, Key key, Text word) {
    Answer answer = entry->answer;
    if (difference(entry->key, key)) return false;
    if (!is_long(key)) return true;
    if (answer.count == BEING_RESOLVED) return are_equal(table->step->new_words[answer.values[0]], word);
    return memcmp(table->spill + answer.values[0] + answer.count, word.bytes, word.size) == 0;
}

// A new word enters the table at once, so that it is resolved only once if it comes again in this step.
static Answer careful_answer(WordTable *table, Text word) {
    Key key = key_of(word);
    Entry *pair = pair_for(table->entries, table->bits, key), *entry = entry_for(pair, key);
    if (is_entry_of(table, entry, key, word)) {
        Answer answer = entry->answer;
        if (is_long(key) && answer.count <= INLINE_VALUES)
            memcpy(answer.values, table->spill + answer.values[0], sizeof answer.values);
        return answer;
    }
    Answer answer = {{(uint32_t)table->step->new_count}, BEING_RESOLVED};
    table->step->new_words[table->step->new_count++] = word;
    if (word.size <= MAX_WORD_BYTES && difference(entry->key, key)) insert(pair, (Entry){key, answer});
    return answer;
}

static Text new_values_of(const WordTable *table, size_t number) {
    return slice(contents_of(&table->new_values), table->step->new_bounds[number], table->step->new_bounds[number + 1]);
}

// Completes a new word's entry, unless other new words have pushed it out.
static void remember(WordTable *table, size_t number) {
    Text word = table->step->new_words[number], values = new_values_of(table, number);
    Key key = key_of(word);
    Entry *entry = entry_for(pair_for(table->entries, table->bits, key), key);
    if (entry->answer.count != BEING_RESOLVED || entry->answer.values[0] != number) return;
    size_t count = values.size / sizeof(uint32_t),
           cells = count + (is_long(key) ? word.size / sizeof(uint32_t) + 1 : 0);
    table->insertions++;
    entry->answer.count = (uint32_t)count;
    if (cells <= INLINE_VALUES) {
        memcpy(entry->answer.values, values.bytes, sizeof entry->answer.values);
    } else if (count <= MAX_VALUES && table->spilled + cells <= SPILL_CELLS) {
        entry->answer.values[0] = (uint32_t)table->spilled;
        memcpy(table->spill + table->spilled, values.bytes, values.size);
        if (is_long(key)) memcpy(table->spill + table->spilled + count, word.bytes, word.size);
        table->spilled += cells;
    } else {
        *entry = (Entry){0};
    }
}

static bool resolve_new_words(WordTable *table, const uint8_t *text, const uint32_t *bounds, Resolver resolver) {
    Step *step = table->step;
    step->new_count = step->new_bounds[0] = 0;
    for (size_t n = 0; n < step->unusual_count; n++)
        step->answers[step->unusual[n]] = careful_answer(table, word_at(text, bounds + step->unusual[n]));
    recycle(&table->new_values);
    if (!resolver.resolve(resolver.context, step->new_words, step->new_count, &table->new_values, step->new_bounds + 1))
        return false;
    if (!reserve(&table->new_values, INLINE_VALUES * sizeof(uint32_t))) return false;
    for (size_t number = 0; number < step->new_count; number++) remember(table, number);
    return true;
}

static inline const void *values_of(const uint32_t *spill, const Answer *answer) {
    uintptr_t places[] = {(uintptr_t)answer, (uintptr_t)spill + answer->values[0] * sizeof *spill};
    return (const void *)places[answer->count > INLINE_VALUES];  // an index, where a branch would be mispredicted
}

// `width` values are copied without asking how many there are. It is a constant, so that takes a few instructions.
static inline bool copy_values(const WordTable *table, size_t count, Buffer *values, size_t width) {
    const size_t room = count * width * sizeof(uint32_t);
    const uint32_t *spill = table->spill;
    Step *step = table->step;
    if (!reserve(values, room)) return false;
    uint8_t *out = values->bytes;
    size_t size = step->bounds[0] = values->size;
    for (size_t i = 0; i < count; i++) {
        const Answer *answer = step->answers + i;
        const void *later = values_of(spill, i + AHEAD < count ? answer + AHEAD : answer);
        __builtin_prefetch(later);
        if (width > FEW_VALUES) __builtin_prefetch((const void *)((uintptr_t)later + width * sizeof(uint32_t) - 1));
        if (__builtin_expect(answer->count <= width, true)) {
            memcpy(out + size, values_of(spill, answer), width * sizeof(uint32_t));
            size += answer->count * sizeof(uint32_t);
        } else {
            Text many = answer->count == BEING_RESOLVED
                            ? new_values_of(table, answer->values[0])
                            : (Text){values_of(spill, answer), answer->count * sizeof(uint32_t)};
            values->size = size;
            if (!append(values, many.bytes, many.size) || !reserve(values, room)) return false;
            out = values->bytes;
            size = values->size;
        }
        step->bounds[i + 1] = size;
    }
    values->size = size;
    return true;
}

const size_t *look_up(WordTable *table, const Words *words, size_t first, size_t count, Resolver resolver,
                      Buffer *values) {
    const uint32_t *bounds = (const uint32_t *)words->bounds.bytes + first;
    if (make_room(table)) {
        fetch_answers(table, words->text.bytes, bounds, count);
        if (resolve_new_words(table, words->text.bytes, bounds, resolver) &&
            (resolver.gives_many ? copy_values(table, count, values, MANY_VALUES)
                                 : copy_values(table, count, values, FEW_VALUES)))
            return table->step->bounds;
    }
    release_table(table);  // which may have entries that were never completed
    return NULL;
}

void release_table(WordTable *table) {
    free(table->entries);
    free(table->spill);
    free(table->step);
    release(&table->new_values);
    *table = (WordTable){0};
}

#include "ngrams.h"

#include "window.h"

static const uint64_t BASE = 0x9E3779B97F4A7C15;

enum { PREFETCH_DISTANCE = 48 };

// A run's hash is a polynomial of its words' hashes, so it can be extended, and moved along a text.
static inline uint64_t extended(uint64_t hash, uint64_t word) { return hash * BASE + word; }

// Fills `buffer` with the hash of each run of `length` words. If memory runs out, the result has no `items`.
static inline Hashes hash_runs(Hashes words, size_t length, Buffer *buffer) {
    buffer->size = 0;
    if (!reserve(buffer, words.count * sizeof(uint64_t))) return (Hashes){0};
    uint64_t *runs = end_of(buffer), hash = 0, power = 1;
    if (!length || words.count < length) return (Hashes){runs, 0};
    for (size_t at = 0; at < length; at++) {
        hash = extended(hash, words.items[at]);
        power *= BASE;
    }
    runs[0] = hash;
    for (size_t at = length; at < words.count; at++)
        runs[at - length + 1] = hash = extended(hash, words.items[at] - words.items[at - length] * power);
    return (Hashes){runs, words.count - length + 1};
}

// A text that is shorter than a shingle is one as a whole.
static inline Hashes shingles_of(Hashes words, Buffer *buffer) {
    return hash_runs(words, words.count < SHINGLE_WORDS ? words.count : SHINGLE_WORDS, buffer);
}

// Phrases. A hash has all its bits in one cell, for one cache miss: some as a beginning, and others as a whole phrase.

static inline uint64_t *cell_of(PhraseFilter filter, uint64_t hash) { return filter.cells + (hash >> filter.shift); }

static inline uint64_t bits_of(uint64_t hash) {
    return UINT64_C(1) << (hash >> 6 & 63) | UINT64_C(1) << (hash >> 12 & 63) | UINT64_C(1) << (hash >> 18 & 63) |
           UINT64_C(1) << (hash >> 24 & 63);
}

static inline uint64_t bits_of_whole(uint64_t hash) { return bits_of(hash * BASE >> 32); }

static inline bool has(PhraseFilter filter, uint64_t hash, uint64_t bits) { return !(bits & ~*cell_of(filter, hash)); }

uint64_t add_phrase(PhraseFilter filter, Hashes phrase) {
    uint64_t hash = 0;
    for (size_t at = 0; at < phrase.count; at++) {
        hash = extended(hash, phrase.items[at]);
        if (at + 1 >= filter.anchor) *cell_of(filter, hash) |= bits_of(hash);
    }
    *cell_of(filter, hash) |= bits_of_whole(hash);
    return hash;
}

static inline bool find_in_text(PhraseFilter filter, Hashes words, size_t first, Buffer *scratch, Buffer *occurrences) {
    Hashes anchors = hash_runs(words, filter.anchor, scratch);
    for (size_t start = 0; start < anchors.count; start++) {
        if (start + PREFETCH_DISTANCE < anchors.count)
            __builtin_prefetch(cell_of(filter, anchors.items[start + PREFETCH_DISTANCE]));
        Occurrence found = {first + start, anchors.items[start]};
        for (size_t end = start + filter.anchor; has(filter, found.hash, bits_of(found.hash)); end++) {
            bool is_whole = has(filter, found.hash, bits_of_whole(found.hash));
            if (is_whole && !append(occurrences, &found, sizeof found)) return false;
            if (end == words.count) break;
            found.hash = extended(found.hash, words.items[end]);
        }
    }
    return anchors.items;
}

static inline bool find_in_all(PhraseFilter filter, Column texts, Buffer *occurrences) {
    Buffer scratch = {0};
    bool is_done = true;
    for (size_t index = 0, first = 0; is_done && index < texts.count; first += (size_t)texts.lengths[index++])
        is_done = find_in_text(filter, take_hashes(&texts, index), first, &scratch, occurrences);
    release(&scratch);
    return is_done;
}

FOR_AVX2 static bool find_with_avx2(PhraseFilter filter, Column texts, Buffer *occurrences) {
    return find_in_all(filter, texts, occurrences);
}

bool find_phrases(PhraseFilter filter, Column texts, bool avx2, Buffer *occurrences) {
    return (avx2 ? find_with_avx2 : find_in_all)(filter, texts, occurrences);
}

// MinHash

enum { PERMUTATIONS = MAX_ROWS * BANDS };

// Each odd factor permutes the 32-bit hashes in a way of its own. The compiler vectorizes over the factors.
static inline void find_minima(Hashes shingles, const uint32_t *restrict factors, uint32_t *restrict minima) {
    memset(minima, 0xFF, PERMUTATIONS * sizeof *minima);
    for (size_t at = 0; at < shingles.count; at++) {
        uint32_t hash = (uint32_t)(shingles.items[at] >> 32) | 1;
        for (int each = 0; each < PERMUTATIONS; each++) {
            uint32_t permuted = hash * factors[each];
            minima[each] = permuted < minima[each] ? permuted : minima[each];
        }
    }
}

static inline uint64_t scrambled(uint64_t key, uint32_t number) { return (key ^ key >> 29 ^ number) * BASE; }

static inline bool hash_all_bands(Column texts, size_t rows, uint64_t *keys) {
    uint32_t factors[PERMUTATIONS], minima[PERMUTATIONS];
    for (uint64_t each = 0, state = BASE; each < PERMUTATIONS; each++)
        factors[each] = (uint32_t)((state = scrambled(state, (uint32_t)each)) >> 32) | 1;
    Buffer scratch = {0};
    bool is_done = true;
    for (size_t index = 0; is_done && index < texts.count; index++) {
        Hashes shingles = shingles_of(take_hashes(&texts, index), &scratch);
        find_minima(shingles, factors, minima);
        for (size_t band = 0; band < BANDS; band++, keys++) {
            *keys = band * BASE;
            for (size_t row = 0; row < rows && row < MAX_ROWS; row++)
                *keys = scrambled(*keys, minima[band * MAX_ROWS + row]);
        }
        is_done = shingles.items;
    }
    release(&scratch);
    return is_done;
}

FOR_AVX2 static bool bands_with_avx2(Column texts, size_t rows, uint64_t *keys) {
    return hash_all_bands(texts, rows, keys);
}

FOR_ANY_CPU static bool bands_portably(Column texts, size_t rows, uint64_t *keys) {
    return hash_all_bands(texts, rows, keys);
}

bool hash_bands(Column texts, size_t rows, bool avx2, uint64_t *keys) {
    return (avx2 ? bands_with_avx2 : bands_portably)(texts, rows, keys);
}

// Jaccard similarity

// The shingles of two texts. A slot holds a hash, of which the lowest two bits say which of the texts have it.
typedef struct {
    uint64_t *slots;
    unsigned bits;
    size_t count, shared;
} ShingleSet;

static void add_shingles(ShingleSet *set, Hashes shingles, uint64_t owner) {
    size_t last = ((size_t)1 << set->bits) - 1;
    for (size_t at = 0; at < shingles.count; at++) {
        uint64_t hash = shingles.items[at] & ~UINT64_C(3), *slots = set->slots;
        size_t place = hash >> (64 - set->bits);
        while (slots[place] && (slots[place] ^ hash) > 3) place = (place + 1) & last;
        set->count += !slots[place];
        set->shared += (slots[place] & 3) == (owner ^ 3);
        slots[place] |= hash | owner;
    }
}

static bool compare(Hashes one, Hashes other, Buffer *scratch, Buffer *slots, double *similarity) {
    *similarity = 1;
    if (one.count == other.count && !memcmp(one.items, other.items, one.count * sizeof(uint64_t))) return true;
    ShingleSet set = {.bits = (unsigned)last_bit(one.count + other.count) + 2};
    if (!reserve(slots, sizeof(uint64_t) << set.bits)) return false;
    set.slots = memset(slots->bytes, 0, sizeof(uint64_t) << set.bits);
    for (uint64_t owner = 1; owner <= 2; owner++) {
        Hashes shingles = shingles_of(owner == 1 ? one : other, scratch);
        if (!shingles.items) return false;
        add_shingles(&set, shingles, owner);
    }
    *similarity = (double)set.shared / (double)set.count;
    return true;
}

bool compare_texts(Column ones, Column others, double *similarities) {
    Buffer scratch = {0}, slots = {0};
    bool is_done = true;
    for (size_t index = 0; is_done && index < ones.count; index++)
        is_done = compare(take_hashes(&ones, index), take_hashes(&others, index), &scratch, &slots, similarities++);
    release(&scratch);
    release(&slots);
    return is_done;
}

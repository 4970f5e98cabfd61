// The targets of scripts/fuzz. Beside the sanitizers, each holds the AVX2 path to the portable one.
#include <assert.h>

#include "encoder.h"
#include "folding.h"
#include "json.h"
#include "ngrams.h"
#include "patterns.h"
#include "window.h"

static Text text_of(const char *string) { return (Text){(const uint8_t *)string, strlen(string)}; }

static bool hold_the_same(const Buffer *one, const Buffer *other) {
    return one->size == other->size && (!one->size || are_equal(contents_of(one), contents_of(other)));
}

void fuzz_json(Text input) {
    Scan scans[2];
    Text texts[2];
    for (int path = 0; path < 2; path++) {
        scans[path] = (Scan){.path_count = 2, .avx2 = path && cpu_has_avx2(), .texts = malloc(input.size + WINDOW)};
        scans[path].paths[0] = (Path){{text_of("text")}, 1};
        scans[path].paths[1] = (Path){{text_of("a"), text_of("b")}, 2};
        assert(scan_json_lines(scans + path, input));
        texts[path] = (Text){scans[path].texts, scans[path].texts_size};
    }
    assert(is_utf8(texts[0]) && are_equal(texts[0], texts[1]) && hold_the_same(&scans[0].lengths, &scans[1].lengths));
    assert(hold_the_same(scans[0].values + 1, scans[1].values + 1));
    for (int path = 0; path < 2; path++) {
        free(scans[path].texts);
        release_scan(scans + path);
    }
}

// The true classes of ASCII, and each kind in turn for the other code points.
static const uint8_t *classes(void) {
    static const uint8_t KINDS[] = {
        LETTER | LOWER, LETTER | UPPER, LETTER | UPPER | LOWER, SYMBOL | UPPER | LOWER | CHANGES, NUMBER,
        WHITESPACE,     SYMBOL};
    static uint8_t table[CODE_POINTS];
    if (table[0]) return table;
    for (size_t point = 0; point < CODE_POINTS; point++)
        table[point] = point < 0x80 ? SYMBOL : KINDS[point % sizeof KINDS];
    memset(&table['a'], LETTER | LOWER, 26);
    memset(&table['A'], LETTER | UPPER, 26);
    memset(&table['0'], NUMBER, 10);
    memset(&table['\t'], WHITESPACE, 5);
    table[' '] = WHITESPACE;
    table['\r'] = table['\n'] = WHITESPACE | NEWLINE;
    return table;
}

// The windows must cut where the patterns do, a character at a time.
void fuzz_splitters(Text input) {
    for (int variant = 2 * GPT_2; variant < 2 * SPLITTERS; variant++) {
        Vocabulary vocabulary = {.splitter = variant / 2, .classes = classes()};
        Words words = {0};
        assert(clear_words(&words) && add_words(&words, input, &vocabulary, variant % 2 && cpu_has_avx2()));
        const uint32_t *bounds = (const uint32_t *)words.bounds.bytes;
        Matcher matcher = {input, vocabulary.classes, (Splitter)vocabulary.splitter};
        for (size_t word = 0; is_utf8(input) && word < count_of(&words); word++)
            assert(bounds[word + 1] == word_end(matcher, bounds[word]));
        assert(bounds[count_of(&words)] == input.size);
        release_words(&words);
    }
}

static bool echo(void *function, Text argument, Buffer *result) {
    (void)function;
    return append(result, argument.bytes, argument.size);
}

// Returns the input's next byte, starting over at its end.
static uint8_t draw(Text input, size_t *at) { return input.bytes[(*at)++ % input.size]; }

// Ids and nodes are few and small, so that look-ups succeed: a pair lies in its own slot, with any value.
static PairTable any_pairs(Text input, size_t *at, uint64_t slots[256], uint8_t right_mask) {
    static const uint16_t SEEDS[1];
    PairTable table = {SEEDS, memset(slots, 0xFF, 256 * sizeof *slots), 1, 256};
    for (int left = draw(input, at); left; left--) {
        uint64_t key =
            pair_key(draw(input, at) % 16 == 15 ? NO_ID : draw(input, at) % 16, draw(input, at) & right_mask);
        slots[slot_for(table, key) - slots] = key << VALUE_BITS | draw(input, at) % 20;
    }
    return table;
}

// Tables of the sizes that `module.c` demands, with any contents.
void fuzz_vocabulary(Text input) {
    static uint32_t byte_pair_ranks[BYTE_PAIRS];
    static uint8_t cuts[BYTE_PAIRS];
    if (!input.size) return;
    size_t at = 0;
    uint64_t slots[3][256];
    uint32_t tokens[16], merged_ids[16], byte_ids[256];
    uint8_t spellings[256];
    double scores[8];
    Vocabulary vocabulary = {.classes = classes(),
                             .cuts = cuts,
                             .byte_ids = byte_ids,
                             .byte_pair_ranks = byte_pair_ranks,
                             .merged_ids = merged_ids,
                             .merges = 16,
                             .spellings = spellings,
                             .scores = scores,
                             .score_count = 8,
                             .max_word_characters = 9};
    vocabulary.splitter = draw(input, &at) % SPLITTERS;
    vocabulary.model = draw(input, &at) % MODELS;
    vocabulary.space_rule = draw(input, &at) % 5;
    vocabulary.normalizing = draw(input, &at) % 4;
    vocabulary.trie = (Trie){any_pairs(input, &at, slots[0], 0xFF), tokens, 16};
    vocabulary.ranks = any_pairs(input, &at, slots[1], 15);
    vocabulary.character_ids = any_pairs(input, &at, slots[2], 0);
    for (size_t n = 0; n < 256; n++) {
        uint8_t byte = spellings[n] = draw(input, &at);
        byte_ids[n] = merged_ids[n % 16] = byte > 250 ? NO_ID + byte - 251u : byte % 16;
        tokens[n % 16] = byte % 3 ? NO_ID : byte % 16 | (uint32_t)(byte >> 6) << ID_BITS;
        scores[n % 8] = byte ? -1.0 / byte : __builtin_nan("");
    }
    for (size_t n = 0; n + 1 < input.size; n++) {
        cuts[pair_at(input.bytes + n)] = draw(input, &at);
        byte_pair_ranks[pair_at(input.bytes + n)] = draw(input, &at) % 20;
    }

    Encoder encoders[2] = {{.vocabulary = vocabulary}, {.vocabulary = vocabulary}};
    int64_t sizes[] = {(int64_t)input.size / 3, 0, (int64_t)(input.size - input.size / 3)}, lengths[3];
    for (int path = 0; path < 2; path++) {
        start_encoder(encoders + path);
        Request request = {input.size % 2, path && cpu_has_avx2(), {echo, NULL}, {echo, NULL}};
        assert(encode_texts(encoders + path, (Column){input.bytes, sizes, 3}, request, lengths) != FAILED);
        count_special_strings(encoders + path, (Column){input.bytes, sizes, 3}, lengths);
    }
    assert(hold_the_same(&encoders[0].ids, &encoders[1].ids));
    release_encoder(encoders);
    release_encoder(encoders + 1);
}

// A folding table with any contents, and then each use of the words.
void fuzz_words(Text input) {
    static uint32_t firsts[0x901];
    Folded characters[64];
    if (!input.size) return;
    size_t at = 0;
    for (size_t n = 0; n < sizeof characters; n++) ((uint8_t *)characters)[n] = draw(input, &at);
    for (size_t n = 0; n < 64; n++) characters[n].kind %= 5;
    for (uint32_t n = 0; n <= 0x900; n++) firsts[n] = n % 63 + draw(input, &at) % 4;
    Buffer scratch = {0}, words[2] = {{0}}, others = {0};
    Folding folding = {firsts, 0x900, characters, 64, false};
    assert(append_word_hashes(&folding, input, &scratch, words) &&
           append_word_starts(&folding, input, &scratch, &others));
    folding.avx2 = cpu_has_avx2();
    assert(append_word_hashes(&folding, input, &scratch, words + 1) && hold_the_same(words, words + 1));

    int64_t count = (int64_t)(words->size / sizeof(uint64_t)), sizes[] = {count / 2, count - count / 2};
    Column halves = {words->bytes, sizes, 2}, swapped = {words->bytes, (int64_t[]){sizes[1], sizes[0]}, 2};
    uint64_t keys[2][2 * BANDS], cells[4] = {0};
    for (int path = 0; path < 2; path++) assert(hash_bands(halves, input.size % 10, path && folding.avx2, keys[path]));
    double figures[2];
    assert(!memcmp(keys[0], keys[1], sizeof *keys) && compare_texts(halves, swapped, figures) && figures[0] <= 1);
    PhraseFilter filter = {cells, 62, 1 + input.size % 3};
    add_phrase(filter, (Hashes){(const uint64_t *)words->bytes, (size_t)sizes[0]});
    others.size = 0;
    assert(find_phrases(filter, halves, folding.avx2, &others) && (others.size || (size_t)sizes[0] < filter.anchor));
    for (Buffer **each = (Buffer *[]){&scratch, words, words + 1, &others, NULL}; *each; each++) release(*each);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    TARGET((Text){bytes, size});
    return 0;
}

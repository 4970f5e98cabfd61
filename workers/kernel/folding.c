#include "folding.h"

#include "window.h"

enum { MAX_REORDERED_MARKS = 30 };  // Unicode's limit for stream-safe text

// Folded text that is being written. It begins with a space, so there is always a byte before its end.
typedef struct {
    Buffer *text;
    size_t after_lone_letter;  // its size just after the last of those, with the space that follows
} Writer;

static bool start_writing(Writer *writer, Buffer *text) {
    *writer = (Writer){text, 0};
    return append(text, " ", 1);
}

static inline uint8_t fold_ascii(uint8_t byte) {
    uint8_t lower = byte | 0x20;
    bool is_of_a_word = ((uint8_t)(lower - 'a') < 26) | ((uint8_t)(byte - '0') < 10);
    return is_of_a_word ? lower : ' ';
}

// Returns what a code point becomes, and sets `count`.
static inline const Folded *folded_of(const Folding *folding, uint32_t code_point, size_t *count) {
    static const Folded SPACE = {.kind = SEPARATOR};
    *count = 1;
    if (code_point >= folding->code_points) return &SPACE;
    uint32_t first = folding->firsts[code_point], stop = folding->firsts[code_point + 1];
    if (first > stop || stop > folding->character_count) return &SPACE;
    *count = stop - first;
    return folding->characters + first;
}

// Returns where a mark belongs among those at the end of a word: the canonical order is by combining class.
static size_t place_of_mark(const Folding *folding, Text text, const Folded *mark) {
    size_t place = text.size;
    for (int passed = 0; mark->combining_class && passed < MAX_REORDERED_MARKS; passed++) {
        size_t start = place - 1, count;
        while (is_continuation(text.bytes[start])) start--;
        const Folded *before = folded_of(folding, character_at(text, start).code_point, &count);
        if (text.bytes[start] < 0x80 || !count || before->combining_class <= mark->combining_class) break;
        place = start;
    }
    return place;
}

static inline bool write_folded(const Folding *folding, const Folded *character, Writer *writer) {
    Buffer *text = writer->text;
    if (!reserve(text, 2 + sizeof character->bytes)) return false;
    size_t size = character->size < sizeof character->bytes ? character->size : sizeof character->bytes;
    bool stands_alone = character->kind == LONE_LETTER;
    if (character->kind == SEPARATOR || stands_alone) text->bytes[text->size++] = ' ';
    if (character->kind == MARK) {
        stands_alone = text->size == writer->after_lone_letter;
        if (!stands_alone && text->bytes[text->size - 1] == ' ') return true;
        text->size -= stands_alone;
        size_t place = place_of_mark(folding, contents_of(text), character);
        memmove(text->bytes + place + size, text->bytes + place, text->size - place);
        memcpy(text->bytes + place, character->bytes, size);
    } else {
        memcpy(end_of(text), character->bytes, sizeof character->bytes);
    }
    text->size += size;
    if (stands_alone) {
        text->bytes[text->size++] = ' ';
        writer->after_lone_letter = text->size;
    }
    return true;
}

static inline bool write_character(const Folding *folding, uint32_t code_point, Writer *writer) {
    size_t count;
    for (const Folded *each = folded_of(folding, code_point, &count); count; count--)
        if (!write_folded(folding, each++, writer)) return false;
    return true;
}

// Writes all the ASCII from `*at` on, or else one character, and moves past it.
static inline bool write_next(const Folding *folding, Text text, size_t *at, Writer *writer) {
    size_t size = skip_ascii(text, *at) - *at;
    if (!size) {
        Character character = character_at(text, *at);
        *at += character.size;
        return write_character(folding, character.code_point, writer);
    }
    if (!reserve(writer->text, size)) return false;
    const uint8_t *restrict source = text.bytes + *at;
    uint8_t *restrict target = end_of(writer->text);
    for (size_t index = 0; index < size; index++) target[index] = fold_ascii(source[index]);
    writer->text->size += size;
    *at += size;
    return true;
}

bool append_folded(const Folding *folding, Text text, Buffer *scratch, Buffer *result) {
    (void)scratch;
    Writer writer;
    bool is_done = start_writing(&writer, result);
    for (size_t at = 0; is_done && at < text.size;) is_done = write_next(folding, text, &at, &writer);
    return is_done;
}

static inline uint64_t mixed(uint64_t one, uint64_t other) {
    __uint128_t product = (__uint128_t)(one ^ 0xFF51AFD7ED558CCD) * (other ^ 0x9E3779B97F4A7C15);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

// 16 bytes can be read past the word. Zeros stand in for those, and no word has any, so its size is hashed too.
static inline uint64_t hash_of_word(const uint8_t *word, size_t size) {
    static const uint8_t MASKS[32] = {255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255};
    uint64_t hash = 0, is_number = word[0] <= '9';
    for (; size > 16; size -= 16, word += 16) hash = mixed(hash ^ load_64(word), load_64(word + 8));
    const uint8_t *mask = MASKS + 16 - size;
    hash = mixed(hash ^ (load_64(word) & load_64(mask)), load_64(word + 8) & load_64(mask + 8));
    return hash << 1 | is_number;
}

static inline bool hash_words(const Folding *folding, Text text, Buffer *folded, Buffer *hashes, bool avx2) {
    folded->size = 0;
    if (!append_folded(folding, text, NULL, folded) || !reserve(folded, 2 * WINDOW)) return false;
    if (!reserve(hashes, folded->size / 2 * sizeof(uint64_t))) return false;
    memset(end_of(folded), ' ', 2 * WINDOW);
    uint64_t *hash = end_of(hashes), follows_letter = 0;
    for (const uint8_t *window = folded->bytes; window < (uint8_t *)end_of(folded); window += WINDOW) {
        uint64_t spaces = mask_of(window, ' ', ' ', avx2);
        uint64_t starts = ~spaces & ~(~spaces << 1 | follows_letter);
        for (; starts; starts &= starts - 1) {
            size_t start = first_bit(starts), size = first_bit(spaces >> start);
            if (size == WINDOW)  // it goes on in the next window
                for (size = 0; size % WINDOW == 0 && window[start + size] != ' ';)
                    size += first_bit(mask_of(window + start + size, ' ', ' ', avx2));
            *hash++ = hash_of_word(window + start, size);
        }
        follows_letter = ~spaces >> (WINDOW - 1);
    }
    set_end(hashes, hash);
    return true;
}

FOR_AVX2 static bool hash_with_avx2(const Folding *folding, Text text, Buffer *scratch, Buffer *result) {
    return hash_words(folding, text, scratch, result, true);
}

FOR_ANY_CPU static bool hash_portably(const Folding *folding, Text text, Buffer *scratch, Buffer *result) {
    return hash_words(folding, text, scratch, result, false);
}

bool append_word_hashes(const Folding *folding, Text text, Buffer *scratch, Buffer *result) {
    return (folding->avx2 ? hash_with_avx2 : hash_portably)(folding, text, scratch, result);
}

bool append_word_starts(const Folding *folding, Text text, Buffer *scratch, Buffer *result) {
    Writer writer;
    scratch->size = 0;
    if (!start_writing(&writer, scratch)) return false;
    for (size_t at = 0; at < text.size;) {
        size_t source = at, stride = text.bytes[at] < 0x80, written = scratch->size;  // ASCII keeps its size
        if (!write_next(folding, text, &at, &writer)) return false;
        if (!reserve(result, (scratch->size - written + 1) * sizeof(uint32_t))) return false;
        uint32_t *start = end_of(result);
        for (const uint8_t *byte = scratch->bytes + written, *end = end_of(scratch); byte < end; byte++) {
            *start = (uint32_t)source;
            start += (byte[-1] == ' ') & (*byte != ' ');
            source += stride;
        }
        set_end(result, start);
    }
    return true;
}

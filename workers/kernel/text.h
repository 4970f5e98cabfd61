// Texts, columns of them, and their UTF-8.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel's tables and bit masks are little-endian."
#endif

enum { CODE_POINTS = 0x110000, BYTE_PAIRS = 1 << 16 };

// Some bytes that belong to another.
typedef struct {
    const uint8_t *bytes;
    size_t size;
} Text;

// A ragged array of texts. The lengths add up to the size of `bytes`, and each is under 2 GB.
typedef struct {
    const uint8_t *bytes;
    const int64_t *lengths;
    size_t count;
} Column;

typedef struct {
    uint32_t code_point;
    uint32_t size;
} Character;

static inline Text slice(Text text, size_t start, size_t stop) { return (Text){text.bytes + start, stop - start}; }

// Returns text number `index`, given that all before it have been taken, and moves the column's `bytes` past it.
static inline Text take_text(Column *column, size_t index) {
    Text text = {column->bytes, (size_t)column->lengths[index]};
    column->bytes += text.size;
    return text;
}

static inline bool are_equal(Text one, Text other) {
    return one.size == other.size && memcmp(one.bytes, other.bytes, one.size) == 0;
}

static inline uint64_t load_64(const uint8_t *bytes) {
    uint64_t number;
    memcpy(&number, bytes, sizeof number);
    return number;
}

// Two bytes as an index into a table of all pairs.
static inline size_t pair_at(const uint8_t *bytes) { return bytes[0] | (size_t)bytes[1] << 8; }

static inline bool is_continuation(uint8_t byte) { return (byte & 0xC0) == 0x80; }

// Decodes the character at `at`, which is within the text. Even in bytes that are not UTF-8, the character ends
// within the text and is under CODE_POINTS.
static inline Character character_at(Text text, size_t at) {
    const uint8_t *bytes = text.bytes + at;
    uint32_t lead = bytes[0], size = lead < 0xC0 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if (size == 1 || size > text.size - at) return (Character){lead, 1};
    uint32_t code_point = (lead & 0x7Fu >> size) << 6 | (bytes[1] & 0x3Fu);
    if (size > 2) code_point = code_point << 6 | (bytes[2] & 0x3Fu);
    if (size > 3) code_point = code_point << 6 | (bytes[3] & 0x3Fu);
    return (Character){code_point < CODE_POINTS ? code_point : 0, size};
}

// Returns where the first byte from `at` on is that is not ASCII, or the text's size.
static inline size_t skip_ascii(Text text, size_t at) {
    if (at < text.size && text.bytes[at] >= 0x80) return at;
    for (; at + 16 <= text.size; at += 16)
        if ((load_64(text.bytes + at) | load_64(text.bytes + at + 8)) & 0x8080808080808080) break;
    while (at < text.size && text.bytes[at] < 0x80) at++;
    return at;
}

// As strict as Python: no overlong form, no surrogate, nothing past U+10FFFF.
static inline bool is_utf8(Text text) {
    static const uint32_t LOWEST_OF_SIZE[] = {0, CODE_POINTS, 0x80, 0x800, 0x10000};
    for (size_t at = skip_ascii(text, 0); at < text.size; at = skip_ascii(text, at)) {
        Character character = character_at(text, at);
        bool is_surrogate = character.code_point >> 11 == 0xD800 >> 11;
        if (character.code_point < LOWEST_OF_SIZE[character.size] || is_surrogate || text.bytes[at] > 0xF4)
            return false;
        for (size_t stop = at++ + character.size; at < stop; at++)
            if (!is_continuation(text.bytes[at])) return false;
    }
    return true;
}

// Returns the first `count` characters.
static inline Text first_characters(Text text, size_t count) {
    if (count >= text.size) return text;
    size_t at = 0;
    for (; count && at < text.size; count--) at += character_at(text, at).size;
    return slice(text, 0, at);
}

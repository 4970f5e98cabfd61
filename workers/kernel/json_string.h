// Unescapes a JSON string.
#pragma once

#include "window.h"

typedef struct {
    size_t read, written;  // `read` is 0 for what is not strict JSON, or not Unicode
} Unescaped;

// Returns the number in the `\uXXXX` that the text starts with, or else CODE_POINTS.
static inline uint32_t code_unit(Text text) {
    if (text.size < 6 || text.bytes[0] != '\\' || text.bytes[1] != 'u') return CODE_POINTS;
    uint32_t unit = 0;
    bool is_hex = true;
    for (size_t at = 2; at < 6; at++) {
        uint32_t byte = text.bytes[at];
        is_hex &= (byte - '0' < 10) | ((byte | 0x20) - 'a' < 6);
        unit = unit * 16 + (byte & 0xF) + 9 * (byte >> 6);  // only the letters have bit 6, and `a` ends in 1
    }
    return is_hex ? unit : CODE_POINTS;
}

static inline size_t write_utf8(uint32_t code_point, uint8_t *out) {
    size_t size = code_point < 0x80 ? 1 : code_point < 0x800 ? 2 : code_point < 0x10000 ? 3 : 4;
    for (size_t at = size - 1; at; at--, code_point >>= 6) out[at] = (uint8_t)(0x80 | (code_point & 0x3F));
    out[0] = (uint8_t)(size == 1 ? code_point : 0xFF00u >> size | code_point);
    return size;
}

// The text starts with a backslash.
static inline Unescaped unescape_one(Text text, uint8_t *out) {
    static const uint8_t MEANINGS[256] = {
        ['"'] = '"', ['\\'] = '\\', ['/'] = '/', ['b'] = '\b', ['f'] = '\f', ['n'] = '\n', ['r'] = '\r', ['t'] = '\t',
    };
    *out = text.size > 1 ? MEANINGS[text.bytes[1]] : 0;
    if (*out) return (Unescaped){2, 1};
    uint32_t unit = code_unit(text);
    if (unit == CODE_POINTS) return (Unescaped){0};
    if (unit < 0xD800 || unit > 0xDFFF) return (Unescaped){6, write_utf8(unit, out)};
    uint32_t high = unit - 0xD800, low = code_unit(slice(text, 6, text.size)) - 0xDC00;
    if (high >= 0x400 || low >= 0x400) return (Unescaped){0};
    return (Unescaped){12, write_utf8(0x10000 + (high << 10 | low), out)};
}

// `rest` starts after the opening quote, and the closing one is read too. `out` has room for all of it and a WINDOW.
static inline Unescaped unescape(Text rest, uint8_t *out, bool avx2) {
    size_t at = 0, size = 0;
    uint64_t not_ascii = 0;
    uint8_t last_window[WINDOW];
    for (;;) {
        const uint8_t *window = rest.bytes + at;
        // At the very end, zeros stop the string as any control character does.
        if (rest.size - at < WINDOW) window = memcpy(memset(last_window, 0, WINDOW), window, rest.size - at);
        memcpy(out + size, window, WINDOW);
        size_t plain = first_bit(mask_of(window, '"', '"', avx2) | mask_of(window, '\\', '\\', avx2) |
                                 mask_of(window, 0, 0x1F, avx2));
        not_ascii |= mask_of(window, 0x80, 0xFF, avx2) & bits_below(plain);
        at += plain;
        size += plain;
        if (plain == WINDOW) continue;
        if (window[plain] == '"') return (Unescaped){!not_ascii || is_utf8(slice(rest, 0, at)) ? at + 1 : 0, size};
        if (window[plain] != '\\') return (Unescaped){0};
        do {
            Unescaped one = unescape_one(slice(rest, at, rest.size), out + size);
            if (!one.read) return one;
            at += one.read;
            size += one.written;
        } while (at < rest.size && rest.bytes[at] == '\\');
    }
}

FOR_AVX2 static Unescaped unescape_with_avx2(Text rest, uint8_t *out) { return unescape(rest, out, true); }

FOR_ANY_CPU static Unescaped unescape_portably(Text rest, uint8_t *out) { return unescape(rest, out, false); }

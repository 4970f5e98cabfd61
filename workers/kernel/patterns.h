// The split patterns, a character at a time, with a comment that quotes each alternative. These define the words.
// `ascii_cuts.h` finds the same cuts sooner in ASCII.
#pragma once

#include "vocabulary.h"

typedef struct {
    Text text;
    const uint8_t *classes;
    Splitter splitter;
} Matcher;

static inline bool is_gpt_2(Splitter splitter) { return splitter == GPT_2 || splitter == GPT_2_AFTER_DIGITS; }

static inline bool cuts_at_capitals(Splitter splitter) { return splitter == O200K || splitter == TEKKEN; }

static inline bool groups_digits(Splitter splitter) { return splitter == LLAMA_3 || splitter == O200K; }

// In this file, a function returns where its match ends, which is `at` if there is none.

// One character that has any of these classes.
static inline size_t one_of(Matcher matcher, size_t at, int classes) {
    if (at >= matcher.text.size) return at;
    Character character = character_at(matcher.text, at);
    return matcher.classes[character.code_point] & classes ? at + character.size : at;
}

static inline size_t run_of(Matcher matcher, size_t at, int classes) {
    for (size_t next; (next = one_of(matcher, at, classes)) > at;) at = next;
    return at;
}

// 's|'t|'re|'ve|'m|'ll|'d, in any letter case except for GPT-2
static inline size_t contraction(Matcher matcher, size_t at) {
    size_t left = matcher.text.size - at;
    const uint8_t *bytes = matcher.text.bytes + at;
    if (left < 2 || bytes[0] != '\'') return at;
    int to_lower = is_gpt_2(matcher.splitter) ? 0 : 'a' - 'A';
    int first = bytes[1] | to_lower, second = left > 2 ? bytes[2] | to_lower : 0;
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return at + 2;
    if (((first == 'r' || first == 'v') && second == 'e') || (first == 'l' && second == 'l')) return at + 3;
    bool is_long_s = left > 2 && bytes[1] == 0xC5 && bytes[2] == 0xBF;  // U+017F, which folds to `s`
    return to_lower && is_long_s ? at + 3 : at;
}

// \s*[\r\n]+ except for GPT-2, and then \s+(?!\S)|\s+
static inline size_t whitespace(Matcher matcher, size_t at) {
    size_t last = at, end = at, after_newline = at;
    for (size_t next; (next = one_of(matcher, end, WHITESPACE)) > end; end = next) {
        if (one_of(matcher, end, NEWLINE) > end) after_newline = next;
        last = end;
    }
    if (after_newline > at && !is_gpt_2(matcher.splitter)) return after_newline;
    // Where the digits were split off first, the pattern sees the end of its text in place of one.
    bool is_before_digit = matcher.splitter == GPT_2_AFTER_DIGITS && one_of(matcher, end, NUMBER) > end;
    return end == matcher.text.size || is_before_digit || last == at ? end : last;
}

// ` ?`, and a run of the classes
static inline size_t spaced_run(Matcher matcher, size_t at, int classes) {
    size_t start = at + (matcher.text.bytes[at] == ' '), end = run_of(matcher, start, classes);
    return end > start ? end : at;
}

static inline size_t gpt_2_word(Matcher matcher, size_t at) {
    size_t end = contraction(matcher, at);
    if (end == at) end = spaced_run(matcher, at, LETTER);
    if (end == at) end = matcher.splitter == GPT_2 ? spaced_run(matcher, at, NUMBER) : one_of(matcher, at, NUMBER);
    if (end == at) end = spaced_run(matcher, at, SYMBOL);
    return end > at ? end : whitespace(matcher, at);
}

// [^\r\n\p{L}\p{N}]
static inline size_t lead(Matcher matcher, size_t at) {
    return one_of(matcher, at, NEWLINE) > at ? at : one_of(matcher, at, WHITESPACE | SYMBOL);
}

// A contraction, or a lead if there is one and \p{L}+
static inline size_t llama_3_letters(Matcher matcher, size_t at) {
    size_t end = contraction(matcher, at);
    if (end > at) return end;
    size_t start = lead(matcher, at);
    end = run_of(matcher, start, LETTER);
    return end > start ? end : at;
}

// UPPER*LOWER+. Marks, and letters with no case, have both classes, so the first run may have to give some back.
static inline size_t ending_in_lower(Matcher matcher, size_t at) {
    size_t after_lower = at;
    for (size_t next; (next = one_of(matcher, at, UPPER)) > at; at = next)
        if (one_of(matcher, at, LOWER) > at) after_lower = next;
    size_t end = run_of(matcher, at, LOWER);
    return end > at ? end : after_lower;
}

// A lead if there is one and UPPER*LOWER+, or else UPPER+LOWER*; and for o200k a contraction if there is one
static inline size_t o200k_letters(Matcher matcher, size_t at) {
    size_t start = lead(matcher, at), end = ending_in_lower(matcher, start);
    if (end == start && start > at && one_of(matcher, at, LOWER) > at) {
        end = start;  // the lead is a mark, and so is itself the LOWER+
    } else if (end == start) {
        end = run_of(matcher, start, UPPER);  // no LOWER follows, or the first alternative would have matched
        if (end == start) return at;
    }
    return matcher.splitter == O200K ? contraction(matcher, end) : end;
}

// \p{N}{1,3} or \p{N}
static inline size_t digits(Matcher matcher, size_t at) {
    for (int left = groups_digits(matcher.splitter) ? 3 : 1; left; left--) at = one_of(matcher, at, NUMBER);
    return at;
}

// ` ?[^\s\p{L}\p{N}]+[\r\n]*`, with a slash among the newlines for o200k and tekken
static inline size_t symbols(Matcher matcher, size_t at) {
    size_t end = spaced_run(matcher, at, SYMBOL);
    for (; end > at && end < matcher.text.size; end++) {
        uint8_t byte = matcher.text.bytes[end];
        if (byte != '\r' && byte != '\n' && !(byte == '/' && cuts_at_capitals(matcher.splitter))) break;
    }
    return end;
}

static inline size_t later_word(Matcher matcher, size_t at) {
    size_t end = cuts_at_capitals(matcher.splitter) ? o200k_letters(matcher, at) : llama_3_letters(matcher, at);
    if (end == at) end = digits(matcher, at);
    if (end == at) end = symbols(matcher, at);
    return end > at ? end : whitespace(matcher, at);
}

// Returns the end of the word that starts at `at`, which is within the text.
static inline size_t word_end(Matcher matcher, size_t at) {
    size_t end = is_gpt_2(matcher.splitter) ? gpt_2_word(matcher, at) : later_word(matcher, at);
    return end > at ? end : at + 1;  // every character matches, unless the table of classes is damaged
}

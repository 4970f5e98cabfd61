// Finds the cuts of a split pattern in a window of ASCII, all at once.
//
// A window starts where a word does, and no pattern looks behind, so nothing is carried from one window to the next.
// Cuts that depend on what lies past the window, or on a byte that is not ASCII, are left to `patterns.h`.
#pragma once

#include "patterns.h"
#include "window.h"

typedef struct {
    uint64_t upper, lower, letters, digits, spaces, newlines, whitespace, symbols;
} Masks;

static inline uint64_t run_starts(uint64_t mask) { return mask & ~(mask << 1); }

// Returns the runs of `mask` that begin at one of `starts`. Adding a bit to a run carries through all of it.
static inline uint64_t runs_from(uint64_t starts, uint64_t mask) { return ((mask + (starts & mask)) ^ mask) & mask; }

// Returns the runs of `mask` that end at one of `ends`. Each round doubles the reach.
static inline uint64_t runs_up_to(uint64_t ends, uint64_t mask) {
    uint64_t runs = ends & mask;
    for (int reach = 1; reach < WINDOW; reach *= 2) {
        runs |= runs >> reach & mask;
        mask &= mask >> reach;
    }
    return runs;
}

static inline uint64_t gpt_2_starts(Masks masks, Splitter splitter) {
    uint64_t runs = run_starts(masks.letters) | run_starts(masks.digits) | run_starts(masks.symbols);
    uint64_t lone_digits = splitter == GPT_2_AFTER_DIGITS ? masks.digits : 0;
    // The last of a run of whitespace stands alone, or if it is a space, starts the next word.
    uint64_t last_whitespace = masks.whitespace & ~((masks.whitespace | lone_digits) >> 1);
    return (runs & ~(masks.spaces << 1)) | lone_digits | run_starts(masks.whitespace) | last_whitespace;
}

static inline uint64_t digit_starts(uint64_t digits, Splitter splitter) {
    if (!groups_digits(splitter)) return digits;
    uint64_t starts = 0, after_two_digits = digits & digits << 1 & digits << 2;
    for (uint64_t groups = run_starts(digits); groups; groups = groups << 3 & after_two_digits) starts |= groups;
    return starts;
}

static inline uint64_t later_starts(Masks masks, Splitter splitter) {
    uint64_t symbols = run_starts(masks.symbols) & ~(masks.spaces << 1), blanks = masks.whitespace & ~masks.newlines;
    // Letters take the blank before them, or the symbol if that would have started a word.
    uint64_t letters = run_starts(masks.letters) & ~((blanks | symbols) << 1);
    if (cuts_at_capitals(splitter)) letters |= masks.upper & masks.lower << 1;
    // Symbols take the newlines after them. Other whitespace is cut after its last newline, and before its last blank.
    uint64_t whitespace = run_starts(masks.whitespace & ~runs_from(masks.symbols << 1, masks.newlines));
    uint64_t last_blanks = blanks & ~(masks.whitespace >> 1);
    uint64_t after_last_newline = run_starts(runs_up_to(last_blanks, blanks));
    return letters | digit_starts(masks.digits, splitter) | symbols | whitespace | after_last_newline | last_blanks;
}

// A contraction is a word of its own where one would start, or for o200k the end of the letters before it.
static inline uint64_t with_contractions(Matcher window, uint64_t starts, uint64_t quotes, uint64_t letters) {
    bool is_suffix = window.splitter == O200K;
    size_t last_end = 0;
    for (quotes &= is_suffix ? letters << 1 : starts; quotes; quotes &= quotes - 1) {
        size_t at = first_bit(quotes), end = contraction(window, at);
        if (end == at || (is_suffix && at == last_end)) continue;
        uint64_t within = bits_below(end) & ~bits_below(is_suffix ? at : at + 1);
        starts = (starts & ~within) | (bits_below(end + 1) ^ bits_below(end));
        last_end = end;
    }
    return starts;
}

typedef struct {
    uint64_t cuts;  // each ends a word; all up to the last one are there
    uint64_t hard;  // the bytes that need `patterns.h`
} AsciiCuts;

// `rest` is a text from the start of a word on. WINDOW bytes of it are readable even if it is shorter.
static inline AsciiCuts ascii_cuts(Matcher rest, bool avx2) {
    const uint8_t *window = rest.text.bytes;
    uint64_t past_end = ~bits_below(rest.text.size);
    Masks masks = {
        .upper = mask_of(window, 'A', 'Z', avx2),
        .lower = mask_of(window, 'a', 'z', avx2),
        .digits = mask_of(window, '0', '9', avx2),
        .spaces = mask_of(window, ' ', ' ', avx2),
        .newlines = mask_of(window, '\n', '\n', avx2) | mask_of(window, '\r', '\r', avx2),
    };
    masks.letters = masks.upper | masks.lower;
    masks.whitespace = masks.spaces | mask_of(window, '\t', '\r', avx2);
    masks.symbols = ~(masks.letters | masks.digits | masks.whitespace);

    uint64_t starts = is_gpt_2(rest.splitter) ? gpt_2_starts(masks, rest.splitter) : later_starts(masks, rest.splitter);
    uint64_t quotes = rest.splitter == TEKKEN ? 0 : mask_of(window, '\'', '\'', avx2) & ~past_end;
    starts = with_contractions(rest, starts, quotes, masks.letters);

    uint64_t hard = mask_of(window, 0x80, 0xFF, avx2) & ~past_end;
    if (cuts_at_capitals(rest.splitter)) hard |= mask_of(window, '/', '/', avx2) & masks.newlines << 1;
    // Only whitespace is cut by what follows it, so all is sure up to the last other byte that is known.
    uint64_t known = bits_below(first_bit(hard | past_end)) & ~masks.whitespace;
    uint64_t cuts = starts & bits_below(last_bit(known | 1) + 1) & ~UINT64_C(1);
    bool ends_here = first_bit(past_end) < WINDOW && known >> (rest.text.size - 1);
    return (AsciiCuts){ends_here ? cuts | UINT64_C(1) << rest.text.size : cuts, hard};
}

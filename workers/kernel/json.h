// Takes the text and a few other values out of each line of JSONL.
//
// A row is sure if it is one object in strict JSON whose text is a string. That is stricter than the parser in Python,
// which gets every other row and alone decides what is bad, and why.
#pragma once

#include "buffer.h"

enum { MAX_PATHS = 32, MAX_PATH_STEPS = 8, MAX_KEYS = 64 };

// The keys that lead from a row to a value.
typedef struct {
    Text steps[MAX_PATH_STEPS];
    size_t count;
} Path;

typedef struct {
    Path paths[MAX_PATHS];  // the first leads to the text
    size_t path_count;
    bool avx2;
    uint8_t *texts;  // with room for as many bytes as the lines have, and a WINDOW

    size_t texts_size;
    Buffer lengths;            // int64: of each row's text, which is empty unless the row is sure
    Buffer values[MAX_PATHS];  // for each other path, a JSON array of the rows' values, with null for none
    Buffer keys[MAX_KEYS];     // the top-level keys of the sure rows
    size_t key_count;
} Scan;

// Fills a scan that is all zeros but for its first group of members.
bool scan_json_lines(Scan *scan, Text lines);

void release_scan(Scan *scan);

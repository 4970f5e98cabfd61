#include "json.h"

#include "json_string.h"

// Python's parser has limits too, and these are well within them.
enum { MAX_DEPTH = 64, MAX_DIGITS = 100 };

typedef uint32_t PathSet;  // bit `n` stands for path `n`

// Functions that take a row return whether it is still sure.
typedef struct {
    Scan *scan;
    Text lines;
    size_t at;
    uint8_t *text_end;  // whatever else is unescaped goes here too, and is overwritten
    size_t next_key;    // rows mostly have their keys in one order
    Text values[MAX_PATHS];
} Row;

// A line's end is no part of any rule below, so nothing reads past it. The end of all lines looks the same.
static inline uint8_t peek(const Row *row) { return row->at < row->lines.size ? row->lines.bytes[row->at] : '\n'; }

static inline bool take(Row *row, uint8_t byte) {
    bool is_next = peek(row) == byte;
    row->at += is_next;
    return is_next;
}

static inline void skip_blanks(Row *row) {
    while (peek(row) == ' ' || peek(row) == '\t') row->at++;
}

static inline bool take_mark(Row *row, uint8_t mark) {
    skip_blanks(row);
    return take(row, mark);
}

static bool take_word(Row *row, const char *word) {
    while (*word && take(row, (uint8_t)*word)) word++;
    return !*word;
}

static bool take_digits(Row *row) {
    size_t start = row->at;
    while (peek(row) >= '0' && peek(row) <= '9') row->at++;
    return row->at > start && row->at - start <= MAX_DIGITS;
}

static bool take_number(Row *row) {
    take(row, '-');
    if (!take(row, '0') && !take_digits(row)) return false;
    if (take(row, '.') && !take_digits(row)) return false;
    if (!take(row, 'e') && !take(row, 'E')) return true;
    if (!take(row, '+')) take(row, '-');
    return take_digits(row);
}

// The string lasts until the next one is taken.
static bool take_string(Row *row, Text *string) {
    if (!take_mark(row, '"')) return false;
    Text rest = slice(row->lines, row->at, row->lines.size);
    Unescaped done = (row->scan->avx2 ? unescape_with_avx2 : unescape_portably)(rest, row->text_end);
    *string = (Text){row->text_end, done.written};
    row->at += done.read;
    return done.read;
}

static bool note_key(Row *row, Text key) {
    Scan *scan = row->scan;
    size_t index = row->next_key;
    if (index >= scan->key_count || !are_equal(contents_of(scan->keys + index), key))
        for (index = 0; index < scan->key_count && !are_equal(contents_of(scan->keys + index), key);) index++;
    row->next_key = index + 1;
    if (index < scan->key_count) return true;
    if (index == MAX_KEYS || !append(scan->keys + index, key.bytes, key.size)) return false;
    scan->key_count++;
    return true;
}

static PathSet paths_through(const Scan *scan, PathSet paths, size_t depth, Text key) {
    PathSet through = 0;
    for (; paths; paths &= paths - 1) {
        const Path *path = scan->paths + first_bit(paths);
        if (depth < path->count && are_equal(path->steps[depth], key)) through |= (PathSet)1 << first_bit(paths);
    }
    return through;
}

static bool take_value(Row *row, PathSet paths, size_t depth);

static bool take_members(Row *row, PathSet paths, size_t depth) {
    if (take_mark(row, '}')) return true;
    PathSet seen = 0;
    do {
        Text key;
        if (!take_string(row, &key) || (!depth && !note_key(row, key))) return false;
        PathSet through = paths_through(row->scan, paths, depth, key);
        bool is_repeated = through & seen;
        if (is_repeated || !take_mark(row, ':') || !take_value(row, through, depth + 1)) return false;
        seen |= through;
    } while (take_mark(row, ','));
    return take(row, '}');
}

static bool take_elements(Row *row, size_t depth) {
    if (take_mark(row, ']')) return true;
    do {
        if (!take_value(row, 0, depth + 1)) return false;
    } while (take_mark(row, ','));
    return take(row, ']');
}

// `paths` are those whose first `depth` steps lead here.
static bool take_value(Row *row, PathSet paths, size_t depth) {
    skip_blanks(row);
    size_t start = row->at;
    Text string = {0};
    bool is_sure;
    switch (peek(row)) {
        case '"': is_sure = take_string(row, &string); break;
        case '{': is_sure = depth < MAX_DEPTH && take(row, '{') && take_members(row, paths, depth); break;
        case '[': is_sure = depth < MAX_DEPTH && take(row, '[') && take_elements(row, depth); break;
        case 't': is_sure = take_word(row, "true"); break;
        case 'f': is_sure = take_word(row, "false"); break;
        case 'n': is_sure = take_word(row, "null"); break;
        default: is_sure = take_number(row);
    }
    for (; is_sure && paths; paths &= paths - 1) {
        size_t index = first_bit(paths);
        if (row->scan->paths[index].count != depth) continue;
        row->values[index] = slice(row->lines, start, row->at);
        if (index == 0) row->text_end += string.size;
    }
    return is_sure;
}

static bool take_row(Row *row) {
    if (!take_value(row, (PathSet)bits_below(row->scan->path_count), 0)) return false;
    take_mark(row, '\r');
    return peek(row) == '\n';
}

static bool append_values(Scan *scan, const Text *values, bool is_sure) {
    for (size_t index = 1; index < scan->path_count; index++) {
        Buffer *array = scan->values + index;
        Text value = is_sure && values[index].size ? values[index] : (Text){(const uint8_t *)"null", 4};
        if ((array->size > 1 && !append(array, ",", 1)) || !append(array, value.bytes, value.size)) return false;
    }
    return true;
}

static bool append_to_arrays(Scan *scan, const char *bracket) {
    for (size_t index = 1; index < scan->path_count; index++)
        if (!append(scan->values + index, bracket, 1)) return false;
    return true;
}

bool scan_json_lines(Scan *scan, Text lines) {
    // No string is longer than it was with its escapes, so the texts never catch up with what has been read.
    if (!append_to_arrays(scan, "[")) return false;
    Row row = {.scan = scan, .lines = lines};
    for (; row.at < lines.size; row.at++) {
        uint8_t *text = row.text_end = scan->texts + scan->texts_size;
        row.next_key = 0;
        for (size_t index = 0; index < scan->path_count; index++) row.values[index].size = 0;
        size_t key_count = scan->key_count;
        bool is_sure = take_row(&row) && row.text_end != text;
        while (!is_sure && scan->key_count > key_count) scan->keys[--scan->key_count].size = 0;
        int64_t length = is_sure ? row.text_end - text : 0;
        scan->texts_size += (size_t)length;
        if (!append(&scan->lengths, &length, sizeof length) || !append_values(scan, row.values, is_sure)) return false;
        while (peek(&row) != '\n') row.at++;
    }
    return append_to_arrays(scan, "]");
}

void release_scan(Scan *scan) {
    release(&scan->lengths);
    for (size_t index = 0; index < MAX_PATHS; index++) release(scan->values + index);
    for (size_t index = 0; index < MAX_KEYS; index++) release(scan->keys + index);
}

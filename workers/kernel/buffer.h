// Memory that grows. Throughout the kernel, a function that returns false has run out of memory, unless it says more.
#pragma once

#include <stdlib.h>

#include "text.h"

// `size` and `capacity` are in bytes, whatever the buffer holds. All zeros is an empty buffer.
typedef struct {
    uint8_t *bytes;
    size_t size, capacity;
} Buffer;

// Makes room for `more` bytes past the size. Pointers into the buffer are void afterwards.
static inline bool reserve(Buffer *buffer, size_t more) {
    if (buffer->bytes && more <= buffer->capacity - buffer->size) return true;
    if (more > SIZE_MAX / 4 - buffer->size) return false;
    size_t capacity = buffer->size + buffer->size / 2 + more + 1;
    uint8_t *bytes = realloc(buffer->bytes, capacity);
    if (!bytes) return false;
    buffer->bytes = bytes;
    buffer->capacity = capacity;
    return true;
}

static inline void *end_of(const Buffer *buffer) { return buffer->bytes + buffer->size; }

// Sets the size, after a loop has written into reserved room.
static inline void set_end(Buffer *buffer, const void *end) {
    buffer->size = (size_t)((const uint8_t *)end - buffer->bytes);
}

static inline bool append(Buffer *buffer, const void *bytes, size_t size) {
    if (!reserve(buffer, size)) return false;
    if (size) memcpy(end_of(buffer), bytes, size);
    buffer->size += size;
    return true;
}

static inline bool append_32(Buffer *buffer, uint32_t number) { return append(buffer, &number, sizeof number); }

static inline Text contents_of(const Buffer *buffer) { return (Text){buffer->bytes, buffer->size}; }

static inline void release(Buffer *buffer) {
    free(buffer->bytes);
    *buffer = (Buffer){0};
}

// Empties a buffer for its next use. What one huge text has needed is given back, so that memory stays flat.
static inline void recycle(Buffer *buffer) {
    buffer->size = 0;
    if (buffer->capacity > 16 << 20) release(buffer);
}

// Python's objects as the kernel's, and back. An array comes as `bytes` or from NumPy, and goes back as a `bytearray`.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "buffer.h"

static bool require(bool condition, const char *problem) {
    if (!condition) PyErr_SetString(PyExc_ValueError, problem);
    return condition;
}

// For a function that has returned false. A callback may have said why.
static PyObject *failure(void) { return PyErr_Occurred() ? NULL : PyErr_NoMemory(); }

// A converter for `O&`. The bytes last as long as the object.
static int to_text(PyObject *object, void *result) {
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_Parse(object, "y#", &bytes, &size)) return false;
    static const uint64_t NOTHING;  // aligned for any array
    *(Text *)result = (Text){size ? (const uint8_t *)bytes : (const uint8_t *)&NOTHING, (size_t)size};
    return true;
}

static bool is_array(Text array, size_t item_size) {
    return !array.size || (array.size % item_size == 0 && (uintptr_t)array.bytes % item_size == 0);
}

// Reads a tuple of an array's items and their lists' int64 lengths.
static bool read_column(PyObject *object, size_t item_size, Column *result) {
    Text items, lengths;
    if (!require(PyTuple_Check(object), "a column must be a tuple")) return false;
    if (!PyArg_ParseTuple(object, "O&O&", to_text, &items, to_text, &lengths)) return false;
    if (!require(is_array(items, item_size) && is_array(lengths, sizeof(int64_t)), "a column has the wrong types"))
        return false;
    Column column = {items.bytes, lengths.size ? (const int64_t *)lengths.bytes : NULL, lengths.size / sizeof(int64_t)};
    size_t left = items.size / item_size;
    for (size_t index = 0; index < column.count; index++) {
        uint64_t length = (uint64_t)column.lengths[index];
        if (!require(length <= left && length <= INT32_MAX, "a text is longer than its column, or than 2 GB"))
            return false;
        left -= length;
    }
    *result = column;
    return require(!left, "a column has bytes that are in no text");
}

// Converters for `O&`, of columns of UTF-8, of ids, and of words' hashes.
static int to_column(PyObject *object, void *result) { return read_column(object, 1, result); }
static int to_ids(PyObject *object, void *result) { return read_column(object, sizeof(uint32_t), result); }
static int to_hashes(PyObject *object, void *result) { return read_column(object, sizeof(uint64_t), result); }

static PyObject *new_array(size_t count, size_t item_size) {
    return count > PY_SSIZE_T_MAX / item_size ? PyErr_NoMemory()
                                              : PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(count * item_size));
}

static void *items_of(PyObject *array) { return PyByteArray_AsString(array); }

static PyObject *copy_of(const Buffer *buffer) {
    return PyByteArray_FromStringAndSize((const char *)buffer->bytes, (Py_ssize_t)buffer->size);
}

static PyObject *bytes_of(Text text) {
    return PyBytes_FromStringAndSize((const char *)text.bytes, (Py_ssize_t)text.size);
}

static PyObject *list_of(const Buffer *buffers, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t index = 0; list && index < count; index++) {
        PyObject *item = bytes_of(contents_of(buffers + index));
        if (!item || PyList_SetItem(list, (Py_ssize_t)index, item)) Py_CLEAR(list);
    }
    return list;
}

// The kernel as a Python module. Every size and alignment that the other files rely on is checked here.
// `_native.pyi` has the signatures. An array comes as `bytes` or from NumPy, and goes back as a `bytearray`.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "encoder.h"
#include "fasttext.h"
#include "json.h"
#include "window.h"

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
    *(Text *)result = (Text){(const uint8_t *)(size ? bytes : ""), (size_t)size};
    return true;
}

static bool is_array(Text array, size_t item_size) {
    return !array.size || (array.size % item_size == 0 && (uintptr_t)array.bytes % item_size == 0);
}

// A converter for `O&`, of a tuple of the bytes and their int64 lengths.
static int to_column(PyObject *object, void *result) {
    Text bytes, lengths;
    if (!require(PyTuple_Check(object), "a column must be a tuple")) return false;
    if (!PyArg_ParseTuple(object, "O&O&", to_text, &bytes, to_text, &lengths)) return false;
    if (!require(is_array(lengths, sizeof(int64_t)), "a column's lengths must be int64")) return false;
    Column column = {bytes.bytes, lengths.size ? (const int64_t *)lengths.bytes : NULL, lengths.size / sizeof(int64_t)};
    size_t left = bytes.size;
    for (size_t index = 0; index < column.count; index++) {
        uint64_t length = (uint64_t)column.lengths[index];
        if (!require(length <= left && length <= INT32_MAX, "a text is longer than its column, or than 2 GB"))
            return false;
        left -= length;
    }
    *(Column *)result = column;
    return require(!left, "a column has bytes that are in no text");
}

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

// Encoders

typedef struct {
    Encoder encoder;
    PyObject *tables;  // which the vocabulary points into
    bool is_busy;      // a callback lets other threads run
} HeldEncoder;

static void free_encoder(PyObject *capsule) {
    HeldEncoder *held = PyCapsule_GetPointer(capsule, "encoder");
    release_encoder(&held->encoder);
    Py_DECREF(held->tables);
    free(held);
}

static int to_encoder(PyObject *capsule, void *result) {
    return (*(HeldEncoder **)result = PyCapsule_GetPointer(capsule, "encoder")) != NULL;
}

// Returns the named table, which has at least `least` items, and sets `count` to their number. Once an error is set,
// it returns NULL.
static const void *table(PyObject *tables, const char *name, size_t item_size, size_t least, size_t *count) {
    PyObject *object = PyDict_GetItemString(tables, name);
    Text array = {0};
    if (PyErr_Occurred() || (object && !to_text(object, &array))) return NULL;
    if (!is_array(array, item_size) || array.size / item_size < least || array.size / item_size > UINT32_MAX) {
        PyErr_Format(PyExc_ValueError, "the table %s has the wrong size or type", name);
        return NULL;
    }
    if (count) *count = array.size / item_size;
    return array.size ? array.bytes : NULL;
}

static PairTable pair_table(PyObject *tables, const char *seeds, const char *slots, bool is_needed) {
    PairTable pairs = {0};
    pairs.seeds = table(tables, seeds, sizeof *pairs.seeds, is_needed, &pairs.buckets);
    pairs.slots = table(tables, slots, sizeof *pairs.slots, is_needed, &pairs.slot_count);
    return pairs;
}

static bool read_vocabulary(PyObject *tables, Vocabulary *vocabulary) {
    int model = vocabulary->model, splitter = vocabulary->splitter;
    if (!require(model >= 0 && model < MODELS && splitter >= 0 && splitter < SPLITTERS, "no such model or splitter"))
        return false;
    bool merges = is_bpe(vocabulary), spells = model == WORD_PIECE || model == UNIGRAM;
    bool has_classes = splitter != BY_PAIRS || vocabulary->normalizing == THOSE_THAT_CHANGE;
    vocabulary->trie.children = pair_table(tables, "child_seeds", "child_slots", true);
    vocabulary->trie.tokens = table(tables, "tokens", sizeof(uint32_t), ROOTS, &vocabulary->trie.nodes);
    vocabulary->classes = table(tables, "classes", 1, has_classes ? CODE_POINTS : 0, NULL);
    vocabulary->cuts = table(tables, "cuts", 1, splitter == BY_PAIRS ? BYTE_PAIRS : 0, NULL);
    vocabulary->byte_ids = table(tables, "byte_ids", sizeof(uint32_t), merges ? 256 : 0, NULL);
    vocabulary->byte_pair_ranks = table(tables, "byte_pair_ranks", sizeof(uint32_t), merges ? BYTE_PAIRS : 0, NULL);
    vocabulary->character_ids = pair_table(tables, "character_seeds", "character_slots", model == CHARACTER_BPE);
    vocabulary->ranks = pair_table(tables, "rank_seeds", "rank_slots", merges);
    vocabulary->merged_ids = table(tables, "merged_ids", sizeof(uint32_t), 0, &vocabulary->merges);
    vocabulary->spellings = table(tables, "spellings", 1, spells ? 256 : 0, NULL);
    vocabulary->scores = table(tables, "scores", sizeof(double), 0, &vocabulary->score_count);
    return !PyErr_Occurred() &&
           require(vocabulary->trie.nodes <= NO_ID && vocabulary->merges <= NO_VALUE, "too many tokens or merges");
}

static PyObject *new_encoder(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords) {
    static char *names[] = {
        "",   "splitter", "model", "space_rule", "normalizing", "unknown_id", "unknown_score", "max_word_characters",
        NULL,
    };
    Vocabulary vocabulary = {0};
    PyObject *tables;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O!ii|iiIdI", names, &PyDict_Type, &tables,
                                     &vocabulary.splitter, &vocabulary.model, &vocabulary.space_rule,
                                     &vocabulary.normalizing, &vocabulary.unknown_id, &vocabulary.unknown_score,
                                     &vocabulary.max_word_characters))
        return NULL;
    if (!(tables = PyDict_Copy(tables))) return NULL;
    HeldEncoder *held = read_vocabulary(tables, &vocabulary) ? calloc(1, sizeof *held) : NULL;
    PyObject *capsule = held ? PyCapsule_New(held, "encoder", free_encoder) : NULL;
    if (!capsule) {
        Py_DECREF(tables);
        free(held);
        return failure();
    }
    held->tables = tables;
    held->encoder.vocabulary = vocabulary;
    start_encoder(&held->encoder);
    return capsule;
}

static bool call_python(void *function, Text argument, Buffer *result) {
    PyObject *returned = PyObject_CallFunction(function, "y#", argument.bytes, (Py_ssize_t)argument.size);
    Text text;
    bool is_done = returned && to_text(returned, &text) && append(result, text.bytes, text.size);
    Py_XDECREF(returned);
    return is_done;
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HeldEncoder *held;
    Column texts;
    int parse_special, avx2;
    PyObject *normalize, *spell;
    if (!PyArg_ParseTuple(arguments, "O&O&pOOp", to_encoder, &held, to_column, &texts, &parse_special, &normalize,
                          &spell, &avx2))
        return NULL;
    PyObject *lengths =
        require(!held->is_busy, "another thread has the encoder") ? new_array(texts.count, sizeof(int64_t)) : NULL;
    if (!lengths) return NULL;
    Request request = {parse_special, avx2 && cpu_has_avx2(), {call_python, normalize}, {call_python, spell}};
    held->is_busy = true;
    Status status = encode_texts(&held->encoder, texts, request, items_of(lengths));
    require(status != DOUBTFUL, "an added token that depends on its neighbours");
    PyObject *result = status == DONE ? Py_BuildValue("NO", copy_of(&held->encoder.ids), lengths) : failure();
    held->is_busy = false;
    Py_DECREF(lengths);
    return result;
}

static PyObject *count_special(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HeldEncoder *held;
    Column texts;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_encoder, &held, to_column, &texts)) return NULL;
    PyObject *counts = new_array(texts.count, sizeof(int64_t));
    if (counts) count_special_strings(&held->encoder, texts, items_of(counts));
    return counts;
}

// fastText

typedef struct {
    Embedder embedder;
    PyObject *arguments;  // which the embedder points into
} HeldEmbedder;

static void free_embedder(PyObject *capsule) {
    HeldEmbedder *held = PyCapsule_GetPointer(capsule, "embedder");
    release_embedder(&held->embedder);
    Py_DECREF(held->arguments);
    free(held);
}

static bool read_embedder(PyObject *arguments, Embedder *embedder) {
    Text rows, kept;
    Py_ssize_t word_count, dimension;
    if (!PyArg_ParseTuple(arguments, "O&nO&nO&IIII", to_column, &embedder->entries, &word_count, to_text, &rows,
                          &dimension, to_text, &kept, &embedder->buckets, &embedder->min_characters,
                          &embedder->max_characters, &embedder->max_words))
        return false;
    bool has_all_buckets = is_array(kept, sizeof(int32_t)) && kept.size / sizeof(int32_t) == embedder->buckets;
    bool has_usual_sizes = dimension > 0 && dimension <= UINT16_MAX && embedder->entries.count < INT32_MAX;
    if (!require(has_usual_sizes && word_count >= 0 && (has_all_buckets || !kept.size),
                 "the model's sizes do not agree"))
        return false;
    embedder->word_count = (size_t)word_count;
    embedder->dimension = (size_t)dimension;
    embedder->rows = rows.bytes;
    embedder->row_count = rows.size / sizeof(float) / embedder->dimension;
    embedder->kept_buckets = kept.size ? (const int32_t *)kept.bytes : NULL;
    return true;
}

static PyObject *new_embedder(PyObject *Py_UNUSED(module), PyObject *arguments) {
    HeldEmbedder *held = calloc(1, sizeof *held);
    PyObject *capsule = held ? PyCapsule_New(held, "embedder", free_embedder) : NULL;
    if (!capsule) {
        free(held);
        return failure();
    }
    held->arguments = Py_NewRef(arguments);
    if (read_embedder(arguments, &held->embedder) && start_embedder(&held->embedder)) return capsule;
    Py_DECREF(capsule);
    return failure();
}

static PyObject *embed(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    Column texts;
    Py_ssize_t max_characters;
    if (!PyArg_ParseTuple(arguments, "OO&n", &capsule, to_column, &texts, &max_characters)) return NULL;
    HeldEmbedder *held = PyCapsule_GetPointer(capsule, "embedder");
    PyObject *means = held ? new_array(texts.count, held->embedder.dimension * sizeof(float)) : NULL;
    if (!means || embed_texts(&held->embedder, texts, (size_t)max_characters, items_of(means))) return means;
    Py_DECREF(means);
    return failure();
}

// Rows

// A converter for `O&`, of a tuple of paths, each of which is a tuple of bytes.
static int to_paths(PyObject *paths, void *result) {
    Scan *scan = result;
    Py_ssize_t count = PyTuple_Size(paths);
    if (count < 0 || !require(count > 0 && count <= MAX_PATHS, "too many keys, or none")) return false;
    for (; scan->path_count < (size_t)count; scan->path_count++) {
        Path *path = scan->paths + scan->path_count;
        PyObject *steps = PyTuple_GetItem(paths, (Py_ssize_t)scan->path_count);
        Py_ssize_t depth = PyTuple_Size(steps);
        if (depth < 0 || !require(depth > 0 && depth <= MAX_PATH_STEPS, "a key has too many dots")) return false;
        for (; path->count < (size_t)depth; path->count++)
            if (!to_text(PyTuple_GetItem(steps, (Py_ssize_t)path->count), path->steps + path->count)) return false;
    }
    return true;
}

static PyObject *scan_json(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Scan scan = {0};
    Text lines;
    int avx2;
    if (!PyArg_ParseTuple(arguments, "O&O&p", to_text, &lines, to_paths, &scan, &avx2)) return NULL;
    scan.avx2 = avx2 && cpu_has_avx2();
    PyObject *texts = new_array(lines.size + WINDOW, 1);
    if (!texts) return NULL;
    scan.texts = items_of(texts);
    bool is_done = scan_json_lines(&scan, lines) && !PyByteArray_Resize(texts, (Py_ssize_t)scan.texts_size);
    PyObject *result =
        is_done ? Py_BuildValue("ONNN", texts, copy_of(&scan.lengths), list_of(scan.values + 1, scan.path_count - 1),
                                list_of(scan.keys, scan.key_count))
                : failure();
    Py_DECREF(texts);
    release_scan(&scan);
    return result;
}

static PyObject *hash_each(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *function, *seed;
    Column texts;
    if (!PyArg_ParseTuple(arguments, "OO&O", &function, to_column, &texts, &seed)) return NULL;
    PyObject *hashes = new_array(texts.count, sizeof(uint64_t));
    for (size_t index = 0; hashes && index < texts.count; index++) {
        PyObject *text = bytes_of(take_text(&texts, index));
        PyObject *hash = text ? PyObject_CallFunctionObjArgs(function, text, seed, NULL) : NULL;
        if (hash) ((uint64_t *)items_of(hashes))[index] = PyLong_AsUnsignedLongLongMask(hash);
        if (PyErr_Occurred()) Py_CLEAR(hashes);
        Py_XDECREF(text);
        Py_XDECREF(hash);
    }
    return hashes;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"new_encoder", (PyCFunction)(void (*)(void))new_encoder, METH_VARARGS | METH_KEYWORDS, NULL},
        {"encode", encode, METH_VARARGS, NULL},
        {"count_special", count_special, METH_VARARGS, NULL},
        {"new_embedder", new_embedder, METH_VARARGS, NULL},
        {"embed", embed, METH_VARARGS, NULL},
        {"scan_json", scan_json, METH_VARARGS, NULL},
        {"hash_each", hash_each, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};
    return PyModuleDef_Init(&definition);
}

// The kernel as a Python module. Every size and alignment that the other files rely on is checked here.
// `_native.pyi` has the signatures.
#include "arguments.h"
#include "decoding.h"
#include "encoder.h"
#include "fasttext.h"
#include "folding.h"
#include "json.h"
#include "ngrams.h"
#include "window.h"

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

// Words

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Text bytes, offsets;
    Column lists;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", to_text, &bytes, to_text, &offsets, to_ids, &lists)) return NULL;
    size_t count = offsets.size / sizeof(uint32_t);
    if (!require(is_array(offsets, sizeof(uint32_t)) && count >= 2 && count <= UINT32_MAX, "no spellings")) return NULL;
    Spellings spellings = {bytes.bytes, (const uint32_t *)offsets.bytes, (uint32_t)count - 2};
    size_t disorder = (size_t)spellings.offsets[count - 1] + SPELLING_BLOCK > bytes.size;
    for (size_t at = 1; at < count; at++) disorder |= spellings.offsets[at - 1] > spellings.offsets[at];
    PyObject *sizes = require(!disorder, "wrong offsets") ? new_array(lists.count, sizeof(int64_t)) : NULL;
    if (!sizes) return NULL;
    size_t total = measure_texts(spellings, lists, items_of(sizes));
    PyObject *texts = new_array(total + SPELLING_BLOCK, 1);
    if (texts) decode_texts(spellings, lists, items_of(texts), total);
    if (texts && PyByteArray_Resize(texts, (Py_ssize_t)total)) Py_CLEAR(texts);
    return Py_BuildValue("NN", texts, sizes);
}

static PyObject *fold(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static FoldingJob *const JOBS[] = {append_folded, append_word_hashes, append_word_starts};
    Text firsts, characters;
    Column texts;
    unsigned job;
    int avx2;
    if (!PyArg_ParseTuple(arguments, "O&O&O&Ip", to_text, &firsts, to_text, &characters, to_column, &texts, &job,
                          &avx2))
        return NULL;
    if (!require(firsts.size && is_array(firsts, sizeof(uint32_t)) && job < sizeof JOBS / sizeof *JOBS, "no folding"))
        return NULL;
    Folding folding = {(const uint32_t *)firsts.bytes, firsts.size / sizeof(uint32_t) - 1,
                       (const Folded *)characters.bytes, characters.size / sizeof(Folded), avx2 && cpu_has_avx2()};
    Buffer scratch = {0}, items = {0}, sizes = {0};
    bool is_done = true;
    for (size_t index = 0; is_done && index < texts.count; index++) {
        size_t before = items.size;
        is_done = JOBS[job](&folding, take_text(&texts, index), &scratch, &items);
        is_done = is_done && append(&sizes, &(uint64_t){items.size - before}, sizeof(uint64_t));
    }
    PyObject *result = is_done ? Py_BuildValue("NN", copy_of(&items), copy_of(&sizes)) : failure();
    release(&scratch);
    release(&items);
    release(&sizes);
    return result;
}

static bool read_filter(Text cells, Py_ssize_t anchor, PhraseFilter *filter) {
    size_t count = cells.size / sizeof(uint64_t);
    if (!require(is_array(cells, sizeof(uint64_t)) && count > 1 && anchor > 0, "no filter")) return false;
    *filter = (PhraseFilter){(uint64_t *)cells.bytes, 64 - (unsigned)last_bit(count), (size_t)anchor};
    return true;
}

static PyObject *index_phrases(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Text cells, words, spans;
    Py_ssize_t anchor;
    PhraseFilter filter;
    if (!PyArg_ParseTuple(arguments, "O&nO&O&", to_text, &cells, &anchor, to_text, &words, to_text, &spans) ||
        !read_filter(cells, anchor, &filter) ||
        !require(is_array(words, sizeof(uint64_t)) && is_array(spans, sizeof(uint64_t)), "phrases have the wrong type"))
        return NULL;
    size_t count = spans.size / sizeof(uint64_t) / 2;
    const uint64_t *span = (const uint64_t *)spans.bytes;
    PyObject *hashes = new_array(count, sizeof(uint64_t));
    for (size_t index = 0; hashes && index < count; index++, span += 2) {
        if (require(span[0] <= span[1] && span[1] <= words.size / sizeof(uint64_t), "a phrase lies outside the words"))
            ((uint64_t *)items_of(hashes))[index] =
                add_phrase(filter, (Hashes){(const uint64_t *)words.bytes + span[0], span[1] - span[0]});
        else
            Py_CLEAR(hashes);
    }
    return hashes;
}

static PyObject *find(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Text cells;
    Py_ssize_t anchor;
    Column texts;
    int avx2;
    PhraseFilter filter;
    if (!PyArg_ParseTuple(arguments, "O&nO&p", to_text, &cells, &anchor, to_hashes, &texts, &avx2) ||
        !read_filter(cells, anchor, &filter))
        return NULL;
    Buffer occurrences = {0};
    PyObject *result =
        find_phrases(filter, texts, avx2 && cpu_has_avx2(), &occurrences) ? copy_of(&occurrences) : failure();
    release(&occurrences);
    return result;
}

static PyObject *band_keys(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Column texts;
    unsigned char rows;
    int avx2;
    if (!PyArg_ParseTuple(arguments, "O&bp", to_hashes, &texts, &rows, &avx2)) return NULL;
    PyObject *keys = new_array(texts.count, BANDS * sizeof(uint64_t));
    if (keys && !hash_bands(texts, rows, avx2 && cpu_has_avx2(), items_of(keys))) Py_CLEAR(keys);
    return keys ? keys : failure();
}

static PyObject *similarities(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Column ones, others;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_hashes, &ones, to_hashes, &others) ||
        !require(ones.count == others.count, "the texts are not pairs"))
        return NULL;
    PyObject *figures = new_array(ones.count, sizeof(double));
    if (figures && !compare_texts(ones, others, items_of(figures))) Py_CLEAR(figures);
    return figures ? figures : failure();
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
        {"decode", decode, METH_VARARGS, NULL},
        {"fold", fold, METH_VARARGS, NULL},
        {"index_phrases", index_phrases, METH_VARARGS, NULL},
        {"find_phrases", find, METH_VARARGS, NULL},
        {"band_keys", band_keys, METH_VARARGS, NULL},
        {"similarities", similarities, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};
    return PyModuleDef_Init(&definition);
}

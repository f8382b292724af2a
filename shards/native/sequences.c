/* Widening packed sequences into a batch's inputs, labels and positions. */
#include "core.h"

enum { IGNORED = -100, PREFETCHED_BYTES = 512 };

/* Where a piece of a document starts among a group's tokens, and among the bytes of its keys. */
typedef struct {
    int64_t token, key;
} Edge;

/* One row of the batch. Its pointers lead into bytes objects, which the caller holds. */
typedef struct {
    Py_buffer tokens;
    const char *mask, *keys; /* Like the tokens, of its whole group. The mask may be NULL. */
    const Edge *edges;       /* Of each of its pieces, and then of the end. */
    size_t pieces, width;
    bool is_signed;
    int64_t padding;
} Sequence;

/* The items of a SequenceGroup in token_groups.py. */
enum { TOKENS, WIDTH, IS_SIGNED, MASK, KEYS, FIRST_PIECES, EDGES, PADDING, GROUP_ITEMS };

static const char *bytes_in(PyObject *group, Py_ssize_t item, size_t *size) {
    PyObject *bytes = PyTuple_GetItem(group, item);
    if (!PyBytes_CheckExact(bytes)) return NULL;
    *size = (size_t)Py_SIZE(bytes);
    return PyBytes_AsString(bytes);
}

/* Find a row in its group. False unless all its pieces lie within the group and fit `length`. */
static bool locate(PyObject *group, size_t row, size_t length, Sequence *sequence) {
    if (!PyTuple_Check(group) || PyTuple_Size(group) < GROUP_ITEMS) return false;
    if (PyObject_GetBuffer(PyTuple_GetItem(group, TOKENS), &sequence->tokens, PyBUF_SIMPLE)) return false;
    size_t token_bytes = (size_t)sequence->tokens.len;
    size_t mask_bytes = 0, key_bytes = 0, first_bytes = 0, edge_bytes = 0;
    const int64_t *firsts = (const int64_t *)bytes_in(group, FIRST_PIECES, &first_bytes);
    const Edge *edges = (const Edge *)bytes_in(group, EDGES, &edge_bytes);
    sequence->mask = bytes_in(group, MASK, &mask_bytes);
    sequence->keys = bytes_in(group, KEYS, &key_bytes);
    sequence->is_signed = PyTuple_GetItem(group, IS_SIGNED) == Py_True;
    size_t width = sequence->width = PyLong_AsSize_t(PyTuple_GetItem(group, WIDTH));
    sequence->padding = PyLong_AsLongLong(PyTuple_GetItem(group, PADDING));
    if (!firsts || !edges || !sequence->mask || !sequence->keys || PyErr_Occurred() ||
        !(width == 4 || width == (sequence->is_signed ? 8 : 2)) ||
        (uintptr_t)sequence->tokens.buf % width || (mask_bytes && mask_bytes != token_bytes / width) ||
        row == SIZE_MAX || row + 1 >= first_bytes / sizeof *firsts)
        return false;
    size_t first = (size_t)firsts[row], stop = (size_t)firsts[row + 1];
    if (first > stop || stop >= edge_bytes / sizeof *edges) return false;
    for (const Edge *edge = edges + first; edge < edges + stop; edge++)
        if (edge[0].token >= edge[1].token || edge[0].key > edge[1].key) return false;
    sequence->edges = edges + first;
    sequence->pieces = stop - first;
    if (!mask_bytes) sequence->mask = NULL;
    return edges[first].token >= 0 && (size_t)edges[stop].token <= token_bytes / width &&
           edges[first].key >= 0 && (size_t)edges[stop].key <= key_bytes &&
           (size_t)(edges[stop].token - edges[first].token) <= length;
}

#define WIDEN(type) \
    for (size_t n = 0; n < size; n++) { \
        inputs[n] = labels[n] = (int64_t)((const type *)sequence->tokens.buf)[start + n]; \
        positions[n] = (int64_t)n; \
    }

static inline __attribute__((always_inline)) void fill_row(const Sequence *sequence, size_t length,
                                                           int64_t *restrict inputs,
                                                           int64_t *restrict labels,
                                                           int64_t *restrict positions) {
    for (const Edge *edge = sequence->edges; edge < sequence->edges + sequence->pieces; edge++) {
        size_t start = (size_t)edge->token, size = (size_t)edge[1].token - start;
        if (sequence->width == 2) { WIDEN(uint16_t) }
        else if (sequence->width == 8) { WIDEN(int64_t) }
        else if (sequence->is_signed) { WIDEN(int32_t) }
        else { WIDEN(uint32_t) }
        const char *mask = sequence->mask;
        for (size_t n = 0; mask && n < size; n++) labels[n] = mask[start + n] ? labels[n] : IGNORED;
        labels[0] = IGNORED;
        inputs += size, labels += size, positions += size, length -= size;
    }
    for (size_t n = 0; n < length; n++)
        inputs[n] = sequence->padding, labels[n] = IGNORED, positions[n] = (int64_t)n;
}

static inline __attribute__((always_inline)) void fill_rows(const Sequence *sequences, size_t count,
                                                            size_t length, int64_t *out) {
    for (size_t row = 0; row < count; row++) {
        /* A shuffled sequence has left the processor's cache, so ask for its start ahead of need. */
        const Sequence *next = sequences + (row + 1) % count;
        uintptr_t start = (uintptr_t)next->tokens.buf + (size_t)next->edges->token * next->width;
        for (size_t at = 0; at < PREFETCHED_BYTES; at += CACHE_LINE)
            __builtin_prefetch((const void *)(start + at));
        int64_t *inputs = out + row * length;
        fill_row(sequences + row, length, inputs, inputs + count * length, inputs + 2 * count * length);
    }
}

/* The same C, which the compiler turns into wider instructions where the processor has them. */
WITH_AVX2 static void fill_rows_avx2(const Sequence *sequences, size_t count, size_t length, int64_t *out) {
    fill_rows(sequences, count, length, out);
}

static PyObject *keys_of(const Sequence *sequence) {
    PyObject *keys = PyList_New((Py_ssize_t)sequence->pieces);
    for (size_t n = 0; keys && n < sequence->pieces; n++) {
        const Edge *edge = sequence->edges + n;
        PyObject *key = PyUnicode_DecodeUTF8(sequence->keys + edge->key, edge[1].key - edge->key, NULL);
        if (!key || PyList_SetItem(keys, (Py_ssize_t)n, key)) Py_CLEAR(keys);
    }
    return keys;
}

/* A list with the keys of each sequence, and one with its number of tokens. */
static PyObject *keys_and_counts(const Sequence *sequences, Py_ssize_t count) {
    PyObject *keys = PyList_New(count), *counts = PyList_New(count), *result = NULL;
    bool made = keys && counts;
    for (Py_ssize_t n = 0; made && n < count; n++) {
        const Edge *edges = sequences[n].edges;
        PyObject *own = keys_of(sequences + n);
        made = own && !PyList_SetItem(keys, n, own) &&
               (own = PyLong_FromLongLong(edges[sequences[n].pieces].token - edges->token)) &&
               !PyList_SetItem(counts, n, own);
    }
    if (made) result = PyTuple_Pack(2, keys, counts);
    Py_XDECREF(keys);
    Py_XDECREF(counts);
    return result;
}

PyObject *core_fill_sequences(PyObject *module, PyObject *args) {
    PyObject *groups, *result = NULL;
    Py_buffer rows, out;
    int vectors = true;
    if (!PyArg_ParseTuple(args, "O!y*w*|p", &PyTuple_Type, &groups, &rows, &out, &vectors)) return NULL;
    size_t count = (size_t)PyTuple_Size(groups), row_bytes = 3 * count * sizeof(int64_t);
    Sequence *sequences = calloc(count + 1, sizeof(Sequence));
    bool fits = sequences && count && holds_int64(&rows) && holds_int64(&out) &&
                (size_t)rows.len == count * sizeof(int64_t) && !((size_t)out.len % row_bytes);
    size_t length = fits ? (size_t)out.len / row_bytes : 0;
    for (size_t n = 0; fits && n < count; n++)
        fits = locate(PyTuple_GetItem(groups, (Py_ssize_t)n), (size_t)((const int64_t *)rows.buf)[n],
                      length, sequences + n);
    if (fits && (result = keys_and_counts(sequences, (Py_ssize_t)count))) {
        Py_BEGIN_ALLOW_THREADS
        if (vectors && has_avx2()) fill_rows_avx2(sequences, count, length, out.buf);
        else fill_rows(sequences, count, length, out.buf);
        Py_END_ALLOW_THREADS
    }
    for (size_t n = 0; sequences && n < count; n++) PyBuffer_Release(&sequences[n].tokens);
    free(sequences);
    PyBuffer_Release(&rows);
    PyBuffer_Release(&out);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

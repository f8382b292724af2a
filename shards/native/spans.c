/* Gathering a batch of table rows, each of which is a span of bytes in one of many blocks. */
#include "core.h"

enum { PREFETCHED_SPANS = 8, CACHE_LINE = 64, MOST_PREFETCHED_BYTES = 512 };

/* Where a span lies, or NULL if it is not wholly inside a bytearray. */
static const char *span_in(PyObject *block, int64_t start, int64_t size) {
    if (!PyByteArray_CheckExact(block) || start < 0 || size < 0) return NULL;
    return size <= PyByteArray_Size(block) - start ? PyByteArray_AsString(block) + start : NULL;
}

static bool copy_spans(PyObject *blocks, const int64_t *starts, const int64_t *sizes, Py_buffer *out) {
    Py_ssize_t count = PyList_Size(blocks), room = out->len;
    const char *coming[PREFETCHED_SPANS];
    char *next = out->buf;
    /* A shuffled row has left the processor's cache, so its bytes are asked for ahead of need. */
    for (Py_ssize_t n = 0; n < count + PREFETCHED_SPANS; n++) {
        const char **span = coming + n % PREFETCHED_SPANS;
        if (n >= PREFETCHED_SPANS) {
            size_t size = (size_t)sizes[n - PREFETCHED_SPANS];
            if (size) memcpy(next, *span, size);
            next += size;
        }
        if (n >= count) continue;
        *span = span_in(PyList_GetItem(blocks, n), starts[n], sizes[n]);
        if (!*span || sizes[n] > room) return false;
        room -= (Py_ssize_t)sizes[n];
        for (int64_t at = 0; at < sizes[n] && at < MOST_PREFETCHED_BYTES; at += CACHE_LINE)
            __builtin_prefetch(*span + at);
    }
    return !room;
}

static bool has_int64s(const Py_buffer *values, Py_ssize_t count) {
    return values->itemsize == sizeof(int64_t) && !((uintptr_t)values->buf % sizeof(int64_t)) &&
           values->len / values->itemsize == count;
}

/* This keeps the GIL, without which another thread could resize a bytearray. */
PyObject *core_gather_spans(PyObject *module, PyObject *args) {
    PyObject *blocks;
    Py_buffer starts, sizes, out;
    if (!PyArg_ParseTuple(args, "O!y*y*w*", &PyList_Type, &blocks, &starts, &sizes, &out)) return NULL;
    Py_ssize_t count = PyList_Size(blocks);
    bool copied = has_int64s(&starts, count) && has_int64s(&sizes, count) &&
                  copy_spans(blocks, starts.buf, sizes.buf, &out);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&out);
    return PyBool_FromLong(copied);
}

/* Widening packed sequences into a batch's inputs, labels and positions, in one pass over each.

   This keeps the GIL. It is brief, and getting the GIL back from a reading thread takes longer. */
#include "core.h"

enum { IGNORED = -100 };

#define WIDEN(type) \
    for (size_t n = 0; n < count; n++) inputs[n] = (int64_t)((const type *)tokens->buf)[n]; \
    return true

static bool widen(const Py_buffer *tokens, size_t count, int64_t *restrict inputs) {
    char kind = tokens->format[1] ? 0 : tokens->format[0];
    if ((uintptr_t)tokens->buf % (size_t)tokens->itemsize) return false;
    if (kind == 'H') { WIDEN(uint16_t); }
    if (kind == 'I') { WIDEN(uint32_t); }
    if (kind == 'i') { WIDEN(int32_t); }
    if (kind == 'l') { WIDEN(long); }
    return false;
}

/* One row, from its tokens, its marks (or none at all), and the sizes of its pieces. */
static bool fill_row(const Py_buffer *tokens, const Py_buffer *ignored, PyObject *sizes, int64_t padding,
                     size_t length, int64_t *restrict inputs, int64_t *restrict labels,
                     int64_t *restrict positions) {
    size_t count = tokens->itemsize ? (size_t)(tokens->len / tokens->itemsize) : SIZE_MAX, done = 0;
    if (count > length || (ignored->len && (size_t)ignored->len != count)) return false;
    if (!widen(tokens, count, inputs)) return false;
    memcpy(labels, inputs, count * sizeof(int64_t));
    for (Py_ssize_t n = 0; n < ignored->len; n++)
        labels[n] = ((const char *)ignored->buf)[n] ? IGNORED : labels[n];
    for (Py_ssize_t piece = 0; piece < PyList_Size(sizes); piece++) {
        size_t size = PyLong_AsSize_t(PyList_GetItem(sizes, piece));
        if (!size || size > count - done) return false;
        for (size_t n = 0; n < size; n++) positions[done + n] = (int64_t)n;
        labels[done] = IGNORED;
        done += size;
    }
    for (size_t n = count; n < length; n++)
        inputs[n] = padding, labels[n] = IGNORED, positions[n] = (int64_t)(n - count);
    return done == count;
}

PyObject *core_fill_sequences(PyObject *module, PyObject *args) {
    PyObject *rows;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O!w*", &PyTuple_Type, &rows, &out)) return NULL;
    size_t count = (size_t)PyTuple_Size(rows), each = (size_t)out.len / (3 * sizeof(int64_t));
    bool filled = count && !(each % count) && !((uintptr_t)out.buf % sizeof(int64_t));
    for (size_t row = 0; filled && row < count; row++) {
        PyObject *given, *sizes;
        Py_buffer tokens, ignored;
        long long padding;
        PyObject *item = PyTuple_GetItem(rows, (Py_ssize_t)row);
        if (!(filled = PyArg_ParseTuple(item, "Oy*O!L", &given, &ignored, &PyList_Type, &sizes, &padding)))
            break;
        if ((filled = !PyObject_GetBuffer(given, &tokens, PyBUF_FORMAT | PyBUF_C_CONTIGUOUS))) {
            int64_t *inputs = (int64_t *)out.buf + row * (each / count);
            filled = fill_row(&tokens, &ignored, sizes, padding, each / count, inputs, inputs + each,
                              inputs + 2 * each);
            PyBuffer_Release(&tokens);
        }
        PyBuffer_Release(&ignored);
    }
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(filled);
}

/* Table rows as records: packing a block's columns into them, and gathering them into a batch.

   Each is one call without the GIL, which a thread would otherwise wait for after every column. */
#include "core.h"

#include <sys/mman.h>
#include <unistd.h>

enum { PREFETCHED_ROWS = 16, TILE_ROWS = 64 };
enum { HUGE_PAGE = 2 << 20 };

/* Buffers that each have a value of one size for every row. */
typedef struct {
    Py_buffer *views;
    Py_ssize_t count;
    size_t width; /* Of a row in them all. */
} Columns;

static void release(Columns *columns) {
    for (Py_ssize_t n = 0; n < columns->count; n++) PyBuffer_Release(columns->views + n);
    free(columns->views);
}

/* False, with an exception, if something in the tuple is no buffer. Release it either way.
   Blocks, for which `rows` is 0, may also be None. */
static bool acquire(Columns *columns, PyObject *tuple, Py_ssize_t rows, int flags) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (!(columns->views = calloc((size_t)count + 1, sizeof(Py_buffer)))) return PyErr_NoMemory();
    for (; columns->count < count; columns->count++) {
        Py_buffer *view = columns->views + columns->count;
        PyObject *item = PyTuple_GetItem(tuple, columns->count);
        if ((rows || item != Py_None) && PyObject_GetBuffer(item, view, flags)) return false;
        columns->width += rows ? (size_t)(view->len / rows) : 0;
    }
    return true;
}

static bool divide_evenly(const Columns *columns, Py_ssize_t rows) {
    for (Py_ssize_t n = 0; n < columns->count; n++)
        if (rows < 1 || columns->views[n].len % rows) return false;
    return rows > 0;
}

static inline void copy_values(char *to, size_t stride, const char *from, size_t size, size_t rows) {
    for (size_t row = 0; row < rows; row++) memcpy(to + row * stride, from + row * size, size);
}

/* A few rows at a time, so that their records stay in the cache until all columns are in. */
static void interleave(const Columns *columns, size_t rows, char *records) {
    for (size_t first = 0; first < rows; first += TILE_ROWS) {
        size_t count = rows - first < TILE_ROWS ? rows - first : TILE_ROWS;
        char *to = records + first * columns->width;
        for (Py_ssize_t n = 0; n < columns->count; n++) {
            size_t size = (size_t)columns->views[n].len / rows;
            const char *from = size ? (const char *)columns->views[n].buf + first * size : NULL;
            /* With a constant size, the compiler makes each copy one instruction. */
            if (size == 4) copy_values(to, columns->width, from, 4, count);
            else if (size == 8) copy_values(to, columns->width, from, 8, count);
            else if (size) copy_values(to, columns->width, from, size, count);
            to += size;
        }
    }
}

/* Rows are gathered from all over a window, so with small pages each would need a page walk. */
static void ask_for_huge_pages(char *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    size_t before = (uintptr_t)memory % (size_t)sysconf(_SC_PAGESIZE);
    if (size >= HUGE_PAGE) madvise((void *)((uintptr_t)memory - before), size + before, MADV_HUGEPAGE);
#else
    (void)memory, (void)size;
#endif
}

PyObject *core_write_records(PyObject *module, PyObject *args) {
    PyObject *given, *result = NULL;
    Py_ssize_t rows, at;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O!nw*n", &PyTuple_Type, &given, &rows, &out, &at)) return NULL;
    Columns columns = {0};
    if (acquire(&columns, given, rows, PyBUF_SIMPLE)) {
        size_t size = columns.width * (size_t)rows;
        bool fits = divide_evenly(&columns, rows) && at >= 0 && at <= out.len && size <= (size_t)(out.len - at);
        Py_BEGIN_ALLOW_THREADS
        if (fits && size) {
            ask_for_huge_pages(out.buf, (size_t)out.len);
            prefault((char *)out.buf + at, size);
            interleave(&columns, (size_t)rows, (char *)out.buf + at);
        }
        Py_END_ALLOW_THREADS
        result = PyBool_FromLong(fits);
    }
    release(&columns);
    PyBuffer_Release(&out);
    return result;
}

/* One call of gather_records. Without `sizes`, each span is a value for each of the outputs. */
typedef struct {
    Py_ssize_t rows;
    const int64_t *starts, *sizes, *owners;
    const char **spans;
    size_t *value_sizes; /* In each output. */
    Columns blocks, outputs;
} Gathering;

/* Find each span in its block. False unless all lie within their blocks and fill the outputs. */
static bool locate(const Gathering *gathering) {
    const Columns *outputs = &gathering->outputs;
    if (gathering->sizes ? outputs->count != 1 : !divide_evenly(outputs, gathering->rows)) return false;
    int64_t room = gathering->sizes ? outputs->views->len : 0;
    for (Py_ssize_t n = 0; n < gathering->rows; n++) {
        int64_t owner = gathering->owners ? gathering->owners[n] : n, start = gathering->starts[n];
        int64_t size = gathering->sizes ? gathering->sizes[n] : (int64_t)outputs->width;
        if (owner < 0 || owner >= gathering->blocks.count) return false;
        const Py_buffer *block = gathering->blocks.views + owner;
        if (!block->obj || start < 0 || size < 0 || size > block->len - start) return false;
        if (gathering->sizes && (room -= size) < 0) return false;
        gathering->spans[n] = (const char *)block->buf + start;
    }
    return !room;
}

/* Copy one value of each of some records, in moves of a constant size, of which the last may overlap.
   A shuffled row has left the processor's cache, so that of a later record is asked for meanwhile. */
static inline __attribute__((always_inline)) void copy_field(char *to, const char *const *spans, size_t rows,
                                                             size_t at, size_t size, size_t move) {
    for (size_t row = 0; row < rows; row++, to += size) {
        const char *from = spans[row] + at, *ahead = spans[row + PREFETCHED_ROWS] + at;
        for (size_t done = 0; done + move < size; done += move) {
            __builtin_prefetch(ahead + done);
            memcpy(to + done, from + done, move);
        }
        __builtin_prefetch(ahead + size - 1);
        memcpy(to + size - move, from + size - move, move);
    }
}

static void split_records(const Gathering *gathering) {
    const Columns outputs = gathering->outputs;
    const char **spans = gathering->spans;
    size_t rows = (size_t)gathering->rows, *sizes = gathering->value_sizes;
    for (Py_ssize_t n = 0; n < outputs.count; n++) sizes[n] = (size_t)outputs.views[n].len / rows;
    for (size_t n = 0; n < PREFETCHED_ROWS; n++) spans[rows + n] = spans[0];
    for (size_t first = 0; first < rows; first += PREFETCHED_ROWS) {
        size_t count = rows - first < PREFETCHED_ROWS ? rows - first : PREFETCHED_ROWS, at = 0;
        for (Py_ssize_t n = 0; n < outputs.count; at += sizes[n++]) {
            size_t size = sizes[n];
            char *to = (char *)outputs.views[n].buf + first * size;
            if (size >= 32) copy_field(to, spans + first, count, at, size, 32);
            else if (size >= 8) copy_field(to, spans + first, count, at, size, 8);
            else if (size >= 4) copy_field(to, spans + first, count, at, size, 4);
            else if (size) copy_field(to, spans + first, count, at, size, 1);
        }
    }
}

static void join_spans(const Gathering *gathering) {
    size_t rows = (size_t)gathering->rows;
    char *to = gathering->outputs.views->buf;
    for (size_t row = 0; row < rows; row++) {
        if (row + PREFETCHED_ROWS < rows) __builtin_prefetch(gathering->spans[row + PREFETCHED_ROWS]);
        if (!gathering->sizes[row]) continue;
        memcpy(to, gathering->spans[row], (size_t)gathering->sizes[row]);
        to += gathering->sizes[row];
    }
}

/* Take the int64s of a bytes object, or NULL for None. False unless there are `count`. */
static bool take_int64s(PyObject *bytes, Py_ssize_t count, const int64_t **values) {
    if (bytes == Py_None) return true;
    if (!PyBytes_CheckExact(bytes) || PyBytes_Size(bytes) != count * (Py_ssize_t)sizeof(int64_t)) return false;
    *values = (const int64_t *)PyBytes_AsString(bytes);
    return true;
}

/* The starts, sizes and owners are immutable, so no other thread can undo what `locate` checks. */
PyObject *core_gather_records(PyObject *module, PyObject *args) {
    PyObject *blocks, *starts, *sizes, *outputs, *owners = Py_None, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!SOO!|O", &PyTuple_Type, &blocks, &starts, &sizes, &PyTuple_Type, &outputs, &owners))
        return NULL;
    Py_ssize_t rows = PyBytes_Size(starts) / (Py_ssize_t)sizeof(int64_t);
    Gathering gathering = {.rows = rows};
    if (!take_int64s(starts, rows, &gathering.starts) || !take_int64s(sizes, rows, &gathering.sizes) ||
        !take_int64s(owners, rows, &gathering.owners))
        Py_RETURN_FALSE;
    gathering.spans = malloc((size_t)(rows + PREFETCHED_ROWS) * sizeof(char *));
    gathering.value_sizes = malloc((size_t)(PyTuple_Size(outputs) + 1) * sizeof(size_t));
    if (!gathering.spans || !gathering.value_sizes) {
        PyErr_NoMemory();
    } else if (acquire(&gathering.outputs, outputs, rows, PyBUF_WRITABLE) &&
               acquire(&gathering.blocks, blocks, 0, PyBUF_SIMPLE)) {
        bool located;
        Py_BEGIN_ALLOW_THREADS
        if ((located = locate(&gathering))) gathering.sizes ? join_spans(&gathering) : split_records(&gathering);
        Py_END_ALLOW_THREADS
        result = PyBool_FromLong(located);
    }
    release(&gathering.blocks);
    release(&gathering.outputs);
    free(gathering.spans), free(gathering.value_sizes);
    return result;
}

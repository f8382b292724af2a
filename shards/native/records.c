/* Table rows as records: packing a block's columns into them, and gathering them into a batch.

   Each is one call without the GIL, which a thread would otherwise wait for after every column. */
#include "core.h"

#include <sys/mman.h>
#include <unistd.h>

enum { PREFETCHED_ROWS = 16, CACHE_LINE = 64, MOST_PREFETCHED_BYTES = 512, TILE_ROWS = 64 };
enum { MOST_INLINED_BYTES = 256, HUGE_PAGE = 2 << 20 };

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

/* A shuffled row has left the processor's cache, so its bytes are asked for ahead of need. */
static inline void prefetch_span(const char *span, size_t size) {
    for (size_t at = 0; at < size && at < MOST_PREFETCHED_BYTES; at += CACHE_LINE) __builtin_prefetch(span + at);
    if (size) __builtin_prefetch(span + size - 1);
}

/* For a short value, a few moves of a constant size are quicker than a call of memcpy. */
static inline void copy_value(char *to, const char *from, size_t size) {
    if (size > MOST_INLINED_BYTES) {
        memcpy(to, from, size);
    } else if (size >= 32) {
        for (size_t at = 0; at + 32 < size; at += 32) {
            memcpy(to + at, from + at, 32);
            __asm__(""); /* Or the compiler makes one call of memcpy of the loop. */
        }
        memcpy(to + size - 32, from + size - 32, 32);
    } else if (size >= 16) {
        memcpy(to, from, 16), memcpy(to + size - 16, from + size - 16, 16);
    } else if (size >= 8) {
        memcpy(to, from, 8), memcpy(to + size - 8, from + size - 8, 8);
    } else if (size >= 4) {
        memcpy(to, from, 4), memcpy(to + size - 4, from + size - 4, 4);
    } else if (size) {
        to[0] = from[0], to[size / 2] = from[size / 2], to[size - 1] = from[size - 1];
    }
}

static void split_records(const Gathering *gathering) {
    const Columns outputs = gathering->outputs;
    const char **spans = gathering->spans;
    size_t rows = (size_t)gathering->rows, *sizes = gathering->value_sizes;
    for (Py_ssize_t n = 0; n < outputs.count; n++) sizes[n] = (size_t)outputs.views[n].len / rows;
    for (size_t row = 0; row < rows; row++) {
        if (row + PREFETCHED_ROWS < rows) prefetch_span(spans[row + PREFETCHED_ROWS], outputs.width);
        const char *from = spans[row];
        for (Py_ssize_t n = 0; n < outputs.count; n++) {
            size_t size = sizes[n];
            copy_value((char *)outputs.views[n].buf + row * size, from, size);
            from += size;
        }
    }
}

static void join_spans(const Gathering *gathering) {
    size_t rows = (size_t)gathering->rows;
    char *to = gathering->outputs.views->buf;
    for (size_t row = 0, ahead = PREFETCHED_ROWS; row < rows; row++, ahead++) {
        if (ahead < rows) prefetch_span(gathering->spans[ahead], (size_t)gathering->sizes[ahead]);
        copy_value(to, gathering->spans[row], (size_t)gathering->sizes[row]);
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
    gathering.spans = malloc((size_t)(rows + 1) * sizeof(char *));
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

/* Holding a block's samples without a Python object for each, and gathering them into columns.

   A scanned block keeps a record for each sample: its layout, the sizes of its key and values,
   and then their bytes. A large value is a bytes object instead, which goes into its batch as it
   is, and so is freed with that batch rather than with the block's last sample. */
#include <sys/mman.h>
#include <unistd.h>

#include "tar.h"

/* A value up to this size is at most half of what it takes in the tar. So the records of two
   windows, the one that empties and the one that fills, take no more than one window. */
enum { LARGEST_PACKED_VALUE = 768, LARGEST_BRIEFLY_PACKED_VALUE = 1 << 20 };
enum { SMALLEST_PREFAULTED = 32 << 10 };
enum { PEEKED_BYTES = 32 << 10, QUICKLY_INDEXED_BYTES = 2 << 20, REMEMBERED_COLUMNS = 8 };
enum { ROWS_AT_ONCE = 512, LEAST_ROWS_WITHOUT_GIL = 128 }; /* These fit the second-level cache. */

typedef struct {
    uint32_t layout, key_size;
    int32_t sizes[]; /* Of each value. A negative one is -1 - its place in `large`. */
} Record;

typedef struct {
    PyObject_HEAD
    Py_ssize_t count, large_count;
    size_t *offsets;  /* Of each record, and then of the end. */
    char *records;
    PyObject **large; /* NULL where a value has been released. */
    PyObject *names[MOST_LAYOUTS]; /* For each layout, a tuple that names its values. */
} ScannedBlock;

PyTypeObject *scanned_block_type;

static void dealloc(PyObject *object) {
    ScannedBlock *block = (ScannedBlock *)object;
    PyTypeObject *type = Py_TYPE(object);
    for (Py_ssize_t n = 0; n < block->large_count; n++) Py_XDECREF(block->large[n]);
    for (int n = 0; n < MOST_LAYOUTS; n++) Py_XDECREF(block->names[n]);
    free(block->offsets);
    free(block->records);
    free(block->large);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *size_of(PyObject *object, PyObject *no_arguments) {
    ScannedBlock *block = (ScannedBlock *)object;
    size_t size = sizeof *block + block->offsets[block->count] + (size_t)block->count * sizeof(size_t);
    for (Py_ssize_t n = 0; n < block->large_count; n++)
        size += block->large[n] ? (size_t)PyBytes_Size(block->large[n]) : 0;
    return PyLong_FromSize_t(size);
}

static PyMethodDef methods[] = {{"__sizeof__", size_of, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};
PyType_Spec scanned_block_spec = {
    "shards.native._core.ScannedBlock", sizeof(ScannedBlock), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

/* Which members of a layout's samples are wanted. */
typedef struct {
    Py_ssize_t count;
    size_t *members;
} Selection;

/* One call of scan_block. */
typedef struct {
    const char *tar;
    size_t tar_size;
    Py_ssize_t count; /* Of its samples, or -1 if it is only the start of a block. */
    const int64_t *rows;
    size_t largest_packed;
    TarIndex index;
    Selection selections[MOST_LAYOUTS];
    size_t selected;     /* How many layouts have their selection. */
    size_t large_count;  /* Of the values that the records leave out. */
    char **large_memory; /* Where each large value is to be copied, or NULL for a shared one. */
    ScannedBlock *block;
} Scan;

static bool all_names_are_utf8(const TarIndex *index) {
    for (size_t n = 0; n < index->sample_count && !index->ascii; n++) {
        for (size_t place = 0; place < index->samples[n].width; place++) {
            const Member *member = index->samples[n].members + place;
            size_t size = member->stem_size + 1 + member->field_size;
            PyObject *name = PyUnicode_DecodeUTF8(member->stem, (Py_ssize_t)size, NULL);
            if (!name) {
                PyErr_Clear();
                return false;
            }
            Py_DECREF(name);
        }
    }
    return true;
}

/* Ask `select` which of a layout's fields to keep, and under which names. */
static bool select_fields(Scan *scan, size_t layout, PyObject *select) {
    const Sample *example = scan->index.samples + scan->index.layout_examples[layout];
    PyObject *fields = PyTuple_New((Py_ssize_t)example->width), *names, *places;
    for (size_t n = 0; fields && n < example->width; n++) {
        const Member *member = example->members + n;
        PyObject *field = PyUnicode_DecodeUTF8(member->field, (Py_ssize_t)member->field_size, NULL);
        if (!field || PyTuple_SetItem(fields, (Py_ssize_t)n, field)) Py_CLEAR(fields);
    }
    PyObject *answer = fields ? PyObject_CallFunctionObjArgs(select, fields, NULL) : NULL;
    Py_XDECREF(fields);
    if (!answer) return false;
    if (PyArg_ParseTuple(answer, "O!O!", &PyTuple_Type, &names, &PyTuple_Type, &places)) {
        Selection *selection = scan->selections + layout;
        scan->block->names[layout] = Py_NewRef(names);
        selection->count = PyTuple_Size(names);
        selection->members = malloc((size_t)(selection->count + 1) * sizeof(size_t));
        if (!selection->members) PyErr_NoMemory();
        for (Py_ssize_t n = 0; n < selection->count && !PyErr_Occurred(); n++) {
            PyObject *place = PyTuple_GetItem(places, n);
            if (place && (selection->members[n] = PyLong_AsSize_t(place)) >= example->width)
                PyErr_SetString(PyExc_IndexError, "select chose a field that is not there");
        }
    }
    Py_DECREF(answer);
    return !PyErr_Occurred();
}

static bool select_new_layouts(Scan *scan, PyObject *select) {
    for (; scan->selected < scan->index.layout_count; scan->selected++)
        if (!select_fields(scan, scan->selected, select)) return false;
    return true;
}

/* Lay the records out and take their memory. This needs no GIL. */
static bool allocate_records(Scan *scan) {
    ScannedBlock *block = scan->block;
    size_t size = 0;
    if (!(block->offsets = malloc((size_t)(block->count + 1) * sizeof(size_t)))) return false;
    for (Py_ssize_t n = 0; n < block->count; n++) {
        const Sample *sample = scan->index.samples + scan->rows[n];
        const Selection *selection = scan->selections + sample->layout;
        block->offsets[n] = size;
        size += sizeof(Record) + sample->members->stem_size;
        for (Py_ssize_t place = 0; place < selection->count; place++) {
            size_t value_size = sample->members[selection->members[place]].value_size;
            size += sizeof(int32_t) + (value_size > scan->largest_packed ? 0 : value_size);
            scan->large_count += value_size > scan->largest_packed;
        }
        size += -size % sizeof(int32_t);
    }
    block->offsets[block->count] = size;
    return (block->records = malloc(size + 1));
}

/* Make an unfilled bytes object for each large value. */
static bool allocate_large_values(Scan *scan) {
    ScannedBlock *block = scan->block;
    size_t large_count = scan->large_count;
    block->large = malloc((large_count + 1) * sizeof(PyObject *));
    scan->large_memory = malloc((large_count + 1) * sizeof(char *));
    if (!block->large || !scan->large_memory || large_count > INT32_MAX) return false;

    Py_ssize_t previous = 0; /* The first large value of the sample before. */
    for (Py_ssize_t n = 0; n < block->count && large_count; n++) {
        const Sample *sample = scan->index.samples + scan->rows[n];
        const Selection *selection = scan->selections + sample->layout;
        bool repeated = n && scan->rows[n] == scan->rows[n - 1];
        Py_ssize_t first = block->large_count;
        for (Py_ssize_t place = 0; place < selection->count; place++) {
            size_t value_size = sample->members[selection->members[place]].value_size;
            if (value_size <= scan->largest_packed) continue;
            PyObject *value = repeated ? Py_NewRef(block->large[previous++])
                                       : PyBytes_FromStringAndSize(NULL, (Py_ssize_t)value_size);
            if (!value) return false;
            scan->large_memory[block->large_count] = repeated ? NULL : PyBytes_AsString(value);
            block->large[block->large_count++] = value;
        }
        previous = first;
    }
    return true;
}

/* Map new memory with one system call, which takes half as long as a fault for every page. */
void prefault(char *memory, size_t size) {
#ifdef MADV_POPULATE_WRITE
    if (size < SMALLEST_PREFAULTED) return;
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)memory % page;
    size_t length = size > skipped ? (size - skipped) / page * page : 0;
    unsigned char mapped = 1; /* Memory that malloc uses again is mapped already. */
    if (length && !mincore(memory + skipped + length - page, page, &mapped) && !(mapped & 1))
        madvise(memory + skipped, length, MADV_POPULATE_WRITE);
#else
    (void)memory, (void)size;
#endif
}

/* Copy the samples out of the tar. This needs no GIL. */
static void fill(Scan *scan) {
    ScannedBlock *block = scan->block;
    int32_t large = 0;
    prefault(block->records, block->offsets[block->count]);
    for (Py_ssize_t n = 0; n < block->count; n++) {
        const Sample *sample = scan->index.samples + scan->rows[n];
        const Selection *selection = scan->selections + sample->layout;
        Record *record = (Record *)(block->records + block->offsets[n]);
        char *next = (char *)(record->sizes + selection->count);
        record->layout = (uint32_t)sample->layout;
        next += record->key_size = (uint32_t)unescape_key(sample->members, next);
        for (Py_ssize_t place = 0; place < selection->count; place++) {
            const Member *member = sample->members + selection->members[place];
            if (member->value_size <= scan->largest_packed) {
                memcpy(next, member->value, member->value_size);
                next += record->sizes[place] = (int32_t)member->value_size;
                continue;
            }
            if (scan->large_memory[large]) {
                prefault(scan->large_memory[large], member->value_size);
                memcpy(scan->large_memory[large], member->value, member->value_size);
            }
            record->sizes[place] = -1 - large++;
        }
    }
}

bool holds_int64(const Py_buffer *buffer) {
    if (buffer->itemsize == sizeof(int64_t) && !((uintptr_t)buffer->buf % sizeof(int64_t))) return true;
    PyErr_SetString(PyExc_TypeError, "expected an array of int64");
    return false;
}

/* Index the whole tar. False if it is declined. This needs no GIL. */
static bool index_all(Scan *scan) {
    free_tar_index(&scan->index);
    if (!index_tar(scan->tar, scan->tar_size, scan->count < 0, &scan->index)) return false;
    for (Py_ssize_t n = 0; n < scan->block->count; n++)
        if ((uint64_t)scan->rows[n] >= scan->index.sample_count) return false;
    return scan->count < 0 || scan->index.sample_count == (size_t)scan->count;
}

/* Index the first samples, and tell whether there are some and all their values will be packed. */
static bool starts_with_small_values(Scan *scan) {
    size_t size = scan->tar_size < PEEKED_BYTES ? scan->tar_size : PEEKED_BYTES;
    TarIndex *index = &scan->index;
    if (!index_tar(scan->tar, size, true, index) || !index->ascii) return false;
    for (const Sample *sample = index->samples; sample < index->samples + index->sample_count; sample++)
        for (size_t n = 0; n < sample->width; n++)
            if (sample->members[n].value_size > scan->largest_packed) return false;
    return index->sample_count > 0;
}

/* The scanned block, None if the tar is declined, or NULL with an exception.

   Getting the GIL back is slow, so it is usually released only once. If the first samples show
   that no Python object will be needed, all is done meanwhile. Otherwise only the copying is. */
static PyObject *scanned(Scan *scan, PyObject *select) {
    ScannedBlock *block = scan->block;
    bool is_small = starts_with_small_values(scan), allocated = true, filled = false;
    if (is_small && !select_new_layouts(scan, select)) return NULL;

    PyThreadState *released = is_small || scan->tar_size > QUICKLY_INDEXED_BYTES ? PyEval_SaveThread() : NULL;
    bool indexed = index_all(scan);
    if (indexed && scan->index.ascii && scan->index.layout_count == scan->selected) {
        allocated = allocate_records(scan);
        if ((filled = allocated && !scan->large_count)) fill(scan);
    }
    if (released) PyEval_RestoreThread(released);

    if (!indexed || !all_names_are_utf8(&scan->index)) Py_RETURN_NONE;
    if (filled) return Py_NewRef((PyObject *)block);
    if (!select_new_layouts(scan, select)) return NULL;
    if (!allocated || !(block->records || allocate_records(scan)) || !allocate_large_values(scan))
        return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    fill(scan);
    Py_END_ALLOW_THREADS
    return Py_NewRef((PyObject *)block);
}

PyObject *core_scan_block(PyObject *module, PyObject *args) {
    Py_buffer tar, rows;
    Py_ssize_t count;
    PyObject *select, *result = NULL;
    int briefly = false;
    if (!PyArg_ParseTuple(args, "y*ny*O|p", &tar, &count, &rows, &select, &briefly)) return NULL;
    Scan scan = {tar.buf, (size_t)tar.len, count, rows.buf,
                 .largest_packed = briefly ? LARGEST_BRIEFLY_PACKED_VALUE : LARGEST_PACKED_VALUE};
    if (holds_int64(&rows) && (scan.block = (ScannedBlock *)PyType_GenericAlloc(scanned_block_type, 0))) {
        scan.block->count = rows.len / rows.itemsize;
        result = scanned(&scan, select);
        for (int n = 0; n < MOST_LAYOUTS; n++) free(scan.selections[n].members);
        free(scan.large_memory);
        free_tar_index(&scan.index);
        Py_DECREF((PyObject *)scan.block);
    }
    PyBuffer_Release(&tar);
    PyBuffer_Release(&rows);
    return result;
}

bool scanned_values(PyObject *object, PyObject *field, ScannedValue *values, size_t most, size_t *count) {
    if (Py_TYPE(object) != scanned_block_type) return false;
    ScannedBlock *block = (ScannedBlock *)object;
    PyObject *names = NULL;
    Py_ssize_t width = 0, place = 0;
    for (Py_ssize_t row = 0; row < block->count; row++) {
        const Record *record = (const Record *)(block->records + block->offsets[row]);
        if (names != block->names[record->layout]) {
            width = PyTuple_Size(names = block->names[record->layout]);
            for (place = 0; place < width && PyUnicode_Compare(PyTuple_GetItem(names, place), field);)
                place++;
        }
        if (place == width || *count == most) return false;
        const char *key = (const char *)(record->sizes + width);
        int32_t size = record->sizes[place];
        ScannedValue value = {key, key + record->key_size, record->key_size, (size_t)size, NULL};
        for (Py_ssize_t n = 0; n < place; n++) value.bytes += record->sizes[n] < 0 ? 0 : record->sizes[n];
        if (size < 0) {
            if (!(value.owner = Py_XNewRef(block->large[-1 - size]))) return false;
            value.bytes = PyBytes_AsString(value.owner);
            value.size = (size_t)Py_SIZE(value.owner);
        }
        values[(*count)++] = value;
    }
    return true;
}

/* One call of gather: the columns so far, and how many of their places have been filled. */
typedef struct {
    PyObject *columns, *missing, *keys;
    Py_ssize_t count, filled;
    bool release;
    /* The column that was last used at each place in a record, which saves most look-ups. */
    PyObject *last_names[REMEMBERED_COLUMNS], *last_columns[REMEMBERED_COLUMNS];
} Gathering;

/* The list for a column, which starts with every value missing. The reference is borrowed. */
static PyObject *column_named(Gathering *gathering, PyObject *name) {
    PyObject *column = PyDict_GetItemWithError(gathering->columns, name);
    if (column || PyErr_Occurred() || !(column = PyList_New(gathering->count))) return column;
    for (Py_ssize_t n = 0; n < gathering->count; n++)
        PyList_SetItem(column, n, Py_NewRef(gathering->missing));
    int failed = PyDict_SetItem(gathering->columns, name, column);
    Py_DECREF(column);
    return failed ? NULL : column;
}

/* Put a value into a column. This takes over the reference to the value, which may be NULL. */
static bool put(Gathering *gathering, PyObject *column, Py_ssize_t place, PyObject *value) {
    if (!column) Py_XDECREF(value);
    gathering->filled++;
    return column && value && !PyList_SetItem(column, place, value);
}

static PyObject *large_value(ScannedBlock *block, Py_ssize_t number, bool release) {
    PyObject *value = block->large[number];
    if (!value) return PyErr_Format(PyExc_ValueError, "this sample has been released");
    if (!release) return Py_NewRef(value);
    block->large[number] = NULL;
    return value;
}

static bool gather_record(Gathering *gathering, Py_ssize_t place, ScannedBlock *block, int64_t row) {
    const Record *record = (const Record *)(block->records + block->offsets[row]);
    PyObject *names = block->names[record->layout];
    Py_ssize_t width = PyTuple_Size(names);
    const char *next = (const char *)(record->sizes + width);
    if (!put(gathering, gathering->keys, place, PyUnicode_DecodeUTF8(next, record->key_size, NULL)))
        return false;
    next += record->key_size;
    for (Py_ssize_t n = 0; n < width; n++) {
        int32_t size = record->sizes[n];
        PyObject *name = PyTuple_GetItem(names, n);
        Py_ssize_t slot = n % REMEMBERED_COLUMNS;
        if (gathering->last_names[slot] != name)
            gathering->last_columns[slot] = column_named(gathering, gathering->last_names[slot] = name);
        PyObject *column = gathering->last_columns[slot];
        if (!column) return false;
        PyObject *value = size < 0 ? large_value(block, -1 - size, gathering->release)
                                   : PyBytes_FromStringAndSize(next, size);
        if (!put(gathering, column, place, value)) return false;
        next += size < 0 ? 0 : size;
    }
    return true;
}

/* A sample of a block that the Python path has read, which is a list of dicts. */
static bool gather_dict(Gathering *gathering, Py_ssize_t place, PyObject *block, int64_t row) {
    PyObject *sample = PyList_GetItem(block, (Py_ssize_t)row), *name, *value;
    if (!sample) return false;
    if (!PyDict_Check(sample)) return PyErr_Format(PyExc_ValueError, "this sample has been released");
    for (Py_ssize_t at = 0; PyDict_Next(sample, &at, &name, &value);)
        if (!put(gathering, column_named(gathering, name), place, Py_NewRef(value))) return false;
    return !gathering->release || !PyList_SetItem(block, (Py_ssize_t)row, Py_NewRef(Py_None));
}

static ScannedBlock *scanned_with(PyObject *block, int64_t row) {
    bool scanned = Py_TYPE(block) == scanned_block_type;
    return scanned && row >= 0 && row < ((ScannedBlock *)block)->count ? (ScannedBlock *)block : NULL;
}

/* Shuffled samples have left the processor's cache, so ask for their bytes. This needs no GIL. */
static void prefetch_records(ScannedBlock *const *scanned, const int64_t *rows, Py_ssize_t count) {
    for (Py_ssize_t n = 0; n < count; n++)
        if (scanned[n]) __builtin_prefetch(scanned[n]->offsets + rows[n]);
    for (Py_ssize_t n = 0; n < count; n++) {
        if (!scanned[n]) continue;
        const size_t *span = scanned[n]->offsets + rows[n];
        for (size_t at = span[0] / CACHE_LINE * CACHE_LINE; at < span[1]; at += CACHE_LINE)
            __builtin_prefetch(scanned[n]->records + at, 0, 2);
    }
}

/* Gather up to ROWS_AT_ONCE rows from `first` on. */
static bool gather_some(Gathering *gathering, PyObject *blocks, const int64_t *all_rows, Py_ssize_t first) {
    Py_ssize_t count = gathering->count - first < ROWS_AT_ONCE ? gathering->count - first : ROWS_AT_ONCE;
    ScannedBlock *scanned[ROWS_AT_ONCE];
    int64_t rows[ROWS_AT_ONCE]; /* A copy, which no other thread can change. */
    for (Py_ssize_t n = 0; n < count; n++) {
        PyObject *block = PyTuple_GetItem(blocks, first + n);
        scanned[n] = scanned_with(block, rows[n] = all_rows[first + n]);
        if (!scanned[n] && !PyList_Check(block))
            return PyErr_Format(PyExc_IndexError, "block %zd has no such row", first + n);
    }
    /* The threads that fetch take their turn here. Otherwise each would wait 5 ms for the GIL. */
    PyThreadState *released = count >= LEAST_ROWS_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
    prefetch_records(scanned, rows, count);
    if (released) PyEval_RestoreThread(released);
    for (Py_ssize_t n = 0; n < count; n++)
        if (!(scanned[n] ? gather_record(gathering, first + n, scanned[n], rows[n])
                         : gather_dict(gathering, first + n, PyTuple_GetItem(blocks, first + n), rows[n])))
            return false;
    return true;
}

static bool are_blocks(PyObject *blocks, Py_ssize_t count) {
    for (Py_ssize_t n = 0; n < count; n++) {
        PyObject *block = PyTuple_GetItem(blocks, n);
        if (Py_TYPE(block) != scanned_block_type && !PyList_Check(block)) return false;
    }
    return true;
}

static bool gather_all(Gathering *gathering, PyObject *blocks, const int64_t *rows) {
    PyObject *key_name = PyUnicode_InternFromString("__key__");
    gathering->keys = key_name ? column_named(gathering, key_name) : NULL;
    Py_XDECREF(key_name);
    if (!gathering->keys) return false;
    for (Py_ssize_t first = 0; first < gathering->count; first += ROWS_AT_ONCE)
        if (!gather_some(gathering, blocks, rows, first)) return false;
    return true;
}

PyObject *core_gather(PyObject *module, PyObject *args) {
    PyObject *given, *missing, *result = NULL;
    Py_buffer rows;
    int release;
    if (!PyArg_ParseTuple(args, "O!y*Op", &PyList_Type, &given, &rows, &missing, &release))
        return NULL;
    PyObject *blocks = PyList_AsTuple(given); /* Another thread could change the list. */
    Gathering gathering = {
        .columns = PyDict_New(), .missing = missing, .count = PyList_Size(given), .release = release};
    if (blocks && gathering.columns && holds_int64(&rows)) {
        if (rows.len / rows.itemsize != gathering.count) {
            PyErr_SetString(PyExc_ValueError, "there must be one row for each block");
        } else if (!are_blocks(blocks, gathering.count)) {
            result = Py_NewRef(Py_None);
        } else if (gather_all(&gathering, blocks, rows.buf)) {
            bool gaps = gathering.filled < gathering.count * PyDict_Size(gathering.columns);
            result = PyTuple_Pack(2, gathering.columns, gaps ? Py_True : Py_False);
        }
    }
    Py_XDECREF(blocks);
    Py_XDECREF(gathering.columns);
    PyBuffer_Release(&rows);
    return result;
}

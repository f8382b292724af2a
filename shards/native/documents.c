/* Cutting pieces out of the `npy` arrays of scanned documents, with no Python object for any.
   reader/read/token_arrays.py is the general way. */
#include "core.h"

/* What `np.save` writes ahead of an array with one axis, around its type and its length. */
enum { HEADER_BYTES = 128, TYPE_BYTES = 3 };
static const char BEFORE_TYPE[] = "\x93NUMPY\x01\0\x76\0{'descr': '";
static const char BEFORE_LENGTH[] = "', 'fortran_order': False, 'shape': (";
static const char AFTER_LENGTH[] = ",), }";
enum { TYPE_AT = sizeof BEFORE_TYPE - 1, LENGTH_AT = TYPE_AT + TYPE_BYTES + sizeof BEFORE_LENGTH - 1 };

/* One call of join_pieces. */
typedef struct {
    ScannedValue *documents;
    size_t document_count, piece_count;
    const int64_t *lengths;                 /* Of each document, as the index has it. */
    const int64_t *places, *starts, *sizes; /* Of each piece: its document, and its span there. */
    char type[TYPE_BYTES + 1];
    size_t width; /* The bytes of one value. */
} Join;

/* Find a field in every row of the blocks. False if a block is not the core's, or a row lacks it. */
static bool find_documents(Join *join, PyObject *blocks, PyObject *field, size_t count) {
    if (!(join->documents = calloc(count + 1, sizeof(ScannedValue)))) return false;
    for (Py_ssize_t n = 0; n < PyTuple_Size(blocks); n++)
        if (!scanned_values(PyTuple_GetItem(blocks, n), field, join->documents, count,
                            &join->document_count))
            return false;
    return count && join->document_count == count;
}

/* Take the first document's type, if it is one that tokens and masks usually have. */
static bool read_type(Join *join) {
    static const char usual[][TYPE_BYTES + 1] = {"<u2", "<u4", "<i4", "<i8", "|b1", "|u1"};
    if (__BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || join->documents->size < HEADER_BYTES) return false;
    memcpy(join->type, join->documents->bytes + TYPE_AT, TYPE_BYTES);
    join->width = (size_t)(join->type[2] - '0');
    for (size_t n = 0; n < sizeof usual / sizeof *usual; n++)
        if (!memcmp(join->type, usual[n], TYPE_BYTES)) return true;
    return false;
}

/* Whether each document has the size that its length asks for. */
static bool sizes_agree(const Join *join) {
    for (size_t n = 0; n < join->document_count; n++)
        if ((uint64_t)join->lengths[n] > INT32_MAX ||
            join->documents[n].size != HEADER_BYTES + (uint64_t)join->lengths[n] * join->width)
            return false;
    return true;
}

/* Whether each document starts with exactly the header that its length and the type ask for. */
static bool headers_agree(const Join *join) {
    char header[HEADER_BYTES], digits[16], *end = digits + sizeof digits;
    memcpy(header, BEFORE_TYPE, TYPE_AT);
    memcpy(header + TYPE_AT, join->type, TYPE_BYTES);
    memcpy(header + TYPE_AT + TYPE_BYTES, BEFORE_LENGTH, sizeof BEFORE_LENGTH - 1);
    header[HEADER_BYTES - 1] = '\n';
    for (size_t n = 0; n < join->document_count; n++) {
        char *first = write_decimal((uint64_t)join->lengths[n], end);
        memset(header + LENGTH_AT, ' ', HEADER_BYTES - 1 - LENGTH_AT);
        memcpy(header + LENGTH_AT, first, (size_t)(end - first));
        memcpy(header + LENGTH_AT + (end - first), AFTER_LENGTH, sizeof AFTER_LENGTH - 1);
        if (memcmp(header, join->documents[n].bytes, HEADER_BYTES)) return false;
    }
    return true;
}

/* Add up the bytes of the pieces and of their keys. False if a piece leaves its document. */
static bool measure(const Join *join, size_t *value_bytes, size_t *key_bytes) {
    for (size_t n = 0; n < join->piece_count; n++) {
        int64_t place = join->places[n], start = join->starts[n], size = join->sizes[n];
        if ((uint64_t)place >= join->document_count || start < 0 || size < 0 ||
            size > join->lengths[place] - start)
            return false;
        *value_bytes += (size_t)size * join->width;
        *key_bytes += join->documents[place].key_size;
    }
    return true;
}

static void copy_pieces(const Join *join, char *values, char *keys, int64_t *key_sizes) {
    for (size_t n = 0; n < join->piece_count; n++) {
        const ScannedValue *document = join->documents + join->places[n];
        size_t size = (size_t)join->sizes[n] * join->width;
        memcpy(values, document->bytes + HEADER_BYTES + (size_t)join->starts[n] * join->width, size);
        memcpy(keys, document->key, document->key_size);
        values += size, keys += document->key_size;
        key_sizes[n] = (int64_t)document->key_size;
    }
}

/* The result of join_pieces, or NULL to decline. */
static PyObject *joined(const Join *join, PyObject *allocate) {
    size_t value_bytes = 0, key_bytes = 0;
    if (!sizes_agree(join) || !measure(join, &value_bytes, &key_bytes)) return NULL;
    Py_buffer out;
    PyObject *values = PyObject_CallFunction(allocate, "n", (Py_ssize_t)value_bytes);
    if (!values || PyObject_GetBuffer(values, &out, PyBUF_WRITABLE)) {
        Py_XDECREF(values);
        return NULL;
    }
    PyObject *keys = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)key_bytes);
    PyObject *sizes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(join->piece_count * sizeof(int64_t)));
    bool agree = false;
    if (keys && sizes && (size_t)out.len == value_bytes) {
        char *key_memory = PyBytes_AsString(keys);
        int64_t *size_memory = (int64_t *)PyBytes_AsString(sizes);
        Py_BEGIN_ALLOW_THREADS
        if ((agree = headers_agree(join))) {
            prefault(out.buf, value_bytes);
            copy_pieces(join, out.buf, key_memory, size_memory);
        }
        Py_END_ALLOW_THREADS
    }
    PyObject *result = agree ? Py_BuildValue("OsOO", values, join->type, keys, sizes) : NULL;
    PyBuffer_Release(&out);
    Py_DECREF(values);
    Py_XDECREF(keys);
    Py_XDECREF(sizes);
    return result;
}

/* The arguments are immutable, so no other thread can undo what has been checked. */
PyObject *core_join_pieces(PyObject *module, PyObject *args) {
    PyObject *blocks, *field, *lengths, *pieces, *allocate, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!USSO", &PyTuple_Type, &blocks, &field, &lengths, &pieces, &allocate))
        return NULL;
    size_t count = (size_t)PyBytes_Size(pieces) / (3 * sizeof(int64_t));
    const int64_t *table = (const int64_t *)PyBytes_AsString(pieces);
    Join join = {.piece_count = count, .lengths = (const int64_t *)PyBytes_AsString(lengths),
                 .places = table, .starts = table + count, .sizes = table + 2 * count};
    if (find_documents(&join, blocks, field, (size_t)PyBytes_Size(lengths) / sizeof(int64_t)) &&
        read_type(&join))
        result = joined(&join, allocate);
    for (size_t n = 0; n < join.document_count; n++) Py_XDECREF(join.documents[n].owner);
    free(join.documents);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

/* Finding the column chunks in a Parquet footer, of which a dataset can have millions.
 * format/parquet/chunks.py names the numbers of a chunk, and is the Python path. */
#include "thrift.h"

/* From a PageEncodingStats: its count, if it is of data pages that use the dictionary. */
static int64_t dictionary_pages(Cursor *in) {
    int64_t numbers[4] = {0}, field = 0;
    for (int kind; (kind = next_field(in, &field));)
        if (field <= 3) numbers[field] = whole_number(in, kind);
        else skip(in, kind, 0);
    if (numbers[3] < 0 || numbers[3] > INT32_MAX) return fail(in);
    return (numbers[1] == 0 || numbers[1] == 3) && (numbers[2] == 2 || numbers[2] == 8) ? numbers[3] : 0;
}

static void read_column_metadata(Cursor *in, int64_t *chunk) {
    static const int places[] = {[4] = CODEC, [5] = VALUES, [6] = RAW_SIZE, [7] = SIZE,
                                 [9] = DATA_AT, [11] = DICTIONARY_AT};
    int64_t field = 0;
    for (int kind; (kind = next_field(in, &field));)
        if (field <= 11 && places[field]) chunk[places[field]] = whole_number(in, kind);
        else if (field == 13)
            for (uint64_t left = count_structs(in, kind); left && !in->failed; left--)
                chunk[DICTIONARY_PAGES] += dictionary_pages(in);
        else skip(in, kind, 0);
}

static void read_column_chunk(Cursor *in, int64_t *chunk) {
    int64_t field = 0;
    for (int kind; (kind = next_field(in, &field));)
        if (field == 1 || field == 8) fail(in); /* It lies in another file, or is encrypted. */
        else if (field == 3) kind == STRUCT ? read_column_metadata(in, chunk) : (void)fail(in);
        else if (field == 4 || field == 5) chunk[field == 4 ? INDEX_AT : INDEX_SIZE] = whole_number(in, kind);
        else skip(in, kind, 0);
}

void read_row_group(Cursor *in, int64_t *chunks, uint64_t leaves) {
    int64_t field = 0, rows = 0;
    uint64_t found = 0;
    for (int kind; (kind = next_field(in, &field));)
        if (field == 1) {
            if ((found = count_structs(in, kind)) != leaves) fail(in);
            for (uint64_t n = 0; n < leaves && !in->failed; n++) read_column_chunk(in, chunks + n * CHUNK_NUMBERS);
        } else if (field == 3) rows = whole_number(in, kind);
        else skip(in, kind, 0);
    if (found != leaves) fail(in);
    for (uint64_t n = 0; n < leaves; n++) chunks[n * CHUNK_NUMBERS + ROWS] = rows;
}

PyObject *core_scan_row_groups(PyObject *module, PyObject *args) {
    Py_buffer data, out;
    Py_ssize_t groups, leaves;
    if (!PyArg_ParseTuple(args, "y*nnw*", &data, &groups, &leaves, &out)) return NULL;
    Cursor in = {data.buf, (const uint8_t *)data.buf + data.len, false};
    Py_ssize_t chunks = out.len / (Py_ssize_t)(CHUNK_NUMBERS * sizeof(int64_t));
    if (leaves < 1 || groups != chunks / leaves || (uintptr_t)out.buf % sizeof(int64_t)) fail(&in);
    Py_BEGIN_ALLOW_THREADS
    memset(out.buf, 0, (size_t)out.len);
    for (Py_ssize_t n = 0; n < groups && !in.failed; n++)
        read_row_group(&in, (int64_t *)out.buf + n * leaves * CHUNK_NUMBERS, (uint64_t)leaves);
    Py_END_ALLOW_THREADS
    Py_ssize_t used = in.at - (const uint8_t *)data.buf;
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return in.failed ? Py_NewRef(Py_None) : PyLong_FromSsize_t(used);
}

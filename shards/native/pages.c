/* Finding some columns' pages in the Parquet file of a columnar block.

   Their zstd frames are joined into one string, so that one call decompresses them all and the
   core needs no zstd of its own. A column must be as our writer makes it: one data page, after at
   most one dictionary. */
#include "pages.h"

enum { DATA_PAGE = 0, DICTIONARY_PAGE = 2, DATA_PAGE_V2 = 3 };
enum { UNCOMPRESSED = 0, ZSTD = 6 };
enum { MAGIC_BYTES = 4, TRAILER_BYTES = 8 };
enum { MOST_BYTES_FOR_A_ROW = 16, MOST_OTHER_BYTES = 4096 }; /* In a page of numbers. */

/* PAGE_PADDING zeros as a zstd frame of one repeated byte. */
static const uint8_t PADDING_FRAME[] = {0x28, 0xB5, 0x2F, 0xFD, 0x20, PAGE_PADDING, PAGE_PADDING << 3 | 3, 0, 0, 0};

typedef struct {
    int64_t kind, raw_size, size;
    int64_t details[7]; /* The numbers in the header for its kind, by their field. */
    bool is_compressed;
} PageHeader;

/* Those fields in a dictionary page or a data page of version 1, and then in one of version 2. */
enum { COUNT = 1, ENCODING, LEVEL_ENCODING };
enum { V2_NULLS = 2, V2_ROWS, V2_ENCODING, V2_LEVEL_BYTES, V2_REPETITION_BYTES, V2_IS_COMPRESSED };

/* The frames that are wanted from a file, in the order in which they are joined. */
typedef struct {
    Cursor file;
    int64_t rows;
    Cursor *frames;
    size_t count, size, raw_size;
} Selection;

static uint64_t little_endian(Cursor *in, int bytes) {
    uint64_t number = 0;
    for (int n = 0; n < bytes; n++) number |= (uint64_t)next_byte(in) << 8 * n;
    return number;
}

/* Whether some bytes are exactly one zstd frame that declares this size, which zstd then checks.
   Otherwise one page could spill into the next when they are joined. */
static bool is_one_frame(Cursor in, uint64_t raw_size) {
    if (little_endian(&in, 4) != 0xFD2FB528) return false;
    uint8_t flags = next_byte(&in);
    bool is_one_segment = flags & 0x20;
    if (flags & 0x1F) return false; /* It has a dictionary or a checksum. */
    if (!is_one_segment) next_byte(&in);
    int size_bytes = flags >> 6 ? 1 << (flags >> 6) : is_one_segment;
    uint64_t declared = little_endian(&in, size_bytes) + (size_bytes == 2 ? 256 : 0);
    for (bool is_last = false; !is_last && !in.failed;) {
        uint64_t header = little_endian(&in, 3);
        bool repeats_a_byte = (header >> 1 & 3) == 1;
        is_last = header & 1;
        skip_bytes(&in, repeats_a_byte ? 1 : header >> 3);
    }
    return size_bytes && declared == raw_size && !in.failed && in.at == in.end;
}

static void read_details(Cursor *in, PageHeader *header) {
    int64_t field = 0;
    for (int kind; (kind = next_field(in, &field));)
        if (kind == I32 && field < V2_IS_COMPRESSED) header->details[field] = whole_number(in, kind);
        else if (field == V2_IS_COMPRESSED && kind == IS_FALSE) header->is_compressed = false;
        else skip(in, kind, 0);
}

static PageHeader read_header(Cursor *in) {
    PageHeader header = {-1, -1, -1, {-1, -1, -1, -1, -1, -1, -1}, true};
    int64_t field = 0;
    for (int kind; (kind = next_field(in, &field));)
        if (field == 1 && kind == I32) header.kind = whole_number(in, kind);
        else if (field == 2 && kind == I32) header.raw_size = whole_number(in, kind);
        else if (field == 3 && kind == I32) header.size = whole_number(in, kind);
        else if (field - 5 == header.kind && kind == STRUCT) read_details(in, &header);
        else fail(in);
    return header;
}

/* Take the next `size` bytes of a chunk, and say where they will be found. */
static Span select_bytes(Cursor *in, uint64_t size, uint64_t raw_size, bool is_compressed, Selection *selection) {
    Cursor own = take_bytes(in, size);
    uint64_t at = is_compressed ? selection->raw_size : (uint64_t)(own.at - selection->file.at);
    uint64_t most = (uint64_t)selection->rows * MOST_BYTES_FOR_A_ROW + MOST_OTHER_BYTES;
    if (in->failed || raw_size > most || !(is_compressed ? is_one_frame(own, raw_size) : size == raw_size)) {
        fail(in);
    } else if (is_compressed) {
        selection->frames[selection->count++] = own;
        selection->size += size;
        selection->raw_size += raw_size;
    }
    return (Span){is_compressed, at, raw_size};
}

static void select_data_page(Cursor *in, bool is_compressed, Selection *selection, ColumnPages *found) {
    PageHeader header = read_header(in);
    const int64_t *details = header.details;
    uint64_t levels = 0;
    if (header.kind == DATA_PAGE && details[LEVEL_ENCODING] == RLE) {
        found->version = 1;
        found->encoding = (uint64_t)details[ENCODING];
    } else if (header.kind == DATA_PAGE_V2 && details[V2_ROWS] == selection->rows && !details[V2_REPETITION_BYTES]) {
        found->version = 2;
        found->encoding = (uint64_t)details[V2_ENCODING];
        found->nulls = (uint64_t)details[V2_NULLS];
        levels = (uint64_t)details[V2_LEVEL_BYTES];
        found->levels = select_bytes(in, levels, levels, false, selection);
        is_compressed &= header.is_compressed;
    }
    if (!found->version || details[COUNT] != selection->rows) fail(in);
    found->values =
        select_bytes(in, (uint64_t)header.size - levels, (uint64_t)header.raw_size - levels, is_compressed, selection);
}

static bool select_column(const int64_t *chunk, Selection *selection, ColumnPages *found) {
    bool is_compressed = chunk[CODEC] == ZSTD;
    if (!is_compressed && chunk[CODEC] != UNCOMPRESSED) return false;
    if (chunk[ROWS] != selection->rows || chunk[VALUES] != selection->rows) return false;
    Cursor file = selection->file;
    skip_bytes(&file, (uint64_t)chunk[chunk[DICTIONARY_AT] ? DICTIONARY_AT : DATA_AT]);
    Cursor in = take_bytes(&file, (uint64_t)chunk[SIZE]);
    if (chunk[DICTIONARY_AT]) {
        PageHeader header = read_header(&in);
        if (header.kind != DICTIONARY_PAGE || header.details[ENCODING] != PLAIN) return false;
        found->dictionary_count = (uint64_t)header.details[COUNT];
        found->dictionary =
            select_bytes(&in, (uint64_t)header.size, (uint64_t)header.raw_size, is_compressed, selection);
    }
    if (in.at - selection->file.at != chunk[DATA_AT]) return false;
    select_data_page(&in, is_compressed, selection, found);
    return !in.failed && in.at == in.end;
}

/* The footer of a Parquet file, which has failed if there is none. */
static Cursor footer_of(Cursor file) {
    Cursor trailer = file;
    skip_bytes(&trailer, bytes_left(&file) - TRAILER_BYTES);
    Cursor footer = {file.at, trailer.at, trailer.failed};
    uint64_t size = little_endian(&trailer, 4);
    if (trailer.failed || memcmp(trailer.at, "PAR1", MAGIC_BYTES)) fail(&footer);
    skip_bytes(&footer, bytes_left(&footer) - size);
    return footer;
}

/* Read the chunks of a file's one row group, and return the bytes of its schema. */
static Cursor read_footer(Cursor *in, int64_t rows, int64_t *chunks, uint64_t leaves) {
    Cursor schema = {NULL, NULL, false};
    int64_t field = 0, found_rows = 0;
    bool has_group = false;
    for (int kind; (kind = next_field(in, &field));)
        if (field == 2) {
            schema.at = in->at;
            skip(in, kind, 0);
            schema.end = in->at;
        } else if (field == 3) found_rows = whole_number(in, kind);
        else if (field == 4 && (has_group = count_structs(in, kind) == 1)) read_row_group(in, chunks, leaves);
        else if (field == 1 || field == 6 || field == 7) skip(in, kind, 0);
        else fail(in); /* Metadata could change the types, and the rest is for encryption. */
    if (!schema.at || !has_group || found_rows != rows) fail(in);
    return schema;
}

static PyObject *joined_frames(const Selection *selection) {
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(selection->size + sizeof PADDING_FRAME));
    if (!result) return NULL;
    char *to = PyBytes_AsString(result);
    for (const Cursor *frame = selection->frames; frame < selection->frames + selection->count; frame++) {
        memcpy(to, frame->at, bytes_left(frame));
        to += bytes_left(frame);
    }
    memcpy(to, PADDING_FRAME, sizeof PADDING_FRAME);
    return result;
}

/* This keeps the GIL, since it takes less time than getting that back would. */
PyObject *core_find_pages(PyObject *module, PyObject *args) {
    Py_buffer data;
    Py_ssize_t rows, leaves;
    PyObject *wanted, *result = NULL;
    if (!PyArg_ParseTuple(args, "y*nnO!", &data, &rows, &leaves, &PyTuple_Type, &wanted)) return NULL;
    size_t count = (size_t)PyTuple_Size(wanted);
    bool usual = rows > 0 && rows <= MOST_PAGE_ROWS && count && leaves > 0 && leaves < data.len;
    int64_t *chunks = calloc(usual ? (size_t)leaves : 1, CHUNK_NUMBERS * sizeof(int64_t));
    ColumnPages *columns = calloc(count + 1, sizeof(ColumnPages));
    Selection selection = {.file = cursor_over(data.buf, (size_t)data.len), .rows = rows,
                           .frames = calloc(2 * count + 1, sizeof(Cursor))};
    if (!chunks || !columns || !selection.frames) {
        PyErr_NoMemory();
    } else {
        Cursor footer = footer_of(selection.file);
        if (!usual) fail(&footer);
        Cursor schema = read_footer(&footer, rows, chunks, (uint64_t)leaves);
        usual = !footer.failed;
        for (size_t n = 0; usual && n < count; n++) {
            Py_ssize_t leaf = PyLong_AsSsize_t(PyTuple_GetItem(wanted, (Py_ssize_t)n));
            usual = leaf >= 0 && leaf < leaves && select_column(chunks + leaf * CHUNK_NUMBERS, &selection, columns + n);
        }
        if (usual) {
            result = Py_BuildValue("y#Nny#", schema.at, (Py_ssize_t)bytes_left(&schema), joined_frames(&selection),
                                   (Py_ssize_t)selection.raw_size + PAGE_PADDING, columns,
                                   (Py_ssize_t)(count * sizeof(ColumnPages)));
        } else if (!PyErr_Occurred()) {
            result = Py_NewRef(Py_None);
        }
    }
    free(chunks), free(columns), free(selection.frames);
    PyBuffer_Release(&data);
    return result;
}

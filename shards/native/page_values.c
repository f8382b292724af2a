/* Decoding Parquet pages of numbers straight into records, with each row's values side by side.

   Records are written a tile of rows at a time, so that they stay in the processor's cache until
   all columns are in. Most columns are dictionary codes without nulls, which are unpacked and
   looked up tile by tile. Any other column is first expanded into plain values. */
#include "pages.h"

enum { TILE_ROWS = 128, GROUP = 8, MOST_CODE_BITS = 15, BUNDLE_BYTES = 16 };

/* What the caller says of a column. format/pages.py writes these. */
typedef struct {
    uint64_t stored_size; /* Of a value in a page: 4 or 8 bytes, or 0 for a bit. */
    uint64_t size;        /* Of a value in a record, which takes its low bytes. */
    uint64_t has_fill, fill;
} Form;

/* A reader of Parquet's mix of repeated and bit-packed numbers, of up to MOST_CODE_BITS. */
typedef struct {
    Cursor in;
    unsigned bits;
    bool repeats;
    uint16_t repeated;
    uint64_t left; /* In the present run: repeats, or else groups of eight. */
    size_t held;   /* How many of `codes` are unpacked. */
    uint16_t codes[TILE_ROWS + GROUP];
} Runs;

typedef struct {
    Form form;
    size_t stride;         /* From one of `values` to the next. */
    const uint8_t *values; /* The dictionary, or else a value for each row. */
    size_t dictionary_count;
    bool is_coded;
    bool leads_a_bundle;
    Runs runs;
    uint8_t *expanded; /* Memory of its own, if `values` needed any. */
} Column;

static inline uint64_t word_at(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* The compiler turns this into the vectors of any processor, or into plain words. */
typedef uint64_t TwoWords __attribute__((vector_size(16)));

/* Each word takes four codes, whose halves and then quarters are moved apart. */
static inline void unpack_groups(const uint8_t *from, unsigned bits, size_t groups, uint16_t *to) {
    uint64_t pair = ((uint64_t)1 << 2 * bits) - 1, singles = (((uint64_t)1 << bits) - 1) * 0x100000001;
    for (; groups--; from += bits, to += GROUP) {
        TwoWords words = {word_at(from), word_at(from + bits / 2) >> bits % 2 * 4};
        words = (words & pair) | (words >> 2 * bits & pair) << 32;
        words = (words & singles) | (words >> bits & singles) << 16;
        memcpy(to, &words, sizeof words);
    }
}

static bool start_run(Runs *runs) {
    Cursor *in = &runs->in;
    uint64_t header = varint(in);
    runs->repeats = !(header & 1);
    runs->left = header >> 1;
    if (!runs->left || runs->left > MOST_PAGE_ROWS) return false;
    if (!runs->repeats) return runs->left * runs->bits <= bytes_left(in);
    runs->repeated = runs->bits ? next_byte(in) : 0;
    if (runs->bits > 8) runs->repeated |= (uint16_t)(next_byte(in) << 8);
    return !in->failed && !(runs->repeated >> runs->bits);
}

/* Unpack the next `count` codes, at most a tile's. False unless each is less than `limit`. */
static bool next_codes(Runs *runs, size_t count, size_t limit) {
    /* A group that crossed the end of the last tile has left some. */
    size_t held = runs->held > TILE_ROWS ? runs->held - TILE_ROWS : 0;
    uint16_t *codes = runs->codes;
    memcpy(codes, codes + TILE_ROWS, GROUP * sizeof *codes);
    while (held < count) {
        if (!runs->left && !start_run(runs)) return false;
        size_t wanted = runs->repeats ? count - held : (count - held + GROUP - 1) / GROUP;
        size_t taken = runs->left < wanted ? runs->left : wanted;
        runs->left -= taken;
        if (runs->repeats) {
            for (uint16_t repeated = runs->repeated; taken--;) codes[held++] = repeated;
        } else {
            unpack_groups(runs->in.at, runs->bits, taken, codes + held);
            runs->in.at += taken * runs->bits;
            held += taken * GROUP;
        }
    }
    runs->held = held;
    /* The processor cannot foresee the reads of so many columns. */
    for (size_t at = 0; at < TILE_ROWS / GROUP * runs->bits; at += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)runs->in.at + at));
    int16_t largest = 0; /* Any processor's vectors can compare signed numbers. */
    for (size_t n = 0; n < count; n++) largest = (int16_t)codes[n] > largest ? (int16_t)codes[n] : largest;
    return (size_t)largest < limit;
}

static inline size_t tile_rows(size_t first, size_t rows) {
    return rows - first < TILE_ROWS ? rows - first : TILE_ROWS;
}

static inline __attribute__((always_inline)) void put_sized(const Column *column, size_t first, size_t count,
                                                            uint8_t *to, size_t width, size_t size, size_t stride) {
    const uint8_t *values = column->values;
    const uint16_t *codes = column->runs.codes;
    if (column->is_coded)
#pragma GCC unroll 8
        for (size_t n = 0; n < count; n++) memcpy(to + n * width, values + codes[n] * stride, size);
    else
#pragma GCC unroll 8
        for (size_t n = 0; n < count; n++) memcpy(to + n * width, values + (first + n) * stride, size);
}

/* Write a tile of a column's values, `width` bytes apart. */
static bool put_tile(Column *column, size_t first, size_t count, uint8_t *to, size_t width, size_t size) {
    if (column->is_coded && !next_codes(&column->runs, count, column->dictionary_count)) return false;
    /* With constant sizes, the compiler makes each copy one instruction. */
    if (size == 8) put_sized(column, first, count, to, width, 8, 8);
    else if (size == 4) put_sized(column, first, count, to, width, 4, 4);
    else if (size == 2) put_sized(column, first, count, to, width, 2, 4);
    else put_sized(column, first, count, to, width, 1, 4);
    return true;
}

typedef uint32_t FourHalves __attribute__((vector_size(BUNDLE_BYTES)));

static inline uint32_t half_at(const uint8_t *values, size_t number) {
    uint32_t half;
    memcpy(&half, values + number * sizeof half, sizeof half);
    return half;
}

/* A bundle is four coded columns of 4 bytes or two of 8, whose values are stored with one move. */
static bool put_bundle(Column *columns, size_t count, uint8_t *to, size_t width) {
    size_t members = BUNDLE_BYTES / columns->form.size;
    for (size_t n = 0; n < members; n++)
        if (!next_codes(&columns[n].runs, count, columns[n].dictionary_count)) return false;
    const uint8_t *first = columns[0].values, *second = columns[1].values;
    if (members == 2) {
#pragma GCC unroll 4
        for (size_t n = 0; n < count; n++, to += width) {
            TwoWords values = {word_at(first + 8 * (size_t)columns[0].runs.codes[n]),
                               word_at(second + 8 * (size_t)columns[1].runs.codes[n])};
            memcpy(to, &values, sizeof values);
        }
        return true;
    }
    const uint8_t *third = columns[2].values, *fourth = columns[3].values;
#pragma GCC unroll 2
    for (size_t n = 0; n < count; n++, to += width) {
        FourHalves values = {half_at(first, columns[0].runs.codes[n]), half_at(second, columns[1].runs.codes[n]),
                             half_at(third, columns[2].runs.codes[n]), half_at(fourth, columns[3].runs.codes[n])};
        memcpy(to, &values, sizeof values);
    }
    return true;
}

static inline uint64_t long_varint(Cursor *in) {
    uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        uint8_t byte = next_byte(in);
        number |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) return shift == 63 && byte > 1 ? (uint64_t)fail(in) : number;
    }
    return (uint64_t)fail(in);
}

/* A signed number that must fit in `size` bytes. */
static uint64_t zigzag(Cursor *in, size_t size) {
    uint64_t number = long_varint(in);
    return size == 4 && number >> 32 ? (uint64_t)fail(in) : number >> 1 ^ -(number & 1);
}

static inline uint64_t bits_at(const uint8_t *bytes, size_t bit, unsigned bits) {
    uint64_t word = word_at(bytes + bit / 8) >> bit % 8;
    if (bits + bit % 8 > 64) word |= (uint64_t)bytes[bit / 8 + 8] << (64 - bit % 8);
    return bits < 64 ? word & (((uint64_t)1 << bits) - 1) : word;
}

/* Each value is written as a whole word, so `to` needs room for one more. */
static bool expand_deltas(Cursor *in, size_t count, size_t size, uint8_t *to) {
    uint64_t block = varint(in), parts = varint(in);
    if (!block || block > MOST_PAGE_ROWS || block % 128 || !parts || block % parts || block / parts % 32) return false;
    if (varint(in) != count) return false;
    uint64_t value = zigzag(in, size), part_size = block / parts;
    memcpy(to, &value, sizeof value);
    for (size_t done = 1; done < count && !in->failed;) {
        uint64_t least = zigzag(in, size);
        const uint8_t *widths = in->at;
        skip_bytes(in, parts);
        for (size_t part = 0; part < parts && done < count && !in->failed; part++) {
            const uint8_t *packed = in->at;
            unsigned bits = widths[part];
            skip_bytes(in, part_size / 8 * bits);
            if (in->failed || bits > 8 * size) return false;
            for (size_t n = 0; n < part_size && done < count; n++) {
                value += least + (bits ? bits_at(packed, n * bits, bits) : 0);
                memcpy(to + done++ * size, &value, sizeof value);
            }
        }
    }
    return !in->failed;
}

static inline void join_streams(const uint8_t *restrict from, size_t count, size_t size, uint8_t *restrict to) {
    for (size_t n = 0; n < count; n++)
        for (size_t byte = 0; byte < size; byte++) to[n * size + byte] = from[byte * count + n];
}

/* Write the `count` values of a page that are not null to `expanded`, one after another. */
static bool expand(Column *column, Cursor in, uint64_t encoding, size_t count) {
    size_t stride = column->stride, size = bytes_left(&in);
    uint8_t *to = column->expanded;
    if (column->is_coded) {
        for (size_t first = 0; first < count; first += TILE_ROWS)
            if (!put_tile(column, first, tile_rows(first, count), to + first * stride, stride, stride)) return false;
    } else if (!column->form.stored_size) {
        if (encoding != PLAIN || size != (count + 7) / 8) return false;
        for (size_t n = 0; n < count; n++) to[n * stride] = in.at[n / 8] >> n % 8 & 1;
    } else if (encoding == DELTA_BINARY_PACKED) {
        return expand_deltas(&in, count, stride, to);
    } else if (size != count * stride) {
        return false;
    } else if (encoding == BYTE_STREAM_SPLIT) {
        stride == 4 ? join_streams(in.at, count, 4, to) : join_streams(in.at, count, 8, to);
    } else if (encoding == PLAIN) {
        memcpy(to, in.at, size);
    } else {
        return false;
    }
    return true;
}

/* Note for each row whether it has a value, and count those that do. False if the page is bad. */
static bool read_levels(Cursor levels, size_t rows, uint8_t *present, size_t *count) {
    Runs runs = {.in = levels, .bits = 1};
    *count = 0;
    for (size_t first = 0; first < rows; first += TILE_ROWS) {
        if (!next_codes(&runs, tile_rows(first, rows), 2)) return false;
        for (size_t n = 0; n < tile_rows(first, rows); n++) *count += present[first + n] = (uint8_t)runs.codes[n];
    }
    return true;
}

/* Move `count` values to their rows, from the last, and give the other rows the fill. */
static inline void spread(uint8_t *values, size_t size, size_t count, const uint8_t *present, size_t rows,
                          uint64_t fill) {
    while (count < rows--) {
        count -= present[rows];
        uint64_t value = word_at(values + count * size);
        value = present[rows] ? value : fill;
        memcpy(values + rows * size, &value, size);
    }
}

static bool has_no_nulls(Cursor levels, size_t rows) {
    return varint(&levels) == rows << 1 && next_byte(&levels) == 1;
}

/* `sources` has the Parquet file and its decompressed frames. */
static Cursor cursor_at(Span span, const Py_buffer *sources) {
    const Py_buffer *source = sources + (span.is_decompressed != 0);
    Cursor all = cursor_over(source->buf, (size_t)source->len);
    skip_bytes(&all, span.at);
    Cursor own = take_bytes(&all, span.size);
    if (bytes_left(&all) < PAGE_PADDING) fail(&own);
    return own;
}

/* The bytes that follow their size. */
static Cursor take_sized(Cursor *in) {
    Cursor size = take_bytes(in, sizeof(uint32_t));
    return take_bytes(in, size.failed ? 0 : (uint32_t)word_at(size.at));
}

/* Make a column ready for `put_tile`. */
static bool open_column(Column *column, const ColumnPages *pages, const Py_buffer *sources, size_t rows) {
    static const uint32_t booleans[] = {0, 1};
    Cursor dictionary = cursor_at(pages->dictionary, sources), in = cursor_at(pages->values, sources);
    Cursor levels = pages->version == 1 ? take_sized(&in) : cursor_at(pages->levels, sources);
    uint64_t stored_size = column->form.stored_size;
    column->stride = stored_size == 8 ? 8 : 4;
    if ((column->is_coded = pages->encoding == (stored_size ? RLE_DICTIONARY : RLE))) {
        column->values = stored_size ? dictionary.at : (const uint8_t *)booleans;
        column->dictionary_count = stored_size ? pages->dictionary_count : 2;
        column->runs.bits = stored_size ? next_byte(&in) : 1;
        column->runs.in = stored_size ? in : take_sized(&in);
    }
    if (in.failed || levels.failed || dictionary.failed || column->runs.bits > MOST_CODE_BITS ||
        pages->dictionary_count > rows || bytes_left(&dictionary) != pages->dictionary_count * stored_size)
        return false;
    bool is_full = has_no_nulls(levels, rows) && !pages->nulls;
    if (is_full && column->is_coded) return true;
    size_t count = rows, room = (rows + 1) * column->stride;
    if (!(column->expanded = malloc(room + rows + sizeof(uint64_t)))) return false;
    uint8_t *present = column->expanded + room;
    if (!is_full && !read_levels(levels, rows, present, &count)) return false;
    if (pages->version == 2 && pages->nulls != rows - count) return false;
    if ((count < rows && !column->form.has_fill) || !expand(column, in, pages->encoding, count)) return false;
    if (column->stride == 4) spread(column->expanded, 4, count, present, rows, column->form.fill);
    else spread(column->expanded, 8, count, present, rows, column->form.fill);
    column->values = column->expanded;
    column->is_coded = false;
    return true;
}

static bool is_known(Form form) {
    if (form.stored_size == 4) return form.size == 1 || form.size == 2 || form.size == 4;
    return form.stored_size == 8 ? form.size == 8 : !form.stored_size && form.size == 1;
}

static bool starts_a_bundle(const Column *columns, size_t count) {
    size_t size = columns->form.size, members = BUNDLE_BYTES / size;
    bool alike = size >= 4 && members <= count;
    for (size_t n = 0; alike && n < members; n++) alike = columns[n].is_coded && columns[n].form.size == size;
    return alike;
}

static bool write_tiles(Column *columns, size_t count, size_t rows, size_t width, uint8_t *records) {
    for (size_t n = 0; n < count; n++) columns[n].leads_a_bundle = starts_a_bundle(columns + n, count - n);
    for (size_t first = 0; first < rows; first += TILE_ROWS) {
        uint8_t *tile = records + first * width;
        size_t own = tile_rows(first, rows), at = 0;
        for (Column *column = columns; at < width;) {
            size_t size = column->leads_a_bundle ? BUNDLE_BYTES : column->form.size;
            /* Meanwhile, as large a share of the next tile is fetched from memory. */
            for (size_t ahead = (width + at) * TILE_ROWS; ahead < (width + at + size) * TILE_ROWS; ahead += CACHE_LINE)
                __builtin_prefetch((const void *)((uintptr_t)tile + ahead), 1, 2);
            if (column->leads_a_bundle ? !put_bundle(column, own, tile + at, width)
                                       : !put_tile(column, first, own, tile + at, width, size))
                return false;
            at += size;
            column += size / column->form.size;
        }
    }
    return true;
}

/* This needs no GIL. */
static bool decode(const Py_buffer *sources, const char *pages, const char *forms, Column *columns, size_t count,
                   size_t rows, const Py_buffer *out) {
    size_t width = 0;
    for (size_t n = 0; n < count; n++) {
        ColumnPages own;
        memcpy(&own, pages + n * sizeof own, sizeof own);
        memcpy(&columns[n].form, forms + n * sizeof(Form), sizeof(Form));
        if (!is_known(columns[n].form) || !open_column(columns + n, &own, sources, rows)) return false;
        width += columns[n].form.size;
    }
    return width * rows == (size_t)out->len && write_tiles(columns, count, rows, width, out->buf);
}

PyObject *core_decode_pages(PyObject *module, PyObject *args) {
    Py_buffer sources[2], out;
    const char *pages, *forms;
    Py_ssize_t pages_size, forms_size, rows;
    if (!PyArg_ParseTuple(args, "y*y*y#y#nw*", sources, sources + 1, &pages, &pages_size, &forms, &forms_size,
                          &rows, &out))
        return NULL;
    size_t count = (size_t)forms_size / sizeof(Form);
    Column *columns = calloc(count + 1, sizeof(Column));
    bool decoded = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && columns && count && rows > 0 &&
                   rows <= MOST_PAGE_ROWS && (size_t)pages_size == count * sizeof(ColumnPages);
    Py_BEGIN_ALLOW_THREADS
    decoded = decoded && decode(sources, pages, forms, columns, count, (size_t)rows, &out);
    for (size_t n = 0; columns && n < count; n++) free(columns[n].expanded);
    Py_END_ALLOW_THREADS
    free(columns);
    PyBuffer_Release(sources), PyBuffer_Release(sources + 1);
    PyBuffer_Release(&out);
    return PyBool_FromLong(decoded);
}

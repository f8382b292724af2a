/* Reading Thrift's compact protocol, in which Parquet writes its footer and its pages' headers. */
#ifndef SHARDS_THRIFT_H
#define SHARDS_THRIFT_H

#include "core.h"

/* The kinds of value in Thrift's compact protocol. */
enum { IS_TRUE = 1, IS_FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, STRUCT = 12 };
enum { DEEPEST = 8 };

/* Once it has failed, it gives only zeros, which end every struct. */
typedef struct {
    const uint8_t *at, *end;
    bool failed;
} Cursor;

static inline Cursor cursor_over(const uint8_t *bytes, size_t size) { return (Cursor){bytes, bytes + size, false}; }

static inline size_t bytes_left(const Cursor *in) { return (size_t)(in->end - in->at); }

static inline int fail(Cursor *in) {
    in->failed = true;
    in->at = in->end;
    return 0;
}

static inline uint8_t next_byte(Cursor *in) { return in->at < in->end ? *in->at++ : fail(in); }

static inline uint64_t varint(Cursor *in) {
    uint64_t number = 0;
    for (int shift = 0; shift < 63; shift += 7) {
        uint8_t byte = next_byte(in);
        number |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) return number;
    }
    return fail(in);
}

static inline int64_t whole_number(Cursor *in, int kind) {
    if (kind < I16 || kind > I64) return fail(in);
    uint64_t number = varint(in);
    return (int64_t)(number >> 1) ^ -(int64_t)(number & 1);
}

/* The kind of a struct's next field, or 0 at its end. `field` becomes that field's number. */
static inline int next_field(Cursor *in, int64_t *field) {
    uint8_t head = next_byte(in);
    if (head && (head < 16 || !(head & 15))) return fail(in);
    *field += head >> 4;
    return head & 15;
}

static inline uint64_t list_length(Cursor *in, int *kind) {
    uint8_t head = next_byte(in);
    uint64_t count = head >> 4 == 15 ? varint(in) : head >> 4;
    *kind = head & 15;
    return count <= (uint64_t)(in->end - in->at) ? count : (uint64_t)fail(in);
}

static inline uint64_t count_structs(Cursor *in, int kind) {
    int inner = 0;
    uint64_t count = kind == LIST ? list_length(in, &inner) : (uint64_t)fail(in);
    return !count || inner == STRUCT ? count : (uint64_t)fail(in);
}

static inline void skip_bytes(Cursor *in, uint64_t size) {
    if (size > (uint64_t)(in->end - in->at)) fail(in);
    else in->at += size;
}

/* A cursor over the next bytes, which fails with `in` if there are too few. */
static inline Cursor take_bytes(Cursor *in, uint64_t size) {
    const uint8_t *start = in->at;
    skip_bytes(in, size);
    return (Cursor){in->failed ? in->at : start, in->at, in->failed};
}

/* Pass over a field's value. A field's boolean has no bytes, but a list's has one. */
static inline void skip(Cursor *in, int kind, int depth) {
    int64_t field = 0;
    int inner;
    if (depth > DEEPEST) fail(in);
    else if (kind >= I16 && kind <= I64) varint(in);
    else if (kind == BYTE || kind == DOUBLE) skip_bytes(in, kind == BYTE ? 1 : 8);
    else if (kind == BINARY) skip_bytes(in, varint(in));
    else if (kind == STRUCT)
        while ((inner = next_field(in, &field))) skip(in, inner, depth + 1);
    else if (kind == LIST || kind == SET)
        for (uint64_t left = list_length(in, &inner); left && !in->failed; left--)
            skip(in, inner == IS_TRUE || inner == IS_FALSE ? BYTE : inner, depth + 1);
    else if (kind != IS_TRUE && kind != IS_FALSE) fail(in);
}

/* The numbers that footers.c gives for each column chunk of a row group. */
enum { ROWS, CODEC, VALUES, RAW_SIZE, SIZE, DATA_AT, DICTIONARY_AT, INDEX_AT,
       INDEX_SIZE, DICTIONARY_PAGES, CHUNK_NUMBERS };

void read_row_group(Cursor *in, int64_t *chunks, uint64_t leaves);

#endif

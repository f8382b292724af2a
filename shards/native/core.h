/* What the files of the compiled core share. module.c documents the Python functions. */
#ifndef SHARDS_CORE_H
#define SHARDS_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The parts of a USTAR header that the format uses. */
enum {
    TAR_RECORD = 512,
    TAR_NAME_BYTES = 100,
    TAR_SIZE_AT = 124,
    TAR_SIZE_DIGITS = 11,
    TAR_CHECKSUM_AT = 148,
    TAR_KIND_AT = 156,
    TAR_MAGIC_AT = 257,
    TAR_PREFIX_AT = 345,
};
#define TAR_MAGIC "ustar\0" "00"

static inline size_t tar_padded(size_t size) {
    return (size + TAR_RECORD - 1) / TAR_RECORD * TAR_RECORD;
}

/* Write a number's digits so that they stop at `end`, and return where they start. */
static inline char *write_decimal(uint64_t number, char *end) {
    do *--end = (char)('0' + number % 10);
    while (number /= 10);
    return end;
}

enum { CACHE_LINE = 64 };

/* Marks a function that may be called only where has_avx2 says so. Elsewhere it is plain C. */
#if defined(__x86_64__)
#define WITH_AVX2 __attribute__((target("avx2")))
#else
#define WITH_AVX2
#endif
bool has_avx2(void);

void prefault(char *memory, size_t size);
bool holds_int64(const Py_buffer *buffer); /* If not, it sets an exception. */

/* A scanned sample's key and one of its values. */
typedef struct {
    const char *key, *bytes;
    size_t key_size, size;
    PyObject *owner; /* A reference to the value, or NULL if it lies in the block's own memory. */
} ScannedValue;

/* Append one field of each of a block's rows to the `*count` values so far. False if it is no
   scanned block, if a row lacks the field, or if there would be over `most` values. */
bool scanned_values(PyObject *block, PyObject *field, ScannedValue *values, size_t most, size_t *count);

extern PyType_Spec scanned_block_spec;
extern PyTypeObject *scanned_block_type;

PyObject *core_scan_block(PyObject *module, PyObject *args);
PyObject *core_gather(PyObject *module, PyObject *args);
PyObject *core_decode_plain(PyObject *module, PyObject *args);
PyObject *core_samples_of(PyObject *module, PyObject *args);
PyObject *core_read_range(PyObject *module, PyObject *args);
PyObject *core_join_pieces(PyObject *module, PyObject *args);
PyObject *core_find_pages(PyObject *module, PyObject *args);
PyObject *core_decode_pages(PyObject *module, PyObject *args);
PyObject *core_write_records(PyObject *module, PyObject *args);
PyObject *core_gather_records(PyObject *module, PyObject *args);
PyObject *core_shuffled_rows(PyObject *module, PyObject *args);
PyObject *core_group_by_block(PyObject *module, PyObject *args);
PyObject *core_best_fit(PyObject *module, PyObject *args);
PyObject *core_fill_sequences(PyObject *module, PyObject *args);
PyObject *core_scan_row_groups(PyObject *module, PyObject *args);
PyObject *core_encode_plain(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *core_add_plain(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *core_pack_block(PyObject *module, PyObject *args);
PyObject *core_jpeg_header(PyObject *module, PyObject *data);
PyObject *core_decode_jpeg(PyObject *module, PyObject *args);
PyObject *core_crop_jpeg(PyObject *module, PyObject *args);
PyObject *core_resize(PyObject *module, PyObject *args);
PyObject *core_adjust(PyObject *module, PyObject *args);
PyObject *core_look_up(PyObject *module, PyObject *args);
PyObject *core_mirror(PyObject *module, PyObject *args);
PyObject *core_sharpen(PyObject *module, PyObject *args);
PyObject *core_blur(PyObject *module, PyObject *args);
PyObject *core_warp(PyObject *module, PyObject *args);

#endif

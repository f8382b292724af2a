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

void prefault(char *memory, size_t size);

extern PyType_Spec scanned_block_spec;
extern PyTypeObject *scanned_block_type;

PyObject *core_scan_block(PyObject *module, PyObject *args);
PyObject *core_gather(PyObject *module, PyObject *args);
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

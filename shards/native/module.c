/* The compiled core as a Python module. It uses the stable ABI, and neither NumPy nor torch. */
#include "resize.h"

#include <stdio.h>

#include <jpeglib.h>

#ifndef LIBJPEG_TURBO_VERSION
#error "The core needs libjpeg-turbo, which can skip rows and columns. This is another libjpeg."
#endif
#define QUOTED(text) #text
#define AS_TEXT(macro) QUOTED(macro)

static PyMethodDef functions[] = {
    {"scan_block", core_scan_block, METH_VARARGS,
     "scan_block(tar, count, rows, select, briefly=False)\n--\n\n"
     "Copy the samples `rows` out of a block of `count` samples, or return None to decline it.\n\n"
     "A count of -1 says that `tar` is only the start of a block. `select` takes a sample's field\n"
     "names, and returns the names to deliver and the place of each among the fields. A block that is\n"
     "held only `briefly` makes no bytes object for a value of up to 1 MiB."},
    {"gather", core_gather, METH_VARARGS,
     "gather(blocks, rows, missing, release)\n--\n\n"
     "Take row rows[n] of blocks[n] for each n. Return a dict with a list for each field, and\n"
     "whether any list holds `missing`. With `release`, the blocks let go of these samples.\n"
     "Return None, with nothing released, unless each block is the core's or a list."},
    {"decode_plain", core_decode_plain, METH_VARARGS,
     "decode_plain(values, plain_type)\n--\n\n"
     "A list of bytes as a list of str or of int. None unless all are UTF-8, or plain digits."},
    {"samples_of", core_samples_of, METH_VARARGS,
     "samples_of(columns, missing)\n--\n\n"
     "A dict for each row, without its `missing` values. None unless all columns are lists of one\n"
     "length, and are named by text."},
    {"read_range", core_read_range, METH_VARARGS,
     "read_range(path, start, size)\n--\n\n"
     "`size` bytes of a file from `start` on, or None if one read does not give them all."},
    {"find_pages", core_find_pages, METH_VARARGS,
     "find_pages(parquet, rows, leaves, wanted)\n--\n\n"
     "Find the pages of the `wanted` among the `leaves` columns of a block, or return None to\n"
     "decline it. Return the footer's schema, the pages' zstd frames joined, the size to which\n"
     "those must expand, and the pages' places for `decode_pages`."},
    {"decode_pages", core_decode_pages, METH_VARARGS,
     "decode_pages(parquet, decompressed, places, forms, rows, out)\n--\n\n"
     "Fill `out` with each row's values of all columns side by side, or return False to decline.\n"
     "A column's form is four uint64s: the size of a value in the page (0 for a bit) and in a\n"
     "record, whether a null may be filled, and with what."},
    {"write_records", core_write_records, METH_VARARGS,
     "write_records(columns, rows, out, at)\n--\n\n"
     "Write each row's values of all columns side by side to `out`, from byte `at` on. Return\n"
     "False unless each of the buffers in `columns` divides into `rows` values, and they fit."},
    {"gather_records", core_gather_records, METH_VARARGS,
     "gather_records(blocks, starts, sizes, outputs, owners=None)\n--\n\n"
     "Fill row n of each output from the bytes at starts[n] of blocks[n], or of blocks[owners[n]].\n"
     "With `sizes`, join that many bytes from each place in the one output. Starts, sizes and owners\n"
     "are the bytes of int64 arrays. Return False to decline spans that leave their blocks or do\n"
     "not fill the outputs."},
    {"shuffled_rows", core_shuffled_rows, METH_VARARGS,
     "shuffled_rows(indices, edges, firsts, starts, key, out)\n--\n\n"
     "Write the row at each index of a shuffled pass to `out`, or return False to decline. Run n\n"
     "has the indices from edges[n] on and begins with block firsts[n], and block b begins with\n"
     "row starts[b]. All are int64 arrays."},
    {"group_by_block", core_group_by_block, METH_VARARGS,
     "group_by_block(ids, starts, owners, places, groups)\n--\n\n"
     "Number the blocks of some ids as they first appear, and write each id's number and its place\n"
     "in the block. `groups` has a row for each id. A block's gets its first id, how many of the ids\n"
     "it holds, the indices of its first and last, and its size. All are int64 arrays. Return the\n"
     "number of blocks, or None to decline."},
    {"best_fit", core_best_fit, METH_VARARGS,
     "best_fit(sizes, length, places)\n--\n\n"
     "Put each size in turn into the fullest sequence that has room, and write its number to\n"
     "`places`. Both are int64 arrays. Return False to decline a size outside 1 to `length`."},
    {"fill_sequences", core_fill_sequences, METH_VARARGS,
     "fill_sequences(groups, rows, out, vectors=True)\n--\n\n"
     "Fill int64 [3, rows, length] with the inputs, labels and positions of row rows[n] of each\n"
     "SequenceGroup. Return each row's keys and its number of tokens, or None to decline. Without\n"
     "`vectors`, it runs the plain C that other processors get."},
    {"join_pieces", core_join_pieces, METH_VARARGS,
     "join_pieces(blocks, field, lengths, pieces, allocate)\n--\n\n"
     "The items of a JoinedPieces, from the `npy` arrays in one field of all rows of some scanned\n"
     "blocks. `lengths` has an int64 for each row, and `pieces` is int64 [3, count]: each one's\n"
     "row, start and size. `allocate(size)` gives the buffer for the values. None unless all\n"
     "arrays are as `np.save` writes those lengths."},
    {"scan_row_groups", core_scan_row_groups, METH_VARARGS,
     "scan_row_groups(data, groups, leaves, out)\n--\n\n"
     "Write ten int64s to `out` for each leaf of each of the Parquet row groups with which `data`\n"
     "starts. Return how many bytes those take, or None to decline them."},
    {"encode_plain", (PyCFunction)(void (*)(void))core_encode_plain, METH_FASTCALL,
     "encode_plain(sample, fields, plain_types)\n--\n\n"
     "The contents of a sample's members and their size in a tar. None unless the sample is a\n"
     "dict of a key and these fields, each of which is bytes or of its type, str or int."},
    {"add_plain", (PyCFunction)(void (*)(void))core_add_plain, METH_FASTCALL,
     "add_plain(sample, rules, block, room)\n--\n\n"
     "Encode a sample as `encode_plain` does, note its key, append it to an OpenBlock, and return\n"
     "its size. Return 0 and change nothing if it breaks the PlainRules or is larger than `room`."},
    {"pack_block", core_pack_block, METH_VARARGS,
     "pack_block(stems, fields, values, blank_header)\n--\n\n"
     "The tar bytes of some samples, or None if one needs a PAX header. There is a stem and a\n"
     "tuple of fields for each sample, and the values of all samples follow one another."},
    {"jpeg_header", core_jpeg_header, METH_O,
     "jpeg_header(data)\n--\n\n"
     "The stored height and width of a JPEG and whether EXIF data may turn it, or None."},
    {"decode_jpeg", core_decode_jpeg, METH_VARARGS,
     "decode_jpeg(data, out)\n--\n\n"
     "Decode a JPEG into uint8 [height, width, 3 or 4], or return False to decline it."},
    {"crop_jpeg", core_crop_jpeg, METH_VARARGS,
     "crop_jpeg(data, shrink, box, out, sees_around=False, bicubic=False)\n--\n\n"
     "Decode a JPEG at 1/shrink of its size, and resize the box (left, top, right, bottom) of\n"
     "that into uint8 [3, height, width]. With `sees_around`, the filter takes in the pixels\n"
     "around the box, as that of `resize` does. Return False to decline it."},
    {"resize", core_resize, METH_VARARGS,
     "resize(pixels, box, out, vectors=True, bicubic=False)\n--\n\n"
     "Resize a box of uint8 [height, width, 3], with any strides, into uint8 [3, height, width].\n"
     "Without `vectors`, it runs the plain C that other processors get."},
    {"adjust", core_adjust, METH_VARARGS,
     "adjust(pixels, name, amount, vectors=True)\n--\n\n"
     "Change the colours of uint8 [3, height, width] in place, or return False to decline. The\n"
     "names are brightness, contrast, saturation, hue, solarize, posterize, autocontrast and equalize."},
    {"look_up", core_look_up, METH_VARARGS,
     "look_up(pixels, tables, out)\n--\n\n"
     "Write what each colour's table of 256 entries has for its pixels to `out`. Return False to\n"
     "decline entries that have neither 2 nor 4 bytes, or an `out` of another size."},
    {"mirror", core_mirror, METH_VARARGS,
     "mirror(pixels, vectors=True)\n--\n\n"
     "Swap left and right of uint8 [3, height, width] in place, or return False to decline."},
    {"sharpen", core_sharpen, METH_VARARGS,
     "sharpen(pixels, factor, vectors=True)\n--\n\n"
     "Change the sharpness of uint8 [3, height, width] in place, or return False to decline."},
    {"blur", core_blur, METH_VARARGS,
     "blur(pixels, across, down, sigma, vectors=True)\n--\n\n"
     "Blur uint8 [3, height, width] in place with a Gaussian of these radii, or return False."},
    {"warp", core_warp, METH_VARARGS,
     "warp(pixels, matrix, bilinear, fill, vectors=True)\n--\n\n"
     "Give pixel (x, y) of uint8 [3, height, width] the colour at `matrix` times (x, y, 1), in place.\n"
     "The matrix has two rows of three, and `fill` three bytes or none. Return False to decline."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "shards.native._core", .m_size = -1,
    .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    scanned_block_type = (PyTypeObject *)PyType_FromSpec(&scanned_block_spec);
    if (!scanned_block_type || PyModule_AddType(module, scanned_block_type) ||
        PyModule_AddStringConstant(module, "LIBJPEG_TURBO", AS_TEXT(LIBJPEG_TURBO_VERSION)) ||
        PyModule_AddStringConstant(module, "INSTRUCTIONS", has_avx2() ? "AVX2" : "plain C"))
        Py_CLEAR(module);
    return module;
}

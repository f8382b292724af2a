/* Antialiased resizing, from rows of RGBX pixels to three planes. It needs no GIL. */
#ifndef SHARDS_RESIZE_H
#define SHARDS_RESIZE_H

#include "core.h"

enum { PIXEL_BYTES = 4, WEIGHT_BITS = 14 };
/* Vector loads may pass the end of a row by this many bytes. */
enum { ROW_SLACK = 64 };

/* A part of an image, in pixels, which need not be whole. */
typedef struct {
    double left, top, right, bottom;
} Box;

/* The whole pixels that a box touches. */
typedef struct {
    int left, top, width, height;
} Region;

/* Where the result goes: uint8 [3, height, width]. */
typedef struct {
    uint8_t *pixels;
    int height, width;
} Planes;

/* The filter along one axis. Output n is the weighted sum of the inputs from firsts[n] on. */
typedef struct {
    int taps; /* The weights that are stored for each output, a multiple of 4. */
    int *firsts, *counts;
    int16_t *weights;
} Filter;

/* Takes the rows of a region from the top, and keeps only those that the filter still needs. */
typedef struct {
    Planes out;
    Filter down, across;
    int rows_taken, rows_made;
    size_t row_bytes, left_bytes, region_bytes;
    uint8_t *ring;    /* The last down.taps rows. */
    uint8_t *blended; /* One row of the output's height and the region's width. */
    const uint8_t **sources;
    int16_t *spread; /* The weights of `across` as the vector code wants them, if that is used. */
} Resizer;

/* False if the box is empty or reaches outside the image. */
bool region_of(Box box, int width, int height, Region *region);
/* The pixels of an image that the filter reaches when it brings a box within it to `out`. */
Region region_around(Box box, int width, int height, Planes out, bool bicubic);

/* The rows will hold `row_pixels` pixels, of which the first is the image's column `row_left`.
   False if memory is short. Call resizer_free in either case. */
bool resizer_init(Resizer *resizer, Box box, Region region, int row_left, int row_pixels,
                  Planes out, bool bicubic, bool vectors);
/* Where to put the next row, before calling resizer_take_row. */
uint8_t *resizer_next_row(Resizer *resizer);
void resizer_take_row(Resizer *resizer);
void resizer_free(Resizer *resizer);

/* Converters for PyArg_ParseTuple's "O&". The second fills a Py_buffer that must be released. */
int box_from_python(PyObject *tuple, void *box);
int writable_image_from_python(PyObject *array, void *buffer);
/* False, with an exception, unless the buffer has the shape [3, height, width]. */
bool planes_of(const Py_buffer *buffer, Planes *planes);

/* resize_avx2.c */
int16_t *spread_weights_avx2(const Filter *across, int outputs);
void blend_rows_avx2(const uint8_t **rows, const int16_t *weights, int count, size_t size,
                     uint8_t *out);
/* Returns how many of the outputs it has made. The rest are left to the plain code. */
int blend_columns_avx2(const uint8_t *row, const Filter *across, const int16_t *spread,
                       int outputs, uint8_t *red, size_t plane_bytes);

#endif

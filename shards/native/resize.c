/* Antialiased resizing with Pillow's bilinear or bicubic filter, in 14-bit whole numbers.

   Rows are blended first and columns second, since the second pass costs more for each pixel and
   then runs only once for each row of the output. The vector code gives the same bytes. */
#include "resize.h"

#include <math.h>

enum { ONE = 1 << WEIGHT_BITS, HALF = ONE / 2, LARGEST_SIDE = 1 << 28 };

bool region_of(Box box, int width, int height, Region *region) {
    if (!(0 <= box.left && box.left < box.right && box.right <= width && 0 <= box.top &&
          box.top < box.bottom && box.bottom <= height))
        return false;
    *region = (Region){(int)box.left, (int)box.top, (int)ceil(box.right) - (int)box.left,
                       (int)ceil(box.bottom) - (int)box.top};
    return true;
}

/* fmin and fmax are calls on x86, since they must look for NaN. */
static inline double least(double a, double b) { return a < b ? a : b; }
static inline double greatest(double a, double b) { return a > b ? a : b; }

Region region_around(Box box, int width, int height, Planes out, bool bicubic) {
    double reach = bicubic ? 1.5 : 0.5; /* Beyond the box, in pixels of the coarser grid. */
    double across = greatest((box.right - box.left) / out.width, 1) * reach;
    double down = greatest((box.bottom - box.top) / out.height, 1) * reach;
    Box around = {greatest(box.left - across, 0), greatest(box.top - down, 0),
                  least(box.right + across, width), least(box.bottom + down, height)};
    Region region = {0};
    region_of(around, width, height, &region);
    return region;
}

/* The weight of a pixel at a distance: a triangle, or the Catmull-Rom cubic. */
static inline double weight_at(double distance, bool bicubic) {
    double x = fabs(distance);
    if (!bicubic) return greatest(1 - x, 1e-9);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/* A filter that brings the span from `start` to `stop` of `inputs` pixels to `outputs`. */
static bool filter_init(Filter *filter, double start, double stop, int inputs, int outputs,
                        bool bicubic) {
    double scale = (stop - start) / outputs, step = 1 / greatest(scale, 1);
    double support = greatest(scale, 1) * (bicubic ? 2 : 1);
    filter->taps = ((int)ceil(2 * support) + 3) / 4 * 4;
    filter->firsts = malloc((size_t)outputs * sizeof(int));
    filter->counts = malloc((size_t)outputs * sizeof(int));
    filter->weights = calloc((size_t)outputs * (size_t)filter->taps, sizeof(int16_t));
    if (!filter->firsts || !filter->counts || !filter->weights) return false;
    for (int n = 0; n < outputs; n++) {
        double centre = start + (n + 0.5) * scale, total = 0, so_far = 0;
        int first = (int)least(greatest(centre - support + 0.5, 0), inputs - 1);
        int count = (int)least(centre + support + 0.5, inputs) - first;
        count = count < 1 ? 1 : count > filter->taps ? filter->taps : count;
        for (int tap = 0; tap < count; tap++)
            total += weight_at((first + tap + 0.5 - centre) * step, bicubic);
        /* Rounding the running sum makes the weights add up to exactly one. That sum may be a
           little below zero, so one is added while it is cut to a whole number. */
        int16_t *weights = filter->weights + (size_t)n * (size_t)filter->taps;
        double units = ONE / total;
        for (int tap = 0, given = 0; tap < count; given += weights[tap++]) {
            so_far += weight_at((first + tap + 0.5 - centre) * step, bicubic);
            weights[tap] = (int16_t)((int)(so_far * units + ONE + 0.5) - ONE - given);
        }
        filter->firsts[n] = first;
        filter->counts[n] = count;
    }
    return true;
}

static void filter_free(Filter *filter) {
    free(filter->firsts);
    free(filter->counts);
    free(filter->weights);
}

bool resizer_init(Resizer *resizer, Box box, Region region, int row_left, int row_pixels,
                  Planes out, bool bicubic, bool vectors) {
    *resizer = (Resizer){
        .out = out,
        .row_bytes = (size_t)row_pixels * PIXEL_BYTES + ROW_SLACK,
        .left_bytes = (size_t)(region.left - row_left) * PIXEL_BYTES,
        .region_bytes = (size_t)region.width * PIXEL_BYTES,
    };
    if (!filter_init(&resizer->down, box.top - region.top, box.bottom - region.top, region.height,
                     out.height, bicubic) ||
        !filter_init(&resizer->across, box.left - region.left, box.right - region.left,
                     region.width, out.width, bicubic))
        return false;
    size_t padding = (size_t)resizer->across.taps * PIXEL_BYTES + ROW_SLACK;
    resizer->ring = calloc((size_t)resizer->down.taps, resizer->row_bytes);
    resizer->blended = calloc(resizer->region_bytes + padding, 1);
    resizer->sources = malloc((size_t)resizer->down.taps * sizeof(uint8_t *));
    if (vectors && has_avx2()) resizer->spread = spread_weights_avx2(&resizer->across, out.width);
    return resizer->ring && resizer->blended && resizer->sources;
}

void resizer_free(Resizer *resizer) {
    filter_free(&resizer->down);
    filter_free(&resizer->across);
    free(resizer->ring);
    free(resizer->blended);
    free(resizer->sources);
    free(resizer->spread);
}

static uint8_t *ring_row(const Resizer *resizer, int row) {
    return resizer->ring + (size_t)(row % resizer->down.taps) * resizer->row_bytes;
}

uint8_t *resizer_next_row(Resizer *resizer) { return ring_row(resizer, resizer->rows_taken); }

/* A bicubic filter overshoots at sharp edges. */
static inline uint8_t byte_of(int32_t sum) {
    int32_t value = (sum + HALF) >> WEIGHT_BITS;
    return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
}

/* In pieces of a fixed size, which compilers turn into the vector code of any processor. */
static void blend_rows(const uint8_t **rows, const int16_t *weights, int count, size_t size,
                       uint8_t *out) {
    for (size_t at = 0; at < size; at += ROW_SLACK) {
        int32_t sums[ROW_SLACK] = {0};
        for (int tap = 0; tap < count; tap++)
            for (size_t n = 0; n < ROW_SLACK; n++) sums[n] += rows[tap][at + n] * weights[tap];
        for (size_t n = 0; n < ROW_SLACK; n++) out[at + n] = byte_of(sums[n]);
    }
}

static void blend_columns(const uint8_t *row, const Filter *across, int first, int outputs,
                          uint8_t *red, size_t plane_bytes) {
    for (int n = first; n < outputs; n++) {
        const uint8_t *pixel = row + (size_t)across->firsts[n] * PIXEL_BYTES;
        const int16_t *weights = across->weights + (size_t)n * (size_t)across->taps;
        int32_t sums[3] = {0};
        for (int tap = 0; tap < across->counts[n]; tap++, pixel += PIXEL_BYTES)
            for (int colour = 0; colour < 3; colour++) sums[colour] += pixel[colour] * weights[tap];
        for (size_t colour = 0; colour < 3; colour++)
            red[colour * plane_bytes + (size_t)n] = byte_of(sums[colour]);
    }
}

static void make_row(Resizer *resizer, int row) {
    const Filter *down = &resizer->down;
    const int16_t *weights = down->weights + (size_t)row * (size_t)down->taps;
    int count = down->counts[row], width = resizer->out.width, done = 0;
    size_t plane_bytes = (size_t)resizer->out.height * (size_t)width;
    uint8_t *red = resizer->out.pixels + (size_t)row * (size_t)width, *blended = resizer->blended;
    for (int tap = 0; tap < count; tap++)
        resizer->sources[tap] = ring_row(resizer, down->firsts[row] + tap) + resizer->left_bytes;
    if (resizer->spread) {
        blend_rows_avx2(resizer->sources, weights, count, resizer->region_bytes, blended);
        done = blend_columns_avx2(blended, &resizer->across, resizer->spread, width, red, plane_bytes);
    } else {
        blend_rows(resizer->sources, weights, count, resizer->region_bytes, blended);
    }
    blend_columns(blended, &resizer->across, done, width, red, plane_bytes);
}

void resizer_take_row(Resizer *resizer) {
    const Filter *down = &resizer->down;
    resizer->rows_taken++;
    for (int *row = &resizer->rows_made;
         *row < resizer->out.height && down->firsts[*row] + down->counts[*row] <= resizer->rows_taken;
         ++*row)
        make_row(resizer, *row);
}

int box_from_python(PyObject *tuple, void *address) {
    Box *box = address;
    return PyArg_Parse(tuple, "(dddd)", &box->left, &box->top, &box->right, &box->bottom);
}

static int image_from_python(PyObject *array, Py_buffer *buffer, int flags) {
    if (!array) { /* A later argument was wrong. */
        PyBuffer_Release(buffer);
        return 1;
    }
    if (PyObject_GetBuffer(array, buffer, flags)) return 0;
    bool fits = buffer->ndim == 3 && buffer->itemsize == 1;
    for (int axis = 0; axis < 3 && fits; axis++)
        fits = 0 < buffer->shape[axis] && buffer->shape[axis] <= LARGEST_SIDE;
    if (fits) return Py_CLEANUP_SUPPORTED;
    PyBuffer_Release(buffer);
    PyErr_SetString(PyExc_ValueError, "an image must be uint8, with three axes that are not empty");
    return 0;
}

static int readable_image_from_python(PyObject *array, void *buffer) {
    return image_from_python(array, buffer, PyBUF_STRIDES);
}

int writable_image_from_python(PyObject *array, void *buffer) {
    return image_from_python(array, buffer, PyBUF_WRITABLE | PyBUF_C_CONTIGUOUS);
}

bool planes_of(const Py_buffer *buffer, Planes *planes) {
    *planes = (Planes){buffer->buf, (int)buffer->shape[1], (int)buffer->shape[2]};
    return buffer->shape[0] == 3 || PyErr_Format(PyExc_ValueError, "the result needs three planes");
}

/* Copy a row of RGB to RGBX. `pixel` and `colour` are its strides, of which the usual are quick. */
static void widen_row(const uint8_t *restrict source, Py_ssize_t pixel, Py_ssize_t colour, int width,
                      uint8_t *restrict target) {
    if (pixel == PIXEL_BYTES && colour == 1)
        memcpy(target, source, (size_t)width * PIXEL_BYTES - 1);
    else if (colour == 1)
        for (Py_ssize_t n = 0; n < width; n++) memcpy(target + n * PIXEL_BYTES, source + n * pixel, 3);
    else
        for (Py_ssize_t n = 0; n < width; n++)
            for (int own = 0; own < 3; own++)
                target[n * PIXEL_BYTES + own] = source[n * pixel + own * colour];
}

static bool resize_rgb(const Py_buffer *image, Box box, Region region, Planes out, bool bicubic,
                       bool vectors) {
    Resizer resizer;
    const Py_ssize_t *strides = image->strides;
    bool ready = resizer_init(&resizer, box, region, region.left, region.width, out, bicubic, vectors);
    for (int row = region.top; ready && row < region.top + region.height; row++) {
        const uint8_t *source = (uint8_t *)image->buf + row * strides[0] + region.left * strides[1];
        widen_row(source, strides[1], strides[2], region.width, resizer_next_row(&resizer));
        resizer_take_row(&resizer);
    }
    resizer_free(&resizer);
    return ready;
}

PyObject *core_resize(PyObject *module, PyObject *args) {
    Py_buffer image, result;
    Box box;
    Region region;
    Planes out;
    int vectors = true, bicubic = false;
    if (!PyArg_ParseTuple(args, "O&O&O&|pp", readable_image_from_python, &image, box_from_python,
                          &box, writable_image_from_python, &result, &vectors, &bicubic))
        return NULL;
    if (image.shape[2] != 3 || !region_of(box, (int)image.shape[1], (int)image.shape[0], &region)) {
        PyErr_SetString(PyExc_ValueError, "the box must lie within an RGB image");
    } else if (planes_of(&result, &out)) {
        bool done;
        region = region_around(box, (int)image.shape[1], (int)image.shape[0], out, bicubic);
        Py_BEGIN_ALLOW_THREADS
        done = resize_rgb(&image, box, region, out, bicubic, vectors);
        Py_END_ALLOW_THREADS
        if (!done) PyErr_NoMemory();
    }
    PyBuffer_Release(&image);
    PyBuffer_Release(&result);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

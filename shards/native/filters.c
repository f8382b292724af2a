/* The changes that make each pixel from others: mirroring, sharpness, blur and affine warps. */
#include "augment.h"

#include <math.h>
#include <stddef.h>

enum { LARGEST_RADIUS = 255 };

/* What to do with an image. Each kind uses its own members. */
typedef struct {
    enum { MIRROR, SHARPEN, BLUR, WARP } kind;
    double amount;           /* The factor of sharpness, or the sigma of a blur. */
    int across, down;        /* The radii of a blur. */
    double matrix[6];        /* From the result's pixel (x, y, 1) to the source's x, and to its y. */
    const uint8_t *fill;     /* The colour beyond a warped image's edges, or NULL. */
    int bilinear;
} Request;

INLINE void mirror(const uint8_t *restrict source, uint8_t *restrict out, size_t height, size_t width) {
    for (size_t y = 0; y < height; y++, source += width, out += width)
        for (size_t x = 0; x < width; x++) out[x] = source[width - 1 - x];
}

/* Blend with a smoothed copy. The outermost pixels stay. */
INLINE void sharpen(const uint8_t *restrict source, uint8_t *restrict out, size_t height,
                    size_t width, float smoothing) {
    for (size_t y = 1; y + 1 < height; y++) {
        const uint8_t *row = source + y * width, *above = row - width, *below = row + width;
        for (size_t x = 1; x + 1 < width; x++) {
            uint16_t sum = (uint16_t)(above[x - 1] + above[x] + above[x + 1] + row[x - 1] + 5 * row[x] +
                                      row[x + 1] + below[x - 1] + below[x] + below[x + 1] + 6);
            out[y * width + x] = clamped(row[x] + (float)((uint16_t)(sum / 13) - row[x]) * smoothing);
        }
    }
}

/* One side of a Gaussian, from its middle on. Return its radius without the weights that are too
   small to change a byte, which most of a large kernel's are. */
static int gaussian(double sigma, int radius, float *weights) {
    double heights[LARGEST_RADIUS + 1] = {1}, total = 1;
    int last = 0;
    for (; last < radius; total += 2 * heights[++last]) {
        heights[last + 1] = exp(-0.5 * ((last + 1) / sigma) * ((last + 1) / sigma));
        if (heights[last + 1] < 2e-4) break;
    }
    for (int n = 0; n <= last; n++) weights[n] = (float)(heights[n] / total);
    return last;
}

/* The image is reflected at its edges. `scratch` holds two rows and two radii. */
INLINE void blur(const uint8_t *restrict source, uint8_t *restrict out, ptrdiff_t height,
                 ptrdiff_t width, const Request *request, float *restrict scratch) {
    float across[LARGEST_RADIUS + 1], down[LARGEST_RADIUS + 1];
    int columns = gaussian(request->amount, request->across, across);
    int rows = gaussian(request->amount, request->down, down);
    float *restrict sums = scratch, *restrict line = scratch + width + columns;
    for (ptrdiff_t y = 0; y < height; y++) {
        for (ptrdiff_t x = 0; x < width; x++) line[x] = source[y * width + x] * down[0];
        for (ptrdiff_t n = 1; n <= rows; n++) {
            const uint8_t *above = source + (y < n ? n - y : y - n) * width;
            const uint8_t *below = source + (y + n < height ? y + n : 2 * height - 2 - y - n) * width;
            for (ptrdiff_t x = 0; x < width; x++) line[x] += (float)(above[x] + below[x]) * down[n];
        }
        for (ptrdiff_t n = 1; n <= columns; n++) {
            line[-n] = line[n];
            line[width - 1 + n] = line[width - 1 - n];
        }
        for (ptrdiff_t x = 0; x < width; x++) sums[x] = line[x] * across[0] + 0.5f;
        for (ptrdiff_t n = 1; n <= columns; n++)
            for (ptrdiff_t x = 0; x < width; x++) sums[x] += (line[x - n] + line[x + n]) * across[n];
        for (ptrdiff_t x = 0; x < width; x++) out[y * width + x] = clamped(sums[x]);
    }
}

/* To the nearest whole number, since a float of this size has no smaller digits. */
INLINE int nearest(float value) { return (int)((value + 12582912.f) - 12582912.f); }

/* Each plane of `source` is followed by one byte for the fill. `places` holds a row. */
INLINE void warp_nearest(const uint8_t *restrict source, Planes image, const double *matrix,
                         int *restrict places) {
    const int height = image.height, width = image.width, size = height * width;
    const float x_step = (float)matrix[0], y_step = (float)matrix[3];
    for (int y = 0; y < height; y++) {
        float x_start = (float)(matrix[1] * y + matrix[2]), y_start = (float)(matrix[4] * y + matrix[5]);
        for (int x = 0; x < width; x++) {
            unsigned column = (unsigned)nearest(x_start + (float)x * x_step);
            unsigned row = (unsigned)nearest(y_start + (float)x * y_step);
            bool inside = (column < (unsigned)width) & (row < (unsigned)height);
            places[x] = inside ? (int)(row * (unsigned)width + column) : size;
        }
        for (size_t colour = 0; colour < 3; colour++) {
            const uint8_t *plane = source + colour * ((size_t)size + 1);
            uint8_t *restrict out = image.pixels + colour * (size_t)size + y * width;
            for (int x = 0; x < width; x++) out[x] = plane[places[x]];
        }
    }
}

/* As in torchvision, an edge fades to black, and then again to the fill if there is one. */
INLINE void warp_bilinear(const uint8_t *restrict source, Planes image, const double *matrix,
                          const uint8_t *fill) {
    const int height = image.height, width = image.width;
    const size_t size = plane_size(image);
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width; x++) {
            float column = (float)(matrix[0] * x + matrix[1] * y + matrix[2]);
            float row = (float)(matrix[3] * x + matrix[4] * y + matrix[5]);
            int left = nearest(column - 0.5f), top = nearest(row - 0.5f);
            float right = column - (float)left, lower = row - (float)top, sums[3] = {0}, covered = 0;
            for (int corner = 0; corner < 4; corner++) {
                int at_x = left + corner % 2, at_y = top + corner / 2;
                if (at_x < 0 || at_x >= width || at_y < 0 || at_y >= height) continue;
                float weight = (corner % 2 ? right : 1 - right) * (corner / 2 ? lower : 1 - lower);
                covered += weight;
                for (size_t colour = 0; colour < 3; colour++)
                    sums[colour] += source[colour * (size + 1) + (size_t)(at_y * width + at_x)] * weight;
            }
            for (size_t colour = 0; colour < 3; colour++) {
                float value = fill ? (sums[colour] - fill[colour]) * covered + fill[colour] : sums[colour];
                image.pixels[colour * size + (size_t)(y * width + x)] = clamped(value + 0.5f);
            }
        }
}

INLINE void filter(Planes image, const Request *request, uint8_t *copy, void *scratch) {
    size_t size = plane_size(image), height = (size_t)image.height, width = (size_t)image.width;
    for (size_t colour = 0; colour < 3; colour++) {
        uint8_t *plane = image.pixels + colour * size;
        uint8_t *source = copy + (request->kind == WARP ? colour * (size + 1) : 0);
        memcpy(source, plane, size);
        source[size] = request->fill ? request->fill[colour] : 0;
        if (request->kind == MIRROR) mirror(source, plane, height, width);
        if (request->kind == SHARPEN) sharpen(source, plane, height, width, (float)(1 - request->amount));
        if (request->kind == BLUR) blur(source, plane, image.height, image.width, request, scratch);
    }
    if (request->kind == WARP && request->bilinear)
        warp_bilinear(copy, image, request->matrix, request->fill);
    else if (request->kind == WARP)
        warp_nearest(copy, image, request->matrix, scratch);
}

WITH_AVX2 static void filter_avx2(Planes image, const Request *request, uint8_t *copy, void *scratch) {
    filter(image, request, copy, scratch);
}

/* Whether no position or index can overflow, and a blur finds enough pixels to reflect. */
static bool is_safe(Planes image, const Request *request) {
    for (const double *row = request->matrix; row < request->matrix + 6; row += 3)
        if (!(fabs(row[0]) * image.width + fabs(row[1]) * image.height + fabs(row[2]) <= LARGEST_AMOUNT))
            return false;
    if (request->kind == BLUR &&
        !(request->amount > 0 && 0 <= request->across && request->across <= LARGEST_RADIUS &&
          request->across < image.width && 0 <= request->down && request->down <= LARGEST_RADIUS &&
          request->down < image.height))
        return false;
    return fabs(request->amount) <= LARGEST_AMOUNT && plane_size(image) < INT32_MAX;
}

/* Carry out a request, and release the buffer. */
static PyObject *run(Py_buffer *buffer, const Request *request, bool vectors) {
    Planes image;
    bool done = planes_of(buffer, &image) && is_safe(image, request);
    if (done) {
        Py_BEGIN_ALLOW_THREADS
        uint8_t *copy = malloc((request->kind == WARP ? 3 : 1) * (plane_size(image) + 1));
        void *scratch = malloc(2 * ((size_t)image.width + LARGEST_RADIUS) * sizeof(float));
        done = copy && scratch;
        if (done && vectors && has_avx2()) filter_avx2(image, request, copy, scratch);
        else if (done) filter(image, request, copy, scratch);
        free(copy);
        free(scratch);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(buffer);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(done);
}

PyObject *core_mirror(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    int vectors = true;
    if (!PyArg_ParseTuple(args, "O&|p", writable_image_from_python, &buffer, &vectors)) return NULL;
    return run(&buffer, &(Request){.kind = MIRROR}, vectors);
}

PyObject *core_sharpen(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    Request request = {.kind = SHARPEN};
    int vectors = true;
    if (!PyArg_ParseTuple(args, "O&d|p", writable_image_from_python, &buffer, &request.amount, &vectors))
        return NULL;
    return run(&buffer, &request, vectors);
}

PyObject *core_blur(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    Request request = {.kind = BLUR};
    int vectors = true;
    if (!PyArg_ParseTuple(args, "O&iid|p", writable_image_from_python, &buffer, &request.across,
                          &request.down, &request.amount, &vectors))
        return NULL;
    return run(&buffer, &request, vectors);
}

PyObject *core_warp(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    Request request = {.kind = WARP};
    double *matrix = request.matrix;
    const char *fill;
    Py_ssize_t fill_size;
    int vectors = true;
    if (!PyArg_ParseTuple(args, "O&(dddddd)py#|p", writable_image_from_python, &buffer, matrix, matrix + 1,
                          matrix + 2, matrix + 3, matrix + 4, matrix + 5, &request.bilinear, &fill,
                          &fill_size, &vectors))
        return NULL;
    request.fill = fill_size == 3 ? (const uint8_t *)fill : NULL;
    return run(&buffer, &request, vectors);
}

/* The changes that make each pixel from others: mirroring, sharpness, blur and affine warps. */
#include "augment.h"

#include <math.h>
#include <stddef.h>

enum { LARGEST_RADIUS = 255, SCRATCH_ROWS = 9 };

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

/* Each pixel as one number, with a border of one pixel all round. The fourth byte is 1 within the
   image, so that it is blended into the share of a result that the image covers. */
INLINE void frame(Planes image, uint32_t border, uint32_t *restrict out) {
    const size_t size = plane_size(image), width = (size_t)image.width;
    for (size_t x = 0; x <= width + 2; x++) *out++ = border;
    for (const uint8_t *row = image.pixels; row < image.pixels + size; row += width, out += width + 2) {
        for (size_t x = 0; x < width; x++)
            out[x] = (uint32_t)(row[x] | row[size + x] << 8 | row[2 * size + x] << 16 | 1 << 24);
        out[width] = out[width + 1] = border;
    }
    for (size_t x = 0; x <= width; x++) *out++ = border;
}

/* Warp row `y`. `scratch` holds a row. */
INLINE void warp_nearest(const uint32_t *restrict framed, Planes image, const double *matrix, int y,
                         uint32_t *restrict scratch) {
    const int width = image.width;
    const float x_start = (float)(matrix[1] * y + matrix[2]), x_step = (float)matrix[0];
    const float y_start = (float)(matrix[4] * y + matrix[5]), y_step = (float)matrix[3];
    for (int x = 0; x < width; x++) {
        int column = nearest(x_start + (float)x * x_step), row = nearest(y_start + (float)x * y_step);
        bool inside = ((unsigned)column < (unsigned)width) & ((unsigned)row < (unsigned)image.height);
        scratch[x] = inside ? ((unsigned)row + 1) * ((unsigned)width + 2) + (unsigned)column + 1 : 0;
    }
    for (int x = 0; x < width; x++) scratch[x] = framed[scratch[x]];
    for (size_t colour = 0; colour < 3; colour++) {
        uint8_t *restrict out = image.pixels + colour * plane_size(image) + y * width;
        for (int x = 0; x < width; x++) out[x] = (uint8_t)(scratch[x] >> 8 * colour);
    }
}

/* Split `count` evenly spaced positions, kept within a framed side, into pixels and fractions. */
INLINE void split(float start, float step, int count, int side, int *restrict pixels,
                  float *restrict fractions) {
    for (int n = 0; n < count; n++) {
        float position = start + (float)n * step;
        int pixel = pixels[n] = within((int)position, side);
        fractions[n] = (float)within((int)((position - (float)pixel) * 1024), 1024) / 1024;
    }
}

/* One byte of four neighbours, blended. `corners` has a row for each neighbour. */
INLINE float blended(const uint32_t *corners, size_t width, size_t byte, float right, float lower) {
    float values[4];
    for (size_t n = 0; n < 4; n++) values[n] = (float)(int)(corners[n * width] >> 8 * byte & 255);
    float top = values[0] + (values[1] - values[0]) * right;
    return top + (values[2] + (values[3] - values[2]) * right - top) * lower;
}

/* As in torchvision, an edge fades to black, and then again to the fill if there is one.
   `scratch` holds SCRATCH_ROWS rows. */
INLINE void warp_bilinear(const uint32_t *restrict framed, Planes image, const Request *request,
                          int y, void *scratch) {
    const size_t width = (size_t)image.width;
    const double *matrix = request->matrix;
    const float x_start = (float)(matrix[1] * y + matrix[2] + 1), x_step = (float)matrix[0];
    const float y_start = (float)(matrix[4] * y + matrix[5] + 1), y_step = (float)matrix[3];
    float *rights = scratch, *lowers = rights + width, *shares = lowers + width;
    int *lefts = (int *)(shares + width), *tops = lefts + width;
    uint32_t *corners = (uint32_t *)(tops + width);
    split(x_start, x_step, image.width, image.width, lefts, rights);
    split(y_start, y_step, image.width, image.height, tops, lowers);
    for (size_t x = 0; x < width; x++) {
        const uint32_t *first = framed + (size_t)tops[x] * (width + 2) + lefts[x];
        for (size_t n = 0; n < 4; n++) corners[n * width + x] = first[n / 2 * (width + 2) + n % 2];
    }
    for (size_t x = 0; x < width; x++)
        shares[x] = request->fill ? blended(corners + x, width, 3, rights[x], lowers[x]) : 1;
    for (size_t colour = 0; colour < 3; colour++) {
        uint8_t *restrict out = image.pixels + colour * plane_size(image) + (size_t)y * width;
        const float fill = request->fill ? request->fill[colour] : 0;
        for (size_t x = 0; x < width; x++) {
            float value = blended(corners + x, width, colour, rights[x], lowers[x]);
            out[x] = clamped((value - fill) * shares[x] + fill + 0.5f);
        }
    }
}

INLINE void filter(Planes image, const Request *request, void *copy, void *scratch) {
    size_t size = plane_size(image), height = (size_t)image.height, width = (size_t)image.width;
    if (request->kind == WARP) {
        const uint8_t *fill = request->bilinear ? NULL : request->fill;
        frame(image, fill ? (uint32_t)(fill[0] | fill[1] << 8 | fill[2] << 16) : 0, copy);
        for (int y = 0; y < image.height; y++)
            if (request->bilinear) warp_bilinear(copy, image, request, y, scratch);
            else warp_nearest(copy, image, request->matrix, y, scratch);
        return;
    }
    for (uint8_t *plane = image.pixels; plane < image.pixels + 3 * size; plane += size) {
        memcpy(copy, plane, size);
        if (request->kind == MIRROR) mirror(copy, plane, height, width);
        if (request->kind == SHARPEN) sharpen(copy, plane, height, width, (float)(1 - request->amount));
        if (request->kind == BLUR) blur(copy, plane, image.height, image.width, request, scratch);
    }
}

WITH_AVX2 static void filter_avx2(Planes image, const Request *request, void *copy, void *scratch) {
    filter(image, request, copy, scratch);
}

static size_t framed_size(Planes image) {
    return ((size_t)image.height + 2) * ((size_t)image.width + 2);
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
    return fabs(request->amount) <= LARGEST_AMOUNT && image.width <= LARGEST_AMOUNT &&
           image.height <= LARGEST_AMOUNT && framed_size(image) < INT32_MAX;
}

/* Carry out a request, and release the buffer. */
static PyObject *run(Py_buffer *buffer, const Request *request, bool vectors) {
    Planes image;
    bool done = planes_of(buffer, &image) && is_safe(image, request);
    if (done) {
        Py_BEGIN_ALLOW_THREADS
        size_t floats = SCRATCH_ROWS * (size_t)image.width + 2 * LARGEST_RADIUS;
        void *copy = malloc(framed_size(image) * (request->kind == WARP ? sizeof(uint32_t) : 1));
        void *scratch = malloc(floats * sizeof(float));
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

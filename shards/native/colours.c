/* The changes that make each pixel from itself: colour jitter, grey, solarising and their like. */
#include "augment.h"

INLINE float grey_of(uint8_t red, uint8_t green, uint8_t blue) {
    return (float)(int)(red * 0.2989f + green * 0.587f + blue * 0.114f);
}

INLINE void scale(Planes image, float factor, float offset) {
    uint8_t *values = image.pixels;
    for (size_t n = 0, count = 3 * plane_size(image); n < count; n++)
        values[n] = clamped(values[n] * factor + offset);
}

INLINE void brightness(Planes image, double factor) { scale(image, (float)factor, 0); }

INLINE void contrast(Planes image, double factor) {
    size_t size = plane_size(image);
    const uint8_t *red = image.pixels, *green = red + size, *blue = green + size;
    uint64_t total = 0;
    for (size_t n = 0; n < size; n++) total += (uint32_t)(int)grey_of(red[n], green[n], blue[n]);
    scale(image, (float)factor, (float)((double)total / (double)size * (1 - factor)));
}

/* A factor of 0 gives grey. */
INLINE void saturation(Planes image, double factor) {
    size_t size = plane_size(image);
    uint8_t *restrict red = image.pixels, *restrict green = red + size, *restrict blue = green + size;
    const float kept = (float)factor, lost = (float)(1 - factor);
    for (size_t n = 0; n < size; n++) {
        float grey = grey_of(red[n], green[n], blue[n]) * lost;
        red[n] = clamped(red[n] * kept + grey);
        green[n] = clamped(green[n] * kept + grey);
        blue[n] = clamped(blue[n] * kept + grey);
    }
}

INLINE float least(float a, float b) { return a < b ? a : b; }
INLINE float greatest(float a, float b) { return a > b ? a : b; }

/* One colour of a pixel. `angle` is from that colour's own hue, where a sixth of a turn counts as
   `range`, so nothing is divided. A colour is full within one sixth, and lowest beyond two. */
INLINE uint8_t at_angle(float angle, float lowest, float range) {
    float distance = __builtin_fabsf(angle);
    distance = least(distance, __builtin_fabsf(6 * range - distance));
    float value = lowest + greatest(least(2 * range - distance, range), 0);
    return (uint8_t)(int)(value * (255.999f / 255)); /* torchvision rounds floats to bytes so. */
}

INLINE void hue(Planes image, double turns) {
    size_t size = plane_size(image);
    uint8_t *restrict red = image.pixels, *restrict green = red + size, *restrict blue = green + size;
    const float sixths = (float)(6 * turns);
    for (size_t n = 0; n < size; n++) {
        float r = red[n], g = green[n], b = blue[n];
        float highest = greatest(r, greatest(g, b)), lowest = least(r, least(g, b));
        float range = highest - lowest;
        float near_red = g - b, near_green = 2 * range + b - r, near_blue = 4 * range + r - g;
        float angle = (highest == r ? near_red : highest == g ? near_green : near_blue) + sixths * range;
        red[n] = at_angle(angle, lowest, range);
        green[n] = at_angle(angle - 2 * range, lowest, range);
        blue[n] = at_angle(angle - 4 * range, lowest, range);
    }
}

INLINE void solarize(Planes image, double threshold) {
    if (threshold > 255) return;
    uint8_t *values = image.pixels, first = clamped(__builtin_ceilf((float)threshold));
    for (size_t n = 0, count = 3 * plane_size(image); n < count; n++)
        values[n] = values[n] < first ? values[n] : (uint8_t)~values[n];
}

INLINE void posterize(Planes image, double bits) {
    uint8_t *values = image.pixels, mask = (uint8_t)(0xFF00 >> within((int)bits, 8));
    for (size_t n = 0, count = 3 * plane_size(image); n < count; n++) values[n] &= mask;
}

INLINE void autocontrast(uint8_t *values, size_t count) {
    uint8_t lowest = 255, highest = 0;
    for (size_t n = 0; n < count; n++) {
        lowest = values[n] < lowest ? values[n] : lowest;
        highest = values[n] > highest ? values[n] : highest;
    }
    const float step = (float)(highest - lowest) * (float)(1.0 / 255);
    if (highest > lowest)
        for (size_t n = 0; n < count; n++) values[n] = clamped((float)(values[n] - lowest) / step);
}

INLINE void equalize(uint8_t *values, size_t count) {
    size_t counts[4][256] = {0}, highest = 255; /* Neighbours are alike, so each has a counter. */
    for (size_t n = 0; n + 4 <= count; n += 4)
        for (size_t part = 0; part < 4; part++) counts[part][values[n + part]]++;
    for (size_t n = count / 4 * 4; n < count; n++) counts[0][values[n]]++;
    for (size_t n = 0; n < 256; n++) counts[0][n] += counts[1][n] + counts[2][n] + counts[3][n];
    while (!counts[0][highest]) highest--;
    size_t step = (count - counts[0][highest]) / 255;
    if (!step) return;
    uint8_t table[256];
    for (size_t n = 0, below = step / 2; n < 256; below += counts[0][n++])
        table[n] = (uint8_t)(below / step < 255 ? below / step : 255);
    for (size_t n = 0; n < count; n++) values[n] = table[values[n]];
}

/* False for a name that is not known. */
INLINE bool adjust(Planes image, const char *name, double amount) {
    size_t size = plane_size(image);
    if (!strcmp(name, "brightness")) brightness(image, amount);
    else if (!strcmp(name, "contrast")) contrast(image, amount);
    else if (!strcmp(name, "saturation")) saturation(image, amount);
    else if (!strcmp(name, "hue") && __builtin_fabs(amount) <= 0.5) hue(image, amount);
    else if (!strcmp(name, "solarize")) solarize(image, amount);
    else if (!strcmp(name, "posterize")) posterize(image, amount);
    else if (!strcmp(name, "autocontrast"))
        for (size_t colour = 0; colour < 3; colour++) autocontrast(image.pixels + colour * size, size);
    else if (!strcmp(name, "equalize"))
        for (size_t colour = 0; colour < 3; colour++) equalize(image.pixels + colour * size, size);
    else return false;
    return true;
}

WITH_AVX2 static bool adjust_avx2(Planes image, const char *name, double amount) {
    return adjust(image, name, amount);
}

PyObject *core_adjust(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    Planes image;
    const char *name;
    double amount;
    int vectors = true;
    if (!PyArg_ParseTuple(args, "O&sd|p", writable_image_from_python, &buffer, &name, &amount, &vectors))
        return NULL;
    bool done = planes_of(&buffer, &image) && __builtin_fabs(amount) <= LARGEST_AMOUNT;
    Py_BEGIN_ALLOW_THREADS
    if (done && vectors && has_avx2()) done = adjust_avx2(image, name, amount);
    else if (done) done = adjust(image, name, amount);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(done);
}

INLINE void look_up(const uint8_t *restrict values, size_t size, const char *restrict tables,
                    size_t width, char *restrict out) {
    for (size_t colour = 0; colour < 3; colour++, tables += 256 * width)
#pragma GCC unroll 8
        for (size_t n = colour * size; n < (colour + 1) * size; n++)
            memcpy(out + n * width, tables + values[n] * width, width);
}

PyObject *core_look_up(PyObject *module, PyObject *args) {
    Py_buffer values, tables, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &values, &tables, &out)) return NULL;
    Py_ssize_t width = tables.len / (3 * 256);
    bool fits = (width == 2 || width == 4) && values.len % 3 == 0 && out.len == values.len * width;
    Py_BEGIN_ALLOW_THREADS
    if (fits && width == 2) look_up(values.buf, (size_t)values.len / 3, tables.buf, 2, out.buf);
    if (fits && width == 4) look_up(values.buf, (size_t)values.len / 3, tables.buf, 4, out.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    PyBuffer_Release(&tables);
    PyBuffer_Release(&out);
    return PyBool_FromLong(fits);
}

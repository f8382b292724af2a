/* Decoding a JPEG with libjpeg-turbo: all of it, or only what a box needs, resized as it comes.

   Any warning or error of libjpeg's declines the file, and the Python path then judges it. */
#include "huffman.h"
#include "jpeg_header.h"
#include "resize.h"

#include <setjmp.h>

/* Colour is interpolated from neighbouring pixels, so a box's edge needs a few beyond it. */
enum { COLOUR_MARGIN = 4 };

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf give_up;
    Resizer resizer;
} Decoding;

/* What to make of a file. Without a box, `out` is [height, width, 3 or 4] and takes all. */
typedef struct {
    const Py_buffer *file, *out;
    const Box *box;
    int shrink;
    bool sees_around; /* Whether the filter takes in the pixels around the box. */
    bool bicubic;
} Request;

static void on_error(j_common_ptr jpeg) { longjmp(((Decoding *)jpeg)->give_up, 1); }

static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0) on_error(jpeg);
}

static bool read_whole(j_decompress_ptr jpeg, const Py_buffer *out) {
    if (jpeg->output_height != out->shape[0] || jpeg->output_width != out->shape[1] ||
        jpeg->output_components != out->shape[2])
        return false;
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = (JSAMPROW)out->buf + jpeg->output_scanline * out->strides[0];
        if (!jpeg_read_scanlines(jpeg, &row, 1)) return false;
    }
    return true;
}

static bool read_box(Decoding *decoding, const Request *request) {
    j_decompress_ptr jpeg = &decoding->jpeg;
    const Py_buffer *buffer = request->out;
    Box box = *request->box;
    Planes out = {buffer->buf, (int)buffer->shape[1], (int)buffer->shape[2]};
    Region region;
    if (!region_of(box, (int)jpeg->output_width, (int)jpeg->output_height, &region)) return false;
    if (request->sees_around)
        region = region_around(box, (int)jpeg->output_width, (int)jpeg->output_height, out,
                               request->bicubic);
    JDIMENSION left = (JDIMENSION)(region.left > COLOUR_MARGIN ? region.left - COLOUR_MARGIN : 0);
    JDIMENSION right = (JDIMENSION)(region.left + region.width + COLOUR_MARGIN);
    JDIMENSION width = (right < jpeg->output_width ? right : jpeg->output_width) - left;
    jpeg_crop_scanline(jpeg, &left, &width); /* This widens the columns to whole blocks. */
    decode_only_columns(jpeg, left, width);
    if (!resizer_init(&decoding->resizer, box, region, (int)left, (int)width, out, request->bicubic,
                      true))
        return false;
    if (region.top && jpeg_skip_scanlines(jpeg, (JDIMENSION)region.top) != (JDIMENSION)region.top)
        return false;
    for (int n = 0; n < region.height; n++) {
        JSAMPROW row = resizer_next_row(&decoding->resizer);
        if (!jpeg_read_scanlines(jpeg, &row, 1)) return false;
        resizer_take_row(&decoding->resizer);
    }
    return true;
}

static bool run(Decoding *decoding, const Request *request) {
    j_decompress_ptr jpeg = &decoding->jpeg;
    const uint8_t *data = request->file->buf, *end = data + request->file->len;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, data, (unsigned long)request->file->len);
    jpeg_read_header(jpeg, TRUE);
    jpeg->out_color_space = request->box || request->out->shape[2] == 4 ? JCS_EXT_RGBX : JCS_RGB;
    jpeg->scale_num = 1;
    jpeg->scale_denom = (unsigned)request->shrink;
    jpeg_start_decompress(jpeg);
    speed_up_huffman_decoding(jpeg, end);
    if (!(request->box ? read_box(decoding, request) : read_whole(jpeg, request->out))) return false;
    finish_scan(jpeg);
    return true;
}

/* A function of its own, so that no variable that changes is in the frame that longjmp enters. */
static __attribute__((noinline)) bool run_guarded(Decoding *decoding, const Request *request) {
    if (setjmp(decoding->give_up)) return false;
    return run(decoding, request);
}

static bool decode(Request request) {
    JpegHeader header;
    if (!read_jpeg_header(request.file->buf, (size_t)request.file->len, &header)) return false;
    Decoding decoding = {0};
    bool done;
    Py_BEGIN_ALLOW_THREADS
    decoding.jpeg.err = jpeg_std_error(&decoding.errors);
    decoding.errors.error_exit = on_error;
    decoding.errors.emit_message = on_message;
    done = run_guarded(&decoding, &request);
    jpeg_destroy_decompress(&decoding.jpeg);
    resizer_free(&decoding.resizer);
    Py_END_ALLOW_THREADS
    return done;
}

PyObject *core_decode_jpeg(PyObject *module, PyObject *args) {
    Py_buffer file, out;
    if (!PyArg_ParseTuple(args, "y*O&", &file, writable_image_from_python, &out)) return NULL;
    bool done = decode((Request){&file, &out, NULL, 1, false, false});
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

PyObject *core_crop_jpeg(PyObject *module, PyObject *args) {
    Py_buffer file, out;
    Box box;
    Planes planes;
    int shrink, sees_around = false, bicubic = false;
    if (!PyArg_ParseTuple(args, "y*iO&O&|pp", &file, &shrink, box_from_python, &box,
                          writable_image_from_python, &out, &sees_around, &bicubic))
        return NULL;
    PyObject *result = NULL;
    if (shrink != 1 && shrink != 2 && shrink != 4 && shrink != 8)
        PyErr_SetString(PyExc_ValueError, "shrink must be 1, 2, 4 or 8");
    else if (planes_of(&out, &planes))
        result = PyBool_FromLong(decode((Request){&file, &out, &box, shrink, sees_around, bicubic}));
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return result;
}

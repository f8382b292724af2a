/* A sample of plain values to the contents of its members. writer/encoding.py is the general way. */
#include "core.h"

/* The digits of a number, or NULL without an exception if it needs more than 64 bits. */
static PyObject *digits_of(PyObject *value) {
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) return NULL;
    char digits[24], *end = digits + sizeof digits, *first = end;
    unsigned long long rest = (unsigned long long)number;
    for (rest = number < 0 ? -rest : rest; rest || first == end; rest /= 10)
        *--first = (char)('0' + rest % 10);
    if (number < 0) *--first = '-';
    return PyBytes_FromStringAndSize(first, end - first);
}

/* The bytes of a value that is bytes already, or of the `plain_type` of its field. */
static PyObject *contents_of(PyObject *value, PyObject *plain_type) {
    if (PyBytes_CheckExact(value)) return Py_NewRef(value);
    if ((PyObject *)Py_TYPE(value) != plain_type) return NULL;
    if (PyLong_CheckExact(value)) return digits_of(value);
    return PyUnicode_CheckExact(value) ? PyUnicode_AsUTF8String(value) : NULL;
}

/* The caller has found "__key__", so a dict with all `fields` and one more name has no others. */
PyObject *core_encode_plain(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyTuple_CheckExact(args[1]) || !PyTuple_CheckExact(args[2]) ||
        PyTuple_Size(args[1]) != PyTuple_Size(args[2]))
        return PyErr_Format(PyExc_TypeError, "expected a sample and two tuples of one length");
    PyObject *sample = args[0], *fields = args[1], *plain_types = args[2];
    Py_ssize_t width = PyTuple_Size(fields);
    if (!PyDict_CheckExact(sample) || PyDict_Size(sample) != width + 1) Py_RETURN_NONE;
    PyObject *contents = PyList_New(width);
    if (!contents) return NULL;
    size_t size = 0;
    for (Py_ssize_t n = 0; n < width; n++) {
        PyObject *value = PyDict_GetItemWithError(sample, PyTuple_GetItem(fields, n));
        PyObject *data = value ? contents_of(value, PyTuple_GetItem(plain_types, n)) : NULL;
        if (!data) { /* The general way meets the cause again, and words it. */
            PyErr_Clear();
            Py_DECREF(contents);
            Py_RETURN_NONE;
        }
        size += TAR_RECORD + tar_padded((size_t)PyBytes_Size(data));
        PyList_SetItem(contents, n, data);
    }
    PyObject *total = PyLong_FromSize_t(size);
    PyObject *result = total ? PyTuple_Pack(2, contents, total) : NULL;
    Py_DECREF(contents);
    Py_XDECREF(total);
    return result;
}

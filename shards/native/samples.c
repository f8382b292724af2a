/* A batch's columns of bytes as text or numbers, and its columns as a dict for each sample.
   `codecs.decode_batch` and `columns.samples_of` are the general ways. */
#include "core.h"

enum { MOST_DIGITS = 18 }; /* Any number of so many fits in 64 bits. */

/* The number that some digits spell, or NULL without an exception if they are anything else. */
static PyObject *number_of(const char *digits, Py_ssize_t size) {
    long long number = 0;
    if (size < 1 || size > MOST_DIGITS) return NULL;
    for (Py_ssize_t at = 0; at < size; at++) {
        if (digits[at] < '0' || digits[at] > '9') return NULL;
        number = number * 10 + (digits[at] - '0');
    }
    return PyLong_FromLongLong(number);
}

PyObject *core_decode_plain(PyObject *module, PyObject *args) {
    PyObject *values, *plain_type;
    if (!PyArg_ParseTuple(args, "OO", &values, &plain_type)) return NULL;
    bool is_text = plain_type == (PyObject *)&PyUnicode_Type;
    if (!PyList_CheckExact(values) || (!is_text && plain_type != (PyObject *)&PyLong_Type)) Py_RETURN_NONE;
    Py_ssize_t count = PyList_Size(values);
    PyObject *decoded = PyList_New(count);
    for (Py_ssize_t n = 0; decoded && n < count; n++) {
        PyObject *data = PyList_GetItem(values, n), *value = NULL;
        if (data && PyBytes_CheckExact(data))
            value = is_text ? PyUnicode_DecodeUTF8(PyBytes_AsString(data), Py_SIZE(data), NULL)
                            : number_of(PyBytes_AsString(data), Py_SIZE(data));
        if (!value || PyList_SetItem(decoded, n, value)) Py_CLEAR(decoded);
    }
    PyErr_Clear(); /* The general way meets the cause again, and words it. */
    return decoded ? decoded : Py_NewRef(Py_None);
}

/* Give each dict its value of one column. False, without an exception, if that is no such list. */
static bool add_column(PyObject *samples, PyObject *name, PyObject *column, PyObject *missing) {
    Py_ssize_t count = PyList_Size(samples);
    /* Hashing or comparing any other name could run code that changes the column. */
    if (!PyUnicode_CheckExact(name) || !PyList_CheckExact(column) || PyList_Size(column) != count)
        return false;
    for (Py_ssize_t n = 0; n < count; n++) {
        PyObject *value = PyList_GetItem(column, n);
        if (value != missing && PyDict_SetItem(PyList_GetItem(samples, n), name, value)) return false;
    }
    return true;
}

PyObject *core_samples_of(PyObject *module, PyObject *args) {
    PyObject *columns, *missing, *name, *column;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &columns, &missing)) return NULL;
    Py_ssize_t at = 0;
    if (!PyDict_Next(columns, &at, &name, &column) || !PyList_CheckExact(column)) Py_RETURN_NONE;
    PyObject *samples = PyList_New(PyList_Size(column));
    for (Py_ssize_t n = 0; samples && n < PyList_Size(samples); n++) {
        PyObject *sample = PyDict_New();
        if (!sample || PyList_SetItem(samples, n, sample)) Py_CLEAR(samples);
    }
    for (at = 0; samples && PyDict_Next(columns, &at, &name, &column);)
        if (!add_column(samples, name, column, missing)) Py_CLEAR(samples);
    return samples || PyErr_Occurred() ? samples : Py_NewRef(Py_None);
}

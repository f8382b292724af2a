/* A batch's columns as a dict for each sample. `columns.samples_of` is the general way. */
#include "core.h"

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

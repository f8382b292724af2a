/* Reading a range of a local file. In Python, a thread would wait for the GIL after each call. */
#include "core.h"

#include <fcntl.h>
#include <unistd.h>

PyObject *core_read_range(PyObject *module, PyObject *args) {
    PyObject *path;
    long long start;
    Py_ssize_t size, got = -1;
    if (!PyArg_ParseTuple(args, "O&Ln", PyUnicode_FSConverter, &path, &start, &size)) {
        PyErr_Clear(); /* The general way meets the cause again, and words it. */
        Py_RETURN_NONE;
    }
    PyObject *data = size < 0 ? NULL : PyBytes_FromStringAndSize(NULL, size);
    if (data) {
        char *name = PyBytes_AsString(path), *memory = PyBytes_AsString(data);
        Py_BEGIN_ALLOW_THREADS
        int file = open(name, O_RDONLY | O_CLOEXEC);
        if (file >= 0) {
            got = pread(file, memory, (size_t)size, (off_t)start);
            close(file);
        }
        Py_END_ALLOW_THREADS
        if (got != size) Py_CLEAR(data);
    }
    Py_DECREF(path);
    return data || PyErr_Occurred() ? data : Py_NewRef(Py_None);
}

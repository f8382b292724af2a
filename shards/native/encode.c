/* A sample of plain values to the contents of its members. writer/output/encoding.py is the general
   way. */
#include "core.h"

/* The digits of a number, or NULL without an exception if it needs more than 64 bits. */
static PyObject *digits_of(PyObject *value) {
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) return NULL;
    char digits[24], *end = digits + sizeof digits;
    char *first = write_decimal(number < 0 ? -(uint64_t)number : (uint64_t)number, end);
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

/* A list with the contents of a sample's members, or NULL to decline. The caller finds "__key__",
   so a dict with all `fields` and one more name has no others. */
static PyObject *members_of(PyObject *sample, PyObject *fields, PyObject *plain_types, size_t *size) {
    if (!PyTuple_CheckExact(fields) || !PyTuple_CheckExact(plain_types) ||
        PyTuple_Size(fields) != PyTuple_Size(plain_types))
        return PyErr_Format(PyExc_TypeError, "expected two tuples of one length");
    Py_ssize_t width = PyTuple_Size(fields);
    if (!PyDict_CheckExact(sample) || PyDict_Size(sample) != width + 1) return NULL;
    PyObject *contents = PyList_New(width);
    for (Py_ssize_t n = 0; contents && n < width; n++) {
        PyObject *value = PyDict_GetItemWithError(sample, PyTuple_GetItem(fields, n));
        PyObject *data = value ? contents_of(value, PyTuple_GetItem(plain_types, n)) : NULL;
        if (data) {
            *size += TAR_RECORD + tar_padded((size_t)PyBytes_Size(data));
            PyList_SetItem(contents, n, data);
        } else { /* The general way meets the cause again, and words it. */
            PyErr_Clear();
            Py_CLEAR(contents);
        }
    }
    return contents;
}

PyObject *core_encode_plain(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected three arguments");
    size_t size = 0;
    PyObject *contents = members_of(args[0], args[1], args[2], &size);
    if (!contents) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *total = PyLong_FromSize_t(size);
    PyObject *result = total ? PyTuple_Pack(2, contents, total) : NULL;
    Py_DECREF(contents);
    Py_XDECREF(total);
    return result;
}

/* The items of a PlainRules and of an OpenBlock, which writer/output/shard.py describes. */
enum { FIELDS, PLAIN_TYPES, KEY_NAME, LABEL_NAME, KEY_BYTES, RECENT_KEYS, SIEVE, IS_OLDER, RULES };
enum { KEYS, LABELS, COLUMNS, FIELD_NAMES, CONTENTS, LISTS };

static bool are_arguments(PyObject *rules, PyObject *block) {
    bool right = PyTuple_Check(rules) && PyTuple_Size(rules) == RULES && PyTuple_Check(block) &&
                 PyTuple_Size(block) == LISTS && PyBytes_CheckExact(PyTuple_GetItem(rules, SIEVE)) &&
                 PyBytes_Size(PyTuple_GetItem(rules, SIEVE)) > 0;
    for (Py_ssize_t n = 0; right && n < LISTS; n++) right = PyList_CheckExact(PyTuple_GetItem(block, n));
    return right;
}

/* Whether a key is valid and has not come before. Asking the KeySet may raise an exception. */
static bool is_new_key(PyObject *key, PyObject *rules) {
    Py_ssize_t size = 0;
    if (!key || !PyUnicode_CheckExact(key)) return false;
    if (!PyUnicode_AsUTF8AndSize(key, &size)) PyErr_Clear();
    if (size < 1 || size > PyLong_AsSsize_t(PyTuple_GetItem(rules, KEY_BYTES)) ||
        PySet_Contains(PyTuple_GetItem(rules, RECENT_KEYS), key))
        return false;
    PyObject *sieve = PyTuple_GetItem(rules, SIEVE);
    size_t bit = (size_t)PyObject_Hash(key) & ((size_t)PyBytes_Size(sieve) * 8 - 1);
    if (!(PyBytes_AsString(sieve)[bit / 8] >> bit % 8 & 1)) return true;
    PyObject *is_older = PyObject_CallFunctionObjArgs(PyTuple_GetItem(rules, IS_OLDER), key, NULL);
    bool is_new = is_older == Py_False;
    Py_XDECREF(is_older);
    return is_new;
}

static bool append_sample(PyObject *block, PyObject *rules, PyObject *key, PyObject *label,
                          PyObject *contents) {
    return !PySet_Add(PyTuple_GetItem(rules, RECENT_KEYS), key) &&
           !PyList_Append(PyTuple_GetItem(block, KEYS), key) &&
           !PyList_Append(PyTuple_GetItem(block, LABELS), label) &&
           !PyList_Append(PyTuple_GetItem(block, COLUMNS), Py_None) &&
           !PyList_Append(PyTuple_GetItem(block, FIELD_NAMES), PyTuple_GetItem(rules, FIELDS)) &&
           !PyList_SetSlice(PyTuple_GetItem(block, CONTENTS), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, contents);
}

PyObject *core_add_plain(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !are_arguments(args[1], args[2]))
        return PyErr_Format(PyExc_TypeError, "expected a sample, its rules, a block and its room");
    PyObject *sample = args[0], *rules = args[1], *block = args[2];
    Py_ssize_t room = PyLong_AsSsize_t(args[3]);
    if (room == -1 && PyErr_Occurred()) return NULL;
    size_t size = 0;
    PyObject *contents =
        members_of(sample, PyTuple_GetItem(rules, FIELDS), PyTuple_GetItem(rules, PLAIN_TYPES), &size);
    bool added = contents && (Py_ssize_t)size <= room;
    if (added) {
        PyObject *key = Py_XNewRef(PyDict_GetItem(sample, PyTuple_GetItem(rules, KEY_NAME)));
        PyObject *label = Py_XNewRef(PyDict_GetItem(sample, PyTuple_GetItem(rules, LABEL_NAME)));
        added = (!label || PyLong_CheckExact(label)) && is_new_key(key, rules) &&
                append_sample(block, rules, key, label ? label : Py_None, contents);
        Py_XDECREF(key);
        Py_XDECREF(label);
    }
    Py_XDECREF(contents);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(added ? size : 0);
}

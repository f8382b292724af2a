/* Samples to the tar bytes of a block. shards/format/tar.py is the general writer. */
#include "tar.h"

static void write_octal(char *digits, int count, uint64_t number) {
    for (int place = count - 1; place >= 0; place--, number >>= 3)
        digits[place] = (char)('0' + (number & 7));
}

static unsigned sum_of(const char *bytes, size_t size) {
    unsigned sum = 0;
    for (size_t at = 0; at < size; at++) sum += (unsigned char)bytes[at];
    return sum;
}

/* `blank` is a header with no name, a size of 0, and spaces for its checksum. */
static void write_members(const Member *members, size_t count, const char *blank, char *tar) {
    unsigned constant = sum_of(blank, TAR_RECORD) - sum_of(blank + TAR_SIZE_AT, TAR_SIZE_DIGITS);
    for (const Member *member = members; member < members + count; member++) {
        memcpy(tar, blank, TAR_RECORD);
        memcpy(tar, member->stem, member->stem_size);
        tar[member->stem_size] = '.';
        memcpy(tar + member->stem_size + 1, member->field, member->field_size);
        write_octal(tar + TAR_SIZE_AT, TAR_SIZE_DIGITS, member->value_size);
        unsigned name = sum_of(tar, member->stem_size + 1 + member->field_size);
        unsigned size = sum_of(tar + TAR_SIZE_AT, TAR_SIZE_DIGITS);
        write_octal(tar + TAR_CHECKSUM_AT, 6, constant + name + size);
        tar[TAR_CHECKSUM_AT + 6] = 0;
        tar += TAR_RECORD;
        memcpy(tar, member->value, member->value_size);
        memset(tar + member->value_size, 0, tar_padded(member->value_size) - member->value_size);
        tar += tar_padded(member->value_size);
    }
}

static bool read_text(PyObject *text, const char **bytes, size_t *size) {
    Py_ssize_t length = 0;
    *bytes = text ? PyUnicode_AsUTF8AndSize(text, &length) : NULL;
    *size = (size_t)length;
    return *bytes;
}

/* Point `members` at the samples' names and values, or return false with an exception. */
static bool list_members(PyObject *stems, PyObject *fields, PyObject *values, Member *members) {
    Py_ssize_t count = 0;
    for (Py_ssize_t n = 0; n < PyTuple_Size(stems); n++) {
        PyObject *names = PyTuple_GetItem(fields, n);
        Py_ssize_t width = names ? PyTuple_Size(names) : -1;
        Member member;
        if (width < 0 || !read_text(PyTuple_GetItem(stems, n), &member.stem, &member.stem_size))
            return false;
        for (Py_ssize_t place = 0; place < width; place++) {
            PyObject *value = PyTuple_GetItem(values, count);
            if (!value || !(member.value = PyBytes_AsString(value)) ||
                !read_text(PyTuple_GetItem(names, place), &member.field, &member.field_size))
                return false;
            member.value_size = (size_t)PyBytes_Size(value);
            members[count++] = member;
        }
    }
    if (count == PyTuple_Size(values)) return true;
    return PyErr_Format(PyExc_ValueError, "there are more values than fields");
}

/* The tar bytes, or None if a member needs a PAX header. */
static PyObject *pack_members(const Member *members, size_t count, const char *blank) {
    size_t size = 0;
    for (const Member *member = members; member < members + count; member++) {
        if (member->stem_size + 1 + member->field_size > TAR_NAME_BYTES ||
            (uint64_t)member->value_size >> 3 * TAR_SIZE_DIGITS)
            Py_RETURN_NONE;
        size += TAR_RECORD + tar_padded(member->value_size);
    }
    PyObject *tar = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!tar) return NULL;
    char *memory = PyBytes_AsString(tar);
    Py_BEGIN_ALLOW_THREADS
    write_members(members, count, blank, memory);
    Py_END_ALLOW_THREADS
    return tar;
}

PyObject *core_pack_block(PyObject *module, PyObject *args) {
    /* Tuples, since another thread could change a list while the GIL is released. */
    PyObject *stems, *fields, *values, *blank, *tar = NULL;
    if (!PyArg_ParseTuple(args, "O!O!O!S", &PyTuple_Type, &stems, &PyTuple_Type, &fields,
                          &PyTuple_Type, &values, &blank))
        return NULL;
    if (PyBytes_Size(blank) != TAR_RECORD)
        return PyErr_Format(PyExc_ValueError, "the blank header must be one record");
    size_t count = (size_t)PyTuple_Size(values);
    Member *members = malloc((count + 1) * sizeof(Member));
    if (!members) return PyErr_NoMemory();
    if (list_members(stems, fields, values, members))
        tar = pack_members(members, count, PyBytes_AsString(blank));
    free(members);
    return tar;
}

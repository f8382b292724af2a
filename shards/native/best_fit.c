/* Placing documents in sequences by best fit, which planning does for every document. */
#include "core.h"

/* The open sequences, in a stack for each amount of room. A bit says which stacks have any. */
typedef struct {
    int64_t *tops, *below;
    uint64_t *filled;
    size_t words;
} Stacks;

/* The least room of at least `size` that some sequence has, or 0. */
static int64_t least_room(const Stacks *stacks, int64_t size) {
    size_t word = (size_t)size / 64;
    uint64_t bits = stacks->filled[word] & ~(uint64_t)0 << size % 64;
    while (!bits && ++word < stacks->words) bits = stacks->filled[word];
    return bits ? (int64_t)word * 64 + __builtin_ctzll(bits) : 0;
}

static int64_t place_all(Stacks *stacks, const int64_t *sizes, size_t count, int64_t length, int64_t *places) {
    int64_t opened = 0;
    for (size_t n = 0; n < count; n++) {
        int64_t size = sizes[n];
        if (size < 1 || size > length) return -1;
        int64_t room = least_room(stacks, size), sequence = room ? stacks->tops[room] - 1 : opened++;
        if (room && !(stacks->tops[room] = stacks->below[sequence]))
            stacks->filled[room / 64] &= ~((uint64_t)1 << room % 64);
        if ((room = (room ? room : length) - size)) {
            stacks->below[sequence] = stacks->tops[room];
            stacks->tops[room] = sequence + 1; /* 0 stands for an empty stack. */
            stacks->filled[room / 64] |= (uint64_t)1 << room % 64;
        }
        places[n] = sequence;
    }
    return opened;
}

static bool holds_int64s(const Py_buffer *values) {
    return values->itemsize == sizeof(int64_t) && !((uintptr_t)values->buf % sizeof(int64_t));
}

PyObject *core_best_fit(PyObject *module, PyObject *args) {
    Py_buffer sizes, places;
    int length;
    if (!PyArg_ParseTuple(args, "y*iw*", &sizes, &length, &places)) return NULL;
    int64_t opened = -1;
    if (length > 0 && holds_int64s(&sizes) && holds_int64s(&places) && sizes.len == places.len) {
        size_t count = (size_t)sizes.len / sizeof(int64_t), words = (size_t)length / 64 + 1;
        Stacks stacks = {calloc((size_t)length + 1, sizeof(int64_t)), calloc(count + 1, sizeof(int64_t)),
                         calloc(words, sizeof(uint64_t)), words};
        Py_BEGIN_ALLOW_THREADS
        if (stacks.tops && stacks.below && stacks.filled)
            opened = place_all(&stacks, sizes.buf, count, length, places.buf);
        Py_END_ALLOW_THREADS
        free(stacks.tops);
        free(stacks.below);
        free(stacks.filled);
    }
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&places);
    return PyBool_FromLong(opened >= 0);
}

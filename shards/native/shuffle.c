/* Looking samples up in a shuffled pass, and finding the blocks that hold them.
   reader/order/passes.py and arrays.py define the order, and catalog.py the groups.

   Lanes take turns, so the blocks of consecutive samples come round in a cycle. Both loops guess
   that a sample's block is the one that last followed its predecessor's, and search only if not. */
#include "core.h"

enum { REMEMBERED_RUNS = 1024, FEW_SAMPLES = 8192 };

typedef struct {
    const int64_t *values;
    size_t count;
} Numbers;

/* The last of some ascending numbers that is at most `value`, or else the first. */
static inline size_t last_at_most(Numbers numbers, int64_t value) {
    size_t low = 0;
    for (size_t count = numbers.count; count > 1; count -= count / 2)
        low += numbers.values[low + count / 2] <= value ? count / 2 : 0;
    return low;
}

static inline uint64_t scramble(uint64_t value, uint64_t key) {
    value = value * 0x9E3779B97F4A7C15u + key;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
}

/* What the samples of one block share. */
typedef struct {
    uint32_t count, mask, half, turns[2], factors[2][2];
} Permutation;

static Permutation permutation_of(uint32_t count, uint64_t key) {
    uint32_t bits = 31 - (uint32_t)__builtin_clz(count);
    Permutation made = {.count = count, .mask = (1u << bits) - 1, .half = bits / 2 + 1};
    for (int round = 0; round < 2; round++) {
        uint32_t own = (uint32_t)(key >> 32 * round);
        made.turns[round] = own % count;
        made.factors[round][0] = own * 0x9E3779B1u >> 8 | 1;
        made.factors[round][1] = own * 0x85EBCA6Bu >> 8 | 1;
    }
    return made;
}

static inline uint32_t permuted(const Permutation *by, uint32_t value) {
    for (int round = 0; round < 2; round++) {
        value += by->turns[round];
        value -= by->count & -(uint32_t)(value >= by->count);
        for (int end = 0; end < 2; end++) {
            uint32_t mixed = value * by->factors[round][end] & by->mask;
            uint32_t beyond = -(uint32_t)(value > by->mask); /* No branch could predict it. */
            value = by->count - 1 - ((value & beyond) | ((mixed ^ mixed >> by->half) & ~beyond));
        }
    }
    return value;
}

/* The block in which an index was last found, for the runs that share this slot. */
typedef struct {
    uint64_t first_index, first_row;
    Permutation by;
} Found;

/* False if the index lies outside the pass, or the tables disagree. */
static bool find_block(int64_t index, size_t run, Numbers edges, Numbers firsts, Numbers starts, uint64_t key,
                       Found *found) {
    if (run >= firsts.count || (uint64_t)firsts.values[run] >= starts.count - 1) return false;
    size_t block = (size_t)firsts.values[run];
    uint64_t inside = (uint64_t)index - (uint64_t)edges.values[run], size;
    while (inside >= (size = (uint64_t)starts.values[block + 1] - (uint64_t)starts.values[block])) {
        if (++block == starts.count - 1) return false;
        inside -= size;
    }
    if (size > INT32_MAX) return false;
    Permutation by = permutation_of((uint32_t)size, scramble(block, key));
    *found = (Found){(uint64_t)index - inside, (uint64_t)starts.values[block], by};
    return true;
}

static inline bool holds(const Found *found, int64_t index) {
    return (uint64_t)index - found->first_index < found->by.count;
}

/* This needs no GIL. */
static bool look_up(Numbers indices, Numbers edges, Numbers firsts, Numbers starts, uint64_t key,
                    int64_t *out) {
    if (edges.count != firsts.count + 1 || starts.count < 2) return false;
    size_t slots = indices.count < REMEMBERED_RUNS ? indices.count : REMEMBERED_RUNS;
    Found *recent = calloc(slots + 1, sizeof(Found));
    uint16_t successors[REMEMBERED_RUNS] = {0};
    size_t n = 0;
    for (size_t slot = 0; recent && n < indices.count; n++) {
        int64_t index = indices.values[n];
        size_t previous = slot;
        if (!holds(recent + (slot = successors[previous]), index)) {
            size_t run = last_at_most(edges, index);
            successors[previous] = (uint16_t)(slot = run % slots);
            if (!holds(recent + slot, index) && !find_block(index, run, edges, firsts, starts, key, recent + slot)) break;
        }
        const Found *found = recent + slot;
        out[n] = (int64_t)(found->first_row + permuted(&found->by, (uint32_t)((uint64_t)index - found->first_index)));
    }
    free(recent);
    return n == indices.count;
}

/* False unless all the buffers are aligned arrays of int64. */
static bool as_numbers(const Py_buffer *views, Numbers *numbers, int count) {
    bool suitable = true;
    for (int n = 0; n < count; n++) {
        suitable &= views[n].itemsize == sizeof(int64_t) && !((uintptr_t)views[n].buf % sizeof(int64_t));
        numbers[n] = (Numbers){views[n].buf, (size_t)views[n].len / sizeof(int64_t)};
    }
    return suitable;
}

/* Getting the GIL back can take milliseconds, so it is kept for a few samples. */
static PyThreadState *release_gil_for(size_t samples) { return samples > FEW_SAMPLES ? PyEval_SaveThread() : NULL; }

PyObject *core_shuffled_rows(PyObject *module, PyObject *args) {
    Py_buffer views[5];
    Numbers numbers[5];
    unsigned long long key;
    if (!PyArg_ParseTuple(args, "y*y*y*y*Kw*", views, views + 1, views + 2, views + 3, &key, views + 4))
        return NULL;
    bool found = as_numbers(views, numbers, 5) && views[0].len == views[4].len;
    PyThreadState *state = release_gil_for(numbers[0].count);
    found = found && look_up(numbers[0], numbers[1], numbers[2], numbers[3], key, views[4].buf);
    if (state) PyEval_RestoreThread(state);
    for (int n = 0; n < 5; n++) PyBuffer_Release(views + n);
    return PyBool_FromLong(found);
}

/* The ids of one block in one pass. The first four numbers are the result. */
typedef struct {
    int64_t first_id, count, first_turn, last_turn, size, successor;
} Group;

/* The slot of a hash table that has the number of a group plus one, or 0 if it is new. */
static uint32_t *slot_of(int64_t first_id, uint32_t *table, size_t mask, const Group *groups) {
    size_t at = scramble((uint64_t)first_id, 0) & mask;
    while (table[at] && groups[table[at] - 1].first_id != first_id) at = (at + 1) & mask;
    return table + at;
}

/* The number of groups, or 0 to decline. This needs no GIL. */
static size_t group(Numbers ids, Numbers starts, int64_t *owners, int64_t *places, Group *groups) {
    if (!ids.count || ids.count > INT32_MAX || starts.count < 2 || starts.values[0]) return 0;
    int64_t rows = starts.values[starts.count - 1];
    size_t mask = ((size_t)1 << (65 - __builtin_clzll(ids.count))) - 1, count = 0, n = 0;
    uint32_t *table = rows > 0 ? calloc(mask + 1, sizeof *table) : NULL;
    *groups = (Group){0};
    for (Group *own = groups; table && n < ids.count; n++) {
        int64_t id = ids.values[n];
        Group *previous = own;
        own = groups + previous->successor;
        if ((uint64_t)id - (uint64_t)own->first_id >= (uint64_t)own->size) {
            if (id < 0) break;
            int64_t row = id % rows;
            const int64_t *start = starts.values + last_at_most((Numbers){starts.values, starts.count - 1}, row);
            if (start[0] < 0 || row < start[0] || row >= start[1]) break;
            uint32_t *slot = slot_of(id - row + start[0], table, mask, groups);
            if (!*slot) {
                groups[count] = (Group){id - row + start[0], 0, (int64_t)n, 0, start[1] - start[0], 0};
                *slot = (uint32_t)++count;
            }
            own = groups + (previous->successor = *slot - 1);
        }
        own->count++;
        own->last_turn = (int64_t)n;
        owners[n] = previous->successor;
        places[n] = id - own->first_id;
    }
    free(table);
    return n == ids.count ? count : 0;
}

PyObject *core_group_by_block(PyObject *module, PyObject *args) {
    Py_buffer views[5];
    Numbers numbers[5];
    if (!PyArg_ParseTuple(args, "y*y*w*w*w*", views, views + 1, views + 2, views + 3, views + 4)) return NULL;
    bool fits = as_numbers(views, numbers, 5) && views[2].len == views[0].len && views[3].len == views[0].len &&
                (size_t)views[4].len == numbers[0].count * sizeof(Group);
    PyThreadState *state = release_gil_for(numbers[0].count);
    size_t count = fits ? group(numbers[0], numbers[1], views[2].buf, views[3].buf, views[4].buf) : 0;
    if (state) PyEval_RestoreThread(state);
    for (int n = 0; n < 5; n++) PyBuffer_Release(views + n);
    return count ? PyLong_FromSize_t(count) : Py_NewRef(Py_None);
}

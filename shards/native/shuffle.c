/* Looking samples up in a shuffled pass, and finding the blocks that hold them.
   reader/order/passes.py and arrays.py define the order, and catalog.py the groups.

   Lanes take turns, and their number is a power of two. So both loops guess that a sample lies in
   the same block as the one a CYCLE before it, and search only if it does not. */
#include "core.h"

enum { CYCLE = 512, FEW_SAMPLES = 8192 };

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

/* The tables of a shuffled pass, which module.c describes. */
typedef struct {
    Numbers edges, firsts, starts;
    uint64_t key;
} Pass;

/* For each sample of a cycle, where its block starts and how that is permuted. Each member is an
   array, so that the compiler can work on several samples at once. */
typedef struct {
    uint64_t first_index[CYCLE], first_row[CYCLE];
    uint32_t count[CYCLE], mask[CYCLE], half[CYCLE], turns[2][CYCLE], factors[2][2][CYCLE];
} Cycle;

/* Put the block that holds an index in place `n`. False if it has none, or the tables disagree. */
static bool find_block(int64_t index, const Pass *pass, Cycle *cycle, size_t n) {
    Numbers starts = pass->starts;
    size_t run = last_at_most(pass->edges, index);
    if (run >= pass->firsts.count || (uint64_t)pass->firsts.values[run] >= starts.count - 1) return false;
    size_t block = (size_t)pass->firsts.values[run];
    uint64_t inside = (uint64_t)index - (uint64_t)pass->edges.values[run], size;
    while (inside >= (size = (uint64_t)starts.values[block + 1] - (uint64_t)starts.values[block])) {
        if (++block == starts.count - 1) return false;
        inside -= size;
    }
    if (size > INT32_MAX) return false;
    uint32_t count = (uint32_t)size, bits = 31 - (uint32_t)__builtin_clz(count);
    cycle->first_index[n] = (uint64_t)index - inside;
    cycle->first_row[n] = (uint64_t)starts.values[block];
    cycle->count[n] = count, cycle->mask[n] = (1u << bits) - 1, cycle->half[n] = bits / 2 + 1;
    for (int round = 0; round < 2; round++) {
        uint32_t key = (uint32_t)(scramble(block, pass->key) >> 32 * round);
        cycle->turns[round][n] = key % count;
        cycle->factors[round][0][n] = key * 0x9E3779B1u >> 8 | 1;
        cycle->factors[round][1][n] = key * 0x85EBCA6Bu >> 8 | 1;
    }
    return true;
}

static inline __attribute__((always_inline)) void permute(const Cycle *restrict by, const int64_t *restrict indices,
                                                          size_t samples, int64_t *restrict out) {
    for (size_t n = 0; n < samples; n++) {
        uint32_t value = (uint32_t)indices[n] - (uint32_t)by->first_index[n], count = by->count[n], mask = by->mask[n];
        for (int round = 0; round < 2; round++) {
            value += by->turns[round][n];
            value -= count & -(uint32_t)(value >= count);
            for (int end = 0; end < 2; end++) {
                uint32_t mixed = value * by->factors[round][end][n] & mask;
                uint32_t beyond = -(uint32_t)(value > mask); /* No branch could predict it. */
                value = count - 1 - ((value & beyond) | ((mixed ^ mixed >> by->half[n]) & ~beyond));
            }
        }
        out[n] = (int64_t)(by->first_row[n] + value);
    }
}

/* The same C, compiled for wider vectors. */
WITH_AVX2 static void permute_with_avx2(const Cycle *by, const int64_t *indices, size_t samples, int64_t *out) {
    permute(by, indices, samples, out);
}

/* False if an index lies outside the pass, or the tables disagree. This needs no GIL. */
static bool look_up(Numbers indices, const Pass *pass, int64_t *out) {
    if (pass->edges.count != pass->firsts.count + 1 || pass->starts.count < 2) return false;
    Cycle cycle;
    for (size_t first = 0; first < indices.count; first += CYCLE) {
        const int64_t *own = indices.values + first;
        size_t samples = indices.count - first < CYCLE ? indices.count - first : CYCLE;
        for (size_t n = 0; n < samples; n++) {
            bool is_known = first && (uint64_t)own[n] - cycle.first_index[n] < cycle.count[n];
            if (!is_known && !find_block(own[n], pass, &cycle, n)) return false;
        }
        if (has_avx2()) permute_with_avx2(&cycle, own, samples, out + first);
        else permute(&cycle, own, samples, out + first);
    }
    return true;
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
    found = found && look_up(numbers[0], &(Pass){numbers[1], numbers[2], numbers[3], key}, views[4].buf);
    if (state) PyEval_RestoreThread(state);
    for (int n = 0; n < 5; n++) PyBuffer_Release(views + n);
    return PyBool_FromLong(found);
}

/* The ids of one block in one pass. */
typedef struct {
    int64_t first_id, count, first_turn, last_turn, size;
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
    size_t mask = SIZE_MAX >> __builtin_clzl(ids.count + ids.count / 2), count = 0, n = 0;
    uint32_t *table = rows > 0 ? calloc(mask + 1, sizeof *table) : NULL;
    for (; table && n < ids.count; n++) {
        int64_t id = ids.values[n];
        size_t number = n < CYCLE ? count : (size_t)owners[n - CYCLE];
        if (number >= count || (uint64_t)id - (uint64_t)groups[number].first_id >= (uint64_t)groups[number].size) {
            int64_t row = id % rows;
            const int64_t *start = starts.values + last_at_most((Numbers){starts.values, starts.count - 1}, row);
            if (id < 0 || start[0] < 0 || row < start[0] || row >= start[1]) break;
            uint32_t *slot = slot_of(id - row + start[0], table, mask, groups);
            if (!*slot) {
                groups[count] = (Group){.first_id = id - row + start[0], .first_turn = (int64_t)n,
                                        .size = start[1] - start[0]};
                *slot = (uint32_t)++count;
            }
            number = *slot - 1;
        }
        groups[number].count++;
        groups[number].last_turn = (int64_t)n;
        owners[n] = (int64_t)number;
        places[n] = id - groups[number].first_id;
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

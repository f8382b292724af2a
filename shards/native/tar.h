/* Finding the samples in a block's tar bytes. Nothing here touches a Python object. */
#ifndef SHARDS_TAR_H
#define SHARDS_TAR_H

#include "core.h"

/* A regular file named "stem.field". Its pointers lead into the block. */
typedef struct {
    const char *stem, *field, *value;
    size_t stem_size, field_size, value_size;
} Member;

/* A run of members with one stem. */
typedef struct {
    const Member *members;
    size_t width;  /* The number of members. */
    size_t layout; /* Samples with the same fields have the same number here. */
} Sample;

enum { MOST_LAYOUTS = 64 };

typedef struct {
    Member *members;
    Sample *samples;
    size_t sample_count, layout_count;
    size_t layout_examples[MOST_LAYOUTS]; /* The first sample of each layout. */
    bool ascii;                           /* Whether all names are. */
} TarIndex;

/* Index tar bytes as our writer makes them, or return false for any others. If they are only
   the start of a block, the last sample, which may be cut, is left out. */
bool index_tar(const char *tar, size_t size, bool only_the_start, TarIndex *index);
void free_tar_index(TarIndex *index);

/* Write the key that an indexed member's stem stands for, and return its size. */
size_t unescape_key(const Member *member, char *key);

#endif

/* What pages.c finds in a columnar block, and page_values.c decodes. */
#ifndef SHARDS_PAGES_H
#define SHARDS_PAGES_H

#include "thrift.h"

/* Parquet's numbers for the encodings that our writer uses. */
enum { PLAIN = 0, RLE = 3, DELTA_BINARY_PACKED = 5, RLE_DICTIONARY = 8, BYTE_STREAM_SPLIT = 9 };
/* We write at most a quarter as many rows in a block. This bounds the memory for one. */
enum { MOST_PAGE_ROWS = (1 << 16) - 1 };
/* Bits are unpacked with whole words, so this many spare bytes follow the last page. */
enum { PAGE_PADDING = 16 };

/* Some bytes of the Parquet file, or of what zstd makes of its joined frames. */
typedef struct {
    uint64_t is_decompressed, at, size;
} Span;

/* Where one column lies. Its levels say which rows are null. A data page of version 1 has them at
   the start of its values, after their size. */
typedef struct {
    Span dictionary, levels, values;
    uint64_t dictionary_count, version, nulls, encoding;
} ColumnPages;

#endif

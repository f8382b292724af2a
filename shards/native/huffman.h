/* A quicker Huffman decoder for libjpeg, whose own takes most of the time of a crop. */
#ifndef SHARDS_HUFFMAN_H
#define SHARDS_HUFFMAN_H

#include "core.h"

#include <stdio.h>

/* Not every system installs this header. Without it, libjpeg's own decoder is used. */
#if __has_include(<jpegint.h>)
#define JPEG_INTERNALS
#endif
#include <jpeglib.h>

/* Take over from libjpeg's decoder after jpeg_start_decompress, if the file is one scan without
   restart markers. The caller has checked that its coded data ends cleanly before `end`. The
   memory is libjpeg's, and bad data goes to its error handler. */
void speed_up_huffman_decoding(j_decompress_ptr jpeg, const uint8_t *end);

#endif

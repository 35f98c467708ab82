// Writes a Zstandard frame that only Huffman-codes its bytes, for a plane of exponents.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define HUFFMAN_LEAST 4096
#define HUFFMAN_MOST (1 << 20)

// `size` is between those two, `frame` has room for twice as much, and `data` does not change meanwhile.
// Returns the frame's length, or 0 if that would be no shorter or the code is too irregular to describe.
size_t huffman_frame(const uint8_t *data, size_t size, uint8_t *frame);

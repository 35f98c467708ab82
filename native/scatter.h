// Copies pieces of a range of bytes to their places in strided arrays.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_AXES 64  // NumPy's limit

struct axis {
    uint64_t count;
    uint64_t from;  // the stride in the range
    ptrdiff_t to;   // the stride in the destination
};

// Rows of `row` bytes that are contiguous at both ends, laid out by `axes`, the outermost first.
struct copy {
    uint8_t *destination;
    uint64_t start, stop;  // in the range
    uint64_t row;
    struct axis *axes;
    int axis_count;
};

// Joins the axes that it can and sets `stop`. No count, nor `row`, may be 0.
// Returns false unless the bytes ascend and all lie in a range of `length`.
bool copy_prepare(struct copy *copy, uint64_t length);

// The place of bytes [start, stop) of the range, if the copy takes them all and keeps them together.
uint8_t *copy_home(const struct copy *copy, uint64_t start, uint64_t stop);

// Copies what belongs to `copy` out of `data`, which holds bytes [start, stop) of the range.
void copy_scatter(const struct copy *copy, const uint8_t *data, uint64_t start, uint64_t stop);

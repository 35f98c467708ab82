// Looks at the elements of arrays: finds those that are not finite.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// An element is NaN or infinite if `element & mask == value`. Each field repeats for each element of 8 bytes.
// One that is all zeros matches nothing.
struct nonfinite {
    uint64_t mask, value;
    uint64_t lowest, highest;  // one bit of each element
};

// For little-endian elements of `width` bytes: 1, 2, 4 or 8.
struct nonfinite nonfinite_of(unsigned width, uint64_t mask, uint64_t value);

// `data` starts at an element, and may have any alignment.
bool any_nonfinite(const struct nonfinite *pattern, const uint8_t *data, size_t size);

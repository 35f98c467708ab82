// Finds the elements of an array that are not finite, and splits elements into byte planes and back.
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

// Every `width` below is the bytes of a little-endian element, and must pass this.
static inline bool is_width(size_t width) { return width && !(8 % width); }

struct nonfinite nonfinite_of(unsigned width, uint64_t mask, uint64_t value);

// For a word of 8 bytes, or a vector of them. The elements that match become 0, and subtracting 1 sets the top
// bit of a 0 that was clear before. So some element matches if the result has a bit of `highest`.
#define MATCHES(pattern, words)                                               \
    ({                                                                        \
        __auto_type differing = ((words) ^ (pattern).value) & (pattern).mask; \
        (differing - (pattern).lowest) & ~differing;                          \
    })

// `data` starts at an element, and may have any alignment.
bool any_nonfinite(const struct nonfinite *pattern, const uint8_t *data, size_t size);

// Puts byte `b` of each of `count` elements in the plane at `planes + b * stride`, and says whether any matches.
// The data is read once, so the answer is of the planes even if another thread is changing it.
bool split_planes(const struct nonfinite *pattern, const uint8_t *data, size_t count, unsigned width,
                  uint8_t *planes, size_t stride);

void join_planes(const uint8_t *const *planes, size_t count, unsigned width, uint8_t *data);

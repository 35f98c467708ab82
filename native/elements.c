// Finds the elements of an array that are not finite, and splits elements into byte planes and back.
//
// The loops are plain C, which compilers turn into vector instructions: NEON or SSE2, and on x86-64 also the
// wider ones that the CPU turns out to have.
#include "elements.h"

#include <string.h>

#include "variants.h"

#define TILE 4096  // bytes that are searched and split while they are in the first cache

struct nonfinite nonfinite_of(unsigned width, uint64_t mask, uint64_t value) {
    if (!mask) return (struct nonfinite){0};
    uint64_t lowest = UINT64_MAX / (UINT64_MAX >> (64 - 8 * width));
    return (struct nonfinite){mask * lowest, value * lowest, lowest, lowest << (8 * width - 1)};
}

INLINE bool search(struct nonfinite pattern, const uint8_t *data, size_t size) {
    uint64_t found = 0, word;
    size_t words = size / 8;
    for (size_t i = 0; i < words; i++) {
        memcpy(&word, data + 8 * i, 8);
        found |= MATCHES(pattern, word);
    }
    word = ~pattern.value;
    memcpy(&word, data + 8 * words, size % 8);
    return (found | MATCHES(pattern, word)) & pattern.highest;
}

WIDEST(bool, search, (struct nonfinite pattern, const uint8_t *data, size_t size), pattern, data, size)

bool any_nonfinite(const struct nonfinite *pattern, const uint8_t *data, size_t size) {
    return pattern->mask && size && search_widest(*pattern, data, size);
}

INLINE bool split_as(unsigned width, struct nonfinite pattern, const uint8_t *data, size_t count,
                     uint8_t *planes, size_t stride) {
    _Alignas(64) uint8_t tile[TILE], sorted[TILE];
    bool found = false;
    for (size_t done = 0, step; done < count; done += step) {
        step = count - done < TILE / width ? count - done : TILE / width;
        for (size_t line = 0; line < TILE; line += 64)
            __builtin_prefetch((const void *)((uintptr_t)data + done * width + TILE + line), 0, 2);
        memcpy(tile, data + done * width, step * width);
        __asm__ volatile("" : : "r"(tile) : "memory");  // or the compiler might read `data` again in its place
        found |= pattern.mask && search(pattern, tile, step * width);
        for (size_t i = 0; i < step; i++)
            for (unsigned b = 0; b < width; b++) sorted[b * (TILE / width) + i] = tile[i * width + b];
        for (unsigned b = 0; b < width; b++) memcpy(planes + b * stride + done, sorted + b * (TILE / width), step);
    }
    return found;
}

// A constant width is what lets the compiler use shuffles.
INLINE bool split(unsigned width, struct nonfinite pattern, const uint8_t *data, size_t count, uint8_t *planes,
                  size_t stride) {
    switch (width) {
        case 1: return split_as(1, pattern, data, count, planes, stride);
        case 2: return split_as(2, pattern, data, count, planes, stride);
        case 4: return split_as(4, pattern, data, count, planes, stride);
        default: return split_as(8, pattern, data, count, planes, stride);
    }
}

WIDEST(bool, split,
       (unsigned width, struct nonfinite pattern, const uint8_t *data, size_t count, uint8_t *planes,
        size_t stride),
       width, pattern, data, count, planes, stride)

bool split_planes(const struct nonfinite *pattern, const uint8_t *data, size_t count, unsigned width,
                  uint8_t *planes, size_t stride) {
    return split_widest(width, *pattern, data, count, planes, stride);
}

INLINE void join_as(unsigned width, const uint8_t *const *planes, size_t count, uint8_t *restrict data) {
    const uint8_t *from[8];
    for (unsigned b = 0; b < width; b++) from[b] = planes[b];
    for (size_t i = 0; i < count; i++)
        for (unsigned b = 0; b < width; b++) data[i * width + b] = from[b][i];
}

INLINE void join(unsigned width, const uint8_t *const *planes, size_t count, uint8_t *restrict data) {
    switch (width) {
        case 1: return join_as(1, planes, count, data);
        case 2: return join_as(2, planes, count, data);
        case 4: return join_as(4, planes, count, data);
        default: return join_as(8, planes, count, data);
    }
}

WIDEST(void, join, (unsigned width, const uint8_t *const *planes, size_t count, uint8_t *restrict data), width,
       planes, count, data)

void join_planes(const uint8_t *const *planes, size_t count, unsigned width, uint8_t *data) {
    join_widest(width, planes, count, data);
}

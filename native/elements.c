// Looks at the elements of arrays: finds those that are not finite.
//
// The loops are plain C, which compilers turn into vector instructions: NEON or SSE2, and on x86-64 also the
// wider ones that the CPU turns out to have.
#include "elements.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))

#ifdef __x86_64__
#define WIDEST(result, name, parameters, ...)                                                            \
    __attribute__((target("avx512bw"))) static result name##_avx512 parameters { return name(__VA_ARGS__); } \
    __attribute__((target("avx2"))) static result name##_avx2 parameters { return name(__VA_ARGS__); }   \
    static result name##_widest parameters {                                                             \
        return __builtin_cpu_supports("avx512bw") ? name##_avx512(__VA_ARGS__)                           \
               : __builtin_cpu_supports("avx2")   ? name##_avx2(__VA_ARGS__)                             \
                                                  : name(__VA_ARGS__);                                   \
    }
#else
#define WIDEST(result, name, parameters, ...) \
    static result name##_widest parameters { return name(__VA_ARGS__); }
#endif

struct nonfinite nonfinite_of(unsigned width, uint64_t mask, uint64_t value) {
    uint64_t lowest = UINT64_MAX / (UINT64_MAX >> (64 - 8 * width));
    return (struct nonfinite){mask * lowest, value * lowest, lowest, lowest << (8 * width - 1)};
}

// The elements that match become 0, and subtracting 1 sets the top bit of a 0 that was clear before.
INLINE uint64_t matches(struct nonfinite pattern, uint64_t word) {
    word = (word ^ pattern.value) & pattern.mask;
    return (word - pattern.lowest) & ~word;
}

INLINE bool search(struct nonfinite pattern, const uint8_t *data, size_t size) {
    uint64_t found = 0, word;
    size_t words = size / 8;
    for (size_t i = 0; i < words; i++) {
        memcpy(&word, data + 8 * i, 8);
        found |= matches(pattern, word);
    }
    word = ~pattern.value;
    memcpy(&word, data + 8 * words, size % 8);
    return (found | matches(pattern, word)) & pattern.highest;
}

WIDEST(bool, search, (struct nonfinite pattern, const uint8_t *data, size_t size), pattern, data, size)

bool any_nonfinite(const struct nonfinite *pattern, const uint8_t *data, size_t size) {
    return pattern->mask && size && search_widest(*pattern, data, size);
}

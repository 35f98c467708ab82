// CRC32C, by the fastest means that the CPU has.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "elements.h"

// Continues `crc`, which starts at 0, over more bytes.
typedef uint32_t crc32c_function(uint32_t crc, const uint8_t *data, size_t size);

// Copies elements, continues `*crc` over the copy, and says whether any matches. Both answers hold even if another
// thread is changing `data`.
typedef bool copy_function(uint8_t *copy, const uint8_t *data, size_t size, struct nonfinite pattern, uint32_t *crc);

struct crc32c_variant {
    const char *name;
    crc32c_function *run;
    copy_function *copy;
};

// The variants that this CPU runs, fastest first, ending with a null name.
const struct crc32c_variant *crc32c_variants(void);

crc32c_function crc32c;
copy_function copy_and_check;

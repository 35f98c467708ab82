// Writes, checksums and syncs new files, and syncs folders.
#pragma once

#include "elements.h"
#include "files.h"
#include "pool.h"

struct part {
    const uint8_t *data;
    size_t size;
    struct nonfinite pattern;
    uint8_t *nonfinite;  // set to 1 if an element matches the pattern
};

struct write_job {
    char *path;
    struct part *parts;
    size_t part_count;
    uint8_t *crcs;  // receives a little-endian CRC for each block of each part
};

// One task for each job.
struct write_batch {
    struct batch batch;
    struct write_job *jobs;
    enum direct direct;
};

// One task for each folder.
struct sync_batch {
    struct batch batch;
    char **paths;
};

static inline uint64_t blocks_in(uint64_t size) { return size / BLOCK + (size % BLOCK != 0); }

struct outcome write_task(struct worker *worker);
struct outcome sync_task(struct worker *worker);

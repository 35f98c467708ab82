// Reads ranges of files, checks them and scatters them.
#pragma once

#include "files.h"
#include "pool.h"
#include "scatter.h"

struct read_job {
    const char *path;
    uint64_t offset, length;
    const uint8_t *crcs;  // a little-endian CRC for each block, or NULL
    struct copy *copies;
    size_t copy_count;
};

// The work of one task, under one descriptor: whole blocks of one job, or several small jobs on one file.
struct read_span {
    size_t job, job_count;
    uint64_t start, stop;  // in the file
    bool follows;          // the task of the span before reads this one too
};

struct read_batch {
    struct batch batch;
    struct read_job *jobs;
    struct read_span *spans;
    enum direct direct;
};

// Divides jobs into spans and returns how many. With `spans` NULL it only counts.
size_t plan_reads(const struct read_job *jobs, size_t count, struct read_span *spans);

struct outcome read_task(struct worker *worker);

// A pool of threads that runs batches of tasks, first in, first out.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define BLOCK MIB          // the bytes under one CRC, as in jaxckpt/format/chunks.py
#define SCRATCH (2 * MIB)  // one huge page

static inline uint64_t lesser(uint64_t a, uint64_t b) { return a < b ? a : b; }

// How a task ended. jaxckpt/storage/native.py has the same numbers.
enum problem { FINE, CANCELLED, OS_ERROR, MISSING, NOT_A_FILE, TOO_SHORT, WRONG_CRC };

struct outcome {
    enum problem problem;
    size_t job;
    uint64_t detail;  // the errno, the size of the short file, or where in the file the wrong block starts
};

// What a task may use of the thread that runs it.
struct worker {
    struct pool *pool;
    struct batch *batch;
    size_t task;
    uint8_t *scratch;  // SCRATCH bytes, aligned to as many
};

// The submitter sets the first two fields, and keeps the batch alive until it is over.
struct batch {
    struct outcome (*run)(struct worker *worker);
    size_t tasks;

    struct outcome outcome;  // of the first task, in order, that failed
    struct batch *next;
    size_t started, running;
    atomic_size_t first_failed;
};

// Starts all the threads. Returns NULL and sets errno if it cannot start any.
struct pool *pool_start(size_t threads);

void pool_submit(struct pool *pool, struct batch *batch);

// Waits a while for the batch to be over. Once it is, no thread touches it again.
bool pool_wait(struct pool *pool, struct batch *batch, unsigned milliseconds);

// Cancels what is unfinished and ends the threads. Any thread may call it, any number of times.
void pool_stop(struct pool *pool);

void pool_free(struct pool *pool);

uint64_t pool_moved(struct pool *pool);

// Whether this is a child of the process that started the pool. If so, the pool has no threads and its
// locks may be held for ever, so nothing but pool_moved may be called.
bool pool_inherited(const struct pool *pool);

// Counts bytes that a task has read or written.
void worker_moved(struct worker *worker, uint64_t bytes);

// Whether a task should give up, because the pool is stopping or an earlier task of its batch has failed.
bool worker_cancelled(const struct worker *worker);

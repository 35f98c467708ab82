// A pool of threads that runs batches of tasks, first in, first out.
#define _GNU_SOURCE
#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define STACK MIB

struct pool {
    pthread_mutex_t lock;  // guards the list, and the counts and outcome of every batch
    pthread_cond_t work_came, batch_ended;
    struct batch *first, *last;  // the batches with tasks left to start
    atomic_bool stopping;
    _Atomic uint64_t moved;
    pid_t process;
    void *memory;
    size_t memory_size;
    pthread_mutex_t joining;  // guards the threads
    size_t count;
    struct {
        pthread_t id;
        struct worker worker;
    } threads[];
};

static bool over(const struct batch *batch) { return batch->started == batch->tasks && !batch->running; }

static void fail(struct batch *batch, size_t task, struct outcome outcome) {
    if (task < batch->first_failed) {
        batch->first_failed = task;
        batch->outcome = outcome;
    }
}

// Only the first batch of the list ever has some tasks started and others not.
static void drop_first_batch(struct pool *pool) {
    pool->first->started = pool->first->tasks;
    pool->first = pool->first->next;
}

static void *work(void *argument) {
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
#ifdef __linux__
    pthread_setname_np(pthread_self(), "jaxckpt-io");
#endif
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        struct batch *batch = pool->first;
        if (!batch) {
            pthread_cond_wait(&pool->work_came, &pool->lock);
            continue;
        }
        worker->batch = batch;
        worker->task = batch->started++;
        batch->running++;
        if (batch->started == batch->tasks) drop_first_batch(pool);
        // Each thread wakes the next, so the submitter pays for one wake-up and no thread wakes for nothing.
        if (pool->first) pthread_cond_signal(&pool->work_came);
        pthread_mutex_unlock(&pool->lock);

        struct outcome outcome = batch->run(worker);

        pthread_mutex_lock(&pool->lock);
        batch->running--;
        if (outcome.problem) {
            fail(batch, worker->task, outcome);
            if (pool->first == batch) drop_first_batch(pool);
        }
        if (over(batch)) pthread_cond_broadcast(&pool->batch_ended);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

// Returns the first of `count` scratch buffers. They take memory only once they are used.
static uint8_t *map_scratch(struct pool *pool, size_t count) {
    pool->memory_size = (count + 1) * SCRATCH;
    pool->memory = mmap(NULL, pool->memory_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pool->memory == MAP_FAILED) return NULL;
#ifdef __linux__
    // Direct I/O pins a huge page in one step and sends it as one segment. It must not be copy-on-write.
    madvise(pool->memory, pool->memory_size, MADV_HUGEPAGE);
    madvise(pool->memory, pool->memory_size, MADV_DONTFORK);
#endif
    return (uint8_t *)pool->memory + (-(uintptr_t)pool->memory & (SCRATCH - 1));
}

static int start_threads(struct pool *pool, size_t count, uint8_t *scratch) {
    // Signals are for the application's threads, but a crash must still reach its handler.
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK);
    int error = 0;
    while (pool->count < count && !error) {
        struct worker *worker = &pool->threads[pool->count].worker;
        *worker = (struct worker){.pool = pool, .scratch = scratch + pool->count * SCRATCH};
        error = pthread_create(&pool->threads[pool->count].id, &attributes, work, worker);
        if (!error) pool->count++;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

struct pool *pool_start(size_t threads) {
    struct pool *pool = calloc(1, sizeof *pool + threads * sizeof pool->threads[0]);
    if (!pool) return NULL;
    pool->process = getpid();
    pthread_mutex_init(&pool->lock, NULL);
    pthread_mutex_init(&pool->joining, NULL);
    pthread_cond_init(&pool->work_came, NULL);
    pthread_cond_init(&pool->batch_ended, NULL);
    uint8_t *scratch = map_scratch(pool, threads);
    int error = scratch ? start_threads(pool, threads, scratch) : errno;
    if (pool->count) return pool;  // near a limit on threads, a slower save is better than none
    pool_free(pool);
    errno = error;
    return NULL;
}

void pool_submit(struct pool *pool, struct batch *batch) {
    batch->outcome = (struct outcome){.problem = FINE};
    batch->next = NULL;
    batch->started = batch->running = 0;
    atomic_init(&batch->first_failed, SIZE_MAX);
    pthread_mutex_lock(&pool->lock);
    if (pool->stopping) {
        fail(batch, 0, (struct outcome){.problem = CANCELLED});
        batch->started = batch->tasks;
    } else if (batch->tasks) {
        *(pool->first ? &pool->last->next : &pool->first) = batch;
        pool->last = batch;
    }
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->work_came);
}

bool pool_wait(struct pool *pool, struct batch *batch, unsigned milliseconds) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    uint64_t nanoseconds = (uint64_t)until.tv_nsec + (uint64_t)milliseconds * 1000000;
    until.tv_sec += (time_t)(nanoseconds / 1000000000);
    until.tv_nsec = (long)(nanoseconds % 1000000000);
    pthread_mutex_lock(&pool->lock);
    while (!over(batch) && !pthread_cond_timedwait(&pool->batch_ended, &pool->lock, &until)) continue;
    bool ended = over(batch);
    pthread_mutex_unlock(&pool->lock);
    return ended;
}

void pool_stop(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    while (pool->first) {
        fail(pool->first, pool->first->started, (struct outcome){.problem = CANCELLED});
        drop_first_batch(pool);
    }
    pthread_cond_broadcast(&pool->work_came);
    pthread_cond_broadcast(&pool->batch_ended);
    pthread_mutex_unlock(&pool->lock);

    pthread_mutex_lock(&pool->joining);
    while (pool->count) pthread_join(pool->threads[--pool->count].id, NULL);
    if (pool->memory != MAP_FAILED) munmap(pool->memory, pool->memory_size);
    pool->memory = MAP_FAILED;
    pthread_mutex_unlock(&pool->joining);
}

void pool_free(struct pool *pool) {
    pool_stop(pool);
    pthread_cond_destroy(&pool->batch_ended);
    pthread_cond_destroy(&pool->work_came);
    pthread_mutex_destroy(&pool->joining);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

uint64_t pool_moved(struct pool *pool) { return pool->moved; }

bool pool_inherited(const struct pool *pool) { return pool->process != getpid(); }

void worker_moved(struct worker *worker, uint64_t bytes) { worker->pool->moved += bytes; }

bool worker_cancelled(const struct worker *worker) {
    return worker->pool->stopping || worker->batch->first_failed < worker->task;
}
